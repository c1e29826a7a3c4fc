"""The headers of a tar archive: ustar, GNU and pax.

`tarfile` is several times slower, keeps every header it has read, and takes a damaged or missing one for the end.
"""

import enum
import zlib
from typing import NamedTuple

from asyncpipe._io.stream import Stream

BLOCK = 512
ZEROS = bytes(BLOCK)

_MAX_EXTENSION_BYTES = 1 << 20
_EXTENSIONS = b"LxXKg"
_WITHOUT_DATA = b"123456"
_ADLER_MODULUS = 65521


class Kind(enum.Enum):
    FILE = enum.auto()
    HARD_LINK = enum.auto()
    SYMBOLIC_LINK = enum.auto()
    OTHER = enum.auto()


_KINDS = {**dict.fromkeys(b"0\x007S", Kind.FILE), ord("1"): Kind.HARD_LINK, ord("2"): Kind.SYMBOLIC_LINK}


class Sparse(NamedTuple):
    """A file that is stored without its holes."""

    length: int
    spans: list[int] | None  # the offset and the length of each stored piece, in turn; None if they lead the data

    def expanded(self, data: bytes) -> bytes:
        """Raises `ValueError` if the pieces do not fit."""
        spans, at = self.spans, 0
        if spans is None:  # a count of pieces, then their numbers, each on a line, up to the end of a block
            count, _, rest = data.partition(b"\n")
            *numbers, rest = rest.split(b"\n", min(2 * _checked(int(count)), len(data)))
            spans, at = list(map(int, numbers)), padded(len(data) - len(rest))
        whole = bytearray(self.length)
        for offset, length in zip(spans[::2], spans[1::2], strict=True):
            if min(offset, length) < 0 or offset + length > self.length or at + length > len(data):
                raise ValueError("a piece lies outside the file")
            whole[offset : offset + length] = data[at : at + length]
            at += length
        if at != len(data):
            raise ValueError("its pieces do not add up to its size")
        return bytes(whole)


class Member(NamedTuple):
    name: str
    size: int  # of its data in the archive
    kind: Kind
    link: str = ""  # where it leads
    sparse: Sparse | None = None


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
            sparse = _old_sparse(stream, header) if kind == ord("S") else _pax_sparse(extended) if extended else None
        except ValueError as error:
            raise stream.damage(f"a member's header is damaged ({error}); replace the file", offset) from None
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if extended:
            name = extended.get(b"GNU.sparse.name") or extended.get(b"path", name)
        text = name.decode(errors="surrogateescape")
        if kind in _WITHOUT_DATA:
            link = header[157:257].partition(b"\0")[0].decode(errors="replace")
            return Member(text, 0, _KINDS.get(kind, Kind.OTHER), link)
        return Member(text, size, Kind.OTHER if text.endswith("/") else _KINDS.get(kind, Kind.OTHER), "", sparse)


def _old_sparse(stream: Stream, header: bytes) -> Sparse:
    """GNU's own form: four pieces in the header, and 21 in each further block for as long as a flag says so."""
    fields, more = header[386:482], header[482]
    while more:
        block = stream.take(BLOCK)
        if len(block) < BLOCK or len(fields) > _MAX_EXTENSION_BYTES:
            raise ValueError("a sparse file's list of pieces does not end")
        fields, more = fields + block[:504], block[504]
    return Sparse(_number(header[483:495]), [_number(fields[at : at + 12]) for at in range(0, len(fields), 12)])


def _pax_sparse(extended: dict[bytes, bytes]) -> Sparse | None:
    length = extended.get(b"GNU.sparse.realsize") or extended.get(b"GNU.sparse.size")
    if length is None:
        return None
    spans = None if b"GNU.sparse.major" in extended else extended.get(b"GNU.sparse.map", b"").split(b",")
    return Sparse(_checked(int(length)), None if spans is None else [int(number) for number in spans if number])


def _read_extension(stream: Stream, kind: int, size: int, extended: dict[bytes, bytes]) -> None:
    if size > _MAX_EXTENSION_BYTES:
        raise ValueError(f"an extension of {size:,} bytes")
    data = stream.take(padded(size))[:size]
    if len(data) < size:
        raise ValueError("the file is truncated")
    if kind == ord("L"):
        extended[b"path"] = data.partition(b"\0")[0]
    at, pieces = 0, []
    while kind in b"xX" and at < size and data[at]:  # records of the form "length key=value\n"
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        if not space < end <= size or data[end - 1] != ord("\n"):
            raise ValueError("a pax record of the wrong length")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):  # the oldest form has a record for each number
            pieces.append(value)
        elif key in (b"path", b"size") or key.startswith(b"GNU.sparse."):
            extended[key] = value
        at = end
    if pieces:
        extended[b"GNU.sparse.map"] = b",".join(pieces)


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's binary form, for sizes from 8 GiB
        return _checked(int.from_bytes(field[1:]))
    return _checked(int(field.partition(b"\0")[0].strip() or b"0", 8))


def _checked(size: int) -> int:
    if not 0 <= size < 2**60:
        raise ValueError(f"a size of {size}")
    return size
