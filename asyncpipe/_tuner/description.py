"""Works out from a pass's totals what an element costs each stage: in time, on a core, and holding the GIL.

Clocks give the CPU time of the process and of the calls in threads, processes and coroutines. The rest of the process's
is shared out among the stages that had time to spend it. No clock shows who holds the GIL, so that is inferred.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.stage_group import BUFFER_SIZE, INPUTS_AHEAD, PARALLELISM, StageGroup, StageInfo
from asyncpipe._tuner.totals import StageTotals, Totals

BUSY = 0.7  # The share of the cores, or of the one core of the GIL, above which they may be what bounds a pass.
FULL = 0.92  # Above this, nothing is to be gained by asking more of them. Scheduling wastes the rest.
_FULL_IN_TURNS = 0.8  # Threads that take turns with the GIL waste more.

_LONGEST_HAND_OVER = 500e-6  # Seconds for each call. The process spends whatever is beyond that on other things.
_MOSTLY_WAITING = 0.25  # With a smaller share of CPU time, what a stage seems to use is the loop's cost of waking up.
_COMPUTING_CORES = 0.3  # Threads that use fewer cannot be what fills the GIL.
_GIL_LAG = 0.0015  # A thread keeps the GIL for up to 5 ms, so the loop's timers are then at least so late on average.
_LEAST_HAND_OVER_SHARE = 0.25  # What is left of an idle loop's hand-over once it is full.
_LAGS_IN_A_CALL = 1.5  # A call that waits finds the loop or the GIL taken so many times.

# The parent's work in moving an element to a process and back: a fixed time, and a time for its bytes.
_SENDING_SECONDS = 30e-6
_BYTES_A_SECOND = 1e9
_MOST_PROCESSES = 4096


class Cost(NamedTuple):
    """The immutable seconds that a stage spends on one element. `cpu` is a part of `time`, and `gil` of `cpu`."""

    time: float = 0.0
    cpu: float = 0.0
    gil: float = 0.0
    hand_over: float = 0.0  # The loop's, in starting a call that waits or runs elsewhere, and in waking up for its end.


class Range(NamedTuple):
    """The immutable value of a limit, and the values that the model may choose instead."""

    value: int
    minimum: int
    maximum: int

    @classmethod
    def fixed(cls, value: int) -> Range:
        return cls(value, value, value)


class StageFacts(NamedTuple):
    """All that the model is told of one group. Nobody changes it."""

    elements: float  # Given in the span of time that is described, and at least 1.
    cost: Cost
    inputs: list[StageGroup]
    inner: list[StageGroup]
    limits: Mapping[str, Range]  # Empty unless it works ahead.
    stages: int = 1  # How many work ahead at once. Each has the whole of every limit to itself.
    element_bytes: int = 0
    cycle_length: int = 0  # Of a parallel interleave.
    opening_time: float = 0.0  # Until one of its inputs gives a first element.
    inputs_so_far: int = 0  # It cannot read more at once than there are.
    call_size: int = 1  # The elements in one call of a map.


class Load(NamedTuple):
    """The immutable CPU use of a pass, in cores."""

    cores: float = 0.0  # Worker processes included.
    gil: float = 0.0
    gil_in_threads: float = 0.0

    @property
    def gil_is_full(self) -> bool:
        return self.gil > (_FULL_IN_TURNS if self.gil_in_threads > self.gil / 2 else FULL)


class Description(NamedTuple):
    """A pipeline as it behaved over some seconds. It never changes, and the methods describe it after a change."""

    consumer: StageGroup
    stages: dict[StageGroup, StageFacts]  # The consumer has an entry too.
    seconds: float
    load: Load
    loop_lag: float

    def changed(self, group: StageGroup, facts: StageFacts) -> Description:
        return self._replace(stages=self.stages | {group: facts})

    def with_limits(self, group: StageGroup, limits: Mapping[str, Range]) -> Description:
        facts = self.stages[group]
        return self.changed(group, facts._replace(limits={**facts.limits, **limits}))

    def untuned(self) -> Description:
        """With every limit fixed at its value."""
        stages = {
            group: facts._replace(limits={name: Range.fixed(each.value) for name, each in facts.limits.items()})
            for group, facts in self.stages.items()
        }
        return self._replace(stages=stages)

    def at_full_load(self) -> Description:
        """An idle loop wakes up for each call, and a full one deals with many at each turn."""
        share = min(1.0, max(self.load.gil, _LEAST_HAND_OVER_SHARE))
        return self._with_costs(lambda facts: facts.cost._replace(hand_over=share * facts.cost.hand_over))

    def unblocked(self) -> Description:
        """With parallel calls no longer delayed by what has made the loop late."""

        def cost(facts: StageFacts) -> Cost:
            if PARALLELISM not in facts.limits or facts.cycle_length:
                return facts.cost
            time = facts.cost.time
            lag = _LAGS_IN_A_CALL * self.loop_lag / facts.call_size
            return facts.cost._replace(time=min(time, max(facts.cost.cpu, time - lag)))

        return self._with_costs(cost)

    def _with_costs(self, cost: Callable[[StageFacts], Cost]) -> Description:
        return self._replace(stages={group: facts._replace(cost=cost(facts)) for group, facts in self.stages.items()})

    def prefetched(self, size: Range) -> Description:
        """With a buffer before the consumer."""
        facts = self.stages[self.consumer]
        buffer = StageGroup(StageInfo("prefetch"))
        stages = {
            self.consumer: facts._replace(inputs=[buffer]),
            buffer: StageFacts(facts.elements, Cost(), facts.inputs, [], {BUFFER_SIZE: size}),
        }
        return self._replace(stages=self.stages | stages)

    def in_processes(self, group: StageGroup) -> Description:
        """With the calls of a map that holds the GIL in as many worker processes as help."""
        facts = self.stages[group]
        cost = Cost(facts.cost.cpu, facts.cost.cpu, hand_over=self.sending_time(group))
        limits = {PARALLELISM: Range(1, 1, _MOST_PROCESSES)}
        return self.unblocked().changed(group, facts._replace(cost=cost, limits=limits))

    def sending_time(self, group: StageGroup) -> float:
        """What it would cost this process to have one of the group's elements computed in another."""
        facts = self.stages[group]
        argument_bytes = max((self.stages[source].element_bytes for source in facts.inputs), default=0)
        return _SENDING_SECONDS / group.metrics.call_size + (argument_bytes + facts.element_bytes) / _BYTES_A_SECOND


