"""`repeat`: the input, round after round. To the random stages in it, each round is a new epoch."""

import math
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.schemas import InnerMarkOf, MarkOf, Schema, count, log_of
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import ColumnPort, Succession
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.shard import EMPTY_SHARE


@dataclass(eq=False, repr=False)
class Repeat(Unary):
    """The immutable node of `repeat`."""

    kind = "repeat"
    selects = True
    ignores_values = True
    repeats = True

    count: int | None  # At least 1, or None for no limit.

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _RepeatStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def state_schema(self) -> Schema:
        """The round, the input's mark in that round, and the log with the first marks of later rounds."""
        return count, MarkOf(self.input), log_of(InnerMarkOf(MarkOf(self.input)))

    def cardinality(self) -> Cardinality:
        each = self.input.cardinality()
        if each is None or each == 0:
            return each
        return math.inf if self.count is None else each * self.count

    def endless(self) -> bool:
        if self.count is None and self.input.cardinality() is None:
            # Only an empty round ends it. After one that was not, that can happen only if a user's iterable runs dry.
            return not any(node.reads_iterable for node in self.walk())
        return self.cardinality() == math.inf or self.input.endless()


class _RepeatStage(Succession):
    """Opens its input anew for each round, and ends after the last round or an empty one. It runs on the loop.

    A reader may keep a mark from one round, and replay from there into later ones. The stages of those rounds have
    replay logs of their own, so the first mark of each round goes in this stage's log, where that mark can reach it.
    """

    def __init__(self, node: Repeat, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        round, input_mark, cursor = state_of(mark, (0, None, None))
        self._node = node
        self._round: int = round
        self._depth = sum(1 for upstream in node.walk() if upstream.repeats)  # Sets nested repeats' epochs apart.
        self._round_starts = context.inner_mark_log(cursor)
        self.input = self._open_round(input_mark, None)

    def mark(self) -> Mark:
        return Mark(self.position, (self._round, self.input.mark(), self._round_starts.cursor))

    def _open_round(self, mark: Mark | None, log_usage: LogUsage | None) -> ColumnPort:
        env = self.context.env
        env = env._replace(scope=env.scope.round(self._depth, self._round))
        return ColumnPort(self.context, self._node.input, mark, env=env, log_usage=log_usage)

    async def move_to_next_input(self) -> bool:
        rounds = self._node.count
        if self.input.position == 0:
            if self._round == 0 and rounds is None:
                self._warn_if_sharded()
            return False
        if rounds is not None and self._round + 1 >= rounds:
            return False
        await self.input.aclose()
        self._round += 1
        saved_start = self._round_starts.saved_start(self._round)
        log_usage = LogUsage()
        self.input = self._open_round(saved_start, log_usage)
        if saved_start is None:
            self._round_starts.add_start(self._round, self.input.mark(), log_usage)
        return True

    def _warn_if_sharded(self) -> None:
        """`repeat().take(steps)` is how ranks get equal steps, so the others would wait for an empty rank for ever."""
        shards = [node for node in self._node.walk() if (shard := node.shard_id()) and shard.num_shards > 1]
        if shards:
            self.context.session.warn(
                f"{self._node.name} ends at once, since this rank has no element after {shards[-1].name}, so it takes "
                "no steps; use fewer ranks, or shard something that there is more of",
                (shards[-1], EMPTY_SHARE),
            )
