"""Which edits change a digest and which do not. Each case is a small module that defines `f`."""

import os
import subprocess
import sys
import textwrap
import types
import typing

import numpy as np
import pytest

from asyncpipe._fingerprint.digest import fingerprints

PRELUDE = """
import argparse, asyncio, collections, dataclasses, enum, functools, itertools, json, logging, operator, pathlib
import queue, random, re, threading, types, typing
import numpy as np
"""


def load(source):
    """The variables of a module that holds `source`, in which `;;` is a line end."""
    variables = {"__name__": "script"}
    exec(compile(PRELUDE + textwrap.dedent(source).replace(";;", "\n"), "script.py", "exec"), variables)
    return variables


def digest(value):
    return fingerprints([value])[0].digest


# `@` is replaced by 1 and by 2, and `@@` is a decorator's `@`. Each `f` can be called with a small int.
SENSITIVE = [
    "f = lambda x: x + @",
    "def f(x, k=@): return x * k",
    "def f(x, *, k=@): return x * k",
    "K = @;;f = lambda x: [x * K for _ in range(2)]",
    "K = {'a': [@]};;f = lambda x: K['a'][0]",
    "K = {'a', 'b', 'c', '@'};;f = lambda x: x in K",
    "f = lambda x: x in {'a', 'b', 'c', '@'}",
    "K = np.full(9, @);;f = lambda x: K[x]",
    "K = re.compile('a{@}');;f = lambda x: K.match(str(x))",
    "K = pathlib.Path('@');;f = lambda x: K / 'a'",
    "K = '@';;f = lambda x: f'{K}{x}'",
    "A, B = [@], [0];;f = lambda x: (A if x else B)[0]",
    "A, B = [0], [@];;f = lambda x: (A if x else B)[0]",
    "K = @;;def f(x):;; try: return 1 / x;; except ZeroDivisionError: return K",
    "def make(k): return lambda x: x * k;;f = make(@)",
    "def g(x): return x + @;;def h(x): return g(x);;f = lambda x: h(x)",
    "def even(x): return x == 0 or f(x - 1) + @;;def f(x): return x and even(x - 1)",
    "@@functools.lru_cache;;def g(x): return x + @;;f = lambda x: g(x)",
    "def deco(g):;; @@functools.wraps(g);; def w(*a): return g(*a);; return w;;f = deco(lambda x: x + @)",
    "STEPS = [abs, lambda x: x + @];;f = lambda x: [step(x) for step in STEPS]",
    "f = functools.partial(lambda k, x: k * x, @)",
    "f = functools.partial(lambda x, **kw: kw, k=@)",
    "f = functools.partial(lambda *a: a, @)",
    "f = functools.partial(pow, @)",
    "f = functools.partial(json.dumps, indent=@)",
    "f = {0: @}.get",
    "g = operator.itemgetter(@);;f = lambda x: g('abc')",
    "f = [np.sin, np.cos][@ - 1]",
    "g = [np.sum, np.mean][@ - 1];;f = lambda x: g([x])",
    "f = np.vectorize(lambda x: x + @, otypes=[int])",
    "f = json.JSONEncoder(indent=@).encode",
    "class C:;; def __init__(s, k): s.k = k;; def __call__(s, x): return s.k;;f = C(@)",
    "class C:;; __slots__ = 'k';; def __init__(s, k): s.k = k;; def m(s, x): return s.k;;f = C(@).m",
    "class C:;; K = @;; @@classmethod;; def m(c, x): return c.K;;f = C.m",
    "class C:;; def g(s): return @;; def __call__(s, x): return s.g();;f = C()",
    "class C:;; @@property;; def k(s): return @;; def __call__(s, x): return s.k;;f = C()",
    "class C:;; @@functools.cached_property;; def k(s): return @;; def __call__(s, x): return s.k;;f = C()",
    "class B:;; def m(s): return s.k;;class C(B):;; def __call__(s, x): return super().m();;f = C();;f.k = @",
    "def g(c): return c.k;;class C:;; def __call__(s, x): return g(s);;f = C();;f.k = @",
    "class C:;; def __init__(s, x): s.x = x + @;;f = C",
    "class C:;; def set(s, k): s.k = k;;c = C();;c.set(@);;f = lambda x: vars(c)",
    "class C: pass;;c = C();;c.lock, c.k = threading.Lock(), @;;f = lambda x: vars(c)",
    "@@dataclasses.dataclass;;class C:;; x: int;; k: int = @;;f = lambda x: C(x)",
    "class P(typing.NamedTuple):;; x: int;; k: int = @;;f = lambda x: P(x)",
    "class E(enum.Enum):;; A = @;;f = lambda x: E.A.value",
    "args = argparse.Namespace(k=@);;f = lambda x: args.k",
    "config = types.ModuleType('config');;config.K = @;;f = lambda x: config.K",
    "rng = np.random.default_rng(@);;f = lambda x: rng.random()",
    "K = collections.defaultdict(int, a=@);;f = lambda x: K[x]",
    "K = [@];;K.append(K);;f = lambda x: len(K)",
    "async def g(x): return x + @;;f = lambda x: g",
    # What a function changes does not hide the constants beside it.
    "S = {'calls': 0, 'k': @};;def f(x):;; S['calls'] += 1;; return S['k']",
    "S = {'log': [], 'k': @};;def f(x):;; S['log'].append(x);; return dict(S)",
    "class C:;; n = 0;; def __call__(s, x):;;  s.n += 1;;  return s.k;;f = C();;f.k = @",
    "K = {'a': @};;def f(x):;; out = K;; out = dict(out);; out[x] = 1;; return out",
    "K = {'a': @};;def f(x):;; out = K.copy();; out[x] = 1;; out.update(K);; return out",
    "K = [@];;def f(x):;; out = {};; out[K[0]] = K;; return out",
    "K = np.full(9, @);;def f(x):;; row = K[[x]];; row[0] = 0;; return np.append(K, row)",
    "K = {'a': @};;def g(d):;; d = dict(d);; d['a'] = 0;;f = lambda x: g(K)",
]

