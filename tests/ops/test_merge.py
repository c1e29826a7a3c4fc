"""`merge`: the order of arrival, fairness, and resuming."""

import asyncio

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, fail_on, outcomes, read


def ticking(name, seconds, count):
    async def tick(number):
        await asyncio.sleep(seconds)
        return f"{name}{number}"

    return ap.range(count).map(tick)


@pytest.mark.looptime
async def test_elements_come_in_order_of_arrival():
    merged = ap.merge(ticking("a", 5, 2), ticking("b", 2, 4), ap.range(0))
    assert (await merged.to_list(), len(merged)) == (["b0", "b1", "a0", "b2", "b3", "a1"], 6)


@pytest.mark.parametrize("length", [1, None])
async def test_an_input_that_is_always_ready_starves_no_other(length):
    inputs = [ap.count().map(lambda _, name=name: name) for name in "abc"]
    names = (
        await ap.merge(*inputs, ap.from_queue(asyncio.Queue())).take(300).with_options(max_run_length=length).to_list()
    )
    assert min(map(names.count, "abc")) >= 50


async def test_an_error_keeps_its_place_in_its_input():
    found = await outcomes(ap.merge(ap.range(4).map(fail_on(2)), ap.range(10, 13)))
    assert [x for x in found if x not in (10, 11, 12)] == [0, 1, ERROR, 3] and len(found) == 7


async def test_an_error_of_the_whole_pass_is_raised():
    with pytest.raises(ap.DataError, match="ends after 2"):
        await ap.merge(ap.range(2).assert_cardinality(3), ap.from_queue(asyncio.Queue())).to_list()


@pytest.mark.looptime
@pytest.mark.parametrize("given", range(16))
async def test_a_shuffle_after_it_resumes_whatever_the_timing_is_then(given):
    def build(seconds):
        return ap.merge(ticking("a", seconds, 8), ticking("b", 3, 7)).shuffle(4, seed=0).prefetch(2)

    async with build(1).open() as it:
        before = await read(it, given)
    assert sorted(before + await outcomes(build(10), state=it.save())) == sorted(await outcomes(build(1)))


@pytest.mark.parametrize("size", [2, 3, 4, 9])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_state_resumes_again_after_its_replay_has_met_the_end(size, nested):
    second = ap.merge(ap.range(3, 5), ap.range(5, 7)) if nested else ap.range(3, 7)
    dataset = ap.merge(ap.range(3), second).batch(size, collate=list).interleave(ap.from_items, 4)
    given, state = [], None
    for _ in range(7):
        async with dataset.open(state=state) as it:
            given += await read(it, 1)
            state = it.save()
    assert sorted(given) == list(range(7)) and await outcomes(dataset, state=state) == []


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"merge\(\*datasets\)"):
        ap.merge([ap.range(1)])
    with pytest.raises(ValueError, match="must not be empty"):
        ap.merge()
    with pytest.raises(ValueError, match="cannot follow merge"):
        ap.merge(ap.range(1)).shard(2, 0)