def describe(totals: Totals, machine_cores: float, *, own_loop: bool) -> Description:
    """With `own_loop`, the consumer runs on another thread than the stages. It works on any thread."""
    seconds = totals.counters.time
    consumer = next(iter(totals.stages))
    work = dict(totals.stages)
    work[consumer] = StageTotals(totals.counters.delivered, max(0.0, seconds - totals.counters.waited))
    costs = _CostSplitter(totals._replace(stages=work), machine_cores, own_loop).costs()

    load = Load()
    if seconds:
        counts = {group: _count(group, each) / seconds for group, each in work.items()}
        cores = sum(counts[group] * (cost.cpu + cost.hand_over) for group, cost in costs.items())
        gil = sum(counts[group] * (cost.gil + cost.hand_over) for group, cost in costs.items())
        threads = [group for group in costs if group.metrics.executor == "thread"]
        load = Load(cores, gil, sum(counts[group] * costs[group].gil for group in threads))
    knees_count = load.cores < BUSY * machine_cores and load.gil < BUSY  # Otherwise the CPU explains them.

    stages = {}
    for group, each in work.items():
        limits = dict(group.settings.limits) if _works_ahead(group, each) else {}
        opening_time = each.opening_latency / each.openings if each.openings else 0.0
        if INPUTS_AHEAD in limits:
            opening_time = limits[INPUTS_AHEAD].knowledge.latency or opening_time
        ranges = {name: _range(limit, knees_count and not group.parallel_inputs) for name, limit in limits.items()}
        if _is_parallel_map(group, each) and each.active:  # Its limit may have been lowered since it did this work.
            calls = ranges[PARALLELISM]
            in_use = min(int(each.latency / each.active), calls.maximum)
            ranges[PARALLELISM] = calls._replace(value=max(calls.value, in_use))
        stages[group] = StageFacts(
            elements=max(each.elements, 1),
            cost=costs[group],
            inputs=[source for source in group.inputs() if source in work],
            inner=[source for source in group.inner_datasets() if source in work],
            limits=ranges,
            stages=max(1, round(each.open / seconds)) if seconds else 1,
            element_bytes=group.sizer.element_bytes or _expected_bytes(group),
            cycle_length=group.parallel_inputs if limits else 0,
            opening_time=opening_time,
            inputs_so_far=sum(source.metrics.elements for source in group.inputs()),
            call_size=group.metrics.call_size,
        )
    return Description(consumer, stages, seconds, load, totals.counters.loop_lag)


