"""HTTP, over the session of fsspec's filesystem, so that `storage_options` mean what they mean there.

Its file objects are not used: they make a request for each block, time out a whole request rather than a silence, and
notice neither a changed object nor a server that ignores ranges.
"""

import asyncio
import contextlib
import html
import re
import urllib.request
from typing import Any, ClassVar
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from asyncpipe._io.globbing import Entry, Kind, Listings, as_listings
from asyncpipe._io.names import File
from asyncpipe._io.remote.client import Reply, extent
from asyncpipe._io.remote.retry import Refused, is_the_file
from asyncpipe._util import backoff

_ENCODED_WITH_QUERY = re.compile(r"[!-~]+\?[!-~]+")
_UNSENDABLE = re.compile(r"[^!-~]+")
_LINK = re.compile(r"""(?i)<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))|(https?://[^\s"'<>]+)""")


class _Request(aiohttp.ClientRequest):
    """Sends a redirect's URL as the server wrote it, since it may be signed, but for what no URL may hold."""

    def __init__(self, method: str, url: yarl.URL, **settings: Any) -> None:
        if _UNSENDABLE.search(url.raw_path_qs):
            target = _UNSENDABLE.sub(lambda text: quote(text[0], errors="surrogateescape"), url.raw_path_qs)
            url = url.join(yarl.URL(target, encoded=True))
        super().__init__(method, url, **settings)


class _ProxiedRequest(_Request):
    """Obeys the proxy variables. aiohttp's `trust_env` would also send the passwords in `~/.netrc`."""

    def __init__(self, method: str, url: yarl.URL, **settings: Any) -> None:
        proxy = urllib.request.getproxies().get(url.scheme) if settings.get("proxy") is None else None
        if proxy and not urllib.request.proxy_bypass(f"{url.raw_host}:{url.port}"):
            settings["proxy"] = yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
        super().__init__(method, url, **settings)


async def _session(**settings: Any) -> aiohttp.ClientSession:
    # Every open file holds a connection, so under a limit a long interleave cycle would wait for itself.
    if "connector" not in settings:
        settings["connector"] = aiohttp.TCPConnector(limit=0)
    defaults: dict[str, Any] = {
        "timeout": aiohttp.ClientTimeout(total=None),
        "requote_redirect_url": False,
        "request_class": _Request if "trust_env" in settings else _ProxiedRequest,
    }
    return aiohttp.ClientSession(**{**defaults, **settings})


class HttpClient:
    """One attempt at each request. A folder's entries are the links of its index page."""

    escapes: ClassVar[bool] = True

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
        certain = not doubtful and (
            size is not None or partial is None
        )  # a part of an unknown whole may not be its end
        read, encoding = response.content.readany, headers.get("Content-Encoding", "")
        return Reply(start, size, _version(response), read, response.release, certain, encoding)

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

    async def listings(self, folder: str, prefix: str, deep: bool, timeout: float | None) -> Listings:
        for url in (folder, folder.removesuffix("/")):
            try:
                async with await asyncio.wait_for(self._request("GET", url, {}, decoded=True), timeout) as response:
                    is_page = response.headers.get("Content-Type", "text/html").startswith("text/html")
                    return _index(folder, await response.text(errors="ignore")) if is_page else {}
            except Refused as refusal:
                if refusal.status not in (404, 410):
                    raise
        return {}

    async def close(self) -> None:
        await (await self._fs.set_session()).close()

    async def _describe(self, method: str, url: str) -> File:
        async with await self._request(method, url, {}) as response:
            return File(url, response.content_length, _version(response))

    async def _request(
        self, method: str, url: str, headers: dict[str, str], decoded: bool = False
    ) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await self._fs.set_session()
        settings = {"allow_redirects": True, **self._fs.kwargs, "auto_decompress": decoded}
        # Offsets must count the stored bytes.
        settings["headers"] = {**(settings.get("headers") or {}), "Accept-Encoding": "identity", **headers}
        # Quoting a signed query anew would break its signature.
        target = yarl.URL(url, encoded=True) if _ENCODED_WITH_QUERY.fullmatch(url) else self._fs.encode_url(url)
        try:
            response = await session.request(method, target, **settings)
        except aiohttp.TooManyRedirects:
            raise ValueError("the server redirects in a circle") from None
        except aiohttp.ClientResponseError as error:
            raise Refused(error.status, error.message, backoff.retry_after_in_error(error)) from None
        if not is_the_file(response.status):
            response.release()
            raise Refused(response.status, response.reason or "", backoff.retry_after(response.headers))
        return response


def _version(response: aiohttp.ClientResponse) -> str | None:
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified")


def _index(folder: str, page: str) -> Listings:
    """The links of `page` that lead beneath `folder`. A folder that it names has an index of its own."""
    base, depth = urlsplit(folder), urlsplit(folder).path.count("/")
    found: dict[str, Entry] = {}
    for groups in _LINK.findall(page):
        try:
            link = urlsplit(urljoin(folder, html.unescape("".join(groups))))
        except ValueError:
            continue
        rest = "/".join(link.path.split("/")[depth:])
        inside = link.hostname == base.hostname and unquote(link.path).startswith(unquote(base.path))
        if inside and rest and not link.query:
            found.setdefault(unquote(rest), Entry(unquote(rest), folder + rest, Kind.FILE))
    own = tuple(entry.path for entry in found.values() if entry.path.endswith("/"))
    return {path: entries for path, entries in as_listings(folder, found.values()).items() if not path.startswith(own)}
