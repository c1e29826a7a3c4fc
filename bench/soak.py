"""Open and abandon pipelines, jobs and clients for ten minutes, and see that nothing grows. Run it in `.venv`.

Resources are counted in pauses, once closing has had a moment. The last third of the counts is held against the first.
Shared memory is the whole machine's. It needs Linux with glibc.
"""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import gzip
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from operator import itemgetter
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import psutil
import pyarrow
from aiohttp.test_utils import TestServer

import asyncpipe as ap
from asyncpipe import image
from asyncpipe.service import make_app

AT_ONCE, PAUSES, LONGEST_VISIT = 6, 30, 300
PICTURE = cv2.imencode(".jpg", np.zeros((32, 32, 3), np.uint8))[1].tobytes()
# How a number is written in each format, and read again.
FORMATS = {
    "jsonl": (int, int),
    "text": (str, int),
    "tfrecord": (b"%d".__mod__, int),
    "parquet": (lambda x: {"x": x}, itemgetter("x")),
    "tar": (lambda x: {"__key__": str(x), "x": str(x)}, lambda sample: int(sample["x"])),
}
SLACK = {"thousand objects": 30, "MB": 25, "shared MB": 50, "descriptors": 8, "threads": 4, "processes": 2, "tasks": 0}


async def wait(x):
    await asyncio.sleep(0.002)
    return x


def array(x):
    return np.full(50_000, x, np.int32)


async def after(cursor):
    for x in itertools.count(0 if cursor is None else cursor + 1):
        yield x, x


def filled_queue():
    queue = asyncio.Queue()
    for x in range(LONGEST_VISIT + 1):
        queue.put_nowait(x)
    return ap.from_queue(queue)


def decode(x, rng):
    return x + int(image.random_resized_crop(PICTURE, rng, 8).max())  # The picture is black.


class Delay:
    """An operator that holds one element back."""

    held = ()

    def process(self, x):
        given, self.held = self.held, (x,)
        return given

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


class Sink(list):
    restore = commit = staticmethod(lambda *state: None)
    write = list.extend


def write(dataset, kind, folder):
    return getattr(dataset.map(FORMATS[kind][0]), f"write_{kind}")(folder, max_file_bytes=100_000)


def read(kind, files, **options):
    return getattr(ap, f"read_{kind}")(files, **options)


def indexed_datasets(folder, url):
    """Each format with an index, on disk and over HTTP."""
    for kind, (_, parse) in FORMATS.items():
        paths = sorted(Path(folder, kind).glob("part-*"))
        for files in paths, [f"{url}/files/{kind}/{path.name}" for path in paths]:
            records = read(kind, files, index=f"{folder}/index")
            yield lambda records=records, parse=parse: records.map(parse).with_options(download_dir=f"{folder}/copies")
        mixed = records.block_shuffle(1 << 20, seed=0).map(parse)
        yield lambda mixed=mixed: mixed.enumerate().map(itemgetter(0))


def datasets(folder, url):
    """Functions that build them. Each counts up from 0."""
    quota = ap.RateLimit(100_000)
    columns = ap.read_parquet(f"{folder}/parquet", arrays=True).batch(64).unbatch().batch(7).flat_map(itemgetter("x"))
    rows = ap.count().map(lambda x: {"x": [x]}).pack(8, method="concatenate").flat_map(itemgetter("x"))
    lines = ap.list_files(f"{folder}/*.gz").interleave(ap.read_text, 4, num_parallel_calls=ap.AUTOTUNE).map(int)
    caches = itertools.count()
    return [
        lambda: ap.count().map(wait, ap.AUTOTUNE).prefetch(),
        lambda: ap.count().map(abs, executor="thread").prefetch(4),
        lambda: ap.count().map(array, 2, executor="process").batch(4).unbatch().map(lambda row: int(row[-1])),
        lambda: lines.prefetch(),
        lambda: lines.take(3000).cache(),
        lambda: ap.range(2000).map(wait, 16).cache(f"{folder}/cache-{next(caches) % 50}"),
        lambda: ap.read_remote(f"{url}/datasets/numbers"),
        lambda: columns,
        lambda: rows,
        lambda: ap.count().map_batches(list, 16, ap.AUTOTUNE),
        lambda: ap.count().random_map(decode, 2, seed=0),
        lambda: ap.from_partitions(lambda i: ap.count(i, 4).map(wait, 4), 4),
        lambda: ap.from_cursor(after).map(wait, 32, limits=[quota], retries=2, key=lambda x: x % 16, per_key=2),
        lambda: ap.using(tempfile.TemporaryFile, lambda file: ap.count().map(wait, 16)),
        lambda: ap.merge(ap.count().transform(Delay), ap.range(0)).batch(5, timeout=0.001).unbatch(),
        lambda: ap.using(lambda: ap.Batcher(list, 32), lambda batcher: ap.count().map(batcher, 16)),
        filled_queue,
        *indexed_datasets(folder, url),
    ]


async def do_job(folder, draws):
    """Cancel a job, perhaps run it again, and check what it has written."""
    kind, numbers = draws.choice([*FORMATS, "sink"]), ap.range(1000).map(wait, 64)
    with tempfile.TemporaryDirectory(dir=folder) as target:
        for seconds in draws.random() / 20, None:
            job = numbers.write(found := Sink()) if kind == "sink" else write(numbers, kind, target)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(job, seconds)
        if kind != "sink":
            found = await read(kind, f"{target}/part-*").map(FORMATS[kind][1]).to_list()
    if found != list(range(1000)):
        sys.exit(f"a job has not written each element once, as {kind}")


async def visit(dataset, draws):
    """Read a little, check it, and leave in one of the ways that programs do."""
    count, way = draws.randrange(1, LONGEST_VISIT), draws.randrange(7)

    def check(position, element):
        if element != position:
            sys.exit(f"{dataset}: element {position} is {element!r}")
        return position >= count

    async def follow(iterator):
        for position in itertools.count():
            if check(position, await anext(iterator)):
                return

    if way == 0:
        async with dataset.open() as iterator:
            await follow(iterator)
            with contextlib.suppress(ap.CheckpointError):  # A queue cannot be saved.
                iterator.save()
    elif way == 1:
        await follow(aiter(dataset))
    elif way == 2:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(follow(aiter(dataset)), draws.random() / 50)
    elif way == 3:
        await follow(aiter(dataset.with_options(background=True)))
    elif way == 4:
        async with dataset.tee(2, buffer_size=16) as branches:
            await asyncio.gather(*map(follow, branches))
    elif way == 5:
        async with dataset.open() as iterator:
            await follow(iterator)
            iterator.drain()
            async for _ in iterator:
                pass
    else:
        await asyncio.to_thread(lambda: any(itertools.starmap(check, enumerate(dataset))))


def resources():
    """Free memory that the allocators keep for their threads is given back first, so that "MB" is what is in use."""
    gc.collect()
    pyarrow.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    memory = process.memory_info()
    return {
        "thousand objects": sys.getallocatedblocks() / 1000,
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
    for kind in FORMATS:
        await write(ap.range(2000), kind, f"{folder}/{kind}")
    app = make_app({"numbers": ap.count().map(wait, 8)})
    app.router.add_static("/files", folder)
    async with TestServer(app, host="127.0.0.1") as server:
        builders, visits, counts = datasets(folder, f"http://127.0.0.1:{server.port}"), 0, []

        async def visitor(draws, end):
            nonlocal visits
            while time.monotonic() < end:
                await (do_job(folder, draws) if draws.random() < 0.1 else visit(draws.choice(builders)(), draws))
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
