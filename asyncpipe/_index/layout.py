"""The stored format of an index: entries, pages and packs as bytes. `docs/formats.md` describes it.

Nothing here trusts what it reads. Whatever fails a checksum or has the wrong shape raises `Damaged`.
"""

import os
import re
import struct
import time
import zlib
from collections.abc import Callable
from typing import IO, Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from asyncpipe._checkpoint.schemas import fits
from asyncpipe._formats.text import is_encoding
from asyncpipe._io.compression import COMPRESSIONS

T = TypeVar("T")
Numbers = NDArray[np.int64]
ReadRange = Callable[[int, int], bytes]  # Gives the bytes of a pack from a start up to a stop.

VERSION = 1
CONTENTS_NAME = f"v{VERSION}-contents"
PACK_NAME = re.compile(rf"v{VERSION}-[0-9a-f]{{24}}\.pack")
PAGE_RECORDS = 512
CHECK_MASK = (1 << 24) - 1  # The part of a record's hash that is stored.
SPAN_FIELDS = 4

_MAGIC = b"API" + bytes([VERSION])
_CHECKSUM_BYTES = 8
_OFFSET = struct.Struct("<Q")
_PAGE_EXTENT = struct.Struct("<QQ")
_PAGE_COLUMNS = 3
_MAX_MESSAGE_LENGTH = 8192
_MAX_PAGE_BYTES = 32 << 20  # Enough for the longest messages in all its places.
_MAX_TABLE_BYTES = 1 << 30
_TABLE_HEAD_BYTES = 1 << 20  # Most tables are shorter, and take one request.
_MAX_PADDING_BYTES = 512  # A tar file may lack that of its last member.
_MAX_SUM = 1 << 52  # Of records or bytes. It keeps all arithmetic on them within 64 bits.

_Count = Annotated[int, msgspec.Meta(ge=0, lt=_MAX_SUM)]
_Hash = Annotated[int, msgspec.Meta(ge=0)]


class Damaged(Exception):
    """A part of an index is not what was written."""


class Entry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The immutable index of one version of one file. The order of its fields is part of the format.

    A message in it lacks its beginning, the file's name, since the file may move.
    """

    settings: str  # A digest of the format and those of its arguments that decide what the records are.
    folder: str  # Digests of the two parts of the file's path.
    name: str
    size: _Count
    version: str | None
    sample: _Hash | None  # Of a few of its bytes. It recognizes a copy, or a file that has no version.
    digest: _Hash  # Of its records.
    # Four little-endian int64 for each span: its records, their bytes, and where reading it begins. That is a member's
    # offsets before and after decompression, a row group's number and 0, or 0 and 0.
    spans: bytes
    compression: str | None = None
    encoding: str = ""
    reader_bytes: _Count = 0  # About the memory that reading on in one of its spans takes.
    footer_bytes: _Count = 0  # Of a Parquet file.
    footer_hash: _Hash = 0
    directory: _Count = 0  # Where its pack has the offsets of its pages, and of their end.
    salt: _Hash = 0  # Of its pages' checksums.
    has_failures: bool = False  # Whether any page has one.
    error: str | None = None  # What ends the file early. It counts as one more record, after the spans.
    warnings: tuple[str, ...] = ()


class Page(NamedTuple):
    """Where some records of one file lie, after decompression. Nobody changes it."""

    starts: Numbers
    lengths: Numbers
    checks: Numbers | None  # A part of each record's hash.
    failures: dict[int, str]  # The messages of the records that failed, by their index here. Their lengths are 0.


def stored_message(message: str, file_name: str) -> str:
    return message.removeprefix(file_name)[:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()


# Writing.


class PackWriter:
    """Writes a pack to an empty file: pages and their directories, and then the entries. One thread uses it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.name = f"v{VERSION}-{time.time_ns():016x}{os.urandom(4).hex()}.pack"  # A later pack sorts later.
        self.entries: list[Entry] = []
        self._page_offsets: list[int] = []
        self._salt = _new_salt()

    def add_page(self, page: Page) -> bytes:
        """Add the next page of a file, and return the bytes that stand for its records in a digest."""
        gaps = np.diff(page.starts, prepend=0)
        gaps[1:] -= page.lengths[:-1]
        columns = np.array([gaps, page.lengths, page.checks], "<i8")
        # Most of a number's bytes are the same in all records, so they vanish once like bytes lie together.
        planes = columns.view(np.uint8).reshape(_PAGE_COLUMNS, -1, 8).swapaxes(1, 2).tobytes()
        seed = self._salt + len(self._page_offsets)
        self._page_offsets.append(self.file.tell())
        self.file.write(_seal(planes + msgspec.msgpack.encode(page.failures), seed))
        return planes

    def add_entry(self, entry: Entry) -> None:
        """The pages since the last entry are this one's."""
        if self._page_offsets:
            directory = self.file.tell()
            self.file.write(np.array([*self._page_offsets, directory], "<u8").tobytes())
            entry = msgspec.structs.replace(entry, directory=directory, salt=self._salt)
        self.entries.append(entry)
        self._page_offsets = []
        self._salt = _new_salt()

    def finish(self) -> None:
        offset = self.file.tell()
        self.file.write(_MAGIC + _seal(msgspec.msgpack.encode(self.entries), VERSION) + _OFFSET.pack(offset))
        self.file.seek(0)


def encode_contents(packs: dict[str, list[Entry]]) -> bytes:
    return _MAGIC + _seal(msgspec.msgpack.encode(packs), VERSION)


