import asyncio
import contextlib
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest
from aiohttp import test_utils

import asyncpipe as ap

SCRIPT = Path(__file__).parents[2] / "examples" / "batching_endpoint.py"
SERVER = """
import runpy, socket, sys
import numpy as np
from aiohttp import web
import asyncpipe as ap

images = ap.count().throttle(200).map(lambda number: np.full(64, number))
app = runpy.run_path(sys.argv[1])["make_app"](lambda batch: batch[:, 0].astype(int), images)
web.run_app(app, sock=socket.socket(fileno=int(sys.argv[2])), shutdown_timeout=0.5, print=None)
"""


@pytest.fixture(autouse=True)
def signing_key(monkeypatch):
    monkeypatch.setenv("ASYNCPIPE_SERVICE_KEY", "the same for every server")


def endpoint(sizes, **options):
    def first_pixel(batch):
        sizes.append(len(batch))
        if (batch < 0).any():
            raise ValueError("the model's own failure")
        return batch[:, 0].astype(int)

    app = runpy.run_path(str(SCRIPT))["make_app"](first_pixel, ap.range(0), **options)
    return test_utils.TestClient(test_utils.TestServer(app))


async def ask(client, pixels):
    async with client.post("/predict", json={"pixels": pixels}) as reply:
        return (await reply.json())["digit"] if reply.ok else f"status {reply.status}"


async def test_full_batches_do_not_wait_and_each_request_gets_its_own_answer():
    sizes = []
    async with endpoint(sizes, batch_size=8, wait=3600) as client:
        answers = await asyncio.gather(ask(client, [1, 2]), *(ask(client, [i] * 64) for i in range(24)))
    assert (answers, sizes) == (["status 400", *range(24)], [8, 8, 8])


@pytest.mark.filterwarnings("ignore:Module globals")  # Python 3.15 says so on logging a frame that runpy made.
async def test_a_lone_request_is_answered_and_a_failed_batch_is_not_the_end():
    sizes = []
    async with endpoint(sizes, batch_size=8, wait=0.01) as client:
        assert [await ask(client, [i] * 64) for i in (5, -1, 7)] == [5, "status 500", 7]
    assert sizes == [1, 1, 1]


@contextlib.asynccontextmanager
async def server_on(listener):
    """It gets SIGTERM at the end of the block."""
    command = [sys.executable, "-c", SERVER, SCRIPT, str(listener.fileno())]
    with subprocess.Popen(command, pass_fds=[listener.fileno()], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield
            server.terminate()
            _, errors = await asyncio.to_thread(server.communicate, timeout=60)
        finally:
            server.kill()
    assert (server.returncode, errors) == (0, "")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
async def test_streams_and_requests_go_on_across_disconnects_and_a_restart():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        remote, numbers = ap.read_remote(f"{url}/service/datasets/images"), []
        async with aiohttp.ClientSession(url) as client, remote.open() as images:
            async with server_on(listener):
                leaving, staying = [await client.get("/digits") for _ in range(2)]
                assert [int(await leaving.content.readline()) for _ in range(5)] == list(range(5))
                leaving.close()
                assert await asyncio.gather(*(ask(client, [i] * 64) for i in range(20))) == list(range(20))
                numbers += [(await anext(images))[0] for _ in range(5)]
            with pytest.raises(aiohttp.ClientPayloadError):  # It cannot take a part for the whole.
                await staying.read()
            async with server_on(listener):
                while not await is_streaming(client):
                    numbers.append((await anext(images))[0])
                numbers += [(await anext(images))[0] for _ in range(20)]
                assert await ask(client, [7] * 64) == 7
    assert numbers == list(range(len(numbers)))


async def is_streaming(client):
    async with client.get("/service/status") as reply:
        return any(stream["elements"] for stream in (await reply.json())["streams"])


def test_the_demonstration():
    result = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    requests, calls, accuracy = map(float, re.findall(r"[\d.]+", result.stdout))
    assert calls < requests == 300 and accuracy > 0.9
