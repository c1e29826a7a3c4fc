"""`shuffle` through a buffer. `permute.py` has the `shuffle()` of an input with random access, which needs none.

The order. Each input takes one *step*: it goes into the buffer's empty slot, and once the buffer is full, a hash of the
step's number picks the slot whose element is given. When the input has ended, the rest is *flushed* in the order of a
keyed permutation. No choice depends on an element or on timing.

The checkpoint. A mark holds none of the buffer, since the key and the number of steps tell which step's input is in
each slot. It holds an *anchor*: the input's mark at some step no later than that of the oldest element in the buffer. A
restore opens the input there, fetches the elements that were held, and skips those in between, which were given.

Say that the buffer has 3 slots, and that steps 2, 3 and 4 empty slots 1, 1 and 0:

    step    the buffer with its input    given
    2       0 1 2                        1
    3       0 3 2                        3
    4       0 4 2                        0

After these five steps it holds the inputs 2 and 4. A restore from an anchor at step 0 skips two inputs, reads one,
skips one and reads one. The stage adds an anchor now and then, and forgets those that it no longer needs, so how far
back a restore starts depends on the buffer's size and not on the length of the pass.

Failures. An ordinary failure is shuffled like any element. An uncertain one may not be overtaken (see `Failure`), so
it *bypasses* the buffer: it is given at once, and takes no step. Steps and input positions then differ, so the replay
log records before which step each bypass came.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema, count, optional
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Flushes
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.randomness import Seeding, derive, hashes
from asyncpipe._engine.runs import AnyRun, cut
from asyncpipe._engine.stage import AGAIN, MaybeAgain, Stage
from asyncpipe._engine.stage_group import BUFFER_SIZE
from asyncpipe._ops.permutation import Permutation
from asyncpipe._ops.row_pool import RowPool, as_tickets

_UNBOUNDED = 1 << 62  # The size of a buffer that takes the whole input.
_MIN_HASHED_STEPS = 256  # NumPy is slow for a few values at a time, so at least so many steps are hashed together.
_MAX_HASHED_STEPS = 4096  # Bounds the memory that it takes to work through many steps.
_REFILL_LENGTH = 4096  # A restore gathers at least so many elements at a time, if there are that many.
_MIN_TIMED_RUN = 512  # No run is cut shorter than this to fit a time slice.
_MIN_ANCHOR_SPACING = 8  # In steps.
_MIN_BULK_STEPS = 256  # For fewer steps, a loop is quicker than NumPy.
_MIN_COLUMN_RUN = 4096  # Each run of columns has a cost for every column, which so many rows hide.

_Anchor = tuple[Mark, int, LogCursor]  # The input's mark, the number of steps, and the cursor of the log of bypasses.


@dataclass(eq=False, repr=False)
class ShuffleBase(Unary):
    """What the two immutable nodes of `shuffle` share. The input decides which is used, so they have one kind."""

    kind = "shuffle"
    skips_by_count = True
    selects = True
    ignores_values = True

    buffer_size: int | None  # None stands for the whole input.
    seeding: Seeding

    def arguments(self) -> dict[str, Any]:
        return {
            "buffer_size": self.buffer_size,
            "seed": self.seeding.seed,
            "reshuffle_each_iteration": self.seeding.each_epoch,
        }

    def randomness(self) -> Seeding:
        return self.seeding

    def nondeterminism_reason(self) -> str | None:
        return self.seeding.nondeterminism_reason()

    def repeated_order_warning(self) -> str | None:
        if self.seeding.seed is None or not self.seeding.each_epoch:
            return None
        return (
            f"{self.name} repeated the order of the pass before, since it has a seed and both were epoch 0; "
            "use open(epoch=n) or repeat() for a new order, or pass reshuffle_each_iteration=False to keep it"
        )

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()


@dataclass(eq=False, repr=False)
class Shuffle(ShuffleBase):
    """The immutable node of a `shuffle` through a buffer."""

    flushes = True

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ShuffleStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The anchor, the steps taken, the inputs used, and how many were flushed if the flush has begun."""
        anchor = MarkOf(self.input), count, POSITION_LOG
        return anchor, count, count, optional(count)

    def state_is_consistent(self, mark: Mark) -> bool:
        """Each input since the anchor has either taken a step, or has its bypass in the log.

        A flush gives no more than was left in the buffer, where one slot is empty between steps.
        """
        anchor, steps, consumed, flushed = mark.state
        if flushed is not None and flushed > min(steps, (self.buffer_size or _UNBOUNDED) - 1):
            return False
        _, anchor_step, cursor = anchor
        return bool(anchor_step <= steps and 0 <= _bypasses_since(anchor, steps, consumed) <= len(list(cursor)))


