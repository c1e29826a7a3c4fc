"""The tuner of one pass. `Tuner` reads the clocks and keeps its own cost small, and `Policy` takes the decisions."""

import asyncio
import concurrent.futures
import math
import os
import sys
from collections.abc import Callable, Generator
from time import perf_counter, process_time, thread_time
from typing import Any, ClassVar

from asyncpipe._engine.session import Session, TimelineEntry
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._tuner.model_store import ModelStore
from asyncpipe._tuner.planner import Planner
from asyncpipe._tuner.stage_tuner import NEGLIGIBLE_WAIT, Conditions, Counters, StageTuner
from asyncpipe._util import threads
from asyncpipe._util.machine import SystemLoad, usable_cores
from asyncpipe.autotune import Model

# The seconds between two steps: the shortest while settings are on the move, and up to the longest once they rest.
SHORTEST_PAUSE = 0.0125
LONGEST_PAUSE = 0.125

# The tuner's own cost. Steps and plans each get a share of a core, and some CPU seconds in advance for a quick start.
_CPU_SHARE = 0.004
_STEPPING_ADVANCE = 0.02
_PLANNING_ADVANCE = 0.005
_PLANNING_TURN = 0.001  # The seconds for which a plan holds the loop at once.

# Smoothing.
_LOAD_TIME_CONSTANT = 0.06  # Seconds.
_LONGEST_WORKER_TIME_CONSTANT = 0.4  # Workers report their CPU time only with each chunk, so it needs more smoothing.
_LEAST_CONSUMER_WEIGHT = 0.3
_LAG_WEIGHT = 0.1

_LEAST_BUDGET_SHARE = 0.25  # A plan gets this share of the cores, however much of them other work uses.
_LONGEST_SAVE_INTERVAL = 10.0

# Each call may hold a socket, so limits stop rising before the descriptors run out.
_FEW_DESCRIPTORS = 8192  # A process that may have more is not watched.
_MANY_CALLS = 32  # Nor is one whose limits are all below this.
_MOST_DESCRIPTORS_USED = 0.4  # Up to this share, the calls could be doubled.
_DESCRIPTOR_INTERVAL = 0.04  # Seconds between two counts.


