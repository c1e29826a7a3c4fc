"""Where the calls go when more of them fail, from given samples."""

import math

import pytest

from asyncpipe._tuner.failures import FailureCeiling
from asyncpipe._tuner.samples import Sample


@pytest.mark.parametrize(
    ("samples", "ceiling"),
    [
        pytest.param([(16, 0), (64, 0.7)], 16, id="back to where a quick rise began"),
        pytest.param([(40, 0), (40, 0), (50, 0), (50, 0.6)], 40, id="back from a value that seemed harmless once"),
        pytest.param([(32, 0), (40, 0), (40, 0), (40, 0.3)], 40, id="nowhere while it may be a burst"),
        pytest.param([(32, 0), (40, 0), (40, 0), *[(40, 0.3)] * 5], 20, id="to half of what used to be harmless"),
        pytest.param([(40, 0), (40, 0), (50, 0.3), (40, 0.3)], 25, id="deeper if a slight one shows nothing"),
    ],
)
def test_a_cut_goes(samples, ceiling):
    failures = FailureCeiling()
    for index, (value, rate) in enumerate(samples):
        sample = Sample(value, 100, 0.05, stages=1, running=value, failure_rate=rate, in_use=True, pressed=True)
        failures.learn(sample, now=0.1 * index)
    assert failures.value == ceiling


def test_an_outage_ends_though_no_single_sample_of_slow_calls_shows_it():
    failures = FailureCeiling()
    value = 4
    ceilings = []
    for index in range(80):
        rate = float(index >= 10 and 1 not in ceilings)  # The server is down until it gets a single call.
        failures.learn(Sample(value, 2, 5.0, 1, value, rate, in_use=True, pressed=True), now=10.0 * index)
        ceilings.append(failures.value)
        value = min(4, failures.value)
    assert 1 in ceilings[:30]
    assert min(ceilings[40:]) >= 4


def ceilings_for(rates, wanted, least_calls):
    """The ceiling after each sample. `rates` has a function of the value for each."""
    failures = FailureCeiling()
    value = 16
    for index, rate in enumerate(rates):
        sample = Sample(value, max(least_calls, value), 3.0, 1, value, rate(value), in_use=True, pressed=True)
        failures.learn(sample, now=3.0 * index)
        yield failures.value
        value = min(wanted, 4 * value, failures.value)


def test_fewer_calls_are_soon_tried_if_a_burst_does_not_end_though_bursts_are_normal():
    bursts = ([lambda value: 0.0] * 40 + [lambda value: 1.0] * 6) * 4
    ceilings = list(ceilings_for(bursts + [lambda value: float(value > 8)] * 14, wanted=16, least_calls=30))
    assert min(ceilings[len(bursts) - 6 : len(bursts)]) >= 16
    assert min(ceilings[len(bursts) :]) <= 8


def test_a_usual_rate_from_few_calls_does_not_excuse_a_flood():
    rates = [lambda value: 0.85] * 2 + [lambda value: max(0.85, 1 - 10 / value)] * 12
    ceilings = list(ceilings_for(rates, wanted=1024, least_calls=2))
    assert math.inf in ceilings  # The first cut did not help.
    assert max(ceilings[8:]) < 512
