"""When a cache on disk is built anew, what the warning says, and when it is not. Any other warning is an error."""

import os
import re

import numpy as np
import pytest

import asyncpipe as ap

PRELUDE = """
import collections, dataclasses, functools, itertools, threading, types, unittest.mock
import numpy as np
import asyncpipe as ap
"""


def run(source):
    """A program's variables. Its `ds` is the upstream."""
    space = {"__name__": "__main__"}
    exec(PRELUDE + source, space)
    return space


def computed(dataset):
    """The elements, and whether anything ran before the last stage."""
    with dataset.open(epoch=0) as iterator:
        return list(iterator), len(iterator.stats()) > 1


def either(template, index):
    return re.sub("<(.*?)[|](.*?)>", lambda match: match[index + 1], template)


CHANGES = {
    "ds = ap.range(<5|6>)": "stop was 5 and is now 6",
    "ds = ap.range(6).batch(<2|3>, collate=list)": "batch_size was 2 and is now 3",
    "ds = ap.range(6).batch(2, collate=<list|tuple>)": "collate changed",
    "ds = ap.range(6).shuffle(4, seed=<1|2>)": "seed was 1 and is now 2",
    "ds = ap.range(6).random_map(lambda x, rng: rng.random(), seed=<1|2>)": "seed was 1 and is now 2",
    "ds = ap.range(6)<|.skip(1)>": r"its stages were .*skip\(1\) is new",
    "ds = ap.range(6).<enumerate().shard(2, 1)|shard(2, 1).enumerate()>": "enumerate.*shards",
    "ds = ap.range(6).shard(<2|3>, 0)": "num_shards was 2 and is now 3",
    "ds = ap.from_items(['a', <'b'|'c'>])": "from_items.*contents changed",
    "ds = ap.from_slices({'x': np.array([1, <2|3>])})": "from_slices.*contents changed",
    "ds = ap.from_iterable([1, <2|3>])": "from_iterable.*contents changed",
    "ds = ap.from_iterable(lambda: iter([1, <2|3>]))": "the code of <lambda> changed",
    "def f(x): return x <+|*> 3\nds = ap.range(5).map(f)": r"map\(f\): the code of f changed",
    "async def f(x): return x % <2|3>\nds = ap.range(5).filter(f)": "the code of f changed",
    "def f(x, by=<2|3>): return x * by\nds = ap.range(5).map(f)": "by in f changed",
    "SCALE = <2|3>\ndef f(x): return x * SCALE\nds = ap.range(5).map(f)": "SCALE in f changed",
    "C = {'by': <2|3>}\ndef f(x): return x * C['by']\nds = ap.range(5).map(f)": r"C\['by'\] in f changed",
    "def g(x): return x + <1|2>\ndef f(x): return g(x)\nds = ap.range(5).map(f)": "the code of g changed",
    "def make(by): return lambda x: x * by\nds = ap.range(5).map(make(<2|3>))": "by in <lambda> changed",
    "ds = ap.range(5).map(functools.partial(lambda x, by: x * by, by=<2|3>))": "by in <lambda> changed",
    "inner = ap.range(<2|3>)\nds = ap.range(2).flat_map(lambda x: inner)": "inner in <lambda> changed",
    "ds = ap.range(3).flat_map(lambda x: ap.range(x + <1|2>))": "the code of <lambda> changed",
    "class T:\n  WORDS = []\n  def learn(self, w): T.WORDS.append(w)\n  def run(self, x): return T.WORDS[0]\n"
    "T().learn(<1|2>)\nds = ap.range(2).map(lambda x: T().run(x))": "T.WORDS in T.* changed",
}


@pytest.mark.parametrize("template", CHANGES)
def test_a_changed_upstream_is_built_anew_with_a_warning(tmp_path, template):
    old, new = (run(either(template, index))["ds"] for index in (0, 1))
    before, _ = computed(old.cache(tmp_path))
    (folder,) = tmp_path.iterdir()
    with pytest.warns(ap.PipelineWarning, match=f"{CHANGES[template]}.*lies in {re.escape(str(folder))}") as caught:
        after, _ = computed(new.cache(tmp_path))
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert after == computed(new)[0] != before
    assert [computed(old.cache(tmp_path)), computed(new.cache(tmp_path))] == [(before, False), (after, False)]


def test_a_new_version_is_built_anew(tmp_path):
    computed(ap.range(3).cache(tmp_path, version="a"))
    with pytest.warns(ap.PipelineWarning, match="version was 'a' and is now 2"):
        assert computed(ap.range(3).cache(tmp_path, version=2)) == ([0, 1, 2], True)


