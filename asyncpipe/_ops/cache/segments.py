"""One file of a cache, or of a job's journal. Its name says which elements it holds, and which segment it follows.

The file has frames of elements, then a frame with their index and the segment's metadata, and last that frame's offset.
A frame of elements has one document, which is a list of runs, and then their large arrays.
"""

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
from asyncpipe._util.files import sync_folder

ROOT = "0" * 16  # The parent of a pass's first segment.
_NAME = re.compile(r"(\d{12,18})-([1-9]\d{0,17})-([0-9a-f]{16})-([0-9a-f]{16})\.segment", re.ASCII)
_TRAILER = struct.Struct("<Q")  # The offset of the index.
_MSGPACK_ARRAY32 = b"\xdd"  # The start of a list, which its length follows in four bytes.
_BYTE = np.dtype(np.uint8)

# A frame ends when it reaches any of these sizes. A reader decodes it in one go on the loop, so it must be small.
_FRAME_DOCUMENT_BYTES = 1 << 15
_FRAME_ELEMENTS = 1024
_FRAME_ARRAY_BYTES = 3 << 20

_WRITE_BYTES = 1 << 20
# Frames up to this mean size are read as one block, and their arrays copied out. Larger ones are read straight into the
# memory of their arrays.
_SMALL_FRAME_BYTES = 1 << 18


class Segment(NamedTuple):
    """The immutable name of `size` elements from `start` on, which follow those of the segment with id `parent`."""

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
    def from_name(name: str) -> "Segment | None":
        """The segment with this file name, if it is one."""
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        segment = Segment(int(match[1]), int(match[2]), match[3], match[4])
        return segment if segment.name == name else None


def checksum_seed(name: str, offset: int) -> int:
    """The seed of a frame's checksum, so that a sound frame in the wrong file or at the wrong offset is refused."""
    return xxhash.xxh3_64_intdigest(name.encode(), offset)


def _copied(data: Buffer) -> Buffer:
    copy: memoryview = recycling.empty((len(data),), _BYTE).data
    copy[:] = data
    return copy


