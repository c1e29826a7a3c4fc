"""`take_while`."""

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, fail_on, outcomes, state_after


async def test_an_error_does_not_end_take_while_and_one_past_its_end_is_never_raised():
    numbers = ap.range(3000).filter(lambda x: fail_on(2, 1003)(x) >= 0).take_while(lambda x: x < 1000)
    assert await outcomes(numbers) == [0, 1, ERROR, *range(3, 1000)]


@pytest.mark.parametrize(
    "stop",
    [
        lambda ds: ds.take_while(lambda x: x < 5),
        lambda ds: ap.choose_from_datasets([ds, ap.range(0)], [0] * 5 + [1] + [0] * 9),
    ],
)
async def test_a_replay_does_not_read_beyond_an_early_end(stop):
    def make(run_length):
        numbers = ap.range(20).filter(lambda x: fail_on(6, 7)(x) >= 0)
        return stop(numbers).group_by_window(int, 9).batch(4, collate=list).with_options(max_run_length=run_length)

    _, state = await state_after(make(1), 1)
    assert await outcomes(make(None), state=state) == [[[4]]]


async def test_an_answer_that_is_neither_true_nor_false_fails_its_element():
    found = await outcomes(ap.range(3).take_while(lambda x: np.ones(x + 1) if x == 1 else True), catch=ValueError)
    assert found == [0, ERROR, 2]
