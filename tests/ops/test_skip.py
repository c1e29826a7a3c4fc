"""`skip`."""

import pytest

import asyncpipe as ap
from tests.ops.helpers import SOURCES, recorded
from tests.support.helpers import ERROR, fail_on, outcomes


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("count", [0, 2, 5, 9])
def test_it_gives_the_rest_and_computes_nothing_else(source, count):
    calls = []
    assert list(recorded(source(5), calls).skip(count)) == calls == list(range(count, 5))


async def test_a_failed_element_counts():
    assert await outcomes(ap.range(5).filter(lambda x: fail_on(1, 3)(x) >= 0).skip(2)) == [2, ERROR, 4]
