"""W5 large arrays from processes: 600 kB of float32 each -> batch(32)

Gigabytes of payload a second; the consumer reads a value from every page. "GB/s" includes the start of workers (which
asyncpipe keeps from one pass to the next), and "steady" begins at the first batch. The ring overwrites a batch when
the next is asked for; asyncpipe's batches stay the consumer's.
"""

import mmap
from collections import deque

import numpy as np

from harness.spec import BEST_PEER, Panel, Target, case
from workloads import loaders
from workloads.common import Pass, check, check_equal
from workloads.loaders import CORES

LENGTH, BATCH, STRIDE = 150_000, 32, 1_000
ring = None  # a global, so that forked workers have it


def make(i):
    return np.full(LENGTH, i, np.float32)


def digest(batch):
    check(batch.shape == (BATCH, LENGTH), f"a batch of {batch.shape}")
    return batch[:, ::STRIDE].sum(axis=1, dtype=np.float64) / (LENGTH // STRIDE)


def measure(fn, quick, n=6_400, unordered=False, **kwargs):
    n = 2 * BATCH * CORES if quick else n
    done = Pass(fn(make, n, BATCH, **kwargs), digest)
    check_equal(np.sort(done.joined()) if unordered else done.joined(), np.arange(n))
    each = LENGTH * 4e-9
    return {"GB/s": done.rate * each, "steady": done.steady_rate * each, "ms to first batch": done.first_ms, "n": n}


def fill(fn, slot, start):
    for row in range(BATCH):
        ring[slot, row] = fn(start + row)
    return slot


def shared_ring(fn, n, size):
    global ring
    depth, pending = 2 * CORES, deque()
    ring = np.frombuffer(mmap.mmap(-1, depth * size * LENGTH * 4), np.float32).reshape(depth, size, LENGTH)
    with loaders.forked_pool() as pool:
        for k, start in enumerate(range(0, n, size)):
            if len(pending) == depth:
                yield ring[pending.popleft().result()]
            pending.append(pool.submit(fill, fn, k % depth, start))
        while pending:
            yield ring[pending.popleft().result()]


CASES = [
    case("floor", "reused shared ring", shared_ring),
    OURS := case("asyncpipe", "processes, AUTOTUNE", loaders.asyncpipe_, executor="process"),
    case("floor", "no processes", loaders.serial, n=1_920),
    case("DataLoader", f"{CORES} workers", loaders.dataloader, n=1_920),
    case("Grain", f"{CORES} workers", loaders.grain_, workers=CORES, n=1_920, unordered=True).but(most_rounds=2),
    case("ProcessPoolExecutor", "a task for each batch", loaders.standard_pool, n=640).but(aside=True, most_rounds=2),
]
TARGETS = [
    Target("Large arrays from processes: rate, over DataLoader", OURS, "GB/s", "≥", 8, BEST_PEER, among="DataLoader")
]
PANELS = [Panel("Large arrays from workers", "GB/s", job=OURS)]
