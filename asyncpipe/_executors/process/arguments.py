"""Pickles the arguments of a chunk: quickly on the loop if they are small, and else in short steps on a thread."""

import math
import mmap
import pickle
from typing import Any, NamedTuple

from asyncpipe._executors.process.shared_memory import Arena, Lease
from asyncpipe._executors.process.worker.ipc import STEP_BYTES, Span
from asyncpipe._executors.process.worker.pickling import WorkerPickler


class TooLarge(BaseException):
    """The arguments pass the pickler's bound. It is no `Exception`, since those mean that pickling is impossible."""


class PickledArguments(NamedTuple):
    """A chunk's arguments, ready to be sent. Immutable."""

    parts: list[bytes | memoryview]  # of the pickle
    spans: list[Span]  # of the arrays in shared memory
    leases: list[Lease]  # which keep that memory
    size: int  # in bytes, of both


class _Destination:
    """Where one pickler's output goes: a file that keeps what is written without copying it, and an `Allocator`.

    Either raises `TooLarge` before the two together take more than `max_bytes`.
    """

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self.arena: Arena | None = None
        self.reset()

    def reset(self) -> None:
        self.parts: list[bytes | memoryview] = []
        self.leases: list[Lease] = []
        self.size = 0

    def write(self, data: Any) -> None:
        part = data if type(data) is bytes else pickle.PickleBuffer(data).raw()
        self._check_room(len(part))
        self.size += len(part)
        self.parts.append(part)

    def allocate(self, size: int) -> tuple[mmap.mmap, int] | None:
        self._check_room(size)
        arena = self.arena
        if arena is None or (lease := arena.lease(size)) is None or not arena.commit(lease.block, size):
            return None
        self.size += size
        self.leases.append(lease)
        return arena.memory.map, lease.block.offset

    def _check_room(self, size: int) -> None:
        if self.size + size > self._max_bytes:
            raise TooLarge


class ArgumentPickler(WorkerPickler):
    """Pickles arguments without copying their long buffers. Reusable, by one thread at a time."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        super().__init__()
        self._destination = _Destination(max_bytes)
        self._write_to(self._destination)

    def pack(self, arguments: list[Any], arena: Arena | None) -> PickledArguments:
        """Raises `TooLarge` as soon as it finds that they pass `max_bytes`."""
        destination = self._destination
        destination.arena = arena
        try:
            self.dumps(arguments, destination.allocate)
            return PickledArguments(destination.parts, self.shared_spans, destination.leases, destination.size)
        finally:
            destination.arena = None
            destination.reset()

    def dump(self, value: Any) -> None:
        self._destination.reset()  # `dumps` may make a second attempt
        super().dump(value)


class LargeArgumentPickler(ArgumentPickler):
    """An `ArgumentPickler` that never holds the GIL for long, at the price of one call for each object."""

    def persistent_id(self, obj: Any) -> list[str] | None:
        """A long string would be copied in one step, so it goes as a list of pieces, which the worker joins."""
        if type(obj) is str and len(obj) > STEP_BYTES:
            return [obj[start : start + STEP_BYTES] for start in range(0, len(obj), STEP_BYTES)]
        return None
