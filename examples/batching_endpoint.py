"""An aiohttp endpoint that gathers concurrent requests into batches for a model. Needs aiohttp and scikit-learn.

A batch goes to the model when it is full, or a few milliseconds after its first request. Run as it is, this sends
requests to itself and reports; with `--port` it serves `POST /predict` with `{"pixels": [64 numbers]}`.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository (1998), CC BY 4.0.
"""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import numpy as np
from aiohttp import ClientSession, web

import asyncpipe as ap

PIXELS = 64
TEST_IMAGES = 300


class Job(NamedTuple):
    pixels: np.ndarray
    answer: asyncio.Future


def make_app(
    predict: Callable[[np.ndarray], np.ndarray], batch_size: int = 32, wait: float = 0.005, backlog: int = 1000
) -> web.Application:
    waiting: asyncio.Queue[Job] = asyncio.Queue(backlog)

    async def jobs() -> AsyncIterator[Job]:
        while True:
            yield await waiting.get()

    def run_model(batch: list[Job]) -> list[tuple[Job, int | None]]:
        # An error would take the batch's place in the pipeline, and its requests would never be answered.
        try:
            return list(zip(batch, predict(np.stack([job.pixels for job in batch])).tolist(), strict=True))
        except Exception:
            app.logger.exception("the model failed on a batch")
            return [(job, None) for job in batch]

    results = (
        ap.from_iterable(jobs)
        .batch(batch_size, timeout=wait, collate=list)
        .map(run_model, 1, executor="thread", buffer_size=0)  # meanwhile the loop takes in the next batch's requests
    )

    async def answer_all() -> None:
        async with results.open() as batches:
            async for batch in batches:
                for job, digit in batch:
                    if not job.answer.done():  # its handler may have been cancelled
                        job.answer.set_result(digit)

    async def pipeline(app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(answer_all())
        yield
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    async def handle(request: web.Request) -> web.Response:
        try:  # checked here, so that one bad request does not fail the others in its batch
            pixels = np.asarray_chkfinite((await request.json())["pixels"], float).reshape(PIXELS)
        except (ValueError, TypeError, KeyError, OverflowError):
            raise web.HTTPBadRequest(text=f'send JSON of the form {{"pixels": [{PIXELS} numbers]}}') from None
        if waiting.full():
            raise web.HTTPServiceUnavailable(text="too many requests are waiting", headers={"Retry-After": "1"})
        waiting.put_nowait(job := Job(pixels, asyncio.get_running_loop().create_future()))
        if (digit := await job.answer) is None:
            raise web.HTTPInternalServerError(text="the model failed")
        return web.json_response({"digit": digit})

    app = web.Application()
    app.router.add_post("/predict", handle)
    app.cleanup_ctx.append(pipeline)
    return app


async def demonstrate(predict: Callable[[np.ndarray], np.ndarray], images: np.ndarray, labels: np.ndarray) -> None:
    sizes = []

    def counting(batch: np.ndarray) -> np.ndarray:
        sizes.append(len(batch))
        return predict(batch)

    async def ask(image: np.ndarray) -> int:
        async with session.post("/predict", json={"pixels": image.tolist()}) as reply:
            return (await reply.json())["digit"]

    runner = web.AppRunner(make_app(counting))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}", raise_for_status=True) as session:
            digits = await ap.from_slices(images).map(ask, 64).to_list()
    finally:
        await runner.cleanup()
    print(f"{len(digits)} requests in {len(sizes)} calls of the model; accuracy {np.mean(digits == labels):.3f}")


def main() -> None:
    from sklearn.datasets import load_digits
    from sklearn.svm import SVC

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, help="serve on this port of 127.0.0.1 until interrupted")
    port = parser.parse_args().port
    images, labels = load_digits(return_X_y=True)
    model = SVC().fit(images[TEST_IMAGES:], labels[TEST_IMAGES:])
    if port is None:
        asyncio.run(demonstrate(model.predict, images[:TEST_IMAGES], labels[:TEST_IMAGES]))
    else:
        web.run_app(make_app(model.predict), host="127.0.0.1", port=port)


if __name__ == "__main__":
    main()
