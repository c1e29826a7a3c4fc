"""Builds the performance model from the meters."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
from asyncpipe.engine.limit import Limit
from asyncpipe.engine.meter import INNER, Meter
from asyncpipe.tuning.vitals import CONTENT


class Cost(NamedTuple):
    """Seconds of a stage's own for one element, lately."""

    time: float
    cpu: float
    gil: float


class Mirror:
    """`parameters` has the model's counterpart of each live limit that may be tuned."""

    def __init__(self, consumer: Meter, cost: Callable[[Meter], Cost], consumer_time: float) -> None:
        self._cost = cost
        self.parameters: dict[Limit, Parameter] = {}
        (last,) = consumer.children.values()
        nodes: dict[Meter, Node] = {}
        order = [last]
        for meter in order:
            order += list(meter.children.values())
        for meter in reversed(order):
            nodes[meter] = self._node(meter, nodes)
        self.model = Model(nodes[last], consumer_time=consumer_time, good_enough=CONTENT * consumer_time)

    def _node(self, meter: Meter, nodes: dict[Meter, Node]) -> Node:
        inputs = [nodes[child] for (role, _), child in meter.children.items() if role != INNER]
        inner = [nodes[child] for (role, _), child in meter.children.items() if role == INNER]
        count, cost = meter.elements, self._cost(meter)
        sizes: dict[str, Any] = {"elements": count, "bytes_produced": count * meter.element_bytes}
        figures: dict[str, Any] = sizes | {"processing_time": count * cost.time, "cpu_time": count * cost.cpu}
        figures |= {"gil_time": count * cost.gil, "bytes_consumed": sum(c.bytes for c in meter.children.values())}
        if meter.held is not None:
            sizes |= {"buffered_elements": max(meter.buffered or 0, 0), "buffered_bytes": max(meter.held.bytes, 0)}
        calls, room = self._parameter(meter, "parallelism"), self._parameter(meter, "buffer_size")
        if meter.cycle_length:
            for node in inner:
                node.copies = max(1, meter.cycle_length // len(inner))
            return AsyncInterleave(meter.name, inputs + inner, parallelism=calls, buffer_size=room, **figures | sizes)
        if inner:
            return Interleave(meter.name, inputs + inner, **figures)
        if calls is not None:
            # The calls, and the buffer in which their results wait, are a node each.
            working = AsyncKnownRatio(meter.name, inputs, parallelism=calls, **figures)
            return AsyncKnownRatio(
                f"{meter.name} results", [working], buffer_size=room or Parameter(tunable=False), **sizes
            )
        if meter.kind == "prefetch":
            return AsyncKnownRatio(meter.name, inputs, buffer_size=room, **sizes)
        return UnknownRatio(meter.name, inputs, **figures) if inputs else Source(meter.name, **figures)

    def _parameter(self, meter: Meter, name: str) -> Parameter | None:
        limit = meter.limits.get(name)
        if limit is None:
            return None
        value = limit.value
        parameter = Parameter(
            value, minimum=min(limit.minimum, value), maximum=max(limit.maximum, value), tunable=limit.tunable
        )
        if limit.tunable:
            self.parameters[limit] = parameter
        return parameter
