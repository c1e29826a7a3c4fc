"""Finds the stage that holds a pass back, by following the waits upstream from the consumer.

A *chain* is the stages that take turns in one task. Its *reader* is the consumer or a stage that works ahead, and it
reaches upstream as far as the next stages that work ahead. Within a chain the times add up, while chains overlap.
"""

from collections.abc import Iterable
from time import perf_counter, process_time
from typing import NamedTuple

from asyncpipe._engine.metrics import UtilizationTotals
from asyncpipe._engine.session import Instant, Session
from asyncpipe._engine.stage_group import BUFFER_SIZE, INNER, PARALLELISM, StageGroup
from asyncpipe._tuner.stage_tuner import memory_binds
from asyncpipe._util.machine import SystemLoad, usable_cores
from asyncpipe._util.tasks import loop_time

_LONG_WAIT = 0.2  # A chain that waits for buffers for this share of its time is faster than what fills them.
_OFTEN_FULL = 0.3  # The share of the time for which a buffer must be full before its size is blamed.
# The shares of the time for which a parallel stage waits for its inputs, if they may be or surely are its bound.
_SOMETIMES_UNSUPPLIED = 0.3
_MOSTLY_UNSUPPLIED = 0.75


class Chain(NamedTuple):
    """The stages that run when some groups are read. Nobody changes it."""

    members: list[StageGroup]
    sources: list[StageGroup]  # The stages that it reads which work ahead, and which it therefore only waits for.


class PassProfile:
    """How a pass has spent its time so far. It only reads the pass, and may be made and used on any thread.

    The pass may still be running, so its figures are from slightly different moments, and dictionaries that the loop
    adds to are copied before they are iterated.
    """

    def __init__(self, consumer: StageGroup, session: Session) -> None:
        timeline = session.timeline
        self.consumer = consumer
        self.options = session.options
        self.timeline = timeline
        self.delivered = session.consumer.delivered
        self.groups = [group for last in list(consumer.children.values()) for group in last.walk()]

        end = timeline.ended or Instant(perf_counter(), process_time(), session.clock())
        start = timeline.began or end
        # Ports time stages by the wall clock, and probes and the consumer by the loop's, which may be virtual.
        self.seconds = end.wall - start.wall
        self.loop_seconds = end.loop - start.loop
        self._totals = {
            (group, activity): utilization.totals(end.loop)
            for group in self.groups
            for activity, utilization in list(group.metrics.utilizations.items())
        }

        waiting_since = session.consumer.waiting_since
        waited = session.consumer.waited
        if waiting_since is not None and not timeline.ended:
            waited += max(0.0, loop_time() - waiting_since)
        self.waiting = min(1.0, waited / self.loop_seconds) if self.loop_seconds else 0.0  # The consumer's share.

        machine_cores = usable_cores()
        process_cores = self.share(end.cpu - start.cpu)
        self.load = SystemLoad(
            process_cores=process_cores,
            loop_cores=max(0.0, process_cores - self._cores_of("thread")),
            used_cores=process_cores + self._cores_of("process"),
            cpu_budget=min(self.options.cpu_budget or machine_cores, machine_cores),
            machine_cores=machine_cores,
        )

    def share(self, seconds: float) -> float:
        """`seconds` as a share of the pass's time."""
        return seconds / self.seconds if self.seconds else 0.0

    def totals(self, group: StageGroup, activity: str = "work") -> UtilizationTotals:
        return self._totals.get((group, activity), UtilizationTotals())

    def works_ahead(self, group: StageGroup) -> bool:
        return self.totals(group).open > 0

    def stages_open(self, group: StageGroup) -> float:
        """How many of the group's stages were working ahead at once on average, and at least 1."""
        return max(1.0, self.totals(group).open / self.loop_seconds) if self.loop_seconds else 1.0

    def calls_in_use(self, group: StageGroup) -> float:
        """The mean share of a parallel stage's calls that were under way, or 0 for any other stage."""
        limit = group.settings.limits.get(PARALLELISM)
        totals = self.totals(group)
        return min(1.0, totals.share(totals.busy) / limit.value) if limit else 0.0

    def chain(self, heads: Iterable[StageGroup]) -> Chain:
        """The chain of the stage that reads `heads`."""
        chain = Chain([], [])
        pending = list(heads)
        while pending:
            group = pending.pop()
            if self.works_ahead(group):
                chain.sources.append(group)
            else:
                chain.members.append(group)
                pending += list(group.children.values())
        return chain

    def busy_chains(self) -> dict[StageGroup, float]:
        """For each chain's reader, the share of the time for which the chain was at work."""
        shares = {}
        for reader in [self.consumer, *filter(self.works_ahead, self.groups)]:
            seconds = sum(member.metrics.self_time for member in self.chain(inputs(reader)).members)
            shares[reader] = self.share(seconds) / self.stages_open(reader)
        shares[self.consumer] += 1 - self.waiting
        return shares

    def _cores_of(self, executor: str) -> float:
        return self.share(sum(group.metrics.cpu_time for group in self.groups if group.metrics.executor == executor))


