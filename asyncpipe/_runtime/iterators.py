"""The iterators that users hold. Only the user refers to one, so dropping it closes its pipeline at once."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from asyncpipe import _checks as checks
from asyncpipe._engine.metrics import StageStats
from asyncpipe._engine.pacing import SLICE
from asyncpipe._engine.pipeline import ReadRequest, Run
from asyncpipe._report.report import Report
from asyncpipe._runtime.consumer import Consumer, Status
from asyncpipe._runtime.loop_thread import wait_briefly
from asyncpipe._util import threads
from asyncpipe._util.tasks import call_unless_closed, current_caller, loop_time, loop_turn

T_co = TypeVar("T_co", covariant=True)

_LACKS_GIL = not getattr(sys, "_is_gil_enabled", lambda: True)()

_CHECK_SECONDS = 0.05  # Between two calls of a consumer's `check_wait`.
_SLACK = 1.0  # Seconds that a consumer waits for closing, beyond the `close_timeout` that the stages get.


class _Pass:
    """The base of the iterators. Dropping one closes its pipeline, and these methods work on any thread."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        weakref.finalize(self, consumer.driver.abandon)

    @property
    def epoch(self) -> int:
        """The epoch of this pass.

        >>> with ap.range(3).open(epoch=2) as it:
        ...     it.epoch
        2
        """
        return self._consumer.session.epoch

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
        return self._consumer.save(checks.flag("caches", caches))

    def drain(self) -> None:
        """Take no more from the sources. All that they have given is still delivered, and then the pass ends.

        Short batches are given too, whatever `drop_remainder` says. Keep reading until the end: this returns at once,
        and works in a signal handler and on any thread. A state that is saved afterwards goes on with the rest.

        >>> numbers = ap.range(1000).map(str, 2).batch(8, collate=list)
        >>> with numbers.open() as it:
        ...     first = next(it)
        ...     it.drain()
        ...     drained, state = list(it), it.save()
        >>> sum([first, *drained, *numbers.open(state=state)], []) == list(map(str, range(1000)))
        True
        """
        self._consumer.driver.drain()

    def stats(self) -> list[StageStats]:
        """What each stage has done so far, from source to sink. It stays valid after closing.

        >>> with ap.range(4).map(str).open() as it:
        ...     _ = list(it)
        >>> it.stats()[-1].elements
        4
        """
        return self._consumer.stats()

    def explain(self) -> Report:
        """What holds this pass back, and what would help. It works during the pass, and after closing.

        >>> with ap.count().cache().open() as it:
        ...     print(it.explain().advice[-1])  # doctest: +ELLIPSIS
        cache... never completes, since its input is endless, ...
        """
        return self._consumer.explain()


class AsyncIterator(_Pass, Generic[T_co]):
    """One pass over a dataset, for `async for`. Cancelling a read loses nothing.

    >>> async def first():
    ...     async with ap.range(3).open() as it:
    ...         return await anext(it)
    >>> asyncio.run(first())
    0
    """

    # A consumer that never awaits anything else must still let the loop turn once in each time slice.
    _next_yield = 0.0
    _turn = -1  # The `loop_turn` in which the slice began. No yield is needed once that is over.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        consumer = self._consumer
        element: T_co
        if perf_counter() < self._next_yield:
            for element in consumer.ready: return element  # noqa: E701  # fmt: skip
        try:
            if consumer.must_wait:
                await _wait_for_delivery(consumer)
            elif perf_counter() <= self._next_yield:
                return await _next_element(consumer)  # type: ignore[no-any-return]
            elif self._turn == loop_turn():
                await asyncio.sleep(0)
            self._next_yield = perf_counter() + SLICE
            self._turn = loop_turn()
            return await _next_element(consumer)  # type: ignore[no-any-return]
        except BaseException:
            del self  # The traceback holds this frame, and must not keep the iterator alive.
            raise

    async def aclose(self) -> None:
        """Cancel running calls and close files, within about `close_timeout`. Later reads find the end."""
        await _close(self._consumer)


