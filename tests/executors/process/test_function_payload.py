"""What a worker is given with its function, and the errors if the function cannot be sent or loaded."""

import importlib
import os
import random
import sys
import threading

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.processes import (
    file_barrier,
    outcomes,
    process_map,
)


def test_kept_workers_follow_the_program(tmp_path, monkeypatch):
    box = [1]
    dataset = process_map(1, lambda _: (box[0], os.getcwd(), os.environ.get("FLAVOUR")), 1)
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
        assert list(process_map([2], module.call, 1)) == [10]
        (tmp_path / "tunables.py").write_text(source.replace("x * SCALE", "x + SCALE + 100"))
        importlib.reload(module)
        assert list(process_map([2], module.call, 1)) == [103]
    finally:
        del sys.modules["tunables"]


def test_the_source_is_never_sent():
    class Unsendable(list):
        def __reduce__(self):
            raise AssertionError

    assert list(process_map(Unsendable("abc"), str.upper)) == ["A", "B", "C"]


def test_global_generators_differ_and_native_pools_are_capped(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    draw = random.random

    def call(x):
        file_barrier(tmp_path, x, 2)
        values = np.random.random(), draw(), os.environ["OMP_NUM_THREADS"]
        np.random.seed(0)
        random.seed(0)
        return values

    dataset = process_map(2, call, buffer_size=0)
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


def test_a_function_that_cannot_be_sent_is_named():
    settings = {"guard": threading.Lock()}
    with pytest.raises(ap.WorkerError, match=r"map\(<lambda>\).*settings\['guard'\], of type lock.*thread"):
        list(process_map(3, lambda x: settings))


@pytest.mark.parametrize(("loader", "message"), [((int, ("x",)), "invalid literal"), ((os._exit, (4,)), "exit code 4")])
def test_a_function_that_cannot_be_loaded_ends_the_pass(loader, message):
    class Call:
        def __call__(self, x):
            return x

        def __reduce__(self):
            return loader

    [error] = outcomes(process_map(100, Call(), 1))
    assert isinstance(error, ap.WorkerError) and message in str(error)
