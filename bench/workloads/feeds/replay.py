"""Replay: the 21 numeric Parquet columns -> cache() -> batch(1024)

The cache is filled by a pass that is off the clock. It is set beside our own reading of the file.
"""

import os
import tempfile

from workloads.feeds import parquet, passes
from workloads.feeds.parquet import BATCH, FEED
from workloads.feeds.passes import rate_target

measure, prepared = passes.measure, parquet.prepared
_filled = {}


def replayed(corpus, on_disk):
    import asyncpipe as ap

    if corpus not in _filled:
        folder = tempfile.mkdtemp(dir=os.environ["BENCH_FOLDER"]) if on_disk else None
        _filled[corpus] = ap.read_parquet(corpus.path).cache(folder).batch(BATCH)
        for _ in _filled[corpus]:
            pass
    return _filled[corpus]


CASES = [
    FILE := FEED.case("asyncpipe", "the file", parquet.asyncpipe_),
    MEMORY := FEED.case("asyncpipe", "a cache in memory", replayed, on_disk=False),
    DISK := FEED.case("asyncpipe", "a cache on disk", replayed, on_disk=True),
]
TARGETS = [
    rate_target("Numeric rows from `cache()` in memory, over reading the Parquet file", MEMORY, None, FILE),
    rate_target("From `cache()` on disk", DISK, None, FILE),
]
