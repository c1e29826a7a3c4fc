"""Splitting CSV lines into cells, and describing the first rows of a file so that its layout can be judged.

A *figure* is a cell that is made of digits and their punctuation: a number, a date, a time or an amount of money. Such
a cell is almost always data, and not the name of a column.
"""

import importlib.util
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_FIGURE = re.compile(r"\s*[-+(]?[$€£]?\d[-\d.,:/ eE+]*[%)]?\s*")
_YEAR = re.compile(r"\s*(19|20)\d\d\s*")
# These cells say nothing about the type of their column. Which cells become None is decided in `converters.py`.
_PLACEHOLDERS = {"", "-", "?", "n/a", "#n/a", "na", "nan", "none", "null", "unknown", "missing"}


def _load_private_csv_module() -> Any:
    """A separate instance of the standard library's CSV parser, without its limit on the length of a cell.

    The limit is a global of the module, so raising it in the shared instance would affect the user's own code.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)  # the largest C long on every platform
    return module


_csv = _load_private_csv_module()
CsvError: type[Exception] = _csv.Error


class Dialect(NamedTuple):
    """How the cells of a file are written. Immutable."""

    delimiter: str
    quote: str | None
    space_after_delimiter: bool = False

    def parser(self, lines: Iterable[str]) -> Any:
        """A `csv.reader`. After a `CsvError` it goes on at the next line. Its `line_num` counts the lines consumed."""
        return _csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            quoting=_csv.QUOTE_NONE if self.quote is None else _csv.QUOTE_MINIMAL,
            skipinitialspace=self.space_after_delimiter,
            strict=True,
        )

    def parse_ignoring_quotes(self, lines: Iterable[str]) -> list[list[str]]:
        """The rows that are not blank, with quotes taken as ordinary characters."""
        return [cells for cells in self._replace(quote=None).parser(lines) if not is_blank(cells)]


def is_unclosed_quote(error: Exception) -> bool:
    """True if a `CsvError` means that the lines ran out inside a quoted cell."""
    return "unexpected end of data" in str(error)


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def is_placeholder(cell: str) -> bool:
    return cell.strip().lower() in _PLACEHOLDERS


def _is_figure(cell: str) -> bool:
    return _FIGURE.fullmatch(cell) is not None


class SampleRow(NamedTuple):
    """A row of the sample that is not blank, with the features that tell titles, headers and data apart. Immutable."""

    cells: list[str]  # empty if a misplaced quote kept the row from being parsed
    start: int  # the row is `lines[start:end]` of the sample
    end: int
    follows_blank: bool

    @property
    def width(self) -> int:
        return len(self.cells)

    @property
    def filled_cells(self) -> int:
        return len([cell for cell in self.cells if cell.strip()])

    @property
    def text(self) -> str:
        """All the cells, joined without delimiters."""
        return "".join(self.cells).strip()

    @property
    def has_several_words(self) -> bool:
        return " " in self.text

    @property
    def has_figure(self) -> bool:
        """True if a cell is a figure other than a year. A year may well be the name of a column."""
        return any(_is_figure(cell) and not _YEAR.fullmatch(cell) for cell in self.cells)

    @property
    def looks_like_header(self) -> bool:
        """True if the cells are distinct words. The first may be empty, as the name of an index column often is."""
        names = [cell.strip().lower() for cell in self.cells]
        if len(names) > 1 and not names[0]:
            del names[0]
        distinct_words = set(names) - _PLACEHOLDERS
        return len(names) > 0 and len(distinct_words) == len(names) and not any(map(_is_figure, names))

    @property
    def looks_like_prose(self) -> bool:
        """True if a space follows each delimiter, which suggests that the delimiters are punctuation."""
        return self.width > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def looks_like_column_name(self) -> bool:
        """True for a single cell that is spelled as columns are and titles are not: `text`, `user_id`, `URL`."""
        text = self.text
        return self.filled_cells == 1 and text.isidentifier() and (not text.istitle() or "_" in text)


def parse_sample(lines: Sequence[str], dialect: Dialect) -> list[SampleRow]:
    """The rows of `lines` that are not blank."""
    rows: list[SampleRow] = []
    parser = dialect.parser(lines)
    follows_blank = False
    while (start := parser.line_num) < len(lines):
        try:
            cells = next(parser)
        except CsvError as error:
            if is_unclosed_quote(error) and rows:  # the sample ends inside a cell, which is no fault of the file
                break
            cells = []
        else:
            if is_blank(cells):
                follows_blank = True
                continue
        rows.append(SampleRow(cells, start, parser.line_num, follows_blank))
        follows_blank = False
    return rows


def figure_columns(rows: Sequence[SampleRow], width: int) -> set[int]:
    """The indexes of the columns that have figures and nothing else but placeholders, in the rows of that `width`."""
    indexes = set()
    columns = zip(*(row.cells for row in rows if row.width == width), strict=True)
    for index, column in enumerate(columns):
        values = [cell for cell in column if not is_placeholder(cell)]
        if values and all(map(_is_figure, values)):
            indexes.add(index)
    return indexes
