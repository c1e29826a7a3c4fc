"""A pass's meters, read as shares of its time."""

from collections.abc import Iterable
from time import perf_counter, process_time

from asyncpipe._engine.gauge import Totals
from asyncpipe._engine.metrics import INNER, StageMetrics
from asyncpipe._engine.session import Session, now
from asyncpipe._util.machine import usable_cores


class Facts:
    """A *chain* is the stages that take turns in one task. It begins at the consumer or at a stage that works ahead."""

    def __init__(self, consumer: StageMetrics, session: Session) -> None:
        self.consumer, self.options, self.journal = consumer, session.options, session.journal
        self.delivered = session.delivered
        self.meters = [metrics for child in list(consumer.children.values()) for metrics in child.walk()]
        journal = session.journal
        end = journal.ended or (perf_counter(), process_time(), session.clock())
        self.seconds, cpu, self.loop_seconds = (b - a for a, b in zip(journal.began or end, end, strict=True))
        self._totals = {
            (metrics, name): gauge.totals(end[2])
            for metrics in self.meters
            for name, gauge in list(metrics.gauges.items())
        }
        since = session.waiting_since
        waited = session.waited + (max(0.0, now() - since) if since is not None and not journal.ended else 0.0)
        self.waiting = min(1.0, waited / self.loop_seconds) if self.loop_seconds else 0.0
        self.machine_cores = usable_cores()
        self.cores = min(self.options.cpu_budget or self.machine_cores, self.machine_cores)
        self.process_cores = self.share(cpu)
        self.used_cores = self.process_cores + self._cores_at("process")
        self.loop_cores = max(0.0, self.process_cores - self._cores_at("thread"))

    def share(self, seconds: float) -> float:
        return seconds / self.seconds if self.seconds else 0.0

    def totals(self, metrics: StageMetrics, gauge: str = "work") -> Totals:
        return self._totals.get((metrics, gauge), Totals())

    def works_ahead(self, metrics: StageMetrics) -> bool:
        return self.totals(metrics).open > 0

    def stages_open(self, metrics: StageMetrics) -> float:
        """How many stages at this place were working ahead at once."""
        return max(1.0, self.totals(metrics).open / self.loop_seconds) if self.loop_seconds else 1.0

    def chain(self, heads: Iterable[StageMetrics]) -> tuple[list[StageMetrics], list[StageMetrics]]:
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

    def load(self, metrics: StageMetrics) -> float:
        """The share of the time for which the calls of a stage that works ahead were all in use."""
        limit, totals = metrics.limits.get("parallelism"), self.totals(metrics)
        return min(1.0, totals.share(totals.busy) / limit.value) if limit else 0.0

    def chain_loads(self) -> dict[StageMetrics, float]:
        """For each chain, by what reads it: the share of the time for which it was at work."""
        loads = {}
        for reader in [self.consumer, *filter(self.works_ahead, self.meters)]:
            members = self.chain(inputs(reader))[0]
            loads[reader] = self.share(sum(member.self_time for member in members)) / self.stages_open(reader)
        loads[self.consumer] += 1 - self.waiting
        return loads

    def _cores_at(self, place: str) -> float:
        return self.share(sum(metrics.cpu_time for metrics in self.meters if metrics.executor == place))


def inputs(metrics: StageMetrics) -> list[StageMetrics]:
    return [child for (role, _), child in list(metrics.children.items()) if role != INNER]


def inner(metrics: StageMetrics) -> list[StageMetrics]:
    return [child for (role, _), child in list(metrics.children.items()) if role == INNER]
