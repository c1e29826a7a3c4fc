"""What `pack` takes. A *sequence* is a 1-D array of numbers, or a plain dict of equally long ones, its *fields*."""

import contextlib
import struct
from collections.abc import Callable, Mapping
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import UserValue
from asyncpipe._elements.collate import NUMERIC_KINDS
from asyncpipe._elements.structure import describe_field

VALUES = "values"  # The key under which a row has the sequences that are not dicts.
SEGMENT_IDS = "segment_ids"
POSITIONS = "positions"

_LONG_LIST = 1 << 16  # Converting so many numbers takes about a time slice.
_INTEGER = np.dtype(int)  # What NumPy makes of Python's integers.
_DTYPE = attrgetter("dtype")
_NDIM = attrgetter("ndim")


class Layout:
    """The fields that all the sequences of one stage have, which the first that is packed settles.

    It is used on the loop. What it accepts depends on earlier elements, so a state must have `saved`.

    Attributes:
        is_settled: Whether any sequence has been packed.
        keys: Those of the dicts, in the order of the first, or None if the sequences are arrays.
    """

    def __init__(self, stage_name: str) -> None:
        self.is_settled = False
        self.keys: tuple[Any, ...] | None = None
        self._stage_name = stage_name

    def settle(self, sequence: Any) -> None:
        """`sequence` is the first to be packed."""
        self.is_settled = True
        self.keys = keys_of(sequence)

    def restore(self, saved: UserValue | None) -> None:
        """Settle on the layout that had `saved`."""
        self.is_settled = True
        self.keys = None if saved is None else saved.value

    @property
    def saved(self) -> UserValue | None:
        """The keys as a part of a mark."""
        return None if self.keys is None else UserValue(self.keys, self._stage_name)

    def checked(self, sequence: Any) -> Any:
        """`sequence` with its fields in order. Raises `ValueError` if it is unlike the earlier ones."""
        keys = keys_of(sequence)
        if keys == self.keys or not self.is_settled:
            return sequence
        if keys is None or self.keys is None or set(keys) != set(self.keys):
            raise ValueError(
                f"pack has had {_describe_keys(self.keys)} first, and now gets {_describe_keys(keys)}; "
                "make all the elements alike in a map"
            )
        return {key: sequence[key] for key in self.keys}

    def accepts_as_is(self, run: list[Any]) -> bool:
        """Whether all the elements are sequences of this layout already. Its loops run in C."""
        if not self.is_settled:
            return False
        if self.keys is None:
            return _are_numeric_arrays(run)
        if countOf(map(type, run), dict) < len(run) or countOf(map(len, run), len(self.keys)) < len(run):
            return False
        try:
            first, *others = columns_of(run, self.keys).values()
        except KeyError:
            return False
        if not all(map(_are_numeric_arrays, [first, *others])):
            return False
        sizes = list(map(len, first))
        return all(list(map(len, column)) == sizes for column in others)


def is_saved_keys(value: Any) -> bool:
    """The schema of `Layout.saved`, for dicts."""
    return type(value) is UserValue and type(value.value) is tuple and len(set(value.value)) == len(value.value) > 0


def columns_of(sequences: list[Any], keys: tuple[Any, ...] | None) -> dict[Any, list[Any]]:
    """For each key of a row, that field of all the `sequences`, which are arrays if `keys` is None."""
    return {VALUES: sequences} if keys is None else {key: list(map(itemgetter(key), sequences)) for key in keys}


def keys_of(sequence: Any) -> tuple[Any, ...] | None:
    return tuple(sequence) if type(sequence) is dict else None


def length_of(sequence: Any) -> int:
    return len(next(iter(sequence.values())) if type(sequence) is dict else sequence)


def piece_of(sequence: Any, start: int, stop: int | None = None) -> Any:
    """A slice of `sequence`, which shares its memory."""
    if type(sequence) is dict:
        return {key: field[start:stop] for key, field in sequence.items()}
    return sequence[start:stop]


