"""`concatenate`: one input after another."""

import math
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema, count_below, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Node
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage

_DEEPEST = 16


@dataclass(eq=False, repr=False)
class Concatenate(Node):
    kind = "concatenate"

    parts: tuple[Node, ...]

    @classmethod
    def of(cls, first: Node, others: list[Node]) -> "Concatenate":
        """A chain built in a loop stops nesting at some depth, or a long one would overflow the stack."""
        depth, node = 0, first
        while isinstance(node, cls):
            depth, node = depth + 1, node.parts[0]
        return cls((*(first.inputs if depth >= _DEEPEST else [first]), *others), name="concatenate")

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.parts

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ConcatenateStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"the number of inputs": len(self.parts)}

    def state_schema(self) -> Schema:
        return count_below(len(self.parts)), tuple(optional(MarkOf(part)) for part in self.parts)

    def cardinality(self) -> Cardinality:
        counts = [part.cardinality() for part in self.parts]
        if math.inf in counts:
            return math.inf
        return None if None in counts else sum(count or 0 for count in counts)

    def endless(self) -> bool:
        return self.cardinality() == math.inf or all(part.endless() for part in self.parts)

    def rows(self) -> int | None:
        counts = {part.rows() for part in self.parts}
        return counts.pop() if len(counts) == 1 else None


class _ConcatenateStage(Stage):
    def __init__(self, node: Concatenate, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._current: int
        self._current, marks = state_of(mark, (0, [None] * len(node.parts)))
        self._inputs = [Port(context, part, marks[role], role) for role, part in enumerate(node.parts)]
        self._marks: list[Mark | None] = [port.mark() for port in self._inputs]

    @property
    def lazy(self) -> bool:
        return self._inputs[self._current].stage.lazy

    async def pull(self, n: int) -> list[Any]:
        while not (run := await self._inputs[self._current].pull(n)) and await self._move_on():
            pass
        return run

    def mark(self) -> Mark:
        self._marks[self._current] = self._inputs[self._current].mark()
        return Mark(self.position, (self._current, tuple(self._marks)))

    async def skip(self, n: int) -> int:
        while not (skipped := await self._inputs[self._current].skip(n)) and await self._move_on():
            pass
        return skipped

    def locate(self, position: int) -> str | None:
        port = self._inputs[self._current]
        inner = position - (self.position - port.position)
        return port.stage.locate(inner) if inner >= 0 else None

    async def _move_on(self) -> bool:
        if self._current + 1 == len(self._inputs):
            return False
        await self._inputs[self._current].aclose()
        self._marks[self._current] = None  # never read again
        self._current += 1
        return True
