"""How long a request waits: at a buffer, and at a node, which follows one of three formulas.

A buffer is modelled as an M/M/1/K queue. The textbook form raises the ratio of the two times to the power of the
buffer's size, which overflows for large buffers and loses precision when the times are close. So everything here is
written in terms of `log_ratio = log(consumer_time / producer_time)`.
"""

from dataclasses import dataclass
from math import exp, expm1, inf, log
from typing import NamedTuple, Protocol

# Below these magnitudes, the direct forms of the derivatives subtract nearly equal numbers and lose precision.
_SMALL_LOG_RATIO = 0.01
_SERIES_LIMIT = 0.02
_OVERLAP_POWER = 32  # Two equal times that overlap take 2% longer than one.


def wait_time(producer_time: float, consumer_time: float, buffer_size: float) -> float:
    """How long a consumer waits at a buffer, on average: the producer's time, times the chance that it is empty.

    Both times are per element, in any one unit. The size need not be whole.

    >>> from asyncpipe.autotune import wait_time
    >>> wait_time(8.0, 8.0, 3)
    2.0
    >>> round(wait_time(producer_time=1.0, consumer_time=2.0, buffer_size=2), 4)
    0.1429
    """
    arguments = {"producer_time": producer_time, "consumer_time": consumer_time, "buffer_size": buffer_size}
    for name, value in arguments.items():
        if not 0 <= value < inf:
            raise ValueError(f"wait_time: {name} must be finite and not negative, got {value!r}")
    return producer_time * _chance_empty(producer_time, consumer_time, buffer_size)


def wait_slopes(producer_time: float, consumer_time: float, buffer_size: float) -> tuple[float, float, float]:
    """The derivatives of `wait_time` with respect to its three arguments. They are one-sided where a time is 0."""
    if producer_time == 0:
        return (1.0 if consumer_time == 0 or buffer_size == 0 else 0.0), 0.0, 0.0
    if consumer_time == 0:
        return 1.0, (-1.0 if buffer_size else 0.0), 0.0
    log_ratio = log(consumer_time) - log(producer_time)
    states = buffer_size + 1  # The buffer may hold from 0 to `buffer_size` elements.
    chance = _chance_from_log_ratio(log_ratio, buffer_size)
    # The chance is `expm1(log_ratio) / expm1(states * log_ratio)`. These are the derivatives of its logarithm.
    if abs(log_ratio) > _SMALL_LOG_RATIO:
        denominator_slope = _log_expm1_slope(states * log_ratio)
        by_ratio = _log_expm1_slope(log_ratio) - states * denominator_slope
        by_size = -log_ratio * denominator_slope
    else:  # Both terms have a pole at 0. The poles cancel, so leave them out.
        denominator_slope = _log_expm1_slope_without_pole(states * log_ratio)
        by_ratio = _log_expm1_slope_without_pole(log_ratio) - states * denominator_slope
        by_size = -1 / states - log_ratio * denominator_slope
    by_producer = chance * (1 - by_ratio)
    by_consumer = chance * by_ratio / consumer_time * producer_time
    return by_producer, by_consumer, producer_time * chance * by_size


def overlap(first: float, second: float) -> float:
    """The time of two things that run side by side. It is their maximum, made smooth so that a tie has a gradient."""
    shorter, longer = (first, second) if first < second else (second, first)
    if not shorter:
        return longer
    return float(longer * (1 + (shorter / longer) ** _OVERLAP_POWER) ** (1 / _OVERLAP_POWER))


def overlap_slope(part: float, whole: float) -> float:
    """The derivative of `whole` in `part`, which is one of the times that overlap in it."""
    return (part / whole) ** (_OVERLAP_POWER - 1) if whole else 1.0


def _chance_empty(producer_time: float, consumer_time: float, buffer_size: float) -> float:
    """The chance that the consumer finds the buffer empty."""
    if producer_time == 0:
        return 0.0
    if consumer_time == 0:
        return 1.0
    return _chance_from_log_ratio(log(consumer_time) - log(producer_time), buffer_size)


def _chance_from_log_ratio(log_ratio: float, buffer_size: float) -> float:
    if log_ratio == 0:
        return 1 / (buffer_size + 1)
    if log_ratio < 0:
        return expm1(log_ratio) / expm1((buffer_size + 1) * log_ratio)
    # This is the same quotient with only negative exponents, which cannot overflow.
    return exp(-buffer_size * log_ratio) * (expm1(-log_ratio) / expm1(-(buffer_size + 1) * log_ratio))


