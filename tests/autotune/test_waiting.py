from fractions import Fraction

import pytest

from asyncpipe.autotune import wait_time
from asyncpipe.autotune.waiting import wait_slopes


def exact(producer, consumer, size):
    ratio = Fraction(consumer) / Fraction(producer)
    return float(Fraction(producer) / sum(ratio**power for power in range(size + 1)))


@pytest.mark.parametrize(
    ("producer", "consumer", "size", "expected"),
    [(0, 5, 3, 0), (0, 0, 3, 0), (7, 0, 3, 7), (6, 6, 2, 2), (4, 2, 1, 8 / 3), (1, 2, 2, 1 / 7), (5, 9, 0, 5)],
)
def test_worked_figures(producer, consumer, size, expected):
    assert wait_time(producer, consumer, size) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("gap", [1e-15, -1e-15, 1e-12, -1e-9, 1e-6, -1e-3, 0.3])
@pytest.mark.parametrize("size", [1, 10, 200])
def test_accurate_when_the_times_are_close(gap, size):
    assert wait_time(0.02, 0.02 * (1 + gap), size) == pytest.approx(exact(0.02, 0.02 * (1 + gap), size), rel=1e-11)


def test_no_overflow():
    assert wait_time(1e-9, 1e9, 10**9) == 0
    assert wait_time(1e-300, 1e300, 5) == 0
    assert wait_time(2, 1, 10**9) == pytest.approx(1)
    assert wait_time(1e300, 1e-300, 5) == pytest.approx(1e300)


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf")])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match="consumer_time"):
        wait_time(1, bad, 1)


@pytest.mark.parametrize("consumer", [0.01, 0.5, 0.995, 1 - 1e-9, 1, 1 + 1e-9, 1.009, 1.011, 3])
@pytest.mark.parametrize("size", [0.5, 1, 7, 300])
def test_slopes_match_finite_differences(consumer, size):
    point = [1.0, consumer, size]
    for axis, slope in enumerate(wait_slopes(*point)):
        above = list(point)
        below = list(point)
        above[axis] += 1e-6
        below[axis] -= 1e-6
        assert slope == pytest.approx((wait_time(*above) - wait_time(*below)) / 2e-6, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("point", [(0, 2, 3), (0, 2, 0.0), (2, 0, 3)])
def test_slopes_where_a_time_is_zero(point):
    for axis in (0, 1):
        above = list(point)
        above[axis] += 1e-7
        assert wait_slopes(*point)[axis] == pytest.approx((wait_time(*above) - wait_time(*point)) / 1e-7, abs=1e-6)
