"""Parsing and encoding the protocol buffers `tf.train.Example` and `tf.train.SequenceExample`.

The protobuf package is not used, because the schema is small and frozen, and NumPy decodes a long list of numbers
faster than that package can hand it over. These are the messages, with their field numbers:

    Example          1: Features
    SequenceExample  1: Features (the context), 2: FeatureLists
    Features         1: map from a name to a Feature
    FeatureLists     1: map from a name to a FeatureList
    FeatureList      1: repeated Feature
    Feature          one of 1: BytesList, 2: FloatList, 3: Int64List
    BytesList, ...   1: repeated value

A message is a series of fields. Each begins with a tag, `field number << 3 | wire type`. A map is a repeated message
with the key in field 1 and the value in field 2. A varint has 7 bits in each byte, the lowest first, and the top bit is
set in every byte but the last. See https://protobuf.dev/programming-guides/encoding/.
"""

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

Feature = npt.NDArray[np.int64] | npt.NDArray[np.float32] | list[bytes]

# Wire types.
_VARINT = 0
_FIXED64 = 1
_LENGTH_DELIMITED = 2
_FIXED32 = 5

# The field numbers of a Feature.
_BYTES_LIST = 1
_FLOAT_LIST = 2
_INT64_LIST = 3

# The tags of a map's entry.
_KEY_TAG = 1 << 3 | _LENGTH_DELIMITED
_VALUE_TAG = 2 << 3 | _LENGTH_DELIMITED
# The tags in a list of numbers, which may be packed into one field or have a field each.
_PACKED_TAG = 1 << 3 | _LENGTH_DELIMITED
_FLOAT_TAG = 1 << 3 | _FIXED32
_INT64_TAG = 1 << 3 | _VARINT

_MAX_VARINT_BYTES = 10
_UINT64_MASK = (1 << 64) - 1
# For a shorter list of integers, a Python loop is faster than NumPy with its fixed costs.
_MIN_LENGTH_FOR_NUMPY = 48
_STRING_TYPES = str | bytes | bytearray | memoryview


class MalformedMessage(Exception):
    """The bytes are not a valid message. The public functions turn this into a `DataError`."""


# Parsing


def parse_features(example: bytes) -> dict[str, Feature]:
    """The features of an Example, or the context of a SequenceExample."""
    return {name: _parse_feature(feature) for name, feature in _map_entries(_submessage(example, 1))}


def parse_feature_lists(sequence_example: bytes) -> dict[str, list[Feature]]:
    entries = _map_entries(_submessage(sequence_example, 2))
    return {name: [_parse_feature(feature) for feature in _repeated(features, 1)] for name, features in entries}


def parse_bytes_list(message: bytes) -> list[bytes]:
    return _repeated(message, 1)


def _submessage(message: bytes, field_number: int) -> bytes:
    """The message in a field. Protobuf merges a message that occurs twice, and joining its bytes does just that."""
    return b"".join(_repeated(message, field_number))


def _map_entries(message: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield each name and its value's bytes, from a Features or FeatureLists message."""
    for entry in _repeated(message, 1):
        name = b""
        value = b""
        for tag, data in _fields(entry):
            if tag == _KEY_TAG:
                name = data
            elif tag == _VALUE_TAG:
                value += data
        try:
            yield name.decode(), value
        except UnicodeDecodeError:
            raise MalformedMessage("a feature's name is not UTF-8") from None


def _parse_feature(message: bytes) -> Feature:
    # Lists of one kind are merged, and a list of another kind replaces them, as in any protobuf `oneof`.
    kind = None
    lists: list[bytes] = []
    for tag, data in _fields(message):
        field_number = tag >> 3
        if tag & 7 == _LENGTH_DELIMITED and field_number in (_BYTES_LIST, _FLOAT_LIST, _INT64_LIST):
            if field_number != kind:
                kind = field_number
                lists = []
            lists.append(data)
    values = b"".join(lists)
    if kind not in (_FLOAT_LIST, _INT64_LIST):
        return parse_bytes_list(values)
    # A number has the same bytes whether it is packed or has its own field, so the fields can simply be joined.
    unpacked_tag = _FLOAT_TAG if kind == _FLOAT_LIST else _INT64_TAG
    parts = [data for tag, data in _fields(values) if tag in (_PACKED_TAG, unpacked_tag)]
    if kind == _INT64_LIST:
        return _parse_ints(b"".join(parts))
    if any(len(part) % 4 for part in parts):
        raise MalformedMessage("a list of floats ends inside a number")
    return np.frombuffer(b"".join(parts), "<f4").astype(np.float32)  # the copy is writable


def _parse_ints(data: bytes) -> npt.NDArray[np.int64]:
    """Decode a series of varints."""
    if data.isascii():  # no top bit is set, so each byte is one number
        return np.frombuffer(data, np.uint8).astype(np.int64)
    if data[-1] & 0x80:
        raise MalformedMessage("a list of integers ends inside a number")
    if len(data) < _MIN_LENGTH_FOR_NUMPY:
        values = []
        index = 0
        while index < len(data):
            value, index = _parse_varint(data, index)
            values.append(value)
        return np.array(values, np.uint64).view(np.int64)
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw < 0x80) + 1
    starts = np.concatenate(([0], ends[:-1]))
    lengths = ends - starts
    if lengths.max() > _MAX_VARINT_BYTES:
        raise MalformedMessage("an integer has more than ten bytes")
    # Shift each byte by its position within its number, and then add up the bytes of each number.
    shifts = (np.arange(len(raw)) - np.repeat(starts, lengths)) * 7
    return np.add.reduceat((raw & 0x7F).astype(np.int64) << shifts, starts)


