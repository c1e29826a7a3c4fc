"""The server's guards: tokens, bad requests, invented states, limits and shutdown."""

import asyncio
import base64
import hmac
import logging
import os
import pickle
import random
import traceback

import aiohttp
import msgpack
import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.envelope import unseal
from asyncpipe._checkpoint.marks import Mark, SaveOptions, UserValue
from asyncpipe._runtime import checkpoint
from asyncpipe.service.resume_tokens import KEY_VARIABLE, signing_key
from asyncpipe.service.settings import SETTINGS
from tests.service.harness import NEVER, fetch, messages, outcomes, read, until, until_blocked

TOKEN = "open sesamé"
ROUTES = ["/", "/status", "/metrics", "/datasets/data", "/datasets/unknown", "/nowhere"]


class Resumable:
    """Its state says what to read."""

    loaded = None

    def __init__(self, state="public"):
        self.state = state

    def __iter__(self):
        return iter(range(3))

    def state_dict(self):
        return {"path": self.state}

    def load_state_dict(self, state):
        Resumable.loaded = state


class Bomb:
    def __reduce__(self):
        return setattr, (Resumable, "loaded", "unpickled")


async def first_resume_token(service):
    return messages((await fetch(service.url))[1])[0].resume_token.data


def forged(token, dataset, mark, key=bytes(32)):
    """A well-formed resume token for `dataset`, with an invented mark."""
    state = checkpoint.dump(dataset._node, checkpoint.Checkpoint(0, 0, [], False, mark), SaveOptions(allow_pickle=True))
    body = msgpack.packb([*msgpack.unpackb(token[32:])[:4], True, state])
    return hmac.digest(key, body, "sha256") + body


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer", f"Basic {TOKEN}", "Basic ====", f"Other {TOKEN}"])
async def test_every_route_asks_for_the_token(serve, header):
    service = await serve(ap.range(3), token=TOKEN)
    for route in ROUTES:
        status, text = await fetch(service.base + route, headers=header and {"Authorization": header})
        assert status == 401 and b"token" in text and b"sesam" not in text
    assert (await fetch(service.url, b"state"))[0] == 401


async def test_the_token_opens_every_route_and_shows_nowhere(serve, caplog):
    caplog.set_level(logging.DEBUG)
    service = await serve(ap.range(9), token=TOKEN)
    shown = []
    for header in (f"Bearer {TOKEN}", "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()):
        replies = [await fetch(service.base + route, headers={"Authorization": header}) for route in ROUTES]
        assert [status for status, _ in replies] == [200, 200, 200, 200, 404, 404]
        shown += replies
    remote = ap.read_remote(service.url, token=TOKEN, reconnect_timeout=0)
    async with remote.open() as iterator:
        assert await outcomes(iterator, 4) == [0, 1, 2, 3]
        shown += [remote, iterator.stats(), unseal(iterator.save())]
    (refused,), _ = await read(ap.read_remote(service.url, token=f"{TOKEN}!"))
    await service.stop()
    (gone,), _ = await read(remote)
    assert (type(refused), type(gone)) == (PermissionError, ConnectionError)
    assert refused.__context__ is None and gone.__context__ is None
    shown += [traceback.format_exception(error) for error in (refused, gone)]
    assert "sesam" not in repr(shown) + caplog.text


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("shard=2", "NUM_SHARDS,INDEX"),
        ("shard=2,2", "index must be below"),
        ("shard=0,0", "index must be below"),
        ("shard=-1,0", "whole number"),
        ("shard=99999999,0", "from 0 to 4096"),
        ("epoch=x", "epoch must be"),
        ("epoch=²", "epoch must be"),
        (f"from={'9' * 5000}", "from must be"),
        ("from=3&until=3", "until must be above"),
        ("epoch=1&epoch=2", "twice"),
        ("version=2", "upgrade"),
        ("state=abc", "not a parameter"),
    ],
    ids=lambda value: value[:20],
)
async def test_a_bad_query_is_told_why(serve, query, reason):
    async with aiohttp.ClientSession() as session, session.get(f"{(await serve(ap.range(3))).url}?{query}") as reply:
        assert reply.status == 400 and reason in await reply.text()


async def test_wrong_addresses_are_told_why(serve):
    service = await serve(ap.range(3))
    with pytest.raises(FileNotFoundError, match="404.*no dataset 'date'; there are: data"):
        await ap.read_remote(f"{service.base}/datasets/date").to_list()
    with pytest.raises(ap.PipelineError, match="not with a dataset.*/datasets/NAME"):
        await ap.read_remote(service.base).to_list()


