"""How long runs are, and when the event loop gets a turn.

An `await`, a clock reading and a counter each cost more than a cheap function's call, so stages pay for them once for
each run of elements. A run should be long enough to hide that cost, and short enough to take about one time slice and
a few megabytes. Nobody knows the elements' cost beforehand, so every length is found by the one rule in `Stride`.
"""

import asyncio
import gc
import math
import sys
from collections import deque
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np

from asyncpipe._elements import footprint
from asyncpipe._elements.sizes import SCALAR_BYTES, SCALARS, size_of
from asyncpipe._engine.runs import AnyRun
from asyncpipe._util.tasks import loop_turn

SLICE = 0.001  # Seconds of work in a run, and between two turns of the loop.
MAX_RUN_LENGTH = 8192
MAX_COLUMN_RUN_LENGTH = 32_768  # Unless the user has set a length.
MAX_RUN_BYTES = 4 << 20
TRUSTED_CALLS = 256  # A function counts as cheap only after so many calls, which are timed one by one.

_GROWTH = 3  # A stride grows by at most so many times the elements that were just used.
_SLICE_SHARE = 0.8  # Runs aim at this share of a slice, so that few are cut short by the deadline.
_CLOCK_INTERVAL = 8e-6  # Seconds of calls between two clock readings, each of which costs as much as a trivial call.
_MAX_UNTIMED_CALLS = 40  # Bounds the stall if a cheap function suddenly turns slow.
_MAX_FUSED_RUNS = 64  # Between two runs in which a function is timed alone.
_SURPRISE = 2  # A fused run may take so many times as long as expected.
_ALONE_PER_EXCESS = 8  # For each second that it takes beyond that, its functions run alone for so many.
_SHORT_PASS_RESUMPTIONS = 32
_SIZE_SAMPLES = 32
_NEGLIGIBLE_BYTES = 1 << 10
_ALLOWANCE = 4  # The work, as a `Footprint` counts it, that full measurements may add to each run on average.
_PRECISE_ALLOWANCE = 128  # The same for each element, if the user has set a budget.
_PROBATION_RUNS = 16
_PEAK_HALF_LIFE = 8192  # In elements.
_LARGE_ELEMENT = 64 << 10
_NBYTES = attrgetter("nbytes")
_FREE_THREADED = "t" in getattr(sys, "abiflags", "")


class Stride:
    """How many elements to ask for next. It belongs to one thread.

    It starts at 1, so that the first element comes soon and a peek computes little. It then grows in proportion to the
    elements that were really used, and drops at once to whatever is found to fit.

    >>> stride = Stride()
    >>> [stride.adapt(used=stride.length, fits=fits) for fits in (100, 100, 100, 100, 5)]
    [4, 16, 64, 100, 5]
    """

    __slots__ = ("length",)

    def __init__(self, length: int = 1) -> None:
        self.length = length

    def adapt(self, used: int, fits: int) -> int:
        """Learn from a run of `used` elements, which showed that `fits` would be the most. Returns the new length."""
        self.length = max(1, min(self.length + _GROWTH * used, fits))
        return self.length


def fitting_slice(count: int, seconds: float) -> int:
    """How many elements fit in a time slice, if `count` of them took `seconds`."""
    return int(count * SLICE / max(seconds, 1e-9))


def fitting_run(seconds_each: float) -> int:
    """How many calls of `seconds_each` make a run."""
    return max(1, int(_SLICE_SHARE * SLICE / seconds_each))


