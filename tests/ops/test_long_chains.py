"""Pipelines with more stages than Python's recursion limit."""

import asyncpipe as ap


def test_a_long_chain_of_concatenations():
    dataset = ap.range(1)
    for x in range(1, 1500):
        dataset = dataset.concatenate(ap.from_items([x]))
    assert list(dataset) == list(range(1500))
