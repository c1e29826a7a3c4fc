"""`ignore_errors`: drops failed elements, and keeps their positions on a tape so that they stay dropped."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._checkpoint.signature import signed_nodes
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._engine.node import Node, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage


@dataclass(eq=False, repr=False)
class IgnoreErrors(Unary):
    kind = "ignore_errors"
    selects = True

    types: tuple[type[BaseException], ...]
    max_errors: int | None
    on_error: Callable[[BaseException, Any], Any] | None
    stage: str | None

    def state_schema(self) -> Schema:
        return MarkOf(self.input), POSITION_LOG

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _IgnoreErrorsStage(self, context, mark)

    def fingerprint_inputs(self) -> dict[str, Any]:
        fingerprint_inputs: dict[str, Any] = {"types": [kind.__qualname__ for kind in self.types]}
        if self.stage is not None:  # by their places, since names are no part of an identity
            fingerprint_inputs["stage"] = [
                at for at, node in enumerate(signed_nodes(self.input)) if node.name == self.stage
            ]
        return fingerprint_inputs

    def nondeterminism_reason(self) -> str:
        return "it drops whatever happens to fail"


def checked_stage(stage: Any, input: Node) -> str | None:
    if stage is not None and not isinstance(stage, str):
        raise TypeError(f"stage must be the name of a stage or None, not {type(stage).__name__}")
    names = dict.fromkeys(node.name for node in input.walk() if not node.has_no_stage)
    if stage is not None and stage not in names:
        raise ValueError(
            f"stage must name a stage before ignore_errors, and {stage!r} does not; they are "
            f"{', '.join(map(repr, names))}. An inner dataset's failures count as those of the stage that opens it"
        )
    return stage


class _IgnoreErrorsStage(Stage):
    """Drops failures. If one stood for the rest of a source and nobody has asked for that, it warns."""

    def __init__(self, node: IgnoreErrors, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor = state_of(mark, (None, None))
        self._node = node
        self._input = Port(context, node.input, input_mark)
        # What was dropped ahead of the consumer stays dropped too, where positions cannot come out differently.
        steady = node.input.cardinality() is not None and not any(
            inner.nondeterminism_reason() for inner in node.input.walk()
        )
        self._dropped = context.replay_log(cursor, keep_ahead=steady)

    @property
    def lazy(self) -> bool:
        return self.context.replaying and self._input.stage.lazy

    async def pull(self, n: int) -> list[Any]:
        kept: list[Any] = []
        while not kept:
            start = self._input.position
            run = await self._input.pull(n)
            if not run or (type(run) is not RunWithFailures and self._dropped.peek() is None):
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
        return as_run(kept)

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
        if node.stage is not None and failure.stage != node.stage:
            return False
        return isinstance(failure.error, node.types) and (node.max_errors is None or dropped < node.max_errors)

    async def _report(self, failure: Failure, position: int) -> Failure | None:
        """Tell `on_error`. If that fails, its failure takes the element's place."""
        context, argument = self.context, failure.argument
        if failure.covers > 1:
            context.warn(
                f"{context.name} dropped {failure.covers} elements together because one of them failed; "
                "put it before the batch to drop only that one",
                "batch",
            )
        heeded = self._node.stage is not None or self._node.on_error is not None
        if cut := failure.masked_truncation or ("" if heeded else failure.truncation):
            cause = "with another error of its batch" if failure.masked_truncation else f"({failure.error!r:.300})"
            context.warn(
                f"{context.name} dropped an error that cut {cut} short {cause}, so the rest of it is missing. To drop "
                "only one stage's failures, name it with stage=; to drop this one on purpose, pass stage= or on_error=",
                "cut",
            )
        try:
            if self._node.on_error is not None:
                outcome = self._node.on_error(failure.release(), argument)
                if inspect.isawaitable(outcome):
                    await outcome
        except BaseException as error:
            raised = context.as_failure(error, argument, context.location(position))
            raised.uncertain, raised.truncation = failure.uncertain, failure.truncation
            return raised
        self.dropped_failures += 1
        return None
