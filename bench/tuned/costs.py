"""What tuning costs: memory under a budget, and time on a chain of cheap stages."""

import asyncio
from statistics import median
from time import perf_counter

import numpy as np

import asyncpipe as ap
from tuned.contest import OPTIMISERS
from tuned.trial import WrongOutput, numbered

ELEMENT, BUDGET = 8_000_000, 200_000_000


async def large(x):
    await asyncio.sleep(0.1)
    return x, np.empty(ELEMENT, np.uint8)


async def memory_rows(seconds):
    """The consumer takes bursts and then pauses, which is what makes a tuner want large buffers."""
    for optimiser in OPTIMISERS:
        dataset = ap.count().map(large, ap.AUTOTUNE).prefetch().with_options(autotune=optimiser, ram_budget=BUDGET)
        peak = count = 0
        async with dataset.open() as it:
            end = perf_counter() + seconds
            while perf_counter() < end:
                count += numbered((await anext(it))[0], count)
                for _ in range(150 if count % 50 == 0 else 1):
                    peak = max(peak, sum(stage.buffered_bytes or 0 for stage in it.stats()))
                    await asyncio.sleep(0.002)
        yield {
            "8 MB elements, ram_budget of 200 MB": optimiser,
            "most buffered": f"{peak / 1e6:.0f} MB",
            "elements": count,
            "aim": "met" if peak <= BUDGET else "missed",
        }


async def _chain(n, optimiser):
    evens = ap.range(n).map(lambda x: x + 1).filter(lambda x: x % 2 == 0)
    dataset = evens.prefetch().batch(128).with_options(autotune=optimiser)
    began = perf_counter()
    async with dataset.open() as it:
        batches = [batch async for batch in it]
    seconds = perf_counter() - began
    if not np.array_equal(np.concatenate(batches), np.arange(2, n + 1, 2)):
        raise WrongOutput("the chain's elements are wrong")
    return seconds, it._consumer.session.timeline.tuner_cpu


async def cost_rows(n, rounds):
    """Each round times the three settings in another order, and ratios are taken within a round."""
    settings, times = [None, *OPTIMISERS], []
    await _chain(n, OPTIMISERS[0])
    for turn in range(rounds):
        times.append({each: await _chain(n, each) for each in settings[turn % 3 :] + settings[: turn % 3]})
    for optimiser in OPTIMISERS:
        extra = [each[optimiser][0] / each[None][0] - 1 for each in times]
        low, high = np.percentile(extra, [25, 75])
        yield {
            "range, map, filter, prefetch, batch": optimiser,
            "ns an element": f"{median(each[optimiser][0] for each in times) / n * 1e9:.0f}",
            "over autotune=None": f"{median(extra):+.1%}",
            "quartiles": f"{low:+.1%} to {high:+.1%}",
            "the tuner's own CPU time": f"{median(each[optimiser][1] / each[optimiser][0] for each in times):.1%}",
            "aim": "met" if median(extra) < 0.02 else "missed",
        }
