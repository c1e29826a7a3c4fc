"""`AUTOTUNE`, by a virtual clock, against servers that limit a rate and say so only by refusing calls."""

import asyncio
import random
import re

import pytest

import asyncpipe as ap
from tests.support.quotas import RETRY_AFTER, FixedWindow, Refused, Server, SlidingWindow, TokenBucket

SECONDS = 60


def run(machine, call, count, calls=ap.AUTOTUNE, **options):
    """Returns the seconds and the report. No element may be given up."""

    async def main():
        loop = asyncio.get_running_loop()
        began = loop.time()
        async with ap.range(count).map(call, calls, **{"retries": 5, **options}).open() as it:
            assert sorted([x async for x in it]) == list(range(count))
        return loop.time() - began, it.explain()

    return machine.run(main())


def refused_share(server):
    return server.refused / (server.refused + server.accepted)


@pytest.mark.parametrize(("latency", "sloppy"), [(0.03, False), (0.3, True)])
@pytest.mark.parametrize("retry_after", RETRY_AFTER)
@pytest.mark.parametrize(("rate", "burst"), [(20, 20), (100, 100), (100, 20)])
def test_most_of_a_hidden_rate_is_used_and_little_is_refused(rate, burst, retry_after, latency, sloppy, machine):
    server = Server(TokenBucket(rate, burst), retry_after, latency)
    seconds, _ = run(machine, server.call, rate * SECONDS, sloppy=sloppy)
    assert SECONDS / seconds >= 0.85 and refused_share(server) < 0.05


@pytest.mark.parametrize("retry_after", RETRY_AFTER)
@pytest.mark.parametrize("window", [FixedWindow, SlidingWindow])
def test_a_server_that_counts_in_windows(window, retry_after, machine):
    server = Server(window(100, 1), retry_after)
    seconds, _ = run(machine, server.call, 100 * SECONDS)
    assert SECONDS / seconds >= 0.85 and refused_share(server) < 0.05


def test_explain_names_the_server_and_its_rate(machine):
    server = Server(TokenBucket(100, 20), "exact")
    _, report = run(machine, server.call, 3000)
    assert 90 <= int(re.search(r"refuses more than about (\d+)", " ".join(str(report).split()))[1]) <= 110
    assert report.bottleneck == "map(call)" and any("RateLimit" in advice for advice in report.advice)


@pytest.mark.parametrize(("before", "after"), [(50, 200), (200, 50)])
def test_a_quota_that_changes_is_followed(before, after, machine):
    server = Server(TokenBucket(before, 20), "exact")

    async def call(x):
        if x == before * 20:
            server.quota.rate = after
        return await server.call(x)

    seconds, _ = run(machine, call, before * 20 + after * SECONDS)
    assert (20 + SECONDS) / seconds >= 0.8 and refused_share(server) < 0.05


@pytest.mark.parametrize("share", [0.02, 0.1])
def test_refusals_that_come_at_any_rate_do_not_bring_it_to_a_crawl(share, machine):
    dice = random.Random(0)

    async def call(x):
        await asyncio.sleep(0.05)
        if dice.random() < share:
            raise Refused
        return x

    fixed, _ = run(machine, call, 5000, 16, retries=8)
    assert run(machine, call, 5000, retries=8)[0] < fixed


@pytest.mark.parametrize("seed", [0, 3])
def test_rare_refusals_at_any_rate_do_not_take_the_rate_down_step_by_step(seed, machine):
    dice = random.Random(seed)

    async def call(x):
        await asyncio.sleep(dice.uniform(0.2, 1.8))
        if (luck := dice.random()) < 0.08:
            raise Refused(1) if luck < 0.01 else Refused(status=503)
        return x

    seconds, _ = run(machine, call, 2000, sloppy=True, retries=ap.Retry(8, backoff=0.02))
    assert seconds < 2000 / 24, "a fixed 32 calls at once take about so long"
