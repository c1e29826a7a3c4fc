"""Ties a worker's life to its parent's, and to nothing else."""

import contextlib
import os
import signal
import sys
from typing import NoReturn


def attach() -> None:
    """Standard input is a pipe that the parent holds open until it is done with us."""
    for name in ("SIGINT", "SIGTTOU"):  # the second would stop us for printing from outside the terminal's group
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    pipe = os.dup(0)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    if sys.platform == "linux":
        import fcntl

        # The kernel kills our group when the pipe closes. Unlike a thread, that works while a call holds the GIL.
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def die() -> NoReturn:
    """End this process and those that it started."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
