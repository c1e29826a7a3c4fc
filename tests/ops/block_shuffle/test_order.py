"""The order of `block_shuffle`, on spans that need no files."""

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncpipe._index.catalog import Spans
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._ops.block_shuffle.order import BlockOrder, default_lanes

MB = 1 << 20


def spans_of(rows):
    """Each row has a span's records, the weight of each, and whether it is seekable."""
    counts, weights, seekable = (np.array(column) for column in zip(*rows, strict=True))
    zeros = np.zeros(len(rows), np.int64)
    return Spans(np.cumsum([0, *counts]), counts * weights, seekable, zeros, zeros, zeros)


def order_of(rows, buffer_bytes=512 * MB, lanes=None, key=0, reader_bytes=0):
    return BlockOrder(spans_of(rows), reader_bytes, key, buffer_bytes, lanes, CancelToken())


def windows_of(order, lane):
    index = 0
    while index < len(range(lane, order.size, order.lanes)):
        yield (window := order.window(lane, index))
        assert window.start == index
        index += len(window.records)


ROWS = st.tuples(st.sampled_from([1, 2, 50, 3000]), st.sampled_from([64, 1000, 70_000]), st.booleans())


@settings(deadline=None, max_examples=60, derandomize=True)
@given(st.lists(ROWS, min_size=1, max_size=9), st.sampled_from([1, MB, 512 * MB]), st.sampled_from([None, 1, 5, 24]))
def test_it_is_a_permutation_whose_windows_fit_the_buffer(rows, buffer_bytes, lanes):
    order = order_of(rows, buffer_bytes, lanes)
    positions = np.arange(order.size)
    records = order.records_at(positions)
    assert np.array_equal(np.sort(records), positions)
    assert np.array_equal(order_of(rows, buffer_bytes, lanes).records_at(positions[::-7]), records[::-7])
    for lane in range(order.lanes):
        heaviest = max((window.weight for window in windows_of(order, lane)), default=0)
        share = max(buffer_bytes // order.lanes, 64 << 10)
        assert heaviest <= share + 6 * MB // order.lanes + min(share, MB) + 70_000


@pytest.mark.parametrize(
    ("rows", "buffer_bytes", "reader_bytes", "digest"),
    [
        ([(3000, 1064, True)] * 64, 20 * MB, 0, "15bc42ec17da0be9"),
        ([(1000 + n, 900, False) for n in range(100)], 512 * MB, MB, "1c33b45b034b0505"),
        (
            [(1, 64, True), (200_000, 70, True), (300, 90_000, False), *[(5, 300, False)] * 5000],
            MB,
            3 * MB,
            "3d6719e50103f999",
        ),
        ([(10**9, 1064, True)], 512 * MB, 0, "aba4ac7b43263706"),
    ],
)
def test_the_order_is_kept_for_good(rows, buffer_bytes, reader_bytes, digest):
    order = order_of(rows, buffer_bytes, key=7, reader_bytes=reader_bytes)
    positions = np.concatenate([np.arange(50_000), np.arange(order.size - 50_000, order.size)])
    assert xxhash.xxh3_64_hexdigest(order.records_at(positions).astype("<i8").tobytes()) == digest


@pytest.mark.parametrize(
    ("rows", "reader_bytes", "lanes"),
    [
        ([(3, 100, True)], 0, 1),
        ([(3, 10 * MB, True)], 0, 2),
        ([(1000, 1000, True)], 0, 24),
        ([(10_000, 1000, True)], 0, 192),
        ([(10**6, 1000, False)], MB, 1),
        ([(10**6, 1000, False), (1000, 1000, True)], MB, 1),
        ([(10**5 + n, 1000, False) for n in range(8)], MB, 8),
        ([(10**5, 1000, False)] * 64, MB, 8),
        ([(10**5, 1000, False)] * 100, MB, 24),
        ([(10**5, 1000, False)] * 1024, MB // 2, 192),
        ([(10**5, 1000, False)] * 1024, 3 * MB, 96),
        ([(10**5, 1000, False)] * 1024, 100 * MB, 8),
    ],
)
def test_the_default_lanes(rows, reader_bytes, lanes):
    assert default_lanes(spans_of(rows), 512 * MB, reader_bytes) == lanes


def test_sorted_classes_mix_nearly_as_in_a_full_shuffle():
    order = order_of([(3000, 1064, True)] * 64, 192_000 * 1064 // 10)
    batches = order.records_at(np.arange(192_000)).reshape(-1, 256) // 1920
    classes = [len(set(batch)) for batch in batches.tolist()]
    in_a_full_shuffle = 100 * (1 - 0.99**256)
    assert np.mean(classes) > 0.95 * in_a_full_shuffle
    assert np.mean(classes[:10]) > 0.9 * in_a_full_shuffle


@pytest.mark.parametrize("files", [8, 16, 64, 108, 128, 216, 500, 860])
def test_little_of_compressed_shards_is_read_twice(files):
    counts = np.random.default_rng(files).integers(900, 1100, files)
    firsts = np.cumsum([0, *counts])
    shares = []
    for key in range(5):
        order = order_of([(count, 20_000, False) for count in counts], key=key)
        read = 0
        for lane in range(order.lanes):
            records = np.concatenate([window.records for window in windows_of(order, lane)])
            entries = records[np.flatnonzero(np.diff(records, prepend=-2) != 1)]
            read += len(records) + (entries - firsts[np.searchsorted(firsts, entries, "right") - 1]).sum()
        shares.append(read / firsts[-1])
    assert np.mean(shares) < 1.1
