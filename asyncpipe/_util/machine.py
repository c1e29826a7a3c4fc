"""The cores and the memory that this process may use: the default budgets."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_ASSUMED_MEMORY = 4 << 30  # where the system will not say


def usable_cores(root: Path | None = None) -> float:
    """What affinity and the cgroup's quota allow. May be a fraction. Without a `root` it reads no file."""
    cores = float(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    return min(cores, _QUOTA if root is None else _quota(root))


def _quota(root: Path) -> float:
    cores = float("inf")
    for group in _groups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            cores = min(cores, int(words[0]) / int(words[1]))
    return cores


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be allocated without swapping or passing the cgroup's limit. It reads files."""
    available = _field(root / "proc/meminfo", "MemAvailable:") * 1024 or _physical_memory() // 2
    for group in _groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and limit[0].isdigit() and used and used[0].isdigit():
            # Usage counts the page cache, which a pipeline that reads files fills, and which the kernel gives back.
            cache = _field(group / "memory.stat", "inactive_file") + _field(group / "memory.stat", "active_file")
            available = min(available, max(int(limit[0]) - max(int(used[0]) - cache, 0), 0))
    return available


def _physical_memory() -> int:
    with contextlib.suppress(AttributeError, ValueError, OSError):
        if (size := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) > 0:
            return size
    return _ASSUMED_MEMORY


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their parents, whose limits apply too, in versions 1 and 2."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _field(path: Path, name: str) -> int:
    words = _words(path)
    value = words[words.index(name) + 1] if name in words[:-1] else ""
    return int(value) if value.isdigit() else 0


# Read now, because they are first needed on an event loop.
_QUOTA = _quota(Path("/"))
MEMORY_AT_START = available_memory()
