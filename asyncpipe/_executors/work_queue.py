"""What a parallel map shares with its workers: calls to make, and their results."""

import asyncio
import concurrent.futures
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from asyncpipe._engine.limits import Limit


class Owner(Protocol):
    """The stage that a board belongs to, as its workers see it."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that is cancelled and awaited when the stage closes."""

    def linger(self, cleanup: concurrent.futures.Future[Any], *, cut: bool = False) -> None:
        """Have closing wait, for `close_timeout` at most, until `cleanup` is done.

        With `cut`, the clean-up stops itself after that time, which warns. Its result is the seconds that it took.
        """


class WorkQueue:
    """Numbered calls go in through `todo` and come out through `done`, in any order.

    Both are deques, so any thread may pop from the one and append to the other without a lock. Several sets of
    workers may serve one board for a while, when a map moves from one executor to another. Order, retries and
    the bound on results are the stage's business.
    """

    def __init__(
        self,
        name: str,
        fn: Callable[[Any], Any],
        limit: Limit,
        timeout: float | None,
        owner: Owner,
        on_results: Callable[[], None],
    ) -> None:
        self.name = name  # of the stage, for messages
        self.fn = fn
        self.limit = limit  # on calls at once
        self.timeout = timeout  # seconds for one call, from when it starts to run
        self.owner = owner
        self.loop = asyncio.get_running_loop()
        self.todo: deque[tuple[int, Any]] = deque()  # (index, argument)
        self.done: deque[tuple[int, Any]] = deque()  # (index, the result or a Failure)
        self.window = 1  # how many calls the stage lets be under way or waiting, for sizing chunks
        self.max_chunk = 4096
        self.ending = False  # the input has ended
        # (size, phase), if results will be stacked: `divmod(index + phase, size)` is a call's batch and row.
        self.rows: tuple[int, int] | None = None
        self.wake_threshold = (
            1  # fewer results than this are of no use yet, so a thread need not wake the loop for them
        )
        self.broken: BaseException | None = None  # why no call can be made at all; it ends the pass
        # Totals over finished calls, measured where they ran. Update them before posting the results.
        self.calls = 0
        self.call_time = 0.0
        self.cpu_time = 0.0
        self._on_results = on_results
        self.announced = False

    def announce(self) -> None:
        """On the loop: `done` has grown, or `broken` was set."""
        if not self.announced:
            self.announced = True
            self.loop.call_soon(self.deliver)

    def announce_from_thread(self) -> None:
        if not self.announced:
            self.announced = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self.deliver)

    def deliver(self) -> None:
        """On the loop: have the stage look at `done` now."""
        self.announced = False  # first, so that a result posted from here on is announced again
        self._on_results()

    def timed_out(self) -> TimeoutError:
        return TimeoutError(f"{self.name}: the call took longer than timeout={self.timeout:g} s")


class Workers(Protocol):
    """Makes the calls of one board. Built on the loop, without blocking it."""

    kind: str  # as `stats()` shows it: "coroutine", "inline", "thread", "process" or an executor's class

    @property
    def lookahead(self) -> float:
        """Seconds of work that each worker needs queued to keep busy."""

    def wake(self) -> None:
        """`todo` has grown, or the limit has changed."""

    def retire(self) -> None:
        """Finish the calls already taken, and take no more."""

    def close(self) -> None:
        """Stop now. Never blocks, and works on any thread after the loop has closed too."""
