"""`scan`: a map that carries a state from one element to the next."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, Unsaveable, UserValue, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._checkpoint.snapshots import SnapshotThrottle
from asyncpipe._engine.calls import MappedInput, discard, is_async
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage

_CHEAP_SNAPSHOT = 2e-5


@dataclass(eq=False, repr=False)
class Scan(Unary):
    kind = "scan"

    initial_state: Any
    fn: Callable[[Any, Any], Any]

    def state_schema(self) -> Schema:
        return MarkOf(self.input), POSITION_LOG, UserValue

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ScanStage(self, context, mark)

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"fn": self.fn, "initial_state": self.initial_state}

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()


def checked_state(initial_state: Any) -> Any:
    """A copy, since `fn` may change its state in place and each pass must start from the same one."""
    try:
        return copy.deepcopy(initial_state)
    except Exception as error:
        raise TypeError(
            f"initial_state must be a value that can be copied for each pass ({error}); start from None, "
            "and let fn make it"
        ) from None


class _ScanStage(Stage):
    """A failed element leaves the state as it was."""

    def __init__(self, node: Scan, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, cursor, stored = state_of(mark, (None, None, UserValue(node.initial_state)))
        self._fn = node.fn
        self._state = copy.deepcopy(stored.value)
        step = self._step_async if is_async(node.fn) else self._step
        self._calls = MappedInput(context, Port(context, node.input, input_mark), step)
        self._verdicts = FailureLog(context, cursor)
        self._begun: Any = None
        self._snapshot = self._marked(UserValue(stored.value, context.name))
        self._ration = SnapshotThrottle(_CHEAP_SNAPSHOT)

    async def pull(self, n: int) -> list[Any]:
        start, upcoming = self._calls.position, self._verdicts.upcoming()
        if upcoming == start:  # it failed before the save, so it must not touch the state now
            await self._calls.skip(1)
            return self._verdicts.screen(start, [None])
        _, outputs = await self._calls.next(n if upcoming is None else min(n, upcoming - start))
        return self._verdicts.screen(start, outputs)

    def mark(self) -> Mark:
        # While inputs are held, a call may be under way, and the state ahead of the position.
        if self._snapshot.base < self.position and not self._calls.held and self._ration.is_due:
            self._snapshot = self._marked(self._ration.take(self._copy))
        return self._snapshot.at(self.position)

    def locate(self, position: int) -> str | None:
        return self._calls.tracked.port.stage.locate(position)

    def close(self) -> None:
        self._calls.close()
        discard(self._begun)

    def _marked(self, state: UserValue | Unsaveable) -> Mark:
        return Mark(self._calls.position, (self._calls.mark(), self._verdicts.cursor, state))

    def _copy(self) -> UserValue | Unsaveable:
        try:
            return UserValue(copy.deepcopy(self._state), self.context.name)
        except Exception as error:
            return Unsaveable(f"{self.context.name} cannot be saved: copying its state raised {error!r}")

    def _step(self, element: Any) -> Any:
        result = self._fn(self._state, element)
        if type(result) is tuple or not hasattr(type(result), "__await__"):
            return self._accept(result)
        self._begun = result
        return self._finish(result)

    async def _step_async(self, element: Any) -> Any:
        return self._accept(await self._fn(self._state, element))

    async def _finish(self, result: Awaitable[Any]) -> Any:
        self._begun = None
        return self._accept(await result)

    def _accept(self, result: Any) -> Any:
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"{self.context.name}: fn must return a pair (new state, output), not {result!r:.60}")
        self._state, output = result
        return output
