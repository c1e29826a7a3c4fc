"""The JSON form of the values that JSON has no type for. `stream_response` and `write_jsonl` share it."""

import base64
import dataclasses
import datetime
import decimal
import enum
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncpipe._codec.scalars import is_uuid
from asyncpipe._elements.structure import is_jax_array, is_tensor


def is_model(value: Any) -> bool:
    """Whether `value` is a pydantic model. This never imports pydantic."""
    return isinstance(value, getattr(sys.modules.get("pydantic.main"), "BaseModel", ()))


def is_missing(value: Any) -> bool:
    """Whether `value` is one of pandas' two stand-ins for None. This never imports pandas."""
    return any(value is getattr(sys.modules.get("pandas"), name, None) for name in ("NA", "NaT"))


def json_form(value: Any) -> Any:
    """`value`, whose type JSON lacks, as one that it has. What is inside may need converting in turn.

    >>> json_form(np.arange(2)), json_form(b"hi"), json_form(datetime.date(2020, 1, 2))
    ([0, 1], 'aGk=', '2020-01-02')
    """
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind == "M":  # `tolist` would give integers for the finest units of time.
            return np.asanyarray(value).astype(str).tolist()
        if value.dtype.kind == "m":  # Likewise. As Python's durations they are refused in turn.
            return value.astype("timedelta64[us]").tolist()
        if value.dtype.names:  # Its fields may be times.
            records: Any = np.asarray(value)
            return list(records) if records.ndim else [records[name] for name in value.dtype.names]
        if value.dtype.kind == "f":  # `tolist` would leave a long double as it is.
            return value.astype(float).tolist()
        return value.tolist()
    if is_missing(value):
        return None
    if isinstance(value, (bytes, bytearray, memoryview)):
        return base64.b64encode(value).decode()
    if isinstance(value, (set, frozenset)):
        return list(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (decimal.Decimal, os.PathLike)) or is_uuid(value):
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_model(value):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if is_tensor(value) or is_jax_array(value):
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form; convert it in a map")