def time_of(pack_name: str) -> float:
    """When the pack was begun."""
    return int(pack_name.partition("-")[2][:16], 16) / 1e9


def _new_salt() -> int:
    return int.from_bytes(os.urandom(4))


def _seal(plain: bytes, seed: int) -> bytes:
    body = zlib.compress(plain, 1)
    return xxhash.xxh3_64_digest(body, seed) + body


# Reading.


def read_contents(read: ReadRange, size: int) -> dict[str, list[Entry]]:
    """The entries of each pack, by its name."""
    packs = _read_table(read, 0, size, dict[str, list[Entry]])
    if not all(map(PACK_NAME.fullmatch, packs)):
        raise Damaged("it names something that is no pack")
    _check_entries([entry for entries in packs.values() for entry in entries])
    return packs


def read_entries(read: ReadRange, pack_bytes: int) -> list[Entry]:
    end = pack_bytes - _OFFSET.size
    (offset,) = _OFFSET.unpack(_read_exactly(read, end, pack_bytes, _OFFSET.size))
    entries = _read_table(read, offset, end, list[Entry])
    _check_entries(entries)
    return entries


def read_page(read: ReadRange, entry: Entry, number: int, record_count: int) -> Page:
    """Page `number` of `entry`, whose spans have `record_count` records."""
    slot = entry.directory + number * _OFFSET.size
    start, stop = _PAGE_EXTENT.unpack(_read_exactly(read, slot, slot + _PAGE_EXTENT.size, _PAGE_EXTENT.size))
    plain = _unseal(_read_exactly(read, start, stop, _MAX_PAGE_BYTES), entry.salt + number, _MAX_PAGE_BYTES)
    count = min(PAGE_RECORDS, record_count - number * PAGE_RECORDS)
    plane_bytes = _PAGE_COLUMNS * 8 * count
    failures = _decode(plain[plane_bytes:], dict[int, str])
    planes = np.frombuffer(plain, np.uint8, plane_bytes).reshape(_PAGE_COLUMNS, 8, count)
    columns = planes.swapaxes(1, 2).copy().view("<i8").reshape(_PAGE_COLUMNS, count).astype(np.int64, copy=False)
    if columns.min() < 0 or columns.max() >= _MAX_SUM or not all(0 <= index < count for index in failures):
        raise Damaged("a page has a number that is out of range")
    gaps, lengths, checks = columns
    ends = np.cumsum(gaps + lengths)
    if entry.compression is None and ends[-1] > entry.size + _MAX_PADDING_BYTES:
        raise Damaged("a record lies beyond the file's end")
    return Page(ends - lengths, lengths, checks, failures)


def _read_exactly(read: ReadRange, start: int, stop: int, max_bytes: int) -> bytes:
    if not 0 <= start < stop <= min(start + max_bytes, _MAX_SUM) or len(data := read(start, stop)) != stop - start:
        raise Damaged("an offset is out of range")
    return data


def _unseal(sealed: bytes, seed: int, max_bytes: int) -> bytes:
    body = sealed[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(body, seed) != sealed[:_CHECKSUM_BYTES]:
        raise Damaged("it fails its checksum")
    inflater = zlib.decompressobj()
    try:
        plain = inflater.decompress(body, max_bytes)
    except zlib.error as error:
        raise Damaged(str(error)) from None
    if not inflater.eof:
        raise Damaged("it is cut short, or too long")
    return plain


def _decode(plain: bytes, shape: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(plain, type=shape)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Damaged(str(error)) from None


def _read_table(read: ReadRange, start: int, stop: int, shape: type[T]) -> T:
    """Its head is looked at first, so that a damaged offset does not have a whole pack read."""
    middle = min(stop, start + _TABLE_HEAD_BYTES)
    head = _read_exactly(read, start, middle, _TABLE_HEAD_BYTES)
    if not head.startswith(_MAGIC):
        raise Damaged("it does not begin as an index does")
    rest = _read_exactly(read, middle, stop, _MAX_TABLE_BYTES) if middle < stop else b""
    return _decode(_unseal(head[len(_MAGIC) :] + rest, VERSION, _MAX_TABLE_BYTES), shape)


def _check_entries(entries: list[Entry]) -> None:
    if any(len(entry.spans) % (8 * SPAN_FIELDS) for entry in entries):
        raise Damaged("a span is cut short")
    if not {entry.compression for entry in entries} <= {None, *COMPRESSIONS}:
        raise Damaged("it names an unknown compression")
    if not all(fits(is_encoding, name) for name in {entry.encoding for entry in entries} - {""}):
        raise Damaged("it names an unknown encoding")
    spans = as_spans(b"".join(entry.spans for entry in entries))
    if spans.size and (spans.min() < 0 or spans[:, 0].min() == 0 or spans[:, :2].sum(dtype=float) >= _MAX_SUM):
        raise Damaged("a span has a number that is out of range")
    plain = [entry for entry in entries if entry.compression is None and not entry.footer_bytes]
    totals = as_spans(b"".join(entry.spans for entry in plain))[:, :2].sum(axis=0)
    if totals.max() > sum(entry.size + _MAX_PADDING_BYTES for entry in plain):
        raise Damaged("its records do not fit their files")


def as_spans(data: bytes) -> Numbers:
    """A row for each span."""
    return np.frombuffer(data, "<i8").reshape(-1, SPAN_FIELDS).astype(np.int64, copy=False)


def encode_spans(rows: Any) -> bytes:
    return np.array(rows, "<i8").tobytes()
