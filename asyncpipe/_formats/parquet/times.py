"""The Python values of times. pyarrow converts them slowly, one by one, and gets two kinds wrong.

- Spark and Hive store times as INT96. pyarrow reads those as 64-bit nanoseconds, which silently wrap around outside
  the years 1677 to 2262. So such columns are read a second time, in microseconds, for the times that are out of range.
- Without pandas, pyarrow refuses to convert a time that has nanoseconds, because `datetime` cannot hold them. With
  pandas, it silently drops those of a time of day, for which pandas has no type.
"""

import contextlib
import datetime
import sys
from typing import Any

import numpy as np
import pyarrow as pa

from asyncpipe._formats.parquet import layout

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
# By unit, the largest count that has a Python form in every time zone, before the epoch as well as after it.
_MAX_COUNTS = {"D": 700_000, "s": 6 * 10**10, "ms": 6 * 10**13, "us": 6 * 10**16, "ns": 9 * 10**18}
# Just inside the range of a 64-bit count of nanoseconds.
_EARLIEST_NANOSECOND_TIME = datetime.datetime(1677, 9, 21, 0, 12, 44)
_LATEST_NANOSECOND_TIME = datetime.datetime(2262, 4, 11, 23, 47, 16)


def repair_int96_times(values: list[Any], arrow_type: Any, in_microseconds: Any) -> list[Any]:
    """`values`, which were read as `arrow_type`, with the times that wrapped around taken from a second reading."""
    try:
        in_microseconds.cast(arrow_type)
    except pa.ArrowException:
        return list(map(_replace_overflowed_times, values, in_microseconds.to_pylist()))
    return values


def _replace_overflowed_times(in_nanoseconds: Any, in_microseconds: Any) -> Any:
    """Merge two readings of one value, at any depth: a time comes from the first unless it is out of that range."""
    if isinstance(in_microseconds, datetime.datetime):
        in_range = _EARLIEST_NANOSECOND_TIME <= in_microseconds.replace(tzinfo=None) <= _LATEST_NANOSECOND_TIME
        return in_nanoseconds if in_range else in_microseconds
    if isinstance(in_microseconds, dict):
        return {key: _replace_overflowed_times(in_nanoseconds[key], value) for key, value in in_microseconds.items()}
    if isinstance(in_microseconds, list | tuple) and not isinstance(in_nanoseconds, np.ndarray):
        return type(in_microseconds)(map(_replace_overflowed_times, in_nanoseconds, in_microseconds))
    return in_nanoseconds


def exact_values(column: Any) -> list[Any]:
    """Like `column.to_pylist()`, but a time with nanoseconds is neither refused nor rounded."""
    if not _has_nanosecond_time_of_day(column.type):
        with contextlib.suppress(ValueError):
            return _times_at_once(column) or list(column.to_pylist())
    return list(map(_exact_value, column))


def _times_at_once(column: Any) -> list[Any] | None:
    """The same as `column.to_pylist()` for timestamps, dates and durations of a usual size, and otherwise None."""
    is_date = pa.types.is_date32(column.type)
    is_duration = pa.types.is_duration(column.type)
    if not (is_date or is_duration or pa.types.is_timestamp(column.type)) or column.null_count == len(column):
        return None
    unit = "D" if is_date else column.type.unit
    nulls = layout.null_positions(column)
    counts = layout.numbers(column, np.dtype(np.int32 if is_date else np.int64)).astype(np.int64)
    counts[nulls] = 0
    if counts.min() < -_MAX_COUNTS[unit] or counts.max() > _MAX_COUNTS[unit]:
        return None
    # Which classes stand for the value and for its zone depends on what is installed, so pyarrow is asked.
    example = next(scalar for scalar in column if scalar.is_valid).as_py()
    zone = getattr(example, "tzinfo", None)
    times = counts.view(f"m8[{unit}]" if is_duration else f"M8[{unit}]")
    if unit == "ns":
        if type(example) in (datetime.datetime, datetime.timedelta):
            return None
        index = sys.modules["pandas"].Index(times)
        values = list(index if zone is None else index.tz_localize("UTC").tz_convert(zone))
    elif zone is None:
        values = times.tolist()
    else:
        values = [(_EPOCH + since).astimezone(zone) for since in counts.view(f"m8[{unit}]").tolist()]
    for position in nulls:
        values[position] = None
    return values


def _exact_value(scalar: Any) -> Any:
    """Likewise, for `scalar.as_py()`."""
    if not scalar.is_valid:
        return None
    arrow_type = scalar.type
    if _is_in_nanoseconds(arrow_type):
        return _to_time(scalar)
    if isinstance(scalar, pa.MapScalar):
        return [(_exact_value(pair[0]), _exact_value(pair[1])) for pair in scalar.values]
    if isinstance(scalar, pa.ListScalar):
        return list(map(_exact_value, scalar.values))
    if isinstance(scalar, pa.StructScalar):
        fields = {field.name: _exact_value(scalar[index]) for index, field in enumerate(arrow_type)}
        if len(fields) < arrow_type.num_fields:
            raise ValueError("a struct has two fields of one name")
        return fields
    if _is_plain_extension(arrow_type) and any(map(_is_in_nanoseconds, _leaf_types(arrow_type))):
        return _exact_value(scalar.value)
    return scalar.as_py()


def _to_time(scalar: Any) -> Any:
    """A value of pandas' or Python's type if that can hold it exactly, and otherwise of NumPy's, which is in UTC."""
    nanoseconds = scalar.value
    if nanoseconds % 1000 == 0 or not pa.types.is_time(scalar.type):
        with contextlib.suppress(ValueError):
            return scalar.as_py()
    if pa.types.is_timestamp(scalar.type):
        return np.datetime64(nanoseconds, "ns")
    return np.timedelta64(nanoseconds, "ns")


def _is_in_nanoseconds(arrow_type: Any) -> bool:
    return getattr(arrow_type, "unit", None) == "ns"


def _has_nanosecond_time_of_day(arrow_type: Any) -> bool:
    return pa.time64("ns") in _leaf_types(arrow_type)


def _leaf_types(arrow_type: Any) -> list[Any]:
    if _is_plain_extension(arrow_type):
        return _leaf_types(arrow_type.storage_type)
    members = [arrow_type.field(index).type for index in range(arrow_type.num_fields)]
    return [leaf for member in members for leaf in _leaf_types(member)] or [arrow_type]


def _is_plain_extension(arrow_type: Any) -> bool:
    """Whether it is an extension type for whose values the user has no class of their own."""
    if isinstance(arrow_type, pa.ExtensionType):
        return arrow_type.__arrow_ext_scalar_class__() is pa.ExtensionScalar
    return isinstance(arrow_type, pa.BaseExtensionType)
