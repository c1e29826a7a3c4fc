"""Open and abandon pipelines and service clients for ten minutes, and see that nothing grows. Needs aiohttp and psutil.

Resources are counted in pauses, once closing has had a moment. The last third of the counts is held against the first.
Shared memory is the whole machine's.
"""

import argparse
import asyncio
import contextlib
import gzip
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from aiohttp.test_utils import TestServer

import asyncpipe as ap
from asyncpipe.service import make_app

AT_ONCE, PAUSES = 6, 30
SLACK = {"MB": 25, "shared MB": 50, "descriptors": 8, "threads": 4, "processes": 2, "tasks": 0}


async def wait(x):
    await asyncio.sleep(0.002)
    return x


def array(x):
    return np.full(50_000, x, np.int32)


def datasets(folder, url):
    """Functions that build them. Each counts up from 0."""
    lines = ap.list_files(f"{folder}/*.gz").interleave(ap.read_text, 4, num_parallel_calls=ap.AUTOTUNE).map(int)
    caches = itertools.count()
    return [
        lambda: ap.count().map(wait, ap.AUTOTUNE).prefetch(),
        lambda: ap.count().map(abs, executor="thread").prefetch(4),
        lambda: ap.count().map(array, 2, executor="process").batch(4).unbatch().map(lambda row: int(row[-1])),
        lambda: lines.prefetch(),
        lambda: lines.take(3000).cache(),
        lambda: ap.range(2000).map(wait, 16).cache(f"{folder}/cache-{next(caches) % 50}"),
        lambda: ap.read_remote(url),
    ]


async def visit(dataset, draws):
    """Read a little, check it, and leave in one of the ways that programs do."""
    count, way = draws.randrange(1, 300), draws.randrange(5)

    def check(position, element):
        if element != position:
            sys.exit(f"{dataset}: element {position} is {element!r}")
        return position >= count

    async def read(iterator):
        for position in itertools.count():
            if check(position, await anext(iterator)):
                return

    if way == 0:
        async with dataset.open() as iterator:
            await read(iterator)
            iterator.save()
    elif way == 1:
        await read(aiter(dataset))
    elif way == 2:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(read(aiter(dataset)), draws.random() / 50)
    elif way == 3:
        await read(aiter(dataset.with_options(background=True)))
    else:
        await asyncio.to_thread(lambda: any(itertools.starmap(check, enumerate(dataset))))


def resources():
    process = psutil.Process()
    memory = process.memory_info()
    return {
        "MB": (memory.rss - memory.shared) / 1e6,
        "shared MB": psutil.virtual_memory().shared / 1e6,
        "descriptors": process.num_fds(),
        "threads": threading.active_count(),
        "processes": len(process.children()),
        "tasks": len(asyncio.all_tasks()),
    }


async def soak(folder, seconds):
    for number in range(4):
        Path(folder, f"{number}.gz").write_bytes(gzip.compress("\n".join(map(str, range(number, 40_000, 4))).encode()))
    complaints = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: complaints.append(context))
    async with TestServer(make_app({"numbers": ap.count().map(wait, 8)}), host="127.0.0.1") as server:
        builders, visits, counts = datasets(folder, server.make_url("/datasets/numbers")), 0, []

        async def visitor(draws, end):
            nonlocal visits
            while time.monotonic() < end:
                await visit(draws.choice(builders)(), draws)
                visits += 1

        for pause in range(PAUSES):
            end = time.monotonic() + seconds / PAUSES
            await asyncio.gather(*(visitor(random.Random(f"{pause} {number}"), end) for number in range(AT_ONCE)))
            await asyncio.sleep(1.0)
            counts.append(resources())
            print(f"{visits:,} passes:", *(f"{value:.0f} {name}," for name, value in counts[-1].items()), flush=True)
    if complaints:
        sys.exit(f"The loop had {len(complaints)} complaints, first {complaints[0]}")
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    os.environ["ASYNCPIPE_SERVICE_KEY"] = "soak"
    with tempfile.TemporaryDirectory() as folder:
        counts = asyncio.run(soak(folder, seconds))
    third, grown = PAUSES // 3, []
    for name, slack in SLACK.items():
        early, late = (median(count[name] for count in part) for part in (counts[:third], counts[-third:]))
        print(f"{name}: {early:.0f}, then {late:.0f}")
        grown += [name] * (late > early + slack)
    sys.exit(f"These grew: {', '.join(grown)}" if grown else 0)


if __name__ == "__main__":
    main()
