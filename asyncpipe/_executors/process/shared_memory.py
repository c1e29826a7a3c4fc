"""Shared memory for large arrays: the `Arena` that allocates it, and the buffers set aside in it for results.

Only the parent allocates. A worker reads and writes the spans that a CHUNK message names.
"""

import bisect
import math
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from asyncpipe._elements import collate
from asyncpipe._executors.process.worker.ipc import SharedMemory, Span
from asyncpipe._executors.process.worker.pickling import aligned_size
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe._util import threads
from asyncpipe._util.machine import available_memory

BRIEF_COPY_BYTES = 8 << 20  # the most that the loop itself copies, commits or discards, which takes a few milliseconds

_MAX_ARENA_BYTES = 4 << 30
_SPARE_BYTES = 256 << 20  # of free blocks, which are kept for reuse whatever sizes are in demand
_STALE_SECONDS = 1.0  # free blocks beyond those are discarded after this long unused, even if their size is in demand
_MAX_AGE_STEP_SECONDS = 0.1  # a longer pause between leases counts as this much, so blocks survive between passes
_FORK_LOCK_SECONDS = 1.0  # a fork waits no longer for an arena's lock, which the forking thread itself may hold


@dataclass(eq=False)
class Block:
    """A page-aligned part of an arena. Only the arena writes its fields."""

    offset: int
    size: int
    committed: int = 0  # how many bytes, from the start, are backed by memory
    freed_at: float = 0.0  # the arena's age at the time
    forked: bool = False  # a forked process may hold an array over it, so it is never reused or discarded
    private: bool = False  # it has been made copy-on-write in this process
    lease: "weakref.ref[Lease] | None" = None


@dataclass(eq=False)
class Lease:
    """The right to use a block. Its fields never change, and it ends by being garbage-collected.

    The block stays allocated for as long as `data`, a byte array over it, or any view of that is alive. A worker may
    use the block only while the lease itself is alive.
    """

    block: Block
    data: Any


