"""The cores and the memory that this process may use, which are the default budgets, and when the cores count as busy.

In a container the machine's totals mislead, so the limits of Linux control groups (versions 1 and 2) are applied too.
The `root` parameters let tests supply their own `/proc` and `/sys`.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ASSUMED_MEMORY = 4 << 30  # For a system that does not report its memory.

# Threads that together use no more cores than this are taking turns with the GIL. The excess over 1 allows for noise.
ONE_CORE = 1.25
# With more calls than this under way on average, threads that release the GIL would pass `ONE_CORE`.
SEVERAL_CALLS = 1.7

_BUSY_CORE = 0.75  # Of the one core that the event loop, or the GIL, can use.
_BUSY_BUDGET = 0.7  # Of the CPU budget.
_FULL = 0.92  # Of either. Scheduling wastes the rest.
_TWO_CORES = 1.5  # A quota may be a fraction, and half a core is enough for a worker process to pay.


class SystemLoad(NamedTuple):
    """The CPU use over some span of time, in cores, and what it means. It is immutable.

    The tuner makes one for the last moments, and `explain()` one for the whole pass. Both ask it whether the CPU or the
    GIL is the bound, so that they judge by the same thresholds. *Busy* means that a resource is probably what bounds
    the pipeline, and *full* that nothing is to be gained by asking more of it.

    >>> load = SystemLoad(process_cores=1.0, loop_cores=0.1, used_cores=1.0, cpu_budget=4, machine_cores=4)
    >>> load.cores_are_busy, load.threads_share_gil(running=8)
    (False, True)
    """

    process_cores: float  # Used by all the threads of this process.
    loop_cores: float  # Used by the event loop's thread.
    used_cores: float  # All that counts against the budget, worker processes included.
    cpu_budget: float  # At most `machine_cores`.
    machine_cores: float

    @property
    def budget_is_strict(self) -> bool:
        """Whether the budget is less than the machine has, so that nothing but the tuner enforces it."""
        return self.cpu_budget < self.machine_cores

    @property
    def has_second_core(self) -> bool:
        return self.cpu_budget >= _TWO_CORES

    @property
    def cores_are_busy(self) -> bool:
        return self.used_cores > _BUSY_BUDGET * self.cpu_budget

    @property
    def cores_are_full(self) -> bool:
        return self.used_cores > _FULL * self.cpu_budget

    @property
    def loop_is_busy(self) -> bool:
        return self.loop_cores > _BUSY_CORE

    @property
    def loop_is_full(self) -> bool:
        return self.loop_cores > _FULL

    @property
    def gil_is_released(self) -> bool:
        """Whether the process uses more CPU than it could if all its threads held the GIL."""
        return self.process_cores > ONE_CORE

    def threads_share_gil(self, running: float) -> bool:
        """Whether `running` calls at once keep one core busy, and no more."""
        return running > SEVERAL_CALLS and self.process_cores > _BUSY_CORE and not self.gil_is_released


def usable_cores(root: Path | None = None) -> float:
    """The cores that affinity and the cgroup's quota allow, perhaps a fraction. Without a `root` it reads no file."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _CPU_QUOTA_AT_START if root is None else _cpu_quota(root)
    return min(float(cores or 1), quota)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can still be allocated without swapping or passing a cgroup's limit. It reads files."""
    available = _read_field(root / "proc/meminfo", "MemAvailable:") * 1024
    if not available:
        available = _physical_memory() // 2  # This is not Linux, so assume that half is in use.
    for folder in _cgroup_folders(root, "memory"):
        limit = _read_number(folder / "memory.max", folder / "memory.limit_in_bytes")
        usage = _read_number(folder / "memory.current", folder / "memory.usage_in_bytes")
        if limit is None or usage is None:
            continue
        # The usage includes the page cache. A pipeline that reads files fills that, but the kernel frees it on demand.
        statistics = folder / "memory.stat"
        page_cache = _read_field(statistics, "inactive_file") + _read_field(statistics, "active_file")
        in_use = max(usage - page_cache, 0)
        available = min(available, max(limit - in_use, 0))
    return available


def _cpu_quota(root: Path) -> float:
    """The cores that the strictest cgroup allows, or infinity."""
    cores = float("inf")
    for folder in _cgroup_folders(root, "cpu"):
        words = _read_words(folder / "cpu.max")
        if not words:  # Version 1 keeps the two numbers in two files.
            words = _read_words(folder / "cpu.cfs_quota_us") + _read_words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):  # "max" or -1 is no quota.
            quota, period = map(int, words)
            cores = min(cores, quota / period)
    return cores


def _physical_memory() -> int:
    with contextlib.suppress(AttributeError, ValueError, OSError):
        if (size := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) > 0:
            return size
    return _ASSUMED_MEMORY


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders for `controller`, and their parents, whose limits apply too."""
    for line in _read_words(root / "proc/self/cgroup"):
        # A line is `id:controllers:path`. Version 2 has one hierarchy for all controllers, and names none.
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers:
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        relative = Path(path.lstrip("/"))
        yield from (mount / folder for folder in (relative, *relative.parents))


def _read_words(path: Path) -> list[str]:
    """The file split at white space, or nothing if it cannot be read."""
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _read_number(version_2: Path, version_1: Path) -> int | None:
    """The number in whichever of the two files exists. None if there is none, as in a file that says "max"."""
    words = _read_words(version_2) or _read_words(version_1)
    return int(words[0]) if words and words[0].isdigit() else None


def _read_field(path: Path, name: str) -> int:
    """The number that follows the word `name` in the file, or 0."""
    words = _read_words(path)
    value = words[words.index(name) + 1] if name in words[:-1] else ""
    return int(value) if value.isdigit() else 0


# These are read on import, because they are first needed on an event loop, where reading files would block.
_CPU_QUOTA_AT_START = _cpu_quota(Path("/"))
MEMORY_AT_START = available_memory()
