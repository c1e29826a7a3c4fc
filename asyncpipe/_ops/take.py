"""`take`: the first so many elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Access, Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import PassThrough
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import Stage, existing_positions


@dataclass(eq=False, repr=False)
class Take(Unary):
    """The immutable node of `take`. A failed element counts as one of the `count`."""

    kind = "take"
    selects = True
    ignores_values = True
    stops_early = True
    transparent = True  # Its elements keep their positions, so its input's mark serves as its own.

    count: int

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _TakeStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def cardinality(self) -> Cardinality:
        available = self.input.cardinality() if self.count else 0
        return None if available is None else min(self.count, available)

    def endless(self) -> bool:
        return False


class _TakeStage(PassThrough[AnyRun]):
    """Never asks its input for an element beyond the count. It runs on the loop."""

    def __init__(self, node: Take, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark, Access.BOUNDED)
        self._count = node.count

    async def pull(self, n: int) -> AnyRun:
        left = self._count - self.position
        return await self.input.pull(min(n, left)) if left else []

    async def skip(self, n: int) -> int:
        return await self.input.skip(min(n, self._count - self.position))

    async def gather(self, positions: Sequence[int]) -> AnyRun:
        return await self.input.gather(existing_positions(self._count, positions))

    def input_needed(self, stop: int) -> int:
        return min(stop, self._count)

    def expect_gathers(self, positions: Sequence[int]) -> None:
        super().expect_gathers(existing_positions(self._count, positions))
