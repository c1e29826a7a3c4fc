"""Writing a file so that no reader ever sees a part of it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


@contextlib.contextmanager
def atomic_write(
    path: Path,
    *,
    encoding: str | None = None,
    overwrite: bool = True,
    durable: bool = False,
    permissions: int = 0o666,
    temporary_name: str | None = None,
) -> Iterator[IO[Any]]:
    """Open a temporary file beside `path`, and give it the name `path` when the block ends without an error.

    A reader finds the old file or the whole new one. If the block raises, `path` is untouched and the temporary file is
    removed. The folder must exist. This blocks, so do not call it on an event loop.

    Args:
        encoding: Opens the file for text. Without one it takes bytes.
        overwrite: If false, a file that is already at `path` is kept, and what was written is silently dropped.
        durable: Flushes the file and its name to the disk, so that they survive a loss of power.
        permissions: The new file's mode, less the umask. The temporary file has it from the start.
        temporary_name: A unique name for the temporary file, for a caller that cleans up after killed writers.

    >>> with atomic_write(folder / "greeting", encoding="ascii") as file:
    ...     print("hello", file=file)
    >>> (folder / "greeting").read_text().strip()
    'hello'
    """
    temporary = path.with_name(temporary_name or f".{path.name}.{os.urandom(6).hex()}")
    mode = "xb" if encoding is None else "x"
    try:
        with open(
            temporary, mode, encoding=encoding, opener=lambda name, flags: os.open(name, flags, permissions)
        ) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if overwrite:
            os.replace(temporary, path)
        else:
            _link_unless_present(temporary, path)
        if durable:
            sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _link_unless_present(temporary: Path, path: Path) -> None:
    """Name the file `path` unless that name is taken. A hard link tests and creates in one step; a rename cannot."""
    try:
        os.link(temporary, path)
    except OSError:
        # Either the name is taken, or the file system has no hard links. Without links, two writers can both pass
        # this test, and then the later one wins.
        if not path.exists():
            os.replace(temporary, path)


def make_folder(folder: Path) -> None:
    """Make the folder and its parents, so that they outlast a loss of power."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync_folder(each.parent)


def sync_folder(folder: Path) -> None:
    """Flush the names in the folder to the disk."""
    if sys.platform == "win32":  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
