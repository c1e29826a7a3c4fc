"""Reading one file's records, a block at a time, from its start or from a cursor. Blocks, so it runs on a thread."""

import dataclasses
import os
from collections.abc import Generator, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from asyncpipe.errors import CheckpointError
from asyncpipe.sources.files.compression import detect
from asyncpipe.sources.files.decompressed import Decompressed
from asyncpipe.sources.files.halt import Halt
from asyncpipe.sources.files.listing import not_a_file
from asyncpipe.sources.files.names import is_url, shown
from asyncpipe.sources.files.storage import open_raw
from asyncpipe.sources.files.stream import Stream
from asyncpipe.sources.files.unsplit import Unsplit

Cursor = tuple[Any, ...]
Records = list[Any] | Unsplit
Block = tuple[Records, Cursor]


def as_list(records: Records) -> list[Any]:
    return records.split() if isinstance(records, Unsplit) else records


@dataclasses.dataclass(frozen=True)
class Format:
    """Cuts bytes into records. Its fields are a reader's arguments."""

    # Sized so that a block holds the GIL for a millisecond or two.
    block_bytes: ClassVar[int] = 1 << 18
    cut_on_thread: ClassVar[bool] = True  # or else its blocks are `Unsplit`

    def arguments(self) -> dict[str, Any]:
        """What a state must agree with. A limit may be raised, to get past the record that it refused."""
        return {name: value for name, value in vars(self).items() if name != "max_record_bytes"}

    def recognizes(self, stream: Stream) -> bool:
        """True if `stream` is surely this format, uncompressed, even if it begins like a compressed file."""
        return False

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        """The records from `cursor` on, as they arrive, with the cursor after each block.

        A cursor is a few plain values, the first of them the offset at which reading goes on.

        A bad record is a `Failure` in a `Flawed` list. Broken framing raises, after the records before it. Neither the
        records nor the place of an error may depend on where blocks end, because a state skips records from a cursor.
        """
        raise NotImplementedError


class Method(NamedTuple):
    """How the files of one reader are read."""

    format: Format
    compression: str | None
    storage_options: Mapping[str, Any]
    block_bytes: int


def is_at_end(cursor: Cursor) -> bool:
    """Whether a cursor from `read_blocks` is known to stand after the file's last byte."""
    size, compression, inner = cursor
    return compression is None and size is not None and inner[0] == size


def read_blocks(path: str, method: Method, cursor: Cursor | None, halt: Halt) -> Generator[Block, None, None]:
    """The file's blocks, none of them empty. Closing the generator closes the file."""
    format, compression, options, block_bytes = method
    name = shown(path)
    try:
        raw = open_raw(path, options, halt)
    except (IsADirectoryError, PermissionError):  # Windows raises the second for a folder
        if not is_url(path) and os.path.isdir(path):
            raise not_a_file(path) from None
        raise
    try:
        stream = Stream(raw, name, block_bytes, halt)
        inner = None
        if cursor is not None:
            saved_size, compression, inner = cursor
        elif compression == "auto":
            compression = None if format.recognizes(stream) else detect(stream)
        if compression is not None:
            stream = Stream(Decompressed(stream, compression), name, block_bytes, halt, decompressed=True)
        elif inner is not None:
            stream.seek(inner[0])  # before the size is asked for, so that a download starts at the right byte
        size = raw.size()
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
