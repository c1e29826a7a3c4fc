"""What the cache's stage asks of the place where elements are kept."""

from typing import Any, Protocol

from asyncpipe._ops.cache.notes import Recording, SegmentMetadata


class Store(Protocol):
    """One stage's view of a cache. It is read up to `end`, and may then be added to."""

    end: int
    complete: bool
    durable: int  # how many elements would outlive the process
    identity: bytes  # of the upstream whose elements it holds
    wanted: bool  # False once storing has become pointless
    fleeting: bool  # set if the arrays that are read will be copied into batches at once

    async def open(self) -> None:
        """Look at what is there."""

    async def note(self, position: int) -> SegmentMetadata | None:
        """Of the stretch that holds `position`, or None if that has vanished."""

    async def read(self, position: int, n: int) -> list[Any]:
        """From 1 to `n` elements of the stretch whose note was just asked for."""

    async def reject(self, remove: bool) -> None:
        """Ignore the unfinished pass that `open` found, or also `remove` it."""

    async def begin(self) -> None:
        """Prepare to add after `end`."""

    def add(self, run: list[Any]) -> list[Any]:
        """Store `run`, and give what to deliver in its place. Raises `EncodeError`, and then stores none of it."""

    def check(self, element: Any) -> None:
        """Raise what `add` would."""

    async def keep(self, recording: Recording) -> Recording:
        """Commit what was added, if it is time."""

    async def finish(self, recording: Recording, complete: bool) -> None:
        """Stop adding."""

    def contents(self, recording: Recording | None, stage: str) -> Any:
        """For `save(caches=True)`, on any thread: the elements, their note and whether they are all; or None."""

    def load(self, contents: Any) -> None:
        """Take over what `contents` gave, before `open`."""

    def close(self, recording: Recording | None) -> None:
        """Let go, without blocking."""
