"""`from_partitions`, and `merge_states` for it and for other pipelines."""

import itertools
import json
import random

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.support import corpora
from tests.support.helpers import ERROR, Boom, fail_on


def run(build, ranks, state=None, steps=None):
    """What each rank gives, and the merged state. `steps` is a number, or one for each rank."""
    found, states = [], []
    for rank in range(ranks):
        with build(ranks, rank).open(state=state, epoch=1) as iterator:
            found.append(list(itertools.islice(iterator, steps[rank] if isinstance(steps, list) else steps)))
            states.append(iterator.save())
    return found, ap.merge_states(reversed(states))


def saved(dataset, steps=1, epoch=0):
    with dataset.open(epoch=epoch) as iterator:
        list(itertools.islice(iterator, steps))
        return iterator.save()


def tens(i):
    return ap.range(10 * i, 10 * i + i % 4)


@pytest.mark.parametrize("speed", [{}, {"num_parallel_calls": 9}, {"executor": "thread"}, {"executor": "process"}])
def test_a_rank_takes_its_partitions_in_turn(speed):
    assert list(ap.from_partitions(tens, 7, **speed)) == [10, 20, 30, 50, 60, 21, 31, 61, 32]
    assert list(ap.from_partitions(tens, 7, shard=(2, 1), **speed)) == [10, 30, 50, 31, 32]


def test_a_rank_opens_only_its_own_and_their_random_values_are_those_of_their_numbers():
    opened = []

    def draws(i):
        opened.append(i)
        return ap.range(3).random_map(lambda _, rng: (i, rng.random()), seed=0)

    whole = list(ap.from_partitions(draws, 6))
    assert len({value for _, value in whole}) == 18
    opened.clear()
    assert list(ap.from_partitions(draws, 6, shard=(3, 2))) == [pair for pair in whole if pair[0] % 3 == 2]
    assert opened == [2, 5]


async def test_it_resumes_at_every_position():
    await assert_resumable(lambda: ap.from_partitions(tens, 11, shard=(2, 1), num_parallel_calls=2).shuffle(3, seed=0))


