"""`shuffle()` over an input with random access: nothing is held, and nothing is waited for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage, existing_positions
from asyncpipe._ops.permutation import Permutation
from asyncpipe._ops.shuffle import Shuffle


@dataclass(eq=False, repr=False)
class Permute(Shuffle):
    random_access = True

    def state_schema(self) -> Schema:
        return MarkOf(self.input)

    def state_is_consistent(self, mark: Mark) -> bool:
        return True

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _PermuteStage(self, context, mark)


class _PermuteStage(Stage):
    def __init__(self, node: Permute, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._input = Port(context, node.input, mark and mark.state)
        self._key = context.random_key(node.seeding)
        self._length = 0
        self._permutation: Permutation | None = None

    @property
    def lazy(self) -> bool:
        return True

    async def size(self) -> int:
        if self._permutation is None:
            self._length = await self._input.size()
            self._permutation = Permutation(self._key, self._length)
        return self._length

    async def pull(self, n: int) -> list[Any]:
        return await self.gather(range(self.position, min(self.position + n, await self.size())))

    def mark(self) -> Mark:
        return Mark(self.position, self._input.mark())

    async def skip(self, n: int) -> int:
        return max(0, min(n, await self.size() - self.position))

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        return await self._input.gather(self.origins(existing_positions(await self.size(), positions), 1))

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        if not depth:
            return positions
        assert self._permutation is not None
        return self._input.stage.origins(self._permutation.at(positions), depth - 1)
