"""Finds the stage that holds a pass back, by following the waits upstream from the consumer."""

from typing import NamedTuple

from asyncpipe.engine.meter import Meter
from asyncpipe.report.facts import Facts, inner, inputs

_TELLING = 0.2  # of a chain's time: if it waits so long for a buffer, what fills the buffer is the slower side


class Suspect(NamedTuple):
    meter: Meter  # or the consumer's
    reader: Meter  # at the head of its chain
    opener: Meter | None = None  # the nearest interleave whose inner dataset it is in


def find(facts: Facts) -> Suspect:
    consumer = facts.consumer
    suspect = _in_chain(facts, consumer, inputs(consumer), facts.seconds * (1 - facts.waiting))
    openers = [meter for meter in facts.meters if any(suspect.meter in child.walk() for child in inner(meter))]
    return suspect._replace(opener=openers[0] if openers else None)


def _in_chain(facts: Facts, reader: Meter, heads: list[Meter], own: float = 0.0) -> Suspect:
    members, ahead = facts.chain(heads)
    times = {reader: own} | {member: member.self_time for member in members}
    if ahead:
        slowest = max(ahead, key=lambda meter: meter.total_time)
        waits = sum(meter.total_time for meter in ahead)
        if waits > _TELLING * (waits + sum(times.values())):
            return _within(facts, slowest, reader)
    return Suspect(max(times, key=times.__getitem__), reader)


def _within(facts: Facts, meter: Meter, reader: Meter) -> Suspect:
    totals = facts.totals(meter)
    supply = facts.share(sum(child.total_time for child in inputs(meter))) / facts.stages_open(meter)
    own = totals.pressed + totals.blocked > totals.starved / 2
    if "parallelism" not in meter.limits:
        own = totals.share(totals.full) > 0.3 and (not meter.limits["buffer_size"].tunable or meter.holdings().squeezed)
    elif not (supply > 0.75 or (supply > 0.3 and not own)):
        at_limit = max(totals.pressed, facts.totals(meter, "opening").starved) > totals.starved / 2
        reading = sum(child.total_time for child in inner(meter))
        if not at_limit and reading > totals.busy / 2:
            return _in_chain(facts, meter, inner(meter))
        own = True
    else:
        own = False
    return Suspect(meter, reader) if own else _in_chain(facts, meter, inputs(meter))
