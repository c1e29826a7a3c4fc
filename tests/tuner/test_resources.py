"""Waiting, the GIL and the cores, told apart by the real policy on a simulated machine whose speed wanders."""

from itertools import pairwise
from statistics import mean

import pytest

from tests.tuner.world import Job, World

SEEDS = range(3)


def settled(jobs, seed=0, **how):
    world = World(jobs, seed, **how)
    world.run(2.0)
    return world, world.run(1.5)


WORKLOADS = {
    "waiting coroutines": ([Job("coroutine", wait=0.02)], [(1024,), (2048,), (4096,)]),
    "waiting threads": ([Job("thread", wait=0.02)], [(256,), (384,), (512,)]),
    "threads without the GIL": ([Job("thread", cpu=0.002, gil=0.0001)], [(2,), (3,), (4,)]),
    "processes": ([Job("process", gil=0.002)], [(1,), (2,)]),
    "stragglers, then decoding": ([Job("coroutine", wait=0.03, tail=6), Job("thread", cpu=0.002)], [(64, 4), (256, 4)]),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_both_optimisers_match_the_best_fixed_setting_within_two_seconds(name):
    jobs, grid = WORKLOADS[name]
    winner = max(grid, key=lambda fixed: World(jobs, 0, fixed=fixed, noise=0.0).run(0.6).rate)
    best = mean(settled(jobs, seed, fixed=winner)[1].rate for seed in SEEDS)
    for algorithm in ("hill_climb", "gradient_descent"):
        runs = [settled(jobs, seed, algorithm=algorithm) for seed in SEEDS]
        assert mean(seen.rate for _, seen in runs) >= 0.95 * best
        assert {world.policy.planner.model.result.algorithm for world, _ in runs} == {algorithm}


@pytest.mark.parametrize(
    ("job", "least", "most"),
    [
        (Job("coroutine", wait=0.02), 1000, 16_384),
        (Job("thread", wait=0.02), 200, 1024),
        (Job("thread", cpu=0.002), 2, 8),
        (Job("thread", gil=0.002), 1, 6),
    ],
)
def test_only_waiting_earns_many_calls(job, least, most):
    world = World([job], 0)
    world.run(2.5 if least < 100 else 1.0)
    assert least <= world.stages[0].calls.value <= most


@pytest.mark.parametrize(
    ("job", "executor"),
    [
        (Job("thread", gil=0.002, auto=True), "process"),
        (Job("thread", gil=1e-6, auto=True), "inline"),
        (Job("thread", cpu=0.002, auto=True), "thread"),
        (Job("thread", wait=0.02, auto=True), "thread"),
        (Job("inline", gil=0.002, auto=True), "process"),
        (Job("process", wait=0.02, auto=True), "thread"),
    ],
)
@pytest.mark.parametrize("seed", SEEDS)
def test_placement_follows_what_the_calls_use(job, executor, seed):
    world = World([job], seed)
    world.run(2.0)
    assert world.stages[0].executor == executor
    assert world.stages[0].placement.reason


@pytest.mark.parametrize(
    ("how", "size", "reason"),
    [({}, 20_000_000, "sending"), ({"budget": 1}, 100, "one core"), ({"step": 0.01}, 100, "keep up")],
)
def test_pure_python_stays_in_threads_where_processes_would_not_pay(how, size, reason):
    world = World([Job("thread", gil=0.002, auto=True)], 0, **how)
    (stage,) = world.stages
    stage.group.sizer.element_bytes = size
    world.run(2.0)
    assert stage.executor == "thread"
    assert reason in stage.placement.reason


def test_a_function_that_turns_dear_leaves_the_loop():
    job = Job("thread", gil=1e-6, auto=True)
    world = World([job], 0)
    world.run(1.0)
    assert world.stages[0].executor == "inline"
    job.gil = 0.002
    world.run(2.0)
    assert world.stages[0].executor == "process"


def test_processes_that_prove_no_faster_are_given_up():
    job = Job("thread", gil=0.002, auto=True)
    world = World([job], 0)
    (stage,) = world.stages
    stage.placement.listeners.add(
        lambda: setattr(job, "gil", 0.006 if stage.placement.executor == "process" else 0.002)
    )
    world.run(2.0)
    assert stage.executor == "thread"
    assert "no faster" in stage.placement.reason


@pytest.mark.parametrize(
    "jobs",
    [
        [Job("thread", cpu=0.002)],
        [Job("thread", cpu=0.002, wait=0.02)],
        [Job("process", gil=0.002)],
        [Job("thread", cpu=0.001, wait=0.01), Job("thread", cpu=0.001, wait=0.01)],
    ],
)
def test_a_cpu_budget_is_used_and_kept(jobs):
    assert settled(jobs)[1].cores > 1.6
    world, seen = settled(jobs, budget=1)
    assert 0.7 < seen.cores < 1.2
    assert any(stage.calls.reason == "cpu_budget=1 allows no more" for stage in world.stages)


def test_waiting_is_not_charged_to_the_cpu_budget():
    world, seen = settled([Job("thread", wait=0.1)], budget=1)
    assert world.stages[0].calls.value > 200
    assert seen.cores < 1.2


def test_calls_follow_a_latency_that_rises_tenfold_and_falls():
    job = Job("coroutine", wait=0.005)
    world = World([job], 0)
    for job.wait in (0.005, 0.05, 0.005):
        best = max(settled([job], fixed=(calls,))[1].rate for calls in (1024, 4096))
        world.run(2.0)
        assert world.run(1.5).rate >= 0.93 * best  # one seed, and the two see different weather


def test_planning_slows_to_once_a_minute_and_quickens_when_the_workload_changes():
    job = Job("coroutine", wait=0.02, slots=32)
    world = World([job], 0, noise=0.0)
    times, plan = [], world.policy.plan
    world.policy.plan = lambda budget: times.append(world.now) or plan(budget)
    world.run(12.0)
    gaps = [b - a for a, b in pairwise(times)]
    assert times[0] < 0.02
    assert gaps[-1] / gaps[-2] == pytest.approx(2, rel=0.1)
    assert len(times) <= 11
    world.policy.planner.interval = 50.0
    list(plan(1 << 32))
    assert world.policy.planner.interval == 60.0
    times.clear()
    job.wait = 0.2
    world.run(1.5)
    assert len(times) >= 4
