"""Reading the rows of one Parquet file as dicts, through pyarrow, in bounded memory.

The second half handles two kinds of times that pyarrow alone gets wrong:

- Spark and Hive store times as INT96. pyarrow reads those as 64-bit nanoseconds, which silently wrap around outside
  the years 1677 to 2262. So such columns are read a second time, in microseconds, for the times that are out of range.
- Without pandas, pyarrow refuses to convert a time that has nanoseconds, because `datetime` cannot hold them. With
  pandas, it silently drops those of a time of day, for which pandas has no type.
"""

import contextlib
import datetime
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._formats.columns import describe_missing_column, find_column
from asyncpipe.errors import DataError

# A batch is limited in values, so that converting it holds the GIL only briefly, and in bytes, to bound memory.
_MAX_BATCH_VALUES = 8192
_MAX_BATCH_BYTES = 1 << 20
# Dictionary encoding stores a repeated string once, so the metadata does not show how large rows with strings are. The
# first batch of such rows is this small, and later ones are sized by what was read.
_FIRST_BATCH_ROWS = 16
_READ_BUFFER_BYTES = 1 << 20
# The size of a column chunk includes the headers of its pages, which are not part of any row.
_PAGE_HEADER_ALLOWANCE = 1024

# Just inside the range of a 64-bit count of nanoseconds.
_EARLIEST_NANOSECOND_TIME = datetime.datetime(1677, 9, 21, 0, 12, 44)
_LATEST_NANOSECOND_TIME = datetime.datetime(2262, 4, 11, 23, 47, 16)


