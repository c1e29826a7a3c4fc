"""Reading a request, which is not trusted: its access token, its query and its body.

Whatever is wrong raises one of aiohttp's HTTP errors, whose text tells the client why. All of it runs on the loop.
"""

import asyncio
import base64
import hashlib
import hmac
from typing import NamedTuple

from aiohttp import http, web
from aiohttp.typedefs import Handler, Middleware

from asyncpipe._codec import wire
from asyncpipe.service.settings import SETTINGS

_CHALLENGE = {"WWW-Authenticate": 'Basic realm="asyncpipe: any name, and the token as password", charset="UTF-8"'}

# The query's numeric parameters, each with the bound that it must stay below.
_NUMBERS = {"version": 1 << 16, "epoch": 1 << 64, "round": 1 << 64, "from": 1 << 62, "until": 1 << 62}
_MAX_DIGITS = 20  # Enough for every bound. The length is checked first, because `int` refuses a very long text.


class StreamRequest(NamedTuple):
    """The immutable description of the stream that a client asks for."""

    name: str  # Of the dataset.
    shard: tuple[int, int] | None  # The number of shards, and the index.
    epoch: int
    round: int | None  # The key of the round of the client's `repeat`, after the first round.
    position: int  # Of the first element to send.
    until: int | None  # If set, the client is replaying: it wants the elements before this one exactly as they came.


def require_access_token(token: str) -> Middleware:
    """A middleware that refuses every request without `token`.

    A browser sends the token as the password of basic authentication, so it is never part of a URL.
    """
    expected = hashlib.sha256(token.encode()).digest()  # With digests, not even the length shows in the timing.

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = _offered_access_token(request.headers.get("Authorization", ""))
        if not hmac.compare_digest(hashlib.sha256(offered).digest(), expected):
            problem = "the token is wrong" if offered else "this service needs a token"
            remedy = "pass token= to read_remote, or send the header 'Authorization: Bearer TOKEN'"
            raise web.HTTPUnauthorized(text=f"{problem}; {remedy}", headers=_CHALLENGE)
        return await handler(request)

    return check


def _offered_access_token(authorization: str) -> bytes:
    """The token in an `Authorization` header, or no bytes if it has none that can be read."""
    scheme, _, value = authorization.partition(" ")
    try:
        credentials = value.strip().encode(errors="surrogateescape")
        if scheme.lower() == "basic":
            _, _, password = base64.b64decode(credentials).partition(b":")
            return password
    except ValueError:
        return b""
    return credentials if scheme.lower() == "bearer" else b""


def parse_query(request: web.Request) -> StreamRequest:
    query = request.query
    for key in query:
        if key != "shard" and key not in _NUMBERS:
            raise _bad_request(f"{key[:40]!r} is not a parameter; there are shard, {', '.join(_NUMBERS)}")
        if len(query.getall(key)) > 1:
            raise _bad_request(f"{key} is given twice")
    numbers = {key: _parse_number(key, query[key], bound) for key, bound in _NUMBERS.items() if key in query}
    version = numbers.get("version", wire.VERSION)
    if version != wire.VERSION:
        raise _bad_request(
            f"the client speaks version {version}, and this server {wire.VERSION}; upgrade the older asyncpipe"
        )
    position = numbers.get("from", 0)
    until = numbers.get("until")
    if until is not None and until <= position:
        raise _bad_request("until must be above from")
    return StreamRequest(
        name=request.match_info["name"],
        shard=_parse_shard(query["shard"]) if "shard" in query else None,
        epoch=numbers.get("epoch", 0),
        round=numbers.get("round"),
        position=position,
        until=until,
    )


def _parse_number(name: str, text: str, bound: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS and int(text) < bound):
        raise _bad_request(f"{name} must be a whole number from 0 to {bound - 1}")
    return int(text)


def _parse_shard(text: str) -> tuple[int, int]:
    if text.count(",") != 1:
        raise _bad_request("shard must be NUM_SHARDS,INDEX, as in shard=4,0")
    count, index = (_parse_number("each part of shard", part, wire.MAX_SHARDS + 1) for part in text.split(","))
    if index >= count:
        raise _bad_request(f"shard's index must be below its number of shards ({count}), not {index}")
    return count, index


async def read_resume_token(request: web.Request) -> bytes | None:
    """The body of a POST, or None for a GET, which starts a new pass.

    We bound the size ourselves, because an application's own limit does not hold once it is a sub-application.
    """
    if request.method != "POST":
        return None
    if "Content-Encoding" in request.headers:
        raise web.HTTPUnsupportedMediaType(text="a state is sent as it is, with no Content-Encoding")
    limit = SETTINGS.max_resume_token_bytes
    timeout = SETTINGS.body_timeout
    body = bytearray()
    size = request.content_length or 0  # A body that is declared too large is not read at all.
    try:
        async with asyncio.timeout(timeout):
            while size <= limit and (chunk := await request.content.readany()):
                body += chunk
                size = max(size, len(body))
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the state did not arrive within {timeout:g} seconds") from None
    except (ConnectionError, http.HttpProcessingError, web.RequestPayloadError):
        raise _bad_request("the state is cut short") from None
    if size > limit:
        raise web.HTTPRequestEntityTooLarge(limit, size, text=f"the state has more than {limit} bytes")
    return bytes(body)


def _bad_request(reason: str) -> web.HTTPBadRequest:
    return web.HTTPBadRequest(text=reason)
