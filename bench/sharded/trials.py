"""What is measured of a feed. `run` does each trial in a new process, which may connect to 127.0.0.1 only."""

import concurrent.futures
import itertools
import multiprocessing
import sys
import time

import numpy as np
import psutil

from sharded import data
from sharded.server import take_traffic
from workloads.common import peak_megabytes


def run(trial, feed, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_guarded, trial, feed, *arguments).result(timeout=600)


def _stay_local(event, arguments):
    host = arguments[1][0] if event == "socket.connect" and isinstance(arguments[1], tuple) else None
    if event == "socket.getaddrinfo":
        host = arguments[0]
    if host not in (None, "127.0.0.1"):
        raise RuntimeError(f"a benchmark uses 127.0.0.1 only, not {host!r}")


def _guarded(trial, feed, *arguments):
    sys.addaudithook(_stay_local)
    multiprocessing.set_start_method("fork", force=True)  # The peers' workers then start at their quickest.
    feed.load()
    return trial(feed, *arguments)


def _check(feed, batches):
    found = np.sort(np.concatenate(batches))
    assert np.array_equal(found, np.arange(data.count_of(feed.corpus))), "not every record came once"


def preparation(feed):
    started = time.perf_counter()
    feed.prepare()
    return time.perf_counter() - started


def epoch(feed, steps=None):
    """One rank reads it all, or so many batches."""
    before = psutil.Process().memory_info().rss
    started, cpu = time.perf_counter(), time.process_time()
    batches = itertools.islice(feed.batches(), steps)
    found = [np.array(next(batches))]
    first = time.perf_counter() - started
    found += map(np.array, batches)
    seconds = time.perf_counter() - started
    if steps is None:
        _check(feed, found)
    order = np.concatenate(found)
    return {
        "rate": len(order) / seconds,
        "cpu rate": len(order) / (time.process_time() - cpu),
        "first": first,
        "memory": peak_megabytes() * 1e6 - before,
        "order": order,
    }


def ranks_in_turn(feed, ranks):
    """Returns the share of the records that came."""
    feed.probe()
    take_traffic(feed.url)
    found = np.concatenate([np.array(batch) for rank in range(ranks) for batch in feed.batches(ranks, rank)])
    assert len(np.unique(found)) == len(found), "a record came twice"
    return len(found) / data.count_of(feed.corpus)


def state_at(feed, share):
    """The state after that share of an epoch, and the records so far."""
    steps = int(share * data.count_of(feed.corpus)) // data.BATCH
    batches = feed.batches()
    seen = np.concatenate([next(batches) for _ in range(steps)])
    return feed.state(steps), seen


def resume(feed, state, seen=None):
    """The seconds to the first batch. Given the records that were `seen`, also how many of the others never come."""
    started = time.perf_counter()
    batches = feed.batches(state=state)
    first = next(batches)
    seconds = time.perf_counter() - started
    if seen is None:
        return seconds, None
    return seconds, data.count_of(feed.corpus) - len(np.unique(np.concatenate([seen, first, *batches])))


def open_billion(feed):
    """The seconds and the memory for the length, and then with the first batch of `block_shuffle`, and of `shuffle`."""
    import asyncpipe as ap

    before = psutil.Process().memory_info().rss
    started = time.perf_counter()
    records = ap.read_text(feed.folder / "*.txt", encoding="bytes", index=feed.folder / "index")
    assert len(records) == 10**9
    figures = [(time.perf_counter() - started, peak_megabytes() * 1e6 - before)]
    for shuffled in records.shuffle(seed=0), records.block_shuffle(seed=0):
        started = time.perf_counter()
        with shuffled.batch(data.BATCH, collate=set).open() as batches:
            assert next(batches) == {bytes(99)}
        figures.append((time.perf_counter() - started, peak_megabytes() * 1e6 - before))
    return figures