@pytest.mark.parametrize("change", ["size", "time", "added"])
@pytest.mark.parametrize(
    "source",
    [
        ap.read_text,
        lambda pattern: ap.list_files(pattern).interleave(ap.read_text, 1),
        lambda pattern: ap.from_items(sorted(pattern.parent.glob(pattern.name))).flat_map(ap.read_text),
    ],
)
def test_changed_files_are_named(tmp_path, source, change):
    (file := tmp_path / "a.txt").write_text("one\n")
    os.utime(file, (1000, 1000))
    computed(source(tmp_path / "*.txt").cache(tmp_path / "cache"))
    (tmp_path / "b.txt" if change == "added" else file).write_text("three\n" if change == "size" else "two\n")
    if change == "size":
        os.utime(file, (1000, 1000))
    with pytest.warns(ap.PipelineWarning, match="b.txt is new" if change == "added" else "a.txt changed"):
        found, _ = computed(source(tmp_path / "*.txt").cache(tmp_path / "cache"))
    assert found == {"size": ["three"], "time": ["two"], "added": ["one", "two"]}[change]


def test_one_dataset_notices_a_change_between_its_passes(tmp_path):
    rows = np.arange(3)
    dataset = ap.from_slices(rows).cache(tmp_path)
    computed(dataset)
    rows[1] = 7
    with pytest.warns(ap.PipelineWarning, match="contents changed"):
        assert list(dataset) == [0, 7, 2]


@pytest.mark.parametrize(
    "template",
    [
        "ds = ap.range(9).map(abs<|, 4, buffer_size=2, retries=2, name='other'>)<|.prefetch(3)>",
        "ds = ap.range(9).map(lambda x: x<|, executor='thread'>)<|.with_options(max_run_length=2, autotune=None)>",
        "ds = ap.range(3).interleave(ap.range, 2<|, num_parallel_calls=2, buffer_output_elements=1>)",
        "ds = ap.range(9)<|.progress(disable=True)>.shuffle()",
        "def <f|g>(<x|y>):\n  <pass|'doc'  # a comment>\n  return <x|y> + 1\nds = ap.range(9).map(<f|g>)",
        "UNREAD = <1|2>\nds = ap.from_iterable(lambda: range(3)<|, executor='thread'>)",
    ],
)
def test_speed_settings_and_names_are_no_change(tmp_path, template):
    first, _ = computed(run(either(template, 0))["ds"].cache(tmp_path))
    assert computed(run(either(template, 1))["ds"].cache(tmp_path)) == (first, False)


COUNTERS = [
    ("calls = []", "calls.append(x)"),
    ("calls = []", "global calls; calls += [x]"),
    ("calls = 0", "global calls; calls += 1"),
    ("calls = [0]", "calls[0] += 1"),
    ("calls = set()", "calls.add(x)"),
    ("calls = {'n': 0}", "calls['n'] += 1"),
    ("calls = {}", "calls[x] = calls.get(x, 0) + 1"),
    ("calls = {}", "calls['n'] = calls.get('n', 0) + 1"),
    ("calls = {'map': []}", "calls['map'].append(x)"),
    ("calls = {}", "calls.setdefault('map', []).append(x)"),
    ("calls = collections.Counter()", "calls[x] += 1"),
    ("calls = collections.Counter()", "calls.update([x])"),
    ("calls = collections.defaultdict(list)", "calls[x % 2].append(x)"),
    ("calls = collections.deque()", "calls.append(x)"),
    ("calls = itertools.count()", "next(calls)"),
    ("calls = np.zeros(9)", "calls[x] += 1"),
    ("calls = types.SimpleNamespace(n=0)", "calls.n += 1"),
    ("calls = unittest.mock.Mock()", "calls(x)"),
    ("calls, lock = [0], threading.Lock()", "with lock: calls[0] += 1"),
    ("calls = []; note = calls.append", "note(x)"),
    ("class C:\n  n = 0\n  def hit(self): self.n += 1\ncalls = C()", "calls.hit()"),
    ("class C:\n  n = 0", "C.n += 1"),
    ("calls = []\nclass C:\n  def hit(self): self.log()\n  def log(self): calls.append(1)", "C().hit()"),
    ("def g(): g.calls += 1\ng.calls = 0", "g()"),
    ("calls = []\ndef log(into, x): into.append(x)", "log(calls, x)"),
    ("def make():\n  n = 0\n  def hit():\n    nonlocal n\n    n += 1\n  return hit\nhit = make()", "hit()"),
]


