"""What a job has committed of the files that are not yet whole.

It is a chain of the file cache's segments. Each holds some entries and the job's progress after them, and is committed
by getting its name. An entry is a list of a number, which says what file it belongs to, and an array of bytes.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from asyncpipe._codec import codec
from asyncpipe._codec.codec import Buffer
from asyncpipe._codec.frames import FrameError
from asyncpipe._ops.cache.folder import Folder
from asyncpipe._ops.cache.segments import ROOT, Segment, SegmentReader, SegmentWriter
from asyncpipe._sinks import record
from asyncpipe._sinks.record import Progress, Stored
from asyncpipe._util.files import make_folder

OUTPUT = 0
FAILURES = 1
_NOTHING = 2  # A segment cannot be empty.

_READ_BYTES = 1 << 22
# A slow job commits thousands of times for each file. So a segment with less data than this, or than a few times its
# state, is replaced by the next, which repeats its entries.
_SMALL_BYTES = 1 << 16
_SMALL_STATES = 4


class Journal:
    """The journal of one part of one job. Every method blocks, and one thread at a time may use it.

    `load` must come first, and changes nothing. `prepare` must come before any method that writes.
    """

    def __init__(self, parent: Path, job: str, part: int) -> None:
        self._folder = Folder(parent, bytes.fromhex(job) + part.to_bytes(8))
        self.path = self._folder.path
        self._stored = Stored(
            f"the job's journal in {self.path}", "remove that folder to go on from the last whole file"
        )
        self._segments: list[Segment] = []
        self._writer: SegmentWriter | None = None
        self._replaced: Segment | None = None  # The segment whose entries the writer repeats.
        self._entries: list[list[Buffer]] | None = []  # The writer's, for as long as they are few.

    def load(self) -> Progress | None:
        """The progress of its last commit, if any."""
        self._segments = self._folder.find_chain().segments
        if not self._segments:
            return None
        with self._reading(self._segments[-1]) as reader:
            return record.decode(reader.metadata, Progress, self._stored)

    def entries(self) -> Iterator[tuple[int, Buffer]]:
        """All that `load` has found. Raises `DataError` at damage."""
        for segment in self._segments:
            with self._reading(segment) as reader:
                position = segment.start
                while position < segment.end:
                    for frame in reader.read(position, _READ_BYTES):
                        for kind, data in frame.elements(allow_pickle=False):
                            if kind != _NOTHING:
                                yield kind, data.data
                        position = frame.end

    def prepare(self) -> None:
        """Make its folder, and clear that of what a killed writer has left."""
        make_folder(self.path)
        for name in set(os.listdir(self.path)).difference(segment.name for segment in self._segments):
            self._folder.remove(name)
        self._begin_segment()

    def add(self, kind: int, data: Buffer) -> None:
        self._add_entry(codec.encode_parts([[kind, np.frombuffer(data, np.uint8)]]))

    def commit(self, progress: Progress) -> None:
        self.add(_NOTHING, b"")
        assert self._writer is not None
        metadata = record.encode(progress)
        segment = self._writer.commit(metadata, durable=True)
        if self._replaced is not None:
            self._folder.remove(self._replaced.name)
        entries = self._entries
        if entries is None or self._writer.bytes >= max(_SMALL_BYTES, _SMALL_STATES * len(metadata)):
            self._segments.append(segment)
            self._begin_segment()
            return
        self._begin_segment()
        self._replaced = segment
        for parts in entries:
            self._add_entry(parts)

    def close(self) -> None:
        """Drop what has not been committed."""
        if self._writer is not None:
            self._writer.discard()
            self._writer = None

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.path, ignore_errors=True)

    def _begin_segment(self) -> None:
        last = self._segments[-1] if self._segments else None
        self._writer = SegmentWriter(self.path, last.end if last else 0, last.id if last else ROOT)
        self._replaced = None
        self._entries = []

    def _add_entry(self, parts: list[Buffer]) -> None:
        writer = self._writer
        assert writer is not None
        writer.add(parts, 1, may_change=False)
        if self._entries is not None:
            self._entries.append(parts)
        if writer.write_is_due:
            self._entries = None
            writer.write(writer.take())

    @contextlib.contextmanager
    def _reading(self, segment: Segment) -> Iterator[SegmentReader]:
        try:
            with contextlib.closing(SegmentReader(self.path, segment)) as reader:
                yield reader
        except (FrameError, codec.DecodeError, TypeError, ValueError, AttributeError) as error:
            raise self._stored.damaged(error) from None
