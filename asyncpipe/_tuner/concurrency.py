"""Finds by trial how many calls a stage should make at once.

A stage finishes `calls / latency` calls a second. So while more calls leave the latency alone, they are a gain. Past
the *knee*, something else is used up (a server, the cores, the GIL), and the latency grows in step with the calls.
Comparing latencies, and not elements delivered, gives an answer that is independent of the consumer and other stages.

Where the calls keep the CPU busy, their latency wanders with the machine's speed. The cores in use do not wander, so
there a step counts as a gain if it puts more cores to work.
"""

import math
from typing import NamedTuple

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.metrics import UtilizationTotals

# The factors by which a trial changes the limit.
_NUDGE = 1.3  # For a probe, once the climb is over.
_DOUBLE = 2.0
_LEAP = 4.0  # After a step that gained all it could, if calls are so slow that each step takes long to measure.
_SLOW_CALL = 0.04  # Seconds.
_MARGIN = 1.3  # The limit is kept this many times above the knee, and above what the reader needs.
_PROPOSAL_HEADROOM = 1.5  # A step may pass the model's proposal by this factor, since the model ignores contention.

# How a trial is judged.
COMPUTING_CORES = 0.8  # With more cores in use, they judge a trial, and the latency does not.
_WORTHWHILE_GAIN = 0.12  # The least gain in throughput that justifies doubling the calls.
_HARMLESS_LOSS = 0.04  # The most throughput that a step down may cost.
_SAME_CORES = 0.01  # Two counts of cores in use that differ by a smaller share are equal.
_LATENCY_NOISE = 0.2  # The share by which a latency wanders if the CPU sets it.
_FEW_FAILURES = 0.01  # A share of the calls.
_LEAST_FAILURE_RISE = 0.005
# A step that multiplies the calls by `ratio` multiplies the throughput by `ratio ** efficiency`.
_BELOW_KNEE_EFFICIENCY = 0.6
_LINEAR_EFFICIENCY = 0.8
_LEAP_EFFICIENCY = 0.9
_MANY_CALLS = 64  # From here on, the upkeep of the calls takes a noticeable part of a core.
LOOP_FILLING_CALLS = 1024  # From here on, their upkeep alone can fill the event loop.

# What a measurement must cover, and how it is read.
_CLIMB_SECONDS = 0.04
_PROBE_SECONDS = 0.12  # A probe's effect is smaller, so it takes longer to show.
_LEAST_CALLS = 12
_LONG_SECONDS = 0.5  # After so long, `_LEAST_SLOW_CALLS` must do.
_LEAST_SLOW_CALLS = 2
_NEWEST_WEIGHT = 0.4  # In the running mean of the measurements at one setting.
_MEAN_DEPTH = 4  # That mean counts as at most so many measurements.
_WORKLOAD_CHANGE = 1.6  # A latency that changes by this factor, beyond its noise, means another workload.
_SHORT_OF_CALLS = 0.01  # A reader that waits on busy calls for a greater share of the time needs more of them.
_ALWAYS_BUSY = 0.98  # The share of the limit that is under way on average, if no call is ever to spare.

# The seconds between two probes. They double while probes find nothing.
_FIRST_REST = 0.15
_LONGEST_REST = 20.0
_LONGEST_COMPUTING_REST = 1.0  # A busy CPU hides a change in what the calls wait for, and probing it hurts no server.
_OVERDUE_SECONDS = 1.0  # A probe that has not been made so long after it was due is not needed.
_PROBES_FOR_ONE_DOWN = 4
_PROBES_FOR_ONE_DOWN_IF_COSTLY = 2  # Where needless calls waste CPU, or fail.

# The seconds for which the reader must lack no calls before the limit shrinks. They double whenever that was too soon.
_FIRST_SHRINK_DELAY = 0.25
# While the consumer waits for some other stage, this one may soon be needed again, so it waits so many times as long.
SHRINK_DELAY_WHILE_WAITING = 8

_AT_KNEE = "more calls at once only take longer each"
_NO_MORE_CPU = "more calls at once find no more CPU to use"
_MORE_FAILURES = "more calls at once make more of them fail"


class Decision(NamedTuple):
    """An immutable value for a limit, and the reason that `explain()` shows. An empty reason keeps the old one."""

    value: int
    reason: str = ""


