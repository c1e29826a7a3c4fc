"""The driver's side of a foreign executor that has turned out to pickle its tasks."""

import functools
import os
import threading
from typing import Any

from asyncpipe._engine.failures import Failure
from asyncpipe._executors.chunker import Call, Chunker
from asyncpipe._executors.process.function_payload import FunctionPayload, ship
from asyncpipe._executors.process.results import decode_outcome, unsendable
from asyncpipe._executors.process.visiting import run_chunk
from asyncpipe._executors.process.worker.outcomes import OVERDUE, UNREAD
from asyncpipe._executors.process.worker.pickling import WorkerPickler
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe.errors import WorkerError

_SMALL = 1 << 16  # a function of this size goes with every chunk, and a larger one only until workers have it


class Export:
    def __init__(self, board: WorkQueue, backlog: Chunker, budget: float) -> None:
        self._board, self._backlog, self._budget = board, backlog, budget
        self._lock = threading.Lock()
        self._packer = WorkerPickler()
        self._shipment: FunctionPayload | None = None
        self._pass = os.urandom(8)
        self._copies = board.limit.value  # of the function, still to be sent

    def reduce(self, calls: list[Call]) -> tuple[Any, ...] | Exception:
        """On the thread that pickles the task. Raises the function's error, and returns an element's."""
        with self._lock:
            key, function = self._shipment = self._shipment or ship(self._board.name, self._board.fn)
            try:
                data = self._packer.pack([argument for _, argument in calls])
            except Exception as error:
                return error
            carried = function if len(function) <= _SMALL or self._copies > 0 else None
            self._copies = max(0, self._copies - 1)
        self._backlog.argument_bytes = len(data) // len(calls)
        token = self._pass + os.urandom(8)  # some executors run equal tasks only once
        return functools.partial, (run_chunk, token, key, carried, len(calls), data, self._budget, self._board.timeout)

    def refuse(self, calls: list[Call], error: Exception) -> None:
        if len(calls) > 1:
            self._backlog.put_back(calls, suspect=True)
        else:
            self._backlog.post(calls[0][0], unsendable(self._board.name, calls[0][1], error))

    def receive(self, calls: list[Call], reply: tuple[list[Any], float, float] | str | None) -> None:
        board, backlog = self._board, self._backlog
        if isinstance(reply, str):
            raise WorkerError(f"{board.name}: the function cannot be loaded in a worker process:\n{reply}")
        if reply is None:
            with self._lock:
                self._copies += 1
            return backlog.put_back(calls)
        outcomes, seconds, cpu_seconds = reply
        if type(outcomes[0]) is tuple and outcomes[0][0] == UNREAD:
            return backlog.put_back(calls, suspect=True)
        backlog.learn(len(outcomes), seconds, cpu_seconds)
        for (index, _), outcome in zip(calls, outcomes, strict=False):
            overdue = type(outcome) is tuple and outcome[0] == OVERDUE
            backlog.post(index, Failure(board.timeout_error()) if overdue else decode_outcome(board.name, outcome))
        if len(outcomes) < len(calls):
            backlog.put_back(calls[len(outcomes) :])
