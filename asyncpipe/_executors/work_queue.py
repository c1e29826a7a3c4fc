"""The interface between a stage that has calls to make and the workers that make them.

`WorkQueue`, `Workers` and `Owner` are that interface. `Chunker` serves the workers that run in other processes.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from asyncpipe._engine.limits import Limit
from asyncpipe._util.tasks import call_unless_closed

# A call's index and its argument. It is a plain tuple because one is made for every element.
Call = tuple[int, Any]

_MAX_CHUNK_BYTES = 4 << 20  # of arguments; larger messages gain nothing, and delay their first call
MIN_CALL_SECONDS = 1e-7  # a coarse clock may measure a call as taking no time
_CHUNKS_IN_WINDOW = 3  # for each worker: one that is running, one that is queued, and one that is being read


class BatchLayout(NamedTuple):
    """How a later stage will stack the results: `divmod(index + phase, size)` is a call's batch and row. Immutable."""

    size: int
    phase: int


class Owner(Protocol):
    """What workers need from the stage that owns their queue. A stage's `Context` provides it."""

    def wait_at_close(self, cleanup: concurrent.futures.Future[Any], *, cut: bool = False) -> None:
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
        variables: contextvars.Context | None = None,
        done: deque[tuple[int, Any]] | None = None,
    ) -> None:
        """Pass another queue's `done` to have the results of both arrive in one deque."""
        # Fixed for the life of the queue.
        self.name = name  # the stage's name, for messages
        self.fn = fn
        self.limit = limit  # on concurrent calls; its value may change at any time
        self.timeout = timeout  # seconds for one call, counted from when it starts to run
        self.owner = owner
        # Each call in this process starts from a copy of these context variables.
        self.variables = contextvars.copy_context() if variables is None else variables
        self.loop = asyncio.get_running_loop()
        self.max_chunk_length = max_chunk_length  # the most calls to send to another process in one message
        self.batch_layout = batch_layout  # None unless the results go straight into batches

        # Written by both sides.
        self.todo: deque[Call] = deque()
        self.done: deque[tuple[int, Any]] = deque() if done is None else done  # (index, the result or a Failure)

        # Hints that the stage writes and the workers read.
        self.window_size = 1  # how many calls and unread results the stage allows at once
        self.input_ended = False  # no new calls will be added, except for retries
        self.wake_threshold = 1  # a thread need not notify the loop until `done` holds this many results
        # Says on any thread whether an error may hold other calls back. A task or a thread that meets one calls
        # `halt_if_asked`, and then none takes a call until the stage has seen that error.
        self.may_pause: Callable[[BaseException], bool] | None = None
        self.is_halted = False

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
            call_unless_closed(self.loop, self.notify_now)

    def notify_now(self) -> None:
        """Call `on_results` at once. For the loop only."""
        # The flag is cleared first, so that a result that a thread posts during the callback notifies again.
        self._notification_pending = False
        self._on_results()

    def halt_if_asked(self, error: BaseException) -> None:
        """A call has raised `error`. Call this before posting its failure."""
        with contextlib.suppress(Exception):  # Looking at the error may run the user's code.
            if self.may_pause is not None and self.may_pause(error):
                self.is_halted = True

    def close(self) -> None:
        """For the stage, after it has closed the workers: drop the calls, and let go of the stage."""
        self.todo.clear()
        self._on_results = lambda: None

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


class WorkersFactory:
    """The base of an immutable executor of our own that a map is given as an object, and that starts its workers."""

    def start(self, queue: WorkQueue, cpu_budget: float | None) -> Workers:
        raise NotImplementedError


