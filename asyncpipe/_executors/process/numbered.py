"""Worker processes that each have a number, and a copy of the function that is theirs alone."""

import math
import threading
from dataclasses import dataclass
from functools import partial

from asyncpipe._engine.limits import Limit
from asyncpipe._executors.process.function_payload import FunctionPayload, pickle_function
from asyncpipe._executors.process.pool import ProcessPool
from asyncpipe._executors.process.sharing import Needs
from asyncpipe._executors.work_queue import WorkersFactory, WorkQueue

_CALLS_IN_HAND = 2  # for a worker that takes calls as it gets free: one that runs, and one that waits


@dataclass(frozen=True)
class Numbered(WorkersFactory):
    """The immutable executor that starts `NumberedWorkers`."""

    count: int
    in_turn: bool = True  # whether call `index` goes to worker `index % count`, or else to the first that is free
    exclusive: bool = False  # whether no other stage may borrow a worker during the pass
    keeps_copies: bool = True  # whether a worker may go on with the copy that it had in an earlier pass

    def start(self, queue: WorkQueue, cpu_budget: float | None) -> "NumberedWorkers":
        return NumberedWorkers(queue, self, cpu_budget)


class NumberedWorkers:
    """`Workers` whose function is called with the pair of a worker's number and the call's argument.

    Each number has a `ProcessPool` of one process, which makes its calls in order. A process that dies is replaced by
    one with a fresh copy of the function. It is used on the queue's loop, except that `_payload` runs on threads.
    """

    kind = "process"

    def __init__(self, queue: WorkQueue, plan: Numbered, cpu_budget: float | None) -> None:
        self._queue = queue
        self._plan = plan
        self._lock = threading.Lock()  # guards `_pickled`
        self._pickled: FunctionPayload | None = None
        self._is_retired = False
        self._in_hand = [0] * plan.count
        self._queues = [
            WorkQueue(queue.name, queue.fn, Limit(1), queue.timeout, queue.owner, self._collect)
            for _ in range(plan.count)
        ]
        needs = Needs(cpu_budget, exclusive=plan.exclusive, stage_workers=plan.count)
        self._pools = [
            ProcessPool(own, needs, make_payload=partial(self._payload, number))
            for number, own in enumerate(self._queues)
        ]

    @property
    def lookahead(self) -> float:
        return self._pools[0].lookahead if self._pools else 0.0

    def wake(self) -> None:
        queue = self._queue
        while queue.todo and not self._is_retired and (number := self._choose(queue.todo[0][0])) is not None:
            index, argument = queue.todo.popleft()
            self._queues[number].todo.append((index, (number, argument)))
            self._in_hand[number] += 1
        for own, pool in zip(self._queues, self._pools, strict=True):
            own.window_size = math.ceil(queue.window_size / self._plan.count)
            own.input_ended = queue.input_ended
            if own.todo:
                pool.wake()

    def retire(self) -> None:
        self._is_retired = True

    def close(self) -> None:
        pools = self._pools
        self._is_retired = True
        self._pools = []  # they refer back to this object
        self._queues = []
        for pool in pools:
            pool.close()

    def _choose(self, index: int) -> int | None:
        """The worker for that call, or None if it must wait."""
        if self._plan.in_turn:
            return index % self._plan.count
        fewest = min(self._in_hand)
        return self._in_hand.index(fewest) if fewest < _CALLS_IN_HAND else None

    def _collect(self) -> None:
        queue = self._queue
        for number, own in enumerate(self._queues):
            queue.call_count += own.call_count
            queue.call_time += own.call_time
            queue.cpu_time += own.cpu_time
            own.call_count, own.call_time, own.cpu_time = 0, 0.0, 0.0
            self._in_hand[number] -= len(own.done)
            queue.done.extend(own.done)
            own.done.clear()
            if own.fatal_error is not None:
                queue.fatal_error, own.fatal_error = own.fatal_error, None
        if self._pools:
            queue.notify_now()
            self.wake()

    def _payload(self, number: int) -> FunctionPayload:
        """The function is pickled once. A key for each number keeps the copies apart, and finds them again."""
        with self._lock:
            if self._pickled is None:
                self._pickled = pickle_function(self._queue.name, self._queue.fn, same_machine=True)
            key, data, _ = self._pickled
        return FunctionPayload(key + number.to_bytes(4), data, is_kept=self._plan.keeps_copies)
