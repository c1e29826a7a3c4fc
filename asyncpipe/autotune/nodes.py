"""The model's nodes: what was measured of each stage, which formula it follows, and the work in one element.

Nodes and parameters are plain mutable data without locks. They belong to whoever built the model.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, NamedTuple

from asyncpipe.autotune.waiting import Formula, ParallelCalls, ParallelInputs, Serial

# An inner input's own measurements are trusted after this many elements, and the mean of earlier inputs once there are
# this many trusted ones. It is tf.data's value.
_ENOUGH_SAMPLES = 30


@dataclass(eq=False)
class Parameter:
    """A parallelism or a buffer size. Optimisers change `value`, within its bounds, unless `tunable` is false.

    >>> from asyncpipe.autotune import Parameter
    >>> Parameter(4, maximum=64)
    Parameter(value=4, minimum=1, maximum=64, tunable=True)
    """

    value: float = 1
    _: KW_ONLY
    minimum: int = 1
    maximum: int = 1 << 16
    tunable: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.minimum <= self.value <= self.maximum < math.inf:
            raise ValueError(
                f"Parameter: needs 0 <= minimum <= value <= maximum, all finite; got minimum={self.minimum}, "
                f"value={self.value} and maximum={self.maximum}"
            )


class WeightedInput(NamedTuple):
    """An immutable edge from a node to one of its inputs."""

    node: Node
    weight: float  # The elements taken from the input for each output.
    bypasses_formula: bool = False  # Its time adds straight to the output time, and no buffer hides it.
    overlaps: bool = False  # It works side by side with the node's other inputs, which must all say so.


class BufferCost(NamedTuple):
    """The immutable memory cost of a node's buffers."""

    sized_by: Parameter | None
    size: float  # The bytes for each unit of that parameter, or in all if there is none.


@dataclass(eq=False)
class Node:
    """The base of all nodes: one stage's totals, and the nodes that it reads from.

    `processing_time` is the stage's own time, without its inputs'. `cpu_time` is the part of that which used a core
    (by default all), and `gil_time` the part of the CPU time that held this process's GIL. A node that is not
    `tunable` is left out of every figure, with all that it reads from. `copies` lets one inner input of an interleave
    stand for that many open ones which behave alike.

    >>> from asyncpipe.autotune import Source
    >>> Source("read", elements=4, processing_time=2.0).self_time
    0.5
    """

    _NONNEGATIVE_FIELDS: ClassVar[tuple[str, ...]] = (
        "elements",
        "processing_time",
        "gil_time",
        "bytes_consumed",
        "bytes_produced",
        "buffered_elements",
        "buffered_bytes",
    )

    name: str
    inputs: list[Node] = field(default_factory=list, repr=False)
    _: KW_ONLY
    elements: float = 0
    processing_time: float = 0.0
    cpu_time: float | None = None
    gil_time: float = 0.0
    bytes_consumed: float = 0
    bytes_produced: float = 0
    buffered_elements: float = 0
    buffered_bytes: float = 0
    tunable: bool = True
    copies: int = 1

    def __post_init__(self) -> None:
        self.inputs = list(self.inputs)
        if not all(isinstance(node, Node) for node in self.inputs):
            raise TypeError(f"{self.name}: inputs must be a list of nodes, got {self.inputs!r}")
        amounts = list(self._NONNEGATIVE_FIELDS)
        if self.cpu_time is not None:
            amounts.append("cpu_time")
        for name in amounts:
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{self.name}: {name} must be finite and not negative, got {getattr(self, name)!r}")
        if self.copies < 1:
            raise ValueError(f"{self.name}: copies must be at least 1, got {self.copies!r}")
        for name, parameter in self.parameters.items():
            if not isinstance(parameter, Parameter):
                raise TypeError(f"{self.name}: {name} must be a Parameter, got {parameter!r}")
            if name == "parallelism" and parameter.minimum < 1:
                raise ValueError(f"{self.name}: the minimum of parallelism must be at least 1")

    @property
    def self_time(self) -> float:
        """Own time per element."""
        return self.processing_time / self.elements if self.elements else 0.0

    @property
    def element_size(self) -> float:
        """Bytes per element: the average of the produced and the buffered means, or whichever is known."""
        produced = self.bytes_produced / self.elements if self.elements else None
        buffered = self.buffered_bytes / self.buffered_elements if self.buffered_elements else None
        if produced is None or buffered is None:
            return produced or buffered or 0.0
        return (produced + buffered) / 2

    @property
    def parameters(self) -> dict[str, Parameter]:
        """This node's `parallelism` and `buffer_size`, where it has them."""
        candidates = {name: getattr(self, name, None) for name in ("parallelism", "buffer_size")}
        return {name: parameter for name, parameter in candidates.items() if parameter}

    def walk(self) -> Iterator[Node]:
        """This node and all below it, each before its inputs."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.inputs))

    # Each kind of node overrides the next three methods, and this package's other modules call them. Their underscores
    # only keep them out of the public interface.

    def _formula(self) -> Formula:
        """The node's timing, as of its current measurements."""
        raise TypeError(f"{self.name}: Node is only a base class; use Source, KnownRatio or another kind")

    def _weighted_inputs(self) -> list[WeightedInput]:
        """The inputs that count, which are the tunable ones."""
        return self._inputs_with_weight(0.0)

    def _buffer_cost(self) -> BufferCost:
        return BufferCost(None, 0.0)

    def _inputs_with_weight(self, weight: float) -> list[WeightedInput]:
        return [WeightedInput(node, weight) for node in self.inputs if node.tunable]


