"""A folder that a job writes to, local or remote. Its methods take paths from that folder, with slashes."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.paths import is_http, is_s3, is_url, redact
from asyncpipe._util.extras import require
from asyncpipe._util.files import atomic_write, make_folder, sync_folder

T = TypeVar("T")


class Place(Protocol):
    """A folder. Its methods block, and what they have done outlasts a loss of power. Any thread may call them."""

    path: str  # An absolute path or a URL, with no slash at its end.

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """The size of everything that lies directly in it, by name. A folder that does not exist is empty."""

    def make(self, subfolder: str = "") -> None: ...

    def read(self, name: str) -> bytes | None:
        """None if the file does not exist."""

    def write(self, name: str, data: bytes) -> None:
        """Replace the file in one step. It has only one writer at a time."""

    def take_in(self, source: Path, name: str) -> None:
        """Give the local file `source` this name. It may be gone afterwards, and a reader may see a part of it."""

    def move(self, name: str, new_name: str) -> None:
        """The new name appears in one step."""

    def remove(self, name: str) -> None:
        """It need not exist."""


def checked_path(argument: str, path: str) -> str:
    """The absolute path or the URL of a folder that the user has named."""
    if is_http(path):
        raise ValueError(f"{argument} is {redact(path)!r}, and nothing can be written over HTTP")
    if not is_url(path):
        return os.path.normpath(os.path.join(os.fsdecode(os.getcwdb()), os.path.expanduser(path)))
    if not path.startswith(("file://", "local://")):
        return path.rstrip("/")
    from urllib.request import url2pathname

    return checked_path(argument, url2pathname(path.partition("://")[2]))


def place_at(path: str, options: Mapping[str, Any], cancel_token: CancelToken) -> Place:
    return RemotePlace(path, options, cancel_token) if is_url(path) else LocalPlace(path)


class LocalPlace:
    """An immutable `Place` on a disk."""

    def __init__(self, path: str) -> None:
        self.path = path

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        sizes = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(Path(self.path, subfolder)) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # Another rank has just moved it.
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def make(self, subfolder: str = "") -> None:
        make_folder(Path(self.path, subfolder))

    def read(self, name: str) -> bytes | None:
        try:
            return Path(self.path, name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        target = Path(self.path, name)
        temporary = target.with_name(f".{target.name}.new")
        temporary.unlink(missing_ok=True)  # A kill may have left it.
        with atomic_write(target, durable=True, temporary_name=temporary.name) as file:
            file.write(data)

    def take_in(self, source: Path, name: str) -> None:
        target = Path(self.path, name)
        shutil.move(source, target)
        with open(target, "rb+") as file:
            os.fsync(file.fileno())
        sync_folder(target.parent)

    def move(self, name: str, new_name: str) -> None:
        target = Path(self.path, new_name)
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "Something else has written a file of this name", str(target))
        os.rename(Path(self.path, name), target)
        sync_folder(target.parent)

    def remove(self, name: str) -> None:
        Path(self.path, name).unlink(missing_ok=True)


class RemotePlace:
    """A `Place` on an fsspec filesystem. It retries as readers do, and raises no credentials."""

    def __init__(self, url: str, options: Mapping[str, Any], cancel_token: CancelToken) -> None:
        require("s3fs" if is_s3(url) else "fsspec", "writing to a URL")
        from fsspec import AbstractFileSystem

        from asyncpipe._io.remote.generic import GenericStore

        self.path = url
        # Others change the folder too, so no listing may be kept. Nor is the filesystem, whose sockets would stay open.
        self._store = GenericStore({**options, "skip_instance_cache": True, "use_listings_cache": False}, cancel_token)
        self._fs, self._root = self._store.with_retries(url, lambda: self._store.resolve(url))
        # fsspec's own `mv` is a copy too, and would take brackets in the folder's name for a pattern.
        self._only_copies = self._fs.async_impl or type(self._fs).mv is AbstractFileSystem.mv

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        def list_once(path: str) -> dict[str, int]:
            try:
                infos = self._fs.ls(path, detail=True)
            except FileNotFoundError:
                return {}
            children = (info for info in infos if info["name"].strip("/") != path.strip("/"))
            return {info["name"].rstrip("/").rpartition("/")[2]: info.get("size") or 0 for info in children}

        return self._call(subfolder, list_once)

    def make(self, subfolder: str = "") -> None:
        if not self._fs.async_impl:  # An object store has no folders, and would make a bucket.
            self._call(subfolder, lambda path: self._fs.makedirs(path, exist_ok=True))

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._call(name, self._fs.cat_file))
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        if self._fs.async_impl:
            self._call(name, lambda path: self._fs.pipe_file(path, data))
        else:
            self._call(f"{name}.new", lambda path: self._fs.pipe_file(path, data))
            self.move(f"{name}.new", name)

    def take_in(self, source: Path, name: str) -> None:
        self._call(name, lambda path: self._fs.put_file(str(source), path))

    def move(self, name: str, new_name: str) -> None:
        target = f"{self._root}/{new_name}"
        if self._only_copies:
            self._call(name, lambda path: self._fs.cp_file(path, target))
            self.remove(name)
        else:
            self._call(name, lambda path: self._fs.mv(path, target))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(name, self._fs.rm_file)

    def _call(self, name: str, operation: Callable[[str], T]) -> T:
        path = f"{self._root}/{name}".rstrip("/")
        return self._store.with_retries(f"{self.path}/{name}", lambda: operation(path))
