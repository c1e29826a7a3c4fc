"""`throttle`, on the virtual clock."""

import asyncio

import pytest

import asyncpipe as ap
from tests.ops.timelines import now, timeline, times
from tests.support.helpers import Boom, fail_on, state_after

pytestmark = pytest.mark.looptime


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


@pytest.mark.parametrize("rate", [3, 700, 50_000])
async def test_any_rate_is_reached_also_by_readers_that_share_it(rate):
    shared = ap.range(300).throttle(rate)

    async def inner(_):
        return shared

    for dataset in shared.repeat(4), ap.range(4).parallel_interleave(inner, 4):
        assert (await times(dataset))[-1] == pytest.approx(1199 / rate, abs=0.003)
