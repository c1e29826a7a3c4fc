"""Gets a pass its worker processes. Pickling the function and starting processes are done off the loop."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable

from asyncpipe.errors import WorkerError
from asyncpipe.executors.board import Board
from asyncpipe.executors.processes import reserve
from asyncpipe.executors.processes.child import Child
from asyncpipe.executors.processes.shipment import Shipment, ship
from asyncpipe.executors.processes.surroundings import Surroundings


class Hiring:
    def __init__(self, board: Board, on_news: Callable[[], None]) -> None:
        self._board = board
        self._on_news: Callable[[], None] | None = on_news
        self._lock = threading.RLock()
        self._brief: tuple[Shipment, Surroundings] | None = None
        self.arrivals: deque[Child] = deque()
        self.busy = False
        self.error: BaseException | None = None  # why there will be no more

    def hire(self, count: int) -> None:
        if self.busy or self.error is not None:
            return
        self.busy = True
        self._board.owner.linger(reserve.errand(self._hire, count))

    def close(self) -> None:
        with self._lock:
            self._on_news = None
        while self.arrivals:
            reserve.keep(self.arrivals.pop())

    def _hire(self, count: int) -> None:
        board = self._board
        try:
            shipment, surroundings = self._brief = self._brief or (ship(board.name, board.fn), Surroundings.now())
            for _ in range(count):
                if self._on_news is None:
                    break
                child = reserve.obtain(shipment.key, surroundings)
                child.begin(shipment, surroundings, board.timeout is not None)
                with self._lock:
                    (reserve.keep if self._on_news is None else self.arrivals.append)(child)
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
