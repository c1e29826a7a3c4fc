"""When, and how soon, a failed call is tried again."""

import asyncio
from collections.abc import Callable, Container
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from asyncpipe import _checks as checks
from asyncpipe._fingerprint.stable_names import HasIdentityState
from asyncpipe._util.backoff import Backoff, retry_after_in_error


@dataclass(frozen=True)
class Retry(HasIdentityState):
    """How `map` tries a failed element again: with pauses that double, each shortened at random by up to half.

    Args:
        retries: Further attempts after the first.
        on: The exception type, or a tuple of them, that is worth another attempt. A worker's death is a
            `WorkerError`, and an attempt that took too long a `TimeoutError`.
        backoff: Seconds before the first further attempt.
        max_backoff: The longest pause.
        when: Narrows `on`: a plain function that says of an error whether it is worth another attempt.
        delay: A plain function that gives the seconds for which an error pauses all of the stage's calls, or None for
            the usual pause of that element alone. By default those are the seconds of a `Retry-After` in the error's
            `headers` or `response.headers`. Neither `max_backoff` nor chance shortens them.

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
    when: Callable[[Any], object] | None = None
    delay: Callable[[Any], float | None] | None = None

    def __post_init__(self) -> None:
        checks.integer("retries", self.retries, 0)
        checks.exception_types("on", self.on if isinstance(self.on, tuple) else (self.on,))
        checks.seconds("backoff", self.backoff, zero=True)
        checks.seconds("max_backoff", self.max_backoff, zero=True)
        for name, fn in ("when", self.when), ("delay", self.delay):
            if fn is not None:
                checks.plain_function(name, fn, "error")

    def _identity_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


class Verdict(NamedTuple):
    """The immutable answer to one failure."""

    will_retry: bool = False
    pause: float = 0.0  # The seconds for which all the stage's calls must wait.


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

    def judge(self, index: int, error: BaseException | None) -> Verdict:
        """A call has failed with `error`. This raises whatever the user's `when` or `delay` does."""
        failures = self.failure_count(index) + 1
        self._failure_counts[index] = failures
        retry = self._retry
        if retry is None or not isinstance(error, retry.on) or (retry.when is not None and not retry.when(error)):
            return Verdict()
        backoff = Backoff(retry.backoff, retry.max_backoff)
        if retry.delay is None:
            asked = retry_after_in_error(error)
            own = backoff.pause(failures, at_least=asked)
        elif (seconds := retry.delay(error)) is None:
            asked = 0.0
            own = backoff.pause(failures)
        else:
            own = asked = checks.seconds("the result of delay", seconds, zero=True)
        if failures <= retry.retries:
            self.waiting[index] = asyncio.get_running_loop().call_later(own, self._end_pause, index)
        return Verdict(failures <= retry.retries, asked)

    def failure_count(self, index: int) -> int:
        return self._failure_counts.get(index, 0)

    def forget_all_but(self, unfinished: Container[int]) -> None:
        """Drop the counts of the calls that have finished, so that they do not pile up."""
        if self._failure_counts:
            self._failure_counts = {index: n for index, n in self._failure_counts.items() if index in unfinished}

    def close(self) -> None:
        self._resubmit = lambda index: None  # It refers to its owner.
        for timer in self.waiting.values():
            timer.cancel()

    def _end_pause(self, index: int) -> None:
        del self.waiting[index]
        self._resubmit(index)
