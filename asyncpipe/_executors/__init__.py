"""Where the calls of a parallel stage run.

A stage puts its calls in a `WorkQueue`, and one of these implementations of `Workers` makes them:

    tasks     `TaskWorkers`: tasks on the pipeline's event loop, for coroutine functions and `executor="inline"`
    threads   `ThreadWorkers`: our own threads
    process/  `ProcessPool`: our own worker processes
    external  `ExternalWorkers`: any `concurrent.futures.Executor` of the user's

`work_queue` defines the interface. `switch` puts the chosen workers on a map's queue, changes them when the tuner says
so, and measures their calls. `retry` has the public settings for trying a failed call again.

A `Gate` stands before the queue of a map whose calls may not start as soon as a worker is free: `rate_limit` has the
quotas that a user gives, and `pace` what a server's refusals say.
"""
