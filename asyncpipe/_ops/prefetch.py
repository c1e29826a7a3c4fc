"""`prefetch`: a buffer that a task fills while the reader does other things."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.capacity import Capacity
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import join_runs, same_run_type
from asyncpipe._engine.limits import Autotune
from asyncpipe._engine.node import OneToOne
from asyncpipe._engine.stage import PassThrough, Stage
from asyncpipe._engine.trail import TrackedInput
from asyncpipe._util.tasks import Wakeup


@dataclass(eq=False, repr=False)
class Prefetch(OneToOne):
    kind = "prefetch"
    excluded_from_state = selects = ignores_values = True

    buffer_size: int | Autotune

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _PrefetchStage(self, context, mark)


class _PrefetchStage(PassThrough):
    def __init__(self, node: Prefetch, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._tracked = TrackedInput(self.input)
        self._limit = context.metrics.limit("buffer_size", node.buffer_size, 2)
        self._capacity = Capacity(context, self._limit)
        self._runs: deque[list[Any]] = deque()
        self._arrived, self._freed = Wakeup(), Wakeup()
        self._running = self._lending = False
        # At the end of a pipeline, longer runs would only give a restore more to compute again.
        self._passes_on = not self._limit.tunable and context.parent is not None and context.parent.parent is not None
        self._unmet = 0  # of the reader's last request
        context.metrics.busy_time = 0.0

    @property
    def lazy(self) -> bool:
        return not self._running and self.input.stage.lazy

    async def pull(self, n: int) -> list[Any]:
        tracked, runs = self._tracked, self._runs
        tracked.at(self.position)
        if self.context.replaying:
            return await tracked.pull(n)
        if not self._running:
            self._running = self.input.buffered = True
            self.context.listen(self._limit, self._freed.set)
            self.context.spawn(self._fill())
        while not runs:
            if tracked.ended:
                return tracked.finish()
            await self._arrived.wait()
        run = runs.popleft()
        while runs and len(run) < n:
            run = join_runs(run, runs.popleft())
        if len(run) > n:
            runs.appendleft(same_run_type(run, run[n:]))
            del run[n:]
        self._unmet = n - len(run)
        if not self._lending:
            self._free(len(run))
        return run

    def lend(self) -> Callable[[int], None]:
        self._lending = True
        return self._free

    def mark(self) -> Mark:
        return self._tracked.at(self.position)

    async def skip(self, n: int) -> int | None:
        return None if self._running else await self._tracked.skip(n)

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        return None if self._running else await self._tracked.gather(positions)

    def close(self) -> None:
        self._capacity.remove(self._capacity.held)
        self._runs.clear()

    async def _fill(self) -> None:
        while not self._tracked.ended:
            if room := self._capacity.room():
                # The reader is about to ask again. Runs cut to a small buffer would cost more than cheap elements do.
                self._add(await self._tracked.fetch(room + self._unmet * self._passes_on), room)
            else:
                await self._freed.wait()

    def _free(self, count: int) -> None:
        self._capacity.remove(count)
        self._freed.set()

    def _add(self, run: list[Any], room: int) -> None:
        if run:
            self._runs.append(run)
            self._capacity.overdraw(len(run), room)
        self._arrived.set()
