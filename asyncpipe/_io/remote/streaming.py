"""The store for HTTP and S3, which reads each file with one long request, and resumes it if it breaks.

A file's bytes pass through three objects:

    `_Transfer` (a task on the I/O loop) -> `_ReadAheadQueue` -> `Download` (the worker thread that reads)
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import glob
import re
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import unquote

import xxhash
from fsspec.asyn import get_loop

from asyncpipe._io.byte_reader import CancelToken, ReadCancelled
from asyncpipe._io.paths import File, Listings, Tree
from asyncpipe._io.remote.client import Client, ClientOwner, Response, borrow_client, run_on_io_loop
from asyncpipe._io.remote.retry import Attempts, StatusError, object_changed_error

T = TypeVar("T")
_BorrowClient = Callable[[], contextlib.AbstractAsyncContextManager[Client]]

_READ_AHEAD_BYTES = 2 << 20  # For each open file: enough to keep a connection busy while a block is parsed.
_MAX_CONCURRENT_REQUESTS = 64  # For listings and look-ups, which are small, so latency is what limits them.
_PERCENT_ESCAPES = re.compile(r"(%[0-9A-Fa-f]{2})+")


class StreamingStore(Tree):
    """A `RemoteStore` over a `Client`, and its own `Tree`.

    Its methods block the calling worker thread while their requests run concurrently on the I/O loop.
    """

    def __init__(
        self, client_type: type[Client], owner: ClientOwner, options: Mapping[str, Any], cancel_token: CancelToken
    ) -> None:
        super().__init__(cancel_token)
        self._borrow_client = partial(borrow_client, client_type, options, owner)
        self._uses_percent_escapes = client_type.uses_percent_escapes
        self._options = options

    def open(self, url: str) -> "Download":
        return Download(url, self._borrow_client, self._options, self.cancel_token)

    def tree(self, url: str) -> Tree:
        return self

    def look_up(self, urls: Sequence[str]) -> list[File | None]:
        def request(client: Client, url: str, timeout: float | None) -> Awaitable[File | None]:
            return asyncio.wait_for(client.look_up(url), timeout)

        return self._request_each(urls, request)

    def list_folders(self, folders: Sequence[str], prefix: str, *, recursive: bool) -> Listings:
        def request(client: Client, folder: str, timeout: float | None) -> Awaitable[Listings]:
            return client.list_folder(folder, prefix, recursive=recursive, timeout=timeout)

        results = self._request_each(folders, request)
        return {folder: entries for listings in results for folder, entries in listings.items()}

    def unescape(self, name: str) -> str:
        return unquote(name) if self._uses_percent_escapes else name

    def matcher(self, pattern: str) -> Callable[[str], object]:
        # A bracket or a star that is written as a percent escape is literal.
        unescaped = _PERCENT_ESCAPES.sub(lambda escapes: glob.escape(self.unescape(escapes[0])), pattern)
        return super().matcher(unescaped)

    def _request_each(
        self, urls: Sequence[str], request: Callable[[Client, str, float | None], Awaitable[T]]
    ) -> list[T]:
        """The result of `request` for each URL, each with retries of its own. The first to give up stops them all."""
        results: dict[str, T] = {}
        errors: list[Exception] = []
        remaining = iter(urls)  # The workers share this iterator, so each URL goes to one of them.

        async def worker() -> None:
            for url in remaining:
                attempts = Attempts(url, self._options)
                while url not in results and not errors:
                    try:
                        async with self._borrow_client() as client:
                            results[url] = await request(client, url, attempts.idle_timeout)
                    except Exception as error:
                        pause = attempts.pause_after(error)
                        if pause is None:
                            errors.append(attempts.final_error(error))
                        else:
                            await asyncio.sleep(pause)

        async def run_workers() -> None:
            await asyncio.gather(*(worker() for _ in range(min(len(urls), _MAX_CONCURRENT_REQUESTS))))

        future = run_on_io_loop(run_workers())
        try:
            with self.cancel_token.on_cancel(future.cancel):
                future.result()
        except concurrent.futures.CancelledError:
            raise ReadCancelled from None
        if errors:
            raise errors[0]
        return [results[url] for url in urls]


class _ObjectMetadata:
    """What the first response said about an object, which every later response must agree with.

    The I/O loop writes it once, and sets `is_known` last. The reading thread may then read it without a lock.
    """

    def __init__(self) -> None:
        self.is_known = False
        self.size: int | None = None
        self.content_encoding = ""
        self._version: str | None = None

    def accept(self, response: Response) -> bool:
        """Record `response` if it is the first. Returns False if it shows that the object has changed."""
        if not self.is_known:
            self.size = response.size
            self.content_encoding = response.content_encoding
            self._version = response.version
            self.is_known = True
        # Under another encoding, offsets count other bytes. Where both sizes are known, comparing them shows that.
        if None in (self.size, response.size) and self.content_encoding != response.content_encoding:
            return False
        return _may_be_equal(self.size, response.size) and _may_be_equal(self._version, response.version)


def _may_be_equal(old: object, new: object) -> bool:
    return old is None or new is None or old == new


class _ReadAheadQueue:
    """The bytes that one transfer has received and the reading thread has not yet taken.

    `put` runs on the I/O loop, `wait` and `take` on the reading thread, and `end` on any; one condition guards them.
    It holds at most `_READ_AHEAD_BYTES` and one piece, so a consumer that pauses makes the download pause too.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._pieces: collections.deque[bytes] = collections.deque()
        self._size = 0
        self._has_room = asyncio.Event()
        self._has_ended = False
        self.error: Exception | None = None  # What ended the transfer. It is due after the queued bytes.

    def has_data(self) -> bool:
        return self._size > 0

    async def put(self, piece: bytes) -> None:
        """Add `piece`, and then wait while the queue is full. An empty piece only wakes the reading thread."""
        with self._condition:
            if piece:
                self._pieces.append(piece)
                self._size += len(piece)
            is_full = self._size >= _READ_AHEAD_BYTES
            self._has_room.clear()
            self._condition.notify()
        if is_full:
            await self._has_room.wait()

    def end(self, error: Exception | None = None) -> None:
        with self._condition:
            self._has_ended = True
            self.error = error
            self._condition.notify()

    def wait(self, is_ready: Callable[[], bool]) -> None:
        """Block until `is_ready()`, or until the queue has ended."""
        with self._condition:
            self._condition.wait_for(lambda: self._has_ended or is_ready())

    def take(self, count: int) -> bytes:
        """Remove and return up to `count` bytes, without waiting for any."""
        taken = []
        with self._condition:
            was_full = self._size >= _READ_AHEAD_BYTES
            while self._pieces and count:
                piece = self._pieces.popleft()
                if len(piece) > count:
                    self._pieces.appendleft(piece[count:])
                    piece = piece[:count]
                taken.append(piece)
                count -= len(piece)
                self._size -= len(piece)
            if was_full and self._size < _READ_AHEAD_BYTES:
                get_loop().call_soon_threadsafe(self._has_room.set)
        return b"".join(taken)


