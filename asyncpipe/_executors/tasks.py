"""Makes the calls of a `WorkQueue` in tasks on the pipeline's event loop."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Coroutine, Generator
from contextvars import copy_context
from time import perf_counter, thread_time
from types import CoroutineType
from typing import Any

from asyncpipe._engine.calls import discard
from asyncpipe._engine.context import Context
from asyncpipe._engine.pacing import SLICE
from asyncpipe._executors.variables import is_spoilt
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe._util.tasks import is_async

_MAX_NEW_TASKS_PER_TURN = 256  # starting thousands in one turn of the loop would hold up its other tasks

# Reading the CPU clock is a system call, so only a sample of the calls is timed: at most one in so many, and one in so
# many seconds.
_TIMED_CALL_SPACING = 7
_TIMED_CALL_INTERVAL = 0.005
_TIMED_CALL_WEIGHT = 0.1  # In the moving average, once there are enough of them.


class _TimedCoroutine(Generator[Any, Any, Any]):
    """Awaiting it awaits a coroutine, and adds up the CPU time of its steps in `seconds`. It is used on the loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.seconds = 0.0
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def send(self, value: Any) -> Any:
        started = thread_time()
        try:
            return self._coroutine.send(value)
        finally:
            self.seconds += thread_time() - started

    def throw(self, *error: Any) -> Any:
        try:
            return self._coroutine.throw(*error)
        finally:
            del error  # The traceback holds this frame.

    def close(self) -> None:
        self._coroutine.close()