def _serial_formula(own_time: float, ratio: float) -> Formula:
    """`ratio` is the inputs for each output. With 0, the node is a source."""
    if not ratio:
        return Serial(own_time)
    return Serial(own_time, input_delay=own_time, outputs_per_input=1 / ratio)


@dataclass(eq=False, kw_only=True)
class Source(Node):
    """Has no inputs and produces elements itself; with a `parallelism`, that many at once.

    >>> from asyncpipe.autotune import Model, Parameter, Source
    >>> Model(Source("read", parallelism=Parameter(4), elements=10, processing_time=20.0)).output_time()
    0.5
    """

    parallelism: Parameter | None = None

    def _formula(self) -> Formula:
        if self.parallelism:
            return ParallelCalls(self.self_time, outputs_per_input=1.0, has_buffer_size=False)
        return Serial(self.self_time)

    def _buffer_cost(self) -> BufferCost:
        return BufferCost(self.parallelism, self.element_size if self.parallelism else 0.0)


@dataclass(eq=False, kw_only=True)
class KnownRatio(Node):
    """Takes `ratio` elements from each input for one output, as `map`, `batch` and `zip` do.

    >>> from asyncpipe.autotune import KnownRatio, Model, Source
    >>> read = Source("read", elements=8, processing_time=16.0)
    >>> Model(KnownRatio("batch", [read], ratio=4, elements=2, processing_time=2.0)).output_time()
    9.0
    """

    _NONNEGATIVE_FIELDS = (*Node._NONNEGATIVE_FIELDS, "ratio")

    ratio: float = 1

    def _formula(self) -> Formula:
        return _serial_formula(self.self_time, self.ratio)

    def _weighted_inputs(self) -> list[WeightedInput]:
        return self._inputs_with_weight(self.ratio)


@dataclass(eq=False, kw_only=True)
class UnknownRatio(Node):
    """Like `KnownRatio`, with the ratio measured at the first input, as for `filter`.

    >>> from asyncpipe.autotune import Source, UnknownRatio
    >>> UnknownRatio("filter", [Source("read", elements=30)], elements=10).ratio
    3.0
    """

    @property
    def ratio(self) -> float:
        """Inputs per output so far; 0 until both were counted."""
        return self.inputs[0].elements / self.elements if self.inputs and self.elements else 0.0

    def _formula(self) -> Formula:
        return _serial_formula(self.self_time, self.ratio)

    def _weighted_inputs(self) -> list[WeightedInput]:
        return self._inputs_with_weight(self.ratio)


@dataclass(eq=False, kw_only=True)
class AsyncKnownRatio(Node):
    """Works ahead of its consumer, as a parallel `map`, `map_and_batch` and `prefetch` do.

    Without a `buffer_size`, its buffer is its calls under way. `elements_per_item` is how many of those calls fill one
    output: the batch size for `map_and_batch`.

    >>> from asyncpipe.autotune import AsyncKnownRatio, Model, Parameter, Source
    >>> read = Source("read", elements=10, processing_time=80.0)
    >>> Model(AsyncKnownRatio("prefetch", [read], buffer_size=Parameter(3)), consumer_time=8.0).output_time()
    2.0
    """

    _NONNEGATIVE_FIELDS = (*Node._NONNEGATIVE_FIELDS, "ratio", "elements_per_item")

    ratio: float = 1
    parallelism: Parameter | None = None
    buffer_size: Parameter | None = None
    elements_per_item: float = 1

    def _formula(self) -> Formula:
        outputs_per_input = 1 / self.ratio if self.ratio else 1.0
        return ParallelCalls(self.self_time, outputs_per_input, has_buffer_size=self.buffer_size is not None)

    def _weighted_inputs(self) -> list[WeightedInput]:
        return self._inputs_with_weight(self.ratio)

    def _buffer_cost(self) -> BufferCost:
        return BufferCost(self.buffer_size or self.parallelism, self.element_size / (self.elements_per_item or 1))


