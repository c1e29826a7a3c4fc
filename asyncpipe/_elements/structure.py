"""Structures (dicts, tuples, named tuples and dataclasses), taken apart field by field and put together again.

Anything else is a *leaf*. A list is a leaf too, because it usually holds a sequence of values and not a set of fields.
"""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

FieldPath = tuple[Any, ...]  # The keys, names and indices that lead from an element to one of its fields.


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """A structure's fields by key, name or index. None for a leaf."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild_like(template: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    """A structure of the same class as `template`, with other values. Any mapping becomes a plain dict."""
    if isinstance(template, Mapping):
        return dict(zip(keys, values, strict=True))
    if isinstance(template, tuple):
        return tuple.__new__(type(template), values) if hasattr(template, "_fields") else tuple(values)
    # The constructor is bypassed, because a `__post_init__` expects one element's values and these may be a batch's.
    instance = object.__new__(type(template))
    for key, value in zip(keys, values, strict=True):
        object.__setattr__(instance, key, value)
    return instance


def describe_field(path: FieldPath) -> str:
    """A field as messages name it."""
    return f'field "{".".join(map(str, path))}"' if path else "the value"


def is_tensor(value: Any) -> bool:
    """Whether `value` is a torch tensor. This never imports torch: if a tensor exists, torch is already imported."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def is_jax_array(value: Any) -> bool:
    """Whether `value` is a JAX array that NumPy can read. That leaves out random keys, and arrays on several hosts."""
    array_class: Any = getattr(sys.modules.get("jax"), "Array", ())
    if not isinstance(value, array_class):
        return False
    return isinstance(value.dtype, np.dtype) and bool(getattr(value, "is_fully_addressable", False))


class Rows:
    """A view by rows of a column (an array or a list), or of a structure of columns, such as a batch.

    Every column has `count` rows, or the constructor raises. It copies no data and does not change once it is made, so
    any thread may use it.

    >>> Rows({"x": [1, 2, 3], "y": ["a", "b", "c"]}).at([2, 0])
    [{'x': 3, 'y': 'c'}, {'x': 1, 'y': 'a'}]
    """

    def __init__(self, value: Any, path: FieldPath = ()) -> None:
        self._path = path
        self._value = value
        self._keys: list[Any] = []
        self._fields: list[Rows] = []  # It is empty if `value` is a single column.
        fields = fields_of(value)
        if fields is None:
            self._value = _checked_column(value, path)
            self.count: int = len(self._value)
            return
        if not fields:
            raise ValueError(f"{describe_field(path)} has no rows: it is an empty {type(value).__name__}")
        self._keys = list(fields)
        self._fields = [Rows(field, (*path, key)) for key, field in fields.items()]
        first = self._fields[0]
        self.count = first.count
        for other in self._fields:
            if other.count != self.count:
                raise ValueError(
                    f"{describe_field(first._path)} has {self.count} rows and {describe_field(other._path)} has "
                    f"{other.count}; all must have one length"
                )

    def columns(self) -> list[Any]:
        """All the columns, however deeply they are nested."""
        if not self._fields:
            return [self._value]
        return [column for field in self._fields for column in field.columns()]

    def structure(self) -> Any:
        """The columns in their structure, as they were when this view was made."""
        if not self._fields:
            return self._value
        return rebuild_like(self._value, self._keys, [field.structure() for field in self._fields])

    def at(self, positions: Sequence[int]) -> list[Any]:
        """The rows at `positions`, each with the structure of the whole."""
        value = self._value
        if self._fields:
            rows = zip(*[field.at(positions) for field in self._fields], strict=True)
            if type(value) is tuple:
                return list(rows)
            return [rebuild_like(value, self._keys, row) for row in rows]
        if isinstance(positions, range) and isinstance(value, (list, np.ndarray)):
            return list(value[positions.start : positions.stop : positions.step])
        return [value[position] for position in positions]


def _checked_column(value: Any, path: FieldPath) -> Any:
    """`value` as something that can be indexed by position. Raises `TypeError` for a scalar or a string."""
    if hasattr(value, "iloc"):  # A pandas object would be indexed by label.
        value = _from_pandas(value)
    if hasattr(type(value), "to_pydict"):  # An Arrow table's length counts its rows, but its items are its columns.
        raise TypeError(
            f"{describe_field(path)} is a {type(value).__name__}, whose items are columns; pass its to_pydict()"
        )
    is_sequence = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    if not is_sequence or isinstance(value, (str, bytes, np.generic)) or getattr(value, "ndim", 1) == 0:
        raise TypeError(f"{describe_field(path)} has no rows: it is {type(value).__name__}, not an array or a list")
    return value


def _from_pandas(value: Any) -> Any:
    """A Series or a frame as an array. Integers become floats there if they are beside floats or missing values."""
    array = np.asarray(value)
    if array.dtype.kind == "f":
        exact = 2 ** (np.finfo(array.dtype).nmant + 1)
        for name, column in value.items() if array.ndim == 2 else [(value.name, value)]:
            if column.dtype.kind in "iu" and ((column > exact) | (column < -exact)).any():
                raise ValueError(
                    f"the column {name!r} has integers that would be rounded to floats; pass a frame as dict(frame), "
                    "and give a column with missing values astype(object)"
                )
    return array
