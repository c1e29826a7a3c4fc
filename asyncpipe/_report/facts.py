"""A pass's meters, read as shares of its time."""

from collections.abc import Iterable
from time import perf_counter, process_time

from asyncpipe._engine.metrics import UtilizationTotals
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage_group import INNER, StageGroup
from asyncpipe._util.machine import usable_cores
from asyncpipe._util.tasks import loop_time


class Facts:
    """A *chain* is the stages that take turns in one task. It begins at the consumer or at a stage that works ahead."""

    def __init__(self, consumer: StageGroup, session: Session) -> None:
        self.consumer, self.options, self.journal = consumer, session.options, session.timeline
        self.delivered = session.consumer.delivered
        self.meters = [metrics for child in list(consumer.children.values()) for metrics in child.walk()]
        journal = session.timeline
        end = journal.ended or (perf_counter(), process_time(), session.clock())
        self.seconds, cpu, self.loop_seconds = (b - a for a, b in zip(journal.began or end, end, strict=True))
        self._totals = {
            (metrics, name): gauge.totals(end[2])
            for metrics in self.meters
            for name, gauge in list(metrics.metrics.utilizations.items())
        }
        since = session.consumer.waiting_since
        waited = session.consumer.waited + (
            max(0.0, loop_time() - since) if since is not None and not journal.ended else 0.0
        )
        self.waiting = min(1.0, waited / self.loop_seconds) if self.loop_seconds else 0.0
        self.machine_cores = usable_cores()
        self.cores = min(self.options.cpu_budget or self.machine_cores, self.machine_cores)
        self.process_cores = self.share(cpu)
        self.used_cores = self.process_cores + self._cores_at("process")
        self.loop_cores = max(0.0, self.process_cores - self._cores_at("thread"))

    def share(self, seconds: float) -> float:
        return seconds / self.seconds if self.seconds else 0.0

    def totals(self, metrics: StageGroup, gauge: str = "work") -> UtilizationTotals:
        return self._totals.get((metrics, gauge), UtilizationTotals())

    def works_ahead(self, metrics: StageGroup) -> bool:
        return self.totals(metrics).open > 0

    def stages_open(self, metrics: StageGroup) -> float:
        """How many stages at this place were working ahead at once."""
        return max(1.0, self.totals(metrics).open / self.loop_seconds) if self.loop_seconds else 1.0

    def chain(self, heads: Iterable[StageGroup]) -> tuple[list[StageGroup], list[StageGroup]]:
        """The stages that work when `heads` are read, and those that work ahead and are only waited for."""
        members, ahead, pending = [], [], list(heads)
        while pending:
            metrics = pending.pop()
            if self.works_ahead(metrics):
                ahead.append(metrics)
            else:
                members.append(metrics)
                pending += list(metrics.children.values())
        return members, ahead

    def load(self, metrics: StageGroup) -> float:
        """The share of the time for which the calls of a stage that works ahead were all in use."""
        limit, totals = metrics.settings.limits.get("parallelism"), self.totals(metrics)
        return min(1.0, totals.share(totals.busy) / limit.value) if limit else 0.0

    def chain_loads(self) -> dict[StageGroup, float]:
        """For each chain, by what reads it: the share of the time for which it was at work."""
        loads = {}
        for reader in [self.consumer, *filter(self.works_ahead, self.meters)]:
            members = self.chain(inputs(reader))[0]
            loads[reader] = self.share(sum(member.metrics.self_time for member in members)) / self.stages_open(reader)
        loads[self.consumer] += 1 - self.waiting
        return loads

    def _cores_at(self, place: str) -> float:
        return self.share(sum(metrics.metrics.cpu_time for metrics in self.meters if metrics.metrics.executor == place))


def inputs(metrics: StageGroup) -> list[StageGroup]:
    return [child for (role, _), child in list(metrics.children.items()) if role != INNER]


def inner(metrics: StageGroup) -> list[StageGroup]:
    return [child for (role, _), child in list(metrics.children.items()) if role == INNER]
