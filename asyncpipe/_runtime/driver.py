"""The task that reads a pipeline for its consumer. The consumer runs no stage, so cancelling a read is harmless."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncpipe._checkpoint.acknowledging import Acknowledgers
from asyncpipe._checkpoint.encoding import copy_mark
from asyncpipe._checkpoint.marks import Mark, RestoreFailed
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._engine.context import Access, Environment
from asyncpipe._engine.draining import Drained
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.node import Node
from asyncpipe._engine.pipeline import Pipeline, ReadRequest
from asyncpipe._engine.randomness import Scope, derive
from asyncpipe._engine.session import Session
from asyncpipe._engine.speculation import Overrun
from asyncpipe._engine.stage_group import StageGroup, StageInfo
from asyncpipe._runtime.loop_thread import LoopThread
from asyncpipe._runtime.tuning import Tuning
from asyncpipe._util import recycling, threads
from asyncpipe._util.tasks import Wakeup, call_unless_closed, current_caller, start_task, stop_task
from asyncpipe.errors import PipelineError

_MAX_RESTORE_ATTEMPTS = 3  # In a row. Without a bound, a consumer that reads past errors would never come to an end.
_HEAD_START = 0.001  # Seconds. See `fetch_early`.
_CONSUMER = StageInfo("the consumer")


class PassSetup(NamedTuple):
    """The immutable arguments of `Pipeline` that depend on who reads it. The defaults suit a user's iterator."""

    access: Access = Access.CONSUMER
    scope: Scope | None = None
    log_usage: LogUsage | None = None
    hides_elements: bool = False  # See `Options`.
    takes_columns: bool = False
    commits: bool = False  # Whether a sink reads it.


class Delivery(NamedTuple):
    """A run for the consumer, or the failure or the end of the pass. Once posted, it belongs to the consumer."""

    number: int  # Counted from 1.
    run: list[Any]  # In reverse, so that the consumer takes elements off its end. Columns are not reversed.
    # Before the run. It is not the previous delivery's mark if the stages have been opened again in between, and only
    # this one leads to their logs.
    before: Mark
    mark: Mark  # After the run.
    failure: Failure | None = None  # Of the pass, not of an element.
    last: bool = False


