"""Parquet: 21 numeric columns -> batch(1024)

Ten float32, four float64, five int32 and two int64 columns, in row groups of 50,176. pyarrow runs on one thread and
gives read-only views, where our batches are the consumer's own. Without `arrays=True`, ours are float64 and int64.
"""

from harness.spec import BEST_PEER, Panel, Target
from workloads.feeds import data, passes, peers
from workloads.feeds.fingerprint import row_hashes
from workloads.feeds.passes import RATE, Feed, rate_target, reiterable

BATCH = 1024


def write(path, blocks):
    import pyarrow

    data.write_parquet(path, map(pyarrow.table, blocks))


CORPUS = data.Corpus("numeric.parquet", 8, data.numeric_columns, row_hashes, write)
FEED = Feed(CORPUS, BATCH)
measure, prepared = passes.measure, CORPUS.prepared


def asyncpipe_(corpus, **options):
    import asyncpipe as ap

    return ap.read_parquet(corpus.path, **options).batch(BATCH)


@reiterable
def iter_batches(corpus):
    return peers.arrow_batches(corpus.path, BATCH)


@reiterable
def sliced_groups(corpus):
    return peers.sliced(peers.arrow_batches(corpus.path, data.NUMERIC_BLOCK), BATCH)


CASES = [
    *FEED.ours("default", asyncpipe_),
    ARRAYS := FEED.case("asyncpipe", "arrays=True, for", asyncpipe_, arrays=True),
    ARROW := FEED.case("pyarrow", f"iter_batches({BATCH})", iter_batches),
    FEED.case("datasets", "streaming, Arrow format", peers.streamed_parquet, size=BATCH, format="arrow"),
    SLICED := FEED.case("floor", "whole row groups, sliced in NumPy", sliced_groups),
]
OURS = CASES[0]
TARGETS = [
    rate_target("21 numeric columns, over `iter_batches`", OURS, 0.8, ARROW),
    rate_target("With `arrays=True`", ARRAYS, 0.8, ARROW),
    rate_target("With `arrays=True`, over views of whole row groups", ARRAYS, None, SLICED),
    Target("With `arrays=True`, over `datasets`", ARRAYS, RATE, ">", None, BEST_PEER, among="datasets"),
]
PANELS = [Panel("Parquet to NumPy batches", RATE, job=ARRAYS)]
