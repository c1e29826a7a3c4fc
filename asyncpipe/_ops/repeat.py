"""`repeat`: the input, round after round. Each round is a new epoch to the random stages in it."""

import math
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.schemas import InnerMarkOf, MarkOf, Schema, count, log_of
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage


@dataclass(eq=False, repr=False)
class Repeat(Unary):
    kind = "repeat"
    repeats = True
    selects = ignores_values = True

    count: int | None  # at least 1

    def state_schema(self) -> Schema:
        return count, MarkOf(self.input), log_of(InnerMarkOf(MarkOf(self.input)))

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _RepeatStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def cardinality(self) -> Cardinality:
        each = self.input.cardinality()
        return each and each * (self.count or math.inf)

    def endless(self) -> bool:
        if self.count is None and self.input.cardinality() is None:  # a live iterable may run dry in a later round
            return not any(node.reads_iterable for node in self.walk())
        return self.cardinality() == math.inf or self.input.endless()


class _RepeatStage(Stage):
    """Opens its input anew for each round, and ends after the last one or after one that was empty."""

    def __init__(self, node: Repeat, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._node = node
        self._depth = sum(inner.kind == node.kind for inner in node.walk())
        self._round, input_mark, cursor = state_of(mark, (0, None, None))
        self._heads = context.inner_mark_log(cursor)
        self._input = self._open(input_mark, None)

    @property
    def lazy(self) -> bool:
        return self._input.stage.lazy

    async def pull(self, n: int) -> list[Any]:
        while not (run := await self._input.pull(n)) and await self._next_round():
            pass
        return run

    def mark(self) -> Mark:
        return Mark(self.position, (self._round, self._input.mark(), self._heads.cursor))

    async def skip(self, n: int) -> int:
        while not (skipped := await self._input.skip(n)) and await self._next_round():
            pass
        return skipped

    def locate(self, position: int) -> str | None:
        inner = position - (self.position - self._input.position)
        return self._input.stage.locate(inner) if inner >= 0 else None

    def _open(self, mark: Mark | None, used: LogUsage | None) -> Port:
        scope = self.context.env.scope.round(self._depth, self._round)
        return Port(self.context, self._node.input, mark, env=self.context.env._replace(scope=scope), log_usage=used)

    def _warn_of_a_shard(self) -> None:
        """`repeat().take(steps)` is how ranks get equal steps, and the others would wait for this one for ever."""
        shards = [node for node in self._node.walk() if (shard := node.shard_id()) and shard.num_shards > 1]
        if shards:
            self.context.session.warn(
                f"{self._node.name} ends at once, since this rank has no element after {shards[-1].name}, so it takes "
                "no steps; use fewer ranks, or shard something that there is more of",
                (shards[-1], "no share"),
            )

    async def _next_round(self) -> bool:
        if self._round == self._input.position == 0 and self._node.count is None:
            self._warn_of_a_shard()
        if self._input.position == 0 or self._round + 1 >= (self._node.count or math.inf):
            return False
        await self._input.aclose()
        self._round += 1
        start, used = self._heads.saved_start(self._round), LogUsage()
        self._input = self._open(start, used)
        if start is None:
            self._heads.add_start(self._round, self._input.mark(), used)
        return True
