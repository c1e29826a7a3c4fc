"""Cutting the lines below a CSV header into rows."""

import itertools
from collections.abc import Iterator
from typing import Any

from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._formats.csv import syntax
from asyncpipe._formats.csv.layout import Layout
from asyncpipe._formats.csv.table import BAD_QUOTES, UNQUOTED, BadRow, Table, quotes_in_doubt
from asyncpipe._formats.lines import Lines
from asyncpipe._formats.reader import Block, Cursor
from asyncpipe.errors import DataError


class RowParser:
    """The cursor stands at the first row that was not given out, or at one that was refused for its length."""

    def __init__(self, lines: Lines, layout: Layout, table: Table, cursor: Cursor) -> None:
        self._lines, self._layout, self._table = lines, layout, table
        self._offset: int = cursor[0]
        self._number: int = cursor[1]
        self._refused: bool = cursor[2]
        self._passed_quotes = 0  # of the refused row
        self._unclosed = bytearray()  # a row that has ended inside quotes so far

    def blocks(self, source: Iterator[bytes | bytearray]) -> Iterator[Block]:
        for raw in source:
            waiting = [raw]
            while waiting:
                raw = waiting.pop()
                if not raw:
                    continue
                if self._refused:
                    waiting.append(self._pass_over(raw))
                elif isinstance(raw, bytearray):
                    waiting += raw, bytes(self._unclosed)
                    yield self._refuse()
                else:
                    yield self._rows(raw), (self._offset, self._number, False)
                    if not self._lines.fits(self._unclosed):
                        waiting.append(bytes(self._unclosed))
                        yield self._refuse()
        if self._unclosed:
            problem = f"a quote in this row is never closed; is the file truncated? {UNQUOTED}"
            raise self._lines.damage(self._number, problem)

    def _rows(self, raw: bytes) -> list[Any]:
        if self._unclosed:
            self._unclosed += raw
            if not self._closes(raw):
                return []
            raw = bytes(self._unclosed)
        start = self._offset
        records = self._all_at_once(raw) or as_run(self._one_by_one(raw))
        self._unclosed = bytearray(raw[self._offset - start :])
        return records

    def _refuse(self) -> Block:
        self._refused, self._passed_quotes, self._unclosed = True, 0, bytearray()
        return RunWithFailures([Failure(self._lines.too_long(self._number, "row"))]), (self._offset, self._number, True)

    def _pass_over(self, raw: bytes | bytearray) -> bytes:
        """Drop the refused row, which ends at the first line end outside quotes. Gives what follows it."""
        start, quote = self._offset, self._layout.dialect.quote
        for piece in [raw] if isinstance(raw, bytearray) else self._lines.split(raw):
            if quote is not None and len(encoded := quote.encode(self._lines.encoding)) == 1:
                self._passed_quotes += piece.count(encoded)
            elif quote is not None:
                self._passed_quotes += piece.decode(self._lines.encoding, "replace").count(quote)
            self._offset += len(piece)
            if isinstance(piece, bytes):
                self._number += 1
                if self._passed_quotes % 2 == 0:
                    self._refused = False
                    break
        return bytes(raw[self._offset - start :])

    def _parser(self, texts: list[str]) -> Any:
        return self._layout.dialect.parser(texts)

    def _closes(self, raw: bytes) -> bool:
        """True if an open row ends in `raw`. Parsing the whole row again for each block would be quadratic."""
        texts = [line.decode(self._lines.encoding, "replace") for line in self._lines.split(raw)]
        try:
            next(self._parser([self._layout.dialect.quote or "", *texts]))
        except syntax.Error as error:
            return not syntax.is_unclosed(error)
        return True

    def _all_at_once(self, raw: bytes) -> list[Any] | None:
        if len(raw) > self._lines.max_bytes:
            return None
        pieces = self._lines.split(raw)
        try:
            rows = list(self._parser(list(map(bytes.decode, pieces, itertools.repeat(self._lines.encoding)))))
        except (UnicodeError, syntax.Error):
            return None
        if self._layout.may_be_unquoted and len(rows) < len(pieces):
            return None
        records = self._table.all_at_once(rows)
        if records is not None:
            self._offset += len(raw)
            self._number += len(pieces)
        return records

    def _reads_both_ways(self, texts: list[str]) -> bool:
        """True if the lines of one row would also be several rows of the table, in a file without quoting."""
        rows = self._layout.dialect.unquoted(texts) if self._layout.may_be_unquoted and len(texts) > 1 else []
        return len(rows) > 1 and all(map(self._table.fits, rows))

    def _one_by_one(self, raw: bytes) -> list[Any]:
        """Stops before a row that is unclosed or too long."""
        lines, pieces = self._lines, self._lines.split(raw)
        texts = [piece.decode(lines.encoding, "replace") for piece in pieces]
        parser = self._parser(texts)
        records: list[Any] = []
        while (start := parser.line_num) < len(pieces):
            try:
                row = next(parser)
            except syntax.Error as error:
                if syntax.is_unclosed(error):
                    break
                row = None
            own = pieces[start : parser.line_num]
            size = sum(map(len, own))
            if size > lines.max_bytes and not lines.fits(b"".join(own)):
                break
            try:
                for at in range(start, parser.line_num):
                    if "\ufffd" in texts[at]:
                        lines.verify(pieces[at], self._number + at - start)
                if self._reads_both_ways(texts[start : parser.line_num]):
                    raise BadRow(quotes_in_doubt(len(own)))
                if row is None:
                    raise BadRow(BAD_QUOTES + (f" This row takes {len(own)} lines." if len(own) > 1 else ""))
                if not syntax.is_blank(row):
                    records.append(self._table.record(row))
            except DataError as error:
                records.append(Failure(error.with_traceback(None)))
            except BadRow as bad:
                damage = lines.damage(self._number, str(bad))
                damage.__cause__ = bad.__cause__
                records.append(Failure(damage))
            self._offset += size
            self._number += len(own)
        return records
