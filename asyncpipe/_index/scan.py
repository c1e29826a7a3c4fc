"""Making the entry of one file by reading it.

`block_shuffle`'s order follows from the spans, and a state holds the digest. So both must depend on nothing but the
file's contents and the reader's arguments, and the way that they are found can never change.
"""

import bisect
import contextlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._formats.base import Extents, Format, IndexableFormat
from asyncpipe._formats.fixed import FixedLength
from asyncpipe._formats.parquet import Parquet
from asyncpipe._formats.parquet.files import open_without_footer
from asyncpipe._formats.parquet.format import blaming
from asyncpipe._formats.scan import ReadOptions, decompressed
from asyncpipe._index.layout import CHECK_MASK, PAGE_RECORDS, Entry, PackWriter, Page, encode_spans, stored_message
from asyncpipe._index.pinned import PinnedFile
from asyncpipe._index.streams import footer_length, read_metadata
from asyncpipe._io.byte_reader import ByteReader
from asyncpipe._io.compression import COMPRESSIONS, DecompressedSource, MemberStart
from asyncpipe._io.paths import File, redact
from asyncpipe._io.storage import Storage
from asyncpipe.errors import DataError

RECORD_OVERHEAD = 64  # A record's weight is its length and this.

_BLOCK_BYTES = 1 << 18
# A member begins a span only if it lies so far from the last that did: after decompression, and before it.
_MIN_MEMBER_BYTES = 32 << 10
_MAX_MEMBERS = 4096
_MAX_MEMBER_SPACING = 1 << 20
_DECOMPRESSOR_BYTES = 128 << 10  # Besides its window, of which a short member fills only a part.
_PIECE_BYTES = 8 << 10
_SAMPLE_PIECES = 4
_MAX_HASHED_BYTES = 16 << 20  # Of a longer file of fixed-length records, the digest covers only some pieces.
_DIGEST_PIECES = 32


class Reader(NamedTuple):
    """The immutable arguments of one call of a `read_*` function with `index=`."""

    patterns: tuple[str, ...]
    format: Format
    compression: str | None  # "auto", the name of a compression, or None for none.
    storage_options: Mapping[str, Any]
    place: str | None  # Of the index, or None for `index=True`.


