"""The folder of an index, local or remote.

Packs never change and appear whole, so any number of processes may add some at once, and be killed at any moment. The
file `contents` repeats the entries of all packs, so that opening an index is one read, and needs no listing. It is
only a short cut: whatever it lacks is found in the packs themselves.
"""

import contextlib
import functools
import os
import re
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple

import platformdirs

from asyncpipe._index import layout
from asyncpipe._index.layout import CONTENTS_NAME, PACK_NAME, Damaged, Entry, PackWriter
from asyncpipe._index.pinned import PinnedFile
from asyncpipe._io.paths import File, digest_of_names, is_http, is_url, redact
from asyncpipe._io.storage import Storage, list_recursively, look_up
from asyncpipe._util.files import atomic_write
from asyncpipe._util.memo import Memo
from asyncpipe.errors import DataError

BESIDE_DATA = ".asyncpipe-index"  # The name of the index that a writer leaves in the folder of its files.

_TEMPORARY_NAME = re.compile(r"\.v\d+-[\w.]+\.[0-9a-f]{12}")
_OWN_NAME = re.compile(r"[/\\](v\d+-contents|v\d+-[0-9a-f]{24}\.pack|\d+\.lock)\Z")
_TWIN_SECONDS = 7 * 24 * 3600
_ABANDONED_SECONDS = 3600  # A temporary file of this age is a killed writer's.
_CHUNK_BYTES = 16 << 10  # Pages are read in such pieces, which bring their neighbours along.
_MAX_CHUNKS = 512


def cached_place(*names: str) -> str:
    """The folder that stands for `names` in the user's cache folder."""
    return str(platformdirs.user_cache_path("asyncpipe", appauthor=False) / "index" / digest_of_names(*names))


def is_part_of_index(path: str, place: str) -> bool:
    """Whether the absolute `path` is one of the files of the index in `place`."""
    if not _OWN_NAME.search(path):
        return False
    if is_url(path):
        return path.removeprefix("file://").rpartition("/")[0] == place
    return os.path.realpath(os.path.dirname(path)) == os.path.realpath(place)


class Stored(NamedTuple):
    """An entry, and the pack that has its pages. Immutable."""

    entry: Entry
    folder: "IndexFolder"
    pack: str


