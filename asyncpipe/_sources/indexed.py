"""The sources whose elements are found by their position: their base, `range` and `from_items`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import Schema
from asyncpipe._engine.calls import Caller
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import join_runs, same_run_type
from asyncpipe._engine.fusion import FusibleSource
from asyncpipe._engine.node import Cardinality, Node
from asyncpipe._engine.pacing import MAX_RUN_BYTES
from asyncpipe._engine.stage import Stage, existing_positions
from asyncpipe._sources.getitems import RunFetcher, fetches_runs

_FIRST_RUN_LENGTH = 16  # A short pass then needs few runs.


@dataclass(eq=False, repr=False)
class Indexed(Node):
    """The base of an immutable source node that can give the element at any position, without reading the others."""

    random_access = True

    def length(self) -> int | float:
        """The number of elements, or `math.inf`."""
        raise NotImplementedError

    def at(self, positions: Sequence[int]) -> list[Any]:
        """A new list of the elements at `positions`, which all exist. It must be quick, and must not fail."""
        raise NotImplementedError

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return IndexedStage(self, context)

    def arguments(self) -> dict[str, Any]:
        return {"its length": self.length()}

    def state_schema(self) -> Schema:
        return None

    def cardinality(self) -> Cardinality:
        return self.length()


class IndexedStage(Stage):
    """Looks elements up on the loop. Its position is all its state, and the port keeps that, so skipping is free."""

    def __init__(self, node: Indexed, context: Context) -> None:
        super().__init__(context)
        self._node = node
        self._length = node.length()
        if node.is_in_memory():
            context.allow_first_run(_FIRST_RUN_LENGTH)

    async def pull(self, n: int) -> list[Any]:
        return self._node.at(range(self.position, self.position + self._available(n)))

    def mark(self) -> Mark:
        return Mark(self.position)

    async def skip(self, n: int) -> int:
        return self._available(n)

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        return self._node.at(existing_positions(self._length, positions))

    async def size(self) -> int:
        return int(self._length)

    def _available(self, n: int) -> int:
        """How many of the next `n` positions exist."""
        return int(max(0, min(n, self._length - self.position)))


@dataclass(eq=False, repr=False)
class Range(Indexed):
    """The immutable node of `range`. Without a `stop` it is endless, and its `step` may then be 0."""

    kind = "range"

    start: int
    stop: int | None
    step: int

    @property
    def random_access(self) -> bool:  # type: ignore[override]
        return self.stop is not None

    def length(self) -> int | float:
        if self.stop is None:
            return math.inf
        # This divides and rounds up. `len(range(...))` would overflow beyond 64 bits.
        return max(0, -((self.start - self.stop) // self.step))

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _RangeStage(self, context)

    def is_in_memory(self) -> bool:
        return True

    def at(self, positions: Sequence[int]) -> list[Any]:
        return list(self.values(positions))

    def values(self, positions: Sequence[int]) -> Sequence[int]:
        """Like `at`, but a range of positions usually gives a range."""
        start = self.start
        step = self.step
        if start == 0 and step == 1:
            return positions
        if isinstance(positions, range) and step != 0:
            return range(start + positions.start * step, start + positions.stop * step, step * positions.step)
        return [start + position * step for position in positions]

    def arguments(self) -> dict[str, Any]:
        return {"start": self.start, "stop": self.stop, "step": self.step}


class _RangeStage(IndexedStage, FusibleSource):
    """Lets a fused loop count through the numbers, so that they are never put in a list. It runs on the loop."""

    _node: Range

    def upcoming(self, n: int) -> Sequence[Any]:
        return self._node.values(range(self.position, self.position + self._available(n)))


@dataclass(eq=False, repr=False)
class Items(Indexed):
    """The immutable node of `from_items`. It refers to the user's `sequence`, and does not copy it."""

    kind = "from_items"

    sequence: Any

    def length(self) -> int:
        return len(self.sequence)

    def at(self, positions: Sequence[int]) -> list[Any]:
        if isinstance(positions, range):
            return list(self.sequence[positions.start : positions.stop : positions.step])
        return [self.sequence[position] for position in positions]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        if self.is_in_memory():
            return IndexedStage(self, context)
        return _GetItemsStage(self, context) if fetches_runs(self.sequence) else _GetItemStage(self, context)

    def is_in_memory(self) -> bool:
        return type(self.sequence) in (list, tuple)

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"contents": self.sequence}

    def gives_paths(self) -> bool:
        items = self.sequence
        return isinstance(items, list | tuple) and bool(items) and isinstance(items[0], str | os.PathLike)


