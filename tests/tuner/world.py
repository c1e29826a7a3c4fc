"""A simulated machine with two cores and a GIL, on which the real policy tunes a chain of parallel maps.

No pipeline runs. Each tick works out from the limits how many calls every stage finishes, and writes that into real
stage groups, as the engine would.
"""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import asyncpipe as ap
from asyncpipe._engine.limits import AUTOTUNE, Placement
from asyncpipe._engine.metrics import FULL, STARVED, Probe
from asyncpipe._engine.session import Instant, Options, Session
from asyncpipe._engine.stage_group import BUFFER_SIZE, PARALLELISM, StageGroup, StageInfo
from asyncpipe._report import bottleneck
from asyncpipe._report.explain import explain
from asyncpipe._tuner.stage_tuner import Counters
from asyncpipe._tuner.tuner import SHORTEST_PAUSE, Policy, next_pause

CORES = 2
TICK = 0.0025
PROCESS_START_UP = 0.3
RAM_BUDGET = 1 << 32
# For each executor, the calls at once with which it starts, and the most that it allows.
CALLS = {"coroutine": (16, 16_384), "thread": (2, 1024), "process": (2, 16), "inline": (1, 1)}
# For each executor, the seconds with the GIL that it takes to hand one call over.
HAND_OVER = {"coroutine": 15e-6, "thread": 60e-6, "process": 25e-6, "inline": 1e-6}


@dataclass
class Job:
    """What one map's function does. The times are the seconds of one call."""

    executor: str
    wait: float = 0.0
    cpu: float = 0.0  # Computing without the GIL.
    gil: float = 0.0
    slots: float = math.inf  # Those of a server, which queues the other calls.
    refuses_above: float = math.inf
    tail: float = 1.0  # How many times the calls under way the buffer must hold, for stragglers not to idle them.
    auto: bool = False  # Whether the tuner may choose another executor.


def _soft_min(*rates):
    """Near a limit of the machine, things already slow down."""
    return sum(rate**-6 for rate in rates) ** (-1 / 6)


class Stage:
    """A simulated parallel map, with `fixed` calls at once unless that is None."""

    def __init__(self, job, reader, world, fixed):
        self.job = job
        self.world = world
        self.group = reader.child((0, "map"), lambda: StageInfo(job.executor, "map", maps=True))
        self.group.sizer.element_bytes = 100
        self.metrics = self.group.metrics
        self.metrics.executor = job.executor
        self.metrics.busy_time = 0.0
        self.metrics.open_stages = 1
        first, most = CALLS[job.executor]
        if job.executor == "thread" and world.budget:
            first = int(world.budget)
        self.calls = self.group.settings.limit(PARALLELISM, fixed or AUTOTUNE, first, most)
        self.room = self.group.settings.limit(BUFFER_SIZE, 32 * fixed + 256 if fixed else AUTOTUNE, first)
        self.probe = Probe(self.metrics, world.session)
        self.results = 0
        self.running = 0
        self.part_of_a_call = 0.0  # What the last tick left over.
        self.ready_at = 0.0
        self.placement = Placement(job.executor, set()) if job.auto else None
        if job.auto:
            self.group.settings.placement = self.placement
            self.placement.listeners.add(self._move)

    @property
    def executor(self):
        return self.metrics.executor

    def _move(self):
        self.metrics.executor = self.placement.executor
        first, self.calls.maximum = CALLS[self.executor]
        self.calls.resize(first)
        self.ready_at = self.world.now + (PROCESS_START_UP if self.executor == "process" else 0.0)

    def costs(self):
        """The seconds of a core and of this process's GIL, for each call. Many calls at once make both dearer."""
        crowding = 1 + self.running / (40_000 if self.executor == "coroutine" else 2000)
        hand_over = HAND_OVER[self.executor] * crowding
        gil = self.job.gil
        if self.executor == "thread":  # Threads lose time in taking turns.
            gil *= 1 + 0.02 * min(self.running, 20)
        return hand_over + self.job.cpu + gil, hand_over + (0.0 if self.executor == "process" else gil)

    def rate(self, speed):
        """The calls that it would finish in a second if it had the machine to itself."""
        if not self.running or self.world.now < self.ready_at:
            return 0.0
        job = self.job
        cpu, gil = self.costs()
        latency = job.wait * self.world.jitter(self.running) + (job.cpu + job.gil) / speed + 1e-7
        return _soft_min(min(self.running, job.slots) / latency, CORES * speed / cpu, speed / gil)

    def work(self, rate, speed):
        """Make a tick's calls. Returns their number, and the CPU seconds of this process, its loop and its workers."""
        job = self.job
        count, self.part_of_a_call = divmod(self.part_of_a_call + rate * TICK, 1)
        count = int(count)
        self.results += count
        total = count * self.costs()[0] / speed
        in_calls = count * (job.cpu + job.gil) / speed
        self.metrics.busy_time += self.running * TICK if job.wait or in_calls > 1e-4 * count else in_calls
        self.metrics.utilization().failed += round(count * max(0.0, 1 - job.refuses_above / max(self.running, 1)))
        if self.executor in ("coroutine", "inline"):
            return count, total, total, 0.0
        self.metrics.cpu_time += in_calls
        in_workers = in_calls if self.executor == "process" else 0.0
        return count, total - in_workers, (total - in_calls) / 2, in_workers

    def take(self, wanted):
        """Give the reader up to `wanted` results, and say how many."""
        count = int(min(wanted, self.results))
        self.results -= count
        self.metrics.elements += count
        self.metrics.buffered = self.results
        self.metrics.utilization().note_level(self.results)
        return count

    def refill(self, source, finished, starved):
        """Start calls in place of the `finished` ones. Returns whether it now waits for its input, `source`."""
        calls = self.calls.value
        room = max(0, int((calls + self.room.value - self.results) / self.job.tail))
        still_running = max(0, self.running - finished)
        to_start = max(0, min(calls, room) - still_running)
        needed = to_start + max(0, finished - self.running)  # Short calls began and ended within the tick.
        got = needed if source is None else source.take(needed)
        self.running = still_running + min(got, to_start)
        self.probe.calls(finished, self.running, self.running >= calls)
        self.probe.set(STARVED, starved)
        self.probe.set(FULL, self.running >= room)
        return got < needed


