"""How much a buffer may hold."""

from asyncpipe.engine.context import Context
from asyncpipe.engine.limit import Limit


class Capacity:
    """Counts what one buffer holds, and says how much more to read."""

    def __init__(self, context: Context, limit: Limit, longest_run: int | None = None) -> None:
        self._meter = context.meter
        self._limit = limit
        self._longest = min(context.session.max_run_length, longest_run or context.session.max_run_length)
        self._stride = 1
        self.held = 0
        self._meter.buffered = self._meter.buffered or 0

    def room(self) -> int:
        """How many elements to ask for now; 0 to wait."""
        room = max(0, self._limit.value - self.held)
        if self._limit.tunable and (room or self.held < self._stride // 2):
            # Cheap elements must cross in whole runs, or the hand-over would cost more than they do.
            return max(room, self._stride)
        return room

    def add(self, count: int) -> None:
        """A run has come in."""
        self.held += count
        self._meter.buffered = (self._meter.buffered or 0) + count
        self._stride = min(2 * count, self._longest)

    def remove(self, count: int) -> None:
        self.held -= count
        self._meter.buffered = (self._meter.buffered or 0) - count
