"""How a process map schedules its calls, and what it does when a worker stalls or dies."""

import asyncio
import contextlib
import importlib
import os
import signal
import time

import pytest

import asyncpipe as ap
from asyncpipe._engine.limits import Limit
from asyncpipe._executors.process import pool
from asyncpipe._executors.work_queue import WorkQueue
from tests.support.helpers import until
from tests.support.processes import (
    NullOwner,
    file_barrier,
    first_time,
    has_exited,
    kinds,
    outcomes,
    process_map,
    wait_until,
    worker_statistics,
)


def test_order_and_statistics():
    offset = 7
    with process_map(5000, lambda x: (x + offset, os.getpid())).open() as iterator:
        values, processes = zip(*iterator, strict=True)
    assert values == tuple(range(7, 5007))
    assert os.getpid() not in processes
    stats = iterator.stats()[-1]
    assert (stats.executor, stats.elements) == ("process", 5000)
    assert stats.self_time > 0


def test_exactly_so_many_calls_run_at_once(tmp_path):
    def call(x):
        file_barrier(tmp_path, x, 3)
        return os.getpid()

    assert len(set(process_map(12, call, 3))) == 3


def test_the_limit_can_be_raised_and_lowered_in_use(tmp_path):
    def call(x):
        file_barrier(tmp_path, x, 2)
        return os.getpid()

    async def main():
        queue = WorkQueue("m", call, Limit(1), None, NullOwner(), lambda: None)
        workers = pool.ProcessPool(queue)
        queue.todo.extend([(0, 0), (1, 1)])
        workers.wake()
        await until((tmp_path / "0").exists)
        assert not (tmp_path / "1").exists()
        assert list(queue.todo) == [(1, 1)]
        assert worker_statistics().busy == 1
        queue.limit.resize(2)
        workers.wake()
        await until(lambda: len(queue.done) == 2)
        queue.limit.resize(1)
        queue.todo.extend((index, 0) for index in range(2, 30))
        workers.wake()
        await until(lambda: len(queue.done) == 30)
        workers.close()
        assert queue.call_count == 30 and queue.call_time > 0 and queue.cpu_time > 0
        return [process for _, process in queue.done]

    processes = asyncio.run(main())
    assert (len(set(processes[:2])), len(set(processes[2:]))) == (2, 1)


def test_a_slow_call_holds_back_neither_results_before_it_nor_calls_after_it(tmp_path):
    def call(x):
        if x == 700:
            wait_until((tmp_path / "go").exists)
        return x

    with process_map(1000, call, sloppy=True).open() as iterator:
        assert {next(iterator) for _ in range(999)} == set(range(1000)) - {700}
        (tmp_path / "go").touch()
        assert list(iterator) == [700]


def test_large_values_cross_the_socket_both_ways():
    blobs = [os.urandom(3 << 20) for _ in range(6)]
    assert list(process_map(blobs, lambda blob: blob[::-1], 1)) == [blob[::-1] for blob in blobs]


@pytest.fixture(scope="module")
def _libuv_started():
    """The first uvloop opens a pipe for signals that is never closed, and that must not count as a test's leak."""
    with contextlib.suppress(ImportError):
        importlib.import_module("uvloop").new_event_loop().close()


@pytest.mark.usefixtures("_libuv_started")
@pytest.mark.parametrize("loop", ["uvloop", "without readers"])
def test_other_loops(loop):
    class WithoutReaders(asyncio.SelectorEventLoop):
        def add_reader(self, *_):
            raise NotImplementedError

    factory = pytest.importorskip("uvloop").new_event_loop if loop == "uvloop" else WithoutReaders
    dataset = process_map([bytes(size) for size in (1, 9 << 20, 3, 4)], lambda b: os._exit(1) if len(b) == 3 else b, 1)
    with asyncio.Runner(loop_factory=factory) as runner:
        assert list(map(len, runner.run(dataset.ignore_errors().to_list()))) == [1, 9 << 20, 4]


def test_a_state_resumes_without_processes():
    def sometimes_slow(x):
        if x % 50 == 0:
            time.sleep(0.001)
        return x

    def build(**settings):
        return ap.range(300).map(sometimes_slow, sloppy=True, **settings)

    with build(num_parallel_calls=2, executor="process").open() as iterator:
        before = [next(iterator) for _ in range(120)]
        state = iterator.save()
    assert sorted(before + outcomes(build(num_parallel_calls=3), state=state)) == list(range(300))


def test_a_death_takes_the_place_of_its_element_only():
    def call(x):
        if x in (0, 1500):
            os._exit(7)
        if x == 1501:
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    found = outcomes(ap.range(3000).map(call, 2, executor="process"))
    assert kinds(found) == [ap.WorkerError if x in (0, 1500, 1501) else x for x in range(3000)]
    assert "exit code 7" in str(found[1500]) and "SIGKILL" in str(found[1501])


def test_retries_cover_a_death(tmp_path):
    def call(x):
        return os._exit(1) if x == 5 and first_time(tmp_path / "died") else x

    assert list(ap.range(9).map(call, 1, executor="process", retries=ap.Retry(1, backoff=0))) == list(range(9))


def test_a_stuck_worker_is_killed_and_replaced(tmp_path, monkeypatch):
    def clock():
        """It leaps past the timeout just once, during the stuck call, so that no stall can time another one out."""
        leaps = (tmp_path / "stuck").exists() and first_time(tmp_path / "leapt")
        return time.monotonic() + (600 if leaps else 0)

    monkeypatch.setattr(pool, "monotonic", clock)

    def call(x):
        if x == 300:
            (tmp_path / "pid").write_text(str(os.getpid()))
            (tmp_path / "stuck").touch()
            sum(range(10**15))  # holds the GIL
        return x

    found = outcomes(ap.range(600).map(call, 1, executor="process", timeout=600))
    assert kinds(found) == [TimeoutError if x == 300 else x for x in range(600)]
    assert has_exited(int((tmp_path / "pid").read_text()))


def test_starting_a_worker_is_not_timed():
    # The worker stamps the start of a call by its own clock, which cannot be replaced, so the margin is wide.
    class SlowToLoad:
        def __reduce__(self):
            return (lambda: time.sleep(2.5) or abs), ()

        def __call__(self, x):
            raise AssertionError

    assert list(ap.from_items([-1]).map(SlowToLoad(), 1, executor="process", timeout=2)) == [1]


def test_long_chunks_lose_nothing_when_a_call_stalls_fails_or_dies(tmp_path):
    def call(x):
        deadline = time.thread_time() + 0.0005
        while time.thread_time() < deadline:
            pass
        if x == 1200:  # this stalls until a call that was queued behind it has been made by another worker
            wait_until((tmp_path / "go").exists)
        if x == 1201:
            (tmp_path / "go").touch()
        if x == 1500:
            raise ValueError(x)
        if x == 1800:
            os._exit(1)
        return x

    found = [
        type(batch) if isinstance(batch, Exception) else list(batch)
        for batch in outcomes(process_map(2000, call).batch(10))
    ]
    expected = [list(range(start, start + 10)) for start in range(0, 2000, 10)]
    expected[150] = ValueError
    expected[180] = ap.WorkerError
    assert found == expected
