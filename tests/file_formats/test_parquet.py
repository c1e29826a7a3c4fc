"""Parquet: single files, tables that are folders with partition columns, and times."""

import datetime
import pickle
import subprocess
import sys

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from tests.support.sample_files import outcomes, parquet, state_after, with_error_types


def test_parquet_values_and_columns(write):
    rows = [{"Id": at, "when": datetime.date(2020, 1, at + 1), "deep": {"xs": [at, None]}} for at in range(9)]
    path = write(parquet(rows, row_group_size=4))
    assert list(ap.read_parquet(path)) == rows
    chosen = list(ap.read_parquet(path, columns=["deep", "id"]))
    assert [list(row.items()) for row in chosen] == [[("deep", row["deep"]), ("id", row["Id"])] for row in rows]
    with pytest.raises(ap.DataError, match="columns names 'what'.*'Id', 'when', 'deep'"):
        list(ap.read_parquet(path, columns=["what"]))


def test_parquet_without_rows(tmp_path):
    pq.write_table(pa.table({"a": pa.array([], "int8")}), tmp_path / "a")
    assert list(ap.read_parquet(tmp_path / "a")) == []


def test_a_long_repeated_parquet_value_is_not_unpacked_for_all_rows_at_once(tmp_path):
    column = pa.DictionaryArray.from_arrays([0] * 2000, ["x" * 100_000])
    pq.write_table(pa.table({"text": column}), tmp_path / "a", store_schema=False)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in ap.read_parquet(tmp_path / "a")]
    assert len(held) == 2000
    assert max(held) < 20 << 20


def test_a_bad_parquet_row_is_one_error(write, tmp_path):
    path = write(parquet([{"s": "a"}, {"s": "b" * 500}, {"s": "c"}]))
    assert with_error_types(outcomes(ap.read_parquet(path, max_record_bytes=100))) == [
        {"s": "a"},
        ap.DataError,
        {"s": "c"},
    ]
    days = pa.array([0, 2**30], "int32").cast(pa.date32())
    pq.write_table(pa.table({"day": days}), tmp_path / "far")
    assert with_error_types(outcomes(ap.read_parquet(tmp_path / "far"))) == [
        {"day": datetime.date(1970, 1, 1)},
        ap.DataError,
    ]


ROWS = [
    {"x": 0, "year": 2023, "city": "a b/c=d%", "zip": "01234"},
    {"x": 1, "year": 2023, "city": "é", "zip": "7"},
    {"x": 2, "year": 2023, "city": "é", "zip": "7"},
    {"x": 3, "year": -4, "city": None, "zip": "7"},
    {"x": 4, "year": None, "city": "_x", "zip": "7"},
]


def ordered(rows):
    return sorted(rows, key=lambda row: row["x"])


@pytest.fixture
def table(tmp_path, write):
    pq.write_to_dataset(pa.Table.from_pylist(ROWS), tmp_path / "t [1].parquet", partition_cols=["year", "city", "zip"])
    for name in ("_SUCCESS", "year=2023/.part.crc", "_temporary/0/part.parquet", ".staging/part.parquet"):
        write(parquet([{"x": 99}]), f"t [1].parquet/{name}")
    return tmp_path / "t [1].parquet"


@pytest.mark.parametrize("spelling", ["path", "slash", "file URL", "memory", "http"])
def test_a_folder_is_its_table(table, spelling, request):
    path = {"path": table, "slash": f"{table}/", "file URL": table.as_uri()}.get(spelling)
    stored = {file.relative_to(table).as_posix(): file.read_bytes() for file in table.rglob("*") if file.is_file()}
    if spelling == "memory":
        memory = fsspec.filesystem("memory")
        path = "memory://tables/t [1]"
        memory.pipe({f"/tables/t [1]/{name}": data for name, data in stored.items()})
        request.addfinalizer(lambda: memory.rm("/tables", recursive=True))
    elif spelling == "http":
        server = request.getfixturevalue("server")
        server.files.update({f"t/{name}": data for name, data in stored.items()})
        path = f"{server.url}/t/"
    dataset = ap.read_parquet(path)
    rows = list(dataset)
    assert [list(row.items()) for row in ordered(rows)] == [list(row.items()) for row in ROWS]
    for count in range(len(ROWS) + 1):
        assert outcomes(dataset, state_after(dataset, count)) == rows[count:]


