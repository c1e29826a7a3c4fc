"""An input that keeps killing its worker gives one error and ends, as a broken file does.

A state records the place as one more entry in the input's signature. So the states of all other inputs are the same
under every executor, and this one can be restored under any.
"""

from dataclasses import dataclass, field
from typing import Any

from asyncpipe._checkpoint.marks import Mark, RestoreFailed
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage

Signature = list[list[Any]]

_KIND = "lost"


class InputLost(Exception):
    """Carries the error that takes the place of the rest of an input."""


def lost_at(signature: Signature) -> int | None:
    at: int | None = signature[-1][1]["at"] if signature and signature[-1][0] == _KIND else None
    return at


def without_loss(signature: Signature) -> Signature:
    return signature[: None if lost_at(signature) is None else -1]


@dataclass(eq=False, repr=False)
class Losable(Unary):
    kind = _KIND
    hidden = True
    transparent = True

    # The very list that the input was restored from, if it was: marks from before the restore save it again.
    record: Signature = field(default_factory=list)

    @property
    def excluded_from_state(self) -> bool:  # type: ignore[override]
        return lost_at(self.record) is None

    def arguments(self) -> dict[str, Any]:
        return {"at": lost_at(self.record)}

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _LosableStage(self, context, mark)


class _LosableStage(Stage):
    """Passes on an input from a worker. Its loss becomes one error, at a place that a restore finds again."""

    def __init__(self, node: Losable, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._record = node.record
        self._input = Port(context, node.input, mark)

    @property
    def lazy(self) -> bool:
        return self._input.stage.lazy

    async def pull(self, n: int) -> list[Any]:
        n = self._before_loss(n)
        if n <= 0:
            return RunWithFailures([earlier_failure()]) if n == 0 else []
        try:
            return await self._input.pull(n)
        except InputLost as lost:
            if self.context.replaying:
                raise RestoreFailed(lost.args[0]) from None
            failure = Failure(lost.args[0], None, self.context.location(self.position))
        failure.truncates(f"an input of {self.context.name}")
        self._record.append([_KIND, {"at": self.position}])
        self.context.note_decision()  # so that a state keeps this input's head
        return RunWithFailures([failure])

    async def skip(self, n: int) -> int | None:
        n = self._before_loss(n)
        try:
            return await self._input.skip(n) if n > 0 else None
        except InputLost:
            return None  # pulling meets it again

    def mark(self) -> Mark:
        return self._input.mark().at(self.position)

    def _before_loss(self, n: int) -> int:
        """How many of the next `n` elements come before the loss; negative after it."""
        at = lost_at(self._record)
        if at is not None and self.position <= at and not self.context.replaying:
            self._record.pop()  # the state stood before the error, so the input gets another try
            return n
        return n if at is None else min(n, at - self.position)
