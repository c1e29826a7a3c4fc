import random

import pytest

from asyncpipe.autotune import AsyncInterleave, AsyncKnownRatio, KnownRatio, Model, Parameter, Source
from asyncpipe.autotune.model import optimize_in_steps
from asyncpipe.autotune.optimizers import Snapshot

each_algorithm = pytest.mark.parametrize("algorithm", ["hill_climb", "gradient_descent"])


def source(each=0.0):
    return Source("source", elements=100, processing_time=100 * each)


def parallel_map(name, upstream, each, *, cpu=None, gil=0.0, size=0, **bounds):
    return AsyncKnownRatio(
        name,
        [upstream],
        parallelism=Parameter(**bounds),
        elements=100,
        processing_time=100 * each,
        cpu_time=None if cpu is None else 100 * cpu,
        gil_time=100 * gil,
        bytes_produced=100 * size,
    )


def prefetch(upstream, size=0, **bounds):
    return AsyncKnownRatio(
        "prefetch", [upstream], buffer_size=Parameter(**bounds), elements=100, bytes_produced=100 * size
    )


def climb_in_steps_of_one(model, cpu_budget, ram_budget):
    """The reference: hill climbing with none of the shortcuts. It returns the parameters' values."""
    parameters = [(kind, each) for node in model.nodes for kind, each in node.parameters.items()]
    for _, parameter in parameters:
        parameter.value = parameter.minimum
    while (time := model.output_time()) >= model.total_processing_time() / cpu_budget:
        gains = []
        for kind, parameter in parameters:
            if parameter.value < parameter.maximum:
                parameter.value += 1
                if (gain := time - model.output_time()) > (1e-9 if kind == "buffer_size" else 0):
                    gains.append((gain, parameter))
                parameter.value -= 1
        if not gains:
            break
        best = max(gains, key=lambda pair: pair[0])[1]
        best.value += 1
        if model.maximum_buffered_bytes() > ram_budget:
            best.value -= 1
            break
    return [parameter.value for _, parameter in parameters]


def test_hill_climbing_takes_the_best_step_each_time():
    reasons = set()
    for seed in range(80):
        rng = random.Random(seed)
        node = source(rng.uniform(0, 0.002))
        for stage in range(rng.randrange(1, 4)):
            node = parallel_map(f"map{stage}", node, rng.uniform(0.001, 0.02), size=rng.randrange(100), maximum=8)
        model = Model(prefetch(node, 50, maximum=8), consumer_time=rng.choice([0, 0.004]))
        budgets = {"cpu_budget": rng.choice([2, 5, 64]), "ram_budget": rng.choice([600, 1e9])}
        expected = climb_in_steps_of_one(model, **budgets)
        result = model.optimize("hill_climb", **budgets)
        assert list(result.settings.values()) == expected, seed
        reasons.add(result.reason)
    assert reasons >= {"cpu_budget", "ram_budget", "no_gain"}


@pytest.mark.parametrize(("algorithm", "expected"), [("hill_climb", 7), ("gradient_descent", 6)])
def test_the_cpu_budget_bounds_cpu_work(algorithm, expected):
    result = Model(parallel_map("decode", source(), 0.012)).optimize(algorithm, cpu_budget=6.2)
    assert (result.settings, result.reason) == ({"decode.parallelism": expected}, "cpu_budget")


@each_algorithm
def test_the_slower_stage_gets_more(algorithm):
    model = Model(parallel_map("slow", parallel_map("fast", source(), 0.002), 0.02))
    settings = model.optimize(algorithm, cpu_budget=8).settings
    assert settings["slow.parallelism"] >= 4 * settings["fast.parallelism"]
    assert 8 <= sum(settings.values()) <= 10


@each_algorithm
@pytest.mark.parametrize(("gil", "expected", "reason"), [(0, 4000, "cpu_budget"), (20e-6, 1000, "gil")])
def test_waiting_is_free_and_the_gil_is_one_core(algorithm, gil, expected, reason):
    result = Model(parallel_map("fetch", source(), 0.02, cpu=20e-6, gil=gil)).optimize(algorithm, cpu_budget=4)
    assert 0.99 * expected <= result.settings["fetch.parallelism"] <= 1.1 * expected
    assert result.reason == reason


