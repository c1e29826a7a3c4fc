"""Random pipelines give the same elements, dtypes, errors and states whether their runs are rows or columns."""

import os
import random
import warnings
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe._elements.collate import collate
from asyncpipe._elements.columns import ColumnRun
from asyncpipe._elements.structure import Rows
from asyncpipe._elements.table import Table
from asyncpipe._ops import row_pool
from tests.support import rewrites
from tests.support.helpers import Boom, described, state_after

SEEDS = range(int(os.environ.get("COLUMN_SEEDS", "120")))


def columns(rnd, count):
    """Most tables have the same layout, so that runs of several can be joined."""
    ids = np.arange(count) + rnd.randrange(10_000)
    table = {
        "id": ids.astype(rnd.choice([np.int32] * 5 + [np.int64])),
        "x": (ids / 7).astype(np.float32),
        "tokens": np.stack([ids, -ids, ids % 3], axis=1).astype(np.int16),
        "name": [f"row {id}" for id in ids],
    }
    if rnd.random() < 0.08:
        del table["name"]
    return table


def parquet(rnd, path, count):
    table = {name: list(column) if name == "tokens" else column for name, column in columns(rnd, count).items()}
    if count and rnd.random() < 0.15:
        table["x"] = pa.array(table["x"], mask=np.arange(count) == rnd.randrange(count))
    if count and rnd.random() < 0.15:
        table["tokens"][rnd.randrange(count)] = np.zeros(1, np.int16)
    if count and "name" in table and rnd.random() < 0.15:
        table["name"][rnd.randrange(count)] = "too long" * 1000
    pq.write_table(pa.table(table), path, row_group_size=rnd.choice([7, 40, 1000]))
    arrays = rnd.random() < 0.3
    return lambda: ap.read_parquet(path, arrays=arrays, max_record_bytes=4000)


def csv(rnd, path, count):
    lines = [f"{id},{id / 4},n{id}" for id in range(count)]
    if count and rnd.random() < 0.2:
        lines[rnd.randrange(count)] = rnd.choice(["1,bad,n", "1,,n"])
    path.write_text("\n".join(["id,x,name", *lines]))
    return lambda: ap.read_csv(path, types={"id": int, "x": float})


def slices(rnd, path, count):
    table = columns(rnd, count)
    return lambda: ap.from_slices(table)


