"""An aiohttp server that batches requests for a model, and streams a dataset. Needs aiohttp and scikit-learn.

A batch goes to the model when it is full, or a few milliseconds after its first request. Run as it is, this sends
requests to itself and reports. With `--port` it serves these until it gets SIGINT or SIGTERM:

- `POST /predict` with `{"pixels": [64 numbers]}`;
- `GET /digits`: the model's answer for each test image, as JSON lines for any client;
- `/service/datasets/images`: those images for `read_remote`, which goes on where it was after a restart.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository (1998), CC BY 4.0.
"""

import argparse
import asyncio
from collections.abc import AsyncIterator, Callable

import numpy as np
from aiohttp import ClientSession, web

import asyncpipe as ap
from asyncpipe import service

PIXELS = 64
TEST_IMAGES = 300
SHUTDOWN_SECONDS = 5  # aiohttp gives an open stream twice this. By default that is two minutes.


def make_app(
    predict: Callable[[np.ndarray], np.ndarray],
    images: ap.Dataset[np.ndarray],
    batch_size: int = 32,
    wait: float = 0.005,
    backlog: int = 1000,
) -> web.Application:
    digit_of = ap.Batcher(lambda rows: predict(np.stack(rows)).tolist(), batch_size, timeout=wait, max_waiting=backlog)

    async def batching(app: web.Application) -> AsyncIterator[None]:
        async with digit_of:
            yield

    async def handle(request: web.Request) -> web.Response:
        try:  # checked here, so that one bad request does not fail the others in its batch
            pixels = np.asarray_chkfinite((await request.json())["pixels"], float).reshape(PIXELS)
        except (ValueError, TypeError, KeyError, OverflowError):
            raise web.HTTPBadRequest(text=f'send JSON of the form {{"pixels": [{PIXELS} numbers]}}') from None
        try:
            return web.json_response({"digit": await digit_of(pixels)})
        except asyncio.QueueFull:
            raise web.HTTPServiceUnavailable(text="too many are waiting", headers={"Retry-After": "1"}) from None

    async def digits(request: web.Request) -> web.StreamResponse:
        return await service.stream_response(request, images.map(digit_of, batch_size))

    app = web.Application()
    app.router.add_post("/predict", handle)
    app.router.add_get("/digits", digits)
    app.add_subapp("/service", service.make_app({"images": images}))
    app.cleanup_ctx.append(batching)
    return app


async def demonstrate(predict: Callable[[np.ndarray], np.ndarray], images: np.ndarray, labels: np.ndarray) -> None:
    sizes = []

    def counting(batch: np.ndarray) -> np.ndarray:
        sizes.append(len(batch))
        return predict(batch)

    async def ask(image: np.ndarray) -> int:
        async with session.post("/predict", json={"pixels": image.tolist()}) as reply:
            return (await reply.json())["digit"]

    runner = web.AppRunner(make_app(counting, ap.from_slices(images)))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        async with ClientSession(url, raise_for_status=True) as session:
            digits = await ap.read_remote(f"{url}/service/datasets/images").map(ask, 64).to_list()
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
        app = make_app(model.predict, ap.from_slices(images[:TEST_IMAGES]))
        web.run_app(app, host="127.0.0.1", port=port, shutdown_timeout=SHUTDOWN_SECONDS)


if __name__ == "__main__":
    main()
