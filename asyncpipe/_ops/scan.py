"""`scan`: a map that carries a state from one element to the next."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, Unsaveable, UserValue, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._checkpoint.snapshots import SnapshotThrottle
from asyncpipe._engine.calls import MappedInput, discard
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._util.tasks import is_async

_CHEAP_COPY_SECONDS = 2e-5  # A state that is copied this quickly is copied for every mark.


def checked_state(initial_state: Any) -> Any:
    """A copy for the node to keep, so that the user's later changes to `initial_state` do not reach the dataset."""
    try:
        return copy.deepcopy(initial_state)
    except Exception as error:
        raise TypeError(
            f"initial_state must be a value that can be copied for each pass ({error}); start from None, "
            "and let fn make it"
        ) from None


@dataclass(eq=False, repr=False)
class Scan(Unary):
    """The immutable node of `scan`. A failed input, or a failed call, does not replace the state."""

    kind = "scan"

    initial_state: Any
    fn: Callable[[Any, Any], Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ScanStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The input's mark, the log of failures, and the user's state."""
        return MarkOf(self.input), POSITION_LOG, UserValue

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"fn": self.fn, "initial_state": self.initial_state}

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()


class _ScanStage(Stage):
    """Calls the function on the loop, once for each input and in order.

    The function may change the state in place, so a mark needs a copy of it. That can be costly, so the stage takes
    such a snapshot only now and then. In between, its mark is the last snapshot with a count to skip, and a restore
    calls the function again for those elements.
    """

    def __init__(self, node: Scan, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor, first_state = state_of(mark, (None, None, UserValue(node.initial_state)))
        self._fn = node.fn
        self._state = copy.deepcopy(first_state.value)
        step = self._step_async if is_async(node.fn) else self._step
        self._input = MappedInput(context, Port(context, node.input, input_mark), step)
        self._failures = FailureLog(context, cursor)
        self._unawaited: Awaitable[Any] | None = None  # What a plain function has returned, until it is awaited.
        self._snapshot = self._mark_with(UserValue(first_state.value, context.name))
        self._throttle = SnapshotThrottle(_CHEAP_COPY_SECONDS)

    async def pull(self, n: int) -> list[Any]:
        start = self._input.position
        next_failure = self._failures.upcoming()
        if next_failure == start:  # It failed before the save, so it must not change the state now.
            await self._input.skip(1)
            return self._failures.screen(start, [None])
        if next_failure is not None:
            n = min(n, next_failure - start)
        _, outputs = await self._input.next(n)
        return self._failures.screen(start, outputs)

    def mark(self) -> Mark:
        # While inputs are held, a call may be under way, and the state may then be ahead of the position.
        if self._snapshot.base < self.position and not self._input.held and self._throttle.is_due:
            self._snapshot = self._mark_with(self._throttle.take(self._copy_state))
        return self._snapshot.at(self.position)

    def close(self) -> None:
        self._input.close()
        discard(self._unawaited)

    def input_needed(self, stop: int) -> int:
        return stop

    def locate(self, position: int) -> str | None:
        return self._input.tracked.port.stage.locate(position)

    def _mark_with(self, state: UserValue | Unsaveable) -> Mark:
        return Mark(self._input.position, (self._input.mark(), self._failures.cursor, state))

    def _copy_state(self) -> UserValue | Unsaveable:
        """A state that cannot be copied is no error until somebody saves."""
        try:
            return UserValue(copy.deepcopy(self._state), self.context.name)
        except Exception as error:
            return Unsaveable(f"{self.context.name} cannot be saved: copying its state raised {error!r}")

    def _step(self, element: Any) -> Any:
        """The output for `element`, or an awaitable of it if the plain function turns out to return one."""
        result = self._fn(self._state, element)
        if type(result) is tuple or not hasattr(type(result), "__await__"):
            return self._accept(result)
        self._unawaited = result
        return self._accept_later(result)

    async def _step_async(self, element: Any) -> Any:
        return self._accept(await self._fn(self._state, element))

    async def _accept_later(self, result: Awaitable[Any]) -> Any:
        self._unawaited = None
        return self._accept(await result)

    def _accept(self, result: Any) -> Any:
        """Keep the new state in `result`, and return its output."""
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"{self.context.name}: fn must return a pair (new state, output), not {result!r:.60}")
        self._state, output = result
        return output
