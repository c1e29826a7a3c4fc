"""Starts the process of one worker. All of it blocks."""

import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, Any

from asyncpipe._executors.process.function_payload import ParentEnvironment
from asyncpipe._executors.process.shared_memory import Arena
from asyncpipe._executors.process.worker import ipc
from asyncpipe._executors.process.worker_process import WorkerProcess

_BOOT_SCRIPT = os.path.join(os.path.dirname(ipc.__file__), "boot.py")
_SEND_BUFFER_BYTES = 4 << 20  # asked for on the work socket, so that a whole chunk can wait in it
_F_SETNOSIGPIPE = 73  # of macOS; `fcntl` exports it only from Python 3.13 on


def start_worker(arena: Arena | None, environment: ParentEnvironment, modules: Sequence[str]) -> WorkerProcess:
    """Start a process with its two sockets and its status page. It boots, and imports `modules`, in the background."""
    with contextlib.ExitStack() as close_always, contextlib.ExitStack() as close_on_error:

        def socket_pair() -> tuple[socket.socket, socket.socket]:
            ours, theirs = socket.socketpair()
            close_on_error.enter_context(ours)
            close_always.enter_context(theirs)
            ours.setblocking(False)
            return ours, theirs

        work, their_work = socket_pair()
        control, their_control = socket_pair()
        for end in (work, their_work):
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        status = ipc.SharedMemory(ipc.STATUS_BYTES)
        close_always.callback(status.close_descriptor)
        addresses: list[ipc.Address | None] = [status.address, arena.memory.address if arena else None]
        process, handles = _spawn([their_work, their_control], addresses, environment.variables)
        close_on_error.pop_all()

    worker = WorkerProcess(process, work, control, status.map, arena, environment.variables)
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # it has died already, which reading from its socket will show
        _write_without_signal(process.stdin, marshal.dumps((environment.path, (*handles, *addresses, *modules))))
    return worker


def _spawn(
    sockets: list[socket.socket], addresses: list[ipc.Address | None], variables: dict[str, str]
) -> tuple[subprocess.Popen[bytes], list[Any]]:
    """Run the boot script in a new interpreter. Returns the process, and the handles by which it finds `sockets`.

    It gets a process group of its own, so that a terminal's Ctrl-C does not reach it, and so that killing the group
    kills whatever it has started.
    """
    # `multiprocessing` passes on options such as -O and -W by the same private function.
    flags: list[str] = getattr(subprocess, "_args_from_interpreter_flags", list)()
    command = [sys.executable, *flags, "-P", _BOOT_SCRIPT]  # -P keeps the script's folder off the import path
    if sys.platform == "win32":
        # A virtual environment's python.exe only launches the real one, and a socket is shared with one process id.
        command[0] = getattr(sys, "_base_executable", sys.executable)
        variables = {**variables, "__PYVENV_LAUNCHER__": sys.executable}
        process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, env=variables, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP
        )
        return process, [end.share(process.pid) for end in sockets]
    handles = [end.fileno() for end in sockets]
    inherited = handles + [int(address[0]) for address in addresses if address]
    process = subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, env=variables, pass_fds=inherited, process_group=0
    )
    return process, handles


def _write_without_signal(pipe: IO[bytes], data: bytes) -> None:
    """If the reader has gone, raise `OSError` and no SIGPIPE, whatever the program has set that signal to do."""
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(pipe, _F_SETNOSIGPIPE, 1)
    if sys.platform in ("darwin", "win32"):
        pipe.write(data)
        return
    # The signal goes to the thread that writes, which can hold it back and then take it off its queue.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
    try:
        pipe.write(data)
    finally:
        signal.sigtimedwait({signal.SIGPIPE}, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
