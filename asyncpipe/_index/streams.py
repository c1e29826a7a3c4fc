"""Reading on in spans that are not seekable: compressed members, and Parquet's row groups.

A stream begins at the start of a span, and only moves forward. One load can leave it to the next, so a span that is too
large to hold is still read once. One thread at a time uses a stream, and its last user must close it.
"""

from collections.abc import Generator
from typing import Any

import numpy as np

from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.runs import AnyRun, cut, join_all, pick
from asyncpipe._formats.parquet import Parquet
from asyncpipe._formats.parquet.files import open_without_footer
from asyncpipe._formats.parquet.format import blaming
from asyncpipe._index.layout import Numbers
from asyncpipe._index.pinned import PinnedFile
from asyncpipe._io.byte_reader import ByteReader
from asyncpipe._io.compression import DecompressedSource, MemberStart
from asyncpipe._util.extras import require
from asyncpipe.errors import DataError

_TRAILER_BYTES = 8  # A Parquet file ends with the length of its footer and four magic bytes.
_HELD_BYTES = 2 << 20  # A remote row group that is larger than this is fetched a window of each column at a time.


class MemberStream:
    """The decompressed bytes of a file, from one member on."""

    def __init__(self, file: PinnedFile, stream: ByteReader, compression: str, first: MemberStart) -> None:
        """`stream` reads `file`."""
        self.file = file
        self._source = DecompressedSource(stream, compression, first, is_checked=True)

    def read(self, start: int, stop: int) -> bytes:
        """Fewer bytes only if the data ends."""
        self._source.seek(start)
        pieces = []
        while start < stop and (piece := self._source.read(stop - start)):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)

    def close(self) -> None:
        self.file.close()


class GroupStream:
    """The rows of consecutive row groups. Damage fails each later row of its group, so that no row moves."""

    def __init__(
        self, file: PinnedFile, stream: ByteReader, format: Parquet, metadata: Any, groups: list[tuple[int, int, int]]
    ) -> None:
        """`stream` reads `file`. `groups` has each one's number, and the positions at which its rows start and stop."""
        self.file = file
        self._blocks = self._read_groups(stream, format, metadata, groups)
        self._block: AnyRun | DataError = []
        self._start = 0  # The positions at which the block starts and stops.
        self._stop = 0

    def read(self, positions: Numbers) -> AnyRun:
        runs = []
        index = 0
        while index < len(positions):
            while positions[index] >= self._stop:
                self._block, self._start, self._stop = next(self._blocks)
            stop = int(np.searchsorted(positions, self._stop))
            runs.append(self._from_block(positions[index:stop] - self._start))
            index = stop
        return join_all(runs)

    def close(self) -> None:
        self._blocks.close()
        self.file.close()

    def _from_block(self, places: Numbers) -> AnyRun:
        block = self._block
        if isinstance(block, DataError):
            failures = RunWithFailures(Failure(DataError(str(block))) for _ in places)
            for failure in failures:
                failure.truncation = str(block).partition(": ")[0]
            return failures
        if places[-1] - places[0] + 1 == len(places):
            return cut(block, int(places[0]), int(places[-1]) + 1)
        return pick(block, places.tolist())

    def _read_groups(
        self, stream: ByteReader, format: Parquet, metadata: Any, groups: list[tuple[int, int, int]]
    ) -> Generator[tuple[AnyRun | DataError, int, int], None, None]:
        pinned = self.file
        done = 0
        while done < len(groups):  # After damage, the next group gets a new reader.
            with open_without_footer(stream, pinned.size(), is_remote=pinned.is_remote, held_bytes=_HELD_BYTES) as file:
                reader = format.open_reader(file, stream, metadata)
                reader.plan(groups[done][0], 0, groups[-1][0] + 1)
                for number, first, stop in groups[done:]:
                    done += 1
                    start = first
                    try:
                        with blaming(file, stream.name, f"row group {number}"):
                            for records, next_row in reader.read_group(number, 0):
                                yield records, start, first + next_row  # type: ignore[misc]
                                start = first + next_row
                    except DataError as error:
                        if file.read_error is not None:
                            raise
                        yield DataError(str(error)), start, stop
                        break


def footer_length(file: PinnedFile) -> int:
    """How many of a Parquet file's last bytes hold its metadata, as far as they say."""
    trailer = file.read_range(max(0, file.size() - _TRAILER_BYTES), file.size())
    length = int.from_bytes(trailer[:4], "little") + _TRAILER_BYTES
    return length if trailer.endswith(b"PAR1") and length <= file.size() else len(trailer)


def read_metadata(footer: bytes, name: str) -> Any:
    require("pyarrow.parquet", "read_parquet")
    from asyncpipe._formats.parquet.reader import parse_footer

    with blaming(None, name, "footer"):
        return parse_footer(footer)
