"""The pass behind a stream: reading it by runs from any position, and closing it when the client has gone."""

import asyncio
import contextlib
import enum
from collections.abc import Awaitable, Callable

from aiohttp import web

from asyncpipe._checkpoint.marks import state_mismatch
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._engine.context import Access, ReadMode
from asyncpipe._engine.node import Node
from asyncpipe._engine.pipeline import ReadRequest, Run
from asyncpipe._engine.randomness import Scope, derive
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.driver import PassSetup
from asyncpipe._runtime.iterators import RunIterator
from asyncpipe._runtime.saved import Checkpoint
from asyncpipe._util.tasks import mark_error_as_read, start_task, stop_task

# The second header keeps nginx from collecting the whole body before it passes any of it on.
STREAMING_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}

# A client that is not reading holds one run, so a run may grow only by a small part of what has been read so far.
_FIRST_RUN_BYTES = 1 << 18
_GROWTH_DIVISOR = 32
_LONGEST_SKIP = 1 << 16  # A mark keeps replay logs alive, so none may be held over a long skip.
_POLL_SECONDS = 0.1


class _Phase(enum.Enum):
    """What the next read of a `ServedRuns` does."""

    SEEKING = enum.auto()  # It skips towards the first element that the client wants.
    READING = enum.auto()


class ServedRuns(RunIterator):
    """The runs of a served dataset from `position` on. It is read by one handler, on the server's loop.

    The client has had the elements before `position`, so they are skipped as a replay. The first run is empty, and
    gives the mark at `position`. With `until`, the client is itself replaying, so the whole pass is a replay, and it
    ends at that position. Cancelling a read loses nothing.
    """

    def __init__(
        self,
        root: Node,
        start: Checkpoint,
        *,
        position: int = 0,
        until: int | None = None,
        round: int | None = None,
        log_usage: LogUsage | None = None,
    ) -> None:
        """`round` is the key of the client's round, and `log_usage` is set once a stage logs a decision."""
        setup = PassSetup(Access.ON_DEMAND, _scope_of_round(root, round), log_usage, hides_elements=True)
        super().__init__(Consumer(root, start, None, setup))
        self._first = position
        self._until = until
        self._position = 0 if start.mark is None else start.mark.position
        self._phase = _Phase.SEEKING

    @property
    def element_bytes(self) -> int:
        """The size of a recent element."""
        return self._consumer.last_stage.sizer.element_bytes

    async def __anext__(self) -> Run:
        if self._phase is _Phase.SEEKING and not self._consumer.ended:
            return await self._seek()
        bytes_read = self._consumer.last_stage.metrics.bytes
        length = (_FIRST_RUN_BYTES + bytes_read // _GROWTH_DIVISOR) // (self.element_bytes + 1) + 1
        if self._until is None:
            self.request = ReadRequest(length)
        elif self._position < self._until:
            self.request = ReadRequest(min(length, self._until - self._position), ReadMode.REPLAY)
        else:
            await self.aclose()
        return await self._read()

    async def _seek(self) -> Run:
        """Skip to the first position. Even a skip of no elements is made, since that restores the stages."""
        while self._phase is _Phase.SEEKING:
            self.request = ReadRequest(min(self._first - self._position, _LONGEST_SKIP), ReadMode.REPLAY, skip=True)
            try:
                run = await self._read()
            except StopAsyncIteration:
                raise state_mismatch(self._consumer.root.name, f"it ends before element {self._first}") from None
            if self._position == self._first:
                self._phase = _Phase.READING
        return run

    async def _read(self) -> Run:
        run = await super().__anext__()
        self._position = run.mark.position
        return run


def _scope_of_round(root: Node, round: int | None) -> Scope | None:
    """The scope that gives `root` the random values of the client's round, or None for the first round."""
    if round is None:
        return None
    if any(node.repeats for node in root.walk()):
        # A served `repeat` derives its rounds' keys as the client's does, so the two sets of keys would overlap.
        return Scope(derive(round))
    return Scope(round)


async def send_while_connected(
    request: web.Request,
    response: web.StreamResponse,
    runs: ServedRuns,
    write_body: Callable[[web.StreamResponse], Awaitable[None]],
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Send `response` with `write_body`, until that is done, the client has gone or `should_stop()`. Then close `runs`.

    By default aiohttp tells a handler that its client has gone only at the next write, which an idle source may never
    cause. So the body is written by a task of its own, while this one polls the connection. If the body is incomplete,
    the connection is aborted, so that no client takes a part for the whole.
    """

    async def send() -> None:
        await response.prepare(request)
        await write_body(response)
        await response.write_eof()

    task = start_task(send(), "stream")
    # The handler may be cancelled before it has seen the task's exception, and asyncio would then log that.
    task.add_done_callback(mark_error_as_read)
    try:
        while not task.done() and _is_connected(request) and not should_stop():
            await asyncio.wait([task], timeout=_POLL_SECONDS)
    finally:
        if not _has_succeeded(task) and request.transport is not None:
            request.transport.abort()
        stop_task(task)
        await asyncio.wait([task])
        await runs.aclose()
    if not task.cancelled():
        with contextlib.suppress(ConnectionError):  # The client left during a write.
            task.result()


def _is_connected(request: web.Request) -> bool:
    return request.transport is not None and not request.transport.is_closing()


def _has_succeeded(task: asyncio.Task[None]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None
