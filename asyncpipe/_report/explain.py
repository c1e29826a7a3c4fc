"""From a pass's meters to its report. It only reads them, and works on any thread."""

from itertools import pairwise

from asyncpipe._engine.node import Node
from asyncpipe._engine.session import Session, TimelineEntry
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._report.bottleneck import find
from asyncpipe._report.caches import cache_advice
from asyncpipe._report.facts import Facts, inner
from asyncpipe._report.findings import Findings, Series, Setting, StageRow
from asyncpipe._report.remedies import Verdict, judge
from asyncpipe._report.report import Report

_ARGUMENTS = {"parallelism": "num_parallel_calls", "inputs_ahead": "prefetch_input_elements"}
_TOO_EARLY = Verdict("consumer", "consumer", "Nothing has been read yet, so there is nothing to measure.")
_RATE_SPAN = 0.05  # seconds, at least, over which a point of the throughput is taken


def explain(root: Node, consumer: StageGroup, session: Session) -> Report:
    facts = Facts(consumer, session)
    suspect = find(facts)
    verdict = judge(facts, suspect) if facts.seconds else _TOO_EARLY
    depths = dict.fromkeys(facts.meters, 0)
    for metrics in facts.meters:
        for part in [part for child in inner(metrics) for part in child.walk() if part in depths]:
            depths[part] += 1
    named = suspect.metrics if verdict.bottleneck != "consumer" else None
    return Report(
        Findings(
            bottleneck=verdict.bottleneck,
            bound=verdict.bound,
            advice=verdict.sentences() + cache_advice(root, consumer),
            gain=verdict.gain,
            seconds=facts.loop_seconds,
            elements=facts.delivered,
            waiting=facts.waiting,
            cores_used=facts.used_cores,
            cpu_budget=facts.options.cpu_budget or facts.cores,
            ram_budget=session.budget.size(),
            stages=[
                _row(facts, metrics, depths[metrics], metrics is named)
                for metrics in facts.meters
                if not metrics.info.hidden
            ],
            history=_history(list(session.timeline.entries)),
        )
    )


def argument_name(metrics: StageGroup, limit: str) -> str:
    return (
        "buffer_output_elements" if limit == "buffer_size" and metrics.parallel_inputs else _ARGUMENTS.get(limit, limit)
    )


def _row(facts: Facts, metrics: StageGroup, depth: int, is_bottleneck: bool) -> StageRow:
    stats = metrics.stats()
    untuned = "the starting value" if facts.options.autotune else "the default, since autotune=None"
    settings = [
        Setting(argument_name(metrics, name), limit.value, (limit.reason or untuned) if limit.tunable else "fixed")
        for name, limit in list(metrics.settings.limits.items())
    ]
    if (choice := metrics.settings.placement) is not None:
        settings.insert(0, Setting("executor", choice.executor, choice.reason or untuned))
    busy = facts.load(metrics) if facts.works_ahead(metrics) else min(1.0, facts.share(stats.self_time))
    room = stats.buffer_size and stats.buffer_size * (metrics.parallel_inputs or 1)
    return StageRow(
        name=metrics.name,
        depth=depth,
        elements=stats.elements,
        errors=stats.errors,
        call_time=stats.self_time / max(stats.elements, 1),
        busy=busy,
        buffered=stats.buffered,
        buffered_bytes=stats.buffered_bytes,
        buffer_size=room,
        executor=stats.executor,
        settings=settings,
        is_bottleneck=is_bottleneck,
    )


def _history(moments: list[TimelineEntry]) -> list[Series]:
    spaced = moments[:1]
    for moment in moments:
        if moment.time - spaced[-1].time >= _RATE_SPAN:
            spaced.append(moment)
    rates = [(b.time, (b.delivered - a.delivered) / (b.time - a.time)) for a, b in pairwise(spaced)]
    series: dict[tuple[StageGroup, str], Series] = {}
    for moment in moments:
        for (metrics, name), value in moment.settings.items():
            if (metrics, name) not in series:
                series[metrics, name] = Series(f"{metrics.name}: {argument_name(metrics, name)}", [])
            series[metrics, name].points.append((moment.time, value))
    return ([Series("elements a second", rates)] if rates else []) + list(series.values())
