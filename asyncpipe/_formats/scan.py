"""Reading the files of one reader, one after another, in any format.

`FileScanner` lists the files and goes through them, and `read_file` opens and decompresses each. A state keeps a
summary of the listing, so that a restore can tell whether the files are still the same.
"""

import contextlib
import copy
import math
import re
import struct
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import xxhash

from asyncpipe._checkpoint.marks import Deferred, RestoreFailed, SaveOptions, state_mismatch
from asyncpipe._checkpoint.schemas import count, fits
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._formats.base import Block, Cursor, Format, Listing, Records
from asyncpipe._io.byte_reader import ByteReader, CancelToken, ReadCancelled
from asyncpipe._io.compression import (
    DecompressedSource,
    detect_by_signature,
    detect_compression,
    parse_content_encoding,
)
from asyncpipe._io.paths import File, is_url, redact
from asyncpipe._io.storage import Storage, not_a_file_error
from asyncpipe.errors import CheckpointError

E = TypeVar("E", bound=BaseException)

# The index of a pattern, and the index of a file among that pattern's matches. It is part of a mark.
FileIndex = tuple[int, int]

_OTHER_FILE = "another size or name"  # How a file differs from its summary, unless the caller summarizes other things.

_FIRST_BLOCK_BYTES = 1 << 13


class ReadOptions(NamedTuple):
    """How the files of one reader are read. Immutable."""

    format: Format
    compression: str | None  # "auto", the name of a compression, or None for none
    block_bytes: int
    starts_short: bool = False  # Whether a local file's first blocks are short, since few records may be wanted.


class FileBlock(NamedTuple):
    """A block of one file's records, or the error that ends the file. A reading thread hands it to the event loop.

    Either `records` is not empty and `cursor` is a cursor of `read_file`, or `error` is set.
    """

    file_index: FileIndex
    file: File
    records: Records
    cursor: Cursor | None
    error: Exception | None = None
    final: bool = False  # True if it is known that nothing follows and that every file is closed

    def copy_error(self) -> Exception:
        """A copy of the error for the loop to raise, since the reading thread may hold the original a little longer."""
        assert self.error is not None
        return _copy_error(self.error)


class DeferredSummary(Deferred):
    """Holds the summary of a listing as part of a mark, which reads it only when a state is saved.

    Files are listed by the first read, but marks that were taken before that need the summary too, so all the marks of
    a stage share one holder. The reading thread replaces `value`, and the event loop reads it. It is None until the
    files have been listed, unless it was restored from a state.
    """

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def freeze(self, saving: SaveOptions) -> Any:
        return self.value

    def confirm(self, stage: str, files: Sequence[File], cancel_token: CancelToken, other: str = _OTHER_FILE) -> None:
        """Raise unless `files` are those that a restored value summarizes. Without a value, summarize them."""
        if self.value is None:
            self.value = summarize(files, cancel_token)
        elif change := describe_change(self.value, files, cancel_token, other):
            raise state_mismatch(stage, change)


def next_file_index(index: FileIndex) -> FileIndex:
    """The index after `index`. If the pattern has no further file, a scan from there begins with the next pattern."""
    pattern, file = index
    return pattern, file + 1


class FileScanner:
    """Lists the files of a reader and reads them in order. A file that breaks gives one error, and the next is read.

    The scanner is immutable. Its generator blocks, so each step of it runs on a pool thread, one step at a time.
    """

    def __init__(self, stage_name: str, patterns: Sequence[str], options: ReadOptions) -> None:
        self._stage_name = stage_name
        self._patterns = patterns
        self._options = options

    def blocks(
        self, start: FileIndex, cursor: Cursor | None, summary: DeferredSummary, storage: Storage
    ) -> Generator[FileBlock, None, None]:
        """Yield the blocks from `cursor` in the file at `start` to the end of the last file.

        If `summary` has a value, the files must still agree with it. It is then updated to the new listing.
        """
        listings = self._options.format.files(self._patterns, storage)
        self._check_and_update(summary, listings, storage.cancel_token)
        start_pattern, start_file = start
        for pattern_index in range(start_pattern, len(listings)):
            listing = listings[pattern_index]
            first_file = start_file if pattern_index == start_pattern else 0
            if isinstance(listing, Exception):
                # The error takes the position of the pattern's first file, so a later start has delivered it already.
                if first_file == 0:
                    pattern = File(self._patterns[pattern_index])
                    yield FileBlock((pattern_index, 0), pattern, [], None, _copy_error(listing))
                continue
            for file_index in range(first_file, len(listing)):
                index = (pattern_index, file_index)
                blocks = self._read(index, listing[file_index], cursor if index == start else None, storage)
                is_last_file = pattern_index == len(listings) - 1 and file_index == len(listing) - 1
                yield from _flag_final_block(blocks) if is_last_file else blocks

    def _check_and_update(self, summary: DeferredSummary, listings: list[Listing], cancel_token: CancelToken) -> None:
        if summary.value is not None:
            self._check_unchanged(listings, cancel_token, *summary.value)
        # A user may supply a missing file and then restore, so patterns with missing files are left out of the summary.
        incomplete = [index for index, listing in enumerate(listings) if _is_incomplete(listing)]
        summary.value = summarize(_files_except(listings, incomplete), cancel_token), incomplete

    def _check_unchanged(
        self, listings: list[Listing], cancel_token: CancelToken, saved: "Summary", incomplete: list[int]
    ) -> None:
        """Raise unless `listings` agree with `saved`. The patterns at the indexes `incomplete` are not compared."""
        ignored = set(incomplete)
        for index, listing in enumerate(listings):
            if isinstance(listing, Exception) and index not in ignored:
                if isinstance(listing, FileNotFoundError):
                    raise state_mismatch(
                        self._stage_name, f"no file matches {redact(self._patterns[index])!r} any more"
                    )
                raise RestoreFailed(_copy_error(listing))
        if problem := describe_change(saved, _files_except(listings, incomplete), cancel_token):
            raise state_mismatch(self._stage_name, problem)

    def _read(
        self, index: FileIndex, file: File, cursor: Cursor | None, storage: Storage
    ) -> Generator[FileBlock, None, None]:
        """Yield the blocks of one file, followed by the error that ends it, if there is one."""
        blocks = read_file(file, self._options, cursor, storage)
        try:
            for records, next_cursor in blocks:
                _copy_failure_errors(records)
                yield FileBlock(index, file, records, next_cursor)
                del records  # or the block would stay in memory while the next one is read
        except CheckpointError as error:
            raise state_mismatch(self._stage_name, str(error)) from None
        except (ReadCancelled, ImportError):  # neither is a fault of this file
            raise
        except Exception as error:
            yield FileBlock(index, file, [], None, _copy_error(error.with_traceback(None)))
        finally:
            blocks.close()


