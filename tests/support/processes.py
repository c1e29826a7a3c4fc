"""What the tests of executors share. Worker processes import it by name."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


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
    return [type(item) if isinstance(item, Exception) else item for item in found]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


def meet(folder, name, count):
    """Return only once `count` callers are here at the same time."""
    (folder / str(name)).touch()
    wait_until(lambda: len(list(folder.iterdir())) >= count)


def first_time(path):
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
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
        workers=len(registry.everyone),
        busy=len(registry.everyone) - len(registry.idle),
        arenas=0 if arena is None else 1,
        reaper_threads=0 if registry.janitor is None else 1,
        leased_blocks=0 if arena is None else len(arena._leased) - len(arena._returned),
    )


def busy_workers():
    """The worker processes that belong to a pass, in order of process id. Each has a `kill` method."""
    registry = _registry()
    return sorted(registry.everyone - set(registry.idle), key=lambda worker: worker.process.pid)


def _registry():
    # Imported here because workers import this module, and some tests check that they have not imported asyncpipe.
    from asyncpipe._executors.process import idle_workers

    return idle_workers._state


def start_script(folder, source):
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
    with start_script(folder, source) as process:
        out, err = process.communicate(timeout=100)
    assert (process.returncode, err) == (0, "")
    return out
