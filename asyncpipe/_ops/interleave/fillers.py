"""The two ways to fill the slots' queues: on demand and one at a time, or ahead of time and in parallel."""

import asyncio
import math
from collections.abc import Iterable
from time import perf_counter
from typing import TYPE_CHECKING

from asyncpipe._engine.buffers import Capacity, declare_buffer
from asyncpipe._engine.context import Context
from asyncpipe._engine.limits import Autotune, Limit
from asyncpipe._engine.metrics import FULL, SATURATED, STARVED
from asyncpipe._engine.pacing import MAX_RUN_BYTES, MAX_RUN_LENGTH, SLICE, Stride
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import AGAIN
from asyncpipe._engine.stage_group import BUFFER_SIZE, INPUTS_AHEAD, PARALLELISM
from asyncpipe._ops.interleave.cycle import Cycle
from asyncpipe._ops.interleave.slot import Slot, SlotState
from asyncpipe._util.tasks import Wakeup

if TYPE_CHECKING:
    from anyio import CapacityLimiter

_MAX_BULK = 65_536  # Elements that are read early only so that turns can be taken in bulk.
_CHEAP_READ_SECONDS = 100e-6  # Even a read of one element takes a good part of this.
_MAX_OUTER_STRIDE = 1024
# A parallel interleave with a cycle this long takes so many rounds at once, even if it is asked for fewer elements.
_LONG_CYCLE = 64
_ROUNDS_IN_BULK = 32

_MAX_ADMITTED_AT_ONCE = 256
# A tuned queue stretches to its share of so many cheap elements, which is never less than the minimum.
_QUEUED_IN_ALL = 16_384
_MIN_QUEUE_SHARE = 256
_MAX_FIRST_BUFFER_SIZE = 2048
_FIRST_INPUTS_AHEAD = 2
# Each input that is opened ahead may hold a descriptor. So the tuner may open two cycles' worth, within these bounds.
_INPUTS_AHEAD_BOUNDS = 64, 256


def _may_read_early(context: Context) -> bool:
    """Not if the reader may never want those elements, or the user has asked for short runs."""
    return not context.exact and context.session.max_run_length >= MAX_RUN_LENGTH


