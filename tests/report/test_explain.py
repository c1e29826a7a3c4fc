"""Planted bottlenecks: `explain()` names each, and its advice gains what it says."""

import asyncio
import itertools
import re

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe import AUTOTUNE
from tests.tuner.computer import Computer
from tests.tuner.virtual import Server, pause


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


def uneven(x):
    return ap.count(8 * x).map(hiccup)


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
    "no room in a slot's queue": (
        "interleave(uneven)",
        "fixed setting",
        "buffer_output_elements to (AUTOTUNE)",
        lambda size=1: ap.range(4).interleave(uneven, 4, num_parallel_calls=4, buffer_output_elements=size),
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


@pytest.mark.parametrize(
    ("tail", "is_advised"),
    [(lambda ds: ds.take(10**6).enumerate(), False), (lambda ds: ds.map(wait), True), (lambda ds: ds.batch(1), False)],
)
def test_prefetch_is_not_advised_where_only_cheap_stages_follow_one(machine, tail, is_advised):
    async def start_slowly(x):
        await asyncio.sleep(0 if x else 0.3)

    async def main():
        async with tail(SOURCE.map(start_slowly).prefetch()).open() as it:
            for _ in range(30):
                await anext(it)
                await asyncio.sleep(0.05)
            return it.explain()

    report = machine.run(main())
    assert report.bottleneck == "consumer"
    assert ("End the pipeline with prefetch()" in report.advice[1]) == is_advised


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
        ({"gil": 0.002}, None, "gil", 'executor="process"'),
        ({"cpu": 0.002}, None, "cores", "more cores"),
        ({"cpu": 0.002}, 1, "budget", "cpu_budget to 2"),
        (None, None, "waiting", "quicker answers"),
    ],
)
def test_what_bounds_a_tuned_stage(monkeypatch, job, budget, bound, advice):
    computer = Computer(monkeypatch.setattr)
    dataset = SOURCE.map(computer.job(**job) if job else Server(0.02, 32).fetch, AUTOTUNE)
    report = computer.measure(dataset.with_options(cpu_budget=budget)).report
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


def test_threads_that_hold_the_gil_are_blamed_and_not_the_stage_before_them(monkeypatch):
    computer = Computer(monkeypatch.setattr, cores=4)
    fetched = SOURCE.map(computer.job("fetch", wait=0.02).coroutine, AUTOTUNE)
    before, after = (
        computer.measure(fetched.map(computer.job("decode", gil=0.002), AUTOTUNE, executor=where).batch(8).prefetch())
        for where in (None, "process")
    )
    assert (before.report.bottleneck, before.report.bound) == ("map(decode)", "gil")
    assert 'executor="process"' in before.report.advice[1]
    assert after.rate / before.rate == pytest.approx(before.report.gain, rel=0.15)


def test_of_two_coroutines_the_one_that_computes_is_blamed(monkeypatch):
    computer = Computer(monkeypatch.setattr)
    dataset = SOURCE
    for name, gil in ("light", 0.0), ("heavy", 0.002), ("slow", 0.0):
        dataset = dataset.map(computer.job(wait=0.01, gil=gil).coroutine, AUTOTUNE, name=name)
    report = computer.measure(dataset).report
    assert (report.bottleneck, report.bound) == ("heavy", "gil")


def cache_advice(machine, dataset, step=None):
    return [each for each in machine.measure(dataset, 0.5, 0.5, step).report.advice if "same elements" in each]


def test_it_says_where_a_cache_would_pay_and_how_large_it_would_be(machine):
    loaded = ap.range(5000).map(load, 2)
    cropped = loaded.map(lambda image: image[:1000].copy(), name="crop").shuffle(10, seed=0).repeat()
    (advice,) = cache_advice(machine, cropped, pause(0.002))
    assert re.fullmatch(
        r"If crop gives .* a cache\(\) after it would hold about 5 MB in memory, .* about 5\.\d .*", advice
    )
    (advice,) = cache_advice(machine, loaded.with_options(ram_budget=1e9))
    assert "a cache(path) after it would hold about 5 GB on disk" in advice


@pytest.mark.parametrize(
    "dataset",
    [
        ap.count().map(wait, 2),
        ap.range(5000).shuffle(10, seed=0).map(wait, 2),
        ap.range(5000).map(wait, 2).cache(),
        ap.range(5000).map(Server(0.001).fetch, 2).shuffle(2, seed=0).map(wait),
    ],
)
def test_no_cache_is_advised_where_it_would_be_wrong_or_useless(machine, dataset):
    assert cache_advice(machine, dataset) == []


def test_an_iterator_that_has_lain_unread_does_not_blame_its_consumer(machine):
    async def main():
        async with SOURCE.map(wait, 4).prefetch().open() as it:
            await machine.read(it, 2.0)
            await asyncio.sleep(30)
            return it.explain()

    report = machine.run(main())
    assert (report.bottleneck, report.bound) == ("map(wait)", "fixed setting")


@pytest.mark.parametrize(
    ("dataset", "advice"),
    [
        (SOURCE.flat_map(lambda _: ap.range(10).map(wait, AUTOTUNE)), "use interleave"),
        (ap.range(2).parallel_interleave(inner, 8), "num_parallel_calls=8"),
        (SOURCE.map(load, AUTOTUNE).with_options(ram_budget=1e6), "Double ram_budget"),
    ],
)
def test_it_advises_only_what_can_help(machine, dataset, advice):
    assert advice in machine.measure(dataset).report.advice[1]


@pytest.mark.parametrize(
    ("dataset", "advice"),
    [
        (SOURCE.cache(), "Put a batch before cache"),
        (SOURCE.shuffle(4, seed=0), "fewer and larger elements"),
        (SOURCE.scan(0, lambda state, x: (state, x)), "in a map"),
    ],
)
def test_only_a_stage_that_calls_a_function_is_told_to_move_it_to_a_map(machine, monkeypatch, dataset, advice):
    async def main():
        async with dataset.open() as it:
            last = it._consumer.driver._pipeline.port.stage
            pull = last.pull

            async def slowly(n):
                machine.compute(0.01)
                return await pull(1)

            monkeypatch.setattr(last, "pull", slowly)
            await machine.read(it, 2.0)
            return it.explain()

    assert advice in machine.run(main()).advice[1]


def test_a_pass_that_is_too_short_to_tune_is_not_told_that_nothing_would_help(machine):
    async def main():
        async with SOURCE.map(wait, AUTOTUNE).with_options(max_run_length=1).open() as it:
            await anext(it)
            return it.explain()

    finding, remedy = machine.run(main()).advice[:2]
    assert "still being tuned" in finding and "Ask again later" in remedy
