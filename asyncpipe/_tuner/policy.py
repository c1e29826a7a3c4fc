"""The decisions of one pass: when to plan, and how each stage follows the plan."""

import math
from collections.abc import Callable, Generator

from asyncpipe._engine.limits import CallKnowledge, Limit
from asyncpipe._engine.metrics import UtilizationTotals
from asyncpipe._engine.stage_group import BUFFER_SIZE, INPUTS_AHEAD, PARALLELISM, StageGroup
from asyncpipe._tuner.concurrency import ConcurrencyController
from asyncpipe._tuner.description import FULL, call_seconds, describe
from asyncpipe._tuner.knee import Contention
from asyncpipe._tuner.modelling import Budgets, PipelineModel
from asyncpipe._tuner.placement import CallTotals, ExecutorChooser
from asyncpipe._tuner.planner import Plan, Target, make_plan
from asyncpipe._tuner.room import BufferController
from asyncpipe._tuner.totals import Counters, RecentTotals

# The seconds between two plans. They double each time, and start again when the workload changes.
_FIRST_INTERVAL = 0.01
_LONGEST_INTERVAL = 60.0
_INTERVAL_ON_THE_MOVE = 0.16  # The longest while calls have moved
_ON_THE_MOVE_SECONDS = 0.7  # within so many seconds, which is how long it takes for the totals to show it.
_NEWS = 1.2  # A plan is out of date once a rate, a latency or a knee differs by this factor from what it assumed.
_MISCOUNT = 2

_EAGER_SECONDS = 0.4  # For so long after a change, steps come quickly.
_EAGER_BUFFER_SECONDS = 0.06
_SETTLING_SECONDS = 0.06  # For so long after calls have moved, buffers fill and empty for that reason alone.
_MAJOR_USE = 0.2  # A stage has a part in filling the CPU if it uses this share of what the greatest user does.
# If timers are late by more than usual and this share of a coroutine's latency, much of that may be the loop's queue.
_USUAL_LAG = 0.002
_QUEUEING_LAG = 0.2
_MOSTLY_COMPUTING = 0.7  # Calls that compute for this share of their time hide no shorter latency worth a probe.


