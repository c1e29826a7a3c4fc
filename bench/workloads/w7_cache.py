"""W7 file cache: a pass that writes, then a pass that reads

Elements a second. Small: 200,000 dicts of an int, a float and short bytes. Large: 5,000 arrays of 150 kB. Reads come
from the page cache. asyncpipe and tf.data are drained through a batch (256 small, 8 large), so that Python's cost for
each element does not hide the cache's. The floors have no checksums and no batches.
"""

import asyncio
import tempfile
from pathlib import Path

import numpy as np

from harness.spec import BEST_PEER, Panel, Target, case, scratch
from workloads.common import check, check_equal, now

ROUNDS = 3
COUNT = {"small": 200_000, "large": 5_000}
BATCH = {"small": 256, "large": 8}
LENGTH = 150_000


def measure(fn, quick, kind):
    """`fn` returns a function for each pass. One that gives elements returns their keys, in pieces."""
    n = COUNT[kind] // (100 if quick else 1)
    expected = np.arange(n) if kind == "small" else np.arange(n) % 256
    with tempfile.TemporaryDirectory(dir=scratch()) as folder:
        rates = []
        for one_pass in fn(kind, n, f"{folder}/cache"):
            start = now()
            keys = one_pass()
            rates.append(n / (now() - start))
            if keys is not None:
                check_equal(np.concatenate(keys), expected)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return {"written/s": rates[0], "read/s": rates[1], "MB on disk": size / 1e6}


def small(i):
    return {"id": i, "score": i / 2, "name": b"element"}


def large(i):
    return np.full(LENGTH, i % 256, np.uint8)


def keys_of(batch):
    return batch["id"] if isinstance(batch, dict) else batch[:, -1].copy()


def asyncpipe_(kind, n, path):
    import asyncpipe as ap

    ds = ap.range(n).map(small if kind == "small" else large, name="make").cache(path).batch(BATCH[kind])

    async def drain(calls):
        async with ds.open() as it:
            keys.extend([keys_of(batch) async for batch in it])
        made = sum(stage.elements for stage in it.stats() if stage.name == "make")
        check(made == calls, f"the pass made {made:,} elements, not {calls:,}")

    def one_pass(calls):
        keys.clear()
        asyncio.run(drain(calls))
        return keys

    keys = []
    return lambda: one_pass(calls=n), lambda: one_pass(calls=0)


def tf_data(kind, n, path):
    import tensorflow as tf

    if kind == "small":
        ids = np.arange(n)
        ds = tf.data.Dataset.from_tensor_slices({"id": ids, "score": ids / 2, "name": np.full(n, b"element", object)})
    else:
        ds = tf.data.Dataset.range(n).map(lambda i: tf.fill([LENGTH], tf.cast(i % 256, tf.uint8)))
    ds = ds.cache(path).batch(BATCH[kind])

    def drain():
        return [keys_of(batch) for batch in ds.as_numpy_iterator()]

    return drain, drain


def bare_msgpack(kind, n, path):
    import msgpack

    def write():
        pack = msgpack.Packer().pack
        with open(path, "wb") as file:
            for i in range(n):
                file.write(pack(small(i)))

    def read():
        with open(path, "rb") as file:
            return [[item["id"] for item in msgpack.Unpacker(file, read_size=1 << 20)]]

    return write, read


def raw_bytes(kind, n, path):
    def write():
        with open(path, "wb", buffering=0) as file:
            for i in range(n):
                file.write(large(i))

    def read():
        with open(path, "rb", buffering=0) as file:
            return [[file.read(LENGTH)[-1] for _ in range(n)]]

    return write, read


CASES, TARGETS, PANELS = [], [], []
for kind, floor, label in ("small", bare_msgpack, "bare msgpack"), ("large", raw_bytes, "raw bytes"):
    ours = case("asyncpipe", kind, asyncpipe_, kind=kind)
    CASES += [case("floor", f"{label}, {kind}", floor, kind=kind), ours, case("tf.data", kind, tf_data, kind=kind)]
    for verb, metric in ("writing", "written/s"), ("reading", "read/s"):
        what = f"File cache, {verb} {kind} elements: rate, over tf.data"
        TARGETS.append(Target(what, ours, metric, "≥", 2, over=BEST_PEER, among=kind))
        PANELS.append(Panel(f"W7 cache, {kind} elements", metric, among=kind))
