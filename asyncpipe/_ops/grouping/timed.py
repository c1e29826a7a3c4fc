"""`timeout=` on a grouping operator: a group is given short once its first element has waited long enough."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.grouping.base import Grouping, GroupingStage
from asyncpipe._util.tasks import loop_time

_CATCH_UP_SECONDS = 0.005


@dataclass(eq=False, repr=False)
class TimedGrouping(Unary):
    """The immutable node of a grouping operator with a timeout. `grouping` is that operator without one."""

    kind = "timed grouping"
    flushes = True

    grouping: Grouping
    timeout: float

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _TimedGroupingStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"the operator": self.grouping.kind, **self.grouping.arguments()}

    def state_schema(self) -> Schema:
        """The grouping's own state, and a log of the input positions before which the oldest group timed out."""
        return self.grouping.state_schema(), POSITION_LOG

    def state_is_consistent(self, mark: Mark) -> bool:
        return self.grouping.state_is_consistent(mark._replace(state=mark.state[0]))

    def functions(self) -> dict[str, Any]:
        return self.grouping.functions()

    def fingerprint_inputs(self) -> dict[str, Any]:
        return self.grouping.fingerprint_inputs()

    def depends_on_timing(self) -> bool:
        return True

    def nondeterminism_reason(self) -> str:
        return "it has a timeout, so its groups depend on timing"

    def cardinality(self) -> Cardinality:
        return self.grouping.cardinality()


class _TimedGroupingStage(GroupingStage):
    """Also completes the oldest open group when its time is up. It runs on the loop.

    A read from a port cannot be cancelled, so each has a task, which may outlast several timeouts. Open groups are also
    filled while the reader is away, since their time is running. A replay follows the log, and uses no task.
    """

    def __init__(self, node: TimedGrouping, context: Context, mark: Mark | None) -> None:
        state, cursor = state_of(mark, (None, None))
        self._timeout = node.timeout
        self._timeouts = context.replay_log(cursor)
        self._read: asyncio.Future[tuple[list[Any], list[Any]]] | None = None
        self._read_start = 0
        self._has_timed_out = False  # Whether that is what happened last.
        self._caught_up_at = -math.inf  # When it last began to read a backlog for groups whose time had run out.
        self._filling: asyncio.Future[None] | None = None
        self._wrapped: tuple[Any, Any] = (None, None) if mark is None else mark.state  # The latest snapshot's state.
        super().__init__(node.grouping, context, None if mark is None else mark._replace(state=state))
        self._grouper.clock = loop_time

    async def pull(self, n: int) -> list[Any]:
        run = await super().pull(n)
        if run and self._grouper.groups and not (self._ready or self._filling or self.context.exact):
            self._filling = self.context.start(self._fill, n)
        return run

    def mark(self) -> Mark:
        return super().mark()._replace(state=self._wrapped)

    def _take_snapshot(self) -> Mark:
        snapshot = super()._take_snapshot()
        self._wrapped = snapshot.state, self._timeouts.cursor
        return snapshot

    def _is_between_inputs(self) -> bool:
        has_unfed = self._read is not None and self._input.position != self._read_start
        return not has_unfed and super()._is_between_inputs()

    async def _make_ready(self, n: int) -> None:
        if (filling := self._filling) is not None:
            self._filling = None
            await filling
        await self._fill(n)

    async def _fill(self, n: int) -> None:
        """A group's time may have run out only because a slow reader kept the stage from reading what was there."""
        now = loop_time()
        oldest = next(iter(self._grouper.groups.values()), None)
        # So the oldest gets one moment more, unless it had run out already when an earlier one got that.
        if (
            oldest is not None
            and not self._has_timed_out
            and self._caught_up_at < oldest.opened_at + self._timeout <= now
        ):
            self._caught_up_at = now
        await super()._make_ready(n)

    def _deadline(self) -> float | None:
        oldest = next(iter(self._grouper.groups.values()), None)
        if oldest is None:
            return None
        deadline = oldest.opened_at + self._timeout
        return deadline if deadline > self._caught_up_at else self._caught_up_at + min(self._timeout, _CATCH_UP_SECONDS)

    async def _next_groups(self, n: int) -> Iterator[Any]:
        if self.context.replaying:
            return await self._replay_groups(n)
        if self._read is None:
            self._read_start = self._input.position
        deadline = self._deadline()
        left = None if deadline is None else deadline - loop_time()
        if left is None or left > 0:
            self._read = self._read or self.context.start(self._read_inputs, self._inputs_for(n))
            if not self._read.done():
                await asyncio.wait([self._read], timeout=left)
        read = self._read
        self._has_timed_out = read is None or not read.done()
        if read is None or self._has_timed_out:
            self._timeouts.write(self._read_start)
            return self._complete_oldest()
        self._read = None
        return self._groups_of(self._read_start, *read.result())

    async def _replay_groups(self, n: int) -> Iterator[Any]:
        start = self._input.position
        if self._timeouts.follow(start):
            if not self._grouper.groups:
                raise state_mismatch(self.context.name, "the elements that it held now have other keys or sizes")
            return self._complete_oldest()
        wanted = self._inputs_for(n)
        if (stop := self._timeouts.peek()) is not None:
            wanted = min(wanted, stop - start)
        return self._groups_of(start, *await self._read_inputs(wanted))

    def _complete_oldest(self) -> Iterator[Any]:
        return iter([self._grouper.finish_group(next(iter(self._grouper.groups)))])
