"""Parsing the headers of a tar archive, in the ustar, GNU and pax dialects.

An archive is a series of 512-byte tar blocks. Each member has a header block followed by its data, padded to a whole
block, and blocks of zeros mark the end. What does not fit in a header, such as a long name, is stored in an *extension*
before it, which looks like a member of its own.

`tarfile` is not used because it is several times slower, keeps every header that it has read, and takes a damaged or
missing header for the end of the archive.
"""

import enum
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from asyncpipe._io.byte_reader import ByteReader

TAR_BLOCK_BYTES = 512
END_MARK = bytes(TAR_BLOCK_BYTES)
# A member's headers usually take at most three tar blocks: an extension's header, its data, and the member's header.
USUAL_HEADER_BYTES = 3 * TAR_BLOCK_BYTES

# The fields of a header.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_TYPE_FLAG = 156
_LINK_TARGET = slice(157, 257)
_MAGIC = slice(257, 263)
_NAME_PREFIX = slice(345, 500)  # only in ustar; GNU keeps other fields there
# The name, the size, the checksum, the type flag and the first byte of the name's prefix, for reading in one call.
_MAIN_FIELDS = struct.Struct("100s24x12s12x8sB188xB")
# The fields of a GNU sparse member's header, and of each further block of its map.
_SPARSE_MAP = slice(386, 482)
_SPARSE_MAP_CONTINUES = 482
_SPARSE_FULL_SIZE = slice(483, 495)
_EXTRA_SPARSE_MAP = slice(0, 504)
_EXTRA_SPARSE_MAP_CONTINUES = 504
_SPARSE_NUMBER_BYTES = 12

# Type flags.
_FILE = ord("0")
_GNU_SPARSE = ord("S")
_GNU_LONG_NAME = ord("L")
_PAX_FLAGS = b"xX"
_EXTENSION_FLAGS = b"LxXKg"  # of these, GNU long link targets (K) and global pax headers (g) are ignored
_PAX_KEYWORDS = {
    b"path",
    b"size",
    *(b"GNU.sparse." + name for name in (b"name", b"size", b"realsize", b"major", b"map")),
}
_FLAGS_WITHOUT_DATA = b"123456"  # links, devices, folders and pipes, whatever their size field says

# A damaged header must not make us allocate without bound, or seek to an offset that a cursor cannot hold.
_MAX_EXTENSION_BYTES = 1 << 20
_SPARE_SPARSE_REGIONS = 1024  # A sparse file may have so many regions, and one more for each of its tar blocks.
_SIZE_LIMIT = 2**60
_ADLER_MODULUS = 65521


class MemberType(enum.Enum):
    """What a member of an archive is, as far as reading samples is concerned."""

    FILE = enum.auto()
    HARD_LINK = enum.auto()
    SYMBOLIC_LINK = enum.auto()
    OTHER = enum.auto()


_TYPE_BY_FLAG = {
    _FILE: MemberType.FILE,
    0: MemberType.FILE,  # before POSIX
    ord("7"): MemberType.FILE,  # "contiguous"
    _GNU_SPARSE: MemberType.FILE,
    ord("1"): MemberType.HARD_LINK,
    ord("2"): MemberType.SYMBOLIC_LINK,
}


class SparseMap(NamedTuple):
    """Where the data of a sparse file, which is stored without its holes, belongs. Immutable."""

    full_size: int
    # The offset and the length of each stored region, alternately. None if this list precedes the member's data.
    regions: list[int] | None

    def expand(self, data: bytes) -> bytes:
        """The whole file, given the member's data. Raises `ValueError` if the map does not fit the data."""
        if self.regions is None:
            regions, start = _parse_leading_map(data, self.full_size)
        else:
            regions = self.regions
            start = 0
        contents = bytearray(self.full_size)
        for offset, length in zip(regions[::2], regions[1::2], strict=True):
            if min(offset, length) < 0 or offset + length > self.full_size or start + length > len(data):
                raise ValueError("a piece lies outside the file")
            contents[offset : offset + length] = data[start : start + length]
            start += length
        if start != len(data):
            raise ValueError("its pieces do not add up to its size")
        return bytes(contents)


class Member(NamedTuple):
    """What the headers say about one member of an archive. Immutable."""

    name: str
    size: int  # the length of its data in the archive, without padding
    type: MemberType
    link_target: str = ""
    sparse_map: SparseMap | None = None


def padded(size: int) -> int:
    """`size`, rounded up to whole tar blocks."""
    return size + -size % TAR_BLOCK_BYTES


