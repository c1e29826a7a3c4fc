"""The service against raw aiohttp streaming of the same bytes: speed with large arrays, and memory with many clients.

The server runs in a process of its own, on 127.0.0.1. Both kinds of client end up with one array for each element and
check it. Needs aiohttp and psutil.
"""

import argparse
import asyncio
import contextlib
import os
import secrets
import statistics
import sys
import time
from collections.abc import AsyncIterator

import aiohttp
import numpy as np
import psutil
from aiohttp import web

import asyncpipe as ap
from asyncpipe.service import make_app

DISTINCT = 7
PIECE_BYTES = 1 << 19  # of the raw server's writes and the raw client's buffer, which are slower by default


def pool(size: int) -> list[np.ndarray]:
    return [np.random.default_rng(seed).integers(0, 256, size, np.uint8) for seed in range(DISTINCT)]


async def serve(size: int, count: int, clients: int) -> None:
    arrays = pool(size)

    async def raw(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        await response.prepare(request)
        for index in range(count):
            for start in range(0, size, PIECE_BYTES):
                await response.write(arrays[index % DISTINCT].data[start : start + PIECE_BYTES])
        return response

    app = make_app({"arrays": ap.range(count).map(lambda index: arrays[index % DISTINCT])}, max_streams=clients + 1)
    app.router.add_get("/raw", raw)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


@contextlib.asynccontextmanager
async def server(size: int, count: int, clients: int) -> AsyncIterator[tuple[str, psutil.Process]]:
    pipe, settings = asyncio.subprocess.PIPE, map(str, (size, count, clients))
    environment = {**os.environ, "ASYNCPIPE_SERVICE_KEY": secrets.token_hex()}
    process = await asyncio.create_subprocess_exec(
        sys.executable, __file__, "--serve", *settings, stdin=pipe, stdout=pipe, env=environment
    )
    try:
        yield f"http://127.0.0.1:{int(await process.stdout.readline())}", psutil.Process(process.pid)
    finally:
        process.stdin.close()
        await process.wait()


async def through_aiohttp(base: str, size: int) -> AsyncIterator[np.ndarray]:
    async with aiohttp.ClientSession(read_bufsize=PIECE_BYTES) as session, session.get(f"{base}/raw") as reply:
        array, filled = np.empty(size, np.uint8), 0
        async for chunk in reply.content.iter_any():
            rest = memoryview(chunk)
            while rest:
                taken = min(len(rest), size - filled)
                array.data[filled : filled + taken] = rest[:taken]
                rest, filled = rest[taken:], filled + taken
                if filled == size:
                    yield array
                    array, filled = np.empty(size, np.uint8), 0


def through_service(base: str, size: int) -> AsyncIterator[np.ndarray]:
    return aiter(ap.read_remote(f"{base}/datasets/arrays"))


WAYS = {"raw aiohttp": through_aiohttp, "read_remote": through_service}


async def check(stream: AsyncIterator[np.ndarray], arrays: list[np.ndarray], count: int, step: int) -> None:
    """Compares every `step`-th byte."""
    seen = 0
    async for array in stream:
        if not np.array_equal(array[::step], arrays[seen % DISTINCT][::step]):
            raise SystemExit(f"element {seen} is wrong")
        seen += 1
    if seen != count:
        raise SystemExit(f"{seen} elements came, not {count}")


async def speeds(size: int, count: int, rounds: int) -> dict[str, float]:
    """Median MB/s. An untimed round compares every byte; the timed ones a sample, so as not to time the comparison."""
    arrays, seconds = pool(size), {name: [] for name in WAYS}
    async with server(size, count, 1) as (base, _):
        for step in [1] + [4093] * rounds:
            for name, way in WAYS.items():
                started = time.perf_counter()
                await check(way(base, size), arrays, count, step)
                seconds[name].append(time.perf_counter() - started)
    return {name: size * count / 1e6 / statistics.median(times[1:]) for name, times in seconds.items()}


async def crowd(name: str, size: int, count: int, clients: int) -> tuple[float, float]:
    """MB/s, and the server's peak growth in MB. All clients connect, stall for a second together, and then read on."""
    arrays, barrier = pool(size), asyncio.Barrier(clients)

    async def stalling(stream: AsyncIterator[np.ndarray]) -> AsyncIterator[np.ndarray]:
        yield await anext(stream)
        await barrier.wait()
        await asyncio.sleep(1)
        async for array in stream:
            yield array

    async with server(size, count, clients) as (base, process):
        idle = peak = process.memory_info().rss
        started = time.perf_counter()
        everyone = asyncio.gather(*(check(stalling(WAYS[name](base, size)), arrays, count, 1) for _ in range(clients)))
        while not (await asyncio.wait([everyone], timeout=0.02))[0]:
            peak = max(peak, process.memory_info().rss)
        everyone.result()
        return size * count * clients / 1e6 / (time.perf_counter() - started - 1), (peak - idle) / 1e6


async def report(smoke: bool) -> None:
    total, rounds, clients, counts = (1 << 24, 1, 5, [4]) if smoke else (1 << 30, 5, 200, [64, 256])
    print("| Array | raw aiohttp, MB/s | read_remote, MB/s | Share (target: 70%) |\n|---|---|---|---|")
    for megabytes in [1] if smoke else [1, 4, 16]:
        raw, ours = (await speeds(megabytes << 20, total // (megabytes << 20), rounds)).values()
        print(f"| {megabytes} MiB | {raw:,.0f} | {ours:,.0f} | {ours / raw:.0%} |", flush=True)
    print(
        f"\n| {clients} clients | Arrays of 256 KiB for each | MB/s in all | Server's growth, MB |\n|---|---|---|---|"
    )
    for count in counts:
        for name in WAYS:
            speed, growth = await crowd(name, 1 << 18, count, clients)
            print(f"| {name} | {count} | {speed:,.0f} | {growth:,.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes: shows that it runs, and measures nothing")
    parser.add_argument("--serve", type=int, nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    asyncio.run(serve(*arguments.serve) if arguments.serve else report(arguments.smoke))
