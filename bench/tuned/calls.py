"""The functions that are mapped. Each gives back its number, so that the consumer can check order and count."""

import asyncio
import functools
import io
import time

import numpy as np
from PIL import Image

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
