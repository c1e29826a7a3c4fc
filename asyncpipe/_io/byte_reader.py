"""Reading bytes on a worker thread, in a way that can be cancelled.

Every file format reads from a `ByteReader`, which buffers a `ByteSource`: a `LocalFile`, a remote file, or a
decompressor that reads from another `ByteReader`.
"""

import contextlib
import io
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from asyncpipe.errors import DataError

T = TypeVar("T")

_DISCARD_BYTES = 1 << 20  # The most that is held at a time while skipping forward in a pipe.
_MAX_READ_BYTES = 1 << 30  # Python allocates what a read asks for, however short the file is.

_NO_RAMP = 1 << 62
_RAMP_GROWTH = 4


class ReadCancelled(Exception):
    """Raised on a worker thread to unwind work whose result is no longer wanted."""


class CancelToken:
    """Asks worker threads to stop. A thread cannot be interrupted, so any work that may take long checks its token.

    Any thread may use the token. Once it is set, it stays set.
    """

    def __init__(self) -> None:
        self._event = threading.Event()
        self._callbacks: dict[object, Callable[[], object]] = {}

    def set(self) -> None:
        self._event.set()
        for callback in self._callbacks.copy().values():
            callback()

    def check(self) -> None:
        """Raise `ReadCancelled` if the token is set."""
        if self._event.is_set():
            raise ReadCancelled

    def checked(self, items: Iterable[T]) -> Iterator[T]:
        """The same items, with a `check` before each. It is for a loop whose length depends on the user's data."""
        is_set = self._event.is_set
        for item in items:
            if is_set():
                raise ReadCancelled
            yield item

    def sleep(self, seconds: float) -> None:
        """Sleep, but raise `ReadCancelled` as soon as the token is set."""
        self._event.wait(seconds)
        self.check()

    @contextlib.contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if the token is set before the block ends, so that it can interrupt a wait in the block.

        The callback may run on either thread, and twice if the token is set just as the block begins.
        """
        key = object()
        self._callbacks[key] = callback
        try:
            if self._event.is_set():
                callback()
            yield
        finally:
            del self._callbacks[key]


class ByteSource(Protocol):
    """Unbuffered bytes. Every method may block, and one thread at a time calls them."""

    def size(self) -> int | None:
        """The length, or None if that cannot be known without reading to the end."""

    def read(self, count: int) -> bytes:
        """From 1 to `count` bytes, as soon as any are available. Empty at the end."""

    def seek(self, offset: int) -> None:
        """Move to `offset`. An offset past the end is allowed, and the next read is then empty."""

    def close(self) -> None: ...


class OpenFile(ByteSource, Protocol):
    """A `ByteSource` with a file's bytes exactly as its storage sends them."""

    def content_encoding(self) -> str:
        """The Content-Encoding header that came with the file, or "" if there was none."""


class LocalFile:
    """An `OpenFile` for a local file, pipe or device. One thread at a time uses it.

    A file that shrinks while it is read raises `DataError`, since it would otherwise seem to end normally.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = io.FileIO(path)
        status = self.status()
        self._size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self._offset = 0

    def size(self) -> int | None:
        return self._size

    def content_encoding(self) -> str:
        return ""

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def read(self, count: int) -> bytes:
        data = self._file.read(min(count, _MAX_READ_BYTES))
        self._offset += len(data)
        if not data and self._size:
            size_now = self.status().st_size
            if size_now < self._size:
                raise DataError(
                    f"{self._path}, byte {self._offset}: the file shrank from {self._size} to {size_now} bytes "
                    "while it was being read; read it again once nothing writes to it"
                )
        return data

    def seek(self, offset: int) -> None:
        if self._size is not None:
            # The system refuses an offset that no file of its own could reach, as a damaged header may give.
            self._file.seek(offset if offset <= self._size else min(offset, self.status().st_size))
            self._offset = offset
        elif offset < self._offset:
            self._offset = self._file.seek(offset)
        # A pipe cannot seek, so it moves forward by reading.
        while self._offset < offset:
            if not self.read(min(offset - self._offset, _DISCARD_BYTES)):
                break

    def close(self) -> None:
        self._file.close()


class _Pieces:
    """A `ByteSource` over a few pieces in memory. A read may give more than was asked, so that none is copied."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._offset = 0

    def size(self) -> int:
        return sum(map(len, self._pieces))

    def read(self, count: int) -> bytes:
        offset = self._offset
        for piece in self._pieces:
            if offset < len(piece):
                self._offset += len(piece) - offset
                return piece[offset:]
            offset -= len(piece)
        return b""

    def seek(self, offset: int) -> None:
        self._offset = offset

    def close(self) -> None:
        pass


