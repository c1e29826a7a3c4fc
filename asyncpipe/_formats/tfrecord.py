"""The framing of TFRecord files. `tf_example.py` handles what the records usually contain.

Each record is stored as a header (its length in 8 bytes, and a checksum of those), the payload, and a footer (a
checksum of the payload). All numbers are little-endian.
"""

import contextlib
import dataclasses
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from asyncpipe._checkpoint.schemas import count
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._formats.base import Block, Cursor, Extents, IndexableFormat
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
class TFRecord(IndexableFormat):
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
        # A header's layout unpacks a whole record into its payload and its footer.
        layouts: dict[bytes, struct.Struct] = {}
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
                if len(layouts) > _MAX_CACHED_HEADERS:
                    layouts.clear()
                yield self._take_buffered_records(stream, layouts), (stream.offset,)
            else:
                raise stream.data_error(f"the file is truncated inside a record of {length:,} bytes; fetch it again")

    def extents(self, stream: ByteReader) -> Iterator[Extents]:
        """A record's extent is its payload."""
        begin = 0
        for records, (end,) in self.blocks(stream, None):
            assert isinstance(records, list)
            if len(records) == 1:
                lengths = [end - begin - _FRAMING_BYTES]
            elif type(records) is RunWithFailures:
                lengths = _buffered_lengths(stream.data, stream.start - (end - begin), len(records))
            else:
                lengths = list(map(len, records))
            steps = (length + _FRAMING_BYTES for length in lengths[:-1])
            yield Extents(list(itertools.accumulate(steps, initial=begin + _HEADER.size)), lengths, records)
            begin = end

    def _take_buffered_records(self, stream: ByteReader, layouts: dict[bytes, struct.Struct]) -> list[Any]:
        """Consume the whole records in the stream's buffer. It stops before a bad header, which `blocks` reports."""
        data = stream.data
        index = stream.start
        fields: list[Any] = []  # payloads and their footers, alternately
        # This loop runs for every record, so it looks its attributes up beforehand and leaves the checksums for later.
        header_bytes = _HEADER.size
        cached_layout = layouts.get
        with contextlib.suppress(struct.error):  # The buffer ends inside a record.
            for _ in range(_MAX_BLOCK_RECORDS):
                header = data[index : index + header_bytes]
                layout = cached_layout(header)
                if layout is None:
                    length = _verified_length(header)
                    if length is None or length > self.max_record_bytes:
                        break
                    layout = layouts[header] = struct.Struct(f"{header_bytes}x{length}s{_FOOTER.size}s")
                fields += layout.unpack_from(data, index)
                index += layout.size
        records = _verified_payloads(stream, fields[::2], b"".join(fields[1::2]))
        stream.skip(index - stream.start)
        return records


def _verified_payloads(stream: ByteReader, payloads: list[bytes], footers: bytes) -> list[Any]:
    """The payloads of the stream's next records, with a `Failure` in place of each that does not match its footer."""
    checksums = _masked(np.fromiter(map(crc32c, payloads), np.uint32, len(payloads)))
    is_intact = checksums == np.frombuffer(footers, "<u4")
    if is_intact.all():
        return payloads
    records = RunWithFailures(payloads)
    offset = stream.offset
    for index, payload in enumerate(payloads):
        if not is_intact[index]:
            records[index] = Failure(stream.data_error("the record fails its checksum; replace the file", offset))
        offset += len(payload) + _FRAMING_BYTES
    return records


def _buffered_lengths(data: bytes, index: int, count: int) -> list[int]:
    """The lengths of the payloads of so many records, whose headers have been verified."""
    lengths = []
    for _ in range(count):
        length, _ = _HEADER.unpack_from(data, index)
        lengths.append(length)
        index += length + _FRAMING_BYTES
    return lengths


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
    checksum: int = _masked(crc32c(data))
    return checksum


def _masked(crc: Any) -> Any:
    """TensorFlow's checksum, given a CRC-32C or an array of them: it is rotated right by 15 bits, plus a constant."""
    return ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF
