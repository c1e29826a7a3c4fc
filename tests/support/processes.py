"""Helpers for the tests of executors.

Worker processes import this module by name, so it imports asyncpipe only inside functions, to keep their start quick.
"""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class NullOwner:
    """An owner for a `WorkQueue` that has no stage. It waits for no clean-up."""

    def wait_at_close(self, cleanup, *, cut=False):
        pass


def process_map(source, fn, workers=2, **settings):
    """A map in worker processes over `source`, which is a count or a list of items."""
    import asyncpipe as ap

    dataset = ap.range(source) if isinstance(source, int) else ap.from_items(source)
    return dataset.map(fn, workers, executor="process", **settings)


def outcomes(dataset, **how):
    """Elements, and the exception in the place of each one that failed."""
    found = []
    with dataset.open(**(how or {"epoch": 0})) as iterator:
        while True:
            try:
                found.append(next(iterator))
            except StopIteration:
                return found
            except Exception as error:
                found.append(error.with_traceback(None))


def kinds(found):
    """The `outcomes`, with each exception replaced by its type."""
    return [type(item) if isinstance(item, Exception) else item for item in found]


def wait_until(condition, seconds=30):
    """Block until `condition()` is true. `seconds` is only a guard against hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {seconds} s"
        time.sleep(0.002)


def file_barrier(folder, name, count):
    """Block until `count` callers with different names have arrived, in any processes. It then stays open."""
    (folder / str(name)).touch()
    wait_until(lambda: len(list(folder.iterdir())) >= count)


def first_time(path):
    """True for exactly one caller with this path, in any process."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def has_exited(pid):
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class WorkerStatistics(NamedTuple):
    """What this program's worker processes hold at one moment. Immutable."""

    workers: int  # busy or idle
    busy: int
    arenas: int  # 0 or 1; an arena holds one descriptor
    reaper_threads: int  # 0 or 1
    leased_blocks: int  # of shared memory


def worker_statistics():
    registry = _registry()
    arena = registry.arena
    return WorkerStatistics(
        workers=len(registry.all_workers),
        busy=len(registry.all_workers) - len(registry.idle_workers),
        arenas=0 if arena is None else 1,
        reaper_threads=0 if registry.idle_reaper is None else 1,
        leased_blocks=0 if arena is None else len(arena._leased) - len(arena._freed),
    )


def busy_workers():
    """The worker processes that belong to a pass, in order of process id. Each has a `kill` method."""
    registry = _registry()
    return sorted(registry.all_workers - set(registry.idle_workers), key=lambda worker: worker.process.pid)


def _registry():
    from asyncpipe._executors.process.registry import registry

    return registry


def start_script(folder, source):
    """Start `source` as a program in a session of its own, so that a test can signal its process group."""
    (folder / "script.py").write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, "-W", "error", "script.py"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run_script(folder, source):
    """Run `source` as a program, assert that it succeeds and writes no error, and return its output."""
    with start_script(folder, source) as process:
        out, err = process.communicate(timeout=100)
    assert (process.returncode, err) == (0, "")
    return out
