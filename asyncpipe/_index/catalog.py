"""The records of some readers' files, numbered from 0: how many there are, and where each lies."""

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncpipe._formats.base import Decoder, Format, IndexableFormat
from asyncpipe._formats.fixed import FixedLength
from asyncpipe._formats.parquet import Parquet
from asyncpipe._index import layout
from asyncpipe._index.builder import Builder, list_files
from asyncpipe._index.folder import Stored
from asyncpipe._index.layout import PAGE_RECORDS, Damaged, Entry, Numbers, Page
from asyncpipe._index.pinned import changed_error
from asyncpipe._index.scan import RECORD_OVERHEAD, Reader
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.paths import File, is_url, redact
from asyncpipe._io.session import SessionLike
from asyncpipe._io.storage import Storage
from asyncpipe._util.memo import Memo
from asyncpipe.errors import DataError

_MAX_PAGES = 1024  # A decoded page takes about 20 kB.
_MAX_REPAIRS = 3
_ERROR_SPAN = layout.encode_spans([1, 0, 0, 0])


class IndexedFile(NamedTuple):
    """One of a catalog's files. Immutable."""

    file: File
    reader: Reader
    stored: Stored

    @property
    def entry(self) -> Entry:
        return self.stored.entry

    @property
    def format(self) -> Format:
        return self.reader.format.for_file(self.file)

    @property
    def name(self) -> str:
        return redact(self.file.path)

    @property
    def is_seekable(self) -> bool:
        return self.entry.compression is None and not isinstance(self.reader.format, Parquet)


class Spans(NamedTuple):
    """All the spans of a catalog, in order, as columns that nobody changes. The error that ends a file is a span."""

    firsts: Numbers  # The position of each one's first record, and then the number of records.
    weights: Numbers
    is_seekable: NDArray[np.bool_]
    files: Numbers
    input_offsets: Numbers  # As in `Entry.spans`.
    output_offsets: Numbers

    @property
    def counts(self) -> Numbers:
        return np.diff(self.firsts)

    def containing(self, positions: Numbers | int) -> Numbers:
        return np.asarray(np.searchsorted(self.firsts, positions, "right") - 1)


