"""Daemon threads, reused for a moment. A stuck thread of the standard executor would hang the interpreter's exit."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, TypeVar

from asyncpipe._util.tasks import call_unless_closed

T = TypeVar("T")

_NAME = "asyncpipe-worker"
_IDLE_SECONDS = 0.5
_IMPORT_SECONDS = 0.1
_idle: list[queue.SimpleQueue[Callable[[], None]]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start(job: Callable[[], None]) -> None:
    """Run `job`, which must not raise, on a thread at once."""
    try:
        _idle.pop().put(job)
    except IndexError:
        inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        inbox.put(job)
        threading.Thread(target=_serve, args=(inbox,), name=_NAME, daemon=True).start()


def _serve(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            try:
                _idle.remove(inbox)
            except ValueError:  # just taken: a job is on its way
                continue
            return
        job()
        del job
        _idle.append(inbox)


def submit(fn: Callable[..., T], *args: Any) -> concurrent.futures.Future[T]:
    """Call `fn` on a thread. The future cannot be cancelled, and is done only when the call has returned."""
    return _submit(start, fn, args)


def _submit(
    start: Callable[[Callable[[], None]], None], fn: Callable[..., T], args: tuple[Any, ...]
) -> concurrent.futures.Future[T]:
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def job() -> None:
        try:
            future.set_result(fn(*args))
        except BaseException as error:
            future.set_exception(error)

    start(job)
    return future


class SerialThread:
    """One thread that makes calls in the order in which they are submitted, from any thread.

    It starts with the first call, and stays until this object is dropped.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._start_tokens = [True]  # Popping is atomic, so only one caller starts the thread.
        self._idents: list[int] = []  # The thread's, once it runs.
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, fn: Callable[..., T], *args: Any) -> concurrent.futures.Future[T]:
        """Like the function `submit`."""
        with contextlib.suppress(IndexError):
            self._start_tokens.pop()
            start(functools.partial(self._serve, self._jobs, self._idents))
        return _submit(self._jobs.put, fn, args)

    @property
    def is_current(self) -> bool:
        return threading.get_ident() in self._idents

    @staticmethod
    def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None], idents: list[int]) -> None:
        idents.append(threading.get_ident())
        while job := jobs.get():
            job()
            del job  # It may be all that keeps the `SerialThread` alive.


def is_ours() -> bool:
    """Whether the calling thread is one of this module's."""
    return threading.current_thread().name == _NAME


def each(
    fn: Callable[[T], object], items: Sequence[T], max_threads: int, on_error: Callable[[], object] = lambda: None
) -> None:
    """Call `fn` for each item, on several threads, and block until all have returned.

    After the first error no further call begins, and `on_error` may hurry the others. That error is then raised.
    """
    remaining = iter(items)  # The threads share it, so each item goes to one of them.
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for item in remaining:
                if errors:
                    return
                fn(item)
        except BaseException as error:
            errors.append(error)
            on_error()

    helpers = [submit(work) for _ in range(min(len(items), max_threads) - 1)]
    work()
    concurrent.futures.wait(helpers)
    if errors:
        del errors[1:]
        raise errors.pop()


async def finished(future: concurrent.futures.Future[Any], timeout: float | None = None) -> None:
    """Wait for `future` without taking its outcome. Cancelling the wait, or its timing out, leaves it alone."""
    if future.done():
        return
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    def on_done(_: object) -> None:
        call_unless_closed(loop, wake)

    future.add_done_callback(on_done)
    timer = None if timeout is None else loop.call_later(timeout, wake)
    try:
        await waiter
    finally:
        if timer is not None:
            timer.cancel()


async def soon(future: concurrent.futures.Future[Any], seconds: float) -> bool:
    """Whether a thread gets `future` done within a moment of real time. Other tasks run meanwhile.

    A loop with a virtual clock is kept from sleeping, or it would leap to its next timer. Any other must sleep, or it
    would keep the GIL from that very thread.
    """
    loop = asyncio.get_running_loop()
    real = getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time or type(loop).__module__ == "uvloop"
    deadline = perf_counter() + seconds
    modules = len(sys.modules)
    while not future.done() and (left := deadline - perf_counter()) > 0:
        await (finished(future, left) if real else asyncio.sleep(0))
        if modules != len(sys.modules):  # Time spent on an import says nothing of how long calls take.
            modules = len(sys.modules)
            deadline = max(deadline, perf_counter() + _IMPORT_SECONDS)
    return future.done()


async def run(fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` on a thread and wait for its result."""
    future = submit(fn, *args)
    await finished(future)
    return future.result()