def _repeated(message: bytes, field_number: int) -> list[bytes]:
    """The bytes of each occurrence of a length-delimited field."""
    wanted_tag = field_number << 3 | _LENGTH_DELIMITED
    return [data for tag, data in _fields(message) if tag == wanted_tag]


def _fields(message: bytes) -> list[tuple[int, bytes]]:
    """The tag and the bytes of each field. Most tags and lengths take one byte, which is decoded without a call."""
    fields = []
    index = 0
    size = len(message)
    try:
        while index < size:
            tag = message[index]
            index += 1
            if tag > 0x7F:
                tag, index = _parse_varint(message, index - 1)
            wire_type = tag & 7
            if wire_type == _LENGTH_DELIMITED:
                length = message[index]
                index += 1
                if length > 0x7F:
                    length, index = _parse_varint(message, index - 1)
            elif wire_type == _VARINT:
                _, end = _parse_varint(message, index)
                length = end - index
            elif wire_type == _FIXED32:
                length = 4
            elif wire_type == _FIXED64:
                length = 8
            else:
                raise MalformedMessage(f"a field has the unknown wire type {wire_type}")
            if tag < 1 << 3:
                raise MalformedMessage("a field has the number 0")
            fields.append((tag, message[index : index + length]))
            index += length
    except IndexError:
        raise MalformedMessage("it ends inside a field") from None
    if index > size:
        raise MalformedMessage("it ends inside a field")
    return fields


def _parse_varint(data: bytes, index: int) -> tuple[int, int]:
    """The unsigned value of the varint at `index`, and the index after it."""
    value = 0
    for shift in range(0, 7 * _MAX_VARINT_BYTES, 7):
        byte = data[index]
        index += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & _UINT64_MASK, index
    raise MalformedMessage("an integer has more than ten bytes")


# Encoding


def encode_features(features: Mapping[str, Any]) -> bytes:
    """An Example. The names are sorted, so that equal features give equal bytes."""
    for name in features:
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be a str, not {name!r}")
    entries = []
    for name in sorted(features):
        key = _encode_field(1, name.encode())
        value = _encode_field(2, _encode_feature(name, features[name]))
        entries.append(_encode_field(1, key + value))
    return _encode_field(1, b"".join(entries))


def _encode_feature(name: str, value: Any) -> bytes:
    if isinstance(value, _STRING_TYPES):
        value = [value]
    elif isinstance(value, np.ndarray) and value.dtype.kind in "SUOT":  # strings of any dtype, or objects
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        if not value:
            return b""
        if all(isinstance(item, _STRING_TYPES) for item in value):
            items = (item.encode() if isinstance(item, str) else bytes(item) for item in value)
            return _encode_field(_BYTES_LIST, b"".join(_encode_field(1, item) for item in items))
    return _encode_numbers(name, value)


def _encode_numbers(name: str, value: Any) -> bytes:
    try:
        array = np.asarray(value).ravel()
    except ValueError:
        raise ValueError(f"the feature {name!r} has lists of unequal length; give it one flat list") from None
    if _overflows_int64(value, array):
        raise ValueError(f"the feature {name!r} has an integer that int64 cannot hold; store it as bytes")
    if array.dtype.kind in "biu":  # bools, and signed or unsigned integers
        kind = _INT64_LIST
        packed = _encode_ints(array.astype(np.int64))
    elif array.dtype.kind == "f":
        kind = _FLOAT_LIST
        packed = array.astype("<f4").tobytes()
    else:
        raise TypeError(f"the feature {name!r} must hold only numbers, or only str and bytes, not {repr(value)[:80]}")
    return _encode_field(kind, _encode_field(1, packed) if packed else b"")


def _overflows_int64(value: Any, array: npt.NDArray[Any]) -> bool:
    """True if `value`, which NumPy converted to `array`, is made of integers and one of them is out of range."""
    if array.dtype.kind in "fO":
        # NumPy turns integers into floats or objects if no one integer type can hold them all.
        items = value if isinstance(value, list | tuple) else [value]
        return all(isinstance(item, numbers.Integral) for item in items)
    return bool(array.dtype == np.uint64 and array.size > 0 and array.max() >= 2**63)


def _encode_ints(array: npt.NDArray[np.int64]) -> bytes:
    """Encode a series of varints. A negative number is stored as its 64-bit two's complement."""
    if len(array) < _MIN_LENGTH_FOR_NUMPY:
        return b"".join(_encode_varint(value & _UINT64_MASK) for value in array.tolist())
    unsigned = array.view(np.uint64)
    # Make a table with a row for each number and a column for each byte of the longest varint.
    max_bytes = max(1, math.ceil(int(unsigned.max()).bit_length() / 7))
    shifted = unsigned[:, None] >> np.arange(0, 7 * max_bytes, 7, dtype=np.uint64)
    table = (shifted & np.uint64(0x7F)).astype(np.uint8)
    table[shifted > 0x7F] |= 0x80
    # Drop each number's leading zeros. Zero itself still takes one byte.
    used = shifted > 0
    used[:, 0] = True
    return table[used].tobytes()


def _encode_field(field_number: int, data: bytes) -> bytes:
    return bytes([field_number << 3 | _LENGTH_DELIMITED]) + _encode_varint(len(data)) + data


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
