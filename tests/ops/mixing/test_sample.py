import itertools
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._engine.randomness import Scope, derive, scramble
from asyncpipe._ops.mixing import sample
from tests.support.helpers import outcomes, read, state_after


def labelled(label, count=None):
    return ap.count().take(count).map(lambda x: (label, x))


def mixture(weights=None, counts=(None, None), **how):
    return ap.sample_from_datasets(list(map(labelled, "abc", counts)), weights, **{"seed": 0, **how})


def labels(elements):
    return "".join(label for label, _ in elements)


async def test_shares_follow_the_weights_also_after_a_dataset_runs_out():
    found = await mixture(np.array([6, 3, 1]), (300, None, None)).take(6000).to_list()
    early, late = Counter(labels(found[:400])), Counter(labels(found[1000:]))
    assert early["a"] / 400 == pytest.approx(0.6, abs=0.06)
    assert (late["a"], late["b"] / 5000) == (0, pytest.approx(0.75, abs=0.02))
    assert [x for label, x in found if label == "a"] == list(range(300))


async def test_the_seed_and_the_epoch_decide():
    first = labels(await outcomes(mixture().take(24), epoch=0))
    assert first == "bbbaababaaabaaababbaabbb"  # the same in every release
    assert first != labels(await outcomes(mixture().take(24), epoch=1))
    assert first != labels(await outcomes(mixture(seed=1).take(24)))
    assert labels(await outcomes(mixture().take(24).repeat(2)))[24:] != first
    unseeded = mixture(seed=None).take(80)
    assert await outcomes(unseeded) != await outcomes(unseeded)
    async with unseeded.open() as it:
        assert await outcomes(unseeded, state=it.save()) == await read(it)
    with pytest.raises(ValueError, match="shard cannot follow sample_from_datasets"):
        unseeded.shard(2, 0)


async def test_the_ends():
    whole = labels(await mixture(counts=(3, 40)).to_list())
    stopped = labels(await mixture(counts=(3, 40), stop_on_empty_dataset=True).to_list())
    assert (Counter(whole), stopped.count("a")) == ({"a": 3, "b": 40}, 3)
    assert whole.startswith(stopped)
    assert len(stopped) < 20
    assert labels(await mixture([0, 1], (None, 3)).to_list()) == "bbb"
    assert labels(await mixture([1, 1e-300], (2, 2)).to_list()) == "aabb"
    with pytest.raises(ValueError, match="endless"):
        await mixture(counts=(3, None)).to_list()


async def test_new_weights_apply_from_the_resume_on():
    before, state = await state_after(mixture([1, 0]), 50)
    after, state = await state_after(mixture([0, 1]), 50, state=state)
    assert labels(before + after) == "a" * 50 + "b" * 50
    assert (await state_after(mixture([1, 0]), 1, state=state))[0] == [("a", 50)]


@pytest.mark.parametrize("rounds", [1, 4])
async def test_a_later_shuffle_is_refilled_with_the_old_weights(rounds):
    def make(weights):
        return mixture(weights, (12, 12)).repeat(rounds).shuffle(30, seed=0).batch(2, collate=list)

    found, state = [], None
    for weights in itertools.cycle([[9, 1], [1, 9], [1, 1]]):
        batches, state = await state_after(make(weights), 3, state=state)
        found += [element for batch in batches for element in batch]
        if not batches:
            break
    assert Counter(found) == {(label, x): rounds for label in "ab" for x in range(12)}


async def test_skipping_and_restoring_compute_nothing_needless():
    def make(calls):
        parts = [ap.range(count).map(lambda x: calls.append(x) or x) for count in (10, 9000, 9000)]
        return ap.sample_from_datasets(parts, seed=0)

    whole = await make([]).to_list()
    assert await make(calls := []).skip(10_000).take(5).to_list() == whole[10_000:10_005]
    assert len(calls) == 5
    _, state = await state_after(make([]), 10_000)
    assert (await state_after(make(calls := []), 1, state=state))[0] == [whole[10_000]]
    assert len(calls) == 1
    assert len(state) < 500


def drawn_one_by_one(key, weights, lengths):
    """The order that every release has given. The elements are the datasets' indexes."""

    def draw(attempt, position):
        shares = np.array(weights, float)
        shares[exhausted[:attempt]] = 0
        uniform = int(scramble(derive(key, attempt), np.array([position], np.uint64))[0] >> np.uint64(11)) * 2.0**-53
        return int(np.searchsorted(np.cumsum(shares) / np.cumsum(shares)[-1], uniform, "right"))

    order, exhausted, left = [], [], list(lengths)
    while len(exhausted) < np.count_nonzero(weights):
        index = draw(0, len(order))
        while index in exhausted:
            index = draw(exhausted.index(index) + 1, len(order))
        left[index] -= 1
        (exhausted if left[index] < 0 else order).append(index)
    return order


@pytest.mark.parametrize("datasets", [3, 40, 256])
async def test_the_order_is_that_of_drawing_one_by_one(datasets, monkeypatch):
    monkeypatch.setattr(sample, "_MIN_DRAWS", 1)
    monkeypatch.setattr(sample, "_MAX_DRAWS", 150)
    weights, lengths = [(n + 1) % 5 for n in range(datasets)], [n * 7 % 11 for n in range(datasets)]
    mixed = ap.sample_from_datasets([ap.from_items([n] * size) for n, size in enumerate(lengths)], weights, seed=4)
    expected = drawn_one_by_one(mixed._node.seeding.key(0, Scope(derive(0))), weights, lengths)
    assert await outcomes(mixed) == expected
    for count in range(1, len(expected), len(expected) // 7):
        assert await outcomes(mixed.skip(count)) == expected[count:]
        _, state = await state_after(mixed, count)
        assert await outcomes(mixed, state=state) == expected[count:]


async def test_a_dataset_that_ends_costs_one_draw_and_not_one_for_each_that_ended_before():
    with mock.patch.object(sample, "_weighted_picks", wraps=sample._weighted_picks) as draw:
        assert len(await ap.sample_from_datasets([ap.range(5)] * 300, seed=0).to_list()) == 1500
    assert draw.call_count <= 301
