"""For tests on the virtual clock: when a dataset gives what."""

import asyncio

from tests.support.helpers import read


def now():
    return asyncio.get_running_loop().time()


async def timeline(dataset, pauses=(), **how):
    """When each outcome came, and last the end. After each, the consumer takes the next of `pauses`."""
    start, events, pauses = now(), [], iter(pauses)
    async with dataset.open(**how) as it:
        while step := await read(it, 1):
            events.append((round(now() - start, 3), step[0]))
            await asyncio.sleep(next(pauses, 0))
        return [*events, (round(now() - start, 3), "end")]


async def times(dataset, pauses=(), **how):
    return [time for time, _ in await timeline(dataset, pauses, **how)]
