"""Three ways to read a user's iterator: inline, in a task of its own, and on a thread of its own."""

import asyncio
import contextlib
import contextvars
import inspect
import queue
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from itertools import islice
from time import perf_counter
from typing import Any, Protocol

from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._engine.calls import Producer
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._engine.pacing import SLICE, CallTimer
from asyncpipe._util import threads
from asyncpipe._util.tasks import Wakeup


class Steps:
    """How a feed moves an iterator on: as a `for` loop does. A subclass may do more around each step."""

    def of(self, iterator: Iterator[Any]) -> Iterable[Any]:
        """The elements, for `islice`, which must not reach the iterator's own `__iter__`: that may rewind it."""
        return _Begun(iterator)

    def anext(self, iterator: AsyncIterator[Any]) -> Awaitable[Any]:
        return anext(iterator)

    def rest(self) -> None:
        """The iterator has begun, or has finished a run."""


class _Begun:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


class Feed(Protocol):
    async def take(self, n: int) -> list[Any]:
        """From 1 to `n` elements, or none at the end. If the iterator breaks, the last is a `Break`."""


class Break:
    """The failure that ended an iterator."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Breakable:
    """An iterator that breaks gives one error and ends. In a replay it breaks where it did before, and only there."""

    def __init__(self, context: Context, cursor: LogCursor | None, broken: bool = False) -> None:
        self._context = context
        self._verdicts = FailureLog(context, cursor)
        self.broken = broken

    @property
    def cursor(self) -> LogCursor:
        return self._verdicts.cursor

    async def pull(self, feed: Feed, position: int, n: int) -> list[Any]:
        if self.broken:
            return []
        upcoming = self._verdicts.upcoming()
        if upcoming == position:
            self.broken = True
            return self._verdicts.screen(position, [None])
        run = await feed.take(n if upcoming is None else min(n, upcoming - position))
        if not run or type(run[-1]) is not Break:
            return run
        self.broken, failure, last = True, run[-1].failure, position + len(run) - 1
        failure.location = self._context.location(last)
        failure.truncates(self._context.name)
        return RunWithFailures(run[:-1] + self._verdicts.screen(last, RunWithFailures([failure])))


def _close(iterator: Any, owned: bool) -> None:
    """Close a generator, and anything else that was made for this pass. The user's own file stays open."""
    if (owned or inspect.isgenerator(iterator)) and hasattr(iterator, "close"):
        iterator.close()


class InlineFeed:
    """The iterator is read on the loop, for a time slice at most."""

    def __init__(self, context: Context, iterator: Iterator[Any], owned: bool, steps: Steps) -> None:
        self._context, self._iterator, self._owned, self._steps = context, iterator, owned, steps
        self._elements = steps.of(iterator)
        self._pace = context.shared(CallTimer)
        self._ended = False
        steps.rest()

    async def take(self, n: int) -> list[Any]:
        run: list[Any] = []
        blocking_since = self._context.session.stopwatch()
        started = now = perf_counter()
        while not self._ended and len(run) < n and now < started + SLICE:
            target = min(n, len(run) + self._pace.untimed_calls)
            try:
                run.extend(islice(self._elements, target - len(run)))
                self._ended = len(run) < target
            except BaseException as error:
                run.append(Break(self._context.as_failure(error)))
                self._ended = True
            now = perf_counter()
        remedy = 'read it with from_iterable(..., executor="thread"), or interleave with num_parallel_calls='
        self._context.warn_if_blocking(blocking_since, remedy)
        self._pace.learn(len(run), started)
        if not self._ended:
            self._steps.rest()
        return run

    def close(self) -> None:
        _close(self._iterator, self._owned)


class AsyncFeed:
    """The iterator is made, read and closed by one task, as its timeouts and task groups require."""

    def __init__(self, context: Context, make: Callable[[], Awaitable[Any]], owned: bool, steps: Steps) -> None:
        self._context, self._make, self._owned, self._steps = context, make, owned, steps
        self._producer = Producer(context, self._drive)
        self._interjected = False

    async def take(self, n: int) -> list[Any]:
        run = await self._producer.take(n)
        return as_run(run) if self._interjected else run

    async def interject(self, failure: Failure) -> None:
        """From inside the iterator: give `failure` before whatever it gives next."""
        self._interjected = True
        if not self._producer.put(failure):
            await self._producer.demanded()

    def close(self) -> None:
        """Its task closes the iterator when it is cancelled."""

    async def _drive(self) -> None:
        producer, steps, iterator = self._producer, self._steps, None
        try:
            await producer.demanded()
            iterator = await self._make()
            steps.rest()
            while True:
                try:
                    element = await steps.anext(iterator)
                except StopAsyncIteration:
                    break
                if not producer.put(element):
                    del element
                    steps.rest()
                    await producer.demanded()
        except BaseException as error:
            try:
                producer.put(Break(self._context.as_failure(error)))
            except asyncio.CancelledError:
                await self._aclose(iterator)
                raise
        await self._aclose(iterator)

    async def _aclose(self, iterator: Any) -> None:
        try:
            if (self._owned or inspect.isasyncgen(iterator)) and hasattr(iterator, "aclose"):
                await iterator.aclose()
        except Exception as error:
            self._context.closing_failed(error)


class ThreadFeed:
    """The iterator is made, read and closed on one thread, as database connections require."""

    def __init__(self, context: Context, make: Callable[[], Iterator[Any]], owned: bool, steps: Steps) -> None:
        self._context, self._make, self._owned, self._steps = context, make, owned, steps
        self._loop = asyncio.get_running_loop()
        self._orders: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._ready: deque[Any] = deque()
        self._arrived = Wakeup()
        self._busy = self._ended = self._impatient = False
        context.wait_at_close(threads.submit(contextvars.copy_context().run, self._serve))

    async def take(self, n: int) -> list[Any]:
        ready, timer = self._ready, None
        if not ready and not self._busy and not self._ended:
            self._busy, self._impatient = True, False
            self._orders.put(n)
            timer = self._loop.call_later(2 * SLICE, self._arrived.set)  # a call may block with elements ready
            await self._arrived.wait()
            timer.cancel()
        self._impatient = True
        while not ready and not self._ended:
            if not self._busy:
                return await self.take(n)
            await self._arrived.wait()
        return [ready.popleft() for _ in range(min(n, len(ready)))]

    def close(self) -> None:
        self._orders.put(0)

    def _announce(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrived.set)

    def _serve(self) -> None:
        iterator = None
        try:
            iterator = self._make()
            elements = self._steps.of(iterator)
            self._steps.rest()
            while not self._ended and (n := self._orders.get()):
                deadline = perf_counter() + SLICE
                for element in islice(elements, n):
                    self._ready.append(element)
                    n -= 1
                    if not n or self._impatient or self._context.closed or perf_counter() > deadline:
                        self._steps.rest()
                        break
                else:
                    self._ended = True
                element, self._busy = None, False
                self._announce()
        except BaseException as error:
            self._ready.append(Break(Failure(error)))
            self._ended = True
        self._announce()  # only now, when this thread no longer holds the error, and with it the consumer's frames
        try:
            _close(iterator, self._owned)
        except Exception as error:
            self._context.closing_failed(error)