def _is_incomplete(listing: Listing) -> bool:
    """True if the listing failed, or names a local file that does not exist (and so has no version)."""
    return isinstance(listing, Exception) or any(file.version is None and not is_url(file.path) for file in listing)


def _files_except(listings: list[Listing], indexes: list[int]) -> list[File]:
    excluded = set(indexes)
    files: list[File] = []
    for index, listing in enumerate(listings):
        if index not in excluded and not isinstance(listing, Exception):
            files += listing
    return files


def _flag_final_block(blocks: Generator[FileBlock, None, None]) -> Generator[FileBlock, None, None]:
    """Pass on the last file's blocks, with `final` set on the last one where that can be found out without waiting.

    The loop then need not make another trip to a thread to learn of the end. For a small file, that is one trip of two.
    """
    with contextlib.closing(blocks):
        for block in blocks:
            if block.cursor is None or is_url(block.file.path) or not _is_at_end(block.cursor):
                yield block
            elif (next_block := next(blocks, None)) is None:
                yield block._replace(final=True)
            else:
                yield block
                yield next_block
            del block  # or it would stay in memory while the next one is read


def _copy_error(error: E) -> E:
    """A copy of `error` to deliver to the consumer, or `error` itself if it cannot be copied faithfully.

    Once an error is raised, its traceback refers to the consumer's frames, and so to the iterator. The original is
    still held by a suspended generator or a reference cycle here, and would keep a dropped iterator from closing.
    """
    try:
        duplicate = copy.copy(error)
    except Exception:
        return error
    if str(duplicate) != str(error):  # its constructor takes something other than its `args`
        return error
    duplicate.__cause__ = error.__cause__
    duplicate.__traceback__ = error.__traceback__
    return duplicate


def _copy_failure_errors(records: Records) -> None:
    if type(records) is RunWithFailures:
        for record in records:
            if type(record) is Failure and record.error is not None:
                record.error = _copy_error(record.error)


# Reading one file


def read_file(
    file: File, options: ReadOptions, cursor: Cursor | None, storage: Storage
) -> Generator[Block, None, None]:
    """Yield the blocks of `file` that are not empty. Closing the generator closes the file.

    Its cursors, which states store, are `(the file's size or None, its compression, the format's own cursor)`.
    """
    format = options.format.for_file(file)
    name = redact(file.path)
    try:
        raw = storage.open(file.path)
    except OSError as error:
        raise not_a_file_error(file.path, storage) or error from None
    try:
        stream = ByteReader(raw, name, options.block_bytes, storage.cancel_token, storage.session.warn)
        if options.starts_short and options.format.has_small_records and not is_url(file.path):
            stream.ramp_bytes = _FIRST_BLOCK_BYTES
        saved_size, compression, format_cursor = cursor or (None, options.compression, None)
        if format_cursor is not None and compression is None:
            # Asking for the size starts a download, so seek first to make it start at the right byte.
            stream.seek(format_cursor[0])
        size = raw.size()
        stream, compression = decompressed(stream, raw.content_encoding(), options, compression)
        if size is not None and saved_size is not None and size != saved_size:
            raise CheckpointError(
                f"{name} has {size:,} bytes, but had {saved_size:,} when the state was saved; "
                "put the old file back, or start without the state"
            )
        for records, next_cursor in format.blocks(stream, format_cursor):
            if records:
                yield records, (size, compression, next_cursor)
    finally:
        raw.close()


