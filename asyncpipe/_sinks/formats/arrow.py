"""Python's values as Arrow's arrays, with nothing lost on the way.

Left to itself, pyarrow drops the fields that a type lacks, turns text into bytes and cuts a datetime to a date, all in
silence. So this goes through the values level by level, and pyarrow converts only leaves that are all of one family.
"""

import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncpipe._codec.json_form import is_missing, is_model
from asyncpipe._elements.structure import FieldPath, describe_field, is_jax_array, is_tensor
from asyncpipe._sinks.formats.base import Unlike, Unwritable, kind_of

_NONE = type(None)
_UNKNOWN_MEMBER = pa.field("item", pa.null())
_EXACT_IN_FLOAT = 1 << 53
_MAX_NESTING = 48  # A list takes two levels of a file's schema, and pyarrow reads none of over 100.
_USUAL_NESTING = 6  # Only deeper values are checked against that.
_DECIMAL_DIGITS = 38
_MOST_WHOLE_DIGITS = 9  # A decimal with more keeps its scale.
_UNITS = "s", "ms", "us", "ns"
_CAST_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)

# The first match counts.
_FAMILIES: list[tuple[Any, str]] = [
    (enum.Enum, "other"),
    (bool | np.bool_, "bool"),
    (np.timedelta64, "NumPy duration"),
    (int | float | np.integer | np.floating, "number"),
    (str, "text"),
    (bytes | bytearray | memoryview, "bytes"),
    (dict, "dict"),
    (list | np.ndarray, "list"),
    (datetime.datetime, "datetime"),
    (datetime.date, "date"),
    (datetime.time, "time"),
    (datetime.timedelta, "duration"),
    (np.datetime64, "NumPy time"),
    (decimal.Decimal, "decimal"),
    (uuid.UUID, "UUID"),
]
_TYPE_FAMILIES = [
    (pa.types.is_integer, pa.types.is_floating),
    (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary, pa.types.is_binary_view),
    (pa.types.is_decimal,),
    (pa.types.is_date,),
    (pa.types.is_time,),
    (pa.types.is_duration,),
    (lambda type: pa.types.is_timestamp(type) and type.tz is None,),
    (lambda type: pa.types.is_timestamp(type) and type.tz is not None,),
]


class Rule(enum.Enum):
    """What values may do to the type that they are to have."""

    WIDEN = enum.auto()  # It is inferred, and grows to hold them: from null, from int to float, to a finer unit.
    KEEP = enum.auto()  # It was inferred, and files have it by now.
    DECLARED = enum.auto()  # It is the user's, so a missing field is null, and a float may be rounded to it.


