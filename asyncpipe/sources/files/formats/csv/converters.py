"""Converters for CSV cells that read numbers and truth values as people write them."""

import decimal
import re
from collections.abc import Callable, Iterable
from typing import Any

Converter = Callable[[str], Any]

_SPACES = " \u00a0\u202f'’"
_WRITTEN_WITH = {
    ",": re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([.{_SPACES}]\d{{3}})+)(,\d+)?([eE][-+]?\d+)?"),
    ".": re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([,{_SPACES}]\d{{3}})+)(\.\d+)?([eE][-+]?\d+)?"),
}
_TO_PLAIN = {",": str.maketrans(",", ".", "." + _SPACES), ".": str.maketrans("", "", "," + _SPACES)}
_TO_NARROW = str.maketrans("．，＋－−", ".,+--")
_TRUTH = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)


def is_numeric(convert: Converter) -> bool:
    return _is_real(convert) or _is_whole(convert)


def _is_real(convert: Converter) -> bool:
    return convert is float or convert is decimal.Decimal or _is_numpy(convert, "float")


def _is_whole(convert: Converter) -> bool:
    return convert is int or _is_numpy(convert, "int", "uint")


def _is_numpy(convert: Converter, *kinds: str) -> bool:
    return getattr(convert, "__module__", "") == "numpy" and getattr(convert, "__name__", "").startswith(kinds)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that `cells` show beyond doubt: "2,5" does, and "1,234" does not."""
    shown = {marks[0] for marks in map(_possible_marks, cells) if len(marks) == 1}
    return shown.pop() if len(shown) == 1 else None


def tolerant(convert: Converter, mark: str | None) -> Converter:
    """`convert` for any cell, with `None` for an empty one. `mark` is the file's decimal mark, if known."""

    def real(cell: str) -> Any:
        # Like Python, take "1.234" for a decimal unless the file shows otherwise.
        return convert(_plain(cell, mark or (None if "," in cell or "，" in cell else ".")))

    def whole(cell: str) -> Any:
        digits, _, fraction = _plain(cell, mark).partition(".")
        if fraction.strip("0 "):
            raise ValueError("it is not a whole number")
        return convert(digits)

    inner = real if _is_real(convert) else whole if _is_whole(convert) else _truth if convert is bool else convert
    return lambda cell: inner(cell) if cell.strip() else None


def strict(convert: Converter, mark: str | None) -> Converter | None:
    """`convert` itself, if it agrees with `tolerant` on every cell that it accepts. That saves a call a cell."""
    return convert if convert is int or (convert is float and mark != ",") else None


def _plain(cell: str, mark: str | None) -> str:
    """A number as Python writes it. `mark` settles what may be either decimals or thousands."""
    cell = cell.strip().translate(_TO_NARROW)
    marks = _possible_marks(cell)
    if len(marks) == 2 and ("," in cell or "." in cell):
        if mark is None:
            raise ValueError(f"the {'comma' if ',' in cell else 'point'} may mark decimals or thousands")
        marks = [mark]
    return cell.translate(_TO_PLAIN[marks[0]]) if marks else cell


def _possible_marks(cell: str) -> list[str]:
    return [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(cell.strip())]


def _truth(cell: str) -> bool:
    """`bool("false")` is true."""
    try:
        return _TRUTH[cell.strip().lower()]
    except KeyError:
        raise ValueError("it is neither true nor false") from None
