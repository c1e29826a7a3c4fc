"""The protocol buffers `tf.train.Example` and `SequenceExample`.

Their schema is small and frozen, and NumPy decodes long lists quicker than the protobuf package can hand them over.
"""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

Feature = npt.NDArray[np.int64] | npt.NDArray[np.float32] | list[bytes]

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_BYTES, _FLOATS, _INTS = 1, 2, 3  # the fields of a Feature
_FEW_BYTES = 48  # below this, a loop beats NumPy's fixed costs
_U64 = (1 << 64) - 1


class Malformed(Exception):
    pass


def parse_features(message: bytes) -> dict[str, Feature]:
    return {name: _parse_feature(value) for name, value in _entries(message)}


def parse_feature_lists(message: bytes) -> dict[str, list[Feature]]:
    return {name: [_parse_feature(item) for item in _repeated(value, 1)] for name, value in _entries(message)}


def merged(message: bytes, number: int) -> bytes:
    """The message in the field `number`. One that is given twice is merged, which joining its bytes does."""
    return b"".join(_repeated(message, number))


def _entries(message: bytes) -> Iterator[tuple[str, bytes]]:
    for entry in _repeated(message, 1):
        name = value = b""
        for tag, data in _fields(entry):
            if tag == 1 << 3 | _DELIMITED:
                name = data
            elif tag == 2 << 3 | _DELIMITED:
                value += data
        try:
            yield name.decode(), value
        except UnicodeDecodeError:
            raise Malformed("a feature's name is not UTF-8") from None


def _parse_feature(message: bytes) -> Feature:
    kind = 0
    parts: list[bytes] = []
    for tag, data in _fields(message):
        if tag & 7 == _DELIMITED and tag >> 3 in (_BYTES, _FLOATS, _INTS):
            if tag >> 3 != kind:  # the last kind wins
                kind, parts = tag >> 3, []
            parts.append(data)
    values = b"".join(parts)
    if kind not in (_FLOATS, _INTS):
        return _repeated(values, 1)
    # Numbers are packed into one field, or have a field each; either way their bytes are the same.
    single = 1 << 3 | (_FIXED32 if kind == _FLOATS else _VARINT)
    pieces = [data for tag, data in _fields(values) if tag in (1 << 3 | _DELIMITED, single)]
    if kind == _INTS:
        return _parse_ints(b"".join(pieces))
    if any(len(piece) % 4 for piece in pieces):
        raise Malformed("a list of floats ends inside a number")
    return np.frombuffer(b"".join(pieces), "<f4").astype(np.float32)


def _parse_ints(data: bytes) -> npt.NDArray[np.int64]:
    if data.isascii():
        return np.frombuffer(data, np.uint8).astype(np.int64)
    if data[-1] & 0x80:
        raise Malformed("a list of integers ends inside a number")
    if len(data) < _FEW_BYTES:
        values, at = [], 0
        while at < len(data):
            value, at = _varint(data, at)
            values.append(value)
        return np.array(values, np.uint64).view(np.int64)
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw < 0x80) + 1
    starts = np.concatenate(([0], ends[:-1]))
    if (ends - starts).max() > 10:
        raise Malformed("an integer has more than ten bytes")
    shifts = (np.arange(len(raw)) - np.repeat(starts, ends - starts)) * 7
    return np.add.reduceat((raw & 0x7F).astype(np.int64) << shifts, starts)


def _repeated(message: bytes, number: int) -> list[bytes]:
    wanted = number << 3 | _DELIMITED
    return [data for tag, data in _fields(message) if tag == wanted]


def _fields(message: bytes) -> list[tuple[int, bytes]]:
    """Each field's tag and bytes."""
    fields, at, size = [], 0, len(message)
    try:
        while at < size:
            tag, at = message[at], at + 1
            if tag > 0x7F:
                tag, at = _varint(message, at - 1)
            wire = tag & 7
            if wire == _DELIMITED:
                length, at = message[at], at + 1
                if length > 0x7F:
                    length, at = _varint(message, at - 1)
            elif wire == _VARINT:
                length = _varint(message, at)[1] - at
            elif wire in (_FIXED32, _FIXED64):
                length = 4 if wire == _FIXED32 else 8
            else:
                raise Malformed(f"a field has the unknown wire type {wire}")
            if tag < 8:
                raise Malformed("a field has the number 0")
            fields.append((tag, message[at : at + length]))
            at += length
    except IndexError:
        at = size + 1
    if at > size:
        raise Malformed("it ends inside a field")
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & _U64, at
    raise Malformed("an integer has more than ten bytes")


def encode_features(features: Mapping[str, Any]) -> bytes:
    """An Example. Names are sorted, so that equal features give equal bytes."""
    for name in features:
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be a str, not {name!r}")
    entries = (_field(1, name.encode()) + _field(2, _encode_feature(name, features[name])) for name in sorted(features))
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def _encode_feature(name: str, value: Any) -> bytes:
    texts = str | bytes | bytearray | memoryview
    if isinstance(value, texts):
        value = [value]
    elif isinstance(value, np.ndarray) and value.dtype.kind in "SUOT":
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        if not value:
            return b""
        if all(isinstance(item, texts) for item in value):
            items = (item.encode() if isinstance(item, str) else bytes(item) for item in value)
            return _field(_BYTES, b"".join(_field(1, item) for item in items))
    try:
        array = np.asarray(value).ravel()
    except ValueError:
        raise ValueError(f"the feature {name!r} has lists of unequal length; give it one flat list") from None
    # NumPy turns integers that fit no one integer type into floats or objects.
    given = value if isinstance(value, list | tuple) else [value]
    widened = array.dtype.kind in "fO" and all(isinstance(item, numbers.Integral) for item in given)
    if widened or (array.dtype == np.uint64 and array.size and array.max() >= 2**63):
        raise ValueError(f"the feature {name!r} has an integer that int64 cannot hold; store it as bytes")
    if array.dtype.kind in "biu":
        kind, packed = _INTS, _encode_ints(array.astype(np.int64))
    elif array.dtype.kind == "f":
        kind, packed = _FLOATS, array.astype("<f4").tobytes()
    else:
        raise TypeError(f"the feature {name!r} must hold only numbers, or only str and bytes, not {repr(value)[:80]}")
    return _field(kind, _field(1, packed) if packed else b"")


def _encode_ints(array: npt.NDArray[np.int64]) -> bytes:
    if len(array) < _FEW_BYTES:
        return b"".join(_encode_varint(value & _U64) for value in array.tolist())
    unsigned = array.view(np.uint64)
    width = max(1, -(-int(unsigned.max()).bit_length() // 7))
    shifted = unsigned[:, None] >> np.arange(0, 7 * width, 7, dtype=np.uint64)
    groups = (shifted & np.uint64(0x7F)).astype(np.uint8)
    groups[shifted > 0x7F] |= 0x80
    kept = shifted > 0
    kept[:, 0] = True
    return groups[kept].tobytes()


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | _DELIMITED]) + _encode_varint(len(data)) + data


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
