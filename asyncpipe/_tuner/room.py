"""Learns how much room a buffer needs for bursts and stragglers. The model knows only mean times, so it cannot."""

import math

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.metrics import UtilizationTotals
from asyncpipe._engine.stage_group import PARALLELISM, StageGroup
from asyncpipe._tuner.modelling import NEGLIGIBLE_WAIT
from asyncpipe._tuner.planner import MEMORY_IS_FULL, Target
from asyncpipe._tuner.totals import Counters

_SAMPLE_SECONDS = 0.04
_SMALLEST_BUFFER = 2
_ALWAYS_ALLOWED_BUFFER = 8
_MOST_BUFFERED_SECONDS = 1.0  # A buffer may grow to hold the output of so many seconds,
_STRAGGLER_LATENCIES = 16  # or so many times the calls at once, since a straggler can take that many latencies.
_STALLED = 0.5  # A map that lacks room for this share of the time, and gives nothing, stands behind a straggler.
_FULL_SHARE = 0.01  # A larger buffer gains at most the share of the time for which this one is full.
_STARVED_PENALTY = 3  # A buffer that is mostly empty has a slow producer, so it must be full for longer to count.
_GROWTH_BYTES_A_SECOND = 100e6  # Filling fresh memory slows the stages, which must not pass for a lack of room.
_FIRST_SHRINK_DELAY = 0.5  # Seconds without a wait before it shrinks. They grow whenever that proves too soon.
_SHRINK_DELAY_BACKOFF = 4
_SHRINK_DELAY_WHILE_WAITING = 8  # While the consumer waits for another stage, this buffer may soon be needed again.
_LONGEST_SHRINK_DELAY = 120.0


class BufferController:
    """Keeps the limit on one group's buffer at its target, or at the room that it has shown it needs if that is more.

    A buffer that is full at some times and empty at others needs twice the room. One whose reader has not waited for a
    while gives up half of what it never used. It never passes the target's `most`, and is stepped on the loop.
    """

    def __init__(self, limit: Limit, group: StageGroup, totals: UtilizationTotals, counters: Counters) -> None:
        self.limit = limit
        self.changed_at = counters.time
        self._group = group
        self._utilization = group.metrics.utilization()
        # An interleave has a buffer for each slot. A map has one, in which results wait behind its slowest call.
        self._buffers = group.parallel_inputs or 1
        self._map_calls = None if group.parallel_inputs else group.settings.limits.get(PARALLELISM)
        self._smallest = _SMALLEST_BUFFER if self._buffers == 1 else limit.value
        self._room = max(limit.value, self._smallest)
        self._calls = self._map_calls.value if self._map_calls else 0  # As of the last step.
        self._reason = "as much as it has calls" if self._map_calls else ""
        self._start = totals, counters, group.metrics.elements  # Of the sample.
        self._full_at = -math.inf
        self._needed_at = counters.time
        self._shrink_delay = _FIRST_SHRINK_DELAY
        self._has_shrunk = False

    def observe(self, counters: Counters, totals: UtilizationTotals, *, may_grow: bool) -> None:
        now = counters.time
        elements = self._group.metrics.elements
        span = totals.since(self._start[0])
        seconds, waited, *_ = counters.since(self._start[1])
        given = elements - self._start[2]
        # Behind a straggler nothing is given, and that is just when a map's buffer must grow.
        stalled = self._map_calls is not None and span.share(span.short_of_room) > _STALLED
        if seconds < _SAMPLE_SECONDS or (given < 2 and not stalled):
            return
        self._start = totals, counters, elements

        consumer_waits = waited > NEGLIGIBLE_WAIT * seconds
        starved_share = span.share(span.starved)
        if span.share(span.full) > _FULL_SHARE * (1 + _STARVED_PENALTY * starved_share):
            self._full_at = now
        if starved_share > NEGLIGIBLE_WAIT and consumer_waits:
            # A reader that takes bursts finds it empty only some time after it was full.
            if now - self._full_at < 2 * seconds + _SAMPLE_SECONDS and may_grow:
                self._grow(now, rate=given / max(span.open, seconds))
            self._restart_shrink_delay(now)
            if self._has_shrunk:
                self._has_shrunk = False
                self._shrink_delay = min(_SHRINK_DELAY_BACKOFF * self._shrink_delay, _LONGEST_SHRINK_DELAY)
        elif now - self._needed_at > self._shrink_delay * (_SHRINK_DELAY_WHILE_WAITING if consumer_waits else 1):
            self._shrink()
            self._restart_shrink_delay(now)

    def steer(self, target: Target) -> None:
        if self._map_calls is not None and (calls := self._map_calls.value) != self._calls:
            self._room = max(calls, self._smallest, min(self._room, round(self._room * calls / self._calls)))
            self._calls = calls
        room = self._room
        self.limit.most = int(min(target.most, self.limit.maximum))
        if room > target.most:
            self.limit.resize(self.limit.most)
            self.limit.reason = MEMORY_IS_FULL
        else:
            self.limit.resize(max(room, target.value))
            self.limit.reason = self._reason if room > target.value and self._reason else target.reason

    def _restart_shrink_delay(self, now: float) -> None:
        self._needed_at = now
        self._utilization.lowest_level = None

    def _grow(self, now: float, rate: float) -> None:
        size = max(self.limit.value, 1)
        usage = self._group.metrics.buffer_usage
        if usage is not None and (usage.budget_binds or usage.expected_size is None):
            return  # It was not its limit that bound.
        if (now - self.changed_at) * _GROWTH_BYTES_A_SECOND < size * self._group.sizer.element_bytes:
            return
        for_bursts = math.ceil(rate * _MOST_BUFFERED_SECONDS / self._buffers)
        for_stragglers = _STRAGGLER_LATENCIES * self._calls * self._group.metrics.call_size
        room = min(2 * size, max(for_bursts, for_stragglers, _ALWAYS_ALLOWED_BUFFER))
        if room > self._room:
            self._room = room
            self._reason = "grown, since it was full at times and empty at others"
            self.changed_at = now

    def _shrink(self) -> None:
        unused = self._utilization.lowest_level or 0
        room = max(self._smallest, self.limit.value - (unused + 1) // 2)
        if unused and room < self._room:
            self._room = room
            self._has_shrunk = True
        self._reason = "enough, since its reader does not wait"
