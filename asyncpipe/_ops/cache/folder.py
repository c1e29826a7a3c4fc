"""The folder of one cached upstream: finding it, and agreeing with other writers on what it holds.

Segments never change, and each names its parent, so together they form a tree with a branch for each writer. Writers
therefore need no lock: the first to reach the end names its branch in the file `complete`, and the rest is removed.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from asyncpipe._checkpoint.snapshots import SnapshotThrottle
from asyncpipe._codec import codec, frames
from asyncpipe._io.storage import Storage
from asyncpipe._ops.cache.identity import Analysis, Identifier, Identity, Replaced, find_replaced
from asyncpipe._ops.cache.segments import ROOT, Segment
from asyncpipe._util.files import atomic_write

VERSION = 1  # That of the folder's layout, its segments and their metadata. It is part of the folder's name.
_IDENTITY_FILE = "identity"
_MARKER_FILE = "complete"
_FOLDER = re.compile(r"v\d+-[0-9a-f]{32}")
_PARTIAL = re.compile(r"[0-9a-f]{16}\.partial")
# An unfinished file of this age counts as a killed writer's. If the writer is alive after all, it only stops storing.
_STALE_SECONDS = 3600
_MAX_NEIGHBOURS = 32
_CHEAP_RECORD_SECONDS = 0.001


class Chain(NamedTuple):
    """Consecutive segments from the first element on, as they were found at one moment. It is immutable."""

    segments: list[Segment]
    complete: bool


class Folder:
    """The files of one cache, which any number of threads and processes may use at once.

    It is immutable, and every method blocks. It never touches a file whose name is not one of the cache's own.
    """

    def __init__(self, parent: Path, digest: bytes) -> None:
        self.digest = digest
        self.path = parent / f"v{VERSION}-{digest.hex()}"
        self.marker = self.path / _MARKER_FILE

    def find_chain(self) -> Chain:
        """The published pass, or else the longest unfinished one. Raises `FrameError` if the marker is damaged."""
        published = self._published()
        if published is not None:
            return Chain(published, complete=True)
        segments = self._segments()
        reached = {ROOT: 0}  # The ends of the segments that are connected to the start, by their ids.
        for segment in sorted(segments.values()):
            if reached.get(segment.parent) == segment.start:
                reached[segment.id] = segment.end
        furthest = max(reached, key=reached.__getitem__)
        return Chain(_branch(segments, furthest) or [], complete=False)

    def prepare(self, description: Any) -> None:
        """Make the folder ready for a writer. `description` is what `neighbours` tells others about it."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / _IDENTITY_FILE).exists():
            self._create(_IDENTITY_FILE, description)
        for name in filter(_PARTIAL.fullmatch, self._names()):
            with contextlib.suppress(OSError):
                if (self.path / name).stat().st_mtime < time.time() - _STALE_SECONDS:
                    self.remove(name)

    def publish(self, last: str) -> None:
        """Declare the branch that ends in segment `last` complete, unless another was first."""
        if _branch(self._segments(), last) is not None:
            self._create(self.marker.name, last)
        self.remove_unpublished()

    def remove_unpublished(self) -> None:
        """Once a pass is published, remove what other writers left."""
        try:
            published = self._published()
        except frames.FrameError:  # The next reader reports it.
            return
        if published is not None:
            kept = set(published)
            for name in self._names():
                segment = Segment.from_name(name)
                if _PARTIAL.fullmatch(name) or (segment and segment not in kept):
                    self.remove(name)

    def remove(self, name: str) -> bool:
        """Remove one of the cache's own files, and say whether it is gone. The folder may be read-only."""
        try:
            (self.path / name).unlink(missing_ok=True)
        except OSError:
            return False
        return True

    def neighbours(self) -> list[tuple[Path, Any]]:
        """The most recently written other caches beside this one that hold data, each with its description."""
        dated = []
        with contextlib.suppress(OSError), os.scandir(self.path.parent) as entries:
            for entry in entries:
                if _FOLDER.fullmatch(entry.name) and entry.name != self.path.name:
                    with contextlib.suppress(OSError):
                        dated.append((entry.stat().st_mtime_ns, Path(entry.path)))
        found = []
        for _, path in sorted(dated, reverse=True)[:_MAX_NEIGHBOURS]:
            with contextlib.suppress(OSError, frames.FrameError):
                if any(name == self.marker.name or Segment.from_name(name) for name in os.listdir(path)):
                    found.append((path, _load(path / _IDENTITY_FILE)))
        return found

    def _published(self) -> list[Segment] | None:
        try:
            last = _load(self.marker)
        except (FileNotFoundError, NotADirectoryError):
            return None
        # The segments are listed after the marker was read, so one that is missing has really been deleted.
        branch = _branch(self._segments(), str(last))
        if branch is None:
            self.remove(self.marker.name)
        return branch

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _segments(self) -> dict[str, Segment]:
        return {segment.id: segment for segment in map(Segment.from_name, self._names()) if segment}

    def _create(self, name: str, value: Any) -> None:
        """Give the file `name` all its content in one step, unless it exists."""
        with atomic_write(self.path / name, overwrite=False, temporary_name=f"{os.urandom(8).hex()}.partial") as file:
            file.write(b"".join(frames.pack([codec.encode(value)])))


