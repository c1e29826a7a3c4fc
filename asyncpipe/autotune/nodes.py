"""The model's nodes: what was measured of each stage, and which formula it follows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar

from asyncpipe.autotune.formulas import Formula, ParallelCalls, ParallelInputs, Serial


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

    _AMOUNTS: ClassVar[tuple[str, ...]] = (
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
        for name in self._AMOUNTS if self.cpu_time is None else (*self._AMOUNTS, "cpu_time"):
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
        return {name: found for name in ("parallelism", "buffer_size") if (found := getattr(self, name, None))}

    def walk(self) -> Iterator[Node]:
        """This node and all below it, each before its inputs."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.inputs))

    def _formula(self) -> Formula:
        raise TypeError(f"{self.name}: Node is only a base class; use Source, KnownRatio or another kind")

    def _feeds(self) -> list[tuple[Node, float, bool]]:
        """Each input that counts, the elements taken from it per output, and whether it bypasses the formula."""
        return self._each_input(0.0)

    def _memory(self) -> tuple[Parameter | None, float]:
        """The parameter that sizes this node's buffers, and the bytes for each unit of it (or in all, for `None`)."""
        return None, 0.0

    def _each_input(self, ratio: float) -> list[tuple[Node, float, bool]]:
        return [(node, ratio, False) for node in self.inputs if node.tunable]


def _serial(own: float, ratio: float) -> Formula:
    return Serial(own, own, 1 / ratio) if ratio else Serial(own)


@dataclass(eq=False, kw_only=True)
class Source(Node):
    """Makes elements out of nothing; with a `parallelism`, that many at once.

    >>> from asyncpipe.autotune import Model, Parameter, Source
    >>> Model(Source("read", parallelism=Parameter(4), elements=10, processing_time=20.0)).output_time()
    0.5
    """

    parallelism: Parameter | None = None

    def _formula(self) -> Formula:
        return ParallelCalls(self.self_time, 1.0, False) if self.parallelism else Serial(self.self_time)

    def _memory(self) -> tuple[Parameter | None, float]:
        return self.parallelism, self.element_size if self.parallelism else 0.0


@dataclass(eq=False, kw_only=True)
class KnownRatio(Node):
    """Takes `ratio` elements from each input for one output, as `map`, `batch` and `zip` do.

    >>> from asyncpipe.autotune import KnownRatio, Model, Source
    >>> read = Source("read", elements=8, processing_time=16.0)
    >>> Model(KnownRatio("batch", [read], ratio=4, elements=2, processing_time=2.0)).output_time()
    9.0
    """

    _AMOUNTS = (*Node._AMOUNTS, "ratio")

    ratio: float = 1

    def _formula(self) -> Formula:
        return _serial(self.self_time, self.ratio)

    def _feeds(self) -> list[tuple[Node, float, bool]]:
        return self._each_input(self.ratio)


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
        return _serial(self.self_time, self.ratio)

    def _feeds(self) -> list[tuple[Node, float, bool]]:
        return self._each_input(self.ratio)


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

    _AMOUNTS = (*Node._AMOUNTS, "ratio", "elements_per_item")

    ratio: float = 1
    parallelism: Parameter | None = None
    buffer_size: Parameter | None = None
    elements_per_item: float = 1

    def _formula(self) -> Formula:
        return ParallelCalls(self.self_time, 1 / self.ratio if self.ratio else 1.0, self.buffer_size is not None)

    def _feeds(self) -> list[tuple[Node, float, bool]]:
        return self._each_input(self.ratio)

    def _memory(self) -> tuple[Parameter | None, float]:
        return self.buffer_size or self.parallelism, self.element_size / (self.elements_per_item or 1)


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
        """How many inner inputs count."""
        return sum(node.copies for node in self.inputs[1:] if node.tunable)

    def _formula(self) -> Formula:
        own, count = self.self_time, self.open_inputs
        return Serial(own, own, count) if count else Serial(own)

    def _feeds(self) -> list[tuple[Node, float, bool]]:
        count = self.open_inputs
        outer = [(node, node.elements / self.elements if self.elements else 0.0, True) for node in self.inputs[:1]]
        inner = [(node, node.copies / count, False) for node in self.inputs[1:] if node.tunable]
        return [feed for feed in outer if feed[0].tunable] + inner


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

    def _memory(self) -> tuple[Parameter | None, float]:
        return self.buffer_size, self.open_inputs * self.element_size


@dataclass(eq=False, kw_only=True)
class Unknown(Node):
    """A stage of which nothing is assumed: it takes as long as its inputs do.

    >>> from asyncpipe.autotune import Model, Source, Unknown
    >>> Model(Unknown("pipe", [Source("read", elements=1, processing_time=2.0)])).output_time()
    2.0
    """

    def _formula(self) -> Formula:
        return Serial(0.0)

    def _feeds(self) -> list[tuple[Node, float, bool]]:
        return self._each_input(1.0)