def _bypasses_since(anchor: _Anchor, steps: int, consumed: int) -> int:
    """How many inputs have taken no step between `anchor` and the point with these counts."""
    input_mark, anchor_step, _ = anchor
    return (consumed - input_mark.position) - (steps - anchor_step)


class _Schedule:
    """Which slot each step empties, and so which step's input each slot holds. It is used on the loop.

    The first `size` steps fill the slots in order. From step `size - 1` on each step empties a slot, and the next
    step's input goes there. All this follows from the key, and the fields only save working it out again.
    """

    def __init__(self, key: int, size: int) -> None:
        self._key = key
        self._size = size
        self._emptied: list[int] = []  # For some consecutive steps.
        self._first_emptied = 0  # The first of those steps.
        self._occupants: Any = None  # The array that `occupants` gave last.
        self._occupants_steps = size  # The number of steps that it accounts for.

    def emptied(self, start: int, stop: int) -> list[int]:
        """The slots that the steps from `start` up to `stop` empty."""
        if start < self._first_emptied or stop > self._first_emptied + len(self._emptied):
            self._first_emptied = start
            self._emptied = self.emptied_array(start, max(stop, start + _MIN_HASHED_STEPS)).tolist()
        return self._emptied[start - self._first_emptied : stop - self._first_emptied]

    def occupants(self, steps: int, oldest: int) -> Any:
        """An array with the step whose input each slot holds after `steps` steps. The empty slot has `steps` itself.

        The caller knows that no input from before step `oldest` is still held, so those steps need no hashing. `steps`
        must not fall from one call to the next.
        """
        if steps < self._size:
            return np.arange(steps)
        if self._occupants is None:
            self._occupants = np.arange(self._size)
        for start in range(max(self._occupants_steps, oldest), steps, _MAX_HASHED_STEPS):
            stop = min(start + _MAX_HASHED_STEPS, steps)
            # Where a slot occurs twice, NumPy keeps the last value, which is the later step.
            self._occupants[self.emptied_array(start - 1, stop - 1)] = np.arange(start, stop)
        self._occupants_steps = steps
        (empty_slot,) = self.emptied(steps - 1, steps)
        self._occupants[empty_slot] = steps
        return self._occupants

    def filled(self, start: int, stop: int) -> Any:
        """An array with the slot that each step from `start` up to `stop` puts its input in."""
        middle = min(max(start, self._size), stop)
        return np.concatenate([np.arange(start, middle), self.emptied_array(middle - 1, stop - 1)])

    def emptied_array(self, start: int, stop: int) -> Any:
        """Like `emptied`, for many steps."""
        return (hashes(self._key, start, stop) % np.uint64(self._size)).astype(np.int64)


