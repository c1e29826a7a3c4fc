"""Feeds: three ways to read a user's iterator in runs. It is read inline, in a task of its own, or on a thread."""

import asyncio
import concurrent.futures
import contextvars
import enum
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice
from time import perf_counter
from typing import Any, Protocol

from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._engine.calls import Producer
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Drained, stop_if_due
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._engine.pacing import SLICE, CallTimer
from asyncpipe._util import threads
from asyncpipe._util.tasks import Wakeup, call_unless_closed

_BLOCKING_REMEDY = 'read it with from_iterable(..., executor="thread"), or interleave with num_parallel_calls='
_THREAD_PATIENCE = 2 * SLICE  # Seconds to wait for a thread's whole run, before taking the part that is ready.
_DRAIN_SHARE = 1 / 6  # Of `close_timeout`, for which a drain waits for an async iterator's step before it cancels that.


class OpenIterator:
    """A user's sync or async iterator that has been begun. It is used wherever its feed reads it.

    It steps the iterator just as a `for` loop does. A subclass may do more around each step.
    """

    def __init__(self, iterator: Any, *, owned: bool) -> None:
        """`owned` says that the iterator was made for this pass."""
        self._iterator = iterator
        self._owned = owned

    def __iter__(self) -> Iterator[Any]:
        """For `islice`. Given the iterator itself, that would call its `__iter__` again, which may rewind it."""
        iterator: Iterator[Any] = self._iterator
        return iterator

    def next_async(self) -> Awaitable[Any]:
        step: Awaitable[Any] = anext(self._iterator)
        return step

    def between_runs(self) -> None:
        """The feed calls this before the first run, and after each one that did not end the iterator."""

    def close(self) -> None:
        """Close a generator, and anything else that was made for this pass. So the user's own file stays open."""
        if (self._owned or inspect.isgenerator(self._iterator)) and hasattr(self._iterator, "close"):
            self._iterator.close()

    async def aclose(self) -> None:
        """The same, for an async iterator."""
        if (self._owned or inspect.isasyncgen(self._iterator)) and hasattr(self._iterator, "aclose"):
            await self._iterator.aclose()


class Feed(Protocol):
    """Reads one iterator for one stage, only when it is asked to. Its methods are called on the loop."""

    async def take(self, n: int) -> list[Any]:
        """From 1 to `n` elements, or none at the end. If the iterator has raised, the last is a `Truncation`.

        If its stage must stop for a drain, it gives what it has taken, and then raises `Drained`.
        """

    def begin_drain(self) -> None:
        """Its stage must stop, so a step that is under way is not waited for without end."""

    def close(self) -> None:
        """Close the iterator, or have it closed soon. It does not need a loop."""


class Truncation:
    """An immutable wrapper that tells the failure which ended an iterator from one that is merely an element."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def is_truncated(run: list[Any]) -> bool:
    """Whether a feed's run ends with a `Truncation`."""
    return bool(run) and type(run[-1]) is Truncation


class TruncationLog:
    """Turns a feed's `Truncation` into a stage's last element, and logs its position. It is used on the loop.

    In a replay the iterator ends at the logged position again, and an error anywhere else gives the restore up. Its
    schema is `POSITION_LOG`.
    """

    def __init__(self, context: Context, cursor: LogCursor | None, *, truncated: bool = False) -> None:
        self._context = context
        self._failures = FailureLog(context, cursor)
        self.truncated = truncated  # Whether the error has been given.

    @property
    def cursor(self) -> LogCursor:
        return self._failures.cursor

    async def read(self, take: Callable[[int], Awaitable[list[Any]]], position: int, n: int) -> list[Any]:
        """What `pull(n)` should return for a stage that stands at `position`. `take` is its feed's method."""
        if self.truncated:
            return []
        logged = self._failures.upcoming()
        if logged == position:
            self.truncated = True
            return self._failures.screen(position, [None])  # The log puts a failure in the place of this element.
        run = await take(n if logged is None else min(n, logged - position))
        if not is_truncated(run):
            return run
        self.truncated = True
        failure: Failure = run[-1].failure
        failed_position = position + len(run) - 1
        failure.location = self._context.location(failed_position)
        failure.truncates(self._context.name)
        return RunWithFailures(run[:-1] + self._failures.screen(failed_position, RunWithFailures([failure])))


