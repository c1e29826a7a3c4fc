"""One batch from elements of unequal shapes."""

import copy
import functools
import numbers
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from asyncpipe._elements.collate import Path, as_array, collate, stack
from asyncpipe._elements.structure import describe, fields_of, is_tensor


def checked_shapes(shapes: Any) -> Any:
    for size in _leaves(shapes):
        if size is not None and (isinstance(size, bool) or not isinstance(size, numbers.Integral)):
            raise TypeError(
                f"padded_shapes must be made of integers and None, not {type(size).__name__} ({size!r:.60})"
            )
        if size is not None and size < -1:
            raise ValueError(f"padded_shapes must not hold {size}; None or -1 stands for the longest in the batch")
    return copy.deepcopy(shapes)


def checked_values(values: Any) -> Any:
    for value in _leaves(values):
        if not (value is None or isinstance(value, (str, bytes, np.generic)) or is_number(value)):
            raise TypeError(
                f"padding_values must be a number or a string, or one for each field, not {type(value).__name__}"
            )
    return copy.deepcopy(values)


def is_number(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.ndim == 0 and value.dtype.kind in "biufc"
    return isinstance(value, (int, float, complex))


def _leaves(value: Any) -> Iterator[Any]:
    fields = dict(enumerate(value)) if isinstance(value, list) else fields_of(value)
    if fields is None:
        yield value
    else:
        for field in fields.values():
            yield from _leaves(field)


def padded(elements: list[Any], shapes: Any, values: Any) -> Any:
    """Like `collate`. `shapes` and `values` follow the elements' structure, and may leave out fields of a dict."""
    shape_of = dict(_by_field("padded_shapes", shapes, elements[0], ()))
    value_of = dict(_by_field("padding_values", values, elements[0], ()))
    return collate(elements, lambda column, path: _pad(column, path, shape_of[path], value_of[path]))


def _by_field(name: str, setting: Any, element: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    fields = fields_of(element)
    if fields is None:
        yield path, setting
        return
    given = fields_of(setting)
    if type(setting) in (tuple, list) and isinstance(element, tuple) and len(setting) == len(fields):
        given = dict(zip(fields, setting, strict=True))
    elif type(setting) in (tuple, list) or (given is not None and not given.keys() <= fields.keys()):
        raise ValueError(f"{name} is {setting!r:.100} for {describe(path)}, which has the fields {list(fields)}")
    for key, field in fields.items():
        yield from _by_field(name, setting if given is None else given.get(key), field, (*path, key))


def _pad(column: list[Any], path: Path, shape: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple)) or fields_of(value) is not None:
        raise ValueError(f"padding_values must be one value for {describe(path)}, not {value!r:.100}")
    try:
        arrays = [as_array(member, path, index) for index, member in enumerate(column)]
    except ValueError as error:
        raise ValueError(str(error).removesuffix(", or use padded_batch")) from None
    if all(type(member) is list for member in column):
        words = any(array is None for array in arrays) or not any(column)
        if words and isinstance(value, (str, bytes)):
            (length,) = _target([(len(member),) for member in column], shape, path)
            return [member + [value] * (length - len(member)) for member in column]
    if any(array is None for array in arrays):
        return stack(column, path)
    rank = max(array.ndim for array in arrays)
    # An empty list says nothing about its rank or its dtype.
    typed = [array for member, array in zip(column, arrays, strict=True) if type(member) is not list or member]
    rank = rank if typed or not isinstance(shape, (list, tuple)) else max(len(shape), 1)
    shapes = [
        (0,) * rank if type(member) is list and not member else tuple(array.shape)
        for member, array in zip(column, arrays, strict=True)
    ]
    target = _target(shapes, shape, path)
    if not target:
        return stack(column, path)
    batch = filled((len(column), *target), [array for array in typed if 0 not in array.shape] or typed, value, path)
    convert = sys.modules["torch"].as_tensor if is_tensor(batch) else None
    for index, (array, own) in enumerate(zip(arrays, shapes, strict=True)):
        if 0 not in own:
            batch[(index, *map(slice, own))] = convert(array) if convert else array
    return batch


def _target(shapes: list[tuple[int, ...]], wanted: Any, path: Path) -> list[int]:
    rank = len(shapes[0])
    for index, shape in enumerate(shapes):
        if len(shape) != rank:
            raise ValueError(
                f"{describe(path)} has shape {shapes[0]} in element 0 and {shape} in element {index}; "
                "padding cannot add a dimension, so reshape them in a map"
            )
    longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    if wanted is None:
        return longest
    sizes = list(wanted) if isinstance(wanted, (list, tuple)) else [wanted]
    if len(sizes) != rank or not all(size is None or isinstance(size, numbers.Integral) for size in sizes):
        raise ValueError(
            f"{describe(path)} has shape {shapes[0]}, so padded_shapes must give it {rank} sizes, not {wanted!r:.100}"
        )
    target = [most if size in (None, -1) else int(size) for size, most in zip(sizes, longest, strict=True)]
    if any(most > size for most, size in zip(longest, target, strict=True)):
        index = next(index for index, shape in enumerate(shapes) if any(map(int.__gt__, shape, target)))
        raise ValueError(
            f"{describe(path)} has shape {shapes[index]} in element {index}, which exceeds {tuple(sizes)} from "
            "padded_shapes; cut it in a map, or allow more"
        )
    return target


def filled(shape: Sequence[int], arrays: list[Any], value: Any, path: Path = ()) -> Any:
    """An array or a tensor full of `value`, whose dtype holds both that and all of `arrays` without loss."""
    value = 0 if value is None else value.item() if is_number(value) and hasattr(value, "item") else value
    if any(map(is_tensor, arrays)):
        return _filled_tensor(shape, arrays, value, path)
    dtypes = {array.dtype for array in arrays} or {np.asarray(value).dtype}
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("biufcO"):
        raise ValueError(f"{describe(path)} mixes the dtypes {sorted(map(str, dtypes))}; convert them in a map")
    dtype = np.result_type(*dtypes)
    if dtype.kind in "US":
        value = "" if value == 0 else value
        dtype = np.result_type(dtype, np.asarray(value, dtype.kind))
    elif dtype.kind in "biufc":
        dtype = _widened(dtype, value, path)
        if dtype.kind == "f" and kinds <= set("biu") and isinstance(value, int):  # no integer type holds them all
            dtype = np.dtype(object)
    batch = np.full(shape, value, dtype)
    return np.ma.array(batch) if any(hasattr(array, "mask") for array in arrays) else batch


def _widened(dtype: Any, value: Any, path: Path) -> Any:
    if not is_number(value):
        raise ValueError(f"{describe(path)} is numeric, and padding_values has {value!r:.60} for it; give a number")
    if value == 0:
        return dtype
    if dtype.kind in "biu" and isinstance(value, (int, float)) and value % 1 == 0:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return dtype if low <= value <= high else np.result_type(dtype, np.min_scalar_type(int(value)))
    if dtype.kind in "fc" and not isinstance(value, complex) and not float(np.finfo(dtype).max) < abs(value) < np.inf:
        return dtype
    return np.result_type(dtype, np.asarray(value).dtype)


def _filled_tensor(shape: Sequence[int], arrays: list[Any], value: Any, path: Path) -> Any:
    torch = sys.modules["torch"]
    dtype = functools.reduce(torch.promote_types, {torch.as_tensor(array).dtype for array in arrays})
    plain = np.dtype(np.float32) if dtype.is_floating_point else torch.empty(0, dtype=dtype).numpy().dtype
    if (wider := _widened(plain, value, path)) != plain:
        dtype = torch.from_numpy(np.empty(0, np.int64 if wider.kind == "u" else wider)).dtype
    return next(filter(is_tensor, arrays)).new_full(shape, value, dtype=dtype)
