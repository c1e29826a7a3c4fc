"""Tunes one stage group: its calls at once within the budgets, its buffer, and its executor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.metrics import UtilizationTotals
from asyncpipe._engine.stage_group import BUFFER_SIZE, INPUTS_AHEAD, PARALLELISM, StageGroup
from asyncpipe._tuner.concurrency import (
    COMPUTING_CORES,
    LOOP_FILLING_CALLS,
    SHRINK_DELAY_WHILE_WAITING,
    ConcurrencyController,
    Decision,
    Guidance,
    Measurement,
)
from asyncpipe._tuner.placement import CallTotals, ExecutorChooser
from asyncpipe._util.machine import ONE_CORE, SystemLoad

NEGLIGIBLE_WAIT = 0.004  # A reader that waits for a smaller share of its time is served well enough.
CORES_ARE_FULL = "the cores are in full use"
MEMORY_IS_FULL = "ram_budget has no room for more"

_RECENT_SECONDS = 1.0  # The time constant of a stage's recent CPU use and of its reader's recent demand.
_PROCESS_WARM_UP = 1.0  # Seconds from a change until worker processes are measured.
_SPARE_THREADS = 4  # A stage that holds the GIL is assumed to have at most so many threads more than there are cores.

# Measuring a stage's CPU use.
_CPU_SAMPLE_SECONDS = 0.03
_PEAK_DECAY = 0.98  # What is left of the highest CPU share of a call after each sample.
_LEAST_CORES_PER_CALL = 1e-6

# Ceilings.
_STRICT_BUDGET_SLACK = 1.15  # Measured cores are noisy, so calls may seem to pass a `cpu_budget` by this factor.
_MACHINE_BUDGET_SLACK = 1.3  # A process costs memory and a start, so one more must have most of a core to itself.
_LEAST_BUDGET_SHARE = 0.02
_DISTANT_CEILING = 4  # A ceiling of more than so many times the limit is beyond the reach of one step.
_COMPUTING_CALL = 0.5  # A call computes, and does not mostly wait, if it uses this share of a core.
_NEGLIGIBLE_THREAD = 0.2  # So small a share of one thread's work is not worth another thread.
_NEGLIGIBLE_CORE = 0.1

# Sizing a buffer.
_SIZING_SECONDS = 0.04  # The least time between two changes.
_SMALLEST_BUFFER = 2
_ALWAYS_ALLOWED_BUFFER = 8
_MOST_BUFFERED_SECONDS = 1.0  # A buffer may grow to hold the output of so many seconds,
_STRAGGLER_LATENCIES = 16  # or so many times the calls at once, since a straggler can take that many latencies.
_STALLED = 0.5  # A map that lacks room for this share of the time, and gives nothing, stands behind a straggler.
_FULL_SHARE = 0.01  # A larger buffer gains at most the share of the time for which this one is full.
_STARVED_PENALTY = 3  # A buffer that is mostly empty has a slow producer, so it must be full for longer to count.
_GROWTH_BYTES_A_SECOND = 100e6  # Filling fresh memory slows the stages, which must not pass for a lack of room.
_FIRST_SHRINK_DELAY = 0.5  # Seconds without a wait before it shrinks. They grow whenever that proves too soon.
_SHRINK_DELAY_BACKOFF = 4
_LONGEST_SHRINK_DELAY = 120.0


class Counters(NamedTuple):
    """An immutable reading of the running totals of the consumer and the process. All but `delivered` are seconds."""

    time: float  # By the loop's clock.
    waited: float  # By the consumer.
    delivered: int
    process_cpu: float
    loop_cpu: float
    worker_cpu: float = 0.0  # In the worker processes of all the pipelines of this process.

    def since(self, earlier: Counters) -> Counters:
        return Counters._make(now - then for now, then in zip(self, earlier, strict=True))


class Conditions(NamedTuple):
    """The immutable state of the whole pass at one step of the tuner."""

    counters: Counters
    load: SystemLoad  # Of the last moments.
    consumer_waiting: bool
    short_of_descriptors: bool

    @property
    def now(self) -> float:
        return self.counters.time


class StageTuner:
    """Tunes one stage group that works ahead. It is stepped on the pipeline's loop.

    It keeps a controller for each setting of the group that may be tuned, and tells those what they cannot see for
    themselves: the model's proposal, the reader's demand, and the ceiling that the budgets set. It never touches a
    limit that the user has fixed.
    """

    def __init__(self, group: StageGroup, now: float) -> None:
        self.group = group
        self.calls: ConcurrencyController | None = None
        self._inputs_ahead: ConcurrencyController | None = None
        self._buffer: _BufferSizer | None = None
        self._chooser: ExecutorChooser | None = None
        self._utilization = group.metrics.utilization()
        self._executor = group.metrics.executor  # The one that `calls` was made for.
        self._cpu = _CpuUse(now, group.metrics.cpu_time, self._utilization.totals(now))
        self._demand = _Demand(now, group.metrics.elements)

    @property
    def eager(self) -> bool:
        """Whether a setting is on the move, so that the next step should come soon."""
        controllers = self.calls, self._inputs_ahead, self._buffer, self._chooser
        return any(controller is not None and controller.eager for controller in controllers)

    @property
    def cores(self) -> float:
        """The cores that the group's calls have lately used."""
        return self._cpu.cores

    @property
    def latest_calls(self) -> Measurement | None:
        """A map's latest measurement. An interleave has none, since one of its calls gives any number of elements."""
        return self.calls.latest if self.calls is not None and not self.group.parallel_inputs else None

    def step(self, conditions: Conditions, proposals: Mapping[Limit, int], model_reason: str) -> None:
        metrics = self.group.metrics
        now = conditions.now
        totals = self._utilization.totals(now)
        self._update_controllers(now, totals)
        self._cpu.sample(now, metrics.cpu_time, totals, conditions.load)
        self._demand.sample(now, metrics.elements)
        if self._chooser is not None:
            self._step_executor(self._chooser, conditions, totals)
        if self.calls is not None and metrics.executor == self._executor:  # After a move, it is replaced next time.
            self._step_calls(self.calls, conditions, totals, proposals.get(self.calls.limit), model_reason)
        if self._inputs_ahead is not None:
            opening = metrics.utilization("opening")
            ceiling = self._ceiling(self._inputs_ahead.limit, conditions)
            guidance = Guidance(conditions.consumer_waiting, ceiling, model_reason)
            self._inputs_ahead.step(now, opening.totals(now), opening.started, guidance)
        if self._buffer is not None:
            self._buffer.step(conditions, totals, proposals.get(self._buffer.limit))

    @property
    def _stages(self) -> int:
        """How many stages of the group are working ahead. Each has the whole of every limit to itself."""
        return max(1, len(self._utilization.probes))

    def _update_controllers(self, now: float, totals: UtilizationTotals) -> None:
        """New inner datasets may bring other limits, and a new executor makes the old measurements useless."""
        group = self.group
        if group.metrics.executor != self._executor:
            self._executor = group.metrics.executor
            self.calls = None
            self._cpu.forget_calls()

        limit = self._tunable(PARALLELISM)
        if limit is None:
            self.calls = None
        elif self.calls is None or self.calls.limit is not limit:
            in_processes = self._executor == "process"
            probes_down = not in_processes and not group.parallel_inputs
            warm_up = _PROCESS_WARM_UP if in_processes else 0.0
            self.calls = ConcurrencyController(limit, totals, now, probes_down=probes_down, warm_up=warm_up)

        limit = self._tunable(INPUTS_AHEAD)
        if limit is None:
            self._inputs_ahead = None
        elif self._inputs_ahead is None or self._inputs_ahead.limit is not limit:
            opening = group.metrics.utilization("opening").totals(now)
            self._inputs_ahead = ConcurrencyController(
                limit, opening, now, probes_down=False, extra_calls=group.parallel_inputs
            )

        limit = self._tunable(BUFFER_SIZE)
        if limit is None:
            self._buffer = None
        elif self._buffer is None or self._buffer.limit is not limit:
            self._buffer = _BufferSizer(limit, group, totals, now)

        if group.settings.placement is None:
            self._chooser = None
        elif self._chooser is None:
            self._chooser = ExecutorChooser(group.settings.placement, opened_at=now - totals.open)

    def _tunable(self, name: str) -> Limit | None:
        limit = self.group.settings.limits.get(name)
        return limit if limit is not None and limit.tunable and limit.minimum < limit.maximum else None

    def _step_executor(self, chooser: ExecutorChooser, conditions: Conditions, totals: UtilizationTotals) -> None:
        group = self.group
        metrics = group.metrics
        argument_bytes = max((child.sizer.element_bytes for child in group.children.values()), default=0)
        threads = self._stages * (math.ceil(conditions.load.cpu_budget) + _SPARE_THREADS)
        chooser.step(
            CallTotals(conditions.now, totals.finished, metrics.busy_time or 0.0, metrics.cpu_time, totals.starved),
            conditions.load,
            consumer_waiting=conditions.consumer_waiting,
            bytes_moved=argument_bytes + group.sizer.element_bytes,
            most_in_threads=2 * threads,  # Each thread may have a call under way, and a result that is not counted.
        )

    def _step_calls(
        self,
        calls: ConcurrencyController,
        conditions: Conditions,
        totals: UtilizationTotals,
        proposal: int | None,
        model_reason: str,
    ) -> None:
        counters = conditions.counters
        before = calls.limit.value
        is_map = not self.group.parallel_inputs
        guidance = Guidance(
            conditions.consumer_waiting,
            self._ceiling(calls.limit, conditions),
            model_reason,
            proposal,
            floor=self._floor(conditions.load),
            cpu_time=counters.loop_cpu if self._executor == "coroutine" else counters.process_cpu + counters.worker_cpu,
        )
        if is_map:  # Only there does one call give one element, so that calls and elements can be compared.
            buffered = self.group.metrics.buffered or 0
            most_calls = self._stages * before
            guidance = guidance._replace(
                demand=self._demand.rate / self._stages,
                buffer_low=buffered < most_calls,
                buffer_high=buffered > self._demand.taken + 2 * most_calls,
            )
        calls.step(conditions.now, totals, self._utilization.started, guidance)
        if is_map and self._buffer is not None and calls.limit.value != before:
            self._buffer.scale(calls.limit.value / before)

    # The bounds on the calls at once.

    def _floor(self, load: SystemLoad) -> int:
        cores = self._cpu.steady_cores(load)
        return math.ceil(cores - _NEGLIGIBLE_CORE) if self._executor == "thread" and cores > COMPUTING_CORES else 0

    def _ceiling(self, limit: Limit, conditions: Conditions) -> Decision | None:
        """The most that `limit` may be now, if anything bounds it. A ceiling at its present value only stops a rise."""
        match self.group.metrics.executor:
            case "process":
                ceiling = self._cpu_budget_ceiling(limit, conditions.load)
            case "thread":
                ceiling = self._thread_ceiling(limit, conditions.load)
            case "coroutine":
                ceiling = self._coroutine_ceiling(limit, conditions.load)
            case _:
                ceiling = None
        if ceiling is not None:
            return ceiling
        if memory_binds(self.group):
            return Decision(limit.value, MEMORY_IS_FULL)
        if conditions.short_of_descriptors:
            return Decision(limit.value, "the process is short of file descriptors")
        return None

    def _coroutine_ceiling(self, limit: Limit, load: SystemLoad) -> Decision | None:
        if load.loop_is_full and limit.value >= LOOP_FILLING_CALLS:
            return Decision(limit.value, "the event loop is in full use")
        return None

    def _thread_ceiling(self, limit: Limit, load: SystemLoad) -> Decision | None:
        """Threads beyond those that could fill the cores only compete for the GIL."""
        if load.budget_is_strict and (ceiling := self._cpu_budget_ceiling(limit, load)) is not None:
            return ceiling
        if load.used_cores <= ONE_CORE or not load.cores_are_busy:
            return None
        cores_per_call = self._cpu.cores_per_call
        if cores_per_call is None:  # It is not yet known whether it is this stage that keeps the cores busy.
            return Decision(limit.value, limit.reason)
        if cores_per_call < _COMPUTING_CALL and self._cpu.steady_cores(load) <= ONE_CORE:
            return None
        if load.cores_are_full:
            return Decision(limit.value, CORES_ARE_FULL)
        enough = math.ceil(load.cpu_budget / cores_per_call - _NEGLIGIBLE_THREAD)
        return Decision(max(limit.value, enough), CORES_ARE_FULL)

    def _cpu_budget_ceiling(self, limit: Limit, load: SystemLoad) -> Decision | None:
        """The calls that fit the CPU budget. It always bounds processes, and threads only if it is strict."""
        cores_per_call = self._cpu.cores_per_call
        if cores_per_call is None:
            return Decision(limit.value, limit.reason)
        if load.budget_is_strict:
            # Stages share the budget in the proportion in which they use it. If each took what the others leave, all
            # would oscillate.
            cores = load.cpu_budget * self._cpu.budget_share * _STRICT_BUDGET_SLACK
        else:
            cores = load.cpu_budget * _MACHINE_BUDGET_SLACK
        most = max(1, math.floor(cores / cores_per_call / self._stages))
        if most > _DISTANT_CEILING * limit.value or (most > limit.value and memory_binds(self.group)):
            return None
        if load.budget_is_strict:
            return Decision(most, f"cpu_budget={load.cpu_budget:g} allows no more")
        one_for_each_core = min(limit.value, math.ceil(load.cpu_budget))  # So many are never taken away.
        return Decision(max(most, one_for_each_core), CORES_ARE_FULL)


