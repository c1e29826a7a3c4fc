"""Working out a CSV file's delimiter, and the row at which its table begins, from a sample of its first lines.

The sample is parsed with each possible delimiter. For each, the rules in the second half of this module decide whether
the first rows are a title. The delimiter that gives the most regular table wins.

The rules are heuristics, and tests/file_formats/test_csv_layout.py has the files that they must get right. Skipping a
row of data, or taking a title for the header, would silently give wrong records, so a doubtful case is an error.
"""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from asyncpipe._formats.columns import normalize_name
from asyncpipe._formats.csv.sample import Dialect, SampleRow, figure_columns, is_placeholder, parse_sample

# What `delimiter="auto"` chooses from. A file with one column is read with the first that fits.
DELIMITERS = ",;\t|"

_MAX_TITLE_ROWS = 30
# Excel's "sep=;", which may be quoted, and padded with the delimiter.
_SEP_LINE = re.compile(r'"?sep=(.)"?\1*\s*', re.IGNORECASE)
_NUMBER_WITH_DECIMAL_COMMA = re.compile(r"\s*[-+]?[\d.]+,\d+\s*")
# Several words that end in a full stop or an exclamation mark, or one word that ends in the latter.
_SENTENCE = re.compile(r"\w \w.*[.!]$|^\w+!$")


class AmbiguousLayout(Exception):
    """The sample has no one reading that fits the reader's arguments. `Csv` turns this into a `DataError`."""

    def __init__(self, line_index: int, problem: str) -> None:
        super().__init__(line_index, problem)
        self.line_index = line_index  # within the sample
        self.problem = problem


class TableLayout(NamedTuple):
    """What the sample shows about a file. Immutable."""

    dialect: Dialect
    # The table's rows in the sample, beginning with the header if there is one. Empty if the sample is all blank.
    rows: list[SampleRow]
    # Tab-separated files often have no quoting. This is true for one in which nothing shows that it has any.
    may_be_unquoted: bool = False


class _TableStart(NamedTuple):
    """Where the table begins among the rows of a sample. Immutable."""

    row_index: int
    doubtful: bool = False  # True if it could as well begin at another row


class _Candidate(NamedTuple):
    """The sample as it reads with one delimiter. Immutable."""

    delimiter: str
    rows: list[SampleRow]
    start: _TableStart
    has_named_columns: bool = False  # True if the header has all the columns that the user named

    @property
    def table(self) -> list[SampleRow]:
        return self.rows[self.start.row_index :]

    @property
    def width(self) -> int:
        return self.rows[self.start.row_index].width

    @property
    def score(self) -> tuple[bool, float, int]:
        """Higher is better: first having the user's columns, then rows of equal width, then a short title."""
        table = self.table
        regular_rows = [row for row in table if row.width == self.width]
        return self.has_named_columns, len(regular_rows) / len(table), -self.start.row_index


def declared_delimiter(first_line: str) -> str | None:
    """The delimiter that a line like `sep=;` declares, or None for any other line."""
    match = _SEP_LINE.fullmatch(first_line)
    return match[1] if match and match[1] not in '"\r\n' else None


def find_layout(
    lines: Sequence[str],
    delimiter: str | None,
    quote: str | None,
    column_names: Sequence[str],
    *,
    header: bool,
    allow_title: bool,
) -> TableLayout:
    """The layout of a file that begins with `lines`. Raises `AmbiguousLayout`.

    `delimiter` is None if it is unknown. `column_names` are those that the user mentioned, which identify the header.
    """
    names = set(map(normalize_name, column_names)) if header else set()
    candidates = []
    for character in delimiter or DELIMITERS:
        rows = parse_sample(lines, Dialect(character, quote))
        if rows:
            candidates.append(_make_candidate(rows, character, names, header=header, allow_title=allow_title))
        elif any(character in line for line in lines):  # the lines have nothing but this delimiter
            return TableLayout(Dialect(character, quote), [])
    if not candidates:
        return TableLayout(Dialect(delimiter or ",", quote), [])

    best = _choose_candidate(candidates)
    if best.start.doubtful:
        raise AmbiguousLayout(
            best.rows[0].start,
            "cannot tell whether the table begins here or below a title; "
            "pass skip_rows= (the number of lines above the table), and delimiter= if the file has one column",
        )
    rows = best.table
    dialect = Dialect(best.delimiter, quote, space_after_delimiter=best.delimiter != " " and rows[0].looks_like_prose)
    if dialect.space_after_delimiter:
        first_line = rows[0].start
        rows = [row for row in parse_sample(lines, dialect) if row.start >= first_line]
    may_be_unquoted = dialect.delimiter == "\t" and not _depends_on_quoting(lines, rows, dialect)
    return TableLayout(dialect, rows, may_be_unquoted)


def _make_candidate(
    rows: list[SampleRow], delimiter: str, names: set[str], *, header: bool, allow_title: bool
) -> _Candidate:
    header_index = _find_named_header(rows, names, allow_title=allow_title)
    if header_index is not None:
        return _Candidate(delimiter, rows, _TableStart(header_index), has_named_columns=True)
    if not allow_title or len(rows) == 1:
        return _Candidate(delimiter, rows, _TableStart(0))
    return _Candidate(delimiter, rows, _find_table_start(rows, delimiter, header=header))


