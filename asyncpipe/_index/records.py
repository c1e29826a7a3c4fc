"""Reading the records at some positions of a catalog, with few requests, and many of them at once.

The positions are cut into *stretches* that rise within one file. A stretch becomes *steps*, each of which makes its
request when it is planned, and gives its records when it is carried out. Planning keeps ahead, so the requests overlap.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from asyncpipe._engine.failures import Failure, RunWithFailures, as_run, describe_location
from asyncpipe._engine.runs import AnyRun, join_all
from asyncpipe._formats.base import IndexableFormat
from asyncpipe._formats.parquet import Parquet
from asyncpipe._index.catalog import Catalog, IndexedFile, decoder_of
from asyncpipe._index.layout import CHECK_MASK, Numbers, Page
from asyncpipe._index.pinned import PinnedFile
from asyncpipe._index.streams import GroupStream, MemberStream, read_metadata
from asyncpipe._io.byte_reader import ByteReader, CancelToken
from asyncpipe._io.compression import COMPRESSIONS, MemberStart
from asyncpipe._io.paths import folder_and_name
from asyncpipe._io.storage import Storage
from asyncpipe._util.memo import Memo
from asyncpipe.errors import DataError

STEPS_AHEAD = 16

_MAX_RANGE_BYTES = 4 << 20  # A range is in memory twice for a moment, so a longer one is cut.
_INPUT_BYTES = 1 << 16  # Of a compressed file, at a time.
_SPARE_BYTES = 1024  # A decompressor looks so far ahead for a header.
_FOOTER_CACHE_BYTES = 8 << 20  # They take several times as much once they are parsed.
_DECODED_BYTES = 256 << 10  # Decoding holds the GIL, so it takes so much at a time.

_Step = Callable[[], AnyRun]


class OpenSpan(NamedTuple):
    """A stream that a load has left inside a span. It belongs to one thread at a time."""

    stream: MemberStream | GroupStream
    next_position: int  # The first that it can still give.
    stop: int  # The position at which the span ends.


class RecordReader:
    """Reads records, and checks them against the index. Any number of threads may use it at once, and it blocks.

    A bad record is a `Failure`. If a file cannot be read, or has changed, it raises, since a later try may succeed.
    """

    def __init__(
        self, catalog: Catalog, stage: str, cancel_token: CancelToken, *, max_gap_bytes: int, column_bytes: int
    ) -> None:
        """A gap of up to `max_gap_bytes` is fetched with its neighbours. `column_bytes` bounds a Parquet batch."""
        self.catalog = catalog
        self._stage = stage
        self._cancel_token = cancel_token
        self._max_gap_bytes = max_gap_bytes
        self._column_bytes = column_bytes
        longest_footer = max(file.entry.footer_bytes for file in catalog.files) if catalog.has_columns else 1
        self._footers = Memo[int, Any](max(2, _FOOTER_CACHE_BYTES // max(1, longest_footer)))

    def read(self, positions: Numbers, left_open: OpenSpan | None, reach: int) -> tuple[AnyRun, OpenSpan | None]:
        """The records at `positions`, which `decode` turns into elements, and the span that is left open, if any.

        It takes over the span that an earlier read `left_open`, which must serve the first position. `reach` is a
        position up to which a later read will go on in the last span, so that a request may cover that too.
        """
        runs = []
        with contextlib.ExitStack() as resources:
            opened: list[OpenSpan] = []
            if left_open is not None:
                resources.callback(left_open.stream.close)
            planned = self._plan(positions, left_open, reach, resources, opened)
            steps = deque(itertools.islice(planned, STEPS_AHEAD))
            while steps:
                runs.append(steps.popleft()())
                steps.extend(itertools.islice(planned, 1))
            resources.pop_all()  # Each step has closed what it was the last to use.
        return join_all(runs), opened[0] if opened else None

    def decode(self, run: AnyRun, weight: int) -> AnyRun:
        """The elements for records of about that weight, which `read` gave, in any order."""
        if not isinstance(run, list):
            return run
        run = as_run(run)
        decoder = self.catalog.decoder
        if decoder is None:
            return run
        records = [record for record in run if type(record) is not Failure] if type(run) is RunWithFailures else run
        step = max(1, len(run) * _DECODED_BYTES // max(1, weight))
        values: list[Any] = []
        for start in range(0, len(records), step):
            values += decoder(records[start : start + step])
        if records is run:
            return values
        remaining = iter(values)
        return RunWithFailures(record if type(record) is Failure else next(remaining) for record in run)

    # Planning.

    def _plan(
        self,
        positions: Numbers,
        left_open: OpenSpan | None,
        reach: int,
        resources: contextlib.ExitStack,
        opened: list[OpenSpan],
    ) -> Iterator[_Step]:
        """Yield the steps. If the last leaves its span open, that goes into `opened`."""
        spans = self.catalog.spans
        owners = spans.containing(positions)
        for first, stop in itertools.pairwise(self._stretch_edges(positions, owners, left_open)):
            stretch = positions[first:stop]
            first_span, last_span = int(owners[first]), int(owners[stop - 1])
            number = int(spans.files[first_span])
            file = self.catalog.files[number]
            for warning in file.entry.warnings:
                self.catalog.session.warn(file.name + warning)
            if file.entry.error is not None and stretch[0] == self.catalog.file_firsts[number + 1] - 1:
                yield functools.partial(self._final_error, file, int(stretch[0]))
            elif spans.is_seekable[first_span]:
                yield from self._plan_ranges(number, stretch, resources.enter_context(self._open(file)))
            else:
                if first == 0 and left_open is not None:
                    stream = left_open.stream
                else:
                    stream = self._open_stream(number, first_span, last_span, resources)
                rest = OpenSpan(stream, int(stretch[-1]) + 1, int(spans.firsts[last_span + 1]))
                stays_open = stop == len(positions) and rest.next_position < rest.stop
                if stays_open:
                    opened.append(rest)
                last_wanted = max(rest.next_position, min(reach, rest.stop) if stays_open else 0) - 1
                yield self._plan_streamed(number, stretch, stream, last_wanted, stays_open=stays_open)

    def _stretch_edges(self, positions: Numbers, owners: Numbers, left_open: OpenSpan | None) -> list[int]:
        spans = self.catalog.spans
        changes = np.flatnonzero((owners[1:] != owners[:-1]) | (positions[1:] <= positions[:-1])) + 1
        edges = [0]
        for edge, before, after in zip(changes.tolist(), owners[changes - 1], owners[changes], strict=True):
            number = spans.files[after]
            is_error = positions[edge] == self.catalog.file_firsts[number + 1] - 1 and self._has_error(number)
            goes_on = positions[edge] > positions[edge - 1] and spans.files[before] == number and not is_error
            if not spans.is_seekable[after]:  # A stream that was left open has planned no further than its span.
                goes_on = goes_on and after == before + 1 and (left_open is None or len(edges) > 1)
            if not goes_on:
                edges.append(edge)
        return [*edges, len(positions)]

    def _has_error(self, file_number: int) -> bool:
        return self.catalog.files[file_number].entry.error is not None

    def _open(self, file: IndexedFile) -> contextlib.closing[PinnedFile]:
        storage = Storage(self.catalog.session, file.reader.storage_options, self._cancel_token)
        return contextlib.closing(PinnedFile(file.file, storage))

    def _ranges(self, extents: Page) -> list[tuple[int, int]]:
        """The index of the first record of each range that is read at once, and that after its last."""
        starts = extents.starts
        if len(starts) == 1:
            return [(0, 1)]
        is_far = starts[1:] - starts[:-1] - extents.lengths[:-1] > self._max_gap_bytes
        parts = (starts - starts[0]) // _MAX_RANGE_BYTES
        edges = np.flatnonzero(is_far | (parts[1:] != parts[:-1])) + 1
        return list(itertools.pairwise([0, *edges.tolist(), len(starts)]))

    # Records that can be read singly.

    def _plan_ranges(self, number: int, positions: Numbers, file: PinnedFile) -> Iterator[_Step]:
        extents = self.catalog.extents(number, positions)
        for first, stop in self._ranges(extents):
            fetch = file.start_range(*_byte_range(extents, first, stop))
            yield functools.partial(self._read_range, number, positions, extents, first, stop, fetch, file)

    def _read_range(
        self,
        number: int,
        positions: Numbers,
        extents: Page,
        first: int,
        stop: int,
        fetch: Callable[[], bytes],
        file: PinnedFile,
    ) -> AnyRun:
        data = fetch()
        if stop == len(positions):
            self._warn_if_ranges_are_ignored(file)
            file.close()
        return self._cut(number, data, positions, extents, first, stop)

    def _warn_if_ranges_are_ignored(self, file: PinnedFile) -> None:
        if not file.has_random_access():
            self.catalog.session.warn(
                f"{folder_and_name(file.file.path)[0]} sends a file from its start whichever part is asked for, so "
                "index= fetches far more than it needs; use a server that takes Range requests, or local files"
            )

    # Records that are reached through a stream.

    def _open_stream(
        self, number: int, first_span: int, last_span: int, resources: contextlib.ExitStack
    ) -> MemberStream | GroupStream:
        spans = self.catalog.spans
        indexed = self.catalog.files[number]
        file = resources.enter_context(self._open(indexed))
        format = indexed.format
        block_bytes = self._column_bytes if isinstance(format, Parquet) else _INPUT_BYTES
        reader = ByteReader(file, indexed.name, block_bytes, self._cancel_token, self.catalog.session.warn)
        if not isinstance(format, Parquet):
            assert indexed.entry.compression is not None
            member = MemberStart(int(spans.input_offsets[first_span]), int(spans.output_offsets[first_span]))
            return MemberStream(file, reader, indexed.entry.compression, member)
        metadata = self._footers.get(number, lambda: self._read_footer(number, file))
        numbers = spans.input_offsets[first_span : last_span + 1].tolist()
        edges = spans.firsts[first_span : last_span + 2].tolist()
        counts = [metadata.row_group(group).num_rows for group in numbers if group < metadata.num_row_groups]
        if counts != np.diff(edges).tolist() or numbers != sorted(set(numbers)):
            raise self.catalog.stale_error(number)
        stream = GroupStream(file, reader, format, metadata, list(zip(numbers, edges, edges[1:], strict=False)))
        resources.callback(stream.close)
        return stream

    def _read_footer(self, number: int, file: PinnedFile) -> Any:
        indexed = self.catalog.files[number]
        entry = indexed.entry
        footer = file.read_range(max(0, entry.size - entry.footer_bytes), entry.size)
        if xxhash.xxh3_64_intdigest(footer) != entry.footer_hash:
            raise self.catalog.stale_error(number)
        return read_metadata(footer, indexed.name)

    def _plan_streamed(
        self, number: int, positions: Numbers, stream: MemberStream | GroupStream, last_wanted: int, *, stays_open: bool
    ) -> _Step:
        read: _Step
        if isinstance(stream, GroupStream):
            read = functools.partial(self._read_rows, number, positions, stream)
        else:
            stream.file.expect(self._compressed_end(number, last_wanted))
            read = functools.partial(self._read_members, number, positions, stream)

        def step() -> AnyRun:
            run = read()
            self._warn_if_ranges_are_ignored(stream.file)
            if stays_open:
                stream.file.release()
            else:
                stream.close()
            return run

        return step

    def _compressed_end(self, number: int, position: int) -> int:
        """About where the compressed bytes end that give the record at `position`. It may reach into later spans."""
        spans = self.catalog.spans
        entry = self.catalog.files[number].entry
        assert entry.compression is not None
        span = int(spans.containing(position))
        _, end = _byte_range(self.catalog.extents(number, np.array([position])), 0, 1)
        while True:
            start = MemberStart(int(spans.input_offsets[span]), int(spans.output_offsets[span]))
            span += 1
            if span == len(spans.files) or spans.files[span] != number or spans.is_seekable[span]:
                last = self.catalog.extents(number, np.array([spans.firsts[span] - 1]))
                stop = MemberStart(entry.size, _byte_range(last, 0, 1)[1])
                break
            stop = MemberStart(int(spans.input_offsets[span]), int(spans.output_offsets[span]))
            if end <= stop.output_offset:
                break
        wanted = end - start.output_offset + COMPRESSIONS[entry.compression].block_bytes
        length = (stop.input_offset - start.input_offset) * wanted // max(1, stop.output_offset - start.output_offset)
        return min(stop.input_offset, start.input_offset + length + min(length // 16, _INPUT_BYTES) + _SPARE_BYTES)

    def _read_members(self, number: int, positions: Numbers, stream: MemberStream) -> AnyRun:
        extents = self.catalog.extents(number, positions)
        runs = []
        for first, stop in self._ranges(extents):
            try:
                data = stream.read(*_byte_range(extents, first, stop))
            except DataError:
                if stream.file.read_error is not None:
                    raise
                raise self.catalog.stale_error(number) from None
            runs.append(self._cut(number, data, positions, extents, first, stop))
        return join_all(runs)

    def _read_rows(self, number: int, positions: Numbers, stream: GroupStream) -> AnyRun:
        run = stream.read(positions)
        if type(run) is RunWithFailures:
            for position, record in zip(positions.tolist(), run, strict=True):
                if type(record) is Failure:
                    record.location = describe_location(self._stage, position, self.catalog.files[number].name)
        return run

    # From bytes to records.

    def _cut(self, number: int, data: bytes, positions: Numbers, extents: Page, first: int, stop: int) -> list[Any]:
        """The records from index `first` up to `stop` of `extents`. `data` begins with the first of them."""
        file = self.catalog.files[number]
        failed = [index for index in extents.failures if first <= index < stop]
        good: Any = np.delete(np.arange(first, stop), np.array(failed) - first) if failed else slice(first, stop)
        starts = extents.starts[good] - extents.starts[first]
        checks = None if extents.checks is None else extents.checks[good]
        records = self._checked_records(number, data, starts, extents.lengths[good], checks) if len(starts) else []
        if file.entry.encoding not in ("", "bytes", "utf-8"):
            records = [line.decode(file.entry.encoding).encode(errors="surrogatepass") for line in records]
        if self.catalog.decodes_early and (decoder := decoder_of(file.reader.format)):
            records = decoder(records)
        if not failed:
            return records
        remaining = iter(records)
        return RunWithFailures(
            self._failure(file, extents.failures[index], int(positions[index]))
            if index in extents.failures
            else next(remaining)
            for index in range(first, stop)
        )

    def _checked_records(
        self, number: int, data: bytes, starts: Numbers, lengths: Numbers, checks: Numbers | None
    ) -> list[Any]:
        format = self.catalog.files[number].reader.format
        assert isinstance(format, IndexableFormat)
        try:
            records = format.cut(data, starts.tolist(), (starts + lengths).tolist())
        except DataError:
            raise self.catalog.stale_error(number) from None
        if checks is None:
            is_right = starts[-1] + lengths[-1] <= len(data)
        else:
            hashes = np.fromiter(format.hashes(records), np.uint64, len(records))
            is_right = np.array_equal(hashes.view(np.int64) & CHECK_MASK, checks)
        if not is_right:
            raise self.catalog.stale_error(number)
        return records

    def _failure(self, file: IndexedFile, message: str, position: int) -> Failure:
        return Failure(DataError(file.name + message), None, describe_location(self._stage, position, file.name))

    def _final_error(self, file: IndexedFile, position: int) -> AnyRun:
        assert file.entry.error is not None
        failure = self._failure(file, file.entry.error, position)
        failure.truncation = f"{file.name} in {self._stage}"  # It is not uncertain, since the index counts it.
        return RunWithFailures([failure])


def _byte_range(extents: Page, first: int, stop: int) -> tuple[int, int]:
    return int(extents.starts[first]), int(extents.starts[stop - 1] + extents.lengths[stop - 1])
