"""What is measured of a stage: counts and times for every stage, and the utilization of one that works ahead."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from asyncpipe._engine.limits import BufferUsage
from asyncpipe._engine.session import Session

# The conditions that a stage which works ahead may be in. They combine as bits into an index of `Utilization.times`,
# and are plain integers because a parallel map changes them for every run.
STARVED = 1  # Its reader is waiting for it.
SATURATED = 2  # All the calls that it may make are under way.
FULL = 4  # It has no room to read more.
_COMBINATIONS = 8

SERVER = "the server"  # Among the limits that calls wait for, it stands for the pauses and the rate that one asks for.
KEYS = "its keys"  # And this for the other calls with an equal key.


@dataclass(frozen=True)
class StageStats:
    """What one stage has done so far. Inner datasets and rounds of `repeat` add up in one entry for each stage.

    Attributes:
        elements: Elements given to the next stage, failed ones included.
        errors: How many of those had failed; for `ignore_errors`, also those it dropped.
        bytes: Their payload, estimated from a sample.
        self_time: Seconds of the stage's own work, summed over parallel calls.
        wait_time: Seconds it waited for its inputs.
        parallelism: The limit on calls at once. This and the rest are None where they do not apply.
        buffer_size: The limit on buffered elements; for `interleave`, in each slot.
        buffered: Elements in the buffer now, and `buffered_bytes` their estimated payload.
        retries: Further attempts that a map has made at calls which had failed.

    >>> with ap.range(10).batch(4).open() as it:
    ...     _ = list(it)
    >>> [(stage.name, stage.elements) for stage in it.stats()]
    [('range(0, 10)', 10), ('batch(4)', 3)]
    """

    name: str
    elements: int
    errors: int
    bytes: int
    self_time: float
    wait_time: float
    parallelism: int | None
    buffer_size: int | None
    buffered: int | None
    buffered_bytes: int | None
    executor: str | None
    retries: int = 0


class StageMetrics:
    """The running totals of one `StageGroup`. Ports, buffers and executors write them on the loop.

    Any thread may read them, and may then see one total a run ahead of another.
    """

    def __init__(self) -> None:
        self.open_stages = 0
        self.ended_stages = 0  # Those that were read to their end.
        self.elements = 0
        self.errors = 0
        self.retries = 0
        self.bytes = 0
        self.total_time = 0.0  # Seconds that readers have spent in calls to the stages.
        self.wait_time = 0.0  # Seconds that the stages have spent in calls to their inputs.
        self.busy_time: float | None = None  # Seconds of work, for stages that work while nobody calls them.
        self.cpu_time = 0.0  # The part of `busy_time` that is known to be computing.
        self.executor: str | None = None
        self.call_size = 1  # The elements in a full call of a map.
        self.is_remote = False  # Whether the stages run in a worker, which sends these totals.
        self.buffered: int | None = None
        self.buffer_usage: BufferUsage | None = None
        self.utilizations: dict[str, Utilization] = {}
        self.limit_waits: dict[str, float] = {}  # Seconds for which a map's next call has waited, by the limit's name.
        self.learnt_rate: float | None = None  # The calls a second that its server seems to take.

    @property
    def self_time(self) -> float:
        return max(0.0, self.total_time - self.wait_time) if self.busy_time is None else self.busy_time

    def add_busy_time(self, seconds: float) -> None:
        """From the first call on, `self_time` is the sum of these seconds."""
        self.busy_time = (self.busy_time or 0.0) + seconds

    def add_cpu_time(self, seconds: float) -> None:
        self.cpu_time += seconds

    def add_buffered(self, change: int) -> None:
        """From the first call on, the stages count as having a buffer."""
        self.buffered = (self.buffered or 0) + change

    def usage(self) -> BufferUsage:
        """`buffer_usage`, which is made on first use."""
        if self.buffer_usage is None:
            self.buffer_usage = BufferUsage()
        return self.buffer_usage

    def utilization(self, activity: str = "work") -> Utilization:
        """An interleave has the activity "opening" too."""
        if activity not in self.utilizations:
            self.utilizations[activity] = Utilization()
        return self.utilizations[activity]


class UtilizationTotals(NamedTuple):
    """An immutable reading of a `Utilization`: seconds summed over its stages, and counts of calls."""

    open: float = 0.0
    starved: float = 0.0
    full: float = 0.0  # Full, with calls to spare.
    saturated: float = 0.0
    short_of_calls: float = 0.0  # Starved and saturated, so more calls would have helped.
    short_of_room: float = 0.0  # Starved and full with calls to spare, so more room would have helped.
    active: float = 0.0  # With any call under way.
    busy: float = 0.0  # The calls under way, times seconds.
    crowding: float = 0.0  # Likewise for their square. Over `busy`, it is how many a call finds under way.
    finished: int = 0
    failed: int = 0
    latency: float = 0.0  # Summed over the finished calls.

    def since(self, earlier: UtilizationTotals) -> UtilizationTotals:
        return UtilizationTotals._make(now - then for now, then in zip(self, earlier, strict=True))

    def share(self, seconds: float) -> float:
        """`seconds` for each second that a stage was open."""
        return seconds / self.open if self.open > 0 else 0.0


class Utilization:
    """How the stages of one group, which work ahead, have spent their time by the loop's clock.

    Their `Probe`s write it on the loop, and `totals` works on any thread.
    """

    def __init__(self) -> None:
        self.times = [0.0] * _COMBINATIONS
        self.active = 0.0
        self.busy = 0.0
        self.crowding = 0.0
        self.latency = 0.0
        self.started = 0
        self.finished = 0
        self.failed = 0
        self.lowest_level: int | None = None  # The fewest elements left in a buffer, since the tuner last cleared it.
        self.probes: set[Probe] = set()

    def totals(self, now: float) -> UtilizationTotals:
        times = list(self.times)
        active = self.active
        busy = self.busy
        crowding = self.crowding
        for probe in list(self.probes):
            seconds = max(0.0, now - probe.since)
            times[probe.state] += seconds
            active += seconds if probe.running else 0.0
            busy += probe.running * seconds
            crowding += probe.running**2 * seconds
        return UtilizationTotals(
            open=sum(times),
            starved=sum(seconds for state, seconds in enumerate(times) if state & STARVED),
            full=times[FULL] + times[FULL | STARVED],
            saturated=sum(seconds for state, seconds in enumerate(times) if state & SATURATED),
            short_of_calls=times[STARVED | SATURATED] + times[STARVED | SATURATED | FULL],
            short_of_room=times[STARVED | FULL],
            active=active,
            busy=busy,
            crowding=crowding,
            finished=self.finished,
            failed=self.failed,
            latency=self.latency,
        )

    def note_level(self, count: int) -> None:
        """A reader has left `count` elements in a buffer."""
        if self.lowest_level is None or count < self.lowest_level:
            self.lowest_level = count


class Probe:
    """How one stage that works ahead tells the tuner what holds it up, which a port cannot see from outside.

    It is made and used on the loop, and the first one of a pass starts the tuner.
    """

    __slots__ = ("_activity", "_clock", "_metrics", "_starts", "_utilization", "running", "since", "state")

    def __init__(self, metrics: StageMetrics, session: Session, activity: str = "work") -> None:
        self._metrics = metrics
        self._utilization = metrics.utilization(activity)
        self._clock = session.clock
        self._activity = session.activity
        self._starts: deque[tuple[int, float]] = deque()  # How many of the running calls began at each time.
        self.state = 0
        self.running = 0
        self.since = self._clock()  # When `state` and `running` were last added to the totals.
        self._utilization.probes.add(self)
        session.start_tuner()

    def set(self, condition: int, holds: bool) -> None:
        """Say whether `STARVED`, `SATURATED` or `FULL` holds now."""
        if holds != bool(self.state & condition):
            self._advance()
            self.state ^= condition
            self._activity.set()

    def calls(self, finished: int, running: int, saturated: bool) -> None:
        """Calls have finished or begun, so that `running` are now under way.

        Ends are matched with starts first in, first out. That gives the true mean latency without timing each call,
        and with less scatter when a few calls straggle.
        """
        now = self._advance()
        utilization = self._utilization
        starts = self._starts
        ending = max(min(finished, self.running), self.running - running)
        begun = running - self.running + ending
        utilization.started += finished + running - self.running
        while ending:
            count, started = starts.popleft()
            if count > ending:
                starts.appendleft((count - ending, started))
                count = ending
            utilization.latency += count * (now - started)
            ending -= count
        if begun:
            starts.append((begun, now))
        self.running = running
        self.state = self.state | SATURATED if saturated else self.state & ~SATURATED
        if finished:
            utilization.finished += finished
            self._activity.set()

    def call_failed(self) -> None:
        self._utilization.failed += 1

    def worked(self, seconds: float) -> None:
        """The stage has spent `seconds` on work of its own."""
        self._metrics.add_busy_time(seconds)

    def close(self) -> None:
        if self in self._utilization.probes:
            self._advance()
            self._utilization.started -= self.running
            self._utilization.probes.discard(self)

    def _advance(self) -> float:
        """Add the time since the last change to the totals, and return the present time."""
        now = self._clock()
        seconds = now - self.since
        self.since = now
        utilization = self._utilization
        utilization.times[self.state] += seconds
        if running := self.running:
            utilization.active += seconds
            utilization.busy += running * seconds
            utilization.crowding += running * running * seconds
        return now
