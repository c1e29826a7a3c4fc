"""`batch(timeout=)`, on the virtual clock."""

import asyncio
import math

import pytest

import asyncpipe as ap
from tests.ops.timelines import now, timeline
from tests.support.helpers import ERROR, fail_on, outcomes, read, state_after

pytestmark = pytest.mark.looptime


def arriving(*times, end=None):
    """Each number at its time."""

    async def generate():
        start = now()
        for time in times:
            await asyncio.sleep(start + time - now())
            yield time
        if end is not None:
            await asyncio.sleep(start + end - now())

    return ap.from_iterable(generate, replayable=True)


@pytest.mark.parametrize("run_length", [1, None])
async def test_a_batch_is_given_when_full_or_when_its_first_element_has_waited(run_length):
    batches = arriving(5, 6, 6.5, 10, 11.5, 20, 30, end=31).batch(3, timeout=2, collate=list)
    assert await timeline(batches.with_options(max_run_length=run_length)) == [
        (6.5, [5, 6, 6.5]),
        (12, [10, 11.5]),
        (22, [20]),
        (31, [30]),
        (31, "end"),
    ]


async def test_the_time_of_a_batch_runs_while_the_consumer_is_away():
    batches = arriving(0, 3, 4, 50).batch(3, timeout=2, collate=list)
    assert (await timeline(batches, [10]))[:2] == [(2, [0]), (12, [3, 4])]


async def test_a_slow_consumer_gets_full_batches_and_stops_the_input():
    calls = []
    batches = ap.count().map(lambda x: calls.append(x) or x).batch(4, timeout=1)
    async with batches.open() as it:
        for start in (0, 4):
            assert (await anext(it)).tolist() == list(range(start, start + 4))
            await asyncio.sleep(10)
    assert (len(calls), batches.cardinality()) == (8, math.inf)


async def test_drop_remainder_drops_only_what_the_end_cut_short():
    assert await arriving(0, 5, 6, 9).batch(2, timeout=2, drop_remainder=True, collate=list).to_list() == [[0], [5, 6]]
    failing = arriving(0, 1, 5, 9).map(fail_on(1, 9)).batch(3, timeout=2, drop_remainder=True, collate=list)
    assert await outcomes(failing) == [ERROR, [5], ERROR]


async def test_a_cancelled_read_loses_nothing():
    async with arriving(1, 2, 9).batch(3, timeout=4, collate=list).open() as it:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(it), 3)
        assert await read(it) == [[1, 2], [9]]


async def test_a_replay_keeps_the_boundaries_whatever_the_timing_is_now():
    def make(pause):
        numbers = ap.range(30).map(lambda x: asyncio.sleep(pause(x), x))
        return numbers.batch(4, timeout=1, collate=list).shuffle(4, seed=0)

    for count in range(1, 9):
        before, state = await state_after(make(lambda x: 2 * (x % 5 in (0, 2))), count)
        after = await outcomes(make(lambda x: 0), state=state)
        assert sorted(x for batch in before + after for x in batch) == list(range(30))
        assert sum(len(batch) < 4 for batch in after) >= 3


async def test_an_error_of_the_whole_pass_comes_through():
    source = ap.from_iterable(iter([1]))
    await source.to_list()
    with pytest.raises(ap.PipelineError, match="used up"):
        await source.batch(2, timeout=1).to_list()