class CacheLocation:
    """Finds the folder of a cache's upstream once, so that all the rounds of one pass agree on it.

    `find` must come first. The methods block, so the stores call them on threads. The properties do not.
    """

    def __init__(self, parent: Path, identifier: Identifier) -> None:
        self._parent = parent
        self._identifier = identifier
        self._found: tuple[Folder, Identity, Analysis] | None = None
        self._throttle = SnapshotThrottle(_CHEAP_RECORD_SECONDS)

    def find(self, storage: Storage) -> None:
        if self._found is None:
            identity, analysis = self._identifier.identify(storage)
            folder = Folder(Path(storage.session.folder, self._parent), identity.digest)
            self._found = (folder, identity, analysis)

    @property
    def folder(self) -> Folder:
        assert self._found is not None
        folder, _, _ = self._found
        return folder

    def prepare(self, in_inner_dataset: bool) -> Replaced | None:
        """Make the folder ready for a writer. If it is new, give the cache that it replaces, if any."""
        assert self._found is not None
        folder, identity, _ = self._found
        replaced = None if folder.path.exists() else find_replaced(identity, folder.neighbours(), in_inner_dataset)
        folder.prepare(identity.to_plain())
        return replaced

    @property
    def should_record_changes(self) -> bool:
        """Whether `record_changes` has anything to do, and has not taken too much of the time lately."""
        assert self._found is not None
        _, _, analysis = self._found
        return bool(analysis.mutable_inputs) and self._throttle.is_due

    def record_changes(self) -> None:
        """Remember what the upstream's functions have done to the values that they both read and change.

        Call it just after the upstream has run. At any later time, a change might be the program's own edit.
        """
        assert self._found is not None
        _, _, analysis = self._found
        with contextlib.suppress(RuntimeError):  # A call that is under way has resized a container.
            self._throttle.take(analysis.mutable_inputs.record_changes)

    def publish(self, last: str) -> None:
        """Declare the pass that ends in segment `last` complete."""
        assert self._found is not None
        folder, _, analysis = self._found
        folder.publish(last)
        self._identifier.ignore_changes_since(analysis)


def _branch(segments: dict[str, Segment], last: str) -> list[Segment] | None:
    """The segments from the first element to the segment `last`, or None if their names do not form such a chain."""
    branch: list[Segment] = []
    while last != ROOT:
        segment = segments.get(last)
        is_circle = len(branch) == len(segments)
        if segment is None or is_circle or (branch and branch[-1].start != segment.end):
            return None
        branch.append(segment)
        last = segment.parent
    return None if branch and branch[-1].start != 0 else branch[::-1]


def _load(path: Path) -> Any:
    """The value in a file that `Folder._create` wrote."""
    with open(path, "rb") as file:
        parts = frames.read(file, os.fstat(file.fileno()).st_size)
    try:
        return codec.decode_parts(parts)
    except codec.DecodeError as error:
        raise frames.FrameError(str(error)) from None
