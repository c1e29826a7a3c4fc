"""`throttle` and `batch(timeout=)`, on the virtual clock."""

import asyncio
import math

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read, state_after

pytestmark = pytest.mark.looptime


def now():
    return asyncio.get_running_loop().time()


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


async def timeline(dataset, pauses=(), **how):
    """When each outcome came, and last the end. After each, the consumer takes the next of `pauses`."""
    start, events, pauses = now(), [], iter(pauses)
    async with dataset.open(**how) as it:
        while step := await read(it, 1):
            events.append((round(now() - start, 3), step[0]))
            await asyncio.sleep(next(pauses, 0))
        return [*events, (round(now() - start, 3), "end")]


async def times(dataset, pauses=(), **how):
    return [time for time, _ in await timeline(dataset, pauses, **how)]


async def test_throttle_spaces_elements_and_not_the_end():
    assert await times(ap.range(4).map(fail_on(1)).throttle(2)) == [0, 0.5, 1, 1.5, 1.5]
    assert ap.range(4).throttle(2).cardinality() == 4


async def test_a_pause_earns_one_burst_and_no_more():
    assert await times(ap.range(9).throttle(1, burst=3), [0, 0, 0, 100]) == [0, 0, 0, 1, 101, 101, 101, 102, 103, 103]


async def test_the_time_of_a_slow_input_counts_toward_the_interval():
    assert await times(ap.range(3).map(lambda x: asyncio.sleep(0.4)).throttle(1)) == [0.4, 1.4, 2.4, 2.4]


async def test_the_rate_holds_across_rounds_but_each_inner_dataset_has_its_own():
    async def inner(_):  # a plain one would run on a thread, which the virtual clock does not wait for
        return ap.range(2).throttle(1)

    assert await times(ap.range(2).throttle(1).repeat(2)) == [0, 1, 2, 3, 3]
    merged = ap.range(2).parallel_interleave(inner, 2)
    assert await times(merged) == [0, 0, 1, 1, 1]


async def test_throttle_paces_a_parallel_map_but_not_its_retries():
    starts = []

    async def call(x):
        starts.append(round(now() - start, 3))
        if len(starts) == 1:
            raise Boom
        await asyncio.sleep(10)

    start = now()
    await ap.range(3).throttle(1).map(call, 8, retries=ap.Retry(1, backoff=0)).to_list()
    assert starts == [0, 0, 1, 2]


async def test_skipped_and_replayed_elements_do_not_wait_and_the_rate_may_change():
    assert await times(ap.range(100).throttle(1).skip(98)) == [0, 1, 1]
    before, state = await state_after(ap.range(30).shuffle(20, seed=0), 10)
    *events, (end, _) = await timeline(ap.range(30).throttle(1).shuffle(20, seed=0), state=state)
    assert (sorted(before + [x for _, x in events]), end) == (list(range(30)), 0)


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
