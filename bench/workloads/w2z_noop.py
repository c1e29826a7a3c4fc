"""W2z coroutine overhead: a map of `await asyncio.sleep(0)`, 64 at once

Nanoseconds for each element; n is chosen so that a turn takes about a quarter of a second.
"""

import asyncio

from harness.spec import Panel, Target, case
from workloads import w2_latency as w2
from workloads.common import calibrated


async def noop(x):
    await asyncio.sleep(0)
    return x


def measure(fn, quick, calls=64, **kwargs):
    def run(n):
        return w2.timed(fn, n, calls=calls, op=noop, **kwargs)

    n = calibrated(run, quick)
    return {"ns/element": run(n) / n * 1e9, "n": n}


CASES = [
    POOL := case("floor", "worker pool", w2.worker_pool),
    OURS := case("asyncpipe", "64 calls", w2.asyncpipe_),
    case("asyncpipe", "AUTOTUNE", w2.asyncpipe_, calls=None),
    case("floor", "task window", w2.task_window).but(most_rounds=3),
    case("asyncpipe", "64 calls, uvloop", w2.asyncpipe_, uvloop=True).but(aside=True, most_rounds=3),
    case("streamable", "64 calls", w2.streamable_),
    case("streamable", "64 calls, uvloop", w2.streamable_, uvloop=True).but(aside=True, most_rounds=3),
    case("aiostream", "64 calls", w2.aiostream_).but(most_rounds=3),
    case("SPDL", "64 calls, unordered", w2.spdl_, unordered=True).but(most_rounds=3),
]
TARGETS = [Target("Coroutine overhead: time, over a bare worker pool", OURS, "ns/element", "≤", 2, over=POOL)]
PANELS = [Panel("W2z coroutine overhead", "ns/element", more_is_better=False)]
