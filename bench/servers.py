"""What pipelines cost inside a server, and `Batcher` against a batcher written by hand.

    short    1,000 pipelines at once, each of a few coroutines: CPU as a ratio to `gather` with a semaphore
    dropped  2,000 pipelines that interleave four files and are dropped after one batch: CPU for each
    batcher  requests a second behind aiohttp, loaded from another process on 127.0.0.1; and shedding load

The contenders take turns, and each figure is a median. All outputs are checked. Needs aiohttp.
"""

import argparse
import asyncio
import contextlib
import gc
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

from aiohttp import web

import asyncpipe as ap

BATCH_SIZE = 32
WAIT = 0.005


async def call(number: int) -> int:
    await asyncio.sleep(0.001)
    return number


async def gathered(count: int) -> list[int]:
    semaphore = asyncio.Semaphore(4)

    async def limited(number: int) -> int:
        async with semaphore:
            return await call(number)

    return await asyncio.gather(*map(limited, range(count)))


async def mapped(count: int, **options: object) -> list[int]:
    return [number async for number in ap.range(count).map(call, 4, **options)]


async def cpu_for_each(work: Callable[[], Awaitable[object]], expected: object, count: int, at_once: int) -> float:
    """It includes all threads, and the closing of dropped pipelines."""
    gc.collect()
    began = time.process_time()
    for _ in range(count // at_once):
        assert await asyncio.gather(*(work() for _ in range(at_once))) == [expected] * at_once
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others)
    return (time.process_time() - began) / count


def short(rounds: int) -> None:
    for name, count, options in ("plain", 12, {}), ("with retries=1", 12, {"retries": 1}), ("plain", 50, {}):
        contenders = partial(mapped, count, **options), partial(gathered, count)
        turns = [
            [asyncio.run(cpu_for_each(work, list(range(count)), 1000, 1000)) for work in contenders]
            for _ in range(rounds + 1)
        ][1:]
        ours, floor = (1e6 * statistics.median(times) for times in zip(*turns, strict=True))
        ratio = statistics.median(mine / theirs for mine, theirs in turns)
        print(f"{count} elements, {name}: {ours:.0f} µs against {floor:.0f} µs, a ratio of {ratio:.2f}")


def dropped(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for file in range(4):
            Path(folder, f"{file}.txt").write_text("".join(f"line {n} of file {file}\n" for n in range(100_000)))

        async def peek() -> list[str]:
            lines = ap.list_files(f"{folder}/*.txt").interleave(ap.read_text, 4, num_parallel_calls=4)
            async for batch in lines.batch(8, collate=list):
                return batch
            return []

        expected = [f"line {n} of file {file}" for n in range(2) for file in range(4)]
        asyncio.run(cpu_for_each(peek, expected, 1, 1))
        for at_once in 1, 100, 2000:
            seconds = statistics.median(asyncio.run(cpu_for_each(peek, expected, 2000, at_once)) for _ in range(rounds))
            print(f"dropped after one batch, {at_once} at once: {1e3 * seconds:.1f} ms of CPU each")


def model(seconds: float, numbers: list[int]) -> list[int]:
    time.sleep(seconds)  # As a call to an accelerator does, it leaves the GIL.
    return [2 * number for number in numbers]


@contextlib.asynccontextmanager
async def by_hand(fn: Callable[[list[int]], list[int]]) -> AsyncIterator[Callable[[int], Awaitable[int]]]:
    """The least that does the job: it handles no error, bounds nothing, and sets one timer for each batch."""
    loop = asyncio.get_running_loop()
    waiting: list[tuple[int, asyncio.Future, float]] = []
    any_waiting, full = asyncio.Event(), asyncio.Event()

    def ask(number: int) -> Awaitable[int]:
        waiting.append((number, answer := loop.create_future(), loop.time() + WAIT))
        any_waiting.set()
        if len(waiting) >= BATCH_SIZE:
            full.set()
        return answer

    async def work() -> None:
        while True:
            any_waiting.clear()
            full.clear()
            if not waiting:
                await any_waiting.wait()
            if len(waiting) < BATCH_SIZE:
                timer = loop.call_at(waiting[0][2], full.set)
                await full.wait()
                timer.cancel()
            batch = waiting[:BATCH_SIZE]
            del waiting[:BATCH_SIZE]
            results = await loop.run_in_executor(None, fn, [number for number, _, _ in batch])
            for (_, answer, _), result in zip(batch, results, strict=True):
                answer.set_result(result)

    task = asyncio.create_task(work())
    yield ask
    task.cancel()


async def serve(kind: str, seconds: float, max_waiting: int) -> None:
    fn = partial(model, seconds)
    batcher = by_hand(fn) if kind == "hand" else ap.Batcher(fn, BATCH_SIZE, timeout=WAIT, max_waiting=max_waiting)

    async def handle(request: web.Request) -> web.Response:
        try:
            return web.Response(text=str(await ask(int(request.match_info["number"]))))
        except asyncio.QueueFull:
            return web.Response(status=503)

    app = web.Application()
    app.router.add_get("/{number}", handle)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    async with batcher as ask:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.Event().wait()


async def load(kind: str, model_seconds: float, clients: int, max_waiting: int = 10_000) -> Counter[int]:
    """The replies in a second, by their status. Its client is a bare socket, so that the server is the bottleneck."""
    arguments = __file__, "--serve", kind, str(model_seconds), str(max_waiting)
    server = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=asyncio.subprocess.PIPE)
    port = int(await server.stdout.readline())
    statuses: Counter[int] = Counter()

    async def client(number: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            while True:
                writer.write(b"GET /%d HTTP/1.1\r\nHost: bench\r\n\r\n" % number)
                status = int((await reader.readuntil(b"\r\n\r\n")).split(maxsplit=2)[1])
                body = b"%d" % (2 * number) if status == 200 else b""
                assert await reader.readexactly(len(body)) == body
                statuses[status] += 1
                if status != 200:
                    await asyncio.sleep(0.05)

    tasks = [asyncio.create_task(client(number)) for number in range(clients)]
    try:
        await asyncio.sleep(1)
        statuses.clear()
        failed, _ = await asyncio.wait(tasks, timeout=3)
        for task in failed:
            task.result()
        return Counter({status: count / 3 for status, count in statuses.items()})
    finally:
        for task in tasks:
            task.cancel()
        server.kill()
        await server.wait()


def batcher(rounds: int) -> None:
    for seconds, clients in (0.001, 128), (0.01, 128), (0.01, 16):
        turns = [[asyncio.run(load(kind, seconds, clients))[200] for kind in ("ours", "hand")] for _ in range(rounds)]
        ours, hand = (statistics.median(rates) for rates in zip(*turns, strict=True))
        share = statistics.median(mine / theirs for mine, theirs in turns)
        print(
            f"a model of {1e3 * seconds:g} ms, {clients} clients: {ours:.0f} against {hand:.0f} a second, {share:.0%}"
        )
    statuses = asyncio.run(load("ours", 0.01, 256, max_waiting=64))
    assert statuses[503]
    print(f"256 clients and max_waiting=64: {statuses[200]:.0f} answered and {statuses[503]:.0f} shed a second")


def main() -> None:
    parts = {"short": short, "dropped": dropped, "batcher": batcher}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        kind, seconds, max_waiting = options.serve
        asyncio.run(serve(kind, float(seconds), int(max_waiting)))
    for name in options.parts or parts:
        parts[name](options.rounds)


if __name__ == "__main__":
    main()
