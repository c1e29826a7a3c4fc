"""The Parquet format, and finding the files of a table that is stored as a folder."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from asyncpipe._checkpoint.schemas import count
from asyncpipe._formats.base import Block, Cursor, Format, Listing, listing_or_error
from asyncpipe._formats.parquet.files import SeekableFile, open_file
from asyncpipe._io.byte_reader import ByteReader
from asyncpipe._io.paths import File, UrlParts, is_http, is_url
from asyncpipe._io.storage import Storage, expand, list_recursively, look_up
from asyncpipe._util.extras import require
from asyncpipe.errors import DataError

if TYPE_CHECKING:
    from asyncpipe._formats.parquet.reader import ParquetFileReader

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
    stored_fields = ("columns", "max_record_bytes", "partition", "arrays")
    cursor_schema = (count, count, count)
    block_bytes = 4 << 20  # Of decoded numbers. A block that needs Python objects is smaller.

    columns: tuple[str, ...] | None
    max_record_bytes: int
    # The names and values of the partition columns of one file. Only `for_file` sets it.
    partition: tuple[tuple[str, Any], ...] = ()
    arrays: bool = False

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
        # Opening stops a download of the whole file, which should not go on for as long as importing pyarrow takes.
        with open_file(stream, wants_all_columns=self.columns is None) as file:
            _, first_group, first_row = cursor or (0, 0, 0)
            reader = self.open_reader(file, stream)
            with blaming(file, stream.name, "footer"):
                for group, start in reader.plan(first_group, first_row):
                    with blaming(file, stream.name, f"row group {group}"):
                        for records, next_row in reader.read_group(group, start):
                            yield records, (0, group, next_row)

    def open_reader(self, file: SeekableFile, stream: ByteReader, metadata: Any = None) -> "ParquetFileReader":
        """It reads the footer, unless it is given the `metadata`."""
        require("pyarrow.parquet", "read_parquet")
        from asyncpipe._formats.parquet.reader import ParquetFileReader

        with blaming(file, stream.name, "footer"):
            return ParquetFileReader(
                file,
                stream.name,
                self.columns,
                self.partition,
                arrays=self.arrays,
                max_record_bytes=self.max_record_bytes,
                block_bytes=stream.block_bytes,
                metadata=metadata,
            )


@contextlib.contextmanager
def blaming(file: SeekableFile | None, name: str, part: str) -> Iterator[None]:
    """Turn pyarrow's errors into one that names the `part` of the file, or into that of the read that failed."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        raise (file and file.read_error) or DataError(
            f"{name}, {part}: the file is damaged, truncated or not Parquet ({str(error).strip()})"
        ) from None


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
