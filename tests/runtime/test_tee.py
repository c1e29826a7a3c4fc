"""`tee`: one pass, several readers."""

import asyncio
import weakref

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, fail_on, outcomes, read, settle


async def test_each_element_is_computed_once_and_each_branch_gets_every_error():
    calls = []
    dataset = ap.range(500).map(lambda x: calls.append(x) or x).map(fail_on(7))
    async with dataset.tee(3, buffer_size=5) as branches:
        found = await asyncio.gather(*map(read, branches))
    assert found == [[ERROR if x == 7 else x for x in range(500)]] * 3 and calls == list(range(500))


@pytest.mark.parametrize("size", [1, 10])
@pytest.mark.parametrize("leaving", ["closed", "dropped"])
async def test_the_lead_is_bounded_until_the_slow_branch_has_left(size, leaving):
    calls, found = [], []

    async def rush(branch):
        async for x in branch:
            found.append(x)

    async with ap.range(100).map(lambda x: calls.append(x) or x).tee(buffer_size=size) as (fast, slow):
        rushing = asyncio.ensure_future(rush(fast))
        for given in range(4):
            await settle()
            assert len(found) == len(calls) == given + size
            await anext(slow)
        if leaving == "closed":
            await slow.aclose()
            assert await read(slow) == []
        del slow
        await rushing
    assert found == list(range(100))


async def test_elements_that_all_have_read_are_freed():
    class Element:
        pass

    alive = weakref.WeakSet()

    def make(_):
        alive.add(element := Element())
        return element

    async with ap.count().map(make).tee(3, buffer_size=8) as (left, right, closed):
        await closed.aclose()
        for _ in range(300):
            await anext(left), await anext(right)
        assert len(alive) <= 16


async def test_each_branch_saves_its_own_place():
    dataset = ap.range(40).shuffle(6, seed=0).map(fail_on(3))
    whole = await outcomes(dataset)
    error = whole.index(ERROR)
    async with dataset.tee(4) as branches:
        for branch, count in zip(branches, [0, error + 1, error + 2, None], strict=True):
            await read(branch, count)
    for branch, start in zip(branches, [0, error, error + 2, 40], strict=True):
        assert await outcomes(dataset, state=branch.save()) == whole[start:]
    async with dataset.tee(state=branches[2].save()) as resumed:
        assert [await read(branch) for branch in resumed] == [whole[error + 2 :]] * 2


async def test_cancelling_a_read_loses_nothing_for_any_branch():
    source = asyncio.Queue()
    async with ap.from_queue(source).tee() as (left, right):
        first, second = asyncio.ensure_future(anext(left)), asyncio.ensure_future(anext(right))
        await settle()
        first.cancel()
        source.put_nowait("a")
        assert (await second, await anext(left)) == ("a", "a")


async def test_an_error_of_the_pass_and_a_drain_reach_every_branch():
    async with ap.range(2).assert_cardinality(3).tee() as branches:
        assert [await read(branch, catch=ap.DataError) for branch in branches] == [[0, 1, ERROR]] * 2
    async with ap.count().prefetch(4).tee() as (left, right):
        await anext(left)
        right.drain()
        assert [0, *await read(left)] == await read(right)


async def test_closing_the_last_branch_closes_the_pass():
    closed = []

    def source():
        try:
            yield from range(10**9)
        finally:
            closed.append(True)

    async with ap.from_iterable(source).tee() as (left, right):
        await anext(left)
        await left.aclose()
        assert not closed
        await right.aclose()
        assert closed


@pytest.mark.looptime
async def test_waiting_for_a_branch_that_is_never_read_warns():
    async with ap.count().tee(buffer_size=2) as (left, _right):
        with pytest.warns(ap.PipelineWarning, match="never been read"), pytest.raises(TimeoutError):
            await asyncio.wait_for(read(left), 60)


@pytest.mark.parametrize("arguments", [{"count": 0}, {"buffer_size": 0}, {"state": "text"}])
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        ap.range(3).tee(**arguments)


@pytest.mark.parametrize("waits_for", ["the source", "room"])
async def test_closing_a_branch_ends_its_pending_read(waits_for):
    dataset = ap.from_queue(asyncio.Queue()) if waits_for == "the source" else ap.count()
    async with dataset.tee(buffer_size=2) as (left, _right), asyncio.timeout(20):
        reading = asyncio.ensure_future(read(left))
        await settle()
        await left.aclose()
        assert await reading == ([] if waits_for == "the source" else [0, 1])


async def test_a_plain_with_or_for_is_told_what_to_write():
    tee = ap.range(3).tee()
    with pytest.raises(TypeError, match="async with dataset.tee"), tee:
        pass
    with pytest.raises(TypeError, match="async with dataset.tee"):
        left, right = tee
    async with tee as (left, right):
        for plain in list, next:
            with pytest.raises(TypeError, match="`async for`"):
                plain(left)
        with pytest.raises(ap.PipelineError, match="open already"):
            await tee.__aenter__()
        assert [x async for x in left] == [x async for x in right] == [0, 1, 2]
