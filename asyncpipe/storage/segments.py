"""One file of a cache: frames of elements, then an index. Its name says where it stands in which pass."""

import bisect
import contextlib
import itertools
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgpack
import xxhash

from asyncpipe.storage import codec, frames
from asyncpipe.storage.codec import Buffer

ROOT = "0" * 16  # the parent of a pass's first segment
_NAME = re.compile(r"(\d{12,20})-(\d{1,20})-([0-9a-f]{16})-([0-9a-f]{16})\.segment", re.ASCII)
_TRAILER = struct.Struct("<Q")  # where the index starts
_FRAME_BYTES = 1 << 16
_FRAME_ELEMENTS = 1024  # a reader decodes a frame in one go, on the loop
_MAX_BUFFERS = 512  # in one system call


class Segment(NamedTuple):
    """Elements `start` to `start + size` of a pass, which follow those of the segment whose id is `parent`."""

    start: int
    size: int
    parent: str
    id: str

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def name(self) -> str:
        return f"{self.start:012}-{self.size}-{self.parent}-{self.id}.segment"

    @staticmethod
    def named(name: str) -> "Segment | None":
        """The segment with this file name, if it is one."""
        match = _NAME.fullmatch(name)
        segment = match and Segment(int(match[1]), int(match[2]), match[3], match[4])
        return segment if segment and segment.name == name else None


def _seed(name: str, offset: int) -> int:
    # Part of each frame's checksum, so that a sound frame in the wrong file or place is still refused.
    return xxhash.xxh3_64_intdigest(name.encode(), offset)


class SegmentWriter:
    """Collects runs for a new segment. `add` and `seal` only compute; `write`, `commit` and `discard` block."""

    def __init__(self, folder: Path, start: int, parent: str) -> None:
        self.segment = Segment(start, 0, parent, os.urandom(8).hex())
        self.bytes = 0
        self._path = folder / f"{self.segment.id}.partial"
        self._file: BinaryIO | None = None
        self._index: list[int] = []  # for each frame, its offset and its number of elements
        self._documents: list[Buffer] = []
        self._arrays: list[Buffer] = []
        self._elements = self._pending_bytes = 0

    def add(self, parts: Sequence[Buffer], count: int) -> bool:
        """Add a run of `count` elements, as `codec.encode_parts` gave it. True if it is time to `seal` and `write`."""
        self._documents.append(parts[0])
        self._arrays += parts[1:]
        self._elements += count
        self._pending_bytes += len(parts[0])
        self.segment = self.segment._replace(size=self.segment.size + count)
        # The arrays are borrowed, so they cannot wait.
        return bool(self._arrays) or self._pending_bytes >= _FRAME_BYTES or self._elements >= _FRAME_ELEMENTS

    def seal(self) -> list[Buffer]:
        """The runs added since the last call, as one frame, which must be written next."""
        if not self._documents:
            return []
        head = b"".join([b"\xdd", len(self._documents).to_bytes(4, "big"), *self._documents])  # a msgpack array
        frame = frames.pack([head, *self._arrays], _seed(self.segment.id, self.bytes))
        self._index += self.bytes, self._elements
        self.bytes += sum(map(len, frame))
        self._documents, self._arrays = [], []
        self._elements = self._pending_bytes = 0
        return frame

    def write(self, buffers: Sequence[Buffer]) -> None:
        if self._file is None:
            self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
        _write_all(self._file, buffers)

    def commit(self, note: bytes) -> Segment:
        """Finish the file and give it its name, in one step. `note` is kept for whoever carries on from here."""
        rest = self.seal()
        index = frames.pack([msgpack.packb(self._index), note], _seed(self.segment.name, self.bytes))
        self.write([*rest, *index, _TRAILER.pack(self.bytes)])
        assert self._file is not None
        self._file.close()
        os.replace(self._path, self._path.with_name(self.segment.name))
        return self.segment

    def discard(self) -> None:
        """Drop whatever has not been committed."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
            with contextlib.suppress(OSError):
                self._path.unlink()


def _write_all(file: BinaryIO, buffers: Sequence[Buffer]) -> None:
    # One call for many buffers, because after each this thread must win the GIL back from a busy loop.
    pending = [memoryview(buffer) for buffer in reversed(buffers) if len(buffer)]
    while pending:
        if hasattr(os, "writev"):
            done = os.writev(file.fileno(), pending[: -_MAX_BUFFERS - 1 : -1])
        else:
            done = file.write(pending[-1])
        _advance(pending, done)


def _advance(pending: list[memoryview], done: int) -> None:
    while pending and done >= len(pending[-1]):
        done -= len(pending.pop())
    if done:
        pending[-1] = pending[-1][done:]


class SegmentReader:
    """Reads a segment from any element on. Every method blocks; damage raises `frames.FrameError`."""

    def __init__(self, folder: Path, segment: Segment) -> None:
        self.segment = segment
        self._file = open(folder / segment.name, "rb", buffering=0)  # noqa: SIM115
        try:
            self._offsets, self._starts, self.note = self._read_index()
        except BaseException:
            self._file.close()
            raise

    def _read_index(self) -> tuple[list[int], list[int], bytes]:
        end = self._file.seek(0, os.SEEK_END) - _TRAILER.size
        self._file.seek(max(end, 0))
        offset = int.from_bytes(self._file.read(_TRAILER.size), "little")
        if offset >= end:
            raise frames.FrameError("its index is missing")
        self._file.seek(offset)
        parts = frames.read(self._file, end - offset, _seed(self.segment.name, offset))
        try:
            table, note = parts
            index = codec.decode(table)
            offsets, starts = [*index[::2], offset], list(itertools.accumulate(index[1::2], initial=self.segment.start))
            sound = all(type(n) is int and n >= 0 for n in index) and offsets == sorted(offsets)
        except (ValueError, TypeError, KeyError, codec.DecodeError):
            sound = False
        if not sound or starts[-1] != self.segment.end or self._file.tell() != end:
            raise frames.FrameError("its index does not fit it")
        return offsets, starts, bytes(note)

    def read(self, position: int, max_bytes: int) -> list["Frame"]:
        """Frames from the one that holds element `position`, until they reach `max_bytes` or the segment's end."""
        first = bisect.bisect_right(self._starts, position) - 1
        self._file.seek(self._offsets[first])
        found: list[Frame] = []
        for number in range(first, len(self._starts) - 1):
            offset, end = self._offsets[number : number + 2]
            try:
                parts = frames.read(self._file, end - offset, _seed(self.segment.id, offset))
            except frames.FrameError as error:
                if found:  # what lies before the damage is delivered first
                    break
                raise frames.FrameError(f"{error}, at byte {offset}") from None
            found.append(Frame(self._starts[number], self._starts[number + 1], parts))
            if end - self._offsets[first] >= max_bytes:
                break
        return found

    def close(self) -> None:
        self._file.close()


class Frame(NamedTuple):
    """Elements `start` to `end` of a pass, verified and not yet decoded."""

    start: int
    end: int
    parts: list[memoryview]

    def elements(self, allow_pickle: bool) -> list[Any]:
        """Decode them, once: large arrays take the parts over. Raises `codec.DecodeError`."""
        runs = codec.decode_parts(self.parts, allow_pickle=allow_pickle)
        if type(runs) is not list or set(map(type, runs)) != {list} or sum(map(len, runs)) != self.end - self.start:
            raise codec.DecodeError("a frame does not hold the elements that the index promises")
        return runs[0] if len(runs) == 1 else list(itertools.chain.from_iterable(runs))
