"""A worker process from start to end.

The main thread loads functions and makes calls. A second thread answers RECALL messages, which must not wait for a call
to end. The worker exits normally when the work socket closes, and is killed when its parent dies.
"""

import contextlib
import importlib
import io
import mmap
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NoReturn

from asyncpipe._executors.process.worker import ipc, outcomes
from asyncpipe._executors.process.worker.function import (
    describe_load_error,
    reseed_global_generators,
    set_default_torch_dtype,
)
from asyncpipe._executors.process.worker.ipc import LARGE_BYTES, STATUS_CALL, STATUS_SINCE, Channel, Span
from asyncpipe._executors.process.worker.pickling import WorkerPickler, region_allocator
from asyncpipe._executors.process.worker.suspension import SuspendableFunction

# Outcomes are sent before their chunk ends once they hold this much, to bound memory. A large one is thus always last.
_FLUSH_BYTES = LARGE_BYTES // 4


def main(
    work: int | bytes, control: int | bytes, status: ipc.Address, arena: ipc.Address | None, *modules: str
) -> None:
    """Serve the parent, given the handles of the two sockets and the addresses of the status page and the arena.

    `modules` are imported first, since a function is expected that needs them.
    """
    _ignore_terminal_signals()
    _arm_parent_death_signal()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a worker may be killed at any time, and would lose its buffer
    channel = _connect(work)
    runner = ChunkRunner(channel, ipc.attach(status), ipc.attach(arena) if arena else None)
    threading.Thread(
        target=_serve_control, args=(_connect(control), runner), name="asyncpipe-watch", daemon=True
    ).start()
    for module in modules:
        with contextlib.suppress(Exception):  # loading the function will say what is wrong
            importlib.import_module(module)
    with channel.socket, contextlib.suppress(EOFError):
        _serve_work(channel, runner)


class ChunkRunner:
    """Makes the calls of each chunk in order, and lets the parent take back those that have not started.

    `run` is called on the main thread and `recall` on the control thread. The decision to start a call and the answer
    to a recall are made under one lock, so every call either gets an outcome or is given back, and never both. The lock
    is not held during a call. All sending on the work socket goes through this object, under the same lock.
    """

    def __init__(self, channel: Channel, status: mmap.mmap, arena: mmap.mmap | None) -> None:
        self._channel = channel
        self._status = memoryview(status).cast("d")
        self._arena = arena
        self._lock = threading.Lock()  # guards the fields below
        self._outcomes: list[Any] = []  # not sent yet
        self._seconds = 0.0  # spent on those
        self._cpu_started = 0.0  # the process's CPU time when the first of those began
        self._last_started = 0  # this and the next two are call numbers
        self._last_recalled = 0  # no call up to this one may start, except for `_spared`
        self._spared = 0

    def send(self, *message: Any) -> None:
        with self._lock:
            self._channel.send(*message)

    def recall(self, spared: int, last: int) -> None:
        """Answer a RECALL: send the outcomes that are ready, and then the last call that has or will get one."""
        with self._lock:
            self._last_recalled = last
            self._spared = spared
            self._flush()
            self._channel.send(ipc.RECALLED, max(spared, self._last_started))

    def run(
        self,
        fn: Callable[[Any], Any],
        pickler: WorkerPickler,
        first: int,
        count: int,
        argument_spans: list[Span],
        result_regions: list[list[Span]],
        pickled_arguments: memoryview,
    ) -> None:
        """Make `count` calls, numbered from `first`, or as many as start before a recall, and send their outcomes."""
        # The loop below runs for every element, so it uses local names.
        status = self._status
        lock = self._lock
        clock = time.monotonic
        atom_types = outcomes.ATOM_TYPES

        with lock:
            if first <= self._last_recalled and first != self._spared:
                return  # the chunk was recalled while it waited in the socket
            self._last_started = first
            self._cpu_started = time.process_time()
            timed_from = clock()
            # The time is always written first, so that the parent never sees a new call with an old time.
            status[STATUS_SINCE] = timed_from
            status[STATUS_CALL] = -first
        arguments, load_failure = self._load_arguments(count, pickled_arguments, argument_spans)
        arguments.reverse()  # popping each one frees it as soon as its call is over

        number = first
        unsent_bytes = 0
        status[STATUS_SINCE] = clock()
        status[STATUS_CALL] = number
        while True:
            if load_failure is not None:
                outcome = load_failure
            else:
                try:
                    outcome = copy_context().run(fn, arguments.pop())  # What a call sets stays with it.
                except BaseException as error:
                    outcome = outcomes.encode_error(pickler, error)
                    unsent_bytes += len(outcome[1])
                else:
                    if type(outcome) not in atom_types:
                        regions = result_regions and result_regions[number - first]
                        allocate = None
                        if regions and self._arena is not None:
                            allocate = region_allocator(self._arena, regions)
                        outcome = outcomes.encode_result(pickler, outcome, allocate)
                        unsent_bytes += len(outcome[1])  # the pickle, or else something short
                    elif type(outcome) is bytes or type(outcome) is str:
                        unsent_bytes += len(outcome)
                        if unsent_bytes > LARGE_BYTES:
                            outcome = outcomes.encode_result(pickler, outcome)
            number += 1
            with lock:
                self._outcomes.append(outcome)
                now = clock()
                self._seconds += now - timed_from
                finished = number == first + count or number <= self._last_recalled
                if finished or unsent_bytes > _FLUSH_BYTES:
                    # Sending may block until the parent reads, and that must not count as a call's time.
                    status[STATUS_CALL] = 0
                    self._flush()
                    if finished:
                        return
                    unsent_bytes = 0
                    now = clock()
                timed_from = now
                self._last_started = number
                status[STATUS_SINCE] = now
                status[STATUS_CALL] = number

    def _load_arguments(self, count: int, data: memoryview, spans: list[Span]) -> tuple[list[Any], Any]:
        """The arguments and None; or, if they cannot be unpickled, no arguments and the outcome for every call."""
        try:
            # Arrays are copied out, because the function may keep its argument and the parent reuses the memory.
            arena = memoryview(self._arena if self._arena is not None else b"")
            buffers = [bytearray(arena[offset : offset + size]) for offset, size in spans]
            return _ArgumentUnpickler(io.BytesIO(data), buffers=buffers).load(), None
        except BaseException as error:
            return [], outcomes.encode_unreadable(error, count)

    def _flush(self) -> None:
        """Send the outcomes so far. The caller holds the lock."""
        if self._outcomes:
            cpu_now = time.process_time()
            attachment = []
            if outcomes.is_large(self._outcomes[-1]):
                tag, large_pickle, *rest = self._outcomes[-1]
                self._outcomes[-1] = (tag, None, *rest)
                attachment.append(large_pickle)
            cpu_seconds = cpu_now - self._cpu_started
            self._channel.send(ipc.RESULTS, self._outcomes, self._seconds, cpu_seconds, attachment=attachment)
            self._outcomes = []
            self._seconds = 0.0
            self._cpu_started = cpu_now


