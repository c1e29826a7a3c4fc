"""Growth: each of our feeds on ten times the data

Each size has a process of its own. A feed of one file reads one that is ten times as long. The cost is the CPU time
for each element, and the memory is the peak resident size. "Linear" and "flat" are taken as at most 1.25 times.
"""

import contextlib

from harness.spec import Target
from workloads.feeds import csv, examples, gzip, jsonl, lm, pack, parquet, passes, shuffle, tokens

ROUNDS = 3
COST = "CPU ns/element"
FEEDS = {
    "parquet": parquet.OURS,
    "shuffle": shuffle.OURS,
    "tokens, arrays=True": tokens.OURS,
    "tokens, default": tokens.DEFAULT,
    "csv": csv.OURS,
    "jsonl": jsonl.OURS,
    "gzip": gzip.OURS,
    "examples": examples.OURS,
    "pack": pack.OURS,
    "lm": lm.OURS,
}
# The smaller size is a share of the feed's own, which keeps the larger one quick to write and to read.
SHARES = {"lm": 0.25}
USUAL_SHARE = 0.5


def measure(fn, quick, **kwargs):
    figures = passes.measure(fn, quick, **kwargs)
    return {COST: 1e9 / figures[passes.RATE], "peak MB": figures["peak MB"]}


CASES, TARGETS = [], []
for name, ours in FEEDS.items():
    share = SHARES.get(name, USUAL_SHARE)
    small, large = (ours.but(config=f"{name}, {n}x", kwargs=ours.kwargs | {"times": n * share}) for n in (1, 10))
    CASES += [small, large]
    TARGETS += [
        Target(f"{name}, on ten times the data: cost for each element", large, COST, "≤", 1.25, over=small),
        Target(f"{name}, on ten times the data: peak memory", large, "peak MB", "≤", 1.25, over=small),
    ]


@contextlib.contextmanager
def prepared(quick):
    with lm.served() as environment:
        for case in CASES:
            case.kwargs["feed"].corpus.prepare(quick, case.kwargs["times"])
        yield environment