class ParquetFileReader:
    """Reads the row groups of one file. It belongs to one read of that file, and blocks, also in its constructor.

    A row that is too long or has no Python form is a `Failure`. pyarrow's own errors are left to the caller. pyarrow's
    threads are not used, because the file object under it serves one thread at a time.
    """

    def __init__(
        self,
        file: io.RawIOBase,
        file_name: str,
        columns: Sequence[str] | None,
        partition: Sequence[tuple[str, Any]],
        max_record_bytes: int,
        *,
        buffered: bool,
    ) -> None:
        """`columns` are the user's names, or None for all. `partition` has the columns that the file's path implies."""
        self._file_name = file_name
        self._keys = columns
        self._max_record_bytes = max_record_bytes
        buffer_size = _READ_BUFFER_BYTES if buffered else 0
        settings = {"buffer_size": buffer_size, "pre_buffer": False, "page_checksum_verification": True}
        self._file = pq.ParquetFile(file, **settings)
        self._microsecond_file = pq.ParquetFile(
            file, metadata=self._file.metadata, coerce_int96_timestamp_unit="us", **settings
        )
        self.group_count: int = self._file.num_row_groups

        schema = self._file.schema_arrow
        in_file = schema.names
        # A column in the file takes precedence over a partition column of the same name.
        in_path = {name: value for name, value in partition if name not in in_file}
        available = [*in_file, *in_path]
        # The columns of a record, in order, as the file or its path spells them.
        self._names = [self._resolve_column(name, available) for name in columns or available]
        self._partition_values = {name: value for name, value in in_path.items() if name in self._names}
        # The columns to ask pyarrow for, or None for all.
        self._selection = [name for name in dict.fromkeys(self._names) if name in in_file] if columns else None
        self._selected_or_all: list[str] = self._selection or in_file
        selected_types = (field.type for field in schema if not columns or field.name in self._names)
        self._may_lose_nanoseconds = any(map(_has_nanosecond_time_of_day, selected_types))

    def read_group(self, group: int, first_row: int) -> Iterator[tuple[list[Any], int]]:
        """Yield the group's records from `first_row` on, in lists, each with the index of the row after it."""
        where = f"{self._file_name}, row group {group}"
        metadata = self._file.metadata.row_group(group)
        row_count = metadata.num_rows
        if first_row >= row_count:
            return
        all_chunks = [metadata.column(index) for index in range(metadata.num_columns)]
        # The path of a column chunk is the column's name, followed by a dotted path if the column is nested.
        prefixes = tuple(f"{name}." for name in self._names)
        chunks = [chunk for chunk in all_chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        max_rows = self._max_batch_rows(chunks, row_count, where)
        has_strings = any(chunk.physical_type.endswith("BYTE_ARRAY") for chunk in chunks)
        first_batch_rows = min(max_rows, _FIRST_BATCH_ROWS) if has_strings else max_rows
        int96_table = self._read_int96_columns(group, chunks)

        end = 0
        batches = self._file.iter_batches(
            first_batch_rows, row_groups=[group], columns=self._selection, use_threads=False
        )
        for batch in batches:
            start = end
            end += batch.num_rows
            rows_that_fit = _MAX_BATCH_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size())
            self._file.reader.set_batch_size(max(1, min(max_rows, rows_that_fit)))
            if end <= first_row:  # pyarrow cannot seek within a row group
                continue
            batch = self._arrange_columns(batch).slice(max(0, first_row - start))
            yield self._convert_batch(batch, max(start, first_row), int96_table, where), end
        if end != row_count:
            raise DataError(f"{where}: the file is damaged: it gives {end} of {row_count} rows; replace it")

    def _resolve_column(self, name: str, available: list[str]) -> str:
        """The file's spelling of the column `name`."""
        found = find_column(name, available)
        if not found:
            raise DataError(f"{self._file_name}: {describe_missing_column(name, 'columns', available)}")
        if len(found) > 1:
            raise DataError(f"{self._file_name}: the file has {name!r} twice; leave it out of columns=")
        return available[found[0]]

    def _max_batch_rows(self, chunks: list[Any], row_count: int, where: str) -> int:
        """How many average rows fit in a batch. Raises if even the average is too long, before anything is read."""
        row_bytes: int = sum(chunk.total_uncompressed_size for chunk in chunks) // row_count
        if row_bytes > self._max_record_bytes + _PAGE_HEADER_ALLOWANCE * len(chunks):
            raise self._too_long_error(where)
        row_values: int = sum(chunk.num_values for chunk in chunks) // row_count
        return max(1, min(_MAX_BATCH_VALUES // max(1, row_values), _MAX_BATCH_BYTES // max(1, row_bytes)))

    def _read_int96_columns(self, group: int, chunks: list[Any]) -> Any:
        """A table of the group's columns that contain INT96 times, in microseconds, or None if there are none."""
        paths = [f"{chunk.path_in_schema}." for chunk in chunks if chunk.physical_type == "INT96"]
        names = [name for name in self._selected_or_all if any(path.startswith(f"{name}.") for path in paths)]
        return self._microsecond_file.read_row_group(group, names, use_threads=False) if names else None

    def _arrange_columns(self, batch: Any) -> Any:
        """Add the partition columns, and give the columns the user's order and spelling."""
        for name, value in self._partition_values.items():
            batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
        if self._keys:
            batch = batch.select(self._names).rename_columns(list(self._keys))
        return batch

    def _convert_batch(self, batch: Any, first_row: int, int96_table: Any, where: str) -> list[Any]:
        """The records of `batch`. If any row may fail, the rows are converted one by one to find out which."""
        if batch.get_total_buffer_size() <= self._max_record_bytes:
            try:
                return self._convert(batch, first_row, int96_table)
            except (ValueError, OverflowError):
                pass
        records = []
        for index in range(batch.num_rows):
            row = first_row + index
            records.append(self._convert_row(batch.slice(index, 1), row, int96_table, f"{where}, row {row}"))
        return as_run(records)

    def _convert_row(self, batch: Any, row: int, int96_table: Any, where: str) -> dict[str, Any] | Failure:
        if batch.nbytes > self._max_record_bytes:
            return Failure(self._too_long_error(where))
        try:
            return self._convert(batch, row, int96_table)[0]
        except (ValueError, OverflowError) as error:
            problem = f"a value has no Python form ({error}); leave its column out of columns="
            return Failure(DataError(f"{where}: {problem}"))

    def _convert(self, batch: Any, first_row: int, int96_table: Any) -> list[dict[str, Any]]:
        microsecond_columns = {}
        if int96_table:
            int96_names = int96_table.column_names
            for index, name in enumerate(self._names):
                if name in int96_names:
                    microsecond_columns[index] = int96_table[name].slice(first_row, batch.num_rows)
        return _to_dicts(batch, microsecond_columns, may_lose_nanoseconds=self._may_lose_nanoseconds)

    def _too_long_error(self, where: str) -> DataError:
        limit = self._max_record_bytes
        return DataError(f"{where}: a row is longer than max_record_bytes ({limit:,}); raise that limit")


# Converting to Python values


def _to_dicts(batch: Any, microsecond_columns: dict[int, Any], *, may_lose_nanoseconds: bool) -> list[dict[str, Any]]:
    """The rows of `batch`. Raises `ValueError` or `OverflowError` if a value has no Python form.

    `microsecond_columns` has the second reading of each INT96 column, by the column's index in `batch`.
    """
    overflowed = {
        index: column
        for index, column in microsecond_columns.items()
        if not _can_cast(column, batch.column(index).type)
    }
    if not overflowed and not may_lose_nanoseconds:
        try:
            return list(batch.to_pylist())
        except ValueError:  # a time has nanoseconds
            pass
    columns = list(map(_column_values, batch.columns))
    for index, column in overflowed.items():
        columns[index] = _replace_overflowed_times(columns[index], column.to_pylist())
    return [dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True)]


def _can_cast(column: Any, arrow_type: Any) -> bool:
    try:
        column.cast(arrow_type)
    except pa.ArrowException:
        return False
    return True


def _replace_overflowed_times(in_nanoseconds: Any, in_microseconds: Any) -> Any:
    """Merge two readings of one value, at any depth: a time comes from the first unless it is out of that range."""
    if isinstance(in_microseconds, datetime.datetime):
        in_range = _EARLIEST_NANOSECOND_TIME <= in_microseconds.replace(tzinfo=None) <= _LATEST_NANOSECOND_TIME
        return in_nanoseconds if in_range else in_microseconds
    if isinstance(in_microseconds, dict):
        return {key: _replace_overflowed_times(in_nanoseconds[key], value) for key, value in in_microseconds.items()}
    if isinstance(in_microseconds, list | tuple):
        return type(in_microseconds)(map(_replace_overflowed_times, in_nanoseconds, in_microseconds))
    return in_nanoseconds


def _column_values(column: Any) -> list[Any]:
    """Like `column.to_pylist()`, but a time with nanoseconds is neither refused nor rounded."""
    if not _has_nanosecond_time_of_day(column.type):
        with contextlib.suppress(ValueError):
            return list(column.to_pylist())
    return list(map(_exact_value, column))


def _exact_value(scalar: Any) -> Any:
    """Likewise, for `scalar.as_py()`."""
    if not scalar.is_valid:
        return None
    arrow_type = scalar.type
    if _is_in_nanoseconds(arrow_type):
        return _to_time(scalar)
    if isinstance(scalar, pa.MapScalar):
        return [(_exact_value(pair[0]), _exact_value(pair[1])) for pair in scalar.values]
    if isinstance(scalar, pa.ListScalar):
        return list(map(_exact_value, scalar.values))
    if isinstance(scalar, pa.StructScalar):
        fields = {field.name: _exact_value(scalar[index]) for index, field in enumerate(arrow_type)}
        if len(fields) < arrow_type.num_fields:
            raise ValueError("a struct has two fields of one name")
        return fields
    if _is_plain_extension(arrow_type) and any(map(_is_in_nanoseconds, _leaf_types(arrow_type))):
        return _exact_value(scalar.value)
    return scalar.as_py()


def _to_time(scalar: Any) -> Any:
    """A value of pandas' or Python's type if that can hold it exactly, and otherwise of NumPy's, which is in UTC."""
    nanoseconds = scalar.value
    if nanoseconds % 1000 == 0 or not pa.types.is_time(scalar.type):
        with contextlib.suppress(ValueError):
            return scalar.as_py()
    if pa.types.is_timestamp(scalar.type):
        return np.datetime64(nanoseconds, "ns")
    return np.timedelta64(nanoseconds, "ns")


def _is_in_nanoseconds(arrow_type: Any) -> bool:
    return getattr(arrow_type, "unit", None) == "ns"


def _has_nanosecond_time_of_day(arrow_type: Any) -> bool:
    return pa.time64("ns") in _leaf_types(arrow_type)


def _leaf_types(arrow_type: Any) -> list[Any]:
    if _is_plain_extension(arrow_type):
        return _leaf_types(arrow_type.storage_type)
    members = [arrow_type.field(index).type for index in range(arrow_type.num_fields)]
    return [leaf for member in members for leaf in _leaf_types(member)] or [arrow_type]


def _is_plain_extension(arrow_type: Any) -> bool:
    """Whether it is an extension type for whose values the user has no class of their own."""
    if isinstance(arrow_type, pa.ExtensionType):
        return arrow_type.__arrow_ext_scalar_class__() is pa.ExtensionScalar
    return isinstance(arrow_type, pa.BaseExtensionType)