class Arena:
    """One region of shared memory, leased in blocks. It is thread-safe.

    Every byte is in a leased block, in a spare block or in a gap. A freed block becomes a spare and keeps its pages,
    because writing to fresh pages is slow. A spare that is discarded gives its pages back, on a thread if they are
    many, and only then becomes a gap.

    Arrays over the arena must act like ordinary ones when the user's program forks. So the blocks in use at a fork are
    never reused, and on Linux they are made copy-on-write in both processes.
    """

    def __init__(self, size: int, *, spare_bytes: int = _SPARE_BYTES, clock: Callable[[], float] = monotonic) -> None:
        self.size = size
        self.memory = SharedMemory(size)
        self._spare_bytes = spare_bytes
        self._clock = clock
        self._lock = threading.Lock()
        self._gaps: list[Span] = [(0, size)]  # in order, and never adjacent
        self._spares: dict[int, list[Block]] = {}  # by size; the longest unused is first
        self._leased: dict[Block, weakref.ref[Any]] = {}  # with a reference to the lease's `data`
        self._leased_bytes = 0
        # An array may be freed on any thread, even one that holds the lock. So its block is only queued here, and stays
        # in `_leased` until `_collect_freed` runs.
        self._freed: deque[Block] = deque()
        self._discarded: deque[Block] = deque()  # by a thread, and not yet made gaps
        self._age = 0.0  # seconds of use, not counting pauses
        self._last_lease_time = 0.0
        self._closed = False
        _arenas.add(self)

    @classmethod
    def create(cls) -> "Arena | None":
        """An arena of up to a quarter of the available memory, or None if the system cannot provide one."""
        size = min(available_memory() // 4, _MAX_ARENA_BYTES)
        try:
            return cls(size - size % mmap.ALLOCATIONGRANULARITY)
        except (OSError, ValueError, OverflowError):
            return None

    @property
    def is_crowded(self) -> bool:
        """Whether over half is leased. Results should then be copied out, to leave room for transferring the next."""
        return self._leased_bytes > self.size // 2

    def lease(self, size: int) -> Lease | None:
        """A block of at least `size` bytes, or None if there is no room. It must be committed before use."""
        # Sizes are rounded up to one of four steps between powers of two, so that spare blocks often fit.
        step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 3, 0))
        size += -size % step
        with self._lock:
            now = self._clock()
            self._age += min(now - self._last_lease_time, _MAX_AGE_STEP_SECONDS)
            self._last_lease_time = now
            self._collect_freed()
            spares = self._spares.get(size)
            block = spares.pop() if spares else self._allocate(size)
            if block is None:
                return None
            # Stale spares are discarded, or one burst would decide how much memory is held from then on.
            stale_before = self._age - _STALE_SECONDS
            if spares and spares[0].freed_at < stale_before:
                self._discard_spares(max(self._spare_bytes, 2 * size), stale_before)
            data = np.ndarray(size, np.uint8, self.memory.map, block.offset)
            self._leased[block] = weakref.ref(data, lambda _: self._on_freed(block))
            self._leased_bytes += size
        lease = Lease(block, data)
        block.lease = weakref.ref(lease)
        return lease

    def commit(self, block: Block, size: int) -> bool:
        """Back the first `size` bytes of `block` with memory. Returns False if there is none; do not touch it then."""
        if size > block.committed:
            try:
                self.memory.commit(block.offset + block.committed, size - block.committed)
            except OSError:
                return False
            block.committed = max(block.committed, size)  # another thread may have committed more meanwhile
        return True

    def close(self) -> None:
        """Free all but the blocks in use, which are freed later, as their arrays are."""
        with self._lock:
            self._closed = True
            self._collect_freed()
            self._discard_spares(0)
            self._make_private(self._blocks_in_use())  # a later fork could not do this, as it needs the descriptor
            self.memory.close_descriptor()

    def before_fork(self) -> None:
        in_use = self._blocks_in_use()
        for block in in_use:
            block.forked = True
        if self._lock.acquire(timeout=_FORK_LOCK_SECONDS):  # so that `close` cannot take the descriptor away meanwhile
            # A block whose lease is alive stays shared, since a worker may yet write to it.
            self._make_private([block for block in in_use if block.lease is not None and block.lease() is None])
            self._lock.release()

    def after_fork_in_child(self) -> None:
        self._make_private(self._blocks_in_use())

    def _blocks_in_use(self) -> list[Block]:
        return [block for block, data in self._leased.copy().items() if data() is not None]

    def _make_private(self, blocks: list[Block]) -> None:
        for block in blocks:
            if not block.private:  # mapping it a second time would drop the private writes made since the first
                block.private = self.memory.make_private(block.offset, block.size)

    def _on_freed(self, block: Block) -> None:
        """Called by the garbage collector, on any thread, so it must not take the lock."""
        if not self._closed:
            self._freed.append(block)
            return
        self._leased.pop(block, None)
        if not block.forked:
            self.memory.discard(block.offset, block.size)

    def _collect_freed(self) -> None:
        """Turn the freed blocks into spares, and the discarded ones into gaps."""
        while self._discarded:
            block = self._discarded.popleft()
            self._add_gap(block.offset, block.size)
        while self._freed:
            block = self._freed.popleft()
            del self._leased[block]
            if not block.forked:
                self._leased_bytes -= block.size
                block.freed_at = self._age
                self._spares.setdefault(block.size, []).append(block)

    def _allocate(self, size: int) -> Block | None:
        """Cut a new block from the first gap that is large enough, discarding all spares if that is what it takes."""
        for kept_bytes in (self._spare_bytes, 0):
            self._discard_spares(kept_bytes)
            self._collect_freed()
            for position, (offset, gap_size) in enumerate(self._gaps):
                if gap_size > size:
                    self._gaps[position] = (offset + size, gap_size - size)
                    return Block(offset, size)
                if gap_size == size:
                    del self._gaps[position]
                    return Block(offset, size)
        return None

    def _discard_spares(self, kept_bytes: int, freed_before: float = math.inf) -> None:
        """Discard spares that were freed before that age, until no more than `kept_bytes` remain."""
        excess = sum(size * len(blocks) for size, blocks in self._spares.items()) - kept_bytes
        chosen = []
        for blocks in self._spares.values():
            while blocks and excess > 0 and blocks[0].freed_at < freed_before:
                chosen.append(blocks.pop(0))
                excess -= chosen[-1].size
        if self._closed or sum(block.committed for block in chosen) <= BRIEF_COPY_BYTES:
            self._discard(chosen)
        else:
            threads.start(lambda: self._discard(chosen))

    def _discard(self, blocks: list[Block]) -> None:
        for block in blocks:
            self.memory.discard(block.offset, block.size)
            self._discarded.append(block)

    def _add_gap(self, offset: int, size: int) -> None:
        """Add a gap, merged with the gaps that it touches."""
        gaps = self._gaps
        position = bisect.bisect(gaps, (offset, size))
        if position < len(gaps):
            next_offset, next_size = gaps[position]
            if next_offset == offset + size:
                del gaps[position]
                size += next_size
        if position > 0:
            previous_offset, previous_size = gaps[position - 1]
            if previous_offset + previous_size == offset:
                gaps[position - 1] = (previous_offset, previous_size + size)
                return
        gaps.insert(position, (offset, size))