class IndexFolder:
    """What one reader has seen of an index's folder. Any thread may call it, and it blocks.

    It never touches a file whose name is not one of its own. A part that is missing or damaged counts as absent.
    """

    def __init__(self, place: str, storage: Storage, rejected: Collection[str] = ()) -> None:
        """`place` is an absolute path or a URL. The packs with the `rejected` names have turned out to be wrong."""
        self.place = place
        self.lock_folder = Path(cached_place(place) if is_url(place) else place)
        self._storage = storage
        self._rejected = rejected
        self._lock = threading.Lock()
        self._packs: dict[str, list[Entry]] = {}
        self._by_name: dict[tuple[str, str], list[Stored]] = {}
        self._in_contents: set[str] = set()
        self._files = Memo[str, File](_MAX_CHUNKS)
        self._chunks = Memo[tuple[str, int], bytes](_MAX_CHUNKS)

    @property
    def is_empty(self) -> bool:
        return not self._packs

    def find(self, settings: str, name: str) -> list[Stored]:
        """The entries of files with that name, the newest first."""
        return sorted(self._by_name.get((settings, name), ()), key=lambda stored: stored.pack, reverse=True)

    def read_contents(self) -> None:
        with self._lock, contextlib.suppress(Damaged):
            file = self._look_up(CONTENTS_NAME)
            packs = layout.read_contents(functools.partial(self._read, file), file.size or 0)
            self._in_contents = set(packs)
            for name, entries in packs.items():
                self._note(name, entries)

    def read_new_packs(self) -> set[str]:
        """Returns the names of all the packs that there are now. A web server may have no listing, so it has none."""
        with self._lock:
            names = set(filter(PACK_NAME.fullmatch, self._list()))
            for name in self._storage.cancel_token.checked(names.difference(self._packs, self._rejected)):
                with contextlib.suppress(Damaged):
                    file = self._look_up(name)
                    self._note(name, layout.read_entries(functools.partial(self._read, file), file.size or 0))
            return names

    def read_pages(self, pack: str, start: int, stop: int) -> bytes:
        """The `ReadRange` of a pack, for its pages."""
        file = self._files.get(pack, lambda: self._look_up(pack))
        first = start // _CHUNK_BYTES
        chunks = [
            self._chunks.get((pack, offset), functools.partial(self._read, file, offset, offset + _CHUNK_BYTES))
            for offset in range(first * _CHUNK_BYTES, min(stop, file.size or 0), _CHUNK_BYTES)
        ]
        return b"".join(chunks)[start - first * _CHUNK_BYTES : stop - first * _CHUNK_BYTES]

    def prepare(self) -> None:
        with self._explaining_errors():
            self.lock_folder.mkdir(parents=True, exist_ok=True)

    def add_pack(self, pack: PackWriter) -> None:
        pack.finish()
        self._write(pack.name, pack.file)
        with self._lock:
            self._note(pack.name, pack.entries)

    def update_contents(self) -> None:
        """Write `contents` if it is out of date, without the entries that newer ones have replaced."""
        if self._in_contents == self._packs.keys():
            return
        existing = self.read_new_packs()
        packs = _without_replaced({name: self._packs[name] for name in existing.intersection(self._packs)})
        unused = existing.difference(name for name, entries in packs.items() if entries)
        if not is_url(self.place):
            packs = {name: entries for name, entries in packs.items() if entries}
        self._write(CONTENTS_NAME, BytesIO(layout.encode_contents(packs)))
        if not is_url(self.place):
            self._remove(unused)

    def _note(self, pack: str, entries: list[Entry]) -> None:
        if pack not in self._rejected and pack not in self._packs:
            self._packs[pack] = entries
            for entry in entries:
                self._by_name.setdefault((entry.settings, entry.name), []).append(Stored(entry, self, pack))

    def _path(self, name: str) -> str:
        return f"{self.place}/{name}"

    def _list(self) -> list[str]:
        if is_http(self.place):
            return []
        if is_url(self.place):
            found = list_recursively(self.place, self._storage, lambda name: True)
            return [file.path.rpartition("/")[2] for file, subfolders in found if not subfolders]
        try:
            return os.listdir(self.place)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _look_up(self, name: str) -> File:
        (file,) = look_up([self._path(name)], self._storage)
        if file is None or file.size is None:
            raise Damaged("it is missing")
        return file

    def _read(self, file: File, start: int, stop: int) -> bytes:
        try:
            with contextlib.closing(PinnedFile(file, self._storage)) as pinned:
                return pinned.read_range(start, stop)
        except (FileNotFoundError, DataError):
            raise Damaged("it was replaced or removed") from None

    def _write(self, name: str, source: IO[bytes]) -> None:
        path = self._path(name)
        if is_url(path):
            self._storage.remote_store(path).upload(source.read(), path)
            return
        with self._explaining_errors(), atomic_write(Path(path)) as file:
            shutil.copyfileobj(source, file)

    def _remove(self, packs: set[str]) -> None:
        """A process that still reads one of these packs finds it missing, and turns to the newer entries."""
        for name in self._list():
            path = Path(self._path(name))
            with contextlib.suppress(OSError):
                is_abandoned = (
                    _TEMPORARY_NAME.fullmatch(name) and path.stat().st_mtime < time.time() - _ABANDONED_SECONDS
                )
                if name in packs or is_abandoned:
                    path.unlink()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"The index cannot be written to this folder ({error.strerror}); name another with index="
            raise OSError(error.errno, problem, redact(str(self.lock_folder))) from None


def _without_replaced(packs: dict[str, list[Entry]]) -> dict[str, list[Entry]]:
    """Only a file's newest entry is needed, and for a while, its *twins*: those of other versions with its records.

    Machines that share an index may each have a copy of the data at one path, and must not undo each other's work.
    """
    digests: dict[tuple[str, str, str], int] = {}
    versions: set[tuple[str, str, str, str | None]] = set()
    kept: dict[str, list[Entry]] = {}
    for name in sorted(packs, reverse=True):
        is_recent = time.time() - layout.time_of(name) < _TWIN_SECONDS
        kept[name] = []
        for entry in packs[name]:
            file = entry.settings, entry.folder, entry.name
            is_twin = is_recent and digests.get(file) == entry.digest and (*file, entry.version) not in versions
            if is_twin or file not in digests:
                kept[name].append(entry)
                digests[file] = entry.digest
                versions.add((*file, entry.version))
    return kept