class _Transfer:
    """Fetches an object from an offset to its end into a queue, as one task on the I/O loop.

    After a transient failure it asks again from the first byte that it lacks. Each byte is queued once and in order,
    and an object that is seen to have changed between requests is a `DataError`.
    """

    def __init__(
        self, url: str, offset: int, metadata: _ObjectMetadata, attempts: Attempts, queue: _ReadAheadQueue
    ) -> None:
        self._url = url
        self._offset = offset  # The offset of the next byte to queue.
        self._metadata = metadata
        self._attempts = attempts
        self._queue = queue
        # A server that ignores ranges sends the start of the object again. Comparing that with a checksum of what was
        # queued reveals a change even if the server gives no version. It works only for a transfer that began at 0.
        self._checksum = xxhash.xxh3_64() if offset == 0 else None

    async def run(self, borrow: _BorrowClient) -> None:
        """Fetch the object, and end the queue, with the error for the user if that failed."""
        try:
            async with borrow() as client:
                await self._fetch_with_retries(client)
        except Exception as error:
            final_error = self._attempts.final_error(error, self._offset)
            final_error.__context__ = None  # A library's error may hold credentials.
            self._queue.end(final_error)
        else:
            self._queue.end()

    async def _fetch_with_retries(self, client: Client) -> None:
        while True:
            try:
                response = await self._request(client)
                try:
                    if not self._metadata.accept(response):
                        raise object_changed_error(self._url, self._offset)
                    await self._queue.put(b"")  # The reading thread may be waiting only for the metadata.
                    if await self._receive(response):
                        return
                finally:
                    response.close()
            except Exception as error:
                if self._metadata.is_known and isinstance(error, StatusError) and error.is_not_found:
                    raise object_changed_error(self._url, self._offset) from None
                pause = self._attempts.pause_after(error)
                if pause is None:
                    raise
                await asyncio.sleep(pause)

    async def _request(self, client: Client) -> Response:
        async with asyncio.timeout(self._attempts.idle_timeout):
            try:
                return await client.get(self._url, self._offset)
            except StatusError as error:
                if error.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise
            # The offset is at the object's end or past it. The headers of the whole object tell which.
            return await client.get(self._url, 0)

    async def _receive(self, response: Response) -> bool:
        """Queue a response's new bytes. Returns True at the object's end, and False if another request must follow."""
        size = response.size if self._metadata.size is None else self._metadata.size
        if size is not None and self._offset >= size:
            return True
        if response.start > self._offset:
            raise ValueError(f"the server answered a request for byte {self._offset} from byte {response.start}")
        offset_before = self._offset
        body_end = await self._queue_body(response)
        made_progress = self._offset > offset_before
        if size is None:
            if body_end < self._offset:  # The object is now shorter than what has been read of it.
                raise object_changed_error(self._url, self._offset)
            # An uncertain end is confirmed by a further request that brings nothing new.
            return response.end_is_certain or not made_progress
        if not made_progress:
            raise ConnectionError(f"the reply ended at byte {body_end} of {size}")
        return self._offset >= size

    async def _queue_body(self, response: Response) -> int:
        """Read the body, and queue what lies beyond the current offset. Returns the offset at which the body ended."""
        position = response.start
        resent_checksum = xxhash.xxh3_64()
        while True:
            # Only the wait for the server is timed, and not the wait for room in the queue.
            async with asyncio.timeout(self._attempts.idle_timeout):
                piece = await response.read()
            if not piece:
                return position
            overlap = self._offset - position
            position += len(piece)
            if overlap > 0:
                resent_checksum.update(piece[:overlap])
                all_resent = response.start == 0 and position >= self._offset
                if all_resent and self._checksum is not None and self._checksum.digest() != resent_checksum.digest():
                    raise object_changed_error(self._url, self._offset)
                piece = piece[overlap:]
            if piece:
                if self._checksum is not None:
                    self._checksum.update(piece)
                self._offset = position
                self._attempts.record_progress()
                await self._queue.put(piece)


