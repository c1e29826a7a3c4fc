"""One version of a file, local or remote, of which only the bytes that are asked for are fetched."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator

from asyncpipe._io.byte_reader import LocalFile
from asyncpipe._io.paths import File, is_url, redact
from asyncpipe._io.remote.ranges import (
    RANGE_BUFFER_BYTES,
    READ_AHEAD_BYTES,
    OpenRange,
    RemoteFile,
    discard,
    read_exactly,
)
from asyncpipe._io.storage import Storage
from asyncpipe.errors import DataError

# Reading beyond what was expected asks for so much, and for twice as much each further time.
_FIRST_EXTENSION_BYTES = 16 << 10
_MAX_EXTENSION_BYTES = 4 << 20


def changed_error(file: File) -> DataError:
    return DataError(f"{redact(file.path)}: the file changed during the pass; start another once nothing writes to it")


class PinnedFile:
    """A `RemoteFile` that raises `DataError` rather than give bytes of another version than `file` describes.

    It opens the file on first use. One worker thread at a time uses it, and its owner must close it.

    Attributes:
        read_error: That of a read which failed, so that it is not taken for damage in the file.
    """

    def __init__(self, file: File, storage: Storage) -> None:
        assert file.size is not None
        self.file = file
        self.is_remote = is_url(file.path)
        self.read_error: Exception | None = None
        self._size = file.size
        self._storage = storage
        self._local: LocalFile | None = None
        self._remote: RemoteFile | None = None
        self._offset = 0
        self._requests: deque[tuple[OpenRange, int]] = deque()  # Each with its stop. The first goes on at the offset.
        self._started: set[OpenRange] = set()
        self._extension = _FIRST_EXTENSION_BYTES

    def size(self) -> int:
        return self._size

    def content_encoding(self) -> str:
        """Ask only after a read, or it costs a request."""
        return "" if self._remote is None else self._remote.content_encoding()

    def has_random_access(self) -> bool:
        return self._remote is None or self._remote.has_random_access()

    def expect(self, stop: int) -> None:
        """It will be read from its offset up to about `stop`, so fetch that much now."""
        start = self._requests[-1][1] if self._requests else self._offset
        stop = min(stop, self._size)
        if self.is_remote and start < stop:
            self._requests.append((self.open_range(start, stop), stop))

    def read(self, count: int) -> bytes:
        if self._offset >= self._size:
            return b""
        with self._noting_errors():
            data = self._read_remote(count) if self.is_remote else self._read_local(count)
        self._offset += len(data)
        return data

    def read_range(self, start: int, stop: int) -> bytes:
        stop = min(stop, self._size)
        self.seek(start)
        self.expect(stop)
        return read_exactly(self, max(0, stop - start))

    def start_range(self, start: int, stop: int) -> Callable[[], bytes]:
        """Ask for a range, beside any others, and return a function that waits for its bytes."""
        stop = min(stop, self._size)
        if not self.is_remote or start >= stop:
            return functools.partial(self.read_range, start, stop)
        request = self.open_range(start, stop)
        self._started.add(request)

        def finish() -> bytes:
            self._started.remove(request)
            with contextlib.closing(request):
                return read_exactly(request, stop - start)

        return finish

    def seek(self, offset: int) -> None:
        expected = self._requests[-1][1] if self._requests else 0
        if self._offset <= offset <= min(expected, self._offset + READ_AHEAD_BYTES):  # Cheaper than a new request.
            discard(self, offset - self._offset)
            return
        self._drop_requests()
        self._offset = offset
        self.expect(expected)

    def open_range(self, start: int, stop: int, buffer_bytes: int = RANGE_BUFFER_BYTES) -> OpenRange:
        """Only for a remote file."""
        with self._noting_errors():
            if self._remote is None:
                self._remote = self._storage.open_remote(self.file.path, self.file)
            return self._remote.open_range(start, stop, buffer_bytes)

    def release(self) -> None:
        """Give up a local file's descriptor until the next read."""
        if self._local is not None:
            self._local.close()
        self._local = None

    def close(self) -> None:
        self.release()
        self._drop_requests()
        while self._started:
            self._started.pop().close()
        if self._remote is not None:
            self._remote.close()

    def _read_local(self, count: int) -> bytes:
        self._storage.cancel_token.check()
        if self._local is None:
            self._local = LocalFile(self._storage.absolute(self.file.path))
        self._local.seek(self._offset)
        data = self._local.read(min(count, self._size - self._offset))
        status = self._local.status()  # After the read, so that a write during it is seen.
        if not data or (status.st_size, str(status.st_mtime_ns)) != (self._size, self.file.version):
            raise changed_error(self.file)
        return data

    def _read_remote(self, count: int) -> bytes:
        if not self._requests:
            self.expect(self._offset + self._extension)
            self._extension = min(2 * self._extension, _MAX_EXTENSION_BYTES)
        request, stop = self._requests[0]
        data = request.read(min(count, stop - self._offset))
        if not data:
            raise changed_error(self.file)
        if self._offset + len(data) == stop:
            self._requests.popleft()
            request.close()
        return data

    def _drop_requests(self) -> None:
        while self._requests:
            request, _ = self._requests.pop()
            request.close()

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.read_error = error
            raise
