"""Inner datasets that run on an executor: threads, processes, or a user's pool or cluster.

An executor only makes calls, but a dataset has state. So the first call opens the dataset and leaves it in the worker,
and each later call asks that worker for the next run. A reply also brings the dataset's mark. With it the interleave
can be saved as if the dataset ran here, and the dataset can be opened again elsewhere if its worker dies.

Read `messages` first. A request then goes from `proxy`, the stage that a slot reads, through `client`, which deals with
lost workers, and `worker_group`, which owns the executor's workers, to `server`, which runs in the worker. `mark_sync`
carries the marks.
"""
