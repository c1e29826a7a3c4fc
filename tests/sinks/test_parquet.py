"""`write_parquet`: types, schemas and columns."""

import dataclasses
import datetime as dt
import decimal
import enum
import itertools
import pathlib
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

import asyncpipe as ap
from asyncpipe._elements.table import Table
from asyncpipe._sinks.formats import parquet
from tests.sinks.support import lines_in, shown
from tests.support.helpers import Boom, fail_on

D = decimal.Decimal
NOON = dt.datetime(2020, 1, 2, 12)


class Level(enum.IntEnum):
    LOW = 1


@dataclasses.dataclass
class Point:
    x: int


def column(*values):
    return ap.from_items([{"x": value} for value in values])


def values_in(folder):
    return pq.read_table(folder)["x"].to_pylist()


@pytest.mark.parametrize("run_length", [1, None])
@pytest.mark.parametrize(
    "values",
    [
        [None, None, "a"],
        [1, 2, 2.5, 3],
        [[], None, [None], [1], [1.5]],
        [{"a": None, "b": []}, None, {"b": ["x"], "a": 1}],
        [2**64 - 1, 1],
        [-(2**63), 2**63 - 1],
        [np.float32(0.5), 0.1],
        [np.int8(1), 300],
        [D("1.5"), D("1234.567"), D(1)],
        [NOON, pd.Timestamp("2020-01-01 00:00:00.000000001")],
        [NOON.replace(tzinfo=dt.UTC), None],
        [dt.date(1, 1, 1)],
        [dt.time(1, 2, 3, 4)],
        [dt.timedelta(1, 2, 3)],
        [uuid.UUID(int=0), None, uuid.UUID(int=5)],
        [b"\xff", b""],
        [True, None, False],
        [[[1], []], [[2, 3]]],
    ],
    ids=repr,
)
async def test_values_read_back_equal_however_they_come_in_runs(values, run_length, tmp_path):
    await column(*values).with_options(max_run_length=run_length).write_parquet(tmp_path)
    assert values_in(tmp_path) == values
    assert [row["x"] for row in await ap.read_parquet(tmp_path).to_list()] == values


async def test_arrays_keep_their_dtypes_and_records_become_structs(tmp_path):
    import torch

    row = {
        "image": np.ones((2, 3), np.uint8),
        "tensor": torch.arange(2.0),
        "point": Point(1),
        "pair": (1, 2),
        "level": Level.LOW,
        "zero": np.array(1.5, np.float32),
    }
    await ap.from_items([row, row]).write_parquet(tmp_path)
    types = [pa.list_(pa.list_(pa.uint8())), pa.list_(pa.float32()), pa.struct({"x": pa.int64()})]
    assert pq.read_table(tmp_path).schema.types == [*types, pa.list_(pa.int64()), pa.int64(), pa.float32()]
    first, _ = await ap.read_parquet(tmp_path, arrays=True).to_list()
    assert (first["image"].shape, first["tensor"].tolist(), first["point"]) == ((2, 3), [0, 1], {"x": 1})


