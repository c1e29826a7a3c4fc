"""What a stage needs in order to hold elements: the marks that they came with, and a count of its room."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, cast

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Drained
from asyncpipe._engine.limits import Limit, Reservation
from asyncpipe._engine.metrics import FULL, STARVED, Probe
from asyncpipe._engine.port import Port
from asyncpipe._engine.runs import AnyRun, R

_DEMAND_PERIOD = 0.05  # A run that passes a tuned limit holds no more than its reader takes in so many seconds.


class TrackedInput(Generic[R]):
    """A port that remembers its mark after each run, for a stage that reads elements before it uses them.

    `at` then gives the input's mark at any element that the stage still holds, even while a read is under way. It is
    used on the loop.
    """

    def __init__(self, port: Port[R]) -> None:
        self.port = port
        self.ended = False
        self._marks = deque([port.mark()])
        self._errors: list[Exception] = []

    @property
    def position(self) -> int:
        """The position of the next element to be read."""
        return self._marks[-1].position

    @property
    def is_drained(self) -> bool:
        """Whether it is a drain that has ended it, and `finish` has yet to say so."""
        return self.ended and (self.port.reader.is_cut_off or any(type(error) is Drained for error in self._errors))

    def at(self, position: int) -> Mark:
        """The input's mark at `position`. This also calls `forget_before`."""
        self.forget_before(position)
        return self._marks[0].at(position)

    def forget_before(self, position: int) -> None:
        """The stage is done with the elements before `position`. Marks pile up unless it says so now and then."""
        marks = self._marks
        while len(marks) > 1 and marks[1].position <= position:
            marks.popleft()

    async def pull(self, n: int) -> R:
        return self._track_pull(await self.port.pull(n))

    def _track_pull(self, run: R) -> R:
        if run:
            self._marks.append(self.port.mark())
        else:
            self.ended = True
        return run

    async def skip(self, n: int) -> int:
        skipped = await self.port.skip(n)
        if skipped:
            self._marks.append(self.port.mark())
        if skipped < n:
            self.ended = True
        return skipped

    async def gather(self, positions: Sequence[int]) -> R:
        run = await self.port.gather(positions)
        if run:
            self._marks.append(self.port.mark())
        if len(run) < len(positions):
            self.ended = True
        return run

    async def refetch(self, positions: Sequence[int], stop: int) -> R:
        run = await self.port.refetch(positions, stop)
        self._marks.append(self.port.mark())
        return run

    def end_bypass(self, count: int, samples: Sequence[Any], started: float, ended: float) -> None:
        self.port.end_bypass(count, samples, started, ended)
        if count:
            self._marks.append(self.port.mark())

    async def pull_ahead(self, n: int) -> R:
        """`pull` for a background task. An exception ends the input, and waits for `finish` to raise it in its turn."""
        try:
            return await self.pull(n)
        except Exception as error:
            self._errors.append(error)
            self.ended = True
            return cast("R", [])

    def finish(self) -> list[Any]:
        """Once all that was pulled ahead is used: the empty run that ends the data, or the exception in its place."""
        if self._errors:
            raise self._errors.pop()
        return []


class Capacity:
    """Counts what one buffer holds, and says how much more to read. It is used on the loop.

    A size that the user fixed bounds the count. A tuned one bounds the bytes too, and is stretched to a whole run for
    cheap elements, which would otherwise cost less than handing them over does.

    By default it is its stage's only buffer, holds the input's elements, and keeps the stage's `Probe`. A stage with
    several buffers keeps its own probe, and passes `newest`, which gives the elements that have just come in.
    """

    def __init__(
        self,
        context: Context,
        limit: Limit,
        longest_run: int | None = None,
        newest: Callable[[], AnyRun] | None = None,
    ) -> None:
        session = context.session
        self.stride = 1  # The length of the next run, if the limit is tuned.
        self._context = context
        self._metrics = context.group.metrics
        self._limit = limit
        self._longest_run = min(session.max_run_length, longest_run or session.max_run_length)
        self._newest = newest
        self._reservation = Reservation(self._metrics.usage(), session.budget if limit.tunable else None)
        self._probe: Probe | None = None
        self._excess = 0  # Elements that are here, but count only once others have left.
        self._ended = False
        # How many elements the reader has taken in this `_DEMAND_PERIOD`, and in the one before.
        self._taken = 0
        self._taken_before = self._longest_run
        self._period_began = 0.0
        declare_buffer(context)

    @property
    def held(self) -> int:
        return self._reservation.held

    def has_room(self) -> bool:
        """Quicker than `room`, since it leaves the budget aside."""
        held = self._reservation.held
        return held < self._limit.value or (self._limit.tunable and held < self.stride // 2)

    def room(self) -> int:
        """How many elements to ask for now, or 0 to wait."""
        held = self._reservation.held
        room = max(0, self._limit.value - held)
        if self._limit.tunable:
            if self.has_room():
                room = max(room, self.stride)
            room = max(0, self._reservation.allow(held + room) - held)
        if self._newest is None:
            if self._probe is None:
                self._probe = self._context.probe()
                self._period_began = self._probe.since
                self._probe.set(STARVED, not held)
            self._probe.set(FULL, not room)
        return room

    def add(self, count: int) -> None:
        """A run of `count` elements has come in."""
        if not count:
            return
        self._reservation.add(count, self._element_bytes())
        self._metrics.add_buffered(count)
        self.stride = min(2 * count, self._longest_run, self._limit.most)
        if self._probe is not None:
            self._probe.set(STARVED, False)
            self.stride = min(self.stride, self._recent_demand())

    def add_beyond(self, count: int, room: int) -> None:
        """Like `add`, for a run that may be longer than the `room` there was, since the reader asked for the rest."""
        if count > room:
            room = self.room()
        self._excess += max(0, count - room)
        self.add(min(count, room))

    def remove(self, count: int) -> None:
        """The oldest `count` elements have left."""
        replaced = 0 if self._context.closed else min(count, self._excess)
        self._excess -= replaced
        count -= replaced
        self._reservation.remove(count)
        self._taken += count
        self._metrics.add_buffered(-count)
        if self._context.closed or (self._ended and not self.held):
            self._reservation.close()
            if self._probe is not None:
                self._probe.close()
        elif not self._ended:
            self._metrics.utilization().note_level(self.held)
            if self._probe is not None:
                self._probe.set(STARVED, not self.held)

    def end(self) -> None:
        """Nothing more will come in."""
        self._ended = True
        self.remove(0)

    def _recent_demand(self) -> int:
        """Long runs spare a slow reader nothing, and would only move an upstream buffer's contents here."""
        now = self._context.session.clock()
        elapsed = now - self._period_began
        if elapsed >= _DEMAND_PERIOD:
            self._taken_before = int(self._taken * _DEMAND_PERIOD / elapsed)
            self._taken = 0
            self._period_began = now
        return max(1, self._taken, self._taken_before)

    def _element_bytes(self) -> int:
        group = self._context.group
        if self._newest is not None:
            return group.sizer.mean_size(self._newest())
        return max((child.sizer.element_bytes for child in group.children.values()), default=0)


def declare_buffer(context: Context) -> None:
    """The stage works ahead into a buffer, so the time that readers spend waiting for it is not its own work."""
    context.group.metrics.add_buffered(0)
    context.group.metrics.add_busy_time(0.0)
