"""The headers of a tar archive: ustar, GNU and pax.

`tarfile` is several times slower, keeps every header it has read, and takes a damaged or missing one for the end.
"""

import zlib
from typing import NamedTuple

from asyncpipe.sources.files.stream import Stream

BLOCK = 512
ZEROS = bytes(BLOCK)

_MAX_EXTENSION_BYTES = 1 << 20
_FILES = b"0\x007"
_EXTENSIONS = b"LxXKg"
_WITHOUT_DATA = b"123456"
_ADLER_MODULUS = 65521


class Member(NamedTuple):
    name: str
    size: int
    is_file: bool


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def is_header(header: bytes) -> bool:
    """True if the checksum, the sum of the bytes with its own field as spaces, holds."""
    if len(header) < BLOCK:
        return False
    field = header[148:156]
    try:
        expected = _number(field) + sum(field) - 8 * ord(" ")
    except ValueError:
        return False
    # The low half of an Adler-32 is one more than the sum. Some old programs summed signed bytes.
    if zlib.adler32(header) & 0xFFFF == (expected + 1) % _ADLER_MODULUS:
        return True
    return sum(memoryview(header).cast("b")) == expected


def read_member(stream: Stream) -> Member:
    """Read a member's headers, up to its data."""
    extended: dict[bytes, bytes] = {}
    while True:
        offset, header = stream.offset, stream.take(BLOCK)
        if not is_header(header):
            if offset == 0:
                raise stream.damage("there is no tar header; is this a whole tar file, and is compression right?", 0)
            problem = "the file is truncated" if len(header) < BLOCK else "a member's header fails its checksum"
            raise stream.damage(f"{problem}; fetch or write the file again", offset)
        kind = header[156]
        try:
            size = _number(header[124:136])
            if kind in _EXTENSIONS:
                _read_extension(stream, kind, size, extended)
                continue
            if b"size" in extended:
                size = _checked(int(extended[b"size"]))
        except ValueError as error:
            raise stream.damage(f"a member's header is damaged ({error}); replace the file", offset) from None
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        text = extended.get(b"path", name).decode(errors="surrogateescape")
        if kind == ord("S") or b"sparse" in extended:
            raise stream.damage(f"{text!r} is stored as a sparse file; make the archive without --sparse", offset)
        return Member(text, 0 if kind in _WITHOUT_DATA else size, kind in _FILES and not text.endswith("/"))


def _read_extension(stream: Stream, kind: int, size: int, extended: dict[bytes, bytes]) -> None:
    if size > _MAX_EXTENSION_BYTES:
        raise ValueError(f"an extension of {size:,} bytes")
    data = stream.take(padded(size))[:size]
    if len(data) < size:
        raise ValueError("the file is truncated")
    if kind == ord("L"):
        extended[b"path"] = data.partition(b"\0")[0]
    at = 0
    while kind in b"xX" and at < size and data[at]:  # records of the form "length key=value\n"
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        if not space < end <= size or data[end - 1] != ord("\n"):
            raise ValueError("a pax record of the wrong length")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        if key in (b"path", b"size"):
            extended[key] = value
        elif key.startswith(b"GNU.sparse."):
            extended[b"sparse"] = value
        at = end


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's binary form, for sizes from 8 GiB
        return _checked(int.from_bytes(field[1:]))
    return _checked(int(field.partition(b"\0")[0].strip() or b"0", 8))


def _checked(size: int) -> int:
    if not 0 <= size < 2**60:
        raise ValueError(f"a size of {size}")
    return size
