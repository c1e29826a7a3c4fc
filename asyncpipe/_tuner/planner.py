"""Makes a *plan*: it optimises the model of a pipeline, and gives each tuned limit a target."""

import math
from collections.abc import Generator
from typing import NamedTuple

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.stage_group import BUFFER_SIZE, INPUTS_AHEAD, PARALLELISM, StageGroup
from asyncpipe._tuner.description import BUSY
from asyncpipe._tuner.modelling import PipelineModel
from asyncpipe.autotune import Result

# The model knows only mean times. So a stage gets so many times the calls that it needs on average, if memory allows.
MARGIN = 1.4
_MARGIN_ON_FULL_LOOP = 1.3  # There, every further coroutine makes each of the others a little dearer.
_MARGIN_ON_FULL_CORES = 1.15  # There, every further thread that computes makes the loop wait longer for a core.
# Calls that wait, and whose buffer has had to grow to so many times their number, have stragglers. They must fill it
# again quickly after each.
_UNEVEN_BUFFER = 8
_MARGIN_IF_UNEVEN = 2.5

AT_KNEE = "more calls at once only take longer each"
MEMORY_IS_FULL = "ram_budget has no room for more"

_BUDGET_SLACK = 1.15  # Calls come in whole numbers, so they may pass a strict `cpu_budget` by this factor.
_WORTH_A_PROCESS = 0.95  # A process costs memory and a start, so a need for 2.1 of them is met with 2.
_MOSTLY_WAITING = 0.1  # The share of its time for which such a call computes at most.
_MOSTLY_COMPUTING = 0.6  # The share for which such a call computes at least.
_CONSUMER_BOUND = 0.9  # The consumer sets the pace if it takes this share of the time.


class Target(NamedTuple):
    """The immutable value that a plan has for a limit, and the reason that `explain()` shows."""

    value: int
    reason: str
    most: float = math.inf  # What the budgets allow, whatever feedback asks for.
    margin: float = MARGIN  # Over the knee, if one is found.


Plan = dict[Limit, Target]


def make_plan(pipeline: PipelineModel, algorithm: str) -> Generator[None, None, Plan]:
    """It works in short steps, between which the caller may let other tasks run."""
    result = yield from pipeline.optimize(algorithm)
    return _Planner(pipeline, result).targets()