class CallTimer:
    """Learns how long one stage's calls take, so that a run of them fits a time slice. It is used on the loop."""

    def __init__(self) -> None:
        self.calls = 0
        self.seconds_each = SLICE  # In the last run.
        self.untimed_calls = 1  # How many calls may be made between two clock readings.
        self._stride = Stride()
        self._fused_runs = 0  # Since it last ran alone.
        self._alone_until = 0.0

    @property
    def stride(self) -> int:
        """How many calls the next run should have."""
        return self._stride.length

    def learn(self, calls: int, started: float) -> None:
        """A run of `calls` calls, which began at `started` by `perf_counter`, has just ended."""
        self._fused_runs = 0
        self._adapt(calls, perf_counter() - started)

    def may_fuse(self) -> bool:
        """Whether the calls are cheap, and `seconds_each` is a fair guide to their share of a fused loop's time."""
        return self.untimed_calls > 1 and self._fused_runs < _MAX_FUSED_RUNS and perf_counter() >= self._alone_until

    def learn_fused(self, calls: int, seconds: float, share: float) -> None:
        """A fused loop has taken `seconds` for `calls` elements, of which this stage's part is probably `share`."""
        self._fused_runs += 1
        excess = seconds - _SURPRISE * calls * self.seconds_each / share
        if excess > SLICE / 10:  # Nobody knows which function has turned slow, so each runs alone for a while.
            self._fused_runs = _MAX_FUSED_RUNS
            self._alone_until = perf_counter() + _ALONE_PER_EXCESS * excess
        if calls:
            self._adapt(calls, share * seconds)

    def _adapt(self, calls: int, seconds: float) -> None:
        self.seconds_each = max(seconds, 1e-9) / max(calls, 1)
        self.calls += calls
        self._stride.adapt(calls, fitting_run(self.seconds_each))
        if self.calls > TRUSTED_CALLS:
            self.untimed_calls = max(1, min(_MAX_UNTIMED_CALLS, int(_CLOCK_INTERVAL / self.seconds_each)))


