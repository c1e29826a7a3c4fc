"""What all formats share: their stored names, and lazily split lines."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncpipe._formats.base import LazyLines
from asyncpipe._formats.csv.format import Csv
from asyncpipe._formats.fixed import FixedLength
from asyncpipe._formats.jsonl import JsonLines
from asyncpipe._formats.parquet import Parquet
from asyncpipe._formats.tar import Tar
from asyncpipe._formats.text import Text
from asyncpipe._formats.tfrecord import TFRecord


@pytest.mark.parametrize("format", [Csv, FixedLength, JsonLines, Parquet, Tar, Text, TFRecord])
def test_a_format_keeps_the_names_that_stored_data_has(format):
    assert format.stored_name == format.__name__
    assert format.stored_fields == tuple(field.name for field in dataclasses.fields(format))


@given(st.text("ab\n", min_size=1, max_size=60), st.booleans(), st.integers(0, 9), st.data())
def test_lines_split_a_few_at_a_time_are_those_of_the_text(text, as_bytes, split_length, data):
    newlines = text.count("\n")
    if as_bytes:
        text = text.encode()
    expected = text.splitlines()
    lines = LazyLines(text, newlines, split_length)
    assert len(lines) == len(expected)
    assert lines.split() == expected
    start = 0
    while start < len(expected):
        start = data.draw(st.integers(start, len(expected)), label="after skipping")
        stop = data.draw(st.integers(min(start + 1, len(expected)), len(expected)))
        assert lines[start:stop] == expected[start:stop]
        start = stop
