"""Looking at the first lines of a CSV file before they are read."""

import itertools
from collections.abc import Iterator

from asyncpipe._formats.csv.layout import declared_delimiter
from asyncpipe._formats.lines import Lines
from asyncpipe.errors import DataError

# The layout is judged on this much, however the reads fall.
_SAMPLE_LINES = 100
_SAMPLE_BYTES = 1 << 20


class HeadBuffer:
    """`offset` and `number` stand at the first line that was not dropped."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._blocks = lines.raw()
        self._held: list[bytes] = []
        # Looking ahead stops at a line that is too long, and at damage. Both are due after the held lines.
        self._beyond: bytes | bytearray | None = None
        self._damage: DataError | None = None
        self.offset, self.number = lines.offset, lines.number

    def skip(self, count: int) -> str | None:
        """Drop `count` lines, and a `sep=` line in any case. Gives the delimiter that it declares."""
        declared = self._hold(1) and declared_delimiter(self._held[0][:200].decode(self._lines.encoding, "replace"))
        count = max(count, bool(declared))
        while count and self._hold(1):
            count -= self.drop(count)
        return declared or None

    def sample(self) -> list[bytes]:
        count = size = 0
        while count < _SAMPLE_LINES and (size < _SAMPLE_BYTES or count < 3) and self._hold(count + 1):
            size += len(self._held[count])
            count += 1
        return self._held[:count]

    def check(self, count: int) -> None:
        """Raise what hides the line after the next `count`, if anything does."""
        if self._hold(count + 1):
            return
        if self._beyond is not None:
            raise self._lines.too_long(self.number + count)
        if self._damage is not None:
            raise self._damage from None

    def drop(self, count: int) -> int:
        dropped, self._held = self._held[:count], self._held[count:]
        self.offset += sum(map(len, dropped))
        self.number += len(dropped)
        return len(dropped)

    def rest(self) -> Iterator[bytes | bytearray]:
        """What `Lines.raw` would give from here."""
        yield b"".join(self._held)
        yield self._beyond or b""
        self._held, self._beyond = [], None
        if self._damage is not None:
            raise self._damage
        yield from self._blocks

    def _hold(self, count: int) -> bool:
        while len(self._held) < count and self._beyond is None and self._damage is None:
            try:
                raw = next(self._blocks)
            except StopIteration:
                break
            except DataError as error:
                self._damage = error
                break
            if isinstance(raw, bytearray):
                self._beyond = raw
                break
            pieces = self._lines.split(raw)
            short = pieces
            if len(raw) > self._lines.max_bytes:
                short = list(itertools.takewhile(self._lines.fits, pieces))
            self._held += short
            self._beyond = b"".join(pieces[len(short) :]) or None
        return len(self._held) >= count
