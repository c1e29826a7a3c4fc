"""What a client asks for, read from a request that is not trusted."""

import asyncio
from typing import NamedTuple

from aiohttp import http, web

from asyncpipe._codec import wire

MAX_TICKET_BYTES = 4 << 20
BODY_TIMEOUT = 30.0
_NUMBERS = {"version": 1 << 16, "epoch": 1 << 64, "round": 1 << 64, "from": 1 << 62, "until": 1 << 62}


class Asked(NamedTuple):
    name: str
    shard: tuple[int, int] | None = None
    epoch: int = 0
    round: int | None = None  # the key of the client's `repeat` round, after the first
    position: int = 0
    until: int | None = None  # for a replay: give these elements exactly as before, and no more

    def stream(self) -> list[object]:
        """What a ticket is good for."""
        return [self.name, self.shard and list(self.shard), self.epoch, self.round]


def asked(request: web.Request) -> Asked:
    query = request.query
    for key in query:
        if key != "shard" and key not in _NUMBERS:
            raise _bad(f"{key[:40]!r} is not a parameter; there are shard, {', '.join(_NUMBERS)}")
        if len(query.getall(key)) > 1:
            raise _bad(f"{key} is given twice")
    numbers = {key: _number(key, query[key], limit) for key, limit in _NUMBERS.items() if key in query}
    if (version := numbers.get("version", wire.VERSION)) != wire.VERSION:
        raise _bad(f"the client speaks version {version}, and this server {wire.VERSION}; upgrade the older asyncpipe")
    position, until = numbers.get("from", 0), numbers.get("until")
    if until is not None and until <= position:
        raise _bad("until must be above from")
    shard = _shard(query["shard"]) if "shard" in query else None
    return Asked(request.match_info["name"], shard, numbers.get("epoch", 0), numbers.get("round"), position, until)


async def ticket_of(request: web.Request) -> bytes:
    """The body. The application's own limit on its size does not hold in a sub-application."""
    if "Content-Encoding" in request.headers:
        raise web.HTTPUnsupportedMediaType(text="a state is sent as it is, with no Content-Encoding")
    body, size = bytearray(), request.content_length or 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            while size <= MAX_TICKET_BYTES and (chunk := await request.content.readany()):
                body += chunk
                size = max(size, len(body))
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the state did not arrive within {BODY_TIMEOUT:g} seconds") from None
    except (ConnectionError, http.HttpProcessingError, web.RequestPayloadError):
        raise _bad("the state is cut short") from None
    if size > MAX_TICKET_BYTES:
        text = f"the state has more than {MAX_TICKET_BYTES} bytes"
        raise web.HTTPRequestEntityTooLarge(MAX_TICKET_BYTES, size, text=text)
    return bytes(body)


def _number(name: str, text: str, limit: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and int(text) < limit):
        raise _bad(f"{name} must be a whole number from 0 to {limit - 1}")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    if text.count(",") != 1:
        raise _bad("shard must be NUM_SHARDS,INDEX, as in shard=4,0")
    count, index = (_number("each part of shard", part, wire.MAX_SHARDS + 1) for part in text.split(","))
    if index >= count:
        raise _bad(f"shard's index must be below its number of shards ({count}), not {index}")
    return count, index


def _bad(reason: str) -> web.HTTPBadRequest:
    return web.HTTPBadRequest(text=reason)
