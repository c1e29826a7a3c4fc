"""`limits=`, `key=`, `fallback=` and the pauses that a server asks for, on the virtual clock where that can be."""

import asyncio
import collections
import pickle
import threading
import time

import aiohttp
import anyio
import httpx
import pytest

import asyncpipe as ap
from asyncpipe._util.backoff import retry_after_in_error
from asyncpipe.testing import assert_resumable
from tests.ops.timelines import now
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, until
from tests.support.quotas import Refused

virtual = pytest.mark.looptime


class Calls:
    """Notes when each call starts, and how many are under way. `errors` are raised in turn, by element."""

    def __init__(self, seconds=0.0, errors=None):
        self.seconds, self.errors = seconds, errors or {}
        self.began, self.starts, self.elements = now(), [], []
        self.running, self.most = collections.Counter(), collections.Counter()

    async def __call__(self, x):
        self.starts.append(round(now() - self.began, 3))
        self.elements.append(x)
        keys = None, str(x)[0]
        self.running.update(keys)
        self.most |= self.running
        try:
            await asyncio.sleep(self.seconds)
        finally:
            self.running.subtract(keys)
        if self.errors.get(str(x)):
            raise self.errors[str(x)].pop(0)
        return x


def busiest(starts, seconds):
    return max(sum(first <= other < first + seconds - 1e-3 for other in starts) for first in starts)


@virtual
@pytest.mark.parametrize("calls_at_once", [None, 8, ap.AUTOTUNE])
async def test_calls_are_spread_evenly_and_retries_count(calls_at_once):
    calls = Calls(errors={"1": [Boom()]})
    dataset = ap.range(4).map(calls, calls_at_once, limits=[ap.RateLimit(30, per=60)], retries=1, timeout=1)
    async with dataset.open() as it:
        assert [x async for x in it] == [0, 1, 2, 3]
    assert (calls.starts, calls.elements) == ([0, 2, 4, 6, 8], [0, 1, 1, 2, 3])
    assert (it.stats()[-1].retries, it.stats()[-1].self_time < 1) == (1, True)
    assert "(retries: 1)" in str(it.explain()) and it.explain().to_dict()["stages"][-1]["retries"] == 1


@virtual
@pytest.mark.parametrize(("options", "burst"), [({}, 5), ({"burst": 100}, 100), ({"burst": 500}, 500)])
async def test_no_stretch_of_time_has_more_than_the_rate(options, burst):
    calls = Calls()
    await ap.range(2000).map(calls, 64, limits=[ap.RateLimit(500, per=10, **options)]).to_list()
    assert (calls.starts.count(0), busiest(calls.starts, 10)) == (burst, 500)
    assert calls.starts[-1] <= 40


@virtual
async def test_a_stall_earns_no_burst():
    for dataset in (
        lambda fn: ap.range(60).map(fn, 8, buffer_size=200, limits=[ap.RateLimit(20)]),
        lambda fn: ap.range(60).throttle(20).map(fn, 8, buffer_size=200),
        lambda fn: ap.range(60).throttle(20).filter(lambda x: True).map(int).prefetch(50).map(fn, 8, sloppy=True),
    ):
        starts, opens = [], now() + 2.5

        async def call(x, starts=starts, opens=opens):
            starts.append(now())
            await asyncio.sleep(max(0.001, opens - now()))

        await dataset(call).to_list()
        assert busiest(starts, 0.1) <= 3


@virtual
async def test_costs_and_the_limit_that_binds():
    calls, requests, tokens = Calls(), ap.RateLimit(10), ap.RateLimit(100, cost=abs)
    async with ap.from_items([50, 50, 1, 0, 300, 50]).map(calls, 8, limits=[requests, tokens]).open() as it:
        await outcomes_of(it)
    assert calls.starts == pytest.approx([0, 0.5, 1, 1.1, 4.1, 5.1], abs=0.015)
    report = it.explain()
    assert (report.bottleneck, report.bound) == ("map(Calls)", "fixed setting")
    assert "waits for limits[1], RateLimit(100, per=1, cost=abs)" in report.advice[0]


async def outcomes_of(it):
    return [x async for x in it]


