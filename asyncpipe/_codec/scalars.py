"""The standard library's value types as lists of plain values, for the codec."""

import datetime
import decimal
import functools
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def has_plain_zone(value: datetime.datetime | datetime.time) -> bool:
    """Whether the time zone, if any, is a fixed offset or a named `ZoneInfo`."""
    zone: Any = value.tzinfo
    if zone is None or type(zone) is datetime.timezone:
        return True
    return type(zone) is getattr(sys.modules.get("zoneinfo"), "ZoneInfo", None) and zone.key in _zone_names()


@functools.cache
def _zone_names() -> set[str]:
    import zoneinfo  # slow to import, and rarely needed

    return zoneinfo.available_timezones()


def _clock(value: Any) -> list[Any]:
    zone = value.tzinfo
    if zone is not None:
        zone = zone.key if hasattr(zone, "key") else list(zone.__getinitargs__())
    return [zone, value.fold, value.hour, value.minute, value.second, value.microsecond]


def _zone(stored: Any) -> datetime.tzinfo | None:
    if stored is None:
        return None
    if type(stored) is list:
        return datetime.timezone(*stored)
    if stored not in _zone_names():  # `ZoneInfo` would open whichever file the data names
        raise LookupError(f"the time zone {stored!r} is unknown here; install the tzdata package")
    return sys.modules["zoneinfo"].ZoneInfo(stored)  # type: ignore[no-any-return]


def _time(zone: Any, fold: int, hour: int, minute: int, second: int, microsecond: int) -> datetime.time:
    return datetime.time(hour, minute, second, microsecond, _zone(zone), fold=fold)


def _datetime(year: int, month: int, day: int, *clock: Any) -> datetime.datetime:
    return datetime.datetime.combine(datetime.date(year, month, day), _time(*clock))


def _from(kind: type, make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # These constructors also take other arguments: `bytearray(10**12)` is not a short piece of data.
    def checked(stored: Any) -> Any:
        if type(stored) is not kind:
            raise ValueError(f"expected {kind.__name__}, found {type(stored).__name__}")
        return make(stored)

    return checked


def _text(value: Any) -> list[str]:
    return [str(value)]


# For each type: its tag, which is part of the stored format, how to take it apart and how to put it together.
TYPES: dict[type, tuple[int, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    int: (
        16,
        lambda n: [n.to_bytes(n.bit_length() // 8 + 1, "big", signed=True)],
        _from(bytes, lambda data: int.from_bytes(data, "big", signed=True)),
    ),
    complex: (17, lambda z: [z.real, z.imag], complex),
    bytearray: (18, lambda data: [bytes(data)], _from(bytes, bytearray)),
    decimal.Decimal: (19, _text, _from(str, decimal.Decimal)),
    datetime.date: (20, lambda day: [day.year, day.month, day.day], lambda y, m, d: datetime.date(y, m, d)),
    datetime.time: (21, _clock, _time),
    datetime.datetime: (22, lambda when: [when.year, when.month, when.day, *_clock(when)], _datetime),
    datetime.timedelta: (23, lambda span: [span.days, span.seconds, span.microseconds], datetime.timedelta),
    type(pathlib.Path()): (24, _text, _from(str, pathlib.Path)),
    pathlib.PurePosixPath: (25, _text, _from(str, pathlib.PurePosixPath)),
    pathlib.PureWindowsPath: (26, _text, _from(str, pathlib.PureWindowsPath)),
    # As arrays, these two would lose their trailing zeros.
    np.str_: (27, lambda text: ["".join(text)], _from(str, np.str_)),
    np.bytes_: (28, lambda data: [bytes(memoryview(data))], _from(bytes, np.bytes_)),
}