class Tuner:
    """The coroutine that tunes one pass and records its timeline. It is made and run on the pipeline's loop.

    It uses under 1% of a core, holds the loop for about a millisecond at a time, and sets no timer while no stage
    moves. With `autotune=None` it only records the timeline.
    """

    def __init__(
        self,
        consumer: StageGroup,
        session: Session,
        store: ModelStore | None,
        wait_at_close: Callable[[concurrent.futures.Future[Any]], None],
    ) -> None:
        """`consumer` is the root of the groups. `wait_at_close` is given each save that is started on a thread."""
        self._consumer = consumer
        self._session = session
        self._store = store
        self._wait_at_close = wait_at_close
        self._groups = self._walk_groups()  # As of the last step.
        self._worker_cpu = _WorkerCpu()
        options = session.options
        now = session.clock()
        self._policy: Policy | None = None
        if options.autotune:
            self._policy = Policy(consumer, self._read_counters(), options.autotune, usable_cores(), options.cpu_budget)
        self._plan: Generator[None, None, None] | None = None  # The one that is under way.
        self._stepping = _CpuAllowance(_STEPPING_ADVANCE, now)
        self._planning = _CpuAllowance(_PLANNING_ADVANCE, now)
        self._next_save = now
        self._next_descriptor_count = now
        self._short_of_descriptors = False

    @property
    def model(self) -> Model | None:
        """The model of the last complete plan."""
        return self._policy.planner.model if self._policy else None

    async def run(self) -> None:
        """Step and plan until cancelled."""
        session = self._session
        timeline = session.timeline
        pause = SHORTEST_PAUSE
        while True:
            started = thread_time()
            eager = self._step()
            cost = thread_time() - started
            timeline.tuner_cpu += cost
            pause = next_pause(pause, eager=eager)
            due = session.clock() + max(pause, self._stepping.spend(cost, session.clock()))
            await self._work_on_plan(due)
            activity = session.activity.wait()
            await asyncio.sleep(due - session.clock())
            lag = max(0.0, session.clock() - due)
            timeline.loop_lag = _mix(timeline.loop_lag, lag, _LAG_WEIGHT)
            await activity  # While no stage moves, there is no timer and so no cost.

    def close(self) -> None:
        """Let go of the plan and of the stages' context. `model` keeps working."""
        self._plan = None
        self._wait_at_close = lambda save: None

    def _step(self) -> bool:
        """Returns whether the next step should come soon."""
        policy = self._policy
        if policy is None:
            self._groups = self._walk_groups()
        else:
            counters = self._read_counters()
            self._count_descriptors()
            policy.step(counters, short_of_descriptors=self._short_of_descriptors)
            self._groups = policy.groups
        self._record_settings()
        return policy is not None and policy.eager

    async def _work_on_plan(self, until: float) -> None:
        """Plan for as long as the allowance lasts. What is left of the plan waits until after the next step."""
        session = self._session
        if self._policy is not None and self._plan is None and self._policy.plan_is_due:
            self._plan = self._policy.plan(session.budget.size())
        while self._plan is not None and self._planning.is_available(session.clock()):
            started = thread_time()
            deadline = perf_counter() + _PLANNING_TURN
            for _ in self._plan:
                if perf_counter() > deadline:
                    break
            else:
                self._plan = None
                self._save_if_due()
            cost = thread_time() - started
            session.timeline.tuner_cpu += cost
            self._planning.spend(cost, session.clock())
            if session.clock() >= until:
                return
            await asyncio.sleep(0)

    def _walk_groups(self) -> list[StageGroup]:
        return [group for last in self._consumer.children.values() for group in last.walk()]

    def _read_counters(self) -> Counters:
        consumer = self._session.consumer
        now = self._session.clock()
        waiting_since = consumer.waiting_since  # It is read once, since the consumer's thread may clear it.
        waited = consumer.waited
        if waiting_since is not None:
            waited += max(0.0, now - waiting_since)
        worker_cpu = self._worker_cpu.update(self._groups)
        return Counters(now, waited, consumer.delivered, process_time(), thread_time(), worker_cpu)

    def _count_descriptors(self) -> None:
        now = self._session.clock()
        if now < self._next_descriptor_count:
            return
        self._next_descriptor_count = now + _DESCRIPTOR_INTERVAL
        limits = (limit for group in self._groups for limit in group.settings.limits.values())
        has_many_calls = any(limit.tunable and limit.value >= _MANY_CALLS for limit in limits)
        self._short_of_descriptors = has_many_calls and descriptors_used() >= _MOST_DESCRIPTORS_USED

    def _elapsed(self) -> float:
        """The seconds since the pass began."""
        began = self._session.timeline.began
        return self._session.clock() - began.loop if began else 0.0

    def _record_settings(self) -> None:
        timeline = self._session.timeline
        elapsed = self._elapsed()
        if not timeline.is_due(elapsed):
            return
        settings = {}
        for group in self._groups:
            for name, limit in group.settings.limits.items():
                if limit.tunable:
                    settings[group, name] = limit.value
            if group.metrics.buffer_usage is not None:
                settings[group, "buffered"] = group.metrics.buffered or 0
        timeline.add(TimelineEntry(elapsed, self._session.consumer.delivered, settings))

    def _save_if_due(self) -> None:
        """Save at doubling intervals, so that even a run that is killed early leaves a model."""
        now = self._session.clock()
        model = self.model
        if self._store is not None and model is not None and now >= self._next_save:
            self._next_save = now + min(self._elapsed(), _LONGEST_SAVE_INTERVAL)
            self._wait_at_close(threads.submit(self._store.save, model, self._consumer.tuned_settings()))


