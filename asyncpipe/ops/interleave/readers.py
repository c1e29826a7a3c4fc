"""The task group of a parallel interleave: a worker and a bounded queue for each open input."""

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING

from asyncpipe.engine.capacity import Capacity
from asyncpipe.engine.context import Context
from asyncpipe.engine.wakeup import Wakeup
from asyncpipe.ops.interleave.cycle import Cycle
from asyncpipe.ops.interleave.opener import Opener
from asyncpipe.ops.interleave.settings import Settings
from asyncpipe.ops.interleave.slot import Slot

if TYPE_CHECKING:
    from anyio import CapacityLimiter

_QUEUED_IN_ALL = 32_768  # cheap elements in all the queues together


class Readers:
    """Workers hold a permit only while they read.

    In order, one permit is kept for the slot whose turn it is: the stage's own reader uses it, so that slot never
    waits behind the others.
    """

    def __init__(self, context: Context, settings: Settings, cycle: Cycle, opener: Opener) -> None:
        self._context, self._settings, self._cycle, self._opener = context, settings, cycle, opener
        meter, length = context.meter, settings.cycle_length
        self._parallelism = meter.limit("parallelism", settings.parallelism, length, maximum=length)
        self._buffer = meter.limit("buffer_size", settings.buffer_size, 2 * min(settings.block_length, 1024))
        self._ahead = meter.limit("inputs_ahead", settings.inputs_ahead, min(length, 2), minimum=0, maximum=length)
        meter.busy_time, meter.buffered = meter.busy_time or 0.0, meter.buffered or 0
        self._permits: CapacityLimiter | None = None
        self._permitted: set[Slot] = set()
        self._vacancy, self._input_arrived = Wakeup(), Wakeup()
        self.running = False

    def start(self) -> None:
        context = self._context
        self.running = self._cycle.outer.port.buffered = True
        context.listen(self._parallelism, self._resize)
        context.listen(self._buffer, self._wake_workers)
        context.listen(self._ahead, self._vacancy.set)
        self._employ(self._cycle.open_slots())
        context.spawn(self._feed())

    def settle(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            slot.settle()
        if self._wanted_inputs() > 0:
            self._vacancy.set()

    async def wait_for_turn(self, slot: Slot | None) -> None:
        if slot is None:
            await self._input_arrived.wait()
        elif slot.reading:
            self._release(slot)  # it now reads on the permit that is kept for the turn
            await slot.arrived.wait()
        else:
            await self._fill(slot)

    async def wait_for_any(self) -> None:
        waits = [slot.arrived.wait() for slot in self._cycle.seated.values()]
        await asyncio.wait([*waits, self._input_arrived.wait()], return_when=asyncio.FIRST_COMPLETED)

    def close(self) -> None:
        for slot in self._cycle.open_slots():
            if slot.capacity is not None:
                slot.capacity.remove(slot.capacity.held)
                slot.capacity = None

    def _wanted_inputs(self) -> int:
        return self._settings.cycle_length + self._ahead.value - len(self._cycle.seated) - len(self._cycle.upcoming)

    async def _feed(self) -> None:
        cycle = self._cycle
        while not cycle.outer.ended:
            if (wanted := self._wanted_inputs()) > 0:
                self._employ(cycle.admit(await cycle.outer.fetch(min(wanted, 256))))
                self._input_arrived.set()
            else:
                await self._vacancy.wait()

    def _employ(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            slot.arrived, slot.freed = Wakeup(), Wakeup()
            if not slot.ended:
                longest = max(64, _QUEUED_IN_ALL // self._settings.cycle_length)
                slot.capacity = Capacity(self._context, self._buffer, longest)
                slot.capacity.add(slot.available)
                self._context.spawn(self._work(slot, slot.capacity))

    async def _work(self, slot: Slot, capacity: Capacity) -> None:
        while not slot.ended:
            if slot.reading or not capacity.room():
                await slot.freed.wait()
                continue
            await self._acquire(slot)
            if not slot.reading and not slot.ended and capacity.room():
                await self._fill(slot)
            self._release(slot)

    async def _fill(self, slot: Slot) -> None:
        assert slot.capacity is not None
        await self._opener.fill(slot, max(1, slot.capacity.room()))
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