class _Planner:
    """Turns the answer of an optimiser into targets. They add up to no more than the budgets, if the answer does."""

    def __init__(self, pipeline: PipelineModel, result: Result) -> None:
        self._pipeline = pipeline
        self._stages = pipeline.description.stages
        self._result = result
        self._time = pipeline.time_of(result)
        snapshot = pipeline.snapshot
        indices = {setting.parameter: index for index, setting in snapshot.tunable.items()}
        self._indices = {key: indices[each] for key, each in pipeline.parameters.items() if each in indices}

    def targets(self) -> Plan:
        pipeline = self._pipeline
        chosen = {key: int(pipeline.parameters[key].value) for key in self._indices}
        unit_bytes = {key: pipeline.snapshot.unit_bytes[index] for key, index in self._indices.items()}
        most_calls = self._calls_within_cpu_budget()
        wanted = {
            key: min(self._with_margin(*key, value), most_calls.get(key, 1 << 30)) for key, value in chosen.items()
        }

        spare_bytes = max(0.0, pipeline.ram_budget - self._result.buffered_bytes)
        margin_bytes = sum(max(0, wanted[key] - chosen[key]) * unit_bytes[key] for key in chosen)
        affordable = min(1.0, spare_bytes / margin_bytes) if margin_bytes else 1.0
        buffers = sum(1 for _, name in chosen if name == BUFFER_SIZE)
        bytes_for_each_buffer = max(0.0, spare_bytes - margin_bytes) / max(buffers, 1)

        plan = {}
        for key, value in chosen.items():
            group, name = key
            value = min(wanted[key], value + int(affordable * (wanted[key] - value)))
            most = most_calls.get(key, math.inf)
            reason = self._reason(group, name)
            if name == BUFFER_SIZE and unit_bytes[key]:
                most = value + bytes_for_each_buffer // unit_bytes[key]
            elif unit_bytes[key] and (affordable < 1 or self._result.reason == "ram_budget"):
                most = value
                reason = MEMORY_IS_FULL
            plan[group.settings.limits[name]] = Target(value, reason, most, self._margin(group))
        for group, facts in self._stages.items():  # The model has no say in these.
            if PARALLELISM in facts.limits and (facts.cycle_length or facts.limits[PARALLELISM].maximum == 1):
                limit = group.settings.limits[PARALLELISM]
                reason = "one for each input" if facts.cycle_length else AT_KNEE
                plan[limit] = Target(limit.maximum, reason)
        return plan

    def _calls_in_use(self, group: StageGroup, name: str, time: float) -> float:
        return self._pipeline.snapshot.tunable[self._indices[group, name]].calls_in_use(time)

    def _margin(self, group: StageGroup) -> float:
        pipeline = self._pipeline
        executor = group.metrics.executor
        if executor == "coroutine" and pipeline.time_with_gil(group) > BUSY * self._time:
            return _MARGIN_ON_FULL_LOOP
        cost = self._stages[group].cost
        if (
            executor == "thread"
            and cost.cpu > _MOSTLY_COMPUTING * cost.time
            and pipeline.cores_time > BUSY * self._time
        ):
            return _MARGIN_ON_FULL_CORES
        return MARGIN

    def _with_margin(self, group: StageGroup, name: str, chosen: int) -> int:
        if name == BUFFER_SIZE:
            return chosen
        facts = self._stages[group]
        in_use = self._calls_in_use(group, name, self._time)
        if name == INPUTS_AHEAD:  # The inputs of a cycle tend to end together, so the next cycle must be ready.
            return facts.cycle_length + math.ceil(MARGIN * in_use)
        # Where the pipeline is faster than the model thinks it can be, the measurement is right.
        measured = facts.elements * facts.cost.time / facts.stages / self._pipeline.description.seconds
        margin = self._margin(group)
        buffered_calls = facts.limits[BUFFER_SIZE].value / facts.call_size
        is_uneven = buffered_calls >= _UNEVEN_BUFFER * facts.limits[PARALLELISM].value
        if is_uneven and margin == MARGIN and facts.cost.cpu < _MOSTLY_WAITING * facts.cost.time:
            margin = _MARGIN_IF_UNEVEN
        return max(chosen, math.ceil(margin * max(in_use, measured)))

    def _calls_within_cpu_budget(self) -> dict[tuple[StageGroup, str], int]:
        """The most calls for the stages that must not have more than the cores can serve."""
        pipeline = self._pipeline
        needed = {
            (group, name): self._calls_in_use(group, name, pipeline.cores_time)
            for group, name in self._indices
            if name == PARALLELISM and pipeline.is_charged(group) and pipeline.cores_time
        }
        if pipeline.cpu_budget == pipeline.budgets.machine_cores:
            in_processes = [(group, name) for group, name in needed if group.metrics.executor == "process"]
            return {key: max(1, math.ceil(_WORTH_A_PROCESS * needed[key])) for key in in_processes}
        # One stage sets the pace for all. It is the one whose calls come closest to the budget when rounded down.
        most = {key: max(1, math.ceil(calls)) for key, calls in needed.items()}
        rounded = {key: max(1, math.floor(_BUDGET_SLACK * calls)) for key, calls in needed.items()}
        paces = {key: min(most[key], rounded[key]) / calls for key, calls in needed.items() if calls}
        if paces:
            pacer = min(paces, key=lambda key: (paces[key] > _BUDGET_SLACK, abs(paces[key] - 1)))
            most[pacer] = min(most[pacer], rounded[pacer])
        return most

    def _reason(self, group: StageGroup, name: str) -> str:
        pipeline = self._pipeline
        limit = group.settings.limits[name]
        parameter = pipeline.parameters[group, name]
        if name == BUFFER_SIZE:
            return "enough to even out its stages"
        if parameter.value >= parameter.maximum and name == PARALLELISM:
            return "the most that is allowed" if parameter.maximum == limit.maximum else AT_KNEE
        if self._stages[pipeline.description.consumer].cost.time > _CONSUMER_BOUND * self._time:
            return "enough to keep up with the consumer"
        if pipeline.gil_time > max(BUSY * self._time, pipeline.cores_time):
            return "the GIL is in full use"
        if pipeline.cores_time <= BUSY * self._time:
            return "enough, since another stage is slower"
        if pipeline.cpu_budget < pipeline.budgets.machine_cores:
            return f"cpu_budget={pipeline.budgets.cores:g} allows no more"
        return "the cores are in full use"
