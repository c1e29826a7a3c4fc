"""The stage of an interleave: takes turns, waits for what the next turn needs, and keeps snapshots."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.calls import discard
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import same_run_type
from asyncpipe._engine.node import Node, shard_salt
from asyncpipe._engine.pacing import MAX_RUN_BYTES, MAX_RUN_LENGTH, SLICE
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.interleave.cycle import Cycle
from asyncpipe._ops.interleave.opener import Opener
from asyncpipe._ops.interleave.readers import Readers
from asyncpipe._ops.interleave.settings import Settings
from asyncpipe._ops.interleave.slot import FAILED, Slot

_CHEAP_READ = 100e-6  # seconds; even a read of one element takes a good part of this
_AHEAD_IN_ALL = 65_536
_LONG_CYCLE, _ROUNDS = 64, 32


class InterleaveStage(Stage):
    """Takes blocks from the open inputs in turn. Unless it is sloppy, parallelism does not change the order."""

    def __init__(
        self, context: Context, input: Node, fn: Callable[[Any], Any], settings: Settings, mark: Mark | None
    ) -> None:
        super().__init__(context)
        outer_mark, self._saved, heads, jumps = state_of(mark, (None, None, None, None))
        self._heads = context.inner_mark_log(heads)
        self._sloppy = settings.sloppy
        parallel = settings.parallelism is not None
        # Ranks, and interleaves in a row, open different inner datasets at equal positions.
        salt = (sum(node.opens_datasets for node in input.walk()), *shard_salt(input))
        self._opener = Opener(context, fn, self._heads, parallel, salt, settings)
        outer = TrackedInput(Port(context, input, outer_mark))
        if settings.executor not in (None, "inline", "auto"):
            self.executor = (
                settings.executor if isinstance(settings.executor, str) else type(settings.executor).__name__
            )
        self._cycle = Cycle(context, settings, outer, self._opener, context.replay_log(jumps))
        self._readers = Readers(context, settings, self._cycle, self._opener) if parallel else None
        self._snapshot: Mark | None = None
        self._stride, self._admitted_at = 1, 0.0
        self._taken: list[Any] = []  # from the slots, and not yet given
        self._reach = 1  # elements that a slot may read ahead of its turns

    @property
    def lazy(self) -> bool:
        return self._opener.lazy is not False and not (self._readers and self._readers.running)

    async def restore(self) -> None:
        cycle = self._cycle
        cycle.next_input, turn, cycle.given, cycle.events, seats = self._saved
        cycle.ring.rotate(-turn)
        needed = []
        for place, position, state in sorted(seats, key=lambda seat: seat[1]):
            slot = cycle.seated[place] = Slot(position, None)
            slot.saved, slot.enrolled = state, state is not None
            if state == FAILED:
                slot.opened = slot.ended = slot.failed = True
            else:
                slot.origin = cycle.outer.at(position)
                needed.append(slot)
        arguments = await cycle.outer.refetch([slot.position for slot in needed], cycle.next_input)
        for slot, argument in zip(needed, arguments, strict=True):
            slot.argument = argument

    async def pull(self, n: int) -> list[Any]:
        readers = self._readers
        if readers is None or self.context.replaying:
            return await self._on_demand(n, skipping=False)
        cycle, metrics = self._cycle, self.context.group.metrics
        if not readers.running:
            cycle.opens_inline = False
            readers.start()
        while True:
            started = perf_counter()
            if not self._taken:
                self._taken = cycle.take(self.position, max(n, self._least_to_take()))
                readers.settle(cycle.touched)
                cycle.touched.clear()
            run, self._taken = self._taken, []
            if len(run) > n:
                self._taken = same_run_type(run, run[n:])
                del run[n:]
            metrics.busy_time = (metrics.busy_time or 0.0) + perf_counter() - started
            if run or not cycle.ring:
                return run
            if self._sloppy and (cycle.seated or not cycle.outer.ended):
                await readers.wait_for_any()
            else:
                await readers.wait_for_turn(cycle.seated.get(cycle.ring[0]))

    def mark(self) -> Mark:
        cycle = self._cycle
        due = self._snapshot is not None and self.position - self._snapshot.base >= len(cycle.seated)
        if self._snapshot is None or (due and not self._taken):
            seats = tuple((place, slot.position, slot.state()) for place, slot in cycle.seated.items())
            needed = [slot for slot, seat in zip(cycle.seated.values(), seats, strict=True) if seat[2] != FAILED]
            oldest = min(needed, key=lambda slot: slot.position).origin if needed else cycle.outer.at(cycle.next_input)
            turns = cycle.next_input, cycle.ring[0] if cycle.ring else 0, cycle.given, cycle.events, seats
            self._snapshot = Mark(self.position, (oldest, turns, self._heads.cursor, cycle.jumps.cursor))
        return self._snapshot.at(self.position)

    async def skip(self, n: int) -> int | None:
        if (self._readers and self._readers.running) or (self._sloppy and not self.context.replaying):
            return None
        run = await self._on_demand(min(n, self.context.session.max_run_length), skipping=True)
        self.context.passed_over(run)
        return len(run)

    def close(self) -> None:
        self._taken = []
        if self._readers is not None:
            self._readers.close()
        for slot in self._cycle.open_slots():
            discard(slot.begun)
            slot.queue, slot.argument = [], None

    def _least_to_take(self) -> int:
        """Each visit to the slots, and each snapshot, costs as much as many cheap elements from every one of them."""
        slots = len(self._cycle.ring)
        if slots < _LONG_CYCLE or self._sloppy or self.context.exact or self._snapshot is None:
            return 1
        return min(_ROUNDS * slots, self._most_ahead()) if self.context.session.max_run_length >= MAX_RUN_LENGTH else 1

    def _most_ahead(self) -> int:
        return min(_AHEAD_IN_ALL, MAX_RUN_BYTES // (self.context.element_bytes + 1), self.context.elements_given)

    async def _on_demand(self, n: int, *, skipping: bool) -> list[Any]:
        cycle = self._cycle
        while True:
            run = cycle.take(self.position, cycle.bound(self.position, n))
            for touched in cycle.touched:
                touched.settle()
            cycle.touched.clear()
            if run or not cycle.ring:
                return run
            if (slot := cycle.seated.get(cycle.ring[0])) is not None:
                await self._fill(slot, cycle.need(cycle.bound(self.position, n)), skipping)
                await self.context.session.slicer.maybe_yield()
            else:
                cycle.admit(await cycle.outer.pull(self._outer_stride()))

    async def _fill(self, slot: Slot, needed: int, skipping: bool) -> None:
        """Cheap elements are read ahead, a time slice of them in all the slots, so that turns can be taken in bulk."""
        context, slots = self.context, len(self._cycle.ring)
        if context.exact or skipping or slots == 1 or context.session.max_run_length < MAX_RUN_LENGTH:
            return await self._opener.fill(slot, needed, skipping=skipping)
        started = perf_counter()
        await self._opener.fill(slot, max(needed, self._reach), skipping=False)
        if perf_counter() - started > max(SLICE / slots, _CHEAP_READ):
            self._reach = max(1, 3 * self._reach // 4)
        else:
            self._reach = max(1, min(2 * self._reach, self._most_ahead() // slots))

    def _outer_stride(self) -> int:
        """As many outer elements as were used up in a time slice."""
        now = perf_counter()
        quick = now - self._admitted_at < 2 * SLICE and not self.context.exact
        self._stride, self._admitted_at = min(2 * self._stride, 1024) if quick else max(1, self._stride // 4), now
        return 1 if self.context.exact else self._stride
