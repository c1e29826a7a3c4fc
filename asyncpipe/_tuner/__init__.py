"""The live tuner, which sets the limits and the executors that the user has left to asyncpipe.

The performance model (`asyncpipe.autotune`) chooses all the settings together. Feedback only supplies what the model
cannot know, and checks each step on the way to its choice. Read the files in this order:

- `tuner`: one coroutine for each pass, which reads the clocks and keeps its own cost small.
- `policy`: takes the decisions of one pass, with all that follows.
- `totals`: what the stages have done, in the whole pass or lately.
- `description`: from totals to what an element costs each stage in waiting, CPU and GIL time.
- `modelling`: from a description to the model, and its predictions. `explain()` shares these three files.
- `planner`: optimises the model, and makes a target of it for each limit.
- `concurrency`: takes a limit on calls to its target. From `samples` of the calls, `knee` and `failures` learn how
  many are too many, and when the workload has changed.
- `room`: learns how much room a buffer needs for bursts and stragglers.
- `placement`: chooses the executor of a map with `executor="auto"`.
- `model_store`: the model's file in `model_dir`.

Only `Tuner` and `ModelStore` touch a clock, a loop or a file. All the rest decides from the readings that it is given,
so tests can run it on a simulated machine.
"""
