"""Tells the failures that come from too many calls at once from those that would happen anyway."""

from __future__ import annotations

import math
from typing import NamedTuple

from asyncpipe._tuner.samples import LONGEST_REST, Sample

MOSTLY_FAILING = 0.5  # A share of the calls, as are the next two.
_ALL_FAILING = 0.9
_LEAST_RISE = 0.005

# When two rates differ.
_LEAST_EVIDENCE = 7  # Chance gives this once in 10,000 times. Rates are compared again and again.
_LEAST_FAILURES = 3
_EXPECTED_FAILURES = 20  # A cut is judged useless once so many would have come at the old rate,
_LONG_CUT = 2.0  # or after so many seconds.
_HELPFUL = 0.75  # It is not if the rate has fallen to this share, even though that may be chance.
_USUAL_CALLS = 2000  # The usual rate is that of the last so many calls,
_RECENT_CALLS = 500  # and the present one of so many.

# How long failures may last at a harmless value before they count, in samples in which all calls fail.
_MOST_PATIENCE = 4.0
_PATIENCE_EARNED = 0.4  # By each usual sample.
_LEAST_PATIENCE_SPENT = 0.2  # By each other one.
_WORN_PATIENCE = 3.0  # With less, bursts come so often that one may meet any rise by chance.
_FIRST_RELAPSES = 2  # Once they have brought so many cuts, bursts are taken for normal. It doubles if they were not.
_LONGEST_NORMAL_BURST = 10  # In samples in which nearly all calls fail.
_NO_MORE_BURSTS = 0.02  # Those cuts are forgotten once so small a share of all the latest calls has failed.

_DEEP_CUT = 8  # Where most calls fail, half as many may be just as bad.
_GROWTH = 1.25
_GROWTH_PAST_HARM = 2  # Above the value that was last cut.
_GROWTH_ON_RETURN = 4  # Up to the value that was harmless before that.
_FIRST_REST = 0.3  # The seconds until a ceiling is raised. They double whenever that brings failures back.
_REST_AFTER_OUTAGE = 8  # If a rise led to an outage, the rest is at least so many times as long as that was.
_FIRST_TURN = 0.5  # The seconds for which an outage has a single call. Each later turn is as long as all before it.


class _Count(NamedTuple):
    """An immutable count of calls, and of those among them that failed."""

    calls: float = 0.0
    failed: float = 0.0

    @property
    def rate(self) -> float:
        return self.failed / self.calls

    def plus(self, other: _Count, most_calls: int) -> _Count:
        """The sum, in which this count weighs no more than `most_calls`."""
        kept = min(1.0, most_calls / max(self.calls, 1))
        return _Count(kept * self.calls + other.calls, kept * self.failed + other.failed)

    def fails_more_than(self, other: _Count) -> bool:
        """By a likelihood-ratio test, which holds for a few failures too, unlike one by standard errors."""
        if self.rate - other.rate <= _LEAST_RISE or self.failed < _LEAST_FAILURES:
            return False
        pooled = _Count(self.calls + other.calls, self.failed + other.failed)
        return self._log_likelihood() + other._log_likelihood() - pooled._log_likelihood() > _LEAST_EVIDENCE

    def _log_likelihood(self) -> float:
        return sum(part * math.log(part / self.calls) for part in (self.failed, self.calls - self.failed) if part > 0)


_TOLERATED_WITHOUT_CUT = _Count(calls=1000, failed=50)


class _Cut(NamedTuple):
    """An immutable record of how things stood before a cut that has yet to be judged."""

    before: _Count
    time: float
    telling_value: int  # A cut to more than this is too slight to show that the calls are not to blame.


class _Outage(NamedTuple):
    """An immutable record of a time in which nearly all calls fail, even after a cut."""

    calls: _Count
    began: float
    turn_ends: float


