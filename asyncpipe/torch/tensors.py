"""The arrays inside a batch, as tensors."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from asyncpipe._elements.structure import fields_of, rebuild_like
from asyncpipe._util.extras import require

torch = require("torch", "asyncpipe.torch")

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})


def map_leaves(fn: Callable[[Any], Any], value: Any, whole: Callable[[Any], bool] = lambda value: False) -> Any:
    """`value` with `fn` applied to its leaves, and to the structures that `whole` picks. `value` is not edited."""
    if type(value) in _PLAIN:
        return value
    if whole(value):
        return fn(value)
    if type(value) is list:
        return value if _PLAIN.issuperset(map(type, value)) else [map_leaves(fn, item, whole) for item in value]
    fields = fields_of(value)
    if fields is None:
        return fn(value)
    old = dict(fields)
    new = {key: map_leaves(fn, field, whole) for key, field in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, dict) or (isinstance(value, MutableMapping) and hasattr(value, "__copy__")):
        copied = copy.copy(value)  # A copy keeps the class, such as that of a tokenizer's output.
        copied.update(new)
        return copied
    return rebuild_like(value, list(new), list(new.values()))


def to_tensors(batch: Any) -> Any:
    return map_leaves(_as_tensor, batch)


def _as_tensor(value: Any) -> Any:
    """Whatever a tensor cannot hold stays as it is: text, dates, objects, a mask."""
    if not isinstance(value, (np.ndarray, np.generic)) or value.dtype.kind not in "biufc" or hasattr(value, "mask"):
        return value
    array = np.asarray(value)
    shareable = array.dtype.isnative and all(step >= 0 and not step % array.itemsize for step in array.strides)
    if not (shareable and array.flags.writeable and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(array)
    except TypeError:  # torch has no long double.
        return value


def moves_itself(value: Any) -> bool:
    """Whether it has a `to` that knows best: a packed sequence keeps one of its tensors on the CPU, for example."""
    return callable(getattr(type(value), "to", None)) and not isinstance(value, Mapping)