class RunIterator(_Pass):
    """One pass as whole runs with their marks, for our own code that sends or writes them. It is read on one loop.

    It reads like a `Pipeline`: each step carries out `request`, and failed elements stay values. But it goes through a
    driver, so it is tuned and can be saved, and cancelling a read loses nothing.
    """

    def __init__(self, consumer: Consumer) -> None:
        super().__init__(consumer)
        self.request = ReadRequest(consumer.session.max_run_length)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Run:
        consumer = self._consumer
        while (run := consumer.take_run()) is Status.WAIT:
            await _wait_for_delivery(consumer, self.request)
        if isinstance(run, Run):
            return run
        await _wait_until_closed(consumer)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await _close(self._consumer)


async def _next_element(consumer: Consumer) -> Any:
    while (status := consumer.advance()) is not Status.END:
        for element in consumer.ready: return element  # noqa: E701  # fmt: skip
        if status is Status.WAIT:
            await _wait_for_delivery(consumer)
    await _wait_until_closed(consumer)
    raise StopAsyncIteration


async def _wait_for_delivery(consumer: Consumer, request: ReadRequest | None = None) -> None:
    driver = consumer.driver
    arrived = asyncio.get_running_loop().create_future()
    wake = partial(_wake, arrived)
    driver.listeners.append(wake)
    try:
        consumer.ask(request, own_thread=False)
        began = perf_counter()
        while consumer.check_wait is not None and consumer.must_wait and not arrived.done():
            consumer.check_wait(began)
            await asyncio.wait([arrived], timeout=_CHECK_SECONDS)
        if consumer.must_wait:
            await arrived
    finally:
        if wake in driver.listeners:  # Usually the driver has called it, and so removed it.
            with contextlib.suppress(ValueError):
                driver.listeners.remove(wake)


def _wake(arrived: asyncio.Future[None]) -> None:
    if asyncio._get_running_loop() is not arrived.get_loop():
        call_unless_closed(arrived.get_loop(), _wake, arrived)
    elif not arrived.done():
        arrived.set_result(None)


async def _close(consumer: Consumer) -> None:
    """A cancellation meanwhile is raised only afterwards, since the caller may go on to free what stages use."""
    consumer.close()
    deadline = loop_time() + _closing_seconds(consumer)
    try:
        await _wait_until_closed(consumer)
    except asyncio.CancelledError:
        await _wait_until_closed(consumer, deadline - loop_time())
        raise


async def _wait_until_closed(consumer: Consumer, seconds: float | None = None) -> None:
    driver = consumer.driver
    finished = driver.thread.finished if driver.thread else driver.finished
    if not finished.done() and not consumer.close_wait_is_over:
        try:
            with shielded():
                async with asyncio.timeout(_closing_seconds(consumer) if seconds is None else seconds):
                    await threads.finished(finished)
        except TimeoutError:
            consumer.close_wait_is_over = True
    consumer.session.issue_warnings()


def _closing_seconds(consumer: Consumer) -> float:
    return consumer.session.closing_rounds * consumer.session.options.close_timeout + _SLACK


def shielded() -> contextlib.AbstractContextManager[object]:
    """Inside a cancelled anyio scope every `await` is cancelled, so `open()` would be left before its pass has closed.

    A program that has not loaded anyio's backend has no such scope, and need not pay for the import.
    """
    if "anyio._backends._asyncio" not in sys.modules:
        return contextlib.nullcontext()
    from anyio import CancelScope

    return CancelScope(shield=True)


