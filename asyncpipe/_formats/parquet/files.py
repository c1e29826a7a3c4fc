"""The file objects that pyarrow reads a Parquet file from.

pyarrow reads the footer, and then one row group at a time. A row group has a *chunk* of bytes for each column. pyarrow
reads each chosen chunk from front to back, a buffer at a time, and alternates between the chunks.
"""

import bisect
import io
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import cast

from asyncpipe._io.byte_reader import ByteReader, LocalFile
from asyncpipe._io.remote.ranges import (
    RANGE_BUFFER_BYTES,
    OpenRange,
    Range,
    RemoteFile,
    read_exactly,
    read_range,
    read_ranges,
)
from asyncpipe.errors import DataError

_TAIL_BYTES = 64 << 10  # pyarrow's first read, which most footers fit in.
_SMALL_FILE_BYTES = 2 << 20  # If all its columns are wanted, a file up to this size is fetched with one request.

# If the chosen chunks of a remote row group are larger than this, only two windows of each are held at a time.
_MAX_HELD_BYTES = 64 << 20
_MIN_WINDOW_BYTES = 1 << 20


def open_file(stream: ByteReader, *, wants_all_columns: bool) -> "SeekableFile":
    """The file object for `stream`. The caller must close it, which does not close the stream."""
    size = stream.raw.size()
    if size is None:
        raise DataError(
            f"{stream.name}: Parquet is read from its end, but this has no known size, or comes with a "
            "Content-Encoding; download it first"
        )
    if size == 0:
        raise DataError(f"{stream.name}: the file is empty, which no Parquet file is; write it again")
    if isinstance(stream.raw, LocalFile):
        return SeekableFile(stream, size)
    tail_bytes = size if wants_all_columns and size <= _SMALL_FILE_BYTES else _TAIL_BYTES
    return _FetchingFile(stream, size, tail_bytes, _MAX_HELD_BYTES)


def open_without_footer(stream: ByteReader, size: int, *, is_remote: bool, held_bytes: int) -> "SeekableFile":
    """For a caller that has the metadata already. `held_bytes` stands in for `_MAX_HELD_BYTES`."""
    return _FetchingFile(stream, size, 0, held_bytes) if is_remote else SeekableFile(stream, size)


