"""`unique`."""

import asyncio

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import state_after


async def test_unique_keeps_first_sightings_and_names_the_remedy_for_arrays():
    assert await ap.from_items([None, 1, None, 1.0, (1, "a"), (1, "a")]).unique().to_list() == [None, 1, (1, "a")]
    arrays = ap.from_items([np.ones(2), np.ones(2)])
    with pytest.raises(TypeError, match="ndarray is not; pass a key="):
        await arrays.unique().to_list()
    assert len(await arrays.unique(np.ndarray.tobytes).to_list()) == 1


async def test_the_state_of_unique_holds_no_keys():
    words = ap.count().map(lambda x: f"{x // 2:0100}").unique()
    _, state = await state_after(words, 3000)
    assert len(state) < 300
    assert (await state_after(words, 1, state=state))[0] == [f"{3000:0100}"]


async def test_awaitable_elements_are_their_own_keys_and_are_not_awaited():
    first, second = [asyncio.ensure_future(asyncio.sleep(0, "equal results")) for _ in range(2)]
    await asyncio.gather(first, second)
    assert await ap.from_items([first, second, first]).unique().to_list() == [first, second]
