"""Telling a title from the table below it. Skipping a row of data, or taking a title for the header, is a misread."""

import collections
import re
from typing import NamedTuple

from asyncpipe._formats.csv.sample import Row, figure_columns, is_no_value

MAX_TITLE_ROWS = 30
_SENTENCE = re.compile(r"\w \w.*[.!]$|^\w+!$")


class Start(NamedTuple):
    top: int  # the index of the table's first row
    doubtful: bool = False  # it could as well be another


def find_start(rows: list[Row], delimiter: str, header: bool) -> Start:
    if top := first_of_table(rows):
        return _under_short_rows(rows, top, delimiter, header)
    return _under_full_rows(rows) if header and len(rows) > 2 else Start(0)


def first_of_table(rows: list[Row]) -> int:
    """The first row that is as wide as the table and is no title padded with delimiters."""
    counts = collections.Counter(row.width for row in rows)
    # The last rows outvote a title of several lines.
    counts.update(row.width for row in rows[len(rows) // 2 :])
    width = max(counts, key=lambda width: (counts[width], width == rows[0].width > 1, width))
    if width < 2:
        return 0
    fullest = max(row.filled for row in rows if row.width == width)
    for at, row in enumerate(rows[:MAX_TITLE_ROWS]):
        cells, filled = row.cells or [], row.filled
        padded = bool(cells) and not cells[-1].strip() and filled <= max(1, fullest // 2) and filled < fullest
        if not padded and (len(cells) == width or filled >= max(2, fullest)):
            return at
    return 0


def _under_short_rows(rows: list[Row], top: int, delimiter: str, header: bool) -> Start:
    """The rows above may also be a header that the data does not fit, or a column whose cells hold the delimiter."""
    above, first = rows[:top], rows[top]
    if not header:
        return Start(top, doubtful=not first.after_blank)
    plain = all(row.filled == 1 for row in above)
    if first.has_figure and not (first.after_blank and plain):
        return Start(0)
    if plain and _may_be_one_column(above, rows[top:]):
        return Start(top, doubtful=True)
    punctuation = delimiter not in ",\t" and first.like_prose
    if _heads_figures(rows[top:]) or (first.after_blank and not (punctuation and len(rows) == top + 1)):
        return Start(top)
    if plain and (rows[0].width == first.width or delimiter == ","):
        return Start(top)
    regular = len(rows) > top + 2 and all(row.width == first.width for row in rows[top:])
    phrases = all(row.filled == 1 or row.like_prose for row in above)
    sure = phrases and first.like_names and (delimiter == "\t" or (rows[0].wordy and regular and not punctuation))
    return Start(top, doubtful=not sure)


def _may_be_one_column(above: list[Row], table: list[Row]) -> bool:
    """True if the first row above may well be a header, and the rest its values, which happen to hold the delimiter."""
    first, names = table[0], [cell.strip() for cell in table[0].cells or ()]
    if _heads_figures(table) and not any(map(_SENTENCE.search, names)):
        return False
    top, stands_out = above[0], _stands_out(table) and not any(map(_SENTENCE.search, names))
    if top.like_one_name:
        return not (first.after_blank and stands_out)
    if top.wordy and (first.after_blank or (stands_out and first.like_names and "".join(names).islower())):
        return False
    values = {cell.strip() for row in table[1:] for cell in row.cells or ()} - {""}
    ragged = any(row.width < first.width for row in table)
    if ragged or values & {*names} or any(row.like_prose for row in table) or any(map(_SENTENCE.search, names)):
        return True
    short = len(above) == top.width == 1 and len("".join(top.cells or ()).split()) <= 2
    return short and first.width == 2 and not stands_out


def _stands_out(rows: list[Row]) -> bool:
    """True if a cell of the first row is spelled like none below it, as `city` above `Paris` and `Rome`."""

    def spelling(cell: str) -> tuple[bool, ...]:
        cell = cell.strip()
        return cell[:1].isupper(), " " in cell, "_" in cell, any(map(str.isdigit, cell))

    columns = zip(*(row.cells or () for row in rows if row.width == rows[0].width), strict=True)
    return any(below and spelling(name) not in map(spelling, below) for name, *below in columns)


def _under_full_rows(rows: list[Row]) -> Start:
    """The first row is as wide as the table. It is the header, unless a later row looks more like one."""
    gap = next((at for at, row in enumerate(rows[: MAX_TITLE_ROWS + 1]) if at and row.after_blank), 0)
    phrase = rows[0].wordy if rows[0].width == 1 else rows[0].like_prose
    if not gap or not rows[gap].like_names or gap == len(rows) - 1:
        return Start(0, doubtful=phrase and rows[1].like_names and _heads_figures(rows[1:]))
    above, first = rows[:gap], rows[gap]
    labelled = all(row.width > 1 and (row.cells or [])[0].rstrip().endswith(":") for row in above)
    if labelled and not any(cell.rstrip().endswith(":") for cell in first.cells or ()):
        return Start(gap)
    if all(row.after_blank for row in rows[1:]):  # blank rows run through the table
        return Start(0)
    if _heads_figures(rows[gap:]) and (gap == 1 or first.filled == first.width):
        if gap > 2 and figure_columns(rows[gap + 1 :], first.width) & figure_columns(above[1:], first.width):
            # A stray word among the figures.
            return Start(0)
        return Start(gap, doubtful=gap > 1 and not all(row.wordy and row.width == 1 for row in above))
    phrases = phrase and all(row.wordy for row in above) and (gap == 1 or not first.wordy)
    return Start(0, doubtful=phrases and (first.width == 1 or not first.like_prose))


def _heads_figures(rows: list[Row]) -> bool:
    """True if the first row is all distinct words, and a column below it is all figures."""
    names = rows[0].cells or []
    if rows[0].has_figure or len(set(names)) < len(names):
        return False
    return any(not is_no_value(names[at]) for at in figure_columns(rows[1:], len(names)))
