"""The stages that ask a loader's worker processes for batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.limits import Limit
from asyncpipe._engine.node import Node, OneToOne
from asyncpipe._engine.port import PairWithPosition
from asyncpipe._engine.stage import Stage
from asyncpipe._executors.work_queue import Workers, WorkersFactory, WorkQueue
from asyncpipe._util.tasks import Wakeup
from asyncpipe.torch.worker import CopyState, Reply, Request, StreamCopy, StreamLost


class CopyStates(NamedTuple):
    """The immutable states of the workers' copies of a dataset, as of some batch."""

    by_worker: tuple[CopyState | None, ...] = ()  # None for one that has not given a batch.
    turn: int = 0  # The worker after the one that made that batch.
    origin: bytes = b""  # A digest of the state that the original had when the copies were made.

    def of(self, worker: int) -> CopyState | None:
        return self.by_worker[worker] if worker < len(self.by_worker) else None

    def after(self, reply: Reply) -> "CopyStates":
        states = [reply.state if worker == reply.worker else self.of(worker) for worker in range(reply.workers)]
        return CopyStates(tuple(states), (reply.worker + 1) % reply.workers, self.origin)

    def for_next_pass(self) -> "CopyStates":
        kept = [state._replace(is_within=False) if state and state.data else None for state in self.by_worker]
        return CopyStates(tuple(kept) if any(kept) else (), 0, self.origin)


NO_COPIES = CopyStates()


@dataclass(eq=False, repr=False)
class Requests(OneToOne):
    """The immutable node that turns the keys of each batch into a `Request`. No state records it."""

    kind = "loader_requests"
    excluded_from_state = True
    hidden = True

    seed: int
    workers: int
    states: CopyStates

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _RequestsStage(self, context, mark)


class _RequestsStage(PairWithPosition):
    """Gives each worker's first request the state to go on from. It runs on the loop."""

    def __init__(self, node: Requests, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._node = node
        self._begun: set[int] = set()

    def pair(self, positions: Sequence[int], run: list[Any]) -> list[Any]:
        node = self._node
        requests = []
        for position, keys in zip(positions, run, strict=True):
            worker = position % node.workers
            is_first = worker not in self._begun and type(keys) is not Failure
            state = node.states.of(worker) if is_first else None
            requests.append(Request(keys, position, node.seed, self.context.session.epoch, is_first, state))
            if is_first:
                self._begun.add(worker)
        return requests


@dataclass(eq=False, repr=False)
class Streams(Node):
    """The immutable node that has each worker read a copy of an iterable dataset. Its elements are their replies.

    Its mark is only a count. The loader keeps the copies' states, and builds the node with them.
    """

    kind = "loader_streams"
    state_version = 6

    copy: StreamCopy
    executor: WorkersFactory
    workers: int
    ahead: int  # How many batches each worker may have been asked for, beyond those that were given.
    in_order: bool
    seed: int
    states: CopyStates

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _StreamsStage(self, context)

    def arguments(self) -> dict[str, Any]:
        return {"num_workers": self.workers, "batch_size": self.copy.batch_size, "drop_last": self.copy.drop_last}

    def state_schema(self) -> Schema:
        return None

    def is_replayable(self) -> bool:
        return False


class _StreamsStage(Stage):
    """Takes a batch from each worker in turn, and passes over those that have ended. It runs on the loop."""

    executor = "process"

    def __init__(self, node: Streams, context: Context) -> None:
        super().__init__(context)
        self._node = node
        self._live = [(node.states.turn + step) % node.workers for step in range(node.workers)]  # The next is first.
        self._asked = [0] * node.workers
        self._taken = [0] * node.workers
        self._replies: dict[int, Any] = {}  # By the call's index, which says whose and which it is.
        self._arrived = Wakeup()
        self._queue: WorkQueue | None = None
        self._workers: Workers | None = None

    async def pull(self, n: int) -> list[Any]:
        while self._live:
            queue = self._ask()
            worker = self._next_ready()
            if worker is None:
                if queue.fatal_error is not None:
                    raise queue.fatal_error
                await self._arrived.wait()
                continue
            reply = self._replies.pop(self._index(worker, self._taken[worker]))
            self._taken[worker] += 1
            self._live.remove(worker)
            if reply is None:
                continue
            if type(reply) is not Failure or not isinstance(reply.error, StreamLost):
                self._live.append(worker)
            self._ask()
            return RunWithFailures([reply]) if type(reply) is Failure else [reply]
        return []

    def mark(self) -> Mark:
        return Mark(self.position, None)

    async def skip(self, n: int) -> int:
        """Only a restore skips, and the copies' states are past those batches already."""
        return n

    def close(self) -> None:
        self._replies.clear()
        if self._workers is not None:
            self._workers.close()

    def _index(self, worker: int, position: int) -> int:
        return position * self._node.workers + worker

    def _next_ready(self) -> int | None:
        candidates = self._live[:1] if self._node.in_order else self._live
        return next(
            (worker for worker in candidates if self._index(worker, self._taken[worker]) in self._replies), None
        )

    def _ask(self) -> WorkQueue:
        node = self._node
        context = self.context
        if self._queue is None or self._workers is None:
            self._queue = WorkQueue(context.name, node.copy, Limit(node.workers), None, context, self._collect)
            self._workers = node.executor.start(self._queue, None)
        for worker in self._live:
            for position in range(self._asked[worker], self._taken[worker] + node.ahead):
                state = None if position else node.states.of(worker)
                request = Request(None, position, node.seed, context.session.epoch, not position, state)
                self._queue.todo.append((self._index(worker, position), request))
                self._asked[worker] += 1
        self._workers.wake()
        return self._queue

    def _collect(self) -> None:
        assert self._queue is not None
        self._replies.update(self._queue.done)
        self._queue.done.clear()
        self._arrived.set()
