"""NumPy dtypes and arrays, and torch tensors, as plain values and raw bytes, for the codec."""

import functools
import math
import re
import sys
from typing import Any

import numpy as np

# Only this much of NumPy's dtype language is parsed from stored data. It cannot spell `object`.
_SIMPLE_DTYPE = re.compile(r"[<>|](?:[biufcSUV]\d{1,10}|[mM]8(?:\[(?:[1-9]\d{0,9})?[a-zA-Z]{1,2}\])?|[iIlLqQdgDG])")
_MAX_DIMENSIONS = 64  # This is NumPy's own limit.


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """`dtype` as a plain value, or None if raw bytes cannot hold its items. The three forms are a stored format.

    A simple dtype is its name, a subarray is `[base, shape]`, and a structured dtype is a dict in which each field is
    `[name, dtype, offset]`, followed by its title if it has one.
    """
    if dtype.hasobject:
        return None
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        description = describe_dtype(base)
        return None if description is None else [description, list(shape)]
    if dtype.fields is None or dtype.names is None:
        return _simple_dtype_name(dtype, dtype.char)
    fields = []
    for name in dtype.names:
        field = dtype.fields[name]
        description = describe_dtype(field[0])
        if description is None:
            return None
        fields.append([name, description, *field[1:]])
    return {"fields": fields, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}


@functools.lru_cache(256)
def _simple_dtype_name(dtype: np.dtype[Any], letter: str) -> str | None:
    # `long` and `long long` are equal dtypes with one name, but their scalar types differ. Only the letter tells them
    # apart, so it is an argument, and therefore part of the cache's key.
    for name in dtype.str, dtype.str[0] + letter:
        if _SIMPLE_DTYPE.fullmatch(name) and np.dtype(name).type is dtype.type:
            return name
    return None


@functools.lru_cache(256)
def _parse_simple_dtype(name: str) -> np.dtype[Any]:
    if not _SIMPLE_DTYPE.fullmatch(name):
        raise ValueError(f"{name[:40]!r} is not a dtype that can be stored")
    return np.dtype(name)


def _rebuild_dtype(description: Any) -> np.dtype[Any]:
    if type(description) is str:
        return _parse_simple_dtype(description)
    if type(description) is list:
        base, shape = description
        return np.dtype((_rebuild_dtype(base), tuple(shape)))
    fields = description["fields"]
    layout: Any = {
        "names": [field[0] for field in fields],
        "formats": [_rebuild_dtype(field[1]) for field in fields],
        "offsets": [field[2] for field in fields],
        "titles": [field[3] if len(field) > 3 else None for field in fields],
        "itemsize": description["itemsize"],
    }
    dtype: np.dtype[Any] = np.dtype(layout, align=bool(description["aligned"]))
    return dtype


def raw_bytes(array: np.ndarray[Any, Any]) -> memoryview:
    """The bytes of `array` in C order, copied only if it is not C-contiguous."""
    if not array.nbytes:
        return memoryview(b"")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def rebuild(description: Any, shape: list[int], data: Any, *, aligned: bool = True) -> np.ndarray[Any, Any]:
    """A writable array. It uses the memory of `data` if that is writable and, if asked, `aligned`; else it copies."""
    dtype = _rebuild_dtype(description)
    is_shape = type(shape) is list and len(shape) <= _MAX_DIMENSIONS and set(map(type, shape)) <= {int}
    if not is_shape or dtype.subdtype is not None:  # A subarray dtype would add dimensions of its own.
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
    """The options, shape and items of an array of NumPy 2's variable-width strings, which has no raw bytes."""
    options = {name: getattr(array.dtype, name) for name in ("coerce", "na_object") if hasattr(array.dtype, name)}
    return [options, list(array.shape), array.ravel().tolist()]


def rebuild_strings(options: dict[str, Any], shape: list[int], items: list[Any]) -> np.ndarray[Any, Any]:
    """The inverse of `describe_strings`."""
    if set(map(type, [*items, options.get("na_object")])) - {str, float, type(None)}:
        raise ValueError("an array of strings holds something else")
    return np.array(items, np.dtypes.StringDType(**options)).reshape(shape)


def describe_tensor(value: Any) -> list[Any] | None:
    """The dtype, the shape and the bytes of a dense torch tensor, or None for any other value."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return None
    if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
        return None
    flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().reshape(-1))
    data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    return [str(value.dtype).removeprefix("torch."), list(value.shape), data]


def rebuild_tensor(dtype_name: str, shape: list[int], data: bytes) -> Any:
    """The inverse of `describe_tensor`. The tensor is on the CPU."""
    if (torch := sys.modules.get("torch")) is None:
        raise LookupError("it holds a tensor, and torch is not imported; import it first")
    dtype = vars(torch).get(dtype_name)
    is_plain = isinstance(dtype, torch.dtype) and not dtype_name.startswith("q")  # A quantized one needs its scale.
    if not is_plain or type(data) is not bytes:
        raise ValueError("a tensor has no valid dtype or no bytes")
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.reshape(shape)
