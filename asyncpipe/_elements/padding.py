"""One batch from elements of unequal shapes, by padding each field at the end of every dimension.

The batch's dtype is widened if it cannot hold the padding value, so that neither the data nor the padding is altered.
"""

import copy
import functools
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from asyncpipe._elements.collate import NUMERIC_KINDS, PADDING_HINT, as_array, checked_kinds, collate, stack
from asyncpipe._elements.structure import FieldPath, describe_field, fields_of, is_tensor


def checked_shapes(shapes: Any) -> Any:
    """Check the argument `padded_shapes`, and return a copy that the caller's later edits cannot change."""
    for size in _leaves(shapes):
        if size is not None and (isinstance(size, bool) or not isinstance(size, numbers.Integral)):
            raise TypeError(
                f"padded_shapes must be made of integers and None, not {type(size).__name__} ({size!r:.60})"
            )
        if size is not None and size < -1:
            raise ValueError(f"padded_shapes must not hold {size}; None or -1 stands for the longest in the batch")
    return copy.deepcopy(shapes)


def checked_values(values: Any) -> Any:
    """Check the argument `padding_values`, and return a copy that the caller's later edits cannot change."""
    for value in _leaves(values):
        if not (value is None or isinstance(value, (str, bytes, np.generic)) or is_number(value)):
            raise TypeError(
                f"padding_values must be a number or a string, or one for each field, not {type(value).__name__}"
            )
    return copy.deepcopy(values)


def checked_numbers(name: str, value: Any) -> Any:
    """Check an argument that is one number, or a mapping to numbers, of which it returns a copy."""
    for number in value.values() if isinstance(value, Mapping) else [value]:
        if not is_number(number):
            raise TypeError(f"{name} must be a number, or a dict of numbers, not {type(number).__name__}")
    return dict(value) if isinstance(value, Mapping) else value


def is_number(value: Any) -> bool:
    """Whether `value` is one Python or NumPy number. An array with no dimensions counts."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.ndim == 0 and value.dtype.kind in NUMERIC_KINDS
    return isinstance(value, (int, float, complex))


def _leaves(value: Any) -> Iterator[Any]:
    """The single values in an argument. Unlike in an element, a list here is a structure."""
    fields = dict(enumerate(value)) if isinstance(value, list) else fields_of(value)
    if fields is None:
        yield value
    else:
        for field in fields.values():
            yield from _leaves(field)


def collate_padded(elements: list[Any], shapes: Any, values: Any) -> Any:
    """Like `collate`. `shapes` and `values` follow the elements' structure, and may leave out fields of a dict.

    >>> collate_padded([[1, 2, 3], [4]], shapes=None, values=-1).tolist()
    [[1, 2, 3], [4, -1, -1]]
    """
    shape_of = dict(_settings_by_field("padded_shapes", shapes, elements[0], ()))
    value_of = dict(_settings_by_field("padding_values", values, elements[0], ()))
    return collate(elements, lambda column, path: _pad_column(column, path, shape_of[path], value_of[path]))


def _settings_by_field(name: str, setting: Any, element: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    """Each leaf's path with its part of the argument `name`. A setting that is not a structure applies to all below."""
    fields = fields_of(element)
    if fields is None:
        yield path, setting
        return
    given = fields_of(setting)
    if type(setting) in (tuple, list) and isinstance(element, tuple) and len(setting) == len(fields):
        given = dict(zip(fields, setting, strict=True))
    elif type(setting) in (tuple, list) or (given is not None and not given.keys() <= fields.keys()):
        raise ValueError(f"{name} is {setting!r:.100} for {describe_field(path)}, which has the fields {list(fields)}")
    for key, field in fields.items():
        yield from _settings_by_field(name, setting if given is None else given.get(key), field, (*path, key))


def _pad_column(column: list[Any], path: FieldPath, shape: Any, value: Any) -> Any:
    """One field's batch. `shape` and `value` are its settings, or None for the defaults."""
    if isinstance(value, (list, tuple)) or fields_of(value) is not None:
        raise ValueError(f"padding_values must be one value for {describe_field(path)}, not {value!r:.100}")
    try:
        arrays = [as_array(member, path, index) for index, member in enumerate(column)]
    except ValueError as error:
        raise ValueError(str(error).removesuffix(PADDING_HINT)) from None
    is_numeric = all(array is not None for array in arrays)
    may_be_words = all(type(member) is list for member in column) and not (is_numeric and any(column))
    if may_be_words and isinstance(value, (str, bytes)):  # Lists of words stay lists.
        (length,) = _padded_shape([(len(member),) for member in column], shape, path)
        return [member + [value] * (length - len(member)) for member in column]
    if not is_numeric:
        return stack(column, path)

    # An empty list says nothing about its rank or its dtype, so it takes those of the other members.
    typed = [array for member, array in zip(column, arrays, strict=True) if type(member) is not list or member]
    rank = max(array.ndim for array in arrays)
    if not typed and isinstance(shape, (list, tuple)):
        rank = max(len(shape), 1)
    shapes = [
        (0,) * rank if type(member) is list and not member else tuple(array.shape)
        for member, array in zip(column, arrays, strict=True)
    ]
    target = _padded_shape(shapes, shape, path)
    if not target:  # Scalars need no padding.
        return stack(column, path)

    # An empty array often has a default dtype that nobody chose, so it counts only if all are empty.
    nonempty = [array for array in typed if 0 not in array.shape]
    batch = full_of_padding((len(column), *target), nonempty or typed, value, path)
    convert = sys.modules["torch"].as_tensor if is_tensor(batch) else None
    for index, (array, array_shape) in enumerate(zip(arrays, shapes, strict=True)):
        if 0 not in array_shape:
            batch[(index, *map(slice, array_shape))] = convert(array) if convert else array
    return batch


