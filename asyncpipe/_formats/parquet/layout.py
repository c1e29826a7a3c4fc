"""The parts and the sizes of Arrow arrays, which may be nested, and may be slices of larger ones.

Buffers are read directly, because pyarrow's own functions for this copy more, differ between its versions, or import
modules that delay the first row.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

# The Arrow types of numbers and bools, by their `id`. Looking up the type itself would be far slower.
_DTYPE_CODES = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"
_DTYPES: dict[int, np.dtype[Any]] = {pa.from_numpy_dtype(np.dtype(code)).id: np.dtype(code) for code in _DTYPE_CODES}
# A map is a list of structs.
LIST_ARRAYS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


def number_dtype(arrow_type: Any) -> np.dtype[Any] | None:
    """The dtype for a type of numbers or bools, and None for any other."""
    return _DTYPES.get(arrow_type.id)


def numbers(array: Any, dtype: np.dtype[Any]) -> Any:
    """An array of numbers or bools as a NumPy array, which may be a read-only view. A null has an arbitrary value."""
    if not len(array):
        return np.empty(0, dtype)
    data = array.buffers()[1]
    if dtype.kind == "b":
        return _bits(data, array.offset, len(array))
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def null_positions(array: Any) -> list[int]:
    """It must not be an array of the type `null`, which has no bitmap."""
    if not array.null_count:
        return []
    positions: list[int] = np.flatnonzero(~_bits(array.buffers()[0], array.offset, len(array))).tolist()
    return positions


def list_members(array: Any) -> tuple[Any, Any]:
    """For one of `LIST_ARRAYS`: the members of all its lists, and the offsets in those at which lists begin and end."""
    if isinstance(array, pa.FixedSizeListArray):
        offsets = np.arange(array.offset, array.offset + len(array) + 1) * array.type.list_size
    else:
        offsets = _offsets(array, is_large=isinstance(array, pa.LargeListArray))
    first = int(offsets[0])
    return array.values.slice(first, int(offsets[-1]) - first), offsets - first


def nested_arrays(array: Any) -> Iterator[Any]:
    """The array, and all the arrays inside it, each cut to what it uses. Dictionaries are not entered."""
    yield array
    if isinstance(array, pa.ExtensionArray):
        children = [array.storage]
    elif isinstance(array, LIST_ARRAYS):
        children = [list_members(array)[0]]
    elif isinstance(array, pa.StructArray):
        children = list(map(array.field, range(array.type.num_fields)))
    elif isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        children = [array.flatten()]
    else:
        return
    for child in children:
        yield from nested_arrays(child)


def has_dictionary(arrow_type: Any) -> bool:
    if isinstance(arrow_type, pa.BaseExtensionType):
        return has_dictionary(arrow_type.storage_type)
    members = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
    return pa.types.is_dictionary(arrow_type) or any(map(has_dictionary, members))


def dictionary_arrays(batch: Any) -> list[Any]:
    """Those of a record batch, at any depth. Each has the whole dictionary of its row group."""
    return [
        array for column in batch.columns for array in nested_arrays(column) if isinstance(array, pa.DictionaryArray)
    ]


def valid_indices(array: Any) -> Any:
    """The indices of a dictionary array, without the nulls."""
    indices = array.indices
    dtype = number_dtype(indices.type)
    assert dtype is not None
    return np.delete(numbers(indices, dtype), null_positions(indices))


def decoded_bytes(array: Any) -> int:
    """The total length of the values in a dictionary array. Parquet gives such arrays only for text and bytes."""
    dictionary = array.dictionary
    offsets = _offsets(dictionary, is_large=isinstance(dictionary, pa.LargeStringArray | pa.LargeBinaryArray))
    indices = valid_indices(array)
    return int((offsets[1:][indices] - offsets[indices]).sum(dtype=np.int64))


def _offsets(array: Any, *, is_large: bool) -> Any:
    dtype = np.dtype(np.int64 if is_large else np.int32)
    if not len(array):
        return np.zeros(1, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)


def _bits(buffer: Any, offset: int, count: int) -> Any:
    first_byte, first_bit = divmod(offset, 8)
    data = np.frombuffer(buffer, np.uint8, offset=first_byte)
    return np.unpackbits(data, count=first_bit + count, bitorder="little")[first_bit:].view(bool)
