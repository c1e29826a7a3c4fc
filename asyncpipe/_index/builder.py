"""The entries of all of a reader's files: found in an index, or else made and added to it.

The files that lack one are dealt into *shares*. A thread takes a share's lock, indexes those of its files that nobody
has done meanwhile, and commits a pack now and then. Ranks that start together thus divide the work, and a kill loses
only the files that were being read. The locks only save work: two packs for one file would do no harm.
"""

import contextlib
import errno
import functools
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from asyncpipe._index.folder import BESIDE_DATA, IndexFolder, Stored, cached_place, is_part_of_index
from asyncpipe._index.layout import Entry, PackWriter
from asyncpipe._index.scan import FileScan, Reader, sample_of
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.paths import File, UrlParts, digest_of_names, folder_and_name, is_http, is_s3, is_url, redact
from asyncpipe._io.storage import Storage, look_up, not_a_file_error
from asyncpipe._util import threads
from asyncpipe._util.locks import try_lock

_SHARES = 64
_LOCAL_THREADS = 4
_REMOTE_THREADS = 16
_COMMIT_SECONDS = 0.5
_WAIT_SECONDS = 0.05  # Between tries at the shares that other processes hold.


def list_files(reader: Reader, storage: Storage) -> list[File]:
    """The reader's files with their sizes and versions. Without all of them no position is known, so it raises."""
    files: list[File] = []
    for listing in reader.format.files(reader.patterns, storage):
        if isinstance(listing, Exception):
            raise listing
        files += listing
    if reader.place is not None:  # A pattern may match the index's own files.
        place = _absolute_place(reader.place, storage)
        files = [file for file in files if not is_part_of_index(storage.absolute(file.path), place)]
        if not files:
            raise FileNotFoundError(errno.ENOENT, "Only the files of the index match", redact(reader.patterns[0]))
    # Only S3's listings are known to give a version in the form that opening the file does.
    unknown = [file.path for file in files if file.version is None or (is_url(file.path) and not is_s3(file.path))]
    found = dict(zip(unknown, look_up(unknown, storage), strict=True))
    for index, file in enumerate(files):
        described = found.get(file.path, file)
        if described is None:
            missing = FileNotFoundError(errno.ENOENT, "No such file", redact(file.path))
            raise not_a_file_error(file.path, storage) or missing
        if described.size is None:
            raise ValueError(
                f"index= needs files of a known size, and {redact(file.path)} is a pipe or comes without one; "
                "download it first, or read it without an index"
            )
        files[index] = described._replace(partition=file.partition)
    return files


class _Wanted(NamedTuple):
    """A file whose entry is wanted. Immutable."""

    file: File
    blank: Entry  # It says which file this is, and no more.
    data_folder: str


