"""A batch job against a flaky HTTP API: rate-limited, with retries and a folder of failures. Needs aiohttp.

    python examples/batch_job.py FOLDER

It has each line of FOLDER/inputs.txt (made up if missing) factorised by an API that it starts on 127.0.0.1. Kill it at
any moment and run it again: in the end, each input is exactly once in FOLDER/results or in FOLDER/failures. Calls since
the last commit are made again, so an API with side effects needs an idempotency key, such as the line's number.
"""

import argparse
import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
from aiohttp import web

import asyncpipe as ap

TIMEOUT = 2.0  # seconds for one attempt


class RefusedError(Exception):
    """The API will never take this input, so trying again is of no use."""


async def run_job(folder: Path, session: aiohttp.ClientSession, rate: float) -> ap.WriteSummary:
    async def call(item: tuple[int, str]) -> dict:
        line, text = item
        async with session.post("/factors", data=text) as response:
            if response.status == 400:
                raise RefusedError(await response.text())
            response.raise_for_status()
            return {"line": line, "input": text, "factors": await response.json()}

    retries = ap.Retry(5, on=(aiohttp.ClientError, TimeoutError), backoff=0.02)
    return await (
        ap.read_text(folder / "inputs.txt")
        .enumerate(1)
        .map(call, ap.AUTOTUNE, sloppy=True, limits=[ap.RateLimit(rate)], timeout=TIMEOUT, retries=retries)
        .write_jsonl(folder / "results", failures=folder / "failures")
    )


async def factorise(request: web.Request) -> web.Response:
    text, luck = await request.text(), random.random()
    await asyncio.sleep(2 * TIMEOUT if luck < 0.005 else random.uniform(0.005, 0.05))
    if luck > 0.97 and request.transport is not None:
        request.transport.abort()
    if luck > 0.9:
        raise web.HTTPServiceUnavailable
    if not (text.isdecimal() and len(text) < 10 and (number := int(text)) > 1):
        raise web.HTTPBadRequest(text="not a whole number from 2 to 999999999")
    if number % 101 == 0:  # a bug that no retry gets past
        raise web.HTTPInternalServerError
    factors, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            factors.append(divisor)
            number //= divisor
    return web.json_response([*factors, number])


@contextlib.asynccontextmanager
async def flaky_api() -> AsyncIterator[str]:
    """Stands in for a real service. It stalls, drops connections and sheds load at random."""
    app = web.Application()
    app.router.add_post("/factors", factorise)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def main(folder: Path, rate: float) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (inputs := folder / "inputs.txt").exists():
        lines = ["n/a" if number % 40 == 0 else str(number) for number in range(1001, 1601)]
        (draft := inputs.with_suffix(".draft")).write_text("\n".join(lines) + "\n")
        draft.replace(inputs)
    async with flaky_api() as url, aiohttp.ClientSession(url) as session:
        summary = await run_job(folder, session, rate)
    print(f"{summary.elements} results and {summary.failures} failures")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="holds the inputs, the results and the failures")
    parser.add_argument("--rate", type=float, default=100, help="calls a second (default: %(default)s)")
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments.folder, arguments.rate))
    except KeyboardInterrupt:
        raise SystemExit("interrupted; run it again to go on") from None
