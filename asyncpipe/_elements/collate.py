"""The default way to make one batch of many elements.

`collate` splits structures into *columns*, each of which holds one leaf field of every element, and `stack` makes each
column an array, a tensor or a list. No number is ever truncated or rounded on the way.

There are three shortcuts to the same result: `stack_simple_batches` for many small batches at once, `ColumnRun.stack`
for rows of a table, and `claim_shared_batch` for rows that worker processes wrote side by side.
"""

import ctypes
import datetime
import decimal
import functools
import struct
import sys
import weakref
from collections.abc import Callable, Mapping, Set
from itertools import starmap
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from asyncpipe._elements.structure import FieldPath, describe_field, fields_of, is_jax_array, is_tensor, rebuild_like
from asyncpipe._util import recycling

NUMERIC_KINDS = "biufc"  # The `dtype.kind` of bools, signed and unsigned integers, floats and complex numbers.
_COMMON_LEAVES = (int, float, str, bytes, np.ndarray)
_NUMBERS = (bool, int, float, complex, np.number, np.bool_, np.datetime64, np.void)
_NOT_NUMBERS = (str, bytes, type(None), datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_LONG_ROW_BYTES = 1024  # For shorter rows, `numpy.array` is quicker than concatenating into recycled memory.
_MAX_EXACT_FLOAT = 2.0**53  # From here on, a float64 cannot hold every integer.
_row_layout = attrgetter("__class__", "shape", "dtype")
PADDING_HINT = ", or use padded_batch"
_SHAPE_REMEDY = f"make them equal in a map{PADDING_HINT}"


def collate(
    elements: list[Any], stack_column: Callable[[list[Any], FieldPath], Any] | None = None, path: FieldPath = ()
) -> Any:
    """One structure like the elements, with each column of leaves combined by `stack_column` (by default, `stack`).

    >>> collate([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}])
    {'id': array([1, 2]), 'name': ['a', 'b']}
    """
    first = elements[0]
    fields = None if type(first) in _COMMON_LEAVES else fields_of(first)
    if fields is None:
        return (stack_column or stack)(elements, path)
    keys = list(fields)
    columns = _columns(elements, fields, path)
    batches = [collate(column, stack_column, (*path, key)) for key, column in zip(keys, columns, strict=True)]
    return rebuild_like(first, keys, batches)


def stacked_arrays(elements: list[Any]) -> list[Any]:
    """The arrays in `elements` that `collate` is sure to copy. Others, such as one in a list, may be passed on."""
    if set(map(type, elements)) == {np.ndarray}:
        return elements
    fields = fields_of(elements[0])
    if fields is None:
        return []
    try:
        columns = _columns(elements, fields, ())
    except ValueError:
        return []
    return [array for column in columns for array in stacked_arrays(column)]


def _columns(elements: list[Any], fields: Mapping[Any, Any], path: FieldPath) -> list[list[Any]]:
    """A column for each of the first element's `fields`. Raises `ValueError` if another element's fields differ."""
    if columns := _columns_of_plain_structures(elements, list(fields)):
        return columns
    rows: list[Mapping[Any, Any]] = []
    for index, element in enumerate(elements):
        row = element if type(element) is dict else fields_of(element)
        if row is None or row.keys() != fields.keys():
            found = f"the fields {list(row)}" if row is not None else f"the type {type(element).__name__}"
            raise ValueError(
                f"{describe_field(path)} has the fields {list(fields)} in element 0 and {found} in element {index}; "
                "make them equal in a map, or pass collate=list"
            )
        rows.append(row)
    return [[row[key] for row in rows] for key in fields]


def _columns_of_plain_structures(elements: list[Any], keys: list[Any]) -> list[list[Any]] | None:
    """The usual case in loops that run in C. None unless all are plain dicts, or plain tuples, with these keys."""
    if set(map(type, elements)) not in ({dict}, {tuple}) or set(map(len, elements)) != {len(keys)}:
        return None
    try:
        return [list(map(itemgetter(key), elements)) for key in keys]
    except KeyError:
        return None


def stack(column: list[Any], path: FieldPath = ()) -> Any:
    """One array or tensor if all the values are numeric, and otherwise a list. `path` is for messages."""
    first_class = type(column[0])
    if first_class in (str, bytes):
        return list(column)
    if first_class is int:
        # `struct` is several times faster than NumPy here, and it refuses what does not fit instead of truncating it.
        batch = np.empty(len(column), np.int64)
        try:
            _int64_struct(len(column)).pack_into(batch.data, 0, *column)
        except (struct.error, TypeError):
            pass
        else:
            return batch
    if first_class is np.ndarray and (shared := claim_shared_batch(column)) is not None:
        return shared
    classes = set(map(type, column))
    if classes == {float}:
        return np.fromiter(column, np.float64, len(column))
    if all(issubclass(cls, _NUMBERS) for cls in classes):
        return _exact_array(column)
    if all(issubclass(cls, _NOT_NUMBERS) for cls in classes):
        return list(column)
    arrays = [as_array(value, path, index) for index, value in enumerate(column)]
    if any(array is None for array in arrays):
        _refuse_none_among_numbers(column, arrays, path)
        return list(column)
    return _stack_arrays(arrays, path)


def stack_simple_batches(groups: list[list[Any]]) -> list[Any] | None:
    """`stack` of each group, if they are all of text or all of equally many integers, and otherwise None.

    A group of text is returned as it is, so the caller must not use it again.
    """
    classes = {type(group[0]) for group in groups}
    if classes <= {str, bytes}:
        return groups
    if classes != {int}:
        return None
    try:
        data = b"".join(starmap(_int64_struct(len(groups[0])).pack, groups))
    except (struct.error, TypeError):
        return None
    # The copies are writable, and none of them keeps the others' memory alive.
    return list(map(np.ndarray.copy, np.frombuffer(data, np.int64).reshape(len(groups), -1)))


@functools.lru_cache(maxsize=16)
def _int64_struct(count: int) -> struct.Struct:
    return struct.Struct(f"{count}q")


def as_array(value: Any, path: FieldPath, index: int) -> Any:
    """`value` as an array or a tensor, or None if it is not numeric. `path` and `index` are for messages."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return value
    if is_jax_array(value):
        return np.asarray(value)
    innermost = value
    while isinstance(innermost, list) and innermost:
        innermost = innermost[0]
    if not isinstance(innermost, (*_NUMBERS, list)):  # An empty list counts as numeric.
        return None
    try:
        array = _exact_array(value)
    except ValueError:
        raise ValueError(f"{describe_field(path)} is a ragged list in element {index}; {_SHAPE_REMEDY}") from None
    if array.dtype == object:
        members = array.ravel().tolist()
        if any(member is None for member in members):
            raise ValueError(
                f"{describe_field(path)} has None among its numbers in element {index}; replace it in a map"
            )
        return array if all(isinstance(member, _NUMBERS) for member in members) else None
    return None if array.dtype.kind in "US" else array  # Given numbers and strings, NumPy makes them all strings.


def checked_kinds(dtypes: Set[Any], path: FieldPath) -> set[str]:
    """The `kind` of each dtype. Raises `ValueError` for a mix that NumPy would garble, such as numbers and text."""
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= {*NUMERIC_KINDS, "O"}:
        raise ValueError(f"{describe_field(path)} mixes the dtypes {sorted(map(str, dtypes))}; convert them in a map")
    return kinds


def _exact_array(numbers: Any) -> Any:
    """Like `numpy.array`, but integers that no one integer dtype holds become objects, where NumPy would round them."""
    array = np.array(numbers)
    if array.dtype == np.float64 and array.size and abs(array).max() >= _MAX_EXACT_FLOAT:
        objects = np.array(numbers, object)
        if all(isinstance(member, (int, np.integer)) for member in objects.flat):
            return objects
    return array


def _refuse_none_among_numbers(column: list[Any], arrays: list[Any], path: FieldPath) -> None:
    """Raise if only missing values keep a column from being numeric, since a list would hide that mistake."""
    missing = [index for index, value in enumerate(column) if value is None]
    if 0 < len(missing) < len(column) and len(missing) == sum(1 for array in arrays if array is None):
        raise ValueError(
            f"{describe_field(path)} is None in element {missing[0]} and numeric in others, and neither batch nor "
            "padded_batch can stack that; replace or filter the None, or pass collate=list"
        )


def _stack_arrays(arrays: list[Any], path: FieldPath) -> Any:
    first = arrays[0]
    for index, array in enumerate(arrays):
        if array.shape != first.shape:
            raise ValueError(
                f"{describe_field(path)} has shape {tuple(first.shape)} in element 0 and {tuple(array.shape)} "
                f"in element {index}; {_SHAPE_REMEDY}"
            )
    all_plain = all(type(array) is np.ndarray for array in arrays)
    if not all_plain:
        if any(map(is_tensor, arrays)):
            torch = sys.modules["torch"]
            return torch.stack([array if is_tensor(array) else torch.tensor(array) for array in arrays])
        if any(hasattr(array, "mask") for array in arrays):
            return np.ma.stack(arrays)
    dtypes = {array.dtype for array in arrays}
    if all_plain and len(dtypes) == 1 and first.nbytes >= _LONG_ROW_BYTES and first.dtype.kind in NUMERIC_KINDS:
        batch = recycling.empty((len(arrays), *first.shape), first.dtype)
        np.concatenate(arrays, out=batch.reshape(-1, *first.shape[1:]))
        return batch
    kinds = checked_kinds(dtypes, path)
    if kinds == {"i", "u"} and np.result_type(*dtypes).kind == "f":  # NumPy would round int64 with uint64 to floats.
        return _exact_array([array.tolist() for array in arrays])
    # `numpy.array` is the quicker, but it would keep zero-dimensional arrays of objects as objects themselves.
    return np.stack(arrays) if "O" in kinds else np.array(arrays)


# Blocks of shared memory in which worker processes are building a batch row by row, by their addresses. Each is given
# out once: rows that arrive a second time are views of a batch that somebody already owns, and must be copied.
_unclaimed_blocks: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def register_shared_block(block: Any) -> None:
    """Announce a byte array whose rows are about to be written, so that stacking them later need not copy."""
    _unclaimed_blocks[_address(block)] = block


def claim_shared_batch(rows: list[Any]) -> Any:
    """The batch of these arrays or tensors if they lie one after another at a registered block's start, else None."""
    if not _unclaimed_blocks:
        return None
    first = rows[0]
    start = _row_address(first)
    if start is None:
        return None
    block = _unclaimed_blocks.get(start)
    total_bytes = first.nbytes * len(rows)
    if block is None or not 0 < total_bytes <= len(block):
        return None
    if list(map(_row_address, rows)) != list(range(start, start + total_bytes, first.nbytes)):
        return None
    if list(map(_row_layout, rows)).count(_row_layout(first)) != len(rows):
        return None
    if _unclaimed_blocks.pop(start, None) is None:  # Another thread has just claimed it.
        return None
    data = block[:total_bytes]
    if type(first) is not np.ndarray:
        data = sys.modules["torch"].from_numpy(data)
    return data.view(first.dtype).reshape(len(rows), *first.shape)


def _row_address(row: Any) -> int | None:
    """Where the data of a plain, contiguous array or tensor starts. None for whatever cannot be a row of a block."""
    cls = type(row)
    if cls is np.ndarray:
        return _address(row) if row.base is not None and row.flags.c_contiguous else None
    if cls.__name__ == "Tensor" and cls.__module__ == "torch" and not row.is_sparse and not row.requires_grad:
        return row.data_ptr() if row.is_contiguous() else None
    return None


def _address(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # This is three times as quick as `array.ctypes`.
    except (TypeError, ValueError):  # The array is read-only or empty, or its dtype has no buffer format.
        return int(array.ctypes.data)
