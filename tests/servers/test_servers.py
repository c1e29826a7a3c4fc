"""Pipelines inside real aiohttp and FastAPI servers: disconnects, SIGTERM, and a crawler's pace."""

import asyncio
import contextlib
import json
import random
import socket
import subprocess
import sys
from collections import Counter

import aiohttp
import pytest
import uvicorn
from aiohttp import test_utils, web
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import asyncpipe as ap
from asyncpipe.service import stream_response
from tests.support.helpers import until
from tests.support.processes import ROOT


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
@pytest.mark.parametrize("kind", ["aiohttp", "fastapi"])
async def test_a_service_that_drains_on_sigterm_loses_nothing(kind):
    command = [sys.executable, "-m", "tests.servers.workers", kind]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(await asyncio.to_thread(server.stdout.readline))
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:

                async def add(count):
                    async with session.post(f"/{count}") as reply:
                        return await reply.json()

                await add(50_000)
                while await add(0) > 50_000 - 20:
                    await asyncio.sleep(0.01)
            server.terminate()
            output, errors = await asyncio.to_thread(server.communicate, timeout=60)
        finally:
            server.kill()
    report = json.loads(output)
    assert (report["stored"] + report["queued"], errors) == (list(range(50_000)), "")
    assert len(report["stored"]) >= 20 and report["queued"]


@contextlib.asynccontextmanager
async def connection(log):
    try:
        yield
    finally:
        log.append("connection released")


def rows(log, pause):
    async def cursor():
        try:
            while True:
                yield "x" * 50_000
                await asyncio.sleep(pause)
        finally:
            await asyncio.sleep(0.05)
            log.append("cursor closed")

    return ap.from_iterable(cursor).prefetch(2)


@contextlib.asynccontextmanager
async def fastapi_server(log, pause):
    async def body():
        async with connection(log), rows(log, pause).open() as it:
            async for row in it:
                yield row

    api = FastAPI()
    api.get("/")(lambda: StreamingResponse(body()))
    server = uvicorn.Server(uvicorn.Config(api, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server.should_exit = True
        await serving


@contextlib.asynccontextmanager
async def aiohttp_server(log, pause):
    async def handler(request):
        async with connection(log):
            return await stream_response(request, rows(log, pause))

    app = web.Application()
    app.router.add_get("/", handler)
    async with test_utils.TestServer(app) as server:
        yield server.make_url("/")


@pytest.mark.keeps_resources
@pytest.mark.parametrize("pause", [0.001, 3600])
@pytest.mark.parametrize("server", [aiohttp_server, fastapi_server])
async def test_a_disconnect_closes_the_pipeline_before_the_resources_of_the_handler(server, pause):
    log = []
    async with server(log, pause) as url, aiohttp.ClientSession() as session:
        async with session.get(url) as reply:
            await reply.content.readexactly(100)
            reply.close()
        await until(lambda: len(log) == 2)
    assert log == ["cursor closed", "connection released"]


@pytest.mark.looptime
@pytest.mark.parametrize("calls", [32, ap.AUTOTUNE])
@pytest.mark.parametrize("sloppy", [False, True])
@pytest.mark.parametrize("order", ["by host", "mixed"])
async def test_a_crawler_takes_little_longer_than_its_busiest_host(calls, sloppy, order):
    rnd, running, loop = random.Random(0), Counter(), asyncio.get_running_loop()
    pages = [(host, rnd.uniform(0.05, 0.15)) for host in range(12) for _ in range(150 if host < 2 else 60)]
    if order == "mixed":
        rnd.shuffle(pages)

    async def fetch(page):
        host, seconds = page
        running[host] += 1
        assert running[host] <= 2
        await asyncio.sleep(seconds)
        running[host] -= 1
        return page

    began = loop.time()
    found = await ap.from_items(pages).map(fetch, calls, sloppy=sloppy, key=lambda page: page[0], per_key=2).to_list()
    ideal = max(sum(seconds for host, seconds in pages if host == busy) for busy in range(12)) / 2
    assert sorted(found) == sorted(pages) and loop.time() - began <= 1.2 * ideal
