"""`make_app`: the routes of a service."""

import contextlib
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from asyncpipe import _checks as checks
from asyncpipe._codec import wire
from asyncpipe._engine.node import Node, describe_chain, options_of
from asyncpipe._runtime.consumer import first_checkpoint
from asyncpipe.dataset import Dataset
from asyncpipe.errors import CheckpointError
from asyncpipe.service.monitor import Monitor
from asyncpipe.service.request import StreamRequest, parse_query, read_resume_token, require_access_token
from asyncpipe.service.resume_tokens import StartingPoint, TokenIssuer, redeem, signing_key
from asyncpipe.service.runs import STREAMING_HEADERS, ServedRuns, send_while_connected
from asyncpipe.service.sender import Sender

_NO_STORE = {"Cache-Control": "no-store"}
_PROMETHEUS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PAGE = resources.files(__package__).joinpath("status.html").read_text("utf-8")
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)
_ONLY_SHARD = (1, 0)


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
    service = _Service(_check_datasets(datasets), checks.integer("max_streams", max_streams, 1))
    middlewares: list[Middleware] = [service.count_refusals]  # It is first, so it also counts wrong access tokens.
    access_token = wire.checked_token(token)
    if access_token is not None:
        middlewares.append(require_access_token(access_token))
    app = web.Application(middlewares=middlewares)
    app.router.add_get("/", service.page)
    app.router.add_get("", service.page)  # For a sub-application's prefix with no slash after it.
    app.router.add_get("/status", service.status)
    app.router.add_get("/metrics", service.metrics)
    app.router.add_get("/datasets/{name:.*}", service.stream, allow_head=False)
    app.router.add_post("/datasets/{name:.*}", service.stream)
    app.on_startup.append(service.on_startup)
    app.on_shutdown.append(service.on_shutdown)
    return app


def _check_datasets(datasets: Any) -> dict[str, Dataset[Any]]:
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
    """The handlers of one application, which run on its loop.

    At most `max_streams` streams are open at once, each with a pass of its own. Nothing of a stream outlives its
    handler but its totals in the monitor.
    """

    def __init__(self, datasets: dict[str, Dataset[Any]], max_streams: int) -> None:
        self._datasets = datasets
        self._max_streams = max_streams
        pipelines = {name: describe_chain(dataset._node) for name, dataset in datasets.items()}
        self._monitor = Monitor(pipelines, max_streams)
        self._key = signing_key()
        self._admitted = 0
        self._shutting_down = False

    async def on_startup(self, app: web.Application) -> None:
        self._shutting_down = False

    async def on_shutdown(self, app: web.Application) -> None:
        """Have the streams break off, so their clients reconnect. aiohttp then waits until the passes have closed."""
        self._shutting_down = True

    @web.middleware
    async def count_refusals(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPError as refusal:
            self._monitor.count_refusal(refusal.status)
            raise

    async def page(self, request: web.Request) -> web.Response:
        return web.Response(text=_PAGE, content_type="text/html", headers={"Content-Security-Policy": _PAGE_POLICY})

    async def status(self, request: web.Request) -> web.Response:
        return web.json_response(self._monitor.status(), headers=_NO_STORE)

    async def metrics(self, request: web.Request) -> web.Response:
        body = self._monitor.metrics().encode(errors="replace")
        return web.Response(body=body, headers={"Content-Type": _PROMETHEUS_TYPE, **_NO_STORE})

    async def stream(self, request: web.Request) -> web.StreamResponse:
        wanted = parse_query(request)
        root = self._find_dataset(wanted)
        response = web.StreamResponse(headers={"Content-Type": wire.CONTENT_TYPE, **STREAMING_HEADERS})
        with self._admit():  # Before the body is read, so that `max_streams` bounds the memory for bodies too.
            sender = self._open_pass(root, wanted, await read_resume_token(request))
            with self._monitor.tracking(wanted, request.remote, sender):
                await send_while_connected(request, response, sender.runs, sender.send, lambda: self._shutting_down)
        return response

    def _find_dataset(self, wanted: StreamRequest) -> Node:
        """The last node of the dataset, with the client's shard applied."""
        if wanted.name not in self._datasets:
            raise web.HTTPNotFound(
                text=f"there is no dataset {wanted.name[:80]!r}; there are: {', '.join(self._datasets)}"
            )
        dataset = self._datasets[wanted.name]
        if wanted.shard is None or wanted.shard == _ONLY_SHARD:
            return dataset._node
        try:
            return dataset.shard(*wanted.shard)._node
        except ValueError as error:
            raise web.HTTPBadRequest(text=str(error)) from None

    @contextlib.contextmanager
    def _admit(self) -> Iterator[None]:
        """Count the block as one of the `max_streams`, or else tell the client to come back."""
        if self._shutting_down:
            raise _unavailable("is shutting down")
        if self._admitted >= self._max_streams:
            raise _unavailable(f"has its max_streams={self._max_streams} streams open")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    def _open_pass(self, root: Node, wanted: StreamRequest, resume_token: bytes | None) -> Sender:
        try:
            if resume_token is None:
                start = StartingPoint(first_checkpoint(root, wanted.epoch))
            else:
                start = redeem(self._key, root, wanted, resume_token)
            issuer = TokenIssuer(self._key, root, wanted, start) if wanted.until is None else None
            runs = ServedRuns(
                root,
                start.checkpoint,
                position=wanted.position,
                until=wanted.until,
                round=wanted.round,
                log_usage=None if issuer is None else issuer.log_usage,
            )
        except CheckpointError as error:
            raise web.HTTPConflict(text=str(error)) from None
        return Sender(runs, wanted.position, issuer, options_of(root).allow_pickle)


def _unavailable(reason: str) -> web.HTTPServiceUnavailable:
    return web.HTTPServiceUnavailable(text=f"the service {reason}; try again soon", headers={"Retry-After": "1"})
