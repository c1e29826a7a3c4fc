"""One stretch of shared memory, handed out in blocks. Blocks are reused, because fresh pages are slow."""

import bisect
import math
import mmap
import os
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np

from asyncpipe._executors.process.worker.memory import Shared, Span
from asyncpipe._util.machine import available_memory

_LARGEST = 4 << 30
_SPARE_BYTES = 256 << 20  # of free blocks that are kept although other sizes are in demand
_STALE = 1.0  # seconds unused, after which the free blocks beyond that are given up even if their size is in demand
_PAUSE = 0.1  # a longer time between two leases counts as this much, so that the next pass finds its blocks


@dataclass(eq=False)
class Block:
    offset: int
    size: int
    committed: int = 0
    freed_at: float = 0.0
    forked: bool = False  # a forked process may hold an array over it, so it is never used again
    private: bool = False  # writes to it stay in this process
    lease: "weakref.ref[Lease] | None" = None


@dataclass(eq=False)
class Lease:
    """The block is in use for as long as `data`, or any view of it, is alive; by workers, only while the lease is."""

    block: Block
    data: Any


class Arena:
    """Hands out blocks on any thread. After a fork, parent and child each have arrays of their own."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = Shared(size)
        self._lock = threading.Lock()
        self._gaps: list[Span] = [(0, size)]
        self._spare: dict[int, list[Block]] = {}  # by size
        self._leased: dict[Block, weakref.ref[Any]] = {}
        self._leased_bytes = 0
        self._age = self._leased_at = 0.0
        self._returned: deque[Block] = deque()  # an array may be freed on any thread, even one that holds the lock
        self._closed = False
        _arenas.add(self)

    @classmethod
    def create(cls) -> "Arena | None":
        size = min(available_memory() // 4, _LARGEST)
        try:
            return cls(size - size % mmap.ALLOCATIONGRANULARITY)
        except (OSError, ValueError, OverflowError):
            return None

    @property
    def crowded(self) -> bool:
        """Whether so much is being kept that results should be copied out, to leave room for moving the next ones."""
        return self._leased_bytes > self.size // 2

    def lease(self, size: int) -> Lease | None:
        """A block of at least `size` bytes, if there is room. Commit it before use."""
        step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 3, 0))  # few sizes, so that blocks fit again
        size += -size % step
        with self._lock:
            then, self._leased_at = self._leased_at, monotonic()
            self._age += min(self._leased_at - then, _PAUSE)
            self._take_back()
            spare = self._spare.get(size)
            block = spare.pop() if spare else self._carve(size)
            if block is None:
                return None
            # Or a burst would set how much is kept for as long as any pass runs.
            if spare and spare[0].freed_at < (stale := self._age - _STALE):
                self._trim(max(_SPARE_BYTES, 2 * size), stale)
            data = np.ndarray(size, np.uint8, self.memory.map, block.offset)
            self._leased[block] = weakref.ref(data, lambda _: self._give_back(block))
            self._leased_bytes += size
        lease = Lease(block, data)
        block.lease = weakref.ref(lease)
        return lease

    def commit(self, block: Block, size: int) -> bool:
        """Whether the first `size` bytes of `block` can be touched without a bus error."""
        if size > block.committed:
            try:
                self.memory.commit(block.offset + block.committed, size - block.committed)
            except OSError:
                return False
            block.committed = size
        return True

    def _before_fork(self) -> None:
        held = self._held()
        for block in held:
            block.forked = True
        if self._lock.acquire(timeout=1):  # or `close` might take the descriptor away in the middle
            self._make_private([block for block in held if block.lease is not None and block.lease() is None])
            self._lock.release()

    def _held(self) -> list[Block]:
        return [block for block, data in self._leased.copy().items() if data() is not None]

    def _make_private(self, blocks: list[Block]) -> None:
        for block in blocks:
            block.private = block.private or self.memory.make_private(block.offset, block.size)

    def close(self) -> None:
        """Free all but the blocks still in use, which are freed as their arrays go."""
        with self._lock:
            self._closed = True
            self._take_back()
            self._trim(0)
            self._make_private(self._held())  # a later fork could not, without the descriptor
            self.memory.close_descriptor()

    def _give_back(self, block: Block) -> None:
        if not self._closed:
            self._returned.append(block)
            return
        self._leased.pop(block, None)
        if not block.forked:
            self.memory.discard(block.offset, block.size)

    def _take_back(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            del self._leased[block]
            if not block.forked:
                self._leased_bytes -= block.size
                block.freed_at = self._age
                self._spare.setdefault(block.size, []).append(block)

    def _carve(self, size: int) -> Block | None:
        for kept in (_SPARE_BYTES, 0):
            self._trim(kept)
            for position, (offset, room) in enumerate(self._gaps):
                if room >= size:
                    self._gaps[position : position + 1] = [(offset + size, room - size)] if room > size else []
                    return Block(offset, size)
        return None

    def _trim(self, kept: int, freed_before: float = math.inf) -> None:
        excess = sum(size * len(blocks) for size, blocks in self._spare.items()) - kept
        for blocks in self._spare.values():
            while blocks and excess > 0 and blocks[0].freed_at < freed_before:
                block = blocks.pop(0)
                excess -= block.size
                self.memory.discard(block.offset, block.size)
                self._open_gap(block.offset, block.size)

    def _open_gap(self, offset: int, size: int) -> None:
        gaps = self._gaps
        position = bisect.bisect(gaps, (offset, size))
        if position < len(gaps) and gaps[position][0] == offset + size:
            size += gaps.pop(position)[1]
        if position and sum(gaps[position - 1]) == offset:
            position -= 1
            offset, before = gaps.pop(position)
            size += before
        gaps.insert(position, (offset, size))


_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()


def _before_fork() -> None:
    for arena in list(_arenas):
        arena._before_fork()


def _in_the_child() -> None:
    for arena in list(_arenas):
        arena._make_private(arena._held())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_the_child)
