"""Reading ahead of one's own position, resumably."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.port import Port


class TrackedInput:
    """An input that remembers its mark after each run, for a stage that holds elements it has not yet used."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.ended = False
        self._marks = deque([port.mark()])
        self._errors: list[Exception] = []

    @property
    def position(self) -> int:
        """Of the next element to be read."""
        return self._marks[-1].position

    def at(self, position: int) -> Mark:
        """The input's mark at `position`, even while a read is under way. Earlier positions are forgotten."""
        marks = self._marks
        while len(marks) > 1 and marks[1].position <= position:
            marks.popleft()
        return marks[0].at(position)

    async def pull(self, n: int) -> list[Any]:
        run = await self.port.pull(n)
        if run:
            self._marks.append(self.port.mark())
        else:
            self.ended = True
        return run

    async def skip(self, n: int) -> int:
        skipped = await self.port.skip(n)
        if skipped:
            self._marks.append(self.port.mark())
        self.ended |= skipped < n
        return skipped

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        run = await self.port.gather(positions)
        if run:
            self._marks.append(self.port.mark())
        self.ended |= len(run) < len(positions)
        return run

    def bypassed(self, count: int, sample: Any, started: float, ended: float) -> None:
        self.port.bypassed(count, sample, started, ended)
        if count:
            self._marks.append(self.port.mark())

    async def recall(self, positions: Sequence[int], stop: int) -> list[Any]:
        run = await self.port.recall(positions, stop)
        self._marks.append(self.port.mark())
        return run

    async def fetch(self, n: int) -> list[Any]:
        """`pull` for a background task: an exception ends the input, and is kept for `finish`."""
        try:
            return await self.pull(n)
        except Exception as error:
            self._errors.append(error)
            self.ended = True
            return []

    def finish(self) -> list[Any]:
        """The end, for the reader that has taken all that was fetched; or the exception that came in its place."""
        if self._errors:
            raise self._errors.pop()
        return []