class Converter:
    """Converts the values of one block. It belongs to one thread."""

    def __init__(self, rule: Rule, extreme_fields: frozenset[str]) -> None:
        """`extreme_fields` have values that a wider type might not hold. It adds those that it finds."""
        self._rule = rule
        self._depth = 0
        self.extreme_fields = extreme_fields

    def rows(self, rows: list[Any], target: Any) -> Any:
        """A struct array. `target` is a struct type, or null at first."""
        if set(map(type, rows)) != {dict}:
            rows = list(map(_plain, rows))
            for row in rows:
                if not isinstance(row, dict):
                    raise Unwritable(f"it is {kind_of(row)}, and a row must be a dict")
        return self.array(rows, target, ())

    def struct(self, columns: dict[Any, Any], target: Any, path: FieldPath, mask: Any = None) -> Any:
        """A struct array of `columns`, each a list or a NumPy array."""
        if not columns and pa.types.is_null(target):
            raise Unwritable(f"{describe_field(path)} is an empty dict, which Parquet cannot hold; make it None")
        for key in columns:
            if not isinstance(key, str):
                raise Unwritable(f"{describe_field(path)} has the key {key!r:.100}, and a column's name must be a str")
            if not key.isprintable() and key != key.encode(errors="replace").decode().replace("\0", ""):
                raise Unwritable(f"{describe_field(path)} has the key {key!r:.100}, which cannot name a column")
        fields = [pa.field(key, pa.null()) for key in columns] if pa.types.is_null(target) else list(target)
        if unknown := columns.keys() - {field.name for field in fields}:
            raise self._drift((*path, min(unknown)), "is not in the schema")
        count = len(next(iter(columns.values()), mask))
        arrays = []
        for field in fields:
            where = (*path, field.name)
            if field.name not in columns and self._rule is not Rule.DECLARED:
                raise self._drift(where, "is missing")
            array = self.array(columns.get(field.name, [None] * count), field.type, where)
            self._check_nulls(array, field, where, 0 if mask is None else mask.true_count)
            arrays.append(array)
        fields = [field.with_type(array.type) for field, array in zip(fields, arrays, strict=True)]
        return pa.StructArray.from_arrays(arrays, fields=fields, mask=mask)

    def array(self, values: Any, target: Any, path: FieldPath) -> Any:
        """`values`, a list or a NumPy array, as an array of the type `target` or a wider one."""
        if self._depth == _USUAL_NESTING and _is_deeper_than(values, _MAX_NESTING - _USUAL_NESTING):
            problem = f"contains itself, or is nested more than {_MAX_NESTING} deep"
            raise Unwritable(f"{describe_field(path[:1])} {problem}; flatten it")
        self._depth += 1
        try:
            return self._array(values, target, path)
        finally:
            self._depth -= 1

    def _array(self, values: Any, target: Any, path: FieldPath) -> Any:
        if isinstance(values, np.ndarray):
            if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biuf":
                return self._fitted(self._leaves(values, "number", path), target, path)
            if type(values) is np.ndarray and values.ndim > 1 and not isinstance(target, pa.BaseExtensionType):
                members = values.reshape(len(values) * values.shape[1], *values.shape[2:])
                return self._lists(members, [values.shape[1]] * len(values), None, target, path)
            values = values.tolist() if isinstance(values, np.ma.MaskedArray) else list(values)
        classes = set(map(type, values))
        if "other" in map(_family, classes - {_NONE}):
            values = list(map(_plain, values))
            classes = set(map(type, values))
        families = {_family(cls) for cls in classes - {_NONE}}
        if not families:
            return pa.nulls(len(values), target)
        if len(families) > 1:
            raise Unwritable(f"{describe_field(path)} mixes {' and '.join(sorted(families))}; give it one type")
        (family,) = families
        if family == "other":
            value = next(value for value in values if value is not None)
            raise Unwritable(f"{describe_field(path)} is {kind_of(value)}, which Parquet cannot hold; convert it")
        mask = pa.array([value is None for value in values]) if _NONE in classes else None
        if family == "dict" and not pa.types.is_map(target):
            return self._dicts(values, mask, target, path)
        if family in ("dict", "list"):
            return self._sequences(values, mask, target, path)
        if family == "number" and len(classes - {_NONE}) > 1:  # NumPy's rules for mixed types may round.
            values = [value.item() if isinstance(value, np.generic) else value for value in values]
        return self._fitted(self._leaves(values, family, path), target, path)

    def _dicts(self, values: list[Any], mask: Any, target: Any, path: FieldPath) -> Any:
        if not (pa.types.is_null(target) or pa.types.is_struct(target)):
            raise self._drift(path, f"is a dict, but the schema has {target}")
        self._check_may_widen(target, path)
        present = values if mask is None else [value for value in values if value is not None]
        keys = dict.fromkeys(itertools.chain.from_iterable(present))
        if self._rule is not Rule.DECLARED and sum(map(len, present)) != len(keys) * len(present):
            raise self._drift(path, "has dicts with different keys")
        dicts = values if mask is None else [value or {} for value in values]
        columns = {key: list(map(dict.get, dicts, itertools.repeat(key))) for key in keys}
        return self.struct(
            columns, target, path, pa.array([False] * len(values)) if mask is None and not keys else mask
        )

    def _sequences(self, values: list[Any], mask: Any, target: Any, path: FieldPath) -> Any:
        if isinstance(target, pa.FixedShapeTensorType):
            if (
                any(value is not None and list(np.shape(value)) != target.shape for value in values)
                or target.permutation
            ):
                raise self._drift(path, f"does not have the shape of {target}")
            flat = [None if value is None else np.ravel(value) for value in values]
            return pa.ExtensionArray.from_storage(target, self.array(flat, target.storage_type, path))
        present = [value for value in values if value is not None]
        if any(isinstance(value, np.ndarray) and not value.ndim for value in present):
            return self.array(
                [value[()] if isinstance(value, np.ndarray) and not value.ndim else value for value in values],
                target,
                path,
            )
        lengths = [0 if value is None else len(value) for value in values]
        if set(map(type, present)) == {np.ndarray} and len({(value.dtype, value.shape[1:]) for value in present}) == 1:
            return self._lists(np.concatenate(present), lengths, mask, target, path)
        parts = (value.items() if isinstance(value, dict) else value for value in present)
        return self._lists(list(itertools.chain.from_iterable(parts)), lengths, mask, target, path)

    def _lists(self, members: Any, lengths: list[int], mask: Any, target: Any, path: FieldPath) -> Any:
        """`members` are those of all the lists, one after another."""
        offsets = pa.array(np.cumsum([0, *lengths]), pa.int32(), mask=None if mask is None else np.append(mask, False))
        if pa.types.is_map(target):
            if not all(
                isinstance(member, tuple | list) and len(member) == 2 and member[0] is not None for member in members
            ):
                raise self._drift(path, f"is no dict or list of pairs, but the schema has {target}")
            keys = self.array([key for key, _ in members], target.key_type, path)
            items = self.array([item for _, item in members], target.item_type, path)
            self._check_nulls(items, target.item_field, path)
            return self._cast(pa.MapArray.from_arrays(offsets, keys, items), target, path)
        if not (pa.types.is_null(target) or hasattr(target, "value_field")):
            raise self._drift(path, f"is a list, but the schema has {target}")
        self._check_may_widen(target, path)
        field = getattr(target, "value_field", _UNKNOWN_MEMBER)
        items = self.array(members, field.type, path)
        self._check_nulls(items, field, path)
        array = pa.ListArray.from_arrays(offsets, items)
        return array if self._rule is Rule.WIDEN else self._cast(array, target, path)

    def _leaves(self, values: Any, family: str, path: FieldPath) -> Any:
        """The array of the type that suits `values`."""
        present = (value for value in values if value is not None)
        try:
            if family == "UUID":
                return pa.array([value and value.bytes for value in values], pa.uuid())
            if family == "NumPy time" and len(units := {value.dtype for value in present}) == 1:
                return pa.array(np.array(values, *units))  # Only in an array does pyarrow know days.
            if family == "time" and any(value.tzinfo for value in present):
                raise ValueError("it is a time of day with a zone")
            if family == "datetime" and len({value.utcoffset() is None for value in present}) > 1:
                raise ValueError("it mixes times with and without a zone")
            try:
                array = pa.array(values)
            except OverflowError:
                array = pa.array(values, pa.uint64())
            if family == "datetime" and any(getattr(value, "nanosecond", 0) for value in values):
                return pa.array(values, pa.timestamp("ns", array.type.tz))
            if family == "duration" and any(getattr(value, "nanoseconds", 0) for value in values):
                return pa.array(values, pa.duration("ns"))
            if pa.types.is_decimal128(array.type):
                return array.cast(pa.decimal128(_DECIMAL_DIGITS, array.type.scale))
        except (*_CAST_ERRORS, AttributeError) as error:
            raise Unwritable(f"{describe_field(path)} has a value that Parquet cannot hold: {error}") from None
        return array

    def _fitted(self, array: Any, target: Any, path: FieldPath) -> Any:
        """An array of leaves as the type `target`, or a wider one."""
        if self._rule is Rule.WIDEN and _is_extreme(array):
            self.extreme_fields |= {repr(path)}
        if array.type == target:
            return array
        self._check_may_widen(target, path)
        if pa.types.is_null(target):
            return array
        plain = target.value_type if pa.types.is_dictionary(target) else target
        is_money = self._rule is Rule.DECLARED and pa.types.is_integer(array.type) and pa.types.is_decimal(plain)
        if not is_money and not _are_one_family(array.type, plain):
            raise self._drift(path, f"is {array.type}, but the schema has {target}")
        if self._rule is Rule.WIDEN:
            plain = target = self._wider(array.type, target, path)
        fitted = self._cast(array.cast(pa.decimal128(_DECIMAL_DIGITS)) if is_money else array, plain, path)
        if pa.types.is_floating(array.type) and pa.types.is_floating(plain) and plain.bit_width < array.type.bit_width:
            before, after = (np.asarray(each.fill_null(0)) for each in (array, fitted.cast(array.type)))
            if self._rule is Rule.DECLARED:
                before, after = np.isinf(before), np.isinf(after)
            if not np.array_equal(before, after, equal_nan=True):
                raise self._drift(path, f"does not fit {plain}")
        return fitted if plain == target else self._cast(fitted.dictionary_encode(), target, path)

    def _wider(self, new: Any, old: Any, path: FieldPath) -> Any:
        """The type for both, if the earlier values can be cast to it. Otherwise `old` stays."""
        if repr(path) in self.extreme_fields:
            return old
        if pa.types.is_decimal128(new) and pa.types.is_decimal128(old):
            return new if old.scale < new.scale < _DECIMAL_DIGITS - _MOST_WHOLE_DIGITS else old
        if pa.types.is_floating(new) or pa.types.is_floating(old):
            both_float = pa.types.is_floating(new) and pa.types.is_floating(old)
            return max(new, old, key=lambda each: each.bit_width) if both_float else pa.float64()
        if pa.types.is_integer(old) and old.bit_width < 64:
            return pa.int64()
        if pa.types.is_timestamp(old) or pa.types.is_duration(old):
            unit = max(old.unit, new.unit, key=_UNITS.index)
            return pa.duration(unit) if pa.types.is_duration(old) else pa.timestamp(unit, old.tz)
        return old

    def _cast(self, array: Any, target: Any, path: FieldPath) -> Any:
        try:
            return array.cast(target)
        except _CAST_ERRORS as error:
            raise self._drift(path, f"does not fit {target} ({error})") from None

    def _check_nulls(self, array: Any, field: Any, path: FieldPath, hidden: int = 0) -> None:
        """`hidden` of them lie under a parent that is null. pyarrow would object only once they are committed."""
        if not field.nullable and array.null_count > hidden:
            raise self._drift(path, "is None or missing, but the schema wants a value")

    def _check_may_widen(self, target: Any, path: FieldPath) -> None:
        if pa.types.is_null(target) and self._rule is not Rule.WIDEN:
            raise self._drift(path, "has a value, but it was None in all of the first file, so its type is null")

    def _drift(self, path: FieldPath, problem: str) -> Unwritable:
        if self._rule is Rule.DECLARED:
            return Unwritable(f"{describe_field(path)} {problem}; convert it, or change schema=")
        return Unlike(f"{describe_field(path)} {problem}; make the rows alike, or pass schema=")