class _Buffer:
    """The elements that a shuffle holds. It knows nothing of marks or failures, and is used on the loop.

    Attributes:
        steps: How many elements have been put in.
        flushed: How many have been given since the input ended, or None if it has not.
    """

    def __init__(self, key: int, size: int, steps: int, flushed: int | None) -> None:
        """Unless `steps` is 0, it needs `vacancies` and `refill` before anything else."""
        self.size = size
        self.steps = steps
        self.flushed = flushed
        self._key = key
        self._schedule = _Schedule(key, size)
        self._slots: Any = []  # A list of elements, or an array of their tickets.
        self._vacant: Any = object()  # What a slot without an element has.
        self._empty_slot: int | None = None  # There is one from the first element given until the flush.
        self._flush_order: Permutation | None = None

    def __len__(self) -> int:
        if self._empty_slot is not None:
            return len(self._slots) - 1
        return len(self._slots) - (self.flushed or 0)

    @property
    def silent_steps(self) -> int:
        """How many more steps only fill it, and give nothing."""
        return max(0, self.size - 1 - self.steps)

    def exchange(self, elements: Any) -> Any:
        """Take a step for each of `elements`, and return what those steps give."""
        slots = self._slots
        silent = self.silent_steps
        self.steps += len(elements)
        if silent:
            slots += elements[:silent]
            elements = elements[silent:]
        if not elements:
            return []
        empty = self._empty_slot
        if empty is None:
            empty = len(slots)
            slots.append(self._vacant)
        if type(slots) is array and len(elements) >= _MIN_BULK_STEPS:
            return self._exchange_in_bulk(elements, empty)
        given = []
        for element, slot in zip(elements, self._schedule.emptied(self.steps - len(elements), self.steps), strict=True):
            slots[empty] = element
            given.append(slots[slot])
            empty = slot
        slots[empty] = self._vacant
        self._empty_slot = empty
        return given

    def _exchange_in_bulk(self, tickets: Any, empty: int) -> Any:
        """The loop of `exchange`, in NumPy. Each ticket but the first goes to the slot that the step before emptied."""
        slots = np.frombuffer(self._slots, np.int64)
        inputs = np.frombuffer(tickets, np.int64)
        count = len(inputs)
        emptied = self._schedule.emptied_array(self.steps - count, self.steps)
        slots[empty] = inputs[0]
        given = slots[emptied]
        # A step that empties a slot again gives what was put there after the last time. Sorting finds those pairs.
        bits = count.bit_length()
        keys = np.sort(emptied << bits | np.arange(count))
        steps = keys & ((1 << bits) - 1)
        again = np.flatnonzero(keys[1:] >> bits == keys[:-1] >> bits)
        given[steps[again + 1]] = inputs[steps[again] + 1]
        slots[emptied[:-1]] = inputs[1:]  # Where a slot occurs twice, NumPy keeps the later value.
        self._empty_slot = int(emptied[-1])
        return as_tickets(given)

    def oldest_step(self, at_least: int) -> int:
        """The step of the oldest element that it holds, which is known to be `at_least`."""
        if self.steps < self.size:
            return 0
        return int(self._schedule.occupants(self.steps, at_least).min())

    def begin_flush(self) -> None:
        self.flushed = 0
        self._order_for_flush()

    def flush(self, n: int) -> list[Any]:
        """Up to `n` of the elements that were left when the input ended."""
        assert self._flush_order is not None and self.flushed is not None
        slots = self._slots
        given = []
        for slot in self._flush_order.at(range(self.flushed, min(self.flushed + n, len(slots)))):
            given.append(slots[slot])
            slots[slot] = self._vacant
        self.flushed += len(given)
        return given

    def vacancies(self, oldest: int) -> Iterator[tuple[list[int], list[int]]]:
        """For a restore: the slots that held elements, and the rising steps of those, none of which is before `oldest`.

        They come in parts, which may be empty, and each of which takes about a time slice to find.
        """
        for stop in range(oldest, self.steps, _MAX_HASHED_STEPS):
            self._schedule.occupants(stop, oldest)
            yield [], []
        occupants = self._schedule.occupants(self.steps, oldest).copy()
        self._slots = [self._vacant] * len(occupants)
        places = np.arange(len(occupants))  # Where each slot's element is now, or -1 if it has been flushed.
        if self.steps >= self.size:
            (self._empty_slot,) = self._schedule.emptied(self.steps - 1, self.steps)
        if self.flushed is not None:
            empty_slot = self._empty_slot
            order = self._order_for_flush()
            for start in range(0, self.flushed, _MAX_HASHED_STEPS):
                places[order.at(range(start, min(start + _MAX_HASHED_STEPS, self.flushed)))] = -1
                yield [], []
            if empty_slot is not None:  # The last slot's element has moved there.
                places[-1] = places[empty_slot]
        for start in range(oldest, self.steps, _MAX_HASHED_STEPS):
            steps = np.arange(start, min(start + _MAX_HASHED_STEPS, self.steps))
            slots = self._schedule.filled(start, start + len(steps))
            held = (occupants[slots] == steps) & (places[slots] >= 0)
            yield places[slots[held]].tolist(), steps[held].tolist()

    def refill(self, slots: list[int], elements: Sequence[Any]) -> None:
        """Put `elements` in slots that `vacancies` has given."""
        for slot, element in zip(slots, elements, strict=True):
            self._slots[slot] = element

    def hold_tickets(self, tickets_for: Callable[[list[Any]], Sequence[int]]) -> None:
        """From now on it is given tickets. Those for the elements that it has take their slots."""
        slots = [slot for slot, element in enumerate(self._slots) if element is not self._vacant]
        tickets = tickets_for([self._slots[slot] for slot in slots])
        self._vacant = 0
        self._slots = array("q", [0]) * len(self._slots)
        self.refill(slots, tickets)

    def clear(self) -> None:
        self._slots = []

    def _order_for_flush(self) -> Permutation:
        """Move the last slot's element into the empty one, so that a permutation of the slots meets no gap."""
        if self._empty_slot is not None:
            self._slots[self._empty_slot] = self._slots[-1]
            self._slots.pop()
            self._empty_slot = None
        self._flush_order = Permutation(derive(self._key, 1), len(self._slots))
        return self._flush_order


