"""Checksummed frames. A frame holds one or more parts, so that large arrays go in and out without being copied.

The header and the table of sizes have a checksum each, so no size is acted on before it has been verified.
"""

import itertools
import struct
from collections.abc import Generator, Sequence
from typing import Protocol

import numpy as np
import xxhash

from asyncpipe._codec import transfer
from asyncpipe._codec.codec import Buffer
from asyncpipe._util import recycling
from asyncpipe.errors import DataError

VERSION = 1
_MAGIC = b"APF"
_HEADER = struct.Struct("<3sBIQQ")  # magic, version, parts, checksum of the table, checksum of the parts
_CHECK = struct.Struct("<Q")
HEADER_BYTES = _HEADER.size + _CHECK.size
_MAX_PARTS = 1 << 20
_BYTE = np.dtype(np.uint8)


class FrameError(DataError):
    """A frame is damaged, cut short, too large or from a newer release. Whoever knows the place adds it."""


class _Readable(Protocol):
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
    return [header + _CHECK.pack(xxhash.xxh3_64_intdigest(header, seed)) + table, *parts]


def parse(max_bytes: int, seed: int = 0) -> Generator[list[memoryview], None, list[memoryview]]:
    """Read one frame from any transport: fill each list of buffers that this yields, and it returns the parts.

    The parts are writable, and each has memory of its own. A frame of over `max_bytes` in all is refused.
    """
    header = memoryview(bytearray(HEADER_BYTES))
    yield [header]
    count, table_checksum, checksum = _opened(header, max_bytes, seed)
    table = memoryview(bytearray(8 * count))
    yield [table]
    sizes = _sizes(table, table_checksum, max_bytes)
    parts = [recycling.empty((size,), _BYTE).data for size in sizes]  # unlike a bytearray, not zeroed first
    yield parts
    _verify(parts, checksum)
    return parts


def split(data: memoryview, seed: int = 0) -> list[memoryview]:
    """The parts of the frame at the start of `data`, as views of it. Raises `FrameError`."""
    if len(data) < HEADER_BYTES:
        raise FrameError("a frame is cut short")
    count, table_checksum, checksum = _opened(data, len(data), seed)
    start = HEADER_BYTES + 8 * count
    bounds = list(itertools.accumulate(_sizes(data[HEADER_BYTES:start], table_checksum, len(data)), initial=start))
    _verify([data[start : bounds[-1]]], checksum)
    return [data[start:stop] for start, stop in itertools.pairwise(bounds)]


def _opened(header: memoryview, max_bytes: int, seed: int) -> tuple[int, int, int]:
    """The number of parts, the checksum of their sizes, and that of their data."""
    magic, version, count, table_checksum, checksum = _HEADER.unpack_from(header)
    if magic != _MAGIC:
        raise FrameError("no frame starts here")
    if _CHECK.unpack_from(header, _HEADER.size)[0] != xxhash.xxh3_64_intdigest(header[: _HEADER.size], seed):
        raise FrameError("a frame's header does not match its checksum")
    if version != VERSION:
        raise FrameError(f"a frame has version {version}, and this release reads {VERSION}; upgrade asyncpipe")
    if count > _MAX_PARTS or HEADER_BYTES + 8 * count > max_bytes:
        raise FrameError(f"a frame of {count} parts does not fit in {max_bytes} bytes")
    return count, table_checksum, checksum


def _sizes(table: memoryview, checksum: int, max_bytes: int) -> tuple[int, ...]:
    if xxhash.xxh3_64_intdigest(table) != checksum:
        raise FrameError("a frame's sizes do not match their checksum")
    sizes = struct.unpack(f"<{len(table) // 8}Q", table)
    if HEADER_BYTES + len(table) + sum(sizes) > max_bytes:
        raise FrameError(f"a frame of {sum(sizes)} bytes does not fit in {max_bytes} bytes")
    return sizes


def _verify(parts: Sequence[Buffer], checksum: int) -> None:
    if _checksum(parts) != checksum:
        raise FrameError("a frame's data does not match its checksum")


def read(file: _Readable, max_bytes: int, seed: int = 0) -> list[memoryview]:
    """The parts of the next frame in a blocking file. Raises `FrameError`, also at the end of the file."""
    parser = parse(max_bytes, seed)
    try:
        while transfer.fill(file, next(parser)):
            pass
    except StopIteration as done:
        parts: list[memoryview] = done.value
        return parts
    raise FrameError("a frame is cut short")


def size(parts: Sequence[Buffer]) -> int:
    """The length of the frame of `parts`."""
    return HEADER_BYTES + 8 * len(parts) + sum(map(len, parts))


def _checksum(parts: Sequence[Buffer]) -> int:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest()