def _padded_shape(shapes: list[tuple[int, ...]], wanted: Any, path: FieldPath) -> list[int]:
    """The shape to pad each member to: `wanted`, with the longest size wherever that has None or -1."""
    rank = len(shapes[0])
    for index, shape in enumerate(shapes):
        if len(shape) != rank:
            raise ValueError(
                f"{describe_field(path)} has shape {shapes[0]} in element 0 and {shape} in element {index}; "
                "padding cannot add a dimension, so reshape them in a map"
            )
    longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    if wanted is None:
        return longest
    sizes = list(wanted) if isinstance(wanted, (list, tuple)) else [wanted]
    if len(sizes) != rank or not all(size is None or isinstance(size, numbers.Integral) for size in sizes):
        raise ValueError(
            f"{describe_field(path)} has shape {shapes[0]}, so padded_shapes must give it {rank} sizes, "
            f"not {wanted!r:.100}"
        )
    target = [needed if size in (None, -1) else int(size) for size, needed in zip(sizes, longest, strict=True)]
    if any(needed > size for needed, size in zip(longest, target, strict=True)):
        index = next(index for index, shape in enumerate(shapes) if any(map(int.__gt__, shape, target)))
        raise ValueError(
            f"{describe_field(path)} has shape {shapes[index]} in element {index}, which exceeds {tuple(sizes)} "
            "from padded_shapes; cut it in a map, or allow more"
        )
    return target


def full_of_padding(shape: Sequence[int], arrays: list[Any], value: Any, path: FieldPath = ()) -> Any:
    """An array or a tensor full of `value` (by default 0), whose dtype holds both that and all of `arrays`."""
    if value is None:
        value = 0
    elif is_number(value) and hasattr(value, "item"):
        value = value.item()  # Only the number should decide the batch's dtype, and not the NumPy type that it came in.
    if any(map(is_tensor, arrays)):
        return _full_tensor(shape, arrays, value, path)
    dtypes = {array.dtype for array in arrays} or {np.asarray(value).dtype}
    kinds = checked_kinds(dtypes, path)
    dtype = np.result_type(*dtypes)
    if dtype.kind in "US":  # Text has a fixed width, which must fit the padding too.
        value = "" if value == 0 else value
        dtype = np.result_type(dtype, np.asarray(value, dtype.kind))
    elif dtype.kind in NUMERIC_KINDS:
        dtype = _dtype_holding(dtype, value, path)
        if dtype.kind == "f" and kinds <= set("biu") and isinstance(value, int):
            dtype = np.dtype(object)  # No integer dtype holds them all, and floats would round them.
    batch = np.full(shape, value, dtype)
    return np.ma.array(batch) if any(hasattr(array, "mask") for array in arrays) else batch


def _dtype_holding(dtype: Any, value: Any, path: FieldPath) -> Any:
    """The numeric `dtype` if it can hold `value`, and otherwise a wider one."""
    if not is_number(value):
        raise ValueError(
            f"{describe_field(path)} is numeric, and padding_values has {value!r:.60} for it; give a number"
        )
    if value == 0:
        return dtype
    if dtype.kind in "biu" and isinstance(value, (int, float)) and value % 1 == 0:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return dtype if low <= value <= high else np.result_type(dtype, np.min_scalar_type(int(value)))
    if dtype.kind in "fc" and not isinstance(value, complex):
        overflows = float(np.finfo(dtype).max) < abs(value) < np.inf  # Infinity and NaN fit every float.
        if not overflows:
            return dtype
    return np.result_type(dtype, np.asarray(value).dtype)


def _full_tensor(shape: Sequence[int], arrays: list[Any], value: Any, path: FieldPath) -> Any:
    torch = sys.modules["torch"]
    dtype = functools.reduce(torch.promote_types, {torch.as_tensor(array).dtype for array in arrays})
    # NumPy lacks some of torch's floats, such as bfloat16, so float32 is used for them all.
    numpy_dtype = np.dtype(np.float32) if dtype.is_floating_point else torch.empty(0, dtype=dtype).numpy().dtype
    wider = _dtype_holding(numpy_dtype, value, path)
    if wider != numpy_dtype:
        if wider.kind == "u":  # torch can do little with its unsigned dtypes of over 8 bits.
            wider = np.dtype(np.int64)
        dtype = torch.from_numpy(np.empty(0, wider)).dtype
    return next(filter(is_tensor, arrays)).new_full(shape, value, dtype=dtype)
