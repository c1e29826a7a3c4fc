"""`Model`, the public face of a tree of nodes: its predictions, optimising it, saving it and showing it."""

from __future__ import annotations

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

from asyncpipe._util.machine import default_cpu_budget
from asyncpipe._util.units import printable, show_bytes, show_seconds
from asyncpipe.autotune import saved
from asyncpipe.autotune.nodes import Node, Parameter, total_work
from asyncpipe.autotune.optimizers import Goal, Reason, Snapshot, gradient_descent, hill_climb

_ALGORITHMS = {"hill_climb": hill_climb, "gradient_descent": gradient_descent}


@dataclasses.dataclass(frozen=True)
class Result:
    """What `Model.optimize` chose, what the model predicts of that choice, and why the search stopped.

    `settings` has a key like `"decode.parallelism"` for each tuned parameter; a repeated node name gets `#2`, `#3` and
    so on. `reason` is `"cpu_budget"`, `"gil"`, `"ram_budget"`, `"good_enough"`, `"no_gain"`, `"maximum"` or
    `"step_limit"`. A result is immutable.

    >>> from asyncpipe.autotune import Model, Parameter, Source
    >>> read = Source("read", parallelism=Parameter(maximum=2), elements=1, processing_time=1.0)
    >>> result = Model(read).optimize(cpu_budget=8)
    >>> result.settings, result.output_time, result.reason
    ({'read.parallelism': 2}, 0.5, 'maximum')
    """

    algorithm: str
    cpu_budget: float
    ram_budget: float | None
    settings: dict[str, int]
    output_time: float
    buffered_bytes: float
    reason: Reason


class Model:
    """A tree of nodes that mirrors a pipeline, and the time that its consumer spends on each element.

    Optimisers stop early once the output time is below `good_enough`. `result` is the last answer of `optimize`, and
    `notes` is any JSON that should be saved along. A model has no lock, so use it from one thread at a time.

    >>> from asyncpipe.autotune import AsyncKnownRatio, Model, Parameter, Source
    >>> urls = Source("urls", elements=100, processing_time=0.0001)
    >>> measured = {"elements": 100, "processing_time": 2.0, "cpu_time": 0.01}
    >>> model = Model(AsyncKnownRatio("fetch", [urls], parallelism=Parameter(), **measured))
    >>> model.optimize("hill_climb", cpu_budget=1).settings  # waiting is not charged to the CPU budget
    {'fetch.parallelism': 199}
    >>> model.save(folder / "model.json")
    >>> Model.load(folder / "model.json").result == model.result
    True
    """

    def __init__(self, root: Node, *, consumer_time: float = 0.0, good_enough: float = 0.0) -> None:
        if not isinstance(root, Node):
            raise TypeError(f"Model: root must be a node, got {root!r}")
        for name, value in (("consumer_time", consumer_time), ("good_enough", good_enough)):
            if not 0 <= value < math.inf:
                raise ValueError(f"Model: {name} must be finite and not negative, got {value!r}")
        self.root = root
        self.consumer_time = consumer_time
        self.good_enough = good_enough
        self.result: Result | None = None
        self.notes: dict[str, Any] = {}

    @property
    def nodes(self) -> list[Node]:
        """Every node, each before its inputs."""
        return list(self.root.walk())

    def input_time(self, node: Node | None = None) -> float:
        """Seconds between two requests from `node` (by default the root) to each of its inputs."""
        snapshot = self._snapshot()
        return snapshot.input_times(snapshot.values)[_row_of(snapshot, node or self.root)]

    def output_time(self, node: Node | None = None) -> float:
        """Seconds that a request to `node` (by default the root) takes."""
        snapshot = self._snapshot()
        if node is None:
            return snapshot.output_time(snapshot.values)
        return snapshot.output_times(snapshot.values)[_row_of(snapshot, node)]

    def total_processing_time(self) -> float:
        """Seconds of work in one output element, with no parallelism."""
        return total_work(self.root).time

    def maximum_buffered_bytes(self) -> float:
        """Bytes held when every buffer is full."""
        snapshot = self._snapshot()
        return snapshot.buffered_bytes(snapshot.values)

    def gradient(self) -> dict[Parameter, float]:
        """The derivative of the output time in every parameter."""
        snapshot = self._snapshot()
        _, gradient = snapshot.gradient(snapshot.values)
        return {setting.parameter: gradient[index] for index, setting in snapshot.settings.items()}

    def optimize(
        self, algorithm: str | None = None, *, cpu_budget: float | None = None, ram_budget: float | None = None
    ) -> Result:
        """Set the tunable parameters by `"hill_climb"` or `"gradient_descent"`, within cores and bytes.

        What is left out is as in the last `result`, so a loaded model gives the answer that it gave online. Without
        one, the defaults are hill climbing, this process's part of the cores and no bound on memory.
        """
        return run_to_end(optimize_in_steps(self, algorithm, cpu_budget, ram_budget))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and its last result to the file `path`, atomically."""
        body = {
            saved.CONSUMER_TIME: self.consumer_time,
            saved.GOOD_ENOUGH: self.good_enough,
            saved.RESULT: None if self.result is None else saved.encode_result(self.result),
            saved.NOTES: self.notes,
            saved.NODES: saved.encode_nodes(self.root),
        }
        saved.write(Path(path).expanduser(), body)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        """Read a model's file or, given a `model_dir`, the newest in it. Damage or a newer format is a `DataError`."""
        file = Path(path).expanduser()
        if file.is_dir():
            found = list(file.glob("model*.json"))
            if not found:
                raise FileNotFoundError(f"there is no model in {file}; run a pipeline with model_dir= set to it first")
            file = max(found, key=lambda each: each.stat().st_mtime_ns)
        body = saved.read(file)
        try:
            root = saved.decode_nodes(body[saved.NODES])
            model = cls(root, consumer_time=body[saved.CONSUMER_TIME], good_enough=body[saved.GOOD_ENOUGH])
            model.result = body[saved.RESULT] and Result(**body[saved.RESULT])
            model.notes = dict(body[saved.NOTES])
        except (LookupError, TypeError, ValueError) as error:
            raise saved.damage_error(file, f"{type(error).__name__}: {error}") from error
        return model

    def __str__(self) -> str:
        snapshot = self._snapshot()
        outputs = dict(zip(snapshot.nodes, snapshot.output_times(snapshot.values), strict=True))
        lines = [
            f"output time {show_seconds(self.output_time())}, consumer time {show_seconds(self.consumer_time)}, "
            f"work {show_seconds(snapshot.work.time)} (CPU {show_seconds(snapshot.work.cpu)}), "
            f"buffers up to {show_bytes(snapshot.buffered_bytes(snapshot.values))}"
        ]
        pending = [(self.root, 0)]
        while pending:
            node, depth = pending.pop()
            pending += [(source, depth + 1) for source in reversed(node.inputs)]
            lines.append("  " * depth + _describe(node, outputs.get(node)))
        return "\n".join(lines)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.root, self.consumer_time)


