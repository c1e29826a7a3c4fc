"""Samples of a stage's calls, each taken at one value of its limit."""

from typing import NamedTuple

from asyncpipe._engine.metrics import Utilization, UtilizationTotals

LONGEST_REST = 20.0  # The most seconds between two tries of another value, once such tries keep finding nothing.

# What a sample must cover.
_SAMPLE_SECONDS = 0.04
_STEADY_SAMPLE_SECONDS = 0.12  # Unless the limit has just changed.
_LEAST_CALLS = 12
_LONG_SECONDS = 0.2  # After so long, `_LEAST_SLOW_CALLS` must do.
_LEAST_SLOW_CALLS = 2

_IN_USE = 0.01  # A limit is in use if all its calls are under way for this share of the time.
_PRESSED = 0.1  # The limit sets the pace if its reader waits on busy calls for this share of the time,
_ALWAYS_BUSY = 0.85  # or if this share of its calls is always under way.
_NEWEST_WEIGHT = 0.3  # In a moving average of samples.


class Sample(NamedTuple):
    """An immutable account of the calls over a span of time in which the limit stood at `value`."""

    value: int
    calls: int  # How many finished.
    latency: float
    stages: int  # How many worked at once, each with the whole limit. They may well call the same server.
    running: float  # The calls that one of them found under way in all those, on average.
    failure_rate: float
    in_use: bool
    pressed: bool  # Whether it was the limit that set the pace.

    @property
    def rate(self) -> float:
        return self.running / self.latency


class Sampler:
    """Cuts running totals into `Sample`s, none of which spans a change of the limit. It is used on the loop."""

    def __init__(self, utilization: Utilization, totals: UtilizationTotals, now: float) -> None:
        self._utilization = utilization
        self._start: tuple[float, UtilizationTotals] | None = now, totals
        self._stale_calls = 0  # Sampling starts once so many calls have finished.
        self._has_just_risen = False
        self._least_seconds = _SAMPLE_SECONDS

    def restart(self, *, risen: bool) -> None:
        """The limit has changed. The calls that began under the old one say nothing about the new."""
        self._start = None
        self._stale_calls = self._utilization.started
        self._has_just_risen = risen
        self.hurry()

    def hurry(self) -> None:
        """Make the next sample a short one."""
        self._least_seconds = _SAMPLE_SECONDS

    def sample(self, value: int, now: float, totals: UtilizationTotals) -> Sample | None:
        """The next sample, or None while it would cover too little time or too few calls."""
        if self._has_just_risen:  # The calls that a rise has added began together, so the first of them met no queue.
            self._has_just_risen = False
            self._stale_calls = self._utilization.started
        if self._start is None:
            if totals.finished >= min(self._stale_calls, self._utilization.started):
                self._start = now, totals
            return None
        seconds = now - self._start[0]
        span = totals.since(self._start[1])
        stages = max(1, round(span.active / seconds)) if seconds else 1
        running = stages * span.crowding / span.busy if span.busy > 0 else 0.0
        least_calls = max(_LEAST_CALLS if seconds < _LONG_SECONDS else _LEAST_SLOW_CALLS, running)
        if seconds < self._least_seconds or span.finished < least_calls or span.latency <= 0 or not running:
            return None
        self._start = now, totals
        self._least_seconds = _STEADY_SAMPLE_SECONDS
        return Sample(
            value=value,
            calls=span.finished,
            latency=span.latency / span.finished,
            stages=stages,
            running=running,
            failure_rate=min(1.0, span.failed / span.finished),
            in_use=span.share(span.saturated) > _IN_USE,
            pressed=span.short_of_calls > _PRESSED * seconds or span.share(span.busy) > _ALWAYS_BUSY * value,
        )


def mix(mean: float, newest: float) -> float:
    """The next value of a moving average."""
    return mean + _NEWEST_WEIGHT * (newest - mean)
