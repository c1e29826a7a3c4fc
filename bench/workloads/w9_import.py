"""W9 import: time, memory and installed size

A new interpreter for each turn, with bytecode compiled and the page cache warm. Sizes leave out bytecode, and include
every required distribution. All peers share one environment, so one may import another that it does not require.
"""

import functools
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.spec import Panel, Target, case, scratch

ROUNDS = 9
PROBE = """
import time
start = time.perf_counter()
import {}
seconds = time.perf_counter() - start
print(seconds, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmRSS")))
"""


def closure(name, seen, extras=()):
    key = canonicalize_name(name), tuple(extras)
    if key not in seen:
        seen.add(key)
        for need in map(Requirement, metadata.requires(name) or []):
            if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                closure(need.name, seen, sorted(need.extras))
    return {name for name, _ in seen}


@functools.cache
def megabytes(name):
    if name == "asyncpipe":  # an editable install lists none of its files
        paths = Path(util.find_spec(name).origin).parent.rglob("*")
    else:
        paths = (file.locate() for file in metadata.files(name))
    return sum(path.stat().st_size for path in paths if path.suffix != ".pyc" and path.is_file()) / 1e6


def measure(fn, quick, **kwargs):
    return fn(**kwargs)


def footprint(modules, distribution):
    output = subprocess.check_output([sys.executable, "-c", PROBE.format(modules)], cwd=scratch(), text=True)
    seconds, resident = output.split()[-2:]
    needs = closure(distribution, set())
    return {
        "ms to import": float(seconds) * 1e3,
        "MB resident": int(resident) * 1024 / 1e6,
        "MB installed": sum(map(megabytes, needs)),
        "dependencies": len(needs) - 1,
    }


def importing(peer, modules, distribution):
    return case(peer, modules, footprint, modules=modules, distribution=distribution)


CASES = [
    FLOOR := importing("floor", "numpy, asyncio", "numpy").but(config="NumPy and asyncio"),
    OURS := importing("asyncpipe", "asyncpipe", "asyncpipe"),
    importing("aiostream", "aiostream", "aiostream"),
    importing("streamable", "streamable", "streamable"),
    importing("SPDL", "spdl.pipeline", "spdl").but(most_rounds=3),
    importing("Grain", "grain", "grain").but(most_rounds=3),
    importing("DataLoader", "torch.utils.data", "torch").but(cold=True, most_rounds=2),
    importing("torchdata", "torchdata.nodes", "torchdata").but(cold=True, most_rounds=2),
    importing("tf.data", "tensorflow", "tensorflow-cpu").but(cold=True, most_rounds=2),
]
TARGETS = [Target("Import: time, over NumPy and asyncio", OURS, "ms to import", "≤", 1.3, over=FLOOR)]
PANELS = [Panel("W9 import", "ms to import", more_is_better=False)]
