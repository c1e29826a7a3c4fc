"""The store for every fsspec filesystem other than HTTP and S3.

It uses the filesystem's own file objects, which read ahead and time out as they see fit. It adds retries, and a check
that a file has not changed.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from fsspec.archive import AbstractArchiveFileSystem
from fsspec.caching import BaseCache, BytesCache, ReadAheadCache
from fsspec.core import url_to_fs
from fsspec.implementations.memory import MemoryFile

from asyncpipe._io.byte_reader import CancelToken, ReadCancelled
from asyncpipe._io.paths import Entry, EntryKind, File, Listings, Tree, UrlParts
from asyncpipe._io.remote.ranges import RANGE_BUFFER_BYTES
from asyncpipe._io.remote.retry import Attempts, filesystem_options, object_changed_error
from asyncpipe._util import threads

T = TypeVar("T")

# The keys under which filesystems give a file's version, the most reliable first.
_VERSION_KEYS = ("generation", "etag", "ETag", "md5Hash", "mtime", "last_modified", "LastModified", "created")
_MAX_CONCURRENT_LISTINGS = 32  # Each takes a thread.


class GenericStore:
    """A `RemoteStore` over any fsspec filesystem. It is immutable, and each call blocks the thread that makes it."""

    def __init__(self, options: Mapping[str, Any], cancel_token: CancelToken) -> None:
        self._options = options
        self._cancel_token = cancel_token

    def open(self, url: str, expected: File | None = None) -> "GenericFile":
        return GenericFile(self, url, expected)

    def tree(self, url: str) -> "GenericTree":
        return GenericTree(self, UrlParts.of(url).end, self._cancel_token)

    def look_up(self, urls: Sequence[str]) -> list[File | None]:
        return [self.with_retries(url, partial(self.look_up_once, url)) for url in urls]

    def upload(self, data: bytes, url: str) -> None:
        def upload_once() -> None:
            fs, path = self.resolve(url)
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            fs.pipe_file(path, data)

        self.with_retries(url, upload_once)

    def resolve(self, url: str) -> tuple[Any, str]:
        """The filesystem that `url` is in, and its path there."""
        fs, path = url_to_fs(url, **filesystem_options(self._options))
        return fs, path

    def look_up_once(self, url: str) -> File | None:
        """A description of the file that bypasses fsspec's cache, or None if it is not a file. It does not retry."""
        fs, path = self.resolve(url)
        fs.invalidate_cache(path)
        try:
            info = fs.info(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if info["type"] == "directory":
            return None
        return File(url, info.get("size"), _version(info))

    def with_retries(self, url: str, operation: Callable[[], T], offset: int | None = None) -> T:
        """Call `operation` until it succeeds or the retry policy gives up. The error then names `url` and `offset`."""
        attempts = Attempts(url, self._options)
        while True:
            self._cancel_token.check()
            try:
                return operation()
            except ReadCancelled:
                raise
            except Exception as error:
                pause = attempts.pause_after(error)
                if pause is None:
                    final_error = attempts.final_error(error, offset)
                    break
            self._cancel_token.sleep(pause)
        raise final_error


class _Root(NamedTuple):
    """A folder whose URL has been resolved to a filesystem and a path. Immutable."""

    url: str
    fs: Any
    path: str


class GenericTree(Tree):
    """Lists an fsspec filesystem folder by folder, for one worker thread, which may share the work with pool threads.

    An entry's URL is its folder's URL and its name, so it keeps the host and the account that the pattern had, which
    the filesystem's own paths lack. `url_end` is the pattern's `UrlParts.end`.
    """

    def __init__(self, store: GenericStore, url_end: str, cancel_token: CancelToken) -> None:
        super().__init__(cancel_token)
        self._store = store
        self._url_end = url_end
        # Subfolders reuse the filesystem of the root, because that of an archive is slow to make.
        self._root: _Root | None = None

    def list_folders(self, folders: Sequence[str], prefix: str, *, recursive: bool) -> Listings:
        # The first folder is listed alone, which shows what kind of filesystem this is. One that is not asynchronous
        # may have a single connection, as SFTP has, which two threads must not use at once.
        results = [self._list_with_retries(folder) for folder in folders[:1]]
        batch_size = _MAX_CONCURRENT_LISTINGS if self._root and self._root.fs.async_impl else 1
        for start in range(1, len(folders), batch_size):
            batch = folders[start : start + batch_size]
            futures = [threads.submit(self._list_with_retries, folder) for folder in batch]
            results += [future.result() for future in futures]
        return {folder: entries for folder, entries in zip(folders, results, strict=True) if entries is not None}

    def _list_with_retries(self, folder: str) -> list[Entry] | None:
        return self._store.with_retries(folder + self._url_end, partial(self._list_once, folder))

    def _list_once(self, folder: str) -> list[Entry] | None:
        """The entries of `folder`, or None if it does not exist."""
        root = self._root
        if root is None or not folder.startswith(root.url):
            root = _Root(folder, *self._store.resolve(folder + self._url_end))
            self._root = root
            root.fs.invalidate_cache()
        path = root.path
        if subfolder := folder[len(root.url) : -1]:
            path = f"{path.rstrip('/')}/{subfolder}" if path else subfolder
        try:
            infos = root.fs.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return None
        # A path is in its own listing if it is a file, or the empty object that stands for a folder.
        children = (info for info in infos if info["name"].strip("/") != path.strip("/"))
        return [_make_entry(root.fs, folder, info) for info in self.cancel_token.checked(children)]


def _make_entry(fs: Any, folder: str, info: Mapping[str, Any]) -> Entry:
    """The entry for one item of fsspec's listing of `folder`. A link is followed."""
    name = info["name"].rstrip("/").rpartition("/")[2]
    if info.get("islink") or info["type"] == "link":
        try:
            info = fs.info(info["name"])
        except FileNotFoundError:
            return Entry(name, folder + name, EntryKind.BROKEN_LINK)
    if info["type"] == "directory" or info["name"].endswith("/"):
        return Entry(name, f"{folder}{name}/", EntryKind.FOLDER)
    return Entry(name, folder + name, EntryKind.FILE, info.get("size"), _version(info))


def _version(info: Mapping[str, Any]) -> str | None:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)


