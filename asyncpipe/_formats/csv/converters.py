"""Converting CSV cells for `read_csv(types=...)`: missing values, truth values, and numbers as people write them.

A point or a comma in a number may be the *decimal mark* or may separate thousands. Most cells settle that themselves:
"2,5" and "1.234,5" can only have a decimal comma. A cell like "1,234" or "1.234" is *ambiguous*, and is read by a rule
that `choose_decimal_rules` picks for its column from the sample.
"""

import decimal
import enum
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncpipe._elements.table import object_column
from asyncpipe._formats.csv.sample import is_placeholder

Converter = Callable[[str], Any]

_DEFAULT_NULLS = frozenset({"NA", "N/A", "n/a", "NULL", "null", "#N/A"})
TRUTH_VALUES = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0"], False),
}

# The dtype of a column, for each converter whose values an array can hold.
_PYTHON_DTYPES: dict[type, np.dtype[Any]] = {int: np.dtype(np.int64), float: np.dtype(float), bool: np.dtype(bool)}
_NUMPY_DTYPES = [np.dtype(code) for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")]
_DTYPES = _PYTHON_DTYPES | {dtype.type: dtype for dtype in _NUMPY_DTYPES}

# Spaces and apostrophes separate thousands whichever the decimal mark is.
_SEPARATORS = " \u00a0\u202f'’"
# For each decimal mark: the numbers that can be read with it, and a table that rewrites them in Python's notation.
_NUMBER_PATTERNS = {
    ",": re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([.{_SEPARATORS}]\d{{3}})+)(,\d+)?([eE][-+]?\d+)?"),
    ".": re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([,{_SEPARATORS}]\d{{3}})+)(\.\d+)?([eE][-+]?\d+)?"),
}
_TO_PYTHON_NOTATION = {
    ",": str.maketrans(",", ".", "." + _SEPARATORS),
    ".": str.maketrans("", "", "," + _SEPARATORS),
}
# Full-width punctuation and the minus sign. Python accepts full-width digits by itself.
_TO_ASCII = str.maketrans("．，＋－−", ".,+--")
_UNIT_CHARACTERS = " \u00a0\u202f%$€£"
_INTEGER_PAIR = re.compile(r"(0|[1-9]\d*),([1-9]\d*)")


class DecimalRule(enum.Enum):
    """How the ambiguous cells of a column are read."""

    # The sample shows which character is the decimal mark.
    POINT = enum.auto()
    COMMA = enum.auto()
    # The sample shows nothing. "1.234" is read as Python reads it, and "1,234" is an error.
    UNKNOWN = enum.auto()
    # Like UNKNOWN, but the sample has a cell like "1.234". A decimal comma further down would prove that this cell was
    # misread, so that is an error too.
    POINT_ASSUMED = enum.auto()
    # The sample has signs of both. Every ambiguous cell is an error.
    CONFLICTING = enum.auto()


_RULE_BY_MARK = {".": DecimalRule.POINT, ",": DecimalRule.COMMA}
_MARK_BY_RULE = {rule: mark for mark, rule in _RULE_BY_MARK.items()}
_RULES_WITHOUT_EVIDENCE = (DecimalRule.UNKNOWN, DecimalRule.POINT_ASSUMED)


class ColumnConverter(NamedTuple):
    """How the cells under one key of a record are converted. Immutable."""

    key: str
    full: Converter
    fast: Converter | None
    dtype: np.dtype[Any] | None  # that of an array of the values, if they are plain numbers or truth values
    gives_python: bool  # True if they are Python's own, and not NumPy's
    decimal_mark: str | None  # for a dtype of floats, the mark that means decimals wherever it is a cell's only mark

    def convert_all(self, cells: Sequence[str]) -> list[Any]:
        if self.fast is not None:
            try:
                return list(map(self.fast, cells))
            except ValueError:
                pass
        # `map` would end silently if the user's converter raised StopIteration.
        convert = self.full
        return [convert(cell) for cell in cells]

    def convert_to_array(self, cells: Sequence[str]) -> Any:
        """The values as an array of `dtype`, or of objects if that cannot hold them all."""
        values = self.convert_all(cells)
        if self.dtype is not None and type(None) not in set(map(type, values)):
            try:
                return np.fromiter(values, self.dtype, len(values))
            except OverflowError:
                pass
        return object_column(values)


