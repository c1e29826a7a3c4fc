import math

import pytest

import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, fail_on, outcomes, read

ODD = ap.range(10).filter(lambda x: x % 2)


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