# Calling `f` changes something that it refers to.
MUTATING = [
    "log = [];;f = lambda x: log.append(x) or len(log)",
    "log = [];;f = log.append",
    "log = [];;note = log.append;;f = lambda x: note(x)",
    "log = [];;f = lambda x: [log.append(y) for y in [x]]",
    "log = [];;def f(x, log=log): log.append(x)",
    "log = [];;def f(x):;; mine = log;; mine.append(x)",
    "log = [];;def f(x):;; global log;; log += [x]",
    "log = [];;def note(to, x): to.append(x);;f = lambda x: note(log, x)",
    "log = [];;def note(x, to): to.append(x);;f = lambda x: note(x, to=log)",
    "log = [];;f = functools.partial(lambda to, x: to.append(x), log)",
    "log = [];;async def g(x):;; await asyncio.sleep(0);; log.append(x);;f = lambda x: list(g(x).__await__())",
    "log = [];;def f(x):;; try: 1 / 0;; except Exception: log.append(x)",
    "seen = set();;f = lambda x: x in seen or seen.add(x)",
    "n = 0;;def f(x):;; global n;; n += 1",
    "def make():;; n = 0;; def f(x):;;  nonlocal n;;  n += 1;; return f;;f = make()",
    "def make():;; log = [];; return lambda x: log.append(x);;f = make()",
    "n = [0];;def f(x): n[0] += 1",
    "n = {};;def f(x): n['calls'] = n.get('calls', 0) + 1",
    "n = collections.Counter();;def f(x): n['odd' if x % 2 else 'even'] += 1",
    "n = np.zeros(9);;def f(x): n[x] += 1",
    "n = types.SimpleNamespace(calls=0);;def f(x): n.calls += 1",
    "n = itertools.count();;f = lambda x: next(n)",
    "by = collections.defaultdict(list);;f = lambda x: by[x % 2].append(x)",
    "memo = {};;def f(x):;; if x not in memo: memo[x] = x;; return memo[x]",
    "def f(x): f.calls += 1;;f.calls = 0",
    "lock, n = threading.Lock(), [0];;def f(x):;; with lock: n[0] += 1",
    "q = queue.Queue();;f = lambda x: q.put(x)",
    "e = threading.Event();;f = lambda x: e.set()",
    "rng = random.Random();;f = lambda x: rng.random()",
    "rng = np.random.default_rng();;f = lambda x: rng.random()",
    "log = logging.getLogger('a');;f = lambda x: log.debug(x)",
    "model = None;;def f(x):;; global model;; if model is None: model = object()",
    "class C:;; def __call__(s, x):;;  if not hasattr(s, 'm'): s.m = x;;  return s.m;;f = C()",
    "class C:;; n = 0;; def __call__(s, x): C.n += 1;;f = C()",
    "class C:;; n = 0;; def bump(s): s.n += 1;;c = C();;f = lambda x: c.bump()",
    "class C:;; n = 0;; def bump(s): s.n += 1;;c = C();;def g(c): c.bump();;f = lambda x: g(c)",
    "class C:;; def __init__(s): s.log = [];; def m(s, x): s.log.append(x);;f = C().m",
    "class C:;; n = 0;; def __getitem__(s, i): s.n += 1;;c = C();;f = lambda x: c[x]",
    "class C:;; n = 0;; def __enter__(s): s.n += 1;; def __exit__(*a): pass;;c = C();;def f(x):;; with c: pass",
    "class C:;; n = 0;; def __init__(s, x): C.n += 1;;f = C",
]