@virtual
@pytest.mark.parametrize(("refund", "seconds"), [(0, 100), (90, 10), (-100, 200)])
async def test_a_refund_gives_back_or_charges_more(refund, seconds):
    tokens = ap.RateLimit(6000, per=60, cost=lambda _: 100)

    async def call(x):
        await asyncio.sleep(0.01)
        tokens.refund(refund)

    began = now()
    await ap.range(101).map(call, 8, limits=[tokens]).to_list()
    assert now() - began == pytest.approx(seconds, rel=0.03)


@virtual
async def test_pipelines_share_a_limit_and_small_costs_do_not_starve_a_large_one():
    limit, small, large = ap.RateLimit(100, cost=abs), Calls(), Calls()
    await asyncio.gather(
        ap.from_items([1] * 1000).map(small, 8, limits=[limit]).to_list(),
        ap.from_items([50] * 3).map(large, 8, limits=[limit]).to_list(),
    )
    assert large.starts[-1] < 3
    assert busiest(small.starts + large.starts * 50, 1) <= 100
    assert small.starts[-1] <= 11.5 + 3 * 0.5, "each large cost may leave half a second unused"


@virtual
async def test_a_stage_that_waits_for_its_own_limit_does_not_hold_up_a_shared_one():
    shared, slow, quick = ap.RateLimit(10), Calls(), Calls()
    await asyncio.gather(
        ap.range(2).map(slow, 2, limits=[shared, ap.RateLimit(1, per=60)]).to_list(),
        ap.range(50).map(quick, 2, limits=[shared]).to_list(),
    )
    assert (quick.starts[-1], slow.starts[-1]) == (pytest.approx(5, abs=0.2), pytest.approx(60, abs=0.2))


@pytest.mark.parametrize("executor", ["inline", "thread", "process", "auto"])
def test_a_limit_holds_on_each_executor_and_across_threads(executor):
    limit, began = ap.RateLimit(100), time.monotonic()
    dataset = ap.range(15).map(abs, 2, executor=executor, limits=[limit])
    other = threading.Thread(target=list, args=[dataset])
    other.start()
    assert list(dataset) == list(range(15))
    other.join()
    assert time.monotonic() - began > 0.27


def test_a_copy_is_a_quota_of_its_own_and_use_does_not_change_it():
    limit = ap.RateLimit(1, per=1000)
    before = pickle.dumps(limit)
    for each in limit, pickle.loads(before):
        assert list(ap.range(1).map(abs, limits=[each])) == [0]
    assert pickle.dumps(limit) == before


@virtual
@pytest.mark.parametrize("make", [asyncio.Semaphore, asyncio.BoundedSemaphore, anyio.CapacityLimiter, anyio.Semaphore])
async def test_semaphores_are_shared_in_any_order_and_given_back(make):
    first, second, calls = make(3), make(3), Calls(1, {"2": [Boom()]})
    one = ap.range(9).map(calls, 8, limits=[first, second], retries=ap.Retry(1, backoff=0), timeout=1.5)
    await one.map(calls, 8, limits=[second, first, second]).to_list()
    assert (calls.most[None], len(calls.starts)) == (3, 19)
    async with one.open() as it:
        await anext(it)
    async with asyncio.timeout(0.5):
        await ap.range(3).map(Calls(0.4), 3, limits=[first, second]).to_list()


@virtual
async def test_waiting_for_a_limit_does_not_make_the_map_read_far_ahead():
    async with ap.count().map(Calls(0.05), ap.AUTOTUNE, limits=[ap.RateLimit(50)]).open() as it:
        for _ in range(1500):
            await anext(it)
    assert it.stats()[0].elements < 1600


@virtual
async def test_a_call_for_a_batch_costs_one_or_the_sum():
    for limit, starts in (ap.RateLimit(1), [0, 1, 2]), (ap.RateLimit(1, cost=lambda _: 2), [0, 8, 12]):
        calls = Calls()
        await ap.range(10).map_batches(calls, 4, 2, limits=[limit]).to_list()
        assert calls.starts == starts


async def test_random_map_gives_the_element_to_cost_key_and_fallback():
    seen = []
    limit = ap.RateLimit(1e6, cost=lambda x: seen.append(x) or 1)
    dataset = ap.range(1).random_map(lambda x, rng: 1 / x, limits=[limit], key=seen.append, fallback=lambda _, x: [x])
    assert (await dataset.to_list(), seen) == ([[0]], [0, 0])


