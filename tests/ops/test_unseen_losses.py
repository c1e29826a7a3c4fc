"""Where several operators can lose data without an error, a warning says so, once. Any other warning is an error."""

import collections

import numpy as np
import pytest

import asyncpipe as ap
from tests.ops.helpers import dying, warned


@pytest.mark.parametrize(
    "select",
    [
        lambda ds: ds.skip(9),
        lambda ds: ds.shard(2, 0),
        lambda ds: ds.shard(4, 0, remainder="drop"),
        lambda ds: ds.filter(lambda _: True).map(str).shard(2, 0),
        lambda ds: ds.batch(2).shard(2, 1),
        lambda ds: ds.batch(2).unbatch().skip(9),
        lambda ds: ds.group_by_window(bool, 1).skip(9),
        lambda ds: ds.window(1, shift=4),
        lambda ds: ds.split(1e-9, 1)[0],
    ],
)
@pytest.mark.parametrize("kind", ["iterable", "files", "interleaved"])
def test_passing_over_an_error_that_cut_a_source_short_warns(tmp_path, select, kind):
    (path := tmp_path / "a").write_bytes(b"1122334455!")
    read = lambda path: ap.read_fixed_length(path, 2)  # noqa: E731
    sources = {"iterable": ap.from_iterable(dying), "files": read(path)}
    (message,) = warned(select(sources.get(kind, ap.list_files(path).interleave(read, 2))))[1]
    assert "was cut short by" in message and "passed over" in message


Pair = collections.namedtuple("Pair", "wave label")


@pytest.mark.parametrize(
    ("element", "key"),
    [({"label": 0, "wave": np.ones(5)}, "'wave'"), (([1, 2, 3], 0), "0"), (Pair(np.ones(5), 1), "0")],
)
def test_the_length_of_a_record_is_no_length(element, key):
    rows = ap.from_items([element] * 3).repeat(2)
    (bucketed,), (sized,) = warned(rows.bucket_by_sequence_length([3], [2, 2]))[1], warned(rows.batch_by_size(9))[1]
    assert f"length=lambda element: len(element[{key}])" in bucketed
    assert f"size=lambda element: len(element[{key}])" in sized
    assert warned(rows.batch_by_size(9, size=lambda row: len(row)))[1] == []
    assert warned(ap.from_items([(1, 2, 3), ("a", "b")]).batch_by_size(9))[1] == []
