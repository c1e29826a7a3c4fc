"""Keeps the work on large values off the loop."""

import concurrent.futures
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe._util import threads
from asyncpipe._util.tasks import call_unless_closed

T = TypeVar("T")


class BackgroundJobs:
    """Runs jobs for one queue on a thread, one at a time, since several would leave the loop less of the GIL.

    It is used on the queue's loop. The queue's owner waits for the running job when it closes.
    """

    def __init__(self, queue: WorkQueue) -> None:
        self._queue = queue
        self._jobs: deque[tuple[Callable[[], Any], Callable[[Any], None]]] = deque()  # the first is running

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Callable[[], T], on_done: Callable[[concurrent.futures.Future[T]], None]) -> None:
        """`on_done` is called on the loop with the job's outcome, unless `close` comes first."""
        self._jobs.append((job, on_done))
        if len(self._jobs) == 1:
            self._start_next()

    def close(self) -> None:
        self._jobs.clear()

    def _start_next(self) -> None:
        job, _ = self._jobs[0]
        future = threads.submit(job)
        future.add_done_callback(self._finish_soon)
        self._queue.owner.wait_at_close(future)

    def _finish_soon(self, future: concurrent.futures.Future[Any]) -> None:
        call_unless_closed(self._queue.loop, self._finish, future)

    def _finish(self, future: concurrent.futures.Future[Any]) -> None:
        if self._jobs:
            _, on_done = self._jobs.popleft()
            if self._jobs:
                self._start_next()
            on_done(future)