class Iterator(_Pass, Generic[T_co]):
    """One pass over a dataset, for a plain `for`. The pipeline runs on a private loop thread.

    >>> with ap.range(3).open() as it:
    ...     next(it)
    0
    """

    def __init__(self, consumer: Consumer) -> None:
        super().__init__(consumer)
        # Both are written in C. An interrupt can break an `Event` or a `Condition`, whose locking is Python code.
        self._lock = threading.RLock()  # For threads that share the iterator.
        self._has_other_readers = False  # Than the main thread.
        self._arrived: queue.SimpleQueue[None] = queue.SimpleQueue()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        consumer = self._consumer
        element: T_co
        needs_lock = _LACKS_GIL and self._may_be_shared()
        if not needs_lock:
            for element in consumer.ready: return element  # noqa: E701  # fmt: skip
        try:
            while True:
                with self._lock:
                    while (status := consumer.advance()) is Status.WAIT:
                        _block_for_delivery(consumer, self._arrived)
                    if needs_lock:
                        for element in consumer.ready: return element  # noqa: E701  # fmt: skip
                if status is Status.END:
                    _block_until_closed(consumer)
                    raise StopIteration
                if not needs_lock:
                    for element in consumer.ready: return element  # noqa: E701  # fmt: skip
        except BaseException:
            del self  # The traceback holds this frame, and must not keep the iterator alive.
            raise

    def _may_be_shared(self) -> bool:
        """Only the GIL makes taking an element one step. The main thread alone still takes it without the lock, since
        an interrupt that came while that is released would lose the element.
        """
        if threading.current_thread() is not threading.main_thread():
            self._has_other_readers = True
        return self._has_other_readers

    def close(self) -> None:
        """Cancel running calls and close files, within about `close_timeout`. Later reads find the end."""
        self._consumer.close()
        self._arrived.put(None)
        _block_until_closed(self._consumer)


def _block_for_delivery(consumer: Consumer, arrived: queue.SimpleQueue[None]) -> None:
    while not arrived.empty():
        arrived.get()
    consumer.driver.listeners[:] = [partial(arrived.put, None)]
    consumer.ask(own_thread=True)
    began = perf_counter()
    while consumer.must_wait:
        if consumer.check_wait is not None:
            consumer.check_wait(began)
        wait_briefly(arrived)


def _block_until_closed(consumer: Consumer) -> None:
    if consumer.driver.thread is not None and not consumer.close_wait_is_over:
        consumer.driver.thread.join(_closing_seconds(consumer))
        consumer.close_wait_is_over = True
    consumer.session.issue_warnings()


class _Block(NamedTuple):
    """What tells a `with` block from those of other generators, tasks and threads. It keeps none of them alive."""

    frame: tuple[int, CodeType]
    caller: object

    @classmethod
    def of(cls, frame: FrameType) -> _Block:
        return cls((id(frame), frame.f_code), current_caller())


class Opening(Generic[T_co]):
    """What `Dataset.open` returns: use it with `async with` or `with`, or loop over it.

    Each use is a pass of its own, from the same start, so tasks, threads and generators may share it.
    """

    def __init__(self, begin: Callable[[], Consumer]) -> None:
        self._begin = begin
        self._unused = [begin()]  # Opened now, so that `open` itself refuses a state that does not fit.
        self._entered: list[tuple[_Block, Any]] = []  # Each open block, with its iterator.

    if not TYPE_CHECKING:  # Or a type checker would accept every name.

        def __getattr__(self, name: str) -> Any:
            raise checks.missing_attribute(self, name, checks.ITERATOR_HINTS)

    def __aiter__(self) -> AsyncIterator[T_co]:
        return AsyncIterator(self._take_consumer())

    def __iter__(self) -> Iterator[T_co]:
        return Iterator(self._take_consumer())

    async def __aenter__(self) -> AsyncIterator[T_co]:
        iterator = self.__aiter__()
        self._entered.append((_Block.of(sys._getframe(1)), iterator))
        return iterator

    async def __aexit__(self, *exception: object) -> None:
        await self._leave(_Block.of(sys._getframe(1))).aclose()

    def __enter__(self) -> Iterator[T_co]:
        iterator = self.__iter__()
        self._entered.append((_Block.of(sys._getframe(1)), iterator))
        return iterator

    def __exit__(self, *exception: object) -> None:
        self._leave(_Block.of(sys._getframe(1))).close()

    def _take_consumer(self) -> Consumer:
        with contextlib.suppress(IndexError):
            return self._unused.pop()
        return self._begin()

    def _leave(self, leaving: _Block) -> Any:
        """The iterator of that frame's innermost block. An exit stack enters in another, so else the caller's."""
        entered = self._entered[::-1]  # A copy, since other threads may enter meanwhile.
        entry = max(entered, key=lambda entry: (entry[0].frame == leaving.frame, entry[0].caller == leaving.caller))
        self._entered.remove(entry)
        return entry[1]
