"""How often a stage may copy a user's state for its marks."""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

_TIME_RATIO = 20  # At most one part in so many of the time goes to snapshots.


class SnapshotThrottle:
    """Spaces out costly snapshots, so that they take a small share of a stage's time.

    Between two snapshots the stage's mark is the last one and a count to skip. One thread at a time may use it.
    """

    def __init__(self, cheap_seconds: float) -> None:
        """Snapshots that take no longer than `cheap_seconds` are always allowed."""
        self._cheap_seconds = cheap_seconds
        self._last_cost = 0.0
        self._next_due = 0.0

    @property
    def is_due(self) -> bool:
        return perf_counter() >= self._next_due

    def take(self, snapshot: Callable[[], T]) -> T:
        """Call `snapshot`, and put off the next one according to what it cost."""
        started = perf_counter()
        result = snapshot()
        cost = perf_counter() - started
        # One slow snapshot may only have met a stall of the machine, and a long pause after it makes a restore slow.
        likely_cost = min(cost, self._last_cost)
        self._last_cost = cost
        self._next_due = started + _TIME_RATIO * likely_cost if likely_cost > self._cheap_seconds else 0.0
        return result
