"""`ram_budget` bounds what whole pipelines hold, whatever their elements look like."""

import asyncio

import pytest

import asyncpipe as ap
from tests.elements.shapes import MB, SHAPES, Box, data

BUDGET = 16
pytestmark = pytest.mark.looptime


async def made_ahead(make, taken, *, waits):
    """How many more elements are made than a consumer takes before it stalls."""
    made = 0

    async def load(index):
        nonlocal made
        if waits:
            await asyncio.sleep(0.02)
        made += 1
        return make(index)

    dataset = ap.count().map(load, ap.AUTOTUNE if waits else None).prefetch()
    async with dataset.with_options(ram_budget=BUDGET * MB).open() as iterator:
        for _ in range(taken):
            await anext(iterator)
        await asyncio.sleep(5)
        return made - taken


@pytest.mark.parametrize("shape", ["inside a long list", "inside a wide dict", "slots", "a cycle", "a crop"])
async def test_large_elements_of_any_shape_stay_within_the_budget(shape):
    assert await made_ahead(lambda _: SHAPES[shape](), 300, waits=True) <= 1.5 * BUDGET  # Calls under way still end.


@pytest.mark.parametrize("period", [2, 64, 500])
async def test_rare_large_elements_stay_within_the_budget(period):
    def make(index):
        return Box(data() if index % period == 1 else index)

    assert await made_ahead(make, 100 * period, waits=False) <= BUDGET * period


async def test_bursts_of_large_elements_stay_within_the_budget():
    def make(index):
        return data() if index % 3000 >= 2900 else index

    assert await made_ahead(make, 5 * 3000 + 2900, waits=False) <= BUDGET


async def test_a_large_object_that_all_elements_share_does_not_stop_the_reading_ahead():
    model = Box([data() for _ in range(4 * BUDGET)])
    assert await made_ahead(lambda index: Box((index, model)), 1000, waits=True) > BUDGET
