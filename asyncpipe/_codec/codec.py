"""Values to msgpack and back, each as the type it was. docs/formats.md describes the bytes.

What msgpack lacks becomes a list that starts with a tag. So one pass of msgpack's C code handles any nesting, and plain
data never reaches Python. The version is kept by whatever holds the bytes: a state, a frame or a cache.
"""

import gc
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgpack
import numpy as np

from asyncpipe._codec import arrays, records, scalars
from asyncpipe.errors import DataError, PipelineError

Buffer = bytes | bytearray | memoryview

_TUPLE, _SET, _FROZENSET, _ARRAY, _SCALAR, _STRINGS, _RECORD, _PICKLE = range(8)
_TAGS = [msgpack.ExtType(code, b"") for code in range(32)]
_COLLECTIONS: dict[type, int] = {tuple: _TUPLE, set: _SET, frozenset: _FROZENSET}
_CONTAINERS = frozenset({list, dict, *_COLLECTIONS})
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# msgpack packs these without asking, and they would come back as something else.
_SLIPPERY = frozenset({bytearray, memoryview, msgpack.ExtType, msgpack.Timestamp})
_OWN_PART_BYTES = 16 * 1024  # a smaller array is cheaper to copy than to keep apart


class EncodeError(PipelineError, TypeError):
    """A value cannot be stored. The message names the type, the field and the remedy."""


class DecodeError(DataError):
    """Bytes do not give a value: they are damaged, or need a class that is not imported, or `allow_pickle`."""


def encode(value: Any, *, allow_pickle: bool = False) -> bytes:
    """`value` as one msgpack document. Raises `EncodeError`.

    >>> decode(encode({"pair": (1, 2**70)}))
    {'pair': (1, 1180591620717411303424)}
    """
    return _Encoder(allow_pickle, None).pack(value)


def decode(data: Buffer, *, allow_pickle: bool = False) -> Any:
    """The value that `encode` was given. `data` may be untrusted unless `allow_pickle`. Raises `DecodeError`."""
    return decode_parts([data], allow_pickle=allow_pickle)


def encode_parts(value: Any, *, allow_pickle: bool = False) -> list[Buffer]:
    """A document, then the bytes of each large array in `value`. Those are views: use them before the arrays change."""
    views: list[Buffer] = []
    return [_Encoder(allow_pickle, views).pack(value), *views]


def decode_parts(parts: Sequence[Buffer], *, allow_pickle: bool = False, aligned: bool = True) -> Any:
    """The value that `encode_parts` was given. A part becomes its array's memory where `arrays.rebuild` allows."""
    try:
        return _Decoder(allow_pickle, parts[1:], aligned).unpack(parts[0])
    except DecodeError:
        raise
    except Exception as error:
        reason = str(error)[:300] or type(error).__name__
        raise DecodeError(reason if type(error) is LookupError else f"the value is damaged ({reason})") from error


class _Unsupported(Exception):
    def __init__(self, value: Any, kind: str) -> None:
        self.value = value
        self.kind = kind