@each_algorithm
@pytest.mark.parametrize("budget", [2_000, 3_600, 7_999, 25_500, 333_333])
def test_the_ram_budget_is_used_but_never_passed(algorithm, budget):
    model = Model(prefetch(parallel_map("fetch", source(), 0.5, cpu=0, size=1000), 1000), consumer_time=1e-4)
    result = model.optimize(algorithm, cpu_budget=1, ram_budget=budget)
    assert result.reason == "ram_budget"
    assert 0.9 * budget - 2000 <= result.buffered_bytes == model.maximum_buffered_bytes() <= budget


@each_algorithm
def test_minimums_hold_even_over_the_budget(algorithm):
    model = Model(parallel_map("map", source(), 0.01, size=1000, value=7, minimum=2))
    assert model.optimize(algorithm, cpu_budget=9, ram_budget=10).settings == {"map.parallelism": 2}


@each_algorithm
def test_only_tunable_parameters_with_measurements_move(algorithm):
    fixed = parallel_map("fixed", source(), 0.01, value=3, tunable=False)
    unseen = AsyncKnownRatio("unseen", [fixed], buffer_size=Parameter(5))
    result = Model(parallel_map("map", unseen, 0.5, maximum=4)).optimize(algorithm, cpu_budget=64)
    assert (result.settings, result.reason) == ({"map.parallelism": 4}, "maximum")
    assert (fixed.parallelism.value, unseen.buffer_size.value) == (3, 5)


@each_algorithm
def test_a_buffer_that_gains_nothing_stays_small(algorithm):
    result = Model(prefetch(source(0.01))).optimize(algorithm, cpu_budget=4)
    assert (result.settings, result.reason) == ({"prefetch.buffer_size": 1}, "no_gain")


def test_buffers_go_on_once_the_cores_are_spent():
    model = Model(prefetch(parallel_map("map", source(), 0.02)), consumer_time=0.01)
    settings = model.optimize("gradient_descent", cpu_budget=2).settings
    assert settings["map.parallelism"] == 2
    assert settings["prefetch.buffer_size"] > 10


def test_a_light_stage_is_not_essential():
    model = Model(parallel_map("heavy", parallel_map("light", source(), 0.0001, value=3, minimum=3), 0.02))
    assert model.optimize("gradient_descent", cpu_budget=4).settings["heavy.parallelism"] == 4


@each_algorithm
def test_good_enough_stops_the_search(algorithm):
    result = Model(parallel_map("fetch", source(), 0.02, cpu=0), good_enough=0.00101).optimize(algorithm, cpu_budget=1)
    assert result.reason == "good_enough"
    assert 20 <= result.settings["fetch.parallelism"] <= 22


@each_algorithm
def test_a_stage_before_an_interleave_is_tuned(algorithm):
    node = AsyncInterleave(
        "i", [parallel_map("outer", source(), 1.0), source(1e-4)], parallelism=Parameter(), elements=1000
    )
    assert Model(node).optimize(algorithm, cpu_budget=4).settings["outer.parallelism"] >= 4


def test_values_are_published_only_at_the_end():
    node = parallel_map("map", source(), 0.01, value=50)
    for _ in optimize_in_steps(Model(node), "hill_climb", 4.5, None):
        assert node.parallelism.value == 50
    assert node.parallelism.value == 5


def long_chain():
    node = source(1e-6)
    for stage in range(25):
        node = KnownRatio("tidy", [parallel_map("map", node, 0.001 * (stage + 1), cpu=1e-5)], elements=100)
    return node


def wide_interleave():
    inners = [parallel_map("map", source(1e-6), 0.001 * (1 + inner % 9), cpu=1e-5, size=10) for inner in range(256)]
    return AsyncInterleave("i", [source(), *inners], parallelism=Parameter(maximum=4), elements=25_600)


@each_algorithm
@pytest.mark.parametrize("build", [long_chain, wide_interleave])
def test_large_models_need_few_sweeps(algorithm, build, monkeypatch):
    sweeps = []
    sweep = Snapshot._sweep
    monkeypatch.setattr(Snapshot, "_sweep", lambda *args: sweeps.append(None) or sweep(*args))
    model = Model(build())
    before = model.output_time()
    result = model.optimize(algorithm, cpu_budget=2)
    assert result.output_time < before / 10
    assert len(sweeps) < 400
    assert "map#25.parallelism" in result.settings


@pytest.mark.parametrize(("argument", "value"), [("algorithm", "annealing"), ("cpu_budget", 0), ("ram_budget", -1)])
def test_a_bad_argument_is_named(argument, value):
    with pytest.raises(ValueError, match=argument):
        Model(source()).optimize(**{argument: value})