class Download:
    """An `OpenFile` for an HTTP or S3 object. One worker thread at a time uses it.

    It starts a transfer only when it needs bytes or metadata, so a seek straight after opening costs no request. At
    most one transfer runs at a time, and the first byte in its queue is the one at the current offset.
    """

    def __init__(self, url: str, borrow: _BorrowClient, options: Mapping[str, Any], cancel_token: CancelToken) -> None:
        self._url = url
        self._borrow = borrow
        self._options = options
        self._cancel_token = cancel_token
        self._metadata = _ObjectMetadata()
        self._offset = 0
        self._queue: _ReadAheadQueue | None = None
        self._transfer: concurrent.futures.Future[None] | None = None

    def size(self) -> int | None:
        return self._wait_for_metadata().size

    def content_encoding(self) -> str:
        return self._wait_for_metadata().content_encoding

    def read(self, count: int) -> bytes:
        if self._metadata.size is not None and self._offset >= self._metadata.size:
            return b""
        queue = self._ensure_transfer()
        self._wait(queue, queue.has_data)
        data = queue.take(count)
        self._offset += len(data)
        return data

    def seek(self, offset: int) -> None:
        # A short way forward, reading on is cheaper than a new request.
        if self._queue is not None and 0 <= offset - self._offset <= _READ_AHEAD_BYTES:
            while self._offset < offset:
                if not self.read(offset - self._offset):
                    break
        else:
            self.close()
        self._offset = offset

    def close(self) -> None:
        """Cancel the transfer. A later read starts another."""
        if self._transfer is not None:
            self._transfer.cancel()
        self._transfer = None
        self._queue = None

    def _ensure_transfer(self) -> _ReadAheadQueue:
        """Start a transfer from the current offset unless there is one, and return its queue."""
        if self._queue is None:
            self._queue = _ReadAheadQueue()
            attempts = Attempts(self._url, self._options)
            transfer = _Transfer(self._url, self._offset, self._metadata, attempts, self._queue)
            self._transfer = run_on_io_loop(transfer.run(self._borrow))
        return self._queue

    def _wait_for_metadata(self) -> _ObjectMetadata:
        if not self._metadata.is_known:
            self._wait(self._ensure_transfer(), lambda: self._metadata.is_known)
        return self._metadata

    def _wait(self, queue: _ReadAheadQueue, is_ready: Callable[[], bool]) -> None:
        """Block until `is_ready()` or the object's end. Raises if the transfer failed first, or on cancellation."""
        with self._cancel_token.on_cancel(queue.end):
            queue.wait(is_ready)
        self._cancel_token.check()
        if queue.error is not None and not is_ready():
            raise queue.error
