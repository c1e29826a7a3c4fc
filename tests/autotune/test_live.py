"""The nodes of a running pipeline's model: their flow, their gradient, and both optimisers on them."""

from pathlib import Path

import pytest

from asyncpipe.autotune import Model, Parameter
from asyncpipe.autotune.live import Buffer, Calls, Consumer, Step

SAMPLE = Path(__file__).with_name("model-v2.json")


def chain(stages, consumer_time=0.0):
    """Parallel maps, each given as its seconds, its CPU seconds, its calls and its bytes."""
    node = Step("source", elements=1)
    for index, (seconds, cpu, calls, size) in enumerate(stages):
        measured = {"elements": 1, "processing_time": seconds, "cpu_time": cpu, "bytes_produced": size}
        node = Calls(f"map {index}", [node], parallelism=Parameter(calls), **measured)
        node = Buffer(f"results {index}", [node], ratios=[1], buffer_size=Parameter(8), elements=1)
    return Model(Consumer("consumer", [node], ratios=[1], elements=1, processing_time=consumer_time, cpu_time=0))


@pytest.mark.parametrize("slowest", range(4))
@pytest.mark.parametrize("consumer_time", [0.0, 0.5, 2.0])
def test_a_chain_takes_as_long_as_its_slowest_part(slowest, consumer_time):
    stages = [(4.0, 0.0, 4 if index == slowest else 8, 0) for index in range(4)]
    assert chain(stages, consumer_time).output_time() == pytest.approx(max(1.0, consumer_time), rel=0.001)


def test_the_gradient_matches_finite_differences():
    model = Model.load(SAMPLE)
    model.root.processing_time = 0.9 * model.output_time() * model.root.elements  # So that the buffer matters too.
    gradient = model.gradient()
    assert sum(slope < -1e-7 for slope in gradient.values()) >= 3
    for parameter, slope in gradient.items():
        parameter.value += 1e-5
        higher = model.output_time()
        parameter.value -= 2e-5
        lower = model.output_time()
        parameter.value += 1e-5
        assert (higher - lower) / 2e-5 == pytest.approx(slope, rel=1e-3, abs=1e-10)


@pytest.mark.parametrize("algorithm", ["hill_climb", "gradient_descent"])
def test_cores_and_memory_are_divided_by_what_each_stage_needs(algorithm):
    model = chain([(0.1, 0.0, 1, 1000), (0.03, 0.03, 1, 1000), (0.01, 0.01, 1, 1000)])

    def calls(**budgets):
        settings = model.optimize(algorithm, **budgets).settings
        return [settings[f"map {index}.parallelism"] for index in range(3)]

    assert calls(cpu_budget=64) == pytest.approx([160, 48, 16], rel=0.25)
    assert calls(cpu_budget=64, ram_budget=70_000) == pytest.approx([50, 15, 5], rel=0.25)
    assert model.result.buffered_bytes <= 70_000
    assert calls(cpu_budget=1, ram_budget=1e9)[0] >= 2  # More computing stages than cores do not stop a waiting one.


def test_the_second_format_still_loads_and_gives_its_answer(tmp_path):
    model = Model.load(SAMPLE)
    model.save(tmp_path / "model.json")
    assert (tmp_path / "model.json").read_text() == SAMPLE.read_text()
    stored = model.result
    assert model.optimize() == stored
    assert model.optimize(cpu_budget=2).settings["map(decode).parallelism"] < stored.settings["map(decode).parallelism"]
