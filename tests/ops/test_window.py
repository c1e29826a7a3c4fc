import itertools
import math

import pytest

import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.ops import references
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read, settle, state_after

SHAPES = list(itertools.product([1, 3], [1, 2, 7], [1, 2], [False, True]))


@pytest.mark.parametrize(("size", "shift", "stride", "drop"), SHAPES)
async def test_failures_cardinality_and_skipping(size, shift, stride, drop):
    for count in (0, 4, 11):
        whole = references.windows(list(range(count)), size, shift, stride, drop)
        windows = ap.range(count).window(size, shift, stride, drop_remainder=drop)
        assert windows.cardinality() == len(whole)
        for skipped in (0, 1, 3, 20):
            assert await windows.skip(skipped).to_list() == whole[skipped:]
    failing = ap.range(11).map(fail_on(3, 10)).window(size, shift, stride, drop_remainder=drop)
    values = [ERROR if x in (3, 10) else x for x in range(11)]
    assert await outcomes(failing) == references.windows(values, size, shift, stride, drop)


def test_defaults_and_an_endless_input():
    assert list(ap.from_items([None] * 3).window(2)) == [[None, None], [None]]
    assert ap.count().window(2).cardinality() == math.inf
    assert ap.range(7).window(3, 1, drop_remainder=True).unbatch().cardinality() == 15


async def test_each_window_raises_its_own_exception():
    errors = []
    async with ap.range(4).map(fail_on(2)).window(3, 1).open() as it:
        for _ in range(3):
            with pytest.raises(Boom) as caught:
                await anext(it)
            errors.append(caught.value)
        assert await read(it) == [[3]]
    assert len(set(map(id, errors))) == 3
    assert all(len(error.__notes__) == 1 and "element 2" in error.__notes__[0] for error in errors)


@pytest.mark.parametrize("stride", [1, 2])
async def test_no_window_overtakes_a_failed_predicate_and_a_restore_tries_it_again(stride):
    def make(*failing):
        check = fail_on(*failing)
        return ap.range(12).filter(lambda x: check(x) != 5).window(3, 1, stride)

    await assert_resumable(lambda: make(5))
    healthy, failed = await outcomes(make()), await outcomes(make(5))
    for count in range(failed.index(ERROR) + 1, 7):
        before, state = await state_after(make(5), count)
        assert before[-1] == ERROR
        assert await outcomes(make(), state=state) == healthy[count - 1 :]


async def test_the_overlap_after_a_sloppy_map_is_restored():
    def make(turns):
        async def jittered(x):
            await settle(turns(x))
            return x

        return ap.range(20).map(jittered, 6, sloppy=True).window(4, 1, drop_remainder=True)

    for count in range(1, 17):
        before, state = await state_after(make(lambda x: x * 7 % 13), count)
        windows = before + await outcomes(make(lambda x: 20 - x), state=state)
        assert all(earlier[1:] == later[:-1] for earlier, later in itertools.pairwise(windows))
        assert sorted(windows[0] + [window[-1] for window in windows[1:]]) == list(range(20))


async def test_gaps_and_skipped_windows_are_not_computed():
    calls = []
    windows = ap.range(100).map(lambda x: calls.append(x) or x).window(2, 10).skip(8).take(1)
    assert (await windows.to_list(), calls) == ([[80, 81]], [80, 81])
