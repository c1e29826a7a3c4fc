import math

import asyncpipe as ap
from asyncpipe.testing import assert_resumable


async def test_reading_skipping_and_restoring_pass_over_empty_inputs():
    def make():
        return ap.range(0).concatenate(ap.range(2), ap.range(0), ap.range(2, 5), ap.range(0))

    for skipped in range(7):
        assert await make().skip(skipped).to_list() == list(range(skipped, 5))
    await assert_resumable(make)


async def test_an_input_starts_only_when_the_one_before_has_ended():
    events = []

    def logged(label):
        async def generate():
            events.append(f"{label} starts")
            yield label
            events.append(f"{label} ends")

        return ap.from_iterable(generate)

    assert await logged("a").concatenate(logged("b")).to_list() == ["a", "b"]
    assert events == ["a starts", "a ends", "b starts", "b ends"]


def test_the_length_is_known_if_all_are_or_one_is_endless():
    unknown = ap.range(5).filter(bool)
    assert ap.range(3).concatenate(ap.range(4)).cardinality() == 7
    assert ap.range(3).concatenate(unknown).cardinality() is None
    assert unknown.concatenate(ap.count()).cardinality() == math.inf
