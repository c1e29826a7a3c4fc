"""Tokens: Parquet rows of 1,024 int32 tokens -> batch(32)

The column is a list, in row groups of 1,024. pyarrow runs on one thread and gives read-only views. `datasets` streams,
either with its NumPy format or with Arrow batches that are converted by hand. Without `arrays=True`, ours are int64.
"""

import numpy as np

from harness.spec import BEST_PEER, Target
from workloads.feeds import data, passes, peers
from workloads.feeds.fingerprint import row_hashes
from workloads.feeds.passes import RATE, Feed, rate_target, reiterable

BATCH, LENGTH, GROUP = 32, 1024, 1024


def block(rng):
    return {"input_ids": data.token_ids(rng, (GROUP, LENGTH))}


def write(path, blocks):
    import pyarrow as pa

    offsets = np.arange(GROUP + 1, dtype=np.int32) * LENGTH
    lists = (pa.ListArray.from_arrays(offsets, block["input_ids"].ravel()) for block in blocks)
    data.write_parquet(path, (pa.table({"input_ids": column}) for column in lists))


CORPUS = data.Corpus("tokens.parquet", 16, block, row_hashes, write)
FEED = Feed(CORPUS, BATCH)
measure, prepared = passes.measure, CORPUS.prepared


def asyncpipe_(corpus, **options):
    import asyncpipe as ap

    return ap.read_parquet(corpus.path, **options).batch(BATCH)


@reiterable
def iter_batches(corpus):
    return peers.arrow_batches(corpus.path, BATCH)


CASES = [
    *FEED.ours("arrays=True", asyncpipe_, arrays=True),
    DEFAULT := FEED.case("asyncpipe", "default, for", asyncpipe_),
    ARROW := FEED.case("pyarrow", f"iter_batches({BATCH})", iter_batches),
    FEED.case("datasets", "streaming, NumPy format", peers.streamed_parquet, size=BATCH, format="numpy"),
    FEED.case("datasets", "streaming, Arrow format", peers.streamed_parquet, size=BATCH, format="arrow"),
]
OURS = CASES[0]
TARGETS = [
    rate_target("Rows of 1,024 tokens with `arrays=True`, over `iter_batches`", OURS, 0.8, ARROW),
    Target("The same, over `datasets`", OURS, RATE, ">", 1, BEST_PEER, among="datasets"),
    Target("The same, over its NumPy format", OURS, RATE, ">", None, BEST_PEER, among="NumPy format"),
    rate_target("By default, over `iter_batches`", DEFAULT, 0.8, ARROW),
    Target("The same, over `datasets`", DEFAULT, RATE, ">", 1, BEST_PEER, among="datasets"),
]
