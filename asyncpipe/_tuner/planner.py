"""Builds the performance model of a running pipeline, and optimises it for the settings that the tuner aims at."""

import math
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.stage_group import BUFFER_SIZE, INNER, PARALLELISM, StageGroup
from asyncpipe._tuner.stage_tuner import CORES_ARE_FULL, MEMORY_IS_FULL, NEGLIGIBLE_WAIT, StageTuner
from asyncpipe._util.machine import SystemLoad
from asyncpipe.autotune import (
    AsyncInterleave,
    AsyncKnownRatio,
    Interleave,
    Model,
    Node,
    Parameter,
    Source,
    UnknownRatio,
)
from asyncpipe.autotune.model import optimize_in_steps

# The seconds between two plans. They double each time.
_FIRST_INTERVAL = 0.01
_LONGEST_INTERVAL = 60.0
_SHORT_INTERVAL = 1.0  # Up to here the next plan comes soon enough, even if the last one has proved wrong.
_LEAST_RUNNING = 1e-3

# For the reasons why an optimiser stops, what `explain()` says.
_REASONS = {"cpu_budget": CORES_ARE_FULL, "gil": "the GIL is in full use", "ram_budget": MEMORY_IS_FULL}


class Cost(NamedTuple):
    """The immutable seconds that a stage spends on one element. `cpu` and `gil` are parts of `time`."""

    time: float = 0.0
    cpu: float = 0.0
    gil: float = 0.0  # Computing that holds this process's GIL.


class PipelineModel(NamedTuple):
    """A model of a pipeline, and its parameter for each live limit that may be tuned. It belongs to one thread."""

    model: Model
    parameters: dict[Limit, Parameter]


class _Work(NamedTuple):
    """An immutable reading of a group's running totals."""

    elements: int = 0
    self_time: float = 0.0
    cpu_time: float = 0.0


class Planner:
    """Makes *plans*: it models the pipeline as it has lately behaved, and optimises that. It is used on the loop.

    Plans come at doubling intervals, and soon again once measurement contradicts one. It changes no limit, and only
    publishes `proposals` when a plan is complete.
    """

    def __init__(self, consumer: StageGroup, algorithm: str, now: float) -> None:
        self.model: Model | None = None  # Of the last complete plan.
        self.proposals: dict[Limit, int] = {}
        self.reason = ""  # The resource that kept that plan from proposing more, if any.
        self.interval = _FIRST_INTERVAL  # From the next plan to the one after it.
        self._consumer = consumer
        self._algorithm = algorithm
        self._next_plan = now
        # For each group, its totals and its cost at the last plan for which it had given an element.
        self._work: dict[StageGroup, _Work] = {}
        self._costs: dict[StageGroup, Cost] = {}

    def is_due(self, now: float) -> bool:
        return now >= self._next_plan

    def check_proposal(self, limit: Limit, now: float, *, workload_changed: bool) -> None:
        """Plan anew if the workload has changed, or if trials have taken `limit` far beyond its proposal."""
        outgrown = limit.value > 2 * self.proposals.get(limit, math.inf)
        if workload_changed or (outgrown and self.interval > _SHORT_INTERVAL):
            self.proposals.pop(limit, None)
            self.interval = _FIRST_INTERVAL
            self._next_plan = now

    def plan(
        self,
        now: float,
        load: SystemLoad,
        tuners: Mapping[StageGroup, StageTuner],
        *,
        consumer_time: float,
        cpu_budget: float,
        ram_budget: int,
    ) -> Generator[None, None, None]:
        """Make one plan, in short steps between which the caller may let other tasks run."""
        self._next_plan = now + self.interval
        self.interval = min(2 * self.interval, _LONGEST_INTERVAL)
        model, parameters = build_model(self._consumer, lambda group: self._cost(group, load, tuners), consumer_time)
        yield
        result = yield from optimize_in_steps(model, self._algorithm, cpu_budget, ram_budget)
        self.model = model
        self.proposals = {limit: int(parameter.value) for limit, parameter in parameters.items()}
        self.reason = _REASONS.get(result.reason, "")

    def _cost(self, group: StageGroup, load: SystemLoad, tuners: Mapping[StageGroup, StageTuner]) -> Cost:
        """The cost of the elements that the group has given since the last plan. If there are none, the old cost."""
        metrics = group.metrics
        before = self._work.get(group, _Work())
        elements = metrics.elements - before.elements
        if elements < 1:
            return self._costs.get(group, Cost())
        self._work[group] = _Work(metrics.elements, metrics.self_time, metrics.cpu_time)
        calls = tuners[group].latest_calls if group in tuners else None
        time = max(metrics.self_time - before.self_time, 0.0) / elements if calls is None else calls.latency
        cpu = max(metrics.cpu_time - before.cpu_time, 0.0) / elements
        if metrics.executor == "inline":
            cpu = time
            holds_gil = True
        elif metrics.executor == "coroutine" and calls is not None:
            # The loop's CPU time is not known by stage, so each stage with parallel coroutines is charged an even part.
            sharers = sum(1 for other in tuners if other.metrics.executor == "coroutine")
            cpu = load.loop_cores * calls.latency / max(calls.running, _LEAST_RUNNING) / sharers
            holds_gil = True
        else:
            holds_gil = metrics.executor == "thread" and calls is not None and load.threads_share_gil(calls.running)
        cpu = min(cpu, time)
        self._costs[group] = Cost(time, cpu, cpu if holds_gil else 0.0)
        return self._costs[group]


