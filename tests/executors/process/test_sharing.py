"""All the pipelines of a program share one bounded set of workers."""

import asyncio
import contextlib
import importlib
import itertools
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import asyncpipe as ap
from asyncpipe._engine.limits import Limit
from asyncpipe._executors.process import sharing
from asyncpipe._executors.process.pool import ProcessPool
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe._ops.interleave.workers import worker_group
from tests.support.helpers import until
from tests.support.processes import (
    NullOwner,
    file_barrier,
    kinds,
    outcomes,
    process_map,
    wait_until,
    worker_statistics,
)


@pytest.fixture(autouse=True)
def _one_core(monkeypatch):
    """The set then has one worker for tuned maps, and a ceiling of four."""
    monkeypatch.setattr(sharing, "default_cpu_budget", lambda: 1)
    monkeypatch.setattr(worker_group, "default_cpu_budget", lambda: 1)
    monkeypatch.setattr(sharing, "_LEAST_CEILING", 4)


@pytest.fixture
def patient(monkeypatch):
    """No stall of a busy machine can then add a worker, and no wait ends by one being added."""
    monkeypatch.setattr(sharing, "_SHORT_PATIENCE_SECONDS", math.inf)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sharing, "_SHORT_PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr(sharing, "_LONG_PATIENCE_SECONDS", 0.05)


def tuned(dataset, fn, **settings):
    """A map whose parallelism is ours to choose, and stays at 1."""
    return dataset.map(fn, ap.AUTOTUNE, executor="process", **settings).with_options(autotune=None, cpu_budget=1)


def tuned_pool(fn, count, limit=1, needs=None):
    queue = WorkQueue("m", fn, Limit(limit, tunable=True), None, NullOwner(), lambda: None)
    workers = ProcessPool(queue, needs)
    queue.todo.extend((index, index) for index in range(count))
    workers.wake()
    return queue, workers


@pytest.mark.usefixtures("patient")
async def test_pipelines_on_one_loop():
    datasets = [tuned(ap.range(50), lambda x, k=k: x * k) for k in range(12)]
    found = await asyncio.gather(*(dataset.to_list() for dataset in datasets))
    assert found == [[x * k for x in range(50)] for k in range(12)]
    assert worker_statistics().workers == 1


@pytest.mark.usefixtures("patient")
def test_pipelines_on_many_threads():
    def read(k):
        return list(process_map(200, lambda x: x + k, 1 + k % 3))

    with ThreadPoolExecutor(10) as threads:
        assert list(threads.map(read, range(10))) == [list(range(k, 200 + k)) for k in range(10)]
    assert worker_statistics().workers <= 4


@pytest.mark.usefixtures("patient")
def test_each_of_many_maps_in_one_pipeline_is_unpickled_once(tmp_path):
    class Add:
        def __init__(self, amount):
            self.amount = amount

        def __setstate__(self, state):
            self.amount = state["amount"]
            (tmp_path / str(self.amount)).touch(exist_ok=False)

        def __call__(self, x):
            return x + self.amount

    dataset = ap.range(40)
    for amount in range(7):
        dataset = tuned(dataset, Add(amount), buffer_size=1)
    assert list(dataset) == list(range(21, 61))
    assert worker_statistics().workers == 1


