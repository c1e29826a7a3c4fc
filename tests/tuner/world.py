"""A simulated machine with two cores and a GIL, on which the real policy tunes a chain of parallel maps."""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import asyncpipe as ap
from asyncpipe._engine.limits import AUTOTUNE, Placement
from asyncpipe._engine.metrics import FULL, STARVED, Probe, StageMetrics
from asyncpipe._engine.session import Options, Session
from asyncpipe._report.explain import explain
from asyncpipe._tuner.load import Counters
from asyncpipe._tuner.policy import Policy
from asyncpipe._tuner.tuner import QUICK, SLOW
from asyncpipe._util.tasks import Wakeup

CORES = 2
TICK = 0.0025
START_UP = 0.3
STARTS = {"coroutine": (16, 16_384), "thread": (2, 1024), "process": (2, 16), "inline": (1, 1)}
HAND_OVER = {"coroutine": 15e-6, "thread": 60e-6, "process": 25e-6, "inline": 1e-6}  # with the GIL, for each call


@dataclass
class Job:
    place: str
    wait: float = 0.0
    cpu: float = 0.0  # without the GIL
    gil: float = 0.0
    slots: float = math.inf  # of a server, which queues the rest
    refuses_above: float = math.inf
    tail: float = 1.0  # how many times the calls under way the window must be, for stragglers not to idle them
    auto: bool = False


def _node(name):
    return SimpleNamespace(name=name, kind="map", serial=0, hidden=False, random=False)


def _soft_min(*rates):
    """Near a limit of the machine, things already slow down."""
    return sum(rate**-6 for rate in rates) ** (-1 / 6)


class Stage:
    def __init__(self, job, reader, world, fixed):
        self.job, self.world = job, world
        self.metrics = metrics = reader.child(0, _node(job.place))
        metrics.executor, metrics.busy_time, metrics.instances, metrics.element_bytes = job.place, 0.0, 1, 100
        start, most = STARTS[job.place]
        if job.place == "thread" and world.budget:
            start = int(world.budget)
        self.calls = metrics.limit("parallelism", fixed or AUTOTUNE, start, maximum=most)
        self.room = metrics.limit("buffer_size", fixed and 32 * fixed + 256, start)
        self.probe = Probe(metrics.gauge(), world)
        self.results = self.running = 0
        self.part = self.ready_at = 0.0
        if job.auto:
            metrics.choice = Placement(job.place, set())
            metrics.choice.listeners.add(self._move)

    def _move(self):
        place = self.metrics.executor = self.metrics.choice.executor
        start, self.calls.maximum = STARTS[place]
        self.calls.resize(start)
        self.ready_at = self.world.now + START_UP * (place == "process")

    def costs(self):
        """Seconds of a core and of this process's GIL, for each call. Crowds make both dearer."""
        job, place = self.job, self.metrics.executor
        crowding = 1 + self.running / (40_000 if place == "coroutine" else 2000)
        turns = 1 + 0.02 * min(self.running, 20) * (place == "thread")
        own = HAND_OVER[place] * crowding
        return own + job.cpu + job.gil * turns, own + job.gil * turns * (place != "process")

    def rate(self, speed):
        job, (cpu, gil) = self.job, self.costs()
        if not self.running or self.world.now < self.ready_at:
            return 0.0
        each = job.wait * self.world.jitter(self.running) + (job.cpu + job.gil) / speed + 1e-7
        return _soft_min(min(self.running, job.slots) / each, CORES * speed / cpu, speed / gil)