@pytest.mark.parametrize(("setup", "count"), COUNTERS)
def test_counting_calls_is_no_change(tmp_path, setup, count):
    source = f"{setup}\ndef f(x):\n  {count}\n  return x\n"
    function = run(source)["f"]
    assert list(ap.range(9).map(function).cache(tmp_path).take(4)) == [0, 1, 2, 3]
    assert computed(ap.range(9).map(function).cache(tmp_path)) == (list(range(9)), True)
    for same in function, run(source)["f"]:
        assert computed(ap.range(9).map(same).cache(tmp_path)) == (list(range(9)), False)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_map_that_edits_its_source_in_place_is_no_change(tmp_path):
    dataset = ap.from_items([{"n": 1}]).map(lambda row: row.update(n=row["n"] + 1) or row).cache(tmp_path)
    assert list(dataset) == list(dataset) == [{"n": 2}]


def test_ranks_share_a_path_in_silence(tmp_path):
    for ran in True, False:
        for rank in range(3):
            assert computed(ap.range(6).shard(3, rank).map(abs).cache(tmp_path)) == ([rank, rank + 3], ran)


def test_a_changed_upstream_does_not_carry_on_the_old_pass(tmp_path):
    assert list(ap.range(9).map(lambda x: -x).cache(tmp_path).take(3)) == [0, -1, -2]
    with pytest.warns(ap.PipelineWarning, match="the code of <lambda> changed"):
        assert list(ap.range(9).map(lambda x: x).cache(tmp_path)) == list(range(9))


# `f` reads a value that is also changed, and its result is `x` times the setting.
SETTINGS = [
    "C = {'k': <2|3>}\ndef f(x): return x * C['k'] + C.setdefault('b', 0)",
    "C = {'k': <2|3>}\ndef f(x):\n  C.update(last=x)\n  return x * C.get('k')",
    "C = {'k': <2|3>}\ndef f(x):\n  C[x] = 1\n  c = C\n  return x * c['k']",
    "C = {'k': '<2|3>'}\ndef f(x):\n  C['k'] = int(C['k'])\n  return x * C['k']",
    "C = {'k': <2|3>, 'old': 1}\ndef f(x):\n  C.pop('old', None)\n  return (lambda k: x * k)(**C)",
    "C = {'a': {'k': <2|3>}}\ndef f(x):\n  C['a'].setdefault('b', 0)\n  return x * dict(C)['a']['k']",
    "C = {'k': <2|3>}\ndef g(c): return c['k']\ndef f(x):\n  C.setdefault('b', 0)\n  return x * g(C)",
    "C = {'k': <2|3>}\ndef g(*a): return a[0]['k']\ndef f(x):\n  C.setdefault('b', 0)\n  return x * g(C)",
    "C = {'k': <2|3>}\nget = C.get\ndef f(x):\n  C.setdefault('b', 0)\n  return x * get('k')",
    "C = {'k': <2|3>}\ndef f(x): return x * C.setdefault('k', 9)",
    "C = {'g': lambda x: x * <2|3>}\ndef f(x):\n  C.setdefault('b', 0)\n  return C['g'](x)",
    "L = [<2|3>]\ndef f(x):\n  L.append(x)\n  return sum(x * k for k in L[:1])",
    "S = {<-2|-3>}\ndef f(x):\n  S.add(x)\n  return x * -min(S)",
    "A = np.array([<2|3>, 0])\ndef f(x):\n  A[1] += 1\n  return x * int(A[0])",
    "K = <2|3>\ndef f(x):\n  global K\n  K = int(K)\n  return x * K",
    "K = <2|3>\ndef f(x):\n  global K\n  return x * (K := K + 0)",
    "def f(x, c={'k': <2|3>}):\n  c.setdefault('b', 0)\n  return x * c['k']",
    "def g(c, x): return x * c.setdefault('k', 9)\nf = functools.partial(g, {'k': <2|3>})",
    "def make(c): return lambda x: x * c.setdefault('k', 9)\nf = make({'k': <2|3>})",
    "class T:\n  def __call__(s, x):\n    s.k = s.k or 9\n    return x * s.k\nf = T()\nf.k = <2|3>",
    "class T:\n  def __call__(s, x):\n    s.k = s.k\n    return x * vars(s)['k']\nf = T()\nf.k = <2|3>",
    "C = {'k': <2|3>}\nclass T:\n  def run(s, x): return x * C['k']\nALL = [T()]\n"
    "def f(x):\n  C.setdefault('b', 0)\n  return sum(t.run(x) for t in ALL)",
]


