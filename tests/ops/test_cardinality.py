"""What chains of operators know of their length without reading."""

import math

import pytest

import asyncpipe as ap


@pytest.mark.parametrize("endless", [ap.count(), ap.range(3).repeat(), ap.count().filter(bool), ap.count().map(str)])
async def test_an_endless_dataset_is_neither_listed_nor_permuted(endless):
    with pytest.raises(ValueError, match="endless"):
        await endless.to_list()
    with pytest.raises(ValueError, match="endless"):
        endless.shuffle()


def test_cardinality_does_no_work():
    assert ap.range(10).map(lambda x: 1 / 0).batch(3).repeat(2).skip(1).cardinality() == 7
    assert ap.count().zip(ap.range(4)).concatenate(ap.count()).cardinality() == math.inf
    assert ap.range(3).ignore_errors().cardinality() is None
