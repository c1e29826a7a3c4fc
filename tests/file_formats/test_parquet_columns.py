"""Parquet blocks as columns: the values, `arrays=True`, the sizes of blocks, and categorical columns."""

import datetime
import decimal
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe._elements.columns import ColumnRun
from asyncpipe._formats.parquet import Parquet, reader, times
from tests.support.sample_files import outcomes, state_after, with_error_types

LEAVES = {
    pa.bool_(): [True, False],
    pa.int8(): [-128, 5],
    pa.uint32(): [2**32 - 1, 0],
    pa.uint64(): [1] * 20 + [2**64 - 1],
    pa.float16(): [np.float16(0.1)],
    pa.float32(): [0.1, float("nan"), -0.0],
    pa.string(): ["", "é"],
    pa.large_binary(): [b"\xff", b""],
    pa.dictionary(pa.int8(), pa.string()): ["a", "bb", "ccc"],
    pa.date32(): [datetime.date(2020, 1, 1)],
    pa.decimal128(5, 2): [decimal.Decimal("1.25")],
}


def random_type(rng, depth=0):
    if depth == 3 or rng.random() < 0.4:
        return rng.choice(list(LEAVES))
    inner = random_type(rng, depth + 1)
    pair = pa.struct({"a": inner, "b": random_type(rng, depth + 1)})
    return rng.choice([pa.list_(inner), pa.large_list(inner), pa.list_(inner, 2), pa.map_(pa.string(), inner), pair])


def random_value(rng, kind, nulls, length):
    if pa.types.is_fixed_size_list(kind):
        nulls = 0  # Not every version of pyarrow can store them.
    if rng.random() < nulls:
        return None
    if kind in LEAVES:
        return rng.choice(LEAVES[kind])
    if pa.types.is_struct(kind):
        return {field.name: random_value(rng, field.type, nulls, length) for field in kind}
    count = getattr(kind, "list_size", length or rng.randrange(3))
    if pa.types.is_map(kind):
        return [(str(key), random_value(rng, kind.item_type, nulls, length)) for key in range(count)]
    return [random_value(rng, kind.value_type, nulls, length) for _ in range(count)]


