"""range(n) -> map(fn) -> batch(size) in each library, for W3, W4 and W5.

Each function imports its library at once and returns lazy NumPy batches, so the clock covers the start of workers but
not the import.
"""

import contextlib
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

from workloads.common import batched, import_grain, spdl_items, spdl_source

CORES = len(os.sched_getaffinity(0))


def asyncpipe_(fn, n, size, executor):
    import asyncpipe as ap

    return ap.range(n).map(fn, ap.AUTOTUNE, executor=executor).batch(size).prefetch()


def whole_batch(fn, indices):
    return np.array([fn(i) for i in indices])


def serial(fn, n, size):
    return (whole_batch(fn, indices) for indices in batched(range(n), size))


def forked_pool():
    return ProcessPoolExecutor(CORES, multiprocessing.get_context("fork"))


def standard_pool(fn, n, size, threads=False):
    with ThreadPoolExecutor(CORES) if threads else forked_pool() as pool:
        yield from pool.map(functools.partial(whole_batch, fn), batched(range(n), size))


class Indexed:
    def __init__(self, fn, n):
        self.fn, self.n = fn, n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return self.fn(i)


def dataloader(fn, n, size):
    from torch.utils.data import DataLoader

    def batches():
        for batch in DataLoader(Indexed(fn, n), batch_size=size, num_workers=CORES):
            yield batch.numpy()

    return batches()


def grain_(fn, n, size, threads=0, workers=0):
    grain = import_grain()

    def batches():
        options = grain.ReadOptions(threads, 2 * size if threads else 0)
        ds = grain.MapDataset.range(n).map(fn).to_iter_dataset(options).batch(size)
        if workers:
            ds = ds.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
        with contextlib.closing(iter(ds)) as iterator:
            yield from iterator

    return batches()


def spdl_(fn, n, size, processes=False):
    import spdl.pipeline  # noqa: F401

    def batches():
        with forked_pool() if processes else contextlib.nullcontext() as pool:
            if pool:
                pool.submit(int).result()  # forks before SPDL starts its threads
            op, calls = functools.partial(whole_batch, fn), CORES * (2 if pool else 1)
            builder = spdl_source(n).aggregate(size).pipe(op, concurrency=calls, executor=pool)
            yield from spdl_items(builder, threads=CORES + 1, sink=3)

    return batches()


def nodes(fn, n, size, method="thread"):
    import torchdata.nodes as tn

    def batches():
        indices = tn.Batcher(tn.IterableWrapper(range(n)), size, drop_last=False)
        op = functools.partial(whole_batch, fn)
        yield from tn.Loader(tn.ParallelMapper(indices, op, num_workers=CORES, method=method, snapshot_frequency=0))

    return batches()


def streamable_(fn, n, size):
    from streamable import stream

    def batches():
        with forked_pool() as pool:
            yield from stream(range(n)).group(size).map(functools.partial(whole_batch, fn), concurrency=pool)

    return batches()


def tf_batches(ds):
    for batch in ds:
        yield np.asarray(batch)


def tf_python(fn, n, size):
    import tensorflow as tf

    sample = np.asarray(fn(0))

    def op(i):
        return tf.ensure_shape(tf.numpy_function(lambda i: fn(int(i)), [i], sample.dtype), sample.shape)

    ds = tf.data.Dataset.range(n).map(op, num_parallel_calls=tf.data.AUTOTUNE)
    return tf_batches(ds.batch(size).prefetch(tf.data.AUTOTUNE))
