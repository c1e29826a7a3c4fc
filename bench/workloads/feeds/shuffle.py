"""Shuffle: the 21 numeric Parquet columns -> shuffle(20_000) -> batch(1024)

The floor reads a row group with pyarrow, permutes its columns in NumPy, and slices them.
"""

import numpy as np

from workloads.feeds import data, parquet, passes, peers
from workloads.feeds.fingerprint import Order
from workloads.feeds.parquet import BATCH
from workloads.feeds.passes import Feed, rate_target, reiterable

FEED = Feed(parquet.CORPUS, BATCH, Order.SHUFFLED)
measure, prepared = passes.measure, parquet.prepared


def asyncpipe_(corpus, **options):
    import asyncpipe as ap

    return ap.read_parquet(corpus.path, **options).shuffle(20_000).batch(BATCH)


@reiterable
def permuted_groups(corpus):
    def permuted(group):
        order = rng.permutation(passes.column_length(group))
        return {name: column.take(order) for name, column in group.items()}

    rng = np.random.default_rng(0)
    return peers.sliced(map(permuted, peers.arrow_batches(corpus.path, data.NUMERIC_BLOCK)), BATCH)


CASES = [
    *FEED.ours("default", asyncpipe_),
    ARRAYS := FEED.case("asyncpipe", "arrays=True, for", asyncpipe_, arrays=True),
    FLOOR := FEED.case("floor", "a permutation of each row group", permuted_groups),
]
OURS = CASES[0]
TARGETS = [
    rate_target("Through `shuffle(20_000)`, over a permutation of each row group", OURS, 0.33, FLOOR),
    rate_target("With `arrays=True`", ARRAYS, 0.33, FLOOR),
]
