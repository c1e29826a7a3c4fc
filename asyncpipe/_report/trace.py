"""A pass in the Chrome trace format, which Perfetto opens."""

import heapq
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncpipe._engine.session import Timeline
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._report.explain import argument_name
from asyncpipe._util.units import printable

_LANES = 1000  # track numbers kept for each stage


def write_trace(path: str, consumer: StageGroup, journal: Timeline) -> None:
    """A reader finds the old file or the new one, never a part."""
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}")
    try:
        with draft.open("w", encoding="ascii") as file:
            file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
            for number, event in enumerate(_events(consumer, journal)):
                file.write(",\n" * bool(number) + json.dumps({"pid": 1} | event))
            file.write("\n]}\n")
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _events(consumer: StageGroup, journal: Timeline) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": "asyncpipe"}}
    meters = [metrics for child in consumer.children.values() for metrics in child.walk()]
    numbers = {metrics: number for number, metrics in enumerate([*meters, None], 1)}
    yield from _spans(journal, numbers)
    labels: dict[StageGroup, str] = {}
    for metrics in meters:  # counters of one name would be drawn as one
        labels[metrics] = metrics.name if metrics.name not in labels.values() else f"{metrics.name} #{numbers[metrics]}"
    for moment in journal.entries:
        for (metrics, name), value in moment.settings.items():
            counter = f"{labels[metrics]}: {argument_name(metrics, name)}"
            yield {"ph": "C", "name": counter, "tid": 0, "ts": round(moment.time * 1e6), "args": {"value": value}}


def _spans(journal: Timeline, numbers: dict[StageGroup | None, int]) -> Iterator[dict[str, Any]]:
    """Spans on one track must not overlap, so a stage that is open several times at once gets several."""
    origin = journal.began[0] if journal.began else 0.0
    lanes: dict[StageGroup | None, list[tuple[int, int]]] = {
        metrics: [] for metrics in numbers
    }  # when each is free again
    for metrics, started, ended, elements in sorted(journal.spans or (), key=lambda span: span[1]):
        start, end = (max(0, round((moment - origin) * 1e6)) for moment in (started, ended))
        name, free = "consumer waits" if metrics is None else metrics.name, lanes[metrics]
        if free and (free[0][0] <= start or len(free) == _LANES):
            track = heapq.heappop(free)[1]
        else:
            track = numbers[metrics] * _LANES + len(free)
            yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": printable(name)}}
            yield {"ph": "M", "name": "thread_sort_index", "tid": track, "args": {"sort_index": track}}
        heapq.heappush(free, (end, track))
        yield {"ph": "X", "name": name, "tid": track, "ts": start, "dur": end - start, "args": {"elements": elements}}