class GenericFile:
    """A `RemoteFile` on any fsspec filesystem. One worker thread at a time uses it.

    After a failed read it opens the file again and goes on from its offset. It checks then, and at the end of the
    file, that the size and the version are still those that it first saw, and raises `DataError` if not.
    """

    def __init__(self, store: GenericStore, url: str, expected: File | None) -> None:
        self._store = store
        self._url = url
        self._fs: Any = None  # An archive's filesystem closes its files once nothing refers to it.
        self._file: Any = None
        self._offset = 0
        self._last_read_failed = False
        self._reads_ahead = True
        self._original = store.with_retries(url, self._look_up)
        if expected is not None and (expected.size, expected.version) != (self._original.size, self._original.version):
            raise object_changed_error(url, 0)

    def size(self) -> int | None:
        return self._original.size

    def content_encoding(self) -> str:
        return ""

    def read(self, count: int) -> bytes:
        data = self._store.with_retries(self._url, partial(self._read_once, count), self._offset)
        self._offset += len(data)
        return data

    def seek(self, offset: int) -> None:
        self._offset = offset

    def close(self) -> None:
        file = self._file
        self._file = None
        if file is not None:
            with contextlib.suppress(Exception):  # Closing may fail on the connection that has just broken.
                file.close()
        self._fs = None

    def open_range(self, start: int, stop: int, buffer_bytes: int = RANGE_BUFFER_BYTES) -> "_GenericRange":
        if self._reads_ahead:
            self._reads_ahead = False
            self.close()
        return _GenericRange(self, start, stop, buffer_bytes)

    def has_random_access(self) -> bool:
        # Going back in a compressed archive means unpacking it again from its start.
        return not isinstance(self._fs, AbstractArchiveFileSystem)

    def _open(self) -> Any:
        self._fs, path = self._store.resolve(self._url)
        file = self._fs.open(path, "rb")
        # Some filesystems refuse or ignore `cache_type="none"`. A cache that keeps bytes for later is left alone.
        cache = getattr(file, "cache", None)
        if not self._reads_ahead and isinstance(cache, ReadAheadCache | BytesCache):
            file.cache = BaseCache(cache.blocksize, cache.fetcher, cache.size)
        return file

    def _look_up(self) -> File:
        file = self._store.look_up_once(self._url)
        if file is None:
            raise FileNotFoundError
        return file

    def _read_once(self, count: int) -> bytes:
        try:
            if self._file is None:
                self._file = self._open()
            data = _read_at(self._file, self._offset, count)
            if not data and self._offset < (self._original.size or 0):
                raise ConnectionError(f"the data ended before its {self._original.size} bytes")
        except Exception:
            self.close()
            self._last_read_failed = True
            self._check_unchanged()  # A change may be why the read failed, and is then the better error.
            raise
        if self._last_read_failed or not data:
            self._check_unchanged()
            self._last_read_failed = False
        return data

    def _check_unchanged(self) -> None:
        if self._store.look_up_once(self._url) != self._original:
            raise object_changed_error(self._url, self._offset)


def _read_at(file: Any, offset: int, count: int) -> bytes:
    if type(file) is MemoryFile:  # All who open a path get this one object, so another thread may move its position.
        with file.getbuffer() as contents:
            return bytes(contents[offset : offset + count])
    if file.tell() != offset:
        file.seek(offset)
    data: bytes = file.read(count)
    return data


class _GenericRange:
    """An `OpenRange` of a `GenericFile`. It fetches only when it is read, and then a whole buffer at a time."""

    def __init__(self, file: GenericFile, start: int, stop: int, buffer_bytes: int) -> None:
        self._buffer_bytes = buffer_bytes
        self._file = file
        self._offset = start  # That of the first byte that has not been fetched.
        self._stop = stop
        self._unread = memoryview(b"")

    def read(self, count: int) -> bytes:
        if not self._unread:
            self._file.seek(self._offset)
            self._unread = memoryview(self._file.read(min(self._stop - self._offset, self._buffer_bytes)))
            self._offset += len(self._unread)
        data = bytes(self._unread[:count])
        self._unread = self._unread[count:]
        return data

    def close(self) -> None:
        self._unread = memoryview(b"")
