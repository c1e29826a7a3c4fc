"""`unique`: the first element with each key."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, same_run_type
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.answers import Answers, as_key, itself


@dataclass(eq=False, repr=False)
class Unique(Unary):
    kind = "unique"
    selects = True

    fn: Callable[[Any], Any] | None

    def state_schema(self) -> Schema:
        return MarkOf(self.input), POSITION_LOG

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _UniqueStage(self, context, mark)

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None


class _UniqueStage(Stage):
    """The keys stay out of a state: its mark is always the first, and a restore finds them again."""

    def __init__(self, node: Unique, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor = state_of(mark, (None, None))
        key = itself if node.fn is None else node.fn
        self._answers = Answers(context, Port(context, node.input, input_mark), key, as_key)
        self._verdicts = FailureLog(context, cursor)
        self._first = Mark(0, (self._answers.mark(), self._verdicts.cursor))
        self._seen: set[Any] = set()

    async def pull(self, n: int) -> list[Any]:
        seen = self._seen
        while True:
            start = self._answers.position
            inputs, keys = await self._answers.next(n)
            keys = self._verdicts.screen(start, keys)
            kept = same_run_type(keys, [])
            for element, key in zip(inputs, keys, strict=True):
                if type(key) is Failure:
                    kept.append(key)
                elif key not in seen:
                    seen.add(key)
                    kept.append(element)
            if kept or not inputs:
                return kept

    def mark(self) -> Mark:
        return self._first.at(self.position)

    def close(self) -> None:
        self._seen = set()
        self._answers.close()