def column_converter(key: str, convert: Converter, rule: DecimalRule, nulls: Collection[str] | None) -> ColumnConverter:
    """The converter of a column for which the user gave `convert`."""
    dtype = _DTYPES.get(convert) if type(convert) is type else None
    decimal_mark = None
    if dtype is not None and dtype.kind == "f":
        decimal_mark = "." if rule in _RULES_WITHOUT_EVIDENCE else _MARK_BY_RULE.get(rule)
    gives_python = dtype is not None and convert in _PYTHON_DTYPES
    full = full_converter(convert, rule, nulls)
    return ColumnConverter(key, full, fast_converter(convert, rule, nulls), dtype, gives_python, decimal_mark)


def null_spellings(nulls: Collection[str] | None) -> list[str]:
    """The cells that are None in a column of numbers or truth values, apart from those with spaces around them."""
    return ["", *(null for null in (_DEFAULT_NULLS if nulls is None else nulls) if null == null.strip())]


def full_converter(convert: Converter, rule: DecimalRule, nulls: Collection[str] | None) -> Converter:
    """Wrap the user's `convert` so that it handles missing values, and any notation if it is a number type or `bool`.

    An empty cell and each of `nulls` become None. If `nulls` is None, the default spellings do, but only if `convert`
    rejects them: to `str.upper`, "NA" is a value.
    """
    normalize = None
    if _is_float_type(convert):
        normalize = _normalize_float
    elif _is_integer_type(convert):
        normalize = _normalize_integer
    elif convert is bool:
        convert = _parse_bool
    always_null = {"", *(nulls or ())}
    null_if_rejected = _DEFAULT_NULLS if nulls is None else ()

    def convert_cell(cell: str) -> Any:
        if cell.strip() in always_null:
            return None
        try:
            return convert(cell if normalize is None else normalize(cell, rule))
        except Exception:
            if cell.strip() in null_if_rejected:
                return None
            raise

    return convert_cell


def fast_converter(convert: Converter, rule: DecimalRule, nulls: Collection[str] | None) -> Converter | None:
    """`convert` itself if it agrees with `full_converter` on each cell that it accepts, and otherwise None.

    Trying it first saves a Python call for each cell of an ordinary column of numbers.
    """
    if nulls:  # a null such as "-999" may be a valid number
        return None
    if convert is int or (convert is float and rule not in (DecimalRule.COMMA, DecimalRule.CONFLICTING)):
        return convert
    return None


def _is_float_type(convert: Any) -> bool:
    return convert is float or convert is decimal.Decimal or _is_numpy_type(convert, "float")


def _is_integer_type(convert: Any) -> bool:
    return convert is int or _is_numpy_type(convert, "int", "uint")


def _is_numpy_type(convert: Any, *prefixes: str) -> bool:
    return getattr(convert, "__module__", "") == "numpy" and getattr(convert, "__name__", "").startswith(prefixes)


# Reading one cell


def _parse_bool(cell: str) -> bool:
    """Stands for the converter `bool`, since `bool("false")` is true."""
    try:
        return TRUTH_VALUES[cell.strip().lower()]
    except KeyError:
        raise ValueError("it is neither true nor false") from None


def _normalize_float(cell: str, rule: DecimalRule) -> str:
    """The number in Python's notation. Raises `ValueError` if `rule` does not settle how to read it."""
    cell = cell.strip().translate(_TO_ASCII)
    if rule is DecimalRule.POINT_ASSUMED and _possible_marks(cell) == [","]:
        raise ValueError("its comma marks decimals, but the points in the first rows were taken for decimal points")
    if rule in _RULES_WITHOUT_EVIDENCE and "," not in cell:
        rule = DecimalRule.POINT
    return _to_python_notation(cell, rule)


def _normalize_integer(cell: str, rule: DecimalRule) -> str:
    """The integer in Python's notation. It drops a fraction of zeros, and raises `ValueError` for any other."""
    cell = cell.strip().translate(_TO_ASCII)
    if rule in _RULES_WITHOUT_EVIDENCE and _mark_that_makes_integer(cell) == ".":
        rule = DecimalRule.POINT
    digits, _, fraction = _to_python_notation(cell, rule).partition(".")
    if fraction.strip("0 "):
        raise ValueError("it is not a whole number")
    return digits


def _to_python_notation(cell: str, rule: DecimalRule) -> str:
    marks = _possible_marks(cell)
    if not marks:  # the converter may still accept it, as `float` does "inf"
        return cell
    mark = marks[0]
    if len(marks) == 2 and ("," in cell or "." in cell):
        if rule not in _MARK_BY_RULE:
            raise ValueError(f"the {'comma' if ',' in cell else 'point'} may mark decimals or thousands")
        mark = _MARK_BY_RULE[rule]
    return cell.translate(_TO_PYTHON_NOTATION[mark])


def _possible_marks(cell: str) -> list[str]:
    """The decimal marks with which `cell` is a valid number: none, one or both."""
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell.strip())]


