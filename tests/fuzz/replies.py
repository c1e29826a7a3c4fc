"""A recorded reply, damaged or reframed, as `read_remote` gets it; and resume tokens, as a server gets them."""

import contextlib
import io
import os

import aiohttp
from aiohttp import test_utils, web

import asyncpipe as ap
from asyncpipe._codec import codec, frames, wire
from asyncpipe.service import make_app
from tests.formats.cases import HERE, SERVED, plain
from tests.fuzz.mutations import drain, split, spoil_bytes, spoil_value

RECORDED = (HERE.parent / "service" / "reply-v1.bin").read_bytes()
# The one failed element of the reply, which a changed frame may turn into one of its bases.
ALLOWED = (ap.PipelineError, ConnectionError, ArithmeticError)


def frames_in(body):
    file, found = io.BytesIO(body), []
    while file.tell() < len(body):
        found.append([bytes(part) for part in frames.read(file, len(body))])
    return found


def reframed(dice):
    messages = frames_in(RECORDED)
    parts = dice.choice(messages)
    way = dice.randrange(6)
    at = dice.randrange(len(parts))
    if way < 3:
        parts[0] = codec.encode(spoil_value(codec.decode(parts[0]), dice)[0])
    elif way == 3:
        parts[at] = spoil_bytes(parts[at], dice)
    elif way == 4:
        parts[at : at + 1] = [parts[at]] * dice.choice([0, 2])
    else:
        messages.insert(dice.randrange(len(messages)), messages.pop(dice.randrange(len(messages))))
    return b"".join(buffer for parts in messages for buffer in frames.pack(parts))


def told(found):
    return [repr(item) if isinstance(item, Exception) else plain(item) for item in found]


@contextlib.asynccontextmanager
async def cases(folder):
    os.environ["ASYNCPIPE_SERVICE_KEY"] = "recorded"
    replies = []

    async def reply(request):
        return web.Response(body=replies.pop(), content_type=wire.CONTENT_TYPE) if replies else web.Response(status=503)

    async def read(body):
        replies[:] = [body]
        return await drain(ap.read_remote(server.make_url("/datasets/a"), reconnect_timeout=0), ALLOWED)

    async def redeem(dice):
        if dice.random() < 0.3:
            body = spoil_bytes(token, dice)
        else:
            body = token[:32] + codec.encode(spoil_value(codec.decode(token[32:]), dice)[0])
        async with session.post(address, params={"from": 30}, data=io.BytesIO(body)) as response:
            assert response.status == 200 or 400 <= response.status < 500, response.status
            if response.status != 200:
                return "refused"
            *data, end = map(wire.decode, frames_in(await response.read()))
        assert end.error is None or isinstance(end.error, ap.CheckpointError), end
        assert end.error or [x for message in data for x in message.elements] == elements[30:], "wrong data"
        return "read"

    async def case(dice):
        way = dice.randrange(4)
        if way == 0:
            return await redeem(dice)
        found = await read(spoil_bytes(RECORDED, dice) if way == 1 else reframed(dice))
        if way == 1 and told(found) != whole:
            assert told(found[:-1]) == whole[: len(found) - 1] and split(found[-1:])[1], "wrong data"
        return "refused" if split(found[-1:])[1] else "read"

    app = web.Application()
    app.router.add_route("*", "/datasets/a", reply)
    app.add_subapp("/real", make_app({"numbers": SERVED}))
    async with test_utils.TestServer(app, host="127.0.0.1") as server, aiohttp.ClientSession() as session:
        whole = told(await read(RECORDED))
        address = server.make_url("/real/datasets/numbers")
        async with session.get(address) as response:
            *data, _ = map(wire.decode, frames_in(await response.read()))
        token = next(message.resume_token.data for message in data if message.resume_token)
        elements = [x for message in data for x in message.elements]
        yield case
