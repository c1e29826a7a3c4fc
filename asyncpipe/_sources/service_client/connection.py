"""HTTP for `read_remote`: one request at a time, the messages of its reply, and which failures are worth a retry."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING

from asyncpipe._codec import frames, wire
from asyncpipe._engine.context import Context
from asyncpipe._io.paths import redact, redact_message
from asyncpipe._util import extras
from asyncpipe._util.backoff import Backoff, retry_after
from asyncpipe.errors import CheckpointError, DataError, PipelineError

if TYPE_CHECKING:
    import aiohttp

_IDLE_CHECKS = 6  # In each `idle_timeout`.
_READ_BUFFER_BYTES = 1 << 19
_MAX_REFUSAL_BYTES = 1000
_MAX_CAUSE_LENGTH = 300
_ENDED_EARLY = "the reply ended before the dataset did"
_TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_ERROR_FOR_STATUS: dict[int, type[Exception]] = {
    HTTPStatus.BAD_REQUEST: ValueError,
    HTTPStatus.UNAUTHORIZED: PermissionError,
    HTTPStatus.FORBIDDEN: PermissionError,
    HTTPStatus.NOT_FOUND: FileNotFoundError,
    HTTPStatus.CONFLICT: CheckpointError,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: CheckpointError,
}


@dataclass
class Timing:
    """The waits of a client, in seconds. Any thread reads the one instance, `TIMING`; only tests change it."""

    backoff: Backoff  # Between attempts to connect.
    idle_timeout: float  # A server that has sent nothing for so long, not even a heartbeat, is taken to be gone.
    first_contact: float  # An address that has never answered is probably mistyped, so it is tried only so long.


TIMING = Timing(backoff=Backoff(first=0.02, longest=1.0), idle_timeout=6 * wire.HEARTBEAT, first_contact=5.0)


class TransientError(Exception):
    """A request has failed in a way that the next may not. The stage catches it, so users never see it."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after  # The seconds that the server asked us to wait.


class _Contact:
    """Whether the server has ever answered. A stage's group shares it on the loop, so a `repeat`'s rounds all know."""

    def __init__(self) -> None:
        self.answered = False


class Connection:
    """A stage's connection to its server, which can be dropped and opened again. It is used on the pipeline's loop.

    aiohttp's exceptions hold the request's headers, and so the access token. None of them is therefore raised from
    here, not even as another's context, and their texts are redacted.
    """

    def __init__(self, context: Context, url: str, access_token: str | None) -> None:
        self._aiohttp = extras.require("aiohttp", "read_remote")
        self._context = context
        self._url = url
        self._headers = {"Accept-Encoding": "identity"}
        if access_token is not None:
            self._headers["Authorization"] = f"Bearer {access_token}"
        self._contact = context.shared(_Contact)
        self._session: asyncio.Future[aiohttp.ClientSession] | None = None
        self._finished = asyncio.Event()
        self._reply: _Reply | None = None

    @property
    def is_open(self) -> bool:
        return self._reply is not None

    @property
    def has_had_answer(self) -> bool:
        """Whether any request of the stage's group has been answered, if only with a refusal."""
        return self._contact.answered

    async def open(self, query: Mapping[str, str | int], resume_token: bytes | None) -> None:
        """Ask for a stream. Raises `TransientError`, or the user's error for a failure that a retry would not mend."""
        session = await self._get_session()
        method = "GET" if resume_token is None else "POST"
        response = None
        try:
            async with asyncio.timeout(TIMING.idle_timeout):
                response = await session.request(
                    method, self._url, params=query, data=resume_token, headers=self._headers, allow_redirects=False
                )
                self._contact.answered = True
                if response.status == HTTPStatus.OK and response.content_type == wire.CONTENT_TYPE:
                    self._reply = _Reply(response)
                    return
                error = await self._refusal(response)
        except (self._aiohttp.ClientSSLError, ValueError) as permanent:
            error = ConnectionError(f"{redact(self._url)}: {self._describe(permanent)}")
        except (self._aiohttp.ClientError, OSError) as transient:
            error = TransientError(self._describe(transient))
        finally:
            if response is not None and self._reply is None:
                _close(response)
        raise error

    async def receive(self) -> wire.Data | wire.End:
        """The next message. Raises `TransientError`, or `DataError` for a frame that is intact but holds no message."""
        assert self._reply is not None
        try:
            parts = await self._reply.read_frame()
        except (self._aiohttp.ClientError, self._aiohttp.http.HttpProcessingError, OSError, DataError) as error:
            cause = self._describe(error)
        else:
            return self._decode(parts)
        raise TransientError(cause)

    def drop(self) -> None:
        """Abandon the reply, if one is open. It also works after the loop has closed."""
        reply = self._reply
        self._reply = None
        if reply is not None:
            reply.close()

    def finish(self) -> None:
        """Drop the connection for good, and so free the session before the stage closes."""
        self.drop()
        self._finished.set()

    async def _get_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = asyncio.get_running_loop().create_future()
            self._context.spawn(self._hold_session(self._session))
        return await asyncio.shield(self._session)

    async def _hold_session(self, ready: asyncio.Future[aiohttp.ClientSession]) -> None:
        """Closing a session must be awaited. A stage's `close` cannot do that, but its task can once cancelled."""
        async with self._aiohttp.ClientSession(
            connector=self._aiohttp.TCPConnector(force_close=True),
            timeout=self._aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
        ) as session:
            ready.set_result(session)
            await self._finished.wait()

    def _decode(self, parts: list[memoryview]) -> wire.Data | wire.End:
        try:
            return wire.decode(parts, self._context.session.options.allow_pickle)
        except DataError as error:
            raise DataError(f"{redact(self._url)}: {error}") from None

    async def _refusal(self, response: aiohttp.ClientResponse) -> Exception:
        """The error for a response that is not a stream."""
        status = response.status
        cause = f"the server answered {status} {response.reason}"
        if response.content_type == "text/plain":
            body = await response.content.read(_MAX_REFUSAL_BYTES)
            if text := body.decode(errors="replace").strip():
                cause += f": {text}"
        cause = self._redacted(cause)
        if status in _TRANSIENT_STATUSES:
            return TransientError(cause, retry_after(response.headers))
        if status < HTTPStatus.BAD_REQUEST:
            cause += ", but not with a dataset; the URL of one ends in /datasets/NAME, and is not redirected"
        return _ERROR_FOR_STATUS.get(status, PipelineError)(f"{redact(self._url)}: {cause}")

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return "the server went silent"
        if isinstance(error, self._aiohttp.ClientPayloadError):
            return _ENDED_EARLY
        return self._redacted(str(error)[:_MAX_CAUSE_LENGTH] or type(error).__name__)

    def _redacted(self, text: str) -> str:
        return redact_message(text, self._url, {"token": self._headers.get("Authorization")})


