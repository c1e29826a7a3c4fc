import tracemalloc

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._util import recycling

BYTE = np.dtype(np.uint8)
SIZE = 1 << 20


@pytest.mark.parametrize("keep", [lambda a: a, lambda a: a[5:][::2].T, memoryview, lambda a: np.frombuffer(a[1:].data)])
def test_a_block_is_used_again_only_when_every_view_has_gone(keep):
    with recycling.during_a_pass():
        array = recycling.empty((SIZE + 1,), BYTE)
        address = array.ctypes.data
        kept = keep(array)
        del array
        other = recycling.empty((SIZE + 1,), BYTE)
        assert other.ctypes.data != address
        del kept
        assert [block.ctypes.data for block in recycling._free_blocks] == [address]
        assert recycling.empty((SIZE + 1,), BYTE).ctypes.data == address


def test_other_sizes_do_not_pile_up_and_nothing_outlives_the_pass():
    tracemalloc.start()
    try:
        with recycling.during_a_pass():
            for extra in range(50):
                recycling.empty((SIZE + extra,), BYTE)
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * SIZE
    assert left < SIZE / 4


async def test_batches_that_are_kept_in_part_are_never_overwritten():
    dataset = ap.range(200).map(lambda x: np.full((3, 20_000), x, np.float32)).batch(4)
    kept = [batch[1, 2, -3:] async for batch in dataset if batch[0, 0, 0] % 3 == 0]
    assert [row.tolist() for row in kept] == [[x + 1] * 3 for x in range(0, 200, 12)]
    assert all(row.flags.writeable for row in kept)
