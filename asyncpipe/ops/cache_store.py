"""What the cache stage asks of the place where elements are kept, and that place in memory."""

from typing import Any, NamedTuple, Protocol

from asyncpipe.engine.mark import Stored
from asyncpipe.ops.cache_copies import duplicate
from asyncpipe.ops.cache_notes import Note, Recording


class Store(Protocol):
    """One stage's view of a cache. It is read up to `end`, and may then be added to."""

    end: int
    complete: bool
    durable: int  # how many elements would outlive the process

    async def open(self) -> None:
        """Look at what is there."""

    async def note(self, position: int) -> Note | None:
        """Of the stretch that holds `position`, or None if that has vanished."""

    async def read(self, position: int, n: int) -> list[Any]:
        """From 1 to `n` elements of the stretch whose note was just asked for."""

    async def begin(self) -> None:
        """Prepare to add after `end`."""

    async def ready(self) -> bool:
        """Wait until the last run may change. False if storing has become pointless."""

    async def add(self, run: list[Any]) -> list[Any]:
        """Store `run`, and give what to deliver in its place. Raises `EncodeError`, and then stores none of it."""

    def check(self, element: Any) -> None:
        """Raise what `add` would."""

    async def keep(self, recording: Recording) -> Recording:
        """Commit what was added, if it is time."""

    async def finish(self, recording: Recording, complete: bool) -> None:
        """Stop adding."""

    async def reject(self, remove: bool) -> None:
        """Ignore the unfinished pass that `open` found, or also `remove` it."""

    def contents(self, recording: Recording | None, stage: str) -> Any:
        """For `save(caches=True)`, on any thread."""

    def close(self, recording: Recording | None) -> None:
        """Let go, without blocking."""


class Filled(NamedTuple):
    """A memory cache's elements. Nobody changes them."""

    elements: list[Any]
    note: Note


class Shelf:
    """Where a complete pass waits for the later ones."""

    filled: Filled | None = None


class MemoryStore:
    durable = 0

    def __init__(self, shelf: Shelf, contents: Any) -> None:
        self._shelf = shelf
        self._filled = shelf.filled
        self._added: list[Any] = []
        self.complete = self._filled is not None
        if contents is not None and not self.complete:
            elements, note, self.complete = contents
            self._filled = Filled(elements.value, Note.decode(note))
            if self.complete:
                shelf.filled = self._filled
        self.end = len(self._filled.elements) if self._filled else 0

    async def open(self) -> None:
        pass

    async def note(self, position: int) -> Note | None:
        return self._filled and self._filled.note

    async def read(self, position: int, n: int) -> list[Any]:
        assert self._filled is not None
        return duplicate(self._filled.elements[position : position + n])

    async def begin(self) -> None:
        self._added = self._filled.elements[: self.end] if self._filled else []

    async def ready(self) -> bool:
        if self._shelf.filled is not None:
            self._added = []
        return self._shelf.filled is None

    async def add(self, run: list[Any]) -> list[Any]:
        self._added += duplicate(run)
        return run

    def check(self, element: Any) -> None:
        duplicate([element])

    async def keep(self, recording: Recording) -> Recording:
        return recording

    async def finish(self, recording: Recording, complete: bool) -> None:
        if complete and self._shelf.filled is None:
            self._shelf.filled = self._filled = Filled(self._added, self._note(recording))
            self.complete = True
        self._added = []

    async def reject(self, remove: bool) -> None:
        pass

    def contents(self, recording: Recording | None, stage: str) -> Any:
        added = self._added
        if recording is not None and not self.complete and len(added) >= recording.tail.position:
            return Stored(added[: recording.tail.position], stage), self._note(recording).encode(), False
        filled = self._filled
        return filled and (Stored(filled.elements, stage), filled.note.encode(), self.complete)

    def close(self, recording: Recording | None) -> None:
        pass  # a state may still be saved; the elements go with the last mark

    def _note(self, recording: Recording) -> Note:
        """All of a memory cache is one stretch, so a continued pass takes the earlier waypoints over."""
        note = recording.note()
        if self._filled is None or note.refusal is not None:
            return note
        earlier = self._filled.note
        return note._replace(positions=earlier.positions + note.positions, waypoints=earlier.waypoints + note.waypoints)
