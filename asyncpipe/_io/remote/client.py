"""The interface of the HTTP and S3 clients, and the sharing of clients between files and passes.

Clients live on the I/O loop: the event loop that fsspec runs on a thread of its own, for the life of the process.
A client is slow to make and pools its connections, so all reads with the same storage options share one. It is closed
shortly after the last pass that used it has ended.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import dataclasses
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from fsspec.asyn import get_loop
from fsspec.utils import tokenize

from asyncpipe._io.paths import File, Listings
from asyncpipe._io.remote.retry import TIMING, filesystem_options

T = TypeVar("T")

_EXIT_TIMEOUT = 2.0  # The seconds for which closing the clients may delay the interpreter's exit.
_CONTENT_RANGE = re.compile(r"bytes[ =](?P<start>\d+)-\d+/(?P<size>\d+|\*)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Response:
    """An open response with all or part of an object. The task that asked for it reads and closes it."""

    start: int  # The offset of the body's first byte, which is 0 if the server ignores ranges.
    size: int | None  # The size of the whole object.
    version: str | None
    content_encoding: str
    read: Callable[[], Awaitable[bytes]]  # Gives the next bytes that have arrived, and none at the end.
    close: Callable[[], object]
    end_is_certain: bool = True  # For an object of unknown size: whether the body's end is surely the object's.


def range_header(offset: int, stop: int | None) -> dict[str, str]:
    """The header that asks for the bytes from `offset` up to `stop`. Asking for the whole object needs none."""
    if stop is not None:
        return {"Range": f"bytes={offset}-{stop - 1}"}
    return {"Range": f"bytes={offset}-"} if offset else {}


def parse_extent(content_range: str | None, content_length: int | None) -> tuple[int, int | None]:
    """The `start` and `size` of a response, from its headers. `content_range` is None unless it is partial."""
    if content_range is None:
        return 0, content_length
    match = _CONTENT_RANGE.match(content_range)
    if match is None:
        raise ValueError(f"the server sent part of the file with the unusable Content-Range {content_range!r}")
    size = None if match["size"] == "*" else int(match["size"])
    return int(match["start"]), size


class Client(Protocol):
    """The requests of one protocol. Many tasks on the I/O loop use a client at once.

    It never retries, since its callers do. A response with an error status raises `StatusError`.
    """

    uses_percent_escapes: ClassVar[bool]

    def __init__(self, options: dict[str, Any]) -> None: ...

    async def get(self, url: str, offset: int, stop: int | None = None) -> Response:
        """Ask for the object from `offset` up to `stop`, or to its end. A server may send more or less than that."""

    async def look_up(self, url: str) -> File | None:
        """A description of the object, or None if there is none."""

    async def list_folder(self, folder: str, prefix: str, *, recursive: bool, timeout: float | None) -> Listings:
        """`Tree.list_folders` for one folder. `timeout` applies to each page of the listing."""

    async def upload(self, data: bytes, url: str) -> None:
        """Make `data` the contents of the object, in one step."""

    async def close(self) -> None: ...


class ClientOwner(Protocol):
    """A pass, which keeps the clients that it has used open until it ends. Any thread may call it."""

    def on_end(self, callback: Callable[[], object], /) -> None: ...


class _ClientKey(NamedTuple):
    """The immutable identity of a shared client."""

    client_type: type[Client]
    options_digest: str


@dataclasses.dataclass
class _SharedClient:
    """A client and what keeps it open. Only the I/O loop touches it.

    `delayed_close` is set exactly when there are neither owners nor borrowers.
    """

    client: Client
    owners: set[ClientOwner] = dataclasses.field(default_factory=set)
    borrowers: set["asyncio.Task[Any]"] = dataclasses.field(default_factory=set)
    delayed_close: "asyncio.Task[None] | None" = None


_clients: dict[_ClientKey, _SharedClient] = {}  # Only the I/O loop changes this.

if hasattr(os, "register_at_fork"):
    # A forked child has no I/O loop, and must leave its parent's connections alone.
    os.register_at_fork(after_in_child=_clients.clear)


def run_on_io_loop(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Start `coroutine` as a task on the I/O loop, from any thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, get_loop())


def open_client_count() -> int:
    return len(_clients)


@contextlib.asynccontextmanager
async def borrow_client(
    client_type: type[Client], options: Mapping[str, Any], owner: ClientOwner
) -> AsyncIterator[Client]:
    """The shared client for these storage options. It stays open until both the block and `owner` have ended."""
    client_options = filesystem_options(options)
    key = _ClientKey(client_type, tokenize(client_options))
    if key not in _clients:
        _clients[key] = _SharedClient(client_type(client_options))
    shared = _clients[key]
    if shared.delayed_close is not None:
        shared.delayed_close.cancel()
        shared.delayed_close = None
    task = asyncio.current_task()
    assert task is not None
    shared.borrowers.add(task)
    if owner not in shared.owners:
        shared.owners.add(owner)
        owner.on_end(partial(asyncio.get_running_loop().call_soon_threadsafe, _remove_owner, key, owner))
    try:
        yield shared.client
    finally:
        shared.borrowers.remove(task)
        _schedule_close_if_unused(key)


def _remove_owner(key: _ClientKey, owner: ClientOwner) -> None:
    if key in _clients:
        _clients[key].owners.discard(owner)
        _schedule_close_if_unused(key)


def _schedule_close_if_unused(key: _ClientKey) -> None:
    shared = _clients.get(key)  # It is gone if the interpreter is exiting.
    if shared is not None and not shared.borrowers and not shared.owners and shared.delayed_close is None:
        shared.delayed_close = asyncio.create_task(_close_after_linger(key))


async def _close_after_linger(key: _ClientKey) -> None:
    await asyncio.sleep(TIMING.client_linger)
    await _clients.pop(key).client.close()


async def _close_all() -> None:
    while _clients:
        _, shared = _clients.popitem()
        for task in shared.borrowers:
            task.cancel()
        await asyncio.gather(*shared.borrowers, return_exceptions=True)
        if shared.delayed_close is not None:
            shared.delayed_close.cancel()
        await shared.client.close()


@atexit.register
def _close_at_exit() -> None:
    """Close the clients that are still open, or aiohttp would print a warning about each."""
    if _clients:
        concurrent.futures.wait([run_on_io_loop(_close_all())], timeout=_EXIT_TIMEOUT)
