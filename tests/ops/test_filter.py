"""`filter`."""

import asyncio

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, outcomes


@pytest.mark.parametrize("odd", ["number", "awaitable", "error", "stop"])
@pytest.mark.parametrize("at", [0, 700, 2999])
async def test_a_predicate_is_called_once_whatever_it_comes_to_answer(odd, at):
    calls = []

    def keep(x):
        calls.append(x)
        if x != at:
            return x % 3 == 0
        if odd in ("error", "stop"):
            raise Boom if odd == "error" else StopIteration
        return 7 if odd == "number" else asyncio.sleep(0, True)

    special = ERROR if odd in ("error", "stop") else at
    expected = [special if x == at else x for x in range(3000) if x % 3 == 0 or x == at]
    assert await outcomes(ap.range(3000).filter(keep), catch=(Boom, RuntimeError)) == expected
    assert calls == list(range(3000))
