import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import outcomes, state_after


async def test_changed_arguments_and_keys_are_refused():
    numbers = ap.range(30).with_options(max_run_length=1)
    _, state = await state_after(numbers.group_by_window(lambda x: x % 3, 3), 1)
    with pytest.raises(ap.CheckpointError, match="window_size was 3 and is now 4"):
        await outcomes(numbers.group_by_window(lambda x: x % 3, 4), state=state)
    with pytest.raises(ap.CheckpointError, match="group_by_window.*other keys"):
        await outcomes(numbers.group_by_window(lambda x: 0, 3), state=state)


def test_keys_may_be_anything_hashable():
    keys = ["b", None, (1, 2), np.array(5), 5]
    assert list(ap.range(5).group_by_window(keys.__getitem__, 9)) == [[0], [1], [2], [3, 4]]
    assert list(ap.from_items(["b", "a"]).group_by_window(str, 9)) == [["a"], ["b"]]


def test_buckets_pad_each_field():
    rows = ap.from_items([{"ids": [1] * n, "n": n} for n in (1, 5, 2, 3)])
    batches = rows.bucket_by_sequence_length([3], [2, 9], length=lambda row: row["n"], padding_values={"ids": -1})
    assert [batch["ids"].tolist() for batch in batches] == [[[1, -1], [1, 1]], [[1] * 5, [1, 1, 1, -1, -1]]]
