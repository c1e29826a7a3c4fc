"""Starting, stopping and waking asyncio tasks."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any


class Wakeup:
    """Lets tasks of one loop wait until another says that something has changed.

    Unlike an `asyncio.Event`, it remembers nothing: `set` wakes only those who wait already. So check the condition,
    then `await wait()`, and check again.
    """

    __slots__ = ("_waiter",)

    def __init__(self) -> None:
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        if self._waiter is None or self._waiter.done():
            self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def set(self) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)


class _Turns(threading.local):
    """Counts the turns of each thread's loop, with one callback in a turn however many pipelines ask."""

    number = 0
    loop: asyncio.AbstractEventLoop | None = None  # The one that is due to call `advance`.

    def advance(self) -> None:
        self.number += 1
        self.loop = None


_TURNS = _Turns()


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def current_caller() -> tuple[int, int]:
    """What tells the calling thread and task from others, and keeps neither alive."""
    loop = asyncio._get_running_loop()
    return threading.get_ident(), id(None if loop is None else asyncio.current_task(loop))


def loop_turn() -> int:
    """A number that differs from an earlier one only if the running loop has had a turn since."""
    turns = _TURNS
    loop = asyncio.get_running_loop()
    if turns.loop is not loop:
        turns.loop = loop
        loop.call_soon(turns.advance)
    return turns.number


def loop_time() -> float:
    """The time by the running loop's clock, which a test may have made virtual. Off a loop, the monotonic time."""
    loop = asyncio._get_running_loop()
    return loop.time() if loop else monotonic()


def call_unless_closed(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any) -> None:
    """From any thread, have `loop` call `callback` soon. Nothing happens if the loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *arguments)


def start_task(
    work: Coroutine[Any, Any, None], name: str, variables: contextvars.Context | None = None
) -> asyncio.Task[None]:
    """Start a task that is named as ours. It gets a copy of `variables`, or else of the caller's context variables."""
    context = None if variables is None else variables.copy()
    task = asyncio.get_running_loop().create_task(work, name=f"asyncpipe {name}", context=context)
    # A program may close its loop under an open pipeline, and asyncio would then log every one of our tasks.
    task._log_destroy_pending = False  # type: ignore[attr-defined]
    return task


def stop_task(task: asyncio.Task[None]) -> None:
    """Cancel `task` at most once. If its loop has closed, close its coroutine instead."""
    if task.get_loop().is_closed():
        try:
            task.get_coro().close()
        except (RuntimeError, ValueError):  # It awaits in a `finally` block, or is the one being collected.
            return
    elif not task.cancelling():  # A second cancellation would abort the user's `finally` block.
        task.cancel()


def is_aimed_at_task(error: BaseException) -> bool:
    """Whether `error` is meant to stop the current task, as opposed to being raised by the user code that it runs."""
    if isinstance(error, KeyboardInterrupt):
        return True
    if not isinstance(error, (asyncio.CancelledError, GeneratorExit)):
        return False
    try:
        task = asyncio.current_task()
    except RuntimeError:  # A coroutine is being collected after its loop has closed.
        return True
    return task is None or bool(task.cancelling())


def mark_error_as_read(task: asyncio.Future[Any]) -> None:
    """A done callback that keeps asyncio from logging the error of a task whose result may never be read."""
    if not task.cancelled():
        task.exception()