class _Refill:
    """Finds out, a little at a time, which inputs a restored buffer held, and puts them in. It is used on the loop.

    Attributes:
        slots: Those that have been found, and are still empty.
        positions: Where in the input their elements are.
        count: How many elements have been put in.
    """

    def __init__(self, buffer: _Buffer, anchor: _Anchor, bypass_steps: list[int]) -> None:
        input_mark, anchor_step, _ = anchor
        self.slots: list[int] = []
        self.positions: list[int] = []
        self.count = 0
        self._buffer = buffer
        self._vacancies = buffer.vacancies(anchor_step)
        self._offset = input_mark.position - anchor_step
        self._bypass_steps = np.array(bypass_steps, np.int64)

    def find_more(self) -> bool:
        """Work for about a time slice. Returns False if all the slots had been found already."""
        found = next(self._vacancies, None)
        if found is None:
            return False
        slots, steps = found
        self.slots += slots
        # An element lies as far beyond the anchor's input as there were steps and bypasses between the two.
        bypasses = np.searchsorted(self._bypass_steps, steps, "right")
        self.positions += (self._offset + np.array(steps, np.int64) + bypasses).tolist()
        return True

    def put(self, elements: Sequence[Any]) -> None:
        """Fill `slots` with the elements at `positions`."""
        self._buffer.refill(self.slots, elements)
        self.count += len(elements)
        self.slots = []
        self.positions = []


