"""Records of one length, between a header and a footer."""

import dataclasses
from collections.abc import Iterator

from asyncpipe._checkpoint.schemas import count
from asyncpipe._formats.base import Block, Cursor, Extents, IndexableFormat
from asyncpipe._io.byte_reader import ByteReader

# With tiny records, this limit and not the size of a read keeps a block from holding the GIL for long.
_MAX_BLOCK_RECORDS = 16_384


@dataclasses.dataclass(frozen=True)
class FixedLength(IndexableFormat):
    """The format of `read_fixed_length`. Immutable. A cursor is the offset of the next record."""

    stored_name = "FixedLength"
    stored_fields = ("record_bytes", "header_bytes", "footer_bytes")
    cursor_schema = (count,)

    record_bytes: int
    header_bytes: int
    footer_bytes: int

    def blocks(self, stream: ByteReader, cursor: Cursor | None) -> Iterator[Block]:
        size = self.record_bytes
        footer = self.footer_bytes
        if cursor is not None:
            stream.seek(cursor[0])
        elif self.header_bytes:
            # Seeking past the end is not an error, so the header's last byte is read to prove that it exists.
            stream.seek(self.header_bytes - 1)
            if not stream.take(1):
                raise stream.data_error(f"the file is shorter than header_bytes ({self.header_bytes})", 0)
        # The length of a compressed file is unknown, so the last `footer` bytes of the buffer are always held back.
        while stream.fill(size + footer):
            data = stream.data
            start = stream.start
            length = min((stream.buffered - footer) // size, _MAX_BLOCK_RECORDS) * size
            stream.skip(length)
            yield [data[index : index + size] for index in range(start, start + length, size)], (stream.offset,)
        if stream.buffered != footer:
            raise stream.data_error(
                f"the last {stream.buffered} bytes are neither a record of {size} nor a footer of {footer}; "
                "the file is truncated, or record_bytes, header_bytes or footer_bytes is wrong"
            )

    def extents(self, stream: ByteReader) -> Iterator[Extents]:
        size = self.record_bytes
        for records, (end,) in self.blocks(stream, None):
            assert isinstance(records, list)
            yield Extents(range(end - size * len(records), end, size), [size] * len(records), records)

    def count_in(self, file_bytes: int) -> int:
        """The number of whole records in an uncompressed file."""
        return max(0, file_bytes - self.header_bytes - self.footer_bytes) // self.record_bytes
