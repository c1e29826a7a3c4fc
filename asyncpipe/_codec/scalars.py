"""The standard library's value types as lists of plain values, for the codec."""

import datetime
import decimal
import functools
import pathlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class ScalarType(NamedTuple):
    """The immutable rules for storing one type. The tag and the order of the parts are a stored format."""

    tag: int
    to_parts: Callable[[Any], list[Any]]
    from_parts: Callable[..., Any]  # It gets the parts as arguments, and they are untrusted.


def has_storable_zone(value: datetime.datetime | datetime.time) -> bool:
    """Whether the time zone, if any, is a fixed offset or a named `ZoneInfo`."""
    zone: Any = value.tzinfo
    if zone is None or type(zone) is datetime.timezone:
        return True
    return type(zone) is getattr(sys.modules.get("zoneinfo"), "ZoneInfo", None) and zone.key in _zone_names()


def is_uuid(value: Any) -> bool:
    """Subclasses count, as database drivers give those. This never imports `uuid`, which is slow."""
    return isinstance(value, getattr(sys.modules.get("uuid"), "UUID", ()))


def build_uuid(data: Any) -> Any:
    import uuid

    return _only_from(bytes, lambda data: uuid.UUID(bytes=data))(data)


@functools.cache
def _zone_names() -> set[str]:
    import zoneinfo  # It is slow to import, and rarely needed.

    return zoneinfo.available_timezones()


def _time_parts(value: Any) -> list[Any]:
    """A time, or the time of a datetime. Its zone is None, a `ZoneInfo`'s key, or the arguments of a `timezone`."""
    zone = value.tzinfo
    if zone is not None:
        zone = zone.key if hasattr(zone, "key") else list(zone.__getinitargs__())
    return [zone, value.fold, value.hour, value.minute, value.second, value.microsecond]


def _date_parts(value: datetime.date) -> list[Any]:
    return [value.year, value.month, value.day]


def _text_parts(value: Any) -> list[str]:
    return [str(value)]


def _int_parts(value: int) -> list[bytes]:
    return [value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)]


def _build_zone(stored: Any) -> datetime.tzinfo | None:
    if stored is None:
        return None
    if type(stored) is list:
        return datetime.timezone(*stored)
    if stored not in _zone_names():  # `ZoneInfo` would open whichever file the data names.
        raise LookupError(f"the time zone {stored!r} is unknown here; install the tzdata package")
    return sys.modules["zoneinfo"].ZoneInfo(stored)  # type: ignore[no-any-return]


def _build_time(zone: Any, fold: int, hour: int, minute: int, second: int, microsecond: int) -> datetime.time:
    return datetime.time(hour, minute, second, microsecond, _build_zone(zone), fold=fold)


def _build_date(year: int, month: int, day: int) -> datetime.date:
    return datetime.date(year, month, day)


def _build_datetime(year: int, month: int, day: int, *time_parts: Any) -> datetime.datetime:
    return datetime.datetime.combine(datetime.date(year, month, day), _build_time(*time_parts))


def _only_from(expected: type, constructor: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`constructor`, restricted to one type of argument. Otherwise a few bytes could ask for `bytearray(10**12)`."""

    def build(stored: Any) -> Any:
        if type(stored) is not expected:
            raise ValueError(f"expected {expected.__name__}, found {type(stored).__name__}")
        return constructor(stored)

    return build


TYPES: dict[type, ScalarType] = {
    # msgpack packs an int of up to 64 bits itself.
    int: ScalarType(16, _int_parts, _only_from(bytes, lambda data: int.from_bytes(data, "big", signed=True))),
    complex: ScalarType(17, lambda number: [number.real, number.imag], complex),
    bytearray: ScalarType(18, lambda data: [bytes(data)], _only_from(bytes, bytearray)),
    decimal.Decimal: ScalarType(19, _text_parts, _only_from(str, decimal.Decimal)),
    datetime.date: ScalarType(20, _date_parts, _build_date),
    datetime.time: ScalarType(21, _time_parts, _build_time),
    datetime.datetime: ScalarType(22, lambda value: _date_parts(value) + _time_parts(value), _build_datetime),
    datetime.timedelta: ScalarType(23, lambda span: [span.days, span.seconds, span.microseconds], datetime.timedelta),
    type(pathlib.Path()): ScalarType(24, _text_parts, _only_from(str, pathlib.Path)),
    pathlib.PurePosixPath: ScalarType(25, _text_parts, _only_from(str, pathlib.PurePosixPath)),
    pathlib.PureWindowsPath: ScalarType(26, _text_parts, _only_from(str, pathlib.PureWindowsPath)),
    # Stored like other NumPy scalars, or converted by `str` and `bytes`, these two would lose their trailing NULs.
    np.str_: ScalarType(27, lambda text: ["".join(text)], _only_from(str, np.str_)),
    np.bytes_: ScalarType(28, lambda data: [bytes(memoryview(data))], _only_from(bytes, np.bytes_)),
}
