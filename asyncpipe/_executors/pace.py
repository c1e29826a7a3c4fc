"""What a server's refusals say about when calls may start: the pauses that it asks for, and its hidden rate.

An *episode* lasts from one refusal to the next refusal of a call that began later. A server that limits a rate has no
allowance left at either end. So what it accepted in between, over the episode's length, is a rate that it surely takes.
The rate of the episode's last calls is one that it does not take. The next estimate lies between the two.

Calls are then spaced a little below the estimate, and speed up, slowly at first, until the next refusal. If the very
first call of an episode is refused, the server is still closed. That brings a longer pause, and no lower rate.

A server that counts in windows loses the allowance of a long pause, so there the sure rate is too low. Its first burst
and pause are about one window, however, and it refuses again just above their rate. The estimate is then that rate.
"""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncpipe._executors.rate_limit import TIMER_LATENESS

_BELOW = 0.04  # The calls start again at so much less than the estimate, as a share.
# They are back at the estimate after so many calls, latencies or pauses, whichever takes longest.
_CALM_CALLS = 100
_CALM_LATENCIES = 5
_CALM_PAUSES = 20
_STEEPNESS = 3  # Past the estimate, the rate grows as this power of the calls.
# After a mere guess it grows by that guess in so many calls, seconds or latencies. It never grows faster.
_SEARCH_CALLS = 2
_SEARCH_SECONDS = 0.5
_SEARCH_LATENCIES = 2
_ENOUGH_CALLS = 8  # To measure a rate by.
_IDLE_SHARE = 0.3  # An episode that began with no calls for this share of its time may have wasted allowance.
# Then the estimate goes halfway to the rate that was too high, which counts for at most so many times it.
_WIDEST_GAP = 4
_NEAR_GUESS = 1.25  # A rate within this factor of the first guess bears that out.
_CLOSED_SHARE = 0.5  # A server that is still closed is left alone for this share of the time that it has been,
_LONGEST_HOLD = 2.0  # and for at most so many seconds.
_MOST_NOTES = 256  # Of the times at which an episode's calls started.
# If so many more episodes end below a sure rate than above it, the refusals may have another cause, and learning rests.
_MOST_SURPRISES = 5
# Rare refusals at any rate take the estimate down a step each, with calm episodes between. So a calm one makes up for a
# surprise only if the estimate has kept this share since, and fewer surprises are enough if they have halved it.
_KEPT_SHARE = 0.8
_MOST_STEEP_SURPRISES = 3
_SURPRISE_SECONDS = 0.25  # Those that are closer together count as one, since the server may just be closed.
# A rest ends when the share of refused calls is so many times what it was, within two bounds.
_RISE = 2.5
_LEAST_SHARE, _MOST_SHARE = 0.2, 0.75
_MOST_EXCESS = 8  # Of refusals beyond that share.
# It also ends unless, in its first seconds or latencies, so many times as many calls are accepted as before.
_TRIAL_SECONDS = 3.0
_LEAST_GAIN = 1.5


@dataclass(eq=False)
class _Episode:
    """The calls between two refusals. It is used on the loop, and late refusals are still counted after its end."""

    began: float
    ended: float = math.inf
    started: int = 0
    refused: int = 0
    notes: list[tuple[int, float]] = field(default_factory=list)  # Some calls' numbers, and when they started.
    note_spacing: int = 1
    last_start: float = 0.0
    is_search: bool = False  # Whether its rate rose quickly from a guess.

    @property
    def accepted(self) -> int:
        return max(0, self.started - self.refused)

    @property
    def active_seconds(self) -> float:
        return self.ended - (self.notes[0][1] if self.notes else self.began)

    def add_call(self, now: float) -> None:
        if self.started % self.note_spacing == 0:
            self.notes.append((self.started, now))
            if len(self.notes) > _MOST_NOTES:
                self.notes = self.notes[::2]
                self.note_spacing *= 2
        self.started += 1
        self.last_start = now

    def last_rate(self, calls: int) -> float:
        """The rate at which about the last so many calls started."""
        number, time = self.notes[max(0, bisect_right(self.notes, (self.started - calls, math.inf)) - 1)]
        return (self.started - 1 - number) / (self.last_start - time) if self.last_start > time else math.inf

    def rate_beyond(self, shorter: "_Episode") -> float:
        """A rate that the server surely takes, even if a long pause has wasted some of its allowance.

        No stretch of calls gets more than the server's burst and the rate's worth. `shorter` stands for the burst.
        """
        beyond = self.accepted - shorter.accepted - 1
        rates = [
            (beyond - number) / (self.ended - time - shorter.active_seconds)
            for number, time in self.notes
            if beyond - number >= _ENOUGH_CALLS and self.ended - time > 2 * shorter.active_seconds
        ]
        return max(rates, default=0.0)


