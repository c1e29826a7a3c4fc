"""Runs chunks of calls in the processes of a user's executor, such as a `ProcessPoolExecutor` or a Dask cluster.

`ChunkExporter` is the pipeline's side, and `run_chunk` is the task that the other process runs. They use the same
pickling and outcomes as our own workers. But these processes are not ours: there is no shared memory, none can be
killed, and it is not known which one will get a task, so the function travels with the chunks.
"""

import functools
import os
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, NamedTuple

from asyncpipe._engine.failures import Failure
from asyncpipe._executors.process.background import BackgroundJobs
from asyncpipe._executors.process.function_payload import FunctionPayload, pickle_function
from asyncpipe._executors.process.results import decode_outcome, load_error, post_decoded, reject_unpicklable
from asyncpipe._executors.process.worker import outcomes
from asyncpipe._executors.process.worker.function import (
    MAX_LOADED_FUNCTIONS,
    LoadedFunction,
    describe_load_error,
    reseed_global_generators,
)
from asyncpipe._executors.process.worker.pickling import WorkerPickler, process_uid
from asyncpipe._executors.work_queue import Call, Chunker, WorkQueue

_SMALL_FUNCTION_BYTES = 1 << 16  # up to this size a function goes with every chunk; a larger one only when needed
_ID_BYTES = 8


class ChunkResults(NamedTuple):
    """The outcomes of the first calls of a chunk, at least one, and the time that they took. Immutable."""

    outcomes: list[Any]
    seconds: float
    cpu_seconds: float


# What `run_chunk` returns. None asks for the function, and a string says why the function cannot be loaded.
Reply = ChunkResults | str | None


class ChunkExporter:
    """Turns the chunks of one queue into tasks that can be pickled, and their replies into results.

    `prepare_function` and `reduce` run on whichever thread the executor pickles its tasks on, and the other methods run
    on the queue's loop.
    """

    def __init__(self, queue: WorkQueue, chunker: Chunker, max_seconds: float) -> None:
        """A task that has run for `max_seconds` returns, and the rest of its calls are sent again."""
        self._queue = queue
        self._chunker = chunker
        self._max_seconds = max_seconds
        self._background = BackgroundJobs(queue)
        self._pass_id = os.urandom(_ID_BYTES)
        self._lock = threading.Lock()  # guards the fields below
        self._pickler = WorkerPickler()
        self._payload: FunctionPayload | None = None
        # How many more chunks will carry a large function: one for each worker, and one for each that asks for it.
        self._copies_to_send = queue.limit.value

    @property
    def is_decoding(self) -> bool:
        """Whether a large result has yet to be posted."""
        return bool(self._background)

    def close(self) -> None:
        self._background.close()

    def prepare_function(self) -> None:
        """Pickle the function, unless that has been done. Raises `WorkerError` if it cannot be pickled."""
        with self._lock:
            if self._payload is None:
                self._payload = pickle_function(self._queue.name, self._queue.fn)

    def reduce(self, calls: list[Call]) -> tuple[Any, ...]:
        """A reduction, in the form of `__reduce__`, of a task that makes the calls. Pickling errors propagate."""
        assert self._payload is not None
        key, function, _ = self._payload
        with self._lock:
            data = self._pickler.dumps([argument for _, argument in calls])
            carries_function = len(function) <= _SMALL_FUNCTION_BYTES or self._copies_to_send > 0
            self._copies_to_send = max(0, self._copies_to_send - 1)
        self._chunker.record_size(len(calls), len(data))
        task_id = self._pass_id + os.urandom(_ID_BYTES)  # some executors run equal tasks only once
        carried = function if carries_function else None
        arguments = (task_id, key, carried, len(calls), data, self._max_seconds, self._queue.timeout)
        return functools.partial, (run_chunk, *arguments)

    def reject(self, calls: list[Call], error: Exception) -> None:
        """Deal with calls for which `reduce` raised `error`."""
        reject_unpicklable(self._queue.name, self._chunker, calls, error)

    def receive(self, calls: list[Call], reply: Reply, on_posted: Callable[[], None]) -> None:
        """Post the results in `reply`, and put the other calls back. Raises `WorkerError` if the pass cannot go on.

        A large result is decoded on a thread and posted later, and `on_posted` is then called.
        """

        def post(index: int, decoding: Future[Any]) -> None:
            post_decoded(queue.name, chunker, index, decoding)
            on_posted()

        queue = self._queue
        chunker = self._chunker
        if isinstance(reply, str):
            raise load_error(queue.name, reply)
        if reply is None:
            with self._lock:
                self._copies_to_send += 1
            chunker.put_back(calls)
            return
        first = reply.outcomes[0]
        if type(first) is tuple and first[0] == outcomes.NOT_CALLED:
            chunker.put_back(calls, isolate=True)
            return

        answered = len(reply.outcomes)
        chunker.record_timing(answered, reply.seconds, reply.cpu_seconds)
        for (index, _), outcome in zip(calls, reply.outcomes, strict=False):
            if type(outcome) is tuple and outcome[0] == outcomes.TIMED_OUT:
                chunker.post(index, Failure(queue.timeout_error()))
            elif outcomes.is_large(outcome):
                decode = functools.partial(decode_outcome, queue.name, outcome)
                self._background.add(decode, functools.partial(post, index))
            else:
                chunker.post(index, decode_outcome(queue.name, outcome))
        if answered < len(calls):
            chunker.put_back(calls[answered:])


