"""Reading the rows of one Parquet file in blocks, through pyarrow, in bounded memory.

pyarrow decodes a row group in *batches*, without the GIL. A batch of numbers becomes one block, and is not copied. A
batch of which Python objects must be made is cut into several blocks, so that none holds the GIL for long.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from asyncpipe._elements.columns import ColumnRun
from asyncpipe._elements.table import Table, object_column
from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._formats.base import Records
from asyncpipe._formats.columns import describe_missing_column, find_column
from asyncpipe._formats.parquet import layout, values
from asyncpipe._formats.parquet.files import SeekableFile
from asyncpipe._formats.parquet.times import repair_int96_times
from asyncpipe._io.remote.ranges import Range
from asyncpipe.errors import DataError

# A block has objects for at most about so many values and bytes. A *step* is as many rows as fit in these limits. Every
# batch is a whole number of steps, and damage ends a file at the start of the step that it is found in.
_STEP_VALUES = 8192
_STEP_BYTES = 1 << 20
# Dictionary encoding stores a repeated string once, so the metadata does not show how large rows with strings are. The
# first batch of such rows is this small, and later ones are sized by what was read.
_FIRST_BATCH_ROWS = 16
_NUMBER_BYTES = 8  # The most that a decoded number takes.
_NARROW_TYPES = ("BOOLEAN", "INT32", "FLOAT")  # These take half of that at most.
_READ_BUFFER_BYTES = 1 << 20
# For `GroupSize`: up to so much of a column is held, so many times: fetched, buffered, unpacked and decoded.
_COLUMN_READER_BYTES = 2 << 20
_COLUMN_READER_COPIES = 4
# The size of a column chunk includes the headers of its pages, which are not part of any row.
_PAGE_HEADER_ALLOWANCE = 1024


class GroupSize(NamedTuple):
    """An immutable measure of a row group with all its columns. `block_shuffle`'s order depends on it for good."""

    number: int
    row_count: int
    decoded_bytes: int
    reader_bytes: int  # About the memory that reading through it takes.


class _Group(NamedTuple):
    """An immutable description of the chosen columns of a row group."""

    number: int
    where: str  # Its name in errors.
    row_count: int
    row_strings: int  # The number of strings in an average row, rounded up.
    row_bytes: int  # An estimate of the size of a decoded row.
    step_rows: int
    int96_table: Any = None  # The columns that contain INT96 times, in microseconds.


