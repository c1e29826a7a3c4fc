"""How often a stage may copy a user's state for its marks."""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

_SHARE = 20  # at most one part in so many of the time goes to copies


class SnapshotThrottle:
    def __init__(self, cheap: float) -> None:
        """Copies that take no more than `cheap` seconds are not rationed."""
        self._cheap = cheap
        self._last_cost = self._next = 0.0

    @property
    def allows(self) -> bool:
        return perf_counter() >= self._next

    def spend(self, copy: Callable[[], T]) -> T:
        started = perf_counter()
        result = copy()
        cost = perf_counter() - started
        # One slow copy may only have met a stall of the machine, and a long pause after it makes a restore slow.
        likely, self._last_cost = min(cost, self._last_cost), cost
        self._next = started + _SHARE * likely if likely > self._cheap else 0.0
        return result
