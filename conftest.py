"""What every test and doctest gets: a check for leaks, and a guard that keeps sockets on this machine."""

import asyncio
import gc
import importlib.util
import ipaddress
import os
import socket
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import pytest_asyncio

os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULTS_MODE="legacy")

import asyncpipe
from asyncpipe._executors.process import stop_idle_workers
from asyncpipe._util import clock
from asyncpipe._util import threads as pool

PATIENCE = 10

if importlib.util.find_spec("lightning") is None:  # `make test-trainers` has an environment for these.
    collect_ignore = ["tests/trainers", "asyncpipe/lightning.py", "asyncpipe/huggingface"]

for _name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[_name]  # the tests' servers are on this machine


def _stay_local(event, args):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
        if isinstance(host, str) and host != "localhost" and not _is_loopback(host):
            raise RuntimeError(f"tests use 127.0.0.1 only, not {host!r}")


def _is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


sys.addaudithook(_stay_local)
asyncio.set_event_loop(None)  # or pytest-asyncio makes a default loop, which the next asyncio.run drops unclosed


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="make every loop a uvloop")


def pytest_configure(config):
    if config.getoption("--uvloop"):
        import fsspec.asyn
        import uvloop

        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
        asyncio.run_coroutine_threadsafe(_open_what_libuv_keeps(), fsspec.asyn.get_loop()).result()
        asyncio.set_event_loop(None)


async def _open_what_libuv_keeps():
    """A loop sets a spare descriptor aside at its first connection, and fsspec's loop never ends."""
    ours, theirs = socket.socketpair()
    with theirs:
        _, writer = await asyncio.open_connection(sock=ours)
        writer.close()
        await writer.wait_closed()


@pytest.fixture(autouse=True)
def _doctest_names(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(ap=asyncpipe, np=np, asyncio=asyncio, folder=request.getfixturevalue("tmp_path"))


class Stopwatch:
    """The clock by which a pass judges that user code holds the loop. It stands still until a test moves it."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def stopwatch():
    """With this, a stall of a busy machine cannot bring a warning. To seem slow, a function calls `advance`."""
    stopwatch = Stopwatch()
    with clock.injected(stopwatch):
        yield stopwatch


def _resources():
    process = psutil.Process()
    idle = len(pool._idle)  # these wait a moment for more work, and then end by themselves
    threads = [thread.name for thread in threading.enumerate()]
    return {
        "threads": len(threads) - idle,
        "descriptors": process.num_fds() if hasattr(process, "num_fds") else 0,
        "processes": len(process.children()),
    }


@pytest.fixture(autouse=True)
def _no_leaks(request):
    """Fixtures of wider scope are set up before this one, so what they hold is not counted."""
    before = _resources()
    yield
    if request.node.get_closest_marker("keeps_resources") or request.node.name == "asyncpipe.dask.DaskExecutor":
        return
    deadline = time.monotonic() + PATIENCE
    while True:
        stop_idle_workers()
        leaked = {kind: count - before[kind] for kind, count in _resources().items() if count > before[kind]}
        if not leaked:
            return
        if time.monotonic() > deadline:
            pytest.fail(f"left behind: {leaked}; threads: {[thread.name for thread in threading.enumerate()]}")
        if time.monotonic() > deadline - PATIENCE + 0.2:
            gc.collect()  # for the test's own cycles; tests of prompt clean-up turn the collector off themselves
        time.sleep(0.01)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("--uvloop") and item.get_closest_marker("looptime"):
            item.add_marker(pytest.mark.skip(reason="uvloop's clock cannot be made virtual"))
        if isinstance(item, pytest.Function) and pytest_asyncio.is_async_test(item):
            item.fixturenames.append("_no_tasks")


@pytest.fixture
async def _no_tasks():
    yield
    for _ in range(100 * PATIENCE):
        if not (tasks := [task for task in asyncio.all_tasks() if task.get_name().startswith("asyncpipe")]):
            return
        await asyncio.sleep(0.01)
    pytest.fail(f"tasks left behind: {tasks}")
