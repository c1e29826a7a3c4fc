"""The store for every other fsspec filesystem, through its own file objects, which read ahead and time out."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fsspec.core import url_to_fs

from asyncpipe._io.cancel import CancelToken
from asyncpipe._io.globbing import Entry, Kind, Listings, Tree
from asyncpipe._io.names import File, UrlParts
from asyncpipe._io.remote.retry import Attempts, changed, filesystem_options
from asyncpipe._util import threads

T = TypeVar("T")

_VERSION_KEYS = ("generation", "etag", "ETag", "md5Hash", "mtime", "last_modified", "LastModified", "created")
_LISTINGS_AT_ONCE = 32


class GenericStore:
    """Makes each call of the filesystem on the thread that asks, and tries it again if it fails."""

    def __init__(self, options: Mapping[str, Any], halt: CancelToken) -> None:
        self._options, self._halt = options, halt

    def open(self, url: str) -> "GenericFile":
        return GenericFile(self, url)

    def tree(self, url: str) -> "GenericTree":
        return GenericTree(self, UrlParts.of(url).end)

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
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if info["type"] == "directory" else _file(url, info)

    def retried(self, url: str, attempt: Callable[[], T], offset: int | None = None) -> T:
        attempts = Attempts(url, self._options)
        while True:
            self._halt.check()
            try:
                return attempt()
            except Exception as error:
                if (pause := attempts.pause_after(error)) is None:
                    final = attempts.final(error, offset)
                    break
            self._halt.sleep(pause)
        raise final


class GenericTree(Tree):
    """Lists folder by folder. A URL keeps the host and the account that its pattern had, and then `end`."""

    def __init__(self, store: GenericStore, end: str) -> None:
        self._store, self._end = store, end
        # The first folder's URL, filesystem and path. An archive's filesystem is slow to make for each folder.
        self._root: tuple[str, Any, str] | None = None

    def listings(self, folders: Sequence[str], prefix: str, deep: bool) -> Listings:
        found = [self._entries(folder) for folder in folders[:1]]
        # A filesystem of one connection, such as SFTP's, must not be used by two threads.
        width = _LISTINGS_AT_ONCE if self._root and self._root[1].async_impl else 1
        for start in range(1, len(folders), width):
            calls = [threads.submit(self._entries, folder) for folder in folders[start : start + width]]
            found += [call.result() for call in calls]
        return {folder: entries for folder, entries in zip(folders, found, strict=True) if entries is not None}

    def _entries(self, folder: str) -> list[Entry] | None:
        return self._store.retried(folder + self._end, functools.partial(self._list, folder))

    def _list(self, folder: str) -> list[Entry] | None:
        if self._root is None or not folder.startswith(self._root[0]):
            self._root = folder, *self._store.locate(folder + self._end)
            self._root[1].invalidate_cache()
        root, fs, path = self._root
        if inner := folder[len(root) : -1]:
            path = f"{path.rstrip('/')}/{inner}" if path else inner
        try:
            infos = fs.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return None
        # A file lists itself, and so does the empty object that stands for a folder.
        return [_entry(fs, folder, info) for info in infos if info["name"].strip("/") != path.strip("/")]


def _entry(fs: Any, folder: str, info: Mapping[str, Any]) -> Entry:
    name = info["name"].rstrip("/").rpartition("/")[2]
    if info.get("islink") or info["type"] == "link":
        try:
            info = fs.info(info["name"])
        except FileNotFoundError:
            return Entry(name, folder + name, Kind.BROKEN_LINK)
    if info["type"] == "directory" or info["name"].endswith("/"):
        return Entry(name, f"{folder}{name}/", Kind.FOLDER)
    file = _file(folder + name, info)
    return Entry(name, file.path, Kind.FILE, file.size, file.version)


class GenericFile:
    """Goes on from its offset after a broken read, unless the file has changed."""

    def __init__(self, store: GenericStore, url: str) -> None:
        self._store, self._url = store, url
        self._file: Any = None
        self._offset = 0
        self._broke = False
        self._first = store.retried(url, self._describe)

    def size(self) -> int | None:
        return self._first.size

    def content_encoding(self) -> str:
        return ""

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
