"""What a process map gives, and what it can send."""

import asyncio
import contextlib
import dataclasses
import enum
import importlib
import os
import random
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.processes import kinds, meet, outcomes, run_script, wait_until


def in_processes(source, fn, workers=2, **settings):
    source = ap.range(source) if isinstance(source, int) else ap.from_items(source)
    return source.map(fn, workers, executor="process", **settings)


def test_order_and_statistics():
    offset = 7
    with in_processes(5000, lambda x: (x + offset, os.getpid())).open() as iterator:
        values, processes = zip(*iterator, strict=True)
    assert values == tuple(range(7, 5007))
    assert os.getpid() not in processes
    stats = iterator.stats()[-1]
    assert (stats.executor, stats.elements) == ("process", 5000)
    assert stats.self_time > 0


def test_exactly_so_many_calls_run_at_once(tmp_path):
    def call(x):
        meet(tmp_path, x, 3)
        return os.getpid()

    assert len(set(in_processes(12, call, 3))) == 3


def test_the_limit_can_be_raised_and_lowered_in_use(tmp_path):
    from asyncpipe._engine.limits import Limit
    from asyncpipe._executors.process.pool import ProcessPool
    from asyncpipe._executors.work_queue import WorkQueue
    from tests.support.helpers import until

    class Owner:
        def linger(self, cleanup):
            pass

    async def main():
        board = WorkQueue("m", lambda x: meet(tmp_path, x, 2) or os.getpid(), Limit(1), None, Owner(), lambda: None)
        workers = ProcessPool(board)
        board.todo.extend([(0, 0), (1, 1)])
        workers.wake()
        await until((tmp_path / "0").exists)
        assert not (tmp_path / "1").exists()
        board.limit.resize(2)
        workers.wake()
        await until(lambda: len(board.done) == 2)
        board.limit.resize(1)
        board.todo.extend((index, 0) for index in range(2, 30))
        workers.wake()
        await until(lambda: len(board.done) == 30)
        workers.close()
        assert board.call_count == 30 and board.call_time > 0 and board.cpu_time > 0
        return [process for _, process in board.done]

    processes = asyncio.run(main())
    assert (len(set(processes[:2])), len(set(processes[2:]))) == (2, 1)


def test_a_slow_call_holds_back_neither_results_before_it_nor_calls_after_it(tmp_path):
    def call(x):
        if x == 700:
            wait_until((tmp_path / "go").exists)
        return x

    with in_processes(1000, call, sloppy=True).open() as iterator:
        assert {next(iterator) for _ in range(999)} == set(range(1000)) - {700}
        (tmp_path / "go").touch()
        assert list(iterator) == [700]


def test_a_function_is_kept_across_epochs_and_an_equal_one_starts_afresh():
    class Counter:
        calls = 0

        def __call__(self, _):
            self.calls += 1
            return os.getpid(), self.calls

    dataset = in_processes(2, Counter(), 1)
    found = [*dataset, *dataset.repeat(2), *in_processes(1, Counter(), 1)]
    assert found == [(found[0][0], calls) for calls in (1, 2, 3, 4, 5, 6, 1)]


def test_kept_workers_follow_the_program(tmp_path, monkeypatch):
    box = [1]
    dataset = in_processes(1, lambda _: (box[0], os.getcwd(), os.environ.get("FLAVOUR")), 1)
    assert list(dataset) == [(1, os.getcwd(), None)]
    box[0] = 2
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLAVOUR", "mint")
    assert list(dataset) == [(2, os.getcwd(), "mint")]


