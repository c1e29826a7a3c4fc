"""What bounds the bottleneck, the change that would help most, and what that would gain.

Loads are shares of the pass's time. After a change the pass takes as long as the largest load that is left.
"""

import math
from typing import NamedTuple

from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._report.bottleneck import Suspect
from asyncpipe._report.facts import Facts, inner, inputs
from asyncpipe._util.units import show_bytes, show_seconds

_STEP = 8  # advice multiplies a setting by at most this: further off, measurements say little
_WORTHWHILE = 1.05
_PROCESS_TOLL = 1.1  # CPU time with worker processes, for each second without


class Verdict(NamedTuple):
    bottleneck: str
    bound: str
    finding: str
    remedy: str = ""
    gain: float | None = None

    def sentences(self) -> list[str]:
        if self.gain is None:
            return [self.finding, f"{self.remedy}."] if self.remedy else [self.finding]
        if self.gain < _WORTHWHILE:
            return [self.finding, f"{self.remedy}; by itself that gains little, since other parts are nearly as slow."]
        return [self.finding, f"{self.remedy}: about {self.gain:.1f} times as fast."]


def judge(facts: Facts, suspect: Suspect) -> Verdict:
    case, metrics = _Case(facts, suspect), suspect.metrics
    if verdict := case.blocked_loop():
        return verdict
    if metrics is facts.consumer:
        return case.consumer()
    if not facts.works_ahead(metrics):
        return case.serial()
    if metrics.metrics.usage().budget_binds:
        return case.memory()
    if metrics.parallel_inputs:
        return case.interleave()
    return case.calls() if "parallelism" in metrics.settings.limits else case.buffer()


