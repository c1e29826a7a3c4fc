"""The errors of a user's function, in the operators that call one on the loop."""

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, fail_on, read


@pytest.mark.parametrize(
    "apply",
    [
        lambda ds, fn: ds.scan(0, lambda state, x: (state, fn(x)), name="mine"),
        lambda ds, fn: ds.take_while(fn, name="mine"),
        lambda ds, fn: ds.unique(fn, name="mine"),
    ],
)
async def test_errors_name_the_stage_and_stop_iteration_is_one(apply):
    def fn(x):
        if x == 3:
            raise StopIteration
        return fail_on(2)(x)

    async with apply(ap.range(1, 5), fn).open() as it:
        assert await anext(it) == 1
        with pytest.raises(Boom, match="stage mine, element 1"):
            await anext(it)
        assert await read(it, catch=RuntimeError) == [ERROR, 4]
