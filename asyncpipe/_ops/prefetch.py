"""`prefetch`: a buffer that a task fills while the reader does other things."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.buffers import Capacity
from asyncpipe._engine.context import Access, Context
from asyncpipe._engine.limits import Autotune
from asyncpipe._engine.node import OneToOne
from asyncpipe._engine.port import PassThrough
from asyncpipe._engine.runs import AnyRun, cut, join_all
from asyncpipe._engine.speculation import AheadInput
from asyncpipe._engine.stage import Stage
from asyncpipe._engine.stage_group import BUFFER_SIZE
from asyncpipe._util.tasks import Wakeup

_FIRST_BUFFER_SIZE = 2  # Where a tuned size starts.


@dataclass(eq=False, repr=False)
class Prefetch(OneToOne):
    """The immutable node of `prefetch`. It leaves no trace in a state, so it may come and go on resuming."""

    kind = "prefetch"
    excluded_from_state = True
    selects = True
    ignores_values = True
    only_buffers = True

    buffer_size: int | Autotune

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _PrefetchStage(self, context, mark)


class _PrefetchStage(PassThrough[AnyRun]):
    """A first-in, first-out buffer of runs, which a task of its own fills on the loop.

    The task starts at the first `pull` or `replay`, so whatever is skipped before that is not computed. The mark is the
    input's mark at the oldest element in the buffer.
    """

    def __init__(self, node: Prefetch, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._tracked = AheadInput(self.input)
        self._limit = context.limit(BUFFER_SIZE, node.buffer_size, _FIRST_BUFFER_SIZE)
        self._capacity = Capacity(context, self._limit)
        self._runs: deque[AnyRun] = deque()
        self._arrived = Wakeup()
        self._freed = Wakeup()
        self._filling = False
        self._lending = False  # See `Stage.lend`.
        # Runs cut to a small fixed buffer cost more than cheap elements do, so the task also reads what the reader's
        # last request still lacks. At the end of a pipeline, that would only give a restore more to compute again.
        self._reads_shortfall = not self._limit.tunable and context.access is not Access.CONSUMER
        self._shortfall = 0

    @property
    def lazy(self) -> bool:
        return not self._filling and self.input.stage.lazy

    async def pull(self, n: int) -> AnyRun:
        self._tracked.forget_before(self.position)
        if not self._filling:
            self._start_filling()
        runs = self._runs
        while not runs:
            if self._tracked.ended:
                return self._tracked.finish()
            await self._arrived.wait()
        taken = [runs.popleft()]
        count = len(taken[0])
        while runs and count < n and isinstance(runs[0], list) == isinstance(taken[0], list):
            count += len(runs[0])
            taken.append(runs.popleft())
        if count > n:
            last = taken.pop()
            runs.appendleft(cut(last, n - count))
            taken.append(cut(last, 0, n - count))
        run = join_all(taken)
        if self._reads_shortfall:
            self._shortfall = n - len(run)
        if not self._lending:
            self._free(len(run))
        return run

    async def replay(self, n: int) -> AnyRun:
        tracked = self._tracked
        if not self.context.may_speculate:
            tracked.forget_before(self.position)
            return await tracked.pull(n)
        speculator = tracked.speculate(self.position)
        speculator.need(self.position + n)
        run = await self.pull(n)
        speculator.use(self.position + len(run))
        return run

    def lend(self) -> Callable[[int], None]:
        self._lending = True
        return self._free

    def mark(self) -> Mark:
        return self._tracked.at(self.position)

    async def skip(self, n: int) -> int | None:
        return None if self._filling else await self._tracked.skip(n)

    async def gather(self, positions: Sequence[int]) -> AnyRun | None:
        return None if self._filling else await self._tracked.gather(positions)

    def close(self) -> None:
        self._capacity.remove(self._capacity.held)
        self._runs.clear()

    def _start_filling(self) -> None:
        self._filling = True
        self.input.begin_read_ahead()
        self.context.listen(self._limit, self._freed.set)
        self.context.spawn(self._fill())

    async def _fill(self) -> None:
        while not self._tracked.ended:
            if room := self._capacity.room():
                self._add(await self._tracked.pull_ahead(room + self._shortfall), room)
            else:
                await self._freed.wait()

    def _add(self, run: AnyRun, room: int) -> None:
        if run:
            self._runs.append(run)
            self._capacity.add_beyond(len(run), room)
        self._arrived.set()

    def _free(self, count: int) -> None:
        self._capacity.remove(count)
        self._freed.set()
