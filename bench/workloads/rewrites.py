"""Rewrites: what each of the library's short cuts is worth, and one that is left to the user

Nanoseconds for each source element. Slices: 60,000 rows of 784 float32 and a label -> shuffle() -> batch(128); "row by
row" has a map in between. Chain: W1 with three maps. Records: maps to a dict, a tuple and a number. "Apart" turns
fusion off, through a private method. Handover: the median wait of a plain `for` whose step takes 2 ms, behind
prefetch(4); "not last" has a skip(0) after that. Hops: 640 of W3's files, decoded and resized in worker processes ->
batch(32), by one map or by two with 560 kB between them.
"""

import statistics
import time

import numpy as np
from PIL import Image

from harness.spec import Target, case
from workloads import photos, w3_images
from workloads.common import Pass, check_equal
from workloads.w1_overhead import even, inc

ROUNDS = 3
ROWS, WIDTH, BATCH = 60_000, 784, 128
STEP_S = 0.002
prepared = w3_images.prepared


def measure(fn, quick, **kwargs):
    """`fn` returns lazy batches, the number of source elements, a digest of a batch, and what the digests must be."""
    if fn is handover:
        return fn(quick, **kwargs)
    batches, n, digest, expected = fn(quick, **kwargs)
    done = Pass(batches, digest)
    check_equal(np.sort(done.joined()), np.sort(expected))
    return {"ns/element": len(expected) / done.rate / n * 1e9}


def slices(quick, way):
    labels = np.arange(4 * BATCH if quick else ROWS)
    rows = np.repeat(labels.astype(np.float32), WIDTH).reshape(-1, WIDTH)
    return way(rows, labels), len(labels), lambda batch: np.asarray(batch[0][:, -1] + batch[1]), 2 * labels


def cut(rows, labels, by_row=False):
    import asyncpipe as ap

    ds = ap.from_slices((rows, labels)).shuffle()
    return (ds.map(tuple) if by_row else ds).batch(BATCH)


def indexed(rows, labels):
    order = np.random.default_rng().permutation(len(labels))
    for start in range(0, len(labels), BATCH):
        yield rows[order[start : start + BATCH]], labels[order[start : start + BATCH]]


def dataloader(rows, labels):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    return DataLoader(TensorDataset(torch.from_numpy(rows), torch.from_numpy(labels)), BATCH, shuffle=True)


def chain(quick, fused, records=False):
    import asyncpipe as ap

    if not fused:
        from asyncpipe._engine.pacing import CallTimer

        CallTimer.may_fuse = lambda timer: False
    if records:
        n = 1024 if quick else 256_000
        ds = ap.range(n).map(lambda x: {"id": x, "text": "two words"}).map(lambda row: (row["id"], row["text"].split()))
        return ds.map(lambda pair: pair[0] + len(pair[1])).batch(BATCH), n, np.asarray, np.arange(2, n + 2)
    n = 1024 if quick else 1_024_000
    return ap.range(n).map(inc).map(inc).map(inc).filter(even).batch(BATCH), n, np.asarray, np.arange(4, n + 3, 2)


def handover(quick, last):
    """The driver fetches a run from a buffer before the consumer asks for it, if that buffer is the last stage."""
    import asyncpipe as ap

    n = 20 if quick else 300
    buffered = ap.range(n).prefetch(4)
    waits, found = [], []
    with (buffered if last else buffered.skip(0)).open() as elements:
        for _ in range(n):
            time.sleep(STEP_S)
            started = time.perf_counter()
            found.append(next(elements))
            waits.append(time.perf_counter() - started)
    check_equal(np.asarray(found), np.arange(n))
    return {"ns/element": statistics.median(waits) * 1e9}


def decode(i):
    with Image.open(photos.path(i)) as image:
        return np.asarray(image)


def resize(pixels):
    return np.asarray(Image.fromarray(pixels).resize((w3_images.SIDE, w3_images.SIDE), Image.BILINEAR))


def hops(quick, functions):
    import asyncpipe as ap

    n = w3_images.QUICK_N if quick else 640
    ds = ap.range(n)
    for fn in functions:
        ds = ds.map(fn, executor="process")
    return ds.batch(w3_images.BATCH), n, w3_images.digest, np.load(w3_images.digests_path(quick))[:n]


CASES = [
    INDEXED := case("floor", "slices, NumPy indexing", slices, way=indexed),
    CUT := case("asyncpipe", "slices", slices, way=cut),
    BY_ROW := case("asyncpipe", "slices, row by row", slices, way=lambda *columns: cut(*columns, by_row=True)),
    case("DataLoader", "slices, TensorDataset", slices, way=dataloader),
    FUSED := case("asyncpipe", "chain, fused", chain, fused=True),
    APART := case("asyncpipe", "chain, apart", chain, fused=False).but(private=True),
    FUSED_RECORDS := case("asyncpipe", "records, fused", chain, fused=True, records=True),
    RECORDS_APART := case("asyncpipe", "records, apart", chain, fused=False, records=True).but(private=True),
    EARLY := case("asyncpipe", "handover, buffer last", handover, last=True),
    LATE := case("asyncpipe", "handover, buffer not last", handover, last=False),
    ONE := case("asyncpipe", "hops, one map", hops, functions=[lambda i: resize(decode(i))]),
    TWO := case("asyncpipe", "hops, two maps", hops, functions=[decode, resize]),
]
TARGETS = [
    Target("Shuffled batches of `from_slices`: time, over NumPy indexing", CUT, "ns/element", "≤", None, INDEXED),
    Target("The same, over making each row", CUT, "ns/element", "≤", None, BY_ROW, among=None),
    Target("Three cheap maps and a filter, fused: time, over apart", FUSED, "ns/element", "≤", None, APART, among=None),
    Target(
        "Three maps over small records, likewise", FUSED_RECORDS, "ns/element", "≤", None, RECORDS_APART, among=None
    ),
    Target("A read from a buffer that is last: wait, over one that is not", EARLY, "ns/element", "≤", None, LATE, None),
    Target("Two process maps in a row: time, over one that does both", TWO, "ns/element", "≤", None, ONE, among=None),
]
