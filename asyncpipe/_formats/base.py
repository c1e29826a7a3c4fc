"""The interface that every file format implements, and the types of what it returns."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import xxhash

from asyncpipe._elements.columns import ColumnRun
from asyncpipe._io.byte_reader import ByteReader
from asyncpipe._io.paths import File
from asyncpipe._io.storage import Storage, expand

# `LazyLines` splits this many characters at a time: a few hundred lines, which do not hold up the event loop.
_SPLIT_LENGTH = 1 << 15


class LazyLines:
    """A block of text that is split into lines only on demand. Slices must be taken in order, with no overlap.

    A reading thread creates it and hands it to the event loop, which then owns it. Splitting holds the GIL, so if
    many reading threads split their own blocks, the loop would wait for each of them in turn. The loop splits a little
    at a time, because blocks are made long to save trips to a thread.
    """

    def __init__(self, text: Any, newlines: int, split_length: int = _SPLIT_LENGTH) -> None:
        """`text` is a non-empty `str` or `bytes` that contains `newlines` LFs and no other kind of line end."""
        self._text = text
        self._newline = "\n" if type(text) is str else b"\n"
        self._count = newlines if text.endswith(self._newline) else newlines + 1
        self._split_length = split_length
        self._lines: list[Any] = []  # the lines that have been split off and not yet discarded
        self._first_index = 0  # the index of `_lines[0]` among all the lines
        self._offset = 0  # where the part of the text that is not yet split begins

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> list[Any]:
        """The lines from `span.start` to `span.stop`. They, and all before them, are then gone."""
        text = self._text
        lines = self._lines
        while True:
            discarded = min(span.start - self._first_index, len(lines))
            del lines[:discarded]
            self._first_index += discarded
            if self._first_index + len(lines) >= span.stop:
                break
            end = text.find(self._newline, self._offset + self._split_length)
            if end < 0:
                end = len(text)
            lines += text[self._offset : end].split(self._newline)
            self._offset = end + 1
        count = span.stop - self._first_index
        self._first_index = span.stop
        # Whichever part is the shorter is copied.
        if 2 * count < len(lines):
            wanted = lines[:count]
            del lines[:count]
            return wanted
        self._lines = lines[count:]
        del lines[count:]
        return lines

    def split(self) -> list[Any]:
        """All the lines at once."""
        lines: list[Any] = self._text.split(self._newline)
        del lines[self._count :]  # the empty string after a final line end
        return lines


class LazyRows:
    """A block of columns whose rows are made only as they are asked for, about a time slice of them at once.

    The event loop owns it. Slices must be taken in increasing order, and none may be longer than `step`.
    """

    def __init__(self, run: ColumnRun) -> None:
        self.step = run.rows_per_slice
        self._run = run
        self._rows: list[Any] = []
        self._first_index = 0  # the index of `_rows[0]` in the run

    def __len__(self) -> int:
        return len(self._run)

    def __getitem__(self, span: slice) -> list[Any]:
        if span.stop > self._first_index + len(self._rows):
            kept = self._rows[span.start - self._first_index :]
            self._rows = kept + self._run[span.start + len(kept) : span.start + self.step].rows()
            self._first_index = span.start
        return self._rows[span.start - self._first_index : span.stop - self._first_index]


# A cursor becomes part of a mark, so it is a plain tuple and never a NamedTuple.
Cursor = tuple[Any, ...]
Records = list[Any] | LazyLines | LazyRows | ColumnRun
Block = tuple[Records, Cursor]
# The files that one pattern matches, or the error that listing them raised.
Listing = list[File] | Exception


@dataclasses.dataclass(frozen=True)
class Format:
    """How to split the bytes of a file into records. The fields of a subclass are the arguments of its reader.

    A format is immutable and shared by all the threads that read with it. The state of one read lives in `blocks`.

    Saved states and cache identities contain the stored name and the stored fields. A cache identity also contains the
    name of the class, so neither a released class nor its fields may be renamed. A new field needs a default: it is
    left out of stored data while it has that value, so older states and caches stay valid.
    """

    stored_name: ClassVar[str]
    # Every dataclass field, in order. Only these are pickled.
    stored_fields: ClassVar[tuple[str, ...]]
    # The shape that a cursor from a saved state must have, in the notation of `_checkpoint/schemas.py`.
    cursor_schema: ClassVar[tuple[Any, ...]]

    # How much to read at a time. Each format chooses it so that parsing a block holds the GIL for 1 or 2 ms.
    block_bytes: ClassVar[int] = 1 << 18
    # Where several files are read in parallel, each reads so many times less.
    parallel_divisor: ClassVar[int] = 2
    # Whether a block has so many records that a reader who wants only a few gains by shorter first blocks.
    has_small_records: ClassVar[bool] = True

    def blocks(self, stream: ByteReader, cursor: Cursor | None) -> Iterator[Block]:
        """Yield the blocks of `stream`, from `cursor` on, or from the start if that is None.

        - Yield records as soon as their bytes have arrived, since the stream may be slow. A block may be empty.
        - If one record is bad, put a `Failure` in its position, in a `RunWithFailures`, and go on.
        - If the rest of the file cannot be read, yield the records before the damage and then raise `DataError`.
        - Neither the records nor the errors may depend on where blocks end. A restore skips a number of records from a
          cursor, and its reads may have other sizes than the original ones.
        """
        raise NotImplementedError

    def recognizes(self, stream: ByteReader) -> bool:
        """True if `stream` is certainly this format, uncompressed, even if it begins like a compressed file."""
        return False

    def files(self, patterns: Sequence[str], storage: Storage) -> list[Listing]:
        """One listing for each of the reader's patterns."""
        return [listing_or_error(expand, pattern, storage) for pattern in patterns]

    def for_file(self, file: File) -> "Format":
        """The format to read `file` with, for a format whose records depend on the file's path."""
        return self

    def arguments(self) -> dict[str, Any]:
        """The arguments that a restored pipeline must share with the one that saved the state."""
        arguments = self.__getstate__()
        # A user may raise this limit and restore, to get past a record that was too long.
        arguments.pop("max_record_bytes", None)
        return arguments

    def __getstate__(self) -> dict[str, Any]:
        """The fields that differ from their defaults. A cache's identity is computed from these."""
        fields = self.__dataclass_fields__
        return {name: getattr(self, name) for name in self.stored_fields if getattr(self, name) != fields[name].default}