class _Rest:
    """A time in which calls are not spaced, to see whether the refusals grow with the rate. It is used on the loop."""

    def __init__(self, now: float, started: int, before: list[_Episode]) -> None:
        accepted, refused = sum(each.accepted for each in before), sum(each.refused for each in before)
        seconds = sum(each.ended - each.began for each in before)
        self._rate_before = max(accepted, 1) / max(seconds, _SURPRISE_SECONDS)
        self._share = min(max(_RISE * refused / max(accepted + refused, 1), _LEAST_SHARE), _MOST_SHARE)
        self._began = now
        self._is_on_trial = True
        self._started = self._started_before = started
        self._refused = 0
        self._excess = 0.0

    def accepted_rate(self, now: float) -> float:
        return (self._started - self._started_before - self._refused) / max(now - self._began, _TRIAL_SECONDS)

    def is_ended_by_refusal(self, now: float, started: int, at_once: int, latency: float) -> bool:
        self._refused += 1
        self._excess = max(0.0, self._excess + 1 - self._share * (started - self._started))
        self._started = started
        if self._is_on_trial and now - self._began > max(_TRIAL_SECONDS, _CALM_LATENCIES * latency):
            self._is_on_trial = False
            if self.accepted_rate(now) < _LEAST_GAIN * self._rate_before:
                return True
        return self._excess >= _MOST_EXCESS + self._share * at_once  # Those under way had started before.


class Attempt(NamedTuple):
    """The immutable place of a call among those that were spaced."""

    episode: _Episode
    number: int


