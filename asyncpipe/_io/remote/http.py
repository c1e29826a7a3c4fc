"""The HTTP client. It uses the session of fsspec's filesystem, so that `storage_options` mean what they mean there.

fsspec's file objects are not used. They make a request for each block, time out a whole request rather than a silence,
and notice neither a changed object nor a server that ignores ranges.
"""

import asyncio
import contextlib
import html
import re
import urllib.request
from http import HTTPStatus
from typing import Any, ClassVar
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from asyncpipe._io.paths import Entry, EntryKind, File, Listings, group_by_folder
from asyncpipe._io.remote.client import Response, parse_extent, range_header
from asyncpipe._io.remote.retry import StatusError, is_file_status
from asyncpipe._util.backoff import retry_after, retry_after_in_error

# A URL may hold only the printable ASCII characters other than the space, which run from "!" to "~".
_ENCODED_URL_WITH_QUERY = re.compile(r"[!-~]+\?[!-~]+")
_ILLEGAL_IN_URL = re.compile(r"[^!-~]+")
# The target of an `<a>` tag, in double, single or no quotes; or a bare URL. Each match fills just one of the groups.
_LINK = re.compile(r"""(?i)<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))|(https?://[^\s"'<>]+)""")


class _Request(aiohttp.ClientRequest):
    """A request that escapes only the characters that no URL may hold. aiohttp makes one for each hop, on the I/O loop.

    The session does not requote a redirect's URL, because that would break its signature, so a careless server's
    spaces and accents have to be escaped here.
    """

    def __init__(self, method: str, url: yarl.URL, **settings: Any) -> None:
        if _ILLEGAL_IN_URL.search(url.raw_path_qs):
            escaped = _ILLEGAL_IN_URL.sub(lambda text: quote(text[0], errors="surrogateescape"), url.raw_path_qs)
            url = url.join(yarl.URL(escaped, encoded=True))
        super().__init__(method, url, **settings)


class _ProxiedRequest(_Request):
    """A request that obeys the proxy variables. aiohttp's `trust_env` would also send the passwords in `~/.netrc`."""

    proxies: ClassVar[dict[str, str]]  # Reading the variables takes as long as a request, so each session does it once.

    def __init__(self, method: str, url: yarl.URL, **settings: Any) -> None:
        if settings.get("proxy") is None:
            proxy = self.proxies.get(url.scheme)
            if proxy and not urllib.request.proxy_bypass(f"{url.raw_host}:{url.port}"):
                settings["proxy"] = yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
        super().__init__(method, url, **settings)


async def _make_session(**settings: Any) -> aiohttp.ClientSession:
    """The session for fsspec's filesystem. `settings` are the user's `client_kwargs`, which override our defaults."""
    # Every open file holds a connection, so an interleave of more files than the limit would deadlock.
    if "connector" not in settings:
        settings["connector"] = aiohttp.TCPConnector(limit=0)
    proxied = type("_ProxiedRequest", (_ProxiedRequest,), {"proxies": urllib.request.getproxies()})
    defaults: dict[str, Any] = {
        "timeout": aiohttp.ClientTimeout(total=None),
        "requote_redirect_url": False,
        "request_class": _Request if "trust_env" in settings else proxied,
    }
    return aiohttp.ClientSession(**{**defaults, **settings})


