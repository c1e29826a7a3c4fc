"""`skip`: all but the first so many elements, which are not computed if that can be avoided."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import Stage


@dataclass(eq=False, repr=False)
class Skip(Unary):
    """The immutable node of `skip`. A failed element counts as one of the `count`."""

    kind = "skip"
    skips_by_count = True
    selects = True
    ignores_values = True
    depends_on_positions = True

    count: int

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _SkipStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def state_schema(self) -> Schema:
        return MarkOf(self.input)

    def cardinality(self) -> Cardinality:
        available = self.input.cardinality()
        return None if available is None else max(0, available - self.count)


class _SkipStage(Stage):
    """Skips the first elements on its first call, and then hands on what its input gives. It runs on the loop."""

    def __init__(self, node: Skip, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._input = ColumnPort(context, node.input, state_of(mark, None))
        self._count = node.count

    @property
    def lazy(self) -> bool:
        return self._input.stage.lazy

    async def pull(self, n: int) -> AnyRun:
        await self._skip_first_elements()
        return await self._input.pull(n)

    def mark(self) -> Mark:
        return Mark(self.position, self._input.mark())

    async def skip(self, n: int) -> int:
        await self._skip_first_elements()
        return await self._input.skip(n)

    async def gather(self, positions: Sequence[int]) -> AnyRun:
        await self._skip_first_elements()
        return await self._input.gather([position + self._count for position in positions])

    def reached(self) -> int:
        return max(0, self._input.position - self._count)

    def input_needed(self, stop: int) -> int:
        return stop + self._count

    def locate(self, position: int) -> str | None:
        return self._input.stage.locate(position + self._count)

    async def _skip_first_elements(self) -> None:
        if self._input.position < self._count:
            await self._input.skip(self._count - self._input.position)