class InlineFeed:
    """A `Feed` that reads a sync iterator on the loop, for about a time slice in each call."""

    def __init__(self, context: Context, iterator: OpenIterator, remedy: str = _BLOCKING_REMEDY) -> None:
        self._context = context
        self._iterator = iterator
        self._remedy = remedy
        self._timer = context.shared(CallTimer)
        self._ended = False
        iterator.between_runs()

    async def take(self, n: int) -> list[Any]:
        if not self._ended:
            stop_if_due(self._context)
        run: list[Any] = []
        blocking_since = self._context.session.stopwatch()
        started = perf_counter()
        while not self._ended and len(run) < n:
            target = min(n, len(run) + self._timer.untimed_calls)
            try:
                run.extend(islice(self._iterator, target - len(run)))  # If it raises, the earlier elements stay.
                self._ended = len(run) < target
            except BaseException as error:
                run.append(Truncation(self._context.as_failure(error)))
                self._ended = True
            if perf_counter() >= started + SLICE:
                break
        self._context.warn_if_blocking(blocking_since, self._remedy)
        self._timer.learn(len(run), started)
        if not self._ended:
            self._iterator.between_runs()
        return run

    def begin_drain(self) -> None:
        """No step is ever under way."""

    def close(self) -> None:
        self._iterator.close()


class AsyncFeed:
    """A `Feed` whose async iterator is opened, read and closed by one task on the loop.

    Timeouts and task groups inside an async generator work only if the same task drives it from start to end.
    """

    def __init__(self, context: Context, open_iterator: Callable[[], Awaitable[OpenIterator]]) -> None:
        self._context = context
        self._open_iterator = open_iterator
        self._producer = Producer(context, self._drive)
        self._may_hold_failures = False
        self._was_interrupted = False
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, n: int) -> list[Any]:
        if not self._producer.is_busy:
            stop_if_due(self._context)
        run = await self._producer.take(n)
        if not run and self._was_interrupted:
            raise Drained
        return as_run(run) if self._may_hold_failures else run

    async def insert_failure(self, failure: Failure) -> None:
        """For code that the iterator is awaiting: give `failure` before the iterator's next element."""
        self._may_hold_failures = True
        if not self._producer.put(failure):
            await self._producer.demanded()

    def begin_drain(self) -> None:
        """A step may have taken its element already, or may be waiting for one. Only time tells the two apart."""
        patience = _DRAIN_SHARE * self._context.session.options.close_timeout
        self._timer = self._timer or asyncio.get_running_loop().call_later(patience, self.interrupt)

    def interrupt(self) -> None:
        """Cancel the step that is under way. `take` then raises `Drained` in place of the end."""
        self._was_interrupted = True
        if self._producer.interrupt():
            seconds = self._context.session.options.close_timeout
            self._timer = asyncio.get_running_loop().call_later(seconds, self._cut_cleanup_short)

    def _cut_cleanup_short(self) -> None:
        if not self._context.closed and self._producer.interrupt():
            self._context.warn_cut_short([self._context.name])

    def close(self) -> None:
        """Closing the stage cancels the task, which then closes the iterator."""
        if self._timer is not None:
            self._timer.cancel()

    async def _drive(self) -> None:
        producer = self._producer
        iterator = None
        try:
            await producer.demanded()
            iterator = await self._open_iterator()
            iterator.between_runs()
            while True:
                try:
                    element = await iterator.next_async()
                except StopAsyncIteration:
                    break
                if not producer.put(element):
                    del element  # Or it would stay in memory while the task waits.
                    iterator.between_runs()
                    await producer.demanded()
        except BaseException as error:
            # This is no `finally` block, because a coroutine that is closed after its loop has ended must not await.
            try:
                producer.put(Truncation(self._context.as_failure(error)))
            except asyncio.CancelledError:  # `as_failure` has raised it again, since it is meant for this task.
                await self._close(iterator)
                raise
        await self._close(iterator)

    async def _close(self, iterator: OpenIterator | None) -> None:
        try:
            if iterator is not None:
                await iterator.aclose()
        except Exception as error:
            self._context.closing_failed(error)


class _ThreadState(enum.Enum):
    """What the thread of a `ThreadFeed` is doing. Only the loop leaves `IDLE`, and only the thread leaves `READING`."""

    IDLE = enum.auto()  # It waits for a request.
    READING = enum.auto()
    ENDED = enum.auto()  # The iterator has ended or raised, and all that it gave is in the queue of ready elements.