@pytest.mark.parametrize(
    "options",
    [
        {"limits": [ap.RateLimit(1e6, cost=fail_on(2))]},
        {"limits": [ap.RateLimit(1e6, cost=lambda x: -1 if x == 2 else 1)]},
        {"limits": [ap.RateLimit(1e6, cost=lambda x: None if x == 2 else 1)]},
        {"key": fail_on(2)},
        {"key": lambda x: [] if x == 2 else x},
    ],
)
async def test_a_cost_or_a_key_that_fails_is_its_elements_error(options):
    calls = Calls()
    assert await outcomes(ap.range(4).map(calls, 2, retries=2, **options), Exception) == [0, 1, ERROR, 3]
    assert calls.elements == [0, 1, 3]


@virtual
@pytest.mark.parametrize(("per_key", "seconds"), [(1, 40), (2, 30)])
@pytest.mark.parametrize("sloppy", [False, True])
async def test_calls_of_one_key_start_in_order_and_those_that_wait_hold_no_slot(per_key, seconds, sloppy):
    calls, pages = Calls(1), [f"{host}{page:02}" for host in "abc" for page in range(40)]
    results = (
        await ap.from_items(pages).map(calls, 4, key=lambda page: page[0], per_key=per_key, sloppy=sloppy).to_list()
    )
    assert sorted(results) == pages and (sloppy or results == pages)
    assert sorted(calls.elements, key=lambda page: page[0]) == pages
    assert (calls.most["a"], calls.most["c"], calls.most[None]) == (per_key, per_key, min(4, 3 * per_key))
    assert now() - calls.began <= 1.05 * seconds


@virtual
async def test_a_key_is_held_through_retries():
    calls = Calls(errors={"a1": [Boom(), Boom()]})
    await ap.from_items(["a1", "a2", "b1"]).map(calls, 4, key=lambda x: x[0], retries=2).to_list()
    assert calls.elements == ["a1", "b1", "a1", "a1", "a2"]


def aiohttp_error(headers):
    return aiohttp.ClientResponseError(None, (), status=503, headers=headers)


def httpx_error(headers):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(429, headers=headers))


@virtual
@pytest.mark.parametrize("make", [aiohttp_error, httpx_error])
@pytest.mark.parametrize("calls_at_once", [1, 3])
async def test_retry_after_pauses_all_calls_for_no_less_than_it_says(make, calls_at_once):
    calls = Calls(1, {"3": [make({"Retry-After": "30"})]})
    dataset = ap.range(20).map(calls, calls_at_once, buffer_size=50, retries=ap.Retry(1, max_backoff=1))
    assert await dataset.to_list() == list(range(20))
    refused_at = calls.starts[3] + 1
    assert [start for start in calls.starts if refused_at < start < refused_at + 30] == []
    assert calls.starts.count(refused_at) < calls_at_once  # Others may have ended at that instant, just before it.
    assert calls.starts[calls.elements.index(3, 4)] == refused_at + 30
    assert calls.most[None] == calls_at_once


def test_threads_pause_too():
    starts = []

    def call(x):
        starts.append(time.monotonic())
        if len(starts) == 3:
            raise Refused(0.2)

    list(ap.range(20).map(call, 1, buffer_size=50, retries=1))
    assert starts[3] - starts[2] >= 0.2


@virtual
async def test_when_narrows_and_delay_replaces_the_header():
    retry = ap.Retry(3, backoff=0, when=lambda error: error.status != 400, delay=lambda error: {1: 7}.get(error.status))
    calls = Calls(errors={"0": [Refused(99, 500)], "1": [Refused(99, 400)], "2": [Refused(99, 1)]})
    assert await outcomes(ap.range(4).map(calls, retries=retry), Refused) == [0, ERROR, 2, 3]
    assert (calls.elements, calls.starts) == ([0, 0, 1, 2, 2, 3], [0, 0, 0, 0, 7, 7])


@virtual
async def test_a_delay_pauses_the_other_calls_also_without_retries():
    calls = Calls(errors={"0": [Boom()]})
    assert await outcomes(ap.range(2).map(calls, retries=ap.Retry(0, delay=lambda error: 7))) == [ERROR, 1]
    assert calls.starts == [0, 7]


