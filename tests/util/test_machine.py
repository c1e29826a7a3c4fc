import os
from types import SimpleNamespace

import psutil
import pytest

from asyncpipe._engine import limits
from asyncpipe._util import machine as machine_module
from asyncpipe._util import threads
from asyncpipe._util.machine import available_memory, default_cpu_budget, usable_cores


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


def test_version_1_counts_the_page_cache_of_the_groups_below(machine):
    files = {
        "memory/memory.limit_in_bytes": "5000",
        "memory/memory.usage_in_bytes": "4900",
        "memory/memory.stat": "inactive_file 10\nactive_file 0\ntotal_inactive_file 3000\ntotal_active_file 900\n",
    }
    assert machine("4:memory:/\n", files)[1] == 4000


def test_a_system_without_proc_is_asked_through_psutil(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=123_456))
    assert (usable_cores(tmp_path), available_memory(tmp_path)) == (os.cpu_count(), 123_456)


@pytest.mark.parametrize(
    ("variables", "ranks", "cores"),
    [
        ({}, 1, 16),
        ({"LOCAL_WORLD_SIZE": "4"}, 4, 4),
        ({"LOCAL_WORLD_SIZE": "many"}, 1, 16),
        ({"LOCAL_WORLD_SIZE": "0"}, 1, 16),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_TASKS_PER_NODE": "1", "SLURM_CPUS_ON_NODE": "64"}, 8, 2),
        ({"SLURM_NTASKS_PER_NODE": "2"}, 2, 8),
        ({"SLURM_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "1"}, 4, 4),
        ({"SLURM_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "2"}, 2, 8),
        ({"SLURM_TASKS_PER_NODE": "8", "SLURM_STEP_TASKS_PER_NODE": "1"}, 1, 16),
        ({"SLURM_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "64"}, 4, 16),  # Each task is bound to its own 16.
    ],
)
def test_the_ranks_of_a_host_share_the_default_budgets(monkeypatch, variables, ranks, cores):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(machine_module, "usable_cores", lambda: 16)
    monkeypatch.setattr(limits, "available_memory", lambda: 1600)
    monkeypatch.setattr(threads, "start", lambda job: job())
    assert default_cpu_budget() == cores
    assert limits.MemoryBudget(None).size() == 800 // ranks
    assert limits.MemoryBudget(1000).size() == 1000
