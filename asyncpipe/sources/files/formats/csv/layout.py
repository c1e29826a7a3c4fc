"""Telling a CSV file's delimiter and header from its first lines. What is truly ambiguous is refused, not guessed."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from asyncpipe.sources.files.formats.columns import folded
from asyncpipe.sources.files.formats.csv import syntax

_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=(.)"?\1*\s*', re.IGNORECASE)
_FIGURE = re.compile(r"\s*(?!(19|20)\d\d\s*$)[-+(]?[$€£]?\d[-\d.,:/ eE+]*[%)]?\s*")  # a year may be a column's name
_MAX_TITLE_ROWS = 30


class Unclear(Exception):
    """The arguments are the index of a line and what is wrong there."""


class Row(NamedTuple):
    cells: list[str] | None  # None if its quotes are wrong
    start: int  # indexes of lines
    end: int
    after_blank: bool


class Layout(NamedTuple):
    delimiter: str
    spaced: bool  # a space follows each delimiter
    rows: list[Row]  # from the header on, if there is one; no blank ones


class _Reading(NamedTuple):
    """The sample under one delimiter."""

    delimiter: str
    rows: list[Row]
    top: int  # the index of the header among `rows`
    named: bool  # the header has the columns that the user named
    doubtful: bool = False  # the rows above the header may be data

    @property
    def width(self) -> int:
        return _width(self.rows[self.top])

    @property
    def merit(self) -> tuple[bool, float, int]:
        table = self.rows[self.top :]
        return self.named, sum(_width(row) == self.width for row in table) / len(table), -self.top


def declared_delimiter(first_line: str) -> str | None:
    """The delimiter that Excel's `sep=;` line declares."""
    match = _SEP_LINE.fullmatch(first_line)
    return match[1] if match and match[1] not in '"\r\n' else None


def find_layout(
    lines: Sequence[str], delimiter: str | None, header: bool, titles: bool, names: Sequence[str]
) -> Layout:
    """`titles` allows rows above the table, and `names` are columns that the header must have."""
    readings = []
    for candidate in delimiter or _DELIMITERS:
        if rows := _rows(lines, candidate):
            readings.append(_read(rows, candidate, header, titles, {folded(name) for name in names if header}))
        elif any(candidate in line for line in lines):  # nothing but delimiters
            return Layout(candidate, False, [])
    if not readings:
        return Layout(delimiter or ",", False, [])
    best = _choose(readings)
    rows = best.rows[best.top :]
    if best.doubtful:
        raise Unclear(
            best.rows[0].start,
            "cannot tell whether the table begins here or below a title; "
            "pass skip_rows= (the number of lines above the table), and delimiter= if the file has one column",
        )
    first = rows[0].cells or []
    spaced = best.delimiter != " " and len(first) > 1 and all(cell.startswith(" ") for cell in first[1:])
    if spaced:
        rows = [row for row in _rows(lines, best.delimiter, spaced) if row.start >= rows[0].start]
    return Layout(best.delimiter, spaced, rows)


def _choose(readings: list[_Reading]) -> _Reading:
    named = [reading for reading in readings if reading.named]
    tables = sorted((r for r in named or readings if r.width > 1), key=lambda r: r.merit, reverse=True)
    if not tables:
        # One column. A comma in it is a fault, unless it is a decimal comma.
        readings = named or readings
        cells = [row.cells for row in readings[0].rows[readings[0].top :] if _width(row) > 1]
        decimal = cells and all(re.fullmatch(r"\s*[-+]?[\d.]+,\d+\s*", ",".join(row or ())) for row in cells)
        return readings[1] if decimal and len(readings) > 1 else readings[0]
    if len(tables) > 1 and tables[0].merit == tables[1].merit:
        raise Unclear(
            tables[0].rows[tables[0].top].start,
            f"both {tables[0].delimiter!r} and {tables[1].delimiter!r} could separate the columns; pass delimiter=",
        )
    return tables[0]