@pytest.mark.parametrize("run_length", [1, None])
@pytest.mark.parametrize(
    ("good", "bad", "problem"),
    [
        ({"x": 1}, {"x": "1"}, 'field "x" is string, but the schema has int64'),
        ({"x": "a"}, {"x": b"a"}, 'field "x" is binary'),
        ({"x": 1.5}, {"x": True}, 'field "x" is bool'),
        ({"x": 1}, {"x": 1, "y": 2}, 'field "y" is not in the schema'),
        ({"x": 1, "y": 2}, {"x": 1}, 'field "y" is missing'),
        ({"x": {"a": 1}}, {"x": {"a": 1, "b": 2}}, 'field "x.b" is not in the schema'),
        ({"x": [{"a": 1}]}, {"x": [{"a": 1}, {}]}, 'field "x" has dicts with different keys'),
        ({"x": [1]}, {"x": 1}, 'field "x" is int64, but the schema has list'),
        ({"x": [1]}, {"x": [1, "a"]}, 'field "x" mixes number and text'),
        ({"x": 2**60 + 1}, {"x": 0.5}, 'field "x" does not fit int64'),
        ({"x": 0.5}, {"x": 2**60 + 1}, 'field "x" does not fit double'),
        ({"x": 1}, {"x": 2**70}, 'field "x" has a value that Parquet cannot hold'),
        ({"x": NOON.date()}, {"x": NOON}, 'field "x" is timestamp'),
        ({"x": NOON}, {"x": NOON.replace(tzinfo=dt.UTC)}, 'field "x" is timestamp.us, tz=UTC'),
        ({"x": dt.datetime.max}, {"x": pd.Timestamp(1)}, 'field "x" does not fit'),
        ({"x": dt.time(1)}, {"x": dt.time(1, tzinfo=dt.UTC)}, "with a zone"),
        ({"x": None}, {"x": {1, 2}}, 'field "x" is a value of type set'),
        ({"x": None}, {"x": {}}, 'field "x" is an empty dict'),
        ({"x": "a"}, {"x": "\ud800"}, 'field "x" has a value that Parquet cannot hold'),
        ({"x": 1}, {1: 1}, "must be a str"),
        ({"x": 1}, {}, 'field "x" is missing'),
        ({"x": 1}, None, "a row must be a dict"),
    ],
)
async def test_a_schema_that_drifts_names_the_element_and_the_field(good, bad, problem, run_length, tmp_path):
    def job(last):
        return ap.from_items([good] * 40 + [last]).with_options(max_run_length=run_length).write_parquet(tmp_path)

    with pytest.raises(ap.DataError, match=f"element 40 cannot be written: .*{problem}"):
        await job(bad)
    await job(good)
    assert pq.read_table(tmp_path).to_pylist() == [good] * 41


@pytest.mark.parametrize(("first", "later"), [(1, 1.5), (None, 1), ([], [1]), (np.float32(1), 0.1)])
async def test_the_first_file_settles_the_types_and_a_schema_lets_the_job_go_on(first, later, tmp_path):
    rows = column(*[first] * 1000, later)
    with pytest.raises(ap.DataError, match='element 1000 .* field "x" .* pass schema='):
        await rows.write_parquet(tmp_path, max_file_bytes=50)
    await rows.write_parquet(tmp_path, schema=pa.table({"x": [later]}).schema)
    assert [row["x"] for row in await ap.read_parquet(tmp_path).to_list()] == [first] * 1000 + [later]


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}], ids=["list", "dict"])
async def test_a_value_is_refused_if_it_is_nested_too_deeply_to_be_read_back(wrap, tmp_path):
    nested = list(itertools.accumulate(range(2000), lambda inner, _: wrap(inner)))
    cycle = []
    cycle += [wrap(cycle)] * 2
    for value in nested[48], nested[1999], cycle:
        with pytest.raises(ap.DataError, match='field "x" contains itself, or is nested more than 48 deep'):
            await column(value).write_parquet(tmp_path)
    await column(nested[47]).write_parquet(tmp_path)
    assert values_in(tmp_path) == [nested[47]]


async def test_rows_that_become_failures_for_want_of_a_schema_warn_once_and_at_once(tmp_path):
    def row(number):
        counts.append(len(caught))
        return {"x": 1} if number % 2 else {"x": 1, "y": 2}

    rows, counts = ap.range(500).map(row), []
    with pytest.warns(ap.PipelineWarning, match='"y" is missing; .* pass schema=.* go to failures=') as caught:
        summary = await rows.write_parquet(tmp_path / "out", failures=tmp_path / "failed")
    assert (summary.failures, len(caught), counts[-1]) == (250, 1, 1)


async def test_row_groups_that_are_written_widen_too_also_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 500)
    rows = [{"x": n if n < 600 else n + 0.5, "y": None if n < 300 else "a"} for n in range(900)]
    with pytest.raises(Boom):
        await ap.range(900).map(fail_on(450)).map(rows.__getitem__).write_parquet(tmp_path)
    await ap.range(900).map(int).map(rows.__getitem__).write_parquet(tmp_path)
    (path,) = shown(tmp_path)
    assert pq.read_table(path).to_pylist() == rows
    assert pq.read_metadata(path).num_row_groups > 3


