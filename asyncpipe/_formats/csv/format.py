"""CSV: rows, which may span lines, as dicts."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from asyncpipe._checkpoint.schemas import count
from asyncpipe._formats.csv.body import RowParser
from asyncpipe._formats.csv.converters import Converter
from asyncpipe._formats.csv.layout import AmbiguousLayout, Layout, find_layout
from asyncpipe._formats.csv.table import Table, quotes_in_doubt
from asyncpipe._formats.csv.top import HeadBuffer
from asyncpipe._formats.lines import Lines
from asyncpipe._formats.reader import Block, Cursor, Format
from asyncpipe._io.stream import Stream


@dataclasses.dataclass(frozen=True)
class Csv(Format):
    """The format of `read_csv`. Each file's layout is judged from its top, and the same way after a restore."""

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

    columns: tuple[str, ...] | None
    types: tuple[tuple[str, Converter], ...]
    delimiter: str
    header: bool
    skip_rows: int | Literal["auto"]
    encoding: str
    max_record_bytes: int
    quote: str | None = '"'
    surely_quoted: bool = False  # the user has named the quote, and so settled what a tab-separated file leaves open
    nulls: tuple[str, ...] | None = None

    block_bytes = 1 << 16

    def arguments(self) -> dict[str, Any]:
        # Converters are like function bodies, which may change.
        arguments = {**super().arguments(), "types": [name for name, _ in self.types]}
        if self.quote is None:
            arguments["quote"] = "off"  # to a state, None is an argument that was left out
        # These turn an error into a value in its place, so a job that has met the error may add them and go on.
        return {name: value for name, value in arguments.items() if name not in ("surely_quoted", "nulls")}

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        # A restored file's top is read again, which keeps its contents out of the state.
        stream.seek(0)
        lines = Lines(stream, self.encoding, self.max_record_bytes, None)
        top = HeadBuffer(lines)
        found = self._read_top(top, lines)
        if found is None:
            return
        if cursor is None:
            yield from RowParser(lines, *found, (top.offset, top.number, False)).blocks(top.rest())
        else:
            lines = Lines(stream, self.encoding, self.max_record_bytes, (*cursor[:2], lines.encoding, False))
            yield from RowParser(lines, *found, cursor).blocks(lines.raw())

    def _read_top(self, top: HeadBuffer, lines: Lines) -> tuple[Layout, Table] | None:
        """Read up to the first row. `None` if the file has nothing but blank rows."""
        declared = top.skip(0 if self.skip_rows == "auto" else self.skip_rows)
        delimiter = declared if self.delimiter == "auto" else self.delimiter
        names = [*(self.columns or ()), *(name for name, _ in self.types)]
        while sample := top.sample():
            try:
                texts = [line.decode(lines.encoding, "replace") for line in sample]
                layout = find_layout(texts, delimiter, self.quote, self.header, self.skip_rows == "auto", names)
                if not layout.rows:
                    top.drop(len(sample))
                    continue
                first = layout.rows[0]
                if self.surely_quoted:
                    layout = layout._replace(may_be_unquoted=False)
                if self.header and layout.may_be_unquoted and first.cells and first.end > first.start + 1:
                    raise AmbiguousLayout(first.start, quotes_in_doubt(first.end - first.start))
                for at in range(first.start, first.end if self.header else 0):
                    lines.verify(sample[at], top.number + at)
                table = Table(layout, self.header, self.columns, dict(self.types), self.nulls)
            except AmbiguousLayout as unclear:
                top.check(len(sample))
                raise lines.damage(top.number + unclear.args[0], unclear.args[1]) from None
            top.drop(first.end if self.header else first.start)
            return layout, table
        top.check(0)
        return None
