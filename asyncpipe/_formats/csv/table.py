"""From the rows of a CSV file to dicts."""

import contextlib
import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from asyncpipe._formats.columns import find, missing
from asyncpipe._formats.csv import converters, numbers
from asyncpipe._formats.csv.converters import Converter
from asyncpipe._formats.csv.layout import AmbiguousLayout, Layout

_QUOTING = "a cell that holds the delimiter or a quote must be in quotes, with its own quotes doubled"
UNQUOTED = "If the file has no quoting, pass quote=None."
BAD_QUOTES = f"a quote is out of place; {_QUOTING}. {UNQUOTED}"


def quotes_in_doubt(lines: int) -> str:
    return (
        f"cannot tell whether these {lines} lines are one row with a quoted cell, or rows that happen to hold quotes; "
        """pass quote=None if the file has no quoting, or quote='"' if it has"""
    )


class BadRow(Exception):
    """The argument says what is wrong with the row."""


class Table:
    """Which cells go under which keys, and how they are converted. A key is spelled as the user spelled it."""

    def __init__(
        self,
        layout: Layout,
        header: bool,
        columns: Sequence[str] | None,
        types: Mapping[str, Converter],
        nulls: Collection[str] | None,
    ) -> None:
        first = layout.rows[0]
        body = [row.cells for row in layout.rows[header:] if row.cells is not None]
        if header and first.cells is None:
            raise AmbiguousLayout(first.start, f"in the header, {BAD_QUOTES}")
        if header:
            names = [cell.strip().removeprefix("\ufeff") for cell in first.cells or ()]
        else:
            names = list(columns or (f"column_{at}" for at in range(len(body[0]) if body else 0)))
        self._delimiter = layout.dialect.delimiter
        self._max_width = len(names)
        # Spreadsheets end lines with spare delimiters.
        if body and all(len(row) > len(names) and not "".join(row[len(names) :]).strip() for row in body):
            self._max_width = max(map(len, body))
        while names and not names[-1] and not any("".join(row[len(names) - 1 : len(names)]).strip() for row in body):
            names.pop()
        self._width = len(names)

        def position(name: str, argument: str) -> int:
            found = find(name, names)
            if not found:
                advice = "check the name, and delimiter=, header= and skip_rows="
                raise AmbiguousLayout(first.start, f"{missing(name, argument, names)}; {advice}")
            if len(found) > 1:
                raise AmbiguousLayout(
                    first.start,
                    f"the header has {names[found[0]]!r} {len(found)} times; leave it out of columns=, "
                    f"or name every column yourself with header=False, columns= and skip_rows=",
                )
            return found[0]

        typed = {position(name, "types"): (name, convert) for name, convert in types.items()}
        if columns is not None:
            self._positions = [position(name, "columns") for name in columns]
            self._keys = list(columns)
        else:
            if len(set(names)) < len(names):
                position(next(name for at, name in enumerate(names) if name in names[:at]), "")
            self._positions = list(range(len(names)))
            self._keys = [typed[at][0] if at in typed else name for at, name in enumerate(names)]
        cells = [list(column) for column in zip(*(row for row in body if len(row) >= self._width), strict=False)]
        marks = numbers.decimal_marks(cells, {at: convert for at, (_, convert) in typed.items()}, self._delimiter)
        used = [
            (key, typed[at][1], marks[at]) for key, at in zip(self._keys, self._positions, strict=True) if at in typed
        ]
        self._converters = [
            (key, converters.tolerant(fn, mark, nulls), None if nulls else converters.strict(fn, mark))
            for key, fn, mark in used
        ]
        self._selects = self._positions != list(range(self._width))

    def all_at_once(self, rows: list[list[str]]) -> list[Any] | None:
        """The records, if every row is an ordinary one."""
        if set(map(len, rows)) != {self._width}:
            return None
        # Only a row whose first cell is empty can be blank.
        firsts = map(str.strip, map(operator.itemgetter(0), rows))
        if not all(firsts) and not all(map(str.strip, map("".join, rows))):
            return None
        if self._selects:
            rows = [[row[at] for at in self._positions] for row in rows]
        records: list[dict[str, Any]] = list(map(dict, map(zip, itertools.repeat(self._keys), rows)))
        for key, tolerant, strict in self._converters:
            cells, values = list(map(operator.itemgetter(key), records)), None
            if strict is not None:
                with contextlib.suppress(ValueError):
                    values = list(map(strict, cells))
            try:
                values = values or [tolerant(cell) for cell in cells]
            except Exception:
                return None
            for record, value in zip(records, values, strict=True):
                record[key] = value
        return records

    def fits(self, row: list[str]) -> bool:
        return self._width <= len(row) <= self._max_width and not "".join(row[self._width :]).strip()

    def record(self, row: list[str]) -> dict[str, Any]:
        if not self.fits(row):
            raise BadRow(
                f"the row has {len(row)} cells, but the table has {self._width} columns; {_QUOTING}. "
                f"If the table was misjudged, pass delimiter= (now {self._delimiter!r}) or skip_rows=. {UNQUOTED}"
            )
        record: dict[str, Any] = {key: row[at] for key, at in zip(self._keys, self._positions, strict=True)}
        for key, convert, _ in self._converters:
            try:
                record[key] = convert(record[key])
            except Exception as error:
                problem = f"types cannot convert {record[key][:80]!r} in the column {key!r}: {str(error)[:200]}"
                raise BadRow(
                    f"{problem}; correct the cell, name it in nulls=, or give types= a function for it"
                ) from error
        return record
