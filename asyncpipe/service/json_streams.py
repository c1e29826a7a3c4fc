"""`stream_response`: a dataset as lines of JSON or as server-sent events."""

import asyncio
import contextlib
import functools
import json
import logging
from typing import Any, Literal, NamedTuple

from aiohttp import web

from asyncpipe import _checks as checks
from asyncpipe._codec.json_form import json_form
from asyncpipe._codec.wire import error_text
from asyncpipe._engine.failures import Failure
from asyncpipe._runtime.consumer import first_checkpoint
from asyncpipe._sinks.formats.base import Unwritable
from asyncpipe._sinks.formats.json_values import Leniency, converted
from asyncpipe.dataset import Dataset
from asyncpipe.service.runs import STREAMING_HEADERS, ServedRuns, send_while_connected
from asyncpipe.service.settings import SETTINGS

_LOGGER = logging.getLogger("asyncpipe.service")
_ELEMENTS_PER_WRITE = 256  # Encoding a whole run at once could hold the loop for long.
_ENCODER = json.JSONEncoder(allow_nan=False, default=json_form)


class _Framing(NamedTuple):
    """The immutable description of how one format sets JSON values apart. The templates are for `str.format`."""

    content_type: str
    element: str
    error: str
    keep_alive: bytes = b""  # Something that clients ignore, if the format has that.


_FRAMINGS = {
    "ndjson": _Framing("application/x-ndjson", element="{}\n", error="{}\n"),
    "sse": _Framing("text/event-stream", "data: {}\n\n", "event: error\ndata: {}\n\n", keep_alive=b":\n\n"),
}


async def stream_response(
    request: web.Request, dataset: Dataset[Any], *, format: Literal["ndjson", "sse"] = "ndjson"
) -> web.StreamResponse:
    """Stream `dataset` from any aiohttp handler, one JSON value for each line or event. Return the result.

    It runs only as fast as the client reads, and closes when the client leaves. Arrays become lists, bytes base64 text,
    and NaN and infinities null. A failed element is `{"error": {"type": ..., "message": ...}}`, in its place, and
    the logger `asyncpipe.service` gets its traceback.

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
    checks.choice("format", format, tuple(_FRAMINGS))
    framing = _FRAMINGS[format]
    response = web.StreamResponse(headers={"Content-Type": framing.content_type, **STREAMING_HEADERS})
    if request.method != "HEAD":
        runs = ServedRuns(dataset._node, first_checkpoint(dataset._node, epoch=0))
        await send_while_connected(request, response, runs, functools.partial(_write_body, runs, framing, request.path))
    return response


async def _write_body(runs: ServedRuns, framing: _Framing, path: str, response: web.StreamResponse) -> None:
    while True:
        try:
            async with asyncio.timeout(SETTINGS.keep_alive if framing.keep_alive else None) as idle:
                elements = (await anext(runs)).elements
        except StopAsyncIteration:
            return
        except Exception as error:
            if idle.expired():
                await response.write(framing.keep_alive)
                continue
            elements = [Failure(error)]  # The status has been sent, so an error of the whole pass goes in the body too.
        for start in range(0, len(elements), _ELEMENTS_PER_WRITE):
            entries = [_entry(element, framing, path) for element in elements[start : start + _ELEMENTS_PER_WRITE]]
            await response.write("".join(entries).encode())
            await asyncio.sleep(0)  # A write gives the loop a turn only if the client is behind.


def _entry(element: Any, framing: _Framing, path: str) -> str:
    """The line or the event for `element`. One that has no JSON form is sent as a failed one."""
    if type(element) is Failure:
        assert element.error is not None
        return _error_entry(element.error, framing, path, element.location)
    try:
        return framing.element.format(_to_json(element))
    except (TypeError, ValueError, RecursionError) as error:
        return _error_entry(error, framing, path, "in its conversion to JSON")


def _error_entry(error: BaseException, framing: _Framing, path: str, location: str) -> str:
    """The client gets no traceback, so the server's log does."""
    _LOGGER.error("the stream for %r has sent an error %s", path, location or "of its whole pipeline", exc_info=error)
    return framing.error.format(_to_json({"error": {"type": type(error).__name__, "message": error_text(error)}}))


def _to_json(value: Any) -> str:
    with contextlib.suppress(Exception):  # A model's serializer may raise anything.
        return _ENCODER.encode(value)
    try:
        return _ENCODER.encode(converted(value, Leniency.NULL_FLOATS))
    except Unwritable as problem:
        raise TypeError(str(problem)) from None
