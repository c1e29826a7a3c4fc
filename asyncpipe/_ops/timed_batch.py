"""`batch(timeout=)`: a batch that is given short once its first element has waited long enough."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema, count, log_of
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import RunWithFailures
from asyncpipe._engine.node import Cardinality
from asyncpipe._engine.runs import AnyRun, RunBuilder, failure_in
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.batch import Batching, Collator, open_batched_input
from asyncpipe._util.tasks import Wakeup


@dataclass(eq=False, repr=False)
class TimedBatch(Batching):
    """The immutable node of `batch(timeout=)`. It is not a `Batch`, whose boundaries follow from arithmetic."""

    kind = "timed batch"
    skips_by_count = True

    timeout: float

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _TimedBatchStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The input's mark at the next batch, and a log with the position and the size of each short batch."""
        return MarkOf(self.input), log_of((count, count))

    def depends_on_timing(self) -> bool:
        return True

    def nondeterminism_reason(self) -> str:
        return "it has a timeout, so its batches depend on timing"

    def cardinality(self) -> Cardinality:
        available = self.input.cardinality()
        return available if available in (0, math.inf) else None


class _TimedBatchStage(Stage):
    """Gives one batch in each run. It runs on the loop.

    A read from a port cannot be cancelled when the time is up, so a task of its own reads, and `pull` waits for that
    task or the timer. What a late read gives begins the next batch. A replay uses neither: it takes each batch's size
    from the log.
    """

    def __init__(self, node: TimedBatch, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor = state_of(mark, (None, None))
        self._node = node
        self._input = TrackedInput(open_batched_input(context, node.input, input_mark, node.collation()))
        self._short_batches = context.replay_log(cursor)
        self._collator = Collator(context, node.collation())
        self._next_start = self._input.position  # The input position at which the next batch begins.
        self._filling = False  # Whether the task has been started.
        self._demand = Wakeup()
        self._supply = Wakeup()
        # The next batch. Its time may run out whether or not the reader has asked for it.
        self._group = RunBuilder()
        self._timer: asyncio.TimerHandle | None = None
        self._requested = False
        self._timed_out = False

    @property
    def lazy(self) -> bool:
        return self.context.replaying

    async def pull(self, n: int) -> list[Any]:
        self._input.forget_before(self._next_start)
        return await self._collate(await self._next_group())

    async def replay(self, n: int) -> list[Any]:
        self._input.forget_before(self._next_start)
        size = self._logged_size()
        group = await self._input.gather(range(self._next_start, self._next_start + size))
        if len(group) < size:
            self.context.note_doubt()
            return []
        return await self._collate(group)

    def mark(self) -> Mark:
        return Mark(self.position, (self._input.at(self._next_start), self._short_batches.cursor))

    async def skip(self, n: int) -> int | None:
        """Only a replay knows where a batch ends without waiting for its elements."""
        if not self.context.replaying:
            return None
        self._input.forget_before(self._next_start)
        size = self._logged_size()
        if await self._input.skip(size) < size:
            self.context.note_doubt()
            return 0
        self._next_start += size
        return 1

    def close(self) -> None:
        self._clear_group()
        self._collator.close()

    def _logged_size(self) -> int:
        """In a replay, the size that the next batch had."""
        position, size = self._short_batches.peek() or (None, 0)
        if position != self.position:
            return self._node.batch_size
        self._short_batches.advance()
        return int(size)

    async def _collate(self, group: AnyRun) -> list[Any]:
        if not group:
            return []
        self._next_start += len(group)
        if failure := failure_in(group):
            return RunWithFailures([failure])
        group_bytes = len(group) * self._input.port.element_bytes
        return await self._collator.apply(self.position, [group[:]], group_bytes)

    async def _next_group(self) -> AnyRun:
        """Wait until the group is full, its time is up or the input has ended. It is empty at the end of the data."""
        size = self._node.batch_size
        if not self._filling:
            self._filling = True
            self.context.spawn(self._fill())
        self._requested = True
        self._demand.set()
        while len(self._group) < size and not self._input.ended and not self._timed_out:
            await self._supply.wait()
        group = self._group.take()
        cut_by_end = self._input.ended and not self._timed_out and not self._input.is_drained
        self._clear_group()
        if len(group) == size:
            return group
        # As in a `Batch`, a remainder that holds a failure is never dropped.
        if not group or (cut_by_end and self._node.drop_remainder and not failure_in(group)):
            return self._input.finish()
        self._short_batches.write((self.position, len(group)))
        return group

    def _clear_group(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._group = RunBuilder()
        self._timer = None
        self._requested = False
        self._timed_out = False

    async def _fill(self) -> None:
        size = self._node.batch_size
        while not self._input.ended:
            if not self._should_read():
                await self._demand.wait()
                continue
            run = await self._input.pull_ahead(size - len(self._group))
            self._group.add(run)
            if self._input.ended or len(self._group) == size:
                self._supply.set()
            elif self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(self._node.timeout, self._on_timeout)

    def _should_read(self) -> bool:
        if len(self._group) == self._node.batch_size:
            return False
        # A group that has begun is also filled while the reader is away, since its time is running.
        return self._requested or (bool(self._group) and not self.context.exact)

    def _on_timeout(self) -> None:
        self._timed_out = not self._input.ended  # If the input ended first, the group is a remainder.
        self._supply.set()
