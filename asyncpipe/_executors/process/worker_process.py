"""The parent's end of one worker: its process, its sockets, and what it has been sent."""

import contextlib
import enum
import mmap
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Container, Sequence
from time import monotonic
from typing import Any, NamedTuple

from asyncpipe._executors.process.arguments import PickledArguments
from asyncpipe._executors.process.function_payload import FunctionPayload, ParentEnvironment
from asyncpipe._executors.process.shared_memory import Arena, Lease, ResultBuffer
from asyncpipe._executors.process.worker import ipc
from asyncpipe._executors.process.worker.function import MAX_LOADED_FUNCTIONS
from asyncpipe._executors.work_queue import Call

_WRITE_RETRY_SECONDS = 0.001  # between attempts to finish writing a message, where no event loop watches the socket


class WorkerStatus(NamedTuple):
    """One reading of a worker's status page (see `ipc.STATUS_CALL`). Immutable."""

    call_number: int
    since: float


class _Recall(enum.Enum):
    """Whether calls have been recalled from a worker since it last started on a chunk with nothing pending."""

    NONE = enum.auto()
    REQUESTED = enum.auto()
    ANSWERED = enum.auto()


class _ArgumentLeases(NamedTuple):
    """The shared memory that holds a chunk's arguments, which is kept until its last call is answered. Immutable."""

    last_number: int
    leases: Sequence[Lease]


