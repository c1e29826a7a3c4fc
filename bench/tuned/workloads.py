"""The workloads: each builds its pipeline from AUTOTUNE, or from one setting of its grid."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import asyncpipe as ap
from tuned import calls, server
from tuned.trial import Trial, WrongOutput, numbered

CORES = len(os.sched_getaffinity(0))
CYCLE, RECORDS = 8, 2000


@dataclass
class Workload:
    title: str
    build: Callable  # from a setting, and what `around` gives
    grid: list
    check: Callable = numbered
    around: Callable = contextlib.nullcontext
    step: Callable | None = None
    latencies: tuple = (None,)  # one for each phase; `around` then gives a `Weather`
    also: Callable[[Trial, float], tuple[str, bool]] | None = (
        None  # a further aim: what was seen, and whether it is met
    )


class Weather:
    latency = 0.0

    async def wait(self, x):
        await asyncio.sleep(self.latency)
        return x


def mapped(fn):
    return lambda setting, _: ap.count().map(fn, setting)


def placed(fn):
    def build(setting, _):
        executor, count = ("auto", setting) if setting is ap.AUTOTUNE else setting
        return ap.count().map(fn, count, executor=executor)

    return build


def fetch_and_decode(setting, _):
    fetches, decodes, ahead = (setting,) * 3 if setting is ap.AUTOTUNE else setting
    return ap.count().map(calls.straggle, fetches).map(calls.decode, decodes).batch(32).prefetch(ahead)


def batch_of_numbers(batch, position):
    if not np.array_equal(batch, np.arange(position, position + 32)):
        raise WrongOutput(f"the batch at {position} is {batch}")
    return 32


async def slow_file(number):
    await asyncio.sleep(0.05)
    first = number // CYCLE * CYCLE * RECORDS + number % CYCLE
    return ap.range(first, first + CYCLE * RECORDS, CYCLE)  # so that the interleaved records count up


def files(setting, _):
    reading = setting if setting is ap.AUTOTUNE else CYCLE
    return ap.count().interleave(slow_file, CYCLE, num_parallel_calls=reading, prefetch_input_elements=setting)


def stays_inline(trial, start):
    return f"runs {trial.stats[-1].executor}", trial.stats[-1].executor == "inline"


def spares_the_server(trial, start):
    (series,) = [each for each in trial.report.to_dict()["history"] if "num_parallel_calls" in each["name"]]
    most = max((value for time, value in series["points"] if time >= start), default=series["points"][-1][1])
    return f"at most {most} in flight", most <= 2 * server.SLOTS


def keeps_up_cheaply(trial, start):
    waiting, held = trial.waiting(start), sum(stage.buffered or 0 for stage in trial.stats)
    return f"waits {waiting:.2%}, {held} buffered", waiting < 0.01 and held <= 64


POOLS = [("inline", None), ("thread", CORES), ("process", CORES), ("process", 2 * CORES)]
WORKLOADS = {
    "1": Workload("a coroutine that waits 20 ms", mapped(calls.wait), [256, 1024, 2048, 3072, 4096, 8192]),
    "2": Workload("a blocking call that waits 20 ms", mapped(calls.block), [64, 256, 512, 1024]),
    "3": Workload("JPEG decoding", mapped(calls.decode), sorted({1, CORES, CORES + 1, 2 * CORES, 4 * CORES})),
    "4a": Workload('pure Python, executor="auto"', placed(calls.spin), POOLS),
    "4b": Workload('a trivial function, executor="auto"', placed(calls.same), POOLS[:3], also=stays_inline),
    "5": Workload(
        "heavy-tailed fetch, decode and batch",
        fetch_and_decode,
        [(fetches, decodes, 4) for fetches in (64, 512) for decodes in (CORES, 2 * CORES)],
        batch_of_numbers,
    ),
    "6": Workload("files that take 50 ms to open", files, [0, 8, 32, 64, 256]),
    "7": Workload(
        f"a server that serves {server.SLOTS} at a time",
        lambda setting, request: ap.count().map(request, setting),
        [16, 32, 48, 64, 128],
        around=server.fetcher,
        also=spares_the_server,
    ),
    "8": Workload(
        "latency of 5, 50 and 5 ms",
        lambda setting, weather: ap.count().map(weather.wait, setting),
        [256, 512, 1024, 2048, 4096, 8192],
        around=lambda: contextlib.nullcontext(Weather()),
        latencies=(0.005, 0.05, 0.005),
    ),
    "9": Workload(
        "a consumer that takes 5 ms",
        lambda setting, _: ap.count().map(calls.wait, setting).prefetch(setting),
        [2, 8, 64],
        step=lambda: asyncio.sleep(0.005),
        also=keeps_up_cheaply,
    ),
}
