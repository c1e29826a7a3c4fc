"""One attempt at a time to read a served dataset: a request, and the messages of its reply."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from asyncpipe._codec import frames, wire
from asyncpipe._engine.context import Context
from asyncpipe._io.paths import redact, redact_message
from asyncpipe._util import backoff, extras
from asyncpipe.errors import CheckpointError, DataError, PipelineError

if TYPE_CHECKING:
    import aiohttp

IDLE_TIMEOUT = 6 * wire.HEARTBEAT
_LOOKS = 6  # in that time. A consumer that holds the loop for minutes costs the server only one.
_BUFFER_BYTES = 1 << 19
_PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_REFUSALS: dict[int, type[Exception]] = {
    400: ValueError,
    401: PermissionError,
    403: PermissionError,
    404: FileNotFoundError,
    409: CheckpointError,
    413: CheckpointError,
}


class Cut(Exception):
    """The attempt failed in a way that another may not. Its text holds no credentials."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Link:
    """The connection to a server. It raises `Cut` for what another attempt may mend, and no error holds the token."""

    def __init__(self, context: Context, url: str, token: str | None) -> None:
        self._aiohttp = extras.require("aiohttp", "read_remote")
        self._context, self._url = context, url
        self._headers = {"Accept-Encoding": "identity", **({"Authorization": f"Bearer {token}"} if token else {})}
        self._session: asyncio.Future[aiohttp.ClientSession] | None = None
        self._done = asyncio.Event()
        self._response: aiohttp.ClientResponse | None = None
        self._chunk = memoryview(b"")
        self._timer: asyncio.TimerHandle | None = None
        self._silences: int | None = None  # looks that the read under way has lasted
        self.answered = False  # whether any server has ever replied

    @property
    def is_open(self) -> bool:
        return self._response is not None

    async def open(self, query: Mapping[str, str | int], ticket: bytes | None) -> None:
        """Raises `Cut`, or the error for a refusal that will last."""
        if self._session is None:
            self._session = asyncio.get_running_loop().create_future()
            self._context.spawn(self._keep_session(self._session))
        session, method = await asyncio.shield(self._session), "GET" if ticket is None else "POST"
        try:
            async with asyncio.timeout(IDLE_TIMEOUT):
                self._response = response = await session.request(
                    method, self._url, params=query, data=ticket, headers=self._headers, allow_redirects=False
                )
                self.answered = True
                if response.status == 200 and response.content_type == wire.CONTENT_TYPE:
                    return self._look()
                text = await response.content.read(1000) if response.content_type == "text/plain" else b""
            error = self._refusal(response, text.decode(errors="replace").strip())
        except (self._aiohttp.ClientSSLError, ValueError) as mistake:
            error = ConnectionError(f"{redact(self._url)}: {self._cause(mistake)}")
        except (self._aiohttp.ClientError, OSError) as cut:
            error = Cut(self._cause(cut))
        self.drop()
        raise error  # outside the `except` block: aiohttp's errors hold the request's headers

    async def receive(self) -> wire.Data | wire.End:
        """The next message. Raises `Cut`, or `DataError` for one that is whole and makes no sense."""
        parser = frames.parse(wire.MAX_FRAME_BYTES)
        try:
            while True:
                for buffer in next(parser):
                    await self._fill(buffer)
        except StopIteration as done:
            parts = done.value
        except (self._aiohttp.ClientError, self._aiohttp.http.HttpProcessingError, OSError, DataError) as error:
            parts, cause = None, self._cause(error)
        if parts is None:
            raise Cut(cause)
        try:
            return wire.decode(parts, self._context.session.options.allow_pickle)
        except DataError as error:
            raise DataError(f"{redact(self._url)}: {error}") from None

    def drop(self) -> None:
        """End the attempt."""
        response, self._response, self._chunk = self._response, None, memoryview(b"")
        if self._timer is not None:
            self._timer.cancel()
        if response is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                response.close()

    def finish(self) -> None:
        """End the attempt, and make no other."""
        self.drop()
        self._done.set()

    async def _keep_session(self, ready: asyncio.Future[aiohttp.ClientSession]) -> None:
        # Closing a session has to be awaited, which a stage's `close` cannot do and its task can.
        async with self._aiohttp.ClientSession(
            connector=self._aiohttp.TCPConnector(force_close=True),
            timeout=self._aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            read_bufsize=_BUFFER_BYTES,
        ) as session:
            ready.set_result(session)
            await self._done.wait()

    async def _fill(self, buffer: memoryview) -> None:
        while buffer:
            if not self._chunk:
                self._chunk = memoryview(await self._read())
                if not self._chunk:
                    raise ConnectionResetError("the reply ended before the dataset did")
            count = min(len(buffer), len(self._chunk))
            buffer[:count] = self._chunk[:count]
            buffer, self._chunk = buffer[count:], self._chunk[count:]

    async def _read(self) -> bytes:
        assert self._response is not None
        self._silences = 0
        try:
            while True:  # `readany` would copy, to join what has arrived
                chunk, at_boundary = await self._response.content.readchunk()
                if chunk or not at_boundary:
                    return chunk
        finally:
            self._silences = None

    def _look(self) -> None:
        """Ends a read that has been idle for too long. This is cheaper than a timeout around each read."""
        if self._silences is not None and self._response is not None:
            self._silences += 1
            if self._silences > _LOOKS:
                self._response.content.set_exception(TimeoutError())
        self._timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT / _LOOKS, self._look)

    def _refusal(self, response: aiohttp.ClientResponse, text: str) -> Exception:
        status = response.status
        cause = self._scrubbed(f"the server answered {status} {response.reason}" + (f": {text}" if text else ""))
        if status in _PASSING_STATUSES:
            return Cut(cause, backoff.retry_after(response.headers))
        if status < 400:
            cause += ", but not with a dataset; the URL of one ends in /datasets/NAME, and is not redirected"
        return _REFUSALS.get(status, PipelineError)(f"{redact(self._url)}: {cause}")

    def _cause(self, error: Any) -> str:
        if isinstance(error, TimeoutError):
            return "the server went silent"
        if isinstance(error, self._aiohttp.ClientPayloadError):
            return "the reply ended before the dataset did"
        return self._scrubbed(str(error)[:300] or type(error).__name__)

    def _scrubbed(self, text: str) -> str:
        return redact_message(text, self._url, {"token": self._headers.get("Authorization")})