def optimize_in_steps(
    model: Model, algorithm: str | None, cpu_budget: float | None, ram_budget: float | None
) -> Generator[None, None, Result]:
    """`Model.optimize` as a generator that yields between steps, for the tuner on an event loop.

    The search works on a snapshot, and the model's parameters and `result` change only at its end.
    """
    last = model.result
    if algorithm is None:
        algorithm = last.algorithm if last else "hill_climb"
    if cpu_budget is None:
        cpu_budget = last.cpu_budget if last else default_cpu_budget()
    if ram_budget is None and last:
        ram_budget = last.ram_budget
    if algorithm not in _ALGORITHMS:
        raise ValueError(f'optimize: algorithm must be "hill_climb" or "gradient_descent", got {algorithm!r}')
    if not cpu_budget > 0:  # Written this way, it refuses NaN too.
        raise ValueError(f"optimize: cpu_budget must be a positive number of cores, got {cpu_budget!r}")
    if ram_budget is not None and not ram_budget >= 0:
        raise ValueError(f"optimize: ram_budget must be a number of bytes, got {ram_budget!r}")

    snapshot = Snapshot(model.root, model.consumer_time)
    goal = Goal(cpu_budget, math.inf if ram_budget is None else ram_budget, model.good_enough)
    values, reason = yield from _ALGORITHMS[algorithm](snapshot, goal)
    labels = _unique_labels(model.root)
    settings = {}
    for index, setting in snapshot.tunable.items():
        value = int(values[index])
        setting.parameter.value = value
        settings[f"{labels[setting.node]}.{setting.kind}"] = value
    model.result = Result(
        algorithm=algorithm,
        cpu_budget=cpu_budget,
        ram_budget=ram_budget,
        settings=settings,
        output_time=snapshot.output_time(values),
        buffered_bytes=snapshot.buffered_bytes(values),
        reason=reason,
    )
    return model.result


def run_to_end(steps: Generator[None, None, Result]) -> Result:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: Result = end.value
            return result


def _unique_labels(root: Node) -> dict[Node, str]:
    """Each node's name, with `#2`, `#3` and so on where it repeats."""
    seen: Counter[str] = Counter()
    labels = {}
    for node in root.walk():
        seen[node.name] += 1
        labels[node] = node.name if seen[node.name] == 1 else f"{node.name}#{seen[node.name]}"
    return labels


def _row_of(snapshot: Snapshot, node: Node) -> int:
    if node not in snapshot.nodes:
        raise ValueError(f"{node.name} is not in this model, or is left out as not tunable")
    return snapshot.nodes.index(node)


def _describe(node: Node, output_time: float | None) -> str:
    """One line of `str(model)`. `output_time` is None for a node that is left out as not tunable."""
    facts = [f"{node.elements:,.0f} elements", f"own time {show_seconds(node.self_time)}"]
    facts.append("left out" if output_time is None else f"output time {show_seconds(output_time)}")
    if node.element_size:
        facts.append(f"{show_bytes(node.element_size)} each")
    if node.copies > 1:
        facts.append(f"{node.copies} copies")
    for name, parameter in node.parameters.items():
        bounds = f"{parameter.minimum} to {parameter.maximum}" if parameter.tunable else "fixed"
        facts.append(f"{name} {parameter.value:g} ({bounds})")
    return f"{printable(node.name)} [{saved.kind_of(node).replace('_', ' ')}]: {', '.join(facts)}"
