"""Finds the stage that holds a pass back, by following the waits upstream from the consumer."""

from typing import NamedTuple

from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._report.facts import Facts, inner, inputs

_TELLING = 0.2  # of a chain's time: if it waits so long for a buffer, what fills the buffer is the slower side


class Suspect(NamedTuple):
    metrics: StageGroup  # or the consumer's
    reader: StageGroup  # at the head of its chain
    opener: StageGroup | None = None  # the nearest interleave whose inner dataset it is in


def find(facts: Facts) -> Suspect:
    consumer = facts.consumer
    suspect = _in_chain(facts, consumer, inputs(consumer), facts.seconds * (1 - facts.waiting))
    openers = [metrics for metrics in facts.meters if any(suspect.metrics in child.walk() for child in inner(metrics))]
    return suspect._replace(opener=openers[0] if openers else None)


def _in_chain(facts: Facts, reader: StageGroup, heads: list[StageGroup], own: float = 0.0) -> Suspect:
    members, ahead = facts.chain(heads)
    times = {reader: own} | {member: member.metrics.self_time for member in members}
    if ahead:
        slowest = max(ahead, key=lambda metrics: metrics.metrics.total_time)
        waits = sum(metrics.metrics.total_time for metrics in ahead)
        if waits > _TELLING * (waits + sum(times.values())):
            return _within(facts, slowest, reader)
    return Suspect(max(times, key=times.__getitem__), reader)


def _within(facts: Facts, metrics: StageGroup, reader: StageGroup) -> Suspect:
    totals = facts.totals(metrics)
    supply = facts.share(sum(child.metrics.total_time for child in inputs(metrics))) / facts.stages_open(metrics)
    own = totals.short_of_calls + totals.short_of_room > totals.starved / 2
    if "parallelism" not in metrics.settings.limits:
        own = totals.share(totals.full) > 0.3 and (
            not metrics.settings.limits["buffer_size"].tunable or metrics.metrics.usage().budget_binds
        )
    elif not (supply > 0.75 or (supply > 0.3 and not own)):
        at_limit = max(totals.short_of_calls, facts.totals(metrics, "opening").starved) > totals.starved / 2
        reading = sum(child.metrics.total_time for child in inner(metrics))
        if not at_limit and reading > totals.busy / 2:
            return _in_chain(facts, metrics, inner(metrics))
        own = True
    else:
        own = False
    return Suspect(metrics, reader) if own else _in_chain(facts, metrics, inputs(metrics))