class Extents(NamedTuple):
    """Where some consecutive records lie in a file, after decompression. It belongs to whoever it is yielded to."""

    starts: Sequence[int]
    lengths: Sequence[int]  # That of a failed record is ignored.
    records: list[Any]  # As `IndexableFormat.cut` gives them, or a `Failure`, in a `RunWithFailures`.
    encoding: str = ""  # The file's, if it is text.


Decoder = Callable[[list[Any]], list[Any]]


class IndexableFormat(Format):
    """A format in which each record is one stretch of bytes that can be read without the others. Immutable.

    Such a record is read in two steps, `cut` and `decoder`, so that a shuffle can hold it in between in a form that is
    hardly larger than its bytes. Together they must give just what `blocks` gives.
    """

    def extents(self, stream: ByteReader) -> Iterator[Extents]:
        """Yield the extents of all the records of `stream`. The failures, and the error at the end, are `blocks`'s."""
        raise NotImplementedError

    def cut(self, data: bytes, starts: list[int], stops: list[int]) -> list[Any]:
        """The records with these rising extents in `data`. Raises `DataError` if they cannot be such records."""
        return [data[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def hashes(self, records: list[Any]) -> Iterator[int]:
        """A 64-bit hash of each record that `cut` gave. An index stores a part of it, so it can never change."""
        return map(xxhash.xxh3_64_intdigest, records)

    def decoder(self) -> Decoder | None:
        """What makes elements of records that `cut` gave, unless they are the elements. It takes text in UTF-8."""
        return None


def listing_or_error(list_files: Callable[[str, Storage], list[File]], pattern: str, storage: Storage) -> Listing:
    """Call `list_files`, and return an error instead of raising it, so that it can be delivered in its turn."""
    storage.cancel_token.check()
    try:
        return list_files(pattern, storage)
    except (OSError, ValueError) as error:
        return error.with_traceback(None)
