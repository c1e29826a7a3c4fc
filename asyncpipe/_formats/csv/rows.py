"""Finding the rows in the lines below a CSV header, and turning them into blocks of records.

A block takes the first of three paths that accepts it: pyarrow, a fast path that handles the whole block with few
Python calls, and a slow path that goes row by row and words the errors. They must agree on every row that they accept.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from asyncpipe._elements.columns import ColumnRun
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._formats.base import Block, Cursor, Records
from asyncpipe._formats.csv.layout import TableLayout
from asyncpipe._formats.csv.records import MISPLACED_QUOTE, NO_QUOTING_HINT, BadRow, RecordBuilder
from asyncpipe._formats.csv.sample import CsvError, is_blank, is_unclosed_quote
from asyncpipe._formats.text import BlockPacer, LineFragment, LineReader
from asyncpipe.errors import DataError


def describe_ambiguous_quotes(line_count: int) -> str:
    return (
        f"cannot tell whether these {line_count} lines are one row with a quoted cell, or rows that happen to hold "
        """quotes; pass quote=None if the file has no quoting, or quote='"' if it has"""
    )


class RowParser:
    """Turns blocks of lines into blocks of records. It belongs to one read of a file, and runs on its reading thread.

    A quoted cell may contain line ends, so a row may span lines and blocks. `_offset` and `_line_number` are always at
    the start of the first row that has not been yielded, except while a row that was too long is being skipped.
    """

    def __init__(
        self, reader: LineReader, pacer: BlockPacer, layout: TableLayout, builder: RecordBuilder, cursor: Cursor
    ) -> None:
        self._reader = reader
        self._pacer = pacer
        self._arrow = builder.arrow_parser()
        self._dialect = layout.dialect
        self._may_be_unquoted = layout.may_be_unquoted
        self._builder = builder
        self._offset: int = cursor[0]
        self._line_number: int = cursor[1]
        self._skipping_long_row: bool = cursor[2]
        self._skipped_quotes = 0  # how many quotes the skipped part of the long row had
        # The bytes from `_offset` on that have arrived but were not parsed: a row whose quoted cell is still open, or
        # (only until `blocks` reports it) a row that is too long, with what follows it.
        self._unparsed = bytearray()

    def blocks(self, raw_blocks: Iterator[bytes | LineFragment]) -> Iterator[Block]:
        """Yield the blocks of records. `raw_blocks` is like `LineReader.raw_blocks`, and begins at the cursor."""
        for raw in raw_blocks:
            if isinstance(raw, bytes) and (run := self._parse_with_arrow(raw)):
                yield run, (self._offset, self._line_number, False)
                del run  # or the block would stay in memory while the next one is parsed
                continue
            # A row that turns out to be too long is pushed back, to be skipped from its start.
            stack: list[bytes | memoryview | LineFragment]
            stack = [raw] if isinstance(raw, LineFragment) else [*reversed(self._short_blocks(raw))]
            while stack:
                top = stack.pop()
                raw = bytes(top) if isinstance(top, memoryview) else top
                if not raw:
                    continue
                if self._skipping_long_row:
                    stack.append(self._skip_long_row(raw))
                elif isinstance(raw, LineFragment):
                    stack.append(raw)
                    stack += reversed(self._short_blocks(self._unparsed))
                    yield self._fail_long_row()
                else:
                    yield self._parse(raw), (self._offset, self._line_number, False)
                    if not self._reader.within_limit(self._unparsed):
                        stack += reversed(self._short_blocks(self._unparsed))
                        yield self._fail_long_row()
        if self._unparsed:
            problem = f"a quote in this row is never closed; is the file truncated? {NO_QUOTING_HINT}"
            raise self._reader.error_at(self._line_number, problem)

    def _parse_with_arrow(self, raw: bytes) -> ColumnRun | None:
        """Like `_parse`, but it may consume nothing and return None."""
        size = len(self._unparsed) + len(raw)
        # An open row that is longer than the block would be searched again for each block, in quadratic time.
        if self._skipping_long_row or size > min(2 * len(raw), self._reader.max_bytes):
            return None
        if not self._reader.suits_fast_parser(raw) or not self._arrow.is_usable(self._offset + size):
            return None
        if size < self._arrow.min_block_bytes:
            self._pacer.lengthen_to_at_least(2 * self._arrow.min_block_bytes)
            return None
        if not self._pacer.should_try():
            return None
        raw = bytes(self._unparsed) + raw
        parsed = self._arrow.parse(raw)
        if parsed is None:
            self._pacer.refused()
            return None
        self._pacer.accepted()
        self._pacer.lengthen(self._arrow.best_block_bytes(parsed))
        self._offset += parsed.byte_count
        self._line_number += parsed.line_count
        self._unparsed = bytearray(raw[parsed.byte_count :])
        return self._builder.run_of(parsed.columns)

    def _short_blocks(self, raw: bytes | bytearray) -> list[bytes | memoryview]:
        """A block that was read for pyarrow, or a long row, in parts of whole lines that Python parses quickly."""
        step = self._pacer.short_bytes
        if len(raw) < 2 * step:
            return [bytes(raw)]
        ends = [0]
        while ends[-1] < len(raw):
            ends.append(self._reader.end_of_line_at(raw, ends[-1] + step))
        return [memoryview(raw)[start:end] for start, end in itertools.pairwise(ends)]

    def _parse(self, raw: bytes) -> Records:
        """The records of the rows that `raw` completes. The rest is left in `_unparsed`."""
        if self._unparsed:
            self._unparsed += raw
            if not self._ends_open_row(raw):
                return []
            raw = bytes(self._unparsed)
        start = self._offset
        records = self._parse_at_once(raw) or as_run(self._parse_one_by_one(raw))
        self._unparsed = bytearray(raw[self._offset - start :])
        return records

    def _ends_open_row(self, raw: bytes) -> bool:
        """True if a row that is inside a quoted cell at the start of `raw` ends in `raw`.

        Parsing the whole row again for each block would take quadratic time, so a lone quote replaces its earlier part.
        """
        if not self._count_quotes(raw):
            return False
        texts = [line.decode(self._reader.encoding, "replace") for line in self._reader.split(raw)]
        try:
            next(self._dialect.parser([self._dialect.quote or "", *texts]))
        except CsvError as error:
            return not is_unclosed_quote(error)
        return True

    def _parse_at_once(self, raw: bytes) -> Records | None:
        """The fast path: consume all of `raw` and return its records, or consume nothing and return None."""
        if len(raw) > self._reader.max_bytes:
            return None
        lines = self._reader.split(raw)
        try:
            texts = list(map(bytes.decode, lines, itertools.repeat(self._reader.encoding)))
            rows = list(self._dialect.parser(texts))
        except (UnicodeError, CsvError):
            return None
        del texts  # to lower the peak of memory while the records are built
        if self._may_be_unquoted and len(rows) < len(lines):  # a row of several lines needs `_could_be_several_rows`
            return None
        records = self._builder.build_all(rows)
        if records is not None:
            self._offset += len(raw)
            self._line_number += len(lines)
        return records

    def _parse_one_by_one(self, raw: bytes) -> list[Any]:
        """The slow path: consume `raw` up to a row that is unfinished or too long. A bad row becomes a `Failure`."""
        reader = self._reader
        lines = reader.split(raw)
        texts = [line.decode(reader.encoding, "replace") for line in lines]
        parser = self._dialect.parser(texts)
        records: list[Any] = []
        while (start := parser.line_num) < len(lines):
            try:
                cells = next(parser)
            except CsvError as error:
                if is_unclosed_quote(error):
                    break
                cells = None
            row_lines = lines[start : parser.line_num]
            size = sum(map(len, row_lines))
            if size > reader.max_bytes and not reader.within_limit(b"".join(row_lines)):
                break
            try:
                for index in range(start, parser.line_num):
                    if "\ufffd" in texts[index]:  # the replacement character, which the file itself may also contain
                        reader.check_decodable(lines[index], self._line_number + index - start)
                if self._could_be_several_rows(texts[start : parser.line_num]):
                    raise BadRow(describe_ambiguous_quotes(len(row_lines)))
                if cells is None:
                    extent = f" This row takes {len(row_lines)} lines." if len(row_lines) > 1 else ""
                    raise BadRow(MISPLACED_QUOTE + extent)
                if not is_blank(cells):
                    records.append(self._builder.build(cells))
            except DataError as error:
                records.append(Failure(error.with_traceback(None)))
            except BadRow as bad_row:
                row_error = reader.error_at(self._line_number, str(bad_row))
                row_error.__cause__ = bad_row.__cause__
                records.append(Failure(row_error))
            self._offset += size
            self._line_number += len(row_lines)
        return records

    def _could_be_several_rows(self, texts: list[str]) -> bool:
        """True if the file may have no quoting, and the lines of this one row would then be several valid rows."""
        if not self._may_be_unquoted or len(texts) < 2:
            return False
        rows = self._dialect.parse_ignoring_quotes(texts)
        return len(rows) > 1 and all(map(self._builder.has_right_width, rows))

    def _fail_long_row(self) -> Block:
        """Begin to skip the row at `_offset`, and return the block that reports it."""
        self._skipping_long_row = True
        self._skipped_quotes = 0
        self._unparsed = bytearray()
        failure = Failure(self._reader.too_long_error(self._line_number, "row"))
        return RunWithFailures([failure]), (self._offset, self._line_number, True)

    def _skip_long_row(self, raw: bytes | LineFragment) -> bytes:
        """Consume the part of `raw` that belongs to the long row, and return the rest.

        The row is too long to parse, so it is taken to end at the first line end after an even number of quotes.
        """
        if isinstance(raw, LineFragment):
            self._skipped_quotes += self._count_quotes(raw)
            self._offset += len(raw)
            return b""
        if self._skipped_quotes % 2 and not self._count_quotes(raw):  # as in all that follows a stray quote
            text = raw.decode(self._reader.encoding, "replace")
            self._offset += len(raw)
            self._line_number += text.count("\n") + text.count("\r") - text.count("\r\n")
            return b""
        start = self._offset
        for line in self._reader.split(raw):
            self._skipped_quotes += self._count_quotes(line)
            self._offset += len(line)
            self._line_number += 1
            if self._skipped_quotes % 2 == 0:
                self._skipping_long_row = False
                break
        return raw[self._offset - start :]

    def _count_quotes(self, data: bytes | LineFragment) -> int:
        quote = self._dialect.quote
        if quote is None:
            return 0
        encoded = quote.encode(self._reader.encoding)
        if len(encoded) == 1:
            return data.count(encoded)
        # In a wide encoding, the same bytes could also be parts of two other characters.
        return data.decode(self._reader.encoding, "replace").count(quote)
