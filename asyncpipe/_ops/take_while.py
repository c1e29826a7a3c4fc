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
from asyncpipe._ops.ending import Ending


@dataclass(eq=False, repr=False)
class TakeWhile(Unary):
    kind = "take_while"
    selects = True
    stops_early = True

    fn: Callable[[Any], Any]

    def state_schema(self) -> Schema:
        return MarkOf(self.input), POSITION_LOG, (POSITION_LOG, bool)

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _TakeWhileStage(self, context, mark)

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None

    def endless(self) -> bool:
        return False


class _TakeWhileStage(Stage):
    def __init__(self, node: TakeWhile, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor, ending = state_of(mark, (None, None, None))
        self._answers = Answers(context, Port(context, node.input, input_mark), node.fn, bool)
        self._verdicts = FailureLog(context, cursor)
        self._ending = Ending(context, ending)

    async def pull(self, n: int) -> list[Any]:
        if not (n := self._ending.allow(self.position, n)):
            return []
        inputs, answers = await self._answers.next(n)
        if type(answers) is not RunWithFailures and self._verdicts.upcoming() is None and all(answers):
            return inputs
        kept = RunWithFailures()
        for position, (element, answer) in enumerate(zip(inputs, answers, strict=True), self.position):
            (answer,) = self._verdicts.screen(
                position, RunWithFailures([answer])
            )  # a failure past the end never happened
            if not answer:
                self._ending.reach(position)
                break
            kept.append(answer if type(answer) is Failure else element)
        return kept

    def mark(self) -> Mark:
        return Mark(self.position, (self._answers.mark(), self._verdicts.cursor, self._ending.state))

    def locate(self, position: int) -> str | None:
        return self._answers.tracked.port.stage.locate(position)

    def close(self) -> None:
        self._answers.close()
