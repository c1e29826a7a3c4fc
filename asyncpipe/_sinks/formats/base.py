"""What a job asks of a format, and what the formats that are plain streams of bytes share."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

from asyncpipe._codec.codec import Buffer
from asyncpipe._engine.runs import AnyRun
from asyncpipe._formats.base import Format
from asyncpipe._io.compression import COMPRESSIONS, normalize_compression

MAX_RECORD_BYTES = 256 << 20  # The readers' default, for which the index is written.

_MEMBER_BYTES = 1 << 20  # Before compression. A member ends with the block that reaches this.


class Unwritable(Exception):
    """Some of the elements cannot be written. Of a single one, the message names the field and the remedy."""


class Unlike(Unwritable):
    """They could be written, but for the layout that earlier elements have happened to settle."""


class Block(NamedTuple):
    """Some encoded elements. Nobody changes it."""

    data: Any
    size: int  # What it counts toward `max_file_bytes`.
    layout: bytes = b""  # What the format must remember after it.


class FileWriter(Protocol):
    """Writes one file. It blocks, and one thread at a time may use it."""

    def add(self, block: Block) -> None: ...

    def finish(self) -> None:
        """Make the file whole, and close it."""

    def close(self) -> None: ...


class OutputFormat:
    """The base of a format with its arguments. It is immutable, so any thread may use it."""

    name: str  # Of its method.
    extension: str  # That of its compression included.
    takes_columns = False
    block_bytes = 1 << 18  # It aims for so much in a block. No other thread may get the GIL while one is encoded.
    ending = b""  # What follows the last block of a file.

    def encode(self, elements: AnyRun, layout: bytes, *, is_settled: bool) -> Block:
        """Raises `Unwritable`. `layout` is the last block's, and `is_settled` once a file has been published."""
        raise NotImplementedError

    def open(self, path: Path) -> FileWriter:
        raise NotImplementedError

    def reader(self) -> tuple[Format, str | None]:
        """The format and the compression of its reader with the default arguments."""
        raise NotImplementedError

    def resumed_layout(self, layout: bytes) -> bytes:
        """The layout with which a run begins, given the one that was stored."""
        return layout

    def dump(self, block: Block) -> Buffer:
        """The block for the journal."""
        data: Buffer = block.data
        return data

    def load(self, data: Buffer, layout: bytes) -> Block:
        """The inverse of `dump`, for a job that has since come to have `layout`."""
        return Block(data, len(data), layout)


class StreamFormat(OutputFormat):
    """The base of an immutable format whose file is its blocks one after another, perhaps compressed."""

    plain_extension: str
    has_members = True  # Whether other programs read on after the first member of a compressed file.

    def __init__(self, compression: object) -> None:
        self._compression = normalize_compression(compression, auto=False)
        self.extension = self.plain_extension
        if self._compression is not None:
            COMPRESSIONS[self._compression].compressor()  # It raises if a package is missing.
            self.extension += COMPRESSIONS[self._compression].suffixes[0]

    def open(self, path: Path) -> FileWriter:
        has_members = self.has_members and self._compression != "zlib"
        return _StreamWriter(path, self._compression, self.ending, has_members=has_members)


class _StreamWriter:
    """The `FileWriter` of a `StreamFormat`. Each member begins with an element."""

    def __init__(self, path: Path, compression: str | None, ending: bytes, *, has_members: bool) -> None:
        self._file = open(path, "wb")  # noqa: SIM115
        self._compression = compression
        self._ending = ending
        self._has_members = has_members
        self._compressor: Any = None
        self._member_bytes = 0

    def add(self, block: Block) -> None:
        if self._has_members and self._member_bytes >= _MEMBER_BYTES:
            self._end_member()
        self._write(block.data)

    def finish(self) -> None:
        self._write(self._ending)
        self._end_member()
        self._file.close()

    def close(self) -> None:
        self._file.close()

    def _write(self, data: Buffer) -> None:
        if self._compression is not None:
            self._compressor = self._compressor or COMPRESSIONS[self._compression].compressor()
            self._member_bytes += len(data)
            data = self._compressor.compress(data)
        self._file.write(data)

    def _end_member(self) -> None:
        if self._compressor is not None:
            self._file.write(self._compressor.flush())
            self._compressor = None
            self._member_bytes = 0


def kind_of(value: Any) -> str:
    """A value's type as messages name it."""
    return "None" if value is None else f"a value of type {type(value).__name__}"
