"""Seeds, epochs and ranks, as `shuffle` and `random_map` use them."""

import asyncio
import random
import warnings
from collections import Counter

import pytest

import asyncpipe as ap


def draw(_, rng):
    return int(rng.integers(1 << 60))


def order(dataset, epoch=0):
    return list(dataset.open(epoch=epoch))


def test_seeded_orders_are_fixed_for_good():
    assert order(ap.range(10).shuffle(seed=0)) == [2, 9, 1, 8, 4, 0, 3, 7, 6, 5]
    assert order(ap.range(10).shuffle(4, seed=0), epoch=1) == [0, 1, 2, 4, 6, 8, 9, 3, 7, 5]
    assert order(ap.range(10**12).shuffle(seed=7).take(2)) == [712208662050, 268917903536]
    assert order(ap.range(2).random_map(draw, seed=0)) == [212406780223099270, 1137163391322807788]


@pytest.mark.parametrize("size", [None, 16])
def test_seed_and_epoch_do_not_stand_in_for_each_other(size):
    orders = [order(ap.range(50).shuffle(size, seed=seed), epoch) for seed in range(3) for epoch in range(3)]
    assert len(set(map(tuple, orders))) == 9
    assert all(sorted(each) == list(range(50)) for each in orders)


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.parametrize("seed", [None, 3])
def test_reshuffle_each_iteration(size, seed):
    again = order(ap.range(50).shuffle(size, seed=seed).repeat(2))
    assert again[:50] != again[50:]
    kept = ap.range(50).shuffle(size, seed=seed, reshuffle_each_iteration=False)
    assert order(kept.repeat(2)) == 2 * order(kept, epoch=5) == 2 * list(kept)


def test_no_seed_draws_one_for_each_pass():
    shuffled = ap.range(50).shuffle()
    assert list(shuffled) != list(shuffled)


def test_a_second_pass_in_the_same_order_warns_once():
    shuffled = ap.range(9).shuffle(seed=0).batch(2)
    next(iter(shuffled))
    order(shuffled)
    list(shuffled)
    with pytest.warns(ap.PipelineWarning, match=r"shuffle\(\).*epoch="):
        list(shuffled)
    with warnings.catch_warnings(action="error"):
        list(shuffled)


def test_a_sliding_buffer_never_gives_an_element_too_early():
    assert all(x < position + 8 for position, x in enumerate(order(ap.range(500).shuffle(8, seed=1))))


@pytest.mark.parametrize("source", [ap.range(4), ap.from_iterable([0, 1, 2, 3])])
@pytest.mark.parametrize("size", [None, 4])
def test_every_order_is_about_as_likely(source, size):
    counts = Counter(order(source.shuffle(size, seed=0).batch(4, collate=tuple).repeat(2400)))
    assert len(counts) == 24
    assert 60 < min(counts.values()) <= max(counts.values()) < 145


@pytest.mark.parametrize("length", [4097, 10_000])
def test_a_long_permutation_is_one(length):
    assert sorted(order(ap.range(length).shuffle(seed=0))) == list(range(length))


def test_a_permutation_computes_only_what_is_read():
    calls = []
    assert len(order(ap.range(10**15).map(calls.append).shuffle(seed=0).take(5))) == len(calls) == 5


def test_stages_that_are_not_random_do_not_move_random_values():
    plain = ap.range(30).shuffle(8, seed=0).random_map(draw, seed=0)
    padded = ap.range(30).map(abs).prefetch().shuffle(8, seed=0).filter(lambda _: True).random_map(draw, seed=0)
    assert order(plain) == order(padded)


def test_two_stages_with_one_seed_draw_different_values():
    pairs = order(ap.range(9).random_map(draw, seed=0).random_map(lambda x, rng: (x, draw(x, rng)), seed=0))
    assert len({value for pair in pairs for value in pair}) == 18


def test_ranks_draw_different_values():
    for step in (lambda ds: ds, lambda ds: ds.filter(lambda _: True)):
        ranks = [order(step(ap.range(20).shard(2, rank)).random_map(draw, seed=0)) for rank in range(2)]
        assert len({*ranks[0], *ranks[1]}) == 20


def test_parallelism_does_not_move_random_values():
    async def jittered(x, rng):
        await asyncio.sleep(random.random() / 1000)
        return draw(x, rng)

    expected = order(ap.range(40).random_map(draw, seed=0))
    assert order(ap.range(40).random_map(jittered, 8, seed=0)) == expected
    assert order(ap.range(40).random_map(draw, 2, seed=0, executor="process")) == expected
    assert sorted(order(ap.range(40).random_map(jittered, 8, seed=0, sloppy=True))) == sorted(expected)


def test_a_retry_gets_the_same_values():
    seen = []

    def flaky(x, rng):
        seen.append(draw(x, rng))
        if len(seen) == 1:
            raise OSError
        return seen[-1]

    assert order(ap.range(1).random_map(flaky, seed=0, retries=ap.Retry(backoff=0))) * 2 == seen