class Catalog:
    """The files as they were listed at one moment, with their entries. Any thread may use it.

    Making it blocks until every file has an entry, and reads no page. The numbering never changes afterwards. If a
    page turns out to be damaged, its pack's files are indexed again, and must give the same records.
    """

    def __init__(self, readers: Sequence[Reader], session: SessionLike, cancel_token: CancelToken) -> None:
        self.session = session
        self.cancel_token = cancel_token
        self.files: list[IndexedFile] = []
        for reader in readers:
            storage = Storage(session, reader.storage_options, cancel_token)
            files = list_files(reader, storage)
            entries = Builder(reader, storage).entries(files)
            self.files += (IndexedFile(file, reader, stored) for file, stored in zip(files, entries, strict=True))
        self.spans = _spans_of(self.files)
        self.size = int(self.spans.firsts[-1])
        # The position of each file's first record, and then the size.
        self.file_firsts: Numbers = self.spans.firsts[np.searchsorted(self.spans.files, np.arange(len(self.files) + 1))]
        self.record_weights: Numbers = -(-self.spans.weights // self.spans.counts)  # The mean in each span.
        self.mean_weight = max(1, int(self.spans.weights.sum()) // max(1, self.size))
        self.longest_span_weight = int(self.spans.weights[~self.spans.is_seekable].max(initial=0))
        self.reader_bytes = max((file.entry.reader_bytes for file in self.files), default=0)
        self.is_remote = any(is_url(pattern) for reader in readers for pattern in reader.patterns)
        self.has_columns = any(isinstance(reader.format, Parquet) for reader in readers)
        decoders = {decoder_of(reader.format) for reader in readers}
        # A run of several formats could not be decoded at once, so each record then is when it is read.
        self.decodes_early = len(decoders) > 1
        self.decoder = None if self.decodes_early else decoders.pop()
        self._pages = Memo[tuple[int, int], Page](_MAX_PAGES)
        self._repairing = threading.Lock()
        self._rejected: set[str] = set()

    def file_at(self, position: int) -> IndexedFile:
        return self.files[int(self.spans.files[self.spans.containing(position)])]

    def first_unseekable(self) -> IndexedFile | None:
        """The first file that has records which cannot be read singly."""
        spans = np.flatnonzero(~self.spans.is_seekable)
        return self.files[int(self.spans.files[spans[0]])] if len(spans) else None

    def identities(self) -> list[File]:
        """For `summarize`: each file, with the digest of its records in place of its size."""
        return [File(file.file.path, file.entry.digest) for file in self.files]

    def extents(self, file_number: int, positions: Numbers) -> Page:
        """Where the records at these rising positions lie. They are all in the spans of one file."""
        file = self.files[file_number]
        records = positions - self.file_firsts[file_number]
        format = file.reader.format
        if isinstance(format, FixedLength) and file.is_seekable:
            lengths = np.full(len(records), format.record_bytes)
            return Page(format.header_bytes + records * format.record_bytes, lengths, None, {})
        page_numbers, places = np.divmod(records, PAGE_RECORDS)
        edges = [0, *(np.flatnonzero(page_numbers[1:] != page_numbers[:-1]) + 1).tolist(), len(records)]
        starts, lengths, checks = np.empty((3, len(records)), np.int64)
        failures: dict[int, str] = {}
        for first, stop in itertools.pairwise(edges):
            key = file_number, int(page_numbers[first])
            page = self._pages.get(key, functools.partial(self._read_page, *key))
            assert page.checks is not None
            chosen = places[first:stop]
            starts[first:stop] = page.starts[chosen]
            lengths[first:stop] = page.lengths[chosen]
            checks[first:stop] = page.checks[chosen]
            if page.failures:
                numbered = enumerate(chosen.tolist(), first)
                failures.update((index, page.failures[place]) for index, place in numbered if place in page.failures)
        return Page(starts, lengths, checks, failures)

    def stale_error(self, file_number: int) -> DataError:
        """The file's bytes are not those that were indexed, though its size and version are. Index it for next time."""
        file = self.files[file_number]
        self._replace_pack(file.stored.pack)
        return DataError(
            f"{file.name}: the file has changed or been damaged since it was indexed; it has been indexed again, so "
            "another pass reads it as it is now"
        )

    def _read_page(self, file_number: int, number: int) -> Page:
        listed = self.files[file_number].entry
        count = int(self.file_firsts[file_number + 1] - self.file_firsts[file_number]) - (listed.error is not None)
        for _ in range(_MAX_REPAIRS):
            file = self.files[file_number]
            entry, folder, pack = file.stored
            try:
                return layout.read_page(functools.partial(folder.read_pages, pack), entry, number, count)
            except Damaged:
                if changed := self._replace_pack(pack):
                    raise changed_error(changed[0]) from None
        raise DataError(
            f"{file.name}: its index in {redact(folder.place)} keeps being damaged; name another with index="
        )

    def _replace_pack(self, pack: str) -> list[File]:
        """Get other entries for the files in `pack`. Returns those whose records now differ, which keep the old."""
        with self._repairing:
            self._rejected.add(pack)
            changed = []
            numbers = [number for number, file in enumerate(self.files) if file.stored.pack == pack]
            for reader in {id(self.files[number].reader): self.files[number].reader for number in numbers}.values():
                own = [number for number in numbers if self.files[number].reader is reader]
                builder = Builder(
                    reader, Storage(self.session, reader.storage_options, self.cancel_token), self._rejected
                )
                for number, stored in zip(
                    own, builder.entries([self.files[number].file for number in own]), strict=True
                ):
                    old = self.files[number]
                    if (stored.entry.digest, stored.entry.spans) == (old.entry.digest, old.entry.spans):
                        self.files[number] = old._replace(stored=stored)
                    else:
                        changed.append(old.file)
            return changed


def decoder_of(format: Format) -> Decoder | None:
    return format.decoder() if isinstance(format, IndexableFormat) else None


def _spans_of(files: list[IndexedFile]) -> Spans:
    encoded = [file.entry.spans if file.entry.error is None else file.entry.spans + _ERROR_SPAN for file in files]
    counts, lengths, input_offsets, output_offsets = layout.as_spans(b"".join(encoded)).T
    per_file = np.array([len(spans) // len(_ERROR_SPAN) for spans in encoded], np.int64)
    owners = np.repeat(np.arange(len(files)), per_file)
    is_seekable = np.array([file.is_seekable for file in files], bool)[owners]
    has_error = np.array([file.entry.error is not None for file in files], bool)
    is_seekable[np.cumsum(per_file)[has_error] - 1] = True
    firsts = np.concatenate([[0], np.cumsum(counts)])
    return Spans(firsts, lengths + RECORD_OVERHEAD * counts, is_seekable, owners, input_offsets, output_offsets)
