"""Makes a pass's report. It only reads the pass, and works on any thread, while the pass runs or after it."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from asyncpipe._engine.node import Node, beneath_one_to_one
from asyncpipe._engine.session import Session, TimelineEntry
from asyncpipe._engine.stage_group import BUFFER_SIZE, INPUTS_AHEAD, PARALLELISM, StageGroup
from asyncpipe._report.advice import Adviser
from asyncpipe._report.bottleneck import PassProfile, find_bottleneck, inner_datasets
from asyncpipe._report.render import Findings, Series, Setting, StageRow
from asyncpipe._report.report import Report

_ARGUMENTS = {PARALLELISM: "num_parallel_calls", INPUTS_AHEAD: "prefetch_input_elements"}
_RATE_SECONDS = 0.05  # Each point of the throughput's history covers at least so long.


def explain(root: Node, consumer: StageGroup, session: Session) -> Report:
    """The report of the pass over `root`, whose groups are upstream of `consumer`."""
    profile = PassProfile(consumer, session)
    bottleneck = find_bottleneck(profile)
    diagnosis = Adviser(profile, bottleneck).diagnose()
    marked = None if diagnosis.bottleneck == "consumer" else bottleneck.group
    depths = Counter(inner for group in profile.groups for last in inner_datasets(group) for inner in last.walk())
    findings = Findings(
        bottleneck=diagnosis.bottleneck,
        bound=diagnosis.bound,
        advice=[*diagnosis.sentences(), *_cache_advice(root, consumer)],
        gain=diagnosis.gain,
        seconds=profile.loop_seconds,
        elements=profile.delivered,
        waiting=profile.waiting,
        cores_used=profile.load.used_cores,
        cpu_budget=session.options.cpu_budget or profile.load.cpu_budget,
        ram_budget=session.budget.size(),
        stages=[
            _row(profile, group, depths[group], is_bottleneck=group is marked)
            for group in profile.groups
            if not group.info.hidden
        ],
        history=_history(list(session.timeline.entries)),
    )
    return Report(findings)


def argument_name(group: StageGroup, limit_name: str) -> str:
    """The argument by which a user sets one of the group's limits."""
    if limit_name == BUFFER_SIZE and group.parallel_inputs:
        return "buffer_output_elements"
    return _ARGUMENTS.get(limit_name, limit_name)


def _row(profile: PassProfile, group: StageGroup, depth: int, *, is_bottleneck: bool) -> StageRow:
    stats = group.stats()
    busy = profile.calls_in_use(group) if profile.works_ahead(group) else min(1.0, profile.share(stats.self_time))
    buffers = group.parallel_inputs or 1  # An interleave's limit is for each slot.
    return StageRow(
        name=group.name,
        depth=depth,
        elements=stats.elements,
        errors=stats.errors,
        call_time=stats.self_time / max(stats.elements, 1),
        busy=busy,
        buffered=stats.buffered,
        buffered_bytes=stats.buffered_bytes,
        buffer_size=None if stats.buffer_size is None else stats.buffer_size * buffers,
        executor=stats.executor,
        settings=list(_settings(profile, group)),
        is_bottleneck=is_bottleneck,
    )


def _settings(profile: PassProfile, group: StageGroup) -> Iterator[Setting]:
    not_yet_tuned = "the starting value" if profile.options.autotune else "the default, since autotune=None"
    placement = group.settings.placement
    if placement is not None:
        yield Setting("executor", placement.executor, placement.reason or not_yet_tuned)
    for name, limit in list(group.settings.limits.items()):
        reason = (limit.reason or not_yet_tuned) if limit.tunable else "fixed"
        yield Setting(argument_name(group, name), limit.value, reason)


def _history(entries: list[TimelineEntry]) -> list[Series]:
    """The throughput, and then each tuned setting and each buffer's contents."""
    series: dict[tuple[StageGroup, str], Series] = {}
    for entry in entries:
        for (group, name), value in entry.settings.items():
            if (group, name) not in series:
                series[group, name] = Series(f"{group.name}: {argument_name(group, name)}", [])
            series[group, name].points.append((entry.time, value))
    rates = _throughput(entries)
    return [Series("elements a second", rates), *series.values()] if rates else list(series.values())


def _throughput(entries: list[TimelineEntry]) -> list[tuple[float, float]]:
    spaced = entries[:1]
    for entry in entries:
        if entry.time - spaced[-1].time >= _RATE_SECONDS:
            spaced.append(entry)
    return [(end.time, (end.delivered - start.delivered) / (end.time - start.time)) for start, end in pairwise(spaced)]


# Caches that cannot do what their user probably wants.


class _Operator(NamedTuple):
    """An immutable pair of a node and its group, which is None if the pass never opened the node."""

    node: Node
    group: StageGroup | None


def _input_of(reader: StageGroup | None, role: int, node: Node) -> _Operator:
    while node.has_no_stage:
        node = node.inputs[0]
    return _Operator(node, None if reader is None else reader.children.get((role, node.kind)))


def _cache_advice(root: Node, consumer: StageGroup) -> Iterator[str]:
    # Each operator is paired with those downstream of it that may stop early.
    pending: list[tuple[_Operator, list[_Operator]]] = [(_input_of(consumer, 0, root), [])]
    while pending:
        operator, takes = pending.pop()
        node, group = operator
        if node.stores_elements:
            yield from filter(None, [_never_completes(operator, takes), _freezes_randomness(operator)])
        if node.stops_early:
            takes = [*takes, operator]
        pending += [(_input_of(group, role, source), takes) for role, source in enumerate(node.inputs)]


def _never_completes(cache: _Operator, takes: list[_Operator]) -> str | None:
    node, group = cache
    never = f"{node.name} never completes"
    if node.inputs[0].endless():
        return f"{never}, since its input is endless, and it grows without bound. Put it before the repeat, or a take."
    if group is None or not group.children:  # A cache that is complete does not open its input.
        return None
    metrics = group.metrics
    if metrics.errors:
        return f"{never} while an element before it fails. Mend the failure, or put ignore_errors before the cache."
    if metrics.ended_stages or metrics.elements == node.cardinality():
        return None
    for take in takes:
        if _stops_before_end(take, node):
            name = take.node.name
            return f"{never}, since {name} stops reading before its end. Put the cache after {name}."
    return None


def _stops_before_end(take: _Operator, cache: Node) -> bool:
    """Whether `take` is known to stop before the end of `cache`, which has not ended, or has stopped already."""
    node, group = take
    count: int | None = node.arguments().get("count")
    available = cache.cardinality()
    if count is not None and available is not None and beneath_one_to_one(node.inputs[0]) is cache:
        return count < available
    return group is not None and (group.metrics.ended_stages > 0 or group.metrics.elements == count)


def _freezes_randomness(cache: _Operator) -> str | None:
    node, group = cache
    upstream = list(node.inputs[0].walk())
    names = [source.name for source in upstream if source.random]
    if group is not None:  # Inner datasets are not in the tree of nodes, and are known only by their groups.
        names += [part.name for child in list(group.children.values()) for part in child.walk() if part.info.random]
    meant_to_repeat = {
        source.name for source in upstream if source.arguments().get("reshuffle_each_iteration") is False
    }
    frozen = [name for name in dict.fromkeys(names) if name not in meant_to_repeat]
    if not frozen:
        return None
    return (
        f"{node.name} freezes the random values of {', '.join(frozen)}: every epoch repeats the first. "
        f"Put {'it' if len(frozen) == 1 else 'them'} after the cache."
    )
