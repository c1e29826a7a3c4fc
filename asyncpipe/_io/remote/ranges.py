"""Reading chosen parts of a remote file, with few requests and little waiting."""

import collections
import contextlib
from collections.abc import Generator, Iterable, Iterator
from typing import Protocol

from asyncpipe._io.byte_reader import OpenFile

# The offset of a first byte, and that after the last. It is never empty, and lies within the file.
Range = tuple[int, int]

RANGE_BUFFER_BYTES = 8 << 20  # An open range holds at most about so much that has not been read.
READ_AHEAD_BYTES = 2 << 20  # The same for a file that is read in order: enough to keep a connection busy.

_MAX_GAP_BYTES = 64 << 10  # Fetching a gap of this size and dropping it is cheaper than another request.
_MAX_RANGES_IN_REQUEST = 8192  # Finding the ranges takes time, which delays the request.
_MAX_OPEN_REQUESTS = 16


class OpenRange(Protocol):
    """The bytes of one range, which may be arriving in the background. One worker thread at a time uses it."""

    def read(self, count: int) -> bytes:
        """From 1 to `count` of the next bytes. It must not be asked for more than remain."""

    def close(self) -> None: ...


class RemoteFile(OpenFile, Protocol):
    """An `OpenFile` that can also fetch exact ranges. `close` ends only its own reading ahead, and not the ranges."""

    def open_range(self, start: int, stop: int, buffer_bytes: int = RANGE_BUFFER_BYTES) -> OpenRange:
        """It does not wait, and an error is raised only by reading. The caller must close the range."""

    def has_random_access(self) -> bool:
        """False if reaching a range has turned out to mean passing over all the bytes before it."""


def read_exactly(source: OpenRange, count: int) -> bytes:
    return b"".join(_pieces(source, count))


def discard(source: OpenRange, count: int) -> None:
    """Read `count` bytes and drop them, or all that a file has left."""
    while count and (piece := source.read(count)):
        count -= len(piece)


def read_range(file: RemoteFile, start: int, stop: int) -> bytes:
    with contextlib.closing(file.open_range(start, stop)) as source:
        return read_exactly(source, stop - start)


def read_ranges(file: RemoteFile, ranges: Iterable[Range]) -> Generator[bytes, None, None]:
    """Yield the bytes of each range in turn. Closing the generator ends its requests.

    Neighbours share a request, and later requests are made while earlier ones are read. Those hold at most twice
    `RANGE_BUFFER_BYTES`. The failure of a request is raised when its first missing byte is due.
    """
    requests = _RequestQueue(file, _join_neighbours(ranges, has_random_access=file.has_random_access()))
    with contextlib.closing(requests):
        while request := requests.first():
            source, parts = request
            position = parts[0][0]
            for start, stop in parts:
                for _ in _pieces(source, start - position):
                    pass
                data = read_exactly(source, stop - start)
                position = stop
                if stop == parts[-1][1]:
                    requests.advance()  # The next request then runs while the caller works on `data`.
                yield data


def _pieces(source: OpenRange, count: int) -> Iterator[bytes]:
    while count:
        piece = source.read(count)
        if not piece:
            raise ConnectionError("the reply ended before the bytes that were asked for")
        count -= len(piece)
        yield piece


def _join_neighbours(ranges: Iterable[Range], *, has_random_access: bool) -> Iterator[list[Range]]:
    """The ranges, in one list for each request. Without random access, only a step backward needs a new request."""
    parts: list[Range] = []
    for start, stop in ranges:
        if parts:
            gap = start - parts[-1][1]
            if gap < 0 or (has_random_access and (gap > _MAX_GAP_BYTES or len(parts) == _MAX_RANGES_IN_REQUEST)):
                yield parts
                parts = []
        parts.append((start, stop))
    if parts:
        yield parts


def _extent(parts: list[Range]) -> int:
    return parts[-1][1] - parts[0][0]


class _RequestQueue:
    """The open requests of `read_ranges`, in order. One worker thread at a time uses it.

    The first may be of any length. Those behind it fit in one buffer together, so none waits with a connection open.
    """

    def __init__(self, file: RemoteFile, planned: Iterator[list[Range]]) -> None:
        self._file = file
        self._planned = planned
        self._next = next(planned, None)
        self._open: collections.deque[tuple[OpenRange, list[Range]]] = collections.deque()

    def first(self) -> tuple[OpenRange, list[Range]] | None:
        """The request to read from and its ranges, or None after the last."""
        self._open_more()
        return self._open[0] if self._open else None

    def advance(self) -> None:
        source, _ = self._open.popleft()
        source.close()
        self._open_more()

    def close(self) -> None:
        for source, _ in self._open:
            source.close()

    def _open_more(self) -> None:
        while self._next and len(self._open) < _MAX_OPEN_REQUESTS:
            parts = self._next
            if self._open:
                waiting = sum(_extent(other) for _, other in self._open) - _extent(self._open[0][1])
                if waiting + _extent(parts) > RANGE_BUFFER_BYTES:
                    return
            self._open.append((self._file.open_range(parts[0][0], parts[-1][1]), parts))
            self._next = next(self._planned, None)
