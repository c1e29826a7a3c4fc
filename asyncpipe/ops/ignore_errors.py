"""`ignore_errors`: drops failed elements, and keeps their positions on a tape so that they stay dropped."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.failure import Failure, Flawed, flagged
from asyncpipe.engine.mark import Mark, state_of
from asyncpipe.engine.node import Unary
from asyncpipe.engine.stage import Stage


@dataclass(eq=False, repr=False)
class IgnoreErrors(Unary):
    kind = "ignore_errors"
    selects = True

    types: tuple[type[BaseException], ...]
    max_errors: int | None
    on_error: Callable[[BaseException, Any], Any] | None

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _IgnoreErrorsStage(self, context, mark)

    def ingredients(self) -> dict[str, Any]:
        return {"types": [kind.__qualname__ for kind in self.types]}

    def hazard(self) -> str:
        return "it drops whatever happens to fail"


class _IgnoreErrorsStage(Stage):
    def __init__(self, node: IgnoreErrors, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor = state_of(mark, (None, None))
        self._node = node
        self._input = context.open(node.input, input_mark)
        # What was dropped ahead of the consumer stays dropped too, where positions cannot come out differently.
        steady = node.input.cardinality() is not None and not any(inner.hazard() for inner in node.input.walk())
        self._dropped = context.tape(cursor, cut=not steady)

    @property
    def lazy(self) -> bool:
        return self.context.replaying and self._input.stage.lazy

    async def pull(self, n: int) -> list[Any]:
        kept: list[Any] = []
        while not kept:
            start = self._input.position
            run = await self._input.pull(n)
            if not run or (type(run) is not Flawed and self._dropped.peek() is None):
                return run
            for position, element in enumerate(run, start):
                if self._dropped.peek() == position:
                    self._dropped.advance()
                elif type(element) is not Failure or not self._ignorable(element, position - self.position - len(kept)):
                    kept.append(element)
                elif failure := await self._report(element, position):
                    kept.append(failure)
                else:
                    self._dropped.write(position)
                    element.error = element.argument = None  # its traceback holds the whole run, and so this failure
        return flagged(kept)

    def mark(self) -> Mark:
        return Mark(self.position, (self._input.mark(), self._dropped.cursor))

    async def skip(self, n: int) -> int | None:
        if not self.context.replaying:
            return None
        (last,) = self._sources([self.position + n - 1])
        wanted = last + 1 - self._input.position
        return max(0, n - wanted + await self._input.skip(wanted))

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        return await self._input.gather(self._sources(positions)) if self.context.replaying else None

    def _sources(self, positions: Sequence[int]) -> list[int]:
        """The inputs at `positions`, by the tape."""
        sources, dropped = [], self._input.position - self.position
        for position in positions:
            while (upcoming := self._dropped.peek()) is not None and upcoming <= position + dropped:
                self._dropped.advance()
                dropped += 1
            sources.append(position + dropped)
        return sources

    def _ignorable(self, failure: Failure, dropped: int) -> bool:
        node = self._node
        if self.context.replaying:  # it had its place before the state was saved, and keeps it
            return False
        return isinstance(failure.error, node.types) and (node.max_errors is None or dropped < node.max_errors)

    async def _report(self, failure: Failure, position: int) -> Failure | None:
        """Tell `on_error`. If that fails, its failure takes the element's place."""
        context, argument = self.context, failure.argument
        if failure.covers > 1:
            context.session.warn(
                f"{context.name} dropped {failure.covers} elements together because one of them failed; "
                "put it before the batch to drop only that one",
                (context.meter, "batch"),
            )
        try:
            if self._node.on_error is not None:
                outcome = self._node.on_error(failure.release(), argument)
                if inspect.isawaitable(outcome):
                    await outcome
        except BaseException as error:
            raised = context.caught(error, argument, context.place(position))
            raised.uncertain = failure.uncertain
            return raised
        context.meter.errors += 1
        return None