class _Bursts:
    """Decides which unusual failures to sit out, since they may end by themselves. It is used on the loop.

    A single burst may last as long as a patience, which usual samples earn. Longer ones bring cuts. If they come back
    all the same, they are normal for this work, until one does not end or half as many of the calls succeed.
    """

    def __init__(self) -> None:
        self.are_known = False  # Whether one has lately come at a harmless value.
        self._patience = 0.0
        self._latest = _Count()
        self._failing_samples = 0  # The latest ones in a row in which nearly all calls failed.
        self._relapses = 0
        self._least_relapses = _FIRST_RELAPSES
        self._highest_normal_rate = 0.0

    @property
    def are_normal(self) -> bool:
        return self._relapses >= self._least_relapses

    def note_calls(self, count: _Count) -> None:
        """Called with every sample."""
        self._latest = self._latest.plus(count, _USUAL_CALLS)
        self._failing_samples = self._failing_samples + 1 if count.rate >= _ALL_FAILING else 0
        is_worse = self._latest.rate > self._highest_normal_rate or self._failing_samples > _LONGEST_NORMAL_BURST
        if self._latest.rate < _NO_MORE_BURSTS:
            self.are_known = False
            self._relapses = 0
        elif self.are_normal and is_worse:
            self.are_known = False
            self._relapses = 0
            self._least_relapses *= 2

    def note_relapse(self) -> None:
        """What may have been a burst has brought a cut."""
        self._relapses += 1
        self._highest_normal_rate = min((1 + self._latest.rate) / 2, _ALL_FAILING)

    def earn_patience(self) -> None:
        self._patience = min(self._patience + _PATIENCE_EARNED, _MOST_PATIENCE)

    def sit_out(self, count: _Count, *, was_harmless: bool) -> bool:
        """Whether to sit out an unusual sample, whose value may have been harmless so far. If not, a cut follows."""
        self.are_known |= was_harmless
        cost = max(count.rate, _LEAST_PATIENCE_SPENT)
        if was_harmless and cost <= self._patience:
            self._patience -= cost
            return True
        if self.are_known and self._patience < _WORN_PATIENCE:
            self.note_relapse()
        return False


