import asyncio
import math

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, outcomes, read


@pytest.mark.looptime
async def test_what_is_ready_does_not_wait_for_a_stalled_dataset():
    async def stalled():
        await asyncio.Event().wait()
        yield

    chosen = ap.choose_from_datasets([ap.count(), ap.from_iterable(stalled)], [0] * 100 + [1])
    async with asyncio.timeout(20), chosen.open() as it:
        assert await read(it, 100) == list(range(100))


async def test_endless_choices_end_with_the_datasets():
    turns = ap.range(2).repeat()
    chosen = ap.choose_from_datasets([ap.range(1), ap.range(5, 8)], turns, stop_on_empty_dataset=False)
    assert await chosen.to_list() == [0, 5, 6, 7]
    assert ap.choose_from_datasets([ap.count(), ap.count()], turns).cardinality() == math.inf


async def test_a_bad_choice_fails_in_its_place():
    chosen = ap.choose_from_datasets([ap.count()], ap.from_items([0, 1, -1, "a", np.int8(0)]))
    assert await outcomes(chosen, catch=(TypeError, ValueError)) == [0, ERROR, ERROR, ERROR, 1]
    with pytest.raises(ValueError, match="(?s)choices must be from 0 to 0.*not 1.*choose_from_datasets, element 1"):
        await chosen.to_list()


@pytest.mark.parametrize("fails_again", [True, False])
@pytest.mark.parametrize("failing", [{0}, {7}, {7, 8, 11}])
@pytest.mark.parametrize(
    "buffered",
    [
        pytest.param(lambda mixed: mixed.shuffle(8, seed=0).ignore_errors(), id="shuffled first"),
        pytest.param(lambda mixed: mixed.ignore_errors().shuffle(8, seed=0), id="shuffled last"),
        pytest.param(lambda mixed: mixed.ignore_errors().group_by_window(lambda x: x % 3, 4).map(list), id="grouped"),
    ],
)
async def test_a_restore_follows_the_choices_that_had_failed(buffered, failing, fails_again):
    is_down = True
    failed = set()

    def choose(index):
        if is_down and index in failing:
            failed.add(index)
            raise ConnectionError(index)
        return index % 2

    dataset = buffered(ap.choose_from_datasets([ap.range(100), ap.range(100, 200)], ap.range(40).map(choose)))
    whole = await dataset.to_list()
    assert failed == failing
    for taken in range(1 if fails_again else len(whole) // 2, len(whole)):  # By half way, all have failed.
        is_down = True
        async with dataset.open() as it:
            await read(it, taken)
            state = it.save()
        is_down = fails_again
        assert [element async for element in dataset.open(state=state)] == whole[taken:]