async def test_a_schema_may_add_a_field_to_rows_that_are_committed_but_not_drop_one(tmp_path):
    rows = ap.from_items([{"x": 1}, {"x": 2, "y": "a"}])
    with pytest.raises(ap.DataError):
        await rows.write_parquet(tmp_path)
    with pytest.raises(ValueError, match='do not fit schema=: it lacks their field "x"'):
        await rows.write_parquet(tmp_path, schema=pa.schema({"y": pa.string()}))
    await rows.write_parquet(tmp_path, schema=pa.schema({"x": pa.int8(), "y": pa.string()}))
    assert pq.read_table(tmp_path).to_pylist() == [{"x": 1, "y": None}, {"x": 2, "y": "a"}]


async def test_a_declared_schema_is_the_files_own(tmp_path):
    fields = {
        "small": (pa.int8(), 3, 3),
        "rounded": (pa.float32(), 0.1, float(np.float32(0.1))),
        "whole": (pa.float64(), 1, 1.0),
        "money": (pa.decimal128(6, 2), 3, D("3.00")),
        "label": (pa.dictionary(pa.int32(), pa.string()), "a", "a"),
        "text": (pa.large_string(), "a", "a"),
        "pair": (pa.list_(pa.int16(), 2), np.arange(2), [0, 1]),
        "map": (pa.map_(pa.string(), pa.int32()), {"a": 1}, [("a", 1)]),
        "pairs": (pa.map_(pa.int8(), pa.string()), [(1, "a")], [(1, "a")]),
        "inner": (pa.struct({"a": pa.int8(), "b": pa.string()}), {"a": 1}, {"a": 1, "b": None}),
        "tensor": (pa.fixed_shape_tensor(pa.int8(), [2, 1]), np.ones((2, 1), int), [1, 1]),
        "time": (pa.timestamp("ms"), NOON, NOON),
    }
    schema = pa.schema({name: kind for name, (kind, _, _) in fields.items()}, {"by": "me"})
    row = {name: value for name, (_, value, _) in fields.items()}
    await ap.from_items([row, {"pair": [1, 2], "tensor": [[1], [2]]}, row]).write_parquet(tmp_path, schema=schema)
    table = pq.read_table(tmp_path)
    assert (table.schema, table.schema.metadata[b"by"]) == (schema, b"me")
    assert table.to_pylist()[::2] == [{name: expected for name, (_, _, expected) in fields.items()}] * 2
    assert table.to_pylist()[1] == dict.fromkeys(fields) | {"pair": [1, 2], "tensor": [1, 2]}


@pytest.mark.parametrize(
    ("kind", "bad"),
    [
        (pa.int8(), 300),
        (pa.int64(), 1.5),
        (pa.int64(), "1"),
        (pa.string(), 1),
        (pa.float32(), 1e300),
        (pa.timestamp("s"), NOON.replace(microsecond=5)),
        (pa.decimal128(4, 1), D("0.25")),
        (pa.list_(pa.int8(), 2), [1]),
        (pa.struct({"a": pa.int8()}), {"a": 1, "b": 2}),
        (pa.map_(pa.string(), pa.int8()), [1]),
        (pa.fixed_shape_tensor(pa.int8(), [2, 1]), np.ones((1, 2), int)),
        (pa.int8(), None),
        (pa.list_(pa.field("item", pa.int8(), nullable=False)), [1, None]),
        (pa.map_(pa.string(), pa.field("value", pa.int8(), nullable=False)), {"a": None}),
    ],
    ids=str,
)
async def test_a_declared_type_changes_no_value(kind, bad, tmp_path):
    with pytest.raises(ap.DataError, match='element 0 .* field "x.* change schema='):
        await column(bad).write_parquet(tmp_path, schema=pa.schema([pa.field("x", kind, nullable=False)]))


