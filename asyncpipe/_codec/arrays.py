"""NumPy dtypes and arrays as plain values and raw bytes, for the codec."""

import functools
import math
import re
from typing import Any

import numpy as np

# Only this much of NumPy's dtype language is parsed from stored data. It cannot spell `object`.
_SIMPLE = re.compile(r"[<>|](?:[biufcSUV]\d{1,10}|[mM]8(?:\[(?:[1-9]\d{0,9})?[a-zA-Z]{1,2}\])?|[iIlLqQdgDG])")


def describe(dtype: np.dtype[Any]) -> Any:
    """A plain value from which `_dtype` makes an equal dtype, or None if raw bytes cannot hold its items."""
    if dtype.hasobject:
        return None
    if dtype.subdtype is not None:
        base = describe(dtype.subdtype[0])
        return base and [base, list(dtype.subdtype[1])]
    if dtype.fields is None or dtype.names is None:
        return _name(dtype, dtype.char)
    fields = [[name, describe(dtype.fields[name][0]), *dtype.fields[name][1:]] for name in dtype.names]
    if any(field[1] is None for field in fields):
        return None
    return {"fields": fields, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}


@functools.lru_cache(256)
def _name(dtype: np.dtype[Any], letter: str) -> str | None:
    # `long` and `long long` are equal dtypes of one name but with different scalar types; the letter tells them apart.
    for name in dtype.str, dtype.str[0] + letter:
        if _SIMPLE.fullmatch(name) and np.dtype(name).type is dtype.type:
            return name
    return None


@functools.lru_cache(256)
def _simple(name: str) -> np.dtype[Any]:
    if not _SIMPLE.fullmatch(name):
        raise ValueError(f"{name[:40]!r} is not a dtype that can be stored")
    return np.dtype(name)


def _dtype(description: Any) -> np.dtype[Any]:
    if type(description) is str:
        return _simple(description)
    if type(description) is list:
        base, shape = description
        return np.dtype((_dtype(base), tuple(shape)))
    fields = description["fields"]
    layout: Any = {
        "names": [field[0] for field in fields],
        "formats": [_dtype(field[1]) for field in fields],
        "offsets": [field[2] for field in fields],
        "titles": [field[3] if len(field) > 3 else None for field in fields],
        "itemsize": description["itemsize"],
    }
    dtype: np.dtype[Any] = np.dtype(layout, align=bool(description["aligned"]))
    return dtype


def raw(array: np.ndarray[Any, Any]) -> memoryview:
    """The bytes of `array` in C order, copied only if they do not already lie so."""
    if not array.nbytes:
        return memoryview(b"")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def rebuild(description: Any, shape: list[int], data: Any, aligned: bool = True) -> np.ndarray[Any, Any]:
    """A writable array, `aligned` if asked. It takes `data` over if that will do, and copies it otherwise."""
    dtype = _dtype(description)
    if type(shape) is not list or len(shape) > 64 or set(map(type, shape)) - {int} or dtype.subdtype is not None:
        raise ValueError("an array has no valid shape")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"an array of shape {tuple(shape)} and dtype {dtype} has {len(data)} bytes")
    if type(data) is not bytes:
        array = np.ndarray(shape, dtype, data)
        flags = array.flags
        if flags.writeable and (flags.aligned or not aligned):
            return array
    return np.ndarray(shape, dtype, bytearray(data))


def describe_strings(array: np.ndarray[Any, Any]) -> list[Any]:
    """An array of NumPy 2's variable-width strings, whose text lies outside its own bytes."""
    options = {name: getattr(array.dtype, name) for name in ("coerce", "na_object") if hasattr(array.dtype, name)}
    return [options, list(array.shape), array.ravel().tolist()]


def rebuild_strings(options: dict[str, Any], shape: list[int], items: list[Any]) -> np.ndarray[Any, Any]:
    """The inverse of `describe_strings`."""
    if set(map(type, [*items, options.get("na_object")])) - {str, float, type(None)}:
        raise ValueError("an array of strings holds something else")
    return np.array(items, np.dtypes.StringDType(**options)).reshape(shape)