class Policy:
    """Takes all the decisions for one pass, from the groups' metrics and the `Counters` that it is given.

    Its `Planner` proposes settings. A `StageTuner` for each group that works ahead steps toward them, and keeps what
    measurement bears out. It is used on the pipeline's loop, but reads no clock and starts no task.
    """

    def __init__(
        self, consumer: StageGroup, counters: Counters, algorithm: str, machine_cores: float, cpu_budget: float | None
    ) -> None:
        """Without a `cpu_budget`, the pass shares the machine's cores with all else that this process does."""
        self.planner = Planner(consumer, algorithm, counters.time)
        self.groups: list[StageGroup] = []  # As of the last step, each before its inputs.
        self._consumer = consumer
        self._monitor = _LoadMonitor(counters, machine_cores, cpu_budget)
        self._tuners: dict[StageGroup, StageTuner] = {}

    @property
    def eager(self) -> bool:
        """Whether some setting is on the move, so that the next step should come soon."""
        return any(tuner.eager for group, tuner in self._tuners.items() if group.metrics.open_stages)

    @property
    def plan_is_due(self) -> bool:
        return bool(self._tuners) and self.planner.is_due(self._monitor.counters.time)

    def step(self, counters: Counters, *, short_of_descriptors: bool = False) -> None:
        monitor = self._monitor
        planner = self.planner
        monitor.update(counters, self._call_cores())
        conditions = Conditions(monitor.counters, monitor.load, monitor.consumer_waiting, short_of_descriptors)
        self.groups = [self._consumer]
        for group in self.groups:
            self.groups += group.children.values()
            work = group.metrics.utilizations.get("work")
            if work is None or not work.probes:  # None of its stages works ahead now.
                continue
            if group not in self._tuners:
                self._tuners[group] = StageTuner(group, counters.time)
            tuner = self._tuners[group]
            tuner.step(conditions, planner.proposals, planner.reason)
            if tuner.calls is not None:
                changed = tuner.calls.take_workload_change()
                planner.check_proposal(tuner.calls.limit, counters.time, workload_changed=changed)

    def plan(self, ram_budget: int) -> Generator[None, None, None]:
        """Make one plan, in short steps between which the caller may let other tasks run."""
        monitor = self._monitor
        yield from self.planner.plan(
            monitor.counters.time,
            monitor.load,
            self._tuners,
            consumer_time=monitor.consumer_time,
            cpu_budget=monitor.cores_for_pass(self._call_cores()),
            ram_budget=ram_budget,
        )

    def _call_cores(self) -> float:
        return sum(tuner.cores for tuner in self._tuners.values())


