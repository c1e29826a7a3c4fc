"""Sizes a buffer. One that is both full and empty at times would do more if it were larger."""

import math

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.metrics import Utilization, UtilizationTotals
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._tuner.load import CONTENT, SystemLoad

SPAN = 0.04  # seconds, at least, between two changes
HORIZON = 1.0  # seconds of output that a buffer may grow to hold
LATENCIES = 16  # or so many times the calls at once, if that is more: stragglers take that long
FIRST_CALM = 0.5  # seconds without a wait before it shrinks; it doubles whenever that proves too soon
_FULL = 0.01  # a larger buffer gains at most the share of the time for which this one is full
_SMALLEST = 2
_GROWTH = 100e6  # bytes a second; filling fresh memory takes from the stages, and must not pass for a lack of room


class Sizer:
    def __init__(self, limit: Limit, gauge: Utilization, now: float, *, calls: Limit | None, copies: int = 1) -> None:
        """A map's window holds its `calls` too. An interleave has `copies` of the buffer, one for each slot."""
        self.limit, self._gauge = limit, gauge
        self.eager = True
        self._calls, self._copies = calls, copies
        self._start, self._since, self._elements = gauge.totals(now), now, 0
        self._full_at, self._grown_at = -math.inf, now
        self._needed_at, self._calm, self._shrunk = now, FIRST_CALM, False
        self._least = min(limit.value, _SMALLEST) if copies == 1 else limit.value

    def follow(self, factor: float, reason: str) -> None:
        """Keep in proportion to the calls."""
        self.limit.resize(max(self._least, round(self.limit.value * factor)))
        self.limit.reason = self.limit.reason or reason

    def step(
        self, climate: SystemLoad, totals: UtilizationTotals, metrics: StageGroup, proposal: int | None, squeezed: bool
    ) -> None:
        now, span, limit, elements = climate.now, totals.since(self._start), self.limit, metrics.metrics.elements
        seconds, given = now - self._since, elements - self._elements
        # Behind a straggler nothing is given, and that is when a window must grow.
        if seconds < SPAN or (given < 2 and not (self._calls and span.share(span.short_of_room) > 0.5)):
            return
        self._start, self._since, self._elements, self.eager = totals, now, elements, False
        # A reader that takes bursts finds it empty some time after it was full.
        recently = now - self._full_at < 2 * seconds + SPAN
        if span.share(span.full) > _FULL * (1 + 3 * span.share(span.starved)):
            self._full_at, recently = now, True
        starved = span.share(span.starved) > CONTENT and climate.hungry
        if squeezed:
            limit.reason = "ram_budget has no room for more"
        elif starved and recently and (now - self._grown_at) * _GROWTH >= limit.value * metrics.sizer.element_bytes:
            self._grow(climate, given / max(span.open, seconds))
        if starved:
            self._needed_at, self._gauge.lowest_level = now, None
            if self._shrunk:
                self._calm, self._shrunk = min(4 * self._calm, 120.0), False
        # While the consumer waits for some other stage, a wait here would be dear, and stragglers come seldom.
        elif now - self._needed_at > self._calm * (8 if climate.hungry else 1):
            self._shrink(proposal)
            self._needed_at, self._gauge.lowest_level = now, None

    def _grow(self, climate: SystemLoad, rate: float) -> None:
        limit = self.limit
        most = math.ceil(max(rate * HORIZON / self._copies, LATENCIES * self._calls.value if self._calls else 0, 8))
        if climate.loop_is_full or climate.cores_are_full:
            limit.reason = "more would not help, since the CPU is in full use"
        elif limit.value < most:
            limit.resize(min(2 * limit.value, most))
            self._grown_at = climate.now
            limit.reason, self.eager = "grown, since it was full at times and empty at others", True

    def _shrink(self, proposal: int | None) -> None:
        """Give up half of what was never used."""
        limit, unused = self.limit, self._gauge.lowest_level or 0
        wanted = max(self._least, limit.value - (unused + 1) // 2)
        if proposal is not None and proposal < limit.value and unused < limit.value // 2:
            wanted = max(wanted, proposal)
        if wanted < limit.value:
            limit.resize(wanted)
            self._shrunk = True
        limit.reason = "enough, since its reader does not wait"
