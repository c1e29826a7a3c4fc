"""Checksummed frames. A frame holds one or more parts, so that large arrays go in and out without being copied.

A frame is a header, the header's checksum, a table with the size of each part, and the parts. The header holds the
checksums of the table and of the parts, so no size is acted on before it has been verified.
"""

import io
import itertools
import os
import struct
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from asyncpipe._codec.codec import Buffer
from asyncpipe._util import recycling
from asyncpipe.errors import DataError

VERSION = 1
_MAGIC = b"APF"
_HEADER = struct.Struct("<3sBIQQ")  # The magic bytes, the version, and then the fields of `_Header`.
_HEADER_CHECKSUM = struct.Struct("<Q")
HEADER_BYTES = _HEADER.size + _HEADER_CHECKSUM.size
_SIZE_BYTES = 8  # For each entry in the table.
_MAX_PARTS = 1 << 20  # This bounds the table, which is allocated before it can be verified.
_MAX_BUFFERS_PER_CALL = 512  # Systems limit `readv` and `writev`, usually to 1,024.
_BYTE = np.dtype(np.uint8)


class FrameError(DataError):
    """A frame is damaged, cut short, too large or from a newer release. The caller adds which file or URL held it."""


class _Header(NamedTuple):
    """The immutable, verified contents of a frame's header."""

    part_count: int
    table_checksum: int
    data_checksum: int


class _Readable(Protocol):
    """A blocking binary file, which the caller owns."""

    def readinto(self, buffer: memoryview, /) -> int | None: ...


def pack(parts: Sequence[Buffer], seed: int = 0) -> list[Buffer]:
    """The buffers that, one after another, are the frame of `parts`. It can be read only with the same `seed`.

    >>> import io
    >>> [bytes(part) for part in read(io.BytesIO(b"".join(pack([b"one", b"two"]))), max_bytes=100)]
    [b'one', b'two']
    """
    if len(parts) > _MAX_PARTS:
        raise ValueError(f"a frame holds at most {_MAX_PARTS} parts")
    table = struct.pack(f"<{len(parts)}Q", *map(len, parts))
    header = _HEADER.pack(_MAGIC, VERSION, len(parts), xxhash.xxh3_64_intdigest(table), _checksum(parts))
    return [header + _HEADER_CHECKSUM.pack(xxhash.xxh3_64_intdigest(header, seed)) + table, *parts]


def parse(max_bytes: int, seed: int = 0) -> Generator[list[memoryview], None, list[memoryview]]:
    """Read one frame from any transport: fill each list of buffers that this yields, and it returns the parts.

    The parts are writable, and each has memory of its own. A frame of over `max_bytes` in all is refused.
    """
    header_bytes = memoryview(bytearray(HEADER_BYTES))
    yield [header_bytes]
    header = _parse_header(header_bytes, max_bytes, seed)
    table = memoryview(bytearray(_SIZE_BYTES * header.part_count))
    yield [table]
    sizes = _parse_table(table, header.table_checksum, max_bytes)
    parts = [recycling.empty((size,), _BYTE).data for size in sizes]  # A bytearray would be zeroed first.
    yield parts
    _verify(parts, header.data_checksum)
    return parts


def read(file: _Readable, max_bytes: int, seed: int = 0) -> list[memoryview]:
    """The parts of the next frame in a blocking file. Raises `FrameError`, also at the end of the file."""
    parser = parse(max_bytes, seed)
    try:
        while fill_buffers(file, next(parser)):
            pass
    except StopIteration as done:
        parts: list[memoryview] = done.value
        return parts
    raise FrameError("a frame is cut short")


def split(data: memoryview, seed: int = 0) -> list[memoryview]:
    """The parts of the frame at the start of `data`, as views of it. Raises `FrameError`."""
    if len(data) < HEADER_BYTES:
        raise FrameError("a frame is cut short")
    header = _parse_header(data, len(data), seed)
    table_end = HEADER_BYTES + _SIZE_BYTES * header.part_count
    sizes = _parse_table(data[HEADER_BYTES:table_end], header.table_checksum, len(data))
    bounds = list(itertools.accumulate(sizes, initial=table_end))
    _verify([data[table_end : bounds[-1]]], header.data_checksum)
    return [data[start:stop] for start, stop in itertools.pairwise(bounds)]


