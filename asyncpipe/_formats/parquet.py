"""Parquet rows, through pyarrow."""

import dataclasses
import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from asyncpipe._checkpoint.schemas import count
from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._formats import parquet_tables
from asyncpipe._formats.columns import find, missing
from asyncpipe._formats.reader import Block, Cursor, Format
from asyncpipe._io.local import LocalFile
from asyncpipe._io.names import File
from asyncpipe._io.storage import Storage
from asyncpipe._io.stream import Stream
from asyncpipe._util.extras import require
from asyncpipe.errors import DataError

_BLOCK_CELLS = 8192
_BATCH_BYTES = 1 << 20
_FIRST_ROWS = 16


class _File(io.RawIOBase):
    """`stream` as pyarrow wants it. Keeps the error of a failed read, which must not be taken for damage."""

    def __init__(self, stream: Stream, size: int) -> None:
        self._stream, self._size = stream, size
        self.error: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._stream.seek(offset + (0, self._stream.offset, self._size)[whence])
        return self._stream.offset

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._stream.offset)
        try:
            return self._stream.take(left if size < 0 else min(size, left))
        except Exception as error:
            self.error = error
            raise


@dataclasses.dataclass(frozen=True)
class Parquet(Format):
    """A cursor is 0, a row group, and a row in it."""

    stored_name = "Parquet"
    stored_fields = ("columns", "max_record_bytes", "partition")
    cursor_schema = (count, count, count)

    columns: tuple[str, ...] | None
    max_record_bytes: int
    partition: tuple[tuple[str, Any], ...] = ()  # of the one file that it is for

    block_bytes = 1 << 16

    def files(self, patterns: Sequence[str], storage: Storage) -> list[list[File] | Exception]:
        return parquet_tables.files(patterns, storage)

    def for_file(self, file: File) -> Format:
        return dataclasses.replace(self, partition=file.partition)

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        parquet = require("pyarrow.parquet", "read_parquet")
        size = stream.raw.size()
        if size is None:
            raise DataError(
                f"{stream.name}: Parquet is read from its end, but this has no known size, or comes with a "
                "Content-Encoding; download it first"
            )
        if size == 0:
            raise DataError(f"{stream.name}: the file is empty, which no Parquet file is; write it again")
        file = _File(stream, size)
        _, first_group, first_row = cursor or (0, 0, 0)
        place = "footer"
        try:
            # Buffered, the columns are read in turns a page at a time, which would cost a remote file a request each.
            buffer_size = _BATCH_BYTES if isinstance(stream.raw, LocalFile) else 0
            settings = {"buffer_size": buffer_size, "pre_buffer": False, "page_checksum_verification": True}
            reader = parquet.ParquetFile(file, **settings)
            coarse = parquet.ParquetFile(file, metadata=reader.metadata, coerce_int96_timestamp_unit="us", **settings)
            own = reader.schema_arrow.names
            names = self._names(own + [key for key, _ in self.partition if key not in own], stream.name)
            for group in range(first_group, reader.num_row_groups):
                place = f"row group {group}"
                for records, row in self._group(reader, coarse, group, first_row, names, f"{stream.name}, {place}"):
                    yield records, (0, group, row)
                first_row = 0
        except DataError:
            raise
        except Exception as error:
            raise file.error or DataError(
                f"{stream.name}, {place}: the file is damaged, truncated or not Parquet ({str(error).strip()})"
            ) from None

    def _names(self, header: list[str], where: str) -> list[str]:
        """The wanted columns, as the file spells them."""
        names = []
        for name in self.columns or header:
            found = find(name, header)
            if len(found) != 1:
                problem = f"the file has {name!r} twice; leave it out of columns=" if found else None
                raise DataError(f"{where}: {problem or missing(name, 'columns', header)}")
            names.append(header[found[0]])
        return names

    def _group(
        self, reader: Any, coarse: Any, group: int, first: int, names: list[str], where: str
    ) -> Iterator[tuple[Any, int]]:
        """Blocks of the group's rows from `first` on, each with the number of the row after it.

        `coarse` reads the same file, with its INT96 times in microseconds.
        """
        import pyarrow

        from asyncpipe._formats import parquet_times

        details = reader.metadata.row_group(group)
        if first >= details.num_rows:
            return
        chunks = [details.column(at) for at in range(details.num_columns)]
        prefixes = tuple(f"{name}." for name in names)
        chunks = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        row_bytes = sum(chunk.total_uncompressed_size for chunk in chunks) // details.num_rows
        if row_bytes > self.max_record_bytes + 1024 * len(chunks):  # pages have headers
            raise DataError(f"{where}: {self._too_long()}")
        row_cells = max(1, sum(chunk.num_values for chunk in chunks) // details.num_rows)
        most = max(1, min(_BLOCK_CELLS // row_cells, _BATCH_BYTES // max(1, row_bytes)))
        # A dictionary stores a repeated value once, so the size of strings shows only as they are read.
        rows = min(most, _FIRST_ROWS) if any(chunk.physical_type.endswith("BYTE_ARRAY") for chunk in chunks) else most
        end = 0
        own = reader.schema_arrow.names
        constants = {key: value for key, value in self.partition if key in names and key not in own}
        wanted = [name for name in dict.fromkeys(names) if name in own] if self.columns else None
        int96 = [f"{chunk.path_in_schema}." for chunk in chunks if chunk.physical_type == "INT96"]
        dated = [name for name in wanted or own if any(path.startswith(f"{name}.") for path in int96)]
        dates = coarse.read_row_group(group, dated, use_threads=False) if dated else None

        def converted(batch: Any, start: int) -> list[Any]:
            beside = {
                at: dates[name].slice(start, batch.num_rows) for at, name in enumerate(names) if dates and name in dated
            }
            return parquet_times.rows(batch, beside)

        for batch in reader.iter_batches(rows, row_groups=[group], columns=wanted, use_threads=False):
            start, end = end, end + batch.num_rows
            fit = _BATCH_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size())
            reader.reader.set_batch_size(max(1, min(most, fit)))
            if end <= first:
                continue
            for key, value in constants.items():
                batch = batch.append_column(key, pyarrow.repeat(value, batch.num_rows))
            if self.columns:
                batch = batch.select(names).rename_columns(list(self.columns))
            start, batch = max(start, first), batch.slice(max(0, first - start))
            if batch.get_total_buffer_size() <= self.max_record_bytes:
                try:
                    records = converted(batch, start)
                except (ValueError, OverflowError):
                    pass
                else:
                    yield records, end
                    continue
            singly = ((batch.slice(at - start, 1), at) for at in range(start, end))
            yield (
                as_run([self._row(row, partial(converted, row, at), f"{where}, row {at}") for row, at in singly]),
                end,
            )
        if end != details.num_rows:
            raise DataError(f"{where}: the file is damaged: it gives {end} of {details.num_rows} rows; replace it")

    def _row(self, batch: Any, convert: Callable[[], list[Any]], where: str) -> Any:
        if batch.nbytes > self.max_record_bytes:
            return Failure(DataError(f"{where}: {self._too_long()}"))
        try:
            return convert()[0]
        except (ValueError, OverflowError) as error:
            return Failure(
                DataError(f"{where}: a value has no Python form ({error}); leave its column out of columns=")
            )

    def _too_long(self) -> str:
        return f"a row is longer than max_record_bytes ({self.max_record_bytes:,}); raise that limit"
