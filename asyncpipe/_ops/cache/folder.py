"""The folder of one cached upstream. Every method blocks.

Segments never change, and each names its parent, so together they form a tree with a branch for each writer. Writers
therefore need no lock: the first to reach the end names its branch in the file `complete`, and the rest is removed.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from asyncpipe._codec import codec, frames
from asyncpipe._ops.cache.segments import ROOT, Segment

VERSION = 1  # of the folder's layout, its segments and their notes; a part of the folder's name
_FOLDER = re.compile(r"v\d+-[0-9a-f]{32}")
_PARTIAL = re.compile(r"[0-9a-f]{16}\.partial")
_STALE_SECONDS = 3600  # a live writer that loses its unfinished file only stops storing
_NEIGHBOURS = 32


class Chain(NamedTuple):
    """Consecutive segments from the first element on."""

    segments: list[Segment]
    complete: bool


class Folder:
    def __init__(self, parent: Path, digest: bytes) -> None:
        self.digest = digest
        self.path = parent / f"v{VERSION}-{digest.hex()}"
        self.marker = self.path / "complete"

    def survey(self) -> Chain:
        """The published pass, or else the longest unfinished one. Raises `FrameError` if the marker is damaged."""
        published = self._published()
        if published is not None:
            return Chain(published, True)
        segments = self._segments()
        reached = {ROOT: 0}
        for segment in sorted(segments.values()):
            if reached.get(segment.parent) == segment.start:
                reached[segment.id] = segment.end
        return Chain(_branch(segments, max(reached, key=reached.__getitem__)) or [], False)

    def prepare(self, description: Any) -> None:
        """Make the folder ready for a writer. `description` is what `neighbours` tells others about it."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / "identity").exists():
            self._create("identity", description)
        for name in filter(_PARTIAL.fullmatch, self._names()):
            with contextlib.suppress(OSError):
                if (self.path / name).stat().st_mtime < time.time() - _STALE_SECONDS:
                    self.remove(name)

    def publish(self, last: str) -> None:
        """Declare the branch that ends in segment `last` complete, unless another was first."""
        if _branch(self._segments(), last) is not None:
            self._create(self.marker.name, last)
        self.tidy()

    def tidy(self) -> None:
        """Once a pass is published, remove what other writers left."""
        try:
            published = self._published()
        except frames.FrameError:  # the next reader reports it
            return
        if published is not None:
            kept = set(published)
            for name in self._names():
                segment = Segment.named(name)
                if _PARTIAL.fullmatch(name) or (segment and segment not in kept):
                    self.remove(name)

    def remove(self, name: str) -> bool:
        """Remove one of the cache's own files, if that is allowed."""
        try:
            (self.path / name).unlink(missing_ok=True)
        except OSError:
            return False
        return True

    def neighbours(self) -> list[tuple[Path, Any]]:
        """The most recently written other caches beside this one that hold data, each with its description."""
        dated, found = [], []
        with contextlib.suppress(OSError), os.scandir(self.path.parent) as entries:
            for entry in entries:
                if _FOLDER.fullmatch(entry.name) and entry.name != self.path.name:
                    with contextlib.suppress(OSError):
                        dated.append((entry.stat().st_mtime_ns, Path(entry.path)))
        for _, path in sorted(dated, reverse=True)[:_NEIGHBOURS]:
            with contextlib.suppress(OSError, frames.FrameError):
                if any(name == self.marker.name or Segment.named(name) for name in os.listdir(path)):
                    found.append((path, _load(path / "identity")))
        return found

    def _published(self) -> list[Segment] | None:
        try:
            last = _load(self.marker)
        except (FileNotFoundError, NotADirectoryError):
            return None
        # Listed after the marker was read, so a missing segment is really gone.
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
        return {segment.id: segment for segment in map(Segment.named, self._names()) if segment}

    def _create(self, name: str, value: Any) -> None:
        """Give the file `name` all its content in one step, unless it exists."""
        draft, target = self.path / f"{os.urandom(8).hex()}.partial", self.path / name
        try:
            draft.write_bytes(b"".join(frames.pack([codec.encode(value)])))
            try:
                os.link(draft, target)
            except OSError:  # it exists, or the file system has no links; there, a lost race costs a rebuild
                if not target.exists():
                    os.replace(draft, target)
        finally:
            self.remove(draft.name)


def _branch(segments: dict[str, Segment], last: str) -> list[Segment] | None:
    branch: list[Segment] = []
    while last != ROOT:
        segment = segments.get(last)
        if segment is None or len(branch) == len(segments) or (branch and branch[-1].start != segment.end):
            return None
        branch.append(segment)
        last = segment.parent
    return None if branch and branch[-1].start else branch[::-1]


def _load(path: Path) -> Any:
    with open(path, "rb") as file:
        parts = frames.read(file, os.fstat(file.fileno()).st_size)
    try:
        return codec.decode_parts(parts)
    except codec.DecodeError as error:
        raise frames.FrameError(str(error)) from None
