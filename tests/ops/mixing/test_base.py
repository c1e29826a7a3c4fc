"""What both mixtures have in common."""

from collections import Counter

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._engine import pacing
from asyncpipe._engine.context import Context
from asyncpipe._engine.port import Port
from asyncpipe._ops.mixing import base
from tests.support.helpers import outcomes, read, state_after

MIXTURES = {
    "sample": lambda parts: ap.sample_from_datasets(parts, [1 + n % 3 for n in range(len(parts))], seed=0),
    "choose": lambda parts: ap.choose_from_datasets(parts, ap.from_items(list(range(len(parts))) * 50).repeat()),
}

every_mixture = pytest.mark.parametrize("mix", MIXTURES.values(), ids=MIXTURES)


@every_mixture
@pytest.mark.parametrize("shape", [lambda ds: ds, lambda ds: ds.take(10**9), lambda ds: ds.shard(2, 0)])
async def test_many_datasets_are_read_and_marked_in_long_runs(mix, shape, monkeypatch):
    calls = Counter()

    def counted(method):
        return lambda *arguments: calls.update([method.__name__]) or method(*arguments)

    monkeypatch.setattr(Port, "pull", counted(Port.pull))
    monkeypatch.setattr(base.TrackedInput, "at", counted(base.TrackedInput.at))
    batches = shape(mix([ap.count()] * 200)).batch(1000, collate=list)
    assert len((await state_after(batches, 100))[0]) == 100
    assert calls["pull"] < 10_000
    assert calls["at"] < 30_000


async def test_reading_a_dataset_in_memory_does_not_end_a_run(monkeypatch):
    pulled = Counter()
    pull = Port.pull
    monkeypatch.setattr(Port, "pull", lambda port, n: pulled.update([port.context.name]) or pull(port, n))
    await ap.sample_from_datasets([ap.count()] * 200, seed=0).batch(1000, collate=list).take(1).to_list()
    assert 0 < pulled["sample_from_datasets"] < 20


@every_mixture
async def test_no_function_is_called_past_a_take(mix):
    calls = []
    parts = [ap.count().map(lambda x: calls.append(x) or x)] * 30
    assert len(await mix(parts).take(2000).to_list()) == len(calls) == 2000


@every_mixture
async def test_what_is_read_ahead_fits_the_budget(mix):
    made = []
    parts = [ap.count().map(lambda x: made.append(x) or np.empty(10_000, np.uint8))] * 50
    async with mix(parts).batch(20, collate=len).with_options(ram_budget=1_000_000, max_run_length=40).open() as it:
        for _ in range(100):
            await read(it, 1)
        given = next(stage.elements for stage in it.stats() if "_from_datasets" in stage.name)
    assert len(made) - given <= 100 + 40  # The budget, and what the next picks need.


@every_mixture
async def test_a_state_stands_before_what_was_read_ahead(mix):
    mixed = mix([ap.count(10**6 * n).map(int) for n in range(40)])
    before, state = await state_after(mixed, 5001)
    assert before + (await state_after(mixed, 3000, state=state))[0] == await mixed.take(8001).to_list()


BEFORE_A_TAKE = {
    "nothing": lambda ds: ds.take(20_000),
    "map": lambda ds: ds.map(int).enumerate().take(20_000),
    "batch": lambda ds: ds.batch(50, collate=list).take(400),
    "skip": lambda ds: ds.skip(3000).take(20_000),
    "filter": lambda ds: ds.filter(lambda x: x % 3).take(14_000),
    "scan": lambda ds: ds.scan(0, lambda total, x: (total + x, total)).take(20_000),
    "unique": lambda ds: ds.unique().take(20_000),
    "ignore_errors": lambda ds: ds.ignore_errors().take(20_000),
    "shuffle": lambda ds: ds.shuffle(100, seed=0).take(20_000),
    "take": lambda ds: ds.take(10**9).take(20_000).take(10**6),
}


@pytest.fixture
def steady_runs(monkeypatch):
    """The lengths of runs do not depend on how busy the machine is."""
    monkeypatch.setattr(pacing, "fitting_run", lambda seconds_each: 500)


def recorded(calls, lengths):
    return [ap.range(10**6 * n, 10**6 * n + length).map(calls.record) for n, length in enumerate(lengths)]


class Calls(list):
    def record(self, element):
        self.append(element)
        return element


async def check_only_needed_calls(build, lengths, monkeypatch):
    """The same elements and calls as if the mixture never looked ahead. Returns how often it read a dataset."""
    calls, exact_calls, reads = Calls(), Calls(), []
    with monkeypatch.context() as patch:
        patch.setattr(Context, "needed_until", lambda context: 0)
        expected = await build(recorded(exact_calls, lengths)).to_list()
    read_one = base._MixtureStage._read
    monkeypatch.setattr(base._MixtureStage, "_read", lambda *args, **kw: reads.append(1) or read_one(*args, **kw))
    assert await build(recorded(calls, lengths)).to_list() == expected
    assert sorted(calls) == sorted(exact_calls)
    return len(reads)


@pytest.mark.usefixtures("steady_runs")
@pytest.mark.parametrize("shape", BEFORE_A_TAKE.values(), ids=BEFORE_A_TAKE)
async def test_many_mapped_datasets_are_read_in_long_runs_under_a_take(shape, monkeypatch):
    reads = await check_only_needed_calls(lambda parts: shape(MIXTURES["sample"](parts)), [10**5] * 100, monkeypatch)
    assert reads < 3000


@pytest.mark.usefixtures("steady_runs")
async def test_datasets_that_take_turns_are_read_in_long_runs_under_a_take(monkeypatch):
    def build(parts):
        return ap.choose_from_datasets(parts, ap.range(len(parts)).repeat()).take(10_000)

    assert await check_only_needed_calls(build, [10**5] * 40, monkeypatch) < 2500


@every_mixture
@pytest.mark.parametrize("length", [60, 10**5])
async def test_looking_ahead_allows_for_datasets_that_run_out(mix, length, monkeypatch):
    lengths = [length, 3, 200, 0] * 10
    await check_only_needed_calls(lambda parts: mix(parts).batch(7, collate=list).take(300), lengths, monkeypatch)


async def test_nothing_is_read_ahead_of_a_dataset_that_may_end_the_mixture():
    calls = Calls()
    mixed = ap.sample_from_datasets(recorded(calls, [10**5] * 39 + [3]), seed=0, stop_on_empty_dataset=True)
    elements = await mixed.take(10**4).with_options(max_run_length=8).to_list()
    assert len(calls) - len(elements) < 8


@pytest.mark.parametrize("select", [lambda ds: ds.shard(4, 1), lambda ds: ds.map(list).shard(4, 0)])
async def test_a_shard_after_a_take_computes_only_its_share(select):
    calls = Calls()
    mixed = MIXTURES["sample"](recorded(calls, [10**5] * 40))
    assert len(await select(mixed.batch(50, collate=list).take(40)).to_list()) * 50 == len(calls) == 500


@every_mixture
async def test_a_state_under_a_take_stands_before_what_was_read_ahead(mix):
    mixed = mix(recorded(Calls(), [10**5] * 40)).take(4000)
    before, state = await state_after(mixed, 1501)
    calls = Calls()
    after = await outcomes(mix(recorded(calls, [10**5] * 40)).take(4000), state=state)
    assert before + after == await mixed.to_list()
    assert sorted(calls) == sorted(after)
