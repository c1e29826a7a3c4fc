"""A `ProcessPool` whose code is imported on a thread, since that would hold the loop for some tens of milliseconds."""

import concurrent.futures
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe._util import threads
from asyncpipe._util.tasks import call_unless_closed

if TYPE_CHECKING:
    from asyncpipe._executors.process.pool import ProcessPool


class LazyProcessPool:
    """`Workers` that take no call until `ProcessPool` is imported, and then pass everything on to one.

    It is used on the queue's loop. If the import fails, that is the queue's `fatal_error`.
    """

    kind = "process"
    _is_imported: ClassVar[bool] = False

    def __init__(self, queue: WorkQueue, cpu_budget: float | None) -> None:
        self._queue = queue
        self._cpu_budget = cpu_budget
        self._pool: ProcessPool | None = None
        self._is_needed = True  # until it is retired or closed
        if self._is_imported:
            self._open()
            return
        importing = threads.submit(importlib.import_module, "asyncpipe._executors.process.pool")
        importing.add_done_callback(self._on_imported_soon)
        queue.owner.wait_at_close(importing)

    @property
    def lookahead(self) -> float:
        return 0.0 if self._pool is None else self._pool.lookahead

    @property
    def worker_count(self) -> int:
        return 0 if self._pool is None else self._pool.worker_count

    def wake(self) -> None:
        if self._pool is not None:
            self._pool.wake()

    def retire(self) -> None:
        self._is_needed = False
        if self._pool is not None:
            self._pool.retire()

    def close(self) -> None:
        self._is_needed = False
        if self._pool is not None:
            self._pool.close()

    def _open(self) -> None:
        from asyncpipe._executors.process.pool import ProcessPool
        from asyncpipe._executors.process.sharing import Needs

        self._pool = ProcessPool(self._queue, Needs(self._cpu_budget))

    def _on_imported_soon(self, importing: concurrent.futures.Future[ModuleType]) -> None:
        call_unless_closed(self._queue.loop, self._on_imported, importing.exception())

    def _on_imported(self, error: BaseException | None) -> None:
        LazyProcessPool._is_imported = error is None
        if not self._is_needed:
            return
        if error is None:
            self._open()
            self.wake()
        else:
            self._queue.fatal_error = error
            self._queue.notify()