class ParquetFileReader:
    """Reads the row groups of one file. It belongs to one read of that file, and blocks, also in its constructor.

    A row that is too long or has no Python form is a `Failure`. pyarrow's own errors are left to the caller. pyarrow's
    threads are not used, because the file object under it serves one thread at a time.
    """

    def __init__(
        self,
        file: SeekableFile,
        file_name: str,
        columns: Sequence[str] | None,
        partition: Sequence[tuple[str, Any]],
        *,
        arrays: bool,
        max_record_bytes: int,
        block_bytes: int,
        metadata: Any = None,
    ) -> None:
        """`columns` are the user's names, or None for all. `partition` has the columns that the file's path implies.

        Given the `metadata`, it does not read the footer.
        """
        self._file = file
        self._file_name = file_name
        self._arrays = arrays
        self._max_record_bytes = max_record_bytes
        # The rows of a batch that is within the limit for one row need not be measured.
        self._batch_bytes = min(block_bytes, max_record_bytes // 2)
        parquet_file = _open(file, metadata=metadata)
        self._reader = parquet_file.reader
        self._metadata = parquet_file.metadata
        self.group_count: int = parquet_file.num_row_groups

        schema = parquet_file.schema_arrow
        in_file = schema.names
        # A column in the file takes precedence over a partition column of the same name.
        in_path = {name: value for name, value in partition if name not in in_file}
        available = [*in_file, *in_path]
        # The keys of a record, in order, each with the name of its column as the file or its path spells it.
        self._names = {key: self._resolve_column(key, available) for key in columns or available}
        self._partition_values = {key: in_path[name] for key, name in self._names.items() if name in in_path}
        self._partition_bytes = sum(map(_partition_value_bytes, self._partition_values.values()))
        self._file_names = {key: name for key, name in self._names.items() if name not in in_path}
        chosen = set(self._file_names.values())
        self._has_dictionaries = any(layout.has_dictionary(field.type) for field in schema if field.name in chosen)

        # A nested column has several leaves, and each leaf has a chunk in every row group.
        owners = [path[0] for path in self._reader.column_paths]
        self._leaves = [leaf for leaf, name in enumerate(owners) if name in chosen]
        types = {leaf: parquet_file.schema.column(leaf).physical_type for leaf in self._leaves}
        self._is_string = [name.endswith("BYTE_ARRAY") for name in types.values()]
        self._value_bytes = [_NUMBER_BYTES // 2 if name in _NARROW_TYPES else _NUMBER_BYTES for name in types.values()]
        with_int96 = {owners[leaf] for leaf, name in types.items() if name == "INT96"}
        self._int96_leaves = [leaf for leaf in self._leaves if owners[leaf] in with_int96]
        if with_int96:
            self._microsecond_reader = _open(file, metadata=self._metadata, coerce_int96_timestamp_unit="us").reader

    def plan(self, first_group: int, first_row: int, stop_group: int | None = None) -> Iterator[tuple[int, int]]:
        """Each row group that has rows from this position on, and the first such row. Each must be read in its turn."""
        groups = range(first_group, self.group_count if stop_group is None else stop_group)
        self._file.plan(self._chunk_ranges(group) for group, _ in self._groups_with_rows(groups, first_row))
        return self._groups_with_rows(groups, first_row)

    def measure_groups(self) -> Iterator[GroupSize]:
        """The size of each row group that has rows. It raises where reading would, as far as the footer tells."""
        for number, _ in self._groups_with_rows(range(self.group_count), 0):
            row_count = self._describe_group(number).row_count
            group = self._metadata.row_group(number)
            chunks = list(map(group.column, range(group.num_columns)))
            sizes = [max(chunk.total_uncompressed_size, _NUMBER_BYTES * chunk.num_values) for chunk in chunks]
            reader_bytes = sum(_COLUMN_READER_COPIES * min(size, _COLUMN_READER_BYTES) for size in sizes)
            yield GroupSize(number, row_count, sum(sizes), reader_bytes)

    def read_group(self, number: int, first_row: int) -> Iterator[tuple[Records, int]]:
        """Yield the group's records from `first_row` on, in blocks, each with the index of the row after it."""
        group = self._describe_group(number)
        self._file.begin_group()
        if self._int96_leaves:
            table = self._microsecond_reader.read_row_group(number, self._int96_leaves, use_threads=False)
            group = group._replace(int96_table=table)
        end = 0
        for batch, end, size in self._batches(group):
            if end <= first_row:  # pyarrow cannot seek within a row group
                continue
            start = max(end - batch.num_rows, first_row)
            yield from self._blocks(group, batch.slice(batch.num_rows - (end - start)), start, size)
            first_row = end
        if end != group.row_count:
            raise DataError(f"{group.where}: the file is damaged: it gives {end} of {group.row_count} rows; replace it")

    # The metadata.

    def _resolve_column(self, name: str, available: list[str]) -> str:
        """The file's spelling of the column `name`."""
        found = find_column(name, available)
        if not found:
            raise DataError(f"{self._file_name}: {describe_missing_column(name, 'columns', available)}")
        if len(found) > 1:
            raise DataError(f"{self._file_name}: the file has {name!r} twice; leave it out of columns=")
        return available[found[0]]

    def _groups_with_rows(self, numbers: range, first_row: int) -> Iterator[tuple[int, int]]:
        for number in numbers:
            if first_row < self._metadata.row_group(number).num_rows:
                yield number, first_row
            first_row = 0

    def _chunks(self, number: int) -> list[Any]:
        return list(map(self._metadata.row_group(number).column, self._leaves))

    def _chunk_ranges(self, number: int) -> list[Range]:
        try:
            chunks = self._chunks(number)
        except (IndexError, OSError, pa.ArrowException):  # The damage is reported when that group's turn comes.
            return []
        ranges = []
        for chunk in chunks:
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
            ranges.append((start, start + chunk.total_compressed_size))
        return ranges

    def _describe_group(self, number: int) -> _Group:
        """Raises if even the average row is too long, before anything is unpacked."""
        where = f"{self._file_name}, row group {number}"
        row_count = self._metadata.row_group(number).num_rows
        chunks = self._chunks(number)
        row_bytes = sum(chunk.total_uncompressed_size for chunk in chunks) // row_count
        if row_bytes > self._max_record_bytes + _PAGE_HEADER_ALLOWANCE * len(chunks):
            raise self._too_long_error(where)
        value_counts = [chunk.num_values for chunk in chunks]
        row_values = max(1, sum(value_counts) // row_count)
        row_strings = math.ceil(sum(itertools.compress(value_counts, self._is_string)) / row_count)
        step_rows = max(1, min(_STEP_VALUES // row_values, _STEP_BYTES // max(1, row_bytes)))
        decoded_bytes = sum(map(operator.mul, value_counts, self._value_bytes)) // row_count
        return _Group(number, where, row_count, row_strings, max(row_bytes, decoded_bytes, 1), step_rows)

    # Batches.

    def _batches(self, group: _Group) -> Iterator[tuple[Any, int, int]]:
        """Yield each batch, the index of the row after it, and its size. After damage, the first ones come again."""
        try:
            yield from self._decode(group, in_steps=False)
        except Exception:
            if self._file.read_error is not None:
                raise
            # The batch that failed may begin with good rows, and how many are given must not depend on its size.
            yield from self._decode(group, in_steps=True)

    def _decode(self, group: _Group, *, in_steps: bool) -> Iterator[tuple[Any, int, int]]:
        if group.row_strings:
            batch_rows = min(group.step_rows, _FIRST_BATCH_ROWS)
        else:
            batch_rows = group.step_rows if in_steps else self._long_batch_rows(group, 0, 0)
        end = 0
        for batch in self._reader.iter_batches(batch_rows, [group.number], self._leaves, use_threads=False):
            end += batch.num_rows
            size = batch.get_total_buffer_size()
            dictionaries = layout.dictionary_arrays(batch) if self._has_dictionaries else []
            dictionary_bytes = sum(array.dictionary.get_total_buffer_size() for array in dictionaries)
            own_bytes = max(1, size - dictionary_bytes)
            batch_rows = max(1, _STEP_BYTES * batch.num_rows // own_bytes)
            if batch_rows >= group.step_rows:
                row_bytes = own_bytes // max(1, batch.num_rows)
                batch_rows = group.step_rows if in_steps else self._long_batch_rows(group, row_bytes, dictionary_bytes)
            self._reader.set_batch_size(batch_rows)
            yield batch, end, own_bytes + sum(map(layout.decoded_bytes, dictionaries))

    def _long_batch_rows(self, group: _Group, seen_row_bytes: int, dictionary_bytes: int) -> int:
        """The number of rows, in whole steps, for the next batch, given the sizes that were seen in the last."""
        row_bytes = max(seen_row_bytes, group.row_bytes)
        rows = self._batch_bytes // row_bytes
        if group.row_strings:  # The next strings may be far longer.
            rows = min(rows, _STEP_VALUES // group.row_strings)
        # pyarrow copies the dictionaries for each batch, so a batch is made at least as large as they are.
        rows = max(rows, dictionary_bytes // row_bytes)
        return max(1, rows // group.step_rows) * group.step_rows

    # Blocks.

    def _blocks(self, group: _Group, batch: Any, first_row: int, size: int) -> Iterator[tuple[Records, int]]:
        """Yield the blocks of a batch whose rows take at most `size` bytes in all."""
        may_be_too_long = size + self._partition_bytes > self._max_record_bytes
        columns = self._numeric_columns(batch)
        others = [batch.column(name) for key, name in self._file_names.items() if key not in columns]
        block_count = max(sum(map(values.count_objects, others)) / _STEP_VALUES, size / _STEP_BYTES) if others else 1
        block_rows = math.ceil(batch.num_rows / max(1, round(block_count)))
        for start in range(0, batch.num_rows, block_rows):
            part = batch.slice(start, block_rows)
            if block_rows < batch.num_rows:
                columns = self._numeric_columns(part)
            row = first_row + start
            run = None
            if not (may_be_too_long and self._has_long_row(part)):
                with contextlib.suppress(ValueError, OverflowError):
                    run = self._to_run(group, part, row, columns)
            if run is None:
                yield from self._blocks_with_failures(group, part, row)
            else:
                yield run, row + part.num_rows

    def _blocks_with_failures(self, group: _Group, batch: Any, first_row: int) -> Iterator[tuple[Records, int]]:
        for start in range(0, batch.num_rows, group.step_rows):
            part = batch.slice(start, group.step_rows)
            row = first_row + start
            yield as_run(self._records_or_failures(group, part, row)), row + part.num_rows

    def _records_or_failures(self, group: _Group, batch: Any, first_row: int) -> list[Any]:
        """A record or a `Failure` for each row. The batch is halved until the rows that fail stand alone."""
        where = f"{group.where}, row {first_row}"
        error = self._too_long_error(where)
        if self._bytes_of_rows(batch) <= self._max_record_bytes:
            try:
                run = self._to_run(group, batch, first_row, self._numeric_columns(batch))
                return run.rows()
            except (ValueError, OverflowError) as cause:
                error = DataError(f"{where}: a value has no Python form ({cause}); leave its column out of columns=")
        if batch.num_rows == 1:
            return [Failure(error)]
        half = batch.num_rows // 2
        records = self._records_or_failures(group, batch.slice(0, half), first_row)
        return records + self._records_or_failures(group, batch.slice(half), first_row + half)

    def _has_long_row(self, batch: Any) -> bool:
        if self._bytes_of_rows(batch) <= self._max_record_bytes:
            return False
        half = batch.num_rows // 2
        return half == 0 or self._has_long_row(batch.slice(0, half)) or self._has_long_row(batch.slice(half))

    def _bytes_of_rows(self, batch: Any) -> int:
        """The size of one row, or a bound for that of each of several. Of a dictionary, only what is used counts."""
        batch = batch.select(list(self._file_names.values()))
        try:
            size = int(batch.nbytes) + self._partition_bytes
        except pa.ArrowTypeError:  # pyarrow cannot measure a slice of every type.
            size = int(batch.get_total_buffer_size())
            if size > self._max_record_bytes:
                raise
            return size
        for array in layout.dictionary_arrays(batch) if self._has_dictionaries else ():
            size += layout.decoded_bytes(array) - array.dictionary.nbytes
        return size

    def _too_long_error(self, where: str) -> DataError:
        limit = self._max_record_bytes
        return DataError(f"{where}: a row is longer than max_record_bytes ({limit:,}); raise that limit")

    # Columns.

    def _numeric_columns(self, batch: Any) -> dict[str, Any]:
        """By key, those of the batch's columns for which no objects need to be made."""
        columns = {}
        for key, name in self._file_names.items():
            column = values.numeric_column(batch.column(name), arrays=self._arrays)
            if column is not None:
                columns[key] = column
        return columns

    def _to_run(self, group: _Group, batch: Any, first_row: int, numeric_columns: dict[str, Any]) -> ColumnRun:
        """Raises `ValueError` or `OverflowError` if a value has no Python form."""
        columns = {}
        for key, name in self._names.items():
            if key in numeric_columns:
                columns[key] = numeric_columns[key]
            elif key in self._partition_values:
                value = self._partition_values[key]
                columns[key] = np.full(batch.num_rows, value, np.int64 if type(value) is int else object)
            else:
                array = batch.column(name)
                objects = values.to_objects(array, arrays=self._arrays)
                if group.int96_table is not None and name in group.int96_table.column_names:
                    objects = repair_int96_times(
                        objects, array.type, group.int96_table[name].slice(first_row, len(array))
                    )
                columns[key] = object_column(objects)
        return ColumnRun(Table(columns, () if self._arrays else columns))


def parse_footer(footer: bytes) -> Any:
    """The metadata in a file's last bytes."""
    return pq.read_metadata(pa.BufferReader(footer))


def _open(file: SeekableFile, **settings: Any) -> Any:
    return pq.ParquetFile(
        file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True, **settings
    )


def _partition_value_bytes(value: int | str | None) -> int:
    """Its size as a value of an Arrow array."""
    if isinstance(value, str):
        return len(value.encode()) + 4
    return 0 if value is None else _NUMBER_BYTES
