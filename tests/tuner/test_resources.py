"""Waiting, the GIL and the cores, told apart by the real tuner on a virtual machine."""

import asyncio
from itertools import pairwise

import pytest

import asyncpipe as ap
from asyncpipe import AUTOTUNE
from asyncpipe._tuner.policy import Policy
from tests.tuner.computer import Computer
from tests.tuner.virtual import Server, pause, settings

OPTIMISERS = ["hill_climb", "gradient_descent"]
SOURCE = ap.count()


@pytest.fixture
def computer(monkeypatch):
    return Computer(monkeypatch.setattr)


def cores_used(computer, dataset):
    """Those in use once the tuner has had two seconds, and the report."""

    async def main():
        async with dataset.open() as it:
            await computer.read(it, 2.0)
            before = computer.all_cpu()
            await computer.read(it, 1.5)
            return (computer.all_cpu() - before) / 1.5, it.explain()

    return computer.run(main())


@pytest.mark.parametrize(
    ("executor", "costs", "grid"),
    [
        ("coroutine", {"wait": 0.02, "gil": 0.0002}, [64, 128, 256]),
        ("thread", {"wait": 0.02, "gil": 0.0002}, [64, 128, 256]),
        ("thread", {"cpu": 0.002, "gil": 0.0001}, [2, 3, 4]),
        ("process", {"gil": 0.002}, [1, 2]),
    ],
)
def test_both_optimisers_match_the_best_fixed_setting_within_two_seconds(computer, executor, costs, grid):
    job = computer.job(**costs)

    def mapped(calls):
        return (
            SOURCE.map(job.coroutine, calls) if executor == "coroutine" else SOURCE.map(job, calls, executor=executor)
        )

    best = max(computer.measure(mapped(calls), 0.5, 0.5).rate for calls in grid)
    for algorithm in OPTIMISERS:
        assert computer.measure(mapped(AUTOTUNE).with_options(autotune=algorithm)).rate >= 0.95 * best


@pytest.mark.parametrize(
    ("costs", "least", "most"),
    [({"wait": 0.05, "cpu": 0.0003}, 200, 1024), ({"cpu": 0.002}, 2, 8), ({"gil": 0.002}, 1, 6)],
)
def test_only_waiting_earns_many_calls(computer, costs, least, most):
    seen = computer.measure(SOURCE.map(computer.job(**costs), AUTOTUNE), 1.0, 0.1)
    assert least <= seen.stats[-1].parallelism <= most


def placed(computer, dataset, seconds=2.0):
    """The executor after `seconds`, and the reason for it."""
    setting = settings(computer.measure(dataset, seconds, 0.01).report)["executor"]
    return setting.value, setting.reason


@pytest.mark.parametrize(
    ("costs", "executor"),
    [({"gil": 0.002}, "process"), ({"gil": 10e-6}, "inline"), ({"cpu": 0.002}, "thread"), ({"wait": 0.2}, "thread")],
)
@pytest.mark.parametrize("seed", range(3))
def test_placement_follows_what_the_calls_use(monkeypatch, costs, executor, seed):
    computer = Computer(monkeypatch.setattr, seed=seed)
    found, reason = placed(computer, SOURCE.map(computer.job(**costs), executor="auto"))
    assert found == executor
    assert reason != "the starting value"


@pytest.mark.parametrize(
    ("options", "size", "step", "reason"),
    [({}, 20_000_000, None, "sending"), ({"cpu_budget": 1}, 0, None, "one core"), ({}, 0, pause(0.01), "keep up")],
)
def test_pure_python_stays_in_threads_where_processes_would_not_pay(computer, options, size, step, reason):
    dataset = SOURCE.map(computer.job(gil=0.002, size=size), executor="auto").with_options(**options)
    setting = settings(computer.measure(dataset, step=step).report)["executor"]
    assert setting.value == "thread"
    assert reason in setting.reason


@pytest.mark.parametrize(
    ("before", "after", "executors"),
    [
        ({"gil": 10e-6}, {"gil": 0.002}, ["inline", "process"]),
        ({"gil": 0.002}, {"gil": 0, "wait": 0.2}, ["process", "thread"]),
    ],
)
def test_a_function_that_changes_is_moved_again(computer, before, after, executors):
    job = computer.job(**before)

    async def main():
        async with SOURCE.map(job, executor="auto").open() as it:
            await computer.read(it, 2.0)
            assert it.stats()[-1].executor == executors[0]
            vars(job).update(after)
            await computer.read(it, 2.0)
            assert it.stats()[-1].executor == executors[1]

    computer.run(main())


def test_processes_that_prove_no_faster_are_given_up(computer):
    call = computer.call
    computer.call = lambda job, kind: call(computer.job(gil=0.006) if kind == "process" else job, kind)
    executor, reason = placed(computer, SOURCE.map(computer.job(gil=0.002), executor="auto"), 2.5)
    assert executor == "thread"
    assert "no faster" in reason


