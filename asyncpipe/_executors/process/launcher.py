"""Gets a pass its worker processes. Pickling the function and starting processes are done off the loop."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable

from asyncpipe._executors.process import idle_workers
from asyncpipe._executors.process.child import Child
from asyncpipe._executors.process.function_payload import FunctionPayload, ship
from asyncpipe._executors.process.parent_env import ParentEnvironment
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe.errors import WorkerError


class Launcher:
    def __init__(self, board: WorkQueue, on_news: Callable[[], None]) -> None:
        self._board = board
        self._on_news: Callable[[], None] | None = on_news
        self._lock = threading.RLock()
        self._brief: tuple[FunctionPayload, ParentEnvironment] | None = None
        self.arrivals: deque[Child] = deque()
        self.busy = False
        self.error: BaseException | None = None  # why there will be no more

    def hire(self, count: int) -> None:
        if self.busy or self.error is not None:
            return
        self.busy = True
        self._board.owner.linger(idle_workers.errand(self._hire, count))

    def close(self) -> None:
        with self._lock:
            self._on_news = None
        while self.arrivals:
            idle_workers.keep(self.arrivals.pop())

    def _hire(self, count: int) -> None:
        board = self._board
        try:
            shipment, surroundings = self._brief = self._brief or (ship(board.name, board.fn), ParentEnvironment.now())
            for _ in range(count):
                if self._on_news is None:
                    break
                child = idle_workers.obtain(shipment.key, surroundings)
                child.begin(shipment, surroundings, board.timeout is not None)
                with self._lock:
                    (idle_workers.keep if self._on_news is None else self.arrivals.append)(child)
                self._tell()
        except OSError as error:
            self.error = WorkerError(f"{board.name}: a worker process cannot be started: {error}")
            self.error.__cause__ = error
        except BaseException as error:
            self.error = error
        self.busy = False
        self._tell()

    def _tell(self) -> None:
        if on_news := self._on_news:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._board.loop.call_soon_threadsafe(on_news)