class _ArgumentUnpickler(pickle.Unpickler):
    """Joins the long strings that the parent has sent in pieces. It is for one use."""

    def persistent_load(self, pieces: list[str]) -> str:
        return "".join(pieces)


def _serve_work(channel: Channel, runner: ChunkRunner) -> None:
    """The main thread: handle LOAD and CHUNK messages until the socket closes."""
    functions: dict[bytes, SuspendableFunction] = {}
    # Both are None unless the last LOAD succeeded.
    current: SuspendableFunction | None = None
    pickler: WorkerPickler | None = None
    while message := channel.receive():
        if message[0] == ipc.CHUNK:
            assert current is not None and pickler is not None
            pickler.force_row_major(enabled=message[1])
            runner.run(current.fn, pickler, *message[2:])
            continue
        _, key, evicted_keys, environment, pickled_function = message
        if current is not None:
            current.suspend()
        current = None
        pickler = None
        for evicted_key in evicted_keys:
            functions.pop(evicted_key, None)
        try:
            _follow_parent(*environment)
            if pickled_function:
                functions[key] = SuspendableFunction(bytes(pickled_function))
            functions[key].publish_main_definitions()
            functions[key].activate()
            reseed_global_generators()
        except BaseException as error:
            runner.send(ipc.LOAD_FAILED, describe_load_error(error))
        else:
            current = functions[key]
            pickler = WorkerPickler(peer=current.parent_uid, trust_hooks=True)
            runner.send(ipc.LOADED)
        del message, pickled_function  # the pickle may be large, and the next message may be long in coming


def _follow_parent(
    folder: str | None,
    path: list[str],
    argv: list[str],
    torch_dtype: str,
    changed_variables: dict[str, str | None],
    has_timeout: bool,
) -> None:
    """Take over the parent's working folder, import path, arguments and environment, which may have changed."""
    if folder is not None:
        os.chdir(folder)
    sys.path[:] = path
    sys.argv[:] = argv
    for name, value in changed_variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    set_default_torch_dtype(torch_dtype)
    if has_timeout:
        # `random_map` would import this in its first call, where it would count against that call's timeout.
        importlib.import_module("numpy.random")


def _serve_control(control: Channel, runner: ChunkRunner) -> None:
    """The control thread: handle RECALL messages. The socket closes when the parent dies, and the worker then dies."""
    with contextlib.suppress(EOFError):
        while message := control.receive():
            _, spared, last, _ = message
            with contextlib.suppress(EOFError):  # only the work socket has closed, so the main thread exits normally
                runner.recall(spared, last)
    _kill_own_process_group()


def _connect(handle: int | bytes) -> Channel:
    if sys.platform == "win32":
        connection = socket.fromshare(handle)
    else:
        connection = socket.socket(fileno=int(handle))
        # If the user's function forks, the copy must not keep the socket. Holding it open would hide this worker's
        # death from the parent, and using it would send results twice.
        os.register_at_fork(after_in_child=connection.close)
    connection.set_inheritable(False)
    connection.setblocking(True)
    return Channel(connection)


def _ignore_terminal_signals() -> None:
    """Ctrl-C is for the parent to handle. SIGTTOU would stop a worker for printing, as it is a background process."""
    for name in ("SIGINT", "SIGTTOU"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def _arm_parent_death_signal() -> None:
    """On Linux, have the kernel kill our process group when the parent dies.

    Standard input is a pipe that the parent holds open for as long as it needs this worker. The control thread notices
    the parent's death too, but cannot run while a call holds the GIL.
    """
    pipe = os.dup(0)
    devnull = os.open(os.devnull, os.O_RDONLY)
    os.dup2(devnull, 0)  # the user's code must not read from the pipe
    os.close(devnull)
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def _kill_own_process_group() -> NoReturn:
    """End this process and those that it started."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
