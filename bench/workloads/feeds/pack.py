"""Pack: documents of int32 tokens, in memory -> pack(2048, method="concatenate")

A document has 400 tokens on average, and an element is a row. The floors give only the values, where ours also gives
segment ids and positions. A longer list holds the same 10,000 arrays again, so that the input's memory stays the same.
"""

import functools

import numpy as np

from workloads.common import batched
from workloads.feeds import data, passes
from workloads.feeds.fingerprint import row_hashes
from workloads.feeds.passes import Feed, Passes, rate_target

LENGTH, ROWS = 2048, 2_000


@functools.cache
def stock():
    """Documents that fill `ROWS` rows exactly."""
    rng = np.random.default_rng(0)
    ends = np.cumsum(data.lengths_around(rng, 400, ROWS * 10))
    return [piece.copy() for piece in np.split(data.token_ids(rng, ROWS * LENGTH), ends[ends < ROWS * LENGTH])]


def hashes(values):
    return row_hashes({"values": values.reshape(-1, LENGTH)})


CORPUS = data.Corpus("packed", 4, lambda rng: np.concatenate(stock()), hashes, write=lambda path, blocks: None)
FEED = Feed(CORPUS, count=bool, hashes=lambda row: hashes(row["values"]))  # `bool` counts a row as one
measure, prepared = passes.measure, CORPUS.prepared


def asyncpipe_(corpus):
    import asyncpipe as ap

    return ap.from_items(stock() * corpus.blocks).pack(LENGTH, method="concatenate")


def concatenated(corpus, at_once=None):
    def rows():
        rest = np.empty(0, np.int32)
        for group in batched(documents, at_once):
            tokens = np.concatenate([rest, *group])
            whole, rest = np.split(tokens, [len(tokens) // LENGTH * LENGTH])
            for values in whole.reshape(-1, LENGTH):
                yield {"values": values}

    documents = stock() * corpus.blocks
    return Passes(rows)


CASES = [
    *FEED.ours("concatenate", asyncpipe_),
    WHOLE := FEED.case("floor", "concatenate and reshape", concatenated),
    PIECES := FEED.case("floor", "the same, 1,000 documents at a time", concatenated, at_once=1000),
]
OURS = CASES[0]
TARGETS = [
    rate_target("Rows of 2,048, over NumPy's concatenate and reshape", OURS, 0.3, WHOLE),
    rate_target("Over the same on 1,000 documents at a time", OURS, None, PIECES),
]
