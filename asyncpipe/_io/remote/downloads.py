"""The `download_dir`: a local *copy* of each remote object that has been read, within a budget.

A copy has room for the object's first so many *pages*, usually all, and a checksum for each. Pages are filled in as
they are fetched, in any order and by any process. One counts only if it matches its checksum, so writers need no lock,
and a kill or damage costs only another fetch. `docs/formats.md` has the layout.

A copy takes all its room from the budget when it is made, under a lock. Evicting the least recently used copies would
save nothing when epochs cycle through more data than fits. So a full folder keeps the copies of the data that is being
read, and the other objects are fetched each time.
"""

import contextlib
import os
import re
import shutil
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from asyncpipe._io.paths import File, digest_of_names, folder_and_name
from asyncpipe._util.locks import wait_for_lock

VERSION = 1
PAGE_BYTES = 4096

_CHECKSUM_BYTES = 8
_SLOT_BYTES = _CHECKSUM_BYTES + PAGE_BYTES
_HEADER = struct.Struct("<Q48s")  # The length of the copy, and the object's Content-Encoding.
_HEADER_BYTES = _CHECKSUM_BYTES + _HEADER.size
_COPY_NAME = re.compile(r"v\d+-[0-9a-f]{16}-[0-9a-f]{16}\.copy")
_PART_NAME = re.compile(r"[=\d]")
_LEDGER_NAME = "asyncpipe-downloads.ledger"
_LEDGER = struct.Struct("<QQd")
_LEDGER_BYTES = _CHECKSUM_BYTES + _LEDGER.size
_LEDGER_SECONDS = 60  # The copies are counted again after so long, since the user may remove some.
_UNUSED_SECONDS = 24 * 3600  # A copy that has not been used for so long may give way even to its own neighbours.


def _sealed(data: bytes, seed: int) -> bytes:
    return xxhash.xxh3_64_digest(data, seed) + data


def _unsealed(sealed: bytes, length: int, seed: int) -> bytes | None:
    data = sealed[_CHECKSUM_BYTES:]
    return data if len(sealed) == length and _sealed(data, seed) == sealed else None


def _dataset_folder(folder: str) -> str:
    """`folder` without its last names that look like parts of one dataset, such as `day=3` or `chunk12`."""
    while folder.count("/") > 2 and _PART_NAME.search(folder.rpartition("/")[2]):
        folder = folder.rpartition("/")[0]
    return folder


