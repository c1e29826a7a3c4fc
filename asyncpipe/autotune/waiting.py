"""Waiting at a buffer, as an M/M/1/K queue.

Everything is written in `a = log(consumer_time / producer_time)`. The textbook form raises that ratio to the buffer's
size, which overflows for large buffers and cancels when the two times are close.
"""

from math import exp, expm1, inf, log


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
    return producer_time * chance_empty(producer_time, consumer_time, buffer_size)


def chance_empty(producer: float, consumer: float, size: float) -> float:
    if producer == 0:
        return 0.0
    if consumer == 0:
        return 1.0
    return _chance(log(consumer) - log(producer), size)


def wait_slopes(producer: float, consumer: float, size: float) -> tuple[float, float, float]:
    """The derivatives of `wait_time` in its three arguments; one-sided where a time is 0."""
    if producer == 0:
        return (1.0 if consumer == 0 or size == 0 else 0.0), 0.0, 0.0
    if consumer == 0:
        return 1.0, (-1.0 if size else 0.0), 0.0
    a = log(consumer) - log(producer)
    places = size + 1
    chance = _chance(a, size)
    if abs(a) > 0.01:
        full = _log_slope(places * a)
        by_ratio, by_size = _log_slope(a) - places * full, -a * full
    else:  # the poles of the two terms cancel, so leave them out
        full = _log_slope_without_pole(places * a)
        by_ratio, by_size = _log_slope_without_pole(a) - places * full, -1 / places - a * full
    return chance * (1 - by_ratio), chance * by_ratio / consumer * producer, producer * chance * by_size


def _chance(a: float, size: float) -> float:
    if a == 0:
        return 1 / (size + 1)
    if a < 0:
        return expm1(a) / expm1((size + 1) * a)
    return exp(-size * a) * (expm1(-a) / expm1(-(size + 1) * a))


def _log_slope(z: float) -> float:
    """The derivative of `log |exp(z) - 1|`."""
    return -1 / expm1(-z) if z > 0 else exp(z) / expm1(z)


def _log_slope_without_pole(z: float) -> float:
    if abs(z) < 0.02:
        return 0.5 + z / 12 - z**3 / 720
    return _log_slope(z) - 1 / z
