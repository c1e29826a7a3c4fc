"""The source behind every `read_*` function: the records of some files, in one format.

`_formats` turns the files into blocks of records, in a blocking generator, and defines the terms used here. This module
steps that generator on threads, gives the records on the loop, and keeps the position for a restore.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import Either, Many, Schema, count, log_of, optional
from asyncpipe._elements.columns import ColumnRun
from asyncpipe._engine.context import Access, Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import FileSet, Node
from asyncpipe._engine.runs import AnyRun, ColumnUse, cut
from asyncpipe._engine.stage import AGAIN, Stage
from asyncpipe._formats.base import Cursor, Format, LazyRows, Records
from asyncpipe._formats.scan import (
    DeferredSummary,
    FileBlock,
    FileIndex,
    FileScanner,
    ReadOptions,
    is_summary,
    next_file_index,
)
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.compression import COMPRESSIONS
from asyncpipe._io.paths import redact
from asyncpipe._io.storage import Storage
from asyncpipe._sources.fetcher import Fetcher

_TRUNCATED = -1  # In a log entry, instead of a size: an error ended the file. It is part of the state format.

_RECENT_FILES = 1024  # A failure downstream can be traced to its file if that is among so many of the latest.

_TOTAL_BLOCK_BYTES = 8 << 20  # The open files of an interleave share this.
_MIN_BLOCK_BYTES = 1 << 14
_MAX_EXPECTED_FILES = 64  # A long cycle may have few inputs, so at most so many are counted before they are open.

_PEEK_LENGTH = 256

_MAX_SIZE_ENTRIES_AT_ONCE = 64
_ELEMENTS_PER_SIZE_ENTRY = 1000


def stored_arguments(format: Format, compression: str | None) -> dict[str, Any]:
    """Those of a reader, for its signature."""
    arguments = {"format": format.stored_name, "compression": compression, **format.arguments()}
    # Each open input of an interleave puts these in the state, so the usual values are left out.
    given = {name: value for name, value in arguments.items() if value not in (None, "auto")}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}


@dataclass(eq=False, repr=False)
class ReadFiles(Node):
    """The immutable node of a reader. An error that ends a file is one failed element, and the next file follows it.

    The patterns are not among its `arguments`, so that a user may move the data between a save and a restore.
    """

    kind = "read_files"

    patterns: tuple[str, ...]
    format: Format
    compression: str | None  # "auto", the name of a compression, or None for none.
    storage_options: Mapping[str, Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ReadFilesStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return stored_arguments(self.format, self.compression)

    def state_schema(self) -> Schema:
        file_index = count, count
        # The file's size, its compression and the format's own cursor, as `read_file` gives them.
        cursor = optional(count), Either(None, *COMPRESSIONS), self.format.cursor_schema
        # The summary of the listing, and the indexes of the patterns that it leaves out.
        summary = is_summary, Many(list, count)
        log_entry = count, file_index, Either(None, _TRUNCATED, count)
        return file_index, optional(cursor), optional(summary), log_of(log_entry)

    def file_sets(self) -> list[FileSet]:
        return [FileSet(self.patterns, self.storage_options, self.format)]


class _ReadFilesStage(Stage):
    """Gives the records of one block after another. It runs on the loop, and never touches a file there.

    Its mark is the cursor before the current block, and how many of that block's records to skip. So a restore seeks,
    and parses about one block again.

    Its log holds what a replay cannot find out again. An entry is a position, the index of a file, and one of:

    - `_TRUNCATED`, if an error ended the file at that position. The replay ends it there too, even if the file can be
      read by now, or else all later records would move.
    - The size of the file that begins at that position, or None if that is unknown. The replay is refused if it meets
      another size or position.
    """

    def __init__(self, node: ReadFiles, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        file_index, cursor, summary, log_cursor = state_of(mark, ((0, 0), None, None, None))
        self._node = node
        # These two say where the next block begins. The cursor is None at the start of a file.
        self._file_index: FileIndex = file_index
        self._cursor: Cursor | None = cursor
        self._summary = DeferredSummary(summary)
        self._log = context.replay_log(log_cursor)
        self._size_quota = context.shared(_SizeEntryQuota)
        self._fetcher: Fetcher[FileBlock] | None = None
        self._records: Records = []  # Those of the current block.
        self._taken = 0  # How many of them have been given or skipped.
        self._mark_before_block = Mark(0)
        self._recent_files: deque[tuple[int, str]] = deque(maxlen=_RECENT_FILES)  # The first position and the name.

    async def pull(self, n: int) -> AnyRun:
        if self._needs_block():
            await self._next_block()
            # The blocks of many files may arrive together, so let the loop have a turn before this one is split.
            return AGAIN if self._records else []
        start = self._taken
        records = self._records
        self._advance(min(n, records.step) if type(records) is LazyRows else n)
        return cut(records, start, self._taken) if type(records) is RunWithFailures else records[start : self._taken]

    async def skip(self, n: int) -> int:
        if self._needs_block():
            await self._next_block()
        start = self._taken
        self._advance(n)
        if type(self._records) is RunWithFailures:
            self.context.passed_over(RunWithFailures(self._records[start : self._taken]))
        return self._taken - start

    def mark(self) -> Mark:
        if self._taken < len(self._records):
            return self._mark_before_block.at(self.position)
        return self._mark_at(self._file_index, self._cursor)

    def locate(self, position: int) -> str | None:
        return next((name for start, name in reversed(self._recent_files) if start <= position), None)

    def close(self) -> None:
        self._records = []
        self._close_fetcher()

    def _mark_at(self, file_index: FileIndex, cursor: Cursor | None) -> Mark:
        return Mark(self.position, (file_index, cursor, self._summary, self._log.cursor))

    # Moving through a block.

    def _needs_block(self) -> bool:
        return self._taken == len(self._records) or self._records_until_truncation() == 0

    def _records_until_truncation(self) -> int | None:
        """If the log's next entry says that an error ended a file, how many records come before that error."""
        entry = self._log.peek()
        if entry is None:
            return None
        position, _, size = entry
        return position - self.position if size == _TRUNCATED else None

    def _advance(self, n: int) -> None:
        """Move over up to `n` records of the current block."""
        self._taken += min(n, len(self._records) - self._taken, self._records_until_truncation() or n)
        if not self._may_be_a_peek() or 2 * self._taken >= len(self._records):
            self._read_ahead()

    def _may_be_a_peek(self) -> bool:
        """Whether so few records have been given that reading much more may well be wasted."""
        return self.context.elements_given < _PEEK_LENGTH

    def _read_ahead(self) -> None:
        """Have a thread read the next block while the loop gives this one, unless it may never be wanted."""
        if self._fetcher is None or self._cursor is None:  # Without a cursor, an error has just ended the file.
            return
        context = self.context
        if (not context.exact or context.may_speculate) and context.session.max_run_length > 1:
            self._fetcher.start()

    # Getting the next block.

    async def _next_block(self) -> None:
        """Replace the current block. There are then no records only if all the files have been read."""
        self._mark_before_block = self.mark()
        self._records = []
        self._taken = 0
        if self._records_until_truncation() == 0:
            self._replay_truncation()
            return
        if self._fetcher is None:
            self._fetcher = self._open_fetcher()
        block = await self._fetcher.next()
        if block is None:
            return
        name = redact(block.file.path)
        if not self._recent_files or self._recent_files[-1][1] != name:
            self._recent_files.append((self.position, name))
        if block.error is None:
            self._accept_records(block, name)
        else:
            self._accept_error(block, name)

    def _accept_records(self, block: FileBlock, name: str) -> None:
        assert block.cursor is not None
        if block.file_index != self._file_index or self._cursor is None:
            # A file begins. The mark points at it, so that a restore need not open the one before only to find its end.
            self._mark_before_block = self._mark_at(block.file_index, None)
            size, _, _ = block.cursor
            if self._log.peek() is None:
                self._log_size(block, size)
            else:
                self._check_size(block.file_index, size, name)
        self._file_index = block.file_index
        self._cursor = block.cursor
        self._records = block.records
        if type(block.records) is ColumnRun and self.context.column_use is ColumnUse.NONE:
            self._records = LazyRows(block.records)
        if type(block.records) is RunWithFailures:
            for position, record in enumerate(block.records, self.position):
                if type(record) is Failure:
                    record.location = self.context.location(position, name)

    def _accept_error(self, block: FileBlock, name: str) -> None:
        failure = Failure(block.copy_error())
        self.context.fail_if_replaying(failure)
        failure.location = self.context.location(self.position, name)
        self._end_file(block.file_index, failure.truncates(f"{name} in {self.context.name}"))
        self._log.write((self.position, block.file_index, _TRUNCATED))

    def _replay_truncation(self) -> None:
        _, file_index, _ = self._log.peek()
        self._log.advance()
        self._close_fetcher()  # It may be in the middle of that file, so a new one will start at the next.
        self._end_file(file_index, earlier_failure())

    def _end_file(self, file_index: FileIndex, failure: Failure) -> None:
        """Make `failure` the current block, which stands for the rest of that file."""
        self._file_index = next_file_index(file_index)
        self._cursor = None
        self._records = RunWithFailures([failure])

    # Noticing that a file has changed.

    def _log_size(self, block: FileBlock, size: int | None) -> None:
        # If the listing gave the size, the summary covers this file. But a state has the summary of an inner dataset
        # that has already closed only if that dataset logged something, so the first file is logged in any case.
        if block.file.size is not None and self.position > 0:
            return
        if self._size_quota.try_spend(self.context.elements_given):
            self._log.write((self.position, block.file_index, size))

    def _check_size(self, file_index: FileIndex, size: int | None, name: str) -> None:
        """In a replay, compare the file that begins here with the log's next entry."""
        logged_position, logged_index, logged_size = self._log.peek()
        if logged_index > file_index or (logged_index == file_index and logged_size == _TRUNCATED):
            return  # This file's size was not logged.
        has_moved = logged_index != file_index or logged_position != self.position
        has_other_size = size is not None and logged_size is not None and size != logged_size
        if has_moved or has_other_size:
            raise state_mismatch(self.context.name, f"{name}, or a file before it, has another size than it had")
        self._log.advance()

    # The fetcher.

    def _open_fetcher(self) -> Fetcher[FileBlock]:
        node = self._node
        cancel_token = CancelToken()
        storage = Storage(self.context.session, node.storage_options, cancel_token)
        options = ReadOptions(node.format, node.compression, self._block_bytes(), starts_short=self._may_be_a_peek())
        scanner = FileScanner(node.name, node.patterns, options)
        blocks = scanner.blocks(self._file_index, self._cursor, self._summary, storage)
        return Fetcher(blocks, cancel_token, attrgetter("final"))

    def _block_bytes(self) -> int:
        """The format's own block size, or less if many files are open at once."""
        context = self.context
        format = self._node.format
        block_bytes = format.block_bytes
        if context.access is Access.AHEAD and context.open_stages > 1:
            # The blocks of a parallel interleave's files come due together. Their threads then take the GIL and the
            # cores from the loop, and smaller blocks shorten that wait.
            block_bytes //= format.parallel_divisor
        open_files = max(context.open_stages, min(context.env.max_open, _MAX_EXPECTED_FILES))
        return min(block_bytes, max(_MIN_BLOCK_BYTES, _TOTAL_BLOCK_BYTES // open_files))

    def _close_fetcher(self) -> None:
        fetcher = self._fetcher
        self._fetcher = None
        if fetcher is not None and (cleanup := fetcher.close()):
            self.context.wait_at_close(cleanup)


class _SizeEntryQuota:
    """A token bucket that limits how many sizes the stages of one group log. It is used on the loop.

    A shuffle's mark reaches back to its oldest element. Over a great many tiny files, the state would otherwise hold an
    entry for every file since then.
    """

    def __init__(self) -> None:
        self._tokens = float(_MAX_SIZE_ENTRIES_AT_ONCE)
        self._elements_seen = 0

    def try_spend(self, elements_given: int) -> bool:
        """Whether one more size may be logged, now that the group has given so many elements in all."""
        earned = (elements_given - self._elements_seen) / _ELEMENTS_PER_SIZE_ENTRY
        self._elements_seen = elements_given
        self._tokens = min(_MAX_SIZE_ENTRIES_AT_ONCE, self._tokens + earned)
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