class _ShuffleStage(Stage):
    """Feeds the buffer, lets uncertain failures bypass it, and keeps the anchors. It runs on the loop.

    From the first run of columns on, the elements are in a `RowPool`, and the buffer shuffles their tickets.
    """

    def __init__(self, node: Shuffle, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        anchor, steps, consumed, flushed = state_of(mark, ((None, 0, None), 0, 0, None))
        input_mark, anchor_step, cursor = anchor
        self._input = TrackedInput(ColumnPort(context, node.input, input_mark))
        self._bypasses = context.replay_log(cursor)
        # The first anchor is the latest one that is not past the oldest element in the buffer.
        self._anchors: deque[_Anchor] = deque([(self._input.port.mark(), anchor_step, self._bypasses.cursor)])
        size = min(node.buffer_size or _UNBOUNDED, _UNBOUNDED)
        self._key = context.random_key(node.seeding)
        self._buffer = _Buffer(self._key, size, steps, flushed)
        self._flushes = Flushes(context)
        self._consumed: int = consumed  # How many inputs have taken a step or bypassed the buffer.
        self._unused: AnyRun = []  # Inputs that were read beyond those.
        self._pool: RowPool | None = None
        self._may_hold_failures = False
        # In a large buffer each step misses the processor's cache, so a full run could outlast a time slice.
        self._timer = context.shared(CallTimer)
        self._refill: _Refill | None = None
        self.held = 0
        if node.buffer_size:
            context.limit(BUFFER_SIZE, node.buffer_size, node.buffer_size)  # Only for the statistics.

    async def pull(self, n: int) -> AnyRun:
        buffer = self._buffer
        n = min(n, max(self._timer.stride, _MIN_TIMED_RUN if self._pool is None else _MIN_COLUMN_RUN))
        given: AnyRun = []
        while not given and buffer.flushed is None:
            wanted = self._flushes.allow(self._input.position, self._inputs_needed(n))
            run = self._unused or (await self._input.pull(wanted) if wanted else [])
            if not run:
                buffer.begin_flush()
                break
            started = perf_counter()
            given = self._consume(run, n)
            if given:
                self._timer.learn(len(given), started)
        if not given:
            given = self._from_buffer(buffer.flush(n))
        self.held = len(buffer)
        if not given and self._flushes.go_on(self._consumed):
            self._start_afresh()
            return AGAIN
        return given

    def _start_afresh(self) -> None:
        """An earlier `drain()` has emptied the buffer here, and the input goes on."""
        self._anchors = deque([(self._input.at(self._consumed), 0, self._bypasses.cursor)])
        self._buffer = _Buffer(self._key, self._buffer.size, 0, None)
        self._pool = None

    def mark(self) -> Mark:
        return Mark(self.position, (self._anchors[0], self._buffer.steps, self._consumed, self._buffer.flushed))

    def input_needed(self, stop: int) -> int:
        return stop

    def close(self) -> None:
        self._buffer.clear()
        self._pool = None
        self._unused = []

    async def restore(self) -> MaybeAgain:
        if self._refill is None:
            anchor = self._anchors[0]
            bypass_steps = []
            for _ in range(_bypasses_since(anchor, self._buffer.steps, self._consumed)):
                bypass_steps.append(self._bypasses.peek())
                self._bypasses.advance()
            self._refill = _Refill(self._buffer, anchor, bypass_steps)
        refill = self._refill
        has_more = refill.find_more()
        if has_more and len(refill.slots) < _REFILL_LENGTH:
            return AGAIN
        elements = await self._input.refetch(refill.positions, refill.positions[-1] + 1 if has_more else self._consumed)
        self._may_hold_failures |= type(elements) is RunWithFailures
        refill.put(self._for_buffer(elements))
        if has_more:
            return AGAIN
        if refill.count != len(self._buffer):
            raise state_mismatch(
                self.context.name, "it held elements from before the place that the state goes back to"
            )
        self._refill = None
        return None

    def _inputs_needed(self, n: int) -> int:
        """How many inputs it takes to give `n` elements."""
        needed = self._buffer.silent_steps + n
        next_bypass: int | None = self._bypasses.peek()
        if next_bypass is None:
            return needed
        # This is a replay, which must not read beyond a failure that may be its last element.
        # That failure may come after a fresh start, which counts the steps from 0.
        return max(1, min(needed, next_bypass - self._buffer.steps + 1))

    def _for_buffer(self, run: AnyRun) -> Sequence[Any]:
        """What the buffer is to hold for the elements of `run`."""
        if self._pool is None:
            if isinstance(run, list):
                return run
            self._pool = RowPool(self._buffer.size)
            self._buffer.hold_tickets(self._pool.put)
        return self._pool.put(run)

    def _from_buffer(self, entries: list[Any]) -> AnyRun:
        """The run for what the buffer has given."""
        if self._pool is not None and entries:
            return self._pool.pop(entries)
        return as_run(entries) if self._may_hold_failures else entries

    def _consume(self, run: AnyRun, n: int) -> AnyRun:
        """Use one or more inputs from the start of `run`, and keep the rest. Returns up to `n` elements to give."""
        steps = min(len(run), self._buffer.silent_steps + n)
        if type(run) is RunWithFailures:
            self._may_hold_failures = True
            steps = _count_before_uncertain(run, steps)
            if not steps:
                return self._bypass(run)
        self._unused = cut(run, steps)
        given = self._buffer.exchange(self._for_buffer(run[:steps] if self._unused else run))
        self._consumed += steps
        self._update_anchors()
        return self._from_buffer(given)

    def _bypass(self, run: RunWithFailures) -> AnyRun:
        self._bypasses.record(self._buffer.steps)
        self._unused = RunWithFailures(run[1:])
        self._consumed += 1
        return cut(run, 0, 1)

    def _update_anchors(self) -> None:
        """Finding the oldest element means looking at every slot, so this is done once for each half of the buffer."""
        anchors = self._anchors
        buffer = self._buffer
        self._input.forget_before(self._consumed)
        if buffer.steps - _step_of(anchors[-1]) < max(buffer.size // 2, _MIN_ANCHOR_SPACING):
            return
        anchors.append((self._input.at(self._consumed), buffer.steps, self._bypasses.cursor))
        oldest = buffer.oldest_step(at_least=_step_of(anchors[0]))
        while len(anchors) > 1 and _step_of(anchors[1]) <= oldest:
            anchors.popleft()


def _step_of(anchor: _Anchor) -> int:
    return anchor[1]


def _count_before_uncertain(run: list[Any], limit: int) -> int:
    """How many elements of `run` come before its first uncertain failure, up to `limit`."""
    for index, element in enumerate(islice(run, limit)):
        if type(element) is Failure and element.uncertain:
            return index
    return limit
