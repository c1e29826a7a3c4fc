"""`reduce`."""

import pytest

import asyncpipe as ap


async def test_reduce():
    async def add(total, x):
        return total + x

    assert await ap.range(5).reduce(1, add) == 11
    with pytest.raises(RuntimeError, match="StopIteration"):
        await ap.range(5).reduce(0, lambda total, x: next(iter(())))
