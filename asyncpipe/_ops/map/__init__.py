"""`map`, `random_map` and `map_batches`.

Read these three in order, and then `_executors/switch.py`, which decides where the calls are made.

    ordered    the node, its stages, and `ReadAhead`, which feeds a parallel one
    window     `ResultWindow`, which holds the elements until their results are taken
    scheduler  `CallScheduler`, which gets each call to a final outcome

The others each add one feature.

    sloppy     `sloppy=True`: a stage that gives the results as they finish
    auto       `executor="auto"`: following the tuner from one executor to another
    brief      a stage for a handful of coroutines, which needs no window
    keyed      `random_map`
    batches    `map_batches`: its nodes and stages, which use the window of `groups`
    groups     a window that makes one call for a group of elements
    results    taking the result of such a call apart

This is how one element travels through `map(fn, executor="process")`. Only step 3 leaves the pipeline's loop.

1. The `ReadAhead` task finds room in the `ResultWindow`, pulls a run from the input, and submits it to the window.
   From here on, the element is known by its position in the input.
2. The window hands it to the `CallScheduler`, which keeps the argument and appends a call to its `WorkQueue`.
3. The `ProcessPool` that the `ExecutorSwitch` has started takes the call from the queue, and sends it to a worker
   process in a chunk with its neighbours. It posts the result or a `Failure` to the queue, which notifies the window.
4. The window has the scheduler collect the outcomes. A failure that may be retried goes back to the queue after a
   pause. Any other outcome is final, and waits in the window.
5. Once all earlier results have gone, the stage's `pull` takes this one from the window, which makes room for step 1.

Threads, tasks and a user's executor differ only in step 3. A map with no parallelism, retries or timeout needs none of
this: its stage calls the function on the loop when it is pulled.

Adjacent process maps are not merged, since they would then share a parallelism, a timeout and a crash. Only processes
write results straight into their batch. For threads that is slower than one copy on stacking.
"""
