"""The fastest path for typed CSV: pyarrow parses a block into columns, without the GIL.

The `csv` module and `converters.py` define what a file means, and pyarrow is more lenient than they are. So a block is
refused unless it is free of everything on which the two differ, and `RowParser` then reads it in Python. A refusal is
never an error.
"""

import contextlib
import functools
import importlib
import math
import re
import string
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncpipe._elements.table import object_column
from asyncpipe._formats.csv.converters import TRUTH_VALUES, ColumnConverter, null_spellings
from asyncpipe._formats.csv.layout import TableLayout
from asyncpipe._formats.text import count_lf

# Importing pyarrow takes about as long as parsing this much in Python.
_BYTES_WORTH_AN_IMPORT = 1 << 20
# A call of pyarrow has a fixed cost, and one for each column, which a smaller block does not repay.
_MIN_BLOCK_BYTES = 1 << 13
_MIN_BYTES_PER_COLUMN = 100
# The cells that pyarrow does not convert become Python objects. So many of them hold the GIL for 1 or 2 ms.
_OBJECTS_PER_BLOCK = 1 << 15
_CONVERTER_COST = 16  # A call of a converter takes as long as making so many objects.

_LF, _CR = b"\n\r"
_UTF8_BOM = b"\xef\xbb\xbf"
_SPECIAL_CHARACTERS = frozenset(string.punctuation + " \t")
# pyarrow reads "0x1f" as an integer. Each pattern begins with its rarest character, which makes the search fast.
_HEX_PREFIXES = {letter: re.compile(letter + rb"(?<=0.)(?<![0-9]0.)") for letter in (b"x", b"X")}
# Python refuses an integer of very many digits even if they are leading zeros. Its limit is never below 640.
_MANY_ZEROS = b"0" * 600
_COMMA_WITHOUT_DECIMALS = re.compile(rb",(?![0-9])")


class ParsedBlock(NamedTuple):
    """The whole rows at the start of a block. Immutable."""

    columns: dict[str, Any]
    byte_count: int
    line_count: int


class _Refused(Exception):
    """pyarrow may read this block in another way than Python does."""


@functools.cache
def _pyarrow() -> Any:
    """pyarrow with its CSV module, or None if it is not installed."""
    try:
        importlib.import_module("pyarrow.csv")
    except ImportError:
        return None
    return importlib.import_module("pyarrow")


