import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, fail_on, outcomes


async def test_a_failed_element_fails_its_tuple_and_the_inputs_stay_aligned():
    pairs = ap.range(4).map(fail_on(1, 2)).zip(ap.range(10, 20).map(fail_on(12)))
    assert await outcomes(pairs) == [(0, 10), ERROR, ERROR, (3, 13)]


async def test_inputs_whose_runs_differ_in_length_stay_aligned_across_a_restore():
    def make():
        return ap.range(40).zip(ap.range(30).batch(3, collate=list).unbatch())

    assert await make().to_list() == [(x, x) for x in range(30)]
    await assert_resumable(make)


async def test_skipped_tuples_are_not_computed():
    calls = []
    pairs = ap.range(100).map(lambda x: calls.append(x) or x).zip(ap.count())
    assert await pairs.skip(98).to_list() == [(98, 98), (99, 99)]
    assert calls == [98, 99]


def test_the_length_is_known_if_all_are_or_one_is_zero():
    unknown = ap.range(5).filter(bool)
    assert ap.range(3).zip(ap.count()).cardinality() == 3
    assert ap.range(3).zip(unknown).cardinality() is None
    assert ap.range(0).zip(unknown).cardinality() == 0
