"""The workers of one interleave stage. They are of the kinds that make a map's calls; here a call is a request."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import types
from collections.abc import Callable
from concurrent.futures import Executor
from operator import attrgetter
from time import monotonic
from typing import Any

from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.limits import DEFAULT_MAXIMUM, Limit
from asyncpipe._executors.external import (
    ClusterExecutor,
    ExternalWorkers,
    chunk_seconds,
    is_cluster,
    submit_to,
    worker_name_getter,
)
from asyncpipe._executors.process.pool import ProcessPool
from asyncpipe._executors.process.sharing import Needs, dispatcher
from asyncpipe._executors.threads import ThreadWorkers
from asyncpipe._executors.work_queue import Workers, WorkQueue
from asyncpipe._ops.interleave.workers import server
from asyncpipe._ops.interleave.workers.messages import CloseInputs, InputId, Reply, Request, WorkerId
from asyncpipe._util import threads
from asyncpipe._util.machine import default_cpu_budget

_REQUEST_SECONDS = 0.02  # How long one of our own workers works on a request.
_MAX_REQUEST_SECONDS = 0.1
_CLOSE_SECONDS = 1.0  # How long the order to close may take to reach the workers.


class Channel:
    """Carries requests to some workers, and their replies back. It is used on the loop."""

    def __init__(
        self, context: Context, serve: Callable[..., Any], width: int, start_workers: Callable[[WorkQueue], Workers]
    ) -> None:
        """`width` is how many requests may be served at once."""
        self.input_count = 0
        self._queue = WorkQueue(context.name, serve, Limit(width), None, context, self._on_replies, max_chunk_length=1)
        self._workers = start_workers(self._queue)
        self._indexes = itertools.count()
        self._pending: dict[int, tuple[float, asyncio.Future[Reply | Failure]]] = {}  # With the time of sending.
        self._last_heard: dict[bytes, float] = {}  # When each process last replied.

    def add_input(self) -> None:
        self.input_count += 1

    def remove_input(self) -> None:
        self.input_count -= 1

    async def send(self, request: Request) -> Reply | Failure:
        """A failure means that a worker died, or that the request or its reply could not be sent."""
        queue = self._queue
        if queue.fatal_error is not None:
            raise queue.fatal_error
        index = next(self._indexes)
        waiter: asyncio.Future[Reply | Failure] = queue.loop.create_future()
        self._pending[index] = monotonic(), waiter
        queue.todo.append((index, request))
        self._workers.wake()
        return await waiter

    def may_be_alive(self, process: bytes | None, seconds: float) -> bool:
        """Whether `process` has replied within `seconds`, or could be busy with a request that is older than that."""
        since = monotonic() - seconds
        if process is not None and self._last_heard.get(process, 0.0) > since:
            return True
        return any(sent < since for sent, _ in self._pending.values())

    def close(self) -> None:
        self._workers.close()
        self._queue.todo.clear()
        self._queue.done.clear()

    def _on_replies(self) -> None:
        queue = self._queue
        while queue.done:
            index, reply = queue.done.popleft()
            if isinstance(reply, Reply):
                self._last_heard[reply.sender.process] = monotonic()
            _, waiter = self._pending.pop(index)
            if not waiter.done():
                waiter.set_result(reply)
        if queue.fatal_error is not None:
            for _, waiter in self._pending.values():
                if not waiter.done():
                    waiter.set_exception(queue.fatal_error)


class WorkerGroup:
    """Gives each input a channel, knows which worker holds it, and has the workers close their inputs at the end.

    It is used on the loop, except that `close` also works after the loop has ended. Workers start on first use.
    """

    def __init__(
        self, context: Context, fn: Callable[[Any], Any], executor: str | Executor, processes: int | None
    ) -> None:
        self.is_ours = isinstance(executor, str)  # If so, every request reaches the worker that has the input.
        self.is_cluster = not isinstance(executor, str) and is_cluster(executor)
        self.routes_by_name = isinstance(executor, ClusterExecutor)
        self.request_seconds = _REQUEST_SECONDS
        if not isinstance(executor, str):
            self.request_seconds = min(chunk_seconds(executor), _MAX_REQUEST_SECONDS)
        self._context = context
        self._executor = executor
        self._processes = processes
        self._id = os.urandom(8)
        self._serials = itertools.count()
        self._channels: list[Channel] = []
        self._holders: dict[InputId, WorkerId] = {}
        # Bound as a method of `fn`, it counts as the same function for workers that were kept from an earlier pass.
        self._serve: Callable[..., Any] = types.MethodType(server.serve, fn)
        if isinstance(executor, ClusterExecutor):
            self._serve = functools.partial(self._serve, get_worker_name=worker_name_getter(executor))

    def new_input_id(self) -> InputId:
        return InputId(self._id, next(self._serials))

    def choose_channel(self) -> Channel:
        """For a new input. Each of our own processes has a channel to itself, and all other executors have one."""
        channels = self._channels
        if self._executor == "process":
            if all(channel.input_count for channel in channels) and self._may_add_process():
                channels.append(Channel(self._context, self._serve, 1, self._start_workers))
        elif not channels:  # The interleave's permits bound the reads, so the channel need not.
            channels.append(Channel(self._context, self._serve, DEFAULT_MAXIMUM, self._start_workers))
        return min(channels, key=attrgetter("input_count"))

    def holder(self, input_id: InputId) -> WorkerId | None:
        return self._holders.get(input_id)

    def set_holder(self, input_id: InputId, worker: WorkerId | None) -> None:
        """Note which worker has the input open, or that none has."""
        if worker is None:
            self._holders.pop(input_id, None)
        else:
            self._holders[input_id] = worker

    def warn(self, message: str) -> None:
        """Pass on a warning from a worker."""
        self._context.session.warn(message)

    def close(self) -> None:
        channels = self._channels
        self._channels = []
        for channel in channels:
            channel.close()
        if channels and self._executor != "process":  # A `ProcessPool` sends `CloseInputs` itself.
            holders = {worker.process: worker.name for worker in self._holders.values()}
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting, and starts no more threads.
                self._context.wait_at_close(threads.submit(self._close_inputs, holders), cut=True)

    def _may_add_process(self) -> bool:
        """Unless the user has given a number, there is one for each core, or fewer if other interleaves have many."""
        count = len(self._channels)
        if self._processes is not None:
            return count < self._processes
        cores = self._context.session.options.cpu_budget or default_cpu_budget()
        return not count or (count < round(cores) and dispatcher.has_room_for_exclusive(cores))

    def _start_workers(self, queue: WorkQueue) -> Workers:
        if not isinstance(self._executor, str):
            return ExternalWorkers(queue, self._executor, attrgetter("worker_name"))
        if self._executor == "thread":
            return ThreadWorkers(queue)
        # An inner dataset cuts its own clean-up short after `close_timeout`, so the pool must wait longer than that.
        options = self._context.session.options
        timeout = options.close_timeout + _CLOSE_SECONDS
        needs = Needs(options.cpu_budget, exclusive=True, stage_workers=self._processes or 1)
        return ProcessPool(queue, needs, close_message=CloseInputs(self._id), close_timeout=timeout)

    def _close_inputs(self, holders: dict[bytes, str | None]) -> float:
        """On a thread: close the inputs in this process and in `holders`, and return the seconds that it took.

        A pool gives a task to any of its processes, so this keeps asking until each of the holders has answered.
        """
        started = monotonic()
        executor = self._executor
        close_inputs = functools.partial(server.close_inputs, self._id)
        holders.pop(close_inputs(), None)
        deadline = monotonic() + _CLOSE_SECONDS
        while holders and not isinstance(executor, str) and (left := deadline - monotonic()) > 0:
            futures = [submit_to(executor, name, close_inputs) for name in holders.values()]
            for future in concurrent.futures.wait(futures, left).done:
                holders.pop(future.result(), None)
        return monotonic() - started
