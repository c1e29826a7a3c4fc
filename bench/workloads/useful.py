"""CPU time spent inside a mapped function, in whichever thread or process ran it.

Its share of all cores' time ("useful %") holds still when the machine's speed drifts. Workers import this module
while the clock runs, so it imports next to nothing, and W4's function is here too.
"""

import functools
import mmap
import os
from time import thread_time

SLOTS = 16_384
STEPS, MODULUS = 3_500, 65_521


@functools.cache
def slots():
    with open(os.path.join(os.environ["BENCH_FOLDER"], "cpu-times"), "a+b") as file:
        file.truncate(SLOTS * 8)
        return memoryview(mmap.mmap(file.fileno(), SLOTS * 8)).cast("d")


def metered(fn):
    @functools.wraps(fn)
    def wrapper(i):
        start = thread_time()
        result = fn(i)
        slots()[i] = thread_time() - start
        return result

    return wrapper


def reset():
    slots().cast("B")[:] = bytes(SLOTS * 8)


def columns(n, rate):
    """For a finished pass over the elements 0 to n - 1, at `rate` a second."""
    each = sum(slots()[:n]) / n
    return {"% useful": 100 * each * rate / len(os.sched_getaffinity(0)), "µs/call": each * 1e6}


@metered
def arithmetic(x):
    for i in range(STEPS):
        x = (x * 31 + i) % MODULUS
    return x
