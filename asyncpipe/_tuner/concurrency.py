"""Finds how many calls a stage should make at once, by trying.

A stage can finish `calls / latency` calls a second. While more calls leave the latency alone, they are gain. Past the
*knee* something else is used up (a server, the cores, the GIL), and the latency grows in step with them. Comparing
latencies, rather than elements delivered, gives an answer that does not depend on the consumer or on other stages.

Where the calls keep the CPU busy, their latency wanders with the machine's speed. The cores in use do not, so there
they are the judge: a step is gain if it puts more of them to work.
"""

import math
from typing import NamedTuple

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.metrics import UtilizationTotals

MARGIN = 1.3  # kept above the knee, and above what the reader needs
FACTOR = 2.0  # of a step up
LEAP = 4.0  # of a step up after a perfect one, when calls are so slow that steps are dear
NUDGE = 1.3  # of a later probe, up or down
WORTH = 0.12  # the gain for which doubling is worth it
HARMLESS = 0.04  # the loss for which a step down is worth it
BUSY = 0.8  # cores in use, above which they judge a step
CROWD = 64  # calls at once
THRONG = 1024  # calls whose upkeep alone can fill the loop
SCATTER = 0.2  # of a latency that the CPU sets
SHIFT = 1.6  # the change in latency that means another workload
SPAN = 0.04  # seconds, at least, of a measurement while climbing
FINE_SPAN = 0.12  # and for a probe, whose effect is smaller
CALLS = 12  # at least, in a measurement
PRESSED = 0.01  # the share of the time for which the reader waits on busy calls, if more are needed
FIRST_REST, LAST_REST = 0.15, 20.0  # seconds between probes; it doubles while they find nothing
BUSY_REST = 1.0
_SLOW_CALL = 0.04
_FEW_FAILURES = 0.01
_KNEE = "more calls at once only take longer each"
_COMPUTING = "more calls at once find no more CPU to use"
_FAILING = "more calls at once make more of them fail"
_HEADROOM = 1.5  # above the model's proposal, which knows nothing of contention


class Level(NamedTuple):
    """A measurement at one setting."""

    value: int
    latency: float
    running: float  # calls under way, on average
    pressed: float
    failures: float  # as a share of the calls
    cores: float
    calls: int


class Guidance(NamedTuple):
    proposal: int | None = None  # the model's
    why: str = ""  # it proposes no more
    ceiling: int | None = None  # that a budget sets
    ceiling_why: str = ""
    hungry: bool = True  # the consumer waits
    cpu: float = 0.0  # a running total of seconds, where the calls run
    demand: float = 0.0  # results a second that the reader has lately taken
    floor: int = 0  # the cores that its calls keep busy: fewer calls would surely lose
    lean: bool = False  # fewer results wait than calls are under way
    hoarding: bool = False  # more results wait than the reader has shown that it can use