class _Reply:
    """The body of one response, read frame by frame on the pipeline's loop.

    A read that gets no byte for `idle_timeout` raises `TimeoutError`. One periodic timer sees to that, which is cheaper
    than a timeout around each read. It counts its own checks and not seconds, so a consumer that holds the loop for
    minutes counts as one check against the server. Time between reads does not count at all.
    """

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self._unused = memoryview(b"")  # The rest of the last chunk.
        self._idle_checks: int | None = None  # How many the read under way has lasted, or None between reads.
        self._timer = self._schedule_idle_check()

    async def read_frame(self) -> list[memoryview]:
        """The parts of the next frame. Raises `FrameError`, `OSError` or one of aiohttp's errors."""
        parser = frames.parse(wire.MAX_FRAME_BYTES)
        try:
            while True:
                for buffer in next(parser):
                    await self._fill(buffer)
        except StopIteration as done:
            parts: list[memoryview] = done.value
            return parts

    def close(self) -> None:
        self._timer.cancel()
        _close(self._response)

    async def _fill(self, buffer: memoryview) -> None:
        while buffer:
            if not self._unused:
                self._unused = memoryview(await self._read_chunk())
            count = min(len(buffer), len(self._unused))
            buffer[:count] = self._unused[:count]
            buffer = buffer[count:]
            self._unused = self._unused[count:]

    async def _read_chunk(self) -> bytes:
        self._idle_checks = 0
        try:
            while True:
                # `readany` would be simpler, but it copies all that has arrived in order to join it.
                chunk, ends_http_chunk = await self._response.content.readchunk()
                if chunk:
                    return chunk
                if not ends_http_chunk:
                    raise ConnectionResetError(_ENDED_EARLY)
        finally:
            self._idle_checks = None

    def _schedule_idle_check(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(TIMING.idle_timeout / _IDLE_CHECKS, self._check_idle)

    def _check_idle(self) -> None:
        if self._idle_checks is not None:
            self._idle_checks += 1
            if self._idle_checks > _IDLE_CHECKS:
                self._response.content.set_exception(TimeoutError())
        self._timer = self._schedule_idle_check()


def _close(response: aiohttp.ClientResponse) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        response.close()
