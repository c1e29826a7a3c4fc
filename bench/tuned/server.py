"""A server on 127.0.0.1 that answers 32 requests at a time and queues the rest. It runs in a process of its own."""

import asyncio
import contextlib
import socket
import sys

import aiohttp
from aiohttp import web

SLOTS, SECONDS = 32, 0.04


@contextlib.asynccontextmanager
async def fetcher():
    """Gives a coroutine function that has the server echo a number."""
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(sys.executable, __file__, stdin=pipe, stdout=pipe)
    try:
        port = int(await child.stdout.readline())
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def request(x):
                async with session.get(f"http://127.0.0.1:{port}/{x}") as response:
                    return int(await response.read())

            yield request
    finally:
        await child.communicate(b"\n")


async def serve():
    slots = asyncio.Semaphore(SLOTS)

    async def echo(request):
        async with slots:
            await asyncio.sleep(SECONDS)
        return web.Response(text=request.match_info["x"])

    app = web.Application()
    app.router.add_get("/{x}", echo)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=1024).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.readline)  # a line, or the parent's death
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(serve())
