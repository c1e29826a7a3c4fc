"""`ignore_errors`: the input without the elements that have failed."""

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


def checked_stage(stage: Any, input: Node) -> str | None:
    """`stage`, if it is None or the name of a stage in `input`."""
    if stage is None:
        return None
    if not isinstance(stage, str):
        raise TypeError(f"stage must be the name of a stage or None, not {type(stage).__name__}")
    names = dict.fromkeys(node.name for node in input.walk() if not node.has_no_stage)
    if stage not in names:
        raise ValueError(
            f"stage must name a stage before ignore_errors, and {stage!r} does not; they are "
            f"{', '.join(map(repr, names))}. An inner dataset's failures count as those of the stage that opens it"
        )
    return stage


@dataclass(eq=False, repr=False)
class IgnoreErrors(Unary):
    """The immutable node of `ignore_errors`. A state records what was dropped, so its arguments may change."""

    kind = "ignore_errors"
    skips_by_count = True
    selects = True

    types: tuple[type[BaseException], ...]
    max_errors: int | None
    on_error: Callable[[BaseException, Any], Any] | None
    stage: str | None

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _IgnoreErrorsStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The input's mark, and the log of the input positions that were dropped."""
        return MarkOf(self.input), POSITION_LOG

    def fingerprint_inputs(self) -> dict[str, Any]:
        """`on_error` is left out, since it only watches."""
        inputs: dict[str, Any] = {"types": [error_type.__qualname__ for error_type in self.types]}
        if self.stage is not None:  # Names are no part of a cache's identity, so the stage is given by its index.
            inputs["stage"] = [index for index, node in enumerate(signed_nodes(self.input)) if node.name == self.stage]
        return inputs

    def nondeterminism_reason(self) -> str:
        return "it drops whatever happens to fail"


def _has_fixed_positions(root: Node) -> bool:
    """Whether each element is sure to have the same position in another pass, whichever elements fail."""
    return root.cardinality() is not None and not any(node.nondeterminism_reason() for node in root.walk())


class _IgnoreErrorsStage(Stage):
    """Drops failures, and logs their positions in the input. It runs on the loop, and so does `on_error`.

    A replay drops just the logged positions, whether they fail again or not, so later elements keep their positions.
    It can therefore skip and gather without computing the elements between. Outside a replay every element must be
    computed, to see whether it counts.
    """

    def __init__(self, node: IgnoreErrors, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor = state_of(mark, (None, None))
        self._node = node
        self._input = Port(context, node.input, input_mark)
        # What was dropped ahead of the consumer stays dropped too, provided that its position still means that element.
        self._dropped = context.replay_log(cursor, keep_ahead=_has_fixed_positions(node.input))

    @property
    def lazy(self) -> bool:
        return self.context.replaying and self._input.stage.lazy

    async def pull(self, n: int) -> list[Any]:
        async for run in self._input.runs(n):
            if type(run) is not RunWithFailures and self._dropped.peek() is None:
                return run
            if kept := await self._drop_failures(self._input.position - len(run), run):
                return as_run(kept)
        return []

    def mark(self) -> Mark:
        return Mark(self.position, (self._input.mark(), self._dropped.cursor))

    def input_needed(self, stop: int) -> int:
        return self._input.position + stop - self.position

    async def skip(self, n: int) -> int | None:
        if not self.context.replaying:
            return None
        self.context.note_doubt()
        (last,) = self._follow_log([self.position + n - 1])
        inputs = last + 1 - self._input.position
        missing = inputs - await self._input.skip(inputs)
        return max(0, n - missing)

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        if not self.context.replaying:
            return None
        self.context.note_doubt()
        input_positions = self._follow_log(positions)
        run = await self._input.gather(input_positions)
        if len(run) < len(positions):  # The log has been followed to its end.
            self.position = await self._input.skip_rest() - (input_positions[-1] - positions[-1])
        return run

    def _follow_log(self, positions: Sequence[int]) -> list[int]:
        """The input positions of the elements at `positions`. The log then stands at the last of them."""
        input_positions = []
        dropped = self._input.position - self.position
        for position in positions:
            while (upcoming := self._dropped.peek()) is not None and upcoming <= position + dropped:
                self._dropped.advance()
                dropped += 1
            input_positions.append(position + dropped)
        return input_positions

    async def _drop_failures(self, start: int, run: list[Any]) -> list[Any]:
        """What is kept of `run`, which begins at `start` in the input."""
        kept: list[Any] = []
        for position, element in enumerate(run, start):
            if self._dropped.follow(position):
                continue
            if type(element) is not Failure or not self._may_drop(element, position - self.position - len(kept)):
                kept.append(element)
                continue
            self._warn_of_hidden_loss(element)
            if replacement := await self._call_on_error(element, position):
                kept.append(replacement)
            else:
                self._drop(element, position)
        return kept

    def _may_drop(self, failure: Failure, dropped_before: int) -> bool:
        node = self._node
        if self.context.replaying:  # The log lacks this element, so it took up a position before the save.
            self.context.note_doubt()
            return False
        if node.stage is not None and failure.stage != node.stage:
            return False
        if node.max_errors is not None and dropped_before >= node.max_errors:
            return False
        return isinstance(failure.error, node.types)

    def _drop(self, failure: Failure, position: int) -> None:
        self._dropped.write(position)
        self.dropped_failures += 1
        # The error's traceback holds the whole run and so this failure, a cycle that would keep the run in memory.
        failure.error = None
        failure.argument = None

    def _warn_of_hidden_loss(self, failure: Failure) -> None:
        """Warn if dropping `failure` loses more than one element, and the user may not know."""
        name = self.context.name
        if failure.covers > 1:
            self.context.warn(
                f"{name} dropped {failure.covers} elements together because one of them failed; "
                "put it before the batch to drop only that one",
                "batch",
            )
        if failure.masked_truncation:  # Neither `stage` nor `on_error` gets to see that other error.
            source = failure.masked_truncation
            cause = "with another error of its batch"
        elif failure.truncation and self._node.stage is None and self._node.on_error is None:
            source = failure.truncation
            cause = f"({failure.error!r:.300})"
        else:
            return
        self.context.warn(
            f"{name} dropped an error that cut {source} short {cause}, so the rest of it is missing. To drop "
            "only one stage's failures, name it with stage=; to drop this one on purpose, pass stage= or on_error=",
            "truncation",
        )

    async def _call_on_error(self, failure: Failure, position: int) -> Failure | None:
        """If `on_error` itself fails, this returns that failure, which then stands for the element."""
        if self._node.on_error is None:
            return None
        argument = failure.argument
        try:
            outcome = self._node.on_error(failure.release(), argument)
            if inspect.isawaitable(outcome):
                await outcome
        except BaseException as error:
            replacement = self.context.as_failure(error, argument, self.context.location(position))
            replacement.uncertain = failure.uncertain
            replacement.truncation = failure.truncation
            return replacement
        return None
