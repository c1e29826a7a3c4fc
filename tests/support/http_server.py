"""A web server on loopback that misbehaves on request."""

import asyncio
import collections
import threading
import zlib
from urllib.parse import quote

from aiohttp import web


class Server:
    """Serves `files`. Each GET first takes a fault from `faults`: a status, or a function that may answer for it."""

    def __init__(self):
        self.files = {}
        self.faults = collections.deque()
        self.requests = []
        self.ranges = True
        self.tags = True
        self.missing = 404
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.url = self.run(self._start())

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(20)

    def add(self, name, data):
        self.files[name] = data
        return f"{self.url}/{name}"

    def offsets(self):
        return [request.http_range.start or 0 for request in self.requests if request.method == "GET"]

    def close(self):
        self.run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        app = web.Application()
        app.router.add_get("/{name:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=512).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, request):
        self.requests.append(request)
        name = request.match_info["name"]
        fault = self.faults.popleft() if self.faults and request.method == "GET" else None
        if isinstance(fault, int):
            return web.Response(status=fault)
        if name not in self.files:
            folder = name.rstrip("/") + "/"
            links = [f'<a href="{quote(file.removeprefix(folder))}">' for file in self.files if file.startswith(folder)]
            return web.Response(
                text="".join(links),
                content_type="text/html",
                status=200 if links and self.missing == 404 else self.missing,
            )
        data = self.files[name]
        response = web.StreamResponse(headers={"ETag": f'"{zlib.crc32(data)}"'} if self.tags else {})
        if self.ranges and (start := request.http_range.start) is not None:
            if start >= len(data):
                return web.Response(status=416)
            response.set_status(206)
            response.headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            data = data[start:]
        response.content_length = len(data)
        if request.method == "HEAD":
            return response
        answer = await (fault or send)(request, response, data)
        return response if answer is None else answer


async def send(request, response, data):
    await response.prepare(request)
    await response.write(data)


def cut(length, then=lambda: None):
    async def fault(request, response, data):
        await send(request, response, data[:length])
        then()
        request.transport.close()

    return fault


def stall(length, left=None):
    """Goes silent after `length` bytes, and sets the event `left` when the client hangs up."""

    async def fault(request, response, data):
        await send(request, response, data[:length])
        try:
            await asyncio.Event().wait()
        finally:
            if left is not None:
                left.set()

    return fault


def s3_options(endpoint):
    return {
        "key": "SECRETKEY",
        "secret": "SECRET",
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "us-east-1"},
    }
