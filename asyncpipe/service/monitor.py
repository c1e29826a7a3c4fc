"""The open streams and the totals so far, for the status page and for Prometheus."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from asyncpipe.service.request import Asked
from asyncpipe.service.sending import Sender

Series = tuple[str, tuple[tuple[str, str], ...]]  # a metric's name, and its labels

_METRICS = {
    "max_streams": ("gauge", "Streams that may be open at once."),
    "streams": ("gauge", "Streams open now."),
    "streams_started_total": ("counter", "Streams started, reconnections included."),
    "refusals_total": ("counter", "Requests answered with an error status."),
    "elements_total": ("counter", "Elements sent, failed ones included."),
    "errors_total": ("counter", "Elements that had failed in the pipeline."),
    "bytes_total": ("counter", "Bytes sent."),
    "stage_elements_total": ("counter", "Elements that a stage has given."),
    "stage_seconds_total": ("counter", "Seconds of a stage's own work."),
    "stage_buffered_bytes": ("gauge", "Bytes in a stage's buffers now."),
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


@dataclass(eq=False)
class _Stream:
    asked: Asked
    client: str | None
    sender: Sender
    number: int
    began: float = field(default_factory=time.monotonic)


class Monitor:
    def __init__(self, pipelines: Mapping[str, str], max_streams: int) -> None:
        self._pipelines, self._max_streams = pipelines, max_streams
        self._streams: dict[_Stream, None] = {}
        self._numbers = itertools.count(1)
        self._totals: dict[Series, float] = {_series("max_streams"): max_streams}  # and those of closed streams
        for name in pipelines:
            for metric in ("streams", "streams_started_total", "elements_total", "errors_total", "bytes_total"):
                self._totals[_series(metric, dataset=name)] = 0
        self.refusals: Counter[int] = Counter()

    @contextlib.contextmanager
    def showing(self, asked: Asked, client: str | None, sender: Sender) -> Iterator[None]:
        stream = _Stream(asked, client, sender, next(self._numbers))
        self._streams[stream] = None
        try:
            yield
        finally:
            del self._streams[stream]
            _add(self._totals, (sample for sample in _samples(stream) if sample[0][0].endswith("_total")))

    def status(self) -> dict[str, Any]:
        totals = self._now()
        datasets = [
            {
                "name": name,
                "pipeline": pipeline,
                "streams": totals[_series("streams", dataset=name)],
                **{key: totals[_series(f"{key}_total", dataset=name)] for key in ("elements", "errors", "bytes")},
            }
            for name, pipeline in self._pipelines.items()
        ]
        return {"max_streams": self._max_streams, "datasets": datasets, "streams": list(map(_status, self._streams))}

    def metrics(self) -> str:
        """In Prometheus's text format."""
        lines = {
            name: [f"# HELP asyncpipe_{name} {text}", f"# TYPE asyncpipe_{name} {kind}"]
            for name, (kind, text) in _METRICS.items()
        }
        for (name, labels), value in self._now().items():
            inside = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in labels)
            lines[name].append(f"asyncpipe_{name}{{{inside}}} {value}" if labels else f"asyncpipe_{name} {value}")
        return "".join(f"{line}\n" for family in lines.values() for line in family)

    def _now(self) -> dict[Series, float]:
        totals = dict(self._totals)
        totals.update({_series("refusals_total", status=str(status)): n for status, n in self.refusals.items()})
        for stream in self._streams:
            _add(totals, _samples(stream))
        return totals


def _series(metric: str, **labels: str) -> Series:
    return metric, tuple(labels.items())


def _add(totals: dict[Series, float], samples: Iterator[tuple[Series, float]]) -> None:
    for series, value in samples:
        totals[series] = totals.get(series, 0) + value


def _samples(stream: _Stream) -> Iterator[tuple[Series, float]]:
    sender, dataset = stream.sender, stream.asked.name
    yield _series("streams", dataset=dataset), 1
    yield _series("streams_started_total", dataset=dataset), 1
    yield _series("elements_total", dataset=dataset), sender.elements
    yield _series("errors_total", dataset=dataset), sender.errors
    yield _series("bytes_total", dataset=dataset), sender.bytes
    for stage in sender.runs.stats():
        # Clients choose a shard's numbers, and must not add series without end.
        labels = {"dataset": dataset, "stage": "shard" if stage.name.startswith("shard(") else stage.name}
        yield _series("stage_elements_total", **labels), stage.elements
        yield _series("stage_seconds_total", **labels), stage.self_time
        if stage.buffered_bytes is not None:
            yield _series("stage_buffered_bytes", **labels), stage.buffered_bytes


def _status(stream: _Stream) -> dict[str, Any]:
    asked, sender = stream.asked, stream.sender
    return {
        "number": stream.number,
        "dataset": asked.name,
        "shard": asked.shard,
        "epoch": asked.epoch,
        "client": stream.client,
        "seconds": time.monotonic() - stream.began,
        "position": sender.position,
        "elements": sender.elements,
        "bytes": sender.bytes,
        "bottleneck": sender.runs.explain().bottleneck,
        "stages": [asdict(stage) for stage in sender.runs.stats()],
    }