_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()  # a closed arena stays here while any array over it is alive


def _before_fork() -> None:
    for arena in list(_arenas):
        arena.before_fork()


def _after_fork_in_child() -> None:
    for arena in list(_arenas):
        arena.after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


class _Batch:
    """The memory of one future batch: a block for each large array in a result, with one row in it for each call.

    It is a record that `ResultBuffers` owns and updates.
    """

    def __init__(self, number: int, row_sizes: list[int], leases: list[Lease]) -> None:
        self.number = number
        self.row_sizes = row_sizes  # in bytes, for each block
        self.leases = leases
        self.first_row = [(lease.block.offset, size) for lease, size in zip(leases, row_sizes, strict=True)]
        # The indexes of the calls that have been given their row. A row is written only once, even if its call is
        # retried, because the first result may still be in use.
        self.assigned: set[int] = set()
        self.filled_rows = 0


class ResultBuffer(NamedTuple):
    """The shared memory into which a worker may write the large arrays of one call's result. Immutable."""

    regions: list[Span]
    leases: list[Lease]  # one for each region
    call_index: int
    batch: _Batch | None  # if the regions are rows of a batch

    @property
    def uncommitted_bytes(self) -> int:
        """Those of its blocks up to its own end. A worker may be given the buffer only once there are none."""
        return sum(
            max(0, offset + size - lease.block.offset - lease.block.committed)
            for (offset, size), lease in zip(self.regions, self.leases, strict=True)
        )

    def commit(self, arena: Arena) -> None:
        """Back it with memory, if there is enough. Any thread may do this."""
        for (offset, size), lease in zip(self.regions, self.leases, strict=True):
            arena.commit(lease.block, offset + size - lease.block.offset)


def outermost(buffers: Sequence[ResultBuffer | None]) -> Iterable[ResultBuffer]:
    """The last of the buffers in each block. Committing these commits all."""
    in_order = sorted(filter(None, buffers), key=attrgetter("call_index"))
    return {id(buffer.leases): buffer for buffer in in_order}.values()


