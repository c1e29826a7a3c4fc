"""Asks the tuner's model which stage holds a pass back, and what a change would gain."""

import enum
import heapq
from typing import NamedTuple

from asyncpipe._engine.metrics import UtilizationTotals
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import BUFFER_SIZE, PARALLELISM, StageGroup
from asyncpipe._tuner.description import Description, describe
from asyncpipe._tuner.modelling import Budgets, PipelineModel, budgets_of
from asyncpipe._tuner.totals import utilization_totals, whole_pass
from asyncpipe.autotune.model import run_to_end

# The cores or the GIL are the bound if they need this share of the time that the stages do. The loop does its work in
# larger and cheaper lots as it fills, so it goes further than it seems to.
_CORES_USED_UP = 0.8
_GIL_USED_UP = 0.92
_SUSPECTS = 8  # So many of the slowest stages are tried out in the model,
_QUICKER = 0.8  # each with this share of its time.
_UNEXPLAINED = 1.15  # A pass that is so many times slower than its model may have too small a buffer,
_SHORT_OF_ROOM = 0.1  # if that is full, and its reader waits, for this share of the time each.


class PassProfile:
    """How a pass has spent its time so far, and its model. It only reads the pass, and works on any thread.

    The pass may still be running, so its figures are from slightly different moments.
    """

    def __init__(self, consumer: StageGroup, session: Session) -> None:
        timeline = session.timeline
        self.consumer = consumer
        self.options = session.options
        self.has_own_loop = session.has_own_loop
        self.groups = [group for last in consumer.inputs() for group in last.walk()]
        self._now = timeline.ended.loop if timeline.ended else session.clock()
        self.totals = whole_pass(consumer, session, self._now)
        self.seconds, waited, self.delivered, *_ = self.totals.counters
        self.waiting = self.share(waited)  # The consumer's share.

        self.budgets = budgets_of(session)
        self.description = describe(self.totals, self.budgets.machine_cores, own_loop=self.has_own_loop)
        if not self.options.autotune:
            self.description = self.description.untuned()
        self.pipeline = PipelineModel(self.description, self.budgets)
        self.tuned = run_to_end(self.pipeline.optimize("hill_climb"))  # The best that the tuner can do.

    def share(self, seconds: float) -> float:
        """`seconds` as a share of the pass's time."""
        return seconds / self.seconds if self.seconds else 0.0

    def utilization(self, group: StageGroup, activity: str = "work") -> UtilizationTotals:
        return utilization_totals(group, self._now, activity)

    def calls_in_use(self, group: StageGroup) -> float:
        """The mean share of a parallel stage's calls that were under way, or 0 for any other stage."""
        limit = group.settings.limits.get(PARALLELISM)
        totals = self.utilization(group)
        return min(1.0, totals.share(totals.busy) / limit.value) if limit else 0.0

    @property
    def measured_time(self) -> float:
        """The seconds for each of the consumer's elements."""
        return self.seconds / max(self.delivered, 1)

    @property
    def tuned_time(self) -> float:
        """The same by the model, once the tuner has done what it can."""
        return self.pipeline.time_of(self.tuned)

    @property
    def more_memory(self) -> Budgets:
        return self.budgets._replace(ram=2 * self.budgets.ram)

    def gain(self, description: Description | None = None, budgets: Budgets | None = None) -> float:
        """How many times as fast the pass would be with another description or other budgets."""
        changed = PipelineModel((description or self.description).at_full_load(), budgets or self.budgets)
        return max(1.0, self.tuned_time / changed.best_time())

    def opener_of(self, group: StageGroup) -> StageGroup | None:
        """The nearest stage whose inner dataset `group` is in."""
        openers = (each for each in self.groups if any(group in last.walk() for last in each.inner_datasets()))
        return next(openers, None)  # Inner stages come first.


class Cause(enum.Enum):
    """What it is about a stage that holds the pass back."""

    GIL = enum.auto()  # The GIL is used up, and this stage holds it longest.
    CORES = enum.auto()  # Likewise for the cores.
    MEMORY = enum.auto()  # The memory budget is used up, and this stage holds most of it.
    TIME = enum.auto()  # The time of its work, for as many calls as it makes at once.
    OPENING = enum.auto()  # The time that its inputs take to open.
    ROOM = enum.auto()  # The size of its buffer.


class Bottleneck(NamedTuple):
    """The group that holds a pass back, which may be the consumer's, and why. It is immutable."""

    group: StageGroup
    cause: Cause


def find_bottleneck(profile: PassProfile) -> Bottleneck:
    pipeline = profile.pipeline
    groups = profile.description.stages
    stages_time = pipeline.output_time()
    gil_is_used_up = pipeline.gil_time > _GIL_USED_UP * stages_time or profile.description.load.gil_is_full
    if gil_is_used_up and pipeline.gil_time > pipeline.cores_time:
        return Bottleneck(max(groups, key=pipeline.time_with_gil), Cause.GIL)
    if pipeline.cpu_budget < profile.budgets.machine_cores and profile.tuned.reason == "cpu_budget":
        return Bottleneck(max(filter(pipeline.is_charged, groups), key=pipeline.cpu_time), Cause.CORES)
    if pipeline.cores_time > _CORES_USED_UP * stages_time and pipeline.cpu_budget == profile.budgets.machine_cores:
        return Bottleneck(max(groups, key=pipeline.cpu_time), Cause.CORES)
    if profile.tuned.reason == "ram_budget" and profile.gain(budgets=profile.more_memory) > 1 / _QUICKER:
        return Bottleneck(max(groups, key=pipeline.tuned_bytes), Cause.MEMORY)
    if profile.measured_time > _UNEXPLAINED * stages_time:
        for group in profile.groups:
            if _lacks_room(profile, group):
                return Bottleneck(group, Cause.ROOM)
    suspects = [Bottleneck(group, Cause.TIME) for group in groups]
    suspects += [Bottleneck(group, Cause.OPENING) for group, facts in groups.items() if facts.opening_time]
    suspects = heapq.nlargest(_SUSPECTS, suspects, key=lambda suspect: _time_of(pipeline, suspect))
    return min(suspects, key=lambda suspect: _time_if_quicker(pipeline, suspect))


def _lacks_room(profile: PassProfile, group: StageGroup) -> bool:
    """The model knows only mean times, so it does not see the bursts and stragglers for which a buffer is too small."""
    limit = group.settings.limits.get(BUFFER_SIZE)
    if limit is None or (limit.tunable and profile.options.autotune):
        return False
    totals = profile.utilization(group)
    return min(totals.share(totals.full), totals.share(totals.starved)) > _SHORT_OF_ROOM


def _time_of(pipeline: PipelineModel, suspect: Bottleneck) -> float:
    """The most that the suspect can add to the time of one of the consumer's elements."""
    facts = pipeline.description.stages[suspect.group]
    if suspect.cause is Cause.OPENING:
        return sum(map(pipeline.visits, facts.inputs)) * facts.opening_time
    calls = facts.limits[PARALLELISM].value if PARALLELISM in facts.limits and not facts.cycle_length else 1
    return pipeline.visits(suspect.group) * facts.cost.time / calls


def _time_if_quicker(pipeline: PipelineModel, suspect: Bottleneck) -> float:
    facts = pipeline.description.stages[suspect.group]
    if suspect.cause is Cause.OPENING:
        facts = facts._replace(opening_time=_QUICKER * facts.opening_time)
    else:
        facts = facts._replace(cost=facts.cost._replace(time=_QUICKER * facts.cost.time))
    return PipelineModel(pipeline.description.changed(suspect.group, facts), pipeline.budgets).output_time()
