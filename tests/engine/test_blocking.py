"""Nothing of ours blocks a loop, and asyncio's debug mode has no complaint.

`blockbuster` raises at a blocking call, but a pipeline may take that for an element's failure or a reason to retry,
so each one is also recorded. Debug mode's report of slow callbacks depends on the machine's load, and is turned off.
"""

import asyncio
import gzip
import logging
import traceback

import numpy as np
import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer
from blockbuster import blockbuster

import asyncpipe as ap
from asyncpipe._engine import session
from asyncpipe._engine.limits import MemoryBudget
from asyncpipe.service import make_app, stream_response
from tests.support.helpers import read, until
from tests.support.sample_files import COMPRESS, KINDS, sample


@pytest.fixture
async def watched(monkeypatch, caplog):
    found = []

    def record(error, call):
        found.append(f"{call} blocks the loop in\n{''.join(traceback.format_stack(limit=9)[:-2])}")

    loop = asyncio.get_running_loop()
    loop.set_debug(True)
    loop.slow_callback_duration = float("inf")
    monkeypatch.setattr(blockbuster.BlockingError, "__init__", record)
    monkeypatch.setenv("ASYNCPIPE_SERVICE_KEY", "key")
    with blockbuster.blockbuster_ctx("asyncpipe") as detector:
        for function in detector.functions.values():
            function.can_block_in("<frozen importlib._bootstrap>", "_find_and_load")  # once in a program's life
        yield found
    logged = [entry.getMessage() for entry in caplog.get_records("call") if entry.levelno >= logging.WARNING]
    assert not found + logged, "\n".join(dict.fromkeys(found + logged))


async def twice_over(dataset):
    """A pass in two halves, the first of which is closed early and looked into."""
    async with dataset.open(epoch=0) as iterator:
        first = await read(iterator, 3)
        state, _, _ = iterator.save(), iterator.stats(), iterator.explain()
    async with dataset.open(state=state) as iterator:
        return first + await read(iterator)


async def test_a_blocking_call_is_noticed(watched, tmp_path):
    await ap.from_items([tmp_path]).map(lambda path: path.stat()).ignore_errors().to_list()
    assert "os.stat" in watched.pop()


@pytest.mark.parametrize("kind", KINDS)
async def test_local_files(kind, tmp_path, watched):
    reader, data, records = sample(kind, 40)
    for name in "ab":
        (tmp_path / name).write_bytes(data)
    assert await twice_over(reader(tmp_path / "*")) == 2 * records
    assert await twice_over(ap.list_files(tmp_path / "*").flat_map(reader)) == 2 * records


@pytest.mark.parametrize("compression", COMPRESS)
async def test_compressed_files(compression, tmp_path, watched):
    reader, data, records = sample("jsonl", 40)
    (tmp_path / "a").write_bytes(COMPRESS[compression](data))
    assert await twice_over(reader(tmp_path / "a")) == records


async def test_relative_and_missing_names(tmp_path, monkeypatch, watched):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("1\n2\n3\n4\n")
    lines = ap.from_items(["a", "~/no such file", "b*"]).flat_map(ap.read_text)
    assert await twice_over(lines.ignore_errors(FileNotFoundError, stage="flat_map(read_text)")) == list("1234")


async def test_files_over_http(monkeypatch, server, watched):
    monkeypatch.setattr(logging.getLogger("aiohttp.server"), "disabled", True)  # the stand-in minds being hung up on
    reader, data, records = sample("text", 40)
    server.faults.append(503)
    assert await twice_over(reader([server.add("a", data), server.add("b", gzip.compress(data))])) == 2 * records


@pytest.mark.parametrize("on_disk", [False, True])
async def test_caches(on_disk, tmp_path, watched):
    (tmp_path / "a").write_text("".join(f"{number}\n" for number in range(50)))
    dataset = ap.read_text(tmp_path / "a").map(int).cache(tmp_path / "cache" if on_disk else None)
    for _ in range(2):
        assert await twice_over(dataset) == await dataset.to_list() == list(range(50))


@pytest.mark.parametrize("executor", ["inline", "thread", "process", "auto"])
async def test_executors(executor, watched):
    images = ap.range(12).map(lambda x: np.full(10_000, x), 2, executor=executor).batch(2)
    assert [batch[0, 0] for batch in await twice_over(images)] == [0, 2, 4, 6, 8, 10]
    inner = ap.range(3).interleave(lambda x: ap.range(x + 1), 2, num_parallel_calls=1, executor=executor)
    assert await twice_over(inner) == [0, 0, 1, 0, 1, 2]


async def test_a_blocking_iterable(watched):
    assert await twice_over(ap.from_iterable(lambda: range(9), replayable=True, executor="thread")) == list(range(9))


async def test_buffers_large_enough_to_ask_about_memory(watched, monkeypatch):
    monkeypatch.setattr(session, "DEFAULT_BUDGET", MemoryBudget(None))  # A new one has yet to ask the system.
    block = np.zeros(20 << 20, np.uint8)
    assert len(await ap.range(8).map(lambda _: block).prefetch().to_list()) == 8


@pytest.mark.parametrize("autotune", ["hill_climb", "gradient_descent"])
async def test_the_tuner_with_its_model_and_trace(autotune, tmp_path, watched):
    async def slow(x):
        await asyncio.sleep(0.002)
        return x

    options = {"autotune": autotune, "model_dir": tmp_path / "model", "trace": tmp_path / "trace.json"}
    for _ in range(2):
        async with ap.count().map(slow, ap.AUTOTUNE).prefetch().with_options(**options).open() as iterator:
            while iterator.stats()[1].parallelism == 16:  # until the tuner has moved it
                await anext(iterator)
            iterator.explain()
    assert list((tmp_path / "model").iterdir())
    assert (tmp_path / "trace.json").exists()


async def test_an_abandoned_iterator(tmp_path, watched):
    (tmp_path / "a").write_text("1\n" * 100)
    dataset = ap.read_text(tmp_path / "a").map(int, 1, executor="process").cache(tmp_path / "cache").prefetch()
    async for _ in dataset.with_options(trace=tmp_path / "trace.json"):
        break
    await until((tmp_path / "trace.json").exists)


@pytest.fixture
def app(monkeypatch):
    """Made before there is a loop to block, as in a program."""
    monkeypatch.setenv("ASYNCPIPE_SERVICE_KEY", "key")
    numbers = ap.range(30).map(str, 2)

    async def handler(request):
        return await stream_response(request, numbers)

    app = web.Application()
    app.router.add_get("/numbers", handler)
    app.add_subapp("/service", make_app({"numbers": numbers}))
    return app


async def test_the_service_and_its_client(app, watched):
    async with TestServer(app, host="127.0.0.1") as service, ClientSession(raise_for_status=True) as client:
        assert await twice_over(ap.read_remote(service.make_url("/service/datasets/numbers"))) == [*map(str, range(30))]
        for path in ("/numbers", "/service/", "/service/status", "/service/metrics"):
            async with client.get(service.make_url(path)) as reply:
                assert await reply.read()
