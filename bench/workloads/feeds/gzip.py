"""Gzip: the same documents, gzipped, a dict at a time

One member, at level 6. `datasets` streams with its features declared, and gives its own rows, or Arrow batches that
are turned into rows by hand.
"""

import functools
import gzip
from dataclasses import replace

from harness.spec import BEST_PEER, Target
from workloads.feeds import jsonl, passes, peers
from workloads.feeds.passes import RATE, Passes, rate_target

write = functools.partial(jsonl.write, opener=functools.partial(gzip.open, compresslevel=6))
CORPUS = replace(jsonl.CORPUS, name="documents.jsonl.gz", write=write)
FEED = replace(jsonl.FEED, corpus=CORPUS)
measure, prepared = passes.measure, CORPUS.prepared


def datasets_(corpus, arrow):
    def rows():
        for table in tables.iter(1000):
            yield from table.to_pylist()

    peers.single_threaded_arrow()
    ds = peers.streaming_dataset("json", str(corpus.path), features=peers.document_features())
    tables = ds.with_format("arrow")
    return Passes(rows) if arrow else ds


CASES = [
    *FEED.ours("read_jsonl", jsonl.asyncpipe_),
    LOOP := FEED.case("floor", "json.loads over gzip.open", jsonl.loop, opener=gzip.open),
    FEED.case("datasets", "streaming, rows", datasets_, arrow=False),
    FEED.case("datasets", "streaming, Arrow format", datasets_, arrow=True),
]
OURS = CASES[0]
TARGETS = [
    rate_target("Gzipped documents, over that loop on `gzip.open`", OURS, 2.5, LOOP),
    Target("The same, over `datasets`", OURS, RATE, ">", 1, BEST_PEER),
]
