"""The store for every other fsspec filesystem, through its own file objects, which read ahead and time out."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fsspec.core import url_to_fs

from asyncpipe.sources.files.halt import Halt
from asyncpipe.sources.files.names import File
from asyncpipe.sources.files.remote.retry import Attempts, changed, filesystem_options

T = TypeVar("T")

_VERSION_KEYS = ("generation", "etag", "ETag", "md5Hash", "mtime", "last_modified", "LastModified", "created")


class GenericStore:
    def __init__(self, options: Mapping[str, Any], halt: Halt) -> None:
        self._options, self._halt = options, halt

    def open(self, url: str) -> "GenericFile":
        return GenericFile(self, url)

    def glob(self, pattern: str) -> list[File]:
        def matches() -> list[File]:
            fs, path = self.locate(pattern)
            fs.invalidate_cache()
            found = fs.glob(path, detail=True)
            return [
                _file(_url_like(pattern, path, name), info) for name, info in found.items() if info["type"] == "file"
            ]

        return self.retried(pattern, matches)

    def look_up(self, urls: Sequence[str]) -> list[File | None]:
        return [self.retried(url, functools.partial(self.describe, url)) for url in urls]

    def locate(self, url: str) -> tuple[Any, str]:
        fs, path = url_to_fs(url, **filesystem_options(self._options))
        return fs, path

    def describe(self, url: str) -> File | None:
        fs, path = self.locate(url)
        fs.invalidate_cache(path)
        try:
            info = fs.info(path)
        except FileNotFoundError:
            return None
        return None if info["type"] == "directory" else _file(url, info)

    def retried(self, url: str, attempt: Callable[[], T], offset: int | None = None) -> T:
        attempts = Attempts(url, self._options)
        while True:
            try:
                return attempt()
            except Exception as error:
                if (pause := attempts.pause_after(error)) is None:
                    final = attempts.final(error, offset)
                    break
            self._halt.sleep(pause)
        raise final


class GenericFile:
    def __init__(self, store: GenericStore, url: str) -> None:
        self._store, self._url = store, url
        self._file: Any = None
        self._offset = 0
        self._broke = False
        self._first = store.retried(url, self._describe)

    def size(self) -> int | None:
        return self._first.size

    def read(self, count: int) -> bytes:
        data = self._store.retried(self._url, lambda: self._read(count), self._offset)
        self._offset += len(data)
        return data

    def seek(self, offset: int) -> None:
        self._offset = offset

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(Exception):  # its connection may be what broke
                file.close()

    def _describe(self) -> File:
        if (file := self._store.describe(self._url)) is None:
            raise FileNotFoundError
        return file

    def _read(self, count: int) -> bytes:
        try:
            if self._file is None:
                fs, path = self._store.locate(self._url)
                self._file = fs.open(path, "rb")
            if self._file.tell() != self._offset:
                self._file.seek(self._offset)
            data: bytes = self._file.read(count)
            if not data and self._offset < (self._first.size or 0):
                raise ConnectionError(f"the data ended before its {self._first.size} bytes")
        except Exception:
            self.close()
            self._broke = True
            self._verify()
            raise
        if self._broke or not data:
            self._verify()
            self._broke = False
        return data

    def _verify(self) -> None:
        if self._store.describe(self._url) != self._first:
            raise changed(self._url, self._offset)


def _file(url: str, info: Mapping[str, Any]) -> File:
    return File(url, info.get("size"), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None))


def _url_like(pattern: str, path: str, name: str) -> str:
    """The URL of `name`, a match of `path`, with the host and the chained filesystems that `pattern` has."""
    at = pattern.find(path.lstrip("/"), pattern.index("://"))
    if at < 0:  # the filesystem made the path absolute
        return f"{pattern.partition('://')[0]}://{name}"
    return pattern[:at] + name.lstrip("/") + pattern[at + len(path.lstrip("/")) :]