@pytest.mark.parametrize("arrays", [False, True])
async def test_columns_are_written_without_making_rows_and_as_rows_would_be(arrays, tmp_path, monkeypatch):
    count = 50_000
    numbers = np.arange(count)
    columns = {"id": numbers.astype(np.int32), "vector": np.ones((count, 2, 3), np.float32), "even": numbers % 2 == 0}
    source = ap.from_slices(columns | {"text": [str(n) if n % 5 else None for n in range(count)]})
    await source.map(dict).write_parquet(tmp_path / "rows")
    await ap.read_parquet(tmp_path / "rows", arrays=arrays).map(dict).write_parquet(tmp_path / "rows again")
    made = []
    rows = Table.rows
    monkeypatch.setattr(Table, "rows", lambda table, index: made.append(len(index)) or rows(table, index))
    assert (await source.write_parquet(tmp_path / "columns", max_file_bytes=500_000)).files > 2
    await ap.read_parquet(tmp_path / "columns", arrays=arrays).write_parquet(tmp_path / "columns again")
    assert sum(made) < count // 50
    for suffix in "", " again":
        assert pq.read_table(tmp_path / f"columns{suffix}") == pq.read_table(tmp_path / f"rows{suffix}")


@pytest.mark.parametrize(
    ("value", "kind"),
    [({"a": 1, "b": 2}, pa.struct({"a": pa.int64()})), (NOON, pa.date32()), (0.1, pa.string()), (300, pa.int8())],
)
async def test_a_schema_that_is_added_later_cuts_no_committed_row(value, kind, tmp_path):
    def rows(*failing):
        return ap.range(4).map(fail_on(*failing), name="check").map(lambda _: {"x": value})

    with pytest.raises(Boom):
        await rows(3).write_parquet(tmp_path)
    with pytest.raises(ValueError, match='has committed do not fit schema=: field "x'):
        await rows().write_parquet(tmp_path, schema=pa.schema({"x": kind}))
    await rows().write_parquet(tmp_path)
    assert values_in(tmp_path) == [value] * 4


class Account(pydantic.BaseModel):
    name: str
    secret: str = pydantic.Field(exclude=True)

    @pydantic.computed_field
    def length(self) -> int:
        return len(self.name)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize(
    ("make", "stored", "spelt"),
    [
        (lambda: [Account(name="ab", secret="c")], [{"name": "ab", "length": 2}], None),
        (lambda: [pydantic.RootModel[list[int]]([1])], [[1]], None),
        (lambda: [pd.NaT, pd.Timestamp(NOON)], [None, NOON], [None, NOON.isoformat()]),
        (lambda: [1, pd.NA], [1, None], None),
        (lambda: [np.datetime64("2020-01-02"), None], [NOON.date(), None], ["2020-01-02", None]),
        (lambda: [np.matrix([[1, 2]])], [[[1, 2]]], None),
        (lambda: [pathlib.PurePosixPath("a/b")], ["a/b"], None),
    ],
)
async def test_other_libraries_values_mean_the_same_in_parquet_and_json(make, stored, spelt, tmp_path):
    await column(*make()).write_parquet(tmp_path / "table")
    await column(*make()).write_jsonl(tmp_path / "lines")
    assert values_in(tmp_path / "table") == stored
    assert [row["x"] for row in lines_in(tmp_path / "lines")] == (spelt or stored)


@pytest.mark.parametrize(
    ("nest_type", "nest"),
    [
        (lambda kind: kind, str),
        (pa.list_, lambda word: [word]),
        (pa.large_list, lambda word: [word]),
        (lambda kind: pa.list_(kind, 1), lambda word: [word]),
        (lambda kind: pa.struct({"inner": kind}), lambda word: {"inner": word}),
    ],
)
async def test_more_categories_than_the_schemas_indices_can_number_are_read_back(tmp_path, nest_type, nest):
    """A schema that is taken from a pandas frame has the narrowest indices that fit that frame."""
    schema = pa.schema({"word": nest_type(pa.dictionary(pa.int8(), pa.string()))})
    rows = [{"word": nest(f"word {number}")} for number in range(300)]
    await ap.from_items(rows).with_options(max_run_length=50).write_parquet(tmp_path, schema=schema)
    assert pq.read_table(tmp_path).to_pylist() == rows
