"""The token check. A browser sends it as the password of basic authentication, so it is never part of a URL."""

import base64
import hashlib
import hmac

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

_CHALLENGE = {"WWW-Authenticate": 'Basic realm="asyncpipe: any name, and the token as password", charset="UTF-8"'}


def require_token(token: str) -> Middleware:
    expected = hashlib.sha256(token.encode()).digest()  # digests, so that not even the length shows in the timing

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = _offered(request.headers.get("Authorization", ""))
        if not hmac.compare_digest(hashlib.sha256(offered).digest(), expected):
            problem = "the token is wrong" if offered else "this service needs a token"
            remedy = "pass token= to read_remote, or send the header 'Authorization: Bearer TOKEN'"
            raise web.HTTPUnauthorized(text=f"{problem}; {remedy}", headers=_CHALLENGE)
        return await handler(request)

    return check


def _offered(header: str) -> bytes:
    scheme, _, value = header.partition(" ")
    try:
        credentials = value.strip().encode(errors="surrogateescape")
        if scheme.lower() == "basic":
            return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
    return credentials if scheme.lower() == "bearer" else b""
