"""A rate-limited job against a flaky HTTP API, written to Parquet with a folder of failures. Needs aiohttp and pyarrow.

    python examples/batch_job.py FOLDER
    python examples/batch_job.py FOLDER --retry

It has each line of FOLDER/inputs.txt (made up if missing) factorised by an API that it starts on 127.0.0.1. Kill it at
any moment and run it again: in the end, each input is exactly once in FOLDER/results or in FOLDER/failures. `--retry`
is a second job, which tries the failures of the first again. Calls since the last commit are made again, so an API with
side effects needs an idempotency key, such as the line's number.
"""

import argparse
import asyncio
import contextlib
import math
import random
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import pyarrow as pa
from aiohttp import web

import asyncpipe as ap

TIMEOUT = 2.0  # seconds for one attempt
# Without a schema the first answer would settle the fields, and not all answers have the same.
SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "input": pa.string(),
        "factors": pa.list_(pa.int64()),
        "notes": pa.struct({"is_prime": pa.bool_(), "root": pa.int64()}),
    }
)


class RefusedError(Exception):
    """The API will never take this input, so trying again is of no use."""


async def run_job(folder: Path, session: aiohttp.ClientSession, rate: float, *, retry: bool) -> ap.WriteSummary:
    async def call(item: tuple[int, str]) -> dict:
        line, text = item
        async with session.post("/factors", data=text) as response:
            if response.status == 400:
                raise RefusedError(await response.text())
            response.raise_for_status()  # A Retry-After in this error pauses all the calls.
            return {"line": line, "input": text, **await response.json()}

    if retry:
        items = ap.read_jsonl(folder / "failures" / "part-*.jsonl").map(lambda failure: failure["input"])
    else:
        items = ap.read_text(folder / "inputs.txt").enumerate(1)
    retries = ap.Retry(5, on=(aiohttp.ClientError, TimeoutError), backoff=0.02)
    results = items.map(call, 64, sloppy=True, limits=[ap.RateLimit(rate)], timeout=TIMEOUT, retries=retries)
    prefix = "retry" if retry else "part"
    return await results.write_parquet(folder / "results", prefix=prefix, schema=SCHEMA, failures=folder / "failures")


IS_MENDED = web.AppKey("is_mended", bool)


async def factorise(request: web.Request) -> web.Response:
    text, luck = await request.text(), random.random()
    await asyncio.sleep(2 * TIMEOUT if luck < 0.005 else random.uniform(0.005, 0.05))
    if luck > 0.97 and request.transport is not None:
        request.transport.abort()
    if luck > 0.91:
        raise web.HTTPServiceUnavailable
    if luck > 0.9:
        raise web.HTTPTooManyRequests(headers={"Retry-After": "0.1"})
    if not (text.isdecimal() and len(text) < 10 and (number := int(text)) > 1):
        raise web.HTTPBadRequest(text="not a whole number from 2 to 999999999")
    if number % 101 == 0 and not request.app[IS_MENDED]:  # a bug that no retry gets past
        raise web.HTTPInternalServerError
    factors, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            factors.append(divisor)
            number //= divisor
    notes: dict[str, int] = {} if factors else {"is_prime": True}
    if (root := math.isqrt(int(text))) ** 2 == int(text):
        notes["root"] = root
    return web.json_response({"factors": [*factors, number]} | ({"notes": notes} if notes else {}))


@contextlib.asynccontextmanager
async def flaky_api(*, is_mended: bool) -> AsyncIterator[str]:
    """Stands in for a real service. It stalls, drops connections and sheds load at random."""
    app = web.Application()
    app[IS_MENDED] = is_mended
    app.router.add_post("/factors", factorise)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def main(folder: Path, rate: float, retry: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (inputs := folder / "inputs.txt").exists():
        lines = ["n/a" if number % 40 == 0 else str(number) for number in range(1001, 1601)]
        (draft := inputs.with_suffix(".draft")).write_text("\n".join(lines) + "\n")
        draft.replace(inputs)
    async with flaky_api(is_mended=retry) as url, aiohttp.ClientSession(url) as session:
        summary = await run_job(folder, session, rate, retry=retry)
    print(f"{summary.elements} results and {summary.failures} failures")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="holds the inputs, the results and the failures")
    parser.add_argument("--rate", type=float, default=100, help="calls a second (default: %(default)s)")
    parser.add_argument("--retry", action="store_true", help="try the failures again, now that the API is mended")
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments.folder, arguments.rate, arguments.retry))
    except KeyboardInterrupt:
        raise SystemExit("interrupted; run it again to go on") from None
