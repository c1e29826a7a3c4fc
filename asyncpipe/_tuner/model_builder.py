"""Builds the performance model from the meters."""

from collections.abc import Callable
from typing import Any, NamedTuple

from asyncpipe._engine.limits import Limit
from asyncpipe._engine.stage_group import INNER, StageGroup
from asyncpipe._tuner.load import CONTENT
from asyncpipe.autotune import (
    AsyncInterleave,
    AsyncKnownRatio,
    Interleave,
    Model,
    Node,
    Parameter,
    Source,
    UnknownRatio,
)


class Cost(NamedTuple):
    """Seconds of a stage's own for one element, lately."""

    time: float
    cpu: float
    gil: float


class Mirror:
    """`parameters` has the model's counterpart of each live limit that may be tuned."""

    def __init__(self, consumer: StageGroup, cost: Callable[[StageGroup], Cost], consumer_time: float) -> None:
        self._cost = cost
        self.parameters: dict[Limit, Parameter] = {}
        (last,) = consumer.children.values()
        nodes: dict[StageGroup, Node] = {}
        order = [last]
        for metrics in order:
            order += list(metrics.children.values())
        for metrics in reversed(order):
            nodes[metrics] = self._node(metrics, nodes)
        self.model = Model(nodes[last], consumer_time=consumer_time, good_enough=CONTENT * consumer_time)

    def _node(self, metrics: StageGroup, nodes: dict[StageGroup, Node]) -> Node:
        inputs = [nodes[child] for (role, _), child in metrics.children.items() if role != INNER]
        inner = [nodes[child] for (role, _), child in metrics.children.items() if role == INNER]
        count, cost = metrics.metrics.elements, self._cost(metrics)
        sizes: dict[str, Any] = {"elements": count, "bytes_produced": count * metrics.sizer.element_bytes}
        figures: dict[str, Any] = sizes | {"processing_time": count * cost.time, "cpu_time": count * cost.cpu}
        figures |= {
            "gil_time": count * cost.gil,
            "bytes_consumed": sum(c.metrics.bytes for c in metrics.children.values()),
        }
        if metrics.metrics.buffer_usage is not None:
            sizes |= {
                "buffered_elements": max(metrics.metrics.buffered or 0, 0),
                "buffered_bytes": max(metrics.metrics.buffer_usage.bytes, 0),
            }
        calls, room = self._parameter(metrics, "parallelism"), self._parameter(metrics, "buffer_size")
        if metrics.parallel_inputs:
            for node in inner:
                node.copies = max(1, metrics.parallel_inputs // len(inner))
            return AsyncInterleave(metrics.name, inputs + inner, parallelism=calls, buffer_size=room, **figures | sizes)
        if inner:
            return Interleave(metrics.name, inputs + inner, **figures)
        if calls is not None:
            # The calls, and the buffer in which their results wait, are a node each.
            working = AsyncKnownRatio(metrics.name, inputs, parallelism=calls, **figures)
            return AsyncKnownRatio(
                f"{metrics.name} results", [working], buffer_size=room or Parameter(tunable=False), **sizes
            )
        if metrics.info.only_buffers:
            return AsyncKnownRatio(metrics.name, inputs, buffer_size=room, **sizes)
        return UnknownRatio(metrics.name, inputs, **figures) if inputs else Source(metrics.name, **figures)

    def _parameter(self, metrics: StageGroup, name: str) -> Parameter | None:
        limit = metrics.settings.limits.get(name)
        if limit is None:
            return None
        value = limit.value
        parameter = Parameter(
            value, minimum=min(limit.minimum, value), maximum=max(limit.maximum, value), tunable=limit.tunable
        )
        if limit.tunable:
            self.parameters[limit] = parameter
        return parameter
