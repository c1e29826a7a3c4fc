"""A map on an executor of the user's."""

import multiprocessing
import os
import pickle
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._executors import external
from tests.support.processes import file_barrier, kinds, outcomes, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def forked(workers=2):
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))


class Pickling(ThreadPoolExecutor):
    """Pickles tasks and results as a process pool does. It loses the tasks for which `loses` is true, and goes on."""

    def __init__(self, loses=lambda task: False):
        super().__init__(2)
        self.sizes = []  # of the pickled tasks
        self.loses = loses

    def submit(self, fn):
        def run():
            data = pickle.dumps(fn)
            self.sizes.append(len(data))
            if self.loses(fn):
                raise ConnectionError("the worker went away")
            return pickle.loads(pickle.dumps(pickle.loads(data)()))

        return super().submit(run)


class Immediate(Executor):
    """Runs each task inside `submit`."""

    def submit(self, fn):
        future = Future()
        future.set_result(fn())
        return future


@pytest.fixture(
    params=[lambda: ThreadPoolExecutor(2), forked, Pickling, Immediate], ids=["thread", "fork", "pickle", "now"]
)
def executor(request):
    with request.param() as executor:
        yield executor


def test_order_errors_and_ownership(executor):
    class Own(Exception):
        pass

    def call(x):
        if x in (3, 1700):
            raise Own if x == 3 else StopIteration
        return x

    expected = [{3: Own, 1700: RuntimeError}.get(x, x) for x in range(3000)]
    assert kinds(outcomes(ap.range(3000).map(call, executor=executor))) == expected
    assert sorted(ap.range(99).map(lambda x: -x, executor=executor, sloppy=True)) == list(range(-98, 1))
    assert executor.submit(int).result() == 0


def test_threads_get_the_function_as_it_is_within_the_limit():
    barrier = threading.Barrier(3)
    lock = threading.Lock()
    running = set()
    peaks = []

    def call(x):
        with lock:
            running.add(x)
            peaks.append(len(running))
        if x < 3:
            barrier.wait(30)
        time.sleep(0.001)
        running.remove(x)
        return threading.current_thread().name[:4]

    with ThreadPoolExecutor(8, "mine") as executor:
        assert set(ap.range(60).map(call, 3, executor=executor)) == {"mine"}
    assert max(peaks) == 3


def test_on_threads_a_result_does_not_wait_for_the_next():
    seen = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        for x in ap.range(600).map(lambda x: x if x != 500 or seen.wait(30) else None, executor=executor):
            assert x is not None
            if x == 499:
                seen.set()


def test_cheap_calls_travel_in_chunks_and_a_large_function_seldom():
    table = bytes(1 << 20)
    with Pickling() as executor:
        assert sum(ap.range(20_000).map(lambda x: table[x] + 1, executor=executor)) == 20_000
    assert len(executor.sizes) < 2000
    assert len([size for size in executor.sizes if size > len(table)]) < 6


def test_forked_workers_draw_different_values(tmp_path):
    def draw(x):
        file_barrier(tmp_path, x, 2)  # so that both workers draw
        return np.random.random()

    np.random.random()  # the workers inherit a generator that is already seeded
    with forked() as executor:
        values = list(ap.range(8).map(draw, executor=executor))
    assert len(set(values)) == 8


def test_on_threads_a_timeout_counts_from_the_start_of_the_call(monkeypatch, stopwatch):
    monkeypatch.setattr(external, "monotonic", stopwatch)  # only the slow call takes any time by this clock
    release = threading.Event()

    def call(x):
        if x == 1:
            stopwatch.advance(0.1)
            release.wait(30)
        return x

    with (
        ThreadPoolExecutor(1) as executor,
        ap.range(5).map(call, 4, executor=executor, timeout=0.05).open() as iterator,
    ):
        assert next(iterator) == 0
        with pytest.raises(TimeoutError):
            next(iterator)
        release.set()
        assert list(iterator) == [2, 3, 4]


def test_in_processes_a_timeout_counts_from_the_start_of_the_call():
    # The worker times the call with `Thread.join`, whose clock cannot be replaced, so the margin is wide.
    with forked(1) as executor:
        dataset = ap.range(5).map(lambda x: time.sleep(60 if x == 1 else 0) or x, 4, executor=executor, timeout=3)
        assert kinds(outcomes(dataset)) == [0, TimeoutError, 2, 3, 4]


def test_a_pool_that_is_stuck_for_good_ends_the_pass(monkeypatch):
    monkeypatch.setattr(external, "monotonic", lambda: 40 * time.monotonic())
    release = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        found = outcomes(ap.count().map(lambda _: release.wait(), executor=executor, timeout=0.05))
        release.set()
    assert set(kinds(found[:-1])) == {TimeoutError} and "stuck" in str(found[-1])


def test_a_broken_pool_gives_errors_and_ends():
    with forked() as executor:
        # One chunk at a time, or an earlier one may be waiting for its turn when the pool breaks.
        found = outcomes(ap.count().map(lambda x: os._exit(1) if x == 50 else x, 1, executor=executor))
    assert all(item == position or type(item) is ap.WorkerError for position, item in enumerate(found))
    assert type(found[50]) is ap.WorkerError and "takes no more work" in str(found[-1])


def test_a_pool_that_was_shut_down_is_named():
    with ThreadPoolExecutor(1) as executor:
        pass
    with pytest.raises(ap.WorkerError, match="ThreadPoolExecutor takes no more work"):
        list(ap.range(3).map(abs, executor=executor))


def test_a_lost_chunk_is_run_again_to_find_the_element_at_fault():
    with Pickling(lambda task: 400 in dict(task.calls)) as executor:
        found = outcomes(ap.range(600).map(abs, executor=executor))
    assert kinds(found) == [ap.WorkerError if x == 400 else x for x in range(600)]


def test_what_cannot_be_sent_is_named_and_spares_the_pool():
    guard = threading.Lock()
    with forked(1) as executor:
        with pytest.raises(ap.WorkerError, match="uses guard, of type lock"):
            list(ap.range(3).map(lambda x: guard, executor=executor))
        dataset = ap.from_items([*range(99), guard, -1, 5])
        found = outcomes(dataset.map(lambda x: threading.Lock() if x < 0 else x, executor=executor))
    assert kinds(found) == [*range(99), ap.WorkerError, ap.WorkerError, 5]


def test_closing_stops_the_calls():
    made = []
    with ThreadPoolExecutor(2) as executor:
        with ap.count().map(made.append, executor=executor).open() as iterator:
            next(iterator)
            wait_until(lambda: len(made) > 1)
        count = len(made)
    assert len(made) == count