class Driver:
    """Reads a `Pipeline` in a task of its own, and posts one delivery each time the consumer asks for one.

    The task runs on the loop of the first read or, for a plain `for` and `background=True`, on a private loop thread.
    However the pass ends, the stages are closed and a last delivery is posted. Nothing here refers to the public
    iterator, so dropping that can close the pass.

    The public methods work on any thread. They take no lock, and may be interrupted and called again.
    """

    def __init__(self, root: Node, session: Session, mark: Mark | None, setup: PassSetup) -> None:
        self.session = session
        # The root of the stage groups. It stands for the consumer, and its one child is the last stage's.
        self.group = StageGroup(_CONSUMER, precise_sizes=session.options.ram_budget is not None)
        self.mailbox: deque[Delivery] = deque()
        self.posted = 0  # The number of the latest delivery.
        self.listeners: list[Callable[[], None]] = []  # Each is called once, after the next delivery.
        self.finished: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.reached_end = False  # Whether the pass ended because the data did.
        self.thread: LoopThread | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self._root = root
        self._setup = setup
        if setup.access is Access.CONSUMER:  # Other readers keep old marks, whose logs a new attempt would not extend.
            session.attempts.allow_speculation()
        self._tuning = Tuning(root, self.group, session)
        self._pipeline = self._open(mark)
        self._context = self._pipeline.context  # It outlives the pipeline, and says whether that has closed.
        self.mark = self._pipeline.mark()  # After the latest delivery.
        self.first_run_length = self._pipeline.port.context.group.sizer.stride.length
        self._task: asyncio.Task[None] | None = None
        self._request: ReadRequest | None = None
        self._demand = Wakeup()
        self._free_room: Callable[[int], None] | None = None  # See `Stage.lend`.
        self._borrowed = 0  # Posted elements that still have their room in the last stage's buffer.
        self._errors: list[BaseException] = []
        self._failed_restores = 0
        self._was_drained = False
        self._opener: object = current_caller()  # None once the pass has its context variables.
        # Two flags and not one state, because different threads set them and neither may undo the other.
        self._stop_requested = False
        self._has_finished = False
        self._process = os.getpid()

    @property
    def fetched_early(self) -> int:
        """How many elements wait in the mailbox, and still count as being in the last stage's buffer."""
        return sum(len(delivery.run) for delivery in self.mailbox.copy()) if self._free_room else 0

    def ask(self, taken: int, request: ReadRequest, *, own_thread: bool) -> None:
        """Have a delivery made, unless there is one after number `taken`. The first call chooses the loop."""
        if self._opener is not None:
            if self._opener == current_caller():  # What it has set since opening counts too.
                self.session.variables = contextvars.copy_context()
            self._opener = None
        if self.loop is None and own_thread and self.thread is None and not self._stop_requested:
            self.thread = LoopThread(self.stop, self.session.options.close_timeout)
        # Asked again, because a signal handler may have closed the pass before there was a thread for it to stop.
        if self.loop is None and not self._stop_requested:
            self.loop = self.thread.start() if self.thread else asyncio.get_running_loop()
        if self._process != os.getpid():
            raise PipelineError("an iterator cannot be read after a fork; open the dataset in the new process")
        if self._loop_has_stopped():
            self._close_stages()
            self._finish(_loop_ended())
        else:
            self._call_on_loop(self._accept, taken, request)

    def fetch_early(self, taken: int, length: int, *, is_slow: bool) -> None:
        """The consumer has taken that delivery. If the last stage is a buffer, fetch the next one before it asks.

        A read then finds its run in the mailbox, and need not wait for this task. A consumer that `is_slow` first gets
        a moment to begin its step: freeing a tensor lets go of the GIL, which the stages would be slow to give back.
        """
        if self._free_room is None or self.loop is None:
            return
        if self.loop is asyncio._get_running_loop():
            self.loop.call_soon(self._accept_early, taken, length)  # Later, so that the consumer gets its run first.
        elif is_slow:
            self._call_on_loop(self.loop.call_later, _HEAD_START, self._accept_early, taken, length)
        else:
            self._call_on_loop(self._accept_early, taken, length)

    def drain(self) -> None:
        """Have the sources stop, so that the pass ends once all that they gave has been delivered."""
        self.session.is_draining = True
        if self.loop is not None and self._process == os.getpid():
            call_unless_closed(self.loop, lambda: self._context.begin_drain())

    def abandon(self) -> None:
        """The iterator's finalizer, so it may be called in the middle of anything."""
        self.session.abandoned = True
        self.stop()

    def stop(self) -> None:
        """Start closing. `finished` is done once that is over."""
        if self._has_finished or self._process != os.getpid():
            return
        repeated = self._stop_requested
        self._stop_requested = True
        if self.loop is not None and not self._loop_has_stopped():
            call_unless_closed(self.loop, self._stop_on_loop)
        elif not repeated:
            self._close_stages()
            self._finish(None)

    def _open(self, mark: Mark | None) -> Pipeline:
        session = self.session
        env = Environment(Scope(derive(session.epoch)), session.seed)
        setup = self._setup
        session.acknowledgers = Acknowledgers(0 if mark is None else mark.position) if setup.commits else None
        return Pipeline(
            self._root,
            mark,
            session,
            self.group,
            env,
            access=setup.access,
            scope=setup.scope,
            log_usage=setup.log_usage,
            takes_columns=setup.takes_columns,
        )

    def _loop_has_stopped(self) -> bool:
        return self.thread is None and self.loop is not None and not self.loop.is_running()

    def _call_on_loop(self, fn: Callable[..., object], *args: Any) -> None:
        if self.loop is None:
            return
        if self.loop is asyncio._get_running_loop():
            fn(*args)
        else:
            with contextlib.suppress(RuntimeError):  # The pass has ended, and its loop with it.
                self.loop.call_soon_threadsafe(fn, *args, context=contextvars.copy_context())

    # The rest runs on the loop, or after the loop has stopped.

    def _accept(self, taken: int, request: ReadRequest) -> None:
        if taken < self.posted or self._stop_requested or self._has_finished:
            return
        if self._free_room is not None and self._borrowed and not self._context.closed:
            self._free_room(self._borrowed)
        self._borrowed = 0
        self._request = request
        self._demand.set()
        if self._task is None:
            self._start_task()

    def _start_task(self) -> None:
        self._task = start_task(self._run(), "driver", self.session.variables)
        self._task.add_done_callback(self._on_task_done)

    def _accept_early(self, taken: int, length: int) -> None:
        if not self._context.closed:
            self._accept(taken, ReadRequest(length))

    async def _run(self) -> None:
        try:
            if self._context.closed and not self._stop_requested:  # A restore has failed, and this is the next attempt.
                self._pipeline = self._open(copy_mark(self.mark))
                self._context = self._pipeline.context
            self.session.abort = self._abort
            self.session.slicer.note_resumed()
            await self._tuning.begin(self._context, own_loop=self.thread is not None)
            with recycling.during_a_pass():
                await self._deliver_runs(self._pipeline)
        except Drained:
            self._was_drained = True
        except Exception as error:
            self._errors.append(error)
        except asyncio.CancelledError:
            pass
        finally:
            self._free_room = None
            self._context.close()
            self._tuning.end()
        await self._context.aclose()
        if self._tuning.has_files():
            await threads.run(self._tuning.write_files)

    async def _deliver_runs(self, pipeline: Pipeline) -> None:
        # `max_run_length=1` promises that no element is taken before it is asked for, unless a thread is in between.
        if self._setup.access is Access.CONSUMER and (self.thread or self.session.max_run_length > 1):
            self._free_room = pipeline.port.stage.lend()
        before = pipeline.mark()
        pipeline.request = await self._next_request()
        async for run, mark in pipeline:
            self.mark = mark
            self._request = None
            self._failed_restores = 0
            self._borrowed = len(run)
            if isinstance(run, list):
                run.reverse()
            self._post(run, before)
            before = mark
            del run  # Or it would keep its elements alive until the next one comes.
            pipeline.request = await self._next_request()
        if not pipeline.closed:
            self.mark = pipeline.mark()
            self.reached_end = True

    async def _next_request(self) -> ReadRequest:
        while self._request is None:
            if self._context.closed:
                raise asyncio.CancelledError
            await self._demand.wait()
            self.session.slicer.note_resumed()
        return self._request

    def _abort(self, error: BaseException) -> None:
        if not self._context.closed:
            self._errors.append(error)
            self._close_stages()

    def _close_stages(self) -> None:
        if self._context.closed:  # The task is then waiting for the stages' clean-up, and must not be cancelled.
            return
        self._context.close()
        if self._task is not None:
            stop_task(self._task)

    def _stop_on_loop(self) -> None:
        self._close_stages()
        if self._task is None:
            self._finish(None)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._task = None
        self._context.close()
        error = None if task.cancelled() else task.exception()
        if self._errors:
            error = self._errors[0]
            self._errors.clear()
        if isinstance(error, Overrun) and not self._stop_requested:
            self.session.attempts.start_over()
            self._start_task()
            return
        if isinstance(error, RestoreFailed):
            error = error.take_error()
            self._failed_restores += 1
            if self._failed_restores < _MAX_RESTORE_ATTEMPTS and not self._stop_requested:
                self._request = None
                self._post([], self.mark, Failure(error))  # The next read starts another attempt.
                return
        if error is None and not self.reached_end and not self._was_drained:
            error = _loop_ended()
        self._finish(error)

    def _finish(self, error: BaseException | None) -> None:
        if self._has_finished:
            return
        self._has_finished = True
        self.session.abort = lambda error: None
        self.session.end()
        self._tuning.end()
        self._tuning.write_files()  # This does something only if the loop went away before the task could.
        del self._pipeline  # And with it whatever the stages still hold.
        failure = None if error is None or self._stop_requested else Failure(error)
        self.finished.set_result(None)
        self._post([], self.mark, failure, last=True)
        if self.thread is not None:
            self.thread.stop()

    def _post(self, run: list[Any], before: Mark, failure: Failure | None = None, *, last: bool = False) -> None:
        self.mailbox.append(Delivery(self.posted + 1, run, before, self.mark, failure, last))
        self.posted += 1
        try:
            while self.listeners:
                self.listeners.pop()()
        except IndexError:  # The consumer, on another thread, has just taken its listener back.
            pass


def _loop_ended() -> PipelineError:
    return PipelineError(
        "the event loop that this iterator ran on has ended, or its tasks were cancelled; "
        "to go on from here, use dataset.open(state=iterator.save())"
    )
