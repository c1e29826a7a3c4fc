"""A cache in memory."""

from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import UserValue
from asyncpipe._codec.codec import DecodeError
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._ops.cache.copies import duplicate
from asyncpipe._ops.cache.notes import Recording, SegmentMetadata
from asyncpipe.errors import CheckpointError


class Filled(NamedTuple):
    """A memory cache's elements. Nobody changes them."""

    elements: list[Any]
    note: SegmentMetadata
    complete: bool


class MemorySlot:
    """Where a complete pass waits for the later ones."""

    filled: Filled | None = None


class MemoryStore:
    durable = 0
    identity = b""
    wanted = True
    fleeting = False

    def __init__(self, shelf: MemorySlot, own: MemorySlot) -> None:
        self._shelf = shelf
        self._own = own  # for contents from a state: its later rounds read those, whatever other iterators stored
        self._filled: Filled | None = None
        self._added: list[Any] = []
        self._pace = CallTimer()
        self.end, self.complete = 0, False

    async def open(self) -> None:
        self._filled = filled = self._own.filled or self._shelf.filled or self._filled
        if filled is not None:
            self.end, self.complete = len(filled.elements), filled.complete

    async def note(self, position: int) -> SegmentMetadata | None:
        return self._filled and self._filled.note

    async def read(self, position: int, n: int) -> list[Any]:
        assert self._filled is not None
        started = perf_counter()
        run = duplicate(self._filled.elements[position : position + min(n, self._pace.stride)])
        self._pace.learn(len(run), started)
        return run

    async def reject(self, remove: bool) -> None:
        self._filled, self.end = None, 0

    async def begin(self) -> None:
        self._added = list(self._filled.elements) if self._filled else []

    def add(self, run: list[Any]) -> list[Any]:
        self._added += duplicate(run)
        return run

    def check(self, element: Any) -> None:
        duplicate([element])

    async def keep(self, recording: Recording) -> Recording:
        return recording

    async def finish(self, recording: Recording, complete: bool) -> None:
        self._filled = Filled(self._added, self._note(recording), complete)
        if complete and self._shelf.filled is None:
            self._shelf.filled = self._filled

    def contents(self, recording: Recording | None, stage: str) -> Any:
        filled = self._filled or self._own.filled or self._shelf.filled
        if recording is not None and not (self._filled and self._filled.complete):
            filled = Filled(self._added[: recording.tail.position], self._note(recording), False)
        return filled and (UserValue(filled.elements, stage), filled.note.encode(), filled.complete)

    def load(self, contents: Any) -> None:
        elements, note, complete = contents
        try:
            self._filled = Filled(elements.value, SegmentMetadata.decode(note), complete)
            if type(elements.value) is not list:
                raise TypeError("they are not a list")
        except (DecodeError, TypeError, ValueError) as error:
            raise CheckpointError(f"the state is damaged: a cache's contents cannot be read: {error}") from None
        if complete:
            self._own.filled = self._filled
            self._shelf.filled = self._shelf.filled or self._filled

    def close(self, recording: Recording | None) -> None:
        pass  # a state may still be saved; the elements go with the last mark

    def _note(self, recording: Recording) -> SegmentMetadata:
        """All of a memory cache is one stretch, so a continued pass takes the earlier waypoints over."""
        note = recording.note()
        if self._filled is None or note.refusal is not None or self._filled.note.writer == note.writer:
            return note
        old = self._filled.note
        return note._replace(positions=old.positions + note.positions, waypoints=old.waypoints + note.waypoints)