class RunSizer:
    """Estimates the size of a stage's elements, so that a run stays within `MAX_RUN_BYTES`. It is used on the loop.

    An estimate samples, and so may miss a large part of an element, or a large element of a run. So the first run is
    also measured in full, and later ones as often as that costs little. When an estimate proves far out, the next few
    runs are measured in full, which shows whether the elements merely share something. If it happens again, all are.
    """

    def __init__(self, *, precise: bool) -> None:
        self.precise = precise  # Whether the user has set a budget, so that a wrong estimate would break a promise.
        self.element_bytes = 0  # Of a recent element.
        self.stride = Stride()
        self._sightings: footprint.Sightings | None = None
        self._was_misled = False
        self._full_runs: float = 0  # How many more are to be measured in full.
        self._peak_bytes = 0.0  # The largest recent `element_bytes`.
        self._debt = 0  # The work of the last full measurement that later runs have not yet made up for.

    def mean_size(self, run: AnyRun) -> int:
        if not isinstance(run, list):
            spacing = 1 if self.precise else 1 + (len(run) - 1) // _SIZE_SAMPLES
            objects = run[::spacing].objects()
            return run.array_bytes + (self.mean_size(objects) if objects else 0)
        if not self.precise and len(run) <= _SIZE_SAMPLES and SCALARS.issuperset(map(type, run)):
            return SCALAR_BYTES
        if self._full_runs:
            self._full_runs -= 1
            return self._measure(run, footprint.MOST_SAMPLES).bytes // len(run)
        if self.precise:  # Every element counts, and only long containers are sampled.
            found = self._measure(run, _SIZE_SAMPLES)
            size = found.bytes // len(run)
            if not found.is_sampled:
                return size
            self._debt -= _PRECISE_ALLOWANCE * len(run)
        else:
            size = size_of(run[-1]) if len(run) == 1 or self.element_bytes <= _LARGE_ELEMENT else _sampled_size(run)
            self._debt -= _ALLOWANCE
        return size if self._debt > 0 else self._check_estimate(run, size)

    def _check_estimate(self, run: list[Any], size: int) -> int:
        """Measure `run` in full, note whether the mean `size` was far out, and return the true one."""
        found = self._measure(run, footprint.MOST_SAMPLES)
        self._debt = found.work
        smaller, larger = sorted((found.bytes, size * len(run)))
        tolerance = _NEGLIGIBLE_BYTES
        if len(run) > 1 and not self.precise:  # One element has stood for others, and ordinary ones differ too.
            tolerance = min(_LARGE_ELEMENT * len(run), MAX_RUN_BYTES)
        if larger > 2 * smaller + tolerance:
            self._full_runs = math.inf if self._was_misled else _PROBATION_RUNS
            self._was_misled = True
            self._debt = 0
        return found.bytes // len(run)

    def _measure(self, run: list[Any], samples: int) -> footprint.Footprint:
        self._sightings = self._sightings or footprint.Sightings()
        return footprint.measure(run, samples, self._sightings, strict=self.precise)

    def learn(self, length: int, element_bytes: int, max_run_length: int) -> None:
        self.element_bytes = element_bytes
        if self.precise:  # Large elements may come in bursts, and a long run would take in a whole one.
            self._peak_bytes = max(element_bytes, self._peak_bytes * 0.5 ** (length / _PEAK_HALF_LIFE))
            element_bytes = int(self._peak_bytes)
        self.stride.adapt(length, min(max_run_length, MAX_RUN_BYTES // (element_bytes + 1) + 1))


def _sampled_size(run: list[Any]) -> int:
    """The mean size of some evenly spaced elements of `run`."""
    spacing = 1 + (len(run) - 1) // _SIZE_SAMPLES
    samples = run[::-spacing]
    if set(map(type, samples)) == {np.ndarray}:
        return int(sum(map(_NBYTES, samples))) // len(samples)
    return sum(map(size_of, samples)) // len(samples)


class TimeSlicer:
    """Shares the event loop between one pass and the rest of the program. It is used on that loop.

    All the tasks of the pass have one slice between them. Those that have yielded come back one in each turn of the
    loop, or a turn would last a slice for every one of them.
    """

    def __init__(self) -> None:
        self.deadline = 0.0  # The end of the current slice, by `perf_counter`.
        self._turn = -1  # The `loop_turn` in which the slice began.
        self._resumptions_left = _SHORT_PASS_RESUMPTIONS
        self._collections = _full_collections()
        self._resuming = False
        self._waiting: deque[asyncio.Future[None]] = deque()

    def note_resumed(self) -> None:
        """The calling task has just waited for something. If the loop has turned meanwhile, a new slice begins.

        That is only for a short pass. In a long one, the further turn lets more results gather in each run.
        """
        if self._resumptions_left and not self._resuming and (turn := loop_turn()) != self._turn:
            self._resumptions_left -= 1
            self._turn = turn
            self.deadline = perf_counter() + SLICE

    async def maybe_yield(self) -> None:
        """Let other tasks run, if the slice is used up."""
        if perf_counter() <= self.deadline:
            return
        loop = asyncio.get_running_loop()
        if self._resuming:
            turn = loop.create_future()
            self._waiting.append(turn)
            await turn
        else:
            self._resuming = True
            loop.call_soon(self._resume_next)
            await asyncio.sleep(0)
        if self._resumptions_left:
            self._turn = loop_turn()
        self.deadline = perf_counter() + SLICE
        self._collections = _full_collections()

    def collector_has_run(self) -> bool:
        """Whether the garbage collector has gone through the whole heap since the pass last yielded, or asked this."""
        before, self._collections = self._collections, _full_collections()
        return before != self._collections

    def _resume_next(self) -> None:
        while self._waiting:
            turn = self._waiting.popleft()
            if not turn.done():
                turn.set_result(None)
                turn.get_loop().call_soon(self._resume_next)
                return
        self._resuming = False


def _full_collections() -> int:
    generations = gc.get_stats()
    if _FREE_THREADED:  # Without a GIL, every collection is a full one.
        return sum(generation["collections"] for generation in generations)
    return int(generations[-1]["collections"])
