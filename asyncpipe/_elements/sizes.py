"""A quick estimate of an element's payload in bytes, which costs about a microsecond.

It looks at a few members of a few levels, so it may miss most of an element. `footprint` is the careful measurement,
against which a stage checks this one.
"""

from itertools import islice
from typing import Any

import numpy as np

SCALARS = frozenset({int, float, bool, complex, type(None)})
_OF_FIXED_SIZE = SCALARS | {str, bytes, np.ndarray}
SCALAR_BYTES = 8
UNKNOWN_OBJECT_BYTES = 64
_SAMPLE_LENGTH = 16  # A longer container is judged by this many members.
_FEW_FIELDS = 4  # A list of no more members may well be a record, such as an id, an image and a label.
_MAX_DEPTH = 6  # Anything deeper counts as a scalar, which also ends a cycle.
_MAX_OBJECT_DEPTH = 2  # An arbitrary object's attributes soon lead to things that are shared, such as a model.


def size_of(value: Any, depth: int = _MAX_DEPTH) -> int:
    """The estimated bytes of data in `value`, looking at most `depth` levels into it.

    >>> size_of({"pixels": np.zeros(100, np.uint8), "label": 7, "name": "cat"})
    111
    """
    cls = type(value)
    if cls in SCALARS or not depth:
        return SCALAR_BYTES
    if cls is np.ndarray:
        return int(value.nbytes)
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    if isinstance(value, dict):
        value = value.values()
    elif isinstance(value, (list, tuple, set, frozenset)):
        # A long list that starts and ends with a scalar is taken to hold only scalars, such as token ids.
        if type(value) is list and len(value) > _FEW_FIELDS and {type(value[0]), type(value[-1])} <= SCALARS:
            return SCALAR_BYTES * len(value)
    else:
        return _size_of_object(value, depth)
    sizes = [size_of(member, depth - 1) for member in islice(value, _SAMPLE_LENGTH)]
    return sum(sizes) * len(value) // len(sizes) if sizes else 0


def has_fixed_size(value: Any) -> bool:
    """Whether `size_of` says the same of `value` after a function may have changed it in place."""
    members = value[:_SAMPLE_LENGTH] if type(value) is tuple else [value]
    return _OF_FIXED_SIZE.issuperset(map(type, members))


def image_bytes(image: Any) -> int:
    """The size of a Pillow image, which keeps a pixel of several bands in four bytes."""
    pixel_bytes = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    return int(image.width * image.height * pixel_bytes)


def _size_of_object(value: Any, depth: int) -> int:
    try:
        nbytes = getattr(value, "nbytes", None)
        if isinstance(nbytes, int):  # Tensors, Arrow tables and the like know their size.
            return nbytes
        if hasattr(type(value), "getbands"):  # It is a Pillow image.
            return image_bytes(value)
        if names := getattr(value, "__dataclass_fields__", None):
            return sum(size_of(getattr(value, name, None), depth - 1) for name in names)
        return size_of(vars(value), min(depth - 1, _MAX_OBJECT_DEPTH))
    except Exception:  # An estimate is never worth failing an element.
        return UNKNOWN_OBJECT_BYTES