def _read(rows: list[Row], delimiter: str, header: bool, titles: bool, names: set[str]) -> _Reading:
    for top, row in enumerate(rows[: _MAX_TITLE_ROWS if titles else 1]):
        if names and names <= set(map(folded, row.cells or ())):
            # A title may be just the name of the one column that was asked for.
            lone = titles and _filled(row) == 1 and _first_of_table(rows[top:]) > 0
            if not (lone and any(names <= set(map(folded, below.cells or ())) for below in rows[top + 1 :])):
                return _Reading(delimiter, rows, top, True)
    if not titles or len(rows) == 1:
        return _Reading(delimiter, rows, 0, False)
    top = _first_of_table(rows)
    # Blank rows set a title apart only if they do not also run through the table.
    gaps = [at for at, row in enumerate(rows[: _MAX_TITLE_ROWS + 2]) if at and row.after_blank]
    if header and top == 0 and len(gaps) == 1 and _heads_figures(rows[gaps[0] :]):
        return _Reading(delimiter, rows, gaps[0], False, doubtful=_has_figure(rows[1]) and gaps[0] > 2)
    if top == 0:
        wordy = _width(rows[0]) == 1 and " " in "".join(rows[0].cells or ()).strip()
        doubtful = header and wordy and gaps == [1] and len(rows) > 2 and not _has_figure(rows[1])
        return _Reading(delimiter, rows, 0, False, doubtful)
    set_apart = rows[top].after_blank
    plain = all(_filled(row) == 1 for row in rows[:top])
    if not header:
        return _Reading(delimiter, rows, top, False, doubtful=not set_apart)
    if _has_figure(rows[top]) and not (set_apart and plain):  # the short row is the header, and the data does not fit
        return _Reading(delimiter, rows, 0, False)
    padded = _width(rows[0]) == _width(rows[top])
    sure = set_apart or _heads_figures(rows[top:]) or (plain and (padded or delimiter == ","))
    return _Reading(delimiter, rows, top, False, doubtful=not sure)


def _first_of_table(rows: list[Row]) -> int:
    """The first row that is as wide as the table and is no title padded with delimiters."""
    counts = collections.Counter(map(_width, rows))
    # The last rows outvote a title of several lines.
    counts.update(map(_width, rows[len(rows) // 2 :]))
    width = max(counts, key=lambda width: (counts[width], width == _width(rows[0]) > 1, width))
    if width < 2:
        return 0
    fullest = max(_filled(row) for row in rows if _width(row) == width)
    for at, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        cells = row.cells or []
        padded = (
            bool(cells) and not cells[-1].strip() and _filled(row) <= max(1, fullest // 2) and _filled(row) < fullest
        )
        if not padded and (len(cells) == width or _filled(row) >= max(2, fullest)):
            return at
    return 0


def _heads_figures(rows: list[Row]) -> bool:
    """True if the first row is all distinct words, and a column below it is all figures."""
    first, body = rows[0].cells, [row.cells for row in rows[1:] if row.cells and _width(row) == _width(rows[0])]
    if not first or not body or _has_figure(rows[0]) or len(set(first)) < len(first):
        return False
    columns = ([cell for cell in column if cell.strip()] for column in zip(*body, strict=True))
    return any(
        name.strip() and cells and all(map(_FIGURE.fullmatch, cells))
        for name, cells in zip(first, columns, strict=True)
    )


def _has_figure(row: Row) -> bool:
    return any(map(_FIGURE.fullmatch, row.cells or ()))


def _width(row: Row) -> int:
    return len(row.cells or ())


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells or ())


def _rows(lines: Sequence[str], delimiter: str, spaced: bool = False) -> list[Row]:
    rows: list[Row] = []
    parser, after_blank = syntax.parser(lines, delimiter, spaced), False
    while (start := parser.line_num) < len(lines):
        try:
            cells = next(parser)
        except syntax.Error as error:
            if syntax.is_unclosed(error) and rows:  # the sample ends inside a cell
                break
            cells = None
        if cells is None or not syntax.is_blank(cells):
            rows.append(Row(cells, start, parser.line_num, after_blank))
        after_blank = cells is not None and syntax.is_blank(cells)
    return rows