@pytest.mark.parametrize("retry", [ap.Retry(when=lambda error: error.status), ap.Retry(delay=lambda error: "soon")])
async def test_a_retrys_function_that_fails_is_the_elements_error(retry):
    async with ap.range(2).map(fail_on(0), 2, retries=retry).open() as it:
        with pytest.raises((AttributeError, TypeError)) as caught:
            await anext(it)
        assert (type(caught.value.__context__), await anext(it)) == (Boom, 1)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_parallel_calls": 3}, {"num_parallel_calls": 3, "sloppy": True}, {"executor": "process"}],
    ids=str,
)
async def test_a_fallback_gives_the_result_after_the_last_attempt_or_raises(options, is_async):
    def plain(error, x):
        if x == 4:
            raise KeyError(x)
        if x == 5:
            raise error
        return f"{type(error).__name__} {x}"

    async def later(error, x):
        await asyncio.sleep(0.001)
        return plain(error, x)

    def invert(x):
        return 1 // (x not in (2, 4, 5))

    retry = ap.Retry(1, backoff=0)
    dataset = ap.range(7).map(fail_on(1)).map(invert, fallback=later if is_async else plain, retries=retry, **options)
    found = []
    await dataset.ignore_errors(on_error=lambda error, x: found.append((type(error), x))).map(found.append).to_list()
    failures = [(Boom, 1), (KeyError, 4), (ZeroDivisionError, 5)]
    assert collections.Counter(found) == collections.Counter([1, 1, 1, "ZeroDivisionError 2", *failures])


async def test_a_fallback_of_map_batches_gets_each_element_and_all_of_it_resumes():
    async def fallback(error, x):
        await asyncio.sleep(0)
        return -x

    halves = ap.range(6).map_batches(lambda group: list(map(fail_on(4), group)), 3, fallback=fallback)
    assert await halves.to_list() == [0, 1, 2, -3, -4, -5]
    options = {"fallback": fallback, "key": lambda x: x % 3, "limits": [ap.RateLimit(1e6)]}
    await assert_resumable(lambda: ap.range(20).map(fail_on(3, 4, 11), 4, **options).shuffle(5, seed=0))


async def test_closing_cancels_a_fallback_and_a_wait_for_a_limit():
    entered = []

    async def fallback(error, x):
        entered.append(x)
        await asyncio.Event().wait()

    async with ap.range(3).map(fail_on(0), 2, fallback=fallback, limits=[ap.RateLimit(1, per=999)]).open() as it:
        read = asyncio.ensure_future(anext(it, None))
        await until(lambda: entered)
    assert await read is None


async def test_a_cache_notices_another_fallback(tmp_path):
    def cached(fallback):
        return ap.range(1).map(fail_on(0), fallback=fallback).cache(tmp_path).to_list()

    assert await cached(lambda error, x: "a") == ["a"]
    with pytest.warns(ap.PipelineWarning, match="anew"):
        assert await cached(lambda error, x: "b") == ["b"]


@pytest.mark.parametrize(
    ("build", "error", "name"),
    [
        (lambda: ap.RateLimit(0), ValueError, "rate"),
        (lambda: ap.RateLimit(1, per="minute"), TypeError, "per"),
        (lambda: ap.RateLimit(1, burst=-1), ValueError, "burst"),
        (lambda: ap.RateLimit(1, cost=5), TypeError, "cost"),
        (lambda: ap.RateLimit(1, cost=asyncio.sleep), TypeError, "cost must be a plain"),
        (lambda: ap.RateLimit(1).refund(float("nan")), ValueError, "units"),
        (lambda: ap.Retry(when=True), TypeError, "when"),
        (lambda: ap.Retry(delay=asyncio.sleep), TypeError, "delay must be a plain"),
        (lambda: ap.range(1).map(abs, limits=[5]), TypeError, "limits"),
        (lambda: ap.range(1).map(abs, limits=[threading.Semaphore()]), TypeError, "not threading.Semaphore"),
        (lambda: ap.range(1).map(abs, fallback=lambda error: 0), TypeError, r"fallback\(error, element\)"),
        (lambda: ap.range(1).map(abs, key="host"), TypeError, "key"),
        (lambda: ap.range(1).map(abs, per_key=2), ValueError, "per_key needs key"),
        (lambda: ap.range(1).map_and_batch(abs, 2, key=abs, per_key=0), ValueError, "per_key"),
    ],
)
def test_bad_arguments_are_named(build, error, name):
    with pytest.raises(error, match=name):
        build()


