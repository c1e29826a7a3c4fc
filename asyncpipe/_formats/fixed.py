"""Records of one length, between a header and a footer."""

import dataclasses
from collections.abc import Iterator

from asyncpipe._checkpoint.schemas import count
from asyncpipe._formats.reader import Block, Cursor, Format
from asyncpipe._io.stream import Stream

_BLOCK_RECORDS = 16_384


@dataclasses.dataclass(frozen=True)
class FixedLength(Format):
    stored_name = "FixedLength"
    stored_fields = ("record_bytes", "header_bytes", "footer_bytes")
    cursor_schema = (count,)

    record_bytes: int
    header_bytes: int
    footer_bytes: int

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        size, footer = self.record_bytes, self.footer_bytes
        if cursor is not None:
            stream.seek(cursor[0])
        elif self.header_bytes:
            stream.seek(self.header_bytes - 1)
            if not stream.take(1):
                raise stream.damage(f"the file is shorter than header_bytes ({self.header_bytes})", 0)
        # The length of a compressed file is unknown, so a footer's worth is always held back.
        while stream.fill(size + footer):
            data, start = stream.data, stream.start
            length = min((stream.in_hand - footer) // size, _BLOCK_RECORDS) * size
            stream.skip(length)
            yield [data[at : at + size] for at in range(start, start + length, size)], (stream.offset,)
        if stream.in_hand != footer:
            raise stream.damage(
                f"the last {stream.in_hand} bytes are neither a record of {size} nor a footer of {footer}; "
                "the file is truncated, or record_bytes, header_bytes or footer_bytes is wrong"
            )
