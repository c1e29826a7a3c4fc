"""The CSV format, which samples the first lines of a file, works out its layout, and then parses its rows."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Literal

from asyncpipe._checkpoint.schemas import count
from asyncpipe._formats.base import Block, Cursor, Format
from asyncpipe._formats.csv.converters import Converter
from asyncpipe._formats.csv.layout import AmbiguousLayout, TableLayout, declared_delimiter, find_layout
from asyncpipe._formats.csv.records import RecordBuilder
from asyncpipe._formats.csv.rows import RowParser, describe_ambiguous_quotes
from asyncpipe._formats.text import BlockPacer, LineFragment, LineReader
from asyncpipe._io.byte_reader import ByteReader
from asyncpipe.errors import DataError

# A sample has 100 lines. If they are long, it ends after 1 MiB, but not before a title, a header and one row could fit.
# Its extent never depends on the sizes of reads, because a restore must arrive at the same layout.
_MAX_SAMPLE_LINES = 100
_MAX_SAMPLE_BYTES = 1 << 20
_MIN_SAMPLE_LINES = 3
# Only this much of the first line is decoded to look for "sep=;".
_MAX_SEP_LINE_BYTES = 200
# Python parses this much at a time. Only pyarrow, which does not hold the GIL, gets the format's whole `block_bytes`.
_SHORT_BLOCK_BYTES = 1 << 16


class HeadBuffer:
    """Looks ahead at the first lines of a file. It belongs to one read of that file, and blocks.

    Looking ahead stops at a line that is too long, or at an error of the stream. Either is kept back until the lines
    before it have been consumed, so that it is reported in its right position.

    Attributes:
        offset: The offset of the first line that has not been dropped.
        line_number: The number of that line.
    """

    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._raw_blocks = reader.raw_blocks()
        self._lines: list[bytes] = []
        self._long_line: bytes | LineFragment | None = None  # a line that is too long, with the rest of its block
        self._error: DataError | None = None
        self.offset = reader.offset
        self.line_number = reader.line_number

    def peek_line(self) -> bytes | None:
        """The first line that has not been dropped, or None if none can be read."""
        return self._lines[0] if self._fill(1) else None

    def sample(self) -> list[bytes]:
        """The lines to judge the layout by, which stay in the buffer."""
        length = 0
        size = 0
        while length < _MAX_SAMPLE_LINES and (size < _MAX_SAMPLE_BYTES or length < _MIN_SAMPLE_LINES):
            if not self._fill(length + 1):
                break
            size += len(self._lines[length])
            length += 1
        return self._lines[:length]

    def drop(self, line_count: int) -> None:
        """Consume `line_count` lines, or as many as can be read."""
        while line_count > 0 and self._fill(1):
            dropped = self._lines[:line_count]
            del self._lines[:line_count]
            self.offset += sum(map(len, dropped))
            self.line_number += len(dropped)
            line_count -= len(dropped)

    def raise_if_blocked(self, line_count: int) -> None:
        """If a long line or an error keeps us from reading more than `line_count` further lines, raise that."""
        if self._fill(line_count + 1):
            return
        if self._long_line is not None:
            raise self._reader.too_long_error(self.line_number + line_count)
        if self._error is not None:
            raise self._error from None

    def remaining_blocks(self) -> Iterator[bytes | LineFragment]:
        """Yield the rest of the file as `LineReader.raw_blocks` would, except that a block may be empty."""
        yield b"".join(self._lines)
        yield self._long_line or b""
        self._lines = []
        self._long_line = None
        if self._error is not None:
            raise self._error
        yield from self._raw_blocks

    def _fill(self, line_count: int) -> bool:
        """Read until the buffer has `line_count` lines. Returns False if that is not possible."""
        while len(self._lines) < line_count and self._long_line is None and self._error is None:
            try:
                raw = next(self._raw_blocks)
            except StopIteration:
                break
            except DataError as error:
                self._error = error
                break
            if isinstance(raw, LineFragment):
                self._long_line = raw
                break
            lines = self._reader.split(raw)
            short_lines = lines
            if len(raw) > self._reader.max_bytes:
                short_lines = list(itertools.takewhile(self._reader.within_limit, lines))
            self._lines += short_lines
            self._long_line = b"".join(lines[len(short_lines) :]) or None
        return len(self._lines) >= line_count


@dataclasses.dataclass(frozen=True)
class Csv(Format):
    """The format of `read_csv`: each row that is not blank is a record. Immutable. Each file has its own layout.

    A cursor is the offset and the line number of a row, and whether that row has been reported as too long already.
    """

    stored_name = "Csv"
    stored_fields = (
        "columns",
        "types",
        "delimiter",
        "header",
        "skip_rows",
        "encoding",
        "max_record_bytes",
        "quote",
        "surely_quoted",
        "nulls",
    )
    cursor_schema = (count, count, bool)
    block_bytes = 1 << 20

    columns: tuple[str, ...] | None
    types: tuple[tuple[str, Converter], ...]
    delimiter: str
    header: bool
    skip_rows: int | Literal["auto"]
    encoding: str
    max_record_bytes: int
    quote: str | None = '"'
    # True if the user passed `quote=`, which settles whether a tab-separated file has quoting.
    surely_quoted: bool = False
    nulls: tuple[str, ...] | None = None

    def arguments(self) -> dict[str, Any]:
        arguments = super().arguments()
        # A state does not compare the user's functions anywhere, so only the names of the converted columns count.
        arguments["types"] = [name for name, _ in self.types]
        if self.quote is None:
            arguments["quote"] = "off"  # in a state, None means that an argument was not given
        # These two turn an error into a record in the same position, so a user may add them and restore.
        arguments.pop("surely_quoted", None)
        arguments.pop("nulls", None)
        return arguments

    def blocks(self, stream: ByteReader, cursor: Cursor | None) -> Iterator[Block]:
        # A restore reads the first lines again, so that a state need not contain the header or the layout.
        stream.seek(0)
        pacer = BlockPacer(stream, self, _SHORT_BLOCK_BYTES, self.max_record_bytes)
        reader = LineReader(stream, self.encoding, self.max_record_bytes, None)
        head = HeadBuffer(reader)
        table = self._find_table(head, reader)
        if table is None:
            return
        layout, builder = table
        if cursor is None:
            cursor = (head.offset, head.line_number, False)
            raw_blocks = head.remaining_blocks()
        else:
            offset, line_number, _ = cursor
            line_cursor = (offset, line_number, reader.encoding, False)
            reader = LineReader(stream, self.encoding, self.max_record_bytes, line_cursor)
            raw_blocks = reader.raw_blocks()
        yield from RowParser(reader, pacer, layout, builder, cursor).blocks(raw_blocks)

    def _find_table(self, head: HeadBuffer, reader: LineReader) -> tuple[TableLayout, RecordBuilder] | None:
        """Consume the lines above the first row of data. Returns None if the file has only blank rows."""
        delimiter = self._skip_leading_lines(head, reader.encoding)
        while sample := head.sample():
            try:
                layout = self._find_layout(sample, delimiter, reader.encoding)
                if not layout.rows:
                    head.drop(len(sample))
                    continue
                first_row = layout.rows[0]
                if self.header:
                    for index in range(first_row.start, first_row.end):
                        reader.check_decodable(sample[index], head.line_number + index)
                builder = RecordBuilder(layout, self.columns, dict(self.types), self.nulls, header=self.header)
            except AmbiguousLayout as ambiguity:
                # If a long line or damage cut the sample short, that is the more likely cause.
                head.raise_if_blocked(len(sample))
                raise reader.error_at(head.line_number + ambiguity.line_index, ambiguity.problem) from None
            head.drop(first_row.end if self.header else first_row.start)
            return layout, builder
        head.raise_if_blocked(0)
        return None

    def _skip_leading_lines(self, head: HeadBuffer, encoding: str) -> str | None:
        """Consume `skip_rows` lines, and a `sep=` line in any case. Returns the delimiter, if that is known by now."""
        first_line = head.peek_line() or b""
        declared = declared_delimiter(first_line[:_MAX_SEP_LINE_BYTES].decode(encoding, "replace"))
        line_count = 0 if self.skip_rows == "auto" else self.skip_rows
        if declared is not None:
            line_count = max(line_count, 1)
        head.drop(line_count)
        return declared if self.delimiter == "auto" else self.delimiter

    def _find_layout(self, sample: list[bytes], delimiter: str | None, encoding: str) -> TableLayout:
        # A line that cannot be decoded is reported later, and only if it is part of the table.
        lines = [line.decode(encoding, "replace") for line in sample]
        names = [*(self.columns or ()), *(name for name, _ in self.types)]
        allow_title = self.skip_rows == "auto"
        layout = find_layout(lines, delimiter, self.quote, names, header=self.header, allow_title=allow_title)
        if self.surely_quoted:
            return layout._replace(may_be_unquoted=False)
        if self.header and layout.may_be_unquoted:
            header = layout.rows[0]
            line_count = header.end - header.start
            if header.cells and line_count > 1:
                raise AmbiguousLayout(header.start, describe_ambiguous_quotes(line_count))
        return layout
