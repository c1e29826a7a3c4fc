"""Serves a folder on 127.0.0.1, with a delay before each answer, as an object store has."""

import asyncio
import contextlib

from aiohttp import web
from anyio.from_thread import start_blocking_portal


@contextlib.asynccontextmanager
async def _site(folder, latency):
    @web.middleware
    async def delay(request, handler):
        await asyncio.sleep(latency)
        return await handler(request)

    app = web.Application(middlewares=[delay])
    app.router.add_static("/", folder)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextlib.contextmanager
def serving(folder, latency):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(_site(folder, latency)) as url:
        yield url
