"""The three shapes that a node's timing can have, each with its derivatives.

`t` is the time between two requests from the node's consumer, `supply` the time that its inputs take for one of its
outputs, `c` its parallelism and `n` its buffer's size.
"""

from dataclasses import dataclass
from typing import Protocol

from asyncpipe.autotune.waiting import chance_empty, wait_slopes

# The output time's derivatives in t, supply, c and n; then the input time's in t and c.
Slopes = tuple[float, float, float, float, float, float]


class Formula(Protocol):
    def input_time(self, t: float, c: float) -> float: ...

    def output_time(self, t: float, supply: float, c: float, n: float) -> float: ...

    def slopes(self, t: float, supply: float, c: float, n: float) -> Slopes: ...


@dataclass(frozen=True, slots=True)
class Serial:
    """Works only while its consumer waits."""

    own: float
    delay: float = 0.0  # what it adds to the time between two requests to its inputs
    scale: float = 1.0

    def input_time(self, t: float, c: float) -> float:
        return (t + self.delay) * self.scale

    def output_time(self, t: float, supply: float, c: float, n: float) -> float:
        return self.own + supply

    def slopes(self, t: float, supply: float, c: float, n: float) -> Slopes:
        return 0.0, 1.0, 0.0, 0.0, self.scale, 0.0


@dataclass(frozen=True, slots=True)
class ParallelCalls:
    """Shares its own work among `c` calls, behind a buffer."""

    own: float
    scale: float  # outputs per input
    sized: bool  # without a size of its own, the buffer is the calls under way

    def input_time(self, t: float, c: float) -> float:
        return (t + self.own / c) * self.scale

    def output_time(self, t: float, supply: float, c: float, n: float) -> float:
        share = self.own / c
        return share + supply * chance_empty(supply, t + share, n if self.sized else c * self.scale)

    def slopes(self, t: float, supply: float, c: float, n: float) -> Slopes:
        share = self.own / c
        by_supply, by_t, by_size = wait_slopes(supply, t + share, n if self.sized else c * self.scale)
        share_by_c = -share / c
        by_c = share_by_c * (1 + by_t)
        if not self.sized:
            by_c, by_size = by_c + by_size * self.scale, 0.0
        return by_t, by_supply, by_c, by_size, self.scale, share_by_c * self.scale


@dataclass(frozen=True, slots=True)
class ParallelInputs:
    """Reads `c` of its inputs at once."""

    own: float
    inputs: int

    def input_time(self, t: float, c: float) -> float:
        return (t + self.own) * self.inputs

    def output_time(self, t: float, supply: float, c: float, n: float) -> float:
        c = min(c, self.inputs)
        return self.own + supply / c * chance_empty(supply / c, t + self.own, c)

    def slopes(self, t: float, supply: float, c: float, n: float) -> Slopes:
        used = min(c, self.inputs)
        by_producer, by_t, by_size = wait_slopes(supply / used, t + self.own, used)
        by_c = by_size - by_producer * supply / used**2 if c < self.inputs else 0.0
        return by_t, by_producer / used, by_c, 0.0, self.inputs, 0.0