def sample_of(file: File, format: Format, storage: Storage, pieces: int = _SAMPLE_PIECES) -> int:
    """A hash of evenly spaced pieces of the file, from its start to its end. Of Parquet, only the end is read."""
    with contextlib.closing(PinnedFile(file, storage)) as pinned:
        size = pinned.size()
        if isinstance(format, Parquet) or size <= pieces * _PIECE_BYTES:
            return xxhash.xxh3_64_intdigest(pinned.read_range(max(0, size - pieces * _PIECE_BYTES), size))
        starts = [(size - _PIECE_BYTES) * piece // (pieces - 1) for piece in range(pieces)]
        fetches = [pinned.start_range(start, start + _PIECE_BYTES) for start in starts]
        return xxhash.xxh3_64_intdigest(b"".join(fetch() for fetch in fetches))


class FileScan:
    """Reads one file, and adds its pages and its entry to a pack. It serves once, on one thread.

    Damage in the file is part of the entry, as the failures that a plain reader gives. Failing to read it raises.
    """

    def __init__(self, file: File, reader: Reader, storage: Storage, on_progress: Callable[[int], None]) -> None:
        """`on_progress` is given the number of bytes that have been read so far."""
        self._file = PinnedFile(file, storage)
        self._format = reader.format.for_file(file)
        self._compression = reader.compression
        self._storage = storage
        self._on_progress = on_progress
        self._warnings: list[str] = []
        self._stream = ByteReader(
            self._file, redact(file.path), _BLOCK_BYTES, storage.cancel_token, self._warnings.append
        )
        self._digest = xxhash.xxh3_64()
        self._spans: list[list[int]] = []
        self._fields: dict[str, Any] = {}  # Of the entry.

    def run(self, blank: Entry, pack: PackWriter) -> None:
        """`blank` says which file this is."""
        name = self._stream.name
        error = None
        with contextlib.closing(self._file):
            try:
                if isinstance(self._format, Parquet):
                    self._read_footer(self._format)
                else:
                    assert isinstance(self._format, IndexableFormat)
                    self._read_records(self._format, pack)
            except DataError as damage:
                if self._file.read_error is not None:
                    raise
                error = stored_message(str(damage), name)
        spans = encode_spans(self._spans)
        self._digest.update(spans + bytes([error is not None]))
        warnings = tuple(stored_message(warning, name) for warning in self._warnings)
        digest = self._digest.intdigest()
        pack.add_entry(replace(blank, spans=spans, digest=digest, error=error, warnings=warnings, **self._fields))

    def _read_footer(self, format: Parquet) -> None:
        stream = self._stream
        size = self._file.size()
        if size == 0:
            next(format.blocks(stream, None))  # For its error.
        with open_without_footer(stream, size, is_remote=False, held_bytes=0) as file:
            length = footer_length(self._file)
            # The last values come along, since the same rows in another order may have the same footer.
            tail = self._file.read_range(max(0, size - length - _PIECE_BYTES), size)
            footer = tail[-length:]
            self._digest.update(tail)
            self._fields.update(footer_bytes=length, footer_hash=xxhash.xxh3_64_intdigest(footer), reader_bytes=0)
            reader = format.open_reader(file, stream, read_metadata(footer, stream.name))
            with blaming(file, stream.name, "footer"):
                for group in reader.measure_groups():
                    self._spans.append([group.row_count, group.decoded_bytes, group.number, 0])
                    self._fields["reader_bytes"] = max(self._fields["reader_bytes"], group.reader_bytes)

    def _read_records(self, format: IndexableFormat, pack: PackWriter) -> None:
        file = self._file
        may_sample = isinstance(format, FixedLength) and file.size() > _MAX_HASHED_BYTES
        if not may_sample:
            file.expect(file.size())
        self._stream.fill(1)
        options = ReadOptions(format, self._compression, _BLOCK_BYTES)
        stream, _ = decompressed(self._stream, file.content_encoding(), options, self._compression)
        if isinstance(format, FixedLength) and stream is self._stream:
            self._count_fixed_records(format)
            return
        file.expect(file.size())
        spans = self._span_cutter(stream)
        pages = _PageCutter(format, stream.name, lambda page: self._add_page(page, pack, spans))
        try:
            for extents in format.extents(stream):
                self._fields["encoding"] = extents.encoding
                pages.add(extents)
                self._on_progress(self._stream.offset)
        except DataError:
            self._finish_pages(pages, spans)
            raise
        self._finish_pages(pages, spans)

    def _span_cutter(self, stream: ByteReader) -> "_SpanCutter":
        source = stream.raw
        if not isinstance(source, DecompressedSource):
            return _DensitySpans()
        if source.compressed is not self._stream:
            raise ValueError(f"index= cannot read {stream.name}, which is compressed twice; store it with one layer")
        self._fields["compression"] = source.compression
        spans = _MemberSpans(self._file.size())
        source.on_member = spans.note_member
        return spans

    def _add_page(self, page: Page, pack: PackWriter, spans: "_SpanCutter") -> None:
        self._digest.update(pack.add_page(page))
        spans.add(page)
        if page.failures:
            self._fields["has_failures"] = True

    def _finish_pages(self, pages: "_PageCutter", spans: "_SpanCutter") -> None:
        pages.finish()
        self._spans = [row for row in spans.rows if row[0]]
        if (compression := self._fields.get("compression")) and self._spans:
            longest = max(length for _, length, _, _ in self._spans)
            self._fields["reader_bytes"] = min(COMPRESSIONS[compression].reader_bytes, longest + _DECOMPRESSOR_BYTES)

    def _count_fixed_records(self, format: FixedLength) -> None:
        """Such records need no pages. Only the file's end is read as the format does, for its error."""
        stream = self._stream
        size = self._file.size()
        if size <= _MAX_HASHED_BYTES:
            while data := stream.read():
                self._digest.update(data)
        else:
            self._digest.update(sample_of(self._file.file, format, self._storage, _DIGEST_PIECES).to_bytes(8))
        count = format.count_in(size)
        if count:
            self._spans.append([count, count * format.record_bytes, 0, 0])
        stream.seek(0)
        for _ in format.blocks(stream, (format.header_bytes + count * format.record_bytes,) if count else None):
            raise AssertionError("a record follows the last")


class _PageCutter:
    """Cuts the extents of one file into pages, and hands each on. One thread uses it."""

    def __init__(self, format: IndexableFormat, file_name: str, on_page: Callable[[Page], None]) -> None:
        self._format = format
        self._file_name = file_name
        self._on_page = on_page
        self._columns: list[Any] = []  # Starts, lengths and checks, for the records that are in no page yet.
        self._count = 0
        self._failures: dict[int, str] = {}

    def add(self, extents: Extents) -> None:
        records = extents.records
        columns = np.zeros((3, len(records)), np.int64)
        columns[0] = extents.starts
        columns[1] = extents.lengths
        is_good: Any = slice(None)
        if type(records) is RunWithFailures:
            is_good = np.array([type(record) is not Failure for record in records], bool)
            for index in np.flatnonzero(~is_good).tolist():
                self._failures[self._count + index] = stored_message(str(records[index].error), self._file_name)
            columns[1, ~is_good] = 0
            records = [record for record in records if type(record) is not Failure]
        columns[2, is_good] = np.fromiter(self._format.hashes(records), np.uint64, len(records)) & CHECK_MASK
        self._columns.append(columns)
        self._count += columns.shape[1]
        if self._count >= PAGE_RECORDS:
            self._cut(self._count - self._count % PAGE_RECORDS)

    def finish(self) -> None:
        if self._count:
            self._cut(self._count)

    def _cut(self, count: int) -> None:
        columns = np.concatenate(self._columns, axis=1)
        failures: dict[int, dict[int, str]] = {}
        for index, message in self._failures.items():
            failures.setdefault(index // PAGE_RECORDS, {})[index % PAGE_RECORDS] = message
        for number, start in enumerate(range(0, count, PAGE_RECORDS)):
            starts, lengths, checks = columns[:, start : start + PAGE_RECORDS]
            self._on_page(Page(starts, lengths, checks, failures.pop(number, {})))
        self._columns = [columns[:, count:]]
        self._count -= count
        self._failures = failures.get(count // PAGE_RECORDS, {})


class _SpanCutter:
    """The base for what finds the spans of one file from its pages. One thread uses it."""

    def __init__(self) -> None:
        self.rows = [[0, 0, 0, 0]]  # As in an entry, but some may have no record.

    def add(self, page: Page) -> None:
        raise NotImplementedError

    def _extend(self, lengths: Any) -> None:
        self.rows[-1][0] += len(lengths)
        self.rows[-1][1] += int(lengths.sum())


class _DensitySpans(_SpanCutter):
    """For a file that is not compressed. Within a span, the mean weight says roughly how much any page weighs."""

    def add(self, page: Page) -> None:
        count, length, _, _ = self.rows[-1]
        old = (length + RECORD_OVERHEAD * count) * len(page.lengths)
        new = (int(page.lengths.sum()) + RECORD_OVERHEAD * len(page.lengths)) * count
        if new > 2 * old or old > 2 * new:
            self.rows.append([0, 0, 0, 0])
        self._extend(page.lengths)


class _MemberSpans(_SpanCutter):
    """For a compressed file. A span has the records that begin in a member, or in several short ones."""

    def __init__(self, file_bytes: int) -> None:
        super().__init__()
        self._spacing = min(file_bytes // _MAX_MEMBERS, _MAX_MEMBER_SPACING)
        self._last = MemberStart(0, 0)
        self._upcoming: deque[MemberStart] = deque()

    def note_member(self, member: MemberStart) -> None:
        is_far = member.input_offset - self._last.input_offset >= self._spacing
        if is_far and member.output_offset - self._last.output_offset >= _MIN_MEMBER_BYTES:
            self._last = member
            self._upcoming.append(member)

    def add(self, page: Page) -> None:
        first = 0
        while self._upcoming and self._upcoming[0].output_offset <= page.starts[-1]:
            member = self._upcoming.popleft()
            stop = bisect.bisect_left(page.starts, member.output_offset)
            self._extend(page.lengths[first:stop])
            self.rows.append([0, 0, *member])
            first = stop
        self._extend(page.lengths[first:])
