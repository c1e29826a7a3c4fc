"""Stage groups: what outlives a stage.

Every round of a `repeat` and every inner dataset of an `interleave` opens new stages. To the user and the tuner, all
those that come from one operator of the program are one stage. They form a group, and share its metrics and settings.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from asyncpipe._engine.limits import AUTOTUNE, DEFAULT_MAXIMUM, Autotune, Limit, Placement
from asyncpipe._engine.metrics import StageMetrics, StageStats
from asyncpipe._engine.pacing import RunSizer

T = TypeVar("T")

# How a group is known to its reader's: the index of the input, or `INNER` for an inner dataset, and the node's kind.
GroupKey = tuple[int, str]
INNER = -1

# The names of the limits, and two more keys. They are part of the tuner's model file.
PARALLELISM = "parallelism"
BUFFER_SIZE = "buffer_size"
INPUTS_AHEAD = "inputs_ahead"
EXECUTOR = "executor"
NAME = "name"

_WARM_START_REASON = "as in the pass before"


class StageInfo(NamedTuple):
    """An immutable copy of a node's name and traits, which `Node` documents. It keeps none of the node's data alive."""

    name: str
    kind: str = ""
    serial: int = 0
    hidden: bool = False
    random: bool = False
    maps: bool = False
    only_buffers: bool = False
    opens_datasets: bool = False
    stores_elements: bool = False
    limits_rate: bool = False
    skips_by_count: bool = False
    reads_to_end: bool = False


class StageSettings:
    """The limits and the executor of one group. The stages declare them and the tuner changes them, both on the loop.

    A tunable limit outlives the stage that declared it, and starts where an earlier pass left it, if that is known.
    """

    def __init__(self, name: str) -> None:
        self.limits: dict[str, Limit] = {}
        self.placement: Placement | None = None
        self.earlier: dict[str, Any] = {}  # What `StageGroup.tuned_settings` gave at the end of an earlier pass.
        self._name = name

    def limit(self, name: str, asked: int | Autotune | None, default: int, maximum: int = DEFAULT_MAXIMUM) -> Limit:
        """A fixed limit if the user `asked` for a number, or else the group's tunable one, starting at `default`."""
        limit = self.limits.get(name)
        if asked is not None and asked is not AUTOTUNE:
            limit = Limit(asked, minimum=asked, maximum=asked)
        elif limit is None or not limit.tunable:
            limit = Limit(default, tunable=True, maximum=maximum)
            self._warm_start_limit(name, limit)
        self.limits[name] = limit
        return limit

    def earlier_value(self, name: str) -> Any:
        """A setting of the earlier pass, unless another stage stood here then."""
        return self.earlier.get(name) if self.earlier.get(NAME) == self._name else None

    def warm_start(self, earlier: dict[str, Any]) -> None:
        self.earlier = earlier
        executor = self.earlier_value(EXECUTOR)
        if self.placement is not None and executor is not None and executor not in self.placement.barred:
            self.placement.move(executor, _WARM_START_REASON)
        for name, limit in self.limits.items():
            self._warm_start_limit(name, limit)

    def tuned(self) -> dict[str, Any]:
        """The present values of all that may be tuned, over those of the earlier pass."""
        values: dict[str, Any] = {name: limit.value for name, limit in self.limits.items() if limit.tunable}
        if self.placement is not None:
            values[EXECUTOR] = self.placement.executor
        if values:
            values[NAME] = self._name
        return self.earlier | values

    def _warm_start_limit(self, name: str, limit: Limit) -> None:
        value = self.earlier_value(name)
        if limit.tunable and value is not None:
            limit.resize(value)
            limit.reason = _WARM_START_REASON


