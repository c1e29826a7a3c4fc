"""Timing loops, the check of outputs, and adapters for the peers."""

import asyncio
import contextlib
import functools
from itertools import islice
from pathlib import Path
from time import perf_counter as now
from time import process_time

import numpy as np
import psutil


class WrongOutput(Exception):
    pass


def check(condition, what):
    if not condition:
        raise WrongOutput(what)


def check_equal(got, expected):
    check(len(got) == len(expected), f"{len(got):,} elements in place of {len(expected):,}")
    if (wrong := np.flatnonzero(np.asarray(got) != np.asarray(expected))).size:
        raise WrongOutput(f"element {wrong[0]} is {got[wrong[0]]}, not {expected[wrong[0]]}")


def batched(items, size):
    items = iter(items)
    while batch := list(islice(items, size)):
        yield batch


def cpu_seconds():
    """Of all threads of this process, and of its descendants, living or ended."""
    me = psutil.Process()
    total = sum(me.cpu_times()[2:4])
    for child in me.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:4])
    return total + process_time()


def peak_megabytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def collect(source, run=asyncio.run):
    """Drain an iterable, with `async for` if it allows that. Returns the items and the seconds."""
    items = []

    async def drain():
        start = now()
        items.extend([item async for item in source])
        return now() - start

    if hasattr(source, "__aiter__"):
        return items, run(drain())
    start = now()
    items.extend(source)
    return items, now() - start


class Pass:
    """Drains lazy batches, keeping only `digest(batch)`. Starting workers is on the clock; stopping them is not."""

    def __init__(self, batches, digest):
        self.digests, self._digest, self._times = [], digest, []
        if hasattr(batches, "__aiter__"):
            asyncio.run(self._drain(batches))
        else:
            self._start = now()
            for batch in batches:
                self._take(batch)

    async def _drain(self, batches):
        self._start = now()
        async for batch in batches:
            self._take(batch)

    def _take(self, batch):
        self.digests.append(self._digest(batch))
        self._times.append(now())

    def joined(self):
        """The digests, where each has a value for each element."""
        return np.concatenate(self.digests)

    @property
    def rate(self):
        return sum(map(len, self.digests)) / (self._times[-1] - self._start)

    @property
    def steady_rate(self):
        return sum(map(len, self.digests[1:])) / (self._times[-1] - self._times[0])

    @property
    def first_ms(self):
        return (self._times[0] - self._start) * 1e3


_size = []


def calibrated(run, quick, seconds=0.25):
    """An n for which `run(n)`, which returns its time, takes about that long; found once in each process."""
    if quick:
        return 1024
    if not _size:
        n = 1024
        while (taken := run(n)) < seconds / 5:
            n *= 4
        _size.append(max(1024, int(n * seconds / taken) // 256 * 256))
    return _size[0]


def plainly(build):
    """The case `build`, read with a plain `for`."""

    @functools.wraps(build)
    def wrapper(*args, **kwargs):
        def items(source):
            yield from source

        return items(build(*args, **kwargs))

    return wrapper


async def arange(n):
    for x in range(n):
        yield x


def spdl_source(n):
    """SPDL hops to a thread for each element of a plain source; an async one avoids that."""
    from spdl.pipeline import PipelineBuilder

    return PipelineBuilder().add_source(arange(n))


def spdl_items(builder, threads, sink=16):
    """With its statistics off."""
    from spdl.pipeline import AsyncQueue

    pipeline = builder.add_sink(sink).build(num_threads=threads, queue_class=AsyncQueue, task_hook_factory=lambda _: [])
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=30)


async def aiostream_items(stream):
    async with stream.stream() as streamer:
        async for item in streamer:
            yield item


def import_grain():
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # its workers read flags
    return grain
