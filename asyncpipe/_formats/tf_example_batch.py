"""Parsing many `tf.train.Example` records at once. `tf_example.py` describes the messages, and parses single records.

The records are joined into one buffer, and each step of parsing is one NumPy operation on an array of positions in it.
Such an array has a row for each record and a column for each feature, so that a step reads the buffer from front to
back. No step looks at every byte, so a long bytes value is only copied.

This accepts the *usual* form, which protobuf's own writers produce:

- A record is one Features message, and all records have the same names, in any order, each once.
- An entry of the map is a name of at most 127 bytes and then a Feature, which holds one list or none.
- A feature has the same kind in every record in which it has any, and its numbers are packed into one field.

Every byte of a record is accounted for. Whatever else it finds, valid or not, is left to the parser of single records.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from asyncpipe._formats import tf_example

Bytes = npt.NDArray[np.uint8]
Integers = npt.NDArray[np.int64]

# The tags of the length-delimited fields 1, 2 and 3. The tag of a Feature's list serves as its kind.
_FIELD_1 = _BYTES_LIST = 0x0A
_FIELD_2 = _FLOAT_LIST = 0x12
_INT64_LIST = 0x1A
_KINDS = frozenset((_BYTES_LIST, _FLOAT_LIST, _INT64_LIST))
_NO_KIND = 0

_MIN_ENTRY_BYTES = 6  # a tag and a length for the entry, for its name and for its Feature
_MAX_LENGTH_BYTES = 5
_MAX_NAME_BYTES = 127  # so that a name's length takes one byte
# This follows the records, so that a name can be read with the width of the longest.
_PADDING = bytes(_MAX_NAME_BYTES + 1)
# Row n keeps the first n + 1 bytes: a name of n bytes, and its length before it.
_NAME_MASKS = np.tri(_MAX_NAME_BYTES + 1, dtype=np.uint8) * np.uint8(0xFF)
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # any odd number with well-mixed bits will do
# Item n keeps the 7 bits of data in each of the first n bytes of a 64-bit word.
_VARINT_MASKS = np.array([int.from_bytes(b"\x7f" * min(count, 8), "little") for count in range(11)], np.uint64)
# Copying a span as a slice costs about as much as indexing this many single bytes.
_MIN_BYTES_FOR_SLICES = 32


class _UnusualRecord(Exception):
    """Some record is not in the usual form."""


def parse_usual_examples(records: list[bytes]) -> dict[str, Any] | None:
    """What `tfrecord.parse_examples` returns for these records, or None unless they are all in the usual form."""
    try:
        return _parse(records)
    except (_UnusualRecord, tf_example.MalformedMessage, UnicodeDecodeError):
        return None


def _parse(records: list[bytes]) -> dict[str, Any]:
    buffer = _Buffer(b"".join([*records, _PADDING]))
    sizes = np.fromiter(map(len, records), np.int64, len(records))
    ends = sizes.cumsum()
    starts = buffer.enter(_FIELD_1, ends - sizes, ends)
    starts, ends = _find_entries(buffer, starts, ends)
    names, starts, ends = _match_names(buffer, starts, ends)
    starts = buffer.enter(_FIELD_2, starts, ends)
    kinds, starts = _find_lists(buffer, starts, ends)
    return _parse_lists(buffer, names, kinds, starts, ends)


def _require(condition: object) -> None:
    if not condition:
        raise _UnusualRecord


class _Buffer:
    """The joined records, which it reads at many positions at once. Immutable.

    A damaged length may lead to a position past the end. Headers can be read there, and are zeros.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._array = np.frombuffer(data, np.uint8)
        self._after_first_byte = self._array[1:]  # reading from this saves adding 1 to each position

    def bytes_at(self, positions: Integers) -> Bytes:
        return self._array.take(positions, mode="clip")

    def contents(self, fields: Integers) -> tuple[Integers, Integers]:
        """Where the contents start and end, for the length-delimited fields whose tags lie at `fields`."""
        length_bytes = self._after_first_byte.take(fields, mode="clip")
        starts = fields + 2
        ends = starts + length_bytes
        shift = 0
        while not length_bytes.tobytes().isascii():  # for a short array, this is the quickest test of the top bits
            shift += 7
            _require(shift < 7 * _MAX_LENGTH_BYTES)
            continues = length_bytes >> 7
            length_bytes = self.bytes_at(starts) * continues
            starts += continues
            ends += continues
            # The top bit of the byte before was added as data, and is worth one unit of this byte.
            ends += (length_bytes.astype(np.int64) - continues) << shift
        return starts, ends

    def enter(self, tag: int, starts: Integers, ends: Integers) -> Integers:
        """Where the contents start, for messages that must each consist of one field with `tag`."""
        content_starts, content_ends = self.contents(starts)
        _require((self.bytes_at(starts) == tag).all() and (content_ends == ends).all())
        return content_starts

    def gather(self, starts: Integers, sizes: Integers) -> Bytes:
        """The bytes of all these spans, one after another. The result may be read-only."""
        total = int(sizes.sum())
        if total == int(sizes.max()) * len(sizes) > 0:
            return _windows(self.data, starts, int(sizes[0])).ravel()
        if total >= _MIN_BYTES_FOR_SLICES * len(sizes):
            return np.frombuffer(b"".join(self.slices(starts, starts + sizes)), np.uint8)
        positions = (starts + sizes - sizes.cumsum()).repeat(sizes)
        positions += np.arange(total)
        return self.bytes_at(positions)

    def slices(self, starts: Integers, ends: Integers) -> list[bytes]:
        data = self.data
        return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _windows(data: bytes, starts: Integers, width: int) -> Bytes:
    """A copy of the `width` bytes from each of `starts`, along a new last axis."""
    # As one item each, the windows are copied whole and not byte by byte.
    overlapping = np.ndarray(len(data) - width + 1, f"V{width}", data, strides=(1,))
    return overlapping[starts.ravel()].view(np.uint8).reshape(*starts.shape, width)