def variant(template, number):
    return load(template.replace("@@", "\0").replace("@", str(number)).replace("\0", "@"))["f"]


@pytest.mark.parametrize("template", SENSITIVE)
def test_a_change_that_matters_changes_the_digest(template):
    first = variant(template, 1)
    before = digest(first)
    assert before == digest(variant(template, 1))
    assert before != digest(variant(template, 2))
    first(0)
    assert before == digest(first)


@pytest.mark.parametrize("source", MUTATING)
def test_what_a_function_changes_is_left_out(source):
    f = load(source)["f"]
    before = digest(f)
    f(1)
    f(2)
    assert digest(f) == before == digest(load(source)["f"])


def test_one_functions_log_is_left_out_of_the_others():
    variables = load("log = [];;f = lambda x: len(log);;g = lambda x: log.append(x)")
    before = fingerprints([variables["f"], variables["g"]])
    variables["g"](1)
    assert fingerprints([variables["f"], variables["g"]]) == before


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            "def f(x):;; y = x + 1;; if y: return max(x, y)",
            ";;;;def f(a):;; 'Doc.';; # why;; b = (a;;  + 1);; pass;; if b:;;  return max(a,;;b)",
        ),
        ("def g(x): return x;;f = g", "def h(x): return x;;f = h"),
        ("a = argparse.Namespace(k=1, lr=1);;f = lambda x: a.k", "a = argparse.Namespace(k=1);;f = lambda x: a.k"),
        ("C = {'k': 1, 'lr': 1};;f = lambda x: C['k']", "C = {'k': 1, 'lr': 2};;f = lambda x: C['k']"),
        (
            "class T:;; k = 1;; def m(s, x): return s.k;;t = T();;f = t.m",
            "class T:;; k = 1;; def m(s, x): return s.k;;t = T();;t.step = 9;;f = t.m",
        ),
    ],
)
def test_layout_and_what_is_not_read_do_not_matter(one, other):
    assert digest(load(one)["f"]) == digest(load(other)["f"])


@pytest.mark.parametrize(
    "source",
    [
        "@dataclasses.dataclass;;class C:;; x: int;;f = lambda x: C(x)",
        "@dataclasses.dataclass(slots=True, frozen=True);;class C:;; x: int;;f = C",
        "class C(typing.NamedTuple):;; x: int;;f = lambda x: C(x)",
        "class C(typing.TypedDict):;; x: int;;f = lambda x: C(x=x)",
        "class C(enum.Enum):;; A: int = 1;;f = lambda x: C(x)",
        "class C:;; k: int = 1;; def m(s, x: int) -> int: return x;;c = C();;f = lambda x: vars(c)",
        "class C:;; if True:;;  k: int = 1;; @functools.cache;; def m(s, x: int): return x;;f = lambda x: C().m(x)",
        "class W:;; def __init__(s, g): functools.update_wrapper(s, g);;class C:;; @W;; def m(x: int): 0;;f = C",
        "def f(x):;; def g(y: int) -> int: return y;; return g(x)",
        pytest.param(
            "def f(x):;; class C:;;  k: int = 1;; return C.k",
            marks=pytest.mark.skipif(sys.version_info[:2] == (3, 13), reason="stored digests have the class's line"),
        ),
    ],
)
def test_annotated_code_may_move_down_and_have_its_annotations_read(source):
    before = digest(load(source)["f"])
    assert digest(load(";;" * 300 + source)["f"]) == before
    variables = load(source)
    typing.get_type_hints(variables.get("C", variables["f"]))
    assert digest(variables["f"]) == before


