"""The wire format: a recorded reply of version 1 stays readable, and damage is never taken for data."""

import random
from pathlib import Path

import numpy as np
import pytest
from aiohttp import test_utils, web

import asyncpipe as ap
from asyncpipe._codec import frames, wire
from tests.service.harness import fetch, messages, outcomes

RECORDED = (Path(__file__).parent / "reply-v1.bin").read_bytes()


def served():
    """What gave the recorded reply."""
    values = [None, "text", (1, 2**70), {"x": np.arange(4200, dtype=np.float32)}, 0, {"y": b"bytes"}]
    return ap.from_items(values).map(lambda x: 1 / x if x == 0 else x, name="invert")


def assert_recorded(got):
    assert got[:3] + got[5:] == [None, "text", (1, 2**70), {"y": b"bytes"}]
    np.testing.assert_array_equal(got[3]["x"], np.arange(4200, dtype=np.float32), strict=True)
    assert repr(got[4]) == "ZeroDivisionError('division by zero')"


@pytest.fixture
async def read_reply():
    bodies = []

    async def reply(request):
        return web.Response(body=bodies[-1], content_type=wire.CONTENT_TYPE)

    async def read(body):
        bodies.append(body)
        async with ap.read_remote(server.make_url("/datasets/a"), reconnect_timeout=0).open() as iterator:
            return await outcomes(iterator)

    app = web.Application()
    app.router.add_route("*", "/datasets/a", reply)
    async with test_utils.TestServer(app) as server:
        yield read


async def test_the_recorded_reply_is_read(read_reply):
    assert_recorded(await read_reply(RECORDED))


async def test_a_recorded_resume_token_still_resumes(serve, monkeypatch):
    monkeypatch.setenv("ASYNCPIPE_SERVICE_KEY", "recorded")
    _, body = await fetch((await serve(served())).url, messages(RECORDED)[0].resume_token.data, **{"from": 5})
    assert [x for message in messages(body)[:-1] for x in message.elements] == [{"y": b"bytes"}]


async def test_a_damaged_reply_ends_in_an_error_after_true_elements(read_reply):
    dice, whole = random.Random(0), list(map(repr, await read_reply(RECORDED)))
    for _ in range(80):
        at = dice.choice([dice.randrange(700), len(RECORDED) - 1 - dice.randrange(500)])
        rest = dice.choice([b"", bytes([RECORDED[at] ^ 1 << dice.randrange(8)]) + RECORDED[at + 1 :]])
        *got, error = await read_reply(RECORDED[:at] + rest)
        assert type(error) is ConnectionError
        assert list(map(repr, got)) == whole[: len(got)]


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        ([wire.Data(0, [1])], "before any ticket"),
        ([wire.Data(0, [1], wire.ResumeToken(0, b"t")), wire.Data(2, [3])], "element 2 came in place of 1"),
        ([wire.Data(0, [1], wire.ResumeToken(0, b"t")), wire.End(5)], "element 5 came in place of 1"),
    ],
)
async def test_a_server_that_loses_count_is_not_believed(read_reply, sent, reason):
    error = (await read_reply(b"".join(b"".join(frames.pack(wire.encode(message))) for message in sent)))[-1]
    assert type(error) is ap.DataError and reason in str(error)
