"""The cores and the memory that this process may use, which are the default budgets.

In a container the machine's totals mislead, so the limits of Linux control groups (versions 1 and 2) are applied too.
The `root` parameters let tests supply their own `/proc` and `/sys`.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_ASSUMED_MEMORY = 4 << 30  # For a system that does not report its memory.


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