@dataclass(eq=False, kw_only=True)
class Interleave(Node):
    """Reads inner datasets in turn, as `flat_map` and `interleave` do.

    The first input is the outer dataset, and the others are the inner ones that are open. One that has ended moves to
    `finished`, where its measurements still inform the estimate for inputs that have only just begun.

    >>> from asyncpipe.autotune import Interleave, Model, Source
    >>> files = [Source("a", elements=1, processing_time=2.0), Source("b", elements=1, processing_time=4.0)]
    >>> Model(Interleave("interleave", [Source("list_files"), *files])).output_time()
    3.0
    """

    finished: list[Node] = field(default_factory=list, repr=False)

    def finish(self, inner: Node) -> None:
        """Note that the inner input `inner` has ended."""
        if inner not in self.inputs[1:]:
            raise ValueError(f"{self.name}: {inner.name} is not one of its open inner inputs")
        self.inputs.remove(inner)
        self.finished.append(inner)

    @property
    def open_inputs(self) -> int:
        """How many tunable inner inputs are open, with their copies."""
        return sum(node.copies for node in self.inputs[1:] if node.tunable)

    def _formula(self) -> Formula:
        count = self.open_inputs
        if not count:
            return Serial(self.self_time)
        return Serial(self.self_time, input_delay=self.self_time, outputs_per_input=count)

    def _weighted_inputs(self) -> list[WeightedInput]:
        count = self.open_inputs
        inner = [WeightedInput(node, node.copies / count) for node in self.inputs[1:] if node.tunable]
        if not self.inputs or not self.inputs[0].tunable:
            return inner
        # tf.data leaves the outer input out, with the result that nothing before an interleave is ever tuned.
        outer = self.inputs[0]
        weight = outer.elements / self.elements if self.elements else 0.0
        return [WeightedInput(outer, weight, bypasses_formula=True), *inner]


@dataclass(eq=False, kw_only=True)
class AsyncInterleave(Interleave):
    """Reads `parallelism` inner datasets at once (all, if it has none), each into a queue of `buffer_size`.

    >>> from asyncpipe.autotune import AsyncInterleave, Model, Parameter, Source
    >>> files = Source("file", elements=1, processing_time=8.0, copies=16)
    >>> Model(AsyncInterleave("interleave", [Source("list_files"), files], parallelism=Parameter(4))).output_time()
    2.0
    """

    parallelism: Parameter | None = None
    buffer_size: Parameter | None = None

    def _formula(self) -> Formula:
        count = self.open_inputs
        return ParallelInputs(self.self_time, count) if count else Serial(self.self_time)

    def _buffer_cost(self) -> BufferCost:
        return BufferCost(self.buffer_size, self.open_inputs * self.element_size)


@dataclass(eq=False, kw_only=True)
class Unknown(Node):
    """A stage of which nothing is assumed: it takes as long as its inputs do.

    >>> from asyncpipe.autotune import Model, Source, Unknown
    >>> Model(Unknown("pipe", [Source("read", elements=1, processing_time=2.0)])).output_time()
    2.0
    """

    def _formula(self) -> Formula:
        return Serial(0.0)

    def _weighted_inputs(self) -> list[WeightedInput]:
        return self._inputs_with_weight(1.0)


class Work(NamedTuple):
    """Immutable seconds of work for one element: in all, on a core, and holding the GIL."""

    time: float = 0.0
    cpu: float = 0.0
    gil: float = 0.0

    def plus(self, other: Work, weight: float) -> Work:
        """This work, and `weight` times the other."""
        return Work(self.time + weight * other.time, self.cpu + weight * other.cpu, self.gil + weight * other.gil)


_NO_WORK = Work()


def own_work(node: Node) -> Work:
    """The node's work for one of its outputs, without its inputs' work."""
    if not node.elements or isinstance(node, Unknown):
        return _NO_WORK
    cpu_time = node.processing_time if node.cpu_time is None else node.cpu_time
    return Work(node.self_time, cpu_time / node.elements, node.gil_time / node.elements)


def total_work(root: Node) -> Work:
    """The work in one of the root's outputs, with no parallelism and no waiting at buffers."""
    totals: dict[Node, Work] = {}
    for node in reversed(list(root.walk())):
        total = own_work(node)
        if isinstance(node, Interleave):
            _blend_new_inputs(node, totals)
        for edge in node._weighted_inputs():
            total = total.plus(totals[edge.node], edge.weight)
        totals[node] = total
    return totals[root] if root.tunable else _NO_WORK


def _blend_new_inputs(node: Interleave, totals: dict[Node, Work]) -> None:
    """In `totals`, blend the work of each inner input that has few elements with the mean of the inputs before it."""
    trusted_sum = _NO_WORK
    trusted_count = 0
    for inner in node.finished:
        if inner.tunable and inner.elements >= _ENOUGH_SAMPLES:
            trusted_sum = trusted_sum.plus(total_work(inner), inner.copies)
            trusted_count += inner.copies
    for inner in node.inputs[1:]:
        if not inner.tunable:
            continue
        if inner.elements >= _ENOUGH_SAMPLES:
            trusted_sum = trusted_sum.plus(totals[inner], inner.copies)
            trusted_count += inner.copies
        elif trusted_count >= _ENOUGH_SAMPLES:
            prior_weight = 0.5 ** (inner.elements + 1)  # Each element of its own halves the weight of the others.
            own_part = _NO_WORK.plus(totals[inner], 1 - prior_weight)
            totals[inner] = own_part.plus(trusted_sum, prior_weight / trusted_count)
