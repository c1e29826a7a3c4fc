"""The one byte reader under every format: a buffer over a local file, a download or a decompressor."""

from collections.abc import Callable
from typing import Protocol

from asyncpipe._io.cancel import CancelToken
from asyncpipe.errors import DataError


class Raw(Protocol):
    """Unbuffered bytes. Every method may block."""

    def size(self) -> int | None:
        """The length, if that can be known without reading to the end."""

    def read(self, count: int) -> bytes:
        """1 to `count` bytes, as soon as there are any; none at the end."""

    def seek(self, offset: int) -> None:
        """Past the end is legal: the next read finds nothing."""

    def close(self) -> None: ...


class Stored(Raw, Protocol):
    """The bytes of a file, as its storage sends them."""

    def content_encoding(self) -> str:
        """What a server says that it has done to them, if anything."""


class Stream:
    """A window on `raw`. The unread bytes in hand are `data[start:]`, and the first of them is at `offset`."""

    def __init__(self, raw: Raw, name: str, block_bytes: int, halt: CancelToken, warn: Callable[[str], None]) -> None:
        self.raw = raw
        self.name = name  # fit to be shown
        self.block_bytes = block_bytes
        self.halt = halt
        self.warn = warn
        self.data = b""
        self.start = 0
        self.offset = 0
        self._decompressed = False

    def through(self, decompressor: Raw) -> "Stream":
        """The stream of what `decompressor` makes of this one."""
        stream = Stream(decompressor, self.name, self.block_bytes, self.halt, self.warn)
        stream._decompressed = True
        return stream

    @property
    def in_hand(self) -> int:
        return len(self.data) - self.start

    def fill(self, count: int) -> bool:
        """Wait until `count` bytes are in hand. False if the data ends first."""
        missing = count - self.in_hand
        if missing <= 0:
            return True
        pieces = [self.data[self.start :]] if self.in_hand else []
        try:
            while missing > 0:
                self.halt.check()
                piece = self.raw.read(max(missing, self.block_bytes))
                if not piece:
                    return False
                pieces.append(piece)
                missing -= len(piece)
        finally:
            self.data, self.start = b"".join(pieces), 0
        return True

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, left unread. Fewer only at the end."""
        self.fill(count)
        return self.data[self.start : self.start + count]

    def starts_with(self, prefix: bytes) -> bool:
        """Waits for no byte beyond the first that differs."""
        return all(self.peek(count) == prefix[:count] for count in range(1, len(prefix) + 1))

    def take(self, count: int) -> bytes:
        """The next `count` bytes. Fewer only at the end."""
        data = self.peek(count)
        self.skip(len(data))
        return data

    def read(self) -> bytes:
        """Whatever comes next, up to a block; nothing at the end."""
        self.fill(1)
        return self.take(min(self.in_hand, self.block_bytes))

    def skip(self, count: int) -> None:
        self.seek(self.offset + count)

    def seek(self, offset: int) -> None:
        start = self.start + offset - self.offset
        if 0 <= start <= len(self.data):
            self.start = start
        else:
            self.raw.seek(offset)
            self.data, self.start = b"", 0
        self.offset = offset

    def damage(self, problem: str, offset: int | None = None) -> DataError:
        """An error about the byte at `offset`; by default, the next."""
        after = " after decompression" if self._decompressed else ""
        return DataError(f"{self.name}, byte {self.offset if offset is None else offset}{after}: {problem}")
