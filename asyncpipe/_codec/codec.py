"""Values to msgpack and back, each as the type it was. docs/formats.md describes the bytes.

A value of a type that msgpack lacks becomes a list whose first item is a tag: an empty msgpack extension. One pass of
msgpack's C code therefore handles any nesting, and plain data needs no Python code at all. The bytes carry no version;
whatever holds them (a state, a frame or a cache) does.
"""

import enum
import gc
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgpack
import numpy as np

from asyncpipe._codec import arrays, records, scalars
from asyncpipe.errors import DataError, PipelineError

Buffer = bytes | bytearray | memoryview

# These numbers are part of the stored format. `scalars.TYPES` has those from 16 on.
_TUPLE = 0
_SET = 1
_FROZENSET = 2
_ARRAY = 3
_NUMPY_SCALAR = 4
_STRING_ARRAY = 5
_RECORD = 6
_PICKLE = 7
_TENSOR = 8
_UUID = 9
_ENUM = 10
_TAGS = [msgpack.ExtType(code, b"") for code in range(32)]  # By number.
_TAGS_THAT_NEED_CLASSES = tuple(msgpack.packb(_TAGS[tag]) for tag in (_RECORD, _PICKLE, _ENUM))

_COLLECTION_TAGS: dict[type, int] = {tuple: _TUPLE, set: _SET, frozenset: _FROZENSET}
_CONTAINERS = frozenset({list, dict, *_COLLECTION_TAGS})
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# msgpack packs these itself, without calling our hook, and they would come back as another type.
_MISPACKED = frozenset({bytearray, memoryview, msgpack.ExtType, msgpack.Timestamp})
_SEPARATE_PART_BYTES = 16 * 1024  # A smaller array is cheaper to copy into the document than to keep apart.
_PICKLE_PROTOCOL = 5


class EncodeError(PipelineError, TypeError):
    """A value cannot be stored. The message names the type, the field and the remedy."""


class DecodeError(DataError):
    """Bytes do not give a value: they are damaged, or need a class that is not imported, or `allow_pickle`."""


def encode(
    value: Any,
    *,
    allow_pickle: bool = False,
    on_tensor: Callable[[], object] | None = None,
    on_uuid_or_enum: Callable[[], object] = lambda: None,
) -> bytes:
    """`value` as one msgpack document. Raises `EncodeError`.

    Not every format that holds values can hold torch tensors. Given `on_tensor`, they are stored, and it is told so.
    UUIDs and enum members are pickled if that is allowed, which every release can read. Otherwise they have tags of
    their own, and `on_uuid_or_enum` is told so.

    >>> decode(encode({"pair": (1, 2**70)}))
    {'pair': (1, 1180591620717411303424)}
    """
    return _Encoder(allow_pickle, None, on_tensor, on_uuid_or_enum).pack(value)


def decode(data: Buffer, *, allow_pickle: bool = False) -> Any:
    """The value that `encode` was given. `data` may be untrusted unless `allow_pickle`. Raises `DecodeError`."""
    return decode_parts([data], allow_pickle=allow_pickle)


def encode_parts(value: Any, *, allow_pickle: bool = False) -> list[Buffer]:
    """A document, then the bytes of each large array in `value`. Those are views: use them before the arrays change."""
    views: list[Buffer] = []
    return [_Encoder(allow_pickle, views, None, lambda: None).pack(value), *views]


def decode_parts(parts: Sequence[Buffer], *, allow_pickle: bool = False, aligned: bool = True) -> Any:
    """The value that `encode_parts` was given. Raises `DecodeError`.

    A writable part becomes its array's memory. If it is not aligned for the dtype it is copied, unless `aligned` is
    false.
    """
    try:
        return _Decoder(allow_pickle, parts[1:], aligned).unpack(parts[0])
    except DecodeError:
        raise
    except Exception as error:
        reason = str(error)[:300] or type(error).__name__
        if type(error) is LookupError:  # The bytes are sound, but a class or a time zone is missing here.
            raise DecodeError(reason) from error
        raise DecodeError(f"the value is damaged ({reason})") from error


def may_need_classes(document: Buffer) -> bool:
    """Whether a document may hold a record, an enum member or a pickle, whose classes a reader may lack.

    It only searches for the bytes of their tags, so it can say yes wrongly, but never no.
    """
    data = bytes(document)
    return any(tag in data for tag in _TAGS_THAT_NEED_CLASSES)


class _Unsupported(Exception):
    """Carries a value that cannot be stored out of msgpack's hook, to `_Encoder.pack` on the same thread."""

    def __init__(self, value: Any, description: str) -> None:
        self.value = value
        self.description = description