def _is_ambiguous(cell: str) -> bool:
    return ("," in cell or "." in cell) and len(_possible_marks(cell)) == 2


def _mark_that_makes_integer(cell: str) -> str | None:
    """For an ambiguous cell that is an integer with only one of the decimal marks, that mark.

    >>> [_mark_that_makes_integer(cell) for cell in ("12,426", "12.426", "12,000", "12")]
    ['.', ',', None, None]
    """
    if not _is_ambiguous(cell):
        return None
    last_digits = cell.strip()[-3:]
    if not last_digits.isdecimal() or last_digits == "000":
        return None
    return "." if "," in cell else ","


# Choosing a column's rule


def choose_decimal_rules(
    columns: Sequence[list[str]], converters: Mapping[int, Converter], delimiter: str
) -> dict[int, DecimalRule]:
    """The rule for each column index in `converters`, given the sample's cells by column.

    The first of these that shows a decimal mark decides: the column's own cells, the other columns that are converted
    to numbers, the remaining columns, and (for a column of integers) the assumption that integers have no fraction.
    """
    numeric_columns = {
        index: columns[index]
        for index, convert in converters.items()
        if index < len(columns) and (_is_float_type(convert) or _is_integer_type(convert))
    }
    own_marks = {index: _proven_marks(cells) for index, cells in numeric_columns.items()}

    file_marks = {mark for marks in own_marks.values() for mark in marks}
    if numeric_columns and not file_marks:
        for index, cells in enumerate(columns):
            if index not in numeric_columns:
                file_marks |= _suggested_marks(cells, delimiter)

    integer_marks: set[str] = set()
    for index, cells in numeric_columns.items():
        if _is_integer_type(converters[index]):
            integer_marks |= _marks_implied_by_integers(cells, delimiter)

    rules = {}
    for index, convert in converters.items():
        marks = own_marks.get(index) or file_marks
        if not marks and _is_integer_type(convert):
            marks = integer_marks
        if len(marks) == 1:
            (mark,) = marks
            rules[index] = _RULE_BY_MARK[mark]
        elif marks or "," in integer_marks:
            # If points separate thousands in a column of integers, they must not be decimal points in the next one.
            rules[index] = DecimalRule.CONFLICTING
        elif any("." in cell and _is_ambiguous(cell) for cell in numeric_columns.get(index, ())):
            rules[index] = DecimalRule.POINT_ASSUMED
        else:
            rules[index] = DecimalRule.UNKNOWN
    return rules


def _proven_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks of the cells that can be read in only one way."""
    stripped = set(map(str.strip, cells))
    with_comma, with_point = (set(filter(_NUMBER_PATTERNS[mark].fullmatch, stripped)) for mark in ",.")
    return {mark for mark, only_these in ((",", with_comma - with_point), (".", with_point - with_comma)) if only_these}


def _marks_implied_by_integers(cells: Iterable[str], delimiter: str) -> set[str]:
    """The decimal marks that follow if the ambiguous `cells` are integers.

    "12.426" counts only in a file with semicolons. Elsewhere it is more likely a fraction in the wrong column.
    """
    accepted = (".", ",") if delimiter == ";" else (".",)
    return {mark for mark in map(_mark_that_makes_integer, cells) if mark is not None and mark in accepted}


def _suggested_marks(cells: list[str], delimiter: str) -> set[str]:
    """The decimal marks that a column suggests although it is not converted to numbers; both if it casts doubt.

    Such a column is weaker evidence, because its "1.2" may be a version, and its "1,2" a list.
    """
    filled = [cell.strip(_UNIT_CHARACTERS) for cell in cells if not is_placeholder(cell)]
    numbers = [cell for cell in filled if any(map(str.isdigit, cell))]
    is_mostly_words = 2 * len(numbers) < len(filled)
    if is_mostly_words or not any(all(map(pattern.fullmatch, numbers)) for pattern in _NUMBER_PATTERNS.values()):
        return set()
    marks = _proven_marks(numbers)
    if delimiter == ";":  # files usually have semicolons because their decimal mark is the comma
        return marks - {"."}
    may_be_lists = delimiter == "," or all(_is_sorted_pair(cell) for cell in numbers if "," in cell)
    return {",", "."} if "," in marks and may_be_lists else marks


def _is_sorted_pair(cell: str) -> bool:
    """True for two integers in order, like "3,14". They are compared as text, since `int` refuses very long ones."""
    match = _INTEGER_PAIR.fullmatch(cell)
    if match is None:
        return False
    first, second = match.groups()
    return (len(first), first) <= (len(second), second)
