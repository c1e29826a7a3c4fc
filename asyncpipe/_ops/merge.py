"""`merge`: the elements of several datasets, as they come."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema, count, count_below, log_of
from asyncpipe._engine.buffers import TrackedInput, declare_buffer
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Drained
from asyncpipe._engine.failures import join_runs
from asyncpipe._engine.port import Port
from asyncpipe._engine.runs import cut
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.combination import Total
from asyncpipe._util.tasks import Wakeup

_END = 0, 0  # The log's entry for the end of all the inputs. It is part of the state format.


@dataclass(eq=False, repr=False)
class Merge(Total):
    """The immutable node of `merge`."""

    kind = "merge"

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _MergeStage(self, context, mark)

    def state_schema(self) -> Schema:
        """Each input's mark at its next element, and a log with the input and the length of each piece given."""
        return tuple(MarkOf(part) for part in self.parts), log_of((count_below(len(self.parts)), count))

    def depends_on_timing(self) -> bool:
        return True

    def nondeterminism_reason(self) -> str:
        return "its order depends on timing"


class _MergeStage(Stage):
    """Has one read of each input under way, and gives the runs in the order of their arrival. It runs on the loop.

    An input is read again only when the stage is, and after all that it gave has gone. So it holds at most a run of
    each, and none can get ahead of another that has something ready. A replay follows the log, and uses no task.
    """

    def __init__(self, node: Merge, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        marks, cursor = state_of(mark, ([None] * len(node.parts), None))
        self._inputs = [TrackedInput(Port(context, part, marks[role], role)) for role, part in enumerate(node.parts)]
        self._marks = [tracked.port.mark() for tracked in self._inputs]  # At the next element to be given.
        self._log = context.replay_log(cursor)
        self._idle = list(range(len(self._inputs)))  # Those that hold nothing, and are not being read.
        self._unfinished = len(self._inputs)
        self._arrivals: deque[tuple[int, list[Any]]] = deque()  # An empty run stands for the input's end.
        self._arrived = Wakeup()
        self._was_drained = False
        self.held = 0
        declare_buffer(context)

    async def pull(self, n: int) -> list[Any]:
        share = max(1, n // max(1, self._unfinished))
        for index in self._idle:
            self._inputs[index].port.begin_read_ahead()
            self.context.spawn(self._read(index, share))
        self._idle = []
        while self._unfinished:
            if not self._arrivals:
                await self._arrived.wait()
            elif self._arrivals[0][1]:
                return self._take(n)
            else:
                self._finish(self._arrivals.popleft()[0])
        if self._was_drained:
            raise Drained
        self._log.write(_END)
        return []

    async def replay(self, n: int) -> list[Any]:
        entry = self._log.peek()
        if entry is None:  # The log may lack an end that was met before the mark, or in an earlier replay.
            for tracked in self._inputs:
                if await tracked.pull(1):
                    problem = "it has given more elements than the state holds an order for"
                    raise state_mismatch(self.context.name, problem)
        if entry is None or entry == _END:
            self.context.note_doubt()
            return []
        index, length = entry
        if not length:
            raise state_mismatch(self.context.name, "its order holds an empty piece")
        run: list[Any] = await self._inputs[index].pull(min(n, length))
        if not run:
            raise state_mismatch(self.context.name, f"its input {index} now ends sooner than it did")
        if len(run) < length:
            self._log.split((index, len(run)), (index, length - len(run)))
        self._log.advance()
        self._advance(index, len(run))
        return run

    def mark(self) -> Mark:
        return Mark(self.position, (tuple(self._marks), self._log.cursor))

    def close(self) -> None:
        self._arrivals.clear()

    async def _read(self, index: int, n: int) -> None:
        run = await self._inputs[index].pull_ahead(n)
        self._arrivals.append((index, run))
        self.held = (self.held or 0) + len(run)
        self._arrived.set()

    def _take(self, n: int) -> list[Any]:
        """Up to `n` elements of the runs that have arrived. What is left of one goes to the back."""
        run: list[Any] = []
        while self._arrivals and self._arrivals[0][1] and len(run) < n:
            index, held = self._arrivals.popleft()
            piece = cut(held, 0, n - len(run))
            if len(piece) < len(held):
                self._arrivals.append((index, cut(held, len(piece))))
            else:
                self._idle.append(index)
            self._log.write((index, len(piece)))
            self._advance(index, len(piece))
            run = join_runs(run, piece)
        self.held = (self.held or 0) - len(run)
        return run

    def _advance(self, index: int, length: int) -> None:
        self._marks[index] = self._inputs[index].at(self._marks[index].position + length)

    def _finish(self, index: int) -> None:
        """An input has ended. If an error has ended it, this raises that."""
        self._unfinished -= 1
        try:
            self._inputs[index].finish()
        except Drained:  # The others still give what they have taken.
            self._was_drained = True