class TaskWorkers:
    """`Workers` that call the function on the loop, and await what it returns if that is awaitable.

    Each worker is a long-lived task that makes one call after another, which costs far less than a task for each call.
    It gives way to a new one after a call that has set a context variable, which the next call must not see.
    A task is either active, and counts against the limit, or waits in `_idle_waiters`. The tasks belong to the stage's
    context, which cancels them when the stage closes. Everything here runs on the loop.
    """

    lookahead = 0.004  # the stage refills the queue on this same loop, so a few turns' worth is enough

    def __init__(self, queue: WorkQueue, context: Context, kind: str) -> None:
        self.kind = kind
        self._queue = queue
        self._context = context
        self._active_count = 0
        self._idle_waiters: list[asyncio.Future[None]] = []
        self._adopted: deque[tuple[int, Any, Awaitable[Any]]] = deque()  # the arguments of `adopt`
        self._retired = False
        self._delivery_scheduled = False  # whether `_deliver` is due to run
        self._undelivered_since = 0.0  # when the oldest result that it will deliver was posted
        self._turn_started = 0.0  # when `_deliver` last ran or was first scheduled, which shows that the loop turns
        self._timed_calls = 0
        self._next_timed_at = 0.0
        self._next_timed_index = 0
        self._cpu_seconds_each = 0.0

    def adopt(self, index: int, argument: Any, awaitable: Awaitable[Any]) -> None:
        """Take over a call that was made elsewhere and returned `awaitable`. Call `wake` afterwards."""
        self._adopted.append((index, argument, awaitable))

    def wake(self) -> None:
        queue = self._queue
        if self._retired or queue.is_halted:
            return
        wanted = min(queue.limit.value - self._active_count, len(queue.todo) + len(self._adopted))
        count = min(wanted, len(self._idle_waiters) + _MAX_NEW_TASKS_PER_TURN)
        for _ in range(count):
            self._active_count += 1
            if self._idle_waiters:
                waiter = self._idle_waiters.pop()
                if not waiter.done():  # it is cancelled if the stage is closing
                    waiter.set_result(None)
            else:
                self._context.spawn(self._work(), queue.variables)
        if count < wanted:
            queue.loop.call_soon(self.wake)

    def retire(self) -> None:
        self._retired = True

    def close(self) -> None:
        self._retired = True
        while self._adopted:
            _, _, awaitable = self._adopted.pop()
            discard(awaitable)

    async def _work(self) -> None:
        """One worker task: make calls while there are any and the limit allows, and then wait for `wake`."""
        # The inner loop runs for every element, so it uses local names and reads the clock once for each call.
        queue = self._queue
        adopted = self._adopted
        fn = queue.fn
        todo = queue.todo
        done = queue.done
        limit = queue.limit
        may_block = not is_async(fn)
        stopwatch = self._context.session.stopwatch
        task = asyncio.current_task()
        assert task is not None
        result: Any
        while not self._context.closed:
            now = perf_counter()
            while (todo or adopted) and self._active_count <= limit.value and not (self._retired or queue.is_halted):
                started = now
                blocking_since = stopwatch() if may_block else 0.0
                try:
                    if adopted:
                        index, argument, result = adopted.popleft()
                    else:
                        try:
                            index, argument = todo.popleft()
                        except IndexError:  # a thread of the previous executor took it while retiring
                            continue
                        result = fn(argument)
                    if now >= self._next_timed_at and index >= self._next_timed_index and type(result) is CoroutineType:
                        self._next_timed_at = now + _TIMED_CALL_INTERVAL
                        self._next_timed_index = index + _TIMED_CALL_SPACING
                        result = self._await_timed(result)
                    if not hasattr(result, "__await__"):
                        self._context.warn_if_blocking(blocking_since, 'pass executor="thread"')
                    elif queue.timeout is None:
                        result = await result
                    else:
                        result = await self._await_with_timeout(result)
                except BaseException as error:
                    result = self._context.as_failure(error, argument)
                    queue.halt_if_asked(error)
                now = perf_counter()
                queue.call_time += now - started
                queue.cpu_time += self._cpu_seconds_each
                queue.call_count += 1
                done.append((index, result))
                if not self._delivery_scheduled:
                    self._delivery_scheduled = True
                    self._undelivered_since = now
                    self._turn_started = now
                    queue.loop.call_soon(self._deliver, 0)
                elif self._turn_started < started and self._turn_started < now - SLICE:
                    # The loop has not turned during this call, nor for a whole time slice, so the calls never suspend.
                    await asyncio.sleep(0)
                    now = perf_counter()
                if (copy_context() or task.cancelling()) and is_spoilt(task, queue.variables):  # Mostly spares a call.
                    self._active_count -= 1
                    self.wake()  # It starts no task once the stage has closed.
                    return

            # An idle task must not keep its last element alive.
            argument = None
            result = None
            self._active_count -= 1
            if queue.input_ended and not queue.todo:  # A retry would start a new task.
                return
            if not self._context.closed:
                waiter = queue.loop.create_future()
                self._idle_waiters.append(waiter)
                await waiter

    def _deliver(self, previous_count: int) -> None:
        """Notify the stage of the results, or wait another turn of the loop if more are coming.

        Handling results together costs the stage less. So they are held back while each turn brings more than the
        `previous_count` and the tasks have enough calls to go on with, but for no longer than a time slice.
        """
        queue = self._queue
        self._turn_started = perf_counter()
        more_coming = len(queue.done) > previous_count and len(queue.todo) >= queue.limit.value
        if more_coming and self._turn_started < self._undelivered_since + SLICE and not self._context.closed:
            queue.loop.call_soon(self._deliver, len(queue.done))
        else:
            self._delivery_scheduled = False
            queue.notify_now()

    async def _await_timed(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Learn how much of a call's time is computing. Only so can two stages on one loop be told apart."""
        timed = _TimedCoroutine(coroutine)
        result = await timed
        self._timed_calls += 1
        weight = max(_TIMED_CALL_WEIGHT, 1 / self._timed_calls)
        self._cpu_seconds_each += weight * (timed.seconds - self._cpu_seconds_each)
        return result

    async def _await_with_timeout(self, awaitable: Awaitable[Any]) -> Any:
        scope = asyncio.timeout(self._queue.timeout)
        try:
            async with scope:
                return await awaitable
        except TimeoutError:
            if scope.expired():
                raise self._queue.timeout_error() from None
            raise  # it is the function's own
