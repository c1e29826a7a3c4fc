"""When, and how soon, a failed call is tried again."""

import random
from dataclasses import KW_ONLY, dataclass

from asyncpipe import _checks as checks

_jitter = random.SystemRandom()  # leaves the user's global generator alone, and differs between ranks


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


def pause_before_retry(retry: Retry, failures: int, error: BaseException | None) -> float | None:
    """Seconds to wait after an element's `failures`-th failure, or None to give up."""
    if failures > retry.retries or not isinstance(error, retry.on):
        return None
    return min(retry.backoff * 2.0 ** min(failures - 1, 64), retry.max_backoff) * _jitter.uniform(0.5, 1)
