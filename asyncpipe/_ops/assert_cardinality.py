"""`assert_cardinality`: declares the length, and ends the pass with an error where the data proves it wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import PassThrough
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import Stage
from asyncpipe.errors import DataError


@dataclass(eq=False, repr=False)
class AssertCardinality(Unary):
    """The immutable node of `assert_cardinality`."""

    kind = "assert_cardinality"
    selects = True
    ignores_values = True
    declares_length = True
    needs_whole_input = True
    transparent = True

    count: int | float  # The only float is `math.inf`.

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _AssertCardinalityStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def cardinality(self) -> Cardinality:
        return self.count

    def endless(self) -> bool:
        return self.count == math.inf


class _AssertCardinalityStage(PassThrough[AnyRun]):
    """Checks that its input ends just at the count. It runs on the loop.

    Later stages rely on the length, so none of them may drop the error. It is therefore raised, which ends the pass,
    and is not given as a `Failure`.
    """

    def __init__(self, node: AssertCardinality, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._count = node.count

    async def pull(self, n: int) -> AnyRun:
        run = await self.input.pull(self._request_length(n))
        self._check(len(run))
        return run

    async def skip(self, n: int) -> int:
        skipped = await self.input.skip(self._request_length(n))
        self._check(skipped)
        return skipped

    async def gather(self, positions: Sequence[int]) -> None:
        """It declines, so that the port skips and pulls, and every position is checked."""

    def lend(self) -> None:
        """It declines, so that the driver does not read ahead through it."""

    def _request_length(self, n: int) -> int:
        """No request reaches across the declared end. At that end it asks for one more, to see that there is none."""
        left = self._count - self.position
        return int(min(n, left)) if left else 1

    def _check(self, found: int) -> None:
        """The input has answered a request with `found` elements."""
        expects_more = self.position < self._count
        if found and not expects_more:
            raise self._wrong_count(f"has more than {self._count}")
        if not found and expects_more:
            raise self._wrong_count(f"ends after {self.position}")

    def _wrong_count(self, fact: str) -> DataError:
        return DataError(f"{self.context.name}: its input {fact} elements; correct the count, or the data")