def memory_binds(group: StageGroup) -> bool:
    """Whether it is the memory budget, and not a limit, that bounds the group's buffers."""
    usage = group.metrics.buffer_usage
    return usage is not None and usage.budget_binds


class _CpuUse:
    """Estimates how much CPU one group's calls have lately used. It is sampled on the loop."""

    def __init__(self, now: float, cpu_time: float, totals: UtilizationTotals) -> None:
        self.cores = 0.0  # In the last sample.
        self.cores_per_call: float | None = None  # For one call that is under way.
        self._sampled_at = now
        self._cpu_time = cpu_time
        self._totals = totals
        # The CPU seconds of this group and of all that counts against the budget. Recent ones weigh most.
        self._own_seconds = 0.0
        self._all_seconds = 0.0

    def sample(self, now: float, cpu_time: float, totals: UtilizationTotals, load: SystemLoad) -> None:
        cpu = cpu_time - self._cpu_time
        seconds = now - self._sampled_at
        span = totals.since(self._totals)
        # Where the CPU clock is coarse, calls that only wait show no CPU time at all, so a finished call counts too.
        has_news = cpu > 0 or span.finished > 0
        if not has_news or span.busy <= 0 or seconds < _CPU_SAMPLE_SECONDS:
            return
        self._sampled_at = now
        self._cpu_time = cpu_time
        self._totals = totals
        self.cores = cpu / seconds
        kept = math.exp(-seconds / _RECENT_SECONDS)
        self._own_seconds = kept * self._own_seconds + cpu
        self._all_seconds = kept * self._all_seconds + load.used_cores * seconds
        # Calls that compete for cores seem to wait, so the highest share that was lately seen is the truest.
        peak = _PEAK_DECAY * (self.cores_per_call or 0.0)
        self.cores_per_call = max(min(1.0, cpu / span.busy), peak, _LEAST_CORES_PER_CALL)

    def forget_calls(self) -> None:
        """The calls have moved to another executor."""
        self.cores_per_call = None

    @property
    def budget_share(self) -> float:
        """The group's share of the CPU in use, or all of it while that is unknown."""
        if self._all_seconds <= self._own_seconds:
            return 1.0
        return max(self._own_seconds / self._all_seconds, _LEAST_BUDGET_SHARE)

    def steady_cores(self, load: SystemLoad) -> float:
        """`cores` with less noise. A call's CPU time is reported only when it ends, but the process's grows evenly."""
        return load.used_cores * min(1.0, self._own_seconds / self._all_seconds) if self._all_seconds else 0.0