def _bulk_limit(context: Context) -> int:
    """How many elements may be read early: no more than have been given, so that a peek computes little."""
    return min(_MAX_BULK, MAX_RUN_BYTES // (context.element_bytes + 1), context.elements_given)


class SequentialFiller:
    """Reads only the slot whose turn it is, when the stage is called. It runs on the loop, and has no tasks."""

    def __init__(self, context: Context, cycle: Cycle) -> None:
        self._context = context
        self._cycle = cycle
        self._inner_stride = Stride()
        self._outer_stride = Stride()
        self._admitted_at = 0.0

    async def read(self, position: int, n: int, *, skipping: bool = False) -> AnyRun:
        """Like `Stage.pull`, for a stage at `position`. With `skipping`, an element may be None instead."""
        cycle = self._cycle
        while True:
            run, _ = cycle.take(position, cycle.before_next_jump(position, n), may_open=True)
            if run or not cycle.width:
                return run
            slot = cycle.current()
            if slot is None:
                await cycle.admit(self._next_outer_length())
                continue
            needed = cycle.share_of_current(cycle.before_next_jump(position, n))
            if skipping or not _may_read_early(self._context) or cycle.width == 1:
                await slot.fill(needed, skipping=skipping)
            else:
                await self._fill_ahead(slot, needed)
            if not slot.available:  # A series of empty lists reads no port, and would hold the loop.
                return AGAIN

    async def _fill_ahead(self, slot: Slot, needed: int) -> None:
        """Read cheap elements before their turns, about a time slice of them in all the slots together."""
        width = self._cycle.width
        length = self._inner_stride.length
        started = perf_counter()
        await slot.fill(max(needed, length))
        if perf_counter() - started > max(SLICE / width, _CHEAP_READ_SECONDS):
            fits = 3 * length // 4
        else:
            fits = min(2 * length, _bulk_limit(self._context) // width)
        self._inner_stride.adapt(length, fits)

    def _next_outer_length(self) -> int:
        """About as many outer elements as are used up in a time slice."""
        now = perf_counter()
        exact = self._context.exact
        length = self._outer_stride.length
        was_quick = now - self._admitted_at < 2 * SLICE
        self._admitted_at = now
        fits = min(2 * length, _MAX_OUTER_STRIDE) if was_quick and not exact else length // 4
        length = self._outer_stride.adapt(length, fits)
        return 1 if exact else length


class ParallelLimits:
    """The three limits of a parallel interleave. The stage declares them as it opens, so that they show from the start.

    The tuner changes their values on the loop, unless the user has fixed them.
    """

    def __init__(
        self,
        context: Context,
        cycle_length: int,
        block_length: int,
        parallelism: int | Autotune,
        buffer_size: int | Autotune | None,
        inputs_ahead: int | Autotune | None,
    ) -> None:
        low, high = _INPUTS_AHEAD_BOUNDS
        max_ahead = max(low, min(2 * cycle_length, high))
        self.parallelism = context.limit(PARALLELISM, parallelism, cycle_length, maximum=cycle_length)
        self.buffer_size = context.limit(BUFFER_SIZE, buffer_size, min(2 * block_length, _MAX_FIRST_BUFFER_SIZE))
        self.inputs_ahead = context.limit(INPUTS_AHEAD, inputs_ahead, min(cycle_length, _FIRST_INPUTS_AHEAD), max_ahead)
        declare_buffer(context)


class _Permits:
    """Bounds how many slots are being read at once. It is used on the loop.

    Unless the order is sloppy, one permit is kept back for the slot whose turn it is, which is read without asking. So
    that slot never waits behind others, which may have stalled.
    """

    def __init__(self, parallelism: Limit, cycle_length: int, *, keeps_one_back: bool) -> None:
        self._parallelism = parallelism
        self._cycle_length = cycle_length
        self.keeps_one_back = keeps_one_back  # Call `resize` after changing it.
        self._limiter: CapacityLimiter | None = None
        self._holders: set[Slot] = set()

    @property
    def total(self) -> float:
        """How many the tasks share. If the whole cycle may be read at once, so may the inputs that are opened ahead."""
        parallelism = self._parallelism.value
        return math.inf if parallelism >= self._cycle_length else parallelism - self.keeps_one_back

    def are_used_up(self, reads: int) -> bool:
        parallelism = self._parallelism.value
        return parallelism < self._cycle_length and reads >= parallelism

    async def acquire(self, slot: Slot) -> None:
        if self._parallelism.value >= self._cycle_length:
            return
        from anyio import CapacityLimiter, WouldBlock  # Imported late, because most interleaves never need it.

        if self._limiter is None:
            self._limiter = CapacityLimiter(self.total)
        try:
            self._limiter.acquire_on_behalf_of_nowait(slot)  # The other form gives up a turn of the loop every time.
        except WouldBlock:
            await self._limiter.acquire_on_behalf_of(slot)
        self._holders.add(slot)

    def release(self, slot: Slot) -> None:
        """Give back the slot's permit, if it holds one."""
        if slot in self._holders:
            assert self._limiter is not None
            self._holders.remove(slot)
            self._limiter.release_on_behalf_of(slot)

    def resize(self) -> None:
        if self._limiter is not None:
            self._limiter.total_tokens = self.total


class _Monitor:
    """Tells the tuner what holds the interleave up. It is used on the loop.

    One probe counts all reads. The other counts *late openings*: first reads of the inputs after the first cycle. If
    the stage waits for those, it should open more inputs ahead.
    """

    def __init__(self, context: Context, permits: _Permits) -> None:
        self._permits = permits
        self._reads = context.probe()
        self._openings = context.probe("opening")
        self._full_queues = 0

    def worked(self, seconds: float) -> None:
        self._reads.worked(seconds)

    def set_waiting(self, waiting: bool, *, for_opening: bool = False) -> None:
        self._reads.set(STARVED, waiting)
        self._openings.set(STARVED, for_opening)
        self._openings.set(SATURATED, for_opening)

    def add_full_queues(self, change: int) -> None:
        self._full_queues += change
        self._reads.set(FULL, self._full_queues > 0)

    def read_started(self, *, is_opening: bool) -> None:
        self._count(started=1, finished=0, is_opening=is_opening)

    def read_finished(self, *, is_opening: bool, failed: bool) -> None:
        self._count(started=0, finished=1, is_opening=is_opening)
        if failed:
            self._reads.call_failed()
            if is_opening:
                self._openings.call_failed()

    def close(self) -> None:
        self._reads.close()
        self._openings.close()

    def _count(self, *, started: int, finished: int, is_opening: bool) -> None:
        running = self._reads.running + started - finished
        self._reads.calls(finished, running, self._permits.are_used_up(running))
        if is_opening:
            openings = self._openings
            openings.calls(finished, openings.running + started - finished, bool(openings.state & STARVED))


class _FirstStride:
    """The length of the first run to ask a new input for. All the slots of a stage share it, on the loop.

    Inputs tend to be alike, and a short one would end before its own runs had grown.
    """

    def __init__(self) -> None:
        self.length = 1

    def learn(self, length: int, *, from_first_run: bool) -> None:
        if from_first_run or length > self.length:
            self.length = length


class _Prefetcher:
    """Keeps one slot's queue filled up to its capacity, with a task on the loop that holds a permit only to read."""

    def __init__(
        self,
        context: Context,
        slot: Slot,
        capacity: Capacity,
        permits: _Permits,
        monitor: _Monitor,
        first_stride: _FirstStride,
        *,
        opens_late: bool,
    ) -> None:
        self.opens_late = opens_late  # Whether its first read is a late opening that has yet to finish.
        self.arrived = Wakeup()  # A read has finished.
        self._context = context
        self._slot = slot
        self._capacity = capacity
        self._permits = permits
        self._monitor = monitor
        self._first_stride = first_stride
        self._may_read = Wakeup()
        self._has_task = False
        self._is_reading = False
        capacity.add(slot.available)

    def start(self) -> None:
        """Start the task, unless there are no permits for tasks. It would then wait, and keep its slot, for ever."""
        if not self._has_task and self._permits.total:
            self._has_task = True
            self._context.spawn(self._keep_filled())

    def wake(self) -> None:
        self._may_read.set()

    async def read_for_turn(self) -> None:
        """It has the turn and nothing ready. Read it in the caller's task, or wait for the read that is under way."""
        if self._is_reading:
            self._permits.release(self._slot)  # That read goes on under the permit that is kept back.
            await self.arrived.wait()
        else:
            await self._read()

    def free_taken(self) -> None:
        """Make room for the elements that the cycle has taken."""
        capacity = self._capacity
        if capacity.held:  # The elements of a list, and a failure, are never counted.
            capacity.remove(capacity.held - self._slot.available)
            if capacity.has_room():
                self._may_read.set()

    def close(self) -> None:
        """The slot has no more to give, or the stage is closing."""
        self._capacity.remove(self._capacity.held)
        self._capacity.end()

    async def _keep_filled(self) -> None:
        slot = self._slot
        while not slot.ended:
            if self._is_reading:
                await self._may_read.wait()
            elif not self._capacity.room():
                self._monitor.add_full_queues(1)
                await self._may_read.wait()
                self._monitor.add_full_queues(-1)
            else:
                # Opening a slot reads no port. Without this, a whole cycle could be opened in one turn of the loop.
                await self._context.session.slicer.maybe_yield()
                await self._permits.acquire(slot)
                if not self._is_reading and not slot.ended and self._capacity.room():
                    await self._read()
                self._permits.release(slot)

    async def _read(self) -> None:
        slot = self._slot
        capacity = self._capacity
        is_first = slot.state is not SlotState.OPEN
        if is_first:
            capacity.stride = self._first_stride.length
        self._monitor.read_started(is_opening=self.opens_late)
        self._is_reading = True
        count = await slot.fill(max(1, capacity.room()))
        self._is_reading = False
        if self._context.closed:  # The user's code swallowed the cancellation.
            raise asyncio.CancelledError
        capacity.add(count)
        self._first_stride.learn(capacity.stride, from_first_run=is_first)
        self._monitor.read_finished(is_opening=self.opens_late, failed=slot.state is SlotState.FAILED)
        self.opens_late = False
        if slot.ended:
            capacity.end()
        self.arrived.set()
        self._may_read.set()


class ParallelFiller:
    """Reads the slots ahead of their turns, with a `_Prefetcher` for each, and one more task that admits new slots.

    It runs on the loop. Making one starts the tasks, and they end when the stage closes.
    """

    def __init__(self, context: Context, cycle: Cycle, limits: ParallelLimits, *, sloppy: bool) -> None:
        self._context = context
        self._cycle = cycle
        self._limits = limits
        self._sloppy = sloppy
        self._permits = _Permits(limits.parallelism, cycle.length, keeps_one_back=not sloppy or context.replaying)
        self._monitor = _Monitor(context, self._permits)
        self._first_stride = _FirstStride()
        self._prefetchers: dict[Slot, _Prefetcher] = {}
        self._slot_wanted = Wakeup()
        self._slot_admitted = Wakeup()
        cycle.begin_read_ahead()
        if context.replaying:
            cycle.speculate()
            context.at_replay_end.add(self._end_replay)
        context.listen(limits.parallelism, self._on_parallelism_changed)
        context.listen(limits.buffer_size, self._on_buffer_size_changed)
        context.listen(limits.inputs_ahead, self._slot_wanted.set)
        self._prefetch(cycle.slots())
        context.spawn(self._keep_admitting())

    async def read(self, position: int, n: int) -> AnyRun:
        """Like `Stage.pull`, for a stage at `position`."""
        cycle = self._cycle
        replaying = self._context.replaying
        sloppy = self._sloppy and not replaying  # A replay makes only the jumps that are in the log.
        while True:
            started = perf_counter()
            run, visited = cycle.take(position, cycle.before_next_jump(position, n), may_jump=sloppy)
            if replaying:
                cycle.note_taken(visited)
            self._free(visited)
            self._monitor.set_waiting(False)
            self._monitor.worked(perf_counter() - started)
            if run or not cycle.width:
                return run
            if replaying:
                cycle.need(cycle.before_next_jump(position, n))
            if sloppy:
                await self._wait_for_any()
            else:
                await self._wait_for_turn()

    def efficient_length(self) -> int:
        """How many elements are worth taking at once. In a long cycle, a visit to each slot costs as much as many."""
        width = self._cycle.width
        if width < _LONG_CYCLE or self._sloppy or not _may_read_early(self._context):
            return 1
        return min(_ROUNDS_IN_BULK * width, _bulk_limit(self._context))

    def close(self) -> None:
        for prefetcher in self._prefetchers.values():
            prefetcher.close()
        self._prefetchers.clear()
        self._monitor.close()

    async def _wait_for_turn(self) -> None:
        slot = self._cycle.current()
        if slot is None:
            self._monitor.set_waiting(True)
            await self._slot_admitted.wait()
        else:
            prefetcher = self._prefetchers[slot]
            self._monitor.set_waiting(True, for_opening=prefetcher.opens_late)
            await prefetcher.read_for_turn()

    async def _wait_for_any(self) -> None:
        # No active slot is ready, so each that has not been drained has a prefetcher.
        for_opening = any(self._prefetchers[slot].opens_late for slot in self._cycle.active_slots() if not slot.ended)
        self._monitor.set_waiting(True, for_opening=for_opening)
        arrivals = [prefetcher.arrived.wait() for prefetcher in self._prefetchers.values()]
        await asyncio.wait([*arrivals, self._slot_admitted.wait()], return_when=asyncio.FIRST_COMPLETED)

    def _free(self, visited: Iterable[Slot]) -> None:
        for slot in visited:
            prefetcher = self._prefetchers.get(slot)
            if prefetcher is None:
                continue
            prefetcher.free_taken()
            if slot.ended and not slot.available:
                prefetcher.close()
                del self._prefetchers[slot]
        if self._slots_wanted() > 0:
            self._slot_wanted.set()

    def _slots_wanted(self) -> int:
        return self._cycle.length + self._limits.inputs_ahead.value - self._cycle.slot_count

    async def _keep_admitting(self) -> None:
        while not self._cycle.outer_ended:
            if (wanted := self._slots_wanted()) > 0:
                self._prefetch(await self._cycle.admit(min(wanted, _MAX_ADMITTED_AT_ONCE)))
                self._slot_admitted.set()
            else:
                await self._slot_wanted.wait()

    def _prefetch(self, slots: Iterable[Slot]) -> None:
        context = self._context
        cycle_length = self._cycle.length
        longest_run = max(_MIN_QUEUE_SHARE, _QUEUED_IN_ALL // cycle_length)
        for slot in slots:
            if slot.ended:
                continue
            if context.replaying:
                slot.speculate()
            capacity = Capacity(context, self._limits.buffer_size, longest_run, newest=slot.newest)
            opens_late = slot.state is not SlotState.OPEN and slot.position >= cycle_length
            prefetcher = _Prefetcher(
                context, slot, capacity, self._permits, self._monitor, self._first_stride, opens_late=opens_late
            )
            self._prefetchers[slot] = prefetcher
            prefetcher.start()

    def _end_replay(self) -> None:
        self._permits.keeps_one_back = not self._sloppy
        self._on_parallelism_changed()

    def _on_parallelism_changed(self) -> None:
        self._permits.resize()
        for prefetcher in self._prefetchers.values():
            prefetcher.start()

    def _on_buffer_size_changed(self) -> None:
        for prefetcher in self._prefetchers.values():
            prefetcher.wake()
