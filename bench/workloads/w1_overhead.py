"""W1 cheap chain: range -> map(x + 1) -> filter(even) -> batch(128)

Nanoseconds for each source element; n is chosen so that a turn takes about a quarter of a second. The consumer keeps
the batches, to check them afterwards. asyncpipe's default batches are arrays; most others' are lists.
"""

import asyncio
import os
import queue
import threading

import numpy as np

from harness.spec import Panel, Target, case
from workloads.common import (
    aiostream_items,
    arange,
    batched,
    calibrated,
    check,
    check_equal,
    collect,
    import_grain,
    plainly,
    spdl_items,
    spdl_source,
)

BATCH = 128


def inc(x):
    return x + 1


def even(x):
    return x % 2 == 0


def measure(fn, quick, **kwargs):
    def run(n):
        batches, seconds = collect(fn(n, **kwargs))
        check(all(len(batch) == BATCH for batch in batches), "a batch has the wrong size")
        check_equal(np.concatenate(batches), np.arange(2, n + 1, 2))
        return seconds

    n = calibrated(run, quick)
    return {"ns/element": run(n) / n * 1e9, "n": n}


def asyncpipe_(n, buffer=None, collate=None):
    import asyncpipe as ap

    items = ap.range(n).map(inc).filter(even)
    if buffer:
        items = items.prefetch(ap.AUTOTUNE if buffer == "tuned" else buffer)
    return items.batch(BATCH, collate=collate)


def asyncpipe_saving(n):
    async def batches(ds):
        async with ds.open() as it:
            async for batch in it:
                yield batch
                it.save()

    return batches(asyncpipe_(n))


def generators(n, buffer=0):
    def fill(source, q):
        for x in source:
            q.put(x)
        q.put(None)

    mapped = (inc(x) for x in range(n))
    items = (x for x in mapped if even(x))
    if buffer:
        q = queue.Queue(buffer)
        threading.Thread(target=fill, args=(items, q)).start()
        items = iter(q.get, None)
    return batched(items, BATCH)


def bare_runs(n):
    """The least that a library with array batches must do: no clock, no failures, and no look at what a call gave."""
    for start in range(0, n, 32 * BATCH):
        run = [inc(x) for x in range(start, min(n, start + 32 * BATCH))]
        run = [x for x in run if even(x)]
        for at in range(0, len(run), BATCH):
            yield np.fromiter(run[at : at + BATCH], np.int64, BATCH)


async def async_generators(n, buffer=0):
    async def buffered(source):
        async def fill():
            async for x in source:
                await q.put(x)
            await q.put(None)

        q = asyncio.Queue(buffer)
        task = asyncio.create_task(fill())
        while (x := await q.get()) is not None:
            yield x
        await task

    mapped = (inc(x) async for x in arange(n))
    items = (x async for x in mapped if even(x))
    batch = []
    async for x in buffered(items) if buffer else items:
        batch.append(x)
        if len(batch) == BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


def tf_data(n, buffer=0, vectorised=False):
    import tensorflow as tf

    ds = tf.data.Dataset.range(n)
    if vectorised:  # another pipeline, but the one that tf.data's users are told to write
        ds = ds.batch(2 * BATCH).map(inc).map(lambda x: tf.boolean_mask(x, even(x)))
    else:
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.map_parallelization = False
        options.experimental_optimization.map_and_filter_fusion = True
        ds = ds.map(inc).filter(even)
        ds = (ds.prefetch(buffer) if buffer else ds).batch(BATCH).with_options(options)

    def batches():
        yield from ds.as_numpy_iterator()

    return batches()


def on_one_core(build):
    """tf.data hands each element from thread to thread, which is cheaper within a core."""

    def wrapper(*args, **kwargs):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        return build(*args, **kwargs)

    return wrapper


def grain_(n, buffer=0):
    grain = import_grain()
    ds = grain.MapDataset.range(n).map(inc).filter(even).to_iter_dataset(grain.ReadOptions(0, 0))
    if buffer:
        ds = grain.experimental.ThreadPrefetchIterDataset(ds, prefetch_buffer_size=buffer)
    return ds.batch(BATCH)


def spdl_(n):
    async def ainc(x):
        return inc(x)

    async def akeep(x):
        return x if even(x) else None

    return spdl_items(spdl_source(n).pipe(ainc).pipe(akeep).aggregate(BATCH), threads=1)


def nodes(n, buffer=0):
    import torchdata.nodes as tn

    class Filter(tn.BaseNode):  # torchdata has no filter node
        def __init__(self, source):
            super().__init__()
            self.source = source

        def reset(self, initial_state=None):
            super().reset(initial_state)
            self.source.reset(initial_state)

        def next(self):
            while not even(x := next(self.source)):
                pass
            return x

        def get_state(self):
            return self.source.state_dict()

    node = Filter(tn.Mapper(tn.IterableWrapper(range(n)), inc))
    if buffer:
        node = tn.Prefetcher(node, buffer, snapshot_frequency=0)
    return tn.Loader(tn.Batcher(node, BATCH, drop_last=False))


def dataloader(n):
    from torch.utils import data

    class Items(data.IterableDataset):
        def __iter__(self):
            return filter(even, map(inc, range(n)))

    return data.DataLoader(Items(), batch_size=BATCH, collate_fn=list)


def aiostream_(n):
    from aiostream import pipe, stream

    return aiostream_items(stream.iterate(arange(n)) | pipe.map(inc) | pipe.filter(even) | pipe.chunks(BATCH))


def streamable_(n, buffer=0):
    from streamable import stream

    items = stream(range(n)).map(inc).filter(even)
    return (items.buffer(buffer) if buffer else items).group(BATCH)


def webdataset_(n):
    import webdataset as wds

    stages = wds.map(inc), wds.select(even), wds.batched(BATCH, collation_fn=None)
    return iter(wds.DataPipeline(lambda: iter(range(n)), *stages))


CASES = [
    FLOOR := case("floor", "plain generators", generators),
    OURS := case("asyncpipe", "async for", asyncpipe_),
    SAVING := case("asyncpipe", "save() after every batch", asyncpipe_saving),
    case("asyncpipe", "collate=list", asyncpipe_, collate=list),
    case("asyncpipe", "plain for", plainly(asyncpipe_)),
    case("floor", "comprehensions over runs, into arrays", bare_runs),
    case("floor", "async generators", async_generators).but(most_rounds=3),
    case("streamable", "plain for", plainly(streamable_)),
    case("webdataset", "DataPipeline", webdataset_),
    case("DataLoader", "no workers, built-in map and filter", dataloader),
    case("torchdata", "Mapper and a filter node", nodes).but(most_rounds=3),
    case("aiostream", "default", aiostream_).but(most_rounds=3),
    case("Grain", "no threads", grain_).but(most_rounds=3),
    case("SPDL", "all async", spdl_).but(most_rounds=3),
    case("tf.data", "graph, fused, autotune off, one core", on_one_core(tf_data)).but(most_rounds=3),
    case("tf.data", "graph, vectorised (batch first)", tf_data, vectorised=True).but(aside=True, most_rounds=3),
]
TARGETS = [
    Target("Cheap chain: time, over plain generators", OURS, "ns/element", "≤", 1, over=FLOOR),
    Target("Time with save() after every batch, over none", SAVING, "ns/element", "≤", None, over=OURS, among=None),
]
PANELS = [Panel("W1 cheap chain", "ns/element", more_is_better=False)]
