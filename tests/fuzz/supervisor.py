"""Runs a target's cases in a child process, which is ended if one case takes too much time or memory."""

import contextlib
import json
import math
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

TARGETS = ["states", "values", "caches", "replies", "records", "options", "indexes", "downloads", "jobs", "sinks"]
MAX_SECONDS = 20  # of one case: a hang, and not a slow machine
MAX_BYTES = 512 << 20


def supervise(target, seeds, seconds=math.inf, max_seconds=MAX_SECONDS):
    """How often each outcome came, and a line for each fault."""
    outcomes, faults, deadline = Counter(), [], time.monotonic() + seconds
    while seeds and time.monotonic() < deadline:
        with tempfile.TemporaryDirectory() as scratch:
            log = Path(scratch, "log")
            log.touch()
            command = [sys.executable, "-m", "tests.fuzz.child", target, str(seeds.start), str(seeds.stop), scratch]
            with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as child:
                try:
                    ending = _watch(child, log, deadline, max_seconds)
                finally:
                    child.kill()
            lines = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        if not lines and ending is not None:
            raise RuntimeError(f"{target} could not start: {ending}")
        results = lines[1:] + ([["fault", ending]] if ending else [])
        for seed, (outcome, detail) in zip(seeds, results, strict=False):
            outcomes[outcome] += 1
            if outcome == "fault":
                faults.append(f"{target} --seed {seed}: {detail}")
        seeds = seeds[len(results) :]
    return outcomes, faults


def _watch(child, log, deadline, max_seconds):
    """What was wrong with the last case, if it did not come to an end."""
    process, size, moved = psutil.Process(child.pid), 0, time.monotonic()
    while child.poll() is None:
        now = time.monotonic()
        if size != (size := log.stat().st_size):
            moved = now
            if now > deadline:
                return None
        if now - moved > (max_seconds if size else MAX_SECONDS):
            return f"it took more than {max_seconds} seconds"
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            # Mapped libraries do not count, since a CUDA build of PyTorch has more of those than is allowed.
            if memory.rss - getattr(memory, "shared", 0) > MAX_BYTES:
                return f"it took more than {MAX_BYTES >> 20} MiB"
        time.sleep(0.02)
    return f"the process ended with status {child.returncode}" if child.returncode else None
