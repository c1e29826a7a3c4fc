"""`range`, `from_items` and `from_slices`."""

import asyncio
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._sources import getitems
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, fail_on, outcomes


@pytest.mark.parametrize("arguments", [(0,), (5,), (-3,), (2, 9), (9, 2), (9, -9, -4), (2**70, 2**70 + 3)])
def test_range_is_the_built_in_one(arguments):
    dataset, expected = ap.range(*arguments), list(range(*arguments))
    assert (list(dataset), dataset.cardinality()) == (expected, len(expected))
    assert all(type(x) is int for x in dataset.shuffle())


async def test_from_items_indexes_and_an_error_takes_one_place():
    class Squares:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return fail_on(2)(index) ** 2

    assert await outcomes(ap.from_items(Squares())) == [0, 1, ERROR, 9]
    assert sorted(map(str, await outcomes(ap.from_items(Squares()).shuffle()))) == ["0", "1", "9", ERROR]


def test_from_slices():
    rows = list(ap.from_slices(({"a": np.arange(4).reshape(2, 2)}, ["x", "y"])))
    assert [(row["a"].tolist(), name) for row, name in rows] == [([0, 1], "x"), ([2, 3], "y")]
    with pytest.raises(ValueError, match='"a" has 2 rows and field "b" has 3'):
        ap.from_slices({"a": np.zeros(2), "b": np.zeros(3)})


def test_the_columns_of_an_arrow_table_are_not_taken_for_rows():
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table({"a": [1, 2], "b": [3, 4]})
    with pytest.raises(TypeError, match=r"is a Table, whose items are columns; pass its to_pydict\(\)"):
        ap.from_slices(table)
    with pytest.raises(TypeError, match="is a RecordBatch, whose items are columns"):
        list(ap.from_items(table.to_batches()).unbatch())
    assert list(ap.from_slices(table.to_pydict())) == table.to_pylist()


@pytest.mark.parametrize("labels", [None, [2, 0, 1], [5, 6, 7], [0, 0, 1], list("abc")])
def test_a_series_is_read_by_position_whatever_its_labels(labels):
    pandas = pytest.importorskip("pandas")
    assert list(ap.from_items(pandas.Series([10, 20, 30], index=labels))) == [10, 20, 30]


def test_pandas_integers_that_floats_would_round_are_refused():
    pandas = pytest.importorskip("pandas")
    assert list(ap.from_items(pandas.Series([5, 6], index=[False, True]))) == [5, 6]
    frame = pandas.DataFrame({"id": pandas.array([2**60 + 1, None], "Int64"), "plain": [-(2**60) - 1, 0], "x": 0.5})
    for structure in dict(frame), frame[["plain", "x"]]:
        with pytest.raises(ValueError, match=r"'(id|plain)' has integers that would be rounded"):
            ap.from_slices(structure)
    assert [row["plain"] for row in ap.from_slices(dict(frame[["plain", "x"]]))] == [-(2**60) - 1, 0]
    assert ap.from_slices(frame["id"].astype(object)).peek(1) == [2**60 + 1]
    assert ap.from_slices(pandas.Series([3, None], dtype="Int64")).peek(1) == [3]


def test_from_items_refuses_what_is_indexed_by_column():
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    frame = pandas.DataFrame(np.arange(4).reshape(2, 2))
    with pytest.raises(TypeError, match=r"a DataFrame are its columns; .* from_slices\(dict\(frame\)\)"):
        ap.from_items(frame)
    with pytest.raises(TypeError, match=r"a Table are its columns; .* from_slices\(table.to_pydict\(\)\)"):
        ap.from_items(pyarrow.table({"a": [1, 2], "b": [3, 4]}))
    assert list(ap.from_slices(dict(frame))) == [{0: 0, 1: 1}, {0: 2, 1: 3}]


class Table:
    """Its elements are their positions. A run that holds one of `bad` raises, or with `drops` comes back short."""

    def __init__(self, length=300, bad=(), drops=False):
        self.length, self.bad, self.drops = length, bad, drops
        self.singles, self.runs = [], []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.singles.append(index)
        return fail_on(*self.bad)(index)

    def __getitems__(self, indices):
        assert type(indices) is list
        self.runs.append(indices)
        return [x for x in indices if x not in self.bad] if self.drops else list(map(fail_on(*self.bad), indices))