class ResultBuffers:
    """Sets shared memory aside for the results of one queue, before the calls are sent. It runs on the queue's loop.

    It guesses that a result will have the same large arrays as the last one. A wrong guess costs only speed, since an
    array that does not fit its buffer comes through the socket.
    """

    def __init__(self, queue: WorkQueue, arena: Arena) -> None:
        self._queue = queue
        self._arena = arena
        self._last_sizes: list[int] = []  # of the large arrays in the last result
        self._batches: dict[int, _Batch] = {}  # those that are not yet filled, by number
        self.expected_bytes = 0  # enough for any of the recent results

    def record_sizes(self, sizes: list[int]) -> None:
        """Take note of the sizes of the large arrays in a result."""
        if sizes != self._last_sizes or not sizes:
            self._last_sizes = sizes
            # The estimate rises at once and falls slowly, so that it stays near the largest of varying results.
            self.expected_bytes = max(sum(map(aligned_size, sizes)), self.expected_bytes * 15 // 16)

    def reserve(self, indexes: list[int]) -> list[ResultBuffer | None]:
        """For each call, its row of a batch if possible, else a block of its own, else None. All need `commit`."""
        layout = self._queue.batch_layout
        if layout is None or not self._last_sizes:
            return [self._reserve_block(index) for index in indexes]
        batch_size, phase = layout
        buffers: list[ResultBuffer | None] = []
        batch = None
        for index in indexes:
            number, row = divmod(index + phase, batch_size)
            if batch is None or batch.number != number:
                batch = self._find_batch(number, batch_size)
            if batch is not None and index not in batch.assigned:
                batch.assigned.add(index)
                regions = [(offset + row * size, size) for offset, size in batch.first_row]
                buffers.append(ResultBuffer(regions, batch.leases, index, batch))
            else:
                buffers.append(self._reserve_block(index))
        return buffers

    def release(self, buffer: ResultBuffer) -> None:
        """Take back a buffer that holds no result and never will, so that another attempt can have its row."""
        if buffer.batch is not None:
            buffer.batch.assigned.discard(buffer.call_index)

    def read(self, buffer: ResultBuffer, spans: list[Span]) -> tuple[list[Any], bool]:
        """A byte array over each span that the worker has written, and whether to copy them, as they hold too much."""
        views = []
        for offset, size in spans:
            for lease in buffer.leases:
                start = offset - lease.block.offset
                if 0 <= start < lease.block.size:
                    views.append(lease.data[start : start + size])

        batch = buffer.batch
        if batch is None:
            _, block_size = buffer.regions[0]
            if 4 * sum(map(len, views)) < block_size:  # a view would hold a block that is over three quarters empty
                return views, True
        else:
            batch.filled_rows += 1
            assert self._queue.batch_layout is not None
            if batch.filled_rows == self._queue.batch_layout.size:
                self._batches.pop(batch.number, None)
        return views, self._arena.is_crowded

    def _reserve_block(self, index: int) -> ResultBuffer | None:
        lease = self._arena.lease(self.expected_bytes)
        if lease is None:
            return None
        return ResultBuffer([(lease.block.offset, lease.block.size)], [lease], index, None)

    def _find_batch(self, number: int, batch_size: int) -> _Batch | None:
        """The batch with this number, unless there is no room for it or the results have changed their sizes."""
        batch = self._batches.get(number) or self._new_batch(number, batch_size)
        return batch if batch is not None and batch.row_sizes == self._last_sizes else None

    def _new_batch(self, number: int, batch_size: int) -> _Batch | None:
        # Failures and skipping leave batches unfilled. One that lies outside the stage's window never will be filled.
        batches_in_window = self._queue.window_size // batch_size + 1
        for other in list(self._batches):
            if abs(number - other) > batches_in_window:
                del self._batches[other]

        arena = self._arena
        row_sizes = self._last_sizes
        if arena.is_crowded or batch_size * sum(row_sizes) > arena.size // 4:  # several batches must fit at once
            return None
        leases = [lease for size in row_sizes if (lease := arena.lease(batch_size * size))]
        if len(leases) < len(row_sizes):
            return None
        for lease in leases:
            collate.register_shared_block(lease.data)  # lets the batch stage see that these rows are stacked already
        batch = _Batch(number, row_sizes, leases)
        self._batches[number] = batch
        return batch
