"""Every decision of the tuner, as a function of the meters and the vitals that it is shown."""

import math
from collections.abc import Generator

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._executors.threads import ONE_CORE
from asyncpipe._tuner.load import Counters, SystemLoad
from asyncpipe._tuner.model_builder import Cost, Mirror
from asyncpipe._tuner.stage_tuner import StageTuner
from asyncpipe.autotune import Model
from asyncpipe.autotune.model import optimize_in_steps

MEMORY = 0.06  # seconds after which a reading of the vitals has lost most of its weight
WORKER_MEMORY = 0.4  # at most, for the CPU time of worker processes, which comes in with their chunks
FIRST_INTERVAL, LAST_INTERVAL = 0.01, 60.0  # between two optimisations

_WHY = {
    "cpu_budget": "the cores are in full use",
    "gil": "the GIL is in full use",
    "ram_budget": "ram_budget has no room for more",
}


class Policy:
    """The model proposes settings. Each `StageTuner` steps toward them, and keeps what measurement bears out."""

    def __init__(
        self, consumer: StageGroup, vitals: Counters, algorithm: str, cores: float, budget: float | None
    ) -> None:
        self._consumer, self._algorithm, self._shared = consumer, algorithm, budget is None
        self._last, self._began = vitals, vitals.time
        self._worker_cores = 0.0
        self._stations: dict[StageGroup, StageTuner] = {}
        self._proposals: dict[Limit, int] = {}
        self._why = ""
        self._totals: dict[StageGroup, tuple[int, float, float]] = {}
        self._costs: dict[StageGroup, Cost] = {}
        self._consumer_time = 0.0
        self._interval, self._next_plan = FIRST_INTERVAL, vitals.time
        self._fresh = True
        self.model: Model | None = None
        self.meters: list[StageGroup] = []
        strict = budget is not None and budget < cores
        self.climate = SystemLoad(vitals, 1.0, 0.0, 0.0, 0.0, min(budget or cores, cores), strict)

    @property
    def eager(self) -> bool:
        """Whether some setting is on its way, so that the next look should come soon."""
        return any(station.eager for station in self._stations.values() if station.metrics.metrics.open_stages)

    @property
    def plan_is_due(self) -> bool:
        return self.climate.now >= self._next_plan and bool(self._stations)

    def step(self, vitals: Counters, may_open: bool = True) -> None:
        self._observe(vitals)
        self.meters = [self._consumer]
        for metrics in self.meters:
            self.meters += metrics.children.values()
            if "work" not in metrics.metrics.utilizations or not metrics.metrics.utilizations["work"].probes:
                continue
            if metrics not in self._stations:
                self._stations[metrics] = StageTuner(metrics, vitals.time)
            station = self._stations[metrics]
            station.step(self.climate, self._proposals, self._why, may_open)
            if station.calls is not None and self._parted(station):
                station.calls.shifted = False
                self._proposals.pop(station.calls.limit, None)
                self._interval, self._next_plan = FIRST_INTERVAL, vitals.time

    def _parted(self, station: StageTuner) -> bool:
        """Whether what was measured has left what the model predicted."""
        assert station.calls is not None
        limit = station.calls.limit
        return station.calls.shifted or (limit.value > 2 * self._proposals.get(limit, math.inf) and self._interval > 1)

    def plan(self, ram_budget: int) -> Generator[None, None, None]:
        """Optimise the model, in steps between which the caller may let others run."""
        climate = self.climate
        self._next_plan, self._interval = climate.now + self._interval, min(2 * self._interval, LAST_INTERVAL)
        mirror = self.mirror()
        own = climate.loop + sum(station.cores for station in self._stations.values())
        others = max(0.0, climate.used - own) if self._shared else 0.0
        budget = max(climate.budget - others, climate.budget / 4)
        yield
        result = yield from optimize_in_steps(mirror.model, self._algorithm, budget, ram_budget)
        self._proposals = {limit: int(parameter.value) for limit, parameter in mirror.parameters.items()}
        self._why, self.model = _WHY.get(result.reason, ""), mirror.model

    def mirror(self) -> Mirror:
        return Mirror(self._consumer, self._cost, self._consumer_time)

    def _observe(self, vitals: Counters) -> None:
        seconds, waited, delivered, process, loop, workers = (a - b for a, b in zip(vitals, self._last, strict=True))
        if seconds <= 0:
            return
        self._last, old = vitals, self.climate
        weight = 1.0 if self._fresh else 1 - math.exp(-seconds / MEMORY)
        self._fresh = False
        own = loop / seconds + sum(station.cores for station in self._stations.values())
        memory = min(max(MEMORY, (vitals.time - self._began) / 2), WORKER_MEMORY)
        self._worker_cores += (1 - math.exp(-seconds / memory)) * (workers / seconds - self._worker_cores)
        used = process / seconds + self._worker_cores if self._shared else own
        recent = min(1.0, max(0.0, waited / seconds)), process / seconds, loop / seconds, used
        waiting, process, loop, used = (a + weight * (b - a) for a, b in zip(old[1:5], recent, strict=True))
        self.climate = SystemLoad(vitals, waiting, process, loop, used, old.budget, old.strict)
        if delivered:
            self._consumer_time += max(weight, 0.3) * (max(0.0, seconds - waited) / delivered - self._consumer_time)

    def _cost(self, metrics: StageGroup) -> Cost:
        """From what the stage has done since the last plan, if that was anything."""
        totals = metrics.metrics.elements, metrics.metrics.self_time, metrics.metrics.cpu_time
        count, seconds, cpu = (a - b for a, b in zip(totals, self._totals.get(metrics, (0, 0.0, 0.0)), strict=True))
        if count < 1:
            return self._costs.get(metrics, Cost(0.0, 0.0, 0.0))
        self._totals[metrics] = totals
        time, cpu = max(seconds, 0.0) / count, max(cpu, 0.0) / count
        station = self._stations.get(metrics)
        level = station.calls.level if station and station.calls and not metrics.parallel_inputs else None
        if level is not None:
            time = level.latency
        if metrics.metrics.executor == "inline":
            cpu = gil = time
        elif metrics.metrics.executor == "thread":
            shares_one_core = level is not None and level.running > 1.7 and 0.75 < self.climate.process < ONE_CORE
            gil = cpu if shares_one_core else 0.0
        elif metrics.metrics.executor == "coroutine" and level is not None:
            # The loop's time is not known by stage, so each parallel one is charged an even part.
            stages = sum(other.metrics.executor == "coroutine" for other in self._stations)
            cpu = gil = self.climate.loop * level.latency / max(level.running, 1e-3) / stages
        else:
            gil = 0.0
        self._costs[metrics] = Cost(time, min(cpu, time), min(gil, time))
        return self._costs[metrics]
