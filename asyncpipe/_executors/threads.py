"""Makes the calls of a `WorkQueue` on threads."""

import asyncio
import concurrent.futures
import enum
import math
import threading
from time import monotonic, perf_counter, thread_time
from typing import Any

from asyncpipe._engine.calls import discard
from asyncpipe._engine.failures import Failure
from asyncpipe._executors.variables import call_with
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe._util import threads
from asyncpipe._util.machine import ONE_CORE

# A thread may keep the GIL from the loop for 5 ms at a time, so its queue must last for two such turns.
_LOOKAHEAD_SECONDS = 0.012
# Calls that release the GIL and whose results go into batches get a much longer queue, so that the loop wakes seldom.
# Other calls must not, because a thread with a long queue keeps the GIL from the loop for longer.
_BATCHED_LOOKAHEAD_SECONDS = 0.25
# How often the threads' CPU use is measured: often until they are seen to release the GIL, and then less often.
_SAMPLE_SECONDS = 0.03
_SETTLED_SAMPLE_SECONDS = 0.2
# A sample is also low if the threads lacked calls or cores, so a high one counts for this long.
_PARALLEL_MEMORY_SECONDS = 2.0

# A running call's argument and start time. It is a plain tuple because one is made for every element.
_Attempt = tuple[Any, float]


class _State(enum.Enum):
    """The life of a `ThreadWorkers`, which only moves forward."""

    OPEN = enum.auto()
    RETIRED = enum.auto()  # running calls finish and are posted, and no more start
    CLOSED = enum.auto()  # the results of running calls are dropped too


# These are tested for every element, and a global is quicker to look up than an enum's member.
_OPEN = _State.OPEN
_CLOSED = _State.CLOSED