class Guidance(NamedTuple):
    """All that a controller is told of the rest of the pipeline at one step. It is immutable."""

    consumer_waiting: bool
    ceiling: Decision | None  # The most calls that the budgets allow.
    model_reason: str  # The resource that kept the model from proposing more, if any.
    proposal: int | None = None  # The model's.
    floor: int = 0  # The cores that the calls keep busy. Fewer calls than that would surely be slower.
    cpu_time: float = 0.0  # A running total of seconds, for the threads or processes where the calls run.
    demand: float = 0.0  # The results that the reader has lately taken in a second.
    buffer_low: bool = False  # Fewer results wait than calls may be under way.
    buffer_high: bool = False  # More results wait than the reader has shown that it can use.


class Measurement(NamedTuple):
    """An immutable account of the calls over a span of time in which the limit stood at `value`."""

    value: int
    calls: int  # How many finished.
    latency: float
    running: float  # The calls under way, on average.
    short_of_calls: float  # The share of the time for which the reader waited while all calls were busy.
    failure_rate: float
    cores: float

    @property
    def computes(self) -> bool:
        return self.cores > COMPUTING_CORES


class _Sampler:
    """Cuts a stage's running totals into `Measurement`s, none of which spans a change of the limit.

    It is used on the loop.
    """

    def __init__(self, totals: UtilizationTotals, now: float, warm_up: float) -> None:
        self._warm_up = warm_up
        self._changed_at = now
        # Measuring starts once so many calls have finished. Workers that start slowly must first give one result.
        self._stale_calls = totals.finished + 1 if warm_up else totals.finished
        self._has_just_risen = False
        self._start: UtilizationTotals | None = None
        self._start_time = now
        self._start_cpu_time = 0.0

    def restart(self, now: float, started: int, *, risen: bool) -> None:
        """The limit has changed. The `started` calls began under the old one, and say nothing about the new."""
        self._changed_at = now
        self._stale_calls = started
        self._has_just_risen = risen
        self._start = None

    def skip_first_wave(self, started: int) -> None:
        """The calls that a rise has added began together, so the first of them met no queue and are too quick."""
        if self._has_just_risen:
            self._has_just_risen = False
            self._stale_calls = started

    def measure(
        self, value: int, now: float, totals: UtilizationTotals, cpu_time: float, least_seconds: float
    ) -> Measurement | None:
        """The next measurement, or None while it would cover too little time or too few calls."""
        if self._start is None:
            if totals.finished >= self._stale_calls and now >= self._changed_at + self._warm_up:
                self._begin(now, totals, cpu_time)
            return None
        span = totals.since(self._start)
        seconds = now - self._start_time
        running = span.share(span.busy)
        least_calls = _LEAST_CALLS if seconds < _LONG_SECONDS else _LEAST_SLOW_CALLS
        if seconds < least_seconds or span.finished < max(least_calls, running / 2) or span.latency <= 0:
            return None
        cores = (cpu_time - self._start_cpu_time) / seconds
        self._begin(now, totals, cpu_time)
        return Measurement(
            value=value,
            calls=span.finished,
            latency=span.latency / span.finished,
            running=running,
            short_of_calls=span.share(span.short_of_calls),
            failure_rate=min(1.0, span.failed / span.finished),
            cores=cores,
        )

    def _begin(self, now: float, totals: UtilizationTotals, cpu_time: float) -> None:
        self._start = totals
        self._start_time = now
        self._start_cpu_time = cpu_time


