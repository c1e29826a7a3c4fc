"""How much a buffer may hold: by count, and by bytes if its size was left to us."""

from collections.abc import Callable

from asyncpipe._engine.budget import Reservation
from asyncpipe._engine.context import Context
from asyncpipe._engine.gauge import FULL, STARVED, Probe
from asyncpipe._engine.limits import Limit

_RUN_LASTS = 0.05  # seconds of its reader's time, at most, for a run that passes a tuned limit


class Capacity:
    """Counts what one buffer holds, and says how much more to read.

    By default it is the stage's only buffer, and holds its input's elements. A stage with several gives `measure`,
    for the size of the elements that have just come in, and keeps its gauge by itself.
    """

    def __init__(
        self, context: Context, limit: Limit, longest_run: int | None = None, measure: Callable[[], int] | None = None
    ) -> None:
        self._context, self._meter = context, context.metrics
        self._limit = limit
        self._longest = min(context.session.max_run_length, longest_run or context.session.max_run_length)
        self.stride = 1  # elements in the next run, if the limit is tuned
        self._taken, self._taken_before, self._since = 0, self._longest, 0.0  # in this spell of `_RUN_LASTS`
        self._overdraft = 0  # elements that are here, and not yet counted
        self._measure = measure
        self._probe: Probe | None = None
        self._ended = False
        self._account = Reservation(self._meter.holdings(), context.session.ledger if limit.tunable else None)
        self._meter.buffered = self._meter.buffered or 0

    @property
    def held(self) -> int:
        return self._account.held

    def has_room(self) -> bool:
        """Quicker than `room`, since it leaves the budget aside."""
        held = self._account.held
        return held < self._limit.value or (self._limit.tunable and held < self.stride // 2)

    def room(self) -> int:
        """How many elements to ask for now; 0 to wait."""
        held = self._account.held
        room = max(0, self._limit.value - held)
        if self._limit.tunable:
            if self.has_room():
                # Cheap elements must cross in whole runs, or the hand-over would cost more than they do.
                room = max(room, self.stride)
            room = max(0, self._account.allow(held + room) - held)
        if self._measure is None:
            if self._probe is None:
                self._probe = Probe(self._meter.gauge(), self._context.session)
                self._since = self._probe.since
                self._probe.set(STARVED, not held)
            self._probe.set(FULL, not room)
        return room

    def add(self, count: int) -> None:
        """A run has come in."""
        if count:
            self._account.add(count, self._measure() if self._measure else self._input_size())
            self._meter.buffered = (self._meter.buffered or 0) + count
            self.stride = min(2 * count, self._longest)
            if self._probe is not None:
                self._probe.set(STARVED, False)
                self.stride = min(self.stride, self._appetite())

    def overdraw(self, count: int, room: int) -> None:
        """A run has come in that may be longer than the `room` there was, since its reader had asked for the rest."""
        if count > room:
            room = self.room()
        self._overdraft += max(0, count - room)
        self.add(min(count, room))

    def remove(self, count: int) -> None:
        admitted = 0 if self._context.closed else min(count, self._overdraft)  # they take the places that come free
        self._overdraft -= admitted
        count -= admitted
        self._account.remove(count)
        self._taken += count
        self._meter.buffered = (self._meter.buffered or 0) - count
        if self._context.closed or (self._ended and not self.held):
            self._account.close()
            if self._probe is not None:
                self._probe.close()
        elif not self._ended:
            self._meter.gauge().left(self.held)
            if self._probe is not None:
                self._probe.set(STARVED, not self.held)

    def end(self) -> None:
        """Nothing more will come in."""
        self._ended = True
        self.remove(0)

    def _appetite(self) -> int:
        """Long runs spare a slow reader nothing, and would only move an upstream buffer's contents here."""
        now = self._context.session.clock()
        if now - self._since >= _RUN_LASTS:
            self._taken, self._taken_before, self._since = 0, int(self._taken * _RUN_LASTS / (now - self._since)), now
        return max(1, self._taken, self._taken_before)

    def _input_size(self) -> int:
        return max((child.element_bytes for child in self._meter.children.values()), default=0)
