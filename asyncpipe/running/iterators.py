"""The iterators that users hold. Only the user refers to one, so dropping it closes its pipeline at once."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from asyncpipe import checks, hints
from asyncpipe.engine.context import GRACE
from asyncpipe.engine.meter import StageStats
from asyncpipe.engine.session import SLICE
from asyncpipe.executors import pool
from asyncpipe.report.report import Report
from asyncpipe.running.reader import END, WAIT, Reader

T_co = TypeVar("T_co", covariant=True)

_CLOSING = GRACE + 1


class _Pass:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        weakref.finalize(self, reader.driver.stop)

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

        It returns at once, and also works after an error, a cancellation or closing. If the last read raised, the
        state stands before that error. `caches=True` adds the contents of memory caches.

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
        if reader.plain and perf_counter() < self._next_yield:
            element = reader.plain.pop()
            return element
        try:
            if not reader.ended and not reader.driver.mailbox and not reader.has_elements():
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
        """Cancel running calls and close files, within a few seconds at most. Later reads find the end."""
        self._reader.close()
        await _closed(self._reader)
        self._reader.issue_warnings()


async def _step(reader: Reader) -> Any:
    while (element := reader.step()) is WAIT:
        await _mail(reader)
    if element is END:
        await _closed(reader)
        raise StopAsyncIteration
    return element


async def _mail(reader: Reader) -> None:
    driver, arrived = reader.driver, asyncio.get_running_loop().create_future()
    driver.listeners.append(wake := partial(_wake, arrived))
    try:
        reader.ask(own_thread=False)
        if not driver.mailbox and not reader.ended:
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
            async with asyncio.timeout(_CLOSING):
                await pool.finished(gone)
        except TimeoutError:
            reader.outwaited = True


class Iterator(_Pass, Generic[T_co]):
    """One pass over a dataset, for a plain `for`. The pipeline runs on a private loop thread.

    >>> with ap.range(3).open() as it:
    ...     next(it)
    0
    """

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._turn = threading.Lock()  # among threads that share the iterator
        self._arrived = threading.Event()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        reader = self._reader
        element: T_co
        try:
            element = reader.plain.pop()  # one step, so it needs no lock
            return element
        except IndexError:
            pass
        try:
            with self._turn:
                element = reader.step()
                while element is WAIT:
                    self._wait()
                    element = reader.step()
            if element is END:
                self._join()
                raise StopIteration
        except BaseException:
            del self  # the traceback holds this frame
            raise
        return element

    def close(self) -> None:
        """Cancel running calls and close files, within a few seconds at most. Later reads find the end."""
        self._reader.close()
        self._arrived.set()
        self._join()
        self._reader.issue_warnings()

    def _wait(self) -> None:
        reader, arrived = self._reader, self._arrived
        del self
        arrived.clear()
        reader.driver.listeners[:] = [arrived.set]
        reader.ask(own_thread=True)
        while not reader.driver.mailbox and not reader.ended:
            arrived.wait(0.25)  # on Windows, Ctrl-C does not interrupt a wait

    def _join(self) -> None:
        reader = self._reader
        if reader.driver.thread is not None and not reader.outwaited:
            reader.driver.thread.join(_CLOSING)
            reader.outwaited = True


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