class ThreadFeed:
    """A `Feed` whose sync iterator is opened, read and closed on one thread, as database connections require.

    For each request the thread reads a run, for a time slice at most, and wakes the loop once. Each element is in the
    queue as soon as it is read, so the loop can take those that are ready even while the iterator blocks.
    """

    def __init__(
        self, context: Context, open_iterator: Callable[[], OpenIterator], thread: threads.SerialThread | None
    ) -> None:
        """Without a `thread`, it has one of its own until the iterator is closed."""
        self._context = context
        self._open_iterator = open_iterator
        self._iterator: OpenIterator | None = None
        self._loop = asyncio.get_running_loop()
        self._thread: threads.SerialThread | None = thread or threads.SerialThread()
        self._context_variables = contextvars.copy_context()
        self._closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ready: deque[Any] = deque()
        self._progress = Wakeup()
        self._state = _ThreadState.IDLE
        # Asks the thread to end its run after the next element. Only the loop writes it. As a further state, it could
        # overwrite the thread's own change of state.
        self._cut_run_short = False
        self._is_given_up = False
        self._timer: asyncio.TimerHandle | None = None
        context.wait_at_close(self._closed)

    async def take(self, n: int) -> list[Any]:
        ready = self._ready
        while not ready and self._state is not _ThreadState.ENDED:
            if self._state is _ThreadState.IDLE:
                stop_if_due(self._context)
                await self._request(n)
            elif self._is_given_up:
                message = "drain() gave up waiting for its iterator, so an element that it still gives is dropped"
                self._context.warn(f"{self._context.name}: {message}; for a queue, use from_queue", "drain")
                raise Drained
            else:
                await self._progress.wait()
        return [ready.popleft() for _ in range(min(n, len(ready)))]

    def begin_drain(self) -> None:
        """A thread cannot be interrupted, so its step gets as long as closing would give it."""
        self._cut_run_short = True
        self._timer = self._timer or self._loop.call_later(self._context.session.options.close_timeout, self._give_up)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._submit(self._finish)

    def _give_up(self) -> None:
        self._is_given_up = True
        self._progress.set()

    def _submit(self, fn: Callable[..., None], *args: Any) -> None:
        if (thread := self._thread) is not None:
            thread.submit(self._context_variables.run, fn, *args)

    async def _request(self, n: int) -> None:
        """Ask for a run, and wait a moment for it. If that is too short, the iterator is blocking in a step."""
        self._state = _ThreadState.READING
        self._cut_run_short = False
        self._submit(self._serve, n)
        timer = self._loop.call_later(_THREAD_PATIENCE, self._progress.set)
        await self._progress.wait()
        timer.cancel()
        self._cut_run_short = True

    # The rest runs on the thread.

    def _serve(self, n: int) -> None:
        try:
            if self._iterator is None:
                self._iterator = self._open_iterator()
                self._iterator.between_runs()
            if self._read_run(self._iterator, n):
                self._state = _ThreadState.IDLE
                self._wake_loop()
                return
        except BaseException as error:
            self._ready.append(Truncation(Failure(error)))
        # Only now may the loop be woken. Once the consumer has raised the error, that holds the consumer's frames, so
        # this thread must have let go of it.
        self._state = _ThreadState.ENDED
        self._wake_loop()
        self._finish()

    def _finish(self) -> None:
        """Close the iterator, and let go of the thread."""
        if self._thread is None:
            return
        self._thread = None
        iterator, self._iterator = self._iterator, None
        try:
            if iterator is not None:
                iterator.close()
        except Exception as error:
            self._context.closing_failed(error)
        finally:
            self._closed.set_result(None)

    def _read_run(self, iterator: OpenIterator, n: int) -> bool:
        """Queue up to `n` elements, and say whether more may follow."""
        deadline = perf_counter() + SLICE
        for element in islice(iterator, n):
            self._ready.append(element)
            n -= 1
            if n == 0 or self._cut_run_short or self._context.closed or perf_counter() > deadline:
                iterator.between_runs()
                return True
        return False

    def _wake_loop(self) -> None:
        call_unless_closed(self._loop, self._progress.set)
