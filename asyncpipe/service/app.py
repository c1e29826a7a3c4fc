"""`make_app`: the routes of a service."""

import contextlib
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncpipe import _checks as checks
from asyncpipe._codec import wire
from asyncpipe._engine.node import Node, describe_chain, options_of
from asyncpipe._runtime.consumer import first_checkpoint
from asyncpipe.dataset import Dataset
from asyncpipe.errors import CheckpointError
from asyncpipe.service import auth, resume_tokens
from asyncpipe.service import request as asking
from asyncpipe.service.disconnect import STREAMING, while_connected
from asyncpipe.service.key import signing_key
from asyncpipe.service.monitor import Monitor
from asyncpipe.service.request import Asked
from asyncpipe.service.runs import ServedRuns
from asyncpipe.service.sending import Sender

_FRESH = {"Cache-Control": "no-store"}
_PAGE = resources.files(__package__).joinpath("status.html").read_text("utf-8")
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def make_app(
    datasets: Mapping[str, Dataset[Any]], *, token: str | None = None, max_streams: int = 64
) -> web.Application:
    """An aiohttp application that serves `datasets`, alone or as a sub-application.

    `GET /datasets/NAME` is the URL for `read_remote`, `GET /` is a live status page and `GET /metrics` is for
    Prometheus. Each client gets a pass of its own, and nothing is kept between connections.

    Args:
        token: Every route then asks for it: as a bearer token, or from a browser as the password.
        max_streams: Past so many at once, the reply is 503 and `read_remote` waits for its turn.

    >>> from aiohttp.test_utils import TestServer
    >>> async def read():
    ...     async with TestServer(make_app({"squares": ap.range(4).map(lambda x: x * x)})) as server:
    ...         return await ap.read_remote(server.make_url("/datasets/squares")).to_list()
    >>> asyncio.run(read())
    [0, 1, 4, 9]
    """
    service = _Service(_checked(datasets), checks.integer("max_streams", max_streams, 1))
    secret = wire.checked_token(token)
    app = web.Application(middlewares=[service.count_refusals, *([auth.require_token(secret)] if secret else [])])
    app.router.add_get("/", service.page)
    app.router.add_get("", service.page)  # a sub-application's prefix, with no slash after it
    app.router.add_get("/status", service.status)
    app.router.add_get("/metrics", service.metrics)
    app.router.add_get("/datasets/{name:.*}", service.stream, allow_head=False)
    app.router.add_post("/datasets/{name:.*}", service.stream)
    app.on_startup.append(service.start)
    app.on_shutdown.append(service.stop)
    return app


def _checked(datasets: Any) -> dict[str, Dataset[Any]]:
    if not isinstance(datasets, Mapping):
        raise TypeError(f"datasets must be a dict from name to Dataset, not {type(datasets).__name__}")
    if not datasets:
        raise ValueError("datasets must not be empty")
    for name, dataset in datasets.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in datasets must be str, not {type(name).__name__}")
        if not name.strip(".") or not name.isprintable() or set(name) & set("/?#%"):
            raise ValueError(f"datasets has the name {name!r}, which cannot be one part of a URL's path")
        if not isinstance(dataset, Dataset):
            raise TypeError(f"datasets[{name!r}] must be a Dataset, not {type(dataset).__name__}")
    return dict(datasets)


class _Service:
    def __init__(self, datasets: dict[str, Dataset[Any]], max_streams: int) -> None:
        self._datasets, self._max_streams = datasets, max_streams
        self._monitor = Monitor(
            {name: describe_chain(dataset._node) for name, dataset in datasets.items()}, max_streams
        )
        self._key = signing_key()
        self._open = 0
        self._stopping = False

    async def start(self, app: web.Application) -> None:
        self._stopping = False

    async def stop(self, app: web.Application) -> None:
        """Streams break off, and their clients reconnect. aiohttp then waits until the pipelines have closed."""
        self._stopping = True

    @web.middleware
    async def count_refusals(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPError as refusal:
            self._monitor.refusals[refusal.status] += 1
            raise

    async def page(self, request: web.Request) -> web.Response:
        return web.Response(text=_PAGE, content_type="text/html", headers={"Content-Security-Policy": _PAGE_POLICY})

    async def status(self, request: web.Request) -> web.Response:
        return web.json_response(self._monitor.status(), headers=_FRESH)

    async def metrics(self, request: web.Request) -> web.Response:
        body = self._monitor.metrics().encode(errors="replace")
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8", **_FRESH})

    async def stream(self, request: web.Request) -> web.StreamResponse:
        asked = asking.asked(request)
        root = self._root(asked)
        response = web.StreamResponse(headers={"Content-Type": wire.CONTENT_TYPE, **STREAMING})
        with self._place():
            sender = self._sender(root, asked, await asking.ticket_of(request) if request.method == "POST" else None)
            with self._monitor.showing(asked, request.remote, sender):
                await while_connected(request, response, sender.runs, sender.send, lambda: self._stopping)
        return response

    def _root(self, asked: Asked) -> Node:
        if asked.name not in self._datasets:
            raise web.HTTPNotFound(
                text=f"there is no dataset {asked.name[:80]!r}; there are: {', '.join(self._datasets)}"
            )
        dataset = self._datasets[asked.name]
        try:
            return (dataset if asked.shard in (None, (1, 0)) else dataset.shard(*asked.shard))._node
        except ValueError as error:
            raise web.HTTPBadRequest(text=str(error)) from None

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        if self._stopping or self._open >= self._max_streams:
            reason = "is shutting down" if self._stopping else f"has its max_streams={self._max_streams} streams open"
            raise web.HTTPServiceUnavailable(text=f"the service {reason}; try again soon", headers={"Retry-After": "1"})
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def _sender(self, root: Node, asked: Asked, ticket: bytes | None) -> Sender:
        try:
            if ticket is None:
                start, steady = first_checkpoint(root, asked.epoch), True
            else:
                start, steady = resume_tokens.redeem(self._key, root, asked, ticket)
            issuer = resume_tokens.Issuer(self._key, root, asked, start, steady)
            runs = ServedRuns(root, start, asked.position, asked.until, asked.round, issuer.used)
        except CheckpointError as error:
            raise web.HTTPConflict(text=str(error)) from None
        return Sender(runs, asked.position, issuer if asked.until is None else None, options_of(root).allow_pickle)
