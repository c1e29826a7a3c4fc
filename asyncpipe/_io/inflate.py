"""The fast path for gzip and zlib data: ISA-L, which is about three times as fast as zlib.

zlib decides what a damaged file gives, so ISA-L must deliver nothing that zlib would not. They differ in these ways:

- ISA-L ignores the reserved flags of a gzip header and the window size of a zlib header, and misreads a header that
  arrives in parts. It is therefore given only members with an ordinary header.
- It words its errors differently, and stops at another byte of truncated data. zlib then reads the member again, so the
  file must be one that can be read twice.
- It accepts a deflate block whose Huffman code is incomplete, and fails only when it meets a code word that is missing.
  Compressors use every word that they define, so that happens within the block or soon after it. Output is therefore
  held back until more input than a block usually takes has been decompressed after it.
"""

import functools
import importlib
import re
from collections import deque
from typing import Any

from asyncpipe._io.byte_reader import ByteReader
from asyncpipe.errors import DataError

# The most that one call of ISA-L takes and gives.
_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 18
# Output is held back until this much input has followed it, or, to bound memory, this much output.
_HELD_INPUT_BYTES = 1 << 16
_HELD_OUTPUT_BYTES = 1 << 21
# A smaller file gains little, and would be held back almost whole.
_MIN_FILE_BYTES = 1 << 17
# Blocks are shorter than this only if very many files are open, and there is then no memory for holding output back.
_MIN_BLOCK_BYTES = 1 << 16

_HEADER_BYTES = 1024  # This much is buffered before a member begins, so that its header arrives whole.
_ORDINARY_HEADERS = {
    "gzip": re.compile(rb"\x1f\x8b\x08[\x00\x01\x04\x05\x08\x09\x0c\x0d]"),  # It may have a name and an extra field.
    "zlib": re.compile(rb"\x78[\x01\x5e\x9c\xda]"),  # It has the largest window and no dictionary.
}


class Refused(Exception):
    """ISA-L cannot read a member to its end, so zlib has to read that member from its start."""


@functools.cache
def _igzip() -> Any:
    """ISA-L's module, or None on a machine for which there is none."""
    try:
        return importlib.import_module("isal.igzip_lib")
    except ImportError:
        return None


def can_inflate(compressed: ByteReader, compression: str) -> bool:
    """Whether the members of this file should be tried with `Inflater`."""
    if compression not in _ORDINARY_HEADERS or compressed.block_bytes < _MIN_BLOCK_BYTES:
        return False
    size = compressed.raw.size()
    return size is not None and size >= _MIN_FILE_BYTES and _igzip() is not None


class Inflater:
    """Reads the one member that begins at the next byte of `compressed`. One thread at a time uses it, and it blocks.

    If the file cannot be read further, all the output so far is delivered before that error is raised.
    """

    def __init__(self, compressed: ByteReader, compression: str, *, holds_back: bool = True) -> None:
        igzip = _igzip()
        self._holds_back = holds_back
        self._compressed = compressed
        self._start = compressed.offset
        self._header = _ORDINARY_HEADERS[compression]
        self._inner = igzip.IgzipDecompressor(igzip.DECOMP_GZIP if compression == "gzip" else igzip.DECOMP_ZLIB)
        self._held: deque[tuple[int, bytes]] = deque()  # Pieces of output, each with the offset where its input ends.
        self._held_bytes = 0
        self._ready: deque[memoryview] = deque()  # The output that is no longer held back.
        self._ready_bytes = 0
        self._read_error: Exception | None = None

    def read(self, count: int) -> bytes:
        """The next 1 to `count` bytes of output. Empty at the end of the member. Raises `Refused`."""
        while self._ready_bytes < count and not self._inner.eof and self._read_error is None:
            would_wait = self._inner.needs_input and not self._compressed.buffered
            if self._ready and would_wait:
                break
            try:
                self._decompress_piece()
            except (OSError, DataError) as error:
                self._read_error = error
            self._release()
        if not self._ready and self._read_error is not None:
            raise self._read_error
        return self._take(min(count, self._ready_bytes))

    def _decompress_piece(self) -> None:
        compressed = self._compressed
        compressed.cancel_token.check()
        if compressed.offset == self._start and not self._header.match(compressed.peek(_HEADER_BYTES)):
            raise Refused
        piece = b""
        if self._inner.needs_input:
            if not compressed.fill(1):
                raise Refused
            piece = compressed.take(min(compressed.buffered, _INPUT_BYTES))
        try:
            output = self._inner.decompress(piece, _OUTPUT_BYTES)
        except _igzip().IsalError:
            raise Refused from None
        if output:
            self._held.append((compressed.offset, output))
            self._held_bytes += len(output)
        if self._inner.eof:
            compressed.skip(-len(self._inner.unused_data))

    def _release(self) -> None:
        """Make the output ready that need not be held back any longer."""
        releases_all = not self._holds_back or self._inner.eof or self._read_error is not None
        while self._held:
            input_end, output = self._held[0]
            # The latest piece of input counts only once it has been used up.
            is_far_behind = self._inner.needs_input and self._compressed.offset - input_end >= _HELD_INPUT_BYTES
            if not (releases_all or is_far_behind or self._held_bytes - len(output) >= _HELD_OUTPUT_BYTES):
                break
            self._held.popleft()
            self._held_bytes -= len(output)
            self._ready.append(memoryview(output))
            self._ready_bytes += len(output)

    def _take(self, count: int) -> bytes:
        self._ready_bytes -= count
        pieces = []
        while count > 0:
            piece = self._ready.popleft()
            if len(piece) > count:
                self._ready.appendleft(piece[count:])
            pieces.append(piece[:count])
            count -= len(piece)
        return b"".join(pieces)