def test_columns_may_be_partition_columns(table):
    assert ordered(ap.read_parquet(table, columns=["YEAR", "x"]))[3] == {"YEAR": -4, "x": 3}
    assert sorted(row["zip"] for row in ap.read_parquet(table, columns=["zip"])) == ["01234", "7", "7", "7", "7"]
    with pytest.raises(ap.DataError, match="'yaer' .did you mean 'year'"):
        list(ap.read_parquet(table, columns=["yaer"]))


def test_patterns_and_files_get_no_columns_and_a_subfolder_only_its_own(table):
    (file,) = table.glob("year=-4/*/*/*")
    assert list(ap.read_parquet(file)) == list(ap.read_parquet(table / "year=-4/**/*.parquet")) == [{"x": 3}]
    assert list(ap.read_parquet(table / "year=-4")) == [{"x": 3, "city": None, "zip": 7}]


def test_a_column_in_the_file_wins_and_other_files_are_errors(write, tmp_path):
    write(parquet([{"day": "Monday"}]), "t/day=1/a")
    write("notes", "t/notes.txt")
    assert with_error_types(outcomes(ap.read_parquet(tmp_path / "t"))) == [{"day": "Monday"}, ap.DataError]
    write("", "empty/_SUCCESS")
    assert with_error_types(outcomes(ap.read_parquet(tmp_path / "empty"))) == [IsADirectoryError]


def test_a_cache_notices_a_new_partition(table, write, tmp_path):
    dataset = ap.read_parquet(table).cache(tmp_path / "cache")
    assert len(list(dataset)) == 5
    write(parquet([{"x": 5}]), "t [1].parquet/year=1/city=a/zip=1/a")
    with pytest.warns(ap.PipelineWarning, match="year=1.* is new"):
        assert len(list(dataset)) == 6


EXTREME_TIMES = [
    datetime.datetime(9999, 12, 31, 23, 59, 59, 999999),
    None,
    datetime.datetime(1, 1, 2),
    datetime.datetime(2020, 1, 1),
]


@pytest.mark.parametrize("schema", [False, True])
@pytest.mark.parametrize("columns", [None, ["deep", "T"]])
def test_int96_dates_do_not_wrap_around(write, schema, columns):
    times = EXTREME_TIMES * 9
    rows = [{"t": time, "deep": {"all": [time, times[3]]}} for time in times]
    path = write(parquet(rows, use_deprecated_int96_timestamps=True, store_schema=schema, row_group_size=25))
    dataset = ap.read_parquet(path, columns=columns).map(lambda row: {key.lower(): row[key] for key in row})
    assert list(dataset) == rows
    assert outcomes(dataset, state_after(dataset, 30)) == rows[30:]


NANOSECONDS = 1_700_000_000_123_456_789
READ_WITHOUT_PANDAS = """
import pickle, sys
class NoPandas:
    def find_spec(self, name, path, target=None):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
import asyncpipe as ap
pickle.dump(list(ap.read_parquet(sys.argv[1])), sys.stdout.buffer)
"""


@pytest.fixture(params=[False, True], ids=["int64", "int96"])
def file_with_nanoseconds(request, tmp_path):
    ns = pa.timestamp("ns")
    columns = {
        "at": pa.array([NANOSECONDS, 2000, None], ns),
        "took": pa.array([1, 1000, None], pa.duration("ns")),
        "clock": pa.array([1, 1000, None], pa.time64("ns")),
        "deep": pa.array(
            [{"a": [NANOSECONDS], "m": [("k", 5)]}, {}, None],
            pa.struct({"a": pa.list_(ns), "m": pa.map_(pa.string(), ns)}),
        ),
    }
    pq.write_table(pa.table(columns), tmp_path / "a", use_deprecated_int96_timestamps=request.param)
    return tmp_path / "a"


