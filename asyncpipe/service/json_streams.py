"""`stream_response`: a dataset as lines of JSON or as server-sent events."""

import asyncio
import base64
import dataclasses
import datetime
import decimal
import functools
import json
import math
import os
import uuid
from typing import Any, Literal

import numpy as np
from aiohttp import web

from asyncpipe import _checks as checks
from asyncpipe._codec.wire import error_text
from asyncpipe._engine.failures import Failure
from asyncpipe._runtime.consumer import first_checkpoint
from asyncpipe.dataset import Dataset
from asyncpipe.service.disconnect import STREAMING, while_connected
from asyncpipe.service.runs import ServedRuns

KEEP_ALIVE = 15.0  # seconds after which an idle stream of events gets a comment, so that proxies leave it open
_CONTENT_TYPES = {"ndjson": "application/x-ndjson", "sse": "text/event-stream"}
_ELEMENT = {"ndjson": "{}\n", "sse": "data: {}\n\n"}
_ERROR = {"ndjson": "{}\n", "sse": "event: error\ndata: {}\n\n"}


async def stream_response(
    request: web.Request, dataset: Dataset[Any], *, format: Literal["ndjson", "sse"] = "ndjson"
) -> web.StreamResponse:
    """Stream `dataset` from any aiohttp handler, one JSON value for each line or event. Return the result.

    It runs only as fast as the client reads, and closes when the client leaves. Arrays become lists, bytes base64 text,
    and NaN and infinities null. A failed element is `{"error": {"type": ..., "message": ...}}`, in its place.

    >>> from aiohttp import test_utils, web
    >>> async def handler(request):
    ...     return await stream_response(request, ap.range(4).batch(2))
    >>> async def get():
    ...     app = web.Application()
    ...     app.router.add_get("/", handler)
    ...     async with test_utils.TestClient(test_utils.TestServer(app)) as client:
    ...         return await (await client.get("/")).text()
    >>> asyncio.run(get())
    '[0, 1]\\n[2, 3]\\n'
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset must be a Dataset, not {type(dataset).__name__}; for an iterable, use from_iterable")
    checks.choice("format", format, tuple(_CONTENT_TYPES))
    response = web.StreamResponse(headers={"Content-Type": _CONTENT_TYPES[format], **STREAMING})
    if request.method != "HEAD":
        runs = ServedRuns(dataset._node, first_checkpoint(dataset._node, 0))
        await while_connected(request, response, runs, functools.partial(_send, runs, format))
    return response


async def _send(runs: ServedRuns, format: str, response: web.StreamResponse) -> None:
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE if format == "sse" else None) as patience:
                elements = (await anext(runs)).elements
        except StopAsyncIteration:
            return
        except Exception as error:
            if patience.expired():
                await response.write(b":\n\n")
                continue
            elements = [Failure(error)]
        for start in range(0, len(elements), 256):
            await response.write("".join(_entry(x, format) for x in elements[start : start + 256]).encode())
            await asyncio.sleep(0)


def _entry(element: Any, format: str) -> str:
    if type(element) is Failure:
        error = element.error
    else:
        try:
            return _ELEMENT[format].format(_json(element))
        except (TypeError, ValueError, RecursionError) as refusal:
            error = refusal
    assert error is not None
    return _ERROR[format].format(_json({"error": {"type": type(error).__name__, "message": error_text(error)}}))


def _json(value: Any) -> str:
    try:
        return _ENCODER.encode(value)
    except (TypeError, ValueError):  # JSON has no NaN, and the encoder does not ask about floats or keys
        return _ENCODER.encode(_strict(value))


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {_strict(key): _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_strict, value))
    return value if value is None or isinstance(value, (str, int)) else _strict(_simpler(value))


def _simpler(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind == "M":
            return np.asarray(value).astype(str).tolist()
        return value.astype(float).tolist() if value.dtype.kind == "f" else value.tolist()
    if isinstance(value, (bytes, bytearray, memoryview)):
        return base64.b64encode(value).decode()
    if isinstance(value, (set, frozenset)):
        return list(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (decimal.Decimal, os.PathLike, uuid.UUID)):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form; convert it in a map")


_ENCODER = json.JSONEncoder(allow_nan=False, default=_simpler)
