"""HTTP, over the session of fsspec's filesystem, so that `storage_options` mean what they mean there.

Its file objects are not used: they make a request for each block, time out a whole request rather than a silence, and
notice neither a changed object nor a server that ignores ranges.
"""

import contextlib
import email.utils
import re
import time
from typing import Any

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from asyncpipe.sources.files.names import File
from asyncpipe.sources.files.remote.client import Reply, extent
from asyncpipe.sources.files.remote.retry import Refused

_ENCODED_WITH_QUERY = re.compile(r"[!-~]+\?[!-~]+")


async def _session(**settings: Any) -> aiohttp.ClientSession:
    # Every open file holds a connection, so under a limit a long interleave cycle would wait for itself.
    if "connector" not in settings:
        settings["connector"] = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(**{"timeout": aiohttp.ClientTimeout(total=None), **settings})


class HttpClient:
    def __init__(self, options: dict[str, Any]) -> None:
        self._fs = HTTPFileSystem(**{"get_client": _session, **options, "asynchronous": True}, skip_instance_cache=True)

    async def get(self, url: str, offset: int) -> Reply:
        response = await self._request("GET", url, {"Range": f"bytes={offset}-"} if offset else {})
        headers = response.headers
        try:
            partial = headers.get("Content-Range", "") if response.status == 206 else None
            start, size = extent(partial, response.content_length)
        except ValueError:
            response.close()
            raise
        # A body that ends by closing the connection looks the same when it is cut; a range request can tell.
        doubtful = size is None and "Transfer-Encoding" not in headers and headers.get("Accept-Ranges") == "bytes"
        return Reply(start, size, _version(response), response.content.readany, response.release, not doubtful)

    async def look_up(self, url: str) -> File | None:
        # Some servers, and signed URLs, refuse HEAD.
        with contextlib.suppress(Refused):
            return await self._describe("HEAD", url)
        try:
            return await self._describe("GET", url)
        except Refused as refusal:
            if refusal.status in (404, 410):
                return None
            raise

    async def glob(self, pattern: str) -> list[File]:
        """Follows the links of the server's index pages."""
        try:
            found = await self._fs._glob(pattern, detail=True, on_error="raise")
        except FileNotFoundError:
            return []
        except aiohttp.ClientResponseError as error:
            raise Refused(error.status, error.message) from None
        return [File(url) for url, details in found.items() if details["type"] == "file" and "?" not in url]

    async def close(self) -> None:
        await (await self._fs.set_session()).close()

    async def _describe(self, method: str, url: str) -> File:
        async with await self._request(method, url, {}) as response:
            return File(url, response.content_length, _version(response))

    async def _request(self, method: str, url: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await self._fs.set_session()
        settings = {"allow_redirects": True, **self._fs.kwargs, "auto_decompress": False}
        # Offsets must count the stored bytes.
        settings["headers"] = {**(settings.get("headers") or {}), "Accept-Encoding": "identity", **headers}
        # Quoting a signed query anew would break its signature.
        target = yarl.URL(url, encoded=True) if _ENCODED_WITH_QUERY.fullmatch(url) else self._fs.encode_url(url)
        try:
            response = await session.request(method, target, **settings)
        except aiohttp.TooManyRedirects:
            raise ValueError("the server redirects in a circle") from None
        except aiohttp.ClientResponseError as error:
            raise Refused(error.status, error.message) from None
        if response.status >= 300:
            response.release()
            raise Refused(response.status, response.reason or "", _seconds(response.headers.get("Retry-After", "")))
        return response


def _version(response: aiohttp.ClientResponse) -> str | None:
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified")


def _seconds(retry_after: str) -> float:
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0