def decompressed(
    stream: ByteReader, content_encoding: str, options: ReadOptions, compression: str | None
) -> tuple[ByteReader, str | None]:
    """The stream that the format reads, and the file's own compression. `compression` may be "auto"."""
    if codings := parse_content_encoding(content_encoding, stream):
        stream, compression = _undo_content_encoding(stream, codings, options)
    elif compression == "auto":
        compression = None if options.format.recognizes(stream) else detect_compression(stream)
    if compression is not None:
        stream = stream.decompressed_by(DecompressedSource(stream, compression))
    return stream, compression


def _is_at_end(cursor: Cursor) -> bool:
    """True if a cursor of `read_file` is known to be after the file's last byte."""
    size, compression, format_cursor = cursor
    return compression is None and size is not None and format_cursor[0] == size


def _undo_content_encoding(
    stream: ByteReader, codings: list[str], options: ReadOptions
) -> tuple[ByteReader, str | None]:
    """Return the stream without its HTTP Content-Encoding, and the compression that remains to be undone.

    Servers often send a `.gz` file as it is, with `Content-Encoding: gzip`. The file's suffix or the user's
    `compression` then describes the same layer, which must not be undone twice.
    """
    stream.seek(0)
    for coding in codings:
        # The header may be wrong, so it is checked against the first bytes, except for zlib, which has no signature.
        if coding == "zlib" or detect_by_signature(stream) == coding:
            stream = stream.decompressed_by(DecompressedSource(stream, coding))
    if options.compression not in ("auto", *codings):
        return stream, options.compression
    if options.format.recognizes(stream):
        return stream, None
    return stream, detect_by_signature(stream)


# The summary of a listing
#
# A listing may have millions of files, but a state should be small. So the files are divided into at most 32 groups,
# and each group is stored as two checksums: the sum of its files' hashes, and the same sum with each hash multiplied by
# the file's index in the group. If one file changes, the second sum changes by that index times the change of the
# first, so dividing the two changes (modulo a prime) finds the file. All of this is part of the state format.

_MAX_GROUPS = 32
_PRIME = 2**31 - 1
_CHECKSUMS = struct.Struct("<II")
_FOLDER = re.compile(r".*[/\\]", re.DOTALL)

# The number of files, and the checksums of all groups.
Summary = tuple[int, bytes]


def summarize(files: Sequence[File], cancel_token: CancelToken) -> Summary:
    """A summary of the files' names and sizes. Their folders are left out, so that a user may move the data."""
    return len(files), b"".join(_CHECKSUMS.pack(*_checksums(cancel_token.checked(group))) for group in _groups(files))


def is_summary(value: Any) -> bool:
    """The schema of a summary in a saved state."""
    if not fits((count, bytes), value):
        return False
    file_count, checksums = value
    return len(checksums) == _CHECKSUMS.size * len(range(0, file_count, _group_length(file_count)))


def describe_change(
    saved: Summary, files: Sequence[File], cancel_token: CancelToken, other: str = _OTHER_FILE
) -> str | None:
    """A message that says how `files` differ from those that `saved` summarizes, or None if they do not."""
    saved_count, saved_checksums = saved
    advice = "put the old files back, or start without the state"
    if len(files) != saved_count:
        return f"there were {saved_count} files and are now {len(files)}; {advice}"
    for group, (old_sum, old_weighted_sum) in zip(_groups(files), _CHECKSUMS.iter_unpack(saved_checksums), strict=True):
        new_sum, new_weighted_sum = _checksums(cancel_token.checked(group))
        if new_sum != old_sum or new_weighted_sum != old_weighted_sum:
            which = _name_changed_file(group, new_sum - old_sum, new_weighted_sum - old_weighted_sum)
            return f"{which} has {other} than the file that was in its place; {advice}"
    return None


def _name_changed_file(group: Sequence[File], sum_change: int, weighted_sum_change: int) -> str:
    if sum_change != 0:
        index = weighted_sum_change * pow(sum_change, -1, _PRIME) % _PRIME
        # If several files changed, the quotient is as good as random, and almost certainly too large.
        if index < len(group):
            return redact(group[index].path)
    return f"more than one file from {redact(group[0].path)} to {redact(group[-1].path)}"


def _checksums(group: Iterable[File]) -> tuple[int, int]:
    """The plain and the weighted sum of the files' hashes."""
    descriptions = (f"{_FOLDER.sub('', redact(file.path))}\0{file.size}".encode(errors="replace") for file in group)
    hashes = list(map(xxhash.xxh3_64_intdigest, descriptions))
    weighted_sum = sum(index * value for index, value in enumerate(hashes))
    return sum(hashes) % _PRIME, weighted_sum % _PRIME


def _groups(files: Sequence[File]) -> list[Sequence[File]]:
    length = _group_length(len(files))
    return [files[start : start + length] for start in range(0, len(files), length)]


def _group_length(file_count: int) -> int:
    return max(1, math.ceil(file_count / _MAX_GROUPS))