# The structure


def _find_entries(buffer: _Buffer, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
    """Where the contents of the entries start and end, in each record's own order, given the Features messages."""
    # Only an entry's length tells where the next begins, so this takes a step for each feature.
    positions = starts
    start_columns = []
    end_columns = []
    for _ in range((ends - starts).min() // _MIN_ENTRY_BYTES):
        content_starts, positions = buffer.contents(positions)
        start_columns.append(content_starts)
        end_columns.append(positions)
        if positions[0] >= ends[0]:
            break
    _require(end_columns and (positions == ends).all())
    entry_ends = np.array(end_columns).T.copy()
    _require((buffer.bytes_at(starts) == _FIELD_1).all() and (buffer.bytes_at(entry_ends)[:, :-1] == _FIELD_1).all())
    return np.array(start_columns).T.copy(), entry_ends


def _match_names(buffer: _Buffer, starts: Integers, ends: Integers) -> tuple[list[str], Integers, Integers]:
    """The first record's names, and where the rest of each entry starts and ends, with a column for each name."""
    positions = starts + 1
    lengths = buffer.bytes_at(positions)
    longest = int(lengths.max())
    _require(longest <= _MAX_NAME_BYTES and (buffer.bytes_at(starts) == _FIELD_1).all())
    name_ends = positions + lengths
    name_ends += 1
    _require((name_ends < ends).all())
    names = [name.decode() for name in buffer.slices(starts[0] + 2, name_ends[0])]
    _require(len(set(names)) == len(names))

    width = 8 * (longest // 8 + 1)
    words = _windows(buffer.data, positions, width).view(np.uint64)
    words &= _NAME_MASKS[:, :width].view(np.uint64).take(lengths, axis=0)
    if (words == words[0]).all():
        return names, name_ends, ends
    order = _order_of_first_record(words)
    _require((words.reshape(order.size, -1).take(order, axis=0) == words[0]).all())
    return names, name_ends.take(order), ends.take(order)


def _order_of_first_record(words: npt.NDArray[np.uint64]) -> Integers:
    """Flat indices that put each record's entries in the order of the first's, given the names as 64-bit words.

    The caller must check the result, which may be wrong if the names differ or two of them have the same hash.
    """
    hashes = np.zeros(words.shape[:2], np.uint64)
    for word in np.moveaxis(words, 2, 0):
        hashes ^= hashes >> np.uint64(32)
        hashes += word
        hashes *= _HASH_FACTOR
    by_hash = hashes.argsort(axis=1)
    order: Integers = by_hash.take(by_hash[0].argsort(), axis=1)
    order += np.arange(0, order.size, order.shape[1])[:, None]
    return order


def _find_lists(buffer: _Buffer, starts: Integers, ends: Integers) -> tuple[Bytes, Integers]:
    """The kind of each feature, and where the contents of each list start, given the Feature messages.

    A Feature with no kind counts as an empty list. The kind of a column is `_NO_KIND` if it has such a Feature and no
    values, since `batch` then keeps no dtype.
    """
    has_kind = starts < ends
    tags = buffer.bytes_at(starts) * has_kind
    kinds = tags.max(axis=0)
    list_starts, list_ends = buffer.contents(starts)
    _require((~has_kind | ((list_ends == ends) & (tags == kinds))).all())
    if has_kind.all():
        _require(_KINDS.issuperset(kinds.tolist()))
    else:
        _require(_KINDS.issuperset(kinds[has_kind.any(axis=0)].tolist()))
        list_starts = np.where(has_kind, list_starts, ends)
        kinds[(list_starts == ends).all(axis=0) & ~has_kind.all(axis=0)] = _NO_KIND
    return kinds, list_starts


# The values


def _parse_lists(buffer: _Buffer, names: list[str], kinds: Bytes, starts: Integers, ends: Integers) -> dict[str, Any]:
    """The features by name, given the lists. All features of one kind are decoded together."""
    value_starts, value_ends = buffer.contents(starts)
    has_one_field = (value_ends == ends) & (buffer.bytes_at(starts) == _FIELD_1)
    starts = np.where(has_one_field, value_starts, starts)
    features = dict.fromkeys(names)
    for kind in set(kinds.tolist()):
        columns = np.flatnonzero(kinds == kind)
        spans = _Spans(starts.T[columns], ends.T[columns], has_one_field.T[columns])
        if kind == _NO_KIND:
            values = [_stack_empty_lists(len(starts)) for _ in columns]
        elif kind == _BYTES_LIST:
            values = _parse_bytes_lists(buffer, spans)
        else:
            values = _parse_number_lists(buffer, spans, kind)
        features.update(zip([names[column] for column in columns.tolist()], values, strict=True))
    return features


class _Spans(NamedTuple):
    """Where the lists of some features lie. Immutable. Unlike the other arrays, these have a row for each feature."""

    starts: Integers
    ends: Integers
    # True where the list has a single field, and the span is only its contents: a bytes value, or packed numbers.
    is_bare: npt.NDArray[np.bool_]


def _parse_bytes_lists(buffer: _Buffer, spans: _Spans) -> list[Any]:
    """For each feature, a list with the values of each record."""
    features = []
    for starts, ends, is_bare in zip(*spans, strict=True):
        pairs = zip(buffer.slices(starts, ends), is_bare.tolist(), strict=True)
        lists = [[data] if is_value else tf_example.parse_bytes_list(data) for data, is_value in pairs]
        features.append(lists if any(lists) else _stack_empty_lists(len(lists)))
    return features


def _stack_empty_lists(count: int) -> npt.NDArray[np.float64]:
    """What `batch` makes of empty lists, which it takes for lists of numbers."""
    return np.empty((count, 0))


def _parse_number_lists(buffer: _Buffer, spans: _Spans, kind: int) -> list[Any]:
    """For each feature, an array with a row for each record, or a list of arrays if their lengths differ."""
    sizes = (spans.ends - spans.starts).ravel()
    _require((spans.is_bare.ravel() | (sizes == 0)).all())
    packed = buffer.gather(spans.starts.ravel(), sizes)
    numbers, counts = _decode_floats(packed, sizes) if kind == _FLOAT_LIST else _decode_ints(packed, sizes)
    return _split_numbers(numbers, counts.reshape(spans.starts.shape))


def _split_numbers(numbers: npt.NDArray[Any], counts: Integers) -> list[Any]:
    """Cut `numbers` into lists of the given lengths. The copies are writable, and none keeps another's memory alive."""
    record_count = counts.shape[1]
    totals = counts.sum(axis=1)
    is_rectangular = (counts.max(axis=1) * record_count == totals).tolist()
    features: list[Any] = []
    start = 0
    for row, end in enumerate(totals.cumsum().tolist()):
        values = numbers[start:end]
        if is_rectangular[row]:
            features.append(values.reshape(record_count, -1).copy())
        else:
            ends = counts[row].cumsum().tolist()
            features.append([values[first:last].copy() for first, last in zip([0, *ends], ends, strict=False)])
        start = end
    return features


def _decode_floats(packed: Bytes, sizes: Integers) -> tuple[npt.NDArray[np.float32], Integers]:
    """The numbers in consecutive lists of `sizes` bytes, and how many each list has."""
    _require(not (sizes & 3).any())
    return packed.view("<f4").astype(np.float32, copy=False), sizes >> 2


def _decode_ints(packed: Bytes, sizes: Integers) -> tuple[Integers, Integers]:
    """The numbers in consecutive lists of `sizes` bytes, and how many each list has."""
    is_last_byte = packed < 0x80
    if is_last_byte.all():
        return packed.astype(np.int64), sizes
    list_ends = sizes.cumsum()
    # For an empty list this checks the end of another one.
    _require(is_last_byte.take(list_ends - 1).all())
    has_values = sizes > 0
    counts = np.zeros_like(sizes)
    counts[has_values] = np.add.reduceat(is_last_byte, (list_ends - sizes)[has_values], dtype=np.int32)

    bounds = np.flatnonzero(np.concatenate(([True], is_last_byte)))
    lengths = bounds[1:] - bounds[:-1]
    return _decode_varints(b"".join((packed.data, _PADDING)), bounds[:-1], lengths).view(np.int64), counts


def _decode_varints(data: bytes, starts: Integers, lengths: Integers) -> npt.NDArray[np.uint64]:
    """The values of the varints with these starts and lengths. At least 7 bytes must follow the last."""
    longest = lengths.max()
    _require(longest < len(_VARINT_MASKS))
    values = _windows(data, starts, 8).view("<u8").ravel().astype(np.uint64, copy=False)
    scratch = _VARINT_MASKS.take(lengths)
    values &= scratch
    # Each byte now has 7 bits of data. Close the gaps within pairs of bytes, then within fours, then within all eight.
    for group_bytes, upper_halves in ((1, 0xFF00FF00FF00FF00), (2, 0xFFFF0000FFFF0000), (4, 0xFFFFFFFF00000000)):
        if longest > group_bytes:
            upper = np.bitwise_and(values, np.uint64(upper_halves), out=scratch)
            values ^= upper
            upper >>= np.uint64(group_bytes)
            values |= upper
    if longest > 8:
        longer = np.flatnonzero(lengths > 8)
        values[longer] |= _decode_varints(data, starts[longer] + 8, lengths[longer] - 8) << np.uint64(56)
    return values