class Builder:
    """Finds or makes the entries of some files of one reader. It serves once, and works on several threads."""

    def __init__(
        self,
        reader: Reader,
        storage: Storage,
        rejected: Collection[str] = (),
        *,
        copies: Mapping[str, str] | None = None,
    ) -> None:
        """The packs with the `rejected` names have turned out to be wrong, and are replaced.

        A writer gives `copies`: the paths of local files to read in the place of some. It gets no progress bar.
        """
        self._copies = copies
        self._reader = reader
        self._rejected = rejected
        self._storage = storage
        self._place = None if reader.place is None else _absolute_place(reader.place, storage)
        self._found: dict[str, Stored] = {}
        self._samples: dict[str, int] = {}
        self._threads = _REMOTE_THREADS if any(map(is_url, reader.patterns)) else _LOCAL_THREADS

    def entries(self, files: list[File]) -> list[Stored]:
        wanted = list({file.path: self._describe(file) for file in self._storage.cancel_token.checked(files)}.values())
        by_place: dict[str, list[_Wanted]] = {}
        for item in wanted:
            by_place.setdefault(self._place or item.data_folder, []).append(item)
        groups = {self._own_folder(place): items for place, items in by_place.items()}
        threads.each(lambda folder: self._search(folder, groups[folder]), list(groups), self._threads)
        missing = {folder: [item for item in items if not self._has(item)] for folder, items in groups.items()}
        if any(missing.values()):
            self._build(groups, [item for items in missing.values() for item in items])
        for folder in groups:
            # An index that lacked nothing may be in a place that cannot be written.
            with contextlib.nullcontext() if missing[folder] else contextlib.suppress(OSError):
                folder.update_contents()
        return [self._found[file.path] for file in files]

    def _describe(self, file: File) -> _Wanted:
        assert file.size is not None
        folder, name = folder_and_name(self._storage.absolute(file.path))
        settings = _settings(self._reader.format.for_file(file), self._reader.compression)
        blank = Entry(settings, digest_of_names(folder), digest_of_names(name), file.size, file.version, None, 0, b"")
        return _Wanted(file, blank, folder)

    def _has(self, item: _Wanted) -> bool:
        return item.file.path in self._found

    # Where to look.

    def _own_folder(self, place: str) -> IndexFolder:
        """The one that new entries go to. `place` is the user's, or else the folder of the data."""
        is_writable = self._place is not None and not is_http(place)
        return self._open_folder(place if is_writable else cached_place(redact(place)))

    def _open_folder(self, place: str) -> IndexFolder:
        # The options of one kind of storage would be refused by another.
        schemes = {url.partition("://")[0] for url in (place, *self._reader.patterns) if is_url(url)}
        options = self._storage.options if len(schemes) <= 1 else {}
        storage = Storage(self._storage.session, options, self._storage.cancel_token)
        return IndexFolder(place, storage, self._rejected)

    def _search(self, own: IndexFolder, items: list[_Wanted]) -> None:
        if self._search_folder(own, items):
            return
        if self._place is None:
            path = self._storage.absolute(items[0].file.path)
            if not (is_url(path) and UrlParts.of(path).end):  # A query or an archive is for that one file.
                parent = path.rpartition("/")[0] if is_url(path) else os.path.dirname(path)
                with contextlib.suppress(OSError):  # The user may be allowed to read nothing but the data.
                    self._search_folder(self._open_folder(f"{parent}/{BESIDE_DATA}"), items, may_list=False)
        elif is_http(self._place) and not self._search_folder(self._open_folder(self._place), items):
            self._storage.session.warn(
                f"the index at {redact(self._place)} lacks some files, or is not there, and nothing can be written "
                "over HTTP, so they are indexed in the user's cache folder"
            )

    def _search_folder(self, folder: IndexFolder, items: list[_Wanted], *, may_list: bool = True) -> bool:
        """Returns whether all have been found."""
        folder.read_contents()
        if self._match(folder, items):
            return True
        if folder.is_empty and not may_list:
            return False
        folder.read_new_packs()
        return self._match(folder, items)

    def _match(self, folder: IndexFolder, items: list[_Wanted]) -> bool:
        """An entry serves the same version of its own file. If a sample agrees, it also serves a copy.

        Reading a copy checks each record, but nothing could check a failure, so an entry with one serves no copy.
        """
        to_sample: list[tuple[_Wanted, list[Stored]]] = []
        for item in self._storage.cancel_token.checked(items):
            blank = item.blank
            named = [] if self._has(item) else folder.find(blank.settings, blank.name)
            own = [stored for stored in named if stored.entry.folder == blank.folder]
            candidates = [stored for stored in own or named if stored.entry.size == blank.size]
            if own and blank.version is not None:
                if same := [stored for stored in candidates if stored.entry.version == blank.version]:
                    self._found[item.file.path] = same[0]
            elif sound := [stored for stored in candidates if not (stored.entry.has_failures or stored.entry.error)]:
                to_sample.append((item, sound))
        threads.each(lambda pair: self._match_by_sample(*pair), to_sample, self._threads)
        return all(map(self._has, items))

    def _match_by_sample(self, item: _Wanted, candidates: list[Stored]) -> None:
        sample = self._sample(item.file)
        if same := [stored for stored in candidates if stored.entry.sample == sample]:
            self._found[item.file.path] = same[0]

    def _sample(self, file: File) -> int:
        if file.path not in self._samples:
            self._samples[file.path] = sample_of(self._readable(file), self._reader.format, self._storage)
        return self._samples[file.path]

    def _readable(self, file: File) -> File:
        copy = None if self._copies is None else self._copies.get(file.path)
        return (None if copy is None else self._storage.look_up_local(copy)) or file

    # Making entries.

    def _build(self, groups: dict[IndexFolder, list[_Wanted]], missing: list[_Wanted]) -> None:
        shares: list[tuple[IndexFolder, int, list[_Wanted]]] = []
        for folder, items in groups.items():
            first = int(items[0].blank.name, 16)  # So that readers of single files do not all want the same lock.
            for offset in range(min(_SHARES, len(items))):
                if not all(map(self._has, share := items[offset::_SHARES])):
                    shares.append((folder, (first + offset) % _SHARES, share))
        random.Random().shuffle(shares)  # Machines that share no lock then seldom begin with the same.
        stop = CancelToken()  # The first error stops the other threads.
        with self._storage.cancel_token.on_cancel(stop.set), _progress_bar(missing, self._copies is None) as progress:
            storage = Storage(self._storage.session, self._storage.options, stop)
            try:
                while shares:
                    threads.each(
                        lambda share: self._try_share(*share, storage, progress), shares, self._threads, stop.set
                    )
                    shares = [share for share in shares if not all(map(self._has, share[2]))]
                    if shares:
                        stop.sleep(_WAIT_SECONDS)
            finally:
                stop.set()

    def _try_share(
        self, folder: IndexFolder, number: int, items: list[_Wanted], storage: Storage, progress: "_Progress"
    ) -> None:
        folder.prepare()
        with try_lock(folder.lock_folder / f"{number}.lock") as is_ours:
            if not is_ours:
                return
            folder.read_new_packs()
            self._match(folder, items)
            for item in filter(self._has, items):
                progress.reach(item.file, item.blank.size)
            remaining = iter([item for item in items if not self._has(item)])
            while self._add_pack(folder, remaining, storage, progress):
                pass

    def _add_pack(
        self, folder: IndexFolder, remaining: Iterator[_Wanted], storage: Storage, progress: "_Progress"
    ) -> bool:
        """Index the next files, for a moment or until one is done. Returns whether there were any."""
        done = []
        deadline = time.monotonic() + _COMMIT_SECONDS
        with tempfile.TemporaryFile() as temporary:  # It has no name, so a kill leaves nothing behind.
            pack = PackWriter(temporary)
            for item in remaining:
                file, blank, _ = item
                if self._place is not None or file.version is None:
                    blank = replace(blank, sample=self._sample(file))
                on_progress = functools.partial(progress.reach, file)
                FileScan(self._readable(file), self._reader, storage, on_progress).run(blank, pack)
                progress.reach(file, blank.size)
                done.append(file.path)
                if time.monotonic() > deadline:
                    break
            if done:
                folder.add_pack(pack)
        self._found.update(
            (path, Stored(entry, folder, pack.name)) for path, entry in zip(done, pack.entries, strict=True)
        )
        return bool(done)