class _Wrapped:
    """Hides a value from msgpack, so that our hook gets it. It lives only within one `_Encoder.pack`."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Encoder:
    """Packs one value, on one thread. Given a list of `views`, large arrays go there and not into the bytes."""

    def __init__(
        self,
        allow_pickle: bool,
        views: list[Buffer] | None,
        on_tensor: Callable[[], object] | None,
        on_uuid_or_enum: Callable[[], object],
    ) -> None:
        self._on_uuid_or_enum = on_uuid_or_enum
        self._on_tensor = on_tensor
        self._allow_pickle = allow_pickle
        self._views = views
        self._layouts: dict[type, records.Layout | None] = {}
        self._record_attributes: list[Any] = []  # `_has_mispacked` cannot look into records, so it is given these.
        self._wraps_attributes = False

    def pack(self, value: Any) -> bytes:
        try:
            data = self._pack(value)
            # Wrapping walks the value in Python, and is rarely needed, so it is left to a second attempt.
            if _has_mispacked([value, *self._record_attributes]):
                self._wraps_attributes = True
                data = self._pack(_wrap_mispacked(value))
        except _Unsupported as error:
            path = _path_to(error.value, value, set())
            where = f" in field {path}" if path else ""
            if self._allow_pickle:
                raise EncodeError(
                    f"cannot store {error.description}{where}, even with allow_pickle"
                ) from error.__cause__
            raise EncodeError(
                f"cannot store {error.description}{where}; convert it to plain values or arrays, "
                "or set allow_pickle=True in with_options()"
            ) from None
        except (ValueError, RecursionError, BufferError) as error:
            if self._allow_pickle and type(value) is not _Wrapped:
                return self.pack(_Wrapped(value))  # Pickle it whole, since pickle can store cycles.
            raise EncodeError(
                f"cannot store a {_type_name(value)} that contains itself, is nested too deeply or has a piece of "
                f"over 4 GiB ({error}); restructure it, or set allow_pickle=True in with_options()"
            ) from None
        return data

    def _pack(self, value: Any) -> bytes:
        if self._views:  # An earlier attempt has left them.
            self._views.clear()
        data: bytes = msgpack.packb(value, default=self._tagged, strict_types=True, unicode_errors="surrogatepass")
        return data

    def _tagged(self, value: Any) -> list[Any]:
        """msgpack's hook for a value that it cannot pack. It returns a tagged list, which msgpack then packs."""
        cls = type(value)
        if cls in _COLLECTION_TAGS:
            return [_TAGS[_COLLECTION_TAGS[cls]], *value]
        if cls is np.ndarray or cls is np.memmap:
            return self._array(value)
        if cls is _Wrapped:
            value = value.value
            return self._tagged(value) if type(value) is bytearray else self._pickled(value, f"a {_type_name(value)}")
        if cls in scalars.TYPES:
            if hasattr(value, "tzinfo") and not scalars.has_storable_zone(value):
                return self._pickled(value, f"a {_type_name(value)} whose time zone is a {_type_name(value.tzinfo)}")
            scalar = scalars.TYPES[cls]
            return [_TAGS[scalar.tag], *scalar.to_parts(value)]
        if isinstance(value, np.generic) and cls is value.dtype.type:  # A subclass would come back as its base.
            dtype = arrays.describe_dtype(value.dtype)
            if dtype is not None:
                return [_TAGS[_NUMPY_SCALAR], dtype, value.tobytes()]
        if self._on_tensor is not None and (parts := arrays.describe_tensor(value)):
            self._on_tensor()
            return [_TAGS[_TENSOR], *parts]
        if not self._allow_pickle and (scalars.is_uuid(value) or isinstance(value, enum.Enum)):
            self._on_uuid_or_enum()
            if isinstance(value, enum.Enum):
                return [_TAGS[_ENUM], *records.describe_member(value)]
            return [_TAGS[_UUID], value.bytes]
        if cls not in self._layouts:
            self._layouts[cls] = records.layout_of(cls)
        if layout := self._layouts[cls]:
            attributes = layout.attributes(value)
            self._record_attributes.append(attributes)
            if self._wraps_attributes:
                attributes = _wrap_mispacked(attributes)
            return [_TAGS[_RECORD], *layout.label, attributes]
        return self._pickled(value, f"a value of type {_type_name(value)}")

    def _array(self, array: np.ndarray[Any, Any]) -> list[Any]:
        dtype = arrays.describe_dtype(array.dtype)
        if dtype is None:
            if array.dtype.kind == "T":  # NumPy 2's variable-width strings.
                return [_TAGS[_STRING_ARRAY], *arrays.describe_strings(array)]
            return self._pickled(array, f"a numpy.ndarray of dtype {array.dtype}")
        if array.nbytes < _SEPARATE_PART_BYTES:
            return [_TAGS[_ARRAY], dtype, list(array.shape), array.tobytes()]
        if self._views is None:
            return [_TAGS[_ARRAY], dtype, list(array.shape), arrays.raw_bytes(array)]
        self._views.append(arrays.raw_bytes(array))
        return [_TAGS[_ARRAY], dtype, list(array.shape), None]  # None means that the bytes are the next part.

    def _pickled(self, value: Any, description: str) -> list[Any]:
        if not self._allow_pickle:
            raise _Unsupported(value, description)
        import cloudpickle  # It is slow to import, and rarely needed.

        try:
            return [_TAGS[_PICKLE], cloudpickle.dumps(value, _PICKLE_PROTOCOL)]
        except Exception as error:
            raise _Unsupported(value, description) from error


