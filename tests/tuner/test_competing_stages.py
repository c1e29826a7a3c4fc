"""Stages that compete for cores and memory: the model divides both among them."""

import functools

import pytest

from tests.tuner.computer import Computer
from tests.tuner.contests import contests, simulated, turn_model_off

CORES = 64
CONTESTS = contests(CORES // 2)


def rate(name, calls=None, autotune=None, *, model=True, seconds=(2.0, 2.0)):
    with pytest.MonkeyPatch.context() as patches:
        computer = Computer(patches.setattr, CORES)
        if not model:
            turn_model_off(patches.setattr)
        dataset = CONTESTS[name].build(simulated(computer), calls)
        return computer.measure(dataset.with_options(autotune=autotune), *seconds).rate


@functools.cache
def best_rate(name):
    return rate(name, CONTESTS[name].best_fixed(lambda calls: rate(name, calls, seconds=(0.7, 0.5)), CORES))


@pytest.mark.parametrize("algorithm", ["hill_climb", "gradient_descent"])
@pytest.mark.parametrize("name", CONTESTS)
def test_the_tuner_matches_a_grid_search_within_two_seconds(name, algorithm):
    assert rate(name, autotune=algorithm) >= 0.95 * best_rate(name)


@pytest.mark.parametrize("name", ["four stages, short of memory", "five stages, short of both"])
def test_without_the_model_memory_goes_to_the_wrong_stages(name):
    assert rate(name, autotune="hill_climb", model=False) < 0.8 * best_rate(name)


@pytest.mark.parametrize("algorithm", ["hill_climb", "gradient_descent"])
def test_a_budget_of_a_few_elements_is_spent_on_calls_and_not_on_room_for_an_idle_stage(algorithm, monkeypatch):
    """18 MB are free. 42 fetches need 5 lists, 1 decode and 5 uploads to keep up, and all those take 17.75 MB."""
    computer = Computer(monkeypatch.setattr, 2)
    dataset = contests(1)["four stages, short of memory"].build(simulated(computer))
    _, listing, fetch, decode, upload = computer.measure(dataset.with_options(autotune=algorithm), 2.0, 1.0).stats
    assert (listing.parallelism, decode.parallelism, upload.parallelism) == (5, 1, 5)
    assert fetch.parallelism >= 41
    assert decode.buffer_size == 0
