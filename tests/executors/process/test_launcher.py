"""How worker processes start, wait between passes, and end."""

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
from asyncpipe._executors.process import stop_idle_workers
from asyncpipe._executors.process.registry import registry
from tests.support.processes import (
    has_exited,
    process_map,
    run_script,
    start_script,
    wait_until,
)


def test_a_script_needs_no_main_guard_and_its_workers_import_little(tmp_path):
    source = """
        import sys
        import asyncpipe as ap
        print("top")

        class Cell:
            def __init__(self, modules):
                self.modules = modules

        def call(_):
            return Cell({"asyncpipe", "asyncio", "numpy"} & sys.modules.keys())

        print("cloudpickle" in sys.modules)
        [cell] = ap.range(1).map(call, executor="process")
        print(type(cell) is Cell, cell.modules)
    """
    assert run_script(tmp_path, source) == "top\nFalse\nTrue set()\n"


def test_a_process_that_cannot_start_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.raises(ap.WorkerError, match="cannot be started"):
        list(ap.range(3).map(abs, executor="process"))


def test_a_function_is_kept_across_epochs_and_an_equal_one_starts_afresh():
    class Counter:
        calls = 0

        def __call__(self, _):
            self.calls += 1
            return os.getpid(), self.calls

    dataset = process_map(2, Counter(), 1)
    found = [*dataset, *dataset.repeat(2), *process_map(1, Counter(), 1)]
    assert found == [(found[0][0], calls) for calls in (1, 2, 3, 4, 5, 6, 1)]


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
    assert has_exited(worker)
    wait_until(lambda: has_exited(helper))


def test_a_pass_closed_early_leaves_its_workers_usable_for_the_next(monkeypatch):
    monkeypatch.setattr(registry, "closing_seconds", 30)  # or a busy machine could get the worker killed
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
    assert has_exited(worker)


def test_idle_workers_leave_by_themselves(monkeypatch):
    monkeypatch.setattr(registry, "idle_seconds", 0.05)
    [worker] = ap.range(1).map(lambda _: os.getpid(), 1, executor="process")
    wait_until(lambda: not psutil.pid_exists(worker))


@pytest.mark.parametrize(("ending", "tracebacks"), [(signal.SIGKILL, 0), (signal.SIGINT, 1)])
def test_workers_end_with_their_parent(tmp_path, ending, tracebacks):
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
    wait_until(lambda: has_exited(worker))
    assert errors.count("Traceback") == tracebacks


def test_exiting_in_mid_pass_is_silent(tmp_path):
    source = """
        import os, time
        import asyncpipe as ap
        iterator = iter(ap.count().map(lambda x: time.sleep(600 * x) or os.getpid(), 2, executor="process"))
        print(next(iterator))
    """
    assert has_exited(int(run_script(tmp_path, source)))