def test_the_annotations_of_a_class_do_not_matter():
    source = "class C:;; k%s = 1;;f = lambda x: C()"
    assert len({digest(load(source % annotation)["f"]) for annotation in ("", ": int", ": float")}) == 1


def test_details_name_what_changed():
    source = "K = {'a': %d};;def g(x): return x + %d;;def f(x): return g(x) * K['a']"
    base, constant, helper = (fingerprints([load(source % n)["f"]])[0].details for n in [(1, 1), (2, 1), (1, 2)])
    assert [label for label in base if base[label] != constant[label]] == ["K['a'] in f"]
    assert [label for label in base if base[label] != helper[label]] == ["the code of g"]


def test_different_data_has_different_digests():
    big = np.zeros(3_000_000, np.uint16)
    changed = big.copy()
    changed[-1] = 1
    values = [
        *(1, 1.0, True, "1", b"1", None, 10**5000, [1], (1,), {1}, {1: 1}, [[1]], [(1,)], [1, [2]], [[1, 2]], [], {}),
        *(list(range(999)), [*range(998), 0], {"a": 1, "b": 2}, {"a": 2, "b": 1}, range(3), range(4), bytearray(1)),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, int), np.float64(0), np.array(0.0), big, changed, big[::2]),
        *(np.array(["a"], object), np.array(["b"], object), np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1])),
        *([{"x": np.ones(1)}], [{"x": np.zeros(1)}], types.SimpleNamespace(a=1), types.SimpleNamespace(a=2)),
        *(memoryview(b"a"), memoryview(b"b"), {1: 2}.values(), {1: 3}.values()),
    ]
    assert len({found.digest for found in fingerprints(values)}) == len(values)


@pytest.mark.parametrize(
    "source",
    [
        "f = iter([@])",
        "f = map(abs, range(@))",
        "f = (x for x in [@])",
        "K = @;;f = (K for x in 'a')",
        "def g(n): yield n;;f = g(@)",
        "async def g(n): yield n;;f = g(@)",
    ],
)
def test_an_iterator_is_known_by_what_it_will_give(source):
    assert digest(variant(source, 1)) == digest(variant(source, 1)) != digest(variant(source, 2))


def test_memory_layout_does_not_matter():
    array = np.arange(12).reshape(3, 4)
    assert digest(array) == digest(np.asfortranarray(array))
    padded = np.dtype([("a", "u1"), ("b", "u4")], align=True)
    assert digest(np.frombuffer(b"\1abc\2\0\0\0", padded)) == digest(np.frombuffer(b"\1xyz\2\0\0\0", padded))


def test_a_mapped_file_is_known_by_its_size_and_time(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.zeros(8))
    mapped = np.load(path, mmap_mode="r")
    before = digest(mapped[:4])
    assert before == digest(np.load(path, mmap_mode="r")[:4]) != digest(mapped[4:])
    os.utime(path, (1, 1))
    assert digest(mapped[:4]) != before


def test_digests_are_equal_in_other_processes():
    script = f"""
import runpy
tests = runpy.run_path({__file__!r})
for template in tests["SENSITIVE"] + tests["MUTATING"]:
    print(tests["digest"](tests["variant"](template, 1)).hex(), template)
"""
    outputs = [
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, text=True)
        for seed in ("1", "2")
    ]
    assert outputs[0].splitlines() == outputs[1].splitlines()
    assert len(outputs[0].splitlines()) == len(SENSITIVE + MUTATING)
