"""`len` and `peek`, and the counts that they and `assert_cardinality` accept."""

import pytest

import asyncpipe as ap

ODD = ap.range(10).filter(lambda x: x % 2)


def test_len_is_the_cardinality_and_a_dataset_is_always_true():
    assert [len(ap.range(7).batch(2)), len(ap.range(0)), len(ODD.assert_cardinality(5).repeat(2))] == [4, 0, 10]
    assert all([ap.range(0), ODD, ap.count()])
    with pytest.raises(TypeError, match="index=.*assert_cardinality"):
        len(ODD)
    with pytest.raises(TypeError, match="endless"):
        len(ap.count())


async def test_peek_computes_only_what_it_gives_and_works_beside_a_running_loop():
    calls = []
    dataset = ap.count().map(lambda x: calls.append(x) or x)
    assert [dataset.peek(), dataset.peek(0), dataset.peek(count=1)] == [[0, 1, 2], [], [0]]
    assert calls == [0, 1, 2, 0]
    assert ap.range(2).peek(5) == [0, 1]


def test_peeking_is_silent_and_spoils_no_cache(tmp_path):
    dataset = ap.range(2).cache(tmp_path).shuffle(seed=0)
    assert dataset.peek() == dataset.peek() == list(dataset)


@pytest.mark.parametrize("method", [ODD.peek, ODD.assert_cardinality])
@pytest.mark.parametrize(("count", "error"), [(-1, ValueError), (1.5, TypeError), (None, TypeError), (True, TypeError)])
def test_bad_counts(method, count, error):
    with pytest.raises(error, match="count"):
        method(count)
