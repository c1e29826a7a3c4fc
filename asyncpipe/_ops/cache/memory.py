"""The store of a cache in memory."""

from time import perf_counter
from typing import Any

from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.runs import AnyRun
from asyncpipe._ops.cache.elements import StoredElements, copy_run
from asyncpipe._ops.cache.store import Contents, Recording, SavedContents, SegmentMetadata, Store


class MemorySlot:
    """Holds a complete pass for later ones. Any thread may use it; of two that fill it at once, either may win."""

    def __init__(self) -> None:
        self.contents: Contents | None = None

    def fill(self, contents: Contents) -> None:
        self.contents = contents

    def fill_if_empty(self, contents: Contents) -> None:
        if self.contents is None:
            self.contents = contents


class MemoryStore(Store):
    """Keeps copies of the elements, and gives out copies of those. It is used on the loop, like any store.

    Only a complete pass is shared with others. An unfinished one stays after `close`, since a state may still be saved
    with it, and is freed with the stage's last mark.
    """

    def __init__(self, published: MemorySlot, restored: MemorySlot) -> None:
        """`published` belongs to the node, and `restored` to this pass.

        Contents from a state go into both. The pass's later rounds then read those, whatever others have published.
        """
        self._published = published
        self._restored = restored
        self._contents: Contents | None = None
        self._appended = StoredElements()  # Begins with the elements that were found.
        self._timer = CallTimer()  # Copying runs on the loop, so a run must fit a time slice.

    async def open(self) -> None:
        self._contents = self._restored.contents or self._published.contents or self._contents
        if self._contents is not None:
            self.end = len(self._contents.elements)
            self.complete = self._contents.complete

    async def metadata(self, position: int) -> SegmentMetadata | None:
        return None if self._contents is None else self._contents.metadata

    async def read(self, position: int, n: int) -> AnyRun:
        assert self._contents is not None
        started = perf_counter()
        run = self._contents.elements.read(position, min(n, self._timer.stride))
        self._timer.learn(len(run), started)
        return run

    async def abandon(self, *, remove: bool) -> None:
        self._contents = None
        self.end = 0

    async def start_writing(self) -> None:
        self._appended = StoredElements() if self._contents is None else self._contents.elements.head(self.end)

    def append(self, run: AnyRun) -> AnyRun:
        self._appended.append(run)
        return run

    def check(self, element: Any) -> None:
        copy_run([element])

    async def finish(self, recording: Recording, *, complete: bool) -> None:
        self._contents = Contents(self._appended, self._whole_metadata(recording), complete)
        if complete:
            self._published.fill_if_empty(self._contents)

    def contents(self, recording: Recording | None) -> Contents | None:
        own = self._contents
        if recording is None or (own is not None and own.complete):
            return own or self._restored.contents or self._published.contents
        return Contents(self._appended.head(recording.end.position), self._whole_metadata(recording), complete=False)

    def load(self, saved: SavedContents) -> None:
        self._contents = Contents.from_state(saved)
        if self._contents.complete:
            self._restored.fill(self._contents)
            self._published.fill_if_empty(self._contents)

    def _whole_metadata(self, recording: Recording) -> SegmentMetadata:
        """All the elements are one segment, so a pass that carries another on takes over that one's waypoints."""
        new = recording.metadata()
        if self._contents is None or new.unsaveable_reason is not None:
            return new
        old = self._contents.metadata
        if old.writer == new.writer:
            return new
        return new._replace(positions=old.positions + new.positions, waypoints=old.waypoints + new.waypoints)
