"""The framing of TFRecord files. `tf_example.py` handles what the records usually contain.

Each record is stored as a header (its length in 8 bytes, and a checksum of those), the payload, and a footer (a
checksum of the payload). All numbers are little-endian.
"""

import dataclasses
import struct
from collections.abc import Iterator
from typing import Any

from google_crc32c import value as crc32c

from asyncpipe._checkpoint.schemas import count
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._formats.base import Block, Cursor, Format
from asyncpipe._io.byte_reader import ByteReader

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_FRAMING_BYTES = _HEADER.size + _FOOTER.size
_CRC_MASK = 0xA282EAD8  # from TensorFlow's definition of the format
# With small records, this limit and not the size of a read keeps a block from holding the GIL for long.
_MAX_BLOCK_RECORDS = 2048
_MAX_CACHED_HEADERS = 4096
# A cursor cannot hold a larger offset, and no file is as long.
_MAX_OFFSET = 2**62


@dataclasses.dataclass(frozen=True)
class TFRecord(Format):
    """The format of `read_tfrecord`. Immutable. A cursor is the offset of the next record.

    No record is delivered unless both of its checksums are right. A damaged payload fails one record. A damaged header
    ends the file, since the next record cannot be found.
    """

    stored_name = "TFRecord"
    stored_fields = ("max_record_bytes",)
    cursor_schema = (count,)
    block_bytes = 1 << 20

    max_record_bytes: int

    def recognizes(self, stream: ByteReader) -> bool:
        header = stream.peek(_HEADER.size)
        return len(header) == _HEADER.size and _verified_length(header) is not None

    def blocks(self, stream: ByteReader, cursor: Cursor | None) -> Iterator[Block]:
        if cursor is not None:
            stream.seek(cursor[0])
        # Lengths repeat, and looking a header up is faster than verifying its checksum again.
        length_by_header: dict[bytes, int] = {}
        while stream.fill(1):
            length = _peek_length(stream)
            if length > self.max_record_bytes:
                error = stream.data_error(
                    f"the record of {length:,} bytes is longer than max_record_bytes ({self.max_record_bytes:,}); "
                    "raise that limit"
                )
                end = stream.offset + length + _FRAMING_BYTES
                file_size = stream.raw.size()
                if end > (_MAX_OFFSET if file_size is None else file_size):  # no record can follow this one
                    raise error
                yield RunWithFailures([Failure(error)]), (end,)
                stream.seek(end)
            elif stream.fill(length + _FRAMING_BYTES):
                if len(length_by_header) > _MAX_CACHED_HEADERS:
                    length_by_header.clear()
                yield self._take_buffered_records(stream, length_by_header), (stream.offset,)
            else:
                raise stream.data_error(f"the file is truncated inside a record of {length:,} bytes; fetch it again")

    def _take_buffered_records(self, stream: ByteReader, length_by_header: dict[bytes, int]) -> list[Any]:
        """Consume the whole records in the stream's buffer. It stops before a bad header, which `blocks` reports.

        This loop runs for every record, so it looks its attributes up beforehand and has `_checksum` inlined.
        """
        data = stream.data
        index = stream.start
        header_bytes = _HEADER.size
        footer_bytes = _FOOTER.size
        last_payload_end = len(data) - footer_bytes
        cached_length = length_by_header.get
        unpack_footer = _FOOTER.unpack_from
        records: list[Any] = []
        for _ in range(_MAX_BLOCK_RECORDS):
            start = index + header_bytes
            header = data[index:start]
            length = cached_length(header)
            if length is None:
                if start > last_payload_end:
                    break
                length = _verified_length(header)
                if length is None or length > self.max_record_bytes:
                    break
                length_by_header[header] = length
            end = start + length
            if end > last_payload_end:
                break
            payload = data[start:end]
            crc = crc32c(payload)
            if ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF == unpack_footer(data, end)[0]:
                records.append(payload)
            else:
                if type(records) is not RunWithFailures:
                    records = RunWithFailures(records)
                offset = stream.offset + index - stream.start
                records.append(Failure(stream.data_error("the record fails its checksum; replace the file", offset)))
            index = end + footer_bytes
        stream.skip(index - stream.start)
        return records


def frame_record(payload: bytes) -> bytes:
    """`payload` with its header and footer, as it is written to a file."""
    header = _HEADER.pack(len(payload), _checksum(len(payload).to_bytes(8, "little")))
    return b"".join((header, payload, _FOOTER.pack(_checksum(payload))))


def _peek_length(stream: ByteReader) -> int:
    """The length of the next record. Raises `DataError` if its header is damaged."""
    header = stream.peek(_HEADER.size)
    if len(header) < _HEADER.size:
        raise stream.data_error("the file is truncated inside a record's header; fetch it again")
    length = _verified_length(header)
    if length is not None:
        return length
    if stream.offset == 0:
        raise stream.data_error("the first checksum is wrong; is this a TFRecord file, and is compression right?")
    raise stream.data_error("a record's length fails its checksum, so the rest is unreadable; replace the file")


def _verified_length(header: bytes) -> int | None:
    """The length in `header`, or None if it fails its checksum."""
    length, checksum = _HEADER.unpack(header)
    return int(length) if checksum == _checksum(header[:8]) else None


def _checksum(data: bytes) -> int:
    """TensorFlow's "masked" CRC-32C: the CRC rotated right by 15 bits, plus a constant."""
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF
