"""A batch job against a flaky HTTP API: rate-limited, with retries and a file of failures. Needs aiohttp.

    python examples/batch_job.py FOLDER

It has each line of FOLDER/inputs.txt (made up if missing) factorised by an API that it starts on 127.0.0.1. Kill it at
any moment and run it again: in the end, each input is exactly once in results.jsonl or in failures.jsonl. Calls since
the last checkpoint are made again, so an API with side effects needs an idempotency key, such as the line's number.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
from aiohttp import web

import asyncpipe as ap

SAVE_EVERY = 25  # results
TIMEOUT = 2.0  # seconds for one attempt


class RefusedError(Exception):
    """The API will never take this input, so trying again is of no use."""


class Ledger:
    """The two output files and the pipeline's state, which are committed together.

    A checkpoint holds the state and the files' sizes. Whatever was written after it is cut off on the next start,
    because the pipeline will give that again.
    """

    def __init__(self, folder: Path) -> None:
        self._checkpoint = folder / "checkpoint.json"
        saved = json.loads(self._checkpoint.read_text()) if self._checkpoint.exists() else {}
        self.state = bytes.fromhex(saved["state"]) if saved else None
        self._files = {name: (folder / f"{name}.jsonl").open("ab", buffering=0) for name in ("results", "failures")}
        for name, file in self._files.items():
            file.truncate(saved.get(name, 0))

    def write(self, name: str, record: dict) -> None:
        self._files[name].write(json.dumps(record).encode() + b"\n")

    def commit(self, state: bytes) -> None:
        for file in self._files.values():
            os.fsync(file.fileno())
        sizes = {name: os.fstat(file.fileno()).st_size for name, file in self._files.items()}
        with (draft := self._checkpoint.with_suffix(".draft")).open("w") as file:
            json.dump({"state": state.hex(), **sizes}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._checkpoint)

    def close(self) -> None:
        for file in self._files.values():
            file.close()


async def run_job(inputs: Path, ledger: Ledger, session: aiohttp.ClientSession, rate: float) -> None:
    async def call(item: tuple[int, str]) -> dict:
        line, text = item
        async with session.post("/factors", data=text) as response:
            if response.status == 400:
                raise RefusedError(await response.text())
            response.raise_for_status()
            return {"line": line, "input": text, "factors": await response.json()}

    def note_failure(error: BaseException, item: tuple[int, str]) -> None:
        ledger.write("failures", {"line": item[0], "input": item[1], "error": f"{type(error).__name__}: {error}"})

    passing = (aiohttp.ClientError, TimeoutError)
    results = (
        ap.read_text(inputs)
        .enumerate(1)
        .throttle(rate)
        .map(call, 32, sloppy=True, timeout=TIMEOUT, retries=ap.Retry(5, on=passing, backoff=0.02))
        .ignore_errors(RefusedError, *passing, on_error=note_failure)
        # ignore_errors then never reads ahead of the loop below, so the failures on file are those in the state.
        .with_options(max_run_length=1)
    )
    async with results.open(state=ledger.state) as iterator:
        count = 0
        async for result in iterator:
            ledger.write("results", result)
            count += 1
            if count % SAVE_EVERY == 0:
                await asyncio.to_thread(ledger.commit, iterator.save())
        await asyncio.to_thread(ledger.commit, iterator.save())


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
    with contextlib.closing(Ledger(folder)) as ledger:
        print("resuming" if ledger.state else "starting", flush=True)
        async with flaky_api() as url, aiohttp.ClientSession(url) as session:
            await run_job(inputs, ledger, session, rate)
    for name in ("results", "failures"):
        print(f"{name}.jsonl: {(folder / f'{name}.jsonl').read_bytes().count(10)} lines")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="holds the inputs, the outputs and the checkpoint")
    parser.add_argument("--rate", type=float, default=100, help="new inputs a second (default: %(default)s)")
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments.folder, arguments.rate))
    except KeyboardInterrupt:
        raise SystemExit("interrupted; run it again to go on") from None
