"""Parquet: the format, and finding the files of a table that is stored as a folder.

`parquet_rows.py` reads the rows. It imports pyarrow, which is optional, so it is loaded only when a file is read.
"""

import contextlib
import dataclasses
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from asyncpipe._checkpoint.schemas import count
from asyncpipe._formats.base import Block, Cursor, Format, Listing, listing_or_error
from asyncpipe._io.byte_reader import ByteReader, LocalFile
from asyncpipe._io.paths import File, UrlParts, is_http, is_url
from asyncpipe._io.storage import Storage, expand, list_recursively, look_up
from asyncpipe._util.extras import require
from asyncpipe.errors import DataError

# How Hive, Spark and pyarrow spell a null in the name of a partition's folder.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# An integer as a writer would spell it, and short enough for int64. "01234" does not match, so it stays text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclasses.dataclass(frozen=True)
class Parquet(Format):
    """The format of `read_parquet`: each row is a record. Immutable.

    A cursor is `(0, row group, row within that group)`. The offset is 0 because a read always begins with the footer.
    """

    stored_name = "Parquet"
    stored_fields = ("columns", "max_record_bytes", "partition")
    cursor_schema = (count, count, count)
    block_bytes = 1 << 16

    columns: tuple[str, ...] | None
    max_record_bytes: int
    # The names and values of the partition columns of one file. Only `for_file` sets it.
    partition: tuple[tuple[str, Any], ...] = ()

    def files(self, patterns: Sequence[str], storage: Storage) -> list[Listing]:
        """As for other formats, except that a pattern that names a folder stands for the table in it."""
        known_files = _find_remote_files(patterns, storage)
        listings = []
        for pattern in patterns:
            list_files = expand if pattern in known_files else _list_table_or_pattern
            listings.append(listing_or_error(list_files, pattern, storage))
        return listings

    def for_file(self, file: File) -> Format:
        return dataclasses.replace(self, partition=file.partition)

    def blocks(self, stream: ByteReader, cursor: Cursor | None) -> Iterator[Block]:
        require("pyarrow.parquet", "read_parquet")
        from asyncpipe._formats.parquet_rows import ParquetFileReader

        file = _StreamFile(stream, _file_size(stream))
        _, first_group, first_row = cursor or (0, 0, 0)
        part = "footer"  # what an error names
        try:
            # With buffering, pyarrow alternates between the columns a page at a time. For a remote file, each page
            # would then cost a request.
            buffered = isinstance(stream.raw, LocalFile)
            reader = ParquetFileReader(
                file, stream.name, self.columns, self.partition, self.max_record_bytes, buffered=buffered
            )
            for group in range(first_group, reader.group_count):
                part = f"row group {group}"
                for records, next_row in reader.read_group(group, first_row):
                    yield records, (0, group, next_row)
                first_row = 0
        except DataError:
            raise
        except Exception as error:
            raise file.read_error or DataError(
                f"{stream.name}, {part}: the file is damaged, truncated or not Parquet ({str(error).strip()})"
            ) from None


def _file_size(stream: ByteReader) -> int:
    size = stream.raw.size()
    if size is None:
        raise DataError(
            f"{stream.name}: Parquet is read from its end, but this has no known size, or comes with a "
            "Content-Encoding; download it first"
        )
    if size == 0:
        raise DataError(f"{stream.name}: the file is empty, which no Parquet file is; write it again")
    return size


class _StreamFile(io.RawIOBase):
    """A stream as the seekable file object that pyarrow reads from. It belongs to one read of a file, and blocks.

    It keeps the error of a failed read in `read_error`, so that a network fault is not reported as a damaged file.
    """

    def __init__(self, stream: ByteReader, size: int) -> None:
        self._stream = stream
        self._size = size
        self.read_error: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._stream.offset
        elif whence == io.SEEK_END:
            offset += self._size
        self._stream.seek(offset)
        return self._stream.offset

    def read(self, size: int = -1) -> bytes:
        remaining = max(0, self._size - self._stream.offset)
        try:
            return self._stream.take(remaining if size < 0 else min(size, remaining))
        except Exception as error:
            self.read_error = error
            raise


# Tables that are stored as folders


def _find_remote_files(patterns: Sequence[str], storage: Storage) -> set[str]:
    """The patterns that are the URLs of single files. Asking about all of them at once saves listing each in turn."""
    urls = [pattern for pattern in patterns if is_url(pattern) and not is_http(pattern) and "*" not in pattern]
    # After an error, each pattern is listed by itself, and the error is then reported for the right one.
    with contextlib.suppress(OSError):
        return {file.path for file in look_up(urls, storage) if file is not None}
    return set()


def _list_table_or_pattern(pattern: str, storage: Storage) -> list[File]:
    """The files of the table if `pattern` names a folder that has some, and otherwise the files that it matches."""
    # A web server is asked for an index page only if the URL ends in a slash.
    if "*" in pattern or (is_http(pattern) and not UrlParts.of(pattern).path.endswith("/")):
        return expand(pattern, storage)
    try:
        found = list_recursively(pattern, storage, _is_part_of_table)
    except PermissionError:
        if not is_url(pattern) or pattern.endswith("/"):
            raise
        # A bucket may forbid listing and still allow reading, and the pattern may be a file or a range of names.
        found = []
    return _add_partition_columns(found) or expand(pattern, storage)


def _is_part_of_table(name: str) -> bool:
    """False for the files and folders that writers keep beside the data, such as `_SUCCESS` and `.part.crc`."""
    return not name.startswith(("_", "."))


def _add_partition_columns(found: list[tuple[File, list[str]]]) -> list[File]:
    """Set `partition` on each file, given the names of the folders between the table's root and the file.

    Every file gets every column of the table, as None if its path lacks it. A column has ints if all of its values are
    spelled like integers, and otherwise text.
    """
    partitions = [_parse_partition(folders) for _, folders in found]
    converters: dict[str, type] = {}
    for partition in partitions:
        for column, value in partition.items():
            converters.setdefault(column, int)
            if value is not None and not _INTEGER.fullmatch(value):
                converters[column] = str

    files = []
    for (file, _), partition in zip(found, partitions, strict=True):
        values = []
        for column, convert in converters.items():
            value = partition.get(column)
            values.append((column, None if value is None else convert(value)))
        files.append(file._replace(partition=tuple(values)))
    return files


def _parse_partition(folders: list[str]) -> dict[str, str | None]:
    """The columns and values of the folders that are named like `column=value`."""
    partition = {}
    for folder in folders:
        if "=" in folder[1:]:
            column, _, value = folder.partition("=")
            partition[unquote(column)] = None if value == _NULL_PARTITION else unquote(value)
    return partition
