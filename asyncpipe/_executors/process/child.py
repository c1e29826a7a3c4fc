"""One worker process, as its parent sees it. It belongs to one thread at a time."""

import contextlib
import marshal
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections import deque
from time import monotonic
from typing import Any

from asyncpipe._executors.chunker import Call
from asyncpipe._executors.process.arena import Arena, Lease
from asyncpipe._executors.process.function_payload import FunctionPayload
from asyncpipe._executors.process.parent_env import ParentEnvironment
from asyncpipe._executors.process.result_buffers import Room
from asyncpipe._executors.process.worker import channel, memory
from asyncpipe._executors.process.worker.channel import Channel
from asyncpipe._executors.process.worker.program import KEPT

_BOOT = os.path.join(os.path.dirname(channel.__file__), "boot.py")
_SOCKET_BYTES = 4 << 20


class Child:
    def __init__(self, arena: Arena | None, surroundings: ParentEnvironment) -> None:
        self.arena = arena
        self.programs: list[bytes] = []  # the keys of the functions that it holds, the current one last
        self.modules: dict[str, Any] = {}
        self.unanswered = 0  # functions that it has yet to load
        self.refusal: str | None = None
        self.pending: deque[Call] = deque()  # sent, and without an outcome
        self.oldest = 1  # the number of the first of those
        self.rooms: dict[int, Room] = {}  # by number
        self.recalling = False
        self.stalled = False  # calls were taken back, and it gets no more until it has none
        self.heard = 0.0  # when it last gave results, or was given work while it had none
        self._next = 1
        self._arguments: deque[tuple[int, list[Lease]]] = deque()  # shared memory, and the last call that needs it
        self._environment = surroundings.environment
        self._start(surroundings)

    def _start(self, surroundings: ParentEnvironment) -> None:
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_error:
            pairs = []
            for _ in range(2):
                pairs.append(pair := socket.socketpair())
                on_error.enter_context(pair[0]).setblocking(False)
                always.enter_context(pair[1])
            for end in pairs[0]:
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            status = memory.Shared(memory.STATUS_BYTES)
            always.callback(status.close_descriptor)
            shared: list[memory.Address | None] = [status.address, self.arena.memory.address if self.arena else None]
            self.process, handles = _spawn([far for _, far in pairs], shared, surroundings.environment)
            on_error.pop_all()
        self.channel, self._control = (Channel(near) for near, _ in pairs)
        self._status = memoryview(status.map).cast("d")
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):  # it has died, which reading from it will show
            self.process.stdin.write(marshal.dumps((surroundings.path, (*handles, *shared))))

    def begin(self, shipment: FunctionPayload, surroundings: ParentEnvironment, timed: bool) -> None:
        known = shipment.key in self.programs
        self.programs = [key for key in self.programs if key != shipment.key] + [shipment.key]
        forgotten = self.programs.pop(0) if len(self.programs) > KEPT else None
        changes = surroundings.changes_since(self._environment)
        self._environment = surroundings.environment
        self.modules.update(surroundings.modules)
        self.unanswered += 1
        around = surroundings.folder, surroundings.path, surroundings.argv, changes, timed
        with contextlib.suppress(EOFError):
            self.channel.send(channel.BEGIN, shipment.key, None if known else shipment.data, forgotten, around)

    def assign(
        self,
        calls: list[Call],
        data: bytes,
        spans: list[memory.Span],
        leases: list[Lease],
        rooms: list[Room | None],
        as_rows: bool,
    ) -> None:
        """Send a chunk. `spans` and `leases` are for the arguments' arrays, and `rooms` for the results'."""
        first = self._next
        self._next += len(calls)
        if not self.pending:
            self.oldest, self.heard, self.stalled = first, monotonic(), False
        self.pending.extend(calls)
        self.rooms.update((number, room) for number, room in enumerate(rooms, first) if room)
        if leases:
            self._arguments.append((self._next - 1, leases))
        regions = [room.regions if room else [] for room in rooms]
        with contextlib.suppress(EOFError):
            self.channel.send(channel.CHUNK, as_rows, first, len(calls), data, spans, regions)

    def recall(self, *, spare_one: bool) -> None:
        """Ask for the results that are ready, and for the calls that have not started."""
        self.recalling = self.stalled = True
        with contextlib.suppress(EOFError):
            self._control.send(channel.RECALL, self.oldest if spare_one else 0, self._next - 1)

    def messages(self) -> list[tuple[Any, ...]]:
        """Write and read what can be without waiting. Raises `EOFError` if it has died."""
        if self.channel.unsent:
            with contextlib.suppress(EOFError):  # first read what it had sent
                self.channel.flush()
        first = self.channel.receive()
        messages = [first, *self.channel.receive_buffered()] if first else []
        for message in messages:
            if message[0] in (channel.READY, channel.REFUSED):
                self.unanswered -= 1
                self.refusal = self.refusal or (message[1] if message[0] == channel.REFUSED else None)
        return messages

    def answered(self, count: int) -> list[Call]:
        """The oldest `count` calls have their outcomes."""
        take = self.pending.popleft
        calls = [take() for _ in range(count)]
        self.oldest += count
        self.heard = monotonic()
        while self._arguments and (self._arguments[0][0] < self.oldest or not self.pending):
            self._arguments.popleft()
        return calls

    def give_up(self, after: int) -> tuple[list[Call], list[Room]]:
        """The calls after number `after` will never get an outcome."""
        self.recalling = False
        calls = [self.pending.pop() for _ in range(len(self.pending) - max(0, after + 1 - self.oldest))]
        return calls[::-1], [self.rooms.pop(number) for number in list(self.rooms) if number > after]

    def running(self) -> tuple[int, float]:
        """The number of the call that it is making (see `memory.RUNNING`), and since when."""
        return int(self._status[memory.RUNNING]), self._status[memory.SINCE]

    def settle(self, deadline: float) -> bool:
        """Wait for its calls to end, dropping their results. Says whether it can be used again."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.channel.socket, selectors.EVENT_READ)
            while True:
                try:
                    for message in self.messages():
                        if message[0] == channel.RESULTS:
                            self.answered(len(message[1]))
                        elif message[0] == channel.RECALLED:
                            self.give_up(message[1])
                except EOFError:
                    return False
                if not self.pending and not self.recalling:
                    self.rooms.clear()
                    self._arguments.clear()
                    return self.refusal is None
                if (left := deadline - monotonic()) <= 0:
                    return False
                selector.select(0.001 if self.channel.unsent else left)

    def dismiss(self) -> None:
        """Have it exit in the ordinary way, flushing its files."""
        self.channel.socket.close()

    def kill(self) -> None:
        """With whatever it has started."""
        if self.process.returncode is None:
            with contextlib.suppress(OSError):
                if sys.platform != "win32":
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.kill()

    def end(self, patience: float = 0.0) -> int:
        """Wait until it has gone, killing it after `patience` seconds. Gives its exit code."""
        if patience > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(patience)
        self.kill()
        code = self.process.wait()
        self.disconnect()
        return code

    def disconnect(self) -> None:
        assert self.process.stdin is not None
        for end in (self.channel.socket, self._control.socket, self.process.stdin):
            end.close()


def _spawn(
    sockets: list[socket.socket], shared: list[memory.Address | None], environment: dict[str, str]
) -> tuple[subprocess.Popen[bytes], list[Any]]:
    """A new interpreter, in a process group of its own so that a terminal's Ctrl-C does not reach it."""
    flags: list[str] = getattr(subprocess, "_args_from_interpreter_flags", list)()
    command = [sys.executable, *flags, "-P", _BOOT]
    if sys.platform == "win32":
        # An environment's python.exe only launches the real one, and sockets are shared with a process by its id.
        command[0] = getattr(sys, "_base_executable", sys.executable)
        environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
        group = subprocess.CREATE_NEW_PROCESS_GROUP
        process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, env=environment, creationflags=group)
        return process, [end.share(process.pid) for end in sockets]
    handles = [end.fileno() for end in sockets]
    inherited = handles + [int(address[0]) for address in shared if address]
    process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, env=environment, pass_fds=inherited, process_group=0)
    return process, handles


def cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
    return f"killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
