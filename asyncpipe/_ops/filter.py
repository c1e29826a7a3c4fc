"""`filter`: the elements that a function accepts."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._engine.calls import Calls
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.stage import Stage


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
        self._calls.tracked.port.takes_ranges = True
        self._verdicts = FailureLog(context, cursor)
        self._reach = 1  # inputs to try at once; more than are asked for, where few pass
        self._kept: list[Any] = []
        self._before = Mark(0)  # what is kept

    async def pull(self, n: int) -> list[Any]:
        while not self._kept:
            self._before, start = self.mark(), self._calls.position
            tried, reach = 0, n if self.context.exact else max(n, self._reach)
            if self._verdicts.upcoming() is None:
                tried, self._kept = await self._calls.fused(reach, sifts=True)
            if not tried:
                inputs, answers = await self._calls.next(reach)
                if not inputs:
                    return []
                tried, self._kept = len(inputs), self._accepted(start, inputs, answers)
            self._reach = min(2 * tried, tried * n // len(self._kept)) if self._kept else 2 * tried
            if not self._kept:
                await self.context.session.maybe_yield()
        run, self._kept = self._kept, []
        if len(run) > n:
            self._kept = same_run_type(run, run[n:])
            del run[n:]
        return run

    def mark(self) -> Mark:
        if self._kept:
            return self._before.at(self.position)
        return Mark(self.position, (self._calls.mark(), self._verdicts.cursor))

    def close(self) -> None:
        self._kept = []
        self._calls.close()

    def _accepted(self, start: int, inputs: list[Any], answers: list[Any]) -> list[Any]:
        if type(answers) is not RunWithFailures and self._verdicts.upcoming() is None:
            with contextlib.suppress(Exception):  # an answer that is neither true nor false: an array, say
                return list(compress(inputs, answers))
        pairs = zip(inputs, self._verdicts.screen(start, self._truths(start, inputs, answers)), strict=True)
        return RunWithFailures(answer if type(answer) is Failure else element for element, answer in pairs if answer)

    def _truths(self, start: int, inputs: list[Any], answers: list[Any]) -> list[Any]:
        truths = RunWithFailures()
        for position, (element, answer) in enumerate(zip(inputs, answers, strict=True), start):
            try:
                truths.append(answer if type(answer) is Failure else bool(answer))
            except Exception as error:
                truths.append(Failure(error, element, self.context.place(position)))
        return truths
