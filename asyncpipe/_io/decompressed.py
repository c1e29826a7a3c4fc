"""The bytes inside a compressed file, a bounded piece at a time however well they compress."""

import contextlib
import re

from asyncpipe._io.compression import COMPRESSIONS
from asyncpipe._io.stream import Stream
from asyncpipe.errors import DataError

_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 18


class _Undecodable(Exception):
    """Each library has its own error, and bz2's is the `OSError` that a failed read raises too."""


class Decompressed:
    """Reads all members of a compressed stream. Damage raises after the same bytes, however the reads fall."""

    def __init__(self, source: Stream, compression: str) -> None:
        self._source = source
        self._compression = compression
        self._wanted = 0  # where the next read begins; bytes before it are decompressed and dropped
        self._rewind()

    def size(self) -> None:
        return None

    def seek(self, offset: int) -> None:
        self._wanted = offset
        if offset < self._made:
            self._rewind()

    def read(self, count: int) -> bytes:
        while self._made < self._wanted:
            if not self._next(min(self._wanted - self._made, _OUTPUT_BYTES)):
                return b""
        data = self._next(min(count, _OUTPUT_BYTES))
        self._wanted = self._made
        return data

    def close(self) -> None:
        self._source.raw.close()

    def _rewind(self) -> None:
        self._source.seek(0)
        self._made = 0
        self._damage: DataError | None = None
        self._salvaged = b""
        self._begin_member()

    def _begin_member(self) -> None:
        self._decompressor = COMPRESSIONS[self._compression].decompressor()
        self._member = self._source.offset, self._made
        self._sound = self._source.offset  # the input before this is known to decompress

    def _next(self, count: int) -> bytes:
        if self._damage is None:
            try:
                data = self._decompress(count)
            except _Undecodable as error:
                self._salvaged = self._salvage()
                self._damage = self._source.damage(self._problem(error))
            else:
                self._made += len(data)
                return data
        data, self._salvaged = self._salvaged[:count], self._salvaged[count:]
        if not data:
            raise self._damage
        self._made += len(data)
        return data

    def _problem(self, error: _Undecodable) -> str:
        if isinstance(error.args[0], MemoryError) or re.search("(?i)memory|allocation", str(error)):
            return (
                f"the {self._compression} data asks for more memory than there is, or than is allowed: 2 GiB for zstd "
                f"and 1 GiB for xz ({error}); if it is not damaged, compress it again with a shorter window"
            )
        return (
            f"the {self._compression} data is damaged at or before this byte ({error}); "
            "replace the file, or pass compression=None if it is not compressed"
        )

    def _decompress(self, count: int) -> bytes:
        source = self._source
        while True:
            source.halt.check()
            if self._decompressor.eof and not self._find_member():
                return b""
            piece = b""
            if self._decompressor.needs_input:
                self._sound = source.offset
                source.fill(1)
                piece = source.take(min(source.in_hand, _INPUT_BYTES))
            starved = self._decompressor.needs_input and not piece
            if data := self._feed(piece, count):
                return data
            if starved and not self._decompressor.eof:
                if source.offset == 0:
                    return b""
                raise source.damage(f"the {self._compression} data is truncated; fetch or write the file again")

    def _feed(self, piece: bytes, count: int) -> bytes:
        try:
            data = self._decompressor.decompress(piece, count)
        except Exception as error:
            raise _Undecodable(error) from None
        if self._decompressor.eof:
            self._source.skip(-len(self._decompressor.unused_data))
        return data

    def _find_member(self) -> bool:
        """Move to the next member, past the zeros that pad a file to whole blocks."""
        source = self._source
        while source.peek(1) == b"\0":
            head = source.peek(min(source.in_hand, 4096))
            source.skip(len(head) - len(head.lstrip(b"\0")))
        if not source.fill(1):
            return False
        self._begin_member()
        return True

    def _salvage(self) -> bytes:
        """The output that the failed call took with it.

        How much that is depends on how the reads happened to fall. So the member is decompressed again, and byte by
        byte near the damage: the same records then come before the error on every run.
        """
        source, (start, made), sound, failed = self._source, self._member, self._sound, self._source.offset
        if source.raw.size() is None:  # a pipe or a live stream cannot be read twice
            return b""
        source.seek(start)
        self._decompressor = COMPRESSIONS[self._compression].decompressor()
        salvaged = bytearray()
        with contextlib.suppress(_Undecodable):
            while not self._decompressor.eof and len(salvaged) <= _OUTPUT_BYTES:
                source.halt.check()
                piece = b""
                # Output is drained before more is fed, because a decompressor may ask for input while it holds some.
                data = self._feed(b"", max(1, min(self._made - made, _OUTPUT_BYTES)))
                if not data and not self._decompressor.eof:
                    if source.offset >= failed:
                        break
                    if not (piece := source.take(max(1, min(sound - source.offset, _INPUT_BYTES)))):
                        break
                    data = self._feed(piece, max(1, min(self._made - made, _OUTPUT_BYTES)))
                if made >= self._made:
                    salvaged += data
                made += len(data)
        return bytes(salvaged)
