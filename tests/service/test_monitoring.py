"""The metrics, through Prometheus's own parser, and the status page, in Chromium."""

import asyncio
import os
import re
import shutil
import time

import pytest
from aiohttp import test_utils, web
from playwright.async_api import async_playwright, expect
from prometheus_client.parser import text_string_to_metric_families

import asyncpipe as ap
from asyncpipe.service import make_app
from tests.service.harness import fetch, outcomes, read, until, until_blocked

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
ODD = 'say "<b>hi</b>"\\\n'


async def metric(service, name, **labels):
    families = text_string_to_metric_families((await fetch(f"{service.base}/metrics"))[1].decode())
    samples = [(family.type, sample) for family in families for sample in family.samples]
    assert all(kind == ("counter" if sample.name.endswith("_total") else "gauge") for kind, sample in samples)
    (value,) = [sample.value for _, sample in samples if (sample.name, sample.labels) == (f"asyncpipe_{name}", labels)]
    return value


async def test_metrics_count_closed_and_open_streams(serve):
    service = await serve({"data": ap.range(10).map(lambda x: 1 / x, name=ODD), "endless": ap.count()}, max_streams=7)
    assert await metric(service, "elements_total", dataset="data") == 0
    for index in range(2):
        await read(ap.read_remote(service.url, shard=(2, index)))
    await fetch(f"{service.base}/datasets/none")
    async with ap.read_remote(f"{service.base}/datasets/endless").open() as iterator:
        await outcomes(iterator, 5)
        assert await metric(service, "streams", dataset="endless") == 1
        assert await metric(service, "elements_total", dataset="endless") >= 5

    async def closed():
        return await metric(service, "streams", dataset="endless") == 0

    await until(closed)
    assert await metric(service, "max_streams") == 7
    assert await metric(service, "streams_started_total", dataset="data") == 2
    assert await metric(service, "elements_total", dataset="data") == 10
    assert await metric(service, "errors_total", dataset="data") == 1
    assert await metric(service, "bytes_total", dataset="data") > 90
    assert await metric(service, "refusals_total", status="404") == 1
    assert await metric(service, "stage_elements_total", dataset="data", stage=ODD) == 10
    assert await metric(service, "stage_elements_total", dataset="data", stage="shard") == 10


async def test_metrics_count_retries(serve):
    patient = ap.Retry(3, backoff=0.001)
    service = await serve({"data": ap.range(4).map(lambda x: 1 / x, retries=patient, name="invert")})
    await read(ap.read_remote(service.url))
    assert await metric(service, "stage_retries_total", dataset="data", stage="invert") == 3


async def test_the_status_describes_an_open_stream(serve):
    made = []
    service = await serve(ap.count().map(lambda i: made.append(i) or bytes(1 << 20), name="make"))
    async with ap.read_remote(service.url, shard=(2, 1)).open(epoch=3) as iterator:
        await anext(iterator)
        await until_blocked(service.runner, lambda: len(made))
        status = await service.status()
    (dataset,) = status["datasets"]
    (stream,) = status["streams"]
    assert list(dataset) == ["name", "pipeline", "streams", "elements", "errors", "bytes"]
    assert (dataset["streams"], dataset["elements"], dataset["bytes"]) == (1, stream["elements"], stream["bytes"])
    assert (stream["dataset"], stream["shard"], stream["epoch"], stream["client"]) == ("data", [2, 1], 3, "127.0.0.1")
    assert 0 < stream["position"] == stream["elements"] <= len(made)
    assert {"number", "seconds", "bottleneck"} < set(stream)
    assert [stage["name"] for stage in stream["stages"]][1:] == ["make", "shard(2, 1)"]


@pytest.fixture
async def page():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the status page is tested in Chromium: none is on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=QUIET)
        expect.set_options(timeout=30_000)
        yield await browser.new_page(viewport={"width": 1150, "height": 800})
        await browser.close()


