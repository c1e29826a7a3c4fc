"""Clients of HTTP and S3. They live on fsspec's I/O loop, and are shared until soon after their last pass."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import dataclasses
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

from fsspec.asyn import get_loop
from fsspec.utils import tokenize

from asyncpipe._engine.session import Session
from asyncpipe._io.globbing import Listings
from asyncpipe._io.names import File
from asyncpipe._io.remote.retry import filesystem_options

T = TypeVar("T")

_LINGER_SECONDS = 0.5  # long enough for the next pass to reuse the connections
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+|\*)")


@dataclasses.dataclass
class Reply:
    """An open response. `read` gives the next bytes that have arrived, and none at the end."""

    start: int  # the offset of the body's first byte, which is 0 if the server ignores ranges
    size: int | None  # of the whole object
    version: str | None
    read: Callable[[], Awaitable[bytes]]
    close: Callable[[], object]
    end_is_certain: bool = True
    encoding: str = ""  # its Content-Encoding


def extent(content_range: str | None, content_length: int | None) -> tuple[int, int | None]:
    """A reply's `start` and `size`."""
    if content_range is None:
        return 0, content_length
    match = _CONTENT_RANGE.match(content_range)
    if match is None:
        raise ValueError(f"the server sent part of the file with the unusable Content-Range {content_range!r}")
    return int(match[1]), None if match[2] == "*" else int(match[2])


class Client(Protocol):
    """Each call is one attempt. An error status raises `Refused`."""

    escapes: ClassVar[bool]  # whether its URLs have percent escapes

    def __init__(self, options: dict[str, Any]) -> None: ...

    async def get(self, url: str, offset: int) -> Reply: ...

    async def look_up(self, url: str) -> File | None: ...

    async def listings(self, folder: str, prefix: str, deep: bool, timeout: float | None) -> Listings:
        """As `Tree.listings`, for one folder. `timeout` is for each page."""

    async def close(self) -> None: ...


@dataclasses.dataclass
class _Shared:
    """A client, and who keeps it open: tasks that use it now, and passes that have used it and not yet ended."""

    client: Client
    passes: set[Session] = dataclasses.field(default_factory=set)
    users: set["asyncio.Task[Any]"] = dataclasses.field(default_factory=set)
    closer: "asyncio.Task[None] | None" = None


_shared: dict[tuple[type[Client], str], _Shared] = {}  # changed only on the I/O loop

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.clear)


def start(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, get_loop())


@contextlib.asynccontextmanager
async def borrowed(kind: type[Client], options: Mapping[str, Any], session: Session) -> AsyncIterator[Client]:
    settings = filesystem_options(options)
    key = kind, tokenize(settings)
    if key not in _shared:
        _shared[key] = _Shared(kind(settings))
    shared, task = _shared[key], asyncio.current_task()
    assert task is not None
    if shared.closer is not None:
        shared.closer.cancel()
        shared.closer = None
    shared.users.add(task)
    if session not in shared.passes:
        shared.passes.add(session)
        session.on_end(partial(asyncio.get_running_loop().call_soon_threadsafe, _let_go, key, session))
    try:
        yield shared.client
    finally:
        shared.users.remove(task)
        _let_go(key, None)


def _let_go(key: tuple[type[Client], str], session: Session | None) -> None:
    if (shared := _shared.get(key)) is not None:
        shared.passes -= {session}
        if not shared.users and not shared.passes and shared.closer is None:
            shared.closer = asyncio.create_task(_close_when_idle(key))


async def _close_when_idle(key: tuple[type[Client], str]) -> None:
    await asyncio.sleep(_LINGER_SECONDS)
    await _shared.pop(key).client.close()


async def _close_all() -> None:
    while _shared:
        _, shared = _shared.popitem()
        for task in shared.users:
            task.cancel()
        await asyncio.gather(*shared.users, return_exceptions=True)
        if shared.closer is not None:
            shared.closer.cancel()
        await shared.client.close()


@atexit.register
def _close_at_exit() -> None:
    if _shared:
        concurrent.futures.wait([start(_close_all())], timeout=2)
