"""Ends a response's pipeline when its client has gone. By default aiohttp tells a handler only when it next writes."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from aiohttp import web

from asyncpipe._runtime.iterators import RunIterator
from asyncpipe._util.tasks import start_task, stop_task

STREAMING = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # the second keeps nginx from collecting the body
_LOOK_EVERY = 0.1


async def while_connected(
    request: web.Request,
    response: web.StreamResponse,
    iterator: RunIterator,
    send: Callable[[web.StreamResponse], Awaitable[None]],
    stopping: Callable[[], bool] = lambda: False,
) -> None:
    """Have `send` write the body, and close `iterator`.

    A body that is not complete is broken off, so that no client takes a part for the whole.
    """

    async def work() -> None:
        await response.prepare(request)
        await send(response)
        await response.write_eof()

    task = start_task(work(), "stream")
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # the handler may be cancelled first
    try:
        while not task.done() and request.transport and not request.transport.is_closing() and not stopping():
            await asyncio.wait([task], timeout=_LOOK_EVERY)
    finally:
        if (not task.done() or task.cancelled() or task.exception()) and request.transport is not None:
            request.transport.abort()
        stop_task(task)
        await asyncio.wait([task])
        await iterator.aclose()
    if not task.cancelled():
        with contextlib.suppress(ConnectionError):
            task.result()
