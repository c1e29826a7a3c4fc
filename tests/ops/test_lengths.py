"""`len`, `peek` and `assert_cardinality`."""

import math

import pytest

import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, fail_on, outcomes, read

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


async def test_a_right_count_changes_nothing():
    assert await outcomes(ODD.map(fail_on(3)).assert_cardinality(5)) == [1, ERROR, 5, 7, 9]
    assert ap.count().filter(bool).assert_cardinality(math.inf).take(2).cardinality() == 2
    await assert_resumable(lambda: ODD.assert_cardinality(5).shuffle(2, seed=0).prefetch(2))


@pytest.mark.parametrize(
    ("count", "given", "message"),
    [(0, 0, "more than 0"), (3, 3, "more than 3"), (6, 5, "ends after 5"), (math.inf, 5, "ends after 5")],
)
@pytest.mark.parametrize("after", [lambda ds: ds, lambda ds: ds.ignore_errors(), lambda ds: ds.map(abs, 2).prefetch()])
async def test_a_wrong_count_raises_where_it_shows_also_after_a_restore(count, given, message, after):
    dataset = after(ODD.assert_cardinality(count))
    async with dataset.open() as iterator:
        assert await read(iterator, given) == [1, 3, 5, 7, 9][:given]
        with pytest.raises(ap.DataError, match=rf"assert_cardinality\({count}\).*{message}"):
            await anext(iterator)
        state = iterator.save()
    assert await outcomes(dataset, ap.DataError, state=state) == [ERROR]


@pytest.mark.parametrize("count", [4, 6])
@pytest.mark.parametrize(
    "after",
    [
        lambda ds: ds.skip(20),
        lambda ds: ds.map(abs).shard(2, 1),
        lambda ds: ds.shard(2, 0, remainder="drop"),
        lambda ds: ds.batch(2, drop_remainder=True),
        lambda ds: ds.split(1, 1)[0],
        lambda ds: ds.cache(),
    ],
)
def test_no_later_stage_hides_a_wrong_count(count, after):
    dataset = after(ODD.assert_cardinality(count))
    for _ in range(2):
        with pytest.raises(ap.DataError, match="assert_cardinality"):
            list(dataset)
