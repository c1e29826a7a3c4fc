"""Converters for CSV cells that read numbers and truth values as people write them."""

from collections.abc import Callable, Collection
from typing import Any

from asyncpipe._formats.csv import numbers
from asyncpipe._formats.csv.numbers import Marking

Converter = Callable[[str], Any]

_USUAL_NULLS = frozenset({"NA", "N/A", "n/a", "NULL", "null", "#N/A"})
_TRUTH = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)


def tolerant(convert: Converter, marking: Marking, nulls: Collection[str] | None) -> Converter:
    """`convert` for any cell. An empty one is `None`, and so are `nulls`, or else the usual ones that it rejects."""
    spell = numbers.real if numbers.is_real(convert) else numbers.whole if numbers.is_whole(convert) else None
    inner = _truth if convert is bool else convert
    always, if_rejected = {"", *(nulls or ())}, _USUAL_NULLS if nulls is None else ()

    def converted(cell: str) -> Any:
        if cell.strip() in always:
            return None
        try:
            return inner(cell if spell is None else spell(cell, marking))
        except Exception:
            if cell.strip() in if_rejected:
                return None
            raise

    return converted


def strict(convert: Converter, marking: Marking) -> Converter | None:
    """`convert` itself, if it agrees with `tolerant` on every cell that it accepts. That saves a call a cell."""
    point = marking not in (Marking.COMMA, Marking.DOUBTFUL)
    return convert if convert is int or (convert is float and point) else None


def _truth(cell: str) -> bool:
    """`bool("false")` is true."""
    try:
        return _TRUTH[cell.strip().lower()]
    except KeyError:
        raise ValueError("it is neither true nor false") from None
