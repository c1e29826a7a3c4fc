"""Writes a pass's timeline in the Chrome trace format, which Perfetto opens."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncpipe._engine.session import Timeline
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._report.advice import argument_name
from asyncpipe._util.files import atomic_write
from asyncpipe._util.units import printable

_TRACKS_PER_GROUP = 1000  # The tracks of group number `n` are numbered from `n` times this.

# An event's "ph" says what it is: "M" is metadata, "C" a counter's value, and "X" a span. "tid" is its track.
_Event = dict[str, Any]


def write_trace(path: str, consumer: StageGroup, timeline: Timeline) -> None:
    """Write the trace of a pass that has ended, atomically. It blocks, so it is called off the loop."""
    file_path = Path(path).expanduser()
    file_path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file_path, encoding="ascii") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        separator = "\n"
        for event in _events(consumer, timeline):
            file.write(separator + json.dumps({"pid": 1} | event))
            separator = ",\n"
        file.write("\n]}\n")


def _events(consumer: StageGroup, timeline: Timeline) -> Iterator[_Event]:
    groups = [group for last in consumer.children.values() for group in last.walk()]
    yield {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": "asyncpipe"}}
    yield from _spans(groups, timeline)
    yield from _counters(groups, timeline)


def _spans(groups: list[StageGroup], timeline: Timeline) -> Iterator[_Event]:
    """A span for each read. Spans on one track must not overlap, so a group whose reads do gets several."""
    origin = timeline.began.wall if timeline.began else 0.0
    numbers = {group: number for number, group in enumerate([*groups, None], 1)}  # None stands for the consumer.
    # For each group, a heap of its tracks by the time at which each is free again.
    tracks: defaultdict[StageGroup | None, list[tuple[int, int]]] = defaultdict(list)
    for group, started, ended, elements in sorted(timeline.spans or (), key=lambda span: span[1]):
        name = "consumer waits" if group is None else group.name
        start = _microseconds(started - origin)
        end = _microseconds(ended - origin)
        heap = tracks[group]
        if heap and (heap[0][0] <= start or len(heap) == _TRACKS_PER_GROUP):
            _, track = heapq.heappop(heap)
        else:
            track = numbers[group] * _TRACKS_PER_GROUP + len(heap)
            yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": printable(name)}}
            yield {"ph": "M", "name": "thread_sort_index", "tid": track, "args": {"sort_index": track}}
        heapq.heappush(heap, (end, track))
        yield {"ph": "X", "name": name, "tid": track, "ts": start, "dur": end - start, "args": {"elements": elements}}


def _counters(groups: list[StageGroup], timeline: Timeline) -> Iterator[_Event]:
    """The history of each tuned setting and of each buffer's contents."""
    labels: dict[StageGroup, str] = {}
    for number, group in enumerate(groups, 1):  # Counters of one name would be drawn as one.
        labels[group] = f"{group.name} #{number}" if group.name in labels.values() else group.name
    for entry in timeline.entries:
        for (group, setting), value in entry.settings.items():
            name = f"{labels[group]}: {argument_name(group, setting)}"
            yield {"ph": "C", "name": name, "tid": 0, "ts": _microseconds(entry.time), "args": {"value": value}}


def _microseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e6))
