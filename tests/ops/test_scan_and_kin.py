"""`scan`, `take_while` and `unique`."""

import asyncio
import threading
import time

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read, state_after


def collect(seen, x):
    seen.append(x)
    return seen, sum(seen)


def running_sum(*failing):
    check = fail_on(*failing)
    return lambda total, x: (total + check(x), total + x)


async def test_each_pass_has_its_own_copy_of_the_state():
    initial = []
    sums = ap.range(4).scan(initial, collect)
    assert await sums.repeat(2).zip(sums).to_list() == [(0, 0), (1, 1), (3, 3), (6, 6)]
    assert (await sums.repeat(2).to_list(), initial, sums.cardinality()) == ([0, 1, 3, 6] * 2, [], 4)


async def test_a_state_that_changes_in_mid_call_is_saved_whole():
    async def slowly(seen, x):
        seen.append(x)
        for _ in range(x % 3):
            await asyncio.sleep(0)
        return seen, sum(seen)

    await assert_resumable(lambda: ap.range(30).scan([], slowly).prefetch(4))


async def test_a_scan_is_restored_from_its_state_not_from_the_start():
    def make(calls):
        return ap.count().scan(0, lambda total, x: calls.append(x) or (total + x,) * 2).with_options(max_run_length=8)

    _, state = await state_after(make([]), 5000)
    assert (await state_after(make(calls := []), 1, state=state))[0] == [5000 * 5001 // 2]
    assert len(calls) < 1000


async def test_one_slow_copy_of_the_state_does_not_make_restores_slow():
    class Total(int):
        def __deepcopy__(self, memo):
            if self and not stalls:
                stalls.append(time.sleep(0.05))
            return self

    def make(calls):
        def step(total, x):
            calls.append(x)
            return (total + x if stalls else Total(total + x)), x

        return ap.count().scan(0, step).with_options(max_run_length=8)

    stalls = []
    _, state = await state_after(make([]), 5000)
    assert (await state_after(make(calls := []), 1, state=state))[0] == [5000]
    assert stalls and len(calls) < 1000


async def test_a_failed_step_stays_failed_once_read_past_and_is_tried_again_otherwise():
    failing, healed = ap.range(6).scan(0, running_sum(2)).batch(1, collate=sum), ap.range(6).scan(0, running_sum())
    healed = healed.batch(1, collate=sum)
    assert await outcomes(failing) == [0, 1, ERROR, 4, 8, 13]
    assert await outcomes(healed, state=(await state_after(failing, 3))[1]) == [3, 6, 10, 15]
    assert await outcomes(healed, state=(await state_after(failing, 4))[1]) == [8, 13]


async def test_a_scan_that_returns_no_pair_says_so():
    with pytest.raises(TypeError, match=r"total: fn must return a pair \(new state, output\), not 0"):
        await ap.range(3).scan(0, lambda state, x: state + x, name="total").to_list()


class Tally:
    count = 0


async def test_a_state_that_the_codec_cannot_carry():
    scanned = ap.range(3).scan({"tally": Tally()}, lambda state, x: (state, x))
    with pytest.raises(ap.CheckpointError, match="scan.*Tally.*allow_pickle"):
        await state_after(scanned, 1)
    locked = ap.range(300).scan(None, lambda state, x: (threading.Lock(), x)).with_options(max_run_length=1)
    assert await locked.to_list() == list(range(300))
    with pytest.raises(ap.CheckpointError, match="scan.*cannot be saved.*lock"):
        await state_after(locked, 2)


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


async def test_unique_keeps_first_sightings_and_names_the_remedy_for_arrays():
    assert await ap.from_items([None, 1, None, 1.0, (1, "a"), (1, "a")]).unique().to_list() == [None, 1, (1, "a")]
    arrays = ap.from_items([np.ones(2), np.ones(2)])
    with pytest.raises(TypeError, match="ndarray is not; pass a key="):
        await arrays.unique().to_list()
    assert len(await arrays.unique(np.ndarray.tobytes).to_list()) == 1


async def test_the_state_of_unique_holds_no_keys():
    words = ap.count().map(lambda x: f"{x // 2:0100}").unique()
    _, state = await state_after(words, 3000)
    assert len(state) < 300
    assert (await state_after(words, 1, state=state))[0] == [f"{3000:0100}"]


@pytest.mark.parametrize(
    "apply",
    [
        lambda ds, fn: ds.scan(0, lambda state, x: (state, fn(x)), name="mine"),
        lambda ds, fn: ds.take_while(fn, name="mine"),
        lambda ds, fn: ds.unique(fn, name="mine"),
    ],
)
async def test_errors_name_the_stage_and_stop_iteration_is_one(apply):
    def fn(x):
        if x == 3:
            raise StopIteration
        return fail_on(2)(x)

    async with apply(ap.range(1, 5), fn).open() as it:
        assert await anext(it) == 1
        with pytest.raises(Boom, match="stage mine, element 1"):
            await anext(it)
        assert await read(it, catch=RuntimeError) == [ERROR, 4]