class Pace:
    """Says when the next call of one stage group may start. It reads no clock, and is used on the loop.

    A pause always holds. Calls are spaced only once `refuse` has been called. The public field is for reading.
    """

    def __init__(self) -> None:
        self.estimate: float | None = None  # Of the calls a second that the server takes.
        self._paused_until = -math.inf
        self._next_start = -math.inf
        self._episode: _Episode | None = None  # The present one, while calls are spaced.
        self._ended: deque[_Episode] = deque(maxlen=_ENOUGH_CALLS)
        self._unspaced: _Episode | None = None  # The first one, which shows the server's burst.
        self._calm_calls = 0.0  # It is 0 if the estimate is a guess.
        self._calm_growth = _BELOW  # By how much the rate grows in those calls.
        self._search_calls = 0.0
        self._sure_calls = 0.0  # A refusal among so many first calls of an episode is a surprise.
        self._window_rate = 0.0  # That of the first burst, if a long pause followed it.
        self._surprises: list[float] = []  # The estimate before each.
        self._surprised_at = -math.inf
        self._rest: _Rest | None = None

    def holds_calls(self, now: float) -> bool:
        return self._episode is not None or now < self._paused_until

    @property
    def due(self) -> float:
        """When the next call may start."""
        return max(self._paused_until, self._next_start)

    def start(self, now: float) -> Attempt | None:
        """A call is starting. If it is refused, `refuse` needs what this returns."""
        episode = self._episode
        if episode is None:
            return None
        episode.add_call(now)
        self._next_start = max(self.due, now - TIMER_LATENESS) + 1 / self._rate(episode)
        return Attempt(episode, episode.started - 1)

    def pause(self, until: float) -> None:
        self._paused_until = max(self._paused_until, until)

    def refuse(
        self, now: float, attempt: Attempt | None, *, began: float, started: int, at_once: int, latency: float
    ) -> bool:
        """A call was refused for coming too soon. Returns whether a lower rate may be the remedy.

        The group has `started` so many calls since it `began`, and may make so many `at_once`. One takes `latency`
        seconds. Call `pause` first.
        """
        present = self._episode
        if self._rest is not None:
            if not self._rest.is_ended_by_refusal(now, started, at_once, latency):
                return False
            self.estimate = max(self.estimate or 0.0, self._rest.accepted_rate(now))
            self._rest = None
            self._episode = _Episode(now)
            return True
        if present is None:
            self._unspaced = _Episode(began, started=started)
            self._end(self._unspaced, now)
            attempt = None
        elif attempt is not None and attempt.episode is present:
            if attempt.number == 0:
                self._episode = _Episode(present.began)
                self._next_start = now + min(
                    _CLOSED_SHARE * (now - present.began) + 1 / self._rate(present), _LONGEST_HOLD
                )
                return True
            if self._has_too_many_surprises(present, now):
                self._rest = _Rest(now, started, list(self._ended)[1 - len(self._surprises) :])
                self._surprises.clear()
                self._episode = None
                self._next_start = -math.inf
                return False
            self._end(present, now)
        episode = self._unspaced if attempt is None else attempt.episode
        if episode is self._ended[-1]:
            episode.refused += 1
            self._estimate_from(episode, latency)
        return True

    def _rate(self, episode: _Episode) -> float:
        assert self.estimate is not None
        growth = episode.started / self._search_calls
        if self._calm_calls:
            progress = episode.started / self._calm_calls
            growth = min(growth, self._calm_growth * (progress + progress**_STEEPNESS) / 2)
        return self.estimate * (1 - _BELOW + growth)

    def _end(self, episode: _Episode, now: float) -> None:
        episode.ended = now
        episode.is_search = not self._calm_calls
        self._ended.append(episode)
        self._episode = _Episode(now)

    def _estimate_from(self, last: _Episode, latency: float) -> None:
        assert self._unspaced is not None
        pause = max(0.0, self._paused_until - last.ended)
        is_guess = last is self._unspaced
        sure_calls: float = _CALM_CALLS
        if is_guess:  # What it accepted may have been all burst.
            estimate = max(last.accepted, 1) / max(last.active_seconds + pause, _SEARCH_SECONDS)
            self._window_rate = estimate if pause >= _SEARCH_SECONDS else 0.0
        else:
            too_high = last.last_rate(max(self._unspaced.accepted, _ENOUGH_CALLS))
            sure = max(self._recent_rate(), last.rate_beyond(self._unspaced))
            estimate = min(sure, too_high)
            self._calm_growth = _BELOW
            is_near_guess = self._window_rate / _NEAR_GUESS <= too_high <= self._window_rate * _NEAR_GUESS
            if is_near_guess and last.accepted >= self._unspaced.accepted * (1 - _BELOW):
                sure_calls = 0
                estimate = max(estimate, too_high * (1 - _BELOW / 2))
            elif last.is_search or last.active_seconds < (1 - _IDLE_SHARE) * (last.ended - last.began):
                gap = math.sqrt(min(too_high / estimate, _WIDEST_GAP))
                estimate *= gap
                self._calm_growth = max(_BELOW, gap - 1)
            else:
                sure_calls = math.inf
        self.estimate = estimate
        self._search_calls = max(_SEARCH_CALLS, estimate * max(_SEARCH_SECONDS, _SEARCH_LATENCIES * latency))
        calm_seconds = max(_CALM_PAUSES * pause, _CALM_LATENCIES * latency)
        self._calm_calls = 0.0 if is_guess else max(_CALM_CALLS, estimate * calm_seconds)
        self._sure_calls = min(sure_calls, self._calm_calls)
        self._next_start = last.ended + 1 / estimate

    def _recent_rate(self) -> float:
        """The accepted calls a second, in as many of the last episodes as it takes to tell."""
        accepted, seconds = 0, 0.0
        for episode in reversed(self._ended):
            if accepted < _ENOUGH_CALLS and episode is not self._unspaced:
                accepted += episode.accepted
                seconds += episode.ended - episode.began
        return max(accepted, 1) / max(seconds, 1e-6)

    def _has_too_many_surprises(self, ending: _Episode, now: float) -> bool:
        assert self.estimate is not None
        surprises = self._surprises
        if ending.started >= self._calm_calls > 0:
            if surprises and self.estimate >= _KEPT_SHARE * surprises[-1]:
                surprises.pop()
        elif ending.started < self._sure_calls and now > self._surprised_at + _SURPRISE_SECONDS:
            surprises.append(self.estimate)
            self._surprised_at = now
        is_steep = len(surprises) >= _MOST_STEEP_SURPRISES and self.estimate < surprises[0] / 2
        return is_steep or len(surprises) >= _MOST_SURPRISES