class _GetItemStage(IndexedStage):
    """For a sequence whose `__getitem__` is the user's code, which may be slow, async or failing.

    It calls that on the loop like the function of a `map`, so an error takes the position of just one element.
    """

    lazy = True

    def __init__(self, node: Items, context: Context) -> None:
        super().__init__(node, context)
        # The positions that are being looked up. They may have gaps, so the caller counts by index into this sequence.
        self._wanted: Sequence[int] = ()
        self._caller = Caller(context, node.sequence.__getitem__, lambda index: context.location(self._wanted[index]))

    async def pull(self, n: int) -> list[Any]:
        self._wanted = range(self.position, self.position + self._available(n))
        return await self._look_up(0) if self._wanted else []

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        self._wanted = existing_positions(self._length, positions)
        found: list[Any] = []
        while len(found) < len(self._wanted):
            found = join_runs(found, await self._look_up(len(found), self._caller.timer.stride))
        return found

    def close(self) -> None:
        self._caller.close()

    async def _look_up(self, start: int, most: int | None = None) -> list[Any]:
        """The wanted elements from index `start` on that a time slice has room for: at least one.

        `most` bounds the positions that are copied for single calls.
        """
        return await self._caller.apply(start, list(self._wanted[start : None if most is None else start + most]))


class _GetItemsStage(_GetItemStage):
    """Fetches runs through the sequence's `__getitems__`, and goes through one that fails with `__getitem__`.

    For a reader that takes a few consecutive elements at a time, it fetches a whole run and holds the rest. It runs on
    the loop.
    """

    def __init__(self, node: Items, context: Context) -> None:
        super().__init__(node, context)
        self._fetcher = RunFetcher(context, node.sequence)
        self._singles = 0  # How many more elements to look up one at a time.
        self._held: list[Any] = []  # The elements from its position on.
        self._streak = 0  # How many it has given since the last gap. It fetches no more than so many ahead.

    async def pull(self, n: int) -> list[Any]:
        if not self._held:
            self._held = await super().pull(max(n, self._reach()))
        held = self._held
        self._held = same_run_type(held, held[n:])
        del held[n:]
        self._streak += len(held)
        return held

    async def skip(self, n: int) -> int:
        self._held = same_run_type(self._held, self._held[n:])
        self._streak = 0
        return await super().skip(n)

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        self._held = []
        self._streak = 0
        return await super().gather(positions)

    def close(self) -> None:
        self._held = []
        self._fetcher.close()
        super().close()

    def _reach(self) -> int:
        """How many elements it may fetch, whatever it is asked for."""
        context = self.context
        if context.exact or self._singles or not self._fetcher.is_usable:
            return 0
        return min(self._streak, context.session.max_run_length, MAX_RUN_BYTES // (context.element_bytes + 1))

    async def _look_up(self, start: int, most: int | None = None) -> list[Any]:
        if self._fetcher.is_usable and not self._singles:
            positions = self._wanted[start : start + self._fetcher.run_length]
            if run := await self._fetcher.fetch(positions):
                return run
            self._singles = len(positions)
        run = await super()._look_up(start, self._singles or most)
        self._singles = max(0, self._singles - len(run))
        return run
