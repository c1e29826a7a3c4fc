"""`filter`: the elements that a function accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

from asyncpipe.engine.calls import Calls
from asyncpipe.engine.context import Context
from asyncpipe.engine.failure import Failure, Flawed
from asyncpipe.engine.mark import Mark, state_of
from asyncpipe.engine.node import Cardinality, Unary
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.verdicts import Verdicts


@dataclass(eq=False, repr=False)
class Filter(Unary):
    kind = "filter"
    selects = True

    fn: Callable[[Any], Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _FilterStage(self, context, mark)

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None


class _FilterStage(Stage):
    def __init__(self, node: Filter, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor = state_of(mark, (None, None))
        self._calls = Calls(context, context.open(node.input, input_mark), node.fn)
        self._verdicts = Verdicts(context, cursor)

    async def pull(self, n: int) -> list[Any]:
        kept: list[Any] = []
        while not kept:
            start = self._calls.position
            inputs, answers = await self._calls.next(n)
            if not inputs:
                break
            if type(answers) is not Flawed and self._verdicts.upcoming() is None:
                try:
                    kept = list(compress(inputs, answers))
                    continue
                except Exception:  # an answer that is neither true nor false: an array, say
                    pass
            answers = self._verdicts.screen(start, self._truths(start, inputs, answers))
            pairs = zip(inputs, answers, strict=True)
            kept = Flawed(answer if type(answer) is Failure else element for element, answer in pairs if answer)
        return kept

    def mark(self) -> Mark:
        return Mark(self.position, (self._calls.mark(), self._verdicts.cursor))

    def close(self) -> None:
        self._calls.close()

    def _truths(self, start: int, inputs: list[Any], answers: list[Any]) -> list[Any]:
        truths = Flawed()
        for position, (element, answer) in enumerate(zip(inputs, answers, strict=True), start):
            try:
                truths.append(answer if type(answer) is Failure else bool(answer))
            except Exception as error:
                truths.append(Failure(error, element, self.context.place(position)))
        return truths
