"""Where the inputs of one pass of an interleave run."""

import concurrent.futures
import contextlib
import functools
import itertools
import os
import types
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from time import monotonic
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._engine.stage_group import INNER
from asyncpipe._executors.external import (
    ClusterExecutor,
    ExternalWorkers,
    chunk_seconds,
    is_cluster,
    submit_to,
    worker_name_getter,
)
from asyncpipe._executors.process.pool import ProcessPool
from asyncpipe._executors.threads import ThreadWorkers
from asyncpipe._executors.work_queue import Workers, WorkQueue
from asyncpipe._ops.interleave.workers import server as host
from asyncpipe._ops.interleave.workers.messages import Farewell, StreamId
from asyncpipe._ops.interleave.workers.rpc import Line
from asyncpipe._util import threads
from asyncpipe._util.machine import usable_cores

_UNLIMITED = 1 << 16  # the interleave's own permits bound the reads
_FAREWELL_SECONDS = 1.0


class WorkerGroup:
    """Gives each stream a line to an executor, and on closing has the workers drop the streams that they hold."""

    def __init__(self, context: Context, fn: Callable[[Any], Any], executor: str | Executor, processes: int | None):
        self.context = context
        self._executor = executor
        self._processes = processes
        self._owner = os.urandom(8)
        self._serials = itertools.count()
        self._lines: list[Line] = []
        self.holders: dict[StreamId, tuple[bytes, str | None]] = {}  # the process and worker of each open stream
        # As a method of `fn`, it is the same function to workers that were kept from an earlier pass.
        self._serve: Callable[..., Any] = types.MethodType(host.serve, fn)
        if isinstance(executor, ClusterExecutor):
            self._serve = functools.partial(self._serve, whereabouts=worker_name_getter(executor))
        self.ours = isinstance(executor, str)
        self.names_workers = isinstance(executor, ClusterExecutor)
        self.elsewhere = not isinstance(executor, str) and is_cluster(executor)
        self.seconds = 0.02 if isinstance(executor, str) else min(chunk_seconds(executor), 0.1)  # for one request
        Port(context, _Closer(self.close, name=context.name), None, INNER)

    def new_stream(self) -> StreamId:
        return self._owner, next(self._serials)

    def line(self) -> Line:
        """For a new stream. Each of our own processes has a line, so that a stream's requests all reach it."""
        process = self._executor == "process"
        if process and self._processes is None:
            self._processes = max(1, round(self.context.session.options.cpu_budget or usable_cores()))
        if not self._lines or (process and len(self._lines) != self._processes and all(x.streams for x in self._lines)):
            self._lines.append(Line(self.context, self._serve, 1 if process else _UNLIMITED, self._hire))
        return min(self._lines, key=lambda line: line.streams)

    def close(self) -> None:
        lines, self._lines = self._lines, []
        for line in lines:
            line.close()
        if lines and self._executor != "process":
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                self.context.wait_at_close(threads.submit(self._dismiss, dict(self.holders.values())), cut=True)

    def _hire(self, board: WorkQueue) -> Workers:
        if not isinstance(self._executor, str):
            return ExternalWorkers(board, self._executor, lambda request: request.worker)
        if self._executor == "thread":
            return ThreadWorkers(board)
        timeout = self.context.session.options.close_timeout + _FAREWELL_SECONDS  # a guest keeps the time itself
        return ProcessPool(board, close_message=Farewell(self._owner), close_timeout=timeout)

    def _dismiss(self, holders: dict[bytes, str | None]) -> float:
        """Have the streams closed, and return the seconds that it took.

        A pool gives a task to any of its processes, so keep asking until each that has streams has answered.
        """
        began = monotonic()
        holders.pop(host.dismiss(self._owner), None)
        executor, deadline = self._executor, monotonic() + _FAREWELL_SECONDS
        task = functools.partial(host.dismiss, self._owner)
        while holders and not isinstance(executor, str) and (left := deadline - monotonic()) > 0:
            futures = [submit_to(executor, worker, task) for worker in holders.values()]
            for future in concurrent.futures.wait(futures, left).done:
                holders.pop(future.result(), None)
        return monotonic() - began


@dataclass(eq=False, repr=False)
class _Closer(Node):
    """Never read. As one of the interleave's inputs it closes when that does, even after the loop has."""

    kind = "executor"
    hidden = True

    action: Callable[[], None]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _Closing(context, self.action)


class _Closing(Stage):
    def __init__(self, context: Context, action: Callable[[], None]) -> None:
        super().__init__(context)
        self._action = action

    def close(self) -> None:
        self._action()
