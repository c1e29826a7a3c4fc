"""`filter`: the elements that a function accepts."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._engine.calls import MappedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.fusion import fused_accepted
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage


@dataclass(eq=False, repr=False)
class Filter(Unary):
    """The immutable node of `filter`. A failed input, or a failed call, is kept as an error in its place."""

    kind = "filter"
    selects = True

    fn: Callable[[Any], Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _FilterStage(self, context, mark)

    def state_schema(self) -> Schema:
        return MarkOf(self.input), POSITION_LOG

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None


class _FilterStage(Stage):
    """Calls the predicate on the loop, once for each input and in order.

    Where few inputs pass, it tries more of them than it was asked for, unless the read must be exact. While it holds
    the surplus, its mark is the one from before those inputs, with a count to skip.
    """

    def __init__(self, node: Filter, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor = state_of(mark, (None, None))
        self._input = MappedInput(context, Port(context, node.input, input_mark), node.fn)
        self._failures = FailureLog(context, cursor)
        self._next_tries = 1  # How many inputs would probably fill a request.
        self._kept: list[Any] = []
        self._mark_before_kept = Mark(0)

    async def pull(self, n: int) -> list[Any]:
        while not self._kept:
            self._mark_before_kept = self.mark()
            tried, self._kept = await self._try(n if self.context.exact else max(n, self._next_tries))
            if not tried:
                return []
            self._next_tries = 2 * tried
            if self._kept:
                self._next_tries = min(self._next_tries, tried * n // len(self._kept))
        run = self._kept
        self._kept = same_run_type(run, run[n:])
        del run[n:]
        return run

    def mark(self) -> Mark:
        if self._kept:
            return self._mark_before_kept.at(self.position)
        return Mark(self.position, (self._input.mark(), self._failures.cursor))

    def input_needed(self, stop: int) -> int:
        return self._input.position + stop - self.position - len(self._kept)

    def close(self) -> None:
        self._kept = []
        self._input.close()

    async def _try(self, n: int) -> tuple[int, list[Any]]:
        """How many of up to `n` inputs it has tried, which is 0 at the end, and those that are kept."""
        if self._failures.upcoming() is None:
            tried, kept = await fused_accepted(self._input, n)
            if tried:
                return tried, kept
        start = self._input.position
        inputs, answers = await self._input.next(n)
        return len(inputs), self._accepted(start, inputs, answers)

    def _accepted(self, start: int, inputs: list[Any], answers: list[Any]) -> list[Any]:
        if type(answers) is not RunWithFailures and self._failures.upcoming() is None:
            with contextlib.suppress(Exception):  # An answer may be neither true nor false, as an array is.
                return list(compress(inputs, answers))
        pairs = zip(inputs, self._failures.screen(start, self._truths(start, inputs, answers)), strict=True)
        return RunWithFailures(answer if type(answer) is Failure else element for element, answer in pairs if answer)

    def _truths(self, start: int, inputs: list[Any], answers: list[Any]) -> list[Any]:
        """Each answer as a bool or a `Failure`."""
        truths = RunWithFailures()
        for position, (element, answer) in enumerate(zip(inputs, answers, strict=True), start):
            try:
                truths.append(answer if type(answer) is Failure else bool(answer))
            except Exception as error:
                truths.append(Failure(error, element, self.context.location(position)))
        return truths
