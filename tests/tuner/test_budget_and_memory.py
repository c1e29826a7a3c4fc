"""`ram_budget`, warm starts and what the tuner costs, by a virtual clock."""

import asyncio
import weakref

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe import AUTOTUNE
from asyncpipe._engine.limits import DEFAULT_BUDGET
from asyncpipe.autotune import Model
from tests.tuner.virtual import Server, pause, settings

MB = 1_000_000


class Loads:
    def __init__(self, size):
        self.size, self.alive, self.most = size, 0, 0

    async def load(self, x):
        await asyncio.sleep(0.02)
        array = np.empty(self.size(x), np.uint8)
        self.alive += array.nbytes
        self.most = max(self.most, self.alive)
        weakref.finalize(array, self._freed, array.nbytes)
        return array

    def _freed(self, size):
        self.alive -= size


def most_buffered(machine, *datasets, seconds=4.0):
    """The consumer takes bursts and then pauses, which makes a tuner want large buffers."""

    async def main():
        iterators, peak, count = [aiter(dataset) for dataset in datasets], 0, 0
        while machine.now < seconds:
            for iterator in iterators:
                await anext(iterator)
            count += 1
            for _ in range(30 if count % 60 == 0 else 1):
                peak = max(peak, sum(stage.buffered_bytes or 0 for it in iterators for stage in it.stats()))
                await asyncio.sleep(0.004)
        for iterator in iterators:
            await iterator.aclose()
        return peak

    return machine.run(main())


@pytest.mark.parametrize("algorithm", ["hill_climb", "gradient_descent", None])
def test_large_elements_stay_within_the_budget(machine, algorithm):
    loads = Loads(lambda x: 8 * MB)
    dataset = ap.count().map(loads.load, AUTOTUNE).prefetch().with_options(ram_budget=200 * MB, autotune=algorithm)
    assert 80 * MB < most_buffered(machine, dataset) <= 200 * MB
    assert loads.most <= 200 * MB


def test_slots_of_an_interleave_share_the_budget(machine):
    loads = Loads(lambda x: 4 * MB)
    dataset = ap.count().interleave(lambda _: ap.range(40).map(loads.load), 8, num_parallel_calls=AUTOTUNE).prefetch()
    assert 30 * MB < most_buffered(machine, dataset.with_options(ram_budget=100 * MB)) <= 100 * MB


def test_the_budget_holds_when_elements_suddenly_grow(machine):
    loads = Loads(lambda x: 1000 if x < 300 else 8 * MB)
    dataset = ap.count().map(loads.load).prefetch().with_options(ram_budget=50 * MB)
    assert 16 * MB <= most_buffered(machine, dataset, seconds=12.0) <= 50 * MB


def test_an_element_larger_than_the_budget_still_gets_through(machine):
    dataset = ap.range(5).map(Loads(lambda x: 8 * MB).load, AUTOTUNE).prefetch().with_options(ram_budget=MB)
    assert len(machine.run(dataset.to_list())) == 5


def test_iterators_share_the_default_budget(machine, monkeypatch):
    monkeypatch.setattr(DEFAULT_BUDGET, "size", lambda: 400 * MB)
    dataset = ap.count().map(Loads(lambda x: 8 * MB).load, AUTOTUNE).prefetch()
    assert most_buffered(machine, dataset, dataset) <= 400 * MB
    assert DEFAULT_BUDGET.claimed == 0


def test_the_next_epoch_starts_warm(machine):
    dataset = ap.count().map(Server(0.1).fetch, AUTOTUNE)
    cold, _, warm = (machine.measure(dataset, 0.01, seconds) for seconds in (0.05, 0.6, 0.05))
    assert cold.stats[-1].parallelism < 100
    assert warm.stats[-1].parallelism >= 200


def test_a_saved_model_starts_the_next_run_warm_and_gives_the_same_answer_offline(machine, tmp_path):
    def run(seconds):
        dataset = ap.count().map(Server(0.1, 200).fetch, AUTOTUNE).prefetch()
        return machine.measure(dataset.with_options(model_dir=tmp_path / "new"), 0.01, seconds)

    assert run(0.05).stats[1].parallelism < 100
    run(2.0)
    (path,) = (tmp_path / "new").iterdir()
    model = Model.load(path)
    assert "fetch" in str(model)
    online = model.result.settings
    assert model.optimize().settings == online != {}
    assert run(0.15).stats[1].parallelism >= 200


@pytest.mark.parametrize("contents", [b"", b"{", b"[1]"])
def test_a_damaged_model_costs_a_warning_and_is_replaced(machine, tmp_path, contents):
    dataset = lambda: ap.range(20).map(Server(0.1).fetch, AUTOTUNE).with_options(model_dir=tmp_path)  # noqa: E731
    machine.run(dataset().to_list())
    (path,) = tmp_path.iterdir()
    path.write_bytes(contents)
    with pytest.warns(ap.PipelineWarning, match="starts afresh"):
        assert machine.run(dataset().to_list()) == list(range(20))
    assert Model.load(path).result is not None


def test_a_paused_consumer_costs_no_timers_and_the_tuner_ends_with_the_pass(machine):
    async def main():
        async with ap.count().map(Server(0.02).fetch, AUTOTUNE).open() as it:
            await machine.read(it, 1.0, pause(0.01))
            await asyncio.sleep(5.0)
            assert [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()] == []
            assert settings(it.explain())["num_parallel_calls"].reason
        assert asyncio.all_tasks() == {asyncio.current_task()}

    machine.run(main())


def test_a_budget_of_few_batches_still_leaves_the_map_its_calls(machine):
    dataset = ap.count().map(Loads(lambda x: MB // 10).load, AUTOTUNE).batch(32, collate=list).prefetch()
    assert machine.measure(dataset.with_options(ram_budget=8 * MB)).stats[1].parallelism >= 16