def run_chunk(
    task_id: bytes,
    function_key: bytes,
    pickled_function: bytes | None,
    count: int,
    pickled_arguments: bytes,
    max_seconds: float,
    timeout: float | None,
) -> Reply:
    """In the executor's process, make the calls in order until `max_seconds` have passed."""
    try:
        function = _function_cache.activate(task_id[:_ID_BYTES], function_key, pickled_function)
    except Exception as error:
        return describe_load_error(error)
    if function is None:
        return None
    try:
        arguments = pickle.loads(pickled_arguments)
    except Exception as error:
        return ChunkResults([outcomes.encode_unreadable(error, count)], 0.0, 0.0)

    pickler = _reply_pickler(function)
    results = []
    started = time.perf_counter()
    cpu_started = time.thread_time()
    cpu_on_other_threads = 0.0
    for argument in arguments:
        if timeout is None:
            outcome = _call(function.fn, argument, pickler)
        else:
            outcome, cpu_seconds = _call_with_timeout(function, argument, timeout)
            cpu_on_other_threads += cpu_seconds
        results.append(outcome)
        if time.perf_counter() - started > max_seconds:
            break
    return ChunkResults(results, time.perf_counter() - started, time.thread_time() - cpu_started + cpu_on_other_threads)


def _reply_pickler(function: LoadedFunction) -> WorkerPickler:
    return WorkerPickler(peer=function.parent_uid, trust_hooks=True)


def _call(fn: Callable[[Any], Any], argument: Any, pickler: WorkerPickler) -> Any:
    try:
        result = copy_context().run(fn, argument)
    except BaseException as error:
        return outcomes.encode_error(pickler, error)
    return outcomes.encode_result(pickler, result)


def _call_with_timeout(function: LoadedFunction, argument: Any, timeout: float) -> tuple[Any, float]:
    """Make the call on a thread, which is abandoned if it takes too long. Returns the outcome and its CPU seconds."""
    finished: list[tuple[Any, float]] = []

    def call() -> None:
        outcome = _call(function.fn, argument, _reply_pickler(function))  # an abandoned thread must share no pickler
        finished.append((outcome, time.thread_time()))

    thread = threading.Thread(target=call, name="asyncpipe-call", daemon=True)
    thread.start()
    thread.join(timeout)
    return finished[0] if finished else ((outcomes.TIMED_OUT,), 0.0)


class _FunctionCache:
    """The functions that this process has loaded for `run_chunk`. It is thread-safe, as tasks may run on threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._functions: dict[bytes, LoadedFunction] = {}  # by key; the most recently used is last
        self._last_pass_id = b""
        self._reseeded_uid = b""  # of the process that last reseeded; a forked one has its parent's generators

    def activate(self, pass_id: bytes, key: bytes, data: bytes | None) -> LoadedFunction | None:
        """The function, made ready for this pass; or None if it is not loaded and there is no `data` to load."""
        with self._lock:
            function = self._functions.pop(key, None)
            if function is None:
                if data is None:
                    return None
                function = LoadedFunction(data)
            self._functions[key] = function
            if len(self._functions) > MAX_LOADED_FUNCTIONS:
                del self._functions[next(iter(self._functions))]
            if pass_id != self._last_pass_id:
                self._last_pass_id = pass_id
                function.activate()
            # If the task runs in the pipeline's own process, the generators are the user's and are left alone.
            if process_uid() not in (self._reseeded_uid, function.parent_uid):
                self._reseeded_uid = process_uid()
                reseed_global_generators()
            return function

    def after_fork_in_child(self) -> None:
        self._lock = threading.Lock()  # another thread may have held it
        self._functions.clear()


_function_cache = _FunctionCache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_function_cache.after_fork_in_child)
