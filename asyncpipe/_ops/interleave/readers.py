"""The task group of a parallel interleave: a worker and a bounded queue for each open input."""

import asyncio
import weakref
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from asyncpipe._engine.buffers import Capacity, declare_buffer
from asyncpipe._engine.context import Context
from asyncpipe._engine.metrics import FULL, SATURATED, STARVED, Probe
from asyncpipe._ops.interleave.cycle import Cycle
from asyncpipe._ops.interleave.opener import Opener
from asyncpipe._ops.interleave.settings import Settings
from asyncpipe._ops.interleave.slot import Slot
from asyncpipe._util.tasks import Wakeup

if TYPE_CHECKING:
    from anyio import CapacityLimiter

_QUEUED_IN_ALL = 16_384  # cheap elements in all the queues together
_SAMPLE = 32


class Readers:
    """Workers hold a permit only while they read.

    In order, one permit is kept for the slot whose turn it is: the stage's own reader uses it, so that slot never
    waits behind the others.
    """

    def __init__(self, context: Context, settings: Settings, cycle: Cycle, opener: Opener) -> None:
        self._context, self._settings, self._cycle, self._opener = context, settings, cycle, opener
        length = settings.cycle_length
        self._parallelism = context.limit("parallelism", settings.parallelism, length, maximum=length)
        self._buffer = context.limit("buffer_size", settings.buffer_size, 2 * min(settings.block_length, 1024))
        most = max(64, min(2 * length, 256))  # each may hold a descriptor
        self._ahead = context.limit("inputs_ahead", settings.inputs_ahead, min(length, 2), maximum=most)
        declare_buffer(context)
        self._permits: CapacityLimiter | None = None
        self._permitted: set[Slot] = set()
        self._vacancy, self._input_arrived = Wakeup(), Wakeup()
        self.running = False
        self._probe: Probe | None = None
        self._opening: Probe | None = None  # of inputs on their way to a first element, after the first cycle
        self._reading = self._full = 0  # slots
        self._stride = 1
        self._unprimed: set[Slot] = set()

    def start(self) -> None:
        context = self._context
        self.running = True
        self._cycle.outer.port.begin_read_ahead()
        self._probe = context.probe()
        self._opening = context.probe("opening")
        context.listen(self._parallelism, self._resize)
        context.listen(self._buffer, self._wake_workers)
        context.listen(self._ahead, self._vacancy.set)
        self._employ(self._cycle.open_slots())
        context.spawn(self._feed())

    def settle(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            slot.settle()
        self._note_wait(False, False)
        if self._wanted_inputs() > 0:
            self._vacancy.set()

    async def wait_for_turn(self, slot: Slot | None) -> None:
        self._note_wait(True, slot in self._unprimed)
        if slot is None:
            await self._input_arrived.wait()
        elif slot.reading:
            self._release(slot)  # it now reads on the permit that is kept for the turn
            await slot.arrived.wait()
        else:
            await self._fill(slot)

    async def wait_for_any(self) -> None:
        self._note_wait(True, not self._unprimed.isdisjoint(self._cycle.seated.values()))
        waits = [slot.arrived.wait() for slot in self._cycle.open_slots()]
        await asyncio.wait([*waits, self._input_arrived.wait()], return_when=asyncio.FIRST_COMPLETED)

    def close(self) -> None:
        for slot in self._cycle.open_slots():
            if slot.capacity is not None:
                slot.capacity.remove(slot.capacity.held)
                slot.capacity = None
        for probe in (self._probe, self._opening):
            if probe is not None:
                probe.close()

    def _note_wait(self, waiting: bool, for_opening: bool) -> None:
        assert self._probe is not None
        assert self._opening is not None
        self._probe.set(STARVED, waiting)
        self._opening.set(STARVED, for_opening)
        self._opening.set(SATURATED, for_opening)

    def _note_reads(self, change: int, opening: bool) -> None:
        assert self._probe is not None
        assert self._opening is not None
        self._reading += change
        limit = self._parallelism.value
        saturated = limit < self._settings.cycle_length and self._reading >= limit
        self._probe.calls(change < 0, self._reading, saturated)
        if opening:
            self._opening.calls(change < 0, self._opening.running + change, bool(self._opening.state & STARVED))

    def _note_full(self, change: int) -> None:
        assert self._probe is not None
        self._full += change
        self._probe.set(FULL, self._full > 0)

    def _measure(self, slot: Slot) -> list[object]:
        return slot.queue[-_SAMPLE:]

    def _wanted_inputs(self) -> int:
        return self._settings.cycle_length + self._ahead.value - len(self._cycle.seated) - len(self._cycle.upcoming)

    async def _feed(self) -> None:
        cycle = self._cycle
        while not cycle.outer.ended:
            if (wanted := self._wanted_inputs()) > 0:
                self._employ(cycle.admit(await cycle.outer.pull_ahead(min(wanted, 256))))
                self._input_arrived.set()
            else:
                await self._vacancy.wait()

    def _employ(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            slot.arrived, slot.freed = Wakeup(), Wakeup()
            if not slot.ended:
                longest = max(256, _QUEUED_IN_ALL // self._settings.cycle_length)
                measure = partial(self._measure, weakref.proxy(slot))  # so that a slot goes without the collector
                slot.capacity = Capacity(self._context, self._buffer, longest, measure)
                slot.capacity.add(slot.available)
                if not slot.opened and slot.position >= self._settings.cycle_length:
                    self._unprimed.add(slot)
                self._context.spawn(self._work(slot, slot.capacity))

    async def _work(self, slot: Slot, capacity: Capacity) -> None:
        try:
            await self._keep_filled(slot, capacity)
        finally:  # a slot may fail, and leave the cycle, with no read of it having returned
            capacity.end()

    async def _keep_filled(self, slot: Slot, capacity: Capacity) -> None:
        while not slot.ended:
            if slot.reading or not capacity.room():
                full = not slot.reading
                self._note_full(full)
                await slot.freed.wait()
                self._note_full(-full)
                continue
            await self._context.session.slicer.maybe_yield()
            await self._acquire(slot)
            if not slot.reading and not slot.ended and capacity.room():
                await self._fill(slot)
            self._release(slot)

    async def _fill(self, slot: Slot) -> None:
        assert slot.capacity is not None
        opening = slot in self._unprimed
        self._note_reads(1, opening)
        first = slot.tracked is None
        if first:  # inputs tend to be alike, and a short one would end before its runs had grown
            slot.capacity.stride = self._stride
        await self._opener.fill(slot, max(1, slot.capacity.room()))
        if self._context.closed:  # the user's code swallowed the cancellation
            raise asyncio.CancelledError
        if first or slot.capacity.stride > self._stride:
            self._stride = slot.capacity.stride
        self._unprimed.discard(slot)
        self._note_reads(-1, opening)
        if slot.failed:
            self._context.group.metrics.utilization().failed += 1
            self._context.group.metrics.utilization("opening").failed += opening
        if slot.ended:
            slot.capacity.end()
        slot.arrived.set()
        slot.freed.set()

    def _permit_count(self) -> float:
        if self._parallelism.value >= self._settings.cycle_length:
            return float("inf")
        return self._parallelism.value - (not self._settings.sloppy)

    async def _acquire(self, slot: Slot) -> None:
        if self._parallelism.value >= self._settings.cycle_length:
            return
        from anyio import CapacityLimiter, WouldBlock

        if self._permits is None:
            self._permits = CapacityLimiter(self._permit_count())
        try:
            self._permits.acquire_on_behalf_of_nowait(slot)
        except WouldBlock:
            await self._permits.acquire_on_behalf_of(slot)
        self._permitted.add(slot)

    def _release(self, slot: Slot) -> None:
        if slot in self._permitted:
            assert self._permits is not None
            self._permitted.remove(slot)
            self._permits.release_on_behalf_of(slot)

    def _resize(self) -> None:
        if self._permits is not None:
            self._permits.total_tokens = self._permit_count()

    def _wake_workers(self) -> None:
        for slot in self._cycle.open_slots():
            slot.freed.set()
