"""Turning Arrow arrays into the columns of a block: NumPy arrays of numbers where that is possible, and else objects.

A row's value never depends on the other rows of its array, so it is the same wherever the blocks end. By default it is
what pyarrow's `as_py` gives. `read_parquet` describes the values under `arrays=True`.
"""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from asyncpipe._elements.table import dict_rows, object_column
from asyncpipe._formats.parquet import layout
from asyncpipe._formats.parquet.times import exact_values

_MAX_INT64 = 2**63 - 1
_NUMBERS_PER_OBJECT = 4  # NumPy makes about so many numbers in the time that any other value takes.


def numeric_column(array: Any, *, arrays: bool) -> Any:
    """The array as a NumPy array of numbers with one row for each value, or None if it has to be made into objects."""
    if array.null_count:
        return None
    dtype = _dtype(array.type, arrays=arrays)
    if dtype is not None:
        column = layout.numbers(array, dtype)
        # A batch of Python's integers is int64.
        return None if not arrays and dtype == np.uint64 and column.max(initial=0) > _MAX_INT64 else column
    if arrays and isinstance(array.type, pa.FixedShapeTensorType):
        flat = numeric_column(array.storage, arrays=True)
        return None if flat is None else _as_tensors(flat, array.type)
    if not isinstance(array, layout.LIST_ARRAYS) or not len(array):
        return None
    members, offsets = layout.list_members(array)
    length = int(offsets[1])
    if not length or (offsets[1:] - offsets[:-1] != length).any():
        return None
    flat = numeric_column(members, arrays=arrays)
    return None if flat is None else flat.reshape(len(array), length, *flat.shape[1:])


def count_objects(array: Any) -> int:
    """A measure of the time that `to_objects` takes."""
    nested = layout.nested_arrays(array)
    return sum(len(part) // (1 if layout.number_dtype(part.type) is None else _NUMBERS_PER_OBJECT) for part in nested)


def to_objects(array: Any, *, arrays: bool) -> list[Any]:
    """The value of each row. Raises `ValueError` or `OverflowError` if one has no Python form."""
    dtype = _dtype(array.type, arrays=arrays)
    if dtype is not None:
        column = layout.numbers(array, dtype)
        values = list(column) if arrays else column.tolist()
    elif isinstance(array, pa.DictionaryArray):
        return _decode(array)
    elif isinstance(array, pa.MapArray):
        entries, offsets = layout.list_members(array)
        keys, items = (to_objects(field, arrays=arrays) for field in entries.flatten())
        values = _split(list(zip(keys, items, strict=True)), offsets)
    elif isinstance(array, layout.LIST_ARRAYS):
        values = _lists(*layout.list_members(array), arrays=arrays)
    elif arrays and isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        sizes = layout.numbers(array.sizes, np.dtype(array.sizes.type.to_pandas_dtype())).copy()
        sizes[layout.null_positions(array)] = 0
        values = _lists(array.flatten(), np.cumsum([0, *sizes]), arrays=True)
    elif isinstance(array, pa.StructArray) and _has_distinct_names(array.type):
        fields = [to_objects(field, arrays=arrays) for field in array.flatten()]
        values = dict_rows([field.name for field in array.type], fields)
    elif arrays and isinstance(array.type, pa.FixedShapeTensorType):
        flat_rows = to_objects(array.storage, arrays=True)
        return [_as_tensors(row[None], array.type)[0].copy() if type(row) is np.ndarray else row for row in flat_rows]
    else:
        return exact_values(array)
    for position in layout.null_positions(array):
        values[position] = None
    return values


def _dtype(arrow_type: Any, *, arrays: bool) -> np.dtype[Any] | None:
    """The dtype through which values of this type are read, if there is one."""
    dtype = layout.number_dtype(arrow_type)
    if dtype is not None and dtype.char == "e" and not arrays:
        return None  # Whether a float16 is Python's or NumPy's depends on the version of pyarrow.
    return dtype


def _decode(array: Any) -> list[Any]:
    """The values of a dictionary array. Only the entries that it uses are converted, and each only once."""
    used, places = np.unique(layout.valid_indices(array), return_inverse=True)
    used_array = pa.Array.from_buffers(pa.from_numpy_dtype(used.dtype), len(used), [None, pa.py_buffer(used)])
    entries = object_column(exact_values(array.dictionary.take(used_array)))
    is_valid = np.ones(len(array), bool)
    is_valid[layout.null_positions(array.indices)] = False
    values = np.full(len(array), None)
    values[is_valid] = entries[places]
    return list(values)


def _lists(members: Any, offsets: Any, *, arrays: bool) -> list[Any]:
    """The lists of `members` between each offset and the next."""
    empty = _empty_array(members.type) if arrays else None
    if empty is None:
        return _split(to_objects(members, arrays=arrays), offsets)
    flat = numeric_column(members, arrays=True)
    if flat is None:
        rows = _split(to_objects(members, arrays=True), offsets)
        return [_stack_if_regular(row) if row else empty.copy() for row in rows]
    return [row.copy() if len(row) else empty.copy() for row in _split(flat, offsets)]


def _split(members: Any, offsets: Any) -> list[Any]:
    return [members[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]


def _stack_if_regular(members: list[Any]) -> Any:
    """One array if the members are all numbers or all arrays of one shape, and otherwise the list."""
    shapes = {getattr(member, "shape", None) for member in members}
    return np.array(members) if len(shapes) == 1 and None not in shapes else members


def _empty_array(member_type: Any) -> Any:
    """The array for an empty list of this type's values, or None if lists of them are not arrays."""
    if isinstance(member_type, pa.FixedShapeTensorType):
        inner = _empty_array(member_type.value_type)
        return None if inner is None else np.empty((0,) * (1 + len(member_type.shape)), inner.dtype)
    if hasattr(member_type, "value_field"):  # Every kind of list has one.
        inner = _empty_array(member_type.value_type)
        return None if inner is None else inner.reshape(0, *inner.shape)
    dtype = layout.number_dtype(member_type)
    return None if dtype is None else np.empty(0, dtype)


def _as_tensors(flat: Any, tensor_type: Any) -> Any:
    """A view of the rows of `flat` with the shape, and the order of axes, of a `fixed_shape_tensor` type."""
    axes = tensor_type.permutation or range(len(tensor_type.shape))
    return flat.reshape(len(flat), *tensor_type.shape).transpose(0, *(axis + 1 for axis in axes))


def _has_distinct_names(struct_type: Any) -> bool:
    return 0 < len({field.name for field in struct_type}) == struct_type.num_fields