def _find_named_header(rows: list[SampleRow], names: set[str], *, allow_title: bool) -> int | None:
    """The index of the row that has all of `names`, which are normalized, or None if there are no names or no row."""

    def has_names(row: SampleRow) -> bool:
        return names <= set(map(normalize_name, row.cells))

    if not names:
        return None
    if not allow_title:
        return 0 if has_names(rows[0]) else None
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if has_names(row):
            # A title may happen to be the name of the one column that the user asked for.
            may_be_title = row.filled_cells == 1 and _first_full_row(rows[index:]) > 0
            if not (may_be_title and any(map(has_names, rows[index + 1 :]))):
                return index
    return None


def _choose_candidate(candidates: list[_Candidate]) -> _Candidate:
    candidates = [candidate for candidate in candidates if candidate.has_named_columns] or candidates
    tables = [candidate for candidate in candidates if candidate.width > 1]
    if not tables:
        return _choose_for_single_column(candidates)
    best, *others = sorted(tables, key=lambda candidate: candidate.score, reverse=True)
    if others and others[0].score == best.score:
        raise AmbiguousLayout(
            best.table[0].start,
            f"both {best.delimiter!r} and {others[0].delimiter!r} could separate the columns; pass delimiter=",
        )
    return best


def _choose_for_single_column(candidates: list[_Candidate]) -> _Candidate:
    """The first candidate, which is normally the comma, so that a row with an unquoted comma is an error.

    If every such row is a number with a decimal comma, the next delimiter is used, which keeps those rows whole.
    """
    split_rows = [",".join(row.cells) for row in candidates[0].table if row.width > 1]
    if len(candidates) > 1 and split_rows and all(map(_NUMBER_WITH_DECIMAL_COMMA.fullmatch, split_rows)):
        return candidates[1]
    return candidates[0]


def _depends_on_quoting(lines: Sequence[str], rows: list[SampleRow], dialect: Dialect) -> bool:
    """True if some row has the table's width only if its quotes are obeyed."""
    width = rows[0].width
    for row in rows:
        if row.width == width:
            unquoted_rows = dialect.parse_ignoring_quotes(lines[row.start : row.end])
            if any(len(cells) != width for cells in unquoted_rows):
                return True
    return False


# Telling a title from the table


def _find_table_start(rows: list[SampleRow], delimiter: str, *, header: bool) -> _TableStart:
    first_full_row = _first_full_row(rows)
    if first_full_row > 0:
        return _start_below_short_rows(rows, first_full_row, delimiter, header=header)
    if header and len(rows) > 2:
        return _start_among_full_rows(rows)
    return _TableStart(0)


