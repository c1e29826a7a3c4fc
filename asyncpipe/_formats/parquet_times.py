"""The times in Parquet rows that pyarrow alone would refuse or misread."""

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

# Just inside what 64 bits of nanoseconds reach.
_EARLIEST, _LATEST = datetime.datetime(1677, 9, 21, 0, 12, 44), datetime.datetime(2262, 4, 11, 23, 47, 16)


def rows(batch: Any, coarse: dict[int, Any]) -> list[dict[str, Any]]:
    """The rows as dicts. Raises `ValueError` or `OverflowError` if a value has no Python form.

    pyarrow reads the INT96 times of Spark and Hive as nanoseconds, which wrap around outside 1677 to 2262. So `coarse`
    has those columns in microseconds too, by their index.
    """
    wrapped = {at: column for at, column in coarse.items() if not _fits(column, batch.column(at).type)}
    if not wrapped:
        try:
            return list(batch.to_pylist())
        except ValueError:  # nanoseconds, which `datetime` lacks, and pandas is not installed
            pass
    columns = list(map(_values, batch.columns))
    for at, column in wrapped.items():
        columns[at] = _unwrapped(columns[at], column.to_pylist())
    return [dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True)]


def _fits(column: Any, type: Any) -> bool:
    try:
        column.cast(type)
    except pa.ArrowException:
        return False
    return True


def _unwrapped(fine: Any, coarse: Any) -> Any:
    """`fine`, but for the times in it that are out of its reach."""
    if isinstance(coarse, datetime.datetime):
        return fine if _EARLIEST <= coarse.replace(tzinfo=None) <= _LATEST else coarse
    if isinstance(coarse, dict):
        return {key: _unwrapped(fine[key], value) for key, value in coarse.items()}
    return type(coarse)(map(_unwrapped, fine, coarse)) if isinstance(coarse, list | tuple) else fine


def _values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except ValueError:
        counts, convert = _as_counts(column.type)
        return list(map(convert, column.view(counts).to_pylist()))


def _as_counts(type: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`type` with integers in place of its nanoseconds, and what makes a value of `type` from one of that."""
    if getattr(type, "unit", None) == "ns":
        return pa.int64(), _optional(lambda count: _time(count, type))
    if pa.types.is_struct(type):
        fields = {field.name: _as_counts(field.type) for field in type}
        counts = pa.struct([(name, inner) for name, (inner, _) in fields.items()])
        return counts, _optional(lambda value: {name: fields[name][1](item) for name, item in value.items()})
    if pa.types.is_map(type):
        (keys, key), (items, item) = _as_counts(type.key_type), _as_counts(type.item_type)
        return pa.map_(keys, items), _optional(lambda pairs: [(key(first), item(second)) for first, second in pairs])
    if pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type):
        items, item = _as_counts(type.value_type)
        large = pa.types.is_large_list(type)
        counts = pa.large_list(items) if large else pa.list_(items, getattr(type, "list_size", -1))
        return counts, _optional(lambda values: list(map(item, values)))
    return type, lambda value: value


def _optional(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else convert(value)


def _time(nanoseconds: int, type: Any) -> Any:
    """Python's own type if that can hold it, and else NumPy's, which has no zone and counts in UTC."""
    if nanoseconds % 1000 == 0:
        return pa.scalar(nanoseconds, type).as_py()
    return np.datetime64(nanoseconds, "ns") if pa.types.is_timestamp(type) else np.timedelta64(nanoseconds, "ns")
