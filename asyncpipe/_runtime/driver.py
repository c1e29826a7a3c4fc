"""The task that pulls runs from the last stage. The consumer's task runs no stage, so cancelling a read is harmless."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Mark, RestoreFailed
from asyncpipe._engine.context import Context, start_task, stop_task
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.metrics import StageMetrics
from asyncpipe._engine.node import Node
from asyncpipe._engine.randomness import Scope, derive
from asyncpipe._engine.session import Session
from asyncpipe._runtime.checkpoint import copied
from asyncpipe._runtime.loop_thread import LoopThread
from asyncpipe._runtime.tuning import Tuning
from asyncpipe._util import recycling, threads
from asyncpipe._util.tasks import Wakeup
from asyncpipe.errors import PipelineError

_TRIES = 3  # of a restore that keeps failing, so that a consumer who reads past errors comes to an end


class Delivery(NamedTuple):
    """A run for the consumer, or the failure or the end of the pass."""

    number: int  # counted from 1
    run: list[Any]  # in reverse, so that the consumer takes elements off its end
    mark: Mark  # after it
    failure: Failure | None = None  # of the pass, not of an element
    last: bool = False


class Driver:
    """Makes one delivery whenever the consumer has taken the one before. Nothing here refers to the public iterator.

    `ask`, `taken` and `stop` work on any thread. They take no lock, and may be interrupted and called again.
    """

    def __init__(self, root: Node, session: Session, mark: Mark | None) -> None:
        self.session = session
        self.metrics = StageMetrics(root)  # stands for the consumer; its one child is the last stage's
        self.mailbox: deque[Delivery] = deque()
        self.posted = 0  # deliveries so far
        self.listeners: list[Callable[[], None]] = []  # each is called once, when there is mail
        self.finished: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread: LoopThread | None = None
        self._root = root
        self._tuning = Tuning(root, self.metrics, session)
        self._build(mark)
        self.mark = self._port.mark()  # after the last delivery
        self._task: asyncio.Task[None] | None = None
        self._wanted = self._setbacks = self._unreturned = 0
        self._demand = Wakeup()
        self._give_back: Callable[[int], None] | None = None
        self._errors: list[BaseException] = []
        self.complete = False  # the data has ended
        self._stopping = self._over = False
        self._process = os.getpid()

    @property
    def lent(self) -> int:
        """How many of a last buffer's elements wait in the mailbox."""
        return sum(len(delivery.run) for delivery in self.mailbox.copy()) if self._give_back else 0

    def ask(self, taken: int, n: int, own_thread: bool) -> None:
        """Have a delivery of up to `n` elements made, unless there is one after number `taken`."""
        if self.loop is None and self.thread is None and own_thread and not self._stopping:
            self.thread = LoopThread(self.stop, self.session.options.close_timeout)
        if self.loop is None and not self._stopping:
            self.loop = self.thread.start() if self.thread else asyncio.get_running_loop()
        if self._process != os.getpid():
            raise PipelineError("an iterator cannot be read after a fork; open the dataset in the new process")
        if self._deserted():
            self._halt()
            self._finish(_loop_ended())
        else:
            self._on_loop(self._want, taken, n)

    def taken(self, number: int, n: int) -> None:
        """The consumer has taken that delivery, and will probably want `n` elements next."""
        if self._give_back is not None and self.loop is not None:
            if self.loop is asyncio._get_running_loop():
                self.loop.call_soon(self._refill, number, n)  # not while the consumer waits
            else:
                self._on_loop(self._refill, number, n)

    def abandon(self) -> None:
        """The iterator's finalizer, so it may be called in the middle of anything."""
        self.session.abandoned = True
        self.stop()

    def stop(self) -> None:
        """Start closing."""
        if self._over or self._process != os.getpid():
            return
        again, self._stopping = self._stopping, True
        if self.loop is not None and not self._deserted():
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                self.loop.call_soon_threadsafe(self._stop_on_loop)
        elif not again:
            self._halt()
            self._finish(None)

    def _build(self, mark: Mark | None) -> None:
        self._context = Context(self.session, "the consumer", self.metrics, Scope(derive(self.session.epoch)), None)
        self._port = self._context.open(self._root, mark)

    def _deserted(self) -> bool:
        return self.thread is None and self.loop is not None and not self.loop.is_running()

    def _on_loop(self, fn: Callable[..., None], *args: Any) -> None:
        if self.loop is None:
            return
        if self.loop is asyncio._get_running_loop():
            fn(*args)
        else:
            with contextlib.suppress(RuntimeError):  # the pass has ended, and its loop with it
                self.loop.call_soon_threadsafe(fn, *args, context=contextvars.copy_context())

    def _want(self, taken: int, n: int) -> None:
        if taken < self.posted or self._stopping or self._over:
            return
        if self._give_back is not None and self._unreturned and not self._context.closed:
            self._give_back(self._unreturned)
        self._unreturned = 0
        self._wanted = n
        self._demand.set()
        if self._task is None:
            self._task = start_task(self._run(), "driver")
            self._task.add_done_callback(self._reap)

    def _refill(self, taken: int, n: int) -> None:
        if not self._context.closed:
            self._want(taken, n)

    async def _run(self) -> None:
        try:
            if self._context.closed and not self._stopping:  # by a setback
                self._build(copied(self.mark))
            self.session.abort = self._abort
            await self._tuning.begin(self._context, own_loop=self.thread is not None)
            with recycling.during_a_pass():
                await self._serve()
        except Exception as error:
            self._errors.append(error)
        except asyncio.CancelledError:
            pass
        finally:
            self._give_back = None
            self._context.close()
            self._tuning.end()
        await self._context.aclose()
        if self._tuning.has_files():
            await threads.run(self._tuning.write_files)

    async def _serve(self) -> None:
        port = self._port
        # If the last stage is a buffer, its next run waits in the mailbox, so that a read need not wait for this task.
        self._give_back = port.stage.lend() if self.thread or self.session.max_run_length > 1 else None
        while not self._context.closed:
            if not self._wanted:
                await self._demand.wait()
                continue
            run = await port.pull(self._wanted)
            if self._context.closed:  # user code swallowed the cancellation
                return
            self.mark, self._wanted, self._setbacks = port.mark(), 0, 0
            if not run:
                self.complete = True
                return
            self._unreturned = len(run)
            run.reverse()
            self._post(run)
            del run

    def _abort(self, error: BaseException) -> None:
        if not self._context.closed:
            self._errors.append(error)
            self._halt()

    def _halt(self) -> None:
        if not self._context.closed:  # or the task is already waiting for the stages' clean-up
            self._context.close()
            if self._task is not None:
                stop_task(self._task)

    def _stop_on_loop(self) -> None:
        self._halt()
        if self._task is None:
            self._finish(None)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._task = None
        self._context.close()
        error = None if task.cancelled() else task.exception()
        error = self._errors[0] if self._errors else error
        self._errors.clear()
        if isinstance(error, RestoreFailed):
            error = error.errors.pop()
            self._setbacks += 1
            if self._setbacks < _TRIES and not self._stopping:
                self._wanted = 0
                return self._post([], Failure(error))
        self._finish(error or (None if self.complete else _loop_ended()))

    def _finish(self, error: BaseException | None) -> None:
        if self._over:
            return
        self._over = True
        self.session.abort = lambda error: None
        self.session.end()
        self._tuning.end()
        self._tuning.write_files()  # only if the loop went away before the task could
        del self._port  # and with it whatever the stages still hold
        failure = None if error is None or self._stopping else Failure(error)
        self.finished.set_result(None)
        self._post([], failure, last=True)
        if self.thread is not None:
            self.thread.stop()

    def _post(self, run: list[Any], failure: Failure | None = None, last: bool = False) -> None:
        self.mailbox.append(Delivery(self.posted + 1, run, self.mark, failure, last))
        self.posted += 1
        try:
            while self.listeners:
                self.listeners.pop()()
        except IndexError:  # the consumer, on another thread, has just taken its listener back
            pass


def _loop_ended() -> PipelineError:
    return PipelineError(
        "the event loop that this iterator ran on has ended, or its tasks were cancelled; "
        "to go on from here, use dataset.open(state=iterator.save())"
    )
