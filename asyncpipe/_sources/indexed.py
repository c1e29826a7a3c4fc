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
from asyncpipe._engine.failures import join_runs
from asyncpipe._engine.fusion import FusibleSource
from asyncpipe._engine.node import Cardinality, Node
from asyncpipe._engine.stage import Stage, existing_positions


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
        if type(self.sequence) in (list, tuple):
            return IndexedStage(self, context)
        return _GetItemStage(self, context)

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
        return await self._caller.apply(0, list(self._wanted)) if self._wanted else []

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        wanted = list(existing_positions(self._length, positions))
        self._wanted = wanted
        found: list[Any] = []
        while len(found) < len(wanted):
            done = len(found)
            found = join_runs(found, await self._caller.apply(done, wanted[done : done + self._caller.timer.stride]))
        return found

    def close(self) -> None:
        self._caller.close()
