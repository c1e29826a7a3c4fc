"""The live tuner, by a virtual clock, where calls fail because of the load or for other reasons."""

import asyncio
import collections
import random
from types import SimpleNamespace

import pytest

import asyncpipe as ap

LATENCY = 0.05
WANTED = 500  # The elements a second that the consumer would take, which needs 25 calls at once.

every_seed = pytest.mark.parametrize("seed", range(3))


def settled(machine, fails, seed, settling=10.0, seconds=10.0):
    """The good and the failed calls a second, if `fails(row, calls under way, random number)` says which fail."""
    draws = random.Random(seed)
    under_way = 0
    counts = collections.Counter()

    async def fetch(row):
        nonlocal under_way
        under_way += 1
        has_failed = fails(row, under_way, draws.random())
        await asyncio.sleep(LATENCY * draws.uniform(0.9, 1.1))
        under_way -= 1
        counts[bool(has_failed)] += 1
        if has_failed:
            raise ConnectionError(row)

    async def consume():
        async with ap.count().map(fetch, ap.AUTOTUNE).ignore_errors().batch(5).open() as it:
            async for _ in it:
                await asyncio.sleep(5 / WANTED)

    async def main():
        consuming = asyncio.create_task(consume())
        await asyncio.sleep(settling)
        counts.clear()
        await asyncio.sleep(seconds)
        assert consuming.cancel()
        await asyncio.wait([consuming])

    machine.run(main())
    return SimpleNamespace(good=counts[False] / seconds, failed=counts[True] / seconds)


@every_seed
@pytest.mark.parametrize(("bad", "period"), [(20, 2000), (20, 500), (20, 100), (50, 300), (100, 2000), (300, 1000)])
def test_runs_of_bad_rows_cost_few_calls(machine, seed, bad, period):
    seen = settled(machine, lambda row, calls, draw: row % period >= period - bad, seed)
    assert seen.good > 0.8 * WANTED


@every_seed
@pytest.mark.parametrize(("down", "period"), [(0.1, 1), (0.3, 3)])
def test_short_outages_cost_few_calls(machine, seed, down, period):
    seen = settled(machine, lambda row, calls, draw: machine.now % period > period - down, seed)
    assert seen.good > 0.8 * WANTED


@every_seed
def test_calls_come_back_after_an_outage_from_the_start(machine, seed):
    seen = settled(machine, lambda row, calls, draw: machine.now < 5, seed, settling=8.0, seconds=2.0)
    assert seen.good > 0.9 * WANTED


@every_seed
def test_runs_of_bad_rows_neither_hide_a_limit_nor_lower_it(machine, seed):
    seen = settled(machine, lambda row, calls, draw: calls > 16 or row % 500 >= 480, seed)
    assert seen.good > 0.8 * 16 / LATENCY
    assert seen.failed < 0.15 * seen.good


@every_seed
@pytest.mark.parametrize("capacity", [10, 20])
def test_a_server_that_sheds_its_excess_is_not_flooded(machine, seed, capacity):
    seen = settled(machine, lambda row, calls, draw: draw > capacity / calls, seed)
    assert seen.good > 0.7 * capacity / LATENCY
    assert seen.failed < 0.5 * seen.good


@every_seed
def test_failures_that_grow_slowly_with_the_calls_do_not_become_the_usual_ones(machine, seed):
    seen = settled(machine, lambda row, calls, draw: draw < calls / 80, seed, seconds=20.0)
    assert seen.good > 0.4 * 20 / LATENCY  # At best 20 of 40 calls succeed.
    assert seen.failed < seen.good


@every_seed
@pytest.mark.parametrize("cooling", [0.2, 1.0])
@pytest.mark.parametrize("strict_from", [0.0, 3.0])
def test_a_server_that_refuses_everything_for_a_while_gets_that_while(machine, seed, cooling, strict_from):
    refuses_until = 0.0

    def fails(row, calls, draw):
        nonlocal refuses_until
        if machine.now >= max(refuses_until, strict_from) and calls > 20:
            refuses_until = machine.now + cooling
        return machine.now < refuses_until

    seen = settled(machine, fails, seed, seconds=20.0)
    assert seen.good > 0.5 * 20 / LATENCY
    assert seen.failed < 0.25 * seen.good


@every_seed
def test_a_server_with_a_quota_for_each_second_is_not_flooded(machine, seed):
    used = collections.Counter()

    def fails(row, calls, draw):
        used[int(machine.now)] += 1
        return used[int(machine.now)] > 200

    seen = settled(machine, fails, seed, seconds=20.0)
    assert seen.good > 0.7 * 200
    assert seen.failed < 2 * seen.good
