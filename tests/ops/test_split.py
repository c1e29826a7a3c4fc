"""`split`."""

import math

import pytest

import asyncpipe as ap
from tests.support.helpers import Boom, fail_on, outcomes, state_after


async def test_the_parts_are_disjoint_complete_and_near_their_weights():
    parts = [await part.to_list() for part in ap.range(20_000).split(7, 0, 2, 1)]
    assert sorted(x for part in parts for x in part) == list(range(20_000))
    assert [round(len(part) / 20_000, 1) for part in parts] == [0.7, 0, 0.2, 0.1]
    assert all(part == sorted(part) for part in parts)


async def test_only_the_seed_and_the_position_decide():
    held_out = ap.range(40).split(0.75, 0.25)[1]
    whole = await outcomes(held_out, epoch=0)
    assert whole == [1, 3, 16, 20, 23, 25, 28, 29, 31, 33]  # the same in every release
    assert await outcomes(held_out.repeat(2), epoch=5) == whole * 2
    assert await ap.from_iterable(range(40)).batch(1, collate=sum).split(3, 1)[1].to_list() == whole
    assert await ap.range(40).split(3, 1, seed=1)[1].to_list() != whole


async def test_a_part_computes_only_its_own_maps_and_keeps_their_positions():
    calls = []

    def make(fn):
        return ap.range(9000).enumerate().random_map(lambda pair, rng: fn((*pair, rng.random())), seed=0)

    whole = await make(tuple).to_list()
    part = make(lambda row: calls.append(row) or row).split(99, 1)[1]
    found = await part.to_list()
    assert found == calls == [whole[row[0]] for row in found]
    _, state = await state_after(part, len(found) - 3)
    assert await outcomes(part, state=state) == found[-3:]
    last = found[-1][0]
    with pytest.raises(Boom, match=f"element {last}"):
        await ap.range(9000).map(fail_on(last), 4).split(99, 1)[1].to_list()


async def test_a_split_of_a_split_and_a_tiny_part():
    first, second = ap.range(4000).split(1, 1)[0].split(1, 1)
    assert 900 < len(await first.to_list()) < 1100
    assert 900 < len(await second.to_list()) < 1100
    assert await ap.range(10).split(1, 1e-12)[1].to_list() == []
    assert [part.cardinality() for part in ap.count().split(1, 0)] == [math.inf, 0]


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda ds: ds.shuffle(seed=0).map(str), "reshuffle_each_iteration=False"),
        (lambda ds: ds.shuffle(4, seed=0), "reshuffles in each epoch"),
        (lambda ds: ap.sample_from_datasets([ds, ds], seed=0), "reshuffles in each epoch"),
        (lambda ds: ds.shuffle(reshuffle_each_iteration=False), "no seed"),
        (lambda ds: ds.map(str, 2, sloppy=True), "timing"),
        (lambda ds: ds.batch(2, timeout=1), "timing"),
        (lambda ds: ds.ignore_errors(), "happens to fail"),
    ],
)
def test_it_is_refused_where_positions_could_change(before, message):
    with pytest.raises(ValueError, match=f"split cannot follow .*{message}"):
        before(ap.range(9)).split(1, 1)


async def test_a_fixed_shuffle_may_come_first():
    parts = ap.range(30).shuffle(seed=0, reshuffle_each_iteration=False).split(1, 1)
    assert sorted(await outcomes(parts[0], epoch=1) + await outcomes(parts[1], epoch=2)) == list(range(30))


async def test_another_part_refuses_the_state():
    train, test = ap.range(30).split(1, 1)
    with pytest.raises(ap.CheckpointError, match=r"split\(1, 1\)\[1\].*weights"):
        await outcomes(test, state=(await state_after(train, 2))[1])
