"""Sets shared memory aside for each call's result, going by the arrays in earlier results."""

from typing import Any, NamedTuple

from asyncpipe._elements import shared_rows as rows
from asyncpipe._executors.process.arena import Arena, Lease
from asyncpipe._executors.process.worker.arrays import padded
from asyncpipe._executors.process.worker.memory import Span
from asyncpipe._executors.work_queue import WorkQueue


class _Batch:
    """A block for each large array of a result, in which that array is one row."""

    def __init__(self, number: int, sizes: list[int], leases: list[Lease]) -> None:
        self.number, self.sizes, self.leases = number, sizes, leases
        self.first_row = [(lease.block.offset, size) for lease, size in zip(leases, sizes, strict=True)]
        self.taken: set[int] = set()  # a row is written by one call only, even if its index comes again
        self.filled = self.committed = 0  # rows


class Room(NamedTuple):
    regions: list[Span]
    leases: list[Lease]  # one for each region
    call: int  # its index
    batch: _Batch | None


class Rooms:
    """A result that finds no room, or too little, travels through the socket instead."""

    def __init__(self, board: WorkQueue, arena: Arena) -> None:
        self._board, self._arena = board, arena
        self._sizes: list[int] = []  # of the large arrays in the last result
        self._batches: dict[int, _Batch] = {}
        self.expected = 0  # bytes that have been enough for recent results

    def learn(self, sizes: list[int]) -> None:
        if sizes != self._sizes or not sizes:
            self._sizes = sizes
            self.expected = max(sum(map(padded, sizes)), self.expected * 15 // 16)

    def reserve(self, indices: list[int]) -> list[Room | None]:
        if self._board.batch_layout is None or not self._sizes:
            return [self._apart(index) for index in indices]
        size, phase = self._board.batch_layout
        rooms: list[Room | None] = []
        batch = None
        for index in indices:
            number, row = divmod(index + phase, size)
            if batch is None or batch.number != number:
                batch = self._batch(number, size)
            if batch is None or index in batch.taken or (row >= batch.committed and not self._commit(batch, row + 1)):
                rooms.append(self._apart(index))
                continue
            batch.taken.add(index)
            regions = [(offset + row * length, length) for offset, length in batch.first_row]
            rooms.append(Room(regions, batch.leases, index, batch))
        return rooms

    def release(self, room: Room) -> None:
        """The call has not used it, and never will."""
        if room.batch is not None:
            room.batch.taken.discard(room.call)

    def buffers(self, room: Room, spans: list[Span]) -> list[Any]:
        """The data of a result's arrays. It stays where it is, unless that would tie up too much."""
        found = []
        for offset, size in spans:
            for lease in room.leases:
                if 0 <= (start := offset - lease.block.offset) < lease.block.size:
                    found.append(lease.data[start : start + size])
        if (batch := room.batch) is None:
            if 4 * sum(map(len, found)) < room.regions[0][1]:
                return [data.copy() for data in found]
        else:
            batch.filled += 1
            assert self._board.batch_layout is not None
            if batch.filled == self._board.batch_layout[0]:
                self._batches.pop(batch.number, None)
        return [data.copy() for data in found] if self._arena.crowded else found

    def _apart(self, index: int) -> Room | None:
        lease = self._arena.lease(self.expected)
        if lease is None or not self._arena.commit(lease.block, lease.block.size):
            return None
        return Room([(lease.block.offset, lease.block.size)], [lease], index, None)

    def _batch(self, number: int, size: int) -> _Batch | None:
        batch = self._batches.get(number) or self._begin(number, size)
        return batch if batch is not None and batch.sizes == self._sizes else None

    def _commit(self, batch: _Batch, count: int) -> bool:
        blocks = [(lease.block, length) for lease, length in zip(batch.leases, batch.sizes, strict=True)]
        if not all(self._arena.commit(block, count * length) for block, length in blocks):
            return False
        batch.committed = min(block.committed // length for block, length in blocks)
        return True

    def _begin(self, number: int, size: int) -> _Batch | None:
        # Batches that failures or skipping have left unfinished.
        for old in [old for old in self._batches if abs(number - old) > self._board.window // size + 1]:
            del self._batches[old]
        if self._arena.crowded or size * sum(self._sizes) > self._arena.size // 4:
            return None
        leases = [lease for length in self._sizes if (lease := self._arena.lease(size * length))]
        if len(leases) < len(self._sizes):
            return None
        for lease in leases:
            rows.offer(lease.data)
        batch = self._batches[number] = _Batch(number, self._sizes, leases)
        return batch
