"""An inner dataset in the worker that runs it.

It has an event loop of its own, which runs on whichever thread brings a request. Between requests the loop moves to a
spare thread if it has tasks, so that buffers fill and timers fire on time.
"""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from asyncpipe._checkpoint.marks import Mark, RestoreFailed
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.signature import check_state, signature
from asyncpipe._engine.context import Access, Context, Environment, ReadMode
from asyncpipe._engine.failures import Failure, join_runs
from asyncpipe._engine.node import Node
from asyncpipe._engine.port import Port
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import StageGroup, StageInfo, totals_beneath
from asyncpipe._executors.process.worker.pickling import process_uid
from asyncpipe._ops.interleave.returned import classify
from asyncpipe._ops.interleave.workers.mark_sync import Mirror
from asyncpipe._ops.interleave.workers.messages import Opening, Reply, Request
from asyncpipe._util import threads
from asyncpipe._util.tasks import stop_task


class InnerRunner:
    """Runs one inner dataset for a distant interleave. A request that comes twice gets the same reply twice."""

    def __init__(self, opening: Opening) -> None:
        self._session = Session(
            opening.options, opening.epoch, opening.seed, {}, folder=opening.folder, shares_loop=False
        )
        self._session.abort = self._abort
        env = Environment(opening.scope, opening.seed, opening.stepwise)
        self._root = Context(self._session, opening.stage, StageGroup(StageInfo(opening.stage)), env)
        self._mirror = Mirror(opening.options.allow_pickle)
        self._used = LogUsage()
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._away: concurrent.futures.Future[None] | None = None  # the loop's run on a spare thread
        self._work: asyncio.Task[None] | None = None
        self._port: Port | None = None
        self._mark: Mark | None = None  # not yet sent
        self._sent: Mark | None = None
        self._next = Reply(process_uid())
        self._last: tuple[bytes | None, Reply] | None = None  # the last request's `after`, and its reply
        self.asked_at = monotonic()

    @property
    def finished(self) -> bool:
        return self._loop.is_closed()

    def answer(self, fn: Callable[[Any], Any], request: Request) -> Reply | None:
        """None if the request is not the next one."""
        with self._lock:
            self.asked_at = monotonic()
            if self._last is not None and request.after == self._last[0]:
                return self._last[1]
            if self.finished or request.after != (self._last and self._last[1].token):
                return None
            self._last = None
            self._fetch_loop()
            patience = request.seconds / 4 if self._work else 1.5 * request.seconds
            if self._work is None and self._next.error is None:
                work = self._open(fn, request.opening) if request.opening else self._read(request)
                self._work = self._loop.create_task(self._guarded(work), name="asyncpipe inner dataset")
            if self._work is not None and not self._work.done():
                self._loop.run_until_complete(asyncio.wait([self._work], timeout=patience))
            reply = self._reply()
            self._last = request.after, reply
            if reply.ended or reply.error is not None:
                self._close()
            elif asyncio.all_tasks(self._loop):
                self._away = threads.submit(self._loop.run_forever)
            return reply

    def close(self) -> None:
        with self._lock:
            if not self.finished:
                self._fetch_loop()
                self._close()

    def _fetch_loop(self) -> None:
        if self._away is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._away.result()
            self._away = None

    def _close(self) -> None:
        async def close() -> None:
            self._root.close()
            if self._work is not None:
                stop_task(self._work)
            await self._root.aclose()
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    stop_task(task)
                await asyncio.wait(others, timeout=1)
            await self._loop.shutdown_asyncgens()

        try:
            self._loop.run_until_complete(close())
        finally:
            self._loop.close()
            self._session.end()
            self._port = self._work = None

    def _abort(self, error: BaseException) -> None:
        self._next.error = self._next.error or error
        if self._work is not None:
            stop_task(self._work)

    async def _guarded(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except RestoreFailed as setback:
            self._next.error, self._next.setback = setback.take_error(), True
        except Exception as error:
            self._next.error = error
        except asyncio.CancelledError:
            cancelled = RuntimeError(f"{self._root.name}: one of the stage's tasks was cancelled from outside")
            self._next.error = self._next.error or cancelled

    def _open(self, fn: Callable[[Any], Any], opening: Opening) -> Coroutine[Any, Any, None]:
        try:
            result = fn(opening.argument)
        except BaseException as error:
            result = Failure(error, opening.argument)
        return self._adopt(result, opening)

    async def _adopt(self, result: Any, opening: Opening) -> None:
        if hasattr(type(result), "__await__"):
            try:
                result = await result
            except BaseException as error:
                result = self._root.as_failure(error, opening.argument)
        inner, reply = classify(result, opening.argument, opening.stage, opening.on_thread), self._next
        if not isinstance(inner, Node):
            reply.ended, reply.listed, reply.failed = True, isinstance(inner, list), not isinstance(inner, list)
            reply.elements = inner if isinstance(inner, list) else [inner]
            return
        mark = self._mirror.apply(opening.start) if opening.start else None
        if opening.signature is not None:
            check_state(opening.signature, mark, inner)
        self._port = Port(self._root, inner, mark, access=Access.AHEAD, log_usage=self._used)
        self._mark, reply.signature = self._port.mark(), signature(inner)

    async def _read(self, request: Request) -> None:
        port, left, deadline = self._port, request.count, monotonic() + request.seconds
        assert port is not None
        self._root.begin_call(
            ReadMode.REPLAY if request.replaying else ReadMode.EXACT if request.exact else ReadMode.FREE
        )
        if not left:
            await self._root.confirm()
            self._mark = port.mark()
        elif request.skipping:
            skipped = await port.skip(left)
            self._next.skipped, self._next.ended = skipped, skipped < left
            self._mark = port.mark() if skipped else None
            return
        while left > 0:
            if not (run := await port.pull(left)):
                self._next.ended = True
                return
            left -= len(run)
            self._next.elements, self._mark = join_runs(self._next.elements, run), port.mark()
            if monotonic() > deadline:
                return

    def _reply(self) -> Reply:
        reply, self._next = self._next, Reply(process_uid())
        if self._work is not None and self._work.done():
            self._work = None
        reply.token, reply.busy, reply.used = os.urandom(8), self._work is not None, self._used.value
        if reply.ended:  # the tapes may have grown since the last element: a swallowed failure, say
            self._mark = self._mark or self._sent
        if self._mark is not None:
            self._sent = self._mark
            flags = {context.log_usage for context in self._root.subtree() if context.log_usage}
            reply.update, self._mark = self._mirror.describe(self._mark, flags), None
        reply.lazy = self._port is not None and self._port.stage.lazy
        reply.warnings = [self._session.warnings.popleft() for _ in range(len(self._session.warnings))]
        reply.figures = list(totals_beneath(self._root.group))
        return reply
