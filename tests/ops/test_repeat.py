"""`repeat`."""

import asyncio

import asyncpipe as ap
from tests.ops.helpers import warned


def test_repeating_an_empty_pass_ends():
    assert list(ap.range(5).filter(lambda _: False).repeat().take(1)) == []
    assert asyncio.run(ap.range(5).filter(lambda _: False).repeat().to_list()) == []


def test_a_rank_whose_endless_repeat_is_empty_warns():
    found, (message,) = warned(ap.range(2).shard(4, 3).repeat().take(10))
    assert found == [] and "shard(4, 3)" in message
    assert warned(ap.range(2).shard(4, 3)) == warned(ap.range(0).repeat()) == ([], [])
