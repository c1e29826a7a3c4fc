"""The worker's end: `serve` is the function that the executor calls, and an `InputRunner` runs each input."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from asyncpipe._checkpoint.marks import Mark, RestoreFailed
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.signature import check_state, signature
from asyncpipe._engine.context import Access
from asyncpipe._engine.draining import Drained
from asyncpipe._engine.failures import Failure, join_runs
from asyncpipe._engine.node import Node
from asyncpipe._engine.pipeline import Pipeline, ReadRequest
from asyncpipe._engine.runs import as_rows
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import StageGroup, StageInfo, totals_beneath
from asyncpipe._executors.process.worker.pickling import process_uid
from asyncpipe._ops.interleave.slot import as_input
from asyncpipe._ops.interleave.workers.mark_sync import MarkSync
from asyncpipe._ops.interleave.workers.messages import (
    CloseInputs,
    Command,
    Drain,
    InputId,
    OpenRequest,
    Reply,
    Request,
    Status,
    WorkerId,
)
from asyncpipe._util import threads
from asyncpipe._util.tasks import is_aimed_at_task, stop_task

# How long a request waits for its action, in multiples of `Request.seconds`. A new read stops by itself after one. An
# action that outlasted an earlier request has probably stalled, and other inputs may need the worker.
_WAIT_FOR_NEW_ACTION = 1.5
_WAIT_FOR_OLD_ACTION = 0.25
_STRAY_TASK_SECONDS = 1.0  # How long closing waits for tasks that the user's code has left on the loop.
_ABANDONED_SECONDS = 6 * 3600  # A program that has died sends no `CloseInputs`.
_FINISHED_KEPT = 8
_CLOSED_GROUPS_KEPT = 256


class InputRunner:
    """Runs one input as a `Pipeline` on an event loop of its own. Any thread may call it, and they take turns.

    The loop runs on whichever thread brings a request. Between requests it moves to a spare thread if it has tasks, so
    that buffers fill and timers fire on time. Each action is a task, which adds what it finds to the next reply.
    """

    def __init__(self, opening: OpenRequest) -> None:
        self.last_request_time = monotonic()
        self._session = Session(
            opening.options, opening.epoch, opening.env.seed, {}, folder=opening.folder, shares_loop=False
        )
        self._session.abort = self._abort
        self._root_group = StageGroup(StageInfo(opening.stage))
        self._marks = MarkSync(opening.options.allow_pickle)
        self._log_usage = LogUsage()
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._spare_thread: concurrent.futures.Future[None] | None = None
        self._pipeline: Pipeline | None = None
        self._action: asyncio.Task[None] | None = None  # Kept until a reply has said that it is done.
        self._next_reply = Reply(WorkerId(process_uid()))
        self._unsent_mark: Mark | None = None
        self._sent_mark: Mark | None = None
        self._last_reply: Reply | None = None
        self._repeat_token: bytes | None = None  # The `previous_token` of the request that got the last reply.

    @property
    def finished(self) -> bool:
        return self._loop.is_closed()

    def answer(self, fn: Callable[[Any], Any], request: Request, worker: WorkerId) -> Reply | None:
        """The reply, or None if the request is out of sequence. A repeated request gets the same reply again."""
        with self._lock:
            self.last_request_time = monotonic()
            if self._last_reply is not None and request.previous_token == self._repeat_token:
                return self._last_reply
            expected_token = None if self._last_reply is None else self._last_reply.token
            if self.finished or request.previous_token != expected_token:
                return None
            self._last_reply = None  # Its elements need not stay in memory beside the next ones.
            self._take_loop_back()
            if request.drain is not None:
                self._drain(request.drain)
            self._work_on(fn, request)
            reply = self._finish_reply(worker)
            self._last_reply = reply
            self._repeat_token = request.previous_token
            if reply.is_last:
                self._shut_down()
            elif asyncio.all_tasks(self._loop):
                self._spare_thread = threads.submit(self._loop.run_forever)
            return reply

    def close(self) -> None:
        with self._lock:
            if not self.finished:
                self._take_loop_back()
                self._shut_down()

    # Outside the loop, with the lock held.

    def _take_loop_back(self) -> None:
        if self._spare_thread is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._spare_thread.result()
            self._spare_thread = None

    def _drain(self, drain: Drain) -> None:
        """A live dataset is drained here, and gives all that it has taken. Any other just stops at its last mark.

        Draining that one could make a stage flush, and the interleave's state has no cuts for a worker's stages.
        """
        if self._pipeline is None or self._session.is_draining:
            return
        if self._pipeline.context.is_live or drain is Drain.QUEUES:
            self._session.is_needed_whole = drain is Drain.QUEUES
            self._session.is_draining = True
            self._loop.call_soon(self._pipeline.context.begin_drain)
        elif self._action is None and self._next_reply.error is None:
            self._next_reply.error = Drained()

    def _work_on(self, fn: Callable[[Any], Any], request: Request) -> None:
        patience = _WAIT_FOR_NEW_ACTION if self._action is None else _WAIT_FOR_OLD_ACTION
        if self._action is None and self._next_reply.error is None and request.action is not Command.WAIT:
            work = self._report_errors(self._begin(fn, request))
            self._action = self._loop.create_task(work, name="asyncpipe inner dataset")
        if self._action is not None and not self._action.done():
            self._loop.run_until_complete(asyncio.wait([self._action], timeout=patience * request.seconds))

    def _begin(self, fn: Callable[[Any], Any], request: Request) -> Coroutine[Any, Any, None]:
        action = request.action
        if isinstance(action, ReadRequest):
            return self._skip(action) if action.skip else self._read(action, request.seconds)
        if not isinstance(action, OpenRequest):
            return self._confirm()
        try:
            result = fn(action.argument)  # No loop is running yet, so the function may run one of its own.
        except BaseException as error:
            result = Failure(error, action.argument)
        return self._open(action, result)

    def _finish_reply(self, worker: WorkerId) -> Reply:
        reply = self._next_reply
        self._next_reply = Reply(worker)
        reply.sender = worker
        reply.token = os.urandom(8)
        if self._action is not None and self._action.done():
            self._action = None
        if self._action is not None:
            reply.status = Status.BUSY
        if self._pipeline is not None:
            if reply.status is Status.ENDED and self._unsent_mark is None:
                # The logs may have grown since the last element, as when a last failure was swallowed.
                self._unsent_mark = self._sent_mark
            if self._unsent_mark is not None:
                reply.update = self._marks.describe(self._unsent_mark, self._pipeline.log_usages())
                self._sent_mark = self._unsent_mark
                self._unsent_mark = None
            reply.lazy = self._pipeline.port.stage.lazy
            reply.is_live = self._pipeline.context.is_live
            reply.in_doubt = self._pipeline.context.in_doubt
            self._pipeline.context.in_doubt = False
        reply.has_logged = self._log_usage.value
        warnings = self._session.warnings
        reply.warnings = [warnings.popleft() for _ in range(len(warnings))]
        reply.totals = list(totals_beneath(self._root_group))
        return reply

    def _shut_down(self) -> None:
        try:
            self._loop.run_until_complete(self._close_all())
        finally:
            self._loop.close()
            self._session.end()
            self._pipeline = None
            self._action = None

    # On the loop.

    async def _report_errors(self, action: Coroutine[Any, Any, None]) -> None:
        try:
            await action
        except RestoreFailed as failed:
            self._next_reply.error = failed.take_error()
            self._next_reply.restore_failed = True
        except Exception as error:
            self._next_reply.error = error
        except asyncio.CancelledError:
            if self._next_reply.error is None:
                message = f"{self._root_group.name}: one of the stage's tasks was cancelled from outside"
                self._next_reply.error = RuntimeError(message)

    def _abort(self, error: BaseException) -> None:
        if self._next_reply.error is None:
            self._next_reply.error = error
        if self._action is not None:
            stop_task(self._action)

    async def _open(self, opening: OpenRequest, result: Any) -> None:
        if hasattr(type(result), "__await__"):
            try:
                result = await result
            except BaseException as error:
                if is_aimed_at_task(error):
                    raise
                result = Failure(error, opening.argument)
        inner = as_input(result, opening.argument, opening.stage, use_threads=opening.use_threads)
        reply = self._next_reply
        if isinstance(inner, Node):
            self._open_dataset(opening, inner)
            reply.signature = signature(inner)
            reply.reads_iterable = any(node.reads_iterable for node in inner.walk())
            reply.is_endless = inner.endless()
        elif isinstance(inner, Failure):
            reply.elements = [inner]
            reply.status = Status.CALL_FAILED
        else:
            reply.elements = as_rows(inner)
            reply.status = Status.ENDED

    def _open_dataset(self, opening: OpenRequest, root: Node) -> None:
        mark = None if opening.start is None else self._marks.apply(opening.start)
        if opening.signature is not None:
            check_state(opening.signature, mark, root)
        self._pipeline = Pipeline(
            root, mark, self._session, self._root_group, opening.env, access=Access.AHEAD, log_usage=self._log_usage
        )
        self._unsent_mark = self._pipeline.mark()

    async def _read(self, request: ReadRequest, seconds: float) -> None:
        """Read the whole length, or as much as `seconds` allow. A reply may go out between any two runs."""
        pipeline = self._pipeline
        assert pipeline is not None
        deadline = monotonic() + seconds
        left = request.length
        pipeline.request = request
        async for run in pipeline:
            left -= len(run.elements)
            self._next_reply.elements = join_runs(self._next_reply.elements, run.elements)
            self._unsent_mark = run.mark
            if left <= 0 or monotonic() > deadline:
                return
            pipeline.request = ReadRequest(left, request.mode)
        self._next_reply.status = Status.ENDED

    async def _skip(self, request: ReadRequest) -> None:
        pipeline = self._pipeline
        assert pipeline is not None
        start = pipeline.port.position
        pipeline.request = request
        if run := await anext(pipeline, None):
            self._next_reply.skipped = run.mark.position - start
            self._unsent_mark = run.mark
        if self._next_reply.skipped < request.length:
            self._next_reply.status = Status.ENDED

    async def _confirm(self) -> None:
        assert self._pipeline is not None
        await self._pipeline.confirm()
        self._unsent_mark = self._pipeline.mark()

    async def _close_all(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()  # First, so that the stages know the cancellation for a closing.
        if self._action is not None:
            stop_task(self._action)
        if self._pipeline is not None:
            await self._pipeline.aclose()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                stop_task(task)
            await asyncio.wait(others, timeout=_STRAY_TASK_SECONDS)
        await self._loop.shutdown_asyncgens()


# The inputs in this process. Threads share these without a lock, and rely on each single operation being atomic.
_runners: dict[InputId, InputRunner] = {}
_finished: deque[InputId] = deque()  # Their runners are kept a while, in case the last reply is asked for again.
_closed_groups: deque[bytes] = deque(maxlen=_CLOSED_GROUPS_KEPT)  # Their openings may still be on the way.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_runners.clear)


def serve(
    fn: Callable[[Any], Any], request: Request | CloseInputs, get_worker_name: Callable[[], str | None] | None = None
) -> Reply | None:
    """Answer one request about an input of `fn`. It runs on any thread of a worker."""
    if isinstance(request, CloseInputs):
        close_inputs(request.group)
        return None
    input_id = request.input
    if isinstance(request.action, OpenRequest) and input_id not in _runners:
        _close_runners(lambda _, runner: monotonic() - runner.last_request_time > _ABANDONED_SECONDS)
        _runners[input_id] = InputRunner(request.action)
        if input_id.group in _closed_groups:  # Checked second, so that a `close_inputs` on another thread misses none.
            close_inputs(input_id.group)
    worker = WorkerId(process_uid(), None if get_worker_name is None else get_worker_name())
    runner = _runners.get(input_id)
    if runner is None or (reply := runner.answer(fn, request, worker)) is None:
        return Reply(worker)
    if runner.finished:
        _finished.append(input_id)
        with contextlib.suppress(IndexError):  # Another thread was quicker.
            while len(_finished) > _FINISHED_KEPT:
                _runners.pop(_finished.popleft(), None)
    peer = request.pickle_separately_for
    return reply if peer is None else reply.pickled_separately(peer)


def close_inputs(group: bytes) -> bytes:
    """Close the inputs that a `WorkerGroup` has in this process, and say which process that is."""
    _closed_groups.append(group)
    _close_runners(lambda input_id, _: input_id.group == group)
    return process_uid()


def _close_runners(is_chosen: Callable[[InputId, InputRunner], bool]) -> None:
    for input_id, runner in _runners.copy().items():
        if is_chosen(input_id, runner) and _runners.pop(input_id, None) is not None:
            runner.close()