def test_nanoseconds_have_the_types_of_pandas_if_it_is_installed(file_with_nanoseconds):
    fine, _, _ = ap.read_parquet(file_with_nanoseconds)
    instant = pd.Timestamp(NANOSECONDS)
    assert (type(fine["at"]), type(fine["took"])) == (pd.Timestamp, pd.Timedelta)
    assert (fine["at"], fine["took"]) == (instant, pd.Timedelta(1))
    assert fine["deep"] == {"a": [instant], "m": [("k", pd.Timestamp(5))]}
    assert fine["clock"] == np.timedelta64(1, "ns")


def test_nanoseconds_need_no_pandas_and_are_not_rounded(file_with_nanoseconds):
    command = [sys.executable, "-c", READ_WITHOUT_PANDAS, file_with_nanoseconds]
    fine, whole, empty = pickle.loads(subprocess.check_output(command))
    instant = np.datetime64(NANOSECONDS, "ns")
    one = np.timedelta64(1, "ns")
    assert fine == {
        "at": instant,
        "took": one,
        "clock": one,
        "deep": {"a": [instant], "m": [("k", np.datetime64(5, "ns"))]},
    }
    assert list(whole.values())[:3] == [
        datetime.datetime(1970, 1, 1, microsecond=2),
        datetime.timedelta(microseconds=1),
        datetime.time(microsecond=1),
    ]
    assert empty == dict.fromkeys(fine)


CLOCK = pa.time64("ns")
PLACES_FOR_A_TIME = {
    "alone": (lambda: CLOCK, lambda time: time),
    "list": (lambda: pa.list_(CLOCK), lambda time: [time, None]),
    "large list": (lambda: pa.large_list(CLOCK), lambda time: [time]),
    "fixed list": (lambda: pa.list_(CLOCK, 2), lambda time: [time, time]),
    "list view": (lambda: pa.list_view(CLOCK), lambda time: [time]),
    "large list view": (lambda: pa.large_list_view(CLOCK), lambda time: [time]),
    "map": (lambda: pa.map_(CLOCK, CLOCK), lambda time: [(time, time)]),
    "struct": (lambda: pa.struct({"all": pa.list_(CLOCK), "s": pa.string()}), lambda time: {"all": [time], "s": "x"}),
    "beside nulls": (
        lambda: pa.list_(pa.struct({"t": CLOCK, "none": pa.list_(pa.null())})),
        lambda time: [{"t": time, "none": [None] * 3}] * 2,
    ),
    "extension": (lambda: pa.opaque(CLOCK, "clock", "test"), lambda time: time),
}


@pytest.mark.parametrize("columns", [None, ["T"]])
@pytest.mark.parametrize("place", PLACES_FOR_A_TIME)
def test_a_time_of_day_keeps_its_nanoseconds_though_pandas_has_no_type_for_it(tmp_path, place, columns):
    if place in ("list view", "large list view", "extension"):
        pytest.importorskip("pyarrow", minversion="27")
    make_type, holding = PLACES_FOR_A_TIME[place]
    counts = range(0, 20_000, 500)
    pq.write_table(pa.table({"t": pa.array(map(holding, counts), make_type())}), tmp_path / "a", row_group_size=25)
    times = [np.timedelta64(ns, "ns") if ns % 1000 else datetime.time(microsecond=ns // 1000) for ns in counts]
    expected = list(map(holding, times))
    dataset = ap.read_parquet(tmp_path / "a", columns=columns).map(lambda row: next(iter(row.values())))
    assert list(dataset) == expected
    assert outcomes(dataset, state_after(dataset, 29)) == expected[29:]


def test_an_extension_type_with_a_class_for_its_values_converts_its_times_itself(tmp_path):
    class Tick(pa.ExtensionScalar):
        def as_py(self, **options):
            return f"tick {self.value.value}"

    class TickType(pa.ExtensionType):
        def __init__(self):
            super().__init__(CLOCK, "test.tick")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            return cls()

        def __arrow_ext_scalar_class__(self):
            return Tick

    clock = pa.array([1], CLOCK)
    pa.register_extension_type(TickType())
    try:
        pq.write_table(pa.table({"own": TickType().wrap_array(clock), "plain": clock}), tmp_path / "a")
        assert list(ap.read_parquet(tmp_path / "a")) == [{"own": "tick 1", "plain": np.timedelta64(1, "ns")}]
    finally:
        pa.unregister_extension_type("test.tick")
