"""Says what bounds the bottleneck, which change would help most, and what that change would gain.

A gain is predicted from *busy shares*. Each chain, each fixed limit, the GIL and the cores were busy for some share of
the pass's time. After a change, the pass takes as long as the largest of the shares that are left.
"""

import math
from typing import NamedTuple

from asyncpipe._engine.stage_group import BUFFER_SIZE, INPUTS_AHEAD, PARALLELISM, StageGroup
from asyncpipe._report.bottleneck import Bottleneck, PassProfile, inner_datasets, inputs
from asyncpipe._tuner.stage_tuner import memory_binds
from asyncpipe._util.machine import SEVERAL_CALLS
from asyncpipe._util.units import show_bytes, show_seconds

_MOST_FACTOR = 8  # Advice multiplies a setting by at most this, since measurements say little about values further off.
_CALLS_MARGIN = 1.2  # It asks for so many times the calls that the predicted gain needs.
_HALF = 0.5  # What is left of a busy share once a setting is doubled.
_WORTHWHILE_GAIN = 1.05
_LEAST_SHARE = 1e-3  # This bounds a predicted gain.
_NEGLIGIBLE_WAIT = 0.05  # A consumer that waits for a smaller share of the time has nothing to gain.

# Whether a stage computes.
_COMPUTING_CORES = 0.4  # It has a real part in busy cores.
_COMPUTING_SHARE = 0.5  # Of its time, or of one core.
_PROCESS_OVERHEAD = 1.1  # The CPU seconds with worker processes, for each one without.
_TOO_SHORT_TO_SEND = 20e-6  # Seconds of one call.

# Whether something outside the pipeline blocks its loop. The shares are of the pass's time.
_BLOCKED_WAITING_SHARE = 0.1  # The consumer waits for at least this,
_BLOCKED_INLINE_SHARE = 0.2  # and the pipeline's own inline calls take at most this.
_BLOCKING_CONSUMER_SHARE = 0.2  # A consumer is to blame if it works for more than this,
_BLOCKING_CONSUMER_LAG = 0.003  # and timers are late by so many seconds,
_BLOCKING_STEP_SHARE = 0.1  # and by this share of its time for one element.
_BLOCKING_TASK_LAG = 0.02  # Another task is to blame if timers are late by so many seconds,
_IDLE_LOOP_CORES = 0.3  # though the loop computes less than this.


class Diagnosis(NamedTuple):
    """An immutable account of a bottleneck. `Report` documents `bottleneck`, `bound` and `gain`."""

    bottleneck: str
    bound: str
    finding: str  # A whole sentence.
    remedy: str = ""  # A sentence without its full stop.
    gain: float | None = None

    def sentences(self) -> list[str]:
        if self.gain is None:
            return [self.finding, f"{self.remedy}."] if self.remedy else [self.finding]
        if self.gain < _WORTHWHILE_GAIN:
            return [self.finding, f"{self.remedy}; by itself that gains little, since other parts are nearly as slow."]
        return [self.finding, f"{self.remedy}: about {self.gain:.1f} times as fast."]


