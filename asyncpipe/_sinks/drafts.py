"""A file that is not yet whole. It is only ever built from its start, so a kill may leave it in any condition."""

import concurrent.futures
import contextlib
from collections import deque
from pathlib import Path

from asyncpipe._sinks.formats.base import Block, FileWriter, OutputFormat
from asyncpipe._util.threads import SerialThread

_MAX_QUEUED_BYTES = 32 << 20


class Draft:
    """A local file that a thread of its own compresses and writes, while the job's thread encodes the next blocks.

    The methods block, and belong to the job's thread. An error in writing comes from a later call.
    """

    def __init__(self, path: Path, format: OutputFormat) -> None:
        self.path = path
        self._format = format
        self._thread: SerialThread | None = SerialThread()  # It ends once the draft is dropped.
        self._writer: FileWriter | None = None
        self._queued: deque[tuple[concurrent.futures.Future[None], int]] = deque()
        self._queued_bytes = 0

    def add(self, block: Block) -> None:
        assert self._thread is not None
        self._queued.append((self._thread.submit(self._add, block), block.size))
        self._queued_bytes += block.size
        while self._queued and (self._queued_bytes > _MAX_QUEUED_BYTES or self._queued[0][0].done()):
            self._wait_for_oldest()

    def finish(self) -> int:
        """Make it whole, and return its size."""
        while self._queued:
            self._wait_for_oldest()
        assert self._writer is not None
        self._writer.finish()
        return self.path.stat().st_size

    def drop(self) -> None:
        self._thread = None
        concurrent.futures.wait([future for future, _ in self._queued])
        self._queued.clear()
        with contextlib.suppress(OSError):
            if self._writer is not None:
                self._writer.close()
        with contextlib.suppress(OSError):
            self.path.unlink()

    def _add(self, block: Block) -> None:
        if self._thread is not None:
            self._writer = self._writer or self._format.open(self.path)
            self._writer.add(block)

    def _wait_for_oldest(self) -> None:
        future, size = self._queued.popleft()
        self._queued_bytes -= size
        future.result()
