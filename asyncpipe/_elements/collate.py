"""The default way to make one batch of many elements."""

import functools
import struct
import sys
from collections.abc import Callable, Mapping
from itertools import starmap
from operator import itemgetter
from typing import Any

import numpy as np

from asyncpipe._elements.shared_rows import assembled
from asyncpipe._elements.structure import describe, fields_of, is_tensor, rebuilt
from asyncpipe._util import recycling

Path = tuple[Any, ...]
_NUMBERS = (bool, int, float, complex, np.number, np.bool_, np.datetime64, np.void)
_LONG_ROW = 1024  # bytes
_REMEDY = "make them equal in a map, or use padded_batch"


def collate(elements: list[Any], leaf: Callable[[list[Any], Path], Any] | None = None, path: Path = ()) -> Any:
    """Batch structures field by field, and hand each column of leaves to `leaf` (by default, `stack`)."""
    first = elements[0]
    fields = None if type(first) in (int, float, str, bytes, np.ndarray) else fields_of(first)
    if fields is None:
        return (leaf or stack)(elements, path)
    keys = list(fields)
    columns = _columns(elements, fields, path)
    batches = [collate(column, leaf, (*path, key)) for key, column in zip(keys, columns, strict=True)]
    return rebuilt(first, keys, batches)


def stacked_arrays(elements: list[Any]) -> list[Any]:
    """The arrays in `elements` that `collate` is sure to copy. One in a list, say, may be handed on as it is."""
    if set(map(type, elements)) == {np.ndarray}:
        return elements
    if (fields := fields_of(elements[0])) is None:
        return []
    try:
        columns = _columns(elements, fields, ())
    except ValueError:
        return []
    return [array for column in columns for array in stacked_arrays(column)]


def _columns_of_alike(elements: list[Any], keys: list[Any]) -> list[list[Any]] | None:
    """The usual case, plain dicts or tuples with the same fields, in loops that run in C."""
    if set(map(type, elements)) not in ({dict}, {tuple}) or set(map(len, elements)) != {len(keys)}:
        return None
    try:
        return [list(map(itemgetter(key), elements)) for key in keys]
    except KeyError:
        return None


def _columns(elements: list[Any], fields: Mapping[Any, Any], path: Path) -> list[list[Any]]:
    if columns := _columns_of_alike(elements, list(fields)):
        return columns
    rows: list[Mapping[Any, Any]] = []
    for index, element in enumerate(elements):
        row = element if type(element) is dict else fields_of(element)
        if row is None or row.keys() != fields.keys():
            found = f"the fields {list(row)}" if row is not None else f"the type {type(element).__name__}"
            raise ValueError(
                f"{describe(path)} has the fields {list(fields)} in element 0 and {found} in element {index}; "
                "make them equal in a map, or pass collate=list"
            )
        rows.append(row)
    return [[row[key] for row in rows] for key in fields]


def stack(column: list[Any], path: Path = ()) -> Any:
    """An array or a tensor if all are numeric, else a list."""
    if type(column[0]) in (str, bytes):
        return list(column)
    if type(column[0]) is int:
        batch = np.empty(len(column), np.int64)
        try:  # several times faster than NumPy, and it refuses what does not fit instead of truncating it
            _int64s(len(column)).pack_into(batch.data, 0, *column)
        except (struct.error, TypeError):
            pass
        else:
            return batch
    if type(column[0]) is np.ndarray and (ready := assembled(column)) is not None:
        return ready
    kinds = set(map(type, column))
    if kinds == {float}:
        return np.fromiter(column, np.float64, len(column))
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return _exact(column)
    arrays = [as_array(value, path, index) for index, value in enumerate(column)]
    if any(array is None for array in arrays):
        _refuse_gaps(column, arrays, path)
        return list(column)
    return _stack_arrays(arrays, path)


def stack_atoms(columns: list[list[Any]]) -> list[Any] | None:
    """`stack` for each of several lists, which it takes over, if they are of text, or of equally many integers."""
    kinds = {type(column[0]) for column in columns}
    if kinds <= {str, bytes}:
        return columns
    if kinds != {int}:
        return None
    try:
        data = b"".join(starmap(_int64s(len(columns[0])).pack, columns))
    except (struct.error, TypeError):
        return None
    return list(map(np.ndarray.copy, np.frombuffer(data, np.int64).reshape(len(columns), -1)))


@functools.lru_cache(maxsize=16)
def _int64s(count: int) -> struct.Struct:
    return struct.Struct(f"{count}q")


def as_array(value: Any, path: Path, index: int) -> Any:
    """`value` as an array or a tensor, or None if it is not numeric."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return value
    innermost = value
    while isinstance(innermost, list) and innermost:
        innermost = innermost[0]
    if not isinstance(innermost, (*_NUMBERS, list)):
        return None
    try:
        array = _exact(value)
    except ValueError:
        raise ValueError(f"{describe(path)} is a ragged list in element {index}; {_REMEDY}") from None
    if array.dtype == object:
        members = array.ravel().tolist()
        if any(member is None for member in members):
            raise ValueError(f"{describe(path)} has None among its numbers in element {index}; replace it in a map")
        return array if all(isinstance(member, _NUMBERS) for member in members) else None
    return None if array.dtype.kind in "US" else array


def _exact(numbers: Any) -> Any:
    array = np.array(numbers)
    if array.dtype == np.float64 and array.size and abs(array).max() >= 2.0**53:
        # NumPy rounds integers to floats when no one integer type holds them all.
        members = np.array(numbers, object)
        if all(isinstance(member, (int, np.integer)) for member in members.flat):
            return members
    return array


def _refuse_gaps(column: list[Any], arrays: list[Any], path: Path) -> None:
    gaps = [index for index, value in enumerate(column) if value is None]
    if gaps and len(gaps) < len(column) and len(gaps) == sum(array is None for array in arrays):
        raise ValueError(
            f"{describe(path)} is None in element {gaps[0]} and numeric in others, and neither batch nor padded_batch "
            "can stack that; replace or filter the None, or pass collate=list"
        )


def _stack_arrays(arrays: list[Any], path: Path) -> Any:
    first = arrays[0]
    for index, array in enumerate(arrays):
        if array.shape != first.shape:
            raise ValueError(
                f"{describe(path)} has shape {tuple(first.shape)} in element 0 and {tuple(array.shape)} "
                f"in element {index}; {_REMEDY}"
            )
    if not (plain := all(type(array) is np.ndarray for array in arrays)):
        if any(map(is_tensor, arrays)):
            torch = sys.modules["torch"]
            return torch.stack([array if is_tensor(array) else torch.tensor(array) for array in arrays])
        if any(hasattr(array, "mask") for array in arrays):
            return np.ma.stack(arrays)
    dtypes = {array.dtype for array in arrays}
    if plain and len(dtypes) == 1 and first.nbytes >= _LONG_ROW and first.dtype.kind in "biufc":
        batch = recycling.empty((len(arrays), *first.shape), first.dtype)
        np.concatenate(arrays, out=batch.reshape(-1, *first.shape[1:]))
        return batch
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("biufcO"):
        raise ValueError(f"{describe(path)} mixes the dtypes {sorted(map(str, dtypes))}; convert them in a map")
    if kinds == {"i", "u"} and np.result_type(*dtypes).kind == "f":
        return _exact([array.tolist() for array in arrays])
    return np.stack(arrays) if "O" in kinds else np.array(arrays)
