"""A quick estimate of an element's payload in bytes."""

from itertools import islice
from typing import Any

import numpy as np

_SCALARS = frozenset({int, float, bool, complex, type(None)})
_OF_FIXED_SIZE = _SCALARS | {str, bytes, np.ndarray}
_SAMPLE = 16
_DEPTH = 6


def size_of(value: Any, depth: int = _DEPTH) -> int:
    """Long containers are judged by their first few members, so the cost is bounded."""
    kind = type(value)
    if kind in _SCALARS or not depth:
        return 8
    if kind is np.ndarray:
        return int(value.nbytes)
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    if isinstance(value, dict):
        value = value.values()
    elif isinstance(value, (list, tuple, set, frozenset)):
        if type(value) is list and value and type(value[0]) in _SCALARS and type(value[-1]) in _SCALARS:
            return 8 * len(value)
    else:
        return _size_of_object(value, depth)
    sizes = [size_of(member, depth - 1) for member in islice(value, _SAMPLE)]
    return sum(sizes) * len(value) // len(sizes) if sizes else 0


def has_fixed_size(value: Any) -> bool:
    """Whether `size_of` is sure to say the same after the value has been changed in place."""
    return _OF_FIXED_SIZE.issuperset(map(type, value[:_SAMPLE] if type(value) is tuple else [value]))


def _size_of_object(value: Any, depth: int) -> int:
    try:
        if isinstance(nbytes := getattr(value, "nbytes", None), int):
            return nbytes
        if hasattr(type(value), "getbands"):  # a Pillow image
            return int(value.width * value.height * len(value.getbands()))
        if names := getattr(value, "__dataclass_fields__", None):
            return sum(size_of(getattr(value, name, None), depth - 1) for name in names)
        return size_of(vars(value), min(depth - 1, 2))
    except Exception:  # an estimate is never worth failing an element
        return 64
