"""`stream_response`, read by an ordinary HTTP client."""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import json
import uuid
from pathlib import PurePosixPath

import numpy as np
import pydantic
import pytest
from aiohttp import test_utils, web

import asyncpipe as ap
from asyncpipe.service import stream_response
from asyncpipe.service.settings import SETTINGS
from tests.service.harness import until, until_blocked


@dataclasses.dataclass
class Box:
    corner: np.ndarray


class Mood(enum.Enum):
    GLAD = "glad"


class Answer(pydantic.BaseModel):
    mood: Mood
    day: datetime.date


@pytest.fixture
async def get(caplog):
    calls = []

    async def handler(request):
        dataset, options = calls[-1]
        return await stream_response(request, dataset, **options)

    async def get(dataset, method="GET", **options):
        calls.append((dataset, options))
        return await client.request(method, "/")

    app = web.Application()
    app.router.add_get("/", handler)
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:
        get.runner = client.server.runner
        yield get
    errors = [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
    assert not [record for record in errors if "has sent an error" not in record.getMessage()]


async def test_each_line_is_strict_json(get):
    pairs = [
        (None, None),
        ("two\nlines\u2028é\ud800", "two\nlines\u2028é\ud800"),
        ({"a": (1, np.int8(2)), np.int64(3): {4}}, {"a": [1, 2], "3": [4]}),
        (np.array([[0.5, np.nan]], np.float32), [[0.5, None]]),
        ([float("inf"), np.longdouble(2)], [None, 2.0]),
        (b"\xff\0", "/wA="),
        (Box(np.arange(2)), {"corner": [0, 1]}),
        ([datetime.date(2020, 1, 2), np.datetime64("2020-01-02")], ["2020-01-02", "2020-01-02"]),
        ([decimal.Decimal("0.10"), PurePosixPath("a/b")], ["0.10", "a/b"]),
        ([Mood.GLAD, uuid.UUID(int=1)], ["glad", "00000000-0000-0000-0000-000000000001"]),
        (Answer(mood="glad", day="2020-01-02"), {"mood": "glad", "day": "2020-01-02"}),
    ]
    reply = await get(ap.from_items([value for value, _ in pairs]))
    assert reply.content_type == "application/x-ndjson"
    assert list(map(json.loads, (await reply.text()).splitlines())) == [expected for _, expected in pairs]


async def test_errors_take_their_elements_places(get):
    loop = []
    loop.append(loop)
    reply = await get(ap.from_items([1, 0, object(), loop, 2]).map(lambda x: 2 // x if type(x) is int else x))
    first, failed, opaque, circular, last = map(json.loads, (await reply.text()).splitlines())
    assert (first, last) == (2, 1)
    assert failed["error"]["type"] == "ZeroDivisionError" and "by zero" in failed["error"]["message"]
    assert "type object, which has no JSON form" in opaque["error"]["message"] and "error" in circular


async def test_keys_that_json_would_merge_are_an_error_that_names_the_field(get):
    reply = await get(ap.from_items([{"a": {Mood.GLAD: 1, "glad": 2}}]))
    assert json.loads(await reply.text())["error"]["message"].startswith("field \"a\" has the key 'glad'")


async def test_events(get):
    reply = await get(ap.from_items(["a", "b\n"]).map({"a": 1}.__getitem__), format="sse")
    assert reply.content_type == "text/event-stream"
    error = json.dumps({"error": {"type": "KeyError", "message": "'b\\n'"}})
    assert await reply.text() == f"data: 1\n\nevent: error\ndata: {error}\n\n"


async def test_a_pass_that_cannot_start_says_so(get, tmp_path):
    reply = await get(ap.list_files(tmp_path / "*.none").shuffle(seed=0))
    assert json.loads(await reply.text())["error"]["type"] == "FileNotFoundError"


@pytest.mark.parametrize("format", ["ndjson", "sse"])
async def test_an_element_goes_at_once_and_a_client_that_leaves_closes_an_idle_source(get, monkeypatch, format):
    monkeypatch.setattr(SETTINGS, "keep_alive", 0.05)
    closed = []

    async def source():
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            closed.append(True)

    reply = await get(ap.from_iterable(source), format=format)
    await reply.content.readuntil(b"1\n")
    if format == "sse":
        await reply.content.readuntil(b":\n\n")
    reply.close()
    await until(lambda: closed)


async def test_a_client_that_does_not_read_stops_the_pipeline(get):
    made = []
    reply = await get(ap.count().map(lambda i: made.append(i) or "x" * (1 << 20)))
    await until_blocked(get.runner, lambda: len(made))
    assert 0 < len(made) < 64
    reply.close()


async def test_head_runs_nothing(get):
    assert (await get(ap.count().map(pytest.fail), "HEAD")).status == 200


async def test_bad_arguments():
    request = test_utils.make_mocked_request("GET", "/")
    with pytest.raises(TypeError, match="dataset must be a Dataset"):
        await stream_response(request, [1])
    with pytest.raises(ValueError, match="format must be one of 'ndjson', 'sse'"):
        await stream_response(request, ap.range(1), format="json")


async def test_each_error_that_is_sent_is_logged_with_its_traceback(caplog):
    async def handler(request):
        return await stream_response(request, ap.from_items([1, 0, 2]).map(lambda x: object() if x == 2 else 1 / x))

    app = web.Application()
    app.router.add_get("/rows", handler)
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:
        assert (await (await client.get("/rows?secret=1")).text()).count('"error"') == 2
    failed, unsendable = [record for record in caplog.records if record.name == "asyncpipe.service"]
    assert (failed.exc_info[0], unsendable.exc_info[0]) == (ZeroDivisionError, TypeError)
    assert "'/rows'" in failed.message and "map(<lambda>), element 1" in failed.message
