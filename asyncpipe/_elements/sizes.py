"""A quick estimate of an element's payload in bytes, for the memory budget and the statistics.

It counts data and not Python's overhead, and it samples, so its cost is bounded however large the element is.
"""

from itertools import islice
from typing import Any

import numpy as np

_SCALARS = frozenset({int, float, bool, complex, type(None)})
_OF_FIXED_SIZE = _SCALARS | {str, bytes, np.ndarray}
_SCALAR_BYTES = 8
_UNKNOWN_OBJECT_BYTES = 64
_SAMPLE_LENGTH = 16  # A longer container is judged by this many members.
_MAX_DEPTH = 6  # Anything deeper counts as a scalar, which also ends a cycle.
_MAX_OBJECT_DEPTH = 2  # An arbitrary object's attributes soon lead to things that are shared, such as a model.


def size_of(value: Any, depth: int = _MAX_DEPTH) -> int:
    """The estimated bytes of data in `value`, looking at most `depth` levels into it.

    >>> size_of({"pixels": np.zeros(100, np.uint8), "label": 7, "name": "cat"})
    111
    """
    cls = type(value)
    if cls in _SCALARS or not depth:
        return _SCALAR_BYTES
    if cls is np.ndarray:
        return int(value.nbytes)
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    if isinstance(value, dict):
        value = value.values()
    elif isinstance(value, (list, tuple, set, frozenset)):
        # A list that starts and ends with a scalar is taken to hold only scalars, such as token ids.
        if type(value) is list and value and type(value[0]) in _SCALARS and type(value[-1]) in _SCALARS:
            return _SCALAR_BYTES * len(value)
    else:
        return _size_of_object(value, depth)
    sizes = [size_of(member, depth - 1) for member in islice(value, _SAMPLE_LENGTH)]
    return sum(sizes) * len(value) // len(sizes) if sizes else 0


def has_fixed_size(value: Any) -> bool:
    """Whether `size_of` says the same of `value` after a function may have changed it in place."""
    members = value[:_SAMPLE_LENGTH] if type(value) is tuple else [value]
    return _OF_FIXED_SIZE.issuperset(map(type, members))


def _size_of_object(value: Any, depth: int) -> int:
    try:
        nbytes = getattr(value, "nbytes", None)
        if isinstance(nbytes, int):  # Tensors, Arrow tables and the like know their size.
            return nbytes
        if hasattr(type(value), "getbands"):  # It is a Pillow image.
            return int(value.width * value.height * len(value.getbands()))
        if names := getattr(value, "__dataclass_fields__", None):
            return sum(size_of(getattr(value, name, None), depth - 1) for name in names)
        return size_of(vars(value), min(depth - 1, _MAX_OBJECT_DEPTH))
    except Exception:  # An estimate is never worth failing an element.
        return _UNKNOWN_OBJECT_BYTES