def _expected_bytes(group: StageGroup) -> int:
    usage = group.metrics.buffer_usage
    return 0 if usage is None else usage.expected_size or 0


def _range(limit: Limit, knee_counts: bool) -> Range:
    if not limit.tunable:
        return Range.fixed(limit.value)
    knowledge = limit.knowledge
    useful = min(limit.maximum, knowledge.ceiling, knowledge.knee if knee_counts else math.inf)
    maximum = max(limit.minimum, round(useful))
    return Range(min(limit.value, maximum), limit.minimum, maximum)


def _works_ahead(group: StageGroup, totals: StageTotals) -> bool:
    """Plain calls on the loop take turns with all else, even where a task of their own makes them."""
    return totals.open > 0 and (group.metrics.executor != "inline" or bool(group.parallel_inputs))


def _is_parallel_map(group: StageGroup, totals: StageTotals) -> bool:
    return _works_ahead(group, totals) and PARALLELISM in group.settings.limits and not group.parallel_inputs


def _count(group: StageGroup, totals: StageTotals) -> float:
    """The number of elements that the group's times were spent on, and at least 1."""
    return max(totals.calls * group.metrics.call_size if _is_parallel_map(group, totals) else totals.elements, 1)


def call_seconds(group: StageGroup, own_time: float, latency: float) -> float:
    """Which of two totals is the time of a group's calls. Processes time theirs, which leaves out their start-up."""
    return own_time if group.metrics.executor == "process" and not group.parallel_inputs else latency


