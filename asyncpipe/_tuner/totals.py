"""What the consumer, the process and each stage have done: in the whole pass, or lately."""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter, process_time
from typing import NamedTuple

from asyncpipe._engine.metrics import UtilizationTotals
from asyncpipe._engine.session import Instant, Session
from asyncpipe._engine.stage_group import StageGroup

# The past fades with a time constant that is a share of the pass's age, within bounds in seconds.
_MEMORY_SHARE = 0.2
_SHORTEST_MEMORY = 0.04
_LONGEST_MEMORY = 0.5
_REMEMBERED_ELEMENTS = 8  # It also covers so many of the consumer's elements, however slowly those come.
_LONGEST_STEP = 0.5  # Seconds. A consumer that is away for longer has paused, and will want its old pace back.


class Counters(NamedTuple):
    """Immutable totals of the consumer and the process. All but the two counts are seconds."""

    time: float = 0.0  # By the loop's clock.
    waited: float = 0.0  # By the consumer.
    delivered: float = 0
    process_cpu: float = 0.0
    loop_cpu: float = 0.0
    timers: float = 0
    lateness: float = 0.0

    @property
    def loop_lag(self) -> float:
        """How late the loop's timers were on average."""
        return self.lateness / self.timers if self.timers else 0.0

    def since(self, earlier: Counters) -> Counters:
        return Counters._make(now - then for now, then in zip(self, earlier, strict=True))


class StageTotals(NamedTuple):
    """Immutable totals of one group, in counts and seconds."""

    elements: float = 0
    own_time: float = 0.0
    cpu_time: float = 0.0
    # These are as in `UtilizationTotals`, and 0 unless it works ahead.
    open: float = 0.0
    active: float = 0.0
    calls: float = 0
    latency: float = 0.0
    openings: float = 0
    opening_latency: float = 0.0


class Totals(NamedTuple):
    """The totals of one span of a pass. The first group is the consumer's, and each comes before its inputs."""

    counters: Counters
    stages: dict[StageGroup, StageTotals]


def utilization_totals(group: StageGroup, now: float, activity: str = "work") -> UtilizationTotals:
    utilization = group.metrics.utilizations.get(activity)
    return UtilizationTotals() if utilization is None else utilization.totals(now)


def read_stages(consumer: StageGroup, now: float) -> dict[StageGroup, StageTotals]:
    """The totals since the pass began. It works on any thread."""
    stages = {}
    for group in consumer.breadth_first():
        metrics = group.metrics
        if metrics.utilizations:
            work = utilization_totals(group, now)
            opening = utilization_totals(group, now, "opening")
            calls = work.open, work.active, work.finished, work.latency, opening.finished, opening.latency
            stages[group] = StageTotals(metrics.elements, metrics.self_time, metrics.cpu_time, *calls)
        else:
            own_time = metrics.self_time
            if not metrics.is_remote:  # Calls that are made side by side on demand add up to more than they take.
                own_time = min(own_time, max(0.0, metrics.total_time - metrics.wait_time))
            stages[group] = StageTotals(metrics.elements, own_time, metrics.cpu_time)
    return stages


def whole_pass(consumer: StageGroup, session: Session, now: float) -> Totals:
    """The totals up to `now`, by the loop's clock, or to the end if the pass is over. It works on any thread."""
    timeline = session.timeline
    end = timeline.ended or Instant(perf_counter(), process_time(), now)
    start = timeline.began or end
    seconds = end.loop - start.loop
    waited = session.consumer.waited if timeline.ended else session.consumer.waited_until(now)
    cpu = end.cpu - start.cpu
    process = cpu, cpu * timeline.loop_share, timeline.timers, timeline.lateness
    counters = Counters(seconds, min(waited, seconds), session.consumer.delivered, *process)
    stages = read_stages(consumer, end.loop)
    # An iterator may lie unread before it is asked for a report, as in a notebook.
    given_at = session.consumer.given_at
    if given_at is None or session.consumer.waiting_since is not None:
        return Totals(counters, stages)
    pause = end.loop - given_at - max(_LONGEST_STEP, given_at - start.loop - counters.waited)
    return _without_pause(Totals(counters, stages), pause)


def _without_pause(span: Totals, pause: float) -> Totals:
    """`span` less the seconds for which the consumer was away and the stages stood still."""
    seconds = span.counters.time
    if not 0 < pause < seconds:
        return span
    stages = {group: each._replace(open=each.open * (1 - pause / seconds)) for group, each in span.stages.items()}
    return Totals(span.counters._replace(time=seconds - pause), stages)


class RecentTotals:
    """Totals in which the past fades, so that they follow a workload that changes. It is used on the loop."""

    def __init__(self, consumer: StageGroup, counters: Counters) -> None:
        self._consumer = consumer
        self._began = counters.time
        self._last = Totals(counters, read_stages(consumer, counters.time))
        self.totals = Totals(Counters(), dict.fromkeys(self._last.stages, StageTotals()))

    def forget_quickly(self) -> None:
        """The workload has changed, so let the past fade as fast as in a new pass."""
        self._began = self._last.counters.time

    def update(self, counters: Counters) -> None:
        last = self._last
        self._last = Totals(counters, read_stages(self._consumer, counters.time))
        nothing = StageTotals()
        stages = {
            group: StageTotals._make(
                max(0.0, new - old) for new, old in zip(now, last.stages.get(group, nothing), strict=True)
            )
            for group, now in self._last.stages.items()
        }
        span = counters.since(last.counters)
        memory = min(max(_MEMORY_SHARE * (counters.time - self._began), _SHORTEST_MEMORY), _LONGEST_MEMORY)
        kept = math.exp(-min(span.time / memory, span.delivered / _REMEMBERED_ELEMENTS))
        span, stages = _without_pause(Totals(span, stages), span.time - span.waited - _LONGEST_STEP)

        def faded(sums: Sequence[float], more: Sequence[float]) -> list[float]:
            return [kept * total + added for total, added in zip(sums, more, strict=True)]

        self.totals = Totals(
            Counters(*faded(self.totals.counters, span)),
            {
                group: StageTotals(*faded(self.totals.stages.get(group, nothing), each))
                for group, each in stages.items()
            },
        )
