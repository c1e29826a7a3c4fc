"""Reading one file's records, a block at a time, from its start or from a cursor. Blocks, so it runs on a thread."""

import dataclasses
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from asyncpipe._formats.lazy_lines import LazyLines
from asyncpipe._io.compression import content_codings, detect, signed
from asyncpipe._io.decompressed import Decompressed
from asyncpipe._io.listing import expand, not_a_file
from asyncpipe._io.names import File, shown
from asyncpipe._io.storage import Storage
from asyncpipe._io.stream import Stream
from asyncpipe.errors import CheckpointError

Cursor = tuple[Any, ...]
Records = list[Any] | LazyLines
Block = tuple[Records, Cursor]


def as_list(records: Records) -> list[Any]:
    return records.split() if isinstance(records, LazyLines) else records


def listed(lister: Callable[[str, Storage], list[File]], pattern: str, storage: Storage) -> list[File] | Exception:
    storage.halt.check()
    try:
        return lister(pattern, storage)
    except (OSError, ValueError) as error:
        return error.with_traceback(None)


@dataclasses.dataclass(frozen=True)
class Format:
    """Cuts bytes into records. Its fields are a reader's arguments.

    States and caches hold its name and those of its fields. A field that was added after release 0.1.0 has a default,
    and is left out of both while it has that value.
    """

    # These three are part of the stored formats of states and caches.
    stored_name: ClassVar[str]
    stored_fields: ClassVar[tuple[str, ...]]
    cursor_schema: ClassVar[tuple[Any, ...]]
    # Sized so that a block holds the GIL for a millisecond or two.
    block_bytes: ClassVar[int] = 1 << 18
    cut_on_thread: ClassVar[bool] = True  # or else its blocks are `LazyLines`

    name = property(lambda self: self.stored_name)  # SHIM

    def arguments(self) -> dict[str, Any]:
        """What a state must agree with. A limit may be raised, to get past the record that it refused."""
        return {name: value for name, value in self.__getstate__().items() if name != "max_record_bytes"}

    def __getstate__(self) -> dict[str, Any]:
        fields = self.__dataclass_fields__
        return {name: getattr(self, name) for name in self.stored_fields if getattr(self, name) != fields[name].default}

    def files(self, patterns: Sequence[str], storage: Storage) -> list[list[File] | Exception]:
        """What each of a reader's paths stands for, or why that cannot be told."""
        return [listed(expand, pattern, storage) for pattern in patterns]

    def for_file(self, file: File) -> "Format":
        return self

    def recognizes(self, stream: Stream) -> bool:
        """True if `stream` is surely this format, uncompressed, even if it begins like a compressed file."""
        return False

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        """The records from `cursor` on, as they arrive, with the cursor after each block.

        A cursor is a few plain values, the first of them the offset at which reading goes on.

        A bad record is a `Failure`. Broken framing raises, after the records before it. Neither the
        records nor the place of an error may depend on where blocks end, because a state skips records from a cursor.
        """
        raise NotImplementedError


class ReadOptions(NamedTuple):
    """How the files of one reader are read."""

    format: Format
    compression: str | None
    block_bytes: int


def is_at_end(cursor: Cursor) -> bool:
    """Whether a cursor from `read_blocks` is known to stand after the file's last byte."""
    size, compression, inner = cursor
    return compression is None and size is not None and inner[0] == size


def read_blocks(
    file: File, method: ReadOptions, cursor: Cursor | None, storage: Storage
) -> Generator[Block, None, None]:
    """The file's blocks, none of them empty. Closing the generator closes the file."""
    format, name = method.format.for_file(file), shown(file.path)
    try:
        raw = storage.open(file.path)
    except OSError as error:
        raise not_a_file(file.path, storage) or error from None
    try:
        stream = Stream(raw, name, method.block_bytes, storage.halt, storage.session.warn)
        saved_size, compression, inner = cursor or (None, method.compression, None)
        if inner is not None and compression is None:
            stream.seek(inner[0])  # before the size is asked for, so that a download starts at the right byte
        size = raw.size()
        if codings := content_codings(raw.content_encoding(), stream):
            stream, compression = _decoded(stream, codings, method)
        elif compression == "auto":
            compression = None if format.recognizes(stream) else detect(stream)
        if compression is not None:
            stream = stream.through(Decompressed(stream, compression))
        if cursor is not None and None not in (size, saved_size) and size != saved_size:
            raise CheckpointError(
                f"{name} has {size:,} bytes, but had {saved_size:,} when the state was saved; "
                "put the old file back, or start without the state"
            )
        for records, after in format.blocks(stream, inner):
            if records:
                yield records, (size, compression, after)
    finally:
        raw.close()


def _decoded(stream: Stream, codings: list[str], method: ReadOptions) -> tuple[Stream, str | None]:
    """The stream without its Content-Encoding, and the compression that is left.

    Stores often label a `.gz` file so, and then that one layer is also the compression that its name or the user tells.
    """
    stream.seek(0)
    for coding in codings:
        if coding == "zlib" or signed(stream) == coding:  # a label may also be plain wrong
            stream = stream.through(Decompressed(stream, coding))
    if method.compression not in ("auto", *codings):
        return stream, method.compression
    return stream, None if method.format.recognizes(stream) else signed(stream)
