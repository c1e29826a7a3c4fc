"""Choosing the code that reaches a path's storage."""

import os
import re
import stat
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from asyncpipe._engine.session import Session
from asyncpipe._io.cancel import CancelToken
from asyncpipe._io.globbing import Tree
from asyncpipe._io.local import LocalFile
from asyncpipe._io.names import File, is_http, is_url
from asyncpipe._io.stream import Stored
from asyncpipe._util.extras import require

FILE_URL = re.compile(r"(?:file|local)://(?P<path>.*)", re.DOTALL)


class Store(Protocol):
    """One kind of remote storage. Every method blocks, retries what is worth it, and raises without credentials."""

    def open(self, url: str) -> Stored: ...

    def tree(self, url: str) -> Tree:
        """The folders of the storage that `url` is in."""

    def look_up(self, urls: Sequence[str]) -> list[File | None]: ...


class Storage:
    """How one stage of one pass reaches files, on a thread. A relative path starts where the pass did."""

    def __init__(self, session: Session, options: Mapping[str, Any], halt: CancelToken) -> None:
        self.session, self.options, self.halt = session, options, halt

    def anchored(self, path: str) -> str:
        """`path`, such that it no longer depends on the working folder."""
        if (url := FILE_URL.fullmatch(path)) and not url["path"].startswith(("/", "~")):
            return path[: url.start("path")] + os.path.join(self.session.folder, url["path"].removeprefix("./"))
        return path if is_url(path) else os.path.join(self.session.folder, path)

    def open(self, path: str) -> Stored:
        return self.store(path).open(self.anchored(path)) if is_url(path) else LocalFile(self.anchored(path))

    def local_file(self, path: str) -> File | None:
        """None if there is no such file. One that is there and cannot be looked at raises when it is opened."""
        try:
            status = os.stat(self.anchored(path))
        except OSError:
            return None
        if stat.S_ISDIR(status.st_mode):
            return None
        return File(path, status.st_size if stat.S_ISREG(status.st_mode) else None, str(status.st_mtime_ns))

    def store(self, url: str) -> Store:
        # The imports are late because each needs optional packages.
        if is_http(url):
            for module in ("fsspec", "aiohttp"):
                require(module, "reading over HTTP", "fsspec", "aiohttp")
            from asyncpipe._io.remote.http import HttpClient
            from asyncpipe._io.remote.streamed import StreamedStore

            return StreamedStore(HttpClient, self.session, self.options, self.halt)
        if url.startswith(("s3://", "s3a://")):
            require("s3fs", "reading from S3")
            from asyncpipe._io.remote.s3 import S3Client
            from asyncpipe._io.remote.streamed import StreamedStore

            return StreamedStore(S3Client, self.session, self.options, self.halt)
        require("fsspec", "reading a URL")
        from asyncpipe._io.remote.generic import GenericStore

        return GenericStore(self.options, self.halt)