def _has_mispacked(level: list[Any]) -> bool:
    """Whether any of these values holds one of `_MISPACKED`. They have been packed, so they hold no cycle."""
    while True:  # Going level by level keeps the loops in C.
        classes = set(map(type, level)) - _ATOMS
        if classes & _MISPACKED:
            return True
        if not classes & _CONTAINERS:
            return False
        if classes - _CONTAINERS:
            level = [item for item in level if type(item) in _CONTAINERS]
        level = gc.get_referents(*level)


def _wrap_mispacked(value: Any) -> Any:
    cls = type(value)
    if cls is dict:
        return {_wrap_mispacked(key): _wrap_mispacked(item) for key, item in value.items()}
    if cls in _CONTAINERS:
        return cls(map(_wrap_mispacked, value))
    return _Wrapped(value) if cls in _MISPACKED else value


def _type_name(value: Any) -> str:
    cls = type(value)
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"


def _path_to(target: Any, value: Any, seen: set[int]) -> str | None:
    """Where `target` lies in `value`, as in `['boxes'][2].label`, or None if it is not there."""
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
    """A decoded tag, which waits at the head of a list until msgpack has read the rest. It is a shared constant."""

    __slots__ = ("build",)

    def __init__(self, build: Callable[..., Any]) -> None:
        self.build = build  # It is called with the decoder and the rest of the list.


class _Decoder:
    """Unpacks one document, on one thread. Each tag must head a list, and each buffer must be used by an array."""

    def __init__(self, allow_pickle: bool, buffers: Sequence[Buffer], aligned: bool) -> None:
        self._allow_pickle = allow_pickle
        self._aligned = aligned
        self._buffers = list(reversed(buffers))  # The next one is last.
        self._layouts: dict[tuple[str, str, str], records.Layout] = {}
        self._unused_tags = 0

    def unpack(self, data: Buffer) -> Any:
        # msgpack allocates a list as soon as it reads its length, so first see that every promised item is there.
        dry_run = msgpack.Unpacker(max_buffer_size=max(len(data), 1), read_size=max(len(data), 1))
        dry_run.feed(data)
        dry_run.skip()
        del dry_run  # It holds a copy of the data.
        value = msgpack.unpackb(
            data,
            ext_hook=self._tag,
            list_hook=self._list,
            strict_map_key=False,
            unicode_errors="surrogatepass",
            timestamp=2,  # msgpack decodes this extension without our hook. 2 makes it an int, which we can store.
        )
        if self._unused_tags or self._buffers:
            raise ValueError("a tag or an array's bytes belong to nothing")
        return value

    def _tag(self, code: int, data: bytes) -> _Tag:
        if data or code not in _DECODED_TAGS:
            raise ValueError(f"unknown tag {code}")
        self._unused_tags += 1
        return _DECODED_TAGS[code]

    def _list(self, items: list[Any]) -> Any:
        if items and type(items[0]) is _Tag:
            self._unused_tags -= 1
            return items.pop(0).build(self, items)
        return items

    def build_array(self, items: list[Any]) -> Any:
        dtype, shape, data = items
        data = self._buffers.pop() if data is None else _checked_bytes(data)
        return arrays.rebuild(dtype, shape, data, aligned=self._aligned)

    def build_record(self, items: list[Any]) -> Any:
        module, name, fields, attributes = items
        label = module, name, fields
        if label not in self._layouts:
            self._layouts[label] = records.find_layout(*label)
        return self._layouts[label].build(attributes)

    def unpickle(self, items: list[Any]) -> Any:
        if not self._allow_pickle:
            raise DecodeError("it holds a pickle; if you trust its source, set allow_pickle=True in with_options()")
        try:
            return pickle.loads(*items)
        except Exception as error:
            raise DecodeError(f"a pickle in it cannot be loaded ({error!r})") from error


def _checked_bytes(data: Any) -> bytes:
    if type(data) is not bytes:
        raise ValueError("an array has no bytes")
    return data


def _tag_calling(build: Callable[..., Any]) -> _Tag:
    """A tag whose value is `build` called with the list's items as arguments."""
    return _Tag(lambda _, items: build(*items))


_DECODED_TAGS = {
    _TUPLE: _Tag(lambda _, items: tuple(items)),
    _SET: _Tag(lambda _, items: set(items)),
    _FROZENSET: _Tag(lambda _, items: frozenset(items)),
    _ARRAY: _Tag(_Decoder.build_array),
    _NUMPY_SCALAR: _tag_calling(lambda dtype, data: arrays.rebuild(dtype, [], _checked_bytes(data))[()]),
    _STRING_ARRAY: _tag_calling(arrays.rebuild_strings),
    _RECORD: _Tag(_Decoder.build_record),
    _PICKLE: _Tag(_Decoder.unpickle),
    _TENSOR: _tag_calling(arrays.rebuild_tensor),
    _UUID: _tag_calling(scalars.build_uuid),
    _ENUM: _tag_calling(records.find_member),
    **{scalar.tag: _tag_calling(scalar.from_parts) for scalar in scalars.TYPES.values()},
}
