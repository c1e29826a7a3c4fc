"""A worker process from start to end."""

import contextlib
import importlib
import io
import os
import socket
import sys
import threading
import traceback
from typing import Any

from asyncpipe._executors.process.worker import memory, parent_death
from asyncpipe._executors.process.worker.calls import Caller
from asyncpipe._executors.process.worker.channel import CHUNK, READY, REFUSED, Channel
from asyncpipe._executors.process.worker.pickling import WorkerPickler
from asyncpipe._executors.process.worker.program import Program, reseed


def main(work: int | bytes, control: int | bytes, status: memory.Address, arena: memory.Address | None) -> None:
    parent_death.attach()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a worker may be killed at any time
    channel = _connect(work)
    caller = Caller(channel, memory.attach(status), memory.attach(arena) if arena else None)
    threading.Thread(target=_watch, args=(_connect(control), caller), name="asyncpipe-watch", daemon=True).start()
    with channel.socket, contextlib.suppress(EOFError):
        _serve(channel, caller)


def _connect(handle: int | bytes) -> Channel:
    if sys.platform == "win32":
        connection = socket.fromshare(handle)
    else:
        connection = socket.socket(fileno=int(handle))
        # Held open by a fork, the socket would hide our death; used by one, it would carry results twice.
        os.register_at_fork(after_in_child=connection.close)
    connection.set_inheritable(False)
    connection.setblocking(True)
    return Channel(connection)


def _watch(control: Channel, caller: Caller) -> None:
    with contextlib.suppress(EOFError):
        while message := control.receive():
            with contextlib.suppress(EOFError):
                caller.recall(*message[1:])
    parent_death.die()


def _serve(channel: Channel, caller: Caller) -> None:
    programs: dict[bytes, Program] = {}
    current: tuple[Any, WorkerPickler] | None = None
    while message := channel.receive():
        if message[0] == CHUNK:
            assert current is not None
            current[1].keep_order = not message[1]
            caller.run(*current, *message[2:])
            continue
        _, key, data, forgotten, surroundings = message
        current = None
        programs.pop(forgotten, None)
        try:
            _adopt(*surroundings)
            if data is not None:
                programs[key] = Program(data)
            programs[key].publish()
            programs[key].activate()
            reseed()
        except BaseException as error:
            caller.send(REFUSED, "".join(traceback.format_exception(error, limit=-3)).strip())
        else:
            current = programs[key].fn, WorkerPickler(peer=programs[key].parent, trust_hooks=True)
            caller.send(READY)
        del message, data


def _adopt(folder: str | None, path: list[str], argv: list[str], changes: dict[str, str | None], warm: bool) -> None:
    """Follow the parent, which may have moved on since this process started."""
    if folder is not None:
        os.chdir(folder)
    sys.path[:], sys.argv[:] = path, argv
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if warm:  # `random_map` imports it in the first call, where it would count against that call's timeout
        importlib.import_module("numpy.random")
