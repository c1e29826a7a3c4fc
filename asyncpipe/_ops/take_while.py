"""`take_while`: the elements before the first that a function rejects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.answers import Answers
from asyncpipe._ops.ending import ENDING_SCHEMA, Ending


@dataclass(eq=False, repr=False)
class TakeWhile(Unary):
    """The immutable node of `take_while`. A failed input, or a failed call, is kept as an error and ends nothing."""

    kind = "take_while"
    selects = True
    stops_early = True

    fn: Callable[[Any], Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _TakeWhileStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The input's mark, the log of failures, and the ending."""
        return MarkOf(self.input), POSITION_LOG, ENDING_SCHEMA

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None

    def endless(self) -> bool:
        return False


class _TakeWhileStage(Stage):
    """Calls the predicate on the loop, in order and a run at a time, so it may see some inputs beyond the end."""

    def __init__(self, node: TakeWhile, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor, ending = state_of(mark, (None, None, None))
        self._input = Answers(context, Port(context, node.input, input_mark), node.fn, bool)
        self._failures = FailureLog(context, cursor)
        self._ending = Ending(context, ending)

    async def pull(self, n: int) -> list[Any]:
        n = self._ending.allow(self.position, n)
        if not n:
            return []
        inputs, answers = await self._input.next(n)
        if type(answers) is not RunWithFailures and self._failures.upcoming() is None and all(answers):
            return inputs
        return self._before_end(inputs, answers)

    def mark(self) -> Mark:
        """At its end too, the input's mark stands after the last element that was given."""
        return Mark(self.position, (self._input.tracked.at(self.position), self._failures.cursor, self._ending.state))

    def close(self) -> None:
        self._input.close()

    def locate(self, position: int) -> str | None:
        return self._input.tracked.port.stage.locate(position)

    def _before_end(self, inputs: list[Any], answers: list[Any]) -> list[Any]:
        """The answers are screened one by one, since a failure beyond the end must leave no trace in the log."""
        kept = RunWithFailures()
        for position, (element, answer) in enumerate(zip(inputs, answers, strict=True), self.position):
            (screened,) = self._failures.screen(position, RunWithFailures([answer]))
            if not screened:
                self._ending.reach(position)
                break
            kept.append(screened if type(screened) is Failure else element)
        return kept
