"""Workers that die or stall, and programs that end."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import asyncpipe as ap
from asyncpipe._executors.process import idle_workers, stop_idle_workers
from tests.support.processes import first_time, kinds, outcomes, run_script, start_script, wait_until


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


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


def test_a_stuck_worker_is_killed_and_replaced(tmp_path):
    def call(x):
        if x == 300:
            (tmp_path / "pid").write_text(str(os.getpid()))
            sum(range(10**15))  # holds the GIL
        return x

    found = outcomes(ap.range(600).map(call, 1, executor="process", timeout=0.5))
    assert kinds(found) == [TimeoutError if x == 300 else x for x in range(600)]
    assert is_gone(int((tmp_path / "pid").read_text()))


def test_starting_a_worker_is_not_timed():
    class Slow:
        def __reduce__(self):
            return (lambda: time.sleep(0.8) or abs), ()

        def __call__(self, x):
            raise AssertionError

    assert list(ap.from_items([-1]).map(Slow(), 1, executor="process", timeout=0.5)) == [1]


def test_the_death_of_an_idle_worker_costs_nothing():
    dataset = ap.range(1).map(lambda _: os.getpid(), 1, executor="process")
    [first] = dataset
    os.kill(first, signal.SIGKILL)
    [second] = dataset
    assert second != first


def test_closing_ends_a_stuck_worker_and_what_it_started(tmp_path):
    def call(x):
        if x:
            helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            (tmp_path / f"{os.getpid()} {helper.pid}").touch()
            time.sleep(600)

    with ap.range(2).map(call, 1, executor="process").open() as iterator:
        next(iterator)
        wait_until(lambda: list(tmp_path.iterdir()))
    worker, helper = map(int, next(tmp_path.iterdir()).name.split())
    assert is_gone(worker)
    wait_until(lambda: is_gone(helper))


def test_a_pass_closed_early_leaves_its_workers_fit_for_the_next():
    dataset = ap.count().map(lambda x: (x, os.getpid()), 1, executor="process")
    passes = []
    for _ in range(3):
        with dataset.open() as iterator:
            passes.append([next(iterator) for _ in range(500)])
    assert passes[0] == passes[1] == passes[2]


def test_an_iterator_dropped_after_its_loop_closed_frees_its_workers():
    iterator = aiter(ap.count().map(lambda _: os.getpid(), 1, executor="process"))

    async def read(iterator):
        return await anext(iterator)

    loop = asyncio.new_event_loop()
    worker = loop.run_until_complete(read(iterator))
    loop.close()
    del iterator
    gc.collect()
    stop_idle_workers()
    assert is_gone(worker)


def test_idle_workers_leave_by_themselves(monkeypatch):
    monkeypatch.setattr(idle_workers, "IDLE_SECONDS", 0.05)
    [worker] = ap.range(1).map(lambda _: os.getpid(), 1, executor="process")
    wait_until(lambda: not psutil.pid_exists(worker))


def test_a_process_that_cannot_start_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.raises(ap.WorkerError, match="cannot be started"):
        list(ap.range(3).map(abs, executor="process"))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent(tmp_path, ending):
    source = """
        import os, signal
        import asyncpipe as ap
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def call(x):
            print(os.getpid())
            sum(range(10**15))

        list(ap.range(9).map(call, 1, executor="process"))
    """
    with start_script(tmp_path, source) as process:
        worker = int(process.stdout.readline())
        os.killpg(process.pid, ending)
        _, errors = process.communicate(timeout=60)
    wait_until(lambda: is_gone(worker))
    assert errors.count("Traceback") == (ending == signal.SIGINT)


def test_exiting_in_mid_pass_is_silent(tmp_path):
    source = """
        import os, time
        import asyncpipe as ap
        iterator = iter(ap.count().map(lambda x: time.sleep(600 * x) or os.getpid(), 2, executor="process"))
        print(next(iterator))
    """
    assert is_gone(int(run_script(tmp_path, source)))
