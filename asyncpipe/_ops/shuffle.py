"""`shuffle` through a buffer. What the buffer holds follows from the key and a count, so a state is tiny."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema, count, optional
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.port import Port
from asyncpipe._engine.randomness import Seeding, derive, hashes
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.permutation import Permutation

_BLOCK = 4096
_SHORTEST = 512  # of a run that is cut for time
_EVERYTHING = 1 << 62


@dataclass(eq=False, repr=False)
class Shuffle(Unary):
    kind = "shuffle"
    selects = ignores_values = True

    buffer_size: int | None
    seeding: Seeding

    def state_schema(self) -> Schema:
        return (MarkOf(self.input), count, POSITION_LOG), count, count, optional(count)

    def state_is_consistent(self, mark: Mark) -> bool:
        (input_mark, anchor_step, passed), steps, consumed, _ = mark.state
        failures = consumed - input_mark.position - (steps - anchor_step)
        return bool(anchor_step <= steps and 0 <= failures <= sum(1 for _ in passed))

    def randomness(self) -> Seeding:
        return self.seeding

    def repeated_order_warning(self) -> str | None:
        if self.seeding.seed is None or not self.seeding.each_epoch:
            return None
        return (
            f"{self.name} repeated the order of the pass before, since it has a seed and both were epoch 0; "
            "use open(epoch=n) or repeat() for a new order, or pass reshuffle_each_iteration=False to keep it"
        )

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ShuffleStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {
            "buffer_size": self.buffer_size,
            "seed": self.seeding.seed,
            "reshuffle_each_iteration": self.seeding.each_epoch,
        }

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def nondeterminism_reason(self) -> str | None:
        return self.seeding.nondeterminism_reason()


class _Slots:
    """Which slot of the buffer each step empties, and so which step's input each slot holds.

    Step `s` puts input `s` in the slot that step `s - 1` emptied, and from step `size - 1` on empties one.
    """

    def __init__(self, key: int, size: int) -> None:
        self._key, self._size = key, size
        self._start = 0
        self._block: list[int] = []
        self._holders: Any = None
        self._known = size  # the holders are right up to this step

    def _hashed(self, start: int, stop: int) -> Any:
        return (hashes(self._key, start, stop) % np.uint64(self._size)).astype(np.intp)

    def emptied(self, start: int, stop: int) -> list[int]:
        if not self._start <= start <= stop <= self._start + len(self._block):
            self._start, self._block = start, self._hashed(start, max(stop, start + 256)).tolist()
        return self._block[start - self._start : stop - self._start]

    def holders(self, steps: int, oldest: int = 0) -> Any:
        """After `steps` steps, given that no input from before step `oldest` is still held."""
        if steps < self._size:
            return np.arange(steps)
        if self._holders is None:
            self._holders = np.arange(self._size)
        for start in range(max(self._known, oldest), steps, _BLOCK):
            stop = min(start + _BLOCK, steps)
            self._holders[self._hashed(start - 1, stop - 1)] = np.arange(start, stop)
        self._known = steps
        self._holders[self.emptied(steps - 1, steps)[0]] = steps  # empty now, and the next input's
        return self._holders


class _ShuffleStage(Stage):
    """An uncertain failure is passed on at once instead of taking a step, and the tape notes before which step."""

    def __init__(self, node: Shuffle, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        anchor, self._steps, self._consumed, self._drained = state_of(mark, ((None, 0, None), 0, 0, None))
        self._tracked = TrackedInput(Port(context, node.input, anchor[0]))
        self._passed = context.replay_log(anchor[2])
        # Each is (the input's mark, the step, the tape's cursor), and the first is from before the oldest element.
        self._anchors: deque[tuple[Mark, int, LogCursor]] = deque(
            [(self._tracked.port.mark(), anchor[1], self._passed.cursor)]
        )
        self._size = min(node.buffer_size or _EVERYTHING, _EVERYTHING)
        self._key = context.random_key(node.seeding)
        self._slots = _Slots(self._key, self._size)
        self._buffer: list[Any] = []
        self._hole = -1  # the empty slot, once the buffer has been full
        self._unplaced: list[Any] = []  # read, but behind a failure that was passed on
        self._flawed = False
        self._order: Permutation | None = None  # of what is left when the input has ended
        self.held = 0
        self._pace = context.shared(
            CallTimer
        )  # in a large buffer each step misses the cache, and a whole run takes long
        if node.buffer_size:
            context.limit("buffer_size", node.buffer_size, 0)

    async def restore(self) -> None:
        anchor_mark, anchor_step, _ = self._anchors[0]
        holders = self._slots.holders(self._steps, anchor_step).tolist()
        if self._steps >= self._size:
            self._hole = holders.index(self._steps)
        self._buffer = holders
        slots = [slot for slot in range(len(holders)) if slot != self._hole]
        if self._drained is not None:
            slots = self._begin_drain().at(range(self._drained, len(holders)))
        slots.sort(key=holders.__getitem__)
        passed = []
        for _ in range(self._consumed - anchor_mark.position - (self._steps - anchor_step)):
            passed.append(self._passed.peek())
            self._passed.advance()
        steps = np.array([holders[slot] for slot in slots], np.int64)
        positions = steps + np.searchsorted(passed, steps, "right") + (anchor_mark.position - anchor_step)
        elements = await self._tracked.refetch(positions.tolist(), self._consumed)
        self._buffer = [None] * len(holders)
        for slot, element in zip(slots, elements, strict=True):
            self._buffer[slot] = element
        self._flawed = type(elements) is RunWithFailures

    async def pull(self, n: int) -> list[Any]:
        given: list[Any] = []
        n = min(n, max(self._pace.stride, _SHORTEST))
        while not given and self._order is None:
            if run := self._unplaced or await self._tracked.pull(self._wanted(n)):
                started = perf_counter()
                if given := self._place(run, n):
                    self._pace.learn(len(given), started)
            else:
                self._drained = 0
                self._begin_drain()
        given = given or self._drain(n)
        self._show(len(self._buffer) - (self._drained or 0) - (self._hole >= 0))
        return as_run(given) if self._flawed else given

    def mark(self) -> Mark:
        return Mark(self.position, (self._anchors[0], self._steps, self._consumed, self._drained))

    def close(self) -> None:
        self._buffer = []
        self._show(0)

    def _show(self, held: int) -> None:
        self.held = held

    def _wanted(self, n: int) -> int:
        wanted = n + max(0, self._size - 1 - self._steps)
        upcoming = self._passed.peek()  # a replay must not read on past a failure that may be its last element
        return wanted if upcoming is None else min(wanted, upcoming - self._steps + 1)

    def _place(self, run: list[Any], n: int) -> list[Any]:
        buffer, steps, size = self._buffer, self._steps, self._size
        filling = max(0, size - 1 - steps)
        count = min(len(run), filling + n)
        if type(run) is RunWithFailures:
            self._flawed = True
            uncertain = (index for index, x in enumerate(islice(run, count)) if type(x) is Failure and x.uncertain)
            if (count := next(uncertain, count)) == 0:
                return self._pass_on(run)
        self._unplaced = type(run)(run[count:])
        buffer += run[: min(filling, count)]
        given = []
        if count > filling:
            if self._hole < 0:
                buffer.append(None)
            hole = self._hole
            for element, slot in zip(
                run[filling:count], self._slots.emptied(steps + filling, steps + count), strict=True
            ):
                buffer[hole] = element
                given.append(buffer[slot])
                hole = slot
            buffer[hole], self._hole = None, hole
        self._steps += count
        self._consumed += count
        self._anchor()
        return given

    def _pass_on(self, run: list[Any]) -> list[Any]:
        if self._passed.peek() is None:
            self._passed.write(self._steps)
        else:
            self._passed.advance()
        self._unplaced = RunWithFailures(run[1:])
        self._consumed += 1
        return run[:1]

    def _anchor(self) -> None:
        anchors, input_mark = self._anchors, self._tracked.at(self._consumed)
        if self._steps - anchors[-1][1] >= max(self._size // 2, 8):
            anchors.append((input_mark, self._steps, self._passed.cursor))
            oldest = self._slots.holders(self._steps, anchors[0][1]).min() if self._steps >= self._size else 0
            while len(anchors) > 1 and anchors[1][1] <= oldest:
                anchors.popleft()

    def _begin_drain(self) -> Permutation:
        if self._hole >= 0:
            self._buffer[self._hole] = self._buffer[-1]
            self._buffer.pop()
            self._hole = -1
        self._order = Permutation(derive(self._key, 1), len(self._buffer))
        return self._order

    def _drain(self, n: int) -> list[Any]:
        assert self._order is not None
        buffer, given = self._buffer, []
        for slot in self._order.at(range(self._drained, min(self._drained + n, len(buffer)))):
            given.append(buffer[slot])
            buffer[slot] = None
        self._drained += len(given)
        return given