def size(parts: Sequence[Buffer]) -> int:
    """The length of the frame of `parts`."""
    return HEADER_BYTES + _SIZE_BYTES * len(parts) + sum(map(len, parts))


def _parse_header(data: memoryview, max_bytes: int, seed: int) -> _Header:
    magic, version, part_count, table_checksum, data_checksum = _HEADER.unpack_from(data)
    if magic != _MAGIC:
        raise FrameError("no frame starts here")
    (header_checksum,) = _HEADER_CHECKSUM.unpack_from(data, _HEADER.size)
    if header_checksum != xxhash.xxh3_64_intdigest(data[: _HEADER.size], seed):
        raise FrameError("a frame's header does not match its checksum")
    if version != VERSION:
        raise FrameError(f"a frame has version {version}, and this release reads {VERSION}; upgrade asyncpipe")
    if part_count > _MAX_PARTS or HEADER_BYTES + _SIZE_BYTES * part_count > max_bytes:
        raise FrameError(f"a frame of {part_count} parts does not fit in {max_bytes} bytes")
    return _Header(part_count, table_checksum, data_checksum)


def _parse_table(table: memoryview, checksum: int, max_bytes: int) -> tuple[int, ...]:
    """The verified size of each part."""
    if xxhash.xxh3_64_intdigest(table) != checksum:
        raise FrameError("a frame's sizes do not match their checksum")
    sizes = struct.unpack(f"<{len(table) // _SIZE_BYTES}Q", table)
    if HEADER_BYTES + len(table) + sum(sizes) > max_bytes:
        raise FrameError(f"a frame of {sum(sizes)} bytes does not fit in {max_bytes} bytes")
    return sizes


def _verify(parts: Sequence[Buffer], checksum: int) -> None:
    if _checksum(parts) != checksum:
        raise FrameError("a frame's data does not match its checksum")


def _checksum(parts: Sequence[Buffer]) -> int:
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part)
    return hasher.intdigest()


def write_buffers(file: Any, buffers: Sequence[Buffer]) -> None:
    """Write all of `buffers` to an unbuffered, blocking file.

    Many go in one system call, because after each call this thread must wait to get the GIL back.
    """
    pending = _PendingBuffers(buffers)
    while pending:
        if hasattr(os, "writev"):
            pending.advance(os.writev(file.fileno(), pending.batch()))
        else:
            pending.advance(file.write(pending.first()))


def fill_buffers(file: Any, buffers: Sequence[Buffer]) -> bool:
    """Fill all of `buffers` from a blocking file, in as few system calls as it can. False if the file ends first."""
    pending = _PendingBuffers(buffers)
    while pending:
        if type(file) is io.FileIO and hasattr(os, "readv"):  # Any other file may have read ahead of its descriptor.
            count = os.readv(file.fileno(), pending.batch())
        else:
            count = file.readinto(pending.first())
        if not count:
            return False
        pending.advance(count)
    return True


class _PendingBuffers:
    """What one read or write has yet to transfer, on the thread that does it. None of the buffers is empty."""

    __slots__ = ("_stack",)

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._stack = [memoryview(buffer) for buffer in reversed(buffers) if len(buffer)]  # The next one is last.

    def __bool__(self) -> bool:
        return bool(self._stack)

    def first(self) -> memoryview:
        return self._stack[-1]

    def batch(self) -> list[memoryview]:
        """The next buffers, in order, up to the number that one system call takes."""
        return self._stack[-_MAX_BUFFERS_PER_CALL:][::-1]

    def advance(self, count: int) -> None:
        """Drop the `count` bytes that have been transferred."""
        stack = self._stack
        while stack and count >= len(stack[-1]):
            count -= len(stack.pop())
        if count:
            stack[-1] = stack[-1][count:]
