"""A file that is not yet whole. It is only ever built from its start, so a kill may leave it in any condition."""

import concurrent.futures
import contextlib
import os
from collections import deque
from pathlib import Path

from asyncpipe._sinks.formats.base import Block, FileWriter, OutputFormat
from asyncpipe._util import threads
from asyncpipe._util.threads import SerialThread

_MAX_QUEUED_BYTES = 32 << 20
_SYNC_BYTES = 16 << 20


class Draft:
    """A local file that a thread of its own compresses and writes, while the job's thread encodes the next blocks.

    The methods block, and belong to the job's thread. An error in writing comes from a later call.
    """

    def __init__(self, path: Path, format: OutputFormat, *, syncs: bool) -> None:
        """If it `syncs`, a third thread flushes it to the disk as it grows, which leaves little for the end."""
        self._syncs = syncs
        self._syncing: concurrent.futures.Future[None] | None = None
        self._unsynced_bytes = 0
        self.path = path
        self._format = format
        self._thread: SerialThread | None = SerialThread()  # It ends once the draft is finished or dropped.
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
        self._thread = None
        self._writer.finish()
        self._wait_for_sync()
        return self.path.stat().st_size

    def drop(self) -> None:
        self._thread = None
        concurrent.futures.wait([future for future, _ in self._queued])
        self._queued.clear()
        with contextlib.suppress(OSError):
            self._wait_for_sync()
        with contextlib.suppress(OSError):
            if self._writer is not None:
                self._writer.close()
        with contextlib.suppress(OSError):
            self.path.unlink()

    def _add(self, block: Block) -> None:
        if self._thread is not None:
            self._writer = self._writer or self._format.open(self.path)
            self._writer.add(block)
            self._unsynced_bytes += block.size
            if self._syncs and self._unsynced_bytes > _SYNC_BYTES and (self._syncing is None or self._syncing.done()):
                self._unsynced_bytes = 0
                self._wait_for_sync()
                self._syncing = threads.submit(self._sync)

    def _sync(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb+") as file:  # A writer may make it late.
            os.fsync(file.fileno())

    def _wait_for_sync(self) -> None:
        if self._syncing is not None:
            self._syncing.result()

    def _wait_for_oldest(self) -> None:
        future, size = self._queued.popleft()
        self._queued_bytes -= size
        future.result()