async def test_bad_states_are_told_why(serve, monkeypatch):
    service = await serve({"data": ap.range(3), "other": ap.range(3)})
    token = await first_resume_token(service)
    monkeypatch.setattr(SETTINGS, "max_resume_token_bytes", 5000)
    for arguments, status, reason in [
        ({"body": b"rubbish"}, 409, b"damaged"),
        ({"body": token[:-1]}, 409, b"damaged"),
        ({"body": pickle.dumps(Bomb())}, 409, b"damaged"),
        ({"body": token, "shard": "2,1"}, 409, b"another shard"),
        ({"body": token, "epoch": 1}, 409, b"another epoch"),
        ({"body": token, "url": f"{service.base}/datasets/other"}, 409, b"another dataset"),
        ({"body": bytes(5001)}, 413, b"more than 5000 bytes"),
        ({"body": token, "headers": {"Content-Encoding": "identity"}}, 415, b"Content-Encoding"),
    ]:
        got, text = await fetch(**{"url": service.url, **arguments})
        assert got == status and reason in text


async def test_a_state_that_never_ends_or_never_comes_is_refused(serve, monkeypatch):
    monkeypatch.setattr(SETTINGS, "max_resume_token_bytes", 5000)
    service = await serve(ap.range(3), max_streams=1)
    for body, timeout, status in [(b"fff\r\n%s\r\n" % bytes(0xFFF) * 2, NEVER, b"413"), (b"", 0.01, b"408")]:
        monkeypatch.setattr(SETTINGS, "body_timeout", timeout)
        reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
        writer.write(b"POST /datasets/data HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n" + body)
        assert status in await reader.readline()
        writer.close()
        await writer.wait_closed()
    assert await ap.read_remote(service.url).to_list() == [0, 1, 2]


@pytest.mark.parametrize(
    ("dataset", "mark"),
    [
        (ap.range(100).take(3), Mark(50)),  # It is past the take.
        (ap.range(100).shuffle(4, seed=0), Mark(0, ((Mark(0), 0, None), 1 << 60, 1 << 60, None))),  # It loops for ever.
        (ap.range(9).filter(bool).shuffle(seed=0), Mark(0, ((None, 0, None), 1 << 40, 0, None))),  # It takes terabytes.
        (ap.range(100).shard(2, 0), Mark(0, (Mark(0), 1))),  # It is in the other shard.
    ],
)
async def test_an_invented_mark_has_no_effect(serve, dataset, mark):
    service = await serve(dataset)
    status, body = await fetch(service.url, forged(await first_resume_token(service), dataset, mark))
    assert status == 200
    assert [x for message in messages(body)[:-1] for x in message.elements] == (await read(dataset, epoch=0))[0]


@pytest.mark.parametrize(("value", "with_key"), [({"path": "private"}, False), (Bomb(), False), (Bomb(), True)])
async def test_a_state_chooses_no_file_and_is_never_unpickled(serve, monkeypatch, value, with_key):
    monkeypatch.setattr(Resumable, "loaded", None)
    dataset = ap.from_iterable(Resumable).with_options(allow_pickle=True)
    service = await serve(dataset)
    mark = Mark(0, (UserValue(value), None, None, False))
    token = forged(await first_resume_token(service), dataset, mark, signing_key() if with_key else bytes(32))
    assert (await fetch(service.url, token))[0] == 409
    assert Resumable.loaded is None


async def test_a_state_that_needs_a_pickle_is_not_handed_out(serve, monkeypatch):
    monkeypatch.setattr(SETTINGS, "interval_cost_ratio", 0)  # Every frame then gets a new token.
    turns = asyncio.Semaphore(1)

    async def in_a_frame_of_its_own(x):
        await turns.acquire()
        return x

    dataset = ap.from_iterable(lambda: Resumable(object())).map(in_a_frame_of_its_own)
    service = await serve(dataset.with_options(allow_pickle=True, max_run_length=1))
    async with ap.read_remote(service.url).open() as iterator:
        assert await anext(iterator) == 0
        turns.release()
        assert await anext(iterator) == 1
        with pytest.raises(ap.CheckpointError, match="on the server"):
            iterator.save()


async def test_an_oversized_state_is_not_handed_out(serve, monkeypatch):
    monkeypatch.setattr(SETTINGS, "max_resume_token_bytes", 50)
    with pytest.raises(ap.CheckpointError, match="more than 50 bytes"):
        await read(ap.read_remote((await serve(ap.range(3))).url), 1)


