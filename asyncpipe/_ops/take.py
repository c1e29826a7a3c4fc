"""`take`: the first so many elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.stage import PassThrough, Stage


@dataclass(eq=False, repr=False)
class Take(Unary):
    kind = "take"
    selects = ignores_values = True
    transparent = True  # its elements keep their positions, so its input's mark serves as its own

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


class _TakeStage(PassThrough):
    def __init__(self, node: Take, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self.input.bounded = True
        self._count = node.count

    async def pull(self, n: int) -> list[Any]:
        left = self._count - self.position
        return await self.input.pull(min(n, left)) if left else []

    async def skip(self, n: int) -> int:
        return await self.input.skip(min(n, self._count - self.position))

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        return await self.input.gather([position for position in positions if position < self._count])