@pytest.mark.usefixtures("patient")
def test_functions_that_take_turns_keep_their_own_class_attributes_and_module_variables(tmp_path, monkeypatch):
    (tmp_path / "sharing_counts.py").write_text("seen = []\ndef count(x):\n    seen.append(x)\n    return len(seen)\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("sharing_counts")
    monkeypatch.setitem(sys.modules, "sharing_counts", sys.modules.pop("sharing_counts"))  # so that it is removed again

    class Counter:
        calls = 0

        def __call__(self, x):
            Counter.calls += 1
            return Counter.calls, module.count(x)

    with tuned(ap.range(200), Counter(), buffer_size=0).open() as first:
        next(first)
        Counter.calls = 1000
        module.seen = [0] * 500
        with tuned(ap.range(199), Counter(), buffer_size=0).open() as second:
            found = list(zip(first, second, strict=True))
    assert found == [((2 + i, 2 + i), (1001 + i, 501 + i)) for i in range(199)]


@pytest.mark.usefixtures("patient")
def test_maps_in_inner_datasets():
    def inner(k):
        return ap.range(20).map(lambda x: (k, x), 2, executor="process")

    assert list(ap.range(8).interleave(inner, 8, num_parallel_calls=8)) == [(k, x) for x in range(20) for k in range(8)]
    assert worker_statistics().workers <= 4


@pytest.mark.usefixtures("patient")
async def test_interleaves_wait_for_each_others_workers():
    dataset = ap.range(3).interleave(lambda x: ap.range(x, x + 2), 3, executor="process")
    assert await asyncio.gather(*(dataset.to_list() for _ in range(8))) == [[0, 1, 2, 1, 2, 3]] * 8
    assert worker_statistics().workers <= 4


@pytest.mark.usefixtures("impatient")
def test_more_open_interleaves_than_the_ceiling_keep_their_inputs():
    def build(k):
        return ap.range(1).interleave(lambda _: ((k, i, os.getpid()) for i in itertools.count()), 1, executor="process")

    with contextlib.ExitStack() as stack:
        iterators = [stack.enter_context(build(k).open()) for k in range(5)]
        found = [next(iterator) for _ in range(50) for iterator in iterators]
    assert [item[:2] for item in found] == [(k, i) for i in range(50) for k in range(5)]
    assert len({item[2] for item in found}) == 5


@pytest.mark.usefixtures("patient")
async def test_endless_and_paused_pipelines_take_turns_with_another():
    async def read_for_ever():
        async for _ in tuned(ap.count(), lambda _: time.sleep(0.001)):
            began.set()

    began = asyncio.Event()
    async with tuned(ap.count(), abs).open() as paused:
        await anext(paused)
        endless = asyncio.create_task(read_for_ever())
        await began.wait()
        assert await tuned(ap.range(300), str).to_list() == list(map(str, range(300)))
        began.clear()
        await began.wait()
        endless.cancel()
        await asyncio.wait([endless])
        assert worker_statistics().workers == 1


@pytest.mark.usefixtures("impatient")
async def test_a_pipeline_on_a_blocked_loop_holds_up_no_other():
    async with tuned(ap.count(), abs).open() as outer:
        await anext(outer)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(list, tuned(ap.range(3), str)).result() == ["0", "1", "2"]


@pytest.mark.usefixtures("impatient")
async def test_calls_that_wait_for_each_other_all_run_even_beyond_the_ceiling(tmp_path):
    def build(k):
        return process_map(3, lambda x: file_barrier(tmp_path, (k, x), 6) or x, 3)

    assert await asyncio.gather(build(0).to_list(), build(1).to_list()) == [[0, 1, 2]] * 2


@pytest.mark.usefixtures("patient")
async def test_a_fixed_count_above_the_ceiling_is_met_beside_another_pipeline(tmp_path):
    other, workers = tuned_pool(lambda _: wait_until((tmp_path / "4").exists), 1)
    await until(lambda: not other.todo)
    assert len(set(await process_map(5, lambda x: file_barrier(tmp_path, x, 5) or os.getpid(), 5).to_list())) == 5
    await until(lambda: other.done)
    workers.close()


@pytest.mark.usefixtures("patient")
def test_a_map_with_one_worker_goes_back_to_it():
    class Counter:
        calls = 0

        def __call__(self, _):
            self.calls += 1
            return self.calls

    with contextlib.ExitStack() as stack:
        iterators = [stack.enter_context(process_map(30, Counter(), 1, buffer_size=0).open()) for _ in range(7)]
        assert list(zip(*iterators, strict=True)) == [(calls,) * 7 for calls in range(1, 31)]
    assert worker_statistics().workers <= 4


@pytest.mark.usefixtures("patient")
async def test_an_explicit_budget_makes_the_set_larger(tmp_path):
    pools = [tuned_pool(lambda _, k=k: file_barrier(tmp_path, k, 3), 1, needs=sharing.Needs(3)) for k in range(3)]
    await until(lambda: all(queue.done for queue, _ in pools))
    assert [list(queue.done) for queue, _ in pools] == [[(0, None)]] * 3
    for _, workers in pools:
        workers.close()


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("fault", [ap.WorkerError, TimeoutError])
def test_a_crash_or_a_timeout_fails_no_element_of_another_map(fault):
    def risky(x):
        if x % 10 == 5:
            os._exit(1) if fault is not TimeoutError else time.sleep(600)

    def read_risky():
        return outcomes(tuned(ap.range(20), risky, timeout=0.5 if fault is TimeoutError else None))

    with ThreadPoolExecutor(1) as thread, tuned(ap.count(), abs).open() as innocent:
        reading = thread.submit(read_risky)
        for expected in itertools.takewhile(lambda _: not reading.done(), itertools.count()):
            assert next(innocent) == expected
    assert kinds(reading.result())[5::10] == [fault] * 2


@pytest.mark.usefixtures("patient")
async def test_waiting_for_a_worker_is_not_the_calls_time(tmp_path):
    holder, holding = tuned_pool(lambda _: wait_until((tmp_path / "go").exists), 1)
    await until(lambda: not holder.todo)
    waiter, waiting = tuned_pool(abs, 1)
    await asyncio.sleep(0.05)
    assert (holding.worker_count, waiting.worker_count, len(waiter.todo)) == (1, 0, 1)
    released = time.monotonic()
    (tmp_path / "go").touch()
    await until(lambda: waiter.done)
    assert 0 < waiter.call_time < time.monotonic() - released
    holding.close()
    waiting.close()
