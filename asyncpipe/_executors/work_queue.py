"""The interface between a stage that has calls to make and the workers that make them."""

import asyncio
import concurrent.futures
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from asyncpipe._engine.limits import Limit

# A call's index and its argument. It is a plain tuple because one is made for every element.
Call = tuple[int, Any]


class BatchLayout(NamedTuple):
    """How a later stage will stack the results: `divmod(index + phase, size)` is a call's batch and row. Immutable."""

    size: int
    phase: int


class Owner(Protocol):
    """What workers need from the stage that owns their queue. A stage's `Context` provides it."""

    def linger(self, cleanup: concurrent.futures.Future[Any], *, cut: bool = False) -> None:
        """Make the closing of the stage wait until `cleanup` is done, for `close_timeout` seconds at most.

        `cut` says that the clean-up enforces that timeout itself. Its result must then be the seconds that it took,
        so that the owner can warn if it was cut short.
        """


class WorkQueue:
    """The record that a stage shares with its workers: calls go in through `todo`, and results come out of `done`.

    Workers take each call from the left of `todo` and append exactly one entry for it to `done`, in any order, unless
    they are closed or set `fatal_error` first. Ordering, retries and the bound on buffered results are up to the stage.

    The queue is created on the stage's event loop, and `on_results` is always called there. `todo` and `done` are
    deques, so any thread may pop and append without a lock. When a map moves to another executor, the old workers and
    the new share one queue for a while. The comments in `__init__` say which side writes each field.
    """

    def __init__(
        self,
        name: str,
        fn: Callable[[Any], Any],
        limit: Limit,
        timeout: float | None,
        owner: Owner,
        on_results: Callable[[], None],
        *,
        max_chunk_length: int = 4096,
        batch_layout: BatchLayout | None = None,
        done: deque[tuple[int, Any]] | None = None,
    ) -> None:
        """Pass another queue's `done` to have the results of both arrive in one deque."""
        # Fixed for the life of the queue.
        self.name = name  # the stage's name, for messages
        self.fn = fn
        self.limit = limit  # on concurrent calls; its value may change at any time
        self.timeout = timeout  # seconds for one call, counted from when it starts to run
        self.owner = owner
        self.loop = asyncio.get_running_loop()
        self.max_chunk_length = max_chunk_length  # the most calls to send to another process in one message
        self.batch_layout = batch_layout  # None unless the results go straight into batches

        # Written by both sides.
        self.todo: deque[Call] = deque()
        self.done: deque[tuple[int, Any]] = deque() if done is None else done  # (index, the result or a Failure)

        # Hints that the stage writes and the workers read.
        self.window = 1  # how many calls and unread results the stage allows at once
        self.input_ended = False  # no new calls will be added, except for retries
        self.wake_threshold = 1  # a thread need not notify the loop until `done` holds this many results

        # Written by the workers, and before they post the results concerned. The stage may add to the totals for calls
        # that it makes itself, and may clear `fatal_error` once it has dealt with it.
        self.fatal_error: BaseException | None = None  # why the workers can make no more calls
        self.call_count = 0
        self.call_time = 0.0  # seconds in all finished calls, measured where they ran
        self.cpu_time = 0.0

        self._on_results = on_results
        self._notification_pending = False

    def notify(self) -> None:
        """Schedule one call of `on_results`, because `done` has grown or `fatal_error` was set. For the loop only."""
        if not self._notification_pending:
            self._notification_pending = True
            self.loop.call_soon(self.notify_now)

    def notify_threadsafe(self) -> None:
        """Like `notify`, from any thread."""
        if not self._notification_pending:
            self._notification_pending = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self.notify_now)

    def notify_now(self) -> None:
        """Call `on_results` at once. For the loop only."""
        # The flag is cleared first, so that a result that a thread posts during the callback notifies again.
        self._notification_pending = False
        self._on_results()

    def timeout_error(self) -> TimeoutError:
        """The error for a call that took longer than `timeout`."""
        return TimeoutError(f"{self.name}: the call took longer than timeout={self.timeout:g} s")


class Workers(Protocol):
    """Makes the calls of one `WorkQueue`, at most `limit.value` of them at a time.

    Workers are created and called on the queue's loop, and never block it.
    """

    kind: str  # as `stats()` shows it: "coroutine", "inline", "thread", "process" or the name of an executor's class

    @property
    def lookahead(self) -> float:
        """How many seconds of work must be queued for each worker to keep it busy."""

    def wake(self) -> None:
        """Start more calls if possible. The stage calls this after `todo` has grown or the limit has changed."""

    def retire(self) -> None:
        """Finish the calls already taken from `todo`, and take no more."""

    def close(self) -> None:
        """Stop now and drop unfinished calls. Once the loop has closed, this may be called on any thread."""
