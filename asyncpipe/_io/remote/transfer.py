"""Fetching bytes of one HTTP or S3 object in the background, through any number of broken connections.

The bytes pass through three objects:

    `_Request` (a task on the I/O loop) -> `_ReadAheadQueue` -> `Transfer` (the worker thread that reads)
"""

import asyncio
import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

import xxhash
from fsspec.asyn import get_loop

from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.paths import File
from asyncpipe._io.remote.client import Client, Response, run_on_io_loop
from asyncpipe._io.remote.retry import Attempts, StatusError, object_changed_error

BorrowClient = Callable[[], contextlib.AbstractAsyncContextManager[Client]]

_MAX_CONNECTIONS = 16  # For each open object.


class ObjectMetadata:
    """What the first response said about an object, which every later response must agree with.

    The I/O loop writes it once, and sets `is_known` last. The reading thread may then read it without a lock.
    `ignores_ranges` is set by any response that shows it, before its bytes are queued.
    """

    def __init__(self, expected: File | None = None) -> None:
        """`expected` is what a listing has said of the object, which even the first response must agree with."""
        self.is_known = False
        self.size: int | None = None
        self.content_encoding = ""
        self.ignores_ranges = False
        self._version: str | None = None
        self._expected = expected or File("")

    def accept(self, response: Response) -> bool:
        """Record `response` if it is the first. Returns False if it shows that the object has changed."""
        expected = self._expected
        if not (_may_be_equal(expected.size, response.size) and _may_be_equal(expected.version, response.version)):
            return False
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
    It holds at most `capacity` bytes and one piece, so a consumer that pauses makes the download pause too.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._condition = threading.Condition()
        self._pieces: collections.deque[bytes] = collections.deque()
        self._size = 0
        self._has_room = asyncio.Event()
        self._has_ended = False
        self._wanted = 0  # The reading thread is not woken for fewer bytes.
        self.error: Exception | None = None  # What ended the transfer. It is due after the queued bytes.

    def has_data(self) -> bool:
        return self._size > 0

    def want(self, count: int) -> None:
        self._wanted = min(count, self._capacity)

    def has_wanted(self) -> bool:
        return self._size >= self._wanted

    async def put(self, piece: bytes) -> None:
        """Add `piece`, and then wait while the queue is full. An empty piece only wakes the reading thread."""
        with self._condition:
            if piece:
                self._pieces.append(piece)
                self._size += len(piece)
            is_full = self._size >= self._capacity
            self._has_room.clear()
            if self.has_wanted():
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
            was_full = self._size >= self._capacity
            while self._pieces and count:
                piece = self._pieces.popleft()
                if len(piece) > count:
                    self._pieces.appendleft(piece[count:])
                    piece = piece[:count]
                taken.append(piece)
                count -= len(piece)
                self._size -= len(piece)
            if was_full and self._size < self._capacity:
                get_loop().call_soon_threadsafe(self._has_room.set)
        return b"".join(taken)


class _Request:
    """Fetches an object from an offset up to `stop`, or to its end, into a queue, as one task on the I/O loop.

    After a transient failure it asks again from the first byte that it lacks. Each byte is queued once and in order,
    and an object that is seen to have changed between requests is a `DataError`.
    """

    def __init__(self, remote: "RemoteObject", offset: int, stop: int | None, queue: _ReadAheadQueue) -> None:
        self._remote = remote
        self._url = remote.url
        self._offset = offset  # The offset of the next byte to queue.
        self._stop = stop
        self._metadata = remote.metadata
        self._attempts = Attempts(remote.url, remote.options)
        self._queue = queue
        # A server that ignores ranges sends the start of the object again. Comparing that with a checksum of what was
        # queued reveals a change even if the server gives no version. It works only for a transfer that began at 0.
        self._checksum = xxhash.xxh3_64() if offset == 0 else None

    async def run(self) -> None:
        """Fetch the object, and end the queue, with the error for the user if that failed."""
        try:
            async with self._remote.borrow_client() as client, self._remote.connections:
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
                    if self._stop is None:  # The reading thread may be waiting only for the metadata.
                        await self._queue.put(b"")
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
                return await client.get(self._url, self._offset, self._stop)
            except StatusError as error:
                if error.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise
            # The offset is at the object's end or past it. The headers of the whole object tell which.
            return await client.get(self._url, 0)

    async def _receive(self, response: Response) -> bool:
        """Queue a response's new bytes. Returns True if nothing is left, and False if another request must follow."""
        size = response.size if self._metadata.size is None else self._metadata.size
        if size is not None and self._offset >= size:
            return True
        if response.start > self._offset:
            raise ValueError(f"the server answered a request for byte {self._offset} from byte {response.start}")
        if response.start == 0 and self._offset > 0:
            self._metadata.ignores_ranges = True
        offset_before = self._offset
        body_end = await self._queue_body(response)
        if self._offset == self._stop:
            return True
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
        """Read the body, and queue what lies beyond the current offset. Returns the offset at which reading ended."""
        position = response.start
        resent_checksum = xxhash.xxh3_64()
        while position != self._stop:
            # Only the wait for the server is timed, and not the wait for room in the queue.
            async with asyncio.timeout(self._attempts.idle_timeout):
                piece = await response.read()
            if not piece:
                break
            if self._stop is not None:
                piece = piece[: self._stop - position]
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
        return position


@dataclasses.dataclass(frozen=True)
class RemoteObject:
    """What the transfers of one open object share."""

    url: str
    borrow_client: BorrowClient
    options: Mapping[str, Any]
    cancel_token: CancelToken
    metadata: ObjectMetadata = dataclasses.field(default_factory=ObjectMetadata)
    connections: asyncio.Semaphore = dataclasses.field(default_factory=lambda: asyncio.Semaphore(_MAX_CONNECTIONS))


class Transfer:
    """The bytes of an object from `start` up to `stop`, or to its end. One worker thread at a time uses it.

    It begins to fetch at once, and pauses whenever `read_ahead` bytes wait to be read. Its owner must close it.
    """

    def __init__(self, remote: RemoteObject, start: int, stop: int | None, read_ahead: int) -> None:
        self._remote = remote
        self._is_range = stop is not None
        self._queue = _ReadAheadQueue(read_ahead)
        self._task = run_on_io_loop(_Request(remote, start, stop, self._queue).run())

    def wait_for_metadata(self) -> None:
        self._wait(lambda: self._remote.metadata.is_known)

    def read(self, count: int) -> bytes:
        """From 1 to `count` bytes, or none at the end. A range waits for all, which saves wake-ups and a copy."""
        if self._is_range:
            self._queue.want(count)
            with self._remote.cancel_token.on_cancel(self._queue.end):
                self._queue.wait(self._queue.has_wanted)
        self._wait(self._queue.has_data)
        return self._queue.take(count)

    def close(self) -> None:
        self._task.cancel()

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        """Block until `is_ready()` or the transfer's end. Raises if it failed first, or on cancellation."""
        queue = self._queue
        cancel_token = self._remote.cancel_token
        with cancel_token.on_cancel(queue.end):
            queue.wait(is_ready)
        cancel_token.check()
        if queue.error is not None and not is_ready():
            raise queue.error