class _Case:
    def __init__(self, facts: Facts, suspect: Suspect) -> None:
        self._facts, self._meter, self._reader, self._opener = facts, *suspect
        self._name = suspect.metrics.name

    def _gain(self, left: float, *, freed: float = 0.0, gil: float | None = None, cores: float | None = None) -> float:
        """If the suspect's load became `left`, and its chain's fell by `freed`."""
        facts = self._facts
        chains = facts.chain_loads()
        chains[self._reader] -= freed
        fixed = [
            facts.load(metrics)
            for metrics in facts.meters
            if metrics not in (self._meter, self._opener) and "parallelism" in metrics.settings.limits
            if not metrics.settings.limits["parallelism"].tunable and not metrics.parallel_inputs
        ]
        cpu = facts.used_cores / (cores or facts.cores)
        return 1 / min(1.0, max(left, cpu, facts.loop_cores if gil is None else gil, *chains.values(), *fixed, 1e-3))

    def blocked_loop(self) -> Verdict | None:
        facts = self._facts
        lag, own = facts.journal.loop_lag, 1 - facts.waiting
        inline = sum(metrics.metrics.self_time for metrics in facts.meters if metrics.metrics.executor == "inline")
        awaited = any(metrics.metrics.executor == "coroutine" for metrics in facts.meters)
        if facts.journal.own_loop or facts.waiting < 0.1 or facts.share(inline) > 0.2 or not awaited:
            return None
        remedy = "Pass background=True to with_options, so that the pipeline has a loop of its own"
        if own > 0.2 and lag > max(0.003, 0.1 * own * facts.seconds / max(facts.delivered, 1)):
            finding = "The consumer blocks the event loop, so the pipeline stands still while it works."
            gain = 1 / max(own, facts.waiting, facts.loop_cores)
            return Verdict("consumer", "blocked loop", finding, remedy, gain)
        if lag > 0.02 and facts.loop_cores < 0.3 and self._meter is not facts.consumer:
            finding = f"Some other task blocks the event loop: its timers are {show_seconds(lag)} late."
            return Verdict(self._name, "blocked loop", finding, remedy)
        return None

    def consumer(self) -> Verdict:
        facts = self._facts
        finding = f"The consumer is the bottleneck: it waits for data {facts.waiting:.0%} of the time."
        if facts.waiting < 0.05 or facts.chain(inputs(facts.consumer))[1] == inputs(facts.consumer):
            return Verdict("consumer", "consumer", finding, "A faster pipeline would gain little")
        remedy = "End the pipeline with prefetch(), so that it works while the consumer does"
        return Verdict("consumer", "consumer", finding, remedy, 1 / max(1 - facts.waiting, facts.waiting))

    def serial(self) -> Verdict:
        facts, metrics, name, opener = self._facts, self._meter, self._name, self._opener
        load = min(1.0, facts.share(metrics.metrics.self_time) / facts.stages_open(self._reader))
        computes = facts.loop_cores > 0.5 * load and metrics.metrics.executor in (None, "inline", "coroutine")
        if opener is not None and metrics.metrics.executor != "inline" and not computes:
            return self._inner_waits(opener)
        is_map = metrics.info.maps
        taking = f"{name} takes {load:.0%} of the time"
        if computes:
            finding = f"{taking}, computing on the event loop, which has one core and holds the GIL."
            return self._to_processes(finding, load, freed=load) if is_map else self._restructure("gil", finding)
        gain = self._gain(load / _STEP, freed=load)
        remedy = f"Give {name} num_parallel_calls={_STEP}, or AUTOTUNE"
        if metrics.metrics.executor == "inline":
            finding = f"{taking} in calls that block the event loop."
            return Verdict(name, "blocked loop", finding, f"{remedy}, which moves it to threads", gain)
        finding = f"{taking}, waiting for one element after another."
        if metrics.info.opens_datasets:
            remedy = f"Use interleave with num_parallel_calls=AUTOTUNE for {name}, which opens inputs ahead"
            return Verdict(name, "waiting", finding, remedy)
        return Verdict(name, "waiting", finding, remedy, gain) if is_map else self._restructure("waiting", finding)

    def _restructure(self, bound: str, finding: str) -> Verdict:
        how = 'executor="process"' if bound == "gil" else "num_parallel_calls=AUTOTUNE"
        if self._meter.children:
            return Verdict(self._name, bound, finding, f"Do the slow part of {self._name} in a map with {how}")
        return Verdict(self._name, bound, finding, f"Read several sources at once, by interleave with {how}")

    def _inner_waits(self, opener: StageGroup) -> Verdict:
        finding = f"{opener.name} spends its time waiting for {self._name} in its inner datasets."
        if opener.parallel_inputs:
            remedy = f"Raise the cycle_length of {opener.name} to {2 * opener.parallel_inputs}, which changes the order"
            return Verdict(self._name, "waiting", finding, remedy, self._gain(0.5))
        remedy = f"Read several at once: use interleave with num_parallel_calls=AUTOTUNE for {opener.name}"
        return Verdict(self._name, "waiting", finding, remedy)

    def _to_processes(self, finding: str, load: float, freed: float = 0.0) -> Verdict:
        facts, name = self._facts, self._name
        if facts.cores < 1.5:
            return Verdict(name, "gil", finding, f"There is no second core to use, so only a cheaper {name} would help")
        if self._meter.metrics.self_time < 20e-6 * self._meter.metrics.elements:
            return Verdict(name, "gil", finding, f"Its calls are too short to send away; call {name} on whole batches")
        if self._meter.settings.placement is not None and self._meter.settings.placement.reason:
            return Verdict(name, "gil", finding, f"It stays where it is, since {self._meter.settings.placement.reason}")
        gil = max(0.0, facts.process_cores - load)
        gain = self._gain(_PROCESS_TOLL * facts.used_cores / facts.cores, freed=freed, gil=gil)
        if self._meter.metrics.executor == "coroutine":
            return Verdict(name, "gil", finding, f'Move what {name} computes to a map with executor="process"')
        return Verdict(name, "gil", finding, f'Give {name} executor="process"', gain)

    def memory(self) -> Verdict:
        budget = self._facts.options.ram_budget
        limit = "the free memory" if budget is None else f"ram_budget={budget} ({show_bytes(budget)})"
        finding = f"{self._name} could read further ahead, but {limit} has no room for more of its elements."
        return Verdict(self._name, "budget", finding, "Double ram_budget", self._gain(0.5))

    def buffer(self) -> Verdict:
        facts, name = self._facts, self._name
        totals, size = facts.totals(self._meter), self._meter.settings.limits["buffer_size"].value
        finding = f"{name} stands idle whenever its buffer_size of {size} is used up, and then its reader must wait."
        left = facts.load(self._meter) or 1 - totals.share(totals.full)
        return Verdict(name, "fixed setting", finding, "Leave its buffer_size to AUTOTUNE", self._gain(left))

    def interleave(self) -> Verdict:
        facts, metrics, name = self._facts, self._meter, self._name
        totals, opening = facts.totals(metrics), facts.totals(metrics, "opening")
        calls, ahead, length = (
            metrics.settings.limits["parallelism"],
            metrics.settings.limits["inputs_ahead"],
            metrics.parallel_inputs,
        )
        if not calls.tunable and calls.value < length:
            finding = f"{name} reads only {calls.value} of its {length} inputs at once."
            remedy = f"Raise its num_parallel_calls to {length}"
            return Verdict(name, "fixed setting", finding, remedy, self._gain(calls.value / length))
        if opening.starved < totals.starved / 2:
            return self._inner_waits(metrics) if inner(metrics) else Verdict(name, "waiting", f"{name} is waiting.")
        finding = f"{name} waits for its inputs to open {opening.share(opening.starved):.0%} of the time."
        if ahead.tunable and facts.options.autotune:
            return Verdict(name, "waiting", finding, "Fewer and larger inputs would help")
        wanted = length + 2 * ahead.value
        gain = self._gain(max(0.5, 1 - opening.share(opening.starved)))
        remedy = f"Set its prefetch_input_elements to {wanted}, or AUTOTUNE"
        return Verdict(name, "fixed setting", finding, remedy, gain)

    def calls(self) -> Verdict:
        facts, metrics, name = self._facts, self._meter, self._name
        totals, limit = facts.totals(metrics), metrics.settings.limits["parallelism"]
        own_cores, running = (
            facts.share(metrics.metrics.cpu_time),
            totals.share(totals.busy) * facts.stages_open(metrics),
        )
        if totals.short_of_room > totals.short_of_calls and not metrics.settings.limits["buffer_size"].tunable:
            return self.buffer()
        if own_cores > 0.4 and facts.used_cores > 0.75 * facts.cores:
            if facts.cores >= facts.machine_cores:
                finding = f"{name} is computing, and all {facts.cores:g} cores are in use."
                return Verdict(name, "cores", finding, f"Only more cores or a cheaper {name} would help, or a cache")
            if limit.tunable:
                finding = f"{name} is computing, and cpu_budget={facts.options.cpu_budget:g} is used up."
                gain = self._gain(0.0, cores=facts.machine_cores)
                return Verdict(name, "budget", finding, f"Raise cpu_budget to {facts.machine_cores:g}", gain)
        if metrics.metrics.executor == "thread" and own_cores > 0.5 and facts.process_cores < 1.25:
            if running > 1.7 or limit.tunable:
                finding = f"{name} holds the GIL: however many threads it has, they use one core."
                return self._to_processes(finding, own_cores)
        elif metrics.metrics.executor in ("coroutine", "inline") and facts.loop_cores > 0.75:
            finding = f"{name} keeps the event loop busy, which has one core and holds the GIL."
            if metrics.metrics.executor == "inline":
                return self._to_processes(finding, facts.share(metrics.metrics.self_time))
            return Verdict(name, "gil", finding, "Do more in each call, or move computing to a map in processes")
        if limit.tunable and facts.options.autotune:
            finding = f"{name} is waiting, with {limit.value} calls at once: {limit.reason or 'still being tuned'}."
            return Verdict(name, "waiting", finding, "Only quicker answers from what it waits for would help")
        gain = self._gain(facts.load(metrics) / _STEP)
        wanted = max(limit.value + 1, min(_STEP * limit.value, math.ceil(1.2 * gain * limit.value)))
        finding = f"{name} makes only {limit.value} call{'s' * (limit.value > 1)} at once, and all are in use."
        remedy = f"Raise its num_parallel_calls to {wanted}, or leave it to the tuner with AUTOTUNE"
        if metrics.metrics.executor == "thread" and own_cores > 0.5 * running:
            remedy += ', with executor="process" if it holds the GIL'
        return Verdict(name, "fixed setting", finding, remedy, gain)
