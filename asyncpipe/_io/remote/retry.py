"""Which remote failures are tried again, how long to wait, and what is raised in the end."""

import errno
import random
from collections.abc import Mapping
from typing import Any

from asyncpipe._io.names import scrubbed, shown
from asyncpipe._util import backoff
from asyncpipe.errors import DataError, PipelineError

_OWN_OPTIONS = {"idle_timeout": 30.0, "max_retries": 6}
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ASKED_PAUSE = 0.1, 10.0, 120.0
_PASSING_STATUSES = {202, 408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}  # 202 says: not yet
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_jitter = random.Random()  # the global generator is the user's


class Refused(Exception):
    """A reply that is not the file."""

    def __init__(self, status: int, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(f"the server answered {status} {reason}".strip())
        self.status = status
        self.retry_after = retry_after


def is_the_file(status: int) -> bool:
    """Other statuses below 300 stand for a bot challenge, a login page, or a file that is not ready."""
    return status in (200, 206)


def filesystem_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in _OWN_OPTIONS}


def changed(url: str, offset: int) -> DataError:
    return DataError(
        f"{shown(url)}, byte {offset}: the object changed while it was being read; read it again once it is stable"
    )


class Attempts:
    """Counts the failures in a row of one operation on one URL."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = url
        self._options = options
        self._failures = 0
        settings = {**_OWN_OPTIONS, **options}
        self._max_retries: int = settings["max_retries"]
        self.idle_timeout: float | None = settings["idle_timeout"]

    def progressed(self) -> None:
        self._failures = 0

    def pause_after(self, error: Exception) -> float | None:
        """The seconds to wait before another attempt, or `None` to give up."""
        self._failures += 1
        if self._failures > self._max_retries or not _may_pass(error):
            return None
        pause: float = min(_FIRST_PAUSE * 2 ** min(self._failures - 1, 20), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
        asked = error.retry_after if isinstance(error, Refused) else backoff.retry_after_in_error(error)
        return max(pause, min(asked, _LONGEST_ASKED_PAUSE))

    def final(self, error: Exception, offset: int | None = None) -> Exception:
        """What to raise, outside any `except` block: a library's own error may hold the URL and the headers."""
        if isinstance(error, PipelineError | ImportError):
            return error
        name = shown(self._url)
        status = error.status if isinstance(error, Refused) else None
        if status in (404, 410) or isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such file", name)
        cause = scrubbed(str(error) if status else f"{type(error).__name__}: {error}", self._url, self._options)
        if status in (401, 403) or isinstance(error, PermissionError):
            return PermissionError(f"{name}: {cause}; check the credentials in storage_options")
        place = name if offset is None else f"{name}, byte {offset}"
        if not _may_pass(error):
            return OSError(f"{place}: {cause}")
        gave_up = f"gave up after {self._failures} attempts in a row"
        if isinstance(error, TimeoutError):
            return TimeoutError(
                f"{place}: the server went silent; {gave_up}. To wait longer, raise 'idle_timeout' in storage_options"
            )
        return ConnectionError(f"{place}: {cause}; {gave_up}. To try longer, raise 'max_retries' in storage_options")


def _may_pass(error: Exception) -> bool:
    if isinstance(error, Refused):
        return error.status in _PASSING_STATUSES
    # Libraries have their own classes for a broken connection, so what cannot pass is the shorter list. A failed
    # certificate check is a ValueError.
    mistakes = (PipelineError, ImportError, ValueError, TypeError, LookupError, AttributeError, NotImplementedError)
    return not isinstance(error, _LASTING + mistakes)
