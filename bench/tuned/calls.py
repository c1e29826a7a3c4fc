"""The functions that are mapped. Each gives back its number, so that the consumer can check order and count."""

import asyncio
import functools
import hashlib
import io
import statistics
import time

import numpy as np
from PIL import Image

from tuned.trial import WrongOutput

WAIT = 0.02
_TAIL = np.minimum(0.01 * (1 + np.random.default_rng(0).pareto(1.5, 4099)), 0.5).tolist()


async def wait(x):
    await asyncio.sleep(WAIT)
    return x


async def straggle(x):
    """10 ms or more, by a Pareto law, up to half a second."""
    await asyncio.sleep(_TAIL[x % len(_TAIL)])
    return x


def block(x):
    time.sleep(WAIT)
    return x


@functools.cache
def jpeg():
    coarse = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    Image.fromarray(coarse).resize((640, 480), Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def decode(x):
    Image.open(io.BytesIO(jpeg()), formats=["JPEG"]).load()
    return x


def spin(x):
    total = 0
    for i in range(20_000):
        total = (total * 31 + i) % 65_521
    return x


def same(x):
    return x


def check_numbers(batch, position):
    if batch != list(range(position, position + len(batch))):
        raise WrongOutput(f"the batch at {position} is {batch}")
    return len(batch)


def _python_work(steps):
    total = 0
    for i in range(steps):
        total = (total * 31 + i) % 65_521


def _native_work(steps):
    """It releases the GIL."""
    if steps:
        hashlib.pbkdf2_hmac("sha256", b"", b"", steps)


@functools.cache
def _steps_a_second(work):
    def seconds():
        began = time.thread_time()
        work(20_000)
        return time.thread_time() - began

    return 20_000 / statistics.median(seconds() for _ in range(21))


def function_of(stage):
    """A function that really does what a `Stage` says. With a size, it gives its number along with so many bytes."""
    python_steps = round(stage.gil * _steps_a_second(_python_work))
    native_steps = round(stage.cpu * _steps_a_second(_native_work))
    seconds, size = stage.wait, stage.size

    def compute(x):
        _python_work(python_steps)
        _native_work(native_steps)
        number = x[0] if isinstance(x, tuple) else x
        return (number, np.empty(size, np.uint8)) if size else number

    def blocking(x):
        if seconds:
            time.sleep(seconds)
        return compute(x)

    async def waiting(x):
        await asyncio.sleep(seconds)
        return compute(x)

    return waiting if stage.executor == "coroutine" else blocking