def _log_expm1_slope(x: float) -> float:
    """The derivative of `log |exp(x) - 1|`."""
    return -1 / expm1(-x) if x > 0 else exp(x) / expm1(x)


def _log_expm1_slope_without_pole(x: float) -> float:
    """The same, less `1 / x`. Near 0 it is computed from its Taylor series."""
    if abs(x) < _SERIES_LIMIT:
        return 0.5 + x / 12 - x**3 / 720
    return _log_expm1_slope(x) - 1 / x


class Slopes(NamedTuple):
    """The immutable partial derivatives of a `Formula`'s two times with respect to its arguments."""

    output_by_interval: float = 0.0
    output_by_supply: float = 0.0
    output_by_parallelism: float = 0.0
    output_by_buffer_size: float = 0.0
    input_by_interval: float = 0.0
    input_by_parallelism: float = 0.0


class Formula(Protocol):
    """A node's timing as pure functions. Formulas are immutable.

    `interval` is the time between two requests from the node's consumer, and `supply` is the time that the node's
    inputs take to provide what one of its outputs needs.
    """

    def input_time(self, interval: float, parallelism: float) -> float:
        """The time between two requests from the node to each of its inputs."""

    def output_time(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> float:
        """The time that a request to the node takes."""

    def slopes(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> Slopes:
        """The derivatives of both times."""


@dataclass(frozen=True, slots=True)
class Serial:
    """The immutable `Formula` of a node that works only while its consumer waits."""

    own_time: float
    input_delay: float = 0.0  # What the node adds to the time between two requests to its inputs.
    outputs_per_input: float = 1.0

    def input_time(self, interval: float, parallelism: float) -> float:
        return (interval + self.input_delay) * self.outputs_per_input

    def output_time(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> float:
        return self.own_time + supply

    def slopes(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> Slopes:
        return Slopes(output_by_supply=1.0, input_by_interval=self.outputs_per_input)


@dataclass(frozen=True, slots=True)
class ParallelCalls:
    """The immutable `Formula` of a node that shares its own work among parallel calls, behind a buffer."""

    own_time: float
    outputs_per_input: float
    has_buffer_size: bool  # Without a size of its own, the buffer is as large as the calls under way.

    def input_time(self, interval: float, parallelism: float) -> float:
        return (interval + self.own_time / parallelism) * self.outputs_per_input

    def output_time(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> float:
        shared_time = self.own_time / parallelism
        size = buffer_size if self.has_buffer_size else parallelism * self.outputs_per_input
        return shared_time + supply * _chance_empty(supply, interval + shared_time, size)

    def slopes(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> Slopes:
        shared_time = self.own_time / parallelism
        size = buffer_size if self.has_buffer_size else parallelism * self.outputs_per_input
        by_supply, by_interval, by_size = wait_slopes(supply, interval + shared_time, size)
        shared_time_slope = -shared_time / parallelism
        by_parallelism = shared_time_slope * (1 + by_interval)
        if not self.has_buffer_size:
            by_parallelism += by_size * self.outputs_per_input
            by_size = 0.0
        return Slopes(
            output_by_interval=by_interval,
            output_by_supply=by_supply,
            output_by_parallelism=by_parallelism,
            output_by_buffer_size=by_size,
            input_by_interval=self.outputs_per_input,
            input_by_parallelism=shared_time_slope * self.outputs_per_input,
        )


@dataclass(frozen=True, slots=True)
class ParallelInputs:
    """The immutable `Formula` of a node that reads several of its inputs at once. Each reader is a buffer of one."""

    own_time: float
    input_count: int

    def input_time(self, interval: float, parallelism: float) -> float:
        return (interval + self.own_time) * self.input_count

    def output_time(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> float:
        readers = min(parallelism, self.input_count)
        return self.own_time + supply / readers * _chance_empty(supply / readers, interval + self.own_time, readers)

    def slopes(self, interval: float, supply: float, parallelism: float, buffer_size: float) -> Slopes:
        readers = min(parallelism, self.input_count)
        by_producer, by_interval, by_size = wait_slopes(supply / readers, interval + self.own_time, readers)
        by_readers = by_size - by_producer * supply / readers**2
        return Slopes(
            output_by_interval=by_interval,
            output_by_supply=by_producer / readers,
            output_by_parallelism=by_readers if parallelism < self.input_count else 0.0,
            input_by_interval=self.input_count,
        )
