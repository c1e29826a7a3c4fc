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
    """The immutable node of `unique`. A failed input, or a failed call, is kept as an error."""

    kind = "unique"
    selects = True

    fn: Callable[[Any], Any] | None  # Gives the key. Without it, each element is its own.

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _UniqueStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The input's first mark, and the log of failures."""
        return MarkOf(self.input), POSITION_LOG

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None


class _UniqueStage(Stage):
    """Remembers every key that it has seen. It runs on the loop, and so does the function.

    The keys would make a state grow without bound. So the mark is always the first one with a count to skip, and a
    restore finds the keys again by reading from the start.
    """

    def __init__(self, node: Unique, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor = state_of(mark, (None, None))
        key = itself if node.fn is None else node.fn
        self._input = Answers(context, Port(context, node.input, input_mark), key, as_key)
        self._failures = FailureLog(context, cursor)
        self._first_mark = Mark(0, (self._input.mark(), self._failures.cursor))
        self._seen: set[Any] = set()

    async def pull(self, n: int) -> list[Any]:
        while True:
            start = self._input.position
            inputs, keys = await self._input.next(n)
            if not inputs:
                return []
            if kept := self._keep_unseen(inputs, self._failures.screen(start, keys)):
                return kept

    def mark(self) -> Mark:
        return self._first_mark.at(self.position)

    def input_needed(self, stop: int) -> int:
        return self._input.position + stop - self.position

    def close(self) -> None:
        self._seen = set()
        self._input.close()

    def _keep_unseen(self, inputs: list[Any], keys: list[Any]) -> list[Any]:
        seen = self._seen
        kept = same_run_type(keys, [])
        for element, key in zip(inputs, keys, strict=True):
            if type(key) is Failure:
                kept.append(key)
            elif key not in seen:
                seen.add(key)
                kept.append(element)
        return kept