@pytest.mark.parametrize("template", SETTINGS)
def test_an_edited_setting_that_a_function_also_changes_is_built_anew(tmp_path, template):
    def cached(program):
        return computed(ap.range(3).map(program["f"]).cache(tmp_path))

    old = run(either(template, 0))
    assert cached(old) == ([0, 2, 4], True)
    assert cached(old) == cached(run(either(template, 0))) == ([0, 2, 4], False)
    with pytest.warns(ap.PipelineWarning, match="building the cache anew, because .* in .* changed|argument"):
        assert cached(run(either(template, 1))) == ([0, 3, 6], True)


def test_a_source_that_a_function_changes_still_counts(tmp_path):
    template = "R = [{'k': <2|3>}]\ndef f(row):\n  R[len(R) - 1]['seen'] = 1\n  return row['k']\n"
    template += "ds = ap.from_items(R).map(f)"
    assert list(run(either(template, 0))["ds"].cache(tmp_path)) == [2]
    with pytest.warns(ap.PipelineWarning, match="anew"):
        assert list(run(either(template, 1))["ds"].cache(tmp_path)) == [3]


@pytest.mark.parametrize("first", ["whole", "closed", "still open"])
@pytest.mark.parametrize("same_dataset", [True, False])
def test_an_edit_between_two_passes_of_one_process_is_noticed(tmp_path, first, same_dataset):
    program = run(either(SETTINGS[0], 0))

    def build():
        return ap.range(3).map(program["f"]).cache(tmp_path).with_options(max_run_length=1)

    dataset = build()
    iterator = iter(dataset)
    assert (list(iterator) if first == "whole" else [next(iterator), next(iterator)])[:2] == [0, 2]
    if first == "closed":
        iterator.close()
    program["C"]["k"] = 100
    iterator.close()
    with pytest.warns(ap.PipelineWarning, match="C in f changed"):
        assert list(dataset if same_dataset else build()) == [0, 100, 200]


@pytest.mark.parametrize(
    "source",
    [
        "memo = {}\ndef f(x):\n  if x not in memo: memo[x] = x\n  return memo[x]",
        "model = None\ndef f(x):\n  global model\n  model = model or [1]\n  return x * model[0]",
        "class T:\n  def __call__(s, x):\n    if not hasattr(s, 'm'): s.m = 1\n    return x * s.m\nf = T()",
        "n = 5\ndef f(x):\n  global n\n  n += 1\n  return x if n else None",
    ],
)
def test_what_a_pass_itself_did_to_such_a_value_is_no_change(tmp_path, source):
    function = run(source)["f"]
    assert list(ap.range(9).map(function).cache(tmp_path).take(1)) == [0]
    assert computed(ap.range(9).map(function).cache(tmp_path)) == (list(range(9)), True)
    for same in function, run(source)["f"]:
        assert computed(ap.range(9).map(same).cache(tmp_path)) == (list(range(9)), False)


@pytest.mark.parametrize(("setup", "count"), COUNTERS)
def test_a_count_that_no_result_depends_on_is_no_change_whoever_has_called(tmp_path, setup, count):
    function = run(f"{setup}\ndef f(x):\n  {count}\n  return x\n")["f"]
    computed(ap.range(3).map(function).cache(tmp_path))
    function(1)
    assert computed(ap.range(3).map(function).cache(tmp_path)) == ([0, 1, 2], False)


@pytest.mark.parametrize("zero", ["0", "False", "0.0"])
@pytest.mark.parametrize("test", ["K is None", "not (K is not None)", "[K is None][0]"])
def test_none_that_is_edited_to_zero_is_a_change(tmp_path, test, zero):
    template = f"K = <None|{zero}>\ndef f(x):\n  global K\n  if {test}: K = 7\n  return x + K"
    assert list(ap.range(1).map(run(either(template, 0))["f"]).cache(tmp_path)) == [7]
    with pytest.warns(ap.PipelineWarning, match="anew"):
        assert list(ap.range(1).map(run(either(template, 1))["f"]).cache(tmp_path)) == [0]


@pytest.mark.parametrize(
    "source",
    [
        "last = time.time()\ndef f(x):\n  global last\n  if time.time() > last + 9: last = time.time()\n  return x",
        "class T:\n  def __call__(s, x):\n    now = time.monotonic()\n    time.sleep(max(0, s.last - now))\n"
        "    s.last = now\n    return x\nf = T()\nf.last = time.monotonic()",
        "S = {'at': time.time()}\ndef f(x):\n  if time.time() > S['at'] + 9: S['at'] = time.time()\n  return x",
    ],
)
def test_the_time_of_the_last_report_or_request_is_no_setting(tmp_path, source):
    for first in True, False:
        function = run(f"import time\n{source}")["f"]
        assert computed(ap.range(3).map(function).cache(tmp_path)) == ([0, 1, 2], first)