class ArrowParser:
    """Parses blocks of UTF-8 rows into columns. It belongs to one read of a file, and runs on its reading thread.

    pyarrow converts the *native* columns: those of plain numbers or truth values. It gives the other columns as
    strings, for their converters.

    Attributes:
        min_block_bytes: A smaller block is parsed faster in Python.
    """

    def __init__(
        self,
        layout: TableLayout,
        indexes: dict[str, int],
        converters: Sequence[ColumnConverter],
        nulls: Sequence[str] | None,
        spare_indexes: range,
    ) -> None:
        """`indexes` has the place in a row of each key's cell. A row ends with the empty cells at `spare_indexes`."""
        self._dialect = layout.dialect
        self._may_be_unquoted = layout.may_be_unquoted
        self._indexes = indexes
        self._spare_indexes = spare_indexes
        self._converters = {converter.key: converter for converter in converters}
        # pyarrow has one decimal mark for all columns, so the floats that need the other one are not native.
        marks = [converter.decimal_mark for converter in converters]
        self._decimal_mark = "," if marks.count(",") > marks.count(".") and self._dialect.delimiter != "," else "."
        self._native = {
            converter.key: converter.dtype
            for converter in converters
            if converter.dtype is not None
            and (converter.dtype.kind != "f" or converter.decimal_mark == self._decimal_mark)
        }
        self._has_integers = any(dtype.kind in "iu" for dtype in self._native.values())
        self._nulls = null_spellings(nulls)
        self._numeric_nulls = _numbers_among(self._nulls)
        self.min_block_bytes = max(_MIN_BLOCK_BYTES, _MIN_BYTES_PER_COLUMN * len(indexes))

    def is_usable(self, bytes_read: int) -> bool:
        """Whether `parse` may be called, now that so much of the file has been read. It may import pyarrow."""
        delimiter, quote, space_after_delimiter = self._dialect
        if not self._native or space_after_delimiter or not {delimiter, quote or '"'} <= _SPECIAL_CHARACTERS:
            return False
        if len(set(self._indexes.values())) < len(self._indexes):  # one column is under two keys
            return False
        is_import_repaid = bytes_read >= _BYTES_WORTH_AN_IMPORT or "pyarrow" in sys.modules
        return is_import_repaid and _pyarrow() is not None

    def best_block_bytes(self, parsed: ParsedBlock) -> int:
        """The size of a block of such rows that needs the GIL for only a short time."""
        texts = len(self._indexes) - len(self._native)
        converted = len(self._converters) - len(self._native)
        objects = (texts + _CONVERTER_COST * converted) * parsed.line_count
        return parsed.byte_count * _OBJECTS_PER_BLOCK // max(1, objects)

    def parse(self, raw: bytes) -> ParsedBlock | None:
        """The rows of `raw`, except for a last one whose quoted cell is still open. None if it refuses any of them."""
        try:
            self._check_bytes(raw)
            has_quotes = self._dialect.quote is not None and self._dialect.quote.encode() in raw
            if has_quotes:
                raw = raw[: self._end_of_whole_rows(raw)]
            table = self._read_table(raw, has_quotes)
            line_count = count_lf(raw) + (not raw.endswith(b"\n"))
            # In a file that may have no quoting, a row of several lines could also be several rows.
            if table.num_rows == 0 or (has_quotes and self._may_be_unquoted and table.num_rows < line_count):
                return None
            return ParsedBlock(self._columns(table, has_parenthesis=b"(" in raw), len(raw), line_count)
        except _Refused:
            return None

    def _check_bytes(self, raw: bytes) -> None:
        # pyarrow drops a byte-order mark, and some of its versions overlook a delimiter near a NUL.
        if raw.startswith(_UTF8_BOM) or b"\0" in raw:
            raise _Refused
        if not raw.isascii():
            try:
                raw.decode()
            except UnicodeError:
                raise _Refused from None
        if _CR in raw and _has_lone_cr(raw):  # lines are counted by their LFs
            raise _Refused
        if self._has_integers:
            has_hex = any(letter in raw and prefix.search(raw) for letter, prefix in _HEX_PREFIXES.items())
            if has_hex or _has_many_zeros(raw):
                raise _Refused
        if self._decimal_mark == "," and _COMMA_WITHOUT_DECIMALS.search(raw):  # "5," is not a number
            raise _Refused

    def _end_of_whole_rows(self, raw: bytes) -> int:
        """The index after the last row that is whole. It refuses any quote that is not around a cell or doubled."""
        quote = ord(self._dialect.quote or "")
        data = np.frombuffer(b"\n" + raw + b"\n", np.uint8)
        quotes = np.flatnonzero(data == quote) - 1  # the indexes in `raw`
        # A doubled quote is like the end of one quoted cell and the start of the next.
        may_be_outside = np.zeros(256, bool)
        may_be_outside[[ord(self._dialect.delimiter), quote, _LF, _CR]] = True
        before_opening = data[quotes[::2]]
        after_closing = data[quotes[1::2] + 2]
        if not (may_be_outside[before_opening].all() and may_be_outside[after_closing].all()):
            raise _Refused
        end = len(raw)
        while (count := quotes.searchsorted(end)) % 2:
            end = raw.rfind(b"\n", 0, quotes[count - 1]) + 1
        return end

    def _read_table(self, raw: bytes, has_quotes: bool) -> Any:
        pyarrow = _pyarrow()
        names, convert_options = self._options
        # pyarrow may let go of its input on a thread of its own, which for a Python object would need the GIL.
        buffer = pyarrow.allocate_buffer(len(raw))
        memoryview(buffer).cast("B")[:] = raw
        try:
            return pyarrow.csv.read_csv(
                pyarrow.BufferReader(buffer),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(raw) + 1, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._dialect.delimiter,
                    quote_char=self._dialect.quote if has_quotes else False,
                    newlines_in_values=has_quotes,
                ),
                convert_options,
            )
        except (pyarrow.ArrowException, ValueError, OverflowError):
            raise _Refused from None

    @functools.cached_property
    def _options(self) -> tuple[list[str], Any]:
        """Names for all the columns of the file, and the options that convert the wanted ones."""
        pyarrow = _pyarrow()
        types = {str(index): pyarrow.string() for index in (*self._indexes.values(), *self._spare_indexes)}
        for key, dtype in self._native.items():
            types[str(self._indexes[key])] = pyarrow.from_numpy_dtype(_parsed_dtype(dtype))
        truths = {spell(word): truth for word, truth in TRUTH_VALUES.items() for spell in (str, str.title, str.upper)}
        options = pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            include_columns=list(types),
            null_values=[null.encode(errors="surrogatepass") for null in self._nulls],
            true_values=[word for word, truth in truths.items() if truth],
            false_values=[word for word, truth in truths.items() if not truth],
            decimal_point=self._decimal_mark,
        )
        return list(map(str, range(self._spare_indexes.stop))), options

    def _columns(self, table: Any, *, has_parenthesis: bool) -> dict[str, Any]:
        arrays = {
            int(name): column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        if any(any(_strings(arrays[index])) for index in self._spare_indexes):
            raise _Refused
        columns = {key: self._native_column(key, arrays[self._indexes[key]], has_parenthesis) for key in self._native}
        texts = {key: _strings(arrays[index]) for key, index in self._indexes.items() if key not in self._native}
        _check_no_row_is_blank([arrays[self._indexes[key]] for key in self._native], list(texts.values()))
        for key, cells in texts.items():
            convert = self._converters[key].convert_to_array if key in self._converters else object_column
            try:
                columns[key] = convert(cells)
            except Exception:
                raise _Refused from None
        return {key: columns[key] for key in self._indexes}

    def _native_column(self, key: str, array: Any, has_parenthesis: bool) -> Any:
        dtype = self._native[key]
        data = array.buffers()[1]
        if dtype.kind == "b":
            values = _bits(data, array)
        else:
            values = np.frombuffer(data, _parsed_dtype(dtype), array.offset + len(array))[array.offset :]
        is_valid = _bits(array.buffers()[0], array) if array.null_count else None
        if is_valid is not None:
            values = values[is_valid]

        # pyarrow reads "nan(1)" as NaN, and does not recognize a null such as "-999" if there are spaces around it.
        if (has_parenthesis or any(map(math.isnan, self._numeric_nulls))) and np.isnan(values).any():
            raise _Refused
        if dtype.kind != "b" and any((values == null).any() for null in self._numeric_nulls):
            raise _Refused
        if values.dtype != dtype:
            try:
                with np.errstate(over="raise"):  # the converter warns of this
                    values = values.astype(dtype)
            except FloatingPointError:
                raise _Refused from None

        if is_valid is None:
            return values
        column = np.full(len(array), None, object)
        column[is_valid] = values if self._converters[key].gives_python else object_column(list(values))
        return column


def _numbers_among(nulls: Sequence[str]) -> list[float]:
    numbers = []
    for null in nulls:
        with contextlib.suppress(ValueError):
            numbers.append(float(null.replace(",", ".")))
    return numbers


def _parsed_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy's short floats are made by rounding a double, which is not always the same as rounding the text."""
    return np.dtype(np.float64) if dtype.kind == "f" else dtype


def _has_lone_cr(raw: bytes) -> bool:
    data = np.frombuffer(raw, np.uint8)
    return raw[-1] == _CR or bool((data[np.flatnonzero(data == _CR) + 1] != _LF).any())


def _has_many_zeros(raw: bytes) -> bool:
    """It looks at every hundredth byte first, which nearly always settles the matter."""
    return _MANY_ZEROS[::100] in raw[::100] and _MANY_ZEROS in raw


def _bits(bitmap: Any, array: Any) -> Any:
    """One of `array`'s bitmaps as an array of bools."""
    bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=array.offset + len(array), bitorder="little")
    return bits[array.offset :].view(bool)


def _strings(array: Any) -> list[str]:
    """The strings, none of which has a NUL. `to_numpy` would import pandas, and `to_pylist` is slow in old versions."""
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, np.int32, array.offset + len(array) + 1)[array.offset :]
    text = np.frombuffer(data, np.uint8)[ends[0] : ends[-1]]
    return np.insert(text, ends[1:-1] - ends[0], 0).tobytes().decode().split("\0")


def _check_no_row_is_blank(native_arrays: list[Any], texts: list[list[str]]) -> None:
    """A row of blank cells is not a record. Refuse unless each row has a native value, or text that is not blank."""
    if not all(array.null_count for array in native_arrays):
        return
    has_value = np.logical_or.reduce([_bits(array.buffers()[0], array) for array in native_arrays])
    doubtful = np.flatnonzero(~has_value).tolist()
    for cells in texts:
        doubtful = [row for row in doubtful if not cells[row].strip()]
    if doubtful:
        raise _Refused