def mean_cost(group: StageGroup) -> Cost:
    """A group's cost over the whole pass, for a model that is built without a tuner's measurements."""
    metrics = group.metrics
    elements = max(metrics.elements, 1)
    time = metrics.self_time / elements
    if metrics.executor == "inline":
        return Cost(time, cpu=time, gil=time)
    return Cost(time, cpu=min(time, metrics.cpu_time / elements))


def build_model(consumer: StageGroup, cost_of: Callable[[StageGroup], Cost], consumer_time: float) -> PipelineModel:
    """Model the groups upstream of `consumer`, which spends `consumer_time` seconds on each element."""
    (last,) = consumer.children.values()
    groups = [last]
    for group in groups:
        groups += list(group.children.values())
    parameters: dict[Limit, Parameter] = {}
    nodes: dict[StageGroup, Node] = {}
    for group in reversed(groups):  # Each comes after its inputs.
        parallelism = _parameter(group.settings.limits.get(PARALLELISM), parameters)
        buffer_size = _parameter(group.settings.limits.get(BUFFER_SIZE), parameters)
        nodes[group] = _node(group, nodes, cost_of(group), parallelism, buffer_size)
    model = Model(nodes[last], consumer_time=consumer_time, good_enough=NEGLIGIBLE_WAIT * consumer_time)
    return PipelineModel(model, parameters)


def _parameter(limit: Limit | None, tunable: dict[Limit, Parameter]) -> Parameter | None:
    """The model's parameter for `limit`. If that may be tuned, the two are also added to `tunable`."""
    if limit is None:
        return None
    value = limit.value
    parameter = Parameter(
        value, minimum=min(limit.minimum, value), maximum=max(limit.maximum, value), tunable=limit.tunable
    )
    if limit.tunable:
        tunable[limit] = parameter
    return parameter


def _node(
    group: StageGroup,
    nodes: Mapping[StageGroup, Node],
    cost: Cost,
    parallelism: Parameter | None,
    buffer_size: Parameter | None,
) -> Node:
    """The model's node for `group`, over the `nodes` of its inputs."""
    metrics = group.metrics
    name = group.name
    inputs = [nodes[child] for (role, _), child in group.children.items() if role != INNER]
    inner = [nodes[child] for (role, _), child in group.children.items() if role == INNER]
    output: dict[str, Any] = {
        "elements": metrics.elements,
        "bytes_produced": metrics.elements * group.sizer.element_bytes,
    }
    work: dict[str, Any] = {
        "processing_time": metrics.elements * cost.time,
        "cpu_time": metrics.elements * cost.cpu,
        "gil_time": metrics.elements * cost.gil,
        "bytes_consumed": sum(child.metrics.bytes for child in group.children.values()),
    }
    buffer: dict[str, Any] = {}
    if metrics.buffer_usage is not None:
        buffer["buffered_elements"] = max(metrics.buffered or 0, 0)
        buffer["buffered_bytes"] = max(metrics.buffer_usage.bytes, 0)

    if group.parallel_inputs:
        for node in inner:  # All the inner datasets of one shape have one group, so its node stands for several.
            node.copies = max(1, group.parallel_inputs // len(inner))
        return AsyncInterleave(
            name, inputs + inner, parallelism=parallelism, buffer_size=buffer_size, **output, **work, **buffer
        )
    if inner:
        return Interleave(name, inputs + inner, **output, **work)
    if parallelism is not None:  # A parallel map is two nodes: its calls, and the buffer in which their results wait.
        calls = AsyncKnownRatio(name, inputs, parallelism=parallelism, **output, **work)
        buffer_size = buffer_size or Parameter(tunable=False)
        return AsyncKnownRatio(f"{name} results", [calls], buffer_size=buffer_size, **output, **buffer)
    if group.info.only_buffers:
        return AsyncKnownRatio(name, inputs, buffer_size=buffer_size, **output, **buffer)
    if inputs:
        return UnknownRatio(name, inputs, **output, **work)
    return Source(name, **output, **work)
