"""Sets shared memory aside for each call's result, going by the arrays in earlier results."""

from typing import Any, NamedTuple

from asyncpipe.executors import rows
from asyncpipe.executors.board import Board
from asyncpipe.executors.processes.arena import Arena, Lease
from asyncpipe.executors.processes.worker.arrays import padded
from asyncpipe.executors.processes.worker.memory import Span


class _Batch:
    """A block for each large array of a result, in which that array is one row."""

    def __init__(self, sizes: list[int], leases: list[Lease]) -> None:
        self.sizes, self.leases = sizes, leases
        self.taken: set[int] = set()  # a row is written by one call only, even if its index comes again
        self.filled = 0


class Room(NamedTuple):
    regions: list[Span]
    leases: list[Lease]  # one for each region
    call: int  # its index
    batch: _Batch | None


class Rooms:
    """A result that finds no room, or too little, travels through the socket instead."""

    def __init__(self, board: Board, arena: Arena) -> None:
        self._board, self._arena = board, arena
        self._sizes: list[int] = []  # of the large arrays in the last result
        self._batches: dict[int, _Batch] = {}
        self.expected = 0  # bytes that have been enough for recent results

    def learn(self, sizes: list[int]) -> None:
        if sizes != self._sizes or not sizes:
            self._sizes = sizes
            self.expected = max(sum(map(padded, sizes)), self.expected * 15 // 16)

    def reserve(self, index: int) -> Room | None:
        if self._board.rows is not None and self._sizes and (room := self._row(index, *self._board.rows)):
            return room
        lease = self._arena.lease(self.expected)
        if lease is None or not self._arena.commit(lease.block, lease.block.size):
            return None
        return Room([(lease.block.offset, lease.block.size)], [lease], index, None)

    def release(self, room: Room) -> None:
        """The call has not used it, and never will."""
        if room.batch is not None:
            room.batch.taken.discard(room.call)

    def buffers(self, room: Room, spans: list[Span]) -> list[Any]:
        """The data of a result's arrays. It stays where it is, unless that would tie up too much."""
        found = []
        for offset, size in spans:
            for block, data in room.leases:
                if 0 <= (start := offset - block.offset) < block.size:
                    found.append(data[start : start + size])
        if (batch := room.batch) is not None:
            batch.filled += 1
            assert self._board.rows is not None
            size, phase = self._board.rows
            if batch.filled == size:
                self._batches.pop((room.call + phase) // size, None)
        wasteful = batch is None and 4 * sum(map(len, found)) < room.regions[0][1]
        return [data.copy() for data in found] if wasteful or self._arena.crowded else found

    def close(self) -> None:
        self._batches.clear()

    def _row(self, index: int, size: int, phase: int) -> Room | None:
        number, row = divmod(index + phase, size)
        batch = self._batches.get(number) or self._begin(number, size)
        if batch is None or index in batch.taken or batch.sizes != self._sizes:
            return None
        regions = []
        for length, (block, _) in zip(batch.sizes, batch.leases, strict=True):
            if not self._arena.commit(block, (row + 1) * length):
                return None
            regions.append((block.offset + row * length, length))
        batch.taken.add(index)
        return Room(regions, batch.leases, index, batch)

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
        batch = self._batches[number] = _Batch(self._sizes, leases)
        return batch
