"""Makes the calls of a chunk, in such a way that the parent can take back those that have not started."""

import mmap
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from asyncpipe._executors.process.worker import arrays, outcomes
from asyncpipe._executors.process.worker.channel import RECALLED, RESULTS, Channel
from asyncpipe._executors.process.worker.memory import RUNNING, SINCE, Span
from asyncpipe._executors.process.worker.pickling import WorkerPickler

_FLUSH_BYTES = 1 << 20


class Caller:
    """`run` is for the main thread and `recall` for the watching one."""

    def __init__(self, channel: Channel, status: mmap.mmap, arena: mmap.mmap | None) -> None:
        self._channel = channel
        self._status = memoryview(status).cast("d")
        self._arena = arena
        self._lock = threading.Lock()  # over what follows, and sending
        self._outcomes: list[Any] = []
        self._seconds = 0.0
        self._cpu_mark = 0.0
        self._started = 0  # the last call that did
        self._recalled = 0  # no call up to this one may start,
        self._spared = 0  # but for this one

    def send(self, *message: Any) -> None:
        with self._lock:
            self._channel.send(*message)

    def recall(self, spared: int, last: int) -> None:
        with self._lock:
            self._recalled, self._spared = last, spared
            self._flush()
            self._channel.send(RECALLED, max(spared, self._started))

    def run(
        self,
        fn: Callable[[Any], Any],
        packer: WorkerPickler,
        first: int,
        count: int,
        data: bytes,
        spans: list[Span],
        regions: list[list[Span]] | None,
    ) -> None:
        status, lock, clock, atoms = self._status, self._lock, time.monotonic, outcomes.ATOMS
        with lock:
            if first <= self._recalled and first != self._spared:
                return
            self._started = first
            self._cpu_mark = time.process_time()
            status[SINCE] = mark = clock()
            status[RUNNING] = -first
        arguments, refusal = self._load(count, data, spans)
        arguments.reverse()
        status[SINCE] = clock()
        status[RUNNING] = number = first
        held = 0
        while True:
            if refusal is not None:
                outcome = refusal
            else:
                try:
                    outcome = fn(arguments.pop())
                except BaseException as error:
                    outcome = outcomes.encode_error(packer, error)
                else:
                    if type(outcome) not in atoms:
                        room = regions and regions[number - first]
                        place = arrays.within(self._arena, room) if room and self._arena is not None else None
                        outcome = outcomes.encode_result(packer, outcome, place)
                        held += len(outcome[1])
                    elif type(outcome) is bytes or type(outcome) is str:
                        held += len(outcome)
            number += 1
            with lock:
                self._outcomes.append(outcome)
                now = clock()
                self._seconds += now - mark
                mark = now
                over = number == first + count or number <= self._recalled
                if over or held > _FLUSH_BYTES:
                    status[RUNNING] = held = 0
                    self._flush()
                    if over:
                        return
                    mark = now = clock()
                status[SINCE] = now
                status[RUNNING] = self._started = number

    def _load(self, count: int, data: bytes, spans: list[Span]) -> tuple[list[Any], Any]:
        """The arguments, or else the outcome of every call."""
        try:
            # Copies, because the function may keep its argument and the parent reuses the memory.
            whole = memoryview(self._arena if self._arena is not None else b"")
            return pickle.loads(data, buffers=[bytearray(whole[start : start + size]) for start, size in spans]), None
        except BaseException as error:
            return [], outcomes.unreadable(error) if count == 1 else (outcomes.UNREAD,)

    def _flush(self) -> None:
        if self._outcomes:
            cpu = time.process_time()
            self._channel.send(RESULTS, self._outcomes, self._seconds, cpu - self._cpu_mark)
            self._outcomes, self._seconds, self._cpu_mark = [], 0.0, cpu
