"""`batch(timeout=)`: a batch that is given short when its first element has waited long enough."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema, count, log_of
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import RunWithFailures, group_failure, join_runs
from asyncpipe._engine.node import Cardinality
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.collator import Batching, Collator
from asyncpipe._util.tasks import Wakeup


@dataclass(eq=False, repr=False)
class TimedBatch(Batching):
    """Not a `Batch`, whose boundaries follow from arithmetic."""

    kind = "timed batch"

    timeout: float

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _TimedBatchStage(self, context, mark)

    def state_schema(self) -> Schema:
        return MarkOf(self.input), log_of((count, count))

    def cardinality(self) -> Cardinality:
        count = self.input.cardinality()
        return count if count in (0, math.inf) else None

    def nondeterminism_reason(self) -> str:
        return "it has a timeout, so its batches depend on timing"


class _TimedBatchStage(Stage):
    """A read cannot be cancelled, so a task makes them. The tape holds the position and size of each short batch."""

    def __init__(self, node: TimedBatch, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor = state_of(mark, (None, None))
        self._node = node
        self._tracked = TrackedInput(Port(context, node.input, input_mark))
        self._tape = context.replay_log(cursor)
        self._collator = Collator(context, node)
        self._consumed = self._tracked.position
        self._held: list[Any] = []
        self._timer: asyncio.TimerHandle | None = None
        self._running = self._asked = self._overdue = False
        self._demand, self._supply = Wakeup(), Wakeup()

    @property
    def lazy(self) -> bool:
        return self.context.replaying

    async def pull(self, n: int) -> list[Any]:
        self._tracked.at(self._consumed)
        group = await (self._replay() if self.context.replaying else self._collect())
        if not group:
            return []
        self._consumed += len(group)
        if failure := group_failure(group):
            return RunWithFailures([failure])
        group_bytes = len(group) * self._tracked.port.element_bytes
        return await self._collator.apply(self.position, [list(group)], group_bytes)

    def mark(self) -> Mark:
        return Mark(self.position, (self._tracked.at(self._consumed), self._tape.cursor))

    async def skip(self, n: int) -> int | None:
        if not self.context.replaying:
            return None
        self._tracked.at(self._consumed)
        size = self._recorded_size()
        if await self._tracked.skip(size) < size:
            return 0
        self._consumed += size
        return 1

    def close(self) -> None:
        self._reset()
        self._collator.close()

    def _recorded_size(self) -> int:
        position, size = self._tape.peek() or (None, 0)
        if position != self.position:
            return self._node.batch_size
        self._tape.advance()
        return int(size)

    async def _replay(self) -> list[Any]:
        size = self._recorded_size()
        group = await self._tracked.gather(range(self._consumed, self._consumed + size))
        return group if len(group) == size else []

    async def _collect(self) -> list[Any]:
        node, tracked = self._node, self._tracked
        if not self._running:
            self._running = True
            self.context.spawn(self._fill())
        self._asked = True
        self._demand.set()
        while len(self._held) < node.batch_size and not tracked.ended and not self._overdue:
            await self._supply.wait()
        group, on_time = self._held, not self._overdue
        self._reset()
        if len(group) < node.batch_size:
            if not group or (tracked.ended and on_time and node.drop_remainder and not group_failure(group)):
                return tracked.finish()
            self._tape.write((self.position, len(group)))
        return group

    def _reset(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._held, self._timer, self._asked, self._overdue = [], None, False, False

    async def _fill(self) -> None:
        """A batch that has begun is filled while the reader is away too, since its time is running."""
        node, tracked = self._node, self._tracked
        while not tracked.ended:
            room = node.batch_size - len(self._held)
            if not room or not (self._asked or (self._held and not self.context.exact)):
                await self._demand.wait()
                continue
            run = await tracked.pull_ahead(room)
            self._held = join_runs(self._held, run)
            if tracked.ended or len(self._held) == node.batch_size:
                self._supply.set()
            elif self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(node.timeout, self._expire)

    def _expire(self) -> None:
        self._overdue = not self._tracked.ended
        self._supply.set()
