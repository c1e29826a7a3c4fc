"""Upstreams and settings that the cache's tests share."""

import asyncio
import contextlib
import random
from unittest import mock

import asyncpipe as ap
from asyncpipe._ops.cache import identity
from asyncpipe._ops.cache.store import SIZES


def counted(dataset, calls):
    return dataset.map(lambda x: calls.append(x) or x)


async def jitter(x):
    for _ in range(random.randrange(6)):
        await asyncio.sleep(0)
    return x


UNPREDICTABLE = {
    "unseeded": lambda ds: ds.shuffle(16),
    "permuted": lambda ds: ds.shuffle(),
    "seeded": lambda ds: ds.shuffle(16, seed=1),
    "sloppy": lambda ds: ds.map(jitter, 8, sloppy=True),
    "sloppy, then shuffled": lambda ds: ds.map(jitter, 8, sloppy=True).shuffle(8),
    "inner": lambda ds: ds.batch(10, collate=list).interleave(lambda part: ap.from_items(part).shuffle(), 3),
}


@contextlib.contextmanager
def small_caches():
    """A few elements make several segments. A cache's identity leaves out functions, which each build wraps anew."""
    sizes = {
        "segment_waypoints": 2,
        "waypoint_spacing": 3,
        "waypoint_spacing_with_decisions": 2,
        "waypoint_bytes_per_element": 10**9,
    }
    with mock.patch.multiple(SIZES, **sizes), mock.patch.object(identity, "fingerprinted_values", lambda node: {}):
        yield
