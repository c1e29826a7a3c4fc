"""Paths and URLs: telling them apart, and showing them without their credentials."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

_URL = re.compile(r"(?:[A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
_USER = re.compile(r"(?<=://)([^/\s]*|[^/\s:@\[]*:(?![\d:]*[/\\])[^\s@]*)@")  # a pasted secret may hold slashes
# Outside HTTP, a question mark is a wildcard unless a setting follows it.
_QUERY = re.compile(r"(https?://[^?\s]*|://[^?\s]*(?=\?[\w.-]+=))\?(\S*)", re.IGNORECASE)
_SHORTEST_SECRET = 4  # blanking out shorter strings would only garble a message


class File(NamedTuple):
    """A listed file. What the listing did not tell is `None`."""

    path: str
    size: int | None = None
    version: str | None = None  # an entity tag, or the time of the last change
    partition: tuple[tuple[str, Any], ...] = ()  # the columns that its place in a table's folder stands for


class UrlParts(NamedTuple):
    """A URL, cut around the part that may hold wildcards.

    >>> UrlParts.of("https://127.0.0.1/a/*.txt?b=c"), UrlParts.of("zip://*.txt::s3://b/a.zip")[1:]
    (UrlParts(start='https://127.0.0.1/', path='a/*.txt', end='?b=c'), ('*.txt', '::s3://b/a.zip'))
    """

    start: str  # up to the scheme, or up to the slash after the host if there surely is a host
    path: str
    end: str  # a query, or the filesystems that this one rests on

    @classmethod
    def of(cls, url: str) -> "UrlParts":
        body = url.index("://") + 3
        user = _USER.match(url, body)
        first = user.end() if user else body
        stop = url.find("?" if is_http(url) else "::", first)
        stop = len(url) if stop < 0 else stop
        if user or is_http(url) or url.startswith(("s3://", "s3a://")):
            first = url.find("/", first, stop) + 1 or stop
        return cls(url[:first], url[first:stop], url[stop:])


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def is_http(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


def shown(path: str) -> str:
    """`path` without the parts of a URL that may grant access.

    >>> shown("https://ann:secret@127.0.0.1/a.txt?signature=abc")
    'https://127.0.0.1/a.txt'
    >>> [shown(url) for url in ("s3://key:se/cret@bucket/a?.txt?sig=abc", "http://127.0.0.1:80/a@b")]
    ['s3://bucket/a?.txt', 'http://127.0.0.1:80/a@b']
    """
    if not is_url(path):
        return path
    return re.sub(r"(?is)(https?://[^?]*|://.*?(?=\?[\w.-]+=))\?.*", r"\1", _USER.sub("", path))


def scrubbed(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's message about `url`, without credentials."""
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    secrets = list(_strings(options))
    for user in _USER.findall(url):
        secrets += user.split(":")
    for _, query in _QUERY.findall(url):
        secrets += (pair.rpartition("=")[2] for pair in query.split("&"))
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        yield value.rpartition(" ")[2]  # the token of "Bearer token"
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in ("endpoint_url", "region_name"):
                yield from _strings(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
