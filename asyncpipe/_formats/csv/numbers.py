"""Numbers as people write them, and which of the point and the comma marks decimals in a column."""

import decimal
import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from asyncpipe._formats.csv.sample import is_no_value

_SPACES = " \u00a0\u202f'’"
_WRITTEN_WITH = {
    ",": re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([.{_SPACES}]\d{{3}})+)(,\d+)?([eE][-+]?\d+)?"),
    ".": re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([,{_SPACES}]\d{{3}})+)(\.\d+)?([eE][-+]?\d+)?"),
}
_TO_PLAIN = {",": str.maketrans(",", ".", "." + _SPACES), ".": str.maketrans("", "", "," + _SPACES)}
_UNITS = " \u00a0\u202f%$€£"
_PAIR = re.compile(r"(0|[1-9]\d*),([1-9]\d*)")
_TO_NARROW = str.maketrans("．，＋－−", ".,+--")


class Marking(enum.Enum):
    """How a column's cells are read that could be either: "1,234" and "1.234"."""

    POINT = enum.auto()  # it marks decimals, as the file shows
    COMMA = enum.auto()
    UNSHOWN = enum.auto()  # the point does, as in Python, and a comma is refused
    ASSUMED = enum.auto()  # likewise, and the first rows were read so: a decimal comma further down contradicts them
    DOUBTFUL = enum.auto()  # both are refused


_SHOWN = {".": Marking.POINT, ",": Marking.COMMA}


def is_real(convert: Any) -> bool:
    return convert is float or convert is decimal.Decimal or _is_numpy(convert, "float")


def is_whole(convert: Any) -> bool:
    return convert is int or _is_numpy(convert, "int", "uint")


def _is_numpy(convert: Any, *kinds: str) -> bool:
    return getattr(convert, "__module__", "") == "numpy" and getattr(convert, "__name__", "").startswith(kinds)


def decimal_marks(columns: Sequence[list[str]], types: Mapping[int, Any], delimiter: str) -> dict[int, Marking]:
    """For each column in `types`, from the cells of the first rows.

    A column's own cells decide. If they show nothing, the other converted columns do, and then the unconverted ones.
    """
    typed = {at: columns[at] for at, fn in types.items() if at < len(columns) and (is_real(fn) or is_whole(fn))}
    shown = {at: _shown_marks(cells) for at, cells in typed.items()}
    by_typed = {mark for marks in shown.values() for mark in marks}
    others = [cells for at, cells in enumerate(columns) if at not in typed] if typed and not by_typed else []
    by_others = {mark for cells in others for mark in _suggested_marks(cells, delimiter)}
    # "12,426" is a whole number only if its comma marks thousands. A point is taken so only beside semicolons.
    wholes = [cell for at, cells in typed.items() if is_whole(types[at]) for cell in cells]
    by_wholes = {mark for cell in wholes if (mark := _mark_if_whole(cell)) == "." or (mark and delimiter == ";")}
    markings = {}
    for at, convert in types.items():
        marks = shown.get(at) or by_typed or by_others or (by_wholes if is_whole(convert) else set())
        if len(marks) > 1 or (not marks and "," in by_wholes):
            markings[at] = Marking.DOUBTFUL
        elif marks:
            markings[at] = _SHOWN[min(marks)]
        else:
            assumed = any("." in cell and _is_open(cell) for cell in typed.get(at, ()))
            markings[at] = Marking.ASSUMED if assumed else Marking.UNSHOWN
    return markings


def real(cell: str, marking: Marking) -> str:
    """The number as Python writes it."""
    cell = cell.strip().translate(_TO_NARROW)
    if marking is Marking.ASSUMED and _possible_marks(cell) == [","]:
        raise ValueError("its comma marks decimals, but the points in the first rows were taken for decimal points")
    unshown = marking in (Marking.UNSHOWN, Marking.ASSUMED) and "," not in cell
    return _plain(cell, Marking.POINT if unshown else marking)


def whole(cell: str, marking: Marking) -> str:
    """The digits. It never rounds."""
    cell = cell.strip().translate(_TO_NARROW)
    if marking in (Marking.UNSHOWN, Marking.ASSUMED) and _mark_if_whole(cell) == ".":
        marking = Marking.POINT
    digits, _, fraction = _plain(cell, marking).partition(".")
    if fraction.strip("0 "):
        raise ValueError("it is not a whole number")
    return digits


def _plain(cell: str, marking: Marking) -> str:
    marks = _possible_marks(cell)
    if len(marks) == 2 and ("," in cell or "." in cell):
        marks = [mark for mark, shown in _SHOWN.items() if shown is marking]
        if not marks:
            raise ValueError(f"the {'comma' if ',' in cell else 'point'} may mark decimals or thousands")
    return cell.translate(_TO_PLAIN[marks[0]]) if marks else cell


def _possible_marks(cell: str) -> list[str]:
    return [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(cell.strip())]


def _is_open(cell: str) -> bool:
    return ("," in cell or "." in cell) and len(_possible_marks(cell)) == 2


def _mark_if_whole(cell: str) -> str | None:
    """The decimal mark with which alone an open cell is a whole number."""
    if not _is_open(cell) or not cell.strip()[-3:].isdecimal() or cell.strip().endswith("000"):
        return None
    return "." if "," in cell else ","


def _shown_marks(cells: Iterable[str]) -> set[str]:
    """The marks that `cells` show beyond doubt: "2,5" does, and "1,234" does not."""
    return {marks[0] for marks in map(_possible_marks, cells) if len(marks) == 1}


def _suggested_marks(cells: list[str], delimiter: str) -> set[str]:
    """What an unconverted column shows; both marks if it casts doubt. Its "1.2" may be a version, and "1,2" a list."""
    filled = [cell.strip(_UNITS) for cell in cells if not is_no_value(cell)]
    values = [cell for cell in filled if any(map(str.isdigit, cell))]
    if 2 * len(values) < len(filled) or not any(all(map(form.fullmatch, values)) for form in _WRITTEN_WITH.values()):
        return set()
    marks = _shown_marks(values)
    if delimiter == ";":  # which is chosen because the comma marks decimals
        return marks - {"."}
    pairs = [_PAIR.fullmatch(cell) for cell in values if "," in cell]
    may_be_lists = delimiter == "," or all(
        pair and (len(pair[1]), pair[1]) <= (len(pair[2]), pair[2]) for pair in pairs
    )
    return {",", "."} if "," in marks and may_be_lists else marks