class HttpClient:
    """The `Client` for HTTP and HTTPS, on the I/O loop. A folder's entries are the links on its index page."""

    uses_percent_escapes: ClassVar[bool] = True

    def __init__(self, options: dict[str, Any]) -> None:
        settings = {"get_client": _make_session, **options, "asynchronous": True}
        self._fs = HTTPFileSystem(**settings, skip_instance_cache=True)

    async def get(self, url: str, offset: int, stop: int | None = None) -> Response:
        response = await self._request("GET", url, range_header(offset, stop))
        is_partial = response.status == HTTPStatus.PARTIAL_CONTENT
        content_range = response.headers.get("Content-Range", "") if is_partial else None
        try:
            start, size = parse_extent(content_range, response.content_length)
        except ValueError:
            response.close()
            raise
        return Response(
            start=start,
            size=size,
            version=_version(response),
            content_encoding=response.headers.get("Content-Encoding", ""),
            read=response.content.readany,
            close=response.release,
            end_is_certain=size is not None or not _may_end_early(response),
        )

    async def look_up(self, url: str) -> File | None:
        # Some servers, and signed URLs, refuse HEAD, so only the answer to a GET counts as a failure.
        with contextlib.suppress(StatusError):
            return await self._describe("HEAD", url)
        try:
            return await self._describe("GET", url)
        except StatusError as error:
            if error.is_not_found:
                return None
            raise

    async def list_folder(self, folder: str, prefix: str, *, recursive: bool, timeout: float | None) -> Listings:
        # Some servers have the index page only at the URL without the final slash.
        for url in (folder, folder.removesuffix("/")):
            try:
                response = await asyncio.wait_for(self._request("GET", url, {}, decompress=True), timeout)
            except StatusError as error:
                if error.is_not_found:
                    continue
                raise
            async with response:
                if not response.headers.get("Content-Type", "text/html").startswith("text/html"):
                    return {}
                return _parse_index_page(folder, await response.text(errors="ignore"))
        return {}

    async def upload(self, data: bytes, url: str) -> None:
        raise ValueError("nothing can be written over HTTP")

    async def close(self) -> None:
        session = await self._fs.set_session()
        await session.close()

    async def _describe(self, method: str, url: str) -> File:
        async with await self._request(method, url, {}) as response:
            return File(url, response.content_length, _version(response))

    async def _request(
        self, method: str, url: str, headers: dict[str, str], *, decompress: bool = False
    ) -> aiohttp.ClientResponse:
        """Make one request, and follow its redirects. Raises `StatusError` unless the response is the file."""
        session: aiohttp.ClientSession = await self._fs.set_session()
        settings = {"allow_redirects": True, **self._fs.kwargs, "auto_decompress": decompress}
        # Offsets have to count the stored bytes, so the server is asked not to compress them.
        settings["headers"] = {**(settings.get("headers") or {}), "Accept-Encoding": "identity", **headers}
        # A query may be signed, and quoting it again would break the signature.
        target = yarl.URL(url, encoded=True) if _ENCODED_URL_WITH_QUERY.fullmatch(url) else self._fs.encode_url(url)
        try:
            response = await session.request(method, target, **settings)
        except aiohttp.TooManyRedirects:
            raise ValueError("the server redirects in a circle") from None
        except aiohttp.ClientResponseError as error:
            raise StatusError(error.status, error.message, retry_after_in_error(error)) from None
        if not is_file_status(response.status):
            response.release()
            raise StatusError(response.status, response.reason or "", retry_after(response.headers))
        return response


def _version(response: aiohttp.ClientResponse) -> str | None:
    """The entity tag, without the "W/" that a proxy may add to mark it as weak; or else the time of the last change."""
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified")


def _may_end_early(response: aiohttp.ClientResponse) -> bool:
    """For an object of unknown size: whether the body may end before the object, and a range request could tell."""
    if response.status == HTTPStatus.PARTIAL_CONTENT:
        return True
    # A body that ends when the connection closes looks the same whether it is complete or cut short.
    return "Transfer-Encoding" not in response.headers and response.headers.get("Accept-Ranges") == "bytes"


def _parse_index_page(folder: str, page: str) -> Listings:
    """The listings that follow from those links on `folder`'s index page that lead into the folder."""
    base = urlsplit(folder)
    depth = base.path.count("/")
    entries: dict[str, Entry] = {}
    for groups in _LINK.findall(page):
        try:
            link = urlsplit(urljoin(folder, html.unescape("".join(groups))))
        except ValueError:
            continue
        relative_path = "/".join(link.path.split("/")[depth:])
        is_inside = link.hostname == base.hostname and unquote(link.path).startswith(unquote(base.path))
        if is_inside and relative_path and not link.query:  # A link with a query sorts the page, or the like.
            name = unquote(relative_path)
            entries.setdefault(name, Entry(name, folder + relative_path, EntryKind.FILE))
    # A subfolder that has a link has an index page of its own, so what this page shows of it is not its listing.
    linked_folders = tuple(entry.path for entry in entries.values() if entry.path.endswith("/"))
    listings = group_by_folder(folder, entries.values())
    return {path: listing for path, listing in listings.items() if not path.startswith(linked_folders)}