class _CostSplitter:
    """Shares out the CPU time of one span among the groups.

    It shares out no more than the calls have left. The time of coroutines is sampled, so it may itself be too high.
    """

    def __init__(self, totals: Totals, machine_cores: float, own_loop: bool) -> None:
        self._totals = totals
        self._machine_cores = machine_cores
        self._local = {group: each for group, each in totals.stages.items() if not group.metrics.is_remote}
        counters = totals.counters
        self._thread_cpu = self._measured_cpu("thread")
        self._loop_cpu = min(counters.loop_cpu, max(0.0, counters.process_cpu - self._thread_cpu))
        self._spare = max(0.0, counters.process_cpu - self._thread_cpu - self._measured_cpu("coroutine"))
        on_loop = max(0.0, self._loop_cpu - self._measured_cpu("coroutine"))
        self._loop_share = min(1.0, on_loop / self._spare) if self._spare else 1.0
        self._off_loop = next(iter(totals.stages)) if own_loop else None

    def costs(self) -> dict[StageGroup, Cost]:
        parallel = {group: each for group, each in self._local.items() if _is_parallel_map(group, each)}
        serial = {group: each.own_time for group, each in self._local.items() if group not in parallel}
        # Plain functions most likely compute all the time, while other stages and the consumer may be waiting.
        cpu = self._share_out({group: time for group, time in serial.items() if group.metrics.executor == "inline"})
        cpu |= self._share_out({group: time for group, time in serial.items() if group not in cpu})
        calls = sum(each.calls for each in parallel.values())
        hand_over = min(self._spare / calls, _LONGEST_HAND_OVER) if calls else 0.0

        costs = {}
        in_workers: set[StageGroup] = set()  # The groups that run in this machine's worker processes.
        for group, each in self._totals.stages.items():
            count = _count(group, each)
            if group in in_workers or (group.metrics.executor == "process" and group.info.opens_datasets):
                in_workers.update(list(group.children.values()))
            if group in parallel:
                costs[group] = self._call_cost(group, each)._replace(hand_over=hand_over / group.metrics.call_size)
            elif group in serial and cpu[group] < _MOSTLY_WAITING * each.own_time and group is not self._off_loop:
                costs[group] = Cost(each.own_time / count, hand_over=cpu[group] * self._loop_share / count)
            elif group in serial:
                gil = 0.0 if group is self._off_loop else cpu[group] * self._loop_share
                costs[group] = Cost(each.own_time / count, cpu[group] / count, gil / count)
            else:
                computes = group in in_workers and group.metrics.executor in (None, "inline")
                costs[group] = Cost(each.own_time / count, each.own_time / count if computes else 0.0)
        return costs

    def _measured_cpu(self, executor: str) -> float:
        return sum(each.cpu_time for group, each in self._local.items() if group.metrics.executor == executor)

    def _share_out(self, claims: dict[StageGroup, float]) -> dict[StageGroup, float]:
        """Meet the claims from the CPU time that is left. If that is too little, the largest are those that waited."""
        granted = {}
        for index, group in enumerate(sorted(claims, key=claims.__getitem__)):
            granted[group] = min(claims[group], self._spare / (len(claims) - index))
            self._spare -= granted[group]
        return granted

    def _call_cost(self, group: StageGroup, totals: StageTotals) -> Cost:
        count = _count(group, totals)
        limit = group.settings.limits[PARALLELISM]
        cpu = totals.cpu_time / count
        measured = call_seconds(group, totals.own_time, totals.latency) / count
        # What the tuner knows is out of date if the calls have since come to compute for longer than that.
        time = max(limit.knowledge.latency / group.metrics.call_size or measured, min(cpu, measured))
        match group.metrics.executor:
            case "coroutine":
                return Cost(time, cpu, cpu)
            case "thread":
                return Cost(time, cpu, cpu * self._gil_share(limit, totals))
            case "process":
                return Cost(time, cpu)
        return Cost(time)  # A user's executor may have its cores anywhere.

    def _gil_share(self, limit: Limit, totals: StageTotals) -> float:
        """How much of the CPU time of a stage's threads holds the GIL.

        If they get in each other's way or delay the loop, though cores are idle, then the GIL is full. So they hold it
        for all the time that the loop does not.
        """
        counters = self._totals.counters
        seconds = counters.time
        if not seconds or not totals.active:
            return 0.0
        if limit.knowledge.knee == math.inf and counters.loop_lag < _GIL_LAG:
            return 0.0
        # A stage may work in bursts, so what counts is the CPU in use while it does.
        own_cores = totals.cpu_time / min(seconds, totals.active)
        burst = own_cores - totals.cpu_time / seconds
        process_cores = counters.process_cpu / seconds + burst
        all_cores = process_cores + self._measured_cpu("process") / seconds
        if own_cores < _COMPUTING_CORES or process_cores < BUSY or all_cores > BUSY * self._machine_cores:
            return 0.0
        return min(1.0, max(0.0, 1 - self._loop_cpu / seconds) / (self._thread_cpu / seconds + burst))