class Copy:
    """The file that may hold pages of one version of one object. It is immutable, and its methods block.

    The file may be made, replaced or removed at any moment, so every call opens it anew. Reading never raises: what
    cannot be read or fails its checksum is missing.
    """

    def __init__(self, folder: Path, file: File) -> None:
        assert file.size is not None
        remote_folder, name = folder_and_name(file.path)
        self.neighbours_prefix = f"v{VERSION}-{digest_of_names(_dataset_folder(remote_folder))}-"
        self.path = folder / f"{self.neighbours_prefix}{digest_of_names(remote_folder, name)}.copy"
        self.full_length = _HEADER_BYTES + -(-file.size // PAGE_BYTES) * _SLOT_BYTES
        self._size = file.size
        self._seed = int(digest_of_names(remote_folder, name, str(file.size), str(file.version)), 16) >> 1

    def content_encoding(self) -> str | None:
        """That of the object, or None unless the file is a sound copy of this version."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                header = _unsealed(file.read(_HEADER_BYTES), _HEADER_BYTES, self._seed)
                actual_length = os.fstat(file.fileno()).st_size
        except OSError:
            return None
        if header is None:
            return None
        length, encoding = _HEADER.unpack(header)
        return str(encoding.rstrip(b"\0").decode(errors="replace")) if length == actual_length else None

    def create(self, length: int, content_encoding: str) -> None:
        """Make the file, with no pages. Most file systems give its empty part no room until it is written."""
        with open(self.path, "xb") as file:
            file.truncate(length)
            file.write(_sealed(_HEADER.pack(length, content_encoding.encode(errors="replace")), self._seed))

    def read(self, first: int, stop: int) -> bytes:
        """The pages from `first` up to `stop`, or up to the first that is missing."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                capacity = _capacity(file.fileno())
                stored = _read_checksums(file.fileno(), first, min(stop, capacity))
                count = _count_leading(stored != 0)
                offset = _page_offset(first, capacity)
                data = _read_at(file.fileno(), offset, min(count * PAGE_BYTES, self._size - first * PAGE_BYTES))
        except OSError:
            return b""
        actual = self._checksums(first, data)
        return data[: _count_leading(actual == stored[: len(actual)]) * PAGE_BYTES]

    def next_stored(self, first: int, stop: int) -> int:
        """The first page from `first` on that seems to be stored, or `stop` if none before it does."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                stored = _read_checksums(file.fileno(), first, min(stop, _capacity(file.fileno())))
        except OSError:
            return stop
        return first + _count_leading(stored == 0) if stored.any() else stop

    def write(self, first: int, data: bytes) -> None:
        """Store whole pages from `first` on, as far as there is room. Raises `OSError` if the disk refuses."""
        with contextlib.suppress(FileNotFoundError), open(self.path, "r+b") as file:
            capacity = _capacity(file.fileno())
            if fitting := memoryview(data)[: max(0, capacity - first) * PAGE_BYTES]:
                file.seek(_page_offset(first, capacity))
                file.write(fitting)
                file.seek(_HEADER_BYTES + first * _CHECKSUM_BYTES)
                file.write(self._checksums(first, fitting).tobytes())

    def _checksums(self, first: int, data: bytes | memoryview) -> np.ndarray:
        view = memoryview(data)
        pages = [view[start : start + PAGE_BYTES] for start in range(0, len(view), PAGE_BYTES)]
        seeds = range(self._seed + first, self._seed + first + len(pages))
        return np.fromiter(map(xxhash.xxh3_64_intdigest, pages, seeds), "<u8", len(pages))


def _capacity(descriptor: int) -> int:
    """How many pages the open copy has room for."""
    return max(0, os.fstat(descriptor).st_size - _HEADER_BYTES) // _SLOT_BYTES


def _page_offset(page: int, capacity: int) -> int:
    return _HEADER_BYTES + capacity * _CHECKSUM_BYTES + page * PAGE_BYTES


def _read_at(descriptor: int, offset: int, count: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, max(0, count))


def _read_checksums(descriptor: int, first: int, stop: int) -> np.ndarray:
    data = _read_at(descriptor, _HEADER_BYTES + first * _CHECKSUM_BYTES, (stop - first) * _CHECKSUM_BYTES)
    return np.frombuffer(data, "<u8", len(data) // _CHECKSUM_BYTES)


def _count_leading(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


class _Ledger(NamedTuple):
    """An immutable account of the folder, which spares each writer from counting the copies."""

    usage: int  # The sum of the copies' lengths. After a kill it may be too high, but it is never too low.
    default_budget: int
    counted_at: float


class _Found(NamedTuple):
    """An immutable description of a copy in the folder. The least recently used sorts first."""

    used_at: float
    name: str
    length: int
    allocated: int


class DownloadFolder:
    """One pass's view of the folder, which keeps it within the budget. Any thread may call it, and it blocks.

    It raises `OSError` if the folder cannot be written. It never touches a file whose name is not one of its own.
    """

    def __init__(self, path: Path, budget: int | None) -> None:
        self.path = path
        self._budget = budget
        self._began = time.time()
        self._has_enforced_budget = False
        self._idle: list[_Found] | None = None  # Those not used since the pass began. They are found on first need.

    def use(self, copy: Copy) -> None:
        """The pass is about to read `copy`, which therefore gives way to no other."""
        if not self._has_enforced_budget:
            self._has_enforced_budget = True
            self._enforce_budget()
        now = time.time()  # The file system's own clock may lag behind the one that dated this pass.
        try:
            length = copy.path.stat().st_size
            os.utime(copy.path, (now, now))
        except OSError:
            return
        if length < copy.full_length:
            self._remove_if_cramped(copy)

    def admit(self, copy: Copy, content_encoding: str) -> None:
        """Make the file of `copy`, with as much room as the budget leaves. Another version of the object goes."""
        with self._locked() as ledger:
            if copy.content_encoding() is not None:  # Another reader was quicker.
                return
            ledger = self._remove(copy.path.name, ledger)
            if self._room(ledger) < copy.full_length:
                ledger = self._evict_for(copy, ledger)
            pages = (min(copy.full_length, self._room(ledger)) - _HEADER_BYTES) // _SLOT_BYTES
            length = _HEADER_BYTES + pages * _SLOT_BYTES if pages > 0 else 0
            self._write_ledger(ledger._replace(usage=ledger.usage + length))
            if length:
                copy.create(length, content_encoding)

    def _room(self, ledger: _Ledger) -> int:
        return (self._budget or ledger.default_budget) - _LEDGER_BYTES - ledger.usage

    def _remove_if_cramped(self, copy: Copy) -> None:
        """A copy cannot grow. If there is now far more room than it got, the next fetch makes a new one."""
        with self._locked() as ledger, contextlib.suppress(FileNotFoundError):
            length = copy.path.stat().st_size  # Without the lock, one that is being made looks empty.
            if length < copy.full_length and length + self._room(ledger) >= min(copy.full_length, 2 * length):
                self._write_ledger(self._remove(copy.path.name, ledger))

    def _enforce_budget(self) -> None:
        """An earlier run may have had a larger one."""
        with self._locked() as ledger:
            if self._room(ledger) < 0:
                copies = self._copies()
                ledger = self._account_for(copies)
                while copies and self._room(ledger) < 0:
                    ledger = self._remove(copies.pop().name, ledger)
            self._write_ledger(ledger)

    def _evict_for(self, copy: Copy, ledger: _Ledger) -> _Ledger:
        """Remove copies that belong to other data: they are not in use, and not from the same remote dataset."""
        if self._idle is None:
            copies = self._copies()
            ledger = self._account_for(copies)
            self._idle = [
                found
                for found in copies
                if found.used_at < self._began - _UNUSED_SECONDS or not found.name.startswith(copy.neighbours_prefix)
            ]
        while self._idle and self._room(ledger) < copy.full_length:
            name = self._idle.pop().name
            with contextlib.suppress(FileNotFoundError):
                if (self.path / name).stat().st_mtime < self._began:
                    ledger = self._remove(name, ledger)
        return ledger

    def _remove(self, name: str, ledger: _Ledger) -> _Ledger:
        try:
            length = (self.path / name).stat().st_size
            (self.path / name).unlink()
        except FileNotFoundError:
            return ledger
        return ledger._replace(usage=max(0, ledger.usage - length))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[_Ledger]:
        self.path.mkdir(parents=True, exist_ok=True)
        with wait_for_lock(self.path / f"{_LEDGER_NAME}.lock"):
            yield self._read_ledger() or self._account_for(self._copies())

    def _read_ledger(self) -> _Ledger | None:
        try:
            data = _unsealed((self.path / _LEDGER_NAME).read_bytes(), _LEDGER_BYTES, VERSION)
        except FileNotFoundError:
            return None
        ledger = None if data is None else _Ledger(*_LEDGER.unpack(data))
        return ledger if ledger and abs(time.time() - ledger.counted_at) < _LEDGER_SECONDS else None

    def _write_ledger(self, ledger: _Ledger) -> None:
        (self.path / _LEDGER_NAME).write_bytes(_sealed(_LEDGER.pack(*ledger), VERSION))

    def _copies(self) -> list[_Found]:
        """All of them, with the least recently used last."""
        copies = []
        for name in filter(_COPY_NAME.fullmatch, os.listdir(self.path)):
            with contextlib.suppress(FileNotFoundError):
                status = (self.path / name).stat()
                allocated = 512 * status.st_blocks if os.name == "posix" else status.st_size
                copies.append(_Found(status.st_mtime, name, status.st_size, allocated))
        return sorted(copies, reverse=True)

    def _account_for(self, copies: list[_Found]) -> _Ledger:
        """The default budget is half of what would be free without the copies, so that it stays the same."""
        free = shutil.disk_usage(self.path).free + sum(copy.allocated for copy in copies)
        return _Ledger(sum(copy.length for copy in copies), free // 2, time.time())
