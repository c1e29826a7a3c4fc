"""A target that misbehaves in every way, for the test of the supervisor."""

import contextlib
import os
import random
import time


def hold(size):
    held = b"x" * size
    time.sleep(100)
    return held


@contextlib.asynccontextmanager
async def cases(folder):
    ways = [lambda: {}[0], lambda: os._exit(3), lambda: hold(70 << 20), lambda: hold(0), lambda: "read"]
    by_first_draw = {random.Random(seed).random(): way for seed, way in enumerate(ways)}

    async def case(dice):
        return by_first_draw[dice.random()]()

    yield case
