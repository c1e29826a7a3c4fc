"""The first rows of a CSV file, under one delimiter, and what each looks like."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from asyncpipe._formats.csv import syntax

_FIGURE = re.compile(r"\s*[-+(]?[$€£]?\d[-\d.,:/ eE+]*[%)]?\s*")
_YEAR = re.compile(r"\s*(19|20)\d\d\s*")
_NO_VALUE = {"", "-", "?", "n/a", "#n/a", "na", "nan", "none", "null", "unknown", "missing"}


class Row(NamedTuple):
    """One sampled row and the lines that it spans, with the signs by which titles, headers and data differ."""

    cells: list[str] | None  # None if its quotes are wrong
    start: int  # indexes of lines
    end: int
    after_blank: bool

    @property
    def width(self) -> int:
        return len(self.cells or ())

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells or ())

    @property
    def has_figure(self) -> bool:
        """A year does not count: it may be a column's name."""
        return any(is_figure(cell) and not _YEAR.fullmatch(cell) for cell in self.cells or ())

    @property
    def like_names(self) -> bool:
        """All distinct words. The first may be empty, as an index column's name is."""
        names = [cell.strip().lower() for cell in self.cells or ()]
        names = names[1:] if len(names) > 1 and not names[0] else names
        return len(set(names) - _NO_VALUE) == len(names) > 0 and not any(map(is_figure, names))

    @property
    def like_prose(self) -> bool:
        """Its delimiters are punctuation: each has a space after it."""
        return self.width > 1 and all(cell.startswith(" ") for cell in (self.cells or [])[1:])

    @property
    def like_one_name(self) -> bool:
        """One cell that is spelled as columns are, and titles are not: `text`, `user_id`, `URL`."""
        name = "".join(self.cells or ()).strip()
        return self.filled == 1 and name.isidentifier() and (not name.istitle() or "_" in name)

    @property
    def wordy(self) -> bool:
        return " " in "".join(self.cells or ()).strip()


def is_figure(cell: str) -> bool:
    return _FIGURE.fullmatch(cell) is not None


def is_no_value(cell: str) -> bool:
    return cell.strip().lower() in _NO_VALUE


def figure_columns(rows: Sequence[Row], width: int) -> set[int]:
    """The columns whose values, in the rows of that width, are all figures."""
    columns = zip(*(row.cells for row in rows if row.cells and row.width == width), strict=True)
    values = ([cell for cell in column if not is_no_value(cell)] for column in columns)
    return {at for at, cells in enumerate(values) if cells and all(map(is_figure, cells))}


def parse(lines: Sequence[str], dialect: syntax.Dialect) -> list[Row]:
    """The rows that are not blank."""
    rows: list[Row] = []
    parser, after_blank = dialect.parser(lines), False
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
