"""Serves a folder on 127.0.0.1 from a process of its own, with a delay before each answer, and counts the traffic."""

import asyncio
import contextlib
import json
import subprocess
import sys
import urllib.request

from aiohttp import web

LATENCY = 0.03


@contextlib.contextmanager
def serving(folder):
    with subprocess.Popen([sys.executable, __file__, folder], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def take_traffic(url):
    """The requests since the last call, and the bytes that their answers have or would have had."""
    with urllib.request.urlopen(f"{url}/traffic") as reply:
        return json.load(reply)


async def _serve(folder):
    traffic = {"requests": 0, "bytes": 0}

    async def report(request):
        reply = web.json_response(traffic)
        traffic.update(requests=0, bytes=0)
        return reply

    async def send(request):
        await asyncio.sleep(LATENCY)
        path = f"{folder}/{request.match_info['name']}"
        return await _reply(request, path, traffic)

    app = web.Application()
    app.add_routes([web.get("/traffic", report), web.get(r"/{name:\w+/[\w.-]+(/[\w.-]+)?}", send)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


async def _reply(request, path, traffic):
    """aiohttp's `FileResponse` takes two trips to a thread, which would cost the client a good part of a core."""
    traffic["requests"] += 1
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError:
        return web.Response(status=404)
    with file:
        size = file.seek(0, 2)
        part = range(size)[request.http_range]
        response = web.StreamResponse(headers={"ETag": f'"{size}"', "Accept-Ranges": "bytes"})
        response.content_length = len(part)
        if "Range" in request.headers:
            response.set_status(206 if part else 416)
            response.headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
        with contextlib.suppress(ConnectionError, RuntimeError):  # The client has left.
            await response.prepare(request)
            if request.method == "GET" and part:
                traffic["bytes"] += len(part)
                await asyncio.get_running_loop().sendfile(request.transport, file, part.start, len(part))
        return response


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
