"""Makes a pass's report. It only reads the pass, and works on any thread, while the pass runs or after it."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from asyncpipe._engine.node import Node
from asyncpipe._engine.session import Session, TimelineEntry
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._report.advice import Adviser, argument_name
from asyncpipe._report.bottleneck import PassProfile, find_bottleneck
from asyncpipe._report.caching import misplaced_caches, where_a_cache_would_pay
from asyncpipe._report.render import Findings, Series, Setting, StageRow
from asyncpipe._report.report import Report

_RATE_SECONDS = 0.05  # Each point of the throughput's history covers at least so long.


def explain(root: Node, consumer: StageGroup, session: Session) -> Report:
    """The report of the pass over `root`, whose groups are upstream of `consumer`."""
    profile = PassProfile(consumer, session)
    bottleneck = find_bottleneck(profile)
    diagnosis = Adviser(profile, bottleneck).diagnose()
    marked = diagnosis.group
    depths = Counter(inner for group in profile.groups for last in group.inner_datasets() for inner in last.walk())
    findings = Findings(
        bottleneck="consumer" if marked is consumer else marked.name,
        bound=diagnosis.bound,
        advice=[
            *diagnosis.sentences(),
            *misplaced_caches(root, consumer),
            *where_a_cache_would_pay(root, profile, marked),
        ],
        gain=diagnosis.gain,
        seconds=profile.seconds,
        elements=int(profile.delivered),
        waiting=profile.waiting,
        cores_used=profile.description.load.cores,
        cpu_budget=session.options.cpu_budget or profile.budgets.cores,
        ram_budget=session.budget.size(),
        stages=[
            _row(profile, group, depths[group], is_bottleneck=group is marked)
            for group in profile.groups
            if not group.info.hidden
        ],
        history=_history(list(session.timeline.entries)),
    )
    return Report(findings)


def _row(profile: PassProfile, group: StageGroup, depth: int, *, is_bottleneck: bool) -> StageRow:
    stats = group.stats()
    busy = profile.calls_in_use(group) if profile.utilization(group).open else min(1.0, profile.share(stats.self_time))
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
        retries=stats.retries,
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
