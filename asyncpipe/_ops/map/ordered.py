"""A parallel map that keeps the order. It is a first-in, first-out buffer, so it leaves no trace in a state."""

from collections.abc import Callable, Sequence
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.port import Port
from asyncpipe._executors.work_queue import BatchLayout
from asyncpipe._ops.map.base import MapStage
from asyncpipe._ops.map.dispatch import CallScheduler
from asyncpipe._ops.map.settings import Settings
from asyncpipe._ops.map.shortcut import Shortcut
from asyncpipe._ops.map.window import Window


class OrderedMap(MapStage):
    def __init__(self, context: Context, port: Port, fn: Callable[[Any], Any], settings: Settings, depth: int) -> None:
        super().__init__(context, port)
        self._tracked = TrackedInput(port)
        self._dispatch = CallScheduler(context, port, fn, settings, depth)
        self._window = (
            None if settings.parallelism is None else Window(context, self._tracked, self._dispatch, settings)
        )
        self._shortcut = Shortcut(context, self._tracked, self._dispatch, fn) if settings.executor == "auto" else None

    @property
    def lazy(self) -> bool:
        return self._window is None or not self._window.running

    def expect_batches(self, size: int, start: int) -> None:
        self._dispatch.rows = BatchLayout(size, -start % size)

    @property
    def gives_any_length(self) -> bool:  # type: ignore[override]
        return self._dispatch.rows is not None and not self.lazy and self._shortcut is None

    async def pull(self, n: int) -> list[Any]:
        tracked, dispatch, window, start = self._tracked, self._dispatch, self._window, self.position
        tracked.at(start)
        if window is None or self.context.replaying:
            run = await tracked.pull(1 if window is None else n)
            return await dispatch.compute(list(range(start, start + len(run))), run)
        shortcut = self._shortcut
        if not window.running:
            window.start(lambda: shortcut is None or not (dispatch.placed_inline or shortcut.reading))
        results = dispatch.results
        while start not in results:
            if tracked.ended and start >= tracked.position:
                return tracked.finish()
            if shortcut is not None:
                if dispatch.placed_inline and start == tracked.position and not window.fetching:
                    if run := await shortcut.pull(n):
                        return run
                    continue
                window.freed.set()  # the calls may have left the loop
            await dispatch.wait()
        stop = start + 1
        while stop in results and stop - start < n:
            stop += 1
        window.freed.set()
        return dispatch.take(range(start, stop))

    def mark(self) -> Mark:
        return self._tracked.at(self.position)

    async def skip(self, n: int) -> int | None:
        return await self._tracked.skip(n) if self.lazy else None

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        if not self.lazy:
            return None
        run = await self._tracked.gather(positions)
        return await self._dispatch.compute(list(positions[: len(run)]), run)

    def close(self) -> None:
        self._dispatch.close()
