"""Statistics. All the stages that run at one place of a pipeline, in every inner dataset and round, share a meter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from asyncpipe._elements.sizes import size_of
from asyncpipe._engine.budget import BufferUsage
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.gauge import Utilization
from asyncpipe._engine.limits import AUTOTUNE, Autotune, Limit, Placement
from asyncpipe._engine.node import Node
from asyncpipe._engine.session import MAX_RUN_BYTES

INNER = -1  # the role of an inner dataset; inputs have their index
_SAMPLES = 32  # of a run, where sizes matter
_NBYTES = attrgetter("nbytes")
_LARGE = 64 << 10
_AS_BEFORE = "as in the pass before"


@dataclass(frozen=True)
class StageStats:
    """What one stage has done so far. Inner datasets and rounds of `repeat` add up in one entry for each stage.

    Attributes:
        elements: Elements given to the next stage, failed ones included.
        errors: How many of those had failed; for `ignore_errors`, also those it dropped.
        bytes: Their payload, estimated from a sample.
        self_time: Seconds of the stage's own work, summed over parallel calls.
        wait_time: Seconds it waited for its inputs.
        parallelism: The limit on calls at once. This and the rest are None where they do not apply.
        buffer_size: The limit on buffered elements; for `interleave`, in each slot.
        buffered: Elements in the buffer now, and `buffered_bytes` their estimated payload.

    >>> with ap.range(10).batch(4).open() as it:
    ...     _ = list(it)
    >>> [(stage.name, stage.elements) for stage in it.stats()]
    [('range(0, 10)', 10), ('batch(4)', 3)]
    """

    name: str
    elements: int
    errors: int
    bytes: int
    self_time: float
    wait_time: float
    parallelism: int | None
    buffer_size: int | None
    buffered: int | None
    buffered_bytes: int | None
    executor: str | None


class StageMetrics:
    def __init__(self, node: Node, careful: bool = False) -> None:
        self.careful = careful  # about sizes, since the user has set a budget
        self.random = node.random
        self.name, self.kind, self.serial, self.hidden = node.name, node.kind, node.serial, node.hidden
        self.children: dict[tuple[int, str], StageMetrics] = {}
        self.limits: dict[str, Limit] = {}  # "parallelism", "buffer_size", "inputs_ahead"
        self.choice: Placement | None = None
        self.gauges: dict[str, Utilization] = {}  # of a stage that works ahead: "work", and an interleave's "opening"
        self.held: BufferUsage | None = None
        self.remembered: dict[str, Any] = {}  # settings from an earlier pass; see `settings`
        self.cycle_length = 0  # of a parallel interleave
        self.instances = 0  # stages open now
        self.endings = 0  # stages that were read to their end
        self.elements = self.errors = self.bytes = 0
        self.element_bytes = 0  # of a recent element
        self.total_time = 0.0  # that its reader spent in it
        self.wait_time = 0.0
        self.busy_time: float | None = None  # counted by a stage that works ahead of its reader
        self.cpu_time = 0.0  # of that, where it could be measured
        self.buffered: int | None = None
        self.executor: str | None = None
        self.run_length = 1  # grows while elements prove small
        self.shared: dict[type, Any] = {}  # what its stages have learnt, for the next ones

    def child(self, role: int, node: Node) -> StageMetrics:
        key = role, node.kind
        if key not in self.children:
            self.children[key] = StageMetrics(node, self.careful)
            self.children[key].remembered = self.remembered.get(_label(key), {})
        return self.children[key]

    def gauge(self, name: str = "work") -> Utilization:
        if name not in self.gauges:
            self.gauges[name] = Utilization()
        return self.gauges[name]

    def holdings(self) -> BufferUsage:
        self.held = self.held or BufferUsage()
        return self.held

    def settings(self) -> dict[str, Any]:
        """What was tuned here and beneath, as JSON for `recall`."""
        found: dict[str, Any] = {name: limit.value for name, limit in self.limits.items() if limit.tunable}
        if self.choice is not None:
            found["executor"] = self.choice.place
        if found:
            found["name"] = self.name
        beneath = {_label(key): child.settings() for key, child in self.children.items()}
        return self.remembered | found | {label: settings for label, settings in beneath.items() if settings}

    def recall(self, settings: dict[str, Any]) -> None:
        """Start from an earlier pass's settings, in stages yet to be opened too."""
        self.remembered = settings
        if self.choice is not None and (place := self.recalled("executor")) not in (None, *self.choice.barred):
            self.choice.move(place, _AS_BEFORE)
        for name, limit in self.limits.items():
            self._start_warm(name, limit)
        for key, child in self.children.items():
            child.recall(settings.get(_label(key), {}))

    def recalled(self, name: str) -> Any:
        return self.remembered.get(name) if self.remembered.get("name") == self.name else None

    def _start_warm(self, name: str, limit: Limit) -> None:
        if limit.tunable and (value := self.recalled(name)) is not None:
            limit.resize(value)
            limit.reason = _AS_BEFORE

    def limit(self, name: str, asked: int | Autotune | None, default: int, **bounds: int) -> Limit:
        """The user's value, or else a tunable limit that starts at `default` and outlives the stage."""
        limit = self.limits.get(name)
        if asked is not None and asked is not AUTOTUNE:
            limit = Limit(asked, minimum=asked, maximum=asked)
        elif limit is None or not limit.tunable:
            limit = Limit(default, tunable=True, **bounds)
            self._start_warm(name, limit)
        self.limits[name] = limit
        return limit

    def count(self, run: list[Any], longest: int) -> None:
        self.elements += len(run)
        if type(run) is RunWithFailures:
            good = [element for element in run if type(element) is not Failure]
            self.errors += len(run) - len(good)
            if not good:
                return
            run = good
        self._note_size(self.mean_size(run), len(run), longest)
        self.bytes += self.element_bytes * len(run)

    def count_alike(self, length: int, size: int, longest: int) -> None:
        """Count a run without failures, whose elements are not at hand."""
        self.elements += length
        self._note_size(size, length, longest)
        self.bytes += size * length

    def mean_size(self, run: list[Any]) -> int:
        """Judged by the last element, unless a mistake could cost much memory."""
        if len(run) == 1 or not (self.careful or self.element_bytes > _LARGE):
            return size_of(run[-1])
        samples = run[:: -(1 + (len(run) - 1) // _SAMPLES)]
        if set(map(type, samples)) == {np.ndarray}:
            return int(sum(map(_NBYTES, samples))) // len(samples)
        return sum(map(size_of, samples)) // len(samples)

    def size_up(self, sample: Any, length: int, longest: int) -> None:
        self._note_size(size_of(sample), length, longest)

    def _note_size(self, size: int, length: int, longest: int) -> None:
        self.element_bytes = size
        self.run_length = min(self.run_length + 3 * length, longest, MAX_RUN_BYTES // (size + 1) + 1)

    @property
    def self_time(self) -> float:
        return max(0.0, self.total_time - self.wait_time) if self.busy_time is None else self.busy_time

    def walk(self) -> Iterator[StageMetrics]:
        """From source to sink as the user wrote them, with inner datasets just before the stage that opens them."""
        outer = [self]
        for metrics in outer:
            outer += [child for (role, _), child in list(metrics.children.items()) if role != INNER]
        for metrics in sorted(outer, key=lambda metrics: metrics.serial):
            for (role, _), child in list(metrics.children.items()):
                if role == INNER:
                    yield from child.walk()
            yield metrics

    def stats(self) -> StageStats:
        parallelism, buffer_size = self.limits.get("parallelism"), self.limits.get("buffer_size")
        return StageStats(
            name=self.name,
            elements=self.elements,
            errors=self.errors,
            bytes=self.bytes,
            self_time=self.self_time + sum(part.self_time for part in list(self.children.values()) if part.hidden),
            wait_time=self.wait_time,
            parallelism=parallelism.value if parallelism else None,
            buffer_size=buffer_size.value if buffer_size else None,
            buffered=self.buffered,
            buffered_bytes=self.held.bytes if self.held else self.buffered and self.buffered * self.element_bytes,
            executor=self.executor,
        )


def _label(key: tuple[int, str]) -> str:
    return f"{key[0]} {key[1]}"
