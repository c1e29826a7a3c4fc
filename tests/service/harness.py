"""Servers on the loopback interface, and helpers for reading from them."""

import asyncio
import contextlib
import io

import aiohttp
from aiohttp import web

from asyncpipe._codec import frames, wire
from asyncpipe.service import make_app

# Seconds that no test waits out, for a timeout that must not fire however long the machine stalls.
NEVER = 3600


class Service:
    """A service that can be stopped, and started again on the same port."""

    def __init__(self, datasets, options):
        self.datasets = datasets
        self.options = options
        self.port = 0
        self.runner = None

    @property
    def base(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"{self.base}/datasets/data"

    async def start(self):
        self.runner = web.AppRunner(make_app(self.datasets, **self.options), shutdown_timeout=NEVER)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self.runner.addresses[0][1]

    async def stop(self):
        runner = self.runner
        self.runner = None
        if runner is not None:
            await runner.cleanup()

    async def restart(self):
        await self.stop()
        await self.start()

    async def status(self):
        async with aiohttp.ClientSession() as session, session.get(f"{self.base}/status") as reply:
            return await reply.json()

    async def is_idle(self):
        return not (await self.status())["streams"]

    async def is_busy(self):
        return not await self.is_idle()


class Proxy:
    """Passes on as many bytes of each reply as `budget()` says; then it cuts, stalls or garbles."""

    def __init__(self, service, budget, then="cut"):
        self.service = service
        self.budget = budget
        self.then = then
        self.connections = 0
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connected, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/datasets/data"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _connected(self, reader, writer):
        self.connections += 1
        task = asyncio.create_task(self._relay(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(lambda _: writer.close())

    async def _relay(self, client_reader, client):
        reader, server = await asyncio.open_connection("127.0.0.1", self.service.port)
        upward = asyncio.create_task(self._copy(client_reader, server, 1 << 60))
        try:
            await self._copy(reader, client, self.budget())
            if self.then == "stall":
                await upward
            elif self.then == "garble" and (byte := await reader.read(1)):
                client.write(bytes([byte[0] ^ 0x55]))
                await self._copy(reader, client, 1 << 60)
        finally:
            upward.cancel()
            server.close()
            client.close()
            await asyncio.gather(
                server.wait_closed(), client.wait_closed(), return_exceptions=True
            )  # A reset is usual.

    async def _copy(self, reader, writer, left):
        with contextlib.suppress(ConnectionError):
            while left and (data := await reader.read(min(left, 1 << 16))):
                left -= len(data)
                writer.write(data)
                await writer.drain()


async def until(condition):
    """Wait for `condition`, which may be a coroutine function. Only pytest's own timeout ends the wait."""
    while not (await met if asyncio.iscoroutine(met := condition()) else met):
        await asyncio.sleep(0.01)


async def until_blocked(runner, progress):
    """Wait until the server's socket is full, and `progress()` has stopped for good, or has run away past 200.

    The client, the server and the pipeline share one loop, so none can lag behind the others. We count turns of that
    loop and not seconds, so a stall of the machine does not pass for a pipeline that has stopped.
    """

    def is_full():
        transports = [connection.transport for connection in runner.server.connections]
        return any(transport.get_write_buffer_size() for transport in transports if transport is not None)

    quiet_turns = 0
    while quiet_turns < 100 and progress() <= 200:
        before = progress()
        await asyncio.sleep(0.002)
        quiet_turns = quiet_turns + 1 if is_full() and progress() == before else 0


async def outcomes(iterator, limit=None):
    """Up to `limit` elements, with errors in their places."""
    found = []
    while len(found) != limit:
        try:
            found.append(await anext(iterator))
        except StopAsyncIteration:
            break
        except Exception as error:
            found.append(error)
    return found


async def read(dataset, limit=None, **opening):
    """The outcomes of one pass, and its state after them."""
    async with dataset.open(**opening) as iterator:
        return await outcomes(iterator, limit), iterator.save()


async def fetch(url, body=None, headers=None, **query):
    async with aiohttp.ClientSession() as session:
        method = "GET" if body is None else "POST"
        async with session.request(method, url, params=query, data=body and io.BytesIO(body), headers=headers) as reply:
            return reply.status, await reply.read()


def messages(body):
    file, found = io.BytesIO(body), []
    while file.tell() < len(body):
        found.append(wire.decode(frames.read(file, len(body))))
    return found
