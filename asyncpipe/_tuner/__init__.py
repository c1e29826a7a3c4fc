"""The live tuner, which sets the limits and the executors that the user has left to asyncpipe.

The performance model (`asyncpipe.autotune`) proposes settings, and feedback controllers step toward them and keep what
measurement bears out. Read the files in this order:

- `tuner`: one coroutine for each pass, which reads the clocks and steps all the rest.
- `planner`: builds the model from the stages' metrics, and optimises it.
- `stage_tuner`: tunes one stage group. It bounds the group's calls by the budgets, and sizes its buffer.
- `concurrency`: finds by trial how many calls to make at once.
- `placement`: chooses the executor of a map with `executor="auto"`.
- `model_store`: the model's file in `model_dir`.

Only `Tuner` and `ModelStore` touch a clock, a loop or a file. All the rest decides from the readings that it is given,
so tests can run it on a simulated machine.
"""