class FailureCeiling:
    """Finds the calls at once beyond which more of them fail, and tries more now and then. It is used on the loop.

    When more calls fail than usual, it cuts the calls. If that does not help, the failures become the usual ones and
    the cut is taken back. Three kinds of failures would mislead that experiment:

    - A burst, such as a run of bad rows, ends by itself, so any cut seems to help. So at a value that has been
      harmless, failures at first only hold the calls where they are.
    - Failures that grow slowly with the calls would become the usual ones. So only a cut that does not help can
      make many failures usual, and samples of more calls than were cut do not add to them.
    - In an outage no cut shows anything. The server may refuse all calls until it has had fewer for a while. Or the
      rows may be bad, and take many calls to get through. So a single call and the last harmless value take turns.
    """

    def __init__(self) -> None:
        self._ceiling = math.inf
        self._held_at = math.inf  # The value of the last sample, if that may be part of a burst.
        self._usual = _Count()
        self._usual_up_to = math.inf  # The value whose cut did not help, if `_usual` comes from such a one.
        self._recent = _Count()
        self._recent_value = 0  # The value of the limit at which those were made.
        self._harmless = 0  # The highest value at which no more calls failed than usual.
        self._on_trial = 0  # The value of the last sample, if that was as usual. One alone may be so by chance.
        self._once_harmless = 0  # What `_harmless` was until the last cut.
        self._harmful = 0  # The value that was last cut.
        self._bursts = _Bursts()
        self._cut: _Cut | None = None
        self._outage: _Outage | None = None
        self._next_rise = math.inf
        self._rest = _FIRST_REST

    @property
    def value(self) -> float:
        return min(self._ceiling, self._held_at)

    def learn(self, sample: Sample, now: float) -> None:
        count = _Count(sample.calls, sample.calls * sample.failure_rate)
        self._bursts.note_calls(count)
        self._held_at = math.inf
        on_trial, self._on_trial = self._on_trial, 0
        if sample.value > on_trial:  # It was left behind before a second sample could speak for it.
            self._harmless = max(self._harmless, on_trial)
        if self._bursts.are_normal:
            self._lift()
            if count.rate >= _ALL_FAILING:
                self._held_at = max(sample.value, self._once_harmless)
        elif self._outage is not None:
            self._follow_outage(self._outage, count, now)
        elif self._cut is not None:
            self._add_to_recent(sample, count)
            self._judge(self._cut, now)
        elif self._is_unusual(count, sample.value):
            if self._bursts.sit_out(count, was_harmless=sample.value <= self._harmless):
                self._held_at = sample.value
            else:
                self._make_cut(sample, count, now)
        elif self._is_unusual(self._add_to_recent(sample, count), sample.value):
            self._make_cut(sample, self._recent, now)
        else:
            self._update_usual(sample, count)
            self._bursts.earn_patience()
            self._harmless = max(self._harmless, min(on_trial, sample.value))
            self._on_trial = sample.value
            self._allow_more(sample, now)

    def _is_unusual(self, count: _Count, value: int) -> bool:
        if value > self._usual_up_to:  # If the usual rate came from few calls, no higher one would ever differ from it.
            return count.fails_more_than(_Count(_USUAL_CALLS, _USUAL_CALLS * self._usual.rate))
        if self._usual_up_to == math.inf and count.fails_more_than(_TOLERATED_WITHOUT_CUT):
            return True
        return self._usual.calls > 0 and count.fails_more_than(self._usual)

    def _add_to_recent(self, sample: Sample, count: _Count) -> _Count:
        self._recent = self._recent.plus(count, _RECENT_CALLS) if sample.value == self._recent_value else count
        self._recent_value = sample.value
        return self._recent

    def _update_usual(self, sample: Sample, count: _Count) -> None:
        if self._usual.calls and self._usual.fails_more_than(self._recent):
            self._usual = self._recent
            self._usual_up_to = math.inf
        elif sample.value <= self._usual_up_to:
            self._usual = self._usual.plus(count, _USUAL_CALLS)

    def _lift(self) -> None:
        """The calls are not to blame."""
        self._ceiling = math.inf
        self._cut = self._outage = None
        self._rest = _FIRST_REST

    def _make_cut(self, sample: Sample, count: _Count, now: float) -> None:
        self._once_harmless = min(self._harmless or self._once_harmless, sample.value)
        if self._harmless >= sample.value:  # No rise has gone too far, so the earlier rests say nothing.
            self._harmless = 0
            self._rest = _FIRST_REST
        in_use = min(sample.value, round(sample.running / sample.stages))
        telling_value = max(1, in_use // (_DEEP_CUT if count.rate > MOSTLY_FAILING else 2))
        self._ceiling = self._harmless or telling_value
        self._cut = _Cut(count, now, telling_value)
        self._recent_value = 0
        self._harmful = sample.value
        self._next_rise = now + self._rest
        self._rest = min(2 * self._rest, LONGEST_REST)

    def _judge(self, cut: _Cut, now: float) -> None:
        recent = self._recent
        enough = _EXPECTED_FAILURES if now < cut.time + _LONG_CUT else _LEAST_FAILURES
        has_helped = cut.before.fails_more_than(recent)
        if not has_helped and recent.calls * cut.before.rate < enough:
            return
        self._cut = None
        if recent.rate >= _ALL_FAILING:
            self._begin_outage(now)
        elif has_helped or recent.rate < _HELPFUL * cut.before.rate:
            self._recent_value = 0  # Those calls may include the last failures, which must not bring another cut.
        elif self._ceiling > cut.telling_value:
            self._cut = cut._replace(time=now)
            self._once_harmless //= 2
            self._ceiling = cut.telling_value
            self._harmless = 0
        else:
            self._usual = cut.before.plus(recent, _USUAL_CALLS)
            self._usual_up_to = self._harmful
            self._lift()

    def _begin_outage(self, now: float) -> None:
        self._outage = _Outage(self._recent, now, now + _FIRST_TURN)
        self._ceiling = 1
        self._harmless = 0
        self._once_harmless = self._once_harmless or self._harmful
        if self._once_harmless < self._harmful and self._bursts.are_known:  # It may well have met a rise by chance.
            self._bursts.note_relapse()

    def _follow_outage(self, outage: _Outage, count: _Count, now: float) -> None:
        calls = outage.calls.plus(count, _RECENT_CALLS)
        if calls.rate < _ALL_FAILING or outage.calls.fails_more_than(count):
            self._outage = None
            self._recent_value = 0
            if self._once_harmless < self._harmful and not self._bursts.are_known:
                self._rest = min(max(self._rest, _REST_AFTER_OUTAGE * (now - outage.began)), LONGEST_REST)
            self._next_rise = now if self._ceiling < self._once_harmless else now + self._rest
            return
        if now >= outage.turn_ends:
            self._ceiling = self._once_harmless if self._ceiling == 1 else 1
            outage = outage._replace(turn_ends=now + min(now - outage.began, LONGEST_REST))
        self._outage = outage._replace(calls=calls)

    def _allow_more(self, sample: Sample, now: float) -> None:
        if sample.value > self._harmful:
            self._rest = _FIRST_REST
        if now < self._next_rise or sample.value < self._ceiling:
            return
        if self._ceiling < self._once_harmless:
            self._ceiling = min(_GROWTH_ON_RETURN * self._ceiling, self._once_harmless)
            self._next_rise = now + self._rest if self._ceiling == self._once_harmless else now
        else:
            self._ceiling = math.ceil(self._ceiling * (_GROWTH_PAST_HARM if self._ceiling > self._harmful else _GROWTH))
            self._next_rise = now + _FIRST_REST
