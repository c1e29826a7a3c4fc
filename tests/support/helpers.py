"""Small tools that many tests share."""

import asyncio

import numpy as np

from asyncpipe._elements.structure import fields_of


class Boom(Exception):
    pass


ERROR = "error"


def fail_on(*values):
    def check(x):
        if x in values:
            raise Boom(x)
        return x

    return check


async def read(iterator, count=None, catch=Boom):
    """Up to `count` outcomes: elements, and ERROR for each one that raised."""
    outcomes = []
    while count is None or len(outcomes) < count:
        try:
            outcomes.append(await anext(iterator))
        except StopAsyncIteration:
            break
        except catch:
            outcomes.append(ERROR)
    return outcomes


async def outcomes(dataset, catch=Boom, **how):
    async with dataset.open(**(how or {"epoch": 0})) as iterator:
        return await read(iterator, catch=catch)


async def state_after(dataset, count, **how):
    async with dataset.open(**how) as iterator:
        return await read(iterator, count), iterator.save()


async def settle(turns=200):
    """Let every task run until it waits for something."""
    for _ in range(turns):
        await asyncio.sleep(0)


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


def described(value):
    """A value in a form that is equal only for equal types, dtypes, shapes and contents."""
    if (fields := fields_of(value)) is not None:
        return type(value), [(key, described(field)) for key, field in fields.items()]
    if isinstance(value, list):
        return [described(member) for member in value]
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.dtype.metadata, value.shape, value.tolist(), value.flags.writeable
    if type(value).__name__ == "Tensor":
        return value.dtype, value.shape, value.tolist(), value.stride()
    return type(value), value
