"""Builds the performance model from a description, and asks it how fast the pipeline is or could be."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NamedTuple

from asyncpipe._engine.limits import IN_TRANSIT
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import BUFFER_SIZE, INPUTS_AHEAD, PARALLELISM, StageGroup
from asyncpipe._tuner.description import Cost, Description, Range, StageFacts
from asyncpipe._util.machine import default_cpu_budget, usable_cores
from asyncpipe.autotune import Model, Node, Parameter, Result
from asyncpipe.autotune.live import Buffer, Calls, Consumer, Readers, Step
from asyncpipe.autotune.model import optimize_in_steps, run_to_end
from asyncpipe.autotune.optimizers import Snapshot

NEGLIGIBLE_WAIT = 0.004  # So small a share of an element's time is not worth more calls or more memory.

_LEAST_RAM_SHARE = 0.3
# A map with few calls, which are busy for this share of the time, falls behind if it has no room for a result.
_FEW_CALLS = 2
_MOSTLY_BUSY = 0.75
_SHORTEST_TIME = 1e-9
_TWO_CORES = 1.5  # A quota may be a fraction, and half a core is enough for a worker process to pay.


class Budgets(NamedTuple):
    """The immutable resources of one pass."""

    cores: float  # For its calls in threads and processes.
    machine_cores: float  # For all that it does.
    ram: float

    @property
    def is_strict(self) -> bool:
        """Whether the calls may use less than the machine has, so that nothing but the tuner stops them."""
        return self.cores < self.machine_cores

    @property
    def has_second_core(self) -> bool:
        return self.cores >= _TWO_CORES


def budgets_of(session: Session) -> Budgets:
    """As if the pass were the only one of this process."""
    machine_cores = usable_cores()
    return Budgets(
        min(session.options.cpu_budget or default_cpu_budget(), machine_cores), machine_cores, session.budget.size()
    )


class PipelineModel:
    """The model of a described pipeline within budgets, and its predictions. It belongs to one thread.

    Its times are for one of the consumer's elements. Its parameters start at the values that the limits have.
    """

    def __init__(self, description: Description, budgets: Budgets) -> None:
        self.description = description
        self.budgets = budgets
        self.parameters: dict[tuple[StageGroup, str], Parameter] = {}  # By the group and the name of its limit.
        self.nodes: dict[StageGroup, Node] = {}  # The node that does each group's work.
        self.model = Model(self._build())
        self.snapshot = Snapshot(self.model.root, 0.0)

        work = self.snapshot.work
        self.cpu_budget = budgets.machine_cores
        if budgets.is_strict and work.cpu and (charged := sum(map(self.cpu_time, filter(self.is_charged, self.nodes)))):
            self.cpu_budget = min(self.cpu_budget, budgets.cores * work.cpu / charged)
        self.cores_time = work.cpu / self.cpu_budget  # No setting beats either of these.
        self.gil_time = work.gil

    def is_charged(self, group: StageGroup) -> bool:
        """Whether the group's calls count against a strict budget. The tuner has no say in the CPU of any others."""
        calls = self.description.stages[group].limits.get(PARALLELISM)
        is_tuned = calls is not None and calls.minimum < calls.maximum
        return is_tuned and isinstance(self.nodes[group], Calls) and group.metrics.executor in ("thread", "process")

    def visits(self, group: StageGroup) -> float:
        """The group's elements for each of the consumer's."""
        return self.snapshot.visits[self.nodes[group]]

    def cpu_time(self, group: StageGroup) -> float:
        cost = self.description.stages[group].cost
        return self.visits(group) * (cost.cpu + cost.hand_over)

    def time_with_gil(self, group: StageGroup) -> float:
        cost = self.description.stages[group].cost
        return self.visits(group) * (cost.gil + cost.hand_over)

    def tuned_bytes(self, group: StageGroup) -> float:
        """What the group's tuned calls and buffers may hold."""
        names = [name for each, name in self.parameters if each is group]
        return self.description.stages[group].element_bytes * sum(self.parameters[group, name].value for name in names)

    def output_time(self) -> float:
        """The time as if the cores and the GIL had no bounds."""
        return self.snapshot.output_time(self.snapshot.values)

    def time(self) -> float:
        """The time with the limits as they are."""
        return self._bounded(self.output_time())

    def best_time(self) -> float:
        """The time once the tuner has set all that it may."""
        return self.time_of(run_to_end(self.optimize("hill_climb")))

    def time_of(self, result: Result) -> float:
        return self._bounded(result.output_time)

    def optimize(self, algorithm: str) -> Generator[None, None, Result]:
        """Set the parameters, in short steps. It stops where even the largest settings would gain next to nothing."""
        largest = list(self.snapshot.values)
        for index, setting in self.snapshot.tunable.items():
            largest[index] = setting.parameter.maximum
        self.model.good_enough = (1 + NEGLIGIBLE_WAIT) * self.snapshot.output_time(largest)
        yield
        return (yield from optimize_in_steps(self.model, algorithm, self.cpu_budget, self.ram_budget))

    @property
    def ram_budget(self) -> float:
        tuned = [group for group, _ in self.parameters]
        largest = max((self.description.stages[group].element_bytes for group in tuned), default=0)
        # The engine always admits one large element, such as a batch, and still leaves small ones a part of the budget.
        least = self.snapshot.buffered_bytes(self.snapshot.minimums()) + _LEAST_RAM_SHARE * self.budgets.ram
        return max(least, self.budgets.ram - IN_TRANSIT * largest)

    def _bounded(self, output_time: float) -> float:
        return max(output_time, self.cores_time, self.gil_time, _SHORTEST_TIME)

    def _build(self) -> Node:
        stages = self.description.stages
        groups = [self.description.consumer]
        open_at_once = {groups[0]: 1}
        copies = {groups[0]: 1}
        for group in groups:
            for source in stages[group].inputs + stages[group].inner:
                groups.append(source)
                copies[source] = max(1, stages[source].stages // open_at_once[group])
                open_at_once[source] = open_at_once[group] * copies[source]

        heads: dict[StageGroup, Node] = {}  # The node that each group's reader reads.
        buffered: set[StageGroup] = set()  # The groups at or upstream of which something works ahead.
        for group in reversed(groups):
            facts = stages[group]
            sources = facts.inputs + facts.inner
            if facts.limits or not buffered.isdisjoint(sources):
                buffered.add(group)
            if facts.cycle_length:
                heads[group] = self._interleave(group, facts, heads)
            elif PARALLELISM in facts.limits:
                heads[group] = self._parallel_map(group, facts, heads)
            elif BUFFER_SIZE in facts.limits:
                heads[group] = self._buffer(group, group.name, [heads[source] for source in sources], facts.cost)
                self.nodes[group] = heads[group]
            else:
                heads[group] = (Consumer if group is groups[0] else Step)(
                    group.name,
                    [heads[source] for source in sources],
                    ratios=[stages[source].elements / facts.elements for source in sources],
                    side_by_side=group in buffered,
                    **_measured(facts.elements, facts.cost),
                )
                self.nodes[group] = heads[group]
            heads[group].copies = copies[group]
        return heads[groups[0]]

    def _parallel_map(self, group: StageGroup, facts: StageFacts, heads: dict[StageGroup, Node]) -> Node:
        """Two nodes: its calls, and the buffer in which their results wait."""
        stages = self.description.stages
        parallelism = self._parameter(group, PARALLELISM, facts.limits[PARALLELISM])
        # A call holds its argument, and then its result.
        size = max(stages[each].element_bytes for each in [group, *facts.inputs]) if parallelism.tunable else 0
        self.nodes[group] = Calls(
            group.name,
            [heads[source] for source in facts.inputs],
            parallelism=parallelism,
            **_measured(facts.elements if facts.cost.time else 0, facts.cost, size * facts.call_size),
        )
        return self._buffer(group, f"{group.name} results", [self.nodes[group]], Cost())

    def _interleave(self, group: StageGroup, facts: StageFacts, heads: dict[StageGroup, Node]) -> Node:
        """Three nodes: the opening of its inputs and their reading, which go on side by side, and the slots' queues."""
        stages = self.description.stages
        cycle_length = facts.cycle_length
        inputs_opened = max(stages[source].elements for source in facts.inputs) if facts.inputs else 1.0
        # A reader that has nothing to do costs nothing, so there are as many as are allowed.
        readers = min(facts.limits[PARALLELISM].maximum, cycle_length)
        openings = Range.fixed(readers)
        if readers == cycle_length:
            openings = Range(*(cycle_length + ahead for ahead in facts.limits[INPUTS_AHEAD]))
        opening = Calls(
            f"{group.name} opening",
            [heads[source] for source in facts.inputs],
            parallelism=self._parameter(group, INPUTS_AHEAD, openings),
            **_measured(inputs_opened, Cost(facts.opening_time)),
        )
        read = sum(stages[source].elements for source in facts.inner)
        reading = Readers(
            group.name,
            [heads[source] for source in facts.inner],
            ratios=[stages[source].elements / read for source in facts.inner],
            parallelism=self._parameter(group, PARALLELISM, Range.fixed(max(1, min(readers, facts.inputs_so_far)))),
            elements=facts.elements,
        )
        queues = self._buffer(group, f"{group.name} results", [opening, reading], facts.cost)
        queues.ratios[0] = inputs_opened / facts.elements
        queues.queues = cycle_length
        self.nodes[group] = queues
        return queues

    def _buffer(self, group: StageGroup, name: str, inputs: list[Node], cost: Cost) -> Buffer:
        facts = self.description.stages[group]
        sizes = facts.limits.get(BUFFER_SIZE, Range.fixed(1))
        if sizes.minimum == 0 < sizes.maximum and self._has_few_busy_calls(facts):
            sizes = Range(max(sizes.value, 1), 1, sizes.maximum)
        size = self._parameter(group, BUFFER_SIZE, sizes)
        measured = _measured(facts.elements, cost, facts.element_bytes if size.tunable else 0)
        return Buffer(name, inputs, ratios=[1.0] * len(inputs), buffer_size=size, **measured)

    def _has_few_busy_calls(self, facts: StageFacts) -> bool:
        calls = facts.limits[PARALLELISM].value
        busy_seconds = facts.elements * (facts.cost.time + facts.cost.hand_over) / facts.stages
        return calls <= _FEW_CALLS and busy_seconds > _MOSTLY_BUSY * calls * self.description.seconds

    def _parameter(self, group: StageGroup, name: str, values: Range) -> Parameter:
        tunable = values.minimum < values.maximum
        parameter = Parameter(values.value, minimum=values.minimum, maximum=values.maximum, tunable=tunable)
        if tunable:
            self.parameters[group, name] = parameter
        return parameter


def _measured(elements: float, cost: Cost, element_bytes: int = 0) -> dict[str, Any]:
    """A node's totals. Only what is tuned has a size, since nothing else counts against the budget."""
    return {
        "elements": elements,
        "processing_time": elements * cost.time,
        "cpu_time": elements * (cost.cpu + cost.hand_over),
        "gil_time": elements * (cost.gil + cost.hand_over),
        "bytes_produced": elements * element_bytes,
    }