def inputs(group: StageGroup) -> list[StageGroup]:
    return [child for (role, _), child in list(group.children.items()) if role != INNER]


def inner_datasets(group: StageGroup) -> list[StageGroup]:
    """The last group of each of its inner datasets."""
    return [child for (role, _), child in list(group.children.items()) if role == INNER]


class Bottleneck(NamedTuple):
    """The group that holds a pass back, which may be the consumer's, and where it stands. It is immutable."""

    group: StageGroup
    reader: StageGroup  # Of its chain.
    opener: StageGroup | None = None  # The nearest stage whose inner dataset it is in.


def find_bottleneck(profile: PassProfile) -> Bottleneck:
    consumer = profile.consumer
    found = _search_chain(profile, consumer, inputs(consumer), reader_seconds=profile.seconds * (1 - profile.waiting))
    for group in profile.groups:  # Inner stages come first, so the first match is the nearest.
        if any(found.group in last.walk() for last in inner_datasets(group)):
            return found._replace(opener=group)
    return found


def _search_chain(
    profile: PassProfile, reader: StageGroup, heads: list[StageGroup], reader_seconds: float = 0.0
) -> Bottleneck:
    """If the chain waits long for its sources, search the slowest. Otherwise blame the member that takes longest."""
    members, sources = profile.chain(heads)
    seconds = {reader: reader_seconds} | {member: member.metrics.self_time for member in members}
    waited = sum(source.metrics.total_time for source in sources)
    if sources and waited > _LONG_WAIT * (waited + sum(seconds.values())):
        slowest = max(sources, key=lambda source: source.metrics.total_time)
        return _search_source(profile, slowest, reader)
    return Bottleneck(max(seconds, key=seconds.__getitem__), reader)


def _search_source(profile: PassProfile, group: StageGroup, reader: StageGroup) -> Bottleneck:
    """`group` works ahead, and yet `reader` waits for it. Blame the group, its inputs or its inner datasets."""
    totals = profile.totals(group)
    limits = group.settings.limits
    if PARALLELISM not in limits:  # It is a plain buffer, which is to blame only if it is too small and cannot grow.
        cannot_grow = not limits[BUFFER_SIZE].tunable or memory_binds(group)
        if cannot_grow and totals.share(totals.full) > _OFTEN_FULL:
            return Bottleneck(group, reader)
        return _search_chain(profile, group, inputs(group))

    unsupplied = profile.share(sum(child.metrics.total_time for child in inputs(group))) / profile.stages_open(group)
    held_by_limits = totals.short_of_calls + totals.short_of_room > totals.starved / 2
    if unsupplied > _MOSTLY_UNSUPPLIED or (unsupplied > _SOMETIMES_UNSUPPLIED and not held_by_limits):
        return _search_chain(profile, group, inputs(group))

    # An interleave that has calls to spare and its inputs open is only as fast as the inner datasets that it reads.
    lacks_calls_or_inputs = max(totals.short_of_calls, profile.totals(group, "opening").starved) > totals.starved / 2
    reading = sum(last.metrics.total_time for last in inner_datasets(group))
    if not lacks_calls_or_inputs and reading > totals.busy / 2:
        return _search_chain(profile, group, inner_datasets(group))
    return Bottleneck(group, reader)
