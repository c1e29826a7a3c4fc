"""Lost inputs. An input that keeps killing its worker gives one error and ends, as a broken file does.

A state records where that happened as one more entry in the input's signature. So the states of all other inputs are
the same under every executor, and this one can be restored under any, or under none.
"""

from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, RestoreFailed
from asyncpipe._checkpoint.schemas import count
from asyncpipe._checkpoint.signature import Signature
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage

# The kind of that entry, and the key of its one argument. Both are part of the state format.
_KIND = "lost"
_POSITION = "at"


class InputLost(Exception):
    """Raised on the loop by an input that cannot go on. It carries the error that stands for the rest of the input."""

    @property
    def error(self) -> Exception:
        error: Exception = self.args[0]
        return error


def loss_position(signature: Signature) -> int | None:
    """Where the input was lost, if it was. A damaged entry is no loss, so the check of the signature refuses it."""
    if not signature or signature[-1][0] != _KIND:
        return None
    position: int | None = signature[-1][1].get(_POSITION)
    return position if count(position) else None


def without_loss(signature: Signature) -> Signature:
    """A copy of the signature of the dataset itself."""
    return list(signature) if loss_position(signature) is None else signature[:-1]


@dataclass(eq=False, repr=False)
class Losable(Unary):
    """The node around an input that may be lost, or was. It shows in a signature only once there has been a loss.

    Unlike other nodes it belongs to one slot, and its stage changes `record` on the loop. Marks from before a loss
    hold the node, and that is how they come to show the loss when they are saved.
    """

    kind = _KIND
    hidden = True
    transparent = True

    # A signature that ends with the loss, if there is one. For a restored input this is the very list from the state,
    # which marks from before the input was opened again still hold.
    record: Signature

    @property
    def excluded_from_state(self) -> bool:  # type: ignore[override]
        return loss_position(self.record) is None

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _LosableStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {_POSITION: loss_position(self.record)}


class _LosableStage(Stage):
    """Turns `InputLost` into a last, failed element, at a position that a replay finds again. It runs on the loop."""

    def __init__(self, node: Losable, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._record = node.record
        self._input = Port(context, node.input, mark)

    async def pull(self, n: int) -> list[Any]:
        n = self._count_before_loss(n)
        if n < 0:
            return []
        if n == 0:
            return RunWithFailures([earlier_failure()])
        try:
            return await self._input.pull(n)
        except InputLost as lost:
            if self.context.replaying:
                raise RestoreFailed(lost.error) from None
            failure = Failure(lost.error, None, self.context.location(self.position))
        self._record.append([_KIND, {_POSITION: self.position}])
        self.context.note_decision()
        return RunWithFailures([failure.truncates(f"an input of {self.context.name}")])

    def mark(self) -> Mark:
        return self._input.mark().at(self.position)

    async def skip(self, n: int) -> int | None:
        n = self._count_before_loss(n)
        try:
            return await self._input.skip(n) if n > 0 else None
        except InputLost:
            return None  # The port now pulls, and that meets the loss again.

    @property
    def lazy(self) -> bool:
        return self._input.stage.lazy

    def _count_before_loss(self, n: int) -> int:
        """How many of the next `n` elements come before the loss. It is 0 at the loss, and negative after it."""
        position = loss_position(self._record)
        if position is None:
            return n
        if self.position <= position and not self.context.replaying:
            self._record.pop()  # The state stood before the error, so the input gets another try.
            return n
        return min(n, position - self.position)
