"""`RateLimit`, and taking from several at once."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from asyncpipe import _checks as checks
from asyncpipe._engine.session import warn_user
from asyncpipe._util.tasks import loop_time

TIMER_LATENESS = 0.01  # Whoever wakes late by up to so many seconds loses none of a rate.

_DEFAULT_BURST_SHARE = 0.01
_CLAIM_SECONDS = 1.0  # A claim lapses so long after it was due, since its taker's loop may be blocked or gone.
_ROUNDING = 1e-9

_lock = threading.RLock()  # It guards all buckets. A finalizer may close a stage while its thread holds this.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class RateLimit:
    """A quota for `map(limits=...)`: at most `rate` units in any `per` seconds, spread evenly over them.

    Stages and pipelines of one process may share it, on any threads, and are served in turn. A copy in another process
    is a quota of its own.

    Args:
        rate: The units, such as requests or tokens.
        per: The seconds.
        burst: The most units that are used at once after a pause. It is a hundredth of `rate` by default, and always
            at least the element's cost. One above `rate` comes on top of that.
        cost: A plain function that gives an element's units. By default each call costs 1.

    >>> requests = ap.RateLimit(60_000, per=60)
    >>> tokens = ap.RateLimit(1_000_000, per=60, cost=len)
    >>> list(ap.from_items(["a", "bc"]).map(str.upper, 8, limits=[requests, tokens]))
    ['A', 'BC']
    """

    def __init__(
        self,
        rate: float,
        *,
        per: float = 1.0,
        burst: float | None = None,
        cost: Callable[[Any], float] | None = None,
    ) -> None:
        self._rate = checks.positive("rate", rate)
        self._per = checks.seconds("per", per)
        self._burst = _DEFAULT_BURST_SHARE * self._rate if burst is None else checks.positive("burst", burst)
        self._cost = None if cost is None else checks.plain_function("cost", cost, "element")
        self._bucket = Bucket(self._rate, self._per, self._burst)
        self._is_copy = False

    def refund(self, units: float) -> None:
        """Give back what an element's estimated cost had too much. A negative number charges more.

        >>> tokens = ap.RateLimit(1_000_000, per=60, cost=lambda prompt: len(prompt) + 500)
        >>> def ask(prompt):
        ...     answer = prompt.upper()
        ...     tokens.refund(500 - len(answer))
        ...     return answer
        >>> list(ap.from_items(["hello"]).map(ask, limits=[tokens]))
        ['HELLO']
        """
        if self._is_copy and not self._bucket.has_given:
            warn_user(
                f"refund was called on a copy of {self!r} that no map uses, as in a worker process, so it has no "
                "effect; return the true cost, and refund in a later map"
            )
        self._bucket.refund(checks.finite("units", units))

    def __repr__(self) -> str:
        cost = "" if self._cost is None else f", cost={checks.function_name(self._cost)}"
        return f"RateLimit({self._rate:.10g}, per={self._per:g}{cost})"

    def __getstate__(self) -> dict[str, Any]:
        """Only the arguments, so that use changes neither a pickle nor the identity of a cache."""
        return {"rate": self._rate, "per": self._per, "burst": self._burst, "cost": self._cost}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RateLimit.__init__(self, **state)
        self._is_copy = True


class Taker(Protocol):
    """Whoever takes from buckets. It tries again when it was told to, or when it is woken."""

    def wake_threadsafe(self) -> None: ...


class _Claim(NamedTuple):
    """An immutable note that a taker is waiting for some units."""

    units: float
    lapses_at: float


class Bucket:
    """A token bucket that gains `rate` units in `per` seconds, and holds `burst` or what is asked for. It starts full.

    A full bucket and its refill together would pass the rate. So if it `is_strict`, it also remembers what was taken
    in the last `per` seconds. A taker that has to wait leaves a *claim*, and later ones leave room for that, so that
    small costs cannot starve a large one. Any thread may use it, and times are those of an event loop's clock.
    """

    def __init__(
        self, rate: float, per: float, burst: float, *, is_strict: bool = True, lateness: float = TIMER_LATENESS
    ) -> None:
        self.has_given = False
        self._speed = rate / per
        self._per = per
        self._burst = burst
        self._lateness = lateness
        self._most_in_window = math.ceil(rate) if is_strict and burst <= rate else math.inf
        self._tokens = 0.0
        self._counted_at = -math.inf
        self._window: deque[list[float]] = deque()  # The time and the units of each take.
        self._in_window = 0.0
        self._claims: dict[Taker, _Claim] = {}  # The oldest first.

    def available(self, now: float) -> float:
        """The units that it holds, whatever the claims and the last `per` seconds."""
        with _lock:
            return self._refilled(now, self._burst)

    def refund(self, units: float) -> None:
        with _lock:
            now = loop_time()
            self._refill(now, max(self._burst, sum(claim.units for claim in self._claims.values())))
            self._tokens += units
            if not self._claims:  # Otherwise it is used at once, and is no burst.
                self._tokens = min(self._tokens, max(self._burst, self._tokens - units))
            self._correct_window(units, now)
            takers = list(self._claims)
        for taker in takers:
            taker.wake_threadsafe()

    def withdraw(self, taker: Taker) -> None:
        with _lock:
            self._claims.pop(taker, None)

    def _correct_window(self, refunded: float, now: float) -> None:
        """Which take was wrong is not known. The newest are the nearest to it, and the oldest are about to expire."""
        if refunded < 0:
            self._add_to_window(now, -refunded)
        while refunded > 0 and self._window:
            part = min(refunded, self._window[-1][1])
            self._window[-1][1] -= part
            self._in_window -= part
            refunded -= part
            if not self._window[-1][1]:
                self._window.pop()

    def _add_to_window(self, now: float, units: float) -> None:
        if self._most_in_window < math.inf:
            self._window.append([now, units])
            self._in_window += units

    def _refilled(self, now: float, room: float) -> float:
        return max(self._tokens, min(self._tokens + (now - self._counted_at) * self._speed, room))

    def _refill(self, now: float, room: float) -> None:
        self._tokens = self._refilled(now, room)
        self._counted_at = now

    def _wait(self, taker: Taker, units: float, now: float) -> float:
        """The seconds until `taker` may have `units`."""
        for other, claim in list(self._claims.items()):
            if other is taker:
                break
            if claim.lapses_at < now:
                del self._claims[other]
            else:
                units += claim.units
        wait = (units - self._tokens) / self._speed - (now - self._counted_at)
        window = self._window
        while window and window[0][0] + self._per <= now + _ROUNDING:
            self._in_window -= window.popleft()[1]
        excess = self._in_window + units - self._most_in_window
        for taken_at, taken in window:
            if excess <= _ROUNDING * units:
                break
            excess -= taken
            wait = max(wait, taken_at + self._per - now)
        return wait

    def _take(self, taker: Taker, units: float, now: float) -> None:
        claimed = sum(claim.units for other, claim in self._claims.items() if other is not taker)
        room = max(self._burst, units + claimed) + (self._lateness * self._speed if taker in self._claims else 0)
        self._refill(now, room)
        self.has_given = True
        self._tokens -= units
        self._add_to_window(now, units)


class Shortage(NamedTuple):
    """The immutable answer to a taker that must wait: for how long, and for which of its buckets."""

    seconds: float
    bucket: Bucket


def take(taker: Taker, costs: Sequence[tuple[Bucket, float]], now: float, *, only_ask: bool = False) -> Shortage | None:
    """Take the units from every bucket, or else from none.

    The taker then has a claim on the one that lacks most, and keeps those that it had, or busy ones could take turns
    in keeping it waiting.
    """
    with _lock:
        waits = [Shortage(bucket._wait(taker, units, now), bucket) for bucket, units in costs]
        longest = max(waits, key=lambda wait: wait.seconds, default=None)
        shortage = longest if longest is not None and longest.seconds > _ROUNDING else None
        if shortage is None and only_ask:
            return None
        for bucket, units in costs:
            if shortage is None:
                bucket._take(taker, units, now)
            if shortage is not None and (bucket is shortage.bucket or taker in bucket._claims):
                bucket._claims[taker] = _Claim(units, now + shortage.seconds + _CLAIM_SECONDS)
            else:
                bucket._claims.pop(taker, None)
        return shortage


def bucket_of(limit: RateLimit) -> Bucket:
    return limit._bucket


def cost_of(limit: RateLimit, elements: Sequence[Any]) -> float:
    """The units of one call for `elements`. It raises whatever the user's function does."""
    if limit._cost is None:
        return 1.0
    return sum(checks.positive("an element's cost", limit._cost(element), zero=True) for element in elements)
