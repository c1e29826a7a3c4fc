"""All that is tuned at one place of a pipeline."""

import math

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.metrics import UtilizationTotals
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._executors.threads import ONE_CORE
from asyncpipe._tuner.concurrency import BUSY, THRONG, ConcurrencyController, Guidance
from asyncpipe._tuner.load import SystemLoad
from asyncpipe._tuner.placer import Placer, Work
from asyncpipe._tuner.sizer import Sizer

PROCESS_START = 1.0  # seconds after a change before worker processes are measured
_RECENT = 1.0  # seconds over which the reader's demand is taken
_COMPUTING = 0.5  # of a core, for each call under way
_FULL = 0.93  # of the cores
_SLIVER = 0.2  # of a thread's work, which is not worth another thread
_TOLERANCE = 1.15  # of the CPU budget, since measured cores scatter

_Ceiling = tuple[int | None, str]  # the most calls at once, and why


class StageTuner:
    def __init__(self, metrics: StageGroup, now: float) -> None:
        self.metrics = metrics
        self.cores = 0.0  # that its calls have lately used
        self._gauge = metrics.metrics.utilization()
        self._place = metrics.metrics.executor
        self._cpu, self._start, self._since = metrics.metrics.cpu_time, self._gauge.totals(now), now
        self._own_cpu = self._all_cpu = 0.0  # seconds, with the recent ones weighing most
        self._cores_each: float | None = None  # for one call under way
        self._elements, self._looked_at = metrics.metrics.elements, now
        self._taken = self._watched = 0.0  # elements and seconds, with the recent ones weighing most
        self.calls: ConcurrencyController | None = None
        self._ahead: ConcurrencyController | None = None
        self._sizer: Sizer | None = None
        self._placer: Placer | None = None

    @property
    def eager(self) -> bool:
        return any(part is not None and part.eager for part in (self.calls, self._ahead, self._sizer, self._placer))

    def step(self, climate: SystemLoad, proposals: dict[Limit, int], why: str, may_open: bool) -> None:
        """`may_open` is false when the process is short of descriptors."""
        metrics, now = self.metrics, climate.now
        totals = self._gauge.totals(now)
        self._equip(now)
        self._note_cores(climate, totals)
        self._note_demand(now)
        squeezed = metrics.metrics.buffer_usage is not None and metrics.metrics.buffer_usage.budget_binds
        if self._placer is not None:
            work = Work(totals.finished, metrics.metrics.busy_time or 0.0, metrics.metrics.cpu_time, totals.starved)
            size = metrics.sizer.element_bytes + max(
                (child.sizer.element_bytes for child in metrics.children.values()), default=0
            )
            self._placer.step(climate, work, size, 2 * len(self._gauge.probes) * (math.ceil(climate.budget) + 4))
        if self.calls is not None and metrics.metrics.executor == self._place:
            limit, before = self.calls.limit, self.calls.limit.value
            vitals = climate.vitals
            cpu = vitals.loop_cpu if metrics.metrics.executor == "coroutine" else vitals.process_cpu + vitals.worker_cpu
            ceiling, reason = self._ceiling(climate, limit, squeezed, may_open)
            guidance = Guidance(proposals.get(limit), why, ceiling, reason, climate.hungry, cpu)
            if not metrics.parallel_inputs:  # an interleave's call gives any number of elements
                stages = len(self._gauge.probes)
                hoarding = (metrics.metrics.buffered or 0) > self._taken + 2 * stages * limit.value
                demand, lean = (
                    self._taken / (self._watched or 1) / stages,
                    (metrics.metrics.buffered or 0) < stages * limit.value,
                )
                guidance = guidance._replace(demand=demand, lean=lean, hoarding=hoarding)
            if metrics.metrics.executor == "thread" and (cores := self._steady_cores(climate)) > BUSY:
                guidance = guidance._replace(floor=math.ceil(cores - 0.1))
            self.calls.step(now, totals, self._gauge.started, guidance)
            if self._sizer is not None and limit.value != before and not metrics.parallel_inputs:
                self._sizer.follow(limit.value / before, "in proportion to the calls")
        if self._ahead is not None:
            opening, limit = metrics.metrics.utilization("opening"), self._ahead.limit
            ceiling, reason = self._ceiling(climate, limit, squeezed, may_open)
            guidance = Guidance(None, why, ceiling, reason, climate.hungry)
            self._ahead.step(now, opening.totals(now), opening.started, guidance)
        if self._sizer is not None:
            self._sizer.step(climate, totals, metrics, proposals.get(self._sizer.limit), squeezed)

    def _equip(self, now: float) -> None:
        """Inner datasets may bring other limits to a place, and a move makes old measurements useless."""
        metrics, gauge = self.metrics, self._gauge
        if metrics.metrics.executor != self._place:
            self._place, self.calls, self._cores_each = metrics.metrics.executor, None, None
        calls, ahead, room = (self._tunable(name) for name in ("parallelism", "inputs_ahead", "buffer_size"))
        if calls is not (self.calls and self.calls.limit):
            patience = PROCESS_START if metrics.metrics.executor == "process" else 0.0
            self.calls = ConcurrencyController(calls, gauge.totals(now), now, patience=patience) if calls else None
            if self.calls is not None:
                self.calls.probes_down = not metrics.parallel_inputs and metrics.metrics.executor != "process"
        if ahead is not (self._ahead and self._ahead.limit):
            opening = metrics.metrics.utilization("opening").totals(now)
            self._ahead = ConcurrencyController(ahead, opening, now, offset=metrics.parallel_inputs) if ahead else None
            if self._ahead is not None:
                self._ahead.probes_down = False
        if room is not (self._sizer and self._sizer.limit):
            held = None if metrics.parallel_inputs else metrics.settings.limits.get("parallelism")
            copies = metrics.parallel_inputs or 1
            self._sizer = Sizer(room, gauge, now, calls=held, copies=copies) if room else None
        if metrics.settings.placement is None:
            self._placer = None
        elif self._placer is None:
            self._placer = Placer(metrics.settings.placement, Work(0, 0.0, 0.0, 0.0), now - gauge.totals(now).open)

    def _tunable(self, name: str) -> Limit | None:
        limit = self.metrics.settings.limits.get(name)
        return limit if limit is not None and limit.tunable and limit.minimum < limit.maximum else None

    def _note_cores(self, climate: SystemLoad, totals: UtilizationTotals) -> None:
        now = climate.now
        cpu, seconds, span = self.metrics.metrics.cpu_time - self._cpu, now - self._since, totals.since(self._start)
        # Where the CPU clock is coarse, calls that only wait show no CPU time at all.
        if (cpu > 0 or span.finished) and span.busy > 0 and seconds >= 0.03:
            self._cpu, self._start, self._since = self.metrics.metrics.cpu_time, totals, now
            self.cores, kept = cpu / seconds, math.exp(-seconds / _RECENT)
            self._own_cpu = kept * self._own_cpu + cpu
            self._all_cpu = kept * self._all_cpu + climate.used * seconds
            # Calls that compete for cores seem to wait, so the highest share that was seen is the truest.
            self._cores_each = max(min(1.0, cpu / span.busy), 0.98 * (self._cores_each or 0.0), 1e-6)

    def _steady_cores(self, climate: SystemLoad) -> float:
        """Its calls' CPU time comes in lumps, and the process's does not."""
        return climate.used * min(1.0, self._own_cpu / self._all_cpu) if self._all_cpu else 0.0

    def _note_demand(self, now: float) -> None:
        kept = math.exp((self._looked_at - now) / _RECENT)
        self._taken = kept * self._taken + self.metrics.metrics.elements - self._elements
        self._watched = kept * self._watched + now - self._looked_at
        self._elements, self._looked_at = self.metrics.metrics.elements, now

    def _ceiling(self, climate: SystemLoad, limit: Limit, squeezed: bool, may_open: bool) -> _Ceiling:
        place = self.metrics.metrics.executor
        budgeted = place == "process" or (place == "thread" and climate.strict)
        if budgeted and (ceiling := self._within_budget(climate, limit, squeezed)):
            return ceiling
        if place == "thread" and (ceiling := self._within_cores(climate, limit)):
            return ceiling
        if place == "coroutine" and climate.loop_is_full and limit.value >= THRONG:
            return limit.value, "the event loop is in full use"
        if squeezed:
            return limit.value, "ram_budget has no room for more"
        return (None, "") if may_open else (limit.value, "the process is short of file descriptors")

    def _within_budget(self, climate: SystemLoad, limit: Limit, squeezed: bool) -> _Ceiling | None:
        if self._cores_each is None:
            return limit.value, limit.reason
        spare = climate.budget
        if climate.strict and self._all_cpu > self._own_cpu:
            # Stages share the budget as they use it. Were each to take what the others leave, all would swing.
            spare *= max(self._own_cpu / self._all_cpu, 0.02)
        # A process costs memory and a start, so one more must have most of a core to itself.
        cores = spare * (_TOLERANCE if climate.strict else 1.3)
        most = max(1, math.floor(cores / self._cores_each / max(1, len(self._gauge.probes))))
        if most > 4 * limit.value or (most > limit.value and squeezed):
            return None
        if climate.strict:
            return most, f"cpu_budget={climate.budget:g} allows no more"
        return max(most, min(limit.value, math.ceil(climate.budget))), "the cores are in full use"

    def _within_cores(self, climate: SystemLoad, limit: Limit) -> _Ceiling | None:
        """Threads beyond those that could fill the cores only fight over the GIL."""
        if climate.used <= max(ONE_CORE, 0.7 * climate.budget):
            return None
        if self._cores_each is None:  # it is not yet known whose doing that is
            return limit.value, limit.reason
        if self._cores_each < _COMPUTING and self._steady_cores(climate) <= ONE_CORE:
            return None
        full = climate.used > _FULL * climate.budget
        most = 0 if full else math.ceil(climate.budget / self._cores_each - _SLIVER)
        return max(limit.value, most), "the cores are in full use"