class ConcurrencyController:
    def __init__(
        self, limit: Limit, totals: UtilizationTotals, now: float, *, offset: int = 0, patience: float = 0.0
    ) -> None:
        """`offset` calls are made whatever the limit. New workers take `patience` seconds to come up to speed."""
        self.limit = limit
        self.level: Level | None = None  # the latest
        self.eager = True  # it is on its way somewhere, and should be shown measurements often
        self.shifted = False  # the workload has changed; for the caller to clear
        self.probes_down = True
        self._offset, self._patience = offset, patience
        self._value = limit.value
        self._start: UtilizationTotals | None = None  # of the measurement, once the last change has told
        self._cpu = 0.0
        self._summit = limit.value  # where the latest descent began
        self._since = self._changed_at = self._needed_at = now
        self._old_calls = totals.finished + bool(patience)
        self._risen = False  # since the last look
        self._before: Level | None = None  # where the step under trial came from
        self._usual: Level | None = None  # at this setting
        self._former: Level | None = None  # at the last setting where it rested
        self._factor = FACTOR
        self._perfect = True  # the last step gained all that it could, which says more than the model does
        self._linear = 0  # the largest setting that a step has shown to be below the knee
        self._rest, self._next_probe, self._probes = FIRST_REST, now, 0
        self._calm, self._shrunk = 0.25, False
        self._floor = limit.minimum  # of a probe

    def step(self, now: float, totals: UtilizationTotals, started: int, guidance: Guidance) -> None:
        """`started` counts the calls that have begun, as `totals.finished` counts those that have ended."""
        self._floor = max(self.limit.minimum, guidance.floor)
        if self._risen:
            # The added calls began together, and the first of them met no queue. Those that follow them do.
            self._risen, self._old_calls = False, started
        if self.limit.value != self._value:  # somebody else has moved it
            self._before = None
            self._move(self.limit.value, self.limit.reason, now, started)
        if guidance.ceiling is not None and self._value > guidance.ceiling:
            self._before = None
            return self._move(guidance.ceiling, guidance.ceiling_why, now, started)
        level = self._measure(now, totals, guidance.cpu)
        if level is None:
            if self._patience:
                self.eager = False  # there is nothing to be quick about where workers are slow to start
            return
        self.level, before, self._before = level, self._before, None
        if before is None:
            value, reason = self._at_rest(level, now, guidance)
        elif level.value > before.value:
            value, reason = self._judge_rise(before, level, now, guidance)
        else:
            value, reason = self._judge_fall(level, before, now)
        self._move(value, reason, now, started)
        due = self._usual is None or now + FINE_SPAN >= self._next_probe > now - 1
        # Where the calls compute, each look is taken from them.
        self.eager = self._before is not None or (due and (level.cores <= BUSY or self._factor >= FACTOR))

    def _measure(self, now: float, totals: UtilizationTotals, cpu: float) -> Level | None:
        if self._start is None:
            # Calls that began under the old setting say nothing about the new.
            if totals.finished >= self._old_calls and now >= self._changed_at + self._patience:
                self._start, self._since, self._cpu = totals, now, cpu
            return None
        span, seconds = totals.since(self._start), now - self._since
        running = span.share(span.busy)
        least = SPAN if self._factor >= FACTOR else FINE_SPAN
        calls = CALLS if seconds < 0.5 else 2
        if seconds < least or span.finished < max(calls, running / 2) or span.latency <= 0:
            return None
        cores = (cpu - self._cpu) / seconds
        self._start, self._since, self._cpu = totals, now, cpu
        latency = span.latency / span.finished
        pressed, failures = span.share(span.short_of_calls), min(1.0, span.failed / span.finished)
        return Level(self._value, latency, running, pressed, failures, cores, span.finished)

    def _move(self, value: int, reason: str, now: float, started: int) -> None:
        self.limit.resize(value)
        self.limit.reason = reason or self.limit.reason
        if self.limit.value == self._value:
            self._before = None
        else:
            self._risen = self.limit.value > self._value
            self._value, self._changed_at, self._old_calls = self.limit.value, now, started
            self._former = self._usual or self._former
            self._start = self._usual = None

    def _at_rest(self, level: Level, now: float, guidance: Guidance) -> tuple[int, str]:
        usual, value = self._usual, level.value
        self._usual = level if usual is None else _blend(usual, level)
        moved = usual is None
        usual = usual or self._former  # or a change that came during a probe would never be seen
        if usual is not None and _differ(usual, level):
            self._usual, self.shifted, self._perfect = level, True, True
            self._linear, self._rest, self._next_probe = 0, FIRST_REST, now
            self._factor = LEAP if level.latency > LEAP * usual.latency else FACTOR
            if not moved:
                return value, ""  # this measurement may straddle the change, so the next is the one to compare with
        assert self._usual is not None
        if level.pressed > PRESSED and guidance.hungry:
            self._needed_at = now
            if self._shrunk:
                self._calm, self._shrunk = min(2 * self._calm, LAST_REST), False
        elif not (level.failures and now >= self._next_probe):
            return self._enough(self._usual, now, guidance)
        if now < self._next_probe:
            return value, ""
        self._probes += 1
        failing = level.failures > _FEW_FAILURES
        turn = self._probes % (2 if level.cores > BUSY or failing else 4) == 0
        if self._factor < FACTOR and turn and (self.probes_down or failing) and value > self._floor:
            self._summit = value
            return self._lower(self._usual, FACTOR if failing else NUDGE), ""
        return self._raise(self._usual, now, guidance)

    def _enough(self, level: Level, now: float, guidance: Guidance) -> tuple[int, str]:
        # While the consumer waits for some other stage, this one may soon be needed again.
        calm = self._calm * (8 if guidance.hungry else 1)
        # While the reader lives off a full buffer, fewer calls are under way than it will need afterwards.
        needed = max(level.running, guidance.demand * level.latency)
        least, most = math.ceil(MARGIN * needed) + 1, math.ceil(2 * needed) + 1
        wanted = max(least, min(guidance.proposal or least, most))
        reason = "enough, since " + ("another stage is slower" if guidance.hungry else "the consumer does not wait")
        if now - self._needed_at < calm:
            return level.value, "" if guidance.hungry else reason
        if wanted * MARGIN > level.value:
            return level.value, reason
        self._shrunk, self._factor, self._next_probe = True, FACTOR, now
        return wanted, reason

    def _raise(self, level: Level, now: float, guidance: Guidance) -> tuple[int, str]:
        value = level.value
        if guidance.hoarding:
            return value, "enough for now, since its results are waiting behind a slow call"
        wanted = max(value + 1, round((value + self._offset) * self._factor) - self._offset)
        if guidance.proposal is not None and self._factor >= FACTOR and not self._perfect:
            # Where the model sees no gain, that is checked too, but gently.
            wanted = min(wanted, max(math.ceil(_HEADROOM * guidance.proposal), math.ceil(value * NUDGE)))
        most = min(self.limit.maximum, guidance.ceiling or wanted)
        if value >= most:
            self._pause(now, level)
            return value, guidance.ceiling_why if most == guidance.ceiling else "the most that is allowed"
        self._before = level
        return min(wanted, most), "" if self._factor < FACTOR else "rising, since more calls have helped so far"

    def _lower(self, level: Level, factor: float) -> int:
        self._before = level
        return min(level.value - 1, max(self._floor, round(level.value / factor)))

    def _gain(self, low: Level, high: Level) -> tuple[float, float]:
        """How many times as many calls `high` makes at once, and how many times as many succeed in a second."""
        ratio = (high.value + self._offset) / (low.value + self._offset)
        used = ratio
        if high.latency > (1 + SCATTER) * low.latency and low.running and not self._offset:
            # Short inner datasets never reach a high setting, and the calls that were not made gain nothing.
            used = min(ratio, max(1.0, high.running / low.running))
        return ratio, used * low.latency / high.latency * (1.001 - high.failures) / (1.001 - low.failures)

    def _judge_rise(self, low: Level, high: Level, now: float, guidance: Guidance) -> tuple[int, str]:
        ratio, gain = self._gain(low, high)
        self._perfect = gain > ratio**0.8
        if _fails_more(high, low):
            self._pause(now, high)
            return low.value, _FAILING
        computes = high.cores > BUSY
        worth = min(WORTH * max(1.0, math.log2(ratio)), (ratio - 1) / 2)
        if computes:
            # A crowd of calls uses up the last of a core on its own upkeep.
            more = 1 + worth / (2 if low.value > CROWD else 4)
            helped = gain > 1 + 2 * worth or (high.cores > more * low.cores and gain > 1 - SCATTER)
        else:
            helped = gain > 1 + worth
        if helped:
            self._linear = high.value if gain > ratio**0.6 else low.value
            if self._linear == low.value and ratio >= FACTOR and not computes:  # the knee lies within this step
                self._pause(now, high)
                return min(high.value, math.ceil(MARGIN * low.value * gain)), _KNEE
            self._rest, self._next_probe, self._needed_at = FIRST_REST, now, now
            leap = gain > ratio**0.9 and high.latency > _SLOW_CALL and ratio >= FACTOR and high.value < THRONG
            self._factor = LEAP if leap else FACTOR
            if high.pressed > PRESSED and guidance.hungry:
                return self._raise(high, now, guidance)
            if _has_no_margin(high, guidance):
                self._factor = NUDGE
                return self._raise(high, now, guidance)
            return high.value, "enough to keep up with its reader"
        reason = (guidance.why or _COMPUTING) if computes else _KNEE
        bold, known = self._factor >= FACTOR, self._linear
        self._pause(now, high)
        if bold and not known and self.probes_down:  # the knee may lie far below
            self._next_probe, self._probes = now, -1
            return low.value, reason
        self._linear = min(known, low.value - 1)
        if computes and low.value > CROWD and high.cores < (1 + HARMLESS / 4) * low.cores:
            return low.value, reason  # it was on the plateau already, so it needs no margin
        if known >= low.value or (bold and computes):
            return min(high.value, math.ceil(MARGIN * low.value * max(gain, 1.0))), reason
        return low.value, reason

    def _judge_fall(self, low: Level, high: Level, now: float) -> tuple[int, str]:
        ratio, gain = self._gain(low, high)
        if _fails_more(high, low):
            self._pause(now, low)
            return self._lower(low, FACTOR) if low.failures > _FEW_FAILURES else low.value, _FAILING
        computes = high.cores > BUSY
        if computes:
            harmless = gain < 1 - SCATTER or (gain < 1 + SCATTER and high.cores < (1 + HARMLESS / 4) * low.cores)
        else:
            harmless = gain < 1 + HARMLESS
        reason = _COMPUTING if computes else _KNEE
        if harmless and self.limit.minimum < low.value <= self._floor:
            self._pause(now, low)
            return low.value, reason
        if harmless and low.value > self.limit.minimum:
            self._rest = FIRST_REST
            # The first step only gave up the margin, so the knee is probably near.
            return self._lower(low, FACTOR if high.value < self._summit else NUDGE), reason
        self._pause(now, high)
        self._linear = max(self._linear, 1)
        # Whatever the lower setting lost, it lost by being that far below the knee.
        above_knee = math.ceil(MARGIN * low.value * min(max(gain, 1.0), ratio))
        value = min(self._summit, max(above_knee, high.value) if computes and not harmless else above_knee)
        return value, "" if value == self._summit else reason  # back where it was, for the reason that it had

    def _pause(self, now: float, level: Level) -> None:
        self._factor, self._next_probe = NUDGE, now + self._rest
        # A busy CPU hides a change in what the calls wait for, and probing it hurts nobody.
        self._rest = min(2 * self._rest, BUSY_REST if level.cores > BUSY else LAST_REST)


