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
_TRUTH = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)


def is_real(convert: Converter) -> bool:
    """True for the converters that take a decimal mark, NumPy's among them."""
    numpy = getattr(convert, "__module__", "") == "numpy" and getattr(convert, "__name__", "").startswith("float")
    return convert is float or convert is decimal.Decimal or numpy


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that `cells` show beyond doubt: "2,5" does, and "1,234" does not."""
    shown = {marks[0] for marks in map(_possible_marks, cells) if len(marks) == 1}
    return shown.pop() if len(shown) == 1 else None


def tolerant(convert: Converter, mark: str | None) -> Converter:
    """`convert` for any cell, with `None` for an empty one. `mark` is the file's decimal mark, if known."""

    def real(cell: str) -> Any:
        marks = _possible_marks(cell)
        if len(marks) == 2 and ("," in cell or (mark == "," and "." in cell)):
            if mark is None:
                raise ValueError("the comma may mark decimals or thousands; give types a function that says which")
            marks = [mark]
        return convert(cell.strip().translate(_TO_PLAIN[marks[-1]]) if marks else cell)

    inner = real if is_real(convert) else _truth if convert is bool else convert
    return lambda cell: inner(cell) if cell.strip() else None


def strict(convert: Converter, mark: str | None) -> Converter | None:
    """`convert` itself, if it agrees with `tolerant` on every cell that it accepts. That saves a call a cell."""
    return convert if convert is int or (convert is float and mark != ",") else None


def _possible_marks(cell: str) -> list[str]:
    return [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(cell.strip())]


def _truth(cell: str) -> bool:
    """`bool("false")` is true."""
    try:
        return _TRUTH[cell.strip().lower()]
    except KeyError:
        raise ValueError("it is neither true nor false") from None