class WorkerProcess:
    """One worker process as its parent sees it: its sockets, its loaded functions and its pending calls.

    The pending calls are those that have been sent and have no outcome yet. Their numbers are consecutive, from
    `oldest_number`, and the worker answers them in that order. Sending to a dead worker is not an error, since `poll`
    reports the death.

    It is used by one thread at a time: a pool's loop, the dispatcher's thread, or one of the registry's. Only
    `wait_until_free` and `terminate` block. The public fields are for reading, which the dispatcher does at any time.
    """

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        work_socket: socket.socket,
        control_socket: socket.socket,
        status_page: mmap.mmap,
        arena: Arena | None,
        variables: dict[str, str],
    ) -> None:
        self.process = process
        self.socket = work_socket
        self.arena = arena
        self._work = ipc.Channel(work_socket)
        self._control = ipc.Channel(control_socket)
        self._status = memoryview(status_page).cast("d")

        self.function_keys: list[bytes] = []  # of the functions that it keeps; the current one is last
        self.module_specs: dict[str, Any] = {}  # of the user's modules that it may have imported
        self.load_error: str | None = None  # the first traceback of a function that it could not load
        self._variables = variables  # its environment variables
        self._unanswered_loads = 0
        self.started_at = monotonic()
        self.loaded_at = 0.0  # when it last answered a LOAD, if it ever has

        self.pending: deque[Call] = deque()
        self.oldest_number = 1
        self.silent_since = 0.0  # when it last sent results, or was sent calls while it had none
        self._next_number = 1
        self._recall = _Recall.NONE
        self._argument_leases: deque[_ArgumentLeases] = deque()
        self._result_buffers: dict[int, ResultBuffer] = {}  # by call number

    @property
    def is_loading(self) -> bool:
        return self._unanswered_loads != 0

    @property
    def is_recalling(self) -> bool:
        """Whether a recall is unanswered. No chunk may be sent until it is answered."""
        return self._recall is _Recall.REQUESTED

    @property
    def has_stalled(self) -> bool:
        """Whether calls were recalled from it. It should then get no more until it has none pending."""
        return self._recall is not _Recall.NONE

    @property
    def is_busy(self) -> bool:
        """Whether it owes an answer to a call or to a recall."""
        return bool(self.pending) or self.is_recalling

    @property
    def has_unsent(self) -> bool:
        """Whether `poll` must be called again once the socket can be written."""
        return self._work.has_unsent

    @property
    def has_result_buffers(self) -> bool:
        return bool(self._result_buffers)

    def status(self) -> WorkerStatus:
        return WorkerStatus(int(self._status[ipc.STATUS_CALL]), self._status[ipc.STATUS_SINCE])

    def load_function(
        self,
        payload: FunctionPayload,
        environment: ParentEnvironment,
        keys_in_use: Container[bytes],
        *,
        has_timeout: bool,
    ) -> None:
        """Make this the worker's current function. The pickle is sent only if the worker does not have it.

        The worker keeps the last few functions, and also those in `keys_in_use`, whose passes may come back to it.
        """
        data = [] if payload.is_kept and payload.key in self.function_keys else [payload.data]
        keys = [key for key in self.function_keys if key != payload.key] + [payload.key]
        evicted_keys = [key for key in keys[:-MAX_LOADED_FUNCTIONS] if key not in keys_in_use]
        self.function_keys = [key for key in keys if key not in evicted_keys]
        changed_variables = environment.changes_since(self._variables)
        self._variables = environment.variables
        self.module_specs.update(environment.module_specs)
        self._unanswered_loads += 1
        settings = (
            environment.folder,
            environment.path,
            environment.argv,
            environment.torch_dtype,
            changed_variables,
            has_timeout,
        )
        with contextlib.suppress(EOFError):
            self._work.send(ipc.LOAD, payload.key, evicted_keys, settings, attachment=data)

    def send_chunk(
        self,
        calls: list[Call],
        arguments: PickledArguments,
        *,
        result_buffers: Sequence[ResultBuffer | None] = (),
        as_rows: bool = False,
    ) -> None:
        """Send the calls, and hold on to their shared memory. `result_buffers` is empty or has an item for each."""
        first = self._next_number
        self._next_number += len(calls)
        if not self.pending:
            self.oldest_number = first
            self.silent_since = monotonic()
            self._recall = _Recall.NONE
        self.pending.extend(calls)
        self._result_buffers.update((number, buffer) for number, buffer in enumerate(result_buffers, first) if buffer)
        if arguments.leases:
            self._argument_leases.append(_ArgumentLeases(self._next_number - 1, arguments.leases))
        regions = [buffer.regions if buffer else [] for buffer in result_buffers]
        with contextlib.suppress(EOFError):
            self._work.send(ipc.CHUNK, as_rows, first, len(calls), arguments.spans, regions, attachment=arguments.parts)

    def recall(self, *, keep_oldest: bool) -> None:
        """Ask for the outcomes that are ready, and for the calls that have not started.

        With `keep_oldest`, the oldest pending call is made in any case, so that repeated recalls cannot stop progress.
        """
        self._recall = _Recall.REQUESTED
        spared_number = self.oldest_number if keep_oldest else 0
        with contextlib.suppress(EOFError):
            self._control.send(ipc.RECALL, spared_number, self._next_number - 1)

    def poll(self) -> list[ipc.Message]:
        """Write and read what is possible without waiting. Raises `EOFError` if the worker has died.

        The answers to LOAD are handled here. The caller must handle RESULTS with `pop_answered`, and RECALLED with
        `pop_abandoned`.
        """
        if self._work.has_unsent:
            with contextlib.suppress(EOFError):  # what it sent before it died must still be read
                self._work.flush()
        first = self._work.receive()
        messages = [first, *self._work.receive_buffered()] if first else []
        for message in messages:
            if message[0] in (ipc.LOADED, ipc.LOAD_FAILED):
                self.loaded_at = monotonic()
                self._unanswered_loads -= 1
            if message[0] == ipc.LOAD_FAILED:
                self.load_error = self.load_error or message[1]
        return messages

    def pop_answered(self, count: int) -> list[Call]:
        """Remove and return the oldest `count` pending calls, whose outcomes have arrived."""
        pop = self.pending.popleft
        calls = [pop() for _ in range(count)]
        self.oldest_number += count
        self.silent_since = monotonic()
        leases = self._argument_leases
        while leases and (leases[0].last_number < self.oldest_number or not self.pending):
            leases.popleft()
        return calls

    def pop_result_buffer(self, number: int) -> ResultBuffer | None:
        return self._result_buffers.pop(number, None)

    def pop_abandoned(self, after: int) -> tuple[list[Call], list[ResultBuffer]]:
        """Remove and return the pending calls numbered above `after`, which it will not answer, and their buffers."""
        if self._recall is _Recall.REQUESTED:
            self._recall = _Recall.ANSWERED
        kept = max(0, after + 1 - self.oldest_number)
        calls = [self.pending.pop() for _ in range(len(self.pending) - kept)]
        calls.reverse()
        buffers = [self._result_buffers.pop(number) for number in list(self._result_buffers) if number > after]
        return calls, buffers

    def wait_until_free(self, deadline: float) -> bool:
        """Wait until it is not busy, dropping any results, and return whether it can be used again.

        It cannot if it has died, has failed to load a function, or is still busy at `deadline` by `time.monotonic`.
        """
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            while True:
                try:
                    messages = self.poll()
                except EOFError:
                    return False
                for message in messages:
                    if message[0] == ipc.RESULTS:
                        self.pop_answered(len(message[1]))
                    elif message[0] == ipc.RECALLED:
                        self.pop_abandoned(after=message[1])
                if not self.is_busy:
                    self._result_buffers.clear()
                    self._argument_leases.clear()
                    return self.load_error is None
                remaining = deadline - monotonic()
                if remaining <= 0:
                    return False
                selector.select(_WRITE_RETRY_SECONDS if self.has_unsent else remaining)

    def request_exit(self) -> None:
        """Close the work socket, which makes the worker exit normally."""
        self.socket.close()

    def kill(self) -> None:
        """Kill the worker and whatever it has started, without waiting."""
        if self.process.returncode is None:
            with contextlib.suppress(OSError):
                if sys.platform != "win32":
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.kill()

    def terminate(self, grace_seconds: float) -> int:
        """Kill the worker, unless it exits within `grace_seconds`. Returns its exit code once it has gone."""
        if grace_seconds > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_seconds)
        self.kill()
        exit_code = self.process.wait()
        self._close_connections()
        return exit_code

    def disown(self) -> None:
        """In a forked copy of the parent, let go of the worker and leave it running."""
        self.process.returncode = 0  # so that this process neither waits for it nor kills it
        self._close_connections()

    def _close_connections(self) -> None:
        assert self.process.stdin is not None
        for connection in (self.socket, self._control.socket, self.process.stdin):
            connection.close()


def describe_exit(exit_code: int) -> str:
    """How a process ended, for a message. A negative code is the number of the signal that killed it."""
    if exit_code >= 0:
        return f"exit code {exit_code}"
    try:
        name = signal.Signals(-exit_code).name
    except ValueError:
        name = f"signal {-exit_code}"
    hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return f"killed by {name}{hint}"