class Adviser:
    """Diagnoses one bottleneck, with a method for each sort of stage. It changes nothing, and works on any thread."""

    def __init__(self, profile: PassProfile, bottleneck: Bottleneck) -> None:
        self._profile = profile
        self._load = profile.load
        self._group = bottleneck.group
        self._reader = bottleneck.reader
        self._opener = bottleneck.opener
        self._name = bottleneck.group.name

    def diagnose(self) -> Diagnosis:
        profile = self._profile
        group = self._group
        if not profile.seconds:
            return Diagnosis("consumer", "consumer", "Nothing has been read yet, so there is nothing to measure.")
        if diagnosis := self._blocked_loop():
            return diagnosis
        if group is profile.consumer:
            return self._slow_consumer()
        if not profile.works_ahead(group):
            return self._serial_stage()
        if memory_binds(group):
            return self._small_ram_budget()
        if group.parallel_inputs:
            return self._parallel_interleave()
        if PARALLELISM in group.settings.limits:
            return self._parallel_map()
        return self._small_buffer()

    def _diagnosis(self, bound: str, finding: str, remedy: str = "", gain: float | None = None) -> Diagnosis:
        return Diagnosis(self._name, bound, finding, remedy, gain)

    def _gain(
        self, left: float, *, freed: float = 0.0, gil: float | None = None, cpu_budget: float | None = None
    ) -> float:
        """The speed-up if the bottleneck's busy share became `left`, and that of its chain fell by `freed`.

        `gil` and `cpu_budget` are the GIL's busy share and the budget afterwards, if the change alters them.
        """
        profile = self._profile
        chains = profile.busy_chains()
        chains[self._reader] -= freed
        fixed_maps = [
            profile.calls_in_use(group)
            for group in profile.groups
            if group not in (self._group, self._opener) and _is_map_with_fixed_calls(group)
        ]
        cores = self._load.used_cores / (cpu_budget or self._load.cpu_budget)
        if gil is None:
            gil = self._load.loop_cores
        return 1 / min(1.0, max(left, cores, gil, *chains.values(), *fixed_maps, _LEAST_SHARE))

    # The consumer and the loop.

    def _blocked_loop(self) -> Diagnosis | None:
        """Whether code outside the pipeline blocks the loop on which its coroutines wait."""
        profile = self._profile
        groups = profile.groups
        if profile.timeline.own_loop or not any(group.metrics.executor == "coroutine" for group in groups):
            return None
        inline = profile.share(sum(group.metrics.self_time for group in groups if group.metrics.executor == "inline"))
        if profile.waiting < _BLOCKED_WAITING_SHARE or inline > _BLOCKED_INLINE_SHARE:
            return None
        remedy = "Pass background=True to with_options, so that the pipeline has a loop of its own"
        lag = profile.timeline.loop_lag
        working = 1 - profile.waiting
        step_seconds = working * profile.seconds / max(profile.delivered, 1)
        if working > _BLOCKING_CONSUMER_SHARE and lag > max(
            _BLOCKING_CONSUMER_LAG, _BLOCKING_STEP_SHARE * step_seconds
        ):
            finding = "The consumer blocks the event loop, so the pipeline stands still while it works."
            gain = 1 / max(working, profile.waiting, self._load.loop_cores)
            return Diagnosis("consumer", "blocked loop", finding, remedy, gain)
        if (
            lag > _BLOCKING_TASK_LAG
            and self._load.loop_cores < _IDLE_LOOP_CORES
            and self._group is not profile.consumer
        ):
            finding = f"Some other task blocks the event loop: its timers are {show_seconds(lag)} late."
            return self._diagnosis("blocked loop", finding, remedy)
        return None

    def _slow_consumer(self) -> Diagnosis:
        profile = self._profile
        finding = f"The consumer is the bottleneck: it waits for data {profile.waiting:.0%} of the time."
        ends_with_buffer = all(map(profile.works_ahead, inputs(profile.consumer)))
        if profile.waiting < _NEGLIGIBLE_WAIT or ends_with_buffer:
            return Diagnosis("consumer", "consumer", finding, "A faster pipeline would gain little")
        remedy = "End the pipeline with prefetch(), so that it works while the consumer does"
        return Diagnosis("consumer", "consumer", finding, remedy, 1 / max(1 - profile.waiting, profile.waiting))

    # A stage that works only while it is read.

    def _serial_stage(self) -> Diagnosis:
        profile = self._profile
        group = self._group
        name = self._name
        executor = group.metrics.executor
        busy = min(1.0, profile.share(group.metrics.self_time) / profile.stages_open(self._reader))
        takes = f"{name} takes {busy:.0%} of the time"
        if executor in (None, "inline", "coroutine") and self._load.loop_cores > _COMPUTING_SHARE * busy:
            finding = f"{takes}, computing on the event loop, which has one core and holds the GIL."
            if group.info.maps:
                return self._move_to_processes(finding, busy, freed=busy)
            return self._diagnosis("gil", finding, self._restructuring('executor="process"'))

        gain = self._gain(busy / _MOST_FACTOR, freed=busy)
        more_calls = f"Give {name} num_parallel_calls={_MOST_FACTOR}, or AUTOTUNE"
        if executor == "inline":
            finding = f"{takes} in calls that block the event loop."
            return self._diagnosis("blocked loop", finding, f"{more_calls}, which moves it to threads", gain)
        if self._opener is not None:
            return self._slow_inner_datasets(self._opener)
        finding = f"{takes}, waiting for one element after another."
        if group.info.opens_datasets:
            remedy = f"Use interleave with num_parallel_calls=AUTOTUNE for {name}, which opens inputs ahead"
            return self._diagnosis("waiting", finding, remedy)
        if group.info.maps:
            return self._diagnosis("waiting", finding, more_calls, gain)
        return self._diagnosis("waiting", finding, self._restructuring("num_parallel_calls=AUTOTUNE"))

    def _restructuring(self, argument: str) -> str:
        """The remedy for a stage that cannot take `argument` itself."""
        if self._group.children:
            return f"Do the slow part of {self._name} in a map with {argument}"
        return f"Read several sources at once, by interleave with {argument}"

    def _slow_inner_datasets(self, opener: StageGroup) -> Diagnosis:
        finding = f"{opener.name} spends its time waiting for {self._name} in its inner datasets."
        if opener.parallel_inputs:
            remedy = f"Raise the cycle_length of {opener.name} to {2 * opener.parallel_inputs}, which changes the order"
            return self._diagnosis("waiting", finding, remedy, self._gain(_HALF))
        remedy = f"Read several at once: use interleave with num_parallel_calls=AUTOTUNE for {opener.name}"
        return self._diagnosis("waiting", finding, remedy)

    def _move_to_processes(self, finding: str, gil_share: float, freed: float = 0.0) -> Diagnosis:
        """For a map that holds the GIL for `gil_share` of the time."""
        load = self._load
        name = self._name
        metrics = self._group.metrics
        placement = self._group.settings.placement
        gain = None
        if not load.has_second_core:
            remedy = f"There is no second core to use, so only a cheaper {name} would help"
        elif metrics.self_time < _TOO_SHORT_TO_SEND * metrics.elements:
            remedy = f"Its calls are too short to send away; call {name} on whole batches"
        elif placement is not None and placement.reason:
            remedy = f"It stays where it is, since {placement.reason}"
        elif metrics.executor == "coroutine":
            remedy = f'Move what {name} computes to a map with executor="process"'
        else:
            remedy = f'Give {name} executor="process"'
            left = _PROCESS_OVERHEAD * load.used_cores / load.cpu_budget
            gain = self._gain(left, freed=freed, gil=max(0.0, load.process_cores - gil_share))
        return self._diagnosis("gil", finding, remedy, gain)

    # A stage that works ahead.

    def _small_ram_budget(self) -> Diagnosis:
        budget = self._profile.options.ram_budget
        limit = "the free memory" if budget is None else f"ram_budget={budget} ({show_bytes(budget)})"
        finding = f"{self._name} could read further ahead, but {limit} has no room for more of its elements."
        return self._diagnosis("budget", finding, "Double ram_budget", self._gain(_HALF))

    def _small_buffer(self) -> Diagnosis:
        totals = self._profile.totals(self._group)
        size = self._group.settings.limits[BUFFER_SIZE].value
        finding = (
            f"{self._name} stands idle whenever its buffer_size of {size} is used up, and then its reader must wait."
        )
        busy = self._profile.calls_in_use(self._group) or 1 - totals.share(totals.full)
        return self._diagnosis("fixed setting", finding, "Leave its buffer_size to AUTOTUNE", self._gain(busy))

    def _parallel_interleave(self) -> Diagnosis:
        group = self._group
        name = self._name
        cycle_length = group.parallel_inputs
        calls = group.settings.limits[PARALLELISM]
        if not calls.tunable and calls.value < cycle_length:
            finding = f"{name} reads only {calls.value} of its {cycle_length} inputs at once."
            remedy = f"Raise its num_parallel_calls to {cycle_length}"
            return self._diagnosis("fixed setting", finding, remedy, self._gain(calls.value / cycle_length))

        opening = self._profile.totals(group, "opening")
        if opening.starved < self._profile.totals(group).starved / 2:
            if inner_datasets(group):
                return self._slow_inner_datasets(group)
            return self._diagnosis("waiting", f"{name} is waiting.")

        opening_share = opening.share(opening.starved)
        finding = f"{name} waits for its inputs to open {opening_share:.0%} of the time."
        ahead = group.settings.limits[INPUTS_AHEAD]
        if ahead.tunable and self._profile.options.autotune:
            return self._diagnosis("waiting", finding, "Fewer and larger inputs would help")
        # This doubles the inputs that are opened at once, which are those of the cycle and those ahead.
        remedy = f"Set its prefetch_input_elements to {cycle_length + 2 * ahead.value}, or AUTOTUNE"
        return self._diagnosis("fixed setting", finding, remedy, self._gain(max(_HALF, 1 - opening_share)))

    def _parallel_map(self) -> Diagnosis:
        profile = self._profile
        group = self._group
        name = self._name
        totals = profile.totals(group)
        if totals.short_of_room > totals.short_of_calls and not group.settings.limits[BUFFER_SIZE].tunable:
            return self._small_buffer()
        limit = group.settings.limits[PARALLELISM]
        cores = profile.share(group.metrics.cpu_time)
        running = totals.share(totals.busy) * profile.stages_open(group)
        if diagnosis := self._busy_cores(cores, limit.tunable) or self._busy_gil(cores, running, limit.tunable):
            return diagnosis
        if limit.tunable and profile.options.autotune:
            finding = f"{name} is waiting, with {limit.value} calls at once: {limit.reason or 'still being tuned'}."
            return self._diagnosis("waiting", finding, "Only quicker answers from what it waits for would help")

        gain = self._gain(profile.calls_in_use(group) / _MOST_FACTOR)
        wanted = max(limit.value + 1, min(_MOST_FACTOR * limit.value, math.ceil(_CALLS_MARGIN * gain * limit.value)))
        calls = "calls" if limit.value > 1 else "call"
        finding = f"{name} makes only {limit.value} {calls} at once, and all are in use."
        remedy = f"Raise its num_parallel_calls to {wanted}, or leave it to the tuner with AUTOTUNE"
        if group.metrics.executor == "thread" and cores > _COMPUTING_SHARE * running:
            remedy += ', with executor="process" if it holds the GIL'
        return self._diagnosis("fixed setting", finding, remedy, gain)

    def _busy_cores(self, cores: float, tunable: bool) -> Diagnosis | None:
        """Whether a parallel map that uses `cores` is bounded by the machine's cores or by the CPU budget."""
        load = self._load
        name = self._name
        if cores <= _COMPUTING_CORES or not load.cores_are_busy:
            return None
        if not load.budget_is_strict:
            finding = f"{name} is computing, and all {load.cpu_budget:g} cores are in use."
            return self._diagnosis("cores", finding, f"Only more cores or a cheaper {name} would help, or a cache")
        if not tunable:  # The budget bounds only what the tuner sets.
            return None
        finding = f"{name} is computing, and cpu_budget={load.cpu_budget:g} is used up."
        gain = self._gain(0.0, cpu_budget=load.machine_cores)
        return self._diagnosis("budget", finding, f"Raise cpu_budget to {load.machine_cores:g}", gain)

    def _busy_gil(self, cores: float, running: float, tunable: bool) -> Diagnosis | None:
        """Whether a parallel map with `running` calls at once is bounded by the GIL."""
        metrics = self._group.metrics
        name = self._name
        if metrics.executor == "thread":
            # A single thread uses one core with or without the GIL, but the tuner has tried more.
            has_tried_threads = running > SEVERAL_CALLS or tunable
            if has_tried_threads and cores > _COMPUTING_SHARE and not self._load.gil_is_released:
                finding = f"{name} holds the GIL: however many threads it has, they use one core."
                return self._move_to_processes(finding, cores)
        elif metrics.executor in ("coroutine", "inline") and self._load.loop_is_busy:
            finding = f"{name} keeps the event loop busy, which has one core and holds the GIL."
            if metrics.executor == "inline":
                return self._move_to_processes(finding, self._profile.share(metrics.self_time))
            return self._diagnosis("gil", finding, "Do more in each call, or move computing to a map in processes")
        return None


def _is_map_with_fixed_calls(group: StageGroup) -> bool:
    limit = group.settings.limits.get(PARALLELISM)
    return limit is not None and not limit.tunable and not group.parallel_inputs
