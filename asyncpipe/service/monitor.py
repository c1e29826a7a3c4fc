"""The open streams and the totals so far, for the status page and for Prometheus."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from asyncpipe.service.request import StreamRequest
from asyncpipe.service.sender import Sender

_COUNTER = "counter"
_GAUGE = "gauge"
# Each metric's type and help text. Users' dashboards depend on these names, so they can never change.
_METRICS = {
    "max_streams": (_GAUGE, "Streams that may be open at once."),
    "streams": (_GAUGE, "Streams open now."),
    "streams_started_total": (_COUNTER, "Streams started, reconnections included."),
    "refusals_total": (_COUNTER, "Requests answered with an error status."),
    "elements_total": (_COUNTER, "Elements sent, failed ones included."),
    "errors_total": (_COUNTER, "Elements that had failed in the pipeline."),
    "bytes_total": (_COUNTER, "Bytes sent."),
    "stage_elements_total": (_COUNTER, "Elements that a stage has given."),
    "stage_seconds_total": (_COUNTER, "Seconds of a stage's own work."),
    "stage_retries_total": (_COUNTER, "Further attempts that a stage has made at failed calls."),
    "stage_buffered_bytes": (_GAUGE, "Bytes in a stage's buffers now."),
}
_DATASET_METRICS = ("streams", "streams_started_total", "elements_total", "errors_total", "bytes_total")
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class _Series(NamedTuple):
    """The immutable name of one time series: a metric, and the names and values of its labels."""

    metric: str
    labels: tuple[tuple[str, str], ...]

    @property
    def is_counter(self) -> bool:
        kind, _ = _METRICS[self.metric]
        return kind == _COUNTER

    def __str__(self) -> str:
        labels = ",".join(f'{name}="{value.translate(_LABEL_ESCAPES)}"' for name, value in self.labels)
        return f"asyncpipe_{self.metric}{{{labels}}}" if labels else f"asyncpipe_{self.metric}"


def _series(metric: str, **labels: str) -> _Series:
    return _Series(metric, tuple(labels.items()))


@dataclass(frozen=True)
class _OpenStream:
    """A stream that is being sent. Its methods read the sender, on the server's loop."""

    number: int
    request: StreamRequest
    client: str | None  # Its address.
    sender: Sender
    began: float = field(default_factory=time.monotonic)
    _highest: dict[_Series, float] = field(default_factory=dict)

    def samples(self) -> Iterable[tuple[_Series, float]]:
        """What it adds to each series.

        A counter has its highest value so far. A stage's own time is its calls less its waits, so it dips in a call.
        """
        values: dict[_Series, float] = {}
        _add(values, self._readings())
        for series, value in values.items():
            if series.is_counter:
                self._highest[series] = max(value, self._highest.get(series, 0))
        return (values | self._highest).items()

    def _readings(self) -> Iterator[tuple[_Series, float]]:
        sender = self.sender
        dataset = self.request.name
        yield _series("streams", dataset=dataset), 1
        yield _series("streams_started_total", dataset=dataset), 1
        yield _series("elements_total", dataset=dataset), sender.elements
        yield _series("errors_total", dataset=dataset), sender.errors
        yield _series("bytes_total", dataset=dataset), sender.bytes
        for stage in sender.runs.stats():
            # A shard's name holds numbers that the client chose, and clients must not add series without end.
            name = "shard" if stage.name.startswith("shard(") else stage.name
            yield _series("stage_elements_total", dataset=dataset, stage=name), stage.elements
            yield _series("stage_seconds_total", dataset=dataset, stage=name), stage.self_time
            yield _series("stage_retries_total", dataset=dataset, stage=name), stage.retries
            if stage.buffered_bytes is not None:
                yield _series("stage_buffered_bytes", dataset=dataset, stage=name), stage.buffered_bytes

    def status(self) -> dict[str, Any]:
        sender = self.sender
        report = sender.runs.explain()
        # Stages may share a name, so the bottleneck is known by its place.
        marked = {index for index, row in enumerate(report.to_dict()["stages"]) if row["is_bottleneck"]}
        stages = [asdict(stage) | {"is_bottleneck": index in marked} for index, stage in enumerate(sender.runs.stats())]
        return {
            "number": self.number,
            "dataset": self.request.name,
            "shard": self.request.shard,
            "epoch": self.request.epoch,
            "client": self.client,
            "seconds": time.monotonic() - self.began,
            "position": sender.position,
            "elements": sender.elements,
            "bytes": sender.bytes,
            "bottleneck": report.bottleneck,
            "bound": report.bound,
            "gain": report.gain,
            "advice": report.advice,
            "stages": stages,
        }


class Monitor:
    """The figures of one service. It is used on the server's loop.

    Open streams are read only when somebody asks, so watching them costs a stream nothing. When a stream closes, its
    counters are added to the totals, so a counter never falls.
    """

    def __init__(self, pipelines: Mapping[str, str], max_streams: int) -> None:
        """`pipelines` has a description of each dataset, by its name."""
        self._pipelines = pipelines
        self._max_streams = max_streams
        self._open_streams: dict[int, _OpenStream] = {}
        self._numbers = itertools.count(1)
        self._refusals: Counter[int] = Counter()
        self._totals: dict[_Series, float] = {_series("max_streams"): max_streams}  # Without the open streams.
        for name in pipelines:
            for metric in _DATASET_METRICS:
                self._totals[_series(metric, dataset=name)] = 0

    def count_refusal(self, status: int) -> None:
        self._refusals[status] += 1

    @contextlib.contextmanager
    def tracking(self, request: StreamRequest, client: str | None, sender: Sender) -> Iterator[None]:
        """Count a stream as open during the block."""
        stream = _OpenStream(next(self._numbers), request, client, sender)
        self._open_streams[stream.number] = stream
        try:
            yield
        finally:
            del self._open_streams[stream.number]
            _add(self._totals, ((series, value) for series, value in stream.samples() if series.is_counter))

    def status(self) -> dict[str, Any]:
        """The JSON that the status page shows."""
        values = self._current_values()
        datasets = [
            {
                "name": name,
                "pipeline": pipeline,
                "streams": values[_series("streams", dataset=name)],
                "elements": values[_series("elements_total", dataset=name)],
                "errors": values[_series("errors_total", dataset=name)],
                "bytes": values[_series("bytes_total", dataset=name)],
            }
            for name, pipeline in self._pipelines.items()
        ]
        streams = [stream.status() for stream in self._open_streams.values()]
        return {"max_streams": self._max_streams, "datasets": datasets, "streams": streams}

    def metrics(self) -> str:
        """All series in Prometheus's text format, which wants those of one metric together."""
        families = {
            metric: [f"# HELP asyncpipe_{metric} {text}", f"# TYPE asyncpipe_{metric} {kind}"]
            for metric, (kind, text) in _METRICS.items()
        }
        for series, value in self._current_values().items():
            families[series.metric].append(f"{series} {value}")
        return "".join(f"{line}\n" for family in families.values() for line in family)

    def _current_values(self) -> dict[_Series, float]:
        values = dict(self._totals)
        for status, count in self._refusals.items():
            values[_series("refusals_total", status=str(status))] = count
        for stream in self._open_streams.values():
            _add(values, stream.samples())
        return values


def _add(values: dict[_Series, float], samples: Iterable[tuple[_Series, float]]) -> None:
    for series, value in samples:
        values[series] = values.get(series, 0) + value
