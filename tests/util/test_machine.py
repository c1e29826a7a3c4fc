import os

import pytest

from asyncpipe._util.machine import available_memory, usable_cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Given `/proc/self/cgroup` and the cgroup files, it returns the usable cores and memory of a 16-core machine."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def build(cgroup, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files |= {"proc/self/cgroup": cgroup, "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return usable_cores(tmp_path), available_memory(tmp_path)

    return build


def test_no_limits(machine):
    assert machine("0::/\n", {"cpu.max": "max 100000", "memory.max": "max", "memory.current": "5"}) == (16, 8_192_000)


def test_version_2_with_a_tighter_parent(machine):
    files = {
        "pod/cpu.max": "150000 100000",
        "pod/job/cpu.max": "400000 100000",
        "pod/job/memory.max": "1000",
        "pod/job/memory.current": "900",
        "pod/job/memory.stat": "anon 300\ninactive_file 500\nactive_file 100\n",
    }
    assert machine("0::/pod/job\n", files) == (1.5, 700)


def test_version_1_inside_a_container(machine):
    files = {
        "cpu/cpu.cfs_quota_us": "300000",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "5000",
        "memory/memory.usage_in_bytes": "1000",
    }
    assert machine("4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n", files) == (3, 4000)


def test_a_system_without_proc(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(os, "sysconf", raising=False)
    assert (usable_cores(tmp_path), available_memory(tmp_path)) == (os.cpu_count(), 2 << 30)
