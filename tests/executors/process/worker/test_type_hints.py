"""Annotations do not keep code from a worker. Each case is a script whose `f(1)` is true here and in a worker."""

import sys
import types

import pytest

import asyncpipe as ap
from asyncpipe._executors.process.function_payload import pickle_function

PRELUDE = """
import abc, dataclasses, enum, functools, threading, typing
from typing import *
if TYPE_CHECKING:
    from nowhere import Absent
LOCK = threading.Lock()
def hints(owner):
    from annotationlib import Format, get_annotations
    return get_annotations(owner, format=Format.FORWARDREF)
def raises(error, fn):
    try: fn()
    except error: return True
"""
SINCE_3_11 = [
    "Id = NewType('Id', int);;def f(x: Id) -> Id: return Id(x) == 1 and Id.__supertype__ is int",
    "P = ParamSpec('P');;def f(*a: P.args, **k: P.kwargs): return f.__annotations__['a'].__origin__ is P",
    "Ts = TypeVarTuple('Ts');;class C(Generic[*Ts]): pass;;def f(*x: *Ts): return C[int, str]()",
    "T = TypeVar('T', bound=int, covariant=True);;def f(x: T): return T.__bound__ is int and T.__covariant__",
    "T = TypeVar('T', int, str);;def f(x: T): return T.__constraints__ == (int, str)",
    "def f(x: 'Absent', y: Optional['Absent'] = None): return True",
    "def f(x: Annotated[int, LOCK]) -> int: return f.__annotations__['return'] is int",
    "class C:;; lock = LOCK;;def f(x: C): return True",
    "@dataclasses.dataclass;;class C:;; x: Annotated[int, LOCK];;def f(x): return C(x).x",
    "class C:;; x: int;;class D(C):;; y: str;;def f(x): return get_type_hints(D) == {'x': int, 'y': str}",
    "class C(TypedDict):;; x: int;;class D(C):;; y: str;;def f(x): return get_type_hints(D) == {'x': int, 'y': str}",
    "class C(NamedTuple):;; x: int;;def f(x): return C(x).x and get_type_hints(C) == {'x': int}",
]
SINCE_3_12 = [
    "type A = list[int];;def f(x) -> A: return f.__annotations__['return'] is A and A.__value__ == list[int]",
    "type A = int | list[A];;def f(x: A): return get_args(A.__value__)[1] == list[A]",
    "type A = list[B];;type B = dict[str, A];;def f(x: A): return A.__value__ == list[B]",
    "type A[T] = T | list[A[T]];;def f(x: A[int]): return A[str].__origin__ is A",
    "type A = Absent;;def f(x: A): return raises(NameError, lambda: A.__value__)",
    "type A = Annotated[int, LOCK];;def f(x: A): return True",
    "def make():;; type A = int;; def f(x: A): return A.__value__ is int;; return f;;f = make()",
    "class C:;; type A = int;; def m(s, x: A): return x;;f = C().m",
    "def f[T: int, U: (int, str)](x: T, y: U = 0): return (T.__bound__, U.__constraints__) == (int, (int, str))",
    "def f[T](x: 'T'): return f.__type_params__ == (T,) and T.__bound__ is None",
    "def f[T: Absent, U: (Absent, int)](x: T, y: U = 0): return raises(NameError, lambda: T.__bound__)",
    "def f[**P, *Ts](x: Callable[P, tuple[*Ts]], *a: P.args, **k: P.kwargs): return True",
    "class C[T: C]:;; def m(s, x: T) -> T: return T.__bound__ is C;;f = C[C]().m",
    "@dataclasses.dataclass;;class C[T, *Ts, **P]:;; x: T;;def f(x): return C(x).x",
    "class C[T](NamedTuple):;; x: T;;def f(x): return C(x).x",
    "class C[T](Protocol):;; def m(s) -> T: ...;;def f(x: C[int]): return True",
]
SINCE_3_13 = [
    "class C[T, U = int, **P = ...]: pass;;def f(x): return get_args(C[str])[:2] == (str, int)",
    "T = TypeVar('T', default=int);;def f(x: T): return T.__default__ is int",
    "def f[T = Absent](x: T): return T.has_default()",
]
SINCE_3_14 = [
    "def f(x: Absent, y: int | Absent = 0) -> int: return hints(f)['return'] is int",
    "def f(x: threading.absent, y: 1 / 0 = 0) -> list[Absent.Part]: return True",
    "def make():;; def f(x: Later): return True;; return f;; Later = int;;f = make()",
    "@functools.cache;;def f(x: Absent): return True",
    "def g(x: Absent): return True;;@functools.wraps(g);;def f(x): return g(x)",
    "class C:;; x: Absent;; def m(s, x: Absent) -> C: return 'x' in hints(C);;f = C().m",
    "@dataclasses.dataclass(slots=True);;class C:;; x: Absent;; y: list[C] | None = None;;def f(x): return C(x).x",
    "class C(NamedTuple):;; x: Absent;;def f(x): return C(x).x",
    "class C(TypedDict):;; x: Absent;;def f(x): return C(x=x)",
    "class C(enum.Enum):;; _ignore_: Absent;; A = 1;;def f(x): return C(x) is C.A",
    "class W:;; def __init__(s, g): functools.update_wrapper(s, g);;"
    "class C(abc.ABC):;; @W;; def m(x: Absent, y: int = 0): return x;;def f(x): return C.m.__wrapped__(x)",
]
CASES = [
    pytest.param(source, marks=pytest.mark.skipif(sys.version_info < (3, minor), reason=f"it needs Python 3.{minor}"))
    for minor, sources in {11: SINCE_3_11, 12: SINCE_3_12, 13: SINCE_3_13, 14: SINCE_3_14}.items()
    for source in sources
]


@pytest.fixture
def run_script(monkeypatch):
    def run_script(source):
        main = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(PRELUDE + source.replace(";;", "\n"), vars(main))
        return main

    return run_script


@pytest.mark.parametrize("source", CASES)
def test_annotated_code_runs_in_a_worker(run_script, source):
    f = run_script(source).f
    assert pickle_function("map", f).key == pickle_function("map", f).key
    assert f(1)
    assert list(ap.from_items([1]).map(lambda x: bool(f(x)), 1, executor="process")) == [True]


def test_an_element_with_a_hint_that_cannot_be_pickled_crosses_both_ways(run_script):
    point = run_script("@dataclasses.dataclass;;class Point:;; x: Annotated[int, LOCK]").Point(1)
    assert list(ap.from_items([point]).map(lambda point: point, 1, executor="process")) == [point]


def test_code_that_needs_a_hint_which_could_not_be_pickled_fails(run_script):
    f = run_script("def f(x: Annotated[int, LOCK]): return len(get_type_hints(f))").f
    with pytest.raises(NameError, match="could_not_be_pickled"):
        list(ap.range(1).map(f, 1, executor="process"))


def test_a_value_that_cannot_be_pickled_is_still_named(run_script):
    f = run_script("def f(x: int) -> int: return LOCK").f
    with pytest.raises(ap.WorkerError, match="it uses LOCK"):
        pickle_function("map", f)
