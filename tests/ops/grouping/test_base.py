"""What all the grouping operators have in common."""

import asyncio

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read, settle, state_after

# Each takes lists of three equal numbers, and gives its first group after at most six of them.
GROUPINGS = {
    "group_by_window": lambda ds: ds.group_by_window(lambda x: x[0] % 2, 3),
    "bucket_by_sequence_length": lambda ds: ds.bucket_by_sequence_length([2], [2, 4], length=lambda x: x[0] % 4),
    "batch_by_size": lambda ds: ds.batch_by_size(10),
    "pack": lambda ds: ds.pack(7, num_bins=2).map(lambda row: row["values"]),
    "pack dicts": lambda ds: ds.map(lambda x: {"x": x}).pack(7, num_bins=2).map(lambda row: row["x"]),
    "concatenate": lambda ds: ds.pack(7, method="concatenate").map(lambda row: row["values"]),
    "rebatch": lambda ds: ds.rebatch(7),
}


every_grouping = pytest.mark.parametrize("group", GROUPINGS.values(), ids=GROUPINGS)


def triples(count, fn=int):
    return ap.range(count).map(lambda x: [fn(x)] * 3)


def plain(groups):
    return [group if isinstance(group, str) else np.asarray(group).tolist() for group in groups]


@every_grouping
async def test_a_failure_is_passed_on_and_costs_no_other_element(group):
    failing = triples(20, fail_on(4, 19))
    found = plain(await outcomes(group(failing)))
    assert found.count(ERROR) == 2
    assert [x for x in found if x != ERROR] == plain(await outcomes(group(failing.ignore_errors())))


@every_grouping
async def test_a_state_from_an_error_tries_that_element_again(group):
    failed = plain(await outcomes(group(triples(20, fail_on(9)))))
    _, state = await state_after(group(triples(20, fail_on(9))), failed.index(ERROR) + 1)
    rest = plain(await outcomes(group(triples(20)), state=state))
    assert failed[: failed.index(ERROR)] + rest == plain(await outcomes(group(triples(20))))


@every_grouping
async def test_an_error_that_was_read_past_stays_so(group):
    failed = plain(await outcomes(group(triples(30, fail_on(9)))))
    for count in range(failed.index(ERROR) + 2, len(failed)):
        _, state = await state_after(group(triples(30, fail_on(9))), count)
        assert plain(await outcomes(group(triples(30)), state=state)) == failed[count:]


@pytest.mark.parametrize("culprit", ["input", "key"])
async def test_a_held_element_that_now_fails_raises_and_leaves_the_state_good(culprit):
    def make(*failing):
        check = {"input": int, "key": int, culprit: fail_on(*failing)}
        return ap.range(12).map(check["input"]).group_by_window(lambda x: check["key"](x) % 3, 3)

    _, state = await state_after(make().with_options(max_run_length=1), 1)
    async with make(4).open(state=state) as it:
        with pytest.raises(Boom, match="element 4"):
            await anext(it)
        state = it.save()
    assert await outcomes(make(), state=state) == [[1, 4, 7], [2, 5, 8], [9], [10], [11]]


@pytest.mark.looptime
@every_grouping
async def test_a_complete_group_does_not_wait_for_more_input(group):
    async def stalling():
        for x in range(6):
            yield [x] * 3
        await asyncio.Event().wait()

    async with asyncio.timeout(20), group(ap.from_iterable(stalling)).open() as it:
        assert plain([await anext(it)]) == plain(await group(triples(6)).to_list())[:1]


@every_grouping
async def test_nothing_is_read_past_a_take_or_while_the_consumer_pauses(group):
    bounded, stepped = [], []
    await group(triples(10**9, lambda x: bounded.append(x) or x)).take(9).to_list()
    async with group(triples(10**9, lambda x: stepped.append(x) or x)).with_options(max_run_length=1).open() as it:
        await read(it, 9)
        await settle()
    assert bounded == stepped
    assert len(bounded) < 40


@every_grouping
async def test_a_restore_computes_little(group):
    _, state = await state_after(group(triples(10**9)).with_options(max_run_length=8), 500)
    calls = []
    async with group(triples(10**9, lambda x: calls.append(x) or x)).open(state=state) as it:
        await anext(it)
    assert len(calls) < 100
    assert len(state) < 500


async def test_a_state_stays_small_with_large_groups():
    windows = ap.count().map(lambda x: (x * x % 1009 % 5, "x" * 100)).group_by_window(lambda pair: pair[0], 4000)
    async with windows.open() as it:
        await read(it, 3)
        state, following = it.save(), await read(it, 3)
    assert len(state) < 4000
    assert (await state_after(windows, 3, state=state))[0] == following


@pytest.mark.parametrize(
    ("group", "bad", "message"),
    [
        (lambda ds: ds.group_by_window(lambda x: x if x == [2] else 0, 5, name="it"), [2], "key must be hashable"),
        (lambda ds: ds.batch_by_size(9, size=lambda x: x[0], name="it"), [-1], "at least 0, not -1"),
        (lambda ds: ds.batch_by_size(9, size=lambda x: x[0], name="it"), [np.nan], "at least 0, not nan"),
        (lambda ds: ds.bucket_by_sequence_length([], [9], length=lambda x: x[0], name="it"), ["a"], "must be a number"),
        (lambda ds: ds.pack(9), [[1]], r"1-D arrays .* shape \(1, 1\)"),
        (lambda ds: ds.pack(9), [[1], []], "1-D arrays .* not list"),
        (lambda ds: ds.pack(9), "text", "1-D arrays .* not str"),
        (lambda ds: ds.rebatch(9), 7, "has no rows"),
    ],
)
async def test_an_element_that_cannot_be_grouped_fails_alone(group, bad, message):
    async with group(ap.from_items([[1], bad, [3]])).open() as it:
        with pytest.raises((TypeError, ValueError), match=rf"(?s){message}.*stage (it|\w+\(9\)), element 1"):
            await anext(it)
        assert len(await read(it)) == 1


@pytest.mark.parametrize("group", [lambda ds: ds.rebatch(2), lambda ds: ds.pack(2).map(lambda row: row["values"])])
async def test_one_element_may_make_many_groups(group):
    source = np.arange(3001)
    groups = group(ap.from_items([source, source[:1]]))
    before, state = await state_after(groups, 1100)
    found = before + await outcomes(groups, state=state)
    assert np.concatenate(found).tolist() == [*range(3001), 0]
    assert not any(np.shares_memory(source, array) for array in found)
