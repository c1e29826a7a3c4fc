"""Copies of elements, so that editing one downstream never reaches what a cache stores."""

import copy
import gc
from typing import Any

import numpy as np

from asyncpipe._codec.codec import EncodeError
from asyncpipe._elements.structure import is_tensor
from asyncpipe._util import recycling

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, *np.sctypeDict.values()} - {np.void})


def duplicate(run: list[Any]) -> list[Any]:
    """A deep copy of each element. Raises `EncodeError` if one has none."""
    try:
        return _each(run)
    except RecursionError:  # `deepcopy` is slow, but knows about cycles
        return [_deep(element) for element in run]


def _each(items: Any) -> list[Any]:
    kinds = set(map(type, items))
    if kinds <= _IMMUTABLE:
        return list(items)
    if len(kinds) == 1 and kinds < {dict, list, tuple} and set(map(type, gc.get_referents(*items))) <= _IMMUTABLE:
        cls: Any = kinds.pop()
        return list(items if cls is tuple else map(cls.copy, items))
    return [_one(item) for item in items]


def _one(value: Any) -> Any:
    cls = type(value)
    if cls in _IMMUTABLE:
        return value
    if cls in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        if value.nbytes < recycling.MIN_BYTES or not value.flags.c_contiguous:
            return np.array(value)
        array = recycling.empty(value.shape, value.dtype)
        array[...] = value
        return array
    if cls is dict:
        return {key: _one(item) for key, item in value.items()}
    if cls is list or cls is tuple:
        return cls(_each(value))
    if is_tensor(value):  # `deepcopy` would copy the whole tensor that a row belongs to
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, tuple) and hasattr(cls, "_make") and not hasattr(value, "__dict__"):
        return tuple.__new__(cls, _each(value))
    return _deep(value)


def _deep(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise EncodeError(
            f"cannot store a value of type {type(value).__qualname__}, because it cannot be copied ({error}); "
            "convert it to plain values or arrays before the cache"
        ) from error