SELECTIONS = [
    lambda ds: ds,
    lambda ds: ds.shuffle(seed=0),
    lambda ds: ds.shard(3, 1),
    lambda ds: ds.skip(70).take(90),
    lambda ds: ds.split(3, 1)[0],
    lambda ds: ds.repeat(2).shard(7, 2),
    lambda ds: ds.map(lambda x: asyncio.sleep(0, x), 1, buffer_size=0),
]


@pytest.fixture
def clock(monkeypatch):
    """The time as the runs of `__getitems__` are measured, which moves only when a test moves it."""
    now = [0.0]
    monkeypatch.setattr(getitems, "perf_counter", lambda: now[0])
    return now


@pytest.mark.parametrize("select", SELECTIONS)
async def test_getitems_fetches_just_the_wanted_elements(select, clock):
    table = Table()
    expected = await outcomes(select(ap.range(300)))
    assert await outcomes(select(ap.from_items(table))) == expected
    assert not table.singles
    fetched = [x for run in table.runs for x in run]
    if select is not SELECTIONS[4]:  # It may fetch ahead into a gap.
        assert fetched == expected
    if select not in SELECTIONS[4:6]:  # Those ask for one stretch or one element at a time.
        assert len(table.runs) < 12


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("select", SELECTIONS)
async def test_only_the_elements_that_fail_alone_fail_in_a_run(select, drops):
    async def failures(dataset):
        found = []
        watch = lambda error, x: found.append((error.__notes__, x))  # noqa: E731
        return await select(dataset).ignore_errors(on_error=watch).to_list(), found

    class Single(Table):
        __getitems__ = None

    bad = 0, 2, 100, 101, 299
    assert await failures(ap.from_items(Table(300, bad, drops))) == await failures(ap.from_items(Single(300, bad)))


@pytest.mark.parametrize(
    ("fixed", "each", "least", "most"), [(0, 1e-5, 90, 100), (0.02, 1e-4, 300, 700), (0, 0.02, 2, 2)]
)
async def test_a_run_fills_a_time_slice_or_outweighs_the_fixed_cost(clock, fixed, each, least, most):
    class Costly(Table):
        def __getitems__(self, indices):
            clock[0] += fixed + each * len(indices) + (0.01 if len(self.runs) == 3 else 0)
            return super().__getitems__(indices)

    table = Costly(3000)
    await ap.from_items(table).to_list()
    assert least <= len(table.runs[-2]) <= most


class Shifted(Table):
    def __getitem__(self, index):
        return index + 1


class Columns(Shifted):
    def __getitems__(self, indices):
        return [[x + 1 for x in indices], indices]


class Fields(Shifted):
    def __getitems__(self, indices):
        return ([x + 1 for x in indices],)


class Awaited(Shifted):
    async def __getitems__(self, indices):
        return indices


@pytest.mark.parametrize("cls", [Shifted, Columns, Fields, Awaited])
def test_a_getitems_that_gives_something_else_is_not_believed(cls):
    assert list(ap.from_items(cls(9))) == list(range(1, 10))


def test_wrappers_and_formats_keep_their_values(monkeypatch):
    class Subset:
        def __init__(self, dataset):
            self.dataset = dataset
            self.datasets = {"a": dataset, "b": [0]}

        __getitem__ = __getitems__ = len

    class Formatted(Table):
        def __init__(self, kind):
            self.format = {"type": kind}

    for name in "Subset", "StackDataset":
        monkeypatch.setitem(sys.modules, "torch.utils.data", SimpleNamespace(**{name: Subset}))
        assert [getitems.fetches_runs(Subset(inner)) for inner in (Table(), Shifted())] == [True, False]
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(Dataset=Formatted))
    assert [getitems.fetches_runs(Formatted(kind)) for kind in (None, "numpy", "custom")] == [True, False, False]


async def test_getitems_resumes():
    await assert_resumable(lambda: ap.from_items(Table(20, (7,))).map(abs, 1, buffer_size=0).shuffle(3, seed=0))


def test_a_getitems_that_gives_columns_is_not_trusted_in_a_later_round():
    class Pairs:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return index, index * 10

        def __getitems__(self, indexes):
            return [list(indexes), [index * 10 for index in indexes]]

    assert list(ap.from_items(Pairs()).repeat(2)) == [(index, index * 10) for index in range(6)] * 2
