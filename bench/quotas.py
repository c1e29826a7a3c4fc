"""Jobs against a mock API with quotas: how much of a limit is used, how much is refused, and what a kill repeats.

    python bench/quotas.py [known] [hidden] [kill]

The API runs in a process of its own, on 127.0.0.1, and keeps the counts. It has a limit on requests and one on tokens,
and answers after 50 to 150 ms. Each job writes its answers to JSON lines, which are checked. Needs aiohttp.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))  # The quotas are the tests'.

import aiohttp
from aiohttp import web

import asyncpipe as ap
from tests.support.quotas import RETRY_AFTER, FixedWindow, TokenBucket

PARTS = "known", "hidden", "kill"
REQUESTS = 200  # a second
MEAN_COST = 100
AMPLE, SCARCE = 2 * REQUESTS * MEAN_COST, REQUESTS * MEAN_COST // 2  # Tokens a second.
QUOTAS = {
    "a second's burst": lambda rate: TokenBucket(rate, rate),
    "a fifth of a second's burst": lambda rate: TokenBucket(rate, rate / 5),
    "windows of a second": lambda rate: FixedWindow(rate, 1),
}


def cost(number):
    return 20 + number * 7919 % 161


async def serve(quota, tokens_a_second, retry_after):
    requests, tokens = QUOTAS[quota](REQUESTS), TokenBucket(int(tokens_a_second), int(tokens_a_second))
    accepted, refused = [], []

    async def answer(request):
        number, now = int(request.query["n"]), time.monotonic()
        if seconds := requests.wait(now) or tokens.wait(now, cost(number)):
            refused.append(number)
            header = RETRY_AFTER[retry_after](seconds)
            raise web.HTTPTooManyRequests(headers={} if header is None else {"Retry-After": f"{header:g}"})
        accepted.append(number)
        await asyncio.sleep(3 if "slow" in request.query else random.uniform(0.05, 0.15))
        return web.json_response({"n": number})

    async def counts(request):
        return web.json_response({"accepted": accepted, "refused": refused})

    app = web.Application()
    app.add_routes([web.get("/", answer), web.get("/counts", counts)])
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


def start(*arguments):
    pipe = asyncio.subprocess.PIPE
    return asyncio.create_subprocess_exec(sys.executable, __file__, *map(str, arguments), stdin=pipe, stdout=pipe)


@contextlib.asynccontextmanager
async def api(*settings):
    process = await start("--serve", *settings)
    try:
        yield f"http://127.0.0.1:{int(await process.stdout.readline())}"
    finally:
        await process.communicate(b"")


async def run_job(url, count, folder, *, stalls=False, **options):
    """Returns its seconds, its failures, and the calls that the server has counted."""

    async def ask(number):
        query = {"n": number} | ({"slow": 1} if stalls and number % 1000 == 500 else {})
        async with session.get("/", params=query) as response:
            return await response.json()

    async with aiohttp.ClientSession(url, raise_for_status=True, connector=aiohttp.TCPConnector(limit=0)) as session:
        answers = ap.range(count).map(ask, **{"num_parallel_calls": ap.AUTOTUNE, "retries": 5, **options})
        started = time.perf_counter()
        summary = await answers.write_jsonl(f"{folder}/out", failures=f"{folder}/failed")
        seconds = time.perf_counter() - started
        numbers = [row["n"] for row in ap.read_jsonl(f"{folder}/out/*")]
        assert len(set(numbers)) == len(numbers) == count - summary.failures
        async with session.get("/counts") as response:
            counts = await response.json()
    return seconds, summary.failures, counts


async def named_limit(settings, count, **options):
    async def ask(number):
        async with session.get("/", params={"n": number}) as response:
            return await response.json()

    async with api(*settings) as url, aiohttp.ClientSession(url, raise_for_status=True) as session:
        async with ap.range(count).map(ask, ap.AUTOTUNE, sloppy=True, retries=5, **options).open() as it:
            assert len([answer async for answer in it]) == count
        return next(line.strip() for line in str(it.explain()).splitlines() if " waits for " in line)


async def use_of_limit(quota, tokens, retry_after, seconds, *, is_known):
    def limits():
        return [ap.RateLimit(REQUESTS), ap.RateLimit(tokens, cost=cost)] if is_known else []

    rate = min(REQUESTS, tokens / MEAN_COST)
    count = int(rate * seconds)
    with tempfile.TemporaryDirectory() as folder:
        async with api(quota, tokens, retry_after) as url:
            taken, lost, counts = await run_job(url, count, folder, sloppy=True, limits=limits())
    used = max(count / REQUESTS, sum(map(cost, range(count))) / tokens) / taken
    refused = len(counts["refused"]) / (len(counts["refused"]) + len(counts["accepted"]))
    finding = await named_limit((quota, tokens, retry_after), int(rate * 6), limits=limits())
    binding = "Requests" if tokens == AMPLE else "Tokens"
    print(f"| {binding}, {quota} | {retry_after} | {used:.1%} | {refused:.2%} | {lost} | {finding} |", flush=True)


KILLED = {
    "sloppy": {"sloppy": True},
    "in order": {},
    "in order, buffer_size=16": {"buffer_size": 16},
}
KILLED_COUNT = 4000
KILLED_CALLS = 32


async def killed_job(url, folder, name):
    options = {"num_parallel_calls": KILLED_CALLS, "limits": [ap.RateLimit(REQUESTS)], **KILLED[name]}
    return await run_job(url, KILLED_COUNT, folder, stalls=True, **options)


async def cost_of_kills(name, kills=5):
    """One call in a thousand takes 3 s, so that results wait for their turn."""
    repeats = []
    with tempfile.TemporaryDirectory() as folder:
        async with api("a second's burst", AMPLE, "exact") as url, aiohttp.ClientSession(url) as session:
            ends = [0]
            for _ in range(kills):
                process = await start("--job", url, folder, name)
                await process.stdout.readline()
                await asyncio.sleep(random.uniform(2.5, 4.5))
                process.kill()
                await process.communicate()
                async with session.get("/counts") as response:
                    ends.append(len((await response.json())["accepted"]))
            _, lost, counts = await killed_job(url, folder, name)
    assert lost == 0
    calls = counts["accepted"]
    for first, stop in itertools.pairwise(ends):
        repeats.append(len(set(calls[first:stop]) & set(calls[stop:])))
    print(f"| {name} | {statistics.median(repeats):.0f} | {max(repeats)} |", flush=True)


async def main(parts, seconds):
    head = "| Limit that binds | Retry-After | Used | Refused | Given up | explain() |\n|---|---|---:|---:|---:|---|"
    if "known" in parts:
        print(f"With limits=\n\n{head}")
        for quota, tokens in [
            ("a second's burst", AMPLE),
            ("windows of a second", AMPLE),
            ("a second's burst", SCARCE),
        ]:
            await use_of_limit(quota, tokens, "whole", seconds, is_known=True)
    if "hidden" in parts:
        print(f"\nWith the limit hidden\n\n{head}")
        for quota, tokens, retry_after in [
            *((quota, AMPLE, retry_after) for quota in QUOTAS for retry_after in RETRY_AFTER),
            ("a second's burst", SCARCE, "whole"),
        ]:
            await use_of_limit(quota, tokens, retry_after, seconds, is_known=False)
    if "kill" in parts:
        print(f"\n{KILLED_CALLS} calls at once, {REQUESTS} a second\n")
        print("| Map | Calls that a kill repeats, median | Most |\n|---|---:|---:|")
        for name in KILLED:
            await cost_of_kills(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {' '.join(PARTS)}; default: all")
    parser.add_argument("--seconds", type=float, default=30, help="of each job, at the limit (default: %(default)s)")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    if args.serve:
        asyncio.run(serve(*args.serve))
    elif args.job:
        print("started", flush=True)
        asyncio.run(killed_job(*args.job))
    else:
        asyncio.run(main(args.parts or PARTS, args.seconds))
