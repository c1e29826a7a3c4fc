"""How a stage that works ahead spends its time. It goes by the loop's clock, and costs a few steps for each run."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from asyncpipe._engine.session import Session

STARVED = 1  # its reader waits for it
SATURATED = 2  # all the calls that it may make are under way
FULL = 4  # it has no room to read more


class Totals(NamedTuple):
    """Seconds, summed over the stages that share a gauge, and counts of calls."""

    open: float = 0.0
    starved: float = 0.0
    full: float = 0.0  # with calls to spare
    pressed: float = 0.0  # starved and saturated: more calls would have helped
    blocked: float = 0.0  # starved and full, with calls to spare: more room would have helped
    busy: float = 0.0  # calls under way, times seconds
    finished: int = 0
    failed: int = 0
    latency: float = 0.0  # of the finished calls

    def since(self, earlier: Totals) -> Totals:
        return Totals._make(now - then for now, then in zip(self, earlier, strict=True))

    def share(self, seconds: float) -> float:
        """`seconds` for each second that a stage was open."""
        return seconds / self.open if self.open > 0 else 0.0


class Utilization:
    """The sum over all the stages at one place of a pipeline."""

    def __init__(self) -> None:
        self.times = [0.0] * 8  # by state
        self.busy = self.latency = 0.0
        self.finished = self.failed = self.started = 0
        self.lowest: int | None = None  # the fewest elements left in a buffer, since the tuner last cleared this
        self.probes: set[Probe] = set()

    def totals(self, now: float) -> Totals:
        """Works on any thread."""
        times, busy = list(self.times), self.busy
        for probe in list(self.probes):
            seconds = max(0.0, now - probe.since)
            times[probe.state] += seconds
            busy += probe.running * seconds
        starved, full = sum(times[STARVED::2]), times[FULL] + times[FULL | STARVED]
        pressed = times[STARVED | SATURATED] + times[STARVED | SATURATED | FULL]
        blocked = times[STARVED | FULL]
        return Totals(sum(times), starved, full, pressed, blocked, busy, self.finished, self.failed, self.latency)

    def left(self, count: int) -> None:
        if self.lowest is None or count < self.lowest:
            self.lowest = count


class Probe:
    """One stage's state. Make it on the loop, when the stage starts to work ahead."""

    __slots__ = ("_clock", "_gauge", "_pulse", "_starts", "running", "since", "state")

    def __init__(self, gauge: Utilization, session: Session) -> None:
        self._gauge, self._clock, self._pulse = gauge, session.clock, session.pulse
        self._starts: deque[tuple[int, float]] = deque()
        self.state = self.running = 0
        self.since = self._clock()
        gauge.probes.add(self)
        session.tune()

    def set(self, flag: int, on: bool) -> None:
        if on != bool(self.state & flag):
            self._advance()
            self.state ^= flag
            self._pulse.set()

    def calls(self, finished: int, running: int, saturated: bool) -> None:
        """Calls have finished or begun, so that `running` are now under way.

        Ends are matched with starts first in, first out. That gives the true mean without timing each call, and
        with less scatter when a few calls straggle.
        """
        now, gauge, starts = self._advance(), self._gauge, self._starts
        ending = max(min(finished, self.running), self.running - running)
        begun = running - self.running + ending
        gauge.started += finished + running - self.running
        while ending:
            count, started = starts.popleft()
            if count > ending:
                starts.appendleft((count - ending, started))
                count = ending
            gauge.latency += count * (now - started)
            ending -= count
        if begun:
            starts.append((begun, now))
        self.running = running
        self.state = self.state | SATURATED if saturated else self.state & ~SATURATED
        if finished:
            gauge.finished += finished
            self._pulse.set()

    def close(self) -> None:
        if self in self._gauge.probes:
            self._advance()
            self._gauge.started -= self.running
            self._gauge.probes.discard(self)

    def _advance(self) -> float:
        now, gauge = self._clock(), self._gauge
        seconds, self.since = now - self.since, now
        gauge.times[self.state] += seconds
        gauge.busy += self.running * seconds
        return now
