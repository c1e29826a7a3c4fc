"""W2 waiting: a map of a 20 ms sleep, at 512 calls and at each library's best

Elements a second, with start-up; 25,600 is the ideal for 512. Each peer also runs at other settings, to find its best.
AUTOTUNE is measured over a whole job, tuning included, and for one second after it has had two.
The output is in order unless the row says otherwise.
"""

import asyncio
import time
from collections import deque

from harness.spec import BEST_PEER, Panel, Target, case
from workloads.common import aiostream_items, check, check_equal, collect, import_grain, now, spdl_items, spdl_source

ROUNDS = 3
CALLS, WAIT_S, SETTLE_S, MEASURE_S = 512, 0.02, 2.0, 1.0
JOB = 500_000


async def nap(x):
    await asyncio.sleep(WAIT_S)
    return x


def blocking_nap(x):
    time.sleep(WAIT_S)
    return x


def timed(fn, n, uvloop=False, unordered=False, **kwargs):
    run = asyncio.run
    if uvloop:
        from uvloop import run
    items, seconds = collect(fn(n, **kwargs), run)
    check_equal(sorted(items) if unordered else items, range(n))
    return seconds


def measure(fn, quick, n=20_000, calls=CALLS, **kwargs):
    if fn is settled:
        return asyncio.run(settled(0.1 if quick else 1))
    if quick:
        n, calls = 128, 32
    return {"elements/s": n / timed(fn, n, calls=calls, **kwargs), "n": n, "calls": calls}


def asyncpipe_(n, calls, op=nap):
    import asyncpipe as ap

    return ap.range(n).map(op, calls or ap.AUTOTUNE)


async def settled(scale):
    import asyncpipe as ap

    async def read_for(seconds):
        nonlocal position
        first, start = position, now()
        async for x in it:
            if x != position:
                check(False, f"element {position} is {x}")
            position += 1
            if (taken := now() - start) > seconds:
                return position - first, taken

    position = 0
    async with ap.count().map(nap, ap.AUTOTUNE, name="nap").open() as it:
        early, early_s = await read_for(SETTLE_S * scale)
        n, seconds = await read_for(MEASURE_S * scale)
        calls = next(stage.parallelism for stage in it.stats() if stage.name == "nap")
    return {"elements/s": n / seconds, "n": n, "calls": calls, "elements/s while settling": early / early_s}


async def worker_pool(n, calls, op=nap):
    """The cheapest thing possible: no streaming and no backpressure."""

    async def worker():
        for x in source:
            results[x] = await op(x)

    source, results = iter(range(n)), [None] * n
    await asyncio.gather(*(worker() for _ in range(calls)))
    for x in results:
        yield x


async def task_window(n, calls, op=nap):
    """A task for each element in a sliding window: streaming, ordered and bounded."""
    window = deque()
    for x in range(n):
        if len(window) == calls:
            yield await window.popleft()
        window.append(asyncio.create_task(op(x)))
    while window:
        yield await window.popleft()


def aiostream_(n, calls, op=nap):
    from aiostream import stream

    return aiostream_items(stream.map(stream.iterate(range(n)), op, task_limit=calls))


def streamable_(n, calls, op=nap):
    from streamable import stream

    return stream(range(n)).map(op, concurrency=calls)


def spdl_(n, calls, op=nap):
    builder = spdl_source(n).pipe(op, concurrency=calls, output_order="completion")
    batches = spdl_items(builder.aggregate(64), threads=1)  # spares it a hop between threads for each element
    return (x for batch in batches for x in batch)


def tf_data(n, calls):
    import tensorflow as tf

    def op(x):
        return tf.ensure_shape(tf.numpy_function(blocking_nap, [x], tf.int64), [])

    def items():
        for batch in ds:
            yield from batch.numpy()

    options = tf.data.Options()
    options.threading.private_threadpool_size = calls
    ds = tf.data.Dataset.range(n).map(op, num_parallel_calls=calls).batch(64).with_options(options)
    return items()


def grain_(n, calls):
    grain = import_grain()
    return grain.MapDataset.range(n).map(blocking_nap).to_iter_dataset(grain.ReadOptions(calls, 2 * calls))


def nodes(n, calls):
    import torchdata.nodes as tn

    return tn.Loader(tn.ParallelMapper(tn.IterableWrapper(range(n)), blocking_nap, calls, snapshot_frequency=0))


def grid(peer, unit, fn, n, settings, **kwargs):
    """A slower peer gets fewer elements, but at least ten for each call in flight."""
    return [case(peer, f"{calls} {unit}", fn, n=max(n, 10 * calls), calls=calls, **kwargs) for calls in settings]


CASES = [
    POOL := case("floor", f"worker pool of {CALLS}", worker_pool),
    FIXED := case("asyncpipe", f"{CALLS} calls", asyncpipe_),
    TUNED := case("asyncpipe", "AUTOTUNE, settled", settled),
    WHOLE := case("asyncpipe", "AUTOTUNE, a whole job", asyncpipe_, n=JOB, calls=None),
    case("streamable", f"{CALLS} calls", streamable_),
    *grid("streamable", "calls", streamable_, 100_000, [1024, 2048, 4096, 8192]),
    *grid("torchdata", "threads", nodes, 10_000, [256, CALLS, 1024, 2048]),
    *grid("aiostream", "calls", aiostream_, 2_560, [256, CALLS, 1024, 2048]),
    *grid("SPDL", "calls, unordered", spdl_, 10_000, [256, CALLS, 1024, 2048], unordered=True),
    *grid("tf.data", "threads in a private pool", tf_data, 10_000, [128, 256, CALLS, 1024]),
    *grid("Grain", "threads", grain_, 2_560, [64, 128, 256, CALLS]),
]
TARGETS = [
    Target(f"{CALLS} waits of 20 ms: rate, over a worker pool", FIXED, "elements/s", "≥", 0.98, POOL, f" {CALLS} "),
    Target("AUTOTUNE once settled: rate, over the best hand-set peer", TUNED, "elements/s", ">", 1, BEST_PEER),
    Target(f"AUTOTUNE over a job of {JOB:,} calls, likewise", WHOLE, "elements/s", ">", 1, BEST_PEER),
]
PANELS = [Panel("Calls that wait 20 ms", "elements/s", job=WHOLE)]
