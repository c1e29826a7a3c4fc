"""`range`, `from_items` and `from_slices`."""

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, fail_on, outcomes


@pytest.mark.parametrize("arguments", [(0,), (5,), (-3,), (2, 9), (9, 2), (9, -9, -4), (2**70, 2**70 + 3)])
def test_range_is_the_built_in_one(arguments):
    dataset, expected = ap.range(*arguments), list(range(*arguments))
    assert (list(dataset), dataset.cardinality()) == (expected, len(expected))
    assert all(type(x) is int for x in dataset.shuffle())


async def test_from_items_indexes_and_an_error_takes_one_place():
    class Squares:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return fail_on(2)(index) ** 2

    assert await outcomes(ap.from_items(Squares())) == [0, 1, ERROR, 9]
    assert sorted(map(str, await outcomes(ap.from_items(Squares()).shuffle()))) == ["0", "1", "9", ERROR]


def test_from_slices():
    rows = list(ap.from_slices(({"a": np.arange(4).reshape(2, 2)}, ["x", "y"])))
    assert [(row["a"].tolist(), name) for row, name in rows] == [([0, 1], "x"), ([2, 3], "y")]
    with pytest.raises(ValueError, match='"a" has 2 rows and field "b" has 3'):
        ap.from_slices({"a": np.zeros(2), "b": np.zeros(3)})
