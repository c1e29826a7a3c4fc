"""How long to wait before another attempt: exponential back-off, and the wait that a server asks for."""

import contextlib
import datetime
import math
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# A float overflows after about 1,000 doublings, and any useful pause has reached its cap long before 64.
_MAX_DOUBLINGS = 64
# Libraries wrap each other's errors, so the one that carries the response may be a few causes down.
_MAX_CAUSES = 4
_STATUS_NAMES = ("status", "status_code")
_TOO_MANY_REQUESTS = 429


class Backoff(NamedTuple):
    """Pauses that double from `first` seconds up to `longest`. Immutable, so any thread may use it.

    Each pause is shortened at random by up to half, so that clients that failed together do not retry together.

    >>> backoff = Backoff(first=1.0, longest=10.0)
    >>> 2.0 <= backoff.pause(3) <= 4.0, 5.0 <= backoff.pause(9999) <= 10.0, backoff.pause(1, at_least=60.0)
    (True, True, 60.0)
    """

    first: float
    longest: float

    def pause(self, failures: int, *, at_least: float = 0.0) -> float:
        """The seconds to wait after `failures` failures in a row, counted from 1.

        `at_least` is the wait that the server asked for. Neither the cap nor the jitter shortens it.
        """
        from random import SystemRandom  # Imported late, because it is slow to import.

        # The system's generator leaves the user's global one alone, and differs between processes that were forked.
        jitter = SystemRandom().uniform(0.5, 1)
        doubled = self.first * 2.0 ** min(failures - 1, _MAX_DOUBLINGS)
        return max(min(doubled, self.longest) * jitter, at_least)


def retry_after(headers: object) -> float:
    """The seconds that a `Retry-After` header asks for, as a number or a date; 0 if it is missing or unreadable.

    `headers` is any library's collection of headers, or None.

    >>> retry_after({"retry-after": "7"}), retry_after({"Retry-After": "soon"}), retry_after(None)
    (7.0, 0.0, 0.0)
    """
    pairs = headers.items() if hasattr(headers, "items") else ()
    value = next((_text(value) for name, value in pairs if _text(name).lower() == "retry-after"), None)
    if value is None:
        return 0.0
    with contextlib.suppress(ValueError):
        seconds = float(value)
        return max(0.0, seconds) if math.isfinite(seconds) else 0.0

    import email.utils  # Imported late, because it would slow down `import asyncpipe`.

    with contextlib.suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(value)
        return max(0.0, date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() - time.time())
    return 0.0


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def retry_after_in_error(error: BaseException | None) -> float:
    """`retry_after` for the response that `error`, or one of its causes, carries; 0 if there is none."""
    for cause in _causes(error):
        if seconds := max(map(retry_after, _header_collections(cause))):
            return seconds
    return 0.0


def _header_collections(error: BaseException) -> list[object]:
    """Whatever `error` has in the attributes where HTTP libraries keep a response's headers."""
    response = getattr(error, "response", None)
    found: list[object] = [
        getattr(error, "headers", None),  # aiohttp
        getattr(response, "headers", None),  # httpx, requests and Azure
    ]
    if isinstance(response, Mapping):  # botocore
        found.append(response.get("ResponseMetadata", {}).get("HTTPHeaders"))
    return found


def is_too_many_requests(error: BaseException | None) -> bool:
    """Whether `error`, or one of its causes, has the status 429, or has none and asks for a wait."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        found = [getattr(holder, name, None) for holder in (cause, response) for name in _STATUS_NAMES]
        if isinstance(response, Mapping):  # botocore
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        if statuses := [status for status in found if isinstance(status, int)]:
            return _TOO_MANY_REQUESTS in statuses
    return retry_after_in_error(error) > 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
