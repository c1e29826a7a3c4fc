"""Wake-up: the delay of another task beside a busy pipeline

A task sleeps for 1 ms again and again, for half a second, on the loop where the pipeline is read as fast as it goes.
The delay is how much later than that it woke. A thread that runs pure Python keeps the GIL for the interpreter's switch
interval (5 ms), whatever the pipeline does, so that row has no target.
"""

import asyncio
import contextlib
import hashlib

import numpy as np

from harness.spec import Target, case
from workloads import useful, w1_overhead, w5_arrays, w6_interleave
from workloads.common import check, check_equal, now

ROUNDS = 3
TICK_S, TURN_S = 0.001, 0.5
BLOCK = bytes(256 << 10)
prepared = w6_interleave.prepared


def measure(fn, quick):
    return asyncio.run(beside(*fn(quick), seconds=TURN_S / (10 if quick else 1)))


async def beside(ds, key, verify, seconds):
    """`key` keeps a little of each batch, quickly, and `verify` checks those afterwards."""

    async def tick():
        while reading:
            start = now()
            await asyncio.sleep(TICK_S)
            delays.append((now() - start - TICK_S) * 1e3)

    delays, keys, reading = [], [], True
    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    end = now() + seconds
    async with ds as batches:
        async for batch in batches:
            keys.append(key(batch))
            if now() > end:
                break
        reading = False
        await ticker
    verify(keys)
    middle, high = np.percentile(delays, [50, 99], method="higher").tolist()
    return {"ms at p99": high, "ms at p50": middle, "ms at worst": max(delays), "wake-ups": len(delays)}


def in_steps(step, start=0):
    return lambda keys: check_equal(keys, start + step * np.arange(len(keys)))


def first(batch):
    return int(batch.flat[0])


def idle(quick):
    async def naps():
        for i in range(1_000):
            await asyncio.sleep(0.05)
            yield i

    return contextlib.aclosing(naps()), int, in_steps(1)


def cheap_chain(quick):
    return w1_overhead.asyncpipe_(10**12).open(), first, in_steps(2 * w1_overhead.BATCH, start=2)


def shuffle_and_batch(quick):
    import asyncpipe as ap

    def verify(batches):
        seen = np.concatenate(batches)
        check(len(np.unique(seen)) == len(seen) and seen.max() < len(seen) + 100_000, "this is no sliding shuffle")

    return ap.count().shuffle(100_000, seed=0).batch(256).open(), np.asarray, verify


def interleaved_files(quick):
    texts, cycle, size = w6_interleave.QUICK if quick else w6_interleave.FULL, w6_interleave.CYCLE, w6_interleave.BATCH

    def verify(lines):
        total = texts.files * texts.lines
        check(lines == [texts.line_at(k * size % total, cycle) for k in range(len(lines))], "this is no round robin")

    return texts.interleaved(cycle).repeat().batch(size).open(), lambda batch: batch[0], verify


def hashing(x):
    hashlib.sha256(BLOCK)  # releases the GIL
    return x


def computing(x):
    useful.arithmetic.__wrapped__(x)
    return x


def parallel_map(fn, executor):
    def build(quick):
        import asyncpipe as ap

        return ap.count().map(fn, ap.AUTOTUNE, executor=executor).batch(32).open(), first, in_steps(32)

    return build


def large_batches(quick):
    import asyncpipe as ap

    return ap.count().map(w5_arrays.make).batch(w5_arrays.BATCH).open(), first, in_steps(w5_arrays.BATCH)


BUSY = [
    case("asyncpipe", "a cheap inline chain", cheap_chain),
    case("asyncpipe", "shuffle(100_000) and batch", shuffle_and_batch),
    case("asyncpipe", "interleaved files", interleaved_files),
    case("asyncpipe", "a map in threads", parallel_map(hashing, "thread")),
    case("asyncpipe", "a map in processes", parallel_map(computing, "process")),
    case("asyncpipe", "batches of 19 MB", large_batches),
]
CASES = [
    case("floor", "an idle loop", idle),
    *BUSY,
    case("asyncpipe", "pure Python in threads", parallel_map(computing, "thread")).but(aside=True),
]
TARGETS = [Target(f"Another task's delay beside {busy.config}", busy, "ms at p99", "<", 5) for busy in BUSY]
