"""Pipelines with a known bottleneck: does explain() name it, and does its advice gain what it says?"""

import asyncio
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import asyncpipe as ap
from tuned import calls
from tuned.trial import numbered, read
from tuned.workloads import CORES


class Plant(NamedTuple):
    title: str
    stage: str
    bound: str
    before: ap.Dataset
    advised: str  # a pattern for the advice; its group, if it has one, is the number to use
    after: Callable[..., ap.Dataset] | None = None
    step: Callable | None = None
    check: Callable = numbered


async def load(x):
    await asyncio.sleep(calls.WAIT)
    return x, np.empty(1_000_000, np.uint8)


async def hiccup(x):
    await asyncio.sleep(0.1 if x % 32 == 0 else 0.005)
    return x


async def converse(x):
    for _ in range(10):
        await asyncio.sleep(calls.WAIT / 10)
    return x


async def blocking_step():
    time.sleep(calls.WAIT)


def plants():
    source, wait = ap.count(), "map(wait)"
    serial, loads, decodes = (
        source.map(calls.wait),
        source.map(load, ap.AUTOTUNE),
        source.map(calls.decode, ap.AUTOTUNE),
    )
    talks = source.map(converse).prefetch()
    hiccups = source.map(hiccup, 4, buffer_size=0)
    return [
        Plant(
            "one call at a time",
            wait,
            "waiting",
            serial,
            r"num_parallel_calls=(\d+)",
            lambda n: source.map(calls.wait, n),
        ),
        Plant(
            "too few calls",
            wait,
            "fixed setting",
            source.map(calls.wait, 4),
            r"num_parallel_calls to (\d+)",
            lambda n: source.map(calls.wait, n),
        ),
        Plant(
            "no room behind a straggler",
            "map(hiccup)",
            "fixed setting",
            hiccups,
            "buffer_size to AUTOTUNE",
            lambda: source.map(hiccup, 4, buffer_size=ap.AUTOTUNE),
        ),
        Plant(
            "pure Python in threads",
            "map(spin)",
            "gil",
            source.map(calls.spin, 4),
            'executor="process"',
            lambda: source.map(calls.spin, executor="process"),
        ),
        Plant("every core decodes", "map(decode)", "cores", decodes, "more cores"),
        Plant(
            "cpu_budget=1",
            "map(decode)",
            "budget",
            decodes.with_options(cpu_budget=1),
            r"cpu_budget to (\d+)",
            lambda n: decodes.with_options(cpu_budget=n),
        ),
        Plant(
            "a small ram_budget",
            "map(load)",
            "budget",
            loads.with_options(ram_budget=20e6),
            "Double ram_budget",
            lambda: loads.with_options(ram_budget=40e6),
            check=lambda pair, position: numbered(pair[0], position),
        ),
        Plant(
            "a consumer with no prefetch",
            "consumer",
            "consumer",
            serial,
            r"prefetch\(\)",
            serial.prefetch,
            lambda: asyncio.sleep(1.5 * calls.WAIT),
        ),
        Plant(
            "a consumer that blocks",
            "consumer",
            "blocked loop",
            talks,
            "background=True",
            lambda: talks.with_options(background=True),
            blocking_step,
        ),
    ]


async def rows(seconds):
    for plant in plants():
        if CORES < 2 and plant.stage in ("map(spin)", "map(decode)"):
            continue
        how = {"step": plant.step, "check": plant.check}
        before = await read(plant.before, seconds, **how)
        report, realised = before.report, None
        advised = re.search(plant.advised, " ".join(report.advice))
        if advised and plant.after:
            after = await read(plant.after(*map(int, advised.groups())), seconds, **how)
            realised = after.rate(seconds / 2) / before.rate(seconds / 2)
        named = (report.bottleneck, report.bound) == (plant.stage, plant.bound) and advised
        close = plant.after is None or (realised and report.gain and 0.75 < realised / report.gain < 1 / 0.75)
        yield {
            "planted": plant.title,
            "named": f"{report.bottleneck} ({report.bound})",
            "predicted gain": f"{report.gain:.2f}" if report.gain else "",
            "realised": f"{realised:.2f}" if realised else "",
            "aim": "met" if named and close else "missed",
        }
