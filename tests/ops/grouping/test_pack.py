import numpy as np

import asyncpipe as ap


def test_pack_splits_long_arrays_and_keeps_the_dtype():
    rows = list(ap.from_items([np.arange(1, 7, dtype=np.uint16), [], np.array([9], np.uint16)]).pack(4))
    assert [{key: array.tolist() for key, array in row.items()} for row in rows] == [
        {"values": [1, 2, 3, 4], "segment_ids": [1, 1, 1, 1], "positions": [0, 1, 2, 3]},
        {"values": [5, 6, 9, 0], "segment_ids": [1, 1, 2, 0], "positions": [0, 1, 0, 0]},
    ]
    assert {row["values"].dtype for row in rows} == {np.dtype(np.uint16)}
    assert next(iter(ap.from_items([np.ones(1, np.uint8)]).pack(2, padding_value=-1)))["values"].tolist() == [1, -1]


def test_more_bins_leave_less_padding():
    sequences = ap.from_items([[1] * n for n in (3, 4, 2, 1)])
    assert [len(list(sequences.pack(5, num_bins=bins))) for bins in (1, 2)] == [3, 2]
