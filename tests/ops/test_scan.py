"""`scan`."""

import asyncio
import threading

import pytest

import asyncpipe as ap
from asyncpipe._checkpoint import snapshots
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, fail_on, outcomes, state_after


def collect(seen, x):
    seen.append(x)
    return seen, sum(seen)


def running_sum(*failing):
    check = fail_on(*failing)
    return lambda total, x: (total + check(x), total + x)


@pytest.fixture
def copy_clock(stopwatch, monkeypatch):
    """Copying the state takes no time unless a test advances this clock, so a busy machine delays no snapshot."""
    monkeypatch.setattr(snapshots, "perf_counter", stopwatch)
    return stopwatch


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


async def test_a_scan_is_restored_from_its_state_not_from_the_start(copy_clock):
    def make(calls):
        return ap.count().scan(0, lambda total, x: calls.append(x) or (total + x,) * 2).with_options(max_run_length=8)

    _, state = await state_after(make([]), 5000)
    assert (await state_after(make(calls := []), 1, state=state))[0] == [5000 * 5001 // 2]
    assert len(calls) < 1000


async def test_one_slow_copy_of_the_state_does_not_make_restores_slow(copy_clock):
    class Total(int):
        def __deepcopy__(self, memo):
            if self and not stalls:
                stalls.append(copy_clock.advance(0.05))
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