class ByteReader:
    """A buffer over a `ByteSource`, with look-ahead. One worker thread at a time uses it.

    Unlike `io.BufferedReader`, it can look any distance ahead, and lets a parser scan the buffer without a copy. It
    never waits for more bytes than the caller asked for, so records from a slow stream are delivered as they arrive.
    It does not own the source: whoever opened the file closes it.

    Attributes:
        raw: The source.
        name: The file's name for messages, with no credentials.
        block_bytes: How much to ask the source for at a time.
        ramp_bytes: A bound on that amount, which grows with each read. Lower it to make the first blocks short.
        warn: Queues a warning for the consumer.
        data, start: The buffer. Its unread bytes are `data[start:]`.
        offset: The position in the source of the next unread byte.
    """

    def __init__(
        self,
        raw: ByteSource,
        name: str,
        block_bytes: int,
        cancel_token: CancelToken,
        warn: Callable[[str], None],
        *,
        is_decompressed: bool = False,
    ) -> None:
        self.raw = raw
        self.name = name
        self.block_bytes = block_bytes
        self.ramp_bytes = _NO_RAMP
        self.cancel_token = cancel_token
        self.warn = warn
        self.data = b""
        self.start = 0
        self.offset = 0
        self._is_decompressed = is_decompressed

    @staticmethod
    def over(pieces: list[bytes]) -> "ByteReader":
        """A reader of bytes in memory, which has no name, and drops its warnings."""
        return ByteReader(_Pieces(pieces), "", 1, CancelToken(), lambda message: None)

    def decompressed_by(self, decompressor: ByteSource) -> "ByteReader":
        """A reader for the output of `decompressor`, which takes its input from this reader."""
        return ByteReader(decompressor, self.name, self.block_bytes, self.cancel_token, self.warn, is_decompressed=True)

    @property
    def buffered(self) -> int:
        """The number of bytes that can be read without blocking."""
        return len(self.data) - self.start

    def fill(self, count: int) -> bool:
        """Read until `count` bytes are buffered. Returns False if the source ends first."""
        missing = count - self.buffered
        if missing <= 0:
            return True
        pieces = [self.data[self.start :]] if self.buffered else []
        try:
            while missing > 0:
                self.cancel_token.check()
                piece = self.raw.read(max(missing, min(self.block_bytes, self.ramp_bytes)))
                self.ramp_bytes = min(_RAMP_GROWTH * self.ramp_bytes, _NO_RAMP)
                if not piece:
                    return False
                pieces.append(piece)
                missing -= len(piece)
        finally:
            # The bytes that arrived before an error are kept, because they may hold whole records.
            self.data = b"".join(pieces)
            self.start = 0
        return True

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, which stay unread. Fewer only at the end."""
        self.fill(count)
        return self.data[self.start : self.start + count]

    def starts_with(self, prefix: bytes) -> bool:
        """Whether the unread bytes begin with `prefix`. It waits for no byte after the first that differs."""
        return all(self.peek(count) == prefix[:count] for count in range(1, len(prefix) + 1))

    def take(self, count: int) -> bytes:
        """Read the next `count` bytes. Fewer only at the end."""
        data = self.peek(count)
        self.skip(len(data))
        return data

    def read(self) -> bytes:
        """Read whatever is available, from one byte up to a block. Empty at the end."""
        self.fill(1)
        return self.take(min(self.buffered, self.block_bytes))

    def skip(self, count: int) -> None:
        """Move forward by `count` bytes, or back if it is negative."""
        self.seek(self.offset + count)

    def seek(self, offset: int) -> None:
        """Move to `offset`. The source has to seek only if that lies outside the buffer."""
        start = self.start + offset - self.offset
        if 0 <= start <= len(self.data):
            self.start = start
        else:
            self.raw.seek(offset)
            self.data = b""
            self.start = 0
        self.offset = offset

    def data_error(self, problem: str, offset: int | None = None) -> DataError:
        """An error that names the file and the byte at `offset`, which by default is the next unread byte."""
        if offset is None:
            offset = self.offset
        qualifier = " after decompression" if self._is_decompressed else ""
        return DataError(f"{self.name}, byte {offset}{qualifier}: {problem}")
