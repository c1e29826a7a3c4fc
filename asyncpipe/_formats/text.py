"""Lines of text."""

import dataclasses
from collections.abc import Iterator

from asyncpipe._formats.lines import LINE_CURSOR_SCHEMA, Lines
from asyncpipe._formats.reader import Block, Cursor, Format
from asyncpipe._io.stream import Stream


@dataclasses.dataclass(frozen=True)
class Text(Format):
    stored_name = "Text"
    stored_fields = ("encoding", "max_record_bytes", "newline")
    cursor_schema = LINE_CURSOR_SCHEMA

    encoding: str
    max_record_bytes: int
    newline: str | None = None

    block_bytes = 1 << 19
    cut_on_thread = False

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        lines = Lines(stream, self.encoding, self.max_record_bytes, cursor, cr_ends=self.newline is None)
        for block in lines.decoded():
            yield block, lines.cursor