class ConcurrencyController:
    """Moves one limit on calls by *trials*: it changes the limit, measures, and keeps or undoes the change.

    First it *climbs*, doubling the limit for as long as that helps. Then it *rests* a little above the knee, and now
    and then *probes* with a small trial up or down. A change of workload starts a new climb. While the reader lacks no
    calls there are no trials, and the limit shrinks to what the reader needs.

    No step leaves the limit above the ceiling that it was given. It is stepped on the pipeline's loop.
    """

    def __init__(
        self,
        limit: Limit,
        totals: UtilizationTotals,
        now: float,
        *,
        probes_down: bool,
        extra_calls: int = 0,
        warm_up: float = 0.0,
    ) -> None:
        """`extra_calls` are made whatever the limit is. New workers take `warm_up` seconds to come up to speed.

        Without `probes_down`, it tries a lower limit only when calls fail.
        """
        self.limit = limit
        self.latest: Measurement | None = None
        self.eager = True  # Whether a trial is under way or due, so that the next step should come soon.
        self._probes_down = probes_down
        self._extra_calls = extra_calls
        self._warm_up = warm_up
        self._sampler = _Sampler(totals, now, warm_up)
        self._value = limit.value  # As this controller left it.
        self._floor = limit.minimum  # No probe goes lower.

        # What has been measured.
        self._baseline: Measurement | None = None  # From before the trial, while one is under way.
        self._mean: Measurement | None = None  # At the present value, outside trials.
        self._former_mean: Measurement | None = None  # At the last value that had one.
        self._workload_changed = False
        self._below_knee = 0  # The largest value that a trial has shown to be below the knee, or 0 if none has.
        self._scales_linearly = True  # Whether the last rise gained nearly all it could. If so, the model is ignored.

        # The next trial.
        self._factor = _DOUBLE
        self._next_trial = now
        self._rest = _FIRST_REST
        self._trials = 0  # A multiple of `_PROBES_FOR_ONE_DOWN` makes a probe go down.
        self._descent_start = limit.value

        # Shrinking to what the reader needs.
        self._needed_at = now
        self._shrink_delay = _FIRST_SHRINK_DELAY
        self._has_shrunk = False

    def take_workload_change(self) -> bool:
        """Whether the workload has changed since this was last asked."""
        changed = self._workload_changed
        self._workload_changed = False
        return changed

    def step(self, now: float, totals: UtilizationTotals, started: int, guidance: Guidance) -> None:
        """Take one decision, if enough has been measured. `started` counts the calls that have begun."""
        self._floor = max(self.limit.minimum, guidance.floor)
        self._sampler.skip_first_wave(started)
        if self.limit.value != self._value:  # Something else has moved it, which spoils a trial.
            self._baseline = None
            self._apply(Decision(self.limit.value), now, started)
        if guidance.ceiling is not None and self._value > guidance.ceiling.value:
            self._baseline = None
            self._apply(guidance.ceiling, now, started)
            return
        least_seconds = _CLIMB_SECONDS if self._climbing else _PROBE_SECONDS
        latest = self._sampler.measure(self._value, now, totals, guidance.cpu_time, least_seconds)
        if latest is None:
            if self._warm_up:  # Where workers are slow to start, quick steps gain nothing.
                self.eager = False
            return
        self.latest = latest
        self._apply(self._decide(latest, now, guidance), now, started)
        trial_is_near = self._mean is None or now - _OVERDUE_SECONDS < self._next_trial <= now + _PROBE_SECONDS
        # Steps use CPU that computing calls need, so those are not watched closely for a mere probe.
        self.eager = self._baseline is not None or (trial_is_near and (self._climbing or not latest.computes))

    @property
    def _climbing(self) -> bool:
        return self._factor >= _DOUBLE

    def _decide(self, latest: Measurement, now: float, guidance: Guidance) -> Decision:
        baseline = self._baseline
        self._baseline = None
        if baseline is None:
            return self._decide_at_rest(latest, now, guidance)
        if latest.value > baseline.value:
            return self._judge_rise(baseline, latest, now, guidance)
        return self._judge_fall(latest, baseline, now)

    def _apply(self, decision: Decision, now: float, started: int) -> None:
        self.limit.resize(decision.value)
        if decision.reason:
            self.limit.reason = decision.reason
        if self.limit.value == self._value:  # Nothing has changed, so there is no trial to judge.
            self._baseline = None
            return
        self._sampler.restart(now, started, risen=self.limit.value > self._value)
        self._value = self.limit.value
        self._former_mean = self._mean or self._former_mean
        self._mean = None

    # Between trials.

    def _decide_at_rest(self, latest: Measurement, now: float, guidance: Guidance) -> Decision:
        old_mean = self._mean
        usual = old_mean or self._former_mean  # Without the former, a change during a trial would never be noticed.
        mean = latest if old_mean is None else _blend(old_mean, latest)
        self._mean = mean
        if usual is not None and _is_other_workload(usual, latest):
            self._start_new_climb(usual, latest, now)
            if old_mean is not None:  # This measurement may straddle the change, so the next one is the baseline.
                return Decision(latest.value)
            mean = latest
        if _needs_more_calls(latest, guidance):
            self._needed_at = now
            if self._has_shrunk:
                self._has_shrunk = False
                self._shrink_delay = min(2 * self._shrink_delay, _LONGEST_REST)
        elif not latest.failure_rate or now < self._next_trial:  # Failures call for a trial even if nobody waits.
            return self._fit_to_demand(mean, now, guidance)
        if now < self._next_trial:
            return Decision(latest.value)
        return self._start_trial(latest, mean, now, guidance)

    def _start_new_climb(self, usual: Measurement, latest: Measurement, now: float) -> None:
        self._workload_changed = True
        self._mean = latest
        self._below_knee = 0
        self._scales_linearly = True
        self._factor = _LEAP if latest.latency > _LEAP * usual.latency else _DOUBLE
        self._next_trial = now
        self._rest = _FIRST_REST

    def _fit_to_demand(self, mean: Measurement, now: float, guidance: Guidance) -> Decision:
        """The reader lacks no calls. Once that has lasted, shrink to what it needs, if that is clearly less."""
        if guidance.consumer_waiting:
            reason = "enough, since another stage is slower"
            if now - self._needed_at < SHRINK_DELAY_WHILE_WAITING * self._shrink_delay:
                return Decision(mean.value)
        else:
            reason = "enough, since the consumer does not wait"
            if now - self._needed_at < self._shrink_delay:
                return Decision(mean.value, reason)
        # While the reader lives off a full buffer, fewer calls are under way than it will need afterwards.
        needed = max(mean.running, guidance.demand * mean.latency)
        least = math.ceil(_MARGIN * needed) + 1
        most = math.ceil(2 * needed) + 1
        wanted = max(least, min(guidance.proposal or least, most))
        if wanted * _MARGIN > mean.value:
            return Decision(mean.value, reason)
        self._has_shrunk = True
        self._factor = _DOUBLE  # If that proves too few, climb back at once.
        self._next_trial = now
        return Decision(wanted, reason)

    # Starting a trial.

    def _start_trial(self, latest: Measurement, mean: Measurement, now: float, guidance: Guidance) -> Decision:
        self._trials += 1
        failing = latest.failure_rate > _FEW_FAILURES
        period = _PROBES_FOR_ONE_DOWN_IF_COSTLY if latest.computes or failing else _PROBES_FOR_ONE_DOWN
        may_go_down = (self._probes_down or failing) and not self._climbing and latest.value > self._floor
        if may_go_down and self._trials % period == 0:
            self._descent_start = latest.value
            return self._try_fewer(mean, _DOUBLE if failing else _NUDGE)
        return self._try_more(mean, now, guidance)

    def _try_more(self, baseline: Measurement, now: float, guidance: Guidance) -> Decision:
        value = baseline.value
        if guidance.buffer_high:
            return Decision(value, "enough for now, since its results are waiting behind a slow call")
        most = Decision(self.limit.maximum, "the most that is allowed")
        if guidance.ceiling is not None and guidance.ceiling.value <= most.value:
            most = guidance.ceiling
        if value >= most.value:
            self._begin_rest(now, baseline)
            return Decision(value, most.reason)
        wanted = max(value + 1, round((value + self._extra_calls) * self._factor) - self._extra_calls)
        if guidance.proposal is not None and self._climbing and not self._scales_linearly:
            # Where the model sees no gain, that is put to the test too, but with a small step.
            wanted = min(wanted, max(math.ceil(_PROPOSAL_HEADROOM * guidance.proposal), math.ceil(value * _NUDGE)))
        self._baseline = baseline
        reason = "rising, since more calls have helped so far" if self._climbing else ""
        return Decision(min(wanted, most.value), reason)

    def _try_fewer(self, baseline: Measurement, factor: float, reason: str = "") -> Decision:
        self._baseline = baseline
        wanted = max(self._floor, round(baseline.value / factor))
        return Decision(min(wanted, baseline.value - 1), reason)

    def _begin_rest(self, now: float, measurement: Measurement) -> None:
        """End the climb or the probe, and put the next probe off for longer than the last."""
        self._factor = _NUDGE
        self._next_trial = now + self._rest
        self._rest = min(2 * self._rest, _LONGEST_COMPUTING_REST if measurement.computes else _LONGEST_REST)

    # Judging a trial. `low` was measured at the lower of its two values, and `high` at the higher.

    def _compare(self, low: Measurement, high: Measurement) -> tuple[float, float]:
        """How many times as many calls `high` may make at once, and how many times as many succeed in a second."""
        ratio = (high.value + self._extra_calls) / (low.value + self._extra_calls)
        used_ratio = ratio
        if high.latency > (1 + _LATENCY_NOISE) * low.latency and low.running and not self._extra_calls:
            # Short inner datasets never reach a high limit, and the calls that were not made gain nothing.
            used_ratio = min(ratio, max(1.0, high.running / low.running))
        return ratio, used_ratio * low.latency / high.latency * _success_rate(high) / _success_rate(low)

    def _judge_rise(self, low: Measurement, high: Measurement, now: float, guidance: Guidance) -> Decision:
        ratio, gain = self._compare(low, high)
        self._scales_linearly = gain > ratio**_LINEAR_EFFICIENCY
        if _fails_more(low, high):
            self._begin_rest(now, high)
            return Decision(low.value, _MORE_FAILURES)
        if not _rise_helped(low, high, ratio, gain):
            return self._undo_rise(low, high, gain, now, guidance)

        still_below_knee = gain > ratio**_BELOW_KNEE_EFFICIENCY
        self._below_knee = high.value if still_below_knee else low.value
        if not still_below_knee and ratio >= _DOUBLE and not high.computes:  # The knee lies within this step.
            self._begin_rest(now, high)
            return Decision(min(high.value, _above_knee(low, gain)), _AT_KNEE)

        self._rest = _FIRST_REST
        self._next_trial = now
        self._needed_at = now
        steps_are_slow = high.latency > _SLOW_CALL and high.value < LOOP_FILLING_CALLS
        leaps = steps_are_slow and ratio >= _DOUBLE and gain > ratio**_LEAP_EFFICIENCY
        self._factor = _LEAP if leaps else _DOUBLE
        if _needs_more_calls(high, guidance):
            return self._try_more(high, now, guidance)
        if guidance.buffer_low and high.running > _ALWAYS_BUSY * high.value:  # It only just keeps up.
            self._factor = _NUDGE
            return self._try_more(high, now, guidance)
        return Decision(high.value, "enough to keep up with its reader")

    def _undo_rise(self, low: Measurement, high: Measurement, gain: float, now: float, guidance: Guidance) -> Decision:
        """Go back to `low`, and add a margin if the knee is known to be close to it."""
        reason = (guidance.model_reason or _NO_MORE_CPU) if high.computes else _AT_KNEE
        was_climbing = self._climbing
        below_knee = self._below_knee
        self._begin_rest(now, high)
        if was_climbing and not below_knee and self._probes_down:
            # No rise has ever helped, so the knee may lie far below. The next trial comes at once, and goes down.
            self._next_trial = now
            self._trials = _PROBES_FOR_ONE_DOWN - 1
            return Decision(low.value, reason)
        self._below_knee = min(below_knee, low.value - 1)
        if high.computes and low.value > _MANY_CALLS and _uses_no_more_cores(low, high):
            return Decision(low.value, reason)  # `low` was past the knee already, so it needs no margin.
        if below_knee >= low.value or (was_climbing and high.computes):
            return Decision(min(high.value, _above_knee(low, max(gain, 1.0))), reason)
        return Decision(low.value, reason)

    def _judge_fall(self, low: Measurement, high: Measurement, now: float) -> Decision:
        ratio, gain = self._compare(low, high)
        if _fails_more(low, high):
            self._begin_rest(now, low)
            if low.failure_rate > _FEW_FAILURES:
                return self._try_fewer(low, _DOUBLE, _MORE_FAILURES)
            return Decision(low.value, _MORE_FAILURES)

        reason = _NO_MORE_CPU if high.computes else _AT_KNEE
        harmless = _fall_was_harmless(low, high, gain)
        if harmless and low.value > self.limit.minimum:
            if low.value <= self._floor:
                self._begin_rest(now, low)
                return Decision(low.value, reason)
            self._rest = _FIRST_REST
            # The first step down has only given up the margin, so the knee is probably near and the second is small.
            was_first_step = high.value >= self._descent_start
            return self._try_fewer(low, _NUDGE if was_first_step else _DOUBLE, reason)

        self._begin_rest(now, high)
        self._below_knee = max(self._below_knee, 1)
        value = _above_knee(low, min(max(gain, 1.0), ratio))
        if high.computes and not harmless:  # The gain is too noisy there to say where between the two the knee is.
            value = max(value, high.value)
        if value >= self._descent_start:
            return Decision(self._descent_start)  # It is back where it was, for the reason that it had.
        return Decision(value, reason)


