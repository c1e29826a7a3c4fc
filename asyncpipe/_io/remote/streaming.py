"""The store for HTTP and S3, which reads each file with one long request, and resumes it if it breaks."""

import asyncio
import concurrent.futures
import glob
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from asyncpipe._io.byte_reader import CancelToken, ReadCancelled
from asyncpipe._io.paths import File, Listings, Tree
from asyncpipe._io.remote.client import Client, ClientOwner, borrow_client, run_on_io_loop
from asyncpipe._io.remote.ranges import RANGE_BUFFER_BYTES, READ_AHEAD_BYTES, discard
from asyncpipe._io.remote.retry import Attempts
from asyncpipe._io.remote.transfer import ObjectMetadata, RemoteObject, Transfer

T = TypeVar("T")

_MAX_CONCURRENT_REQUESTS = 64  # For listings and look-ups, which are small, so latency is what limits them.
_PERCENT_ESCAPES = re.compile(r"(%[0-9A-Fa-f]{2})+")


class StreamingStore(Tree):
    """A `RemoteStore` over a `Client`, and its own `Tree`.

    Its methods block the calling worker thread while their requests run concurrently on the I/O loop.
    """

    def __init__(
        self, client_type: type[Client], owner: ClientOwner, options: Mapping[str, Any], cancel_token: CancelToken
    ) -> None:
        super().__init__(cancel_token)
        self._borrow_client = partial(borrow_client, client_type, options, owner)
        self._uses_percent_escapes = client_type.uses_percent_escapes
        self._options = options

    def open(self, url: str, expected: File | None = None) -> "Download":
        metadata = ObjectMetadata(expected)
        return Download(RemoteObject(url, self._borrow_client, self._options, self.cancel_token, metadata))

    def tree(self, url: str) -> Tree:
        return self

    def look_up(self, urls: Sequence[str]) -> list[File | None]:
        def request(client: Client, url: str, timeout: float | None) -> Awaitable[File | None]:
            return asyncio.wait_for(client.look_up(url), timeout)

        return self._request_each(urls, request)

    def upload(self, data: bytes, url: str) -> None:
        self._request_each([url], lambda client, url, _: client.upload(data, url))

    def list_folders(self, folders: Sequence[str], prefix: str, *, recursive: bool) -> Listings:
        def request(client: Client, folder: str, timeout: float | None) -> Awaitable[Listings]:
            return client.list_folder(folder, prefix, recursive=recursive, timeout=timeout)

        results = self._request_each(folders, request)
        return {folder: entries for listings in results for folder, entries in listings.items()}

    def unescape(self, name: str) -> str:
        return unquote(name) if self._uses_percent_escapes else name

    def matcher(self, pattern: str) -> Callable[[str], object]:
        # A bracket or a star that is written as a percent escape is literal.
        unescaped = _PERCENT_ESCAPES.sub(lambda escapes: glob.escape(self.unescape(escapes[0])), pattern)
        return super().matcher(unescaped)

    def _request_each(
        self, urls: Sequence[str], request: Callable[[Client, str, float | None], Awaitable[T]]
    ) -> list[T]:
        """The result of `request` for each URL, each with retries of its own. The first to give up stops them all."""
        results: dict[str, T] = {}
        errors: list[Exception] = []
        remaining = iter(urls)  # The workers share this iterator, so each URL goes to one of them.

        async def worker() -> None:
            for url in remaining:
                attempts = Attempts(url, self._options)
                while url not in results and not errors:
                    try:
                        async with self._borrow_client() as client:
                            results[url] = await request(client, url, attempts.idle_timeout)
                    except Exception as error:
                        pause = attempts.pause_after(error)
                        if pause is None:
                            errors.append(attempts.final_error(error))
                        else:
                            await asyncio.sleep(pause)

        async def run_workers() -> None:
            await asyncio.gather(*(worker() for _ in range(min(len(urls), _MAX_CONCURRENT_REQUESTS))))

        future = run_on_io_loop(run_workers())
        try:
            with self.cancel_token.on_cancel(future.cancel):
                future.result()
        except concurrent.futures.CancelledError:
            raise ReadCancelled from None
        if errors:
            raise errors[0]
        return [results[url] for url in urls]


class Download:
    """A `RemoteFile` for an HTTP or S3 object. One worker thread at a time uses it.

    It starts a transfer only when it needs bytes or metadata, so a seek straight after opening costs no request. Apart
    from the ranges that it is asked to open, it has at most one transfer, whose next byte is the one at its offset.
    """

    def __init__(self, remote: RemoteObject) -> None:
        self._remote = remote
        self._metadata = remote.metadata
        self._offset = 0
        self._transfer: Transfer | None = None

    def size(self) -> int | None:
        return self._wait_for_metadata().size

    def content_encoding(self) -> str:
        return self._wait_for_metadata().content_encoding

    def read(self, count: int) -> bytes:
        if self._metadata.size is not None and self._offset >= self._metadata.size:
            return b""
        data = self._ensure_transfer().read(count)
        self._offset += len(data)
        return data

    def seek(self, offset: int) -> None:
        # A short way forward, reading on is cheaper than a new request.
        if self._transfer is not None and 0 <= offset - self._offset <= READ_AHEAD_BYTES:
            discard(self, offset - self._offset)
        else:
            self.close()
        self._offset = offset

    def close(self) -> None:
        """Cancel the transfer. A later read starts another."""
        if self._transfer is not None:
            self._transfer.close()
        self._transfer = None

    def open_range(self, start: int, stop: int, buffer_bytes: int = RANGE_BUFFER_BYTES) -> Transfer:
        # With a byte to spare, a range that fits never waits for room, and so frees its connection when it is done.
        return Transfer(self._remote, start, stop, buffer_bytes + 1)

    def has_random_access(self) -> bool:
        return not self._metadata.ignores_ranges

    def _ensure_transfer(self) -> Transfer:
        """The transfer from the current offset, which is started unless there is one."""
        if self._transfer is None:
            self._transfer = Transfer(self._remote, self._offset, None, READ_AHEAD_BYTES)
        return self._transfer

    def _wait_for_metadata(self) -> ObjectMetadata:
        if not self._metadata.is_known:
            self._ensure_transfer().wait_for_metadata()
        return self._metadata
