"""Makes the calls of a `WorkQueue` on one given thread, for code that holds something bound to its thread."""

import asyncio
import concurrent.futures
import contextvars
from time import perf_counter, thread_time

from asyncpipe._engine.failures import Failure
from asyncpipe._executors.work_queue import WorkersFactory, WorkQueue
from asyncpipe._util.tasks import call_unless_closed
from asyncpipe._util.threads import SerialThread

# While calls hold the GIL, each wake of the loop costs them several changes of thread, so results go over in bulk.
_TURN_SECONDS = 0.025


class OnThread(WorkersFactory):
    """The immutable executor that puts `SerialWorkers` on one thread."""

    def __init__(self, thread: SerialThread) -> None:
        self._thread = thread

    def start(self, queue: WorkQueue, cpu_budget: float | None) -> "SerialWorkers":
        return SerialWorkers(queue, self._thread)


class SerialWorkers:
    """`Workers` that take turns with the other users of a `SerialThread`. They enforce no timeout.

    A turn is short, and a result waits little longer than a turn even if the next call blocks. The public methods run
    on the loop, and `_work` on the thread.
    """

    kind = "thread"
    lookahead = 2 * _TURN_SECONDS

    def __init__(self, queue: WorkQueue, thread: SerialThread) -> None:
        self._queue = queue
        self._thread = thread
        self._context_variables = contextvars.copy_context()
        self._turn: concurrent.futures.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_open = True

    def wake(self) -> None:
        if self._turn is None and self._is_open and self._queue.todo:
            self._turn = self._thread.submit(self._context_variables.run, self._work)
            self._timer = self._queue.loop.call_later(2 * _TURN_SECONDS, self._queue.notify)

    def retire(self) -> None:
        self._is_open = False

    def close(self) -> None:
        self._is_open = False
        if self._timer is not None:
            self._timer.cancel()
        if self._turn is not None:
            self._queue.owner.wait_at_close(self._turn)

    def _end_turn(self) -> None:
        assert self._timer is not None
        self._timer.cancel()
        self._turn = None
        self._queue.notify_now()
        self.wake()

    def _work(self) -> None:
        queue = self._queue
        now = perf_counter()
        deadline = now + min(_TURN_SECONDS, queue.call_time)  # The first turns are shorter, for a quick first result.
        cpu_started = thread_time()
        while self._is_open:
            try:
                index, argument = queue.todo.popleft()
            except IndexError:
                break
            started = now
            try:
                result = queue.fn(argument)
            except BaseException as error:
                result = Failure(error, argument)
            now = perf_counter()
            queue.call_count += 1
            queue.call_time += now - started
            if self._is_open:
                queue.done.append((index, result))
            del result
            if now >= deadline:
                break
        queue.cpu_time += thread_time() - cpu_started
        call_unless_closed(queue.loop, self._end_turn)
