"""The tuner and `explain()` judge the CPU by the same thresholds."""

from asyncpipe._util.machine import SystemLoad
from tests.tuner.world import Job, World


def load(process=0.0, loop=0.0, used=0.0, budget=4):
    return SystemLoad(process_cores=process, loop_cores=loop, used_cores=used, cpu_budget=budget, machine_cores=4)


def test_the_cores_are_judged_against_the_budget():
    assert [(load(used=used).cores_are_busy, load(used=used).cores_are_full) for used in (2.0, 3.0, 3.9)] == [
        (False, False),
        (True, False),
        (True, True),
    ]
    assert load(used=1.0, budget=1).cores_are_full
    assert load(budget=1).budget_is_strict
    assert not load(budget=4).budget_is_strict


def test_the_loop_is_judged_against_one_core():
    assert [(load(loop=loop).loop_is_busy, load(loop=loop).loop_is_full) for loop in (0.5, 0.8, 1.0)] == [
        (False, False),
        (True, False),
        (True, True),
    ]


def test_only_several_calls_on_one_busy_core_share_the_gil():
    assert load(process=1.0).threads_share_gil(running=4)
    assert not load(process=1.0).threads_share_gil(running=1)
    assert not load(process=0.2).threads_share_gil(running=4)
    assert not load(process=2.0).threads_share_gil(running=4)


def test_explain_blames_the_budget_where_the_tuner_does():
    world = World([Job("process", gil=0.002, wait=0.0008)], 0, budget=1, noise=0.0)
    seen = world.run(4.0)
    assert 0.7 < seen.cores < 0.75  # The budget counts as busy, though far from full.
    assert world.stages[0].calls.reason == "cpu_budget=1 allows no more"
    assert world.explain().bound == "budget"