async def test_an_endless_skip_holds_up_nobody_and_ends_with_its_client(serve, monkeypatch):
    monkeypatch.setattr(SETTINGS, "heartbeat", 0.01)
    service = await serve(ap.range(3).repeat(), max_streams=2)
    async with aiohttp.ClientSession() as session, session.get(service.url, params={"from": 1 << 61}) as reply:
        assert await reply.content.readany()
        assert await ap.read_remote(service.url).take(4).to_list() == [0, 1, 2, 0]
    await until(service.is_idle)


async def test_a_position_past_the_end_is_an_error_and_not_an_end(serve):
    (end,) = messages((await fetch((await serve(ap.range(3))).url, **{"from": 4}))[1])
    assert type(end.error) is ap.CheckpointError


async def test_damaged_requests_never_fail_the_server(serve):
    dice = random.Random(0)
    service = await serve(ap.range(20).shuffle(4, seed=0))
    token, whole = await first_resume_token(service), await ap.read_remote(service.url).to_list()
    odd = [None, -1, 1 << 63, 1.5, "x", b"", [], [[]], [None] * 4, True, msgpack.ExtType(1, b"x"), {"a": 1}]
    statuses = set()
    for _ in range(200):
        body, fields = bytearray(token), msgpack.unpackb(token[32:])
        if dice.random() < 0.5:
            at = dice.randrange(len(body))
            body[at : at + dice.randrange(3)] = dice.randbytes(dice.randrange(3))
        else:
            fields[dice.randrange(len(fields))] = dice.choice(odd)
            body[32:] = msgpack.packb(fields)
        names = dice.sample(["shard", "epoch", "round", "from", "until", "version"], dice.choice([0, 0, 1]))
        query = {name: dice.choice(["", "0", "1", "7", "-1", "1,", "2,1", "\0", "1e9"]) for name in names}
        status, reply = await fetch(service.url, bytes(body), **query)
        statuses.add(status)
        if status == 200:
            got = [x for message in messages(reply)[:-1] for x in message.elements]
            assert got == whole[int(query.get("from", 0)) : int(query.get("until", 20))]
    assert statuses == {200, 400, 409}


async def test_past_max_streams_a_client_is_told_to_wait(serve, failed_attempts):
    service = await serve(ap.count(), max_streams=1)
    remote = ap.read_remote(service.url, reconnect_timeout=NEVER)
    async with remote.open() as first:
        await anext(first)
        async with aiohttp.ClientSession() as session, session.get(service.url) as reply:
            assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert (await fetch(f"{service.base}/metrics"))[0] == 200
        with pytest.raises(ConnectionError, match="503.*max_streams=1"):
            await ap.read_remote(service.url, reconnect_timeout=0).take(1).to_list()
        waiting = asyncio.create_task(remote.take(2).to_list())
        await until(lambda: failed_attempts)
    assert await waiting == [0, 1]


@pytest.mark.parametrize("pause", [0, NEVER], ids=["a full socket", "an idle source"])
async def test_shutdown_closes_pipelines_and_does_not_wait_for_clients(serve, pause):
    made = []
    closed = []

    async def source():
        try:
            while True:
                made.append(True)
                yield bytes(1 << 20)
                await asyncio.sleep(pause)
        finally:
            await asyncio.sleep(0.01)
            closed.append(True)

    service = await serve(ap.from_iterable(source).with_options(close_timeout=NEVER))
    async with ap.read_remote(service.url).open() as iterator:
        await anext(iterator)
        if not pause:
            await until_blocked(service.runner, lambda: len(made))
        await service.stop()  # If this waited for the client, it would never return.
        assert closed == [True]
        assert type((await outcomes(iterator))[-1]) is ConnectionError


def test_the_key_is_kept_private_and_can_be_given(tmp_path, monkeypatch):
    first = signing_key()
    (path,) = (tmp_path / "state" / "asyncpipe").iterdir()
    assert first == signing_key() == path.read_bytes()
    assert os.name == "nt" or path.stat().st_mode & 0o077 == 0
    monkeypatch.setenv(KEY_VARIABLE, "shared")
    assert first != signing_key() == signing_key()


def test_servers_that_start_together_get_one_key(tmp_path, monkeypatch):
    link = os.link

    def link_too_late(temporary, path):
        path.write_bytes(b"k" * 32)
        link(temporary, path)

    monkeypatch.setattr(os, "link", link_too_late)
    assert signing_key() == b"k" * 32
    assert [path.name for path in (tmp_path / "state" / "asyncpipe").iterdir()] == ["service.key"]


def test_a_key_that_cannot_be_kept_is_reported(tmp_path, caplog):
    (tmp_path / "state").write_text("not a folder")
    assert signing_key() != signing_key()
    assert KEY_VARIABLE in caplog.text