def _needs_more_calls(measurement: Measurement, guidance: Guidance) -> bool:
    return measurement.short_of_calls > _SHORT_OF_CALLS and guidance.consumer_waiting


def _above_knee(low: Measurement, gain: float) -> int:
    """The knee and a margin. Up to the knee, throughput is in proportion to the calls, so it lies at `low * gain`."""
    return math.ceil(_MARGIN * low.value * gain)


def _rise_helped(low: Measurement, high: Measurement, ratio: float, gain: float) -> bool:
    # A small step cannot gain as much as a doubling must, so it need only gain half of what it could.
    worthwhile = min(_WORTHWHILE_GAIN * max(1.0, math.log2(ratio)), (ratio - 1) / 2)
    if not high.computes:
        return gain > 1 + worthwhile
    if gain > 1 + 2 * worthwhile:  # That is more than noise explains.
        return True
    # Many calls put a part of a core to work on their own upkeep, so they must show a greater rise in the cores.
    more_cores = 1 + worthwhile / (2 if low.value > _MANY_CALLS else 4)
    return high.cores > more_cores * low.cores and gain > 1 - _LATENCY_NOISE


def _fall_was_harmless(low: Measurement, high: Measurement, gain: float) -> bool:
    if not high.computes:
        return gain < 1 + _HARMLESS_LOSS
    return gain < 1 - _LATENCY_NOISE or (gain < 1 + _LATENCY_NOISE and _uses_no_more_cores(low, high))


