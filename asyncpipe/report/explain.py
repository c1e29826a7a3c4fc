"""From a pass's meters to its report. It only reads them, and works on any thread."""

from itertools import pairwise

from asyncpipe.engine.journal import Moment
from asyncpipe.engine.meter import Meter
from asyncpipe.engine.node import Node
from asyncpipe.engine.session import Session
from asyncpipe.report.bottleneck import find
from asyncpipe.report.caches import cache_advice
from asyncpipe.report.facts import Facts, inner
from asyncpipe.report.findings import Findings, Series, Setting, StageRow
from asyncpipe.report.remedies import Verdict, judge
from asyncpipe.report.report import Report

_ARGUMENTS = {"parallelism": "num_parallel_calls", "inputs_ahead": "prefetch_input_elements"}
_TOO_EARLY = Verdict("consumer", "consumer", "Nothing has been read yet, so there is nothing to measure.")
_RATE_SPAN = 0.05  # seconds, at least, over which a point of the throughput is taken


def explain(root: Node, consumer: Meter, session: Session) -> Report:
    facts = Facts(consumer, session)
    suspect = find(facts)
    verdict = judge(facts, suspect) if facts.seconds else _TOO_EARLY
    depths = dict.fromkeys(facts.meters, 0)
    for meter in facts.meters:
        for part in [part for child in inner(meter) for part in child.walk() if part in depths]:
            depths[part] += 1
    named = suspect.meter if verdict.bottleneck != "consumer" else None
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
            ram_budget=session.ledger.size(),
            stages=[_row(facts, meter, depths[meter], meter is named) for meter in facts.meters if not meter.hidden],
            history=_history(list(session.journal.moments)),
        )
    )


def argument_name(meter: Meter, limit: str) -> str:
    return "buffer_output_elements" if limit == "buffer_size" and meter.cycle_length else _ARGUMENTS.get(limit, limit)


def _row(facts: Facts, meter: Meter, depth: int, is_bottleneck: bool) -> StageRow:
    stats = meter.stats()
    untuned = "the starting value" if facts.options.autotune else "the default, since autotune=None"
    settings = [
        Setting(argument_name(meter, name), limit.value, (limit.reason or untuned) if limit.tunable else "fixed")
        for name, limit in list(meter.limits.items())
    ]
    if (choice := meter.choice) is not None:
        settings.insert(0, Setting("executor", choice.place, choice.reason or untuned))
    busy = facts.load(meter) if facts.works_ahead(meter) else min(1.0, facts.share(stats.self_time))
    room = stats.buffer_size and stats.buffer_size * (meter.cycle_length or 1)
    return StageRow(
        name=meter.name,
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


def _history(moments: list[Moment]) -> list[Series]:
    spaced = moments[:1]
    for moment in moments:
        if moment.time - spaced[-1].time >= _RATE_SPAN:
            spaced.append(moment)
    rates = [(b.time, (b.delivered - a.delivered) / (b.time - a.time)) for a, b in pairwise(spaced)]
    series: dict[tuple[Meter, str], Series] = {}
    for moment in moments:
        for (meter, name), value in moment.settings.items():
            if (meter, name) not in series:
                series[meter, name] = Series(f"{meter.name}: {argument_name(meter, name)}", [])
            series[meter, name].points.append((moment.time, value))
    return ([Series("elements a second", rates)] if rates else []) + list(series.values())
