"""`prefetch`."""

import asyncpipe as ap
from tests.support.helpers import settle, until


async def test_a_small_buffer_before_a_batch_passes_long_runs_and_stays_small():
    async with ap.count().prefetch(4).batch(1000).open() as iterator:
        for start in range(0, 20_000, 1000):
            assert (await anext(iterator)).tolist() == list(range(start, start + 1000))
            assert iterator.stats()[1].buffered <= 4
        await until(lambda: iterator.stats()[1].buffered >= 4)
        await settle()
        assert iterator.stats()[1].buffered == 4