def _first_full_row(rows: list[SampleRow]) -> int:
    """The index of the first row that is as wide as the table and is not a title padded with delimiters, or else 0."""
    votes = collections.Counter(row.width for row in rows)
    # The second half of the sample counts twice, so that it outweighs a title of several lines.
    votes.update(row.width for row in rows[len(rows) // 2 :])
    # A tie goes to the first row's width if that is more than 1, and then to the greater width.
    table_width = max(votes, key=lambda width: (votes[width], width > 1 and width == rows[0].width, width))
    if table_width < 2:
        return 0
    most_filled = max(row.filled_cells for row in rows if row.width == table_width)
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        filled = row.filled_cells
        ends_in_empty_cell = row.width > 0 and not row.cells[-1].strip()
        is_mostly_empty = filled <= max(1, most_filled // 2) and filled < most_filled
        if ends_in_empty_cell and is_mostly_empty:
            continue
        if row.width == table_width or filled >= max(2, most_filled):
            return index
    return 0


def _start_below_short_rows(rows: list[SampleRow], index: int, delimiter: str, *, header: bool) -> _TableStart:
    """Decide whether the short rows above `rows[index]` are a title.

    They could also be a header that the data does not fit, or the start of a single column whose later cells happen to
    contain the delimiter.
    """
    above = rows[:index]
    table = rows[index:]
    first = table[0]
    if not header:  # only a blank line can then tell a title from short rows of data
        return _TableStart(index, doubtful=not first.follows_blank)

    single_cells_above = all(row.filled_cells == 1 for row in above)
    # A row with a figure is data, so the header is above it, unless what is above is set off like a title.
    if first.has_figure and not (first.follows_blank and single_cells_above):
        return _TableStart(0)
    if single_cells_above and _may_be_single_column(above, table):
        return _TableStart(index, doubtful=True)
    if _is_header_over_figures(table):
        return _TableStart(index)

    # A blank line sets a title off, unless all that follows is one line like "this; that".
    delimiter_is_punctuation = delimiter not in ",\t" and first.looks_like_prose
    if first.follows_blank and not (delimiter_is_punctuation and len(table) == 1):
        return _TableStart(index)
    # A spreadsheet pads a title to the table's width, and a writer of CSV would have quoted the commas of one column.
    if single_cells_above and (above[0].width == first.width or delimiter == ","):
        return _TableStart(index)

    # What is left needs phrases above a likely header, and either tabs, which text rarely has, or a regular table.
    phrases_above = all(row.filled_cells == 1 or row.looks_like_prose for row in above)
    is_regular = len(table) > 2 and all(row.width == first.width for row in table)
    is_table = delimiter == "\t" or (above[0].has_several_words and is_regular and not delimiter_is_punctuation)
    return _TableStart(index, doubtful=not (phrases_above and first.looks_like_header and is_table))


def _may_be_single_column(above: list[SampleRow], table: list[SampleRow]) -> bool:
    """True if `above[0]` could be the header of one column, whose values in `table` happen to contain the delimiter."""
    title = above[0]
    header = table[0]
    names = [cell.strip() for cell in header.cells]
    has_sentence = any(map(_SENTENCE.search, names))

    # Signs that `header` really is one.
    if _is_header_over_figures(table) and not has_sentence:
        return False
    header_stands_out = _first_row_stands_out(table) and not has_sentence
    if title.looks_like_column_name:  # that takes two signs to overrule
        return not (header.follows_blank and header_stands_out)
    has_lower_case_names = header_stands_out and header.looks_like_header and "".join(names).islower()
    if title.has_several_words and (header.follows_blank or has_lower_case_names):
        return False

    # Signs that the rows are free text.
    values = {cell.strip() for row in table[1:] for cell in row.cells} - {""}
    has_short_rows = any(row.width < header.width for row in table)
    names_recur_as_values = not values.isdisjoint(names)
    if has_sentence or has_short_rows or names_recur_as_values or any(row.looks_like_prose for row in table):
        return True

    # A word or two above pairs that are all alike, such as "Name" above "Smith,John" and "Doe,Jane".
    is_short_label = len(above) == 1 and title.width == 1 and len(title.text.split()) <= 2
    return is_short_label and header.width == 2 and not header_stands_out


def _start_among_full_rows(rows: list[SampleRow]) -> _TableStart:
    """The first row is as wide as the table. It is the header, unless a later row looks more like one."""
    first = rows[0]
    starts_with_phrase = first.has_several_words if first.width == 1 else first.looks_like_prose
    index = _first_row_after_blank(rows)
    if index is None or index == len(rows) - 1 or not rows[index].looks_like_header:
        # No blank line sets off another header, but the second row may still be one.
        second_may_be_header = rows[1].looks_like_header and _is_header_over_figures(rows[1:])
        return _TableStart(0, doubtful=starts_with_phrase and second_may_be_header)

    above = rows[:index]
    header = rows[index]
    # Rows like "Exported:,2020-01-01" describe the file.
    labels_above = all(row.width > 1 and _is_label(row.cells[0]) for row in above)
    if labels_above and not any(map(_is_label, header.cells)):
        return _TableStart(index)
    if all(row.follows_blank for row in rows[1:]):  # the whole file is double-spaced
        return _TableStart(0)

    if _is_header_over_figures(rows[index:]) and (len(above) == 1 or header.filled_cells == header.width):
        # If a column has figures both above and below, the row is only a stray word in the middle of the data.
        figures_below = figure_columns(rows[index + 1 :], header.width)
        if len(above) > 2 and figures_below & figure_columns(above[1:], header.width):
            return _TableStart(0)
        is_title = len(above) == 1 or all(row.has_several_words and row.width == 1 for row in above)
        return _TableStart(index, doubtful=not is_title)

    # With no figures to go by, phrases above the blank line are doubtful unless the row below it is of the same kind.
    phrases_above = starts_with_phrase and all(row.has_several_words for row in above)
    differs_from_above = (len(above) == 1 or not header.has_several_words) and not header.looks_like_prose
    return _TableStart(0, doubtful=phrases_above and differs_from_above)


def _first_row_after_blank(rows: list[SampleRow]) -> int | None:
    """The index of the first row, other than `rows[0]`, that follows a blank line and could be below a title."""
    for index in range(1, min(len(rows), _MAX_TITLE_ROWS + 1)):
        if rows[index].follows_blank:
            return index
    return None


def _is_label(cell: str) -> bool:
    return cell.rstrip().endswith(":")


def _is_header_over_figures(rows: list[SampleRow]) -> bool:
    """True if the first row has distinct words, and one of them is above a column of figures."""
    names = rows[0].cells
    if rows[0].has_figure or len(set(names)) < len(names):
        return False
    return any(not is_placeholder(names[index]) for index in figure_columns(rows[1:], len(names)))


def _first_row_stands_out(rows: list[SampleRow]) -> bool:
    """True if a cell of the first row is spelled in a style that none below it has, as `city` above `Paris`."""

    def style(cell: str) -> tuple[bool, ...]:
        cell = cell.strip()
        return cell[:1].isupper(), " " in cell, "_" in cell, any(map(str.isdigit, cell))

    columns = zip(*(row.cells for row in rows if row.width == rows[0].width), strict=True)
    return any(below and style(name) not in map(style, below) for name, *below in columns)
