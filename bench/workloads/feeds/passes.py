"""Takes one turn of a feed: whole passes on the clock, and the check of every value off it."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass

from harness.spec import Target, case
from workloads.common import check, cpu_seconds, now, peak_megabytes
from workloads.feeds.data import Corpus
from workloads.feeds.fingerprint import Fingerprint, Order, row_hashes

RATE = "elements/CPU s"
LEAST_CPU_S = 0.4
_checked = set()


def column_length(batch):
    return len(next(iter(batch.values())))


@dataclass(frozen=True)
class Feed:
    """What all cases of a workload must give: items that hold the elements of `corpus`, `batch` in each."""

    corpus: Corpus
    batch: int | None = None  # None: the items' sizes are not checked
    order: Order = Order.WRITTEN
    count: Callable = column_length  # (item) -> its number of elements; it runs on the clock
    hashes: Callable = row_hashes  # (item) -> an array with a hash for each element

    def case(self, peer, config, fn, **kwargs):
        """`fn(corpus, **kwargs)` runs off the clock, and returns an iterable that does all work when it is read."""
        return case(peer, config, fn, feed=self, **kwargs)

    def ours(self, config, fn, **kwargs):
        """Two cases: under a plain `for`, as in a training loop, and under `async for`."""
        plain = self.case("asyncpipe", f"{config}, for", fn, **kwargs)
        return plain, self.case("asyncpipe", f"{config}, async for", fn, asynchronous=True, **kwargs)


def rate_target(what, subject, bound, over):
    return Target(f"{what}: rate for each CPU second", subject, RATE, "≥", bound, over, among=None)


class Passes:
    """An iterable that calls `fn` for each pass."""

    def __init__(self, fn):
        self._fn = fn

    def __iter__(self):
        return iter(self._fn())


def reiterable(generator):
    @functools.wraps(generator)
    def wrapper(*args, **kwargs):
        return Passes(lambda: generator(*args, **kwargs))

    return wrapper


def timed_pass(source, count, asynchronous):
    """The number of elements, and the seconds to the first of them."""

    async def drain():
        total, first = 0, None
        async for item in source:
            total, first = total + count(item), first or now()
        return total, first

    started, total, first = now(), 0, None
    if asynchronous:
        total, first = asyncio.run(drain())
    else:
        for item in source:
            total, first = total + count(item), first or now()
    return total, first - started


def check_values(source, feed, written):
    sizes = set()

    def hashes():
        size = None
        for item in source:
            sizes.add(size)
            size = feed.count(item)
            yield feed.hashes(item)

    Fingerprint.of(hashes()).check_against(written, feed.order)
    check(feed.batch is None or sizes <= {None, feed.batch}, f"batches before the last are not all of {feed.batch}")


def measure(fn, quick, feed, times=1, asynchronous=False, **kwargs):
    """Repeats short passes, for a steadier figure. Each is counted; a process checks the values once for each size."""
    corpus = feed.corpus.sized(quick, times)
    source, written = fn(corpus, **kwargs), corpus.fingerprint
    elements, cpu, cpu_before, started = 0, 0.0, cpu_seconds(), now()
    while not elements or (cpu < LEAST_CPU_S and not quick):
        count, first = timed_pass(source, feed.count, asynchronous)
        seconds, cpu = now() - started, cpu_seconds() - cpu_before
        check(count == written.count, f"{count:,} elements in place of {written.count:,}")
        elements += count
    figures = {RATE: elements / cpu, "elements/s": elements / seconds, "ms to first": first * 1e3}
    figures["peak MB"] = peak_megabytes()
    if corpus.path not in _checked:
        check_values(source, feed, written)
        _checked.add(corpus.path)
    return figures
