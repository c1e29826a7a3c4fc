"""The source behind every `read_*` function: the records of some files, in one format."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from asyncpipe._checkpoint.marks import Mark, RestoreFailed, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import Either, Many, Schema, count, log_of, optional
from asyncpipe._engine.context import Access, Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.node import Node
from asyncpipe._engine.stage import Stage
from asyncpipe._formats.base import Cursor, Format, Records
from asyncpipe._formats.scan import (
    DeferredSummary,
    FileBlock,
    FileIndex,
    FileScanner,
    ReadOptions,
    is_summary,
    next_file_index,
)
from asyncpipe._io.paths import redact
from asyncpipe._sources.blocking import Worker

_BROKE = -1
_RECENT_FILES = 1024
_NOTES_AT_ONCE, _ELEMENTS_PER_NOTE = 64, 1000
_BLOCKS_IN_ALL = 8 << 20  # bytes, shared among the open files of an interleave
_SMALLEST_BLOCK = 1 << 14
_EXPECTED_FILES = 64  # at most, before they are open: a long cycle may have few inputs


@dataclass(eq=False, repr=False)
class ReadFiles(Node):
    kind: ClassVar[str] = "read_files"

    patterns: tuple[str, ...]
    format: Format
    compression: str | None
    storage_options: Mapping[str, Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _Reading(self, context, mark)

    def state_schema(self) -> Schema:
        compression = Either(None, "gzip", "zlib", "zstd", "bzip2", "xz")
        cursor = optional(count), compression, self.format.cursor_schema
        sizes = log_of((count, (count, count), Either(None, _BROKE, count)))
        return (count, count), optional(cursor), optional((is_summary, Many(list, count))), sizes

    def arguments(self) -> dict[str, Any]:
        arguments = {"format": self.format.stored_name, "compression": self.compression, **self.format.arguments()}
        # Each open input of an interleave puts these in the state, so the usual values are left out.
        given = {name: value for name, value in arguments.items() if value not in (None, "auto")}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}


class _Reading(Stage):
    """Its mark is the cursor before the block in hand, and how many of the block's records to skip.

    Its tape has what a replay could not find out again: where a file broke, and the sizes of files. An entry
    is a position, a place, and that size or `_BROKE`.
    """

    def __init__(self, node: ReadFiles, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._node = node
        place, cursor, inventory, tape = state_of(mark, ((0, 0), None, None, None))
        self._place: FileIndex = place
        self._cursor: Cursor | None = cursor  # after the block in hand
        self._inventory = DeferredSummary(inventory)
        self._tape = context.replay_log(tape)
        self._before: Mark | None = None
        self._block: Records = []
        self._taken = 0
        self._recent: deque[tuple[int, str]] = deque(maxlen=_RECENT_FILES)
        self._worker: Worker[FileBlock] | None = None
        self._allowance: _Allowance = context.shared(_Allowance)

    async def pull(self, n: int) -> list[Any]:
        count = await self._advance(n)
        return same_run_type(self._block, self._block[self._taken - count : self._taken])

    async def skip(self, n: int) -> int:
        count = await self._advance(n)
        if type(self._block) is RunWithFailures:
            self.context.passed_over(RunWithFailures(self._block[self._taken - count : self._taken]))
        return count

    def mark(self) -> Mark:
        if self._before is not None and self._taken < len(self._block):
            return self._before.at(self.position)
        return Mark(self.position, (self._place, self._cursor, self._inventory, self._tape.cursor))

    def locate(self, position: int) -> str | None:
        return next((name for start, name in reversed(self._recent) if start <= position), None)

    def close(self) -> None:
        worker, self._worker, self._block = self._worker, None, []
        if worker is not None:
            worker.close()

    async def _advance(self, n: int) -> int:
        """Move over up to `n` records of the block in hand, or of the next one."""
        if self._taken == len(self._block) or self._before_break() == 0:
            await self._next_block()
        count = min(n, len(self._block) - self._taken, self._before_break() or n)
        self._taken += count
        return count

    def _before_break(self) -> int | None:
        """In a replay, the number of records before the next place where a file broke."""
        entry = self._tape.peek()
        return entry[0] - self.position if entry is not None and entry[2] == _BROKE else None

    async def _next_block(self) -> None:
        self._before, self._block, self._taken = self.mark(), [], 0
        if self._before_break() == 0:
            self.close()
            self._break(self._tape.peek()[1], earlier_failure())
            self._tape.advance()
            return
        if self._worker is None:
            self._worker = self._start()
        worker = self._worker
        piece = await worker.next()
        if piece is None:
            return
        if piece.final:
            worker.conclude()
        name = redact(piece.file.path)
        if not self._recent or self._recent[-1][1] != name:
            self._recent.append((self.position, name))
        if piece.error is not None:
            if self.context.replaying:
                raise RestoreFailed(piece.copy_error())
            failure = Failure(piece.copy_error(), None, self.context.location(self.position, name))
            self._break(piece.file_index, failure.truncates(f"{name} in {self.context.name}"))
            self._tape.write((self.position, piece.file_index, _BROKE))
            return
        await self.context.session.slicer.maybe_yield()  # the blocks of many files may arrive together
        self._accept(piece, name)
        if not self.context.exact and self.context.session.max_run_length > 1:
            worker.begin()

    def _start(self) -> Worker[FileBlock]:
        node = self._node
        files = max(self.context.open_stages, min(self.context.env.max_open, _EXPECTED_FILES))
        share = max(_SMALLEST_BLOCK, _BLOCKS_IN_ALL // files)
        # The blocks of a parallel interleave's files come due together, and the loop waits for all of them.
        crowded = self.context.access is Access.AHEAD and self.context.open_stages > 1 and node.format.splits_on_thread
        usual = node.format.block_bytes // (2 if crowded else 1)
        method = ReadOptions(node.format, node.compression, min(usual, share))
        scan = FileScanner(node.name, node.patterns, method)
        return Worker(
            self.context, node.storage_options, partial(scan.blocks, self._place, self._cursor, self._inventory)
        )

    def _break(self, place: FileIndex, failure: Failure) -> None:
        self._place, self._cursor, self._block = next_file_index(place), None, RunWithFailures([failure])

    def _accept(self, piece: FileBlock, name: str) -> None:
        assert piece.cursor is not None
        if piece.file_index != self._place or self._cursor is None:
            self._before = Mark(self.position, (piece.file_index, None, self._inventory, self._tape.cursor))
            self._note_size(piece, piece.cursor[0], name)
        self._place, self._cursor, self._block = piece.file_index, piece.cursor, piece.records
        if type(self._block) is RunWithFailures:
            for position, record in enumerate(self._block, self.position):
                if type(record) is Failure:
                    record.location = self.context.location(position, name)

    def _note_size(self, piece: FileBlock, size: int | None, name: str) -> None:
        entry = self._tape.peek()
        if entry is None:
            # The inventory covers a listed file, but an inner dataset is in a state only if its tape was written to.
            if (piece.file.size is None or self.position == 0) and self._allowance.spend(self.context.elements_given):
                self._tape.write((self.position, piece.file_index, size))
        elif entry[1] < piece.file_index or (entry[1] == piece.file_index and entry[2] != _BROKE):
            if entry[:2] != (self.position, piece.file_index) or (entry[2] != size and None not in (entry[2], size)):
                raise state_mismatch(self.context.name, f"{name}, or a file before it, has another size than it had")
            self._tape.advance()


class _Allowance:
    """Rations notes of sizes, or a shuffle over a great many tiny files would put one for each in the state."""

    def __init__(self) -> None:
        self._left, self._elements = float(_NOTES_AT_ONCE), 0

    def spend(self, elements: int) -> bool:
        """`elements` is how many have been read in all."""
        self._left = min(_NOTES_AT_ONCE, self._left + (elements - self._elements) / _ELEMENTS_PER_NOTE)
        self._elements, allowed = elements, self._left >= 1
        self._left -= allowed
        return allowed