class _Held:
    """Hides a slippery value from msgpack."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Encoder:
    def __init__(self, allow_pickle: bool, views: list[Buffer] | None) -> None:
        self._allow_pickle = allow_pickle
        self._views = views
        self._layouts: dict[type, records.Layout | None] = {}
        self._attributes: list[Any] = []  # of the records met, which `_has_slippery` cannot look into
        self._careful = False

    def pack(self, value: Any) -> bytes:
        try:
            data = self._pack(value)
            if _has_slippery([value, *self._attributes]):
                self._careful = True
                data = self._pack(_hold_slippery(value))
        except _Unsupported as error:
            path = _path_to(error.value, value, set())
            where = f" in field {path}" if path else ""
            if self._allow_pickle:
                raise EncodeError(f"cannot store {error.kind}{where}, even with allow_pickle") from error.__cause__
            raise EncodeError(
                f"cannot store {error.kind}{where}; convert it to plain values or arrays, "
                "or set allow_pickle=True in with_options()"
            ) from None
        except (ValueError, RecursionError, BufferError) as error:
            if self._allow_pickle and type(value) is not _Held:
                return self.pack(_Held(value))
            raise EncodeError(
                f"cannot store a {_type_name(value)} that contains itself, is nested too deeply or has a piece of "
                f"over 4 GiB ({error}); restructure it, or set allow_pickle=True in with_options()"
            ) from None
        return data

    def _pack(self, value: Any) -> bytes:
        if self._views:
            self._views.clear()
        data: bytes = msgpack.packb(value, default=self._tagged, strict_types=True, unicode_errors="surrogatepass")
        return data

    def _tagged(self, value: Any) -> list[Any]:
        cls = type(value)
        if cls in _COLLECTIONS:
            return [_TAGS[_COLLECTIONS[cls]], *value]
        if cls is np.ndarray or cls is np.memmap:
            return self._array(value)
        if cls is _Held:
            value = value.value
            return self._tagged(value) if type(value) is bytearray else self._pickled(value, f"a {_type_name(value)}")
        if cls in scalars.TYPES:
            if hasattr(value, "tzinfo") and not scalars.has_plain_zone(value):
                return self._pickled(value, f"a {_type_name(value)} whose time zone is a {_type_name(value.tzinfo)}")
            code, take_apart, _ = scalars.TYPES[cls]
            return [_TAGS[code], *take_apart(value)]
        if isinstance(value, np.generic) and cls is value.dtype.type and (dtype := arrays.describe(value.dtype)):
            return [_TAGS[_SCALAR], dtype, value.tobytes()]
        if cls not in self._layouts:
            self._layouts[cls] = records.layout_of(cls)
        if layout := self._layouts[cls]:
            attributes = layout.attributes(value)
            self._attributes.append(attributes)
            return [_TAGS[_RECORD], *layout.label, _hold_slippery(attributes) if self._careful else attributes]
        return self._pickled(value, f"a value of type {_type_name(value)}")

    def _array(self, array: np.ndarray[Any, Any]) -> list[Any]:
        dtype = arrays.describe(array.dtype)
        if dtype is None:
            if array.dtype.kind == "T":
                return [_TAGS[_STRINGS], *arrays.describe_strings(array)]
            return self._pickled(array, f"a numpy.ndarray of dtype {array.dtype}")
        if array.nbytes < _OWN_PART_BYTES:
            return [_TAGS[_ARRAY], dtype, list(array.shape), array.tobytes()]
        if self._views is None:
            return [_TAGS[_ARRAY], dtype, list(array.shape), arrays.raw(array)]
        self._views.append(arrays.raw(array))
        return [_TAGS[_ARRAY], dtype, list(array.shape), None]

    def _pickled(self, value: Any, kind: str) -> list[Any]:
        if not self._allow_pickle:
            raise _Unsupported(value, kind)
        import cloudpickle  # slow to import, and rarely needed

        try:
            return [_TAGS[_PICKLE], cloudpickle.dumps(value, 5)]
        except Exception as error:
            raise _Unsupported(value, kind) from error


def _has_slippery(level: list[Any]) -> bool:
    # Level by level, so that the loops run in C. The values have been packed, so they hold no cycle.
    while True:
        kinds = set(map(type, level)) - _ATOMS
        if kinds & _SLIPPERY:
            return True
        if not kinds & _CONTAINERS:
            return False
        if kinds - _CONTAINERS:
            level = [item for item in level if type(item) in _CONTAINERS]
        level = gc.get_referents(*level)


def _hold_slippery(value: Any) -> Any:
    cls = type(value)
    if cls is dict:
        return {_hold_slippery(key): _hold_slippery(item) for key, item in value.items()}
    if cls in _CONTAINERS:
        return cls(map(_hold_slippery, value))
    return _Held(value) if cls in _SLIPPERY else value


def _type_name(value: Any) -> str:
    cls = type(value)
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"


def _path_to(target: Any, value: Any, seen: set[int]) -> str | None:
    """Where `target` lies in `value`, as in `['boxes'][2].label`."""
    if value is target:
        return ""
    if type(value) in _ATOMS or id(value) in seen:
        return None
    seen.add(id(value))
    children: Iterable[tuple[str, Any]] = ()
    if type(value) is dict:
        children = [*((f"[{key!r}]", item) for key, item in value.items()), *((".keys()", key) for key in value)]
    elif type(value) in _CONTAINERS:
        children = ((f"[{index}]", item) for index, item in enumerate(value))
    elif layout := records.layout_of(type(value)):
        children = ((f".{name}", item) for name, item in layout.attributes(value).items())
    for step, child in children:
        if (rest := _path_to(target, child, seen)) is not None:
            return step + rest
    return None


class _Tag:
    __slots__ = ("build",)

    def __init__(self, build: Callable[..., Any]) -> None:
        self.build = build  # called with the decoder and the rest of the list


class _Decoder:
    def __init__(self, allow_pickle: bool, buffers: Sequence[Buffer], aligned: bool) -> None:
        self._allow_pickle, self._aligned = allow_pickle, aligned
        self._buffers = list(reversed(buffers))
        self._layouts: dict[tuple[str, str, str], records.Layout] = {}
        self._loose_tags = 0

    def unpack(self, data: Buffer) -> Any:
        # msgpack allocates a list as soon as it reads its length, so first see that every promised item is there.
        dry_run = msgpack.Unpacker(max_buffer_size=max(len(data), 1), read_size=max(len(data), 1))
        dry_run.feed(data)
        dry_run.skip()
        del dry_run
        value = msgpack.unpackb(
            data,
            ext_hook=self._tag,
            list_hook=self._list,
            strict_map_key=False,
            unicode_errors="surrogatepass",
            timestamp=2,  # msgpack handles this extension itself; as an int it at least has a type of ours
        )
        if self._loose_tags or self._buffers:
            raise ValueError("a tag or an array's bytes belong to nothing")
        return value

    def _tag(self, code: int, data: bytes) -> _Tag:
        if data or code not in _BUILDERS:
            raise ValueError(f"unknown tag {code}")
        self._loose_tags += 1
        return _BUILDERS[code]

    def _list(self, items: list[Any]) -> Any:
        if items and type(items[0]) is _Tag:
            self._loose_tags -= 1
            return items.pop(0).build(self, items)
        return items

    def array(self, items: list[Any]) -> Any:
        dtype, shape, data = items
        return arrays.rebuild(dtype, shape, self._buffers.pop() if data is None else _bytes(data), self._aligned)

    def record(self, items: list[Any]) -> Any:
        module, name, fields, attributes = items
        label = module, name, fields
        if label not in self._layouts:
            self._layouts[label] = records.find(*label)
        return self._layouts[label].build(attributes)

    def unpickled(self, items: list[Any]) -> Any:
        if not self._allow_pickle:
            raise DecodeError("it holds a pickle; if you trust its source, set allow_pickle=True in with_options()")
        try:
            return pickle.loads(*items)
        except Exception as error:
            raise DecodeError(f"a pickle in it cannot be loaded ({error!r})") from error


def _bytes(data: Any) -> bytes:
    if type(data) is not bytes:
        raise ValueError("an array has no bytes")
    return data


def _spreading(build: Callable[..., Any]) -> _Tag:
    return _Tag(lambda _, items: build(*items))


_BUILDERS = {
    _TUPLE: _Tag(lambda _, items: tuple(items)),
    _SET: _Tag(lambda _, items: set(items)),
    _FROZENSET: _Tag(lambda _, items: frozenset(items)),
    _ARRAY: _Tag(_Decoder.array),
    _SCALAR: _spreading(lambda dtype, data: arrays.rebuild(dtype, [], _bytes(data))[()]),
    _STRINGS: _spreading(arrays.rebuild_strings),
    _RECORD: _Tag(_Decoder.record),
    _PICKLE: _Tag(_Decoder.unpickled),
    **{code: _spreading(build) for code, _, build in scalars.TYPES.values()},
}
