"""`assert_cardinality`: declares the length, and ends the pass with an error where the data proves it wrong."""

from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import PassThrough
from asyncpipe._engine.stage import Stage
from asyncpipe.errors import DataError


@dataclass(eq=False, repr=False)
class AssertCardinality(Unary):
    kind = "assert_cardinality"
    selects = ignores_values = True
    transparent = True
    declares_length = True

    count: int | float  # or math.inf

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _AssertingStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def cardinality(self) -> Cardinality:
        return self.count

    def endless(self) -> bool:
        return type(self.count) is float


class _AssertingStage(PassThrough):
    """The error ends the pass, and is no element. Later stages rely on the length, so none of them may drop it."""

    def __init__(self, node: AssertCardinality, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._count = node.count

    async def pull(self, n: int) -> list[Any]:
        run = await self.input.pull(self._next_count(n))
        self._check(len(run))
        return run

    async def skip(self, n: int) -> int:
        skipped = await self.input.skip(self._next_count(n))
        self._check(skipped)
        return skipped

    async def gather(self, positions: Any) -> None:
        return None  # the port skips and pulls, so that every position is counted

    def lend(self) -> None:
        return None

    def _next_count(self, n: int) -> int:
        """At the declared end, one more is asked for, to see that there is none."""
        return int(min(n, self._count - self.position)) or 1

    def _check(self, found: int) -> None:
        if bool(found) != (self.position < self._count):
            fact = f"has more than {self._count}" if found else f"ends after {self.position}"
            raise DataError(f"{self.context.name}: its input {fact} elements; correct the count, or the data")