def is_header(block: bytes) -> bool:
    """True if `block` has a valid checksum: the sum of its bytes, with the checksum's own field counted as spaces."""
    if len(block) < TAR_BLOCK_BYTES:
        return False
    field = block[_CHECKSUM]
    try:
        expected_sum = _parse_number(field) + sum(field) - 8 * ord(" ")
    except ValueError:
        return False
    # The low half of an Adler-32 is one more than the sum of the bytes, and is much faster than `sum`.
    if zlib.adler32(block) & 0xFFFF == (expected_sum + 1) % _ADLER_MODULUS:
        return True
    # Some old programs summed signed bytes.
    return sum(memoryview(block).cast("b")) == expected_sum


def read_member(stream: ByteReader) -> Member:
    """Consume the next member's extensions and header, which leaves `stream` at its data. Raises `DataError`."""
    overrides: dict[bytes, bytes] = {}  # what the extensions say, under pax's keywords
    while True:
        offset = stream.offset
        header = stream.take(TAR_BLOCK_BYTES)
        if not is_header(header):
            if offset == 0:
                raise stream.data_error(
                    "there is no tar header; is this a whole tar file, and is compression right?", 0
                )
            is_cut_short = len(header) < TAR_BLOCK_BYTES
            problem = "the file is truncated" if is_cut_short else "a member's header fails its checksum"
            raise stream.data_error(f"{problem}; fetch or write the file again", offset)
        flag = header[_TYPE_FLAG]
        sparse_map = None
        try:
            size = _parse_number(header[_SIZE])
            if flag in _EXTENSION_FLAGS:
                overrides.update(_read_extension(stream, flag, size))
                continue
            if b"size" in overrides:
                size = _check_size(int(overrides[b"size"]))
            if flag == _GNU_SPARSE:
                sparse_map = _read_gnu_sparse_map(stream, header)
            elif overrides:
                sparse_map = _pax_sparse_map(overrides)
        except ValueError as error:
            raise stream.data_error(f"a member's header is damaged ({error}); replace the file", offset) from None
        break

    raw_name = _parse_name(header)
    if overrides:
        raw_name = overrides.get(b"GNU.sparse.name") or overrides.get(b"path", raw_name)
    name = raw_name.decode(errors="surrogateescape")

    member_type = _TYPE_BY_FLAG.get(flag, MemberType.OTHER)
    if flag in _FLAGS_WITHOUT_DATA:
        link_target = header[_LINK_TARGET].partition(b"\0")[0].decode(errors="replace")
        return Member(name, 0, member_type, link_target)
    if name.endswith("/"):  # old archives mark a folder only in this way
        member_type = MemberType.OTHER
    return Member(name, size, member_type, "", sparse_map)


def buffered_files(stream: ByteReader) -> Iterator[tuple[str, bytes, int]]:
    """Yield the name, the data and the end offset of the next members, while they are plain files in the buffer.

    It is a shortcut for `read_member` that consumes nothing and raises nothing. It stops before a member that is
    damaged or unusual, and where fewer than `USUAL_HEADER_BYTES` are left. The loop runs for every member, so it has
    the usual cases of `is_header`, `_parse_number` and `padded` inlined.
    """
    data = stream.data
    index = stream.start
    buffer_offset = stream.offset - index
    buffer_end = len(data)
    unpack = _MAIN_FIELDS.unpack_from
    long_name = None
    try:
        while index + USUAL_HEADER_BYTES <= buffer_end:
            start = index + TAR_BLOCK_BYTES
            header = data[index:start]
            name, size_field, checksum_field, flag, has_prefix = unpack(header)
            # The low half of the Adler-32 is 1 plus the sum of the bytes, and the checksum's field counts as 8 spaces.
            checksum = (zlib.adler32(header) & 0xFFFF) - sum(checksum_field) + (8 * 0x20 - 1)
            size = int(size_field.rstrip(b"\0 "), 8)
            end = start + size
            index = end + -size % TAR_BLOCK_BYTES
            if not 0 < checksum == int(checksum_field.rstrip(b"\0 "), 8) or size < 0 or index > buffer_end:
                return
            if flag == _FILE:
                if long_name is not None:
                    name = long_name
                    long_name = None
                else:
                    name = _parse_name(header) if has_prefix else name.partition(b"\0")[0]
                yield name.decode("utf-8", "surrogateescape"), data[start:end], buffer_offset + index
            elif flag in _EXTENSION_FLAGS and size <= _MAX_EXTENSION_BYTES:
                overrides = _parse_extension(flag, data[start:end])
                if overrides:
                    long_name = overrides.pop(b"path", None)
                    if overrides:
                        return
            else:
                return
    except ValueError:
        return


def _parse_name(header: bytes) -> bytes:
    name = header[_NAME].partition(b"\0")[0]
    if header[_NAME_PREFIX.start] and header[_MAGIC] == b"ustar\0":
        return header[_NAME_PREFIX].partition(b"\0")[0] + b"/" + name
    return name