class World:
    """A chain of `jobs`, and a consumer that spends `step` seconds on each element.

    The machine's speed wanders by `noise`. With `fixed`, the stages make so many calls at once, untuned.
    """

    def __init__(self, jobs, seed, *, step=0.0, noise=0.1, fixed=None, algorithm="hill_climb", budget=None):
        self.now = 0.0
        self.budget = budget
        self.step = step
        self.session = Session(Options(cpu_budget=budget), 0, 0, {})
        self.session.clock = lambda: self.now
        self.consumer = StageGroup(StageInfo("consumer"))
        self.stages = []
        reader = self.consumer
        for job, calls in reversed(list(zip(jobs, fixed or [None] * len(jobs), strict=True))):
            self.stages.insert(0, Stage(job, reader, self, calls))
            reader = self.stages[0].group
        self.counters = Counters(0.0, 0.0, 0, 0.0, 0.0)
        self.policy = None if fixed else Policy(self.consumer, self.counters, algorithm, CORES, budget)
        self._latency_random = random.Random(seed)
        self._speed_random = random.Random(-seed - 1)
        self._noise = noise
        self._log_speed = 0.0
        self._next_step = 0.01
        self._pause = SHORTEST_PAUSE
        self._appetite = 0.0  # The elements that the consumer is ready for.

    def jitter(self, calls):
        """A factor for the mean latency of so many calls."""
        return math.exp(self._latency_random.gauss(0, 2 * self._noise / math.sqrt(calls)))

    def run(self, seconds):
        """Gives the elements a second, the share of the time for which the consumer waited, and the cores in use."""
        before = self.counters
        for _ in range(round(seconds / TICK)):
            self._tick()
            if self.policy is not None and self.now >= self._next_step:
                self._tune()
        span = self.counters.since(before)
        cores = (span.process_cpu + span.worker_cpu) / seconds
        return SimpleNamespace(rate=span.delivered / seconds, waiting=span.waited / seconds, cores=cores)

    def explain(self):
        session = self.session
        session.timeline.began = Instant(0.0, 0.0, 0.0)
        session.timeline.ended = Instant(self.now, self.counters.process_cpu, self.now)
        session.consumer.waited = self.counters.waited
        session.consumer.delivered = self.counters.delivered
        for stage in self.stages:
            stage.metrics.total_time = stage.metrics.utilization().totals(self.now).starved
        with mock.patch.object(bottleneck, "usable_cores", lambda: CORES):
            return explain(ap.range(0)._node, self.consumer, session)

    def _tune(self):
        self.policy.step(self.counters)
        if self.policy.plan_is_due:
            list(self.policy.plan(RAM_BUDGET))
        self._pause = next_pause(self._pause, eager=self.policy.eager)
        self._next_step = self.now + self._pause

    def _tick(self):
        self.now += TICK
        kept = 0.975  # So the speed wanders over about 100 ms.
        self._log_speed = kept * self._log_speed + self._speed_random.gauss(0, self._noise * math.sqrt(1 - kept**2))
        speed = math.exp(self._log_speed)

        # If the stages together ask for more than the cores or the GIL can do, all slow down alike.
        rates = {stage: stage.rate(speed) for stage in self.stages}
        cores = sum(rate * stage.costs()[0] for stage, rate in rates.items()) / speed
        gil = sum(rate * stage.costs()[1] for stage, rate in rates.items()) / speed
        overload = max(1.0, cores / CORES, gil)
        finished, *cpu_times = zip(*(stage.work(rate / overload, speed) for stage, rate in rates.items()), strict=True)

        waited, taken = self._consume()
        starved = waited > 0
        for index in reversed(range(len(self.stages))):
            source = self.stages[index - 1] if index else None
            starved = self.stages[index].refill(source, finished[index], starved)
        increase = Counters(TICK, waited, taken, *map(sum, cpu_times))
        self.counters = Counters(*map(sum, zip(self.counters, increase, strict=True)))

    def _consume(self):
        """Returns the seconds for which the consumer waited in this tick, and the elements that it took."""
        last = self.stages[-1]
        if not self.step:
            return TICK, last.take(math.inf)
        self._appetite += TICK / self.step
        taken = last.take(self._appetite)
        unmet = max(0.0, self._appetite - taken - 1)
        self._appetite = min(self._appetite - taken, 1.0)
        return min(TICK, unmet * self.step), taken
