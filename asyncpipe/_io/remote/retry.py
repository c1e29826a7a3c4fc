"""Which failures of remote storage are retried, how long to wait in between, and what is raised in the end."""

import dataclasses
import errno
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from asyncpipe._io.paths import redact, redact_message
from asyncpipe._util.backoff import Backoff, retry_after_in_error
from asyncpipe.errors import DataError, PipelineError

# The storage options that are asyncpipe's own, with their defaults. All others go to the filesystem.
_OWN_OPTIONS = {"idle_timeout": 30.0, "max_retries": 6}

# 202 means that the file is not ready yet. 520 to 524 are Cloudflare's, for trouble with the server behind it.
_TRANSIENT_STATUSES = {202, 408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}
# Every library has its own classes for a broken connection, so it is easier to list the errors that are permanent.
_PERMANENT_ERRORS = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    PipelineError,
    ImportError,
    ValueError,  # A failed check of a certificate is one too.
    TypeError,
    LookupError,
    AttributeError,
    NotImplementedError,
)


@dataclasses.dataclass
class Timing:
    """The waits of remote storage, in seconds. Any thread reads the one instance, `TIMING`; only tests change it."""

    backoff: Backoff
    max_retry_after: float  # A longer wait that a server asks for is cut to this.
    client_linger: float  # An unused client stays open this long, so that the next pass can reuse its connections.


TIMING = Timing(backoff=Backoff(first=0.1, longest=10.0), max_retry_after=120.0, client_linger=0.5)


class StatusError(Exception):
    """A response whose status says that its body is not the file. Users get `Attempts.final_error` in its place."""

    def __init__(self, status: int, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(f"the server answered {status} {reason}".strip())
        self.status = status
        self.retry_after = retry_after

    @property
    def is_not_found(self) -> bool:
        return self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)


def is_file_status(status: int) -> bool:
    """Whether the body is the file. Other 2xx statuses come with a bot challenge, a login page or "not ready"."""
    return status in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT)


def filesystem_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The storage options without asyncpipe's own."""
    return {key: value for key, value in options.items() if key not in _OWN_OPTIONS}


def object_changed_error(url: str, offset: int) -> DataError:
    return DataError(
        f"{redact(url)}, byte {offset}: the object changed while it was being read; read it again once it is stable"
    )


class Attempts:
    """The retry policy of one operation on one URL. It belongs to the thread or task that runs the operation.

    It counts only failures in a row, so a download may break any number of times as long as it makes progress.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = url
        self._options = options
        self._failures = 0
        settings = {**_OWN_OPTIONS, **options}
        self._max_retries: int = settings["max_retries"]
        self.idle_timeout: float | None = settings["idle_timeout"]

    def record_progress(self) -> None:
        self._failures = 0

    def pause_after(self, error: Exception) -> float | None:
        """Count a failure. Returns the seconds to wait before the next attempt, or None to give up."""
        self._failures += 1
        if self._failures > self._max_retries or not _is_transient(error):
            return None
        retry_after = error.retry_after if isinstance(error, StatusError) else retry_after_in_error(error)
        return TIMING.backoff.pause(self._failures, at_least=min(retry_after, TIMING.max_retry_after))

    def final_error(self, error: Exception, offset: int | None = None) -> Exception:
        """The error for the user after giving up on `error`, with no credentials in it.

        Raise it outside any `except` block. Otherwise `error`, which may hold the URL and headers, becomes its context.
        """
        if isinstance(error, PipelineError | ImportError):
            return error
        name = redact(self._url)
        if isinstance(error, FileNotFoundError) or (isinstance(error, StatusError) and error.is_not_found):
            return FileNotFoundError(errno.ENOENT, "No such file", name)
        status = error.status if isinstance(error, StatusError) else None
        message = str(error) if status else f"{type(error).__name__}: {error}"
        cause = redact_message(message, self._url, self._options)
        if isinstance(error, PermissionError) or status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return PermissionError(f"{name}: {cause}; check the credentials in storage_options")
        where = name if offset is None else f"{name}, byte {offset}"
        if not _is_transient(error):
            return OSError(f"{where}: {cause}")
        gave_up = f"gave up after {self._failures} attempts in a row"
        if isinstance(error, TimeoutError):
            return TimeoutError(
                f"{where}: the server went silent; {gave_up}. To wait longer, raise 'idle_timeout' in storage_options"
            )
        return ConnectionError(f"{where}: {cause}; {gave_up}. To try longer, raise 'max_retries' in storage_options")


def _is_transient(error: Exception) -> bool:
    if isinstance(error, StatusError):
        return error.status in _TRANSIENT_STATUSES
    return not isinstance(error, _PERMANENT_ERRORS)
