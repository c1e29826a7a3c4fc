"""`map_batches`: a map whose stages use a `GroupWindow`. Its marks are those of a map, and know nothing of groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._elements.collate import collate as stack_fields
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import join_runs
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._executors.switch import Settings
from asyncpipe._ops.map.groups import GroupWindow
from asyncpipe._ops.map.ordered import Map, ScheduledStage
from asyncpipe._ops.map.sloppy import SloppyMap
from asyncpipe._util.tasks import is_async

Collate = Callable[[list[Any]], Any] | None

_MAX_SHORT_REPLAYS = 2  # After so many calls for less than a group, a replay is read in whole groups.


@dataclass(eq=False, repr=False)
class MapBatches(Map):
    """The immutable node of an ordered `map_batches`. The size of its groups is one of its speed settings."""

    kind = "map_batches"

    collate: Collate

    def open(self, context: Context, mark: Mark | None) -> Stage:
        if self.settings.parallelism is None:
            return _OnDemandStage(self, context, mark)
        return _GroupedStage(self, context, mark)

    def new_window(self, context: Context, port: Port) -> GroupWindow:
        return _group_window(self, context, port, self.moved_selections)

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn, "collate": self.collate, **self.settings.functions()}


@dataclass(eq=False, repr=False)
class SloppyMapBatches(SloppyMap):
    """The immutable node of `map_batches(sloppy=True)`. Its settings must come from `reading_ahead`."""

    kind = "map_batches(sloppy=True)"

    collate: Collate

    def new_window(self, context: Context, port: Port) -> GroupWindow:
        return _group_window(self, context, port, depth=0)

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn, "collate": self.collate, **self.settings.functions()}


def reading_ahead(settings: Settings) -> Settings:
    """`settings` with a parallelism, without which a sloppy stage would read one element at a time.

    The calls are made where they would have been, and still one after another.
    """
    if settings.parallelism is not None:
        return settings
    return replace(settings, parallelism=1, buffer_size=0, executor="inline" if settings.timeout is None else None)


def _group_window(node: MapBatches | SloppyMapBatches, context: Context, port: Port, depth: int) -> GroupWindow:
    call = _with_collation(node.fn, stack_fields if node.collate is None else node.collate)
    is_live = not isinstance(node.cardinality(), int)
    return GroupWindow(
        context, port, node.input, call, node.settings, depth, is_live=is_live, is_stacked=node.collate is None
    )


def _with_collation(fn: Callable[[Any], Any], collate: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """The function of a group that calls `fn`. It copies the list, which a retry or a failure will need as it was.

    It is a closure, so that a worker process need not import asyncpipe. It is bound to `fn` as a method, so that the
    worker knows it by `fn`, and keeps that from one pass to the next.
    """

    def call(fn: Callable[[Any], Any], group: list[Any]) -> Any:
        return fn(collate(list(group)))

    async def call_async(fn: Callable[[Any], Any], group: list[Any]) -> Any:
        return await call(fn, group)

    return MethodType(call_async if is_async(fn) else call, fn)


class _GroupedStage(ScheduledStage):
    """The stage with a parallelism, and the base of the one without. It runs on the loop."""

    _window: GroupWindow

    def __init__(self, node: MapBatches, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._group_size = node.settings.group_size

    def expect_batches(self, size: int, start: int) -> None:
        """The result of a call is not a row of a batch, so nothing can be written in place."""

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        # A shard that could not be moved upstream asks for one element at a time, and each would be a call.
        if len(positions) == 1 < self._group_size and not self.context.replaying:
            return None
        return await super().gather(positions)

    async def _compute_next(self, n: int) -> list[Any]:
        """For a replay. It waits for no more than `n` inputs, and only if they were all there before the save."""
        tracked = self._tracked
        tracked.forget_before(self.position)
        run = await tracked.pull(n)
        wanted = 0 if self.context.may_be_overrun else min(n, self._group_size)
        while len(run) < wanted and not tracked.ended:
            run = join_runs(run, await tracked.pull(wanted - len(run)))
        return await self._window.compute(range(self.position, self.position + len(run)), run)


class _OnDemandStage(_GroupedStage):
    """The stage without a parallelism, which reads a group only when its reader waits for that. It runs on the loop.

    A task does the reading, so that results can be given while a live input keeps the rest of a group waiting.
    """

    _is_reading = False
    _short_replays = 0

    @property
    def lazy(self) -> bool:
        is_speculating = self.context.replaying and self._tracked.speculator is not None
        return self._is_idle and not is_speculating

    @property
    def _is_idle(self) -> bool:
        return not self._is_reading and not self._window.held

    async def pull(self, n: int) -> list[Any]:
        self._window.find_stop()
        return await self._take_next(n)

    async def replay(self, n: int) -> list[Any]:
        if n < self._group_size:  # A reader such as `pack` may ask for thousands of elements, one at a time.
            self._short_replays += 1
        if self._short_replays > _MAX_SHORT_REPLAYS and self.context.may_speculate:
            return await self._replay_ahead(n)
        return await self._compute_next(n)

    async def _wait(self, n: int) -> list[Any]:
        if self._is_idle:
            self._is_reading = True
            self.context.spawn(self._read_group())
        return await super()._wait(n)

    async def _read_group(self) -> None:
        tracked = self._tracked
        window = self._window
        while True:
            start = tracked.position
            run = await tracked.pull_ahead(window.missing())
            window.submit(range(start, start + len(run)), run, self._group_size)
            if tracked.ended or not window.has_open_group:
                break
        self._is_reading = False
        if tracked.ended:
            window.end_input()
        window.wake_reader()
