"""`block_shuffle` on many ranks: the same global batches, each byte fetched once, and a resume on any number."""

import itertools
import tracemalloc

import pytest

import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.support import corpora
from tests.support.corpora import LAYOUTS, layout_id, number_of, numbers

GLOBAL_BATCH = 120


def noisy(record, rng):
    return number_of(record), rng.random()


def batches_of(shuffled, ranks, rank):
    return (
        shuffled.shard(ranks, rank, remainder="drop")
        .random_map(noisy, seed=0)
        .batch(GLOBAL_BATCH // ranks, collate=list)
    )


def global_batches(shuffled, ranks, state=None, steps=None):
    """The batches of all ranks together, and the last rank's state."""
    found = []
    for rank in range(ranks):
        with batches_of(shuffled, ranks, rank).open(state=state, epoch=2) as iterator:
            found.append(list(itertools.islice(iterator, steps)))
    return [set(itertools.chain(*step)) for step in zip(*found, strict=True)], iterator.save()


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_the_global_batches_are_the_same_on_any_number_of_ranks(layout, tmp_path):
    counts = [1500, 1, 700, 199, *[100] * 12]
    shuffled = corpora.on_disk(tmp_path, layout[0], counts, 300, layout[1]).block_shuffle(1 << 20, seed=0, lanes=24)
    whole, _ = global_batches(shuffled, 1)
    assert sorted(number for batch in whole for number, _ in batch) == list(range(3600))
    for ranks in 2, 3, 4, 8:
        assert len(batches_of(shuffled, ranks, ranks - 1)) == 30
        assert global_batches(shuffled, ranks)[0] == whole
    with pytest.warns(ap.PipelineWarning, match="24 lanes, which 5 ranks .* up to 5 times the data.* lanes=20"):
        assert global_batches(shuffled, 5)[0] == whole
    found, state = [], None
    for ranks, steps in (4, 7), (3, 11), (6, None):
        more, state = global_batches(shuffled, ranks, state, steps)
        found += more
        assert len(state) < 1000
    assert found == whole


@pytest.mark.parametrize("remainder", ["keep", "drop", "pad"])
def test_shards_of_shards_and_remainders(remainder, tmp_path):
    shuffled = corpora.on_disk(tmp_path, "jsonl", [500, 503], 300, "gzip").block_shuffle(seed=0, lanes=8)
    whole = ap.from_items(numbers(shuffled))
    for node, rank in itertools.product(range(2), range(4)):
        found, expected = (
            ds.shard(2, node, remainder=remainder).shard(4, rank, remainder=remainder) for ds in (shuffled, whole)
        )
        assert numbers(found) == list(expected)
    assert numbers(shuffled.skip(100).take(500).shard(4, 1)) == list(whole)[100:600][1::4]


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_eight_ranks_fetch_the_data_once(layout, server, tmp_path):
    counts = [1000 + 7 * (n % 5) for n in range(16)]
    dataset, size = corpora.on_server(server, tmp_path, layout[0], counts, 1000, layout[1])
    found = [numbers(dataset.block_shuffle(seed=0).shard(8, rank)) for rank in range(8)]
    assert sorted(itertools.chain(*found)) == list(range(sum(counts)))
    allowed = 1.1 * size
    if layout[0] == "parquet":  # Every rank needs every footer, and these are unusually long for their files.
        allowed += 8 * sum(int.from_bytes(data[-8:-4], "little") for data in server.files.values())
    elif layout[1] == "gzip members":  # A block is one short member, whose last record reaches into the next.
        allowed += 0.25 * size
    assert server.take_traffic() < allowed


def test_the_order_depends_on_the_seed_the_epoch_and_the_contents_alone(tmp_path, server):
    local = corpora.on_disk(tmp_path / "local", "text", [2000, 1000])
    remote, _ = corpora.on_server(server, tmp_path, "text", [2000, 1000])
    order = numbers(local.block_shuffle(seed=1), epoch=2)
    assert numbers(remote.block_shuffle(seed=1).with_options(max_run_length=3), epoch=2) == order
    assert list(local.map(number_of).block_shuffle(seed=1).open(epoch=2)) == order
    assert list(local.enumerate().block_shuffle(seed=1).map(lambda pair: pair[0]).open(epoch=2)) == order
    others = [
        numbers(local.block_shuffle(seed=seed), epoch=epoch) for seed, epoch in [(1, 1), (2, 2), (2, 1), (None, 2)]
    ]
    assert len({tuple(found) for found in [order, *others]}) == 5
    rounds = numbers(local.block_shuffle(seed=1).repeat(2))
    assert rounds[:3000] != rounds[3000:]
    rounds = numbers(local.block_shuffle(reshuffle_each_iteration=False).repeat(2))
    assert rounds[:3000] == rounds[3000:]


async def test_it_resumes_at_every_position(tmp_path):
    dataset = corpora.on_disk(tmp_path, "tar", [9, 0, 14], compression="gzip")
    await assert_resumable(lambda: dataset.block_shuffle(seed=0, lanes=4).shard(2, 1).repeat(2).shuffle(4, seed=0))


@pytest.mark.parametrize("layout", [("jsonl", None), ("text", "gzip"), ("parquet", None)], ids=layout_id)
def test_memory_stays_near_the_buffer_however_large_the_files_and_however_unequal_the_records(
    layout, tmp_path, monkeypatch
):
    monkeypatch.setattr("asyncpipe._sources.read_indexed.MAX_AHEAD_BYTES", 1 << 20)
    monkeypatch.setattr("asyncpipe._ops.block_shuffle.lanes._COLUMN_RUN_BYTES", 1 << 20)
    large = corpora.on_disk(tmp_path / "large", layout[0], [3000], 20_000, layout[1])
    dataset = large.concatenate(corpora.on_disk(tmp_path / "small", layout[0], [20_000], 20, layout[1]))
    assert len(dataset.block_shuffle(seed=0).peek()) == 3
    tracemalloc.start()
    try:
        assert sum(1 for _ in dataset.block_shuffle(4 << 20, seed=0, lanes=2).with_options(max_run_length=64)) == 23_000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 24 << 20, "the data has 60 MB"


def test_no_records_and_fewer_records_than_lanes(tmp_path):
    assert numbers(corpora.on_disk(tmp_path / "a", "text", [0, 0]).block_shuffle(seed=0).shard(2, 1)) == []
    assert sorted(numbers(corpora.on_disk(tmp_path / "b", "text", [3]).block_shuffle(seed=0, lanes=50))) == [0, 1, 2]


def test_a_shard_that_cannot_keep_to_its_lanes_warns(tmp_path):
    shuffled = corpora.on_disk(tmp_path, "text", [50]).block_shuffle(seed=0, lanes=2)
    with pytest.warns(ap.PipelineWarning, match="every rank fetches all the data; put it before repeat"):
        assert numbers(shuffled.repeat(1).shard(2, 1)) == numbers(shuffled)[1::2]


def test_wrong_inputs_and_arguments():
    lines = ap.read_text("a", index=True)
    for dataset in (
        ap.range(3),
        ap.read_text("a"),
        lines.filter(bool),
        lines.shard(2, 0),
        lines.concatenate(ap.range(3)),
    ):
        with pytest.raises(ValueError, match="must follow a reader with index="):
            dataset.block_shuffle()
    for name, value in ("buffer_bytes", 0), ("lanes", 0), ("lanes", 10**6), ("seed", "a"):
        with pytest.raises((TypeError, ValueError), match=name):
            lines.block_shuffle(**{name: value})
    with pytest.raises(ValueError, match="no seed"):
        lines.block_shuffle().shard(2, 0)
    with pytest.raises(ValueError, match="keep the parts in separate files"):
        lines.block_shuffle(seed=0).split(9, 1, seed=0)
