"""Turning the lines below a CSV header into records: `RowParser` finds the rows, and `RecordBuilder` makes the dicts.

Both have a fast path that handles a whole block with few Python calls, and gives up if anything in it is unusual. The
slow path then goes row by row, and is the one that words errors. The two must agree on every ordinary row.
"""

import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._formats.base import Block, Cursor
from asyncpipe._formats.columns import describe_missing_column, find_column
from asyncpipe._formats.csv.converters import Converter, choose_decimal_rules, fast_converter, full_converter
from asyncpipe._formats.csv.layout import AmbiguousLayout, TableLayout
from asyncpipe._formats.csv.sample import CsvError, is_blank, is_unclosed_quote
from asyncpipe._formats.text import LineFragment, LineReader
from asyncpipe.errors import DataError

_QUOTING_RULE = "a cell that holds the delimiter or a quote must be in quotes, with its own quotes doubled"
_NO_QUOTING_HINT = "If the file has no quoting, pass quote=None."
_MISPLACED_QUOTE = f"a quote is out of place; {_QUOTING_RULE}. {_NO_QUOTING_HINT}"


def describe_ambiguous_quotes(line_count: int) -> str:
    return (
        f"cannot tell whether these {line_count} lines are one row with a quoted cell, or rows that happen to hold "
        """quotes; pass quote=None if the file has no quoting, or quote='"' if it has"""
    )


class _BadRow(Exception):
    """One row cannot become a record. `RowParser` turns this into a `DataError` with the row's line number."""


class _ColumnConverter(NamedTuple):
    """How the cells under one key of a record are converted. Immutable."""

    key: str
    full: Converter
    fast: Converter | None

    def convert_all(self, cells: list[str]) -> list[Any]:
        if self.fast is not None:
            try:
                return list(map(self.fast, cells))
            except ValueError:
                pass
        # `map` would end silently if the user's converter raised StopIteration.
        convert = self.full
        return [convert(cell) for cell in cells]


class RecordBuilder:
    """Makes dicts of the rows of one file: it knows which cells go under which keys, and how they are converted.

    A key is spelled as the user spelled it, or else as the header does. The builder does not change after it is made.
    It calls the user's converters on the reading thread.
    """

    def __init__(
        self,
        layout: TableLayout,
        columns: Sequence[str] | None,
        types: Mapping[str, Converter],
        nulls: Collection[str] | None,
        *,
        header: bool,
    ) -> None:
        """Raises `AmbiguousLayout` if the header does not have exactly one column for each name that is needed."""
        self._delimiter = layout.dialect.delimiter
        self._first_line = layout.rows[0].start
        data_rows = layout.rows[1:] if header else layout.rows
        sample = [row.cells for row in data_rows if row.cells]
        names = self._header_names(layout) if header else _default_names(columns, sample)

        # Spreadsheets end lines with spare delimiters. A row may have empty cells from `_width` up to `_max_width`.
        self._max_width = len(names)
        if sample and all(len(row) > len(names) and is_blank(row[len(names) :]) for row in sample):
            self._max_width = max(map(len, sample))
        names = _without_spare_columns(names, sample)
        self._width = len(names)

        typed_names = {self._find_index(name, "types", names): name for name in types}
        if columns is not None:
            self._indexes = [self._find_index(name, "columns", names) for name in columns]
            self._keys = list(columns)
        else:
            self._check_distinct(names)
            self._indexes = list(range(len(names)))
            self._keys = [typed_names.get(index, name) for index, name in enumerate(names)]
        self._keeps_all_columns = self._indexes == list(range(self._width))

        converters = {index: types[name] for index, name in typed_names.items()}
        self._converters = self._make_converters(converters, nulls, sample)

    def build_all(self, rows: list[list[str]]) -> list[Any] | None:
        """The fast path: the records, or None if any row is blank, has another width or cannot be converted."""
        if set(map(len, rows)) != {self._width}:
            return None
        # Only a row whose first cell is blank can be blank, and testing that is cheaper than joining the cells.
        first_cells = map(str.strip, map(operator.itemgetter(0), rows))
        if not all(first_cells) and not all(map(str.strip, map("".join, rows))):
            return None
        if not self._keeps_all_columns:
            rows = [[row[index] for index in self._indexes] for row in rows]
        records: list[dict[str, Any]] = list(map(dict, map(zip, itertools.repeat(self._keys), rows)))
        for converter in self._converters:
            key = converter.key
            try:
                values = converter.convert_all(list(map(operator.itemgetter(key), records)))
            except Exception:
                return None
            for record, value in zip(records, values, strict=True):
                record[key] = value
        return records

    def build(self, row: list[str]) -> dict[str, Any]:
        """The record of one row. Raises `_BadRow`."""
        if not self.has_right_width(row):
            raise _BadRow(
                f"the row has {len(row)} cells, but the table has {self._width} columns; {_QUOTING_RULE}. "
                f"If the table was misjudged, pass delimiter= (now {self._delimiter!r}) or skip_rows=. "
                f"{_NO_QUOTING_HINT}"
            )
        record: dict[str, Any] = {key: row[index] for key, index in zip(self._keys, self._indexes, strict=True)}
        for key, convert, _ in self._converters:
            try:
                record[key] = convert(record[key])
            except Exception as error:
                raise _BadRow(
                    f"types cannot convert {record[key][:80]!r} in the column {key!r}: {str(error)[:200]}; "
                    "correct the cell, name it in nulls=, or give types= a function for it"
                ) from error
        return record

    def has_right_width(self, row: list[str]) -> bool:
        return self._width <= len(row) <= self._max_width and is_blank(row[self._width :])

    def _header_names(self, layout: TableLayout) -> list[str]:
        cells = layout.rows[0].cells
        if not cells:
            raise AmbiguousLayout(self._first_line, f"in the header, {_MISPLACED_QUOTE}")
        # A file that was converted or concatenated may have a second byte-order mark.
        return [cell.strip().removeprefix("\ufeff") for cell in cells]

    def _find_index(self, name: str, argument: str, names: list[str]) -> int:
        """The index of the column `name`, which the reader's `argument` mentions."""
        found = find_column(name, names)
        if not found:
            advice = "check the name, and delimiter=, header= and skip_rows="
            raise AmbiguousLayout(self._first_line, f"{describe_missing_column(name, argument, names)}; {advice}")
        if len(found) > 1:
            raise self._repeated_name_error(names[found[0]], len(found))
        return found[0]

    def _check_distinct(self, names: list[str]) -> None:
        seen = set()
        for name in names:
            if name in seen:
                raise self._repeated_name_error(name, names.count(name))
            seen.add(name)

    def _repeated_name_error(self, name: str, count: int) -> AmbiguousLayout:
        return AmbiguousLayout(
            self._first_line,
            f"the header has {name!r} {count} times; leave it out of columns=, "
            "or name every column yourself with header=False, columns= and skip_rows=",
        )

    def _make_converters(
        self, by_index: dict[int, Converter], nulls: Collection[str] | None, sample: list[list[str]]
    ) -> list[_ColumnConverter]:
        full_rows = [row for row in sample if len(row) >= self._width]
        sample_columns = [list(column) for column in zip(*full_rows, strict=False)]
        rules = choose_decimal_rules(sample_columns, by_index, self._delimiter)
        converters = []
        for key, index in zip(self._keys, self._indexes, strict=True):
            if index in by_index:
                full = full_converter(by_index[index], rules[index], nulls)
                fast = fast_converter(by_index[index], rules[index], nulls)
                converters.append(_ColumnConverter(key, full, fast))
        return converters


