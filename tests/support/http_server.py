"""A web server on 127.0.0.1 that misbehaves on request, and ways to wait for the clients that read from it."""

import asyncio
import collections
import threading
import zlib
from urllib.parse import quote

from aiohttp import web

from asyncpipe._io.remote.client import open_client_count, run_on_io_loop
from tests.support.helpers import until

HANG_TIMEOUT = 60  # Seconds. Nothing here takes nearly as long, even on a busy machine, unless it hangs.


class Server:
    """Serves `files` from an event loop on a thread of its own. A test sets its attributes between requests.

    Attributes:
        files: The contents of each file, by its path. A folder gets an index page.
        faults: What goes wrong with the next GET requests, one item for each. An item is a status, or a coroutine
            function like `send`, which either writes to the response that it is given or returns another.
        requests: Every request so far.
        ranges: Whether the Range header is obeyed.
        tags: Whether responses have an ETag.
        missing: The status for a path that is not a file. Unless it is 404, folders get it too.
    """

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
        """Run `coroutine` on the server's loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(HANG_TIMEOUT)

    def add(self, name, data):
        """Add or replace a file, and return its URL."""
        self.files[name] = data
        return f"{self.url}/{name}"

    def offsets(self):
        """The first byte that each GET so far has asked for."""
        return [request.http_range.start or 0 for request in self.requests if request.method == "GET"]

    def bounded_lengths(self):
        """The number of bytes that each request so far has asked for, if it named a last byte."""
        spans = [request.http_range for request in self.requests]
        return [span.stop - span.start for span in spans if span.stop is not None]

    def take_traffic(self):
        """The bytes that the GET requests since the last call have asked for, of files that exist."""
        requests, self.requests = self.requests, []
        gets = [request for request in requests if request.method == "GET"]
        return sum(len(range(len(self.files.get(get.match_info["name"], b"")))[get.http_range]) for get in gets)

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
            return self._index_page(name)
        data = self.files[name]
        response = web.StreamResponse(headers={"ETag": f'"{zlib.crc32(data)}"'} if self.tags else {})
        start = request.http_range.start if self.ranges else None
        if start is not None:
            if start >= len(data):
                return web.Response(status=416)
            stop = min(request.http_range.stop or len(data), len(data))
            response.set_status(206)
            response.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            data = data[start:stop]
        response.content_length = len(data)
        if request.method == "HEAD":
            return response
        answer = await (fault or send)(request, response, data)
        return response if answer is None else answer

    def _index_page(self, name):
        folder = name.rstrip("/") + "/"
        links = [f'<a href="{quote(file.removeprefix(folder))}">' for file in self.files if file.startswith(folder)]
        status = 200 if links and self.missing == 404 else self.missing
        return web.Response(text="".join(links), content_type="text/html", status=status)


async def send(request, response, data):
    """Answer normally."""
    await response.prepare(request)
    await response.write(data)


def cut(length, then=lambda: None):
    """A fault that sends `length` bytes, calls `then`, and closes the connection."""

    async def fault(request, response, data):
        await send(request, response, data[:length])
        then()
        request.transport.close()

    return fault


def stall(length, disconnected=None):
    """A fault that goes silent after `length` bytes. It sets the event `disconnected` when the client hangs up."""

    async def fault(request, response, data):
        await send(request, response, data[:length])
        try:
            await asyncio.Event().wait()
        finally:
            if disconnected is not None:
                disconnected.set()

    return fault


def wait_for_idle_io_loop():
    """Block until every task on fsspec's I/O loop has ended."""

    async def wait():
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)

    run_on_io_loop(wait()).result(HANG_TIMEOUT)


def wait_for_clients_to_close():
    """Block until every HTTP and S3 client has closed itself. A dropped iterator releases its client a moment later."""
    run_on_io_loop(until(lambda: open_client_count() == 0, HANG_TIMEOUT)).result()
    wait_for_idle_io_loop()
    assert open_client_count() == 0


def s3_options(endpoint):
    """Storage options for an S3 server at `endpoint`. Both credentials contain "SECRET", for tests to look for."""
    return {
        "key": "SECRETKEY",
        "secret": "SECRET",
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "us-east-1"},
    }
