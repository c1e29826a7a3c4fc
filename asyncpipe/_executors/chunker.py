"""The calls that wait for a worker in another process, and how many of them to send at a time."""

from collections import deque
from typing import Any

from asyncpipe._executors.work_queue import WorkQueue

Call = tuple[int, Any]  # the index and the argument

_CHUNK_BYTES = 4 << 20


class Chunker:
    """The board's calls, and before them those that came back unmade."""

    def __init__(self, board: WorkQueue, seconds: float) -> None:
        self._board = board
        self.seconds = seconds  # of work in a chunk
        self._again: deque[Call] = deque()
        self._call_seconds: float | None = None
        self.suspects: set[int] = set()  # each travels alone, because something in its chunk went wrong
        self.argument_bytes = 0
        self.retired = False

    def __len__(self) -> int:
        return len(self._again) + (0 if self.retired else len(self._board.todo))

    @property
    def measured(self) -> bool:
        return self._call_seconds is not None

    @property
    def suspect_is_next(self) -> bool:
        return bool(self._again) and self._again[0][0] in self.suspects

    def learn(self, calls: int, seconds: float, cpu_seconds: float) -> None:
        board, each = self._board, seconds / calls
        board.call_count += calls
        board.call_time += seconds
        board.cpu_time += cpu_seconds
        self._call_seconds = each if self._call_seconds is None else (self._call_seconds + each) / 2

    def chunk_length(self) -> int:
        """The window must hold a chunk that runs, one that is queued and one that is being read, for each worker."""
        if self._call_seconds is None:
            return 1
        board = self._board
        by_time = int(self.seconds / max(self._call_seconds, 1e-7))
        by_size = _CHUNK_BYTES // (self.argument_bytes + 1)
        return max(1, min(by_time, by_size, board.window // (3 * board.limit.value), board.max_chunk_length))

    def take(self, count: int) -> list[Call]:
        again, calls = self._again, list[Call]()
        if self.suspect_is_next:
            return [again.popleft()]
        while again and len(calls) < count and not self.suspect_is_next:
            calls.append(again.popleft())
        if not again and not self.retired:
            pop = self._board.todo.popleft
            try:
                for _ in range(self._within_first_batch(count - len(calls))):
                    calls.append(pop())
            except IndexError:
                pass
        return calls

    def _within_first_batch(self, count: int) -> int:
        """A chunk that reached into the second batch would hold up the first, which the consumer is waiting for."""
        size, phase = self._board.batch_layout or (0, 0)
        return count if self._board.call_count >= size else min(count, size - (self._board.todo[0][0] + phase) % size)

    def put_back(self, calls: list[Call], *, suspect: bool = False) -> None:
        if suspect:
            self.suspects.update(index for index, _ in calls)
        self._again = deque(sorted([*calls, *self._again], key=lambda call: call[0]))

    def post(self, index: int, result: Any) -> None:
        self.suspects.discard(index)
        self._board.done.append((index, result))
        self._board.notify()

    def clear(self) -> None:
        self.retired = True
        self._again.clear()