class SegmentWriter:
    """Collects runs for a new segment, which no reader sees before `commit`.

    `add` and `take` only compute, and are called on the loop. `write`, `commit` and `discard` block, and are called on
    a thread. Only `write` may overlap with `add`.
    """

    def __init__(self, folder: Path, start: int, parent: str) -> None:
        self.segment = Segment(start, 0, parent, os.urandom(8).hex())
        self.bytes = 0  # Of the finished frames.
        self.write_is_due = False  # Whether it is time to `take` and `write`.
        self._path = folder / f"{self.segment.id}.partial"
        self._file: BinaryIO | None = None
        self._index: list[int] = []  # For each finished frame, its offset and then its number of elements.
        self._unwritten: list[Buffer] = []
        self._taken_bytes = 0
        # The frame that is being filled.
        self._documents: list[Buffer] = []
        self._arrays: list[Buffer] = []
        self._elements = 0
        self._document_bytes = 0
        self._array_bytes = 0

    def add(self, parts: Sequence[Buffer], count: int, *, may_change: bool = True) -> None:
        """Add a run of `count` elements, as `codec.encode_parts` gave it.

        Arrays that `may_change` are copied, so that the next run can be made while this one is being written.
        """
        document, *arrays = parts
        self._arrays += map(_copied, arrays) if may_change else arrays
        self._array_bytes += sum(map(len, arrays))
        self._documents.append(document)
        self._elements += count
        self._document_bytes += len(document)
        self.segment = self.segment._replace(size=self.segment.size + count)
        slow_to_decode = self._document_bytes >= _FRAME_DOCUMENT_BYTES or self._elements >= _FRAME_ELEMENTS
        if slow_to_decode or self._array_bytes >= _FRAME_ARRAY_BYTES:
            self._finish_frame()
        self.write_is_due = self.bytes - self._taken_bytes >= _WRITE_BYTES

    def take(self) -> list[Buffer]:
        """The frames that were finished since the last call. They must be written next."""
        taken = self._unwritten
        self._unwritten = []
        self._taken_bytes = self.bytes
        self.write_is_due = False
        return taken

    def _finish_frame(self) -> None:
        document = b"".join([_MSGPACK_ARRAY32, len(self._documents).to_bytes(4, "big"), *self._documents])
        frame = frames.pack([document, *self._arrays], checksum_seed(self.segment.id, self.bytes))
        self._index += [self.bytes, self._elements]
        self.bytes += sum(map(len, frame))
        self._unwritten += frame
        self._documents = []
        self._arrays = []
        self._elements = 0
        self._document_bytes = 0
        self._array_bytes = 0

    def write(self, buffers: Sequence[Buffer]) -> None:
        if self._file is None:
            self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
        frames.write_buffers(self._file, buffers)

    def commit(self, metadata: bytes, *, durable: bool = False) -> Segment:
        """Finish the file and give it its name, in one step. If `durable`, that outlasts a loss of power."""
        if self._documents:
            self._finish_frame()
        index = frames.pack([msgpack.packb(self._index), metadata], checksum_seed(self.segment.name, self.bytes))
        self.write([*self.take(), *index, _TRAILER.pack(self.bytes)])
        assert self._file is not None
        if durable:
            os.fsync(self._file.fileno())
        self._file.close()
        os.replace(self._path, self._path.with_name(self.segment.name))
        if durable:
            sync_folder(self._path.parent)
        return self.segment

    def discard(self) -> None:
        """Drop whatever has not been committed."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
            with contextlib.suppress(OSError):
                self._path.unlink()


class SegmentReader:
    """Reads a segment from any element on. It gives only what matches its checksum, and else raises `FrameError`.

    Every method but `close` blocks. One thread at a time may use it.
    """

    def __init__(self, folder: Path, segment: Segment) -> None:
        self.segment = segment
        self._file = open(folder / segment.name, "rb", buffering=0)  # noqa: SIM115
        try:
            self._offsets, self._starts, self.metadata = self._read_index()
        except BaseException:
            self._file.close()
            raise

    def _read_index(self) -> tuple[list[int], list[int], bytes]:
        """Each frame's offset and first position, with one more of both for the end; and the encoded metadata."""
        end = self._file.seek(0, os.SEEK_END) - _TRAILER.size
        self._file.seek(max(end, 0))
        offset = int.from_bytes(self._file.read(_TRAILER.size), "little")
        if offset >= end:
            raise frames.FrameError("its index is missing")
        self._file.seek(offset)
        parts = frames.read(self._file, end - offset, checksum_seed(self.segment.name, offset))
        try:
            table, metadata = parts
            index = codec.decode(table)
            offsets = [*index[::2], offset]
            starts = list(itertools.accumulate(index[1::2], initial=self.segment.start))
            sound = all(type(n) is int and n >= 0 for n in index) and offsets == sorted(offsets)
        except (ValueError, TypeError, KeyError, codec.DecodeError):
            sound = False
        if not sound or starts[-1] != self.segment.end or self._file.tell() != end:
            raise frames.FrameError("its index does not fit it")
        return offsets, starts, bytes(metadata)

    def read(self, position: int, max_bytes: int, *, share_block: bool = False) -> list["Frame"]:
        """Frames from the one that holds element `position`: as many as fit in `max_bytes`, and at least one.

        With `share_block`, their arrays are views of one block of memory. That saves a copy, but each array keeps the
        whole block alive, so it suits only arrays that are about to be stacked.
        """
        first = bisect.bisect_right(self._starts, position) - 1
        start = self._file.seek(self._offsets[first])
        stop = max(bisect.bisect_right(self._offsets, start + max_bytes, first) - 1, first + 1)
        length = self._offsets[stop] - start
        block = None
        # After each system call this thread must wait to get the GIL back, so frames are read together if possible.
        if share_block or length <= (stop - first) * _SMALL_FRAME_BYTES:
            # Only blocks of equal size are recycled, so a size near the maximum is rounded up to it.
            size = max_bytes if max_bytes // 4 < length < max_bytes else length
            block = recycling.empty((size,), _BYTE).data[:length]
            if not frames.fill_buffers(self._file, [block]):
                raise frames.FrameError(f"a frame is cut short, after byte {start}")
            if not share_block:
                block = block.toreadonly()  # The codec copies an array out of read-only memory.
        found: list[Frame] = []
        for number in range(first, stop):
            offset, end = self._offsets[number : number + 2]
            seed = checksum_seed(self.segment.id, offset)
            try:
                if block is None:
                    parts = frames.read(self._file, end - offset, seed)
                else:
                    parts = frames.split(block[offset - start : end - start], seed)
            except frames.FrameError as error:
                if found:  # The elements before the damage are delivered first.
                    break
                raise frames.FrameError(f"{error}, at byte {offset}") from None
            found.append(Frame(self._starts[number], self._starts[number + 1], parts, share_block))
        return found

    def close(self) -> None:
        self._file.close()


class Frame(NamedTuple):
    """Elements `start` to `end` of a pass, verified but not decoded. A thread reads it, and the loop then owns it."""

    start: int
    end: int
    parts: list[memoryview]
    shares_block: bool  # Whether its arrays will be views of a larger block.

    def detached(self) -> "Frame":
        """The same frame, whose arrays will be copies."""
        return self._replace(parts=[part.toreadonly() for part in self.parts], shares_block=False)

    def elements(self, allow_pickle: bool) -> list[Any]:
        """Decode them. Large arrays take over the memory of the parts. Raises `codec.DecodeError`."""
        runs = codec.decode_parts(self.parts, allow_pickle=allow_pickle, aligned=not self.shares_block)
        if type(runs) is not list or set(map(type, runs)) != {list} or sum(map(len, runs)) != self.end - self.start:
            raise codec.DecodeError("a frame does not hold the elements that the index promises")
        return runs[0] if len(runs) == 1 else list(itertools.chain.from_iterable(runs))