def _default_names(columns: Sequence[str] | None, sample: list[list[str]]) -> list[str]:
    """The names of the columns of a file that has no header."""
    if columns:
        return list(columns)
    width = len(sample[0]) if sample else 0
    return [f"column_{index}" for index in range(width)]


def _without_spare_columns(names: list[str], sample: list[list[str]]) -> list[str]:
    """`names` without the columns at the end that have neither a name nor a value in the sample."""
    width = len(names)
    while width > 0 and not names[width - 1] and all(is_blank(row[width - 1 : width]) for row in sample):
        width -= 1
    return names[:width]


class RowParser:
    """Turns blocks of lines into blocks of records. It belongs to one read of a file, and runs on its reading thread.

    A quoted cell may contain line ends, so a row may span lines and blocks. `_offset` and `_line_number` are always at
    the start of the first row that has not been yielded, except while a row that was too long is being skipped.
    """

    def __init__(self, reader: LineReader, layout: TableLayout, builder: RecordBuilder, cursor: Cursor) -> None:
        self._reader = reader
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
            # A row that turns out to be too long is pushed back, to be skipped from its start.
            stack = [raw]
            while stack:
                raw = stack.pop()
                if not raw:
                    continue
                if self._skipping_long_row:
                    stack.append(self._skip_long_row(raw))
                elif isinstance(raw, LineFragment):
                    stack.append(raw)
                    stack.append(bytes(self._unparsed))
                    yield self._fail_long_row()
                else:
                    yield self._parse(raw), (self._offset, self._line_number, False)
                    if not self._reader.within_limit(self._unparsed):
                        stack.append(bytes(self._unparsed))
                        yield self._fail_long_row()
        if self._unparsed:
            problem = f"a quote in this row is never closed; is the file truncated? {_NO_QUOTING_HINT}"
            raise self._reader.error_at(self._line_number, problem)

    def _parse(self, raw: bytes) -> list[Any]:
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
        texts = [line.decode(self._reader.encoding, "replace") for line in self._reader.split(raw)]
        try:
            next(self._dialect.parser([self._dialect.quote or "", *texts]))
        except CsvError as error:
            return not is_unclosed_quote(error)
        return True

    def _parse_at_once(self, raw: bytes) -> list[Any] | None:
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
                    raise _BadRow(describe_ambiguous_quotes(len(row_lines)))
                if cells is None:
                    extent = f" This row takes {len(row_lines)} lines." if len(row_lines) > 1 else ""
                    raise _BadRow(_MISPLACED_QUOTE + extent)
                if not is_blank(cells):
                    records.append(self._builder.build(cells))
            except DataError as error:
                records.append(Failure(error.with_traceback(None)))
            except _BadRow as bad_row:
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
