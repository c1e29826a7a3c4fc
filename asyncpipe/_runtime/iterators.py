"""The iterators that users hold. Only the user refers to one, so dropping it closes its pipeline at once."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from asyncpipe import _checks as checks
from asyncpipe import _hints as hints
from asyncpipe._engine.metrics import StageStats
from asyncpipe._engine.session import SLICE
from asyncpipe._report.report import Report
from asyncpipe._runtime.loop_thread import wait_briefly
from asyncpipe._runtime.reader import Reader, Status
from asyncpipe._util import threads

T_co = TypeVar("T_co", covariant=True)

_SLACK = 1.0  # seconds that a consumer waits for closing, beyond what the stages get


class _Pass:
    """What both kinds of iterator have. Dropping one closes its pipeline."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        weakref.finalize(self, reader.driver.abandon)

    @property
    def epoch(self) -> int:
        """The epoch of this pass.

        >>> with ap.range(3).open(epoch=2) as it:
        ...     it.epoch
        2
        """
        return self._reader.session.epoch

    def save(self, *, caches: bool = False) -> bytes:
        """A state from which `Dataset.open` goes on with the element after the last one delivered.

        It returns at once, and also works after an error, Ctrl-C, a cancellation or closing, in a signal handler, and
        on another thread. If the last read raised an element's error, the state stands before that element.
        `caches=True` adds the contents of memory caches.

        >>> numbers = ap.range(5)
        >>> with numbers.open() as it:
        ...     first, state = next(it), it.save()
        >>> list(numbers.open(state=state))
        [1, 2, 3, 4]
        """
        return self._reader.save(checks.flag("caches", caches))

    def stats(self) -> list[StageStats]:
        """What each stage has done so far, from source to sink. It stays valid after closing.

        >>> with ap.range(4).map(str).open() as it:
        ...     _ = list(it)
        >>> it.stats()[-1].elements
        4
        """
        return self._reader.stats()

    def explain(self) -> Report:
        """What holds this pass back, and what would help. It works during the pass, and after closing.

        >>> with ap.count().cache().open() as it:
        ...     print(it.explain().advice[-1])  # doctest: +ELLIPSIS
        cache... never completes, since its input is endless, ...
        """
        return self._reader.explain()


class AsyncIterator(_Pass, Generic[T_co]):
    """One pass over a dataset, for `async for`. Cancelling a read loses nothing.

    >>> async def first():
    ...     async with ap.range(3).open() as it:
    ...         return await anext(it)
    >>> asyncio.run(first())
    0
    """

    _next_yield = 0.0
    _same_turn: list[None] | None = None  # emptied when the loop has turned, as it does if the consumer awaits

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        reader = self._reader
        element: T_co
        if perf_counter() < self._next_yield:
            for element in reader.ready: return element  # noqa: E701  # fmt: skip
        try:
            if reader.must_wait:
                await _mail(reader)
            elif perf_counter() <= self._next_yield:
                return await _step(reader)  # type: ignore[no-any-return]
            elif self._same_turn:
                await asyncio.sleep(0)
            self._next_yield, self._same_turn = perf_counter() + SLICE, [None]
            asyncio.get_running_loop().call_soon(self._same_turn.clear)
            return await _step(reader)  # type: ignore[no-any-return]
        except BaseException:
            del self  # the traceback holds this frame
            raise

    async def aclose(self) -> None:
        """Cancel running calls and close files, within about `close_timeout`. Later reads find the end."""
        self._reader.close()
        await _closed(self._reader)


async def _step(reader: Reader) -> Any:
    while (status := reader.advance()) is not Status.END:
        for element in reader.ready: return element  # noqa: E701  # fmt: skip
        if status is Status.WAIT:
            await _mail(reader)
    await _closed(reader)
    raise StopAsyncIteration


async def _mail(reader: Reader) -> None:
    driver, arrived = reader.driver, asyncio.get_running_loop().create_future()
    driver.listeners.append(wake := partial(_wake, arrived))
    try:
        reader.ask(own_thread=False)
        if reader.must_wait:
            await arrived
    finally:
        with contextlib.suppress(ValueError):
            driver.listeners.remove(wake)


def _wake(arrived: asyncio.Future[None]) -> None:
    if asyncio._get_running_loop() is not arrived.get_loop():
        with contextlib.suppress(RuntimeError):  # it has closed
            arrived.get_loop().call_soon_threadsafe(_wake, arrived)
    elif not arrived.done():
        arrived.set_result(None)


async def _closed(reader: Reader) -> None:
    driver = reader.driver
    gone = driver.thread.gone if driver.thread else driver.finished
    if not gone.done() and not reader.outwaited:
        try:
            async with asyncio.timeout(reader.session.options.close_timeout + _SLACK):
                await threads.finished(gone)
        except TimeoutError:
            reader.outwaited = True
    reader.issue_warnings()


class Iterator(_Pass, Generic[T_co]):
    """One pass over a dataset, for a plain `for`. The pipeline runs on a private loop thread.

    >>> with ap.range(3).open() as it:
    ...     next(it)
    0
    """

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        # Both are written in C. An interrupt can break an `Event` or a `Condition`, whose locking is Python code.
        self._turn = threading.RLock()  # among threads that share the iterator
        self._arrived: queue.SimpleQueue[None] = queue.SimpleQueue()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        reader = self._reader
        element: T_co
        for element in reader.ready: return element  # noqa: E701  # fmt: skip
        try:
            while True:
                with self._turn:
                    while (status := reader.advance()) is Status.WAIT:
                        _wait(reader, self._arrived)
                if status is Status.END:
                    _join(reader)
                    raise StopIteration
                for element in reader.ready: return element  # noqa: E701  # fmt: skip
        except BaseException:
            del self  # the traceback holds this frame
            raise

    def close(self) -> None:
        """Cancel running calls and close files, within about `close_timeout`. Later reads find the end."""
        self._reader.close()
        self._arrived.put(None)
        _join(self._reader)


def _wait(reader: Reader, arrived: queue.SimpleQueue[None]) -> None:
    while not arrived.empty():
        arrived.get()
    reader.driver.listeners[:] = [partial(arrived.put, None)]
    reader.ask(own_thread=True)
    while reader.must_wait:
        wait_briefly(arrived)


def _join(reader: Reader) -> None:
    if reader.driver.thread is not None and not reader.outwaited:
        reader.driver.thread.join(reader.session.options.close_timeout + _SLACK)
        reader.outwaited = True
    reader.issue_warnings()


class Opening(Generic[T_co]):
    """What `Dataset.open` returns: use it with `async with` or `with`, or loop over it."""

    def __init__(self, begin: Callable[[], Reader]) -> None:
        self._begin = begin
        self._readers = [begin()]  # now, so that a state that does not fit is refused by `open` itself
        self._entered: list[Any] = []

    if not TYPE_CHECKING:  # or a type checker would accept every name

        def __getattr__(self, name: str) -> Any:
            raise hints.missing(self, name, hints.ITERATOR)

    def __aiter__(self) -> AsyncIterator[T_co]:
        return AsyncIterator(self._readers.pop() if self._readers else self._begin())

    def __iter__(self) -> Iterator[T_co]:
        return Iterator(self._readers.pop() if self._readers else self._begin())

    async def __aenter__(self) -> AsyncIterator[T_co]:
        self._entered.append(iterator := self.__aiter__())
        return iterator

    async def __aexit__(self, *exception: object) -> None:
        await self._entered.pop().aclose()

    def __enter__(self) -> Iterator[T_co]:
        self._entered.append(iterator := self.__iter__())
        return iterator

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()
