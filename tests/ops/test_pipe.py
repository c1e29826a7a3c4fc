"""`pipe`."""

import asyncio

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, fail_on, outcomes


async def test_a_pipe_is_driven_by_one_task_and_may_stop_early():
    tasks = set()

    async def pairs(elements):
        try:
            async with asyncio.timeout(60):
                async for x in elements:
                    tasks.add(asyncio.current_task())
                    if x > 3:
                        return
                    yield x, await anext(elements)
        finally:
            tasks.add(asyncio.current_task())

    assert await ap.count().pipe(pairs).to_list() == [(0, 1), (2, 3)]
    assert len(tasks) == 1


async def test_a_pipe_that_breaks_gives_one_error_and_ends():
    async def fragile(elements):
        async for x in elements:
            yield fail_on(2)(x)

    assert await outcomes(ap.range(5).pipe(fragile)) == [0, 1, ERROR]


async def test_a_failed_input_goes_around_the_generator():
    async def doubled(elements):
        async for x in elements:
            yield 2 * x

    assert await outcomes(ap.range(4).map(fail_on(1)).pipe(doubled)) == [0, ERROR, 4, 6]


async def test_the_generator_cannot_catch_an_error_of_the_whole_pass():
    async def forgiving(elements):
        try:
            async for x in elements:
                yield x
        except Exception:
            yield "caught"

    with pytest.raises(ap.DataError, match="ends after 2"):
        await ap.from_iterable(range(2)).assert_cardinality(3).pipe(forgiving).to_list()
