"""`take`."""

import pytest

import asyncpipe as ap
from tests.ops.helpers import SOURCES, recorded
from tests.support.helpers import ERROR, fail_on, outcomes


@pytest.mark.parametrize("source", SOURCES)
def test_nothing_is_computed_past_a_take_or_under_a_skip(source):
    calls = []
    assert list(recorded(source(10_000), calls).skip(500).take(700)) == calls == list(range(500, 1200))
    calls.clear()
    assert len(list(recorded(source(10_000), calls).filter(lambda x: x % 2).batch(3).take(50))) == 50
    assert calls == list(range(300))


async def test_a_failed_element_counts():
    assert await outcomes(ap.range(9).map(fail_on(1, 3)).take(3)) == [0, ERROR, 2]
