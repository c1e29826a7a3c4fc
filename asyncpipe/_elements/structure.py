"""Dicts, tuples, named tuples and dataclasses, taken apart field by field and put together again."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """A structure's fields by key, name or index. None for a leaf; lists are leaves."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuilt(model: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    """A structure of `model`'s kind with other values."""
    if isinstance(model, Mapping):
        return dict(zip(keys, values, strict=True))
    if isinstance(model, tuple):
        return tuple.__new__(type(model), values) if hasattr(model, "_fields") else tuple(values)
    instance = object.__new__(type(model))  # its __post_init__ expects one element, not a batch
    for key, value in zip(keys, values, strict=True):
        object.__setattr__(instance, key, value)
    return instance


def describe(path: tuple[Any, ...]) -> str:
    """A field as messages name it."""
    return f'field "{".".join(map(str, path))}"' if path else "the value"


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


class Rows:
    """The rows of an array, a list, or a structure of those. Raises unless all have one length."""

    def __init__(self, value: Any, path: tuple[Any, ...] = ()) -> None:
        self._path = path
        self._columns: list[Rows] | None = None
        fields = fields_of(value)
        if fields is None:
            self._value = value = np.asarray(value) if hasattr(value, "iloc") else value  # pandas indexes by label
            indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
            if not indexable or isinstance(value, (str, bytes, np.generic)) or getattr(value, "ndim", 1) == 0:
                raise TypeError(f"{describe(path)} has no rows: it is {type(value).__name__}, not an array or a list")
            self.count = len(value)
            return
        if not fields:
            raise ValueError(f"{describe(path)} has no rows: it is an empty {type(value).__name__}")
        self._value, self._keys = value, list(fields)
        self._columns = first, *others = [Rows(field, (*path, key)) for key, field in fields.items()]
        self.count = first.count
        for other in others:
            if other.count != self.count:
                raise ValueError(
                    f"{describe(first._path)} has {self.count} rows and {describe(other._path)} has {other.count}; "
                    "all must have one length"
                )

    def columns(self) -> list[Any]:
        return [self._value] if self._columns is None else [leaf for part in self._columns for leaf in part.columns()]

    def mapped(self, fn: Callable[[Any, tuple[Any, ...]], Any]) -> Any:
        """The structure, with `fn(column, path)` in the place of each column."""
        if self._columns is None:
            return fn(self._value, self._path)
        return rebuilt(self._value, self._keys, [part.mapped(fn) for part in self._columns])

    def at(self, positions: Sequence[int]) -> list[Any]:
        if self._columns is not None:
            rows = zip(*[column.at(positions) for column in self._columns], strict=True)
            if type(self._value) is tuple:
                return list(rows)
            return [rebuilt(self._value, self._keys, row) for row in rows]
        value = self._value
        if isinstance(positions, range) and isinstance(value, (list, np.ndarray)):
            return list(value[positions.start : positions.stop : positions.step])
        return [value[position] for position in positions]
