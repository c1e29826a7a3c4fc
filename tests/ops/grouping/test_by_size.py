import numpy as np

import asyncpipe as ap


def test_an_element_over_the_total_is_a_batch_of_its_own():
    words = ap.from_items(["a", "toolong", "", "b", "cd"])
    assert list(words.batch_by_size(3, collate="+".join)) == ["a", "toolong", "+b+cd"]
    assert list(ap.range(3).batch_by_size(300, size=lambda x: np.uint8(200))) == [[0], [1], [2]]