class ThreadWorkers:
    """`Workers` on threads, which take calls straight from the queue and so keep working while the loop is busy.

    A thread runs for as long as it finds calls and the limit allows. A thread cannot be stopped, so one whose call
    times out is abandoned: it no longer counts against the limit, and its result is dropped.

    The public methods run on the loop, and `_work` runs on the threads. `_lock` is never held during a call.
    """

    kind = "thread"

    def __init__(self, queue: WorkQueue) -> None:
        self._queue = queue
        self._timeout_timer: asyncio.TimerHandle | None = None

        self.releases_gil = False  # whether the calls have lately kept more than one core busy
        self._seen_parallel_at = -math.inf
        self._sampled_at = monotonic()
        self._sampled_cpu_time = queue.cpu_time
        # This is done once the first call has finished without timing out.
        self.first_result: concurrent.futures.Future[None] = concurrent.futures.Future()

        self._lock = threading.Lock()  # guards the fields below, and the queue's totals
        self._state = _OPEN
        self._active_count = 0  # the threads that count against the limit
        self._thread_starting = False
        self._running: dict[int, _Attempt] = {}  # by index; a call that has timed out is removed
        self._awaiting_first_result = True
        self._all_stopped: concurrent.futures.Future[None] = concurrent.futures.Future()  # done only after `close`

    @property
    def lookahead(self) -> float:
        if self.releases_gil and self._queue.batch_layout is not None:
            return _BATCHED_LOOKAHEAD_SECONDS
        return _LOOKAHEAD_SECONDS

    def wake(self) -> None:
        queue = self._queue
        now = monotonic()
        elapsed = now - self._sampled_at
        if elapsed > (_SETTLED_SAMPLE_SECONDS if self.releases_gil else _SAMPLE_SECONDS):
            cpu_time = queue.cpu_time
            if cpu_time - self._sampled_cpu_time > ONE_CORE * elapsed:
                self._seen_parallel_at = now
            self.releases_gil = now - self._seen_parallel_at < _PARALLEL_MEMORY_SECONDS
            self._sampled_at = now
            self._sampled_cpu_time = cpu_time
        self._start_thread()
        if queue.timeout is not None and self._timeout_timer is None:
            self._timeout_timer = queue.loop.call_later(queue.timeout, self._check_timeouts)

    def retire(self) -> None:
        if self._state is _OPEN:
            self._state = _State.RETIRED

    def close(self) -> None:
        with self._lock:
            self._state = _CLOSED
            if self._active_count:
                self._queue.owner.wait_at_close(self._all_stopped)
        if self._timeout_timer is not None:
            self._timeout_timer.cancel()

    def _start_thread(self) -> None:
        """Start one thread, if one is needed. Each starts the next, so the loop never has to start hundreds."""
        queue = self._queue
        with self._lock:
            if self._thread_starting or self._state is not _OPEN:
                return
            if not queue.todo or queue.is_halted or self._active_count >= queue.limit.value:
                return
            self._active_count += 1
            self._thread_starting = True
        try:
            threads.start(self._work)
        except RuntimeError as error:  # the system has no more threads
            with self._lock:
                self._thread_starting = False
                self._deactivate_thread()
                if not self._active_count:  # otherwise the existing threads carry on
                    queue.fatal_error = error
                    queue.notify_threadsafe()

    def _deactivate_thread(self) -> None:
        """Stop counting one thread against the limit. The caller holds the lock."""
        self._active_count -= 1
        if self._state is _CLOSED and not self._active_count and not self._all_stopped.done():
            self._all_stopped.set_result(None)

    def _work(self) -> None:
        """One thread: make calls until there is none to take, or until one times out."""
        queue = self._queue
        self._thread_starting = False
        cpu_now = thread_time()  # this is a system call, so one reading ends a call's time and starts the next one's
        while (call := self._take_call()) is not None:
            index, attempt = call
            argument = attempt[0]
            if self._active_count < queue.limit.value:
                self._start_thread()
            cpu_started = cpu_now
            started = perf_counter()
            try:
                result = call_with(queue.variables, queue.fn, argument)
            except BaseException as error:
                result = Failure(error, argument)
                queue.halt_if_asked(error)
            seconds = perf_counter() - started
            cpu_now = thread_time()

            with self._lock:
                # The attempt is compared, since a retry of a call that timed out runs under the same index.
                if self._running.get(index) is not attempt:
                    discard(result)
                    if queue.is_halted:
                        queue.notify_threadsafe()
                    return
                del self._running[index]
                queue.call_count += 1
                queue.call_time += seconds
                queue.cpu_time += min(cpu_now - cpu_started, seconds)
                if self._state is _CLOSED:
                    discard(result)
                else:
                    queue.done.append((index, result))
                is_first_result = self._awaiting_first_result
                self._awaiting_first_result = False

            urgent = type(result) is Failure or self._state is not _OPEN or not queue.todo
            del result  # or it would be kept alive throughout the next call
            if urgent or len(queue.done) >= queue.wake_threshold:
                queue.notify_threadsafe()
            if is_first_result:
                self.first_result.set_result(None)

    def _take_call(self) -> tuple[int, _Attempt] | None:
        """Register and return the next call. None means that this thread has been deactivated and must stop."""
        with self._lock:
            if self._state is _OPEN and self._active_count <= self._queue.limit.value and not self._queue.is_halted:
                try:
                    index, argument = self._queue.todo.popleft()
                except IndexError:
                    pass
                else:
                    attempt = (argument, monotonic())
                    self._running[index] = attempt
                    return index, attempt
            self._deactivate_thread()
        if self._queue.done:  # without this thread, the results may never reach `wake_threshold`
            self._queue.notify_threadsafe()
        return None

    def _check_timeouts(self) -> None:
        """Fail the calls that have timed out, and replace their threads. A timer runs it while threads are active."""
        queue = self._queue
        assert queue.timeout is not None
        now = monotonic()
        with self._lock:
            for index, (argument, started) in list(self._running.items()):
                if now - started >= queue.timeout:
                    del self._running[index]
                    self._deactivate_thread()
                    queue.done.append((index, Failure(queue.timeout_error(), argument)))
                    queue.notify()
            oldest_start = min((started for _, started in self._running.values()), default=now)
        self._start_thread()
        self._timeout_timer = None
        if self._active_count:
            self._timeout_timer = queue.loop.call_later(oldest_start + queue.timeout - now, self._check_timeouts)
