"""Any value in JSON's own types. `json` is quicker, but it converts no key and no NaN, and its errors name no field."""

import enum
import math
import reprlib
from typing import Any

from asyncpipe._codec.json_form import json_form
from asyncpipe._elements.structure import FieldPath, describe_field
from asyncpipe._sinks.formats.base import Unwritable, kind_of

_KEYS = (str, int, float, type(None))  # `json` spells these itself.

_shorten = reprlib.Repr()
_shorten.maxstring = _shorten.maxother = 1000
short_repr = _shorten.repr


class Leniency(enum.Enum):
    """What becomes of a part that JSON cannot hold."""

    NONE = enum.auto()  # It is refused.
    NULL_FLOATS = enum.auto()  # A NaN or an infinity becomes None, and all else is refused.
    REPR = enum.auto()  # It becomes its `repr`.


def converted(value: Any, leniency: Leniency, path: FieldPath = ()) -> Any:
    """A copy of `value` in JSON's own types, keys included. Raises `Unwritable`."""
    if isinstance(value, float) and not math.isfinite(value):
        if leniency is Leniency.NONE:
            raise Unwritable(f"{describe_field(path)} is {value}, which JSON cannot hold; make it None or a string")
        return repr(float(value)) if leniency is Leniency.REPR else None
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [converted(item, leniency, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return _converted_dict(value, leniency, path)
    try:
        form = json_form(value)
    except Exception as error:  # A model's serializer may raise anything.
        if leniency is Leniency.REPR:
            return short_repr(value)
        cause = "" if type(error) is TypeError else f" ({error})"
        problem = f"is {kind_of(value)}, which has no JSON form{cause}"
        raise Unwritable(f"{describe_field(path)} {problem}; convert it") from None
    return converted(form, leniency, path)


def _converted_dict(value: dict[Any, Any], leniency: Leniency, path: FieldPath) -> dict[Any, Any]:
    result = {}
    for key, item in value.items():
        name = converted(key, leniency, (*path, key))
        if not isinstance(name, _KEYS) or name in result:
            if leniency is not Leniency.REPR:
                problem = f"has the key {key!r:.100}, which JSON cannot hold"
                raise Unwritable(f"{describe_field(path)} {problem}; use a string")
            name = repr(key)
        result[name] = converted(item, leniency, (*path, key))
    return result
