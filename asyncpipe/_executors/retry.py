"""When, and how soon, a failed call is tried again."""

import asyncio
from collections.abc import Callable, Container
from dataclasses import KW_ONLY, dataclass

from asyncpipe import _checks as checks
from asyncpipe._util.backoff import Backoff


@dataclass(frozen=True)
class Retry:
    """How `map` tries a failed element again: with pauses that double, each shortened at random by up to half.

    Args:
        retries: Further attempts after the first.
        on: The exception type, or a tuple of them, that is worth another attempt. A worker's death is a
            `WorkerError`, and an attempt that took too long a `TimeoutError`.
        backoff: Seconds before the first further attempt.
        max_backoff: The longest pause.

    >>> attempts = []
    >>> def flaky(x):
    ...     attempts.append(x)
    ...     if len(attempts) < 3:
    ...         raise ConnectionError
    ...     return x
    >>> list(ap.range(1).map(flaky, retries=ap.Retry(2, on=ConnectionError, backoff=0.001)))
    [0]
    """

    retries: int = 3
    _: KW_ONLY
    on: type[BaseException] | tuple[type[BaseException], ...] = Exception
    backoff: float = 0.1
    max_backoff: float = 10.0

    def __post_init__(self) -> None:
        checks.integer("retries", self.retries, 0)
        checks.exception_types("on", self.on if isinstance(self.on, tuple) else (self.on,))
        checks.seconds("backoff", self.backoff, zero=True)
        checks.seconds("max_backoff", self.max_backoff, zero=True)


class Retrier:
    """Counts the failures of one stage's calls, and resubmits each call for as long as a `Retry` allows.

    A pause is a timer, so it takes no worker. It is used on the loop, and its public field is for reading.
    """

    def __init__(self, retry: Retry | None, resubmit: Callable[[int], None]) -> None:
        """`resubmit` is called with a call's index once its pause is over. Without a `retry`, that never happens."""
        self.waiting: dict[int, asyncio.TimerHandle] = {}  # The calls that are in a pause, by index.
        self._retry = retry
        self._resubmit = resubmit
        self._failure_counts: dict[int, int] = {}

    def try_again(self, index: int, error: BaseException | None) -> bool:
        """A call has failed with `error`. Returns True if it will be resubmitted."""
        failures = self.failure_count(index) + 1
        self._failure_counts[index] = failures
        retry = self._retry
        if retry is None or failures > retry.retries or not isinstance(error, retry.on):
            return False
        pause = Backoff(retry.backoff, retry.max_backoff).pause(failures)
        self.waiting[index] = asyncio.get_running_loop().call_later(pause, self._end_pause, index)
        return True

    def failure_count(self, index: int) -> int:
        return self._failure_counts.get(index, 0)

    def forget_all_but(self, unfinished: Container[int]) -> None:
        """Drop the counts of the calls that have finished, so that they do not pile up."""
        if self._failure_counts:
            self._failure_counts = {index: n for index, n in self._failure_counts.items() if index in unfinished}

    def close(self) -> None:
        for timer in self.waiting.values():
            timer.cancel()

    def _end_pause(self, index: int) -> None:
        del self.waiting[index]
        self._resubmit(index)