def _uses_no_more_cores(low: Measurement, high: Measurement) -> bool:
    return high.cores < (1 + _SAME_CORES) * low.cores


def _success_rate(measurement: Measurement) -> float:
    """It is never quite 0, so that it can be divided by."""
    return 1.001 - measurement.failure_rate


def _fails_more(low: Measurement, high: Measurement) -> bool:
    """Whether `high` has the higher failure rate, by more than two standard errors."""
    pooled = (high.failure_rate * high.calls + low.failure_rate * low.calls) / (high.calls + low.calls)
    standard_error = math.sqrt(pooled * (1 - pooled) * (1 / high.calls + 1 / low.calls))
    return high.failure_rate - low.failure_rate > max(_LEAST_FAILURE_RISE, 2 * standard_error)


def _is_other_workload(usual: Measurement, latest: Measurement) -> bool:
    """Whether the latency has changed by more than noise and a change of the limit can explain."""
    noise = 1 + 2 / math.sqrt(min(usual.calls, latest.calls))
    ratio = max(latest.value, 1) / max(usual.value, 1)  # Past the knee, the latency is in proportion to the limit.
    least = min(ratio, 1.0) / (_WORKLOAD_CHANGE * noise)
    most = max(ratio, 1.0) * _WORKLOAD_CHANGE * noise
    return not least < latest.latency / usual.latency < most


def _blend(mean: Measurement, newest: Measurement) -> Measurement:
    def mix(old: float, new: float) -> float:
        return (1 - _NEWEST_WEIGHT) * old + _NEWEST_WEIGHT * new

    return Measurement(
        value=newest.value,
        calls=min(mean.calls + newest.calls, _MEAN_DEPTH * newest.calls),
        latency=mix(mean.latency, newest.latency),
        running=mix(mean.running, newest.running),
        short_of_calls=mix(mean.short_of_calls, newest.short_of_calls),
        failure_rate=mix(mean.failure_rate, newest.failure_rate),
        cores=mix(mean.cores, newest.cores),
    )