def test_a_module_has_its_present_settings_and_code(tmp_path, monkeypatch):
    source = """
SCALE, LOADED = 1, False
def load():
    global LOADED, model
    if not LOADED:
        LOADED, model = True, object()
    return model
def scaled(x):
    return x * SCALE
def call(x):
    return load() and scaled(x)
"""
    (tmp_path / "tunables.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("tunables")
    try:
        module.load()
        module.SCALE = 5
        assert list(in_processes([2], module.call, 1)) == [10]
        (tmp_path / "tunables.py").write_text(source.replace("x * SCALE", "x + SCALE + 100"))
        importlib.reload(module)
        assert list(in_processes([2], module.call, 1)) == [103]
    finally:
        del sys.modules["tunables"]


def test_local_classes_come_back_as_themselves():
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Point:
        x: int
        colour: Colour

    method = Point.__eq__
    found = list(in_processes([Point(1, Colour.RED)], lambda point: Point(point.x + 1, point.colour)))
    assert found == [Point(2, Colour.RED)]
    assert Point.__eq__ is method


def test_a_script_needs_no_guard_and_its_workers_stay_light(tmp_path):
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


def test_the_source_is_never_sent():
    class Unsendable(list):
        def __reduce__(self):
            raise AssertionError

    assert list(in_processes(Unsendable("abc"), str.upper)) == ["A", "B", "C"]


def test_global_generators_differ_and_native_pools_are_capped(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    draw = random.random

    def call(x):
        meet(tmp_path, x, 2)
        values = np.random.random(), draw(), os.environ["OMP_NUM_THREADS"]
        np.random.seed(0)
        random.seed(0)
        return values

    dataset = in_processes(2, call, buffer_size=0)
    first = list(dataset)
    for path in tmp_path.iterdir():
        path.unlink()
    from_numpy, from_python, threads = zip(*first, *dataset, strict=True)
    assert (len(set(from_numpy)), len(set(from_python)), set(threads)) == (4, 4, {"1"})


def test_random_map_gives_the_same_values_as_inline():
    def draw(_, rng):
        return rng.random()

    there = ap.range(20).random_map(draw, 1, seed=3, executor="process", timeout=30)
    assert list(there) == list(ap.range(20).random_map(draw, seed=3))


def test_exceptions_come_back_as_themselves():
    class Picky(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code, self.lock = code, threading.Lock()

    def deep_inside(x):
        raise Picky(code=x) from KeyError("why")

    with pytest.raises(Picky, match="code 0") as caught:
        list(in_processes(3, lambda x: deep_inside(x), 1))
    error = caught.value
    assert (error.code, type(error.__cause__)) == (0, KeyError)
    assert "element 0" in error.__notes__[0]
    assert "raise Picky(code=x)" in "".join(traceback.format_exception(error))


def test_what_would_end_a_loop_is_an_error():
    def call(kind):
        raise kind

    raised = [StopIteration, StopAsyncIteration, asyncio.CancelledError, SystemExit]
    assert kinds(outcomes(in_processes(raised, call, 1))) == [RuntimeError] * 3 + [ap.WorkerError]


def test_a_function_that_cannot_be_sent_is_named():
    settings = {"guard": threading.Lock()}
    with pytest.raises(ap.WorkerError, match=r"map\(<lambda>\).*settings\['guard'\], of type lock.*thread"):
        list(in_processes(3, lambda x: settings))


@pytest.mark.parametrize(("loader", "message"), [((int, ("x",)), "invalid literal"), ((os._exit, (4,)), "exit code 4")])
def test_a_function_that_cannot_be_loaded_ends_the_pass(loader, message):
    class Call:
        def __call__(self, x):
            return x

        def __reduce__(self):
            return loader

    [error] = outcomes(in_processes(100, Call(), 1))
    assert isinstance(error, ap.WorkerError) and message in str(error)


def test_what_cannot_cross_fails_alone():
    class Loads:
        def __init__(self, *reduction):
            self.reduction = reduction

        def __reduce__(self):
            return self.reduction

    async def later():
        pass

    def call(x):
        return {400: threading.Lock, 500: lambda: Loads(int, ("x",)), 600: later}.get(x, lambda: x)()

    elements = list(range(800))
    elements[100], elements[200], elements[300] = threading.Lock(), Loads(int, ("x",)), Loads(os._exit, (1,))
    expected = [ap.WorkerError if x in (100, 200, 300, 400, 500) else x for x in range(800)]
    expected[600] = TypeError
    found = outcomes(in_processes(elements, call))
    assert kinds(found) == expected
    assert "element, of type lock" in str(found[100]) and "result, of type lock" in str(found[400])


def test_large_values_cross_the_socket_both_ways():
    blobs = [os.urandom(3 << 20) for _ in range(6)]
    assert list(in_processes(blobs, lambda blob: blob[::-1], 1)) == [blob[::-1] for blob in blobs]


@pytest.fixture(scope="module")
def _libuv_started():
    """Its first loop opens a pipe for signals, which the process keeps."""
    with contextlib.suppress(ImportError):
        importlib.import_module("uvloop").new_event_loop().close()


@pytest.mark.usefixtures("_libuv_started")
@pytest.mark.parametrize("loop", ["uvloop", "without readers"])
def test_other_loops(loop):
    class WithoutReaders(asyncio.SelectorEventLoop):
        def add_reader(self, *_):
            raise NotImplementedError

    factory = pytest.importorskip("uvloop").new_event_loop if loop == "uvloop" else WithoutReaders
    dataset = in_processes([bytes(size) for size in (1, 9 << 20, 3, 4)], lambda b: os._exit(1) if len(b) == 3 else b, 1)
    with asyncio.Runner(loop_factory=factory) as runner:
        assert list(map(len, runner.run(dataset.ignore_errors().to_list()))) == [1, 9 << 20, 4]


def test_a_state_resumes_without_processes():
    def build(**settings):
        return ap.range(300).map(lambda x: time.sleep(0.001 * (x % 50 == 0)) or x, sloppy=True, **settings)

    with build(num_parallel_calls=2, executor="process").open() as iterator:
        before = [next(iterator) for _ in range(120)]
        state = iterator.save()
    assert sorted(before + outcomes(build(num_parallel_calls=3), state=state)) == list(range(300))


def test_a_function_with_a_constant_slice():
    assert list(ap.from_items(["abc"]).map(lambda text: text[1:2], executor="process")) == ["b"]


def test_long_chunks_lose_nothing_when_a_call_stalls_fails_or_dies(tmp_path):
    def call(x):
        deadline = time.thread_time() + 0.0005
        while time.thread_time() < deadline:
            pass
        if x == 1200:  # until a call that was queued behind this one has been made elsewhere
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
        for batch in outcomes(in_processes(2000, call).batch(10))
    ]
    expected = [list(range(start, start + 10)) for start in range(0, 2000, 10)]
    expected[150], expected[180] = ValueError, ap.WorkerError
    assert found == expected