def unbatched(rnd, path, count):
    batches = [columns(rnd, rnd.randint(1, 30)) for _ in range(count // 15)]
    failing = rnd.choice([None, None, 1])

    def batch_at(index):
        if index == failing:
            raise Boom(index)
        return batches[index]

    return lambda: ap.range(len(batches)).map(batch_at).unbatch()


def missing(rnd, path, count):
    return lambda: ap.read_parquet(path)


def draw_source(rnd, folder):
    """A function that builds the dataset anew."""
    kinds = [rnd.choice([parquet, parquet, csv, slices, unbatched])] * 12 + [missing, slices, parquet]
    parts = [
        rnd.choice(kinds)(rnd, folder / str(index), rnd.choice([0, 1, 9, 60, 60, 150]))
        for index in range(rnd.choice([1, 1, 2, 4]))
    ]
    if len(parts) == 1:
        return parts[0]
    if rnd.random() < 0.3:
        return lambda: parts[0]().concatenate(*(part() for part in parts[1:]))
    cycle, block, calls = rnd.randint(1, 4), rnd.choice([1, 1, 2, 11]), rnd.choice([None, ap.AUTOTUNE])
    return lambda: ap.range(len(parts)).interleave(lambda i: parts[i](), cycle, block, calls)


def draw_step(rnd):
    size, small = rnd.choice([2, 5, 30, 200]), rnd.randint(1, 4)
    index, remainder = rnd.randrange(small), rnd.choice(["keep", "drop", "pad"])
    return rnd.choice(
        [
            lambda ds: ds.shuffle(size, seed=1),
            lambda ds: ds.shuffle(size, seed=2),
            lambda ds: ds.shuffle(seed=3),
            lambda ds: ds.shard(small, index, remainder=remainder),
            lambda ds: ds.take(size * 3),
            lambda ds: ds.skip(size // 2),
            lambda ds: ds.repeat(2),
            lambda ds: ds.prefetch(size),
            lambda ds: ds.prefetch(),
            lambda ds: ds.cache().repeat(2),
        ]
    )


def draw_pipeline(seed, folder):
    rnd = random.Random(seed)
    source = draw_source(rnd, folder)
    steps = [lambda ds: ds.split(3, 1)[0]] * (rnd.random() < 0.15) + [draw_step(rnd) for _ in range(rnd.randint(0, 3))]
    size, drop = rnd.choice([1, 3, 8, 50]), rnd.random() < 0.3
    batch = [lambda ds: ds.batch(size, drop_remainder=drop)]
    steps += rnd.choice(
        [batch] * 5 + [[], [*batch, lambda ds: ds.shard(2, 1)], [lambda ds: ds.batch(size, timeout=99)]]
    )

    def build(**options):
        dataset = source()
        for step in steps:
            dataset = step(dataset)
        return dataset.with_options(**options)

    return rnd, build


async def run(dataset, save_at=None, **how):
    """The outcomes, and the position and the state at the first element from `save_at` on."""
    outcomes, saved = [], None
    async with dataset.open(**(how or {"epoch": 0})) as iterator:
        while True:
            try:
                element = await anext(iterator)
            except StopAsyncIteration:
                return outcomes, saved
            except (Boom, ValueError, OSError, ap.DataError) as error:
                outcomes.append((type(error), str(error), error.__notes__))
                continue
            outcomes.append(described(element))
            spoil(element)
            if save_at is not None and saved is None and len(outcomes) >= save_at:
                saved = len(outcomes), iterator.save()


def spoil(element):
    """Edit what the consumer owns, which must show nowhere else. A row of `from_slices` is a view of the source."""
    if isinstance(element.get("id"), np.ndarray):
        for column in element.values():
            column[:] = column[::-1]


@pytest.mark.parametrize("seed", SEEDS)
async def test_rows_and_columns_agree(seed, tmp_path):
    warnings.filterwarnings("ignore", ".*(was cut short|repeated the order)")
    rnd, build = draw_pipeline(seed, tmp_path)
    with rewrites.applied("never"):
        whole, _ = await run(build())
    save_at = rnd.randint(0, len(whole))
    for saving, restoring in rewrites.MODES, rewrites.MODES[::-1], ("always", "always"):
        with rewrites.applied(saving):
            found, saved = await run(build(max_run_length=rnd.choice([1, 5, 8192, 8192])), save_at)
        assert found == whole, saving
        if saved is not None:
            position, state = saved
            with rewrites.applied(restoring):
                rest, _ = await run(build(), state=state)
            assert rest == whole[position:], (saving, restoring, position)


@pytest.fixture
def numbers(tmp_path):
    ids = np.arange(20_000)
    pq.write_table(pa.table({"id": ids, "x": ids / 2, "name": ids.astype(str)}), tmp_path / "a", row_group_size=5000)
    return tmp_path / "a"


@pytest.fixture
def rows_made(monkeypatch):
    made, rows, at = [], Table.rows, Rows.at
    monkeypatch.setattr(Rows, "at", lambda self, positions: made.extend(positions) or at(self, positions))
    monkeypatch.setattr(Table, "rows", lambda self, index: made.extend(index) or rows(self, index))
    return made


STAGES = {
    "shuffle": lambda ds: ds.shuffle(3000, seed=0),
    "shard": lambda ds: ds.shard(3, 1),
    "split": lambda ds: ds.split(1, 1)[0],
    "take and skip": lambda ds: ds.skip(7).take(15_000),
    "repeat": lambda ds: ds.repeat(2).shuffle(100, seed=0),
    "concatenate": lambda ds: ds.concatenate(ds),
    "interleave": lambda ds: ap.range(3).interleave(lambda _: ds, 2),
    "parallel interleave": lambda ds: ap.range(3).interleave(lambda _: ds, 2, 3, ap.AUTOTUNE).shuffle(500, seed=0),
    "prefetch": lambda ds: ds.prefetch().assert_cardinality(20_000),
    "unbatch": lambda ds: ds.batch(1000).unbatch().shuffle(2000, seed=0),
    "whole shuffle": lambda ds: ds.shuffle(seed=0),
    "flat_map": lambda ds: ap.range(2).flat_map(lambda _: ds),
    "throttle and progress": lambda ds: ds.throttle(1e12, burst=10**6).progress(),
}


@pytest.mark.parametrize("name", STAGES)
async def test_no_row_is_made_on_the_way_to_a_batch(name, numbers, rows_made):
    dataset = STAGES[name](ap.read_parquet(numbers))
    batches = await dataset.batch(100).to_list()
    assert not rows_made
    ids = np.concatenate([batch["id"] for batch in batches])
    assert ids.tolist() == [row["id"] for row in await dataset.to_list()]
    assert rows_made


SOURCES = {
    "block_shuffle": lambda path: ap.read_parquet(path, index=path.parent / "index").block_shuffle(seed=0),
    "a rank's blocks": lambda path: SOURCES["block_shuffle"](path).shard(2, 1),
    "from_slices": lambda path: ap.from_slices({"id": np.arange(20_000)}).shuffle(seed=0),
    "typed CSV": lambda path: ap.read_csv(as_csv(path), types={"id": int}).shuffle(500, seed=0),
}


def as_csv(path):
    pyarrow.csv.write_csv(pq.read_table(path), path.with_suffix(".csv"))
    return path.with_suffix(".csv")


@pytest.mark.parametrize("name", SOURCES)
async def test_every_source_of_columns_gives_them_to_a_batch(name, numbers, monkeypatch):
    dataset = SOURCES[name](numbers)
    stacked, stack = [], Table.stack
    monkeypatch.setattr(Table, "stack", lambda self, index: stacked.extend(index) or stack(self, index))
    batches = await dataset.batch(100).to_list()
    rows = await dataset.to_list()
    assert described(batches) == described([collate(rows[at : at + 100]) for at in range(0, len(rows), 100)])
    assert len(stacked) == len(rows) >= 10_000


async def test_rebatch_makes_no_rows(numbers, rows_made):
    batches = await ap.read_parquet(numbers, columns=["id", "x"]).batch(1000).rebatch(300).to_list()
    assert not rows_made
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(20_000))


async def test_a_cache_in_memory_keeps_columns(numbers, rows_made):
    dataset = ap.read_parquet(numbers).cache().batch(100)
    first = described(await dataset.to_list())
    numbers.unlink()
    assert described(await dataset.to_list()) == first
    assert len(rows_made) <= 200  # The first runs are too short, and share a batch with the next.


@pytest.mark.parametrize("kind", [pa.timestamp("us", "UTC"), pa.timestamp("ns"), pa.duration("ms"), pa.decimal128(19)])
async def test_a_cache_in_memory_copies_no_times_or_decimals(kind, tmp_path, rows_made, monkeypatch):
    pq.write_table(pa.table({"value": pa.array(range(2000)).cast(kind)}), tmp_path / "a")
    rows = ap.read_parquet(tmp_path / "a")
    monkeypatch.setattr("asyncpipe._ops.cache.elements._deepcopy", None)
    for dataset in rows.cache().batch(100), rows.batch(100).cache():
        assert await dataset.to_list() == await dataset.to_list() == await rows.batch(100).to_list()
    assert len(rows_made) <= 200


async def test_rows_that_are_dropped_are_not_made(numbers, rows_made):
    rows = await ap.read_parquet(numbers).skip(10_000).shard(10, 3).to_list()
    assert [row["id"] for row in rows] == list(range(10_003, 20_000, 10))
    assert len(rows_made) == len(rows)


@pytest.mark.parametrize("saved_after", [1, 17, 40])
async def test_a_state_is_the_same_by_rows_and_by_columns(saved_after, numbers):
    dataset = ap.read_parquet(numbers).shard(2, 0).shuffle(50, seed=0).batch(8).take(41).with_options(max_run_length=1)
    _, start = await state_after(dataset, 0)  # Each new pass would draw a seed of its own.
    states = []
    for mode in rewrites.MODES:
        with rewrites.applied(mode):
            states.append((await run(dataset, saved_after, state=start))[1])
    assert states[0] == states[1]


@pytest.mark.parametrize("stage", [lambda ds: ds.shuffle(500, seed=0), lambda ds: ds.shard(100, 0).prefetch(500)])
async def test_the_rows_that_are_held_do_not_keep_their_blocks(stage, tmp_path):
    tokens = pa.FixedSizeListArray.from_arrays(np.zeros(1000 * 20_000, np.int32), 1000)
    pq.write_table(pa.table({"tokens": tokens}), tmp_path / "a", row_group_size=100)
    del tokens
    before, most = pa.total_allocated_bytes(), 0
    async for _ in stage(ap.read_parquet(tmp_path / "a", arrays=True)).batch(100):
        most = max(most, pa.total_allocated_bytes() - before)
    assert most < 5_000_000


async def test_a_long_batch_of_short_runs_is_joined_once(monkeypatch):
    joined, concatenate = [], ColumnRun.concatenate
    monkeypatch.setattr(
        ColumnRun, "concatenate", staticmethod(lambda runs: joined.append(sum(map(len, runs))) or concatenate(runs))
    )
    (batch,) = await ap.range(150).map(lambda i: np.arange(64) + 64 * i).unbatch().batch(9600).take(1).to_list()
    assert batch.tolist() == list(range(9600))
    assert 0 < sum(joined) <= 2 * 9600


async def test_a_shard_keeps_no_rows_that_it_has_dropped():
    alive, most, count = weakref.WeakSet(), 0, 100

    def make(_):
        nonlocal most
        most = max(most, len(alive))
        errors = [Boom() for _ in range(count)]
        alive.update(errors)
        return {"error": errors}

    (batch,) = await ap.range(20).map(make).take(20).unbatch().shard(count, 0).batch(20).take(1).to_list()
    assert len(batch["error"]) == 20
    assert most <= 3 * count


async def test_unbatch_takes_the_values_before_a_buffer_is_filled_again():
    buffer = np.empty(64, np.int64)

    def fill(index):
        buffer[:] = np.arange(64) + 64 * index
        return buffer

    batches = await ap.range(8).map(fill).unbatch().batch(100).take(6).to_list()
    assert np.concatenate(batches).tolist() == list(range(512))


async def test_a_shuffle_that_outgrows_its_store_keeps_its_order(numbers, monkeypatch):
    monkeypatch.setattr(row_pool, "_MAX_FIRST_BYTES", 1000)
    monkeypatch.setattr(row_pool, "MAX_RUN_LENGTH", 1)
    shuffled = ap.read_parquet(numbers).shuffle(15_000, seed=0, reshuffle_each_iteration=False)
    batches = await shuffled.batch(100).to_list()
    rows = await shuffled.to_list()
    for key in rows[0]:
        assert [value for batch in batches for value in batch[key]] == [row[key] for row in rows]
