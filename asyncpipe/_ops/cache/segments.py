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
import numpy as np
import xxhash

from asyncpipe._codec import codec, frames
from asyncpipe._codec.codec import Buffer
from asyncpipe._util import recycling

ROOT = "0" * 16  # the parent of a pass's first segment
_NAME = re.compile(r"(\d{12,18})-([1-9]\d{0,17})-([0-9a-f]{16})-([0-9a-f]{16})\.segment", re.ASCII)
_TRAILER = struct.Struct("<Q")  # where the index starts
_FRAME_BYTES, _FRAME_ELEMENTS = 1 << 15, 1024  # a reader decodes a frame in one go, on the loop
_FRAME_ARRAY_BYTES = 3 << 20
_WRITE_BYTES = 1 << 20
_SLURP_BYTES = 1 << 18
_BYTE = np.dtype(np.uint8)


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


def _copied(data: Buffer) -> Buffer:
    copy: memoryview = recycling.empty((len(data),), _BYTE).data
    copy[:] = data
    return copy


class SegmentWriter:
    """Collects runs for a new segment. `add` and `take` only compute; `write`, `commit` and `discard` block."""

    def __init__(self, folder: Path, start: int, parent: str) -> None:
        self.segment = Segment(start, 0, parent, os.urandom(8).hex())
        self.bytes = 0
        self._path = folder / f"{self.segment.id}.partial"
        self._file: BinaryIO | None = None
        self._index: list[int] = []  # for each frame, its offset and its number of elements
        self._documents: list[Buffer] = []
        self._arrays: list[Buffer] = []
        self._elements = self._document_bytes = self._array_bytes = 0
        self._sealed: list[Buffer] = []
        self._taken_bytes = 0
        self.due = False  # it is time to `take` and `write`

    def add(self, parts: Sequence[Buffer], count: int) -> None:
        """Add a run of `count` elements, as `codec.encode_parts` gave it.

        Its arrays are copied, so that the next run can be made while this one is being written.
        """
        document, *arrays = parts
        self._arrays += map(_copied, arrays)
        self._array_bytes += sum(map(len, arrays))
        self._documents.append(document)
        self._elements += count
        self._document_bytes += len(document)
        self.segment = self.segment._replace(size=self.segment.size + count)
        slow_to_decode = self._document_bytes >= _FRAME_BYTES or self._elements >= _FRAME_ELEMENTS
        if slow_to_decode or self._array_bytes >= _FRAME_ARRAY_BYTES:
            self._seal()
        self.due = self.bytes - self._taken_bytes >= _WRITE_BYTES

    def take(self) -> list[Buffer]:
        """The frames that were finished since the last call. They must be written next."""
        sealed, self._sealed = self._sealed, []
        self._taken_bytes, self.due = self.bytes, False
        return sealed

    def _seal(self) -> None:
        head = b"".join([b"\xdd", len(self._documents).to_bytes(4, "big"), *self._documents])  # a msgpack array
        frame = frames.pack([head, *self._arrays], _seed(self.segment.id, self.bytes))
        self._index += self.bytes, self._elements
        self.bytes += sum(map(len, frame))
        self._sealed += frame
        self._documents, self._arrays = [], []
        self._elements = self._document_bytes = self._array_bytes = 0

    def write(self, buffers: Sequence[Buffer]) -> None:
        if self._file is None:
            self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
        frames.write_buffers(self._file, buffers)

    def commit(self, note: bytes) -> Segment:
        """Finish the file and give it its name, in one step. `note` is kept for whoever carries on from here."""
        if self._documents:
            self._seal()
        index = frames.pack([msgpack.packb(self._index), note], _seed(self.segment.name, self.bytes))
        self.write([*self.take(), *index, _TRAILER.pack(self.bytes)])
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

    def read(self, position: int, max_bytes: int, *, fleeting: bool = False) -> list["Frame"]:
        """Frames from the one that holds element `position`: as many as fit in `max_bytes`, and at least one.

        If their arrays are `fleeting`, they may share one block of memory, which each of them keeps alive.
        """
        first = bisect.bisect_right(self._starts, position) - 1
        start = self._file.seek(self._offsets[first])
        stop = max(bisect.bisect_right(self._offsets, start + max_bytes, first) - 1, first + 1)
        length = self._offsets[stop] - start
        block = None
        # Each system call hands the GIL to a busy loop for a while, so frames are fetched together where possible.
        if fleeting or length <= (stop - first) * _SLURP_BYTES:
            size = max_bytes if max_bytes // 4 < length < max_bytes else length  # blocks of one size can be used again
            block = recycling.empty((size,), _BYTE).data[:length]
            if not frames.fill_buffers(self._file, [block]):
                raise frames.FrameError(f"a frame is cut short, after byte {start}")
            block = block if fleeting else block.toreadonly()
        found: list[Frame] = []
        for number in range(first, stop):
            offset, end = self._offsets[number : number + 2]
            seed = _seed(self.segment.id, offset)
            try:
                if block is None:
                    parts = frames.read(self._file, end - offset, seed)
                else:
                    parts = frames.split(block[offset - start : end - start], seed)
            except frames.FrameError as error:
                if found:  # what lies before the damage is delivered first
                    break
                raise frames.FrameError(f"{error}, at byte {offset}") from None
            found.append(Frame(self._starts[number], self._starts[number + 1], parts, fleeting))
        return found

    def close(self) -> None:
        self._file.close()


class Frame(NamedTuple):
    """Elements `start` to `end` of a pass, verified and not yet decoded."""

    start: int
    end: int
    parts: list[memoryview]
    fleeting: bool

    def detached(self) -> "Frame":
        """The same, but its arrays will be copies."""
        return self._replace(parts=[part.toreadonly() for part in self.parts], fleeting=False)

    def elements(self, allow_pickle: bool) -> list[Any]:
        """Decode them, once: large arrays take the parts over. Raises `codec.DecodeError`."""
        runs = codec.decode_parts(self.parts, allow_pickle=allow_pickle, aligned=not self.fleeting)
        if type(runs) is not list or set(map(type, runs)) != {list} or sum(map(len, runs)) != self.end - self.start:
            raise codec.DecodeError("a frame does not hold the elements that the index promises")
        return runs[0] if len(runs) == 1 else list(itertools.chain.from_iterable(runs))
