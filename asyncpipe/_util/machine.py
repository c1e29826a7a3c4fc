"""The cores and the memory that this process may use, from which the default budgets come.

In a container the machine's totals mislead, so the limits of Linux control groups (versions 1 and 2) are applied too.
The `root` parameters let tests supply their own `/proc` and `/sys`.
"""

import os
from collections.abc import Iterator
from pathlib import Path

_ASSUMED_MEMORY = 2 << 30  # For a system that does not report its memory.

# Threads that together use no more cores than this are taking turns with the GIL. The excess over 1 allows for noise.
ONE_CORE = 1.25


def usable_cores(root: Path | None = None) -> float:
    """The cores that affinity and the cgroup's quota allow, perhaps a fraction. Without a `root` it reads no file."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _CPU_QUOTA_AT_START if root is None else _cpu_quota(root)
    return min(float(cores or 1), quota)


def default_cpu_budget() -> float:
    """This process's part of the usable cores, which it shares with the other ranks of its job on this host."""
    cores = usable_cores()
    if _count("LOCAL_WORLD_SIZE"):
        return cores / local_ranks()
    # Slurm may have bound each task to its own cores, which must not be divided again.
    return min(cores, max(cores, _count("SLURM_CPUS_ON_NODE")) / local_ranks())


def local_ranks() -> int:
    """How many processes of this job run on this host, by what torchrun or Slurm has put in the environment."""
    return _count("LOCAL_WORLD_SIZE") or _slurm_tasks_on_node() or _count("SLURM_NTASKS_PER_NODE") or 1


def _slurm_tasks_on_node() -> int:
    """Slurm lists the tasks of all nodes in order, as in `4(x2),3`."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    node = _count("SLURM_NODEID")
    for entry in listed.split(","):
        tasks, _, nodes = entry.removesuffix(")").partition("(x")
        node -= int(nodes) if nodes.isdecimal() else 1
        if node < 0:
            return int(tasks) if tasks.isdecimal() else 0
    return 0


def _count(variable: str) -> int:
    """The whole number in an environment variable, or 0."""
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else 0


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can still be allocated without swapping or passing a cgroup's limit. It reads files."""
    available = _read_field(root / "proc/meminfo", "MemAvailable:") * 1024
    if not available:
        available = _available_without_proc()
    for folder in _cgroup_folders(root, "memory"):
        limit = _read_number(folder / "memory.max", folder / "memory.limit_in_bytes")
        usage = _read_number(folder / "memory.current", folder / "memory.usage_in_bytes")
        if limit is None or usage is None:
            continue
        # The usage includes the page cache. A pipeline that reads files fills that, but the kernel frees it on demand.
        statistics = folder / "memory.stat"
        # In version 1 the usage covers the groups below too, and of the statistics only those named `total_` do.
        page_cache = sum(
            _read_field(statistics, f"total_{name}") or _read_field(statistics, name)
            for name in ("inactive_file", "active_file")
        )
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


def _available_without_proc() -> int:
    """psutil is a dependency everywhere but on Linux, where only a system without `/proc` gets here."""
    try:
        import psutil

        return int(psutil.virtual_memory().available)
    except (ImportError, OSError):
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
