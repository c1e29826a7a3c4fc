"""Planted bottlenecks: `explain()` names each, and its advice gains what it says."""

import asyncio
import itertools
import re

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe import AUTOTUNE
from tests.tuner.virtual import Server, pause
from tests.tuner.world import Job, World


async def wait(x):
    await asyncio.sleep(0.02)
    return x


async def hiccup(x):
    await asyncio.sleep(0.1 if x % 32 == 0 else 0.005)
    return x


async def load(x):
    await asyncio.sleep(0.02)
    return np.empty(1_000_000, np.uint8)


async def slow_file(x):
    await asyncio.sleep(0.1)
    return [x, x]


def inner(_):
    return ap.count().map(wait)


SOURCE = ap.count()
# The stage, what bounds it, the advice, and the pipeline for a setting: first as planted, then as advised.
PLANTS = {
    "one call at a time": ("map(wait)", "waiting", r"num_parallel_calls=(\d+)", lambda n=None: SOURCE.map(wait, n)),
    "too few calls, behind a buffer": (
        "map(wait)",
        "fixed setting",
        r"num_parallel_calls to (\d+)",
        lambda n=4: SOURCE.map(wait, n).prefetch(),
    ),
    "the slower of two": (
        "map(wait)",
        "fixed setting",
        r"num_parallel_calls to (\d+)",
        lambda n=2: SOURCE.map(Server(0.02).fetch, 8).map(wait, n),
    ),
    "no room behind a straggler": (
        "map(hiccup)",
        "fixed setting",
        "buffer_size to (AUTOTUNE)",
        lambda size=0: SOURCE.map(hiccup, 4, buffer_size=size),
    ),
    "too few inputs at once": (
        "interleave(inner)",
        "fixed setting",
        r"num_parallel_calls to (\d+)",
        lambda n=2: SOURCE.interleave(inner, 8, num_parallel_calls=n),
    ),
    "a short cycle": (
        "map(wait)",
        "waiting",
        r"cycle_length of .* to (\d+)",
        lambda n=4: SOURCE.parallel_interleave(inner, n),
    ),
    "inputs that open late": (
        "interleave(slow_file)",
        "fixed setting",
        r"prefetch_input_elements to (\d+)",
        lambda n=0: SOURCE.interleave(slow_file, 4, num_parallel_calls=4, prefetch_input_elements=n),
    ),
    "a small ram_budget": (
        "map(load)",
        "budget",
        "(Double) ram_budget",
        lambda times=1: SOURCE.map(load, AUTOTUNE).with_options(ram_budget=times * 20e6),
    ),
}


def measured(machine, dataset, step=None):
    return machine.measure(dataset, 2.0, 4.0, step)


@pytest.mark.parametrize("name", PLANTS)
def test_it_names_the_stage_and_its_advice_comes_true(machine, name):
    stage, bound, advice, build = PLANTS[name]
    before = measured(machine, build())
    assert (before.report.bottleneck, before.report.bound) == (stage, bound)
    word = re.search(advice, before.report.advice[1])[1]
    after = measured(machine, build({"AUTOTUNE": AUTOTUNE, "Double": 2}.get(word) or int(word)))
    assert before.report.gain > 1.5
    assert after.rate / before.rate == pytest.approx(before.report.gain, rel=0.25)


def test_a_consumer_that_waits_is_told_to_prefetch_and_one_that_does_not_is_told_nothing(machine):
    before, after = (measured(machine, ds, pause(0.03)) for ds in (SOURCE.map(wait), SOURCE.map(wait).prefetch()))
    assert before.report.bottleneck == after.report.bottleneck == "consumer"
    assert "prefetch()" in before.report.advice[1]
    assert after.rate / before.rate == pytest.approx(before.report.gain, rel=0.1)
    assert after.report.gain is None


def test_a_consumer_that_blocks_the_loop(machine):
    async def converse(x):
        for _ in range(10):
            await asyncio.sleep(0.002)

    async def step():
        machine.block(0.02)

    report = measured(machine, SOURCE.map(converse).prefetch(), step).report
    assert (report.bottleneck, report.bound) == ("consumer", "blocked loop")
    assert "background=True" in report.advice[1]


@pytest.mark.parametrize(
    ("how", "bound", "advice"), [("block", "blocked loop", "threads"), ("compute", "gil", 'executor="process"')]
)
def test_an_inline_function(machine, how, bound, advice):
    report = measured(machine, SOURCE.map(lambda x: getattr(machine, how)(0.01), name="slow").batch(2)).report
    assert (report.bottleneck, report.bound) == ("slow", bound)
    assert advice in report.advice[1]


@pytest.mark.parametrize(
    ("job", "budget", "bound", "advice"),
    [
        (Job("thread", gil=0.002), None, "gil", 'executor="process"'),
        (Job("thread", cpu=0.002), None, "cores", "more cores"),
        (Job("thread", cpu=0.002), 1, "budget", "cpu_budget to 2"),
        (Job("coroutine", wait=0.02, slots=32), None, "waiting", "quicker answers"),
    ],
)
def test_what_bounds_a_tuned_stage(job, budget, bound, advice):
    world = World([job], 0, budget=budget)
    world.run(4.0)
    report = world.explain()
    assert report.bound == bound
    assert advice in report.advice[1]
    assert f"cpu_budget={budget or 2}," in str(report)


async def test_it_works_before_the_first_read_and_after_closing():
    async with ap.range(3).map(wait, 2).open() as it:
        assert "Nothing has been read" in it.explain().advice[0]
        assert [x async for x in it] == [0, 1, 2]
    assert it.explain().to_dict()["elements"] == 3


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (ap.count().cache(), "never completes, since its input is endless"),
        (ap.range(9).cache().take(2), "never completes, since take(2) stops"),
        (ap.range(9).shuffle(4, seed=0).cache(), "freezes the random values of shuffle"),
        (ap.range(9).cache().shuffle(4, seed=0), None),
        (ap.range(9).take(2).cache(), None),
    ],
)
def test_caches_that_cannot_do_what_is_meant(dataset, words):
    with dataset.open(epoch=0) as it:
        list(itertools.islice(it, 20))
    about_caches = [sentence for sentence in it.explain().advice if "never" in sentence or "freezes" in sentence]
    assert [words in sentence for sentence in about_caches] == [True] * bool(words)