def described(value):
    """A value in a form that compares types, dtypes and NaNs too."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return [(key, described(member)) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    return type(value), repr(value)


def without_numpy(value):
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: without_numpy(member) for key, member in value.items()}
    return type(value)(map(without_numpy, value)) if isinstance(value, list | tuple) else value


@pytest.fixture
def store(tmp_path):
    def store(columns, **options):
        pq.write_table(pa.table(columns), tmp_path / "a.parquet", **options)
        return tmp_path / "a.parquet"

    return store


@pytest.fixture
def blocks(monkeypatch):
    """The records of each block that has been read."""
    seen, original = [], Parquet.blocks

    def watched(*arguments):
        for records, cursor in original(*arguments):
            seen.append(records)
            yield records, cursor

    monkeypatch.setattr(Parquet, "blocks", watched)
    return seen


@pytest.mark.parametrize("seed", range(20))
def test_values_are_those_of_pyarrow_wherever_blocks_end(store, monkeypatch, seed):
    rng = random.Random(seed)
    columns = {}
    for name in "abcd":
        kind = random_type(rng)
        nulls = 0 if "fixed_size" in str(kind) else rng.choice([0, 0.03, 0.3])
        length = rng.choice([0, 2])
        columns[name] = pa.array([random_value(rng, kind, nulls, length) for _ in range(30)], kind)
    path = store(columns)
    expected = pq.ParquetFile(path).read().to_pylist()
    assert described(list(ap.read_parquet(path))) == described(expected)
    as_arrays = list(ap.read_parquet(path, arrays=True))
    assert repr(without_numpy(as_arrays)) == repr(without_numpy(expected))
    monkeypatch.setattr(reader, "_STEP_VALUES", rng.choice([1, 30]))
    assert described(list(ap.read_parquet(path))) == described(expected)
    assert described(list(ap.read_parquet(path, arrays=True))) == described(as_arrays)


TIME_TYPES = [
    pa.date32(),
    *map(pa.duration, ["s", "ms", "us", "ns"]),
    *(pa.timestamp(unit, zone) for unit in ["s", "ms", "us", "ns"] for zone in [None, "UTC", "Europe/Oslo", "-03:30"]),
]


@pytest.mark.parametrize("kind", TIME_TYPES, ids=str)
def test_times_are_converted_at_once_to_the_values_of_pyarrow(kind):
    def counted(counts):
        return pa.array(counts, pa.int32() if kind == pa.date32() else pa.int64()).view(kind)

    def with_zones(values):
        return [(repr(value), getattr(value, "fold", 0), repr(getattr(value, "tzinfo", 0))) for value in values]

    unit = getattr(kind, "unit", "D")
    # The same time of day comes twice in Oslo, as summer time ends.
    repeated = np.array(["2023-10-29T00:30", "2023-10-29T01:30"], "M8[m]").astype(f"M8[{unit}]").astype(int).tolist()
    largest = times._MAX_COUNTS[unit]
    usual = counted([5, None, -1, 0, *repeated, None, largest, -largest]).slice(1)
    assert with_zones(times._times_at_once(usual)) == with_zones(usual.to_pylist())
    for others in (counted([None, None]), counted([0, largest + 1]), counted([0, -largest - 1])):
        assert times._times_at_once(others) is None
        assert with_zones(times.exact_values(others)) == with_zones(others.to_pylist())


@pytest.mark.parametrize("arrays", [False, True])
def test_batches_are_those_of_the_rows(store, arrays):
    columns = {
        "small": pa.array(range(20), pa.int8()),
        "real": pa.array(np.arange(20, dtype=np.float32) / 3),
        "huge": pa.array([1] * 19 + [2**64 - 1], pa.uint64()),
        "flag": [True, False] * 10,
        "pair": pa.array([[at, 1] for at in range(20)], pa.list_(pa.int32())),
        "grid": pa.array([[[at], [1]] for at in range(20)], pa.list_(pa.list_(pa.int16()))),
        "text": list(map(str, range(20))),
    }
    dataset = ap.read_parquet(store(columns, row_group_size=7), arrays=arrays)
    batches = list(dataset.batch(5))
    assert described(batches) == described(list(ap.from_items(list(dataset)).batch(5)))
    dtypes = [column.dtype.name for column in list(batches[0].values())[:-1]]
    narrow = ["int8", "float32", "uint64", "bool", "int32", "int16"]
    assert dtypes == (narrow if arrays else ["int64", "float64", "int64", "bool", "int64", "int64"])


def ints(*values):
    return np.array(values, np.int32)


INTS = pa.list_(pa.int32())
ARRAY_VALUES = {
    "number": (pa.float16(), [np.float16(1.5), None], [np.float16(1.5), None]),
    "bool": (pa.bool_(), [True, None], [np.True_, None]),
    "list": (INTS, [[1, 2], [], None, [3, None]], [ints(1, 2), ints(), None, [np.int32(3), None]]),
    "lists": (
        pa.list_(INTS),
        [[[1], [2]], [[1], [2, 3]], [[1], None], []],
        [ints([1], [2]), [ints(1), ints(2, 3)], [ints(1), None], ints().reshape(0, 0)],
    ),
    "struct": (
        pa.struct({"n": pa.int32(), "all": INTS, "s": pa.string()}),
        [{"n": 1, "all": [2], "s": "x"}, None],
        [{"n": np.int32(1), "all": ints(2), "s": "x"}, None],
    ),
    "map": (pa.map_(pa.int32(), INTS), [[(1, [2])], []], [[(np.int32(1), ints(2))], []]),
    "text": (pa.list_(pa.string()), [["a"], []], [["a"], []]),
}


@pytest.mark.parametrize("row_group_size", [1, 9])
@pytest.mark.parametrize("kind", ARRAY_VALUES)
def test_the_values_under_arrays(store, kind, row_group_size):
    arrow_type, stored, expected = ARRAY_VALUES[kind]
    path = store({"x": pa.array(stored, arrow_type)}, row_group_size=row_group_size)
    assert described([row["x"] for row in ap.read_parquet(path, arrays=True)]) == described(expected)


@pytest.mark.parametrize("row_group_size", [1, 9])
def test_a_tensor_has_its_shape(store, row_group_size):
    storage = pa.array([range(6), [None] * 6], pa.list_(pa.int32(), 6))
    tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int32(), [2, 3], permutation=[1, 0]), storage)
    path = store({"x": tensors}, row_group_size=row_group_size)
    found = [row["x"] for row in ap.read_parquet(path, arrays=True)]
    assert described(found) == described([ints([0, 3], [1, 4], [2, 5]), [None] * 6])
    assert list(ap.read_parquet(path)) == pq.read_table(path).to_pylist()


@pytest.mark.parametrize("lists", [[[1, 2], [3, 4]], [[1, 2], [3]]], ids=["regular", "ragged"])
def test_an_array_is_writable_and_holds_nothing_else(store, lists):
    for row in ap.read_parquet(store({"x": lists}), arrays=True):
        assert row["x"].flags.writeable
        assert row["x"].base is None


def test_partition_columns_and_int96_times_under_arrays(tmp_path):
    far = datetime.datetime(9999, 1, 1)
    table = pa.table({"deep": [{"all": [1], "at": far}] * 2, "year": [2023, None], "city": ["a", "a"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "city"], use_deprecated_int96_timestamps=True)
    deep = {"all": np.array([1]), "at": far}
    expected = [{"deep": deep, "year": year, "city": "a"} for year in (np.int64(2023), None)]
    assert described(list(ap.read_parquet(tmp_path, arrays=True))) == described(expected)


def test_arrays_is_part_of_a_state_and_of_a_cache(store, tmp_path):
    path = store({"x": [1, 2]})
    with pytest.raises(ap.CheckpointError, match="arrays"):
        outcomes(ap.read_parquet(path, arrays=True), state_after(ap.read_parquet(path), 1))
    assert [type(row["x"]) for row in ap.read_parquet(path).cache(tmp_path / "cache")] == [int] * 2
    with pytest.warns(ap.PipelineWarning):
        rows = list(ap.read_parquet(path, arrays=True).cache(tmp_path / "cache"))
    assert [type(row["x"]) for row in rows] == [np.int64] * 2
    with pytest.raises(TypeError, match="arrays"):
        ap.read_parquet(path, arrays="yes")


def test_two_names_for_one_column_share_nothing(store):
    first, _ = ap.read_parquet(store({"x": [[1], []]}), columns=["x", "X"])
    assert first == {"x": [1], "X": [1]}
    assert first["x"] is not first["X"]


def test_blocks_of_numbers_are_large_and_those_of_objects_small(store, blocks):
    count = 60_000
    numbers = np.arange(count)
    pairs = pa.FixedSizeListArray.from_arrays(np.arange(2 * count), 2)
    path = store({"n": numbers, "pair": pairs, "null": pa.array(numbers, mask=numbers == 7), "s": numbers.astype(str)})
    for columns, lengths in ((["n", "pair"], [count]), (["n", "null"], range(40_000)), (["n", "s"], range(8193))):
        blocks.clear()
        (batch,) = ap.read_parquet(path, columns=columns).skip(8).batch(count)
        assert (batch["n"] == numbers[8:]).all()
        assert all(type(block) is ColumnRun and len(block) in lengths for block in blocks)
        assert len(blocks) < 10


@pytest.mark.parametrize("block_bytes", [1 << 14, 1 << 18, 1 << 22])
def test_the_row_at_which_damage_ends_a_file_does_not_depend_on_the_size_of_blocks(store, monkeypatch, block_bytes):
    options = {"use_dictionary": False, "compression": "none", "data_page_size": 4000, "write_page_checksum": True}
    path = store({"n": np.arange(50_000)}, **options)
    path.write_bytes(path.read_bytes().replace(np.arange(43_000, 43_002).tobytes(), bytes(16)))
    monkeypatch.setattr(Parquet, "block_bytes", block_bytes)
    found = outcomes(ap.read_parquet(path).batch(8192).map(lambda batch: batch["n"].tolist()))
    assert with_error_types(found) == [*np.arange(5 * 8192).reshape(5, -1).tolist(), ap.DataError]


def test_invalid_text_fails_only_its_row(store):
    text = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    first, error, last = outcomes(ap.read_parquet(store({"s": text})))
    assert (first, last) == ({"s": "a"}, {"s": "c"})
    assert "row 1: a value has no Python form ('utf-8' codec" in str(error)


PLACES_FOR_A_CATEGORY = {
    "alone": lambda array: array,
    "list": lambda array: pa.ListArray.from_arrays(np.arange(len(array) + 1, dtype=np.int32), array),
    "struct": lambda array: pa.StructArray.from_arrays([array], ["user"]),
}


@pytest.mark.parametrize("place", PLACES_FOR_A_CATEGORY)
def test_a_large_dictionary_is_no_part_of_a_row(store, blocks, place):
    users = [f"{number:0300}" for number in range(5000)]
    users[77] = "x" * 60_000
    column = PLACES_FOR_A_CATEGORY[place](pa.array(users).dictionary_encode())
    expected = [{"x": value} for value in column.to_pylist()]
    path = store({"x": column})
    assert list(ap.read_parquet(path)) == expected
    assert len(blocks) < 6
    expected[77] = ap.DataError
    assert with_error_types(outcomes(ap.read_parquet(path, max_record_bytes=50_000))) == expected
    assert len(blocks) < 12


@pytest.mark.parametrize("arrays", [False, True])
def test_reading_text_and_numbers_does_not_import_pandas(tmp_path, arrays):
    words = pa.array(["a", None, "é"])
    table = pa.table(
        {"text": words, "kind": words.dictionary_encode(), "ids": [[1], None, [2, 3]], "x": [1.5, None, 2]}
    )
    pq.write_table(table, tmp_path / "rows.parquet")
    code = f"""if True:
        import sys, asyncpipe
        print(len(list(asyncpipe.read_parquet(sys.argv[1], arrays={arrays}))), "pandas" in sys.modules)
    """
    command = [sys.executable, "-c", code, tmp_path / "rows.parquet"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "3 False\n"