def _has_no_margin(level: Level, guidance: Guidance) -> bool:
    """It only just keeps up: every call is under way all the time, and yet few results wait."""
    return guidance.lean and level.running > 0.98 * level.value


def _blend(old: Level, new: Level) -> Level:
    """Recent measurements weigh most."""
    latency, running, pressed, failures, cores = (0.6 * a + 0.4 * b for a, b in zip(old[1:6], new[1:6], strict=True))
    return Level(new.value, latency, running, pressed, failures, cores, min(old.calls + new.calls, 4 * new.calls))


def _differ(usual: Level, level: Level) -> bool:
    scatter = 1 + 2 / math.sqrt(min(usual.calls, level.calls))
    ratio = max(level.value, 1) / max(usual.value, 1)  # past the knee, the setting itself explains that much
    least, most = min(ratio, 1.0) / (SHIFT * scatter), max(ratio, 1.0) * SHIFT * scatter
    return not least < level.latency / usual.latency < most


def _fails_more(high: Level, low: Level) -> bool:
    """By more than chance would explain."""
    pooled = (high.failures * high.calls + low.failures * low.calls) / (high.calls + low.calls)
    scatter = math.sqrt(pooled * (1 - pooled) * (1 / high.calls + 1 / low.calls))
    return high.failures - low.failures > max(0.005, 2 * scatter)
