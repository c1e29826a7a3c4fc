"""CSV: 21 typed numeric columns -> batch(1024)

The Parquet feed's columns, with up to five decimals. Both sides are told the types, and give float64 and int64.
pyarrow's streaming reader runs on one thread, and its blocks are sliced in NumPy.
"""

import numpy as np

from workloads.feeds import data, passes, peers
from workloads.feeds.fingerprint import row_hashes
from workloads.feeds.passes import Feed, rate_target, reiterable

BATCH = 1024
TYPES = {name: float if np.dtype(dtype).kind == "f" else int for name, dtype in data.NUMERIC_TYPES.items()}


def block(rng):
    return {name: column.astype(TYPES[name]).round(5) for name, column in data.numeric_columns(rng).items()}


def write(path, blocks):
    import pyarrow.csv

    with open(path, "wb") as file:
        file.write(",".join(TYPES).encode() + b"\n")
        for columns in blocks:
            pyarrow.csv.write_csv(pyarrow.table(columns), file, pyarrow.csv.WriteOptions(include_header=False))


CORPUS = data.Corpus("numeric.csv", 4, block, row_hashes, write)
FEED = Feed(CORPUS, BATCH)
measure, prepared = passes.measure, CORPUS.prepared


def asyncpipe_(corpus):
    import asyncpipe as ap

    return ap.read_csv(corpus.path, types=TYPES).batch(BATCH)


@reiterable
def open_csv(corpus):
    from pyarrow import csv

    pa = peers.single_threaded_arrow()
    types = csv.ConvertOptions(column_types={name: pa.from_numpy_dtype(kind) for name, kind in TYPES.items()})
    with csv.open_csv(corpus.path, csv.ReadOptions(use_threads=False), convert_options=types) as reader:
        yield from peers.sliced(map(peers.to_numpy, reader), BATCH)


CASES = [*FEED.ours("types=", asyncpipe_), ARROW := FEED.case("pyarrow", "open_csv", open_csv)]
OURS = CASES[0]
TARGETS = [rate_target("Typed numeric columns, over pyarrow's streaming reader", OURS, 0.5, ARROW)]
