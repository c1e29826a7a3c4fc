"""The nodes by which the tuner describes a running pipeline, and their formulas. They are not public.

The nodes of `nodes` follow tf.data, where a buffer hands its consumer's pace on to its input. Each buffer in a chain
then hides the consumer's time once more, and three parallel stages in a row seem faster than the slowest of them. Here
a stage that works ahead asks its input as fast as it can, as its task really does. So whatever runs side by side takes
as long as its slowest part, and a consumer's time is hidden once, by the buffer that it reads.
"""

from dataclasses import dataclass, field

from asyncpipe.autotune.nodes import BufferCost, Node, Parameter, WeightedInput
from asyncpipe.autotune.waiting import Formula, Serial, Slopes, overlap, overlap_slope, wait_slopes, wait_time

# The queueing formula assumes exponential times. Stages are steadier than that, so a place in a buffer goes further.
_STEADINESS = 4


@dataclass(eq=False, kw_only=True)
class Step(Node):
    """Works only while it is read, and takes `ratios[i]` elements from input `i` for one output.

    With `side_by_side`, its inputs work at the same time, so it waits only for the slowest.
    """

    ratios: list[float] = field(default_factory=list)
    side_by_side: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.ratios) != len(self.inputs) or not all(ratio >= 0 for ratio in self.ratios):
            raise ValueError(f"{self.name}: needs a ratio of 0 or more for each input, got {self.ratios!r}")

    def _formula(self) -> Formula:
        return Serial(self.self_time, self.self_time, outputs_per_input=1 / (max(self.ratios, default=0) or 1))

    def _weighted_inputs(self) -> list[WeightedInput]:
        pairs = zip(self.inputs, self.ratios, strict=True)
        return [WeightedInput(node, ratio, overlaps=self.side_by_side) for node, ratio in pairs if node.tunable]


@dataclass(eq=False, kw_only=True)
class Consumer(Step):
    """The root of a running pipeline's model. Its output time is the whole time from one element to the next."""


@dataclass(eq=False, kw_only=True)
class Calls(Node):
    """Makes `parallelism` calls at once, one for each element of its input, while a task reads that input."""

    parallelism: Parameter

    def _formula(self) -> Formula:
        return _CallsFormula(self.self_time)

    def _weighted_inputs(self) -> list[WeightedInput]:
        return self._inputs_with_weight(1.0)

    def _buffer_cost(self) -> BufferCost:
        return BufferCost(self.parallelism, self.element_size)


@dataclass(eq=False, kw_only=True)
class Readers(Step):
    """Reads `parallelism` inner datasets at once. Each input stands for all those of one shape."""

    parallelism: Parameter

    def _formula(self) -> Formula:
        return _ReadersFormula()


@dataclass(eq=False, kw_only=True)
class Buffer(Step):
    """Has `queues` queues of `buffer_size` elements each, which its inputs fill side by side."""

    _NONNEGATIVE_FIELDS = (*Node._NONNEGATIVE_FIELDS, "queues")

    side_by_side: bool = True
    buffer_size: Parameter
    queues: int = 1

    def _formula(self) -> Formula:
        return _BufferFormula(self.self_time, _STEADINESS * self.queues)

    def _buffer_cost(self) -> BufferCost:
        return BufferCost(self.buffer_size, self.queues * self.element_size)


class _WorksAhead:
    """The base of the immutable formulas of nodes that ask their inputs for an element as soon as they have one."""

    def input_time(self, interval: float, parallelism: float) -> float:
        return 0.0


@dataclass(frozen=True)
class _CallsFormula(_WorksAhead):
    """The immutable `Formula` of `Calls`."""

    own_time: float

    def output_time(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> float:
        return overlap(self.own_time / parallelism, supply)

    def slopes(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> Slopes:
        shared_time = self.own_time / parallelism
        time = overlap(shared_time, supply)
        return Slopes(
            output_by_supply=overlap_slope(supply, time),
            output_by_parallelism=-overlap_slope(shared_time, time) * shared_time / parallelism,
        )


class _ReadersFormula(_WorksAhead):
    """The immutable `Formula` of `Readers`."""

    def output_time(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> float:
        return supply / parallelism

    def slopes(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> Slopes:
        return Slopes(output_by_supply=1 / parallelism, output_by_parallelism=-supply / parallelism**2)


@dataclass(frozen=True)
class _BufferFormula(_WorksAhead):
    """The immutable `Formula` of `Buffer`. Its own time is that of taking an element out, which the reader spends."""

    own_time: float
    places: float  # In the queueing formula, for each unit of the buffer's size.

    def output_time(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> float:
        return self.own_time + wait_time(supply, interval + self.own_time, self.places * (buffer_size + 1))

    def slopes(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> Slopes:
        by_supply, by_interval, by_size = wait_slopes(supply, interval + self.own_time, self.places * (buffer_size + 1))
        return Slopes(by_interval, by_supply, output_by_buffer_size=by_size * self.places)
