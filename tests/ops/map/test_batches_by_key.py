"""`map_batches(key=...)`, whose key is that of a whole call."""

import asyncio
from collections import Counter

import pytest

import asyncpipe as ap


@pytest.mark.looptime
@pytest.mark.parametrize("per_key", [1, 2])
async def test_key_gets_the_list_and_bounds_the_calls_with_that_key(per_key):
    running, most = Counter(), Counter()

    def key(group):
        return group[0] // 4 % 2

    async def negate(group):
        running[key(group)] += 1
        most[key(group)] = max(most[key(group)], running[key(group)])
        await asyncio.sleep(1)
        running[key(group)] -= 1
        return [-x for x in group]

    assert await ap.range(48).map_batches(negate, 4, 8, key=key, per_key=per_key).to_list() == list(range(0, -48, -1))
    assert most == {0: per_key, 1: per_key}
