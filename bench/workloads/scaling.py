"""Scaling: ten times the elements, files, stages, cycle length and concurrency

The cost is the process's CPU time for each element (for stages: each element and stage). The memory is the peak
resident size of the whole process. "Flat" and "bounded" are taken as at most 1.25 times, except that memory may double
where ten times as many files are open or calls are waiting.
"""

import asyncio
import contextlib
import resource
import time
import zlib

import numpy as np

from harness.spec import Target, case
from workloads.common import check, now, peak_megabytes
from workloads.texts import Texts, checksum, expected_checksum
from workloads.w1_overhead import even, inc

ROUNDS = 3
BATCH = 250
FULL, QUICK = Texts(2_000, 250), Texts(40, 50)


@contextlib.contextmanager
def prepared(quick):
    for texts in {QUICK, QUICK if quick else FULL}:
        texts.write()
    yield


def measure(fn, quick, size):
    """`fn` returns a dataset, the units of work in it, and a function that gives the checksum of its output."""

    async def drain():
        total = 0
        async for batch in ds.batch(BATCH):
            total = checksum(batch, total) if isinstance(batch, list) else zlib.crc32(batch, total)
        return total

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    ds, units, expected = fn(max(1, size // 50) if quick else size, QUICK if quick else FULL)
    cpu, start = time.process_time(), now()
    got = asyncio.run(drain())
    cpu, seconds = time.process_time() - cpu, now() - start
    check(got == expected(), "the elements are not the expected ones, in order")
    return {"CPU ns/element": cpu / units * 1e9, "wall ns/element": seconds / units * 1e9, "peak MB": peak_megabytes()}


def checksum_of(numbers):
    """In pieces, so that the check does not raise the peak."""
    total = 0
    for start in range(0, len(numbers), 4096):
        piece = numbers[start : start + 4096]
        total = zlib.crc32(np.arange(piece.start, piece.stop, piece.step), total)
    return total


def elements(n, texts):
    import asyncpipe as ap

    return ap.range(n).map(inc).filter(even).prefetch(), n, lambda: checksum_of(range(2, n + 1, 2))


def files(count, texts):
    return texts.interleaved(4, count), count * texts.lines, lambda: expected_checksum(texts, 4, count)


def stages(count, texts):
    import asyncpipe as ap

    n = 50 * texts.files
    ds = ap.range(n)
    for _ in range(count):
        ds = ds.map(inc)
    return ds, n * count, lambda: checksum_of(range(count, n + count))


def cycle_length(cycle, texts):
    return texts.interleaved(cycle), texts.files * texts.lines, lambda: expected_checksum(texts, cycle, texts.files)


def concurrency(calls, texts):
    import asyncpipe as ap

    async def nap(x):
        await asyncio.sleep(0.1)  # long enough for all calls to be waiting at once
        return x

    return ap.range(4 * calls).map(nap, calls), 4 * calls, lambda: checksum_of(range(4 * calls))


CASES, TARGETS = [], []
for fn, size, memory_bound in [
    (elements, 500_000, 1.25),
    (files, 200, 1.25),
    (stages, 5, 1.25),
    (cycle_length, 100, 2),
    (concurrency, 1_000, 2),
]:
    what = fn.__name__.replace("_", " ")
    small, large = (case("asyncpipe", f"{what} {n:,}", fn, size=n) for n in (size, 10 * size))
    change = f"{what.capitalize()} from {size:,} to {10 * size:,}"
    CASES += [small, large]
    TARGETS += [
        Target(f"{change}: cost for each element", large, "CPU ns/element", "≤", 1.25, over=small),
        Target(f"{change}: peak memory", large, "peak MB", "≤", memory_bound, over=small),
    ]