class Chunker:
    """Groups a queue's calls into chunks for other processes, and holds the calls that came back unmade.

    Those calls are taken again before any new ones, lowest index first. A call is *isolated* if its chunk failed as a
    whole, for example in pickling. It then forms a chunk by itself, which shows whether it was the cause.

    It runs on the queue's loop, except that any thread may call `record_size`. The public fields are for reading.
    """

    def __init__(self, queue: WorkQueue) -> None:
        self._queue = queue
        self._returned: deque[Call] = deque()  # in order of index
        self._call_seconds: float | None = None  # a moving average
        self._argument_bytes = 0  # for each call of the last chunk
        self.isolated: set[int] = set()  # the indexes of the isolated calls that have no result yet
        self.retired = False

    def __len__(self) -> int:
        """How many calls could be taken now."""
        return len(self._returned) + (0 if self.retired else len(self._queue.todo))

    @property
    def has_timing(self) -> bool:
        """Whether any call has been timed yet."""
        return self._call_seconds is not None

    def record_timing(self, count: int, seconds: float, cpu_seconds: float) -> None:
        """Take note of `count` finished calls, and add them to the queue's totals."""
        queue = self._queue
        queue.call_count += count
        queue.call_time += seconds
        queue.cpu_time += cpu_seconds
        latest = seconds / count
        self._call_seconds = latest if self._call_seconds is None else (self._call_seconds + latest) / 2

    def record_size(self, count: int, total_bytes: int) -> None:
        """Take note of the size of the arguments in a chunk of `count` calls."""
        self._argument_bytes = total_bytes // count

    def chunk_length(self, seconds: float) -> int:
        """How many calls make about `seconds` of work, within the bounds on a chunk. It is 1 until a call is timed."""
        if self._call_seconds is None:
            return 1
        queue = self._queue
        by_time = int(seconds / max(self._call_seconds, MIN_CALL_SECONDS))
        by_size = _MAX_CHUNK_BYTES // (self._argument_bytes + 1)
        by_window = queue.window_size // (_CHUNKS_IN_WINDOW * queue.limit.value)
        return max(1, min(by_time, by_size, by_window, queue.max_chunk_length))

    def take(self, count: int) -> list[Call]:
        """Remove and return the next chunk, of at most `count` calls. It is empty if no call is waiting."""
        returned = self._returned
        if self._next_is_isolated():
            return [returned.popleft()]
        calls: list[Call] = []
        while returned and len(calls) < count and not self._next_is_isolated():
            calls.append(returned.popleft())
        if not returned and not self.retired:
            pop = self._queue.todo.popleft
            try:
                for _ in range(self._limit_to_first_batch(count - len(calls))):
                    calls.append(pop())
            except IndexError:  # `todo` is empty; its length cannot be trusted, as threads may take from it too
                pass
        return calls

    def put_back(self, calls: list[Call], *, isolate: bool = False) -> None:
        """Take back calls that have no result, so that they are sent again."""
        if isolate:
            self.isolated.update(index for index, _ in calls)
        self._returned = deque(sorted([*calls, *self._returned], key=lambda call: call[0]))

    def post(self, index: int, result: Any) -> None:
        """Give the queue the result of one call."""
        self.isolated.discard(index)
        self._queue.done.append((index, result))
        self._queue.notify()

    def end_isolation(self, calls: list[Call]) -> None:
        """Take note that these calls have been answered. This is for results that do not go through `post`."""
        if self.isolated:
            self.isolated.difference_update(index for index, _ in calls)

    def retire(self) -> None:
        """Take no more calls from the queue. Those that are put back can still be taken."""
        self.retired = True

    def close(self) -> None:
        self.retire()
        self._returned.clear()

    def _next_is_isolated(self) -> bool:
        return bool(self._returned) and self._returned[0][0] in self.isolated

    def _limit_to_first_batch(self, count: int) -> int:
        """Reduce `count` so that the chunk ends with a batch, for as long as the first batch is unfinished.

        The consumer is waiting for that batch, and a chunk that reached into the second would hold it up.
        Raises `IndexError` if it needs the next call and there is none.
        """
        queue = self._queue
        if queue.batch_layout is None:
            return count
        size, phase = queue.batch_layout
        if queue.call_count >= size:
            return count
        next_index, _ = queue.todo[0]
        return min(count, size - (next_index + phase) % size)
