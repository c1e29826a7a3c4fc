"""Locks between processes and threads. The system frees one when its holder dies, so none is ever removed by hand."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

_POLL_SECONDS = 0.002


@contextlib.contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """For a lock that only saves work: hold it for the block if it is free, and say whether to go ahead.

    On a file system without locks, everybody goes ahead.
    """
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=False))
        except filelock.Timeout:
            is_free = False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            is_free = True
        else:
            is_free = True
        yield is_free


def wait_for_lock(path: Path) -> contextlib.AbstractContextManager[object]:
    """For a lock that is held only for moments."""
    return filelock.FileLock(path, fallback_to_soft=False).acquire(poll_interval=_POLL_SECONDS)
