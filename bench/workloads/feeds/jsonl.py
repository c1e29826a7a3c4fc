"""JSONL: documents of 1.6 kB, a dict at a time

Each has a text, an id, an address and nested metadata, in UTF-8. Half have words outside ASCII.
"""

import json
import zlib

import numpy as np

from workloads.feeds import data, passes
from workloads.feeds.passes import Feed, rate_target, reiterable


def hashes(documents):
    return np.array([zlib.crc32(repr(document).encode()) for document in documents], np.uint64)


def write(path, blocks, opener=open):
    with opener(path, "wb") as file:
        file.writelines(map(data.json_lines, blocks))


CORPUS = data.Corpus("documents.jsonl", 12, data.documents, hashes, write)
FEED = Feed(CORPUS, count=bool, hashes=lambda document: hashes([document]))  # `bool` counts a document as one
measure, prepared = passes.measure, CORPUS.prepared


def asyncpipe_(corpus):
    import asyncpipe as ap

    return ap.read_jsonl(corpus.path)


@reiterable
def loop(corpus, opener=open):
    with opener(corpus.path, "rt", encoding="utf-8") as file:
        yield from map(json.loads, file)


CASES = [*FEED.ours("read_jsonl", asyncpipe_), LOOP := FEED.case("floor", "json.loads for each line", loop)]
OURS = CASES[0]
TARGETS = [rate_target("Documents of 1.6 kB, over a loop of `json.loads`", OURS, 2, LOOP)]
