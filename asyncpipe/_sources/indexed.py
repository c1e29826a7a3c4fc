"""Sources in memory: ranges, sequences and the rows of arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import Schema
from asyncpipe._elements.structure import Rows, fields_of
from asyncpipe._engine.calls import Caller
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import join_runs
from asyncpipe._engine.node import Cardinality, Node
from asyncpipe._engine.stage import Stage, existing_positions


@dataclass(eq=False, repr=False)
class Indexed(Node):
    """A source whose elements are found by position, so its position is all its state."""

    random_access = True

    def length(self) -> int | float:
        raise NotImplementedError

    def at(self, positions: Sequence[int]) -> list[Any]:
        raise NotImplementedError

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _IndexedStage(self, context)

    def state_schema(self) -> Schema:
        return None

    def arguments(self) -> dict[str, Any]:
        return {"its length": self.length()}

    def cardinality(self) -> Cardinality:
        return self.length()


class _IndexedStage(Stage):
    def __init__(self, node: Indexed, context: Context) -> None:
        super().__init__(context)
        self._node = node
        self._length = node.length()

    async def pull(self, n: int) -> list[Any]:
        return self._node.at(range(self.position, self.position + await self.skip(n)))

    def mark(self) -> Mark:
        return Mark(self.position)

    async def skip(self, n: int) -> int:
        return int(max(0, min(n, self._length - self.position)))

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        return self._node.at(existing_positions(self._length, positions))

    async def size(self) -> int:
        return int(self._length)


@dataclass(eq=False, repr=False)
class Range(Indexed):
    kind = "range"

    start: int
    stop: int | None
    step: int

    @property
    def random_access(self) -> bool:  # type: ignore[override]
        return self.stop is not None

    def length(self) -> int | float:
        return math.inf if self.stop is None else max(0, -((self.start - self.stop) // self.step))

    def at(self, positions: Sequence[int]) -> list[Any]:
        return list(self.values(positions))

    def values(self, positions: Sequence[int]) -> Sequence[int]:
        start, step = self.start, self.step
        if (start, step) == (0, 1):
            return positions
        if isinstance(positions, range) and step:
            return range(start + positions.start * step, start + positions.stop * step, step * positions.step)
        return [start + position * step for position in positions]

    def arguments(self) -> dict[str, Any]:
        return {"start": self.start, "stop": self.stop, "step": self.step}


@dataclass(eq=False, repr=False)
class Slices(Indexed):
    kind = "from_slices"

    structure: Any
    slices: Rows

    def length(self) -> int:
        return self.slices.count

    def at(self, positions: Sequence[int]) -> list[Any]:
        return self.slices.at(positions)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _IndexedStage(
            self if context.env.find_rows is None else Range(0, self.length(), 1, name=self.name), context
        )

    def sliced(self) -> Rows | None:
        return self.slices if self.slices.is_in_memory() else None

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"contents": self.structure}

    def rows(self) -> int | None:
        columns = list((fields_of(self.structure) or {0: self.structure}).values())
        shapes: list[Sequence[int]] = [getattr(column, "shape", ()) for column in columns]
        widths = {shape[1] if len(shape) > 1 else None for shape in shapes}
        return widths.pop() if len(widths) == 1 else None


@dataclass(eq=False, repr=False)
class Items(Indexed):
    kind = "from_items"

    sequence: Any

    def length(self) -> int:
        return len(self.sequence)

    def at(self, positions: Sequence[int]) -> list[Any]:
        if isinstance(positions, range):
            return list(self.sequence[positions.start : positions.stop : positions.step])
        return [self.sequence[position] for position in positions]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return (_IndexedStage if type(self.sequence) in (list, tuple) else _ItemsStage)(self, context)

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"contents": self.sequence}


class _ItemsStage(_IndexedStage):
    """For a sequence whose `__getitem__` is the user's code: it may be slow, or fail."""

    lazy = True

    def __init__(self, node: Items, context: Context) -> None:
        super().__init__(node, context)
        self._asked: Sequence[int] = ()
        self._caller = Caller(context, node.sequence.__getitem__, lambda index: context.location(self._asked[index]))

    async def pull(self, n: int) -> list[Any]:
        self._asked = range(self.position, self.position + await self.skip(n))
        return await self._caller.apply(0, list(self._asked)) if self._asked else []

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        self._asked = asked = list(existing_positions(self._length, positions))
        found: list[Any] = []
        while (done := len(found)) < len(asked):
            found = join_runs(found, await self._caller.apply(done, asked[done : done + self._caller.timer.stride]))
            await self.context.session.slicer.maybe_yield()
        return found

    def close(self) -> None:
        self._caller.close()