def _read_extension(stream: ByteReader, flag: int, size: int) -> dict[bytes, bytes]:
    """Consume an extension's data, and return what `_parse_extension` makes of it."""
    if size > _MAX_EXTENSION_BYTES:
        raise ValueError(f"an extension of {size:,} bytes")
    data = stream.take(padded(size))[:size]
    if len(data) < size:
        raise ValueError("the file is truncated")
    return _parse_extension(flag, data)


def _parse_extension(flag: int, data: bytes) -> dict[bytes, bytes]:
    """What an extension says about the next member, under pax's keywords."""
    if flag in _PAX_FLAGS:
        # Python's `tarfile` gives every member such an extension with only a time, if that is not a whole second.
        is_only_a_time = data.startswith(b"%d mtime=" % len(data)) and data[-1:] == b"\n"
        return {} if is_only_a_time else _parse_pax_records(data)
    if flag == _GNU_LONG_NAME:
        return {b"path": data.partition(b"\0")[0]}
    return {}


def _parse_pax_records(data: bytes) -> dict[bytes, bytes]:
    """The keywords that we use, from lines like "LENGTH KEYWORD=VALUE". LENGTH is that of the whole line."""
    values = {}
    sparse_numbers = []
    start = 0
    while start < len(data) and data[start] != 0:
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if not space < end <= len(data) or data[end - 1] != ord("\n"):
            raise ValueError("a pax record of the wrong length")
        keyword, _, value = data[space + 1 : end - 1].partition(b"=")
        if keyword in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            sparse_numbers.append(value)
        elif keyword in _PAX_KEYWORDS:
            values[keyword] = value
        start = end
    # Version 0.0 of the sparse format has a record for each number. Version 0.1 has the same numbers in one record.
    if sparse_numbers:
        values[b"GNU.sparse.map"] = b",".join(sparse_numbers)
    return values


def _read_gnu_sparse_map(stream: ByteReader, header: bytes) -> SparseMap:
    """The map in the GNU dialect: 4 regions in the header, and 21 in each further block for as long as a flag says."""
    fields = header[_SPARSE_MAP]
    continues = header[_SPARSE_MAP_CONTINUES]
    while continues:
        block = stream.take(TAR_BLOCK_BYTES)
        if len(block) < TAR_BLOCK_BYTES or len(fields) > _MAX_EXTENSION_BYTES:
            raise ValueError("a sparse file's list of pieces does not end")
        fields += block[_EXTRA_SPARSE_MAP]
        continues = block[_EXTRA_SPARSE_MAP_CONTINUES]
    full_size = _parse_number(header[_SPARSE_FULL_SIZE])
    starts = range(0, len(fields), _SPARSE_NUMBER_BYTES)
    return SparseMap(full_size, [_parse_number(fields[start : start + _SPARSE_NUMBER_BYTES]) for start in starts])


def _pax_sparse_map(overrides: dict[bytes, bytes]) -> SparseMap | None:
    """The map in the pax dialect, or None if the member is not sparse."""
    size_text = overrides.get(b"GNU.sparse.realsize") or overrides.get(b"GNU.sparse.size")
    if size_text is None:
        return None
    full_size = _check_size(int(size_text))
    if b"GNU.sparse.major" in overrides:  # version 1.0, in which the regions precede the data
        return SparseMap(full_size, None)
    numbers = overrides.get(b"GNU.sparse.map", b"").split(b",")
    return SparseMap(full_size, [int(number) for number in numbers if number])


def _parse_leading_map(data: bytes, full_size: int) -> tuple[list[int], int]:
    """The regions listed at the start of a sparse member's data, and the index at which the real data begins.

    The list is the number of regions and then their offsets and lengths, each on a line, padded to a whole tar block.
    """
    first_line, _, rest = data.partition(b"\n")
    region_count = _check_size(int(first_line))
    if region_count > _SPARE_SPARSE_REGIONS + full_size // TAR_BLOCK_BYTES:
        raise ValueError(f"it has {region_count:,} pieces")
    *numbers, rest = rest.split(b"\n", 2 * region_count)
    return list(map(int, numbers)), padded(len(data) - len(rest))


def _parse_number(field: bytes) -> int:
    """A numeric field: octal digits, or GNU's binary form, which sizes from 8 GiB need."""
    if field[0] == 0x80:
        return _check_size(int.from_bytes(field[1:]))
    return _check_size(int(field.partition(b"\0")[0].strip() or b"0", 8))


def _check_size(size: int) -> int:
    if not 0 <= size < _SIZE_LIMIT:
        raise ValueError(f"a size of {size}")
    return size
