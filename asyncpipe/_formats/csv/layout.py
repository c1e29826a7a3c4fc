"""Telling a CSV file's delimiter and header from its first lines. What is truly ambiguous is refused, not guessed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from asyncpipe._formats.columns import folded
from asyncpipe._formats.csv.sample import Row, parse
from asyncpipe._formats.csv.syntax import Dialect
from asyncpipe._formats.csv.title import MAX_TITLE_ROWS, find_start, first_of_table

DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=(.)"?\1*\s*', re.IGNORECASE)


class AmbiguousLayout(Exception):
    """The arguments are the index of a line and what is wrong there."""


class Layout(NamedTuple):
    """What the first lines of a file show."""

    dialect: Dialect
    rows: list[Row]  # from the header on, if there is one; no blank ones
    may_be_unquoted: bool = False  # it has tabs, and nothing shows that its quotes are more than characters


class _Reading(NamedTuple):
    """The sample under one delimiter."""

    delimiter: str
    rows: list[Row]
    top: int  # the index of the header among `rows`
    named: bool  # the header has the columns that the user named
    doubtful: bool = False  # the rows above the header may be data

    @property
    def width(self) -> int:
        return self.rows[self.top].width

    @property
    def merit(self) -> tuple[bool, float, int]:
        table = self.rows[self.top :]
        return self.named, sum(row.width == self.width for row in table) / len(table), -self.top


def declared_delimiter(first_line: str) -> str | None:
    """The delimiter that Excel's `sep=;` line declares."""
    match = _SEP_LINE.fullmatch(first_line)
    return match[1] if match and match[1] not in '"\r\n' else None


def find_layout(
    lines: Sequence[str], delimiter: str | None, quote: str | None, header: bool, titles: bool, names: Sequence[str]
) -> Layout:
    """`titles` allows rows above the table, and `names` are columns that the header must have."""
    readings = []
    for candidate in delimiter or DELIMITERS:
        if rows := parse(lines, Dialect(candidate, quote)):
            readings.append(_read(rows, candidate, header, titles, {folded(name) for name in names if header}))
        elif any(candidate in line for line in lines):  # nothing but delimiters
            return Layout(Dialect(candidate, quote), [])
    if not readings:
        return Layout(Dialect(delimiter or ",", quote), [])
    best = _choose(readings)
    rows = best.rows[best.top :]
    if best.doubtful:
        raise AmbiguousLayout(
            best.rows[0].start,
            "cannot tell whether the table begins here or below a title; "
            "pass skip_rows= (the number of lines above the table), and delimiter= if the file has one column",
        )
    dialect = Dialect(best.delimiter, quote, spaced=best.delimiter != " " and rows[0].like_prose)
    if dialect.spaced:
        rows = [row for row in parse(lines, dialect) if row.start >= rows[0].start]
    return Layout(dialect, rows, dialect.delimiter == "\t" and not _needs_its_quotes(lines, rows, dialect))


def _needs_its_quotes(lines: Sequence[str], rows: list[Row], dialect: Dialect) -> bool:
    width = rows[0].width
    sound = (lines[row.start : row.end] for row in rows if row.width == width)
    return any(len(cells) != width for own in sound for cells in dialect.unquoted(own))


def _choose(readings: list[_Reading]) -> _Reading:
    named = [reading for reading in readings if reading.named]
    tables = sorted((r for r in named or readings if r.width > 1), key=lambda r: r.merit, reverse=True)
    if not tables:
        # One column. A comma in it is a fault, unless it is a decimal comma.
        readings = named or readings
        cells = [row.cells for row in readings[0].rows[readings[0].top :] if row.width > 1]
        decimal = cells and all(re.fullmatch(r"\s*[-+]?[\d.]+,\d+\s*", ",".join(row or ())) for row in cells)
        return readings[1] if decimal and len(readings) > 1 else readings[0]
    if len(tables) > 1 and tables[0].merit == tables[1].merit:
        raise AmbiguousLayout(
            tables[0].rows[tables[0].top].start,
            f"both {tables[0].delimiter!r} and {tables[1].delimiter!r} could separate the columns; pass delimiter=",
        )
    return tables[0]


def _read(rows: list[Row], delimiter: str, header: bool, titles: bool, names: set[str]) -> _Reading:
    for top, row in enumerate(rows[: MAX_TITLE_ROWS if titles else 1]):
        if names and names <= set(map(folded, row.cells or ())):
            # A title may be just the name of the one column that was asked for.
            lone = titles and row.filled == 1 and first_of_table(rows[top:]) > 0
            if not (lone and any(names <= set(map(folded, below.cells or ())) for below in rows[top + 1 :])):
                return _Reading(delimiter, rows, top, True)
    if not titles or len(rows) == 1:
        return _Reading(delimiter, rows, 0, False)
    top, doubtful = find_start(rows, delimiter, header)
    return _Reading(delimiter, rows, top, False, doubtful)
