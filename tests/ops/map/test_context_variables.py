"""Each call of a parallel map starts from the opener's context variables, and keeps what it sets."""

import asyncio
import contextvars
import decimal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import Boom

TENANT = contextvars.ContextVar("tenant", default=None)


def swap(x):
    inherited = TENANT.get()
    TENANT.set(np.full(2, x))  # Comparing arrays gives no bool.
    return inherited


async def swap_later(x):
    await asyncio.sleep(0)
    return swap(x)


@pytest.mark.parametrize("count", [6, 60])
@pytest.mark.parametrize("how", ["coroutine", "sloppy", "thread", "pool", "fallback", "after an inline map", "batches"])
async def test_what_a_call_sets_stays_with_it(count, how):
    def fail(x):
        raise Boom(x)

    TENANT.set(opener := np.zeros(2))
    numbers = ap.range(count)
    with ThreadPoolExecutor(2) as pool:
        dataset = {
            "coroutine": numbers.map(swap_later, 2),
            "sloppy": numbers.map(swap_later, ap.AUTOTUNE, sloppy=True),
            "thread": numbers.map(swap, 2),
            "pool": numbers.map(swap, executor=pool),
            "fallback": numbers.map(fail, 2, fallback=lambda _, x: swap(x)),
            "after an inline map": numbers.map(lambda x: (swap(x), x)[1]).map(swap_later, 2),
            "batches": numbers.map_batches(lambda xs: [swap(0)] * len(xs), 2, 2),
        }[how]
        assert [seen is opener for seen in await dataset.to_list()] == [True] * count
    assert TENANT.get() is opener


def test_what_a_call_sets_in_a_worker_process_stays_with_it():
    def swap_precision(x):
        inherited = decimal.getcontext().prec
        decimal.setcontext(decimal.Context(prec=x + 100))
        return inherited

    assert list(ap.range(40).map(swap_precision, 1, executor="process")) == [decimal.DefaultContext.prec] * 40


async def test_the_opener_counts_and_not_the_first_reader():
    async def read_as_another(it):
        TENANT.set("reader")
        return await anext(it)

    TENANT.set("opener")
    async with ap.range(30).map(swap_later, 2).open() as it:
        assert await asyncio.create_task(read_as_another(it)) == "opener"


@pytest.mark.parametrize("operator", ["map", "interleave"])
@pytest.mark.parametrize("needs_loop", [asyncio.get_running_loop, asyncio.get_event_loop])
async def test_a_plain_function_that_needs_the_loop_is_told_what_to_write(operator, needs_loop):
    numbers, fn = ap.range(3), lambda _: needs_loop()
    with pytest.raises(RuntimeError) as raised:
        await (numbers.map(fn, 2) if operator == "map" else numbers.interleave(fn, 2, num_parallel_calls=2)).to_list()
    assert "async def" in raised.value.__notes__[0]


async def test_a_coroutine_sees_what_the_plain_function_that_returned_it_has_set():
    async def query():
        return TENANT.get()

    def call(x):
        TENANT.set(x)
        return query()

    assert await ap.range(30).map(call, 2).to_list() == list(range(30))


@pytest.mark.parametrize("count", [6, 60])
async def test_a_value_that_only_equals_the_openers_stays_with_its_call(count):
    async def call(_):
        inherited = TENANT.get()
        TENANT.set([])
        return inherited is opener

    TENANT.set(opener := [])
    assert await ap.range(count).map(call, 2).to_list() == [True] * count


@pytest.mark.looptime
@pytest.mark.parametrize(("count", "calls"), [(6, 1), (60, 1), (6, None)])
async def test_closing_cancels_a_call_after_one_whose_task_group_has_failed(count, calls):
    async def fail():
        raise Boom

    async def call(x):
        if x:
            await asyncio.sleep(3600)
        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())

    began = asyncio.get_running_loop().time()
    async with ap.range(count).map(call, calls).prefetch(2).open() as it:
        await anext(it)
        await asyncio.sleep(1)
    assert asyncio.get_running_loop().time() - began == pytest.approx(1, abs=0.1)