@pytest.fixture(scope="module")
def feed(tmp_path_factory):
    """A feed that filters, mixes two corpora, tokenises, packs and shuffles. A token names its document."""
    folder = tmp_path_factory.mktemp("corpora")
    for corpus, file in itertools.product(range(2), range(24)):
        documents = range(first := 100_000 * (corpus + 1) + 100 * file, first + 40)
        (folder / f"{corpus}-{file:02}.jsonl").write_text("".join(json.dumps({"id": n}) + "\n" for n in documents))

    def corpus(number, i):
        files = ap.list_files(folder / f"{number}-*").shard(12, i).shuffle(seed=0)
        return files.interleave(ap.read_jsonl, 2).filter(lambda document: document["id"] % 7)

    def tokenize(documents):
        return [np.arange(document["id"] % 9 + 1) + 10 * document["id"] for document in documents]

    def rows(i):
        mixed = ap.sample_from_datasets([corpus(0, i), corpus(1, i)], [2, 1], seed=0)
        return mixed.map_batches(tokenize, 16).pack(16, num_bins=2).shuffle(5, seed=0)

    def build(ranks, rank):
        tagged = ap.from_partitions(rows, 12, shard=(ranks, rank), num_parallel_calls=ap.AUTOTUNE if rank % 2 else None)
        noisy = tagged.random_map(lambda row, rng: (tuple(row["values"].tolist()), rng.random()), seed=0)
        return noisy.batch(24 // ranks, collate=list).prefetch()

    return build


def as_global(found):
    return [set(itertools.chain(*step)) for step in zip(*found, strict=True)]


def test_a_feed_has_the_same_global_batches_on_any_ranks_and_across_resumes(feed):
    whole = as_global(run(feed, 1, steps=15)[0])
    for ranks in 2, 3, 4:
        assert as_global(run(feed, ranks, steps=15)[0]) == whole
    found, state = [], None
    for ranks, steps in (4, 4), (3, 5), (6, 3), (6, 1), (2, 2):
        more, state = run(feed, ranks, state, steps)
        found += as_global(more)
    assert found == whole


@pytest.mark.parametrize("last", [6, 8, 5])
def test_a_feed_gives_each_token_once_to_its_end(feed, last):
    tokens, state = [], None
    for ranks, steps in (4, 4), (3, 5), (last, None):
        found, state = run(feed, ranks, state, steps)
        tokens += [token for rank in found for batch in rank for row, _ in batch for token in row if token]
    documents = [100_000 * corpus + 100 * file + n for corpus in (1, 2) for file in range(24) for n in range(40)]
    assert sorted(tokens) == [10 * n + at for n in documents if n % 7 for at in range(n % 9 + 1)]
    assert run(feed, 2, state)[0] == [[], []]


def uneven(i):
    """Partitions of every kind, of which some are empty, unseeded or sloppy."""
    values = list(range(100 * i, 100 * i + i * 5 % 13))
    return [
        values,
        ap.from_items(values).shuffle(4),
        ap.from_items(values).map(int, 3, sloppy=True),
        ap.from_items(values).map(fail_on(*values[::3])).ignore_errors().concatenate(ap.from_items(values[::3])),
    ][i % 4]


@pytest.mark.parametrize("seed", range(40))
def test_each_partition_goes_on_where_it_stood_whatever_the_ranks_did(seed):
    rng = random.Random(seed)
    count, is_batched = rng.randint(5, 14), rng.random() < 0.6

    def build(ranks, rank):
        speed = rng.choice([{}, {"num_parallel_calls": ap.AUTOTUNE}, {"executor": "thread"}])
        dataset = ap.from_partitions(uneven, count, shard=(ranks, rank), **speed).prefetch(rng.choice([0, 9]))
        dataset = dataset.batch(size, collate=list) if is_batched else dataset.map(lambda x: [x])
        return dataset.prefetch(rng.choice([0, 3]))

    values, state = [], None
    for is_last in False, False, False, True:
        ranks, size = rng.randint(1, 5), rng.randint(1, 4)
        found, state = run(build, ranks, state, None if is_last else [rng.randint(0, 7) for _ in range(ranks)])
        values += [value for rank in found for batch in rank for value in batch]
    assert sorted(values) == [value for i in range(count) for value in range(100 * i, 100 * i + i * 5 % 13)]


def test_a_partition_that_fails_to_open_is_one_error():
    def partition(i):
        return tens(fail_on(2)(i))

    def read(iterator, count):
        for _ in range(count):
            try:
                yield next(iterator)
            except Boom:
                yield ERROR

    with ap.from_partitions(partition, 4).open() as iterator:
        assert list(read(iterator, 3)) == [10, ERROR, 30]
        state = ap.merge_states([iterator.save()])
    assert [list(ap.from_partitions(partition, 4, shard=(2, rank)).open(state=state)) for rank in (0, 1)] == [
        [],
        [31, 32],
    ]


def test_more_ranks_than_partitions():
    _, state = run(lambda *shard: ap.from_partitions(lambda i: range(3), 2, shard=shard), 2, steps=1)
    with pytest.warns(ap.PipelineWarning, match="only 2 partitions for 3 ranks"):
        found, state = run(lambda *shard: ap.from_partitions(lambda i: range(3), 2, shard=shard), 3, state, 1)
    assert found == [[1], [1], []]
    assert list(ap.from_partitions(lambda i: range(3), 2).open(state=state)) == [2, 2]


def filtered(ranks, rank):
    return (
        ap.range(90).shard(10, 3).concatenate(ap.range(100, 160)).shard(ranks, rank).filter(lambda x: x % 5).shuffle(4)
    )


@pytest.mark.parametrize("build", [filtered, lambda *shard: ap.from_partitions(tens, 16, shard=shard).shuffle(3)])
def test_any_other_pipeline_gets_its_own_state_back(build):
    heads, state = run(build, 3, steps=[1, 4, 2])
    for rank, (head, rest) in enumerate(zip(heads, run(build, 3, state)[0], strict=True)):
        assert sorted(head + rest) == sorted(build(3, rank))
    with pytest.raises(ap.CheckpointError, match="merged from 3 ranks, and opens only with their shards"):
        build(2, 0).open(state=state).__enter__()


def test_merged_shards_open_on_other_ranks_only_if_they_were_in_step():
    def build(ranks, rank):
        return ap.range(50).shard(ranks, rank).batch(6 // ranks, collate=list)

    _, state = run(build, 3, steps=2)
    assert sorted(itertools.chain(*itertools.chain(*run(build, 2, state)[0]))) == list(range(12, 50))
    _, state = run(build, 3, steps=[2, 3, 2])
    assert next(iter(build(3, 1).open(state=state))) == [19, 22]
    with pytest.raises(ap.CheckpointError, match="different steps, 2 and 3"):
        run(build, 2, state)


def test_missing_repeated_and_foreign_states():
    def rank(index, ranks=3, count=6, epoch=0):
        return saved(ap.from_partitions(tens, count, shard=(ranks, index)).batch(1), epoch=epoch)

    nested = [saved(ap.range(9).shard(2, a).shard(2, b)) for a in (0, 1) for b in (0, 1)]
    for states, problem in [
        ([], "no state"),
        ([rank(0), None, rank(2)], "missing"),
        ([rank(0)], "none for shard 1 of 3"),
        ([rank(0), rank(1)], "none for shard 2 of 3"),
        (nested[:3], "3 for 4 shards"),
        ([rank(0), rank(1), rank(2), rank(1)], "states 1 and 3 have the same shard"),
        ([saved(ap.range(3))] * 2, "nothing shards them"),
        ([rank(0), rank(1), rank(2, ranks=4)], "state 2 .* num_shards is 4, not 3"),
        ([rank(0), rank(1, count=7), rank(2)], "num_partitions is 7"),
        ([rank(0), rank(1), rank(2, epoch=1)], "epoch 1"),
        ([rank(0), saved(ap.range(3))], "its stages are range"),
        ([rank(0), rank(1)[:-3]], "state 1: the state is truncated"),
        ([ap.merge_states(nested)], "merged already"),
    ]:
        with pytest.raises(ap.CheckpointError, match=problem):
            ap.merge_states(states)
    merged = ap.merge_states(map(rank, range(3)))
    for dataset, state, problem in [
        (ap.from_partitions(tens, 7, shard=(2, 0)).batch(1), merged, "num_partitions was 6"),
        (ap.range(3), merged, "from_partitions in this stage's place"),
        (ap.from_partitions(tens, 6, shard=(2, 0)).batch(1), rank(0), "merge_states"),
    ]:
        with pytest.raises(ap.CheckpointError, match=problem):
            dataset.open(state=state).__enter__()
    with pytest.raises(TypeError, match="a list with each rank's state"):
        ap.merge_states(merged)


def test_wrong_arguments():
    for arguments, options, name in [
        ((3, 3), {}, "fn"),
        ((lambda: 1, 3), {}, "fn"),
        ((tens, 0), {}, "num_partitions"),
        ((tens, 3), {"shard": (2, 2)}, "index"),
        ((tens, 3), {"shard": 2}, "shard"),
        ((tens, 3), {"executor": "cloud"}, "executor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            ap.from_partitions(*arguments, **options)


@pytest.mark.parametrize("speed", [{}, {"executor": "process"}])
def test_what_partitions_divide_among_them_has_one_order(speed, tmp_path):
    records = corpora.on_disk(tmp_path, "text", [300, 300]).map(corpora.number_of)
    for shuffled in (
        ap.range(600).shuffle(50, seed=0),
        ap.range(600).shuffle(seed=0).repeat(2),
        ap.range(6).interleave(lambda n: ap.range(100 * n, 100 * n + 100).shuffle(seed=0), 2),
        ap.sample_from_datasets([ap.range(300), ap.range(300, 600)], seed=0),
    ):
        whole = list(shuffled.open(epoch=0))
        assert list(ap.from_partitions(lambda i, ds=shuffled: ds.shard(4, i), 4, **speed)) == whole
    blocks = records.block_shuffle(seed=0, lanes=4)
    whole = list(blocks)
    assert list(ap.from_partitions(lambda i: blocks.shard(4, i), 4, **speed)) == whole
    assert list(ap.from_partitions(lambda i: blocks.shard(4, i).cache(), 4, **speed)) == whole

    def inner_shards(i):
        return ap.range(3).flat_map(lambda n: ap.range(100 * n, 100 * n + 100).shuffle(seed=0).shard(4, i))

    assert sorted(ap.from_partitions(inner_shards, 4, **speed)) == list(range(300))
    train, test = ap.range(600).shuffle(seed=0, reshuffle_each_iteration=False).split(4, 1)
    assert sorted([*ap.from_partitions(lambda i: train, 1, **speed), *test]) == list(range(600))


def test_a_rank_that_has_seen_its_end_does_not_end_the_others():
    state = ap.merge_states([saved(ap.range(5).shard(2, 0), steps=2), saved(ap.range(5).shard(2, 1), steps=3)])
    assert list(ap.range(5).shard(1, 0).open(state=state)) == [4]


def test_a_state_over_other_files_is_foreign(tmp_path):
    corpus, other = (corpora.on_disk(tmp_path / str(count), "text", [count]).shuffle(seed=0) for count in (20, 21))
    state = ap.merge_states([saved(corpus.shard(2, 0).batch(2)), saved(other.shard(2, 1).batch(2))])
    with pytest.raises(ap.CheckpointError, match="different files"):
        corpus.shard(3, 0).batch(2).open(state=state).__enter__()


@pytest.mark.parametrize("speed", [{}, {"executor": "process"}])
@pytest.mark.parametrize("buffer_size", [None, 30])
def test_a_fixed_order_holds_the_same_data_out_in_every_partition(buffer_size, speed):
    fixed = ap.range(120).shuffle(buffer_size, seed=0, reshuffle_each_iteration=False)
    train = ap.from_partitions(lambda i: fixed.take(100).filter(lambda x: x % 4 == i), 4, **speed)
    assert sorted([*train, *fixed.skip(100)]) == list(range(120))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_map_after_it_draws_by_the_partition_whatever_the_ranks_did(seed):
    rng = random.Random(seed)
    count = rng.randint(3, 12)

    def partition(i):
        values = list(range(100 * i, 100 * i + i * 5 % 13))
        return [values, ap.from_items(values).filter(bool), iter(values)][i % 3]

    def build(ranks, rank):
        speed = rng.choice([{}, {"num_parallel_calls": 3}, {"executor": "thread"}])
        dataset = ap.from_partitions(partition, count, shard=(ranks, rank), **speed).prefetch(rng.choice([0, 9]))
        return dataset.random_map(lambda x, generator: (x, generator.random()), rng.choice([None, 2]), seed=0)

    (whole,), _ = run(build, 1)
    assert len({draw for _, draw in whole}) == len(whole)
    values, state = [], None
    for is_last in False, False, False, True:
        ranks = rng.randint(1, 3)
        found, state = run(build, ranks, state, None if is_last else [rng.randint(0, 9) for _ in range(ranks)])
        values += itertools.chain(*found)
    assert sorted(values) == sorted(whole)


async def test_a_random_map_after_it_is_replayed_for_a_shuffle():
    drawn = ap.from_partitions(tens, 12).random_map(lambda x, generator: (x, generator.random()), seed=0)
    await assert_resumable(lambda: drawn.shuffle(5, seed=0))


def test_the_stage_that_keeps_other_ranks_from_resuming_is_named():
    def build(ranks, rank):
        return ap.range(100).shard(ranks, rank).repeat(2).map(abs).prefetch()

    with pytest.raises(ap.CheckpointError, match=r"^repeat"):
        run(build, 4, run(build, 2, steps=1)[1])


def test_too_many_partitions_are_refused_before_any_is_opened():
    ap.from_partitions(ap.range, 65_536)
    with pytest.raises(ValueError, match="num_partitions must be at most 65,536, not 1,000,000,000"):
        ap.from_partitions(ap.range, 10**9)
