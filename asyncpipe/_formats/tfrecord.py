"""TFRecord framing: a 64-bit length, its checksum, the payload, and the payload's checksum."""

import dataclasses
import struct
from collections.abc import Iterator
from typing import Any

from google_crc32c import value as crc32c

from asyncpipe._checkpoint.schemas import count
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._formats.reader import Block, Cursor, Format
from asyncpipe._io.stream import Stream

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_FRAME_BYTES = _HEADER.size + _FOOTER.size
_BLOCK_RECORDS = 2048
_KNOWN_HEADERS = 4096
_MASK = 0xA282EAD8


def _checksum(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def frame(payload: bytes) -> tuple[bytes, bytes]:
    """What is written before and after `payload`."""
    return _HEADER.pack(len(payload), _checksum(len(payload).to_bytes(8, "little"))), _FOOTER.pack(_checksum(payload))


def _length(header: bytes) -> int | None:
    """The length in `header`, if its checksum holds."""
    length, checksum = _HEADER.unpack(header)
    return int(length) if checksum == _checksum(header[:8]) else None


@dataclasses.dataclass(frozen=True)
class TFRecord(Format):
    """The format of `read_tfrecord`. No record is given unless both its checksums hold."""

    stored_name = "TFRecord"
    stored_fields = ("max_record_bytes",)
    cursor_schema = (count,)

    max_record_bytes: int

    block_bytes = 1 << 20

    def recognizes(self, stream: Stream) -> bool:
        header = stream.peek(_HEADER.size)
        return len(header) == _HEADER.size and _length(header) is not None

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        if cursor is not None:
            stream.seek(cursor[0])
        lengths: dict[bytes, int] = {}  # of headers that were verified: lengths repeat, and a look-up is quicker
        while stream.fill(1):
            start, length = stream.offset, self._next_length(stream)
            if length > self.max_record_bytes:
                error = stream.damage(
                    f"the record of {length:,} bytes is longer than max_record_bytes ({self.max_record_bytes:,}); "
                    "raise that limit"
                )
                end, size = start + length + _FRAME_BYTES, stream.raw.size()
                if end > (2**62 if size is None else size):
                    raise error
                yield RunWithFailures([Failure(error)]), (end,)
                stream.seek(end)
            elif stream.fill(length + _FRAME_BYTES):
                if len(lengths) > _KNOWN_HEADERS:
                    lengths.clear()
                yield self._records_in_hand(stream, lengths), (stream.offset,)
            else:
                raise stream.damage(f"the file is truncated inside a record of {length:,} bytes; fetch it again")

    def _next_length(self, stream: Stream) -> int:
        header = stream.peek(_HEADER.size)
        if len(header) < _HEADER.size:
            raise stream.damage("the file is truncated inside a record's header; fetch it again")
        if (length := _length(header)) is None:
            if stream.offset == 0:
                raise stream.damage("the first checksum is wrong; is this a TFRecord file, and is compression right?")
            raise stream.damage("a record's length fails its checksum, so the rest is unreadable; replace the file")
        return length

    def _records_in_hand(self, stream: Stream, lengths: dict[bytes, int]) -> list[Any]:
        data, at, last = stream.data, stream.start, len(stream.data) - _FOOTER.size
        known, footer = lengths.get, _FOOTER.unpack_from
        records: list[Any] = []
        for _ in range(_BLOCK_RECORDS):
            start = at + 12
            header = data[at:start]
            length = known(header)
            if length is None:
                if start > last or (length := _length(header)) is None or length > self.max_record_bytes:
                    break
                lengths[header] = length
            end = start + length
            if end > last:
                break
            payload = data[start:end]
            crc = crc32c(payload)
            if ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF == footer(data, end)[0]:
                records.append(payload)
            else:
                offset = stream.offset + at - stream.start
                records = records if type(records) is RunWithFailures else RunWithFailures(records)
                records.append(Failure(stream.damage("the record fails its checksum; replace the file", offset)))
            at = end + 4
        stream.skip(at - stream.start)
        return records
