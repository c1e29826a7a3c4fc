"""Feeds a parallel map ahead of its reader, as far as its window allows."""

from collections.abc import Callable

from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.metrics import FULL
from asyncpipe._ops.map.dispatch import CallScheduler
from asyncpipe._ops.map.settings import Settings
from asyncpipe._util.tasks import Wakeup

_MAX_LOOKAHEAD_BYTES = 128 << 20


class Window:
    """Bounds the calls under way and the results that wait, together."""

    def __init__(self, context: Context, tracked: TrackedInput, dispatch: CallScheduler, settings: Settings) -> None:
        self._context, self._tracked, self._dispatch = context, tracked, dispatch
        self._buffer = context.limit("buffer_size", settings.buffer_size, dispatch.parallelism.value)
        self.freed = Wakeup()
        self.running = self.fetching = False

    def start(self, may_admit: Callable[[], bool] = lambda: True) -> None:
        self.running = True
        self._tracked.port.begin_read_ahead()
        self._context.listen(self._buffer, self.freed.set)
        self._context.listen(self._dispatch.parallelism, self.freed.set)
        self._dispatch.work_ahead(self.freed.set)
        self._context.spawn(self._feed(may_admit))

    def size(self) -> int:
        calls, metrics, dispatch = self._dispatch.parallelism.value, self._context.group.metrics, self._dispatch
        if not self._buffer.tunable or not dispatch.call_time:
            return dispatch.allowed(calls + self._buffer.value)
        # Quick calls need a queue, or the workers would run dry between two turns of the loop.
        queued = int(calls * dispatch.lookahead / dispatch.call_time)
        element_bytes = max(self._context.element_bytes, self._tracked.port.element_bytes, 1)
        longest = self._context.session.max_run_length
        # It grows with what was taken, so that a peek computes little. A first batch is sure to be needed.
        proven = 2 * metrics.elements if dispatch.rows is None else 6 * metrics.elements + dispatch.rows[0]
        queued = min(queued, proven, longest, _MAX_LOOKAHEAD_BYTES // element_bytes)
        return dispatch.allowed(calls + max(self._buffer.value, queued))

    async def _feed(self, may_admit: Callable[[], bool]) -> None:
        tracked, dispatch = self._tracked, self._dispatch
        probe = dispatch.probe
        assert probe is not None
        while not tracked.ended:
            size = self.size()
            room = size - len(dispatch.arguments) - len(dispatch.results)
            if room <= 0 or not may_admit():
                probe.set(FULL, True)
                await self.freed.wait()
                continue
            probe.set(FULL, False)
            start, self.fetching = tracked.position, True
            run = await tracked.pull_ahead(room)
            self.fetching = False
            dispatch.submit(range(start, start + len(run)), run, size)
            del run
        if dispatch.board is not None:
            dispatch.board.input_ended = True
        dispatch.arrived.set()