class World:
    def __init__(self, jobs, seed, *, step=0.0, noise=0.1, fixed=None, algorithm="hill_climb", budget=None):
        self.now, self.pulse, self.budget = 0.0, Wakeup(), budget
        self._random, self._weather = random.Random(seed), random.Random(-seed - 1)
        self._noise, self._drift, self.step = noise, 0.0, step
        self.consumer = reader = StageMetrics(_node("consumer"))
        self.stages = []
        for job, calls in reversed(list(zip(jobs, fixed or [None] * len(jobs), strict=True))):
            self.stages.insert(0, Stage(job, reader, self, calls))
            reader = self.stages[0].metrics
        self.vitals = Counters(0.0, 0.0, 0, 0.0, 0.0)
        self.policy = None if fixed else Policy(self.consumer, self.vitals, algorithm, CORES, budget)
        self._next_look, self._pause, self._appetite = 0.01, QUICK, 0.0

    def clock(self):
        return self.now

    def tune(self):
        """The policy is stepped by `run`."""

    def jitter(self, calls):
        return math.exp(self._random.gauss(0, 2 * self._noise / math.sqrt(calls)))

    def run(self, seconds):
        """Elements a second, the share of the time that the consumer waited, and cores in use."""
        before = self.vitals
        for _ in range(round(seconds / TICK)):
            self._tick()
            if self.policy is not None and self.now >= self._next_look:
                self.policy.step(self.vitals)
                if self.policy.plan_is_due:
                    list(self.policy.plan(1 << 32))
                self._pause = QUICK if self.policy.eager else min(2 * self._pause, SLOW)
                self._next_look = self.now + self._pause
        _, waited, delivered, cpu, _, workers = (a - b for a, b in zip(self.vitals, before, strict=True))
        return SimpleNamespace(rate=delivered / seconds, waiting=waited / seconds, cores=(cpu + workers) / seconds)

    def explain(self):
        session, vitals = Session(Options(cpu_budget=self.budget), 0, 0, {}), self.vitals
        session.journal.began, session.journal.ended = (0.0, 0.0, 0.0), (self.now, vitals.process_cpu, self.now)
        session.waited, session.delivered = vitals.waited, vitals.delivered
        for stage in self.stages:
            stage.metrics.total_time = stage.metrics.gauge().totals(self.now).starved
        with mock.patch("asyncpipe._report.facts.usable_cores", lambda: CORES):
            return explain(ap.range(0)._node, self.consumer, session)

    def _tick(self):
        self.now += TICK
        # The machine's speed wanders, by `noise` and over about 100 ms.
        self._drift = 0.975 * self._drift + self._weather.gauss(0, self._noise * math.sqrt(1 - 0.975**2))
        speed = math.exp(self._drift)
        rates = [stage.rate(speed) for stage in self.stages]
        costs = [stage.costs() for stage in self.stages]
        cores = sum(rate * cpu for rate, (cpu, _) in zip(rates, costs, strict=True)) / speed
        gil = sum(rate * gil for rate, (_, gil) in zip(rates, costs, strict=True)) / speed
        squeeze = max(1.0, cores / CORES, gil)
        process = loop = workers = 0.0
        done = []
        for stage, rate, (cpu, _) in zip(self.stages, rates, costs, strict=True):
            job, metrics, place = stage.job, stage.metrics, stage.metrics.executor
            count, stage.part = divmod(stage.part + rate / squeeze * TICK, 1)
            done.append(count := int(count))
            stage.results += count
            own, work = count * cpu / speed, count * (job.cpu + job.gil) / speed
            metrics.busy_time += stage.running * TICK if job.wait or work > 1e-4 * count else work
            metrics.cpu_time += work * (place in ("thread", "process"))
            metrics.gauge().failed += round(count * max(0.0, 1 - job.refuses_above / max(stage.running, 1)))
            workers += work * (place == "process")
            process += own - work * (place == "process")
            loop += own if place in ("coroutine", "inline") else (own - work) / 2
        waited, taken = self._consume(self.stages[-1])
        hungry = waited > 0
        for index in reversed(range(len(self.stages))):
            hungry = self._refill(index, done[index], hungry)
        gains = TICK, waited, taken, process, loop, workers
        self.vitals = Counters(*(a + b for a, b in zip(self.vitals, gains, strict=True)))

    def _consume(self, last):
        self._appetite += TICK / self.step if self.step else math.inf
        taken = self._take(last, min(self._appetite, last.results))
        unmet = max(0.0, self._appetite - taken - 1)
        self._appetite = min(self._appetite - taken, 1.0)
        return min(TICK, unmet * self.step) if self.step else TICK, taken

    def _take(self, stage, count):
        count = int(count)
        stage.results -= count
        stage.metrics.elements += count
        stage.metrics.buffered = stage.results
        stage.metrics.gauge().left(stage.results)
        return count

    def _refill(self, index, finished, starved):
        """Says whether the stage now waits for its input."""
        stage = self.stages[index]
        calls = stage.calls.value
        room = max(0, int((calls + stage.room.value - stage.results) / stage.job.tail))
        left, wanted = max(0, stage.running - finished), min(calls, room)
        need = max(0, wanted - left) + max(0, finished - stage.running)
        got = self._take(self.stages[index - 1], min(need, self.stages[index - 1].results)) if index else need
        stage.running = left + min(got, max(0, wanted - left))
        stage.probe.calls(finished, stage.running, stage.running >= calls)
        stage.probe.set(STARVED, starved)
        stage.probe.set(FULL, stage.running >= room)
        return got < need
