"""Choosing the code that reaches a path's storage."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from asyncpipe.extras import require
from asyncpipe.sources.files.halt import Halt
from asyncpipe.sources.files.local import LocalFile
from asyncpipe.sources.files.names import File, is_http, is_url
from asyncpipe.sources.files.stream import Raw


class Store(Protocol):
    """One kind of remote storage. Every method blocks, retries what is worth it, and raises without credentials."""

    def open(self, url: str) -> Raw: ...

    def glob(self, pattern: str) -> list[File]: ...

    def look_up(self, urls: Sequence[str]) -> list[File | None]: ...


def open_raw(path: str, options: Mapping[str, Any], halt: Halt) -> Raw:
    return remote_store(path, options, halt).open(path) if is_url(path) else LocalFile(path)


def remote_store(url: str, options: Mapping[str, Any], halt: Halt) -> Store:
    # The imports are late because each needs optional packages.
    if is_http(url):
        for module in ("fsspec", "aiohttp"):
            require(module, "reading over HTTP", "fsspec", "aiohttp")
        from asyncpipe.sources.files.remote.http import HttpClient
        from asyncpipe.sources.files.remote.streamed import StreamedStore

        return StreamedStore(HttpClient, options, halt)
    if url.startswith(("s3://", "s3a://")):
        require("s3fs", "reading from S3")
        from asyncpipe.sources.files.remote.s3 import S3Client
        from asyncpipe.sources.files.remote.streamed import StreamedStore

        return StreamedStore(S3Client, options, halt)
    require("fsspec", "reading a URL")
    from asyncpipe.sources.files.remote.generic import GenericStore

    return GenericStore(options, halt)