class StageGroup:
    """All the stages that are opened at one point of a pipeline during one pass.

    Groups form a tree like that of the nodes, under a root that stands for the consumer. The loop adds to the tree as
    stages open, and never removes from it. `walk` and `stats` work on any thread.
    """

    def __init__(self, info: StageInfo, *, precise_sizes: bool = False) -> None:
        self.info = info
        self.name = info.name
        self.children: dict[GroupKey, StageGroup] = {}
        self.metrics = StageMetrics()
        self.settings = StageSettings(info.name)
        self.sizer = RunSizer(precise=precise_sizes)
        self.parallel_inputs = 0  # See `Node.parallel_inputs`.
        self._shared: dict[type, object] = {}

    def child(self, key: GroupKey, describe: Callable[[], StageInfo]) -> StageGroup:
        """The group of one of its inputs. `describe` is called only if that group is new."""
        if key not in self.children:
            child = StageGroup(describe(), precise_sizes=self.sizer.precise)
            child.settings.warm_start(self.settings.earlier.get(_label(key), {}))
            self.children[key] = child
        return self.children[key]

    def shared(self, cls: type[T]) -> T:
        """The group's one instance of `cls`, which is made without arguments on first use."""
        if cls not in self._shared:
            self._shared[cls] = cls()
        return cast(T, self._shared[cls])

    def tuned_settings(self) -> dict[str, Any]:
        """What was tuned here and upstream, as JSON for `warm_start`."""
        found: dict[StageGroup, dict[str, Any]] = {}
        for group in reversed(self.breadth_first()):
            upstream = {_label(key): found[child] for key, child in group.children.items() if found[child]}
            found[group] = group.settings.tuned() | upstream
        return found[self]

    def warm_start(self, earlier: dict[str, Any]) -> None:
        """Start from an earlier pass's settings, also in the groups that are yet to be opened."""
        self.settings.warm_start(earlier)
        for group in self.breadth_first():
            for key, child in group.children.items():
                child.settings.warm_start(group.settings.earlier.get(_label(key), {}))

    def breadth_first(self) -> list[StageGroup]:
        """This group and all upstream of it, each before its inputs."""
        groups = [self]
        for group in groups:
            groups += list(group.children.values())
        return groups

    def inputs(self) -> list[StageGroup]:
        return [child for (role, _), child in list(self.children.items()) if role != INNER]

    def inner_datasets(self) -> list[StageGroup]:
        """The last group of each shape of inner dataset."""
        return [child for (role, _), child in list(self.children.items()) if role == INNER]

    def walk(self) -> Iterator[StageGroup]:
        """From source to sink as the user wrote them, with inner datasets just before the stage that opens them."""
        outer = [self]
        for group in outer:
            outer += group.inputs()
        for group in sorted(outer, key=lambda group: group.info.serial):
            for last in group.inner_datasets():
                yield from last.walk()
            yield group

    def stats(self) -> StageStats:
        metrics = self.metrics
        parallelism = self.settings.limits.get(PARALLELISM)
        buffer_size = self.settings.limits.get(BUFFER_SIZE)
        hidden_time = sum(child.metrics.self_time for child in list(self.children.values()) if child.info.hidden)
        buffered_bytes = None
        if metrics.buffer_usage is not None:
            buffered_bytes = metrics.buffer_usage.bytes
        elif metrics.buffered is not None:
            buffered_bytes = metrics.buffered * self.sizer.element_bytes
        return StageStats(
            name=self.name,
            elements=metrics.elements,
            errors=metrics.errors,
            bytes=metrics.bytes,
            self_time=metrics.self_time + hidden_time,
            wait_time=metrics.wait_time,
            parallelism=parallelism.value if parallelism else None,
            buffer_size=buffer_size.value if buffer_size else None,
            buffered=metrics.buffered,
            buffered_bytes=buffered_bytes,
            executor=metrics.executor,
            retries=metrics.retries,
        )


def _label(key: GroupKey) -> str:
    """A group's key in the tuner's model file."""
    role, kind = key
    return f"{role} {kind}"


class GroupTotals(NamedTuple):
    """An immutable copy of one group's totals, which can be sent to another process."""

    path: tuple[GroupKey, ...]  # From the root.
    info: StageInfo
    executor: str | None = None
    elements: int = 0
    errors: int = 0
    bytes: int = 0
    self_time: float = 0.0
    wait_time: float = 0.0
    retries: int = 0


def totals_beneath(parent: StageGroup) -> Iterator[GroupTotals]:
    """The totals of all the groups upstream of `parent`, each before those of its inputs."""
    paths: dict[StageGroup, tuple[GroupKey, ...]] = {parent: ()}
    for reader in parent.breadth_first():
        for key, group in reader.children.items():
            paths[group] = (*paths[reader], key)
            metrics = group.metrics
            counts = metrics.elements, metrics.errors, metrics.bytes
            times = metrics.self_time, metrics.wait_time
            yield GroupTotals(paths[group], group.info, metrics.executor, *counts, *times, metrics.retries)


class TotalsImporter:
    """Shows the stages of a pipeline that runs in a worker as the inputs of a local group. It is used on the loop.

    The worker sends running totals, and each increase is counted once.
    """

    def __init__(self, group: StageGroup) -> None:
        self._group = group
        self._seen: dict[tuple[GroupKey, ...], GroupTotals] = {}
        group.metrics.add_busy_time(0.0)  # The local stage only waits for the worker.

    def restart(self) -> None:
        """The pipeline has been opened again in another worker, whose totals start from zero."""
        self._seen.clear()

    def add(self, totals: Iterable[GroupTotals]) -> None:
        for now in totals:
            self._add_one(now)

    def _add_one(self, now: GroupTotals) -> None:
        group = self._group
        for key in now.path:
            group = group.child(key, lambda: now.info)
        before = self._seen.get(now.path) or GroupTotals(now.path, now.info)
        self._seen[now.path] = now
        metrics = group.metrics
        metrics.executor = now.executor
        metrics.is_remote = True
        metrics.elements += now.elements - before.elements
        metrics.errors += now.errors - before.errors
        metrics.retries += now.retries - before.retries
        metrics.bytes += now.bytes - before.bytes
        metrics.wait_time += now.wait_time - before.wait_time
        metrics.add_busy_time(now.self_time - before.self_time)