@functools.lru_cache(64)
def _settings(format: Any, compression: str | None) -> str:
    arguments = {name: value for name, value in format.__getstate__().items() if name != "arrays"}
    return digest_of_names(format.stored_name, repr(arguments), str(compression))


def _absolute_place(place: str, storage: Storage) -> str:
    place = storage.absolute(place if is_url(place) else os.path.expanduser(place))
    return place.removeprefix("file://").rstrip("/") or "/"


class _Progress:
    """Counts the bytes that have been indexed, for a bar if there is one. Any thread may call it."""

    def __init__(self, files: list[File], bar: Any) -> None:
        self._bar = bar
        self._reached = {file.path: 0 for file in files}
        self._lock = threading.Lock()

    def reach(self, file: File, offset: int) -> None:
        if self._bar is not None and file.path in self._reached:
            with self._lock:
                self._bar.update(offset - self._reached[file.path])
                self._reached[file.path] = offset


@contextlib.contextmanager
def _progress_bar(missing: list[_Wanted], is_wanted: bool) -> Iterator[_Progress]:
    files = [item.file for item in missing]
    if not is_wanted or sys.stderr is None or not sys.stderr.isatty():
        yield _Progress(files, None)
        return
    from tqdm import tqdm

    total = sum(item.blank.size for item in missing)
    with tqdm(total=total, desc=f"indexing {len(files):,} files", unit="B", unit_scale=True) as bar:
        yield _Progress(files, bar)