@virtual
@pytest.mark.parametrize(("true_cost", "latency"), [(250, 2), (500, 5), (1000, 2)])
async def test_refunds_let_a_long_job_use_its_whole_quota(true_cost, latency):
    tokens, calls = ap.RateLimit(30_000, per=60, cost=lambda _: 1000), Calls(latency)

    async def call(x):
        await calls(x)
        tokens.refund(1000 - true_cost)

    await ap.range(400).map(call, 64, sloppy=True, limits=[tokens]).to_list()
    held = latency / 60 * (1000 / true_cost - 1)  # The share of the quota that the calls under way have yet to refund.
    assert 0.98 / (1 + held) < 199 * true_cost / (calls.starts[-1] - calls.starts[200]) / 500 < 1.01
    assert busiest(calls.starts, 60) * true_cost <= 30_000 + 1000


@virtual
async def test_a_charge_on_an_idle_limit_counts():
    limit, calls = ap.RateLimit(100), Calls()
    limit.refund(-200)
    await ap.range(1).map(calls, limits=[limit]).to_list()
    assert calls.starts == [pytest.approx(2, abs=0.02)]


def test_a_refund_to_a_copy_that_nothing_uses_warns():
    with pytest.warns(ap.PipelineWarning, match="as in a worker process"):
        pickle.loads(pickle.dumps(ap.RateLimit(5))).refund(1)


@virtual
async def test_a_stage_that_needs_two_busy_limits_gets_its_turns():
    first, second = ap.RateLimit(50), ap.RateLimit(37)
    counters = [(Calls(), limits) for limits in ([first], [second], [first, second])]
    passes = [asyncio.ensure_future(ap.range(999).map(calls, 4, limits=limits).to_list()) for calls, limits in counters]
    await asyncio.sleep(8)
    for each in passes:
        each.cancel()
    await asyncio.wait(passes)
    alone, other, both = (len(calls.starts) for calls, _ in counters)
    assert both > 60 and 380 < alone + both <= 401 and 280 < other + both <= 297


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"key": lambda x: x.host}, {"limits": [ap.RateLimit(9, cost=len)]}, {"retries": ap.Retry(when=lambda e: e.code)}],
)
async def test_a_fallback_hides_no_mistake_in_the_maps_other_functions(options, is_batched):
    def fail(_):
        raise Boom

    options = {**options, "fallback": lambda error, x: None}
    dataset = ap.range(3).map_batches(fail, 2, **options) if is_batched else ap.range(3).map(fail, **options)
    assert await outcomes(dataset, (AttributeError, TypeError)) == [ERROR] * 3


@virtual
async def test_no_more_fallbacks_than_calls_run_at_once():
    calls = Calls(1)
    dataset = ap.range(30).map(
        fail_on(*range(30)), 2, executor="inline", buffer_size=50, fallback=lambda _, x: calls(x)
    )
    assert (await dataset.to_list(), calls.most[None]) == (list(range(30)), 2)


async def test_explain_names_the_keys_if_they_bind():
    async with ap.range(30).map(Calls(0.02), 8, key=lambda _: 0).open() as it:
        assert len([x async for x in it]) == 30
    assert "waits for its keys" in str(it.explain()) and any("per_key" in advice for advice in it.explain().advice)


def test_aiohttps_retry_after_comes_back_from_a_worker_process():
    def refuse(_):
        import multidict

        headers = multidict.CIMultiDictProxy(multidict.CIMultiDict({"Retry-After": "7"}))
        raise aiohttp.ClientResponseError(None, (), status=429, headers=headers)

    seconds = ap.range(1).map(refuse, executor="process", fallback=lambda error, _: retry_after_in_error(error))
    assert list(seconds) == [7]


async def test_a_keyed_map_that_has_no_memory_to_spare_still_makes_the_call_that_its_reader_waits_for():
    async def make(x):
        await asyncio.sleep(0.001 * (x % 3))
        return bytes(10 if x < 4 else 1_000_000)

    for pause in range(4):
        dataset = (
            ap.range(30).map(make, ap.AUTOTUNE, key=lambda x: x % 2).with_options(ram_budget=100_000, max_run_length=5)
        )
        async with dataset.open() as it, asyncio.timeout(20):
            for _ in range(30):
                await anext(it)
                await asyncio.sleep(0.001 * pause)
