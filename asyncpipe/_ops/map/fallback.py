"""For `executor="auto"`: a call that failed in a worker process is made again on a thread.

That is safe, since the function has no side effects. If it then succeeds, it was the sending that had failed.
"""

from collections.abc import Callable
from typing import Any

from asyncpipe._executors.threads import ThreadWorkers
from asyncpipe._executors.work_queue import WorkQueue


class Fallback:
    def __init__(self, board: WorkQueue, on_results: Callable[[], None]) -> None:
        self._board = WorkQueue(
            board.name, board.fn, board.limit, board.timeout, board.owner, on_results, done=board.done
        )
        self._workers = ThreadWorkers(self._board)
        self.calls: set[int] = set()

    def submit(self, index: int, argument: Any) -> None:
        self.calls.add(index)
        self._board.todo.append((index, argument))
        self._workers.wake()

    def close(self) -> None:
        self._workers.close()
        self._board.todo.clear()