class _LoadMonitor:
    """Turns readings of `Counters` into moving averages of the last moments. It is used on the loop.

    A `cpu_budget` that the user gave is this pass's own, so only the loop and the pass's calls count against it. The
    default budget is shared, so the whole process and all its workers count.
    """

    def __init__(self, counters: Counters, machine_cores: float, cpu_budget: float | None) -> None:
        self.counters = counters  # The latest.
        self.load = SystemLoad(0.0, 0.0, 0.0, min(cpu_budget or machine_cores, machine_cores), machine_cores)
        self.consumer_time = 0.0  # The seconds that the consumer itself spends on one element.
        self._budget_is_shared = cpu_budget is None
        self._began = counters.time
        self._waiting_share = 1.0
        self._worker_cores = 0.0

    @property
    def consumer_waiting(self) -> bool:
        return self._waiting_share > NEGLIGIBLE_WAIT

    def update(self, counters: Counters, call_cores: float) -> None:
        """`call_cores` is what the calls of this pass have lately used."""
        span = counters.since(self.counters)
        seconds = span.time
        if seconds <= 0:
            return
        is_first = self.counters.time == self._began
        self.counters = counters
        weight = 1.0 if is_first else _weight(seconds, _LOAD_TIME_CONSTANT)
        # Early in a pass there is little to average over, and a long time constant would hide the workers.
        worker_time_constant = min(
            max(_LOAD_TIME_CONSTANT, (counters.time - self._began) / 2), _LONGEST_WORKER_TIME_CONSTANT
        )
        self._worker_cores = _mix(self._worker_cores, span.worker_cpu / seconds, _weight(seconds, worker_time_constant))
        process_cores = span.process_cpu / seconds
        loop_cores = span.loop_cpu / seconds
        used_cores = process_cores + self._worker_cores if self._budget_is_shared else loop_cores + call_cores
        self.load = self.load._replace(
            process_cores=_mix(self.load.process_cores, process_cores, weight),
            loop_cores=_mix(self.load.loop_cores, loop_cores, weight),
            used_cores=_mix(self.load.used_cores, used_cores, weight),
        )
        self._waiting_share = _mix(self._waiting_share, min(1.0, max(0.0, span.waited / seconds)), weight)
        if span.delivered:
            consumer_time = max(0.0, seconds - span.waited) / span.delivered
            self.consumer_time = _mix(self.consumer_time, consumer_time, max(weight, _LEAST_CONSUMER_WEIGHT))

    def cores_for_pass(self, call_cores: float) -> float:
        """The part of the budget that other work leaves to this pass."""
        load = self.load
        if not self._budget_is_shared:
            return load.cpu_budget
        others = max(0.0, load.used_cores - (load.loop_cores + call_cores))
        return max(load.cpu_budget - others, _LEAST_BUDGET_SHARE * load.cpu_budget)


class _WorkerCpu:
    """Adds the CPU time of one pass's worker processes to a total that all passes share, since they share the cores.

    It is used on that pass's loop. Two loops may lose an addition between them, which spoils only one reading.
    """

    _total: ClassVar[float] = 0.0

    def __init__(self) -> None:
        self._seen: dict[StageGroup, float] = {}

    def update(self, groups: list[StageGroup]) -> float:
        """Returns the total in seconds."""
        for group in groups:
            cpu_time = group.metrics.cpu_time
            if group.metrics.executor == "process":
                _WorkerCpu._total += cpu_time - self._seen.get(group, cpu_time)
            if cpu_time:
                self._seen[group] = cpu_time
        return _WorkerCpu._total


class _CpuAllowance:
    """A token bucket of CPU seconds, which holds up to `advance` and refills at `_CPU_SHARE`. Used on the loop."""

    def __init__(self, advance: float, now: float) -> None:
        self._advance = advance
        self._left = advance
        self._refilled_at = now

    def spend(self, seconds: float, now: float) -> float:
        """Returns how long to wait before spending more."""
        refill = _CPU_SHARE * (now - self._refilled_at)
        self._left = min(self._advance, self._left + refill) - seconds
        self._refilled_at = now
        return max(0.0, -self._left / _CPU_SHARE)

    def is_available(self, now: float) -> bool:
        return self.spend(0.0, now) == 0


def next_pause(pause: float, *, eager: bool) -> float:
    """The seconds until the next step, if the last one came after `pause`."""
    return SHORTEST_PAUSE if eager else min(2 * pause, LONGEST_PAUSE)


def descriptors_used() -> float:
    """The open file descriptors as a share of the most that the process may have, or 0 if it may have plenty."""
    if sys.platform == "win32":
        return 0.0
    most = os.sysconf("SC_OPEN_MAX")
    try:
        return len(os.listdir("/dev/fd")) / most if 0 < most <= _FEW_DESCRIPTORS else 0.0
    except FileNotFoundError:
        return 0.0
    except OSError:  # There is none left even for the listing.
        return 1.0


def _weight(seconds: float, time_constant: float) -> float:
    """The weight in an exponential moving average of a sample that covers `seconds`."""
    return 1 - math.exp(-seconds / time_constant)


def _mix(mean: float, sample: float, weight: float) -> float:
    return mean + weight * (sample - mean)