class _Demand:
    """How many elements a group's reader has lately taken. Recent ones weigh most. It is sampled on the loop."""

    def __init__(self, now: float, elements: int) -> None:
        self.taken = 0.0
        self._seconds = 0.0
        self._sampled_at = now
        self._elements = elements

    def sample(self, now: float, elements: int) -> None:
        kept = math.exp((self._sampled_at - now) / _RECENT_SECONDS)
        self.taken = kept * self.taken + elements - self._elements
        self._seconds = kept * self._seconds + now - self._sampled_at
        self._sampled_at = now
        self._elements = elements

    @property
    def rate(self) -> float:
        return self.taken / (self._seconds or 1)


class _BufferSizer:
    """Moves the limit on one group's buffer. It is stepped on the loop.

    A buffer that is full at some times and empty at others would smooth more if it were larger, so it doubles. One
    whose reader has not waited for a while gives up half of the room that it never used.
    """

    def __init__(self, limit: Limit, group: StageGroup, totals: UtilizationTotals, now: float) -> None:
        self.limit = limit
        self.eager = True  # Whether it may be about to grow, so that the next step should come soon.
        self._group = group
        self._utilization = group.metrics.utilization()
        # An interleave has a buffer for each slot. A map has one, in which results wait behind its slowest call.
        self._buffers = group.parallel_inputs or 1
        self._map_calls = None if group.parallel_inputs else group.settings.limits.get(PARALLELISM)
        self._smallest = min(limit.value, _SMALLEST_BUFFER) if self._buffers == 1 else limit.value
        # The start of the measurement.
        self._start = totals
        self._start_time = now
        self._start_elements = 0

        self._full_at = -math.inf
        self._grown_at = now
        self._needed_at = now
        self._shrink_delay = _FIRST_SHRINK_DELAY
        self._has_shrunk = False

    def scale(self, factor: float) -> None:
        """The map's calls at once have changed by `factor`."""
        self.limit.resize(max(self._smallest, round(self.limit.value * factor)))
        if not self.limit.reason:
            self.limit.reason = "in proportion to the calls"

    def step(self, conditions: Conditions, totals: UtilizationTotals, proposal: int | None) -> None:
        now = conditions.now
        elements = self._group.metrics.elements
        span = totals.since(self._start)
        seconds = now - self._start_time
        given = elements - self._start_elements
        # Behind a straggler nothing is given, and that is just when a map's buffer must grow.
        stalled = self._map_calls is not None and span.share(span.short_of_room) > _STALLED
        if seconds < _SIZING_SECONDS or (given < 2 and not stalled):
            return
        self._start = totals
        self._start_time = now
        self._start_elements = elements
        self.eager = False

        starved_share = span.share(span.starved)
        if span.share(span.full) > _FULL_SHARE * (1 + _STARVED_PENALTY * starved_share):
            self._full_at = now
        # A reader that takes bursts finds it empty only some time after it was full.
        was_full = now - self._full_at < 2 * seconds + _SIZING_SECONDS
        starved = starved_share > NEGLIGIBLE_WAIT and conditions.consumer_waiting
        if memory_binds(self._group):
            self.limit.reason = MEMORY_IS_FULL
        elif starved and was_full:
            self._grow(now, conditions.load, rate=given / max(span.open, seconds))

        delay = self._shrink_delay * (SHRINK_DELAY_WHILE_WAITING if conditions.consumer_waiting else 1)
        if starved:
            self._restart_shrink_delay(now)
            if self._has_shrunk:
                self._has_shrunk = False
                self._shrink_delay = min(_SHRINK_DELAY_BACKOFF * self._shrink_delay, _LONGEST_SHRINK_DELAY)
        elif now - self._needed_at > delay:
            self._shrink(proposal)
            self._restart_shrink_delay(now)

    def _restart_shrink_delay(self, now: float) -> None:
        self._needed_at = now
        self._utilization.lowest_level = None

    def _grow(self, now: float, load: SystemLoad, rate: float) -> None:
        limit = self.limit
        if (now - self._grown_at) * _GROWTH_BYTES_A_SECOND < limit.value * self._group.sizer.element_bytes:
            return
        for_bursts = rate * _MOST_BUFFERED_SECONDS / self._buffers
        for_stragglers = _STRAGGLER_LATENCIES * self._map_calls.value if self._map_calls is not None else 0
        most = math.ceil(max(for_bursts, for_stragglers, _ALWAYS_ALLOWED_BUFFER))
        if load.loop_is_full or load.cores_are_full:
            limit.reason = "more would not help, since the CPU is in full use"
        elif limit.value < most:
            limit.resize(min(2 * limit.value, most))
            limit.reason = "grown, since it was full at times and empty at others"
            self._grown_at = now
            self.eager = True

    def _shrink(self, proposal: int | None) -> None:
        limit = self.limit
        unused = self._utilization.lowest_level or 0
        wanted = max(self._smallest, limit.value - (unused + 1) // 2)
        # The model knows nothing of bursts, but it may keep a buffer that is mostly in use from shrinking too far.
        if proposal is not None and proposal < limit.value and unused < limit.value // 2:
            wanted = max(wanted, proposal)
        if wanted < limit.value:
            limit.resize(wanted)
            self._has_shrunk = True
        limit.reason = "enough, since its reader does not wait"
