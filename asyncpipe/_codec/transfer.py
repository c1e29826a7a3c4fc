"""Many buffers to or from a blocking file. They go in one system call, since after each the GIL must be won back."""

import io
import os
from collections.abc import Sequence
from typing import Any

from asyncpipe._codec.codec import Buffer

_MAX_BUFFERS = 512  # in one system call


def write(file: Any, buffers: Sequence[Buffer]) -> None:
    """Write all of `buffers` to an unbuffered file."""
    pending = _stacked(buffers)
    while pending:
        if hasattr(os, "writev"):
            _advance(pending, os.writev(file.fileno(), pending[: -_MAX_BUFFERS - 1 : -1]))
        else:
            _advance(pending, file.write(pending[-1]))


def fill(file: Any, buffers: Sequence[Buffer]) -> bool:
    """Read into all of `buffers`. False if the file ends first."""
    pending = _stacked(buffers)
    while pending:
        if type(file) is io.FileIO and hasattr(os, "readv"):
            done = os.readv(file.fileno(), pending[: -_MAX_BUFFERS - 1 : -1])
        else:
            done = file.readinto(pending[-1])
        if not done:
            return False
        _advance(pending, done)
    return True


def _stacked(buffers: Sequence[Buffer]) -> list[memoryview]:
    return [memoryview(buffer) for buffer in reversed(buffers) if len(buffer)]


def _advance(pending: list[memoryview], done: int) -> None:
    while pending and done >= len(pending[-1]):
        done -= len(pending.pop())
    if done:
        pending[-1] = pending[-1][done:]
