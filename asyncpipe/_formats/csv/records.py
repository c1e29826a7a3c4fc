"""Making records of the rows of a CSV file: which cells go under which keys, and how they are converted."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from asyncpipe._elements.columns import ColumnRun
from asyncpipe._elements.table import Table, object_column
from asyncpipe._engine.runs import suits_columns
from asyncpipe._formats.columns import describe_missing_column, find_column
from asyncpipe._formats.csv.arrow import ArrowParser
from asyncpipe._formats.csv.converters import (
    ColumnConverter,
    Converter,
    choose_decimal_rules,
    column_converter,
)
from asyncpipe._formats.csv.layout import AmbiguousLayout, TableLayout
from asyncpipe._formats.csv.sample import is_blank

_QUOTING_RULE = "a cell that holds the delimiter or a quote must be in quotes, with its own quotes doubled"
NO_QUOTING_HINT = "If the file has no quoting, pass quote=None."
MISPLACED_QUOTE = f"a quote is out of place; {_QUOTING_RULE}. {NO_QUOTING_HINT}"


class BadRow(Exception):
    """One row cannot become a record. `RowParser` turns this into a `DataError` with the row's line number."""


class RecordBuilder:
    """Makes records of the rows of one file: dicts, or for a block of typed rows the columns that stand for them.

    A key is spelled as the user spelled it, or else as the header does. The builder does not change after it is made.
    It calls the user's converters on the reading thread.
    """

    def __init__(
        self,
        layout: TableLayout,
        columns: Sequence[str] | None,
        types: Mapping[str, Converter],
        nulls: Sequence[str] | None,
        *,
        header: bool,
    ) -> None:
        """Raises `AmbiguousLayout` if the header does not have exactly one column for each name that is needed."""
        self._layout = layout
        self._nulls = nulls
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

    def arrow_parser(self) -> ArrowParser:
        """A parser whose columns `run_of` takes."""
        indexes = dict(zip(self._keys, self._indexes, strict=True))
        return ArrowParser(self._layout, indexes, self._converters, self._nulls, range(self._width, self._max_width))

    def run_of(self, columns: dict[str, Any]) -> ColumnRun:
        """The records that have these converted columns."""
        return ColumnRun(Table(columns, {converter.key for converter in self._converters if converter.gives_python}))

    def build_all(self, rows: list[list[str]]) -> list[Any] | ColumnRun | None:
        """The fast path: the records, or None if any row is blank, has another width or cannot be converted."""
        if set(map(len, rows)) != {self._width}:
            return None
        # Only a row whose first cell is blank can be blank, and testing that is cheaper than joining the cells.
        first_cells = map(str.strip, map(operator.itemgetter(0), rows))
        if not all(first_cells) and not all(map(str.strip, map("".join, rows))):
            return None
        if self._converters and suits_columns(len(rows)):
            return self._build_columns(rows)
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
        """The record of one row. Raises `BadRow`."""
        if not self.has_right_width(row):
            raise BadRow(
                f"the row has {len(row)} cells, but the table has {self._width} columns; {_QUOTING_RULE}. "
                f"If the table was misjudged, pass delimiter= (now {self._delimiter!r}) or skip_rows=. "
                f"{NO_QUOTING_HINT}"
            )
        record: dict[str, Any] = {key: row[index] for key, index in zip(self._keys, self._indexes, strict=True)}
        for converter in self._converters:
            key = converter.key
            try:
                record[key] = converter.full(record[key])
            except Exception as error:
                raise BadRow(
                    f"types cannot convert {record[key][:80]!r} in the column {key!r}: {str(error)[:200]}; "
                    "correct the cell, name it in nulls=, or give types= a function for it"
                ) from error
        return record

    def has_right_width(self, row: list[str]) -> bool:
        return self._width <= len(row) <= self._max_width and is_blank(row[self._width :])

    def _build_columns(self, rows: list[list[str]]) -> ColumnRun | None:
        converters = {converter.key: converter.convert_to_array for converter in self._converters}
        columns = {}
        for key, index in zip(self._keys, self._indexes, strict=True):
            try:
                columns[key] = converters.get(key, object_column)(list(map(operator.itemgetter(index), rows)))
            except Exception:
                return None
        return self.run_of(columns)

    def _header_names(self, layout: TableLayout) -> list[str]:
        cells = layout.rows[0].cells
        if not cells:
            raise AmbiguousLayout(self._first_line, f"in the header, {MISPLACED_QUOTE}")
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
        self, by_index: dict[int, Converter], nulls: Sequence[str] | None, sample: list[list[str]]
    ) -> list[ColumnConverter]:
        full_rows = [row for row in sample if len(row) >= self._width]
        sample_columns = [list(column) for column in zip(*full_rows, strict=False)]
        rules = choose_decimal_rules(sample_columns, by_index, self._delimiter)
        converters = []
        for key, index in zip(self._keys, self._indexes, strict=True):
            if index in by_index:
                converters.append(column_converter(key, by_index[index], rules[index], nulls))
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