class SeekableFile(io.RawIOBase):
    """A stream as the file object that pyarrow reads from. It belongs to one read of a file, and blocks.

    It keeps the error of a failed read in `read_error`, so that a network fault is not reported as a damaged file.
    All later reads fail with that error too.
    """

    def __init__(self, stream: ByteReader, size: int) -> None:
        self._stream = stream
        self._size = size
        self._offset = 0
        self.read_error: Exception | None = None

    def plan(self, groups: Iterable[list[Range]]) -> None:
        """Announce the chunks that will be read, row group by row group. They may come from a damaged footer."""

    def begin_group(self) -> None:
        """Move on to the next row group of the plan."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        if self.read_error is not None:
            raise self.read_error
        stop = self._size if size < 0 else min(self._offset + size, self._size)
        pieces = []
        try:
            while self._offset < stop:
                self._stream.cancel_token.check()
                piece = self._read_some(self._offset, stop)
                if not piece:
                    break
                pieces.append(piece)
                self._offset += len(piece)
        except Exception as error:
            self.read_error = error
            raise
        return b"".join(pieces)

    def _read_some(self, start: int, stop: int) -> bytes:
        """At least the first byte of this range."""
        # pyarrow has a buffer for each column, so the stream's own would only read bytes that are not wanted.
        self._stream.raw.seek(start)
        return self._stream.raw.read(stop - start)


class _FetchingFile(SeekableFile):
    """A remote file, of which only the tail and the planned chunks are fetched, ahead of pyarrow's reads.

    Chunks that lie close together share a request, also across row groups, so reading all columns is one stream. Only
    a row group that is too large to hold is fetched in windows. Any other read works too, at the cost of a request.
    """

    def __init__(self, stream: ByteReader, size: int, tail_bytes: int, held_bytes: int) -> None:
        super().__init__(stream, size)
        self._held_bytes = held_bytes
        self._remote = cast(RemoteFile, stream.raw)
        self._tail_start = max(0, size - tail_bytes)
        self._groups: Iterator[list[tuple[Range, int]]] = iter(())
        self._first_windows: Generator[bytes, None, None] | None = None
        self._chunks: list[_Chunk] = []  # Those of the current row group, in order of their offsets.
        self._starts: list[int] = []
        if tail_bytes == 0:
            self._tail = b""
        elif self._tail_start == 0:  # The request that found the size is still sending the file from its start.
            self._tail = stream.take(size)
        else:
            self._remote.close()
            self._tail = read_range(self._remote, self._tail_start, size)

    def plan(self, groups: Iterable[list[Range]]) -> None:
        self._groups, ahead = itertools.tee(map(self._choose_windows, groups))
        ranges = ((start, start + window) for group in ahead for (start, _), window in group)
        self._first_windows = read_ranges(self._remote, ranges)

    def begin_group(self) -> None:
        assert self._first_windows is not None
        self._drop_chunks()
        try:
            for (start, stop), _ in next(self._groups):
                self._chunks.append(_Chunk(self._remote, start, stop, next(self._first_windows)))
                self._starts.append(start)
        except Exception as error:
            self.read_error = error
            raise

    def close(self) -> None:
        self._drop_chunks()
        if self._first_windows is not None:
            self._first_windows.close()
        super().close()

    def _choose_windows(self, chunks: list[Range]) -> list[tuple[Range, int]]:
        """What must be fetched of the chunks, in order, each with the number of bytes to fetch at a time."""
        clipped = sorted((start, min(stop, self._tail_start)) for start, stop in chunks)
        chunks = [(start, stop) for start, stop in clipped if 0 <= start < stop]
        total = sum(stop - start for start, stop in chunks)
        holds_all = total <= self._held_bytes or not self._remote.has_random_access()
        windows = []
        for start, stop in chunks:
            length = stop - start
            share = self._held_bytes * length // total
            window = min(max(share // 2, _MIN_WINDOW_BYTES), RANGE_BUFFER_BYTES)
            windows.append(length if holds_all or length <= 2 * window else window)
        return list(zip(chunks, windows, strict=True))

    def _drop_chunks(self) -> None:
        for chunk in self._chunks:
            chunk.close()
        self._chunks = []
        self._starts = []

    def _read_some(self, start: int, stop: int) -> bytes:
        if start >= self._tail_start:
            return self._tail[start - self._tail_start : stop - self._tail_start]
        index = bisect.bisect_right(self._starts, start) - 1
        if index >= 0 and start < self._chunks[index].stop:
            return self._chunks[index].read_some(start, stop)
        return read_range(self._remote, start, min(stop, self._tail_start))


class _Chunk:
    """One window of a remote chunk, which may be all of it. The next is fetched while this one is read."""

    def __init__(self, remote: RemoteFile, start: int, stop: int, first_window: bytes) -> None:
        self.stop = stop
        self._remote = remote
        self._window_bytes = len(first_window)
        self._window = first_window
        self._window_start = start
        self._next_start = start + len(first_window)
        self._next = self._open_window(self._next_start)

    def read_some(self, start: int, stop: int) -> bytes:
        if not self._window_start <= start < self._next_start:
            self._move_to(start)
        return self._window[start - self._window_start : stop - self._window_start]

    def close(self) -> None:
        if self._next is not None:
            self._next.close()

    def _move_to(self, start: int) -> None:
        if start != self._next_start:  # The chunk is being read again.
            self.close()
            self._next = self._open_window(start)
        source = self._next
        assert source is not None
        self._window = b""
        self._window_start = start
        self._next_start = min(start + self._window_bytes, self.stop)
        self._next = self._open_window(self._next_start)
        try:
            self._window = read_exactly(source, self._next_start - start)
        finally:
            source.close()

    def _open_window(self, start: int) -> OpenRange | None:
        if start == self.stop:
            return None
        return self._remote.open_range(start, min(start + self._window_bytes, self.stop))