class Policy:
    """Takes all the decisions for one pass, from the groups' metrics and the `Counters` that it is given.

    It never touches a limit that the user has fixed. It is used on the pipeline's loop, but reads no clock and starts
    no task.
    """

    def __init__(
        self,
        consumer: StageGroup,
        counters: Counters,
        algorithm: str,
        machine_cores: float,
        count_descriptors: Callable[[], float],
        *,
        own_loop: bool = False,
    ) -> None:
        self.pipeline: PipelineModel | None = None  # Of the last complete plan.
        self.interval = _FIRST_INTERVAL  # From the next plan to the one after it.
        self._algorithm = algorithm
        self._count_descriptors = count_descriptors
        self._machine_cores = machine_cores
        self._own_loop = own_loop
        self._now = counters.time
        self._recent = RecentTotals(consumer, counters)
        self._tuners: dict[StageGroup, _StageTuner] = {}
        self._plan: Plan = {}
        self._next_plan = counters.time
        # What the last plan assumed.
        self._planned_rate = 0.0
        self._planned_knowledge: dict[Limit, CallKnowledge] = {}
        self._observe(counters)

    @property
    def eager(self) -> bool:
        """Whether some setting is on the move, so that the next step should come soon."""
        return any(tuner.is_eager(self._now) for tuner in self._tuners.values())

    @property
    def plan_is_due(self) -> bool:
        if not self._tuners or not self._recent.totals.counters.time:
            return False
        # Where few elements were counted, one more or less says nothing.
        noise = _MISCOUNT / self._recent.totals.counters.time
        if self._now >= self._next_plan or _differ(self._rate(), self._planned_rate, noise):
            return True
        for limit, knowledge in self._knowledge().items():
            if any(map(_differ, knowledge, self._planned_knowledge.get(limit, CallKnowledge()))):
                return True
        return False

    def step(self, counters: Counters) -> None:
        self._now = counters.time
        self._recent.update(counters)
        self._observe(counters)
        if not self.plan_is_due:  # Otherwise the targets may be wrong, and the new ones are about to come.
            self.follow_plan()

    def plan(self, budgets: Budgets) -> Generator[None, None, None]:
        """Make one plan and follow it, in short steps between which the caller may let other tasks run."""
        if self._now - self._calls_moved_at() < _ON_THE_MOVE_SECONDS:  # Costs for each element change with the load.
            self.interval = min(self.interval, _INTERVAL_ON_THE_MOVE)
            self._next_plan = min(self._next_plan, self._now)
        if self._now >= self._next_plan:
            self._next_plan = self._now + self.interval
            self.interval = min(2 * self.interval, _LONGEST_INTERVAL)
        self._planned_rate = self._rate()
        self._planned_knowledge = self._knowledge()
        description = describe(self._recent.totals, self._machine_cores, own_loop=self._own_loop)
        yield
        pipeline = PipelineModel(description, budgets)
        self._plan = yield from make_plan(pipeline, self._algorithm)
        self.pipeline = pipeline
        self.follow_plan()

    def follow_plan(self) -> None:
        if self.pipeline is not None:
            loop_lag = self._recent.totals.counters.loop_lag
            for tuner in self._tuners.values():
                tuner.steer(self._now, loop_lag, self._plan, self.pipeline, self._count_descriptors)

    def _observe(self, counters: Counters) -> None:
        recent = self._recent.totals.counters
        loop_is_full = recent.loop_cpu > FULL * recent.time
        is_settled = counters.time - self._calls_moved_at() > _SETTLING_SECONDS
        for group in self._recent.totals.stages:
            work = group.metrics.utilizations.get("work")
            if work is None or not work.probes:  # None of its stages works ahead now.
                continue
            if group not in self._tuners:
                self._tuners[group] = _StageTuner(group, counters.time)
            if self._tuners[group].observe(counters, self.pipeline, loop_is_full=loop_is_full, is_settled=is_settled):
                self.interval = _FIRST_INTERVAL
                self._next_plan = counters.time
                self._recent.forget_quickly()

    def _calls_moved_at(self) -> float:
        moves = (each.changed_at for tuner in self._tuners.values() for each in tuner.calls.values())
        return max(moves, default=-math.inf)

    def _rate(self) -> float:
        counters = self._recent.totals.counters
        return counters.delivered / counters.time

    def _knowledge(self) -> dict[Limit, CallKnowledge]:
        return {each.limit: each.limit.knowledge for tuner in self._tuners.values() for each in tuner.calls.values()}


