import numpy as np
import pytest

import asyncpipe as ap


def test_an_element_over_the_total_is_a_batch_of_its_own():
    words = ap.from_items(["a", "toolong", "", "b", "cd"])
    assert list(words.batch_by_size(3, collate="+".join)) == ["a", "toolong", "+b+cd"]
    assert list(ap.range(3).batch_by_size(300, size=lambda x: np.uint8(200))) == [[0], [1], [2]]


def test_batches_are_padded_on_request():
    rows = ap.from_items([{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}, {"ids": [4, 5, 6], "y": 2}])
    batches = rows.batch_by_size(3, size=lambda row: len(row["ids"]), collate="pad")
    assert [{key: array.tolist() for key, array in batch.items()} for batch in batches] == [
        {"ids": [[1, 2], [3, 0]], "y": [0, 1]},
        {"ids": [[4, 5, 6]], "y": [2]},
    ]
    with pytest.raises(ValueError, match="collate must be one of 'pad', not 'padded'"):
        rows.batch_by_size(3, collate="padded")


def test_a_cache_tells_padding_from_stacking(tmp_path):
    rows = ap.from_items([[1], [2]])
    assert len(list(rows.batch_by_size(3, collate=None).cache(tmp_path))) == 1
    with pytest.warns(ap.PipelineWarning, match="building the cache anew"):
        list(rows.batch_by_size(3, collate="pad").cache(tmp_path))
