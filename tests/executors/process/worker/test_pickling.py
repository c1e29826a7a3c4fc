"""How code, values and exceptions cross between processes."""

import asyncio
import dataclasses
import enum
import io
import os
import pickle
import subprocess
import sys
import threading
import traceback
import types

import cloudpickle
import pytest

import asyncpipe as ap
from asyncpipe._executors.process.worker.pickling import WorkerPickler
from tests.support.processes import (
    kinds,
    outcomes,
    process_map,
)


def test_local_classes_come_back_as_themselves():
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Point:
        x: int
        colour: Colour

    method = Point.__eq__
    found = list(process_map([Point(1, Colour.RED)], lambda point: Point(point.x + 1, point.colour)))
    assert found == [Point(2, Colour.RED)]
    assert Point.__eq__ is method


def test_a_function_with_a_constant_slice():
    assert list(ap.from_items(["abc"]).map(lambda text: text[1:2], executor="process")) == ["b"]


def test_exceptions_come_back_as_themselves():
    class KeywordOnlyError(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code = code
            self.lock = threading.Lock()

    def deep_inside(x):
        raise KeywordOnlyError(code=x) from KeyError("why")

    with pytest.raises(KeywordOnlyError, match="code 0") as caught:
        list(process_map(3, lambda x: deep_inside(x), 1))
    error = caught.value
    assert (error.code, type(error.__cause__)) == (0, KeyError)
    assert "element 0" in error.__notes__[0]
    assert "raise KeywordOnlyError(code=x)" in "".join(traceback.format_exception(error))


def test_exceptions_that_would_end_iteration_or_the_worker_become_errors():
    def call(kind):
        raise kind

    raised = [StopIteration, StopAsyncIteration, asyncio.CancelledError, SystemExit]
    assert kinds(outcomes(process_map(raised, call, 1))) == [RuntimeError] * 3 + [ap.WorkerError]


def test_what_cannot_cross_fails_alone():
    class UnpicklesAs:
        """Unpickles by calling a function with arguments."""

        def __init__(self, *reduction):
            self.reduction = reduction

        def __reduce__(self):
            return self.reduction

    async def later():
        pass

    def call(x):
        if x == 400:
            return threading.Lock()  # cannot be pickled
        if x == 500:
            return UnpicklesAs(int, ("x",))  # cannot be unpickled
        return later() if x == 600 else x

    elements = list(range(800))
    elements[100] = threading.Lock()  # cannot be pickled
    elements[200] = UnpicklesAs(int, ("x",))  # cannot be unpickled
    elements[300] = UnpicklesAs(os._exit, (1,))  # kills the worker that unpickles it
    expected = [ap.WorkerError if x in (100, 200, 300, 400, 500) else x for x in range(800)]
    expected[600] = TypeError
    found = outcomes(process_map(elements, call))
    assert kinds(found) == expected
    assert "element, of type lock" in str(found[100]) and "result, of type lock" in str(found[400])


def test_cloudpickle_has_the_private_interface_that_we_use():
    advice = f"cloudpickle {cloudpickle.__version__} has changed: see 'private interface' in worker/pickling.py"

    class Local:
        attribute = 1

    pickler = cloudpickle.Pickler(io.BytesIO())
    assert isinstance(getattr(pickler, "globals_ref", None), dict), advice
    assert "__annotations__" in pickler._dynamic_function_reduce(lambda: 0)[2][1], advice
    pickler._dynamic_function_reduce = lambda fn: "overridden"
    assert pickler.reducer_override(lambda: 0) == "overridden", advice
    assert hasattr(cloudpickle.cloudpickle, "_dynamic_class_reduce"), advice
    for reduction in (cloudpickle.cloudpickle._dynamic_class_reduce(Local), pickler.reducer_override(Local)):
        assert len(reduction) == 6, advice
        _, _, state, _, _, set_state = reduction
        assert state[0]["attribute"] == 1, advice
        assert callable(set_state), advice


def test_code_from_a_module_that_cannot_be_imported_goes_by_value(monkeypatch):
    module = types.ModuleType("made_in_memory")
    exec("def double(x): return 2 * x\nclass Box: size = 3", vars(module))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        data = WorkerPickler().dumps((module.double, module.Box))
    double, box = pickle.loads(data)
    assert double(box.size) == 6


def test_a_module_of_a_subclass_goes_by_name(monkeypatch):
    class Lazy(types.ModuleType):
        pass

    monkeypatch.setattr(enum, "__class__", Lazy)
    assert pickle.loads(WorkerPickler().dumps(enum)) is enum


def test_the_collector_may_run_while_a_pickler_frees_what_it_has_pickled():
    """Freeing a tensor lets another thread run, whose collection does what `__del__` does here."""
    code = """
import gc
from asyncpipe._executors.process.worker.pickling import WorkerPickler

class Temporary:
    def __del__(self):
        gc.collect()

class Value:
    def __reduce__(self):
        return list, ([[Temporary(), bytearray(100_000)] for _ in range(100)],)

pickler = WorkerPickler()
assert len(pickler.dumps(Value())) == len(pickler.dumps(Value()))
"""
    subprocess.run([sys.executable, "-X", "dev", "-c", code], check=True)