@functools.lru_cache(256)
def _family(cls: type) -> str:
    if cls.__name__ == "NaTType" or cls is np.matrix:  # They only pass for a datetime and for a list.
        return "other"
    return next((name for base, name in _FAMILIES if issubclass(cls, base)), "other")


def _is_deeper_than(values: Any, depth: int) -> bool:
    """It visits an object once on each level, since the levels of one that contains itself may double in size."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values.ndim - 1 > depth
    for _ in range(depth + 1):
        plain = map(_plain, {id(value): value for value in list(values)}.values())
        parts = [each.values() if isinstance(each, dict) else each for each in plain if _has_members(each)]
        if not parts:
            return False
        values = itertools.chain.from_iterable(parts)
    return True


def _has_members(value: Any) -> bool:
    return isinstance(value, dict | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_extreme(array: Any) -> bool:
    """Whether it has an integer that a float would round, a time that nanoseconds cannot hold, or a huge decimal."""
    kind = array.type
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        array = array.view(pa.int64())
        bound = (1 << 63) // 1000 ** (len(_UNITS) - 1 - _UNITS.index(kind.unit))
    elif pa.types.is_decimal(kind):
        bound = 10**_MOST_WHOLE_DIGITS
    elif pa.types.is_integer(kind) and kind.bit_width == 64:
        bound = _EXACT_IN_FLOAT
    else:
        return False
    return any(abs(extreme or 0) > bound for extreme in pc.min_max(array).as_py().values())


def _are_one_family(first: Any, second: Any) -> bool:
    return any(all(any(test(each) for test in tests) for each in (first, second)) for tests in _TYPE_FAMILIES)


def _plain(value: Any) -> Any:
    """A value that stands for a dict, a list or a leaf, as that. Any other stays as it is."""
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, tuple):
        return value._asdict() if hasattr(value, "_asdict") else list(value)
    if is_missing(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if is_model(value):
        return _plain(value.model_dump())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.matrix):  # Its rows are matrices again.
        return np.asarray(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_tensor(value):
        try:
            return value.numpy(force=True)
        except TypeError:  # NumPy lacks its dtype.
            return value.tolist()
    return np.asarray(value) if is_jax_array(value) else value