def has_long_list(element: Any) -> bool:
    """Whether `as_sequence` would hold the loop. On a thread, it lets go of the GIL now and then."""
    fields = element.values() if isinstance(element, Mapping) else [element]
    return any(type(field) in (list, tuple) and len(field) > _LONG_LIST for field in fields)


def as_sequence(element: Any, padding_value: Any, convert: Callable[[Any], Any]) -> Any:
    """`element` as a sequence, or a `ValueError`. `convert` makes an array of it, unless it is a mapping."""
    if type(element) is np.ndarray or not isinstance(element, Mapping):
        sequence = _as_field(element, convert)
    else:
        sequence = {key: _as_field(value, exact_array, (key,)) for key, value in element.items()}
        _check_fields(sequence)
    if type(padding_value) is dict:
        keys = list(keys_of(sequence) or [VALUES])
        if unknown := [key for key in padding_value if key not in keys]:
            raise ValueError(f"padding_value has the key {unknown[0]!r}, but the fields to pad are {keys}; remove it")
    return sequence


def exact_array(value: Any) -> Any:
    """Like `numpy.asarray`, but quicker for a list of integers, which become objects where NumPy would round them."""
    if type(value) not in (list, tuple) or not value:
        return np.asarray(value)
    if len(value) > _LONG_LIST:
        parts = [exact_array(value[start : start + _LONG_LIST]) for start in range(0, len(value), _LONG_LIST)]
        array = np.concatenate(parts)
    else:
        if type(value[0]) is int:
            with contextlib.suppress(struct.error, TypeError, DeprecationWarning):
                return np.frombuffer(struct.Struct(f"{len(value)}{_INTEGER.char}").pack(*value), _INTEGER)
        array = np.asarray(value)
    if array.dtype.kind == "f" and all(isinstance(number, (int, np.integer)) for number in value):
        return np.array(value, object)
    return array


def _as_field(value: Any, convert: Callable[[Any], Any], path: tuple[Any, ...] = ()) -> Any:
    try:
        array = convert(value)
    except ValueError:  # It is ragged, so it is refused below like any other object.
        array = np.empty((), object)
    if array.ndim == 1 and array.dtype.kind in NUMERIC_KINDS:
        return array
    found = type(value).__name__ + (f" of shape {array.shape} and dtype {array.dtype}" if array.ndim else "")
    if path:
        raise ValueError(
            f"pack takes dicts of 1-D arrays or lists of numbers, and {describe_field(path)} is {found}; "
            "convert it or leave it out in a map"
        )
    raise ValueError(f"pack takes 1-D arrays or lists of numbers, not {found}; make them so in a map")


def _check_fields(sequence: dict[Any, Any]) -> None:
    if not sequence:
        raise ValueError("pack takes dicts of 1-D arrays or lists of numbers, and this one is empty; filter it out")
    for key in SEGMENT_IDS, POSITIONS:
        if key in sequence:
            raise ValueError(f'pack adds the key "{key}" to each row, and the element has it too; rename it in a map')
    if len(set(map(len, sequence.values()))) > 1:
        lengths = {key: len(field) for key, field in sequence.items()}
        raise ValueError(f"pack takes dicts of equally long fields, not of the lengths {lengths}; align them in a map")


def _are_numeric_arrays(values: list[Any]) -> bool:
    count = len(values)
    if countOf(map(type, values), np.ndarray) < count or countOf(map(_NDIM, values), 1) < count:
        return False
    first = values[0].dtype
    dtypes = {first} if countOf(map(_DTYPE, values), first) == count else set(map(_DTYPE, values))
    return all(dtype.kind in NUMERIC_KINDS for dtype in dtypes)


def _describe_keys(keys: tuple[Any, ...] | None) -> str:
    return "an array or a list" if keys is None else f"a dict with the keys {list(keys)}"
