"""Reading a remote file through its copy in the `download_dir`: only the pages that the copy lacks are fetched."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path

from asyncpipe._io.paths import File, folder_and_name
from asyncpipe._io.remote.downloads import PAGE_BYTES, Copy, DownloadFolder
from asyncpipe._io.remote.ranges import RANGE_BUFFER_BYTES, READ_AHEAD_BYTES, OpenRange, RemoteFile, discard
from asyncpipe._io.session import SessionLike

_MIN_READ_BYTES = 1 << 16
_MAX_READ_BYTES = 4 << 20
_MAX_REQUEST_PAGES = 1 << 18  # Finding how far the missing pages reach reads 8 bytes for each.

_folders: weakref.WeakKeyDictionary[SessionLike, DownloadFolder] = weakref.WeakKeyDictionary()


def open_cached(file: File, remote: RemoteFile, session: SessionLike) -> RemoteFile:
    """`remote`, which is that version of `file`, read through the session's `download_dir` if that is safe."""
    if file.size is None or file.version is None:
        session.warn(
            f"download_dir keeps no copy of files in {folder_and_name(file.path)[0]} that come without a size, or "
            "without an ETag or a time, since a change could not be noticed"
        )
        return remote
    options = session.options
    assert options.download_dir is not None
    path = Path(session.folder, os.path.expanduser(options.download_dir))
    folder = _folders.setdefault(session, DownloadFolder(path, options.download_budget))
    return CachedFile(remote, file.size, Copy(path, file), folder, session.warn)


class CachedFile:
    """A `RemoteFile` that gives the same bytes as another. One worker thread at a time uses it.

    Trouble with the local disk costs a warning, and the bytes then come from the remote file.
    """

    def __init__(
        self, remote: RemoteFile, size: int, copy: Copy, folder: DownloadFolder, warn: Callable[[str], None]
    ) -> None:
        self.remote = remote
        self.copy = copy
        self._size = size
        self._folder = folder
        self._warn = warn
        self._offset = 0
        self._rest: _CachedRange | None = None  # From the offset to the end.
        self._write(lambda: folder.use(copy))
        self._content_encoding = None if size else ""  # It is in the copy's header, and else the first fetch tells.

    def size(self) -> int:
        return self._size

    def content_encoding(self) -> str:
        if not self.has_copy() and self._offset < self._size:
            self._open_rest().fill(1)
        return self.remote.content_encoding() if self._content_encoding is None else self._content_encoding

    def read(self, count: int) -> bytes:
        if self._offset >= self._size:
            return b""
        data = self._open_rest().read(count)
        self._offset += len(data)
        return data

    def seek(self, offset: int) -> None:
        # A short way forward, reading on is cheaper than a new request, and leaves no gap in the copy.
        if self._rest is not None and 0 <= offset - self._offset <= READ_AHEAD_BYTES:
            discard(self, offset - self._offset)
        else:
            self.close()
        self._offset = offset

    def close(self) -> None:
        if self._rest is not None:
            self._rest.close()
        self._rest = None
        self.remote.close()

    def open_range(self, start: int, stop: int, buffer_bytes: int = RANGE_BUFFER_BYTES) -> "_CachedRange":
        return _CachedRange(self, start, stop, buffer_bytes)

    def has_random_access(self) -> bool:
        return self.remote.has_random_access()

    def has_copy(self) -> bool:
        """Whether the copy has a sound header, or it has been made anew, or refused for want of room."""
        if self._content_encoding is None:
            self._content_encoding = self.copy.content_encoding()
        return self._content_encoding is not None

    def keep(self, first_page: int, data: bytes) -> None:
        """For a range: store pages that it has just fetched."""
        if self._content_encoding is None:
            encoding = self._content_encoding = self.remote.content_encoding()
            self._write(lambda: self._folder.admit(self.copy, encoding))
        self._write(lambda: self.copy.write(first_page, data))

    def _open_rest(self) -> "_CachedRange":
        if self._rest is None:
            self._rest = self.open_range(self._offset, self._size, READ_AHEAD_BYTES)
        return self._rest

    def _write(self, change: Callable[[], None]) -> None:
        try:
            change()
        except OSError as error:
            self._warn(f"download_dir {self._folder.path} cannot be written ({error.strerror}), so it saves less")


class _CachedRange:
    """An `OpenRange` of a `CachedFile`. It works in whole pages, and makes one request for each stretch of missing."""

    def __init__(self, file: CachedFile, start: int, stop: int, buffer_bytes: int) -> None:
        self._file = file
        self._buffer_bytes = buffer_bytes
        self._page, self._skipped = divmod(start, PAGE_BYTES)  # The next page to get, and the bytes to drop of it.
        self._stop_page = -(-stop // PAGE_BYTES)
        self._ready = b""  # What has been got. It is unread from `_start` on.
        self._start = 0
        self._request: OpenRange | None = None
        self._requested = 0  # The bytes that the request has yet to give.
        self._partial_page = b""
        if not self._seems_stored():  # Now, so that ranges are fetched side by side.
            self._request_missing()

    def read(self, count: int) -> bytes:
        self.fill(count)
        data = self._ready[self._start : self._start + count]
        self._start += len(data)
        return data

    def fill(self, count: int) -> None:
        """Get about `count` bytes, unless some are unread."""
        count = min(max(count, _MIN_READ_BYTES), _MAX_READ_BYTES) + self._skipped
        while self._start >= len(self._ready) and self._page < self._stop_page:
            pages = self._read_stored(count) if self._request is None else self._receive(self._request, count)
            if pages:
                self._page += -(-len(pages) // PAGE_BYTES)
                self._ready = pages
                self._start = self._skipped
                self._skipped = 0

    def close(self) -> None:
        if self._request is not None:
            self._request.close()
        self._request = None

    def _seems_stored(self) -> bool:
        return self._file.has_copy() and self._file.copy.next_stored(self._page, self._page + 1) == self._page

    def _read_stored(self, count: int) -> bytes:
        pages = self._file.copy.read(self._page, min(self._page - (-count // PAGE_BYTES), self._stop_page))
        if not pages:
            self._request_missing()
        return pages

    def _request_missing(self) -> None:
        file = self._file
        stop_page = min(self._stop_page, self._page + _MAX_REQUEST_PAGES)
        if self._seems_stored():
            # So it is damaged. Its neighbours probably are too, and a request for each would be slow.
            stop_page = min(stop_page, self._page + _MAX_READ_BYTES // PAGE_BYTES)
        elif file.has_copy():
            stop_page = file.copy.next_stored(self._page + 1, stop_page)
        start = self._page * PAGE_BYTES
        self._requested = min(stop_page * PAGE_BYTES, file.size()) - start
        self._request = file.remote.open_range(start, start + self._requested, self._buffer_bytes)

    def _receive(self, request: OpenRange, count: int) -> bytes:
        """The whole pages that the request's next piece completes. The file's last page may be short."""
        piece = request.read(min(count, self._requested))
        if not piece:
            raise ConnectionError("the reply ended before the bytes that were asked for")
        self._requested -= len(piece)
        data = self._partial_page + piece
        whole = len(data) - len(data) % PAGE_BYTES if self._requested else len(data)
        pages = data[:whole]
        self._partial_page = data[whole:]
        if pages:
            self._file.keep(self._page, pages)
        if not self._requested:
            self.close()
        return pages
