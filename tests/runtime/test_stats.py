import asyncio
import time

import numpy as np

import asyncpipe as ap
from tests.support.helpers import read, until


async def test_stages_are_listed_as_written_with_inner_datasets_added_up():
    dataset = ap.range(8).map(abs).shard(2, 0).interleave(lambda x: ap.range(x).map(str), 2).batch(5, name="rows")
    async with dataset.open() as iterator:
        await read(iterator)
    assert [(stage.name, stage.elements) for stage in iterator.stats()] == [
        ("range(0, 8)", 4),
        ("map(abs)", 4),
        ("shard(2, 0)", 4),
        ("range(0, 0)", 12),
        ("map(str)", 12),
        ("interleave(<lambda>)", 12),
        ("rows", 3),
    ]


async def test_limits_buffers_and_bytes():
    async with ap.count().map(lambda _: np.zeros(1000, np.uint8), 3, buffer_size=2).prefetch(4).open() as iterator:
        await read(iterator, 1)
        await until(lambda: iterator.stats()[0].elements == 10)  # until the element that was read has been replaced
        await until(lambda: [stage.buffered for stage in iterator.stats()] == [None, 5, 4])
        source, mapped, prefetched = iterator.stats()
    assert (source.parallelism, source.buffer_size, source.buffered_bytes, source.executor) == (None,) * 4
    assert (mapped.parallelism, mapped.buffer_size, mapped.executor, mapped.bytes) == (3, 2, "thread", 5000)
    assert (prefetched.buffer_size, prefetched.buffered_bytes, prefetched.bytes) == (4, 4000, 1000)
    assert iterator.stats()[-1].buffered == 0


async def test_time_goes_to_the_stage_that_spent_it():
    async def wait(x):
        await asyncio.sleep(0.02)
        return x

    async with ap.range(10).map(wait).map(lambda x: time.sleep(0.02), 5).batch(2).open() as iterator:
        await read(iterator)
    _, waiting, sleeping, batch = iterator.stats()
    assert min(waiting.self_time, sleeping.self_time, sleeping.wait_time, batch.wait_time) > 0.15
    assert batch.self_time < batch.wait_time
