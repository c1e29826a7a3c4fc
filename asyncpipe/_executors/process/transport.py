"""Packs the calls that go to worker processes, and unpacks their results."""

import mmap
from typing import Any

from asyncpipe._executors.chunker import Call, Chunker
from asyncpipe._executors.process.arena import Arena, Lease
from asyncpipe._executors.process.child import Child
from asyncpipe._executors.process.result_buffers import Rooms
from asyncpipe._executors.process.results import decode_outcome, unsendable
from asyncpipe._executors.process.worker.arrays import LARGE
from asyncpipe._executors.process.worker.outcomes import ARRAY, UNREAD, VALUE
from asyncpipe._executors.process.worker.pickling import WorkerPickler
from asyncpipe._executors.work_queue import WorkQueue


class Transport:
    def __init__(self, board: WorkQueue, backlog: Chunker) -> None:
        self._board, self._backlog = board, backlog
        self._packer = WorkerPickler()
        self._arena: Arena | None = None
        self._rooms: Rooms | None = None
        self._leases: list[Lease] = []

    def send(self, child: Child, calls: list[Call]) -> None:
        board, packer = self._board, self._packer
        if child.arena is not self._arena:  # the first worker, or the first since all of them died
            self._arena, self._rooms = child.arena, Rooms(board, child.arena) if child.arena else None
        try:
            data = packer.pack([argument for _, argument in calls], self._place)
        except Exception as error:
            if len(calls) > 1:
                self._backlog.put_back(calls, suspect=True)
            else:
                self._backlog.post(calls[0][0], unsendable(board.name, calls[0][1], error))
            return
        finally:
            leases, self._leases = self._leases, []
        self._backlog.argument_bytes = (len(data) + sum(size for _, size in packer.spans)) // len(calls)
        rooms = self._rooms
        reserved = rooms.reserve([index for index, _ in calls]) if rooms and rooms.expected >= LARGE else []
        child.assign(calls, data, packer.spans, leases, reserved, board.batch_layout is not None)

    def receive(self, child: Child, outcomes: list[Any], seconds: float, cpu_seconds: float) -> None:
        board, backlog, first = self._board, self._backlog, child.oldest
        calls = child.answered(len(outcomes))
        backlog.learn(len(calls), seconds, cpu_seconds)
        if backlog.suspects:
            backlog.suspects.difference_update(index for index, _ in calls)
        if not child.rooms and tuple not in map(type, outcomes):
            board.done.extend(zip([index for index, _ in calls], outcomes, strict=True))
        else:
            self._unpack(child, first, calls, outcomes)
        board.notify()

    def take_back(self, child: Child, after: int) -> list[Call]:
        calls, rooms = child.give_up(after)
        if self._rooms is not None:
            for room in rooms:
                self._rooms.release(room)
        return calls

    def close(self) -> None:
        self._arena = self._rooms = None

    def _unpack(self, child: Child, first: int, calls: list[Call], outcomes: list[Any]) -> None:
        board, rooms, unread = self._board, self._rooms, []
        for number, (call, outcome) in enumerate(zip(calls, outcomes, strict=True), first):
            tag = outcome[0] if type(outcome) is tuple else None
            room, buffers = child.rooms.pop(number, None), []
            if rooms is not None:
                returned = tag in (ARRAY, VALUE)
                if returned and (outcome[3] or rooms.expected):
                    rooms.learn(outcome[3])
                if room and returned:
                    buffers = rooms.buffers(room, outcome[2])
                elif room:
                    rooms.release(room)
            if tag == UNREAD:
                unread.append(call)
            else:
                board.done.append((call[0], decode_outcome(board.name, outcome, buffers)))
        if unread:
            self._backlog.put_back(unread, suspect=True)

    def _place(self, size: int) -> tuple[mmap.mmap, int] | None:
        arena = self._arena
        if arena is None or (lease := arena.lease(size)) is None or not arena.commit(lease.block, size):
            return None
        self._leases.append(lease)
        return arena.memory.map, lease.block.offset