@pytest.mark.parametrize(
    "stages",
    [
        [("thread", {"cpu": 0.002})],
        [("thread", {"cpu": 0.002, "wait": 0.02})],
        [("process", {"gil": 0.002})],
        [("thread", {"cpu": 0.001, "wait": 0.01})] * 2,
    ],
)
def test_a_cpu_budget_is_used_and_kept(computer, stages):
    dataset = SOURCE
    for executor, costs in stages:
        dataset = dataset.map(computer.job(**costs), AUTOTUNE, executor=executor)
    assert cores_used(computer, dataset)[0] > 1.6
    cores, report = cores_used(computer, dataset.with_options(cpu_budget=1))
    assert 0.7 < cores < 1.2
    assert settings(report)["num_parallel_calls"].reason == "cpu_budget=1 allows no more"
    assert report.bound == "budget"


def test_explain_blames_the_budget_where_the_tuner_does(computer):
    dataset = SOURCE.map(computer.job(gil=0.002, wait=0.0008), executor="process").with_options(cpu_budget=1)
    cores, report = cores_used(computer, dataset)
    assert 0.65 < cores < 0.8  # One more process would pass the budget, though it is far from full.
    assert settings(report)["num_parallel_calls"].reason == "cpu_budget=1 allows no more"
    assert report.bound == "budget"


def test_waiting_is_not_charged_to_the_cpu_budget(computer):
    cores, report = cores_used(computer, SOURCE.map(computer.job(wait=0.2), AUTOTUNE).with_options(cpu_budget=1))
    assert settings(report)["num_parallel_calls"].value > 200
    assert cores < 1.2


def test_the_ranks_of_a_host_each_take_their_part_of_it(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    computer = Computer(monkeypatch.setattr, cores=16)
    cores, report = cores_used(computer, SOURCE.map(computer.job(cpu=0.01), AUTOTUNE))
    assert 3.5 < cores < 4.6
    assert report.to_dict()["cpu_budget"] == 4


def test_the_passes_of_a_process_share_its_part(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    computer = Computer(monkeypatch.setattr, cores=64)

    async def rate_of_one():
        async with SOURCE.map(computer.job(cpu=0.02), AUTOTUNE).open() as it:
            await computer.read(it, 2.0)
            return (await computer.read(it, 2.0)).rate

    async def main():
        return await asyncio.gather(*(rate_of_one() for _ in range(4)))

    assert 0.02 * sum(computer.run(main())) == pytest.approx(16, rel=0.2)


def test_calls_follow_a_latency_that_rises_tenfold_and_falls(computer):
    job = computer.job(gil=0.0002)
    most = 1 / (job.gil + 40e-6)

    async def main():
        async with SOURCE.map(job.coroutine, AUTOTUNE).open() as it:
            for job.wait in (0.005, 0.05, 0.005):
                await computer.read(it, 2.0)
                assert (await computer.read(it, 1.5)).rate >= 0.95 * most
                assert it.stats()[-1].parallelism < 4 * job.wait * most

    computer.run(main())


def test_planning_slows_to_once_a_minute_and_quickens_when_the_workload_changes(machine, monkeypatch):
    server = Server(0.2, 4)
    times, plan = [], Policy.plan
    monkeypatch.setattr(Policy, "plan", lambda *arguments: times.append(machine.now) or plan(*arguments))

    async def main():
        async with SOURCE.map(server.fetch, AUTOTUNE).open() as it:
            await machine.read(it, 300.0, pause(0.1))
            assert times[0] < 0.25  # With the first result.
            gaps = [b - a for a, b in pairwise(times) if a > 15]
            assert gaps[:2] == pytest.approx([20.5, 41], rel=0.05)
            assert gaps[2:] == pytest.approx([60] * 3, rel=0.05)
            times.clear()
            server.latency = 0.02
            await machine.read(it, 2.0, pause(0.1))
            assert len(times) >= 4

    machine.run(main())


def test_calls_that_come_to_compute_for_longer_keep_the_cores_full(monkeypatch):
    computer = Computer(monkeypatch.setattr, cores=8)
    job = computer.job(cpu=0.004)

    async def main():
        async with SOURCE.map(job, AUTOTUNE).open() as it:
            await computer.read(it, 1.0)
            job.cpu = 0.04
            return await computer.read(it, 3.0)

    assert computer.run(main()).rate > 0.95 * 8 / 0.04


@pytest.mark.parametrize("algorithm", OPTIMISERS)
def test_threads_that_fill_the_cores_get_few_to_spare(monkeypatch, algorithm):
    """Each further one makes the loop, and so the program's other tasks, wait longer for a core."""
    computer = Computer(monkeypatch.setattr, cores=16)
    job = computer.job(cpu=0.02)
    seen = computer.measure(SOURCE.map(job, AUTOTUNE, executor="thread").with_options(autotune=algorithm), 3.0, 2.0)
    assert seen.rate > 0.95 * 16 / 0.02
    assert seen.stats[-1].parallelism <= 20