async def test_the_status_page_is_live(page, tmp_path):
    async def decode(x):
        await asyncio.sleep(0.02)
        return bytes(20_000)

    async def consume(remote):
        async with remote.open() as iterator:
            async for _ in iterator:
                pass

    images = ap.count().shuffle(50, seed=0).map(decode, 2, name="decode").batch(4).prefetch(3)
    app = web.Application()
    app.add_subapp("/data", make_app({"images": images, "<i>raw": ap.count().map(lambda _: bytes(10**6))}, token="pw"))
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    async with test_utils.TestServer(app) as server:
        await page.goto(str(server.make_url("/data").with_user("anyone").with_password("pw")))
        await expect(page.locator("#streams")).to_have_text("No client is reading.")
        await expect(page.locator("#datasets")).to_contain_text("<i>raw")

        remote = ap.read_remote(server.make_url("/data/datasets/images"), token="pw", shard=(2, 1))
        reading = asyncio.create_task(consume(remote))
        async with ap.read_remote(server.make_url("/data/datasets/<i>raw"), token="pw").open() as paused:
            await anext(paused)
            busy = page.locator(".stream", has_text="images, shard 1 of 2")
            await expect(busy.locator(".verdict")).to_have_text("decode")
            await expect(page.locator(".stream", has_text="<i>raw").locator(".verdict")).to_contain_text("consumer")
            cells = busy.locator("tr.bottleneck td")
            await expect(cells.nth(1)).not_to_have_text(await cells.nth(1).inner_text())
            await expect(cells.nth(2)).to_have_text(re.compile(r"^[1-9]"))
            await expect(cells.nth(5)).to_have_text("2")
            await expect(busy.locator("tr", has_text="prefetch(3)")).to_contain_text("/ 3")
            await page.screenshot(path=tmp_path / "status.png")
        reading.cancel()
        await asyncio.wait([reading])
        await expect(page.locator("#streams")).to_have_text("No client is reading.")
        assert problems == []
        assert all(f"127.0.0.1:{server.port}/data" in url for url in requests)
    await expect(page.locator("#summary")).to_contain_text("does not answer")


@pytest.mark.parametrize("slow", [0, 1, 2])
async def test_the_page_marks_one_of_several_stages_with_the_same_name(page, serve, slow):
    def waiting(seconds):
        async def step(x):
            await asyncio.sleep(seconds)
            return x

        return step

    dataset = ap.count()
    for index in range(3):
        dataset = dataset.map(waiting(0.05 if index == slow else 0), index + 1, name="step")
    service = await serve(dataset)
    reading = asyncio.create_task(read(ap.read_remote(service.url)))
    try:
        await page.goto(f"{service.base}/")
        await expect(page.locator("tr.bottleneck td:nth-child(6)")).to_have_text([str(slow + 1)])  # Its parallelism.
    finally:
        reading.cancel()
        await asyncio.wait([reading])


async def test_no_counter_falls_while_a_stream_runs_or_when_it_ends(monkeypatch):
    monkeypatch.setenv("ASYNCPIPE_SERVICE_KEY", "a key for this test")

    def inner(_):
        return ap.range(3).map(lambda _: time.sleep(0.003), 2)

    app = make_app({"d": ap.range(40).interleave(inner, 2, num_parallel_calls=2).batch(4)})
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:
        reading, last = asyncio.ensure_future(ap.read_remote(client.make_url("/datasets/d")).to_list()), {}
        while True:
            was_done = reading.done()
            families = text_string_to_metric_families(await (await client.get("/metrics")).text())
            samples = [sample for family in families if family.type == "counter" for sample in family.samples]
            now = {(sample.name, sample.labels.get("stage")): sample.value for sample in samples}
            assert [key for key in last if now[key] < last[key]] == []
            last = now
            if was_done:
                break
    assert len(await reading) == 30 and last["asyncpipe_stage_elements_total", "batch(4)"] == 30


async def test_a_drain_ends_the_wait_for_an_idle_server(monkeypatch):
    monkeypatch.setenv("ASYNCPIPE_SERVICE_KEY", "a key for this test")
    jobs = asyncio.Queue()
    jobs.put_nowait("a")
    async with test_utils.TestServer(make_app({"d": ap.from_queue(jobs)})) as server:
        remote = ap.read_remote(server.make_url("/datasets/d"))
        async with remote.prefetch(2).open() as it, asyncio.timeout(20):
            assert await anext(it) == "a"
            it.drain()
            assert [element async for element in it] == []