class _StageTuner:
    """Keeps a controller for each setting of one group that may be tuned. It is stepped on the loop."""

    def __init__(self, group: StageGroup, now: float) -> None:
        self.calls: dict[str, ConcurrencyController] = {}  # By the name of the limit.
        self._group = group
        self._buffer: BufferController | None = None
        self._chooser: ExecutorChooser | None = None
        self._executor = group.metrics.executor
        self._executor_since = now
        self._last_contention = Contention.NONE

    def is_eager(self, now: float) -> bool:
        if self._buffer is not None and now - self._buffer.changed_at < _EAGER_BUFFER_SECONDS:
            return True
        moves = [each.changed_at for each in self.calls.values()]
        return now - max(moves, default=self._executor_since if self._chooser else -math.inf) < _EAGER_SECONDS

    def observe(
        self, counters: Counters, pipeline: PipelineModel | None, *, loop_is_full: bool, is_settled: bool
    ) -> bool:
        """Returns whether the workload has changed."""
        group = self._group
        metrics = group.metrics
        now = counters.time
        totals = metrics.utilization().totals(now)
        if group.settings.placement is None:
            self._chooser = None
        else:
            self._chooser = self._chooser or ExecutorChooser(group, group.settings.placement, now - totals.open)
            call_time = metrics.busy_time or 0.0
            self._chooser.step(CallTotals(now, totals.finished, call_time, metrics.cpu_time, totals.starved), pipeline)

        has_changed = metrics.executor != self._executor
        if has_changed:  # What was learnt of the old executor is useless.
            self._executor = metrics.executor
            self._executor_since = now
            self.calls.clear()
        cpu_is_full = pipeline is not None and _cpu_is_full(pipeline)
        self._last_contention = self._contention(pipeline, loop_is_full=loop_is_full)
        calls = totals._replace(latency=call_seconds(group, metrics.busy_time or 0.0, totals.latency))
        has_changed |= self._observe_calls(PARALLELISM, "work", calls, now, self._last_contention)
        if group.parallel_inputs:
            opening = metrics.utilization("opening").totals(now)
            has_changed |= self._observe_calls(INPUTS_AHEAD, "opening", opening, now, Contention.NONE)

        limit = self._tunable(BUFFER_SIZE)
        if limit is None:
            self._buffer = None
        elif self._buffer is None or self._buffer.limit is not limit:
            self._buffer = BufferController(limit, group, totals, counters)
        else:
            self._buffer.observe(counters, totals, may_grow=is_settled and not cpu_is_full and not loop_is_full)
        return has_changed

    def steer(
        self, now: float, loop_lag: float, plan: Plan, pipeline: PipelineModel, count_descriptors: Callable[[], float]
    ) -> None:
        facts = pipeline.description.stages.get(self._group)
        if facts is None:
            return
        may_probe = facts.cost.cpu < _MOSTLY_COMPUTING * facts.cost.time
        for controller in self.calls.values():
            if controller.limit in plan:
                if may_probe and self._may_queue_unseen(controller.limit, loop_lag):
                    controller.suspect_queue(now)
                controller.steer(now, plan[controller.limit], count_descriptors, may_probe=may_probe)
        if self._buffer is not None:
            self._buffer.steer(plan.get(self._buffer.limit, Target(1, "")))

    def _contention(self, pipeline: PipelineModel | None, *, loop_is_full: bool) -> Contention:
        if pipeline is None or self._group not in pipeline.nodes or not (loop_is_full or _cpu_is_full(pipeline)):
            return Contention.NONE
        use = pipeline.time_with_gil if pipeline.gil_time > pipeline.cores_time else pipeline.cpu_time
        if use(self._group) < _MAJOR_USE * max(map(use, pipeline.nodes)):
            return Contention.OTHERS
        return Contention.LOOP if loop_is_full and self._executor == "coroutine" else Contention.CORES

    def _may_queue_unseen(self, limit: Limit, loop_lag: float) -> bool:
        """While the loop is full, calls that come to wait less just queue for longer, so their latency hides that."""
        is_late = loop_lag > _USUAL_LAG + _QUEUEING_LAG * limit.knowledge.latency
        return is_late and self._last_contention is Contention.LOOP

    def _observe_calls(
        self, name: str, activity: str, totals: UtilizationTotals, now: float, contention: Contention
    ) -> bool:
        """New inner datasets may bring another limit, which needs another controller."""
        group = self._group
        limit = self._tunable(name)
        if limit is None:
            self.calls.pop(name, None)
            return False
        if name in self.calls and self.calls[name].limit is limit:
            return self.calls[name].observe(now, totals, contention)
        self.calls[name] = ConcurrencyController(
            limit,
            group.metrics.utilization(activity),
            totals,
            now,
            # One read of an interleave gives any number of elements, so its latency says nothing.
            finds_knee=name == INPUTS_AHEAD or not group.parallel_inputs,
            extra_calls=group.parallel_inputs if name == INPUTS_AHEAD else 0,
        )
        return False

    def _tunable(self, name: str) -> Limit | None:
        limit = self._group.settings.limits.get(name)
        return limit if limit is not None and limit.tunable and limit.minimum < limit.maximum else None


def _cpu_is_full(pipeline: PipelineModel) -> bool:
    load = pipeline.description.load
    return load.gil_is_full or load.cores > FULL * pipeline.budgets.machine_cores


def _differ(first: float, second: float, noise: float = 0.0) -> bool:
    return not math.isclose(first, second, rel_tol=1 - 1 / _NEWS, abs_tol=noise)
