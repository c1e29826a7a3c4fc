"""The bytes of a local file, pipe or device, and the entries of local folders."""

import fnmatch
import io
import os
import stat
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path

from asyncpipe._io.cancel import CancelToken
from asyncpipe._io.globbing import Entry, Kind, Listings, Tree
from asyncpipe.errors import DataError

_DISCARD_BYTES = 1 << 20


class LocalFile:
    """An open file. One that shrinks while it is read is an error."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = io.FileIO(path)
        status = os.fstat(self._file.fileno())
        self._size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self._offset = 0

    def size(self) -> int | None:
        return self._size

    def content_encoding(self) -> str:
        return ""

    def read(self, count: int) -> bytes:
        data = self._file.read(count)
        self._offset += len(data)
        if not data and self._size and (size := os.fstat(self._file.fileno()).st_size) < self._size:
            raise DataError(
                f"{self._path}, byte {self._offset}: the file shrank from {self._size} to {size} bytes "
                "while it was being read; read it again once nothing writes to it"
            )
        return data

    def seek(self, offset: int) -> None:
        if self._size is not None or offset < self._offset:
            self._offset = self._file.seek(offset)
        while self._offset < offset and self.read(min(offset - self._offset, _DISCARD_BYTES)):
            pass

    def close(self) -> None:
        self._file.close()


class LocalTree(Tree):
    """Local folders, whose relative paths start at `base`. Entries have no sizes, which would cost a call for each."""

    def __init__(self, base: str, halt: CancelToken) -> None:
        self._base, self._halt = base, halt

    def listings(self, folders: Sequence[str], prefix: str, deep: bool) -> Listings:
        listings: Listings = {}
        for folder in folders:
            self._halt.check()
            try:
                with os.scandir(self._anchored(folder)) as found:
                    listings[folder] = [self._listed(folder, entry) for entry in found]
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                if Path(folder).name != "lost+found":  # every ext4 disk has one, which only root may read
                    raise
                listings[folder] = []
        return listings

    def named(self, folders: Sequence[str], name: str, last: bool) -> Iterator[Entry]:
        for folder in folders:
            try:
                os.lstat(self._anchored(folder + name))
            except (FileNotFoundError, NotADirectoryError):
                continue
            yield self._entry(folder, name)

    def target(self, folder: str) -> Hashable:
        return self._entry(folder, "").target

    def matcher(self, pattern: str) -> Callable[[str], object]:
        return partial(fnmatch.fnmatch, pat=pattern) if os.name == "nt" else super().matcher(pattern)

    def _anchored(self, path: str) -> str:
        return os.path.join(self._base, path) or os.curdir

    def _listed(self, folder: str, entry: os.DirEntry[str]) -> Entry:
        if entry.is_symlink() or entry.is_dir():
            return self._entry(folder, entry.name)
        return Entry(entry.name, folder + entry.name, Kind.FILE)

    def _entry(self, folder: str, name: str) -> Entry:
        path = folder + name
        try:
            status = os.stat(self._anchored(path))
        except OSError:  # whoever opens it is told why
            return Entry(name, path, Kind.BROKEN_LINK)
        if stat.S_ISDIR(status.st_mode):
            return Entry(name, os.path.join(path, ""), Kind.FOLDER, target=_target(status))
        return Entry(name, path, Kind.FILE)


def _target(status: os.stat_result) -> Hashable:
    return (status.st_dev, status.st_ino) if status.st_ino else None
