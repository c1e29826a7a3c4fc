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


def test_buckets_pad_each_field():
    rows = ap.from_items([{"ids": [1] * n, "n": n} for n in (1, 5, 2, 3)])
    batches = rows.bucket_by_sequence_length([3], [2, 9], length=lambda row: row["n"], padding_values={"ids": -1})
    assert [batch["ids"].tolist() for batch in batches] == [[[1, -1], [1, 1]], [[1] * 5, [1, 1, 1, -1, -1]]]


def test_an_element_over_the_total_is_a_batch_of_its_own():
    words = ap.from_items(["a", "toolong", "", "b", "cd"])
    assert list(words.batch_by_size(3, collate="+".join)) == ["a", "toolong", "+b+cd"]
    assert list(ap.range(3).batch_by_size(300, size=lambda x: np.uint8(200))) == [[0], [1], [2]]


def test_pack_splits_long_arrays_and_keeps_the_dtype():
    rows = list(ap.from_items([np.arange(1, 7, dtype=np.uint16), [], np.array([9], np.uint16)]).pack(4))
    assert [{key: array.tolist() for key, array in row.items()} for row in rows] == [
        {"values": [1, 2, 3, 4], "segment_ids": [1, 1, 1, 1], "positions": [0, 1, 2, 3]},
        {"values": [5, 6, 9, 0], "segment_ids": [1, 1, 2, 0], "positions": [0, 1, 0, 0]},
    ]
    assert {row["values"].dtype for row in rows} == {np.dtype(np.uint16)}
    assert next(iter(ap.from_items([np.ones(1, np.uint8)]).pack(2, padding_value=-1)))["values"].tolist() == [1, -1]


def test_more_bins_leave_less_padding():
    sequences = ap.from_items([[1] * n for n in (3, 4, 2, 1)])
    assert [len(list(sequences.pack(5, num_bins=bins))) for bins in (1, 2)] == [3, 2]


@pytest.mark.parametrize("group", [lambda ds: ds.rebatch(2), lambda ds: ds.pack(2).map(lambda row: row["values"])])
async def test_one_element_may_make_many_groups(group):
    source = np.arange(3001)
    groups = group(ap.from_items([source, source[:1]]))
    before, state = await state_after(groups, 1100)
    found = before + await outcomes(groups, state=state)
    assert np.concatenate(found).tolist() == [*range(3001), 0]
    assert not any(np.shares_memory(source, array) for array in found)


def test_rebatch_keeps_structures_and_promotes_dtypes():
    first, second = ap.range(5).map(lambda x: {"x": np.full(2, x, np.int8), "id": (str(x),)}).batch(2).rebatch(3)
    assert (first["x"].dtype, first["x"][:, 0].tolist()) == (np.int8, [0, 1, 2])
    assert (first["id"], second["id"]) == ((["0", "1", "2"],), (["3", "4"],))
    assert next(iter(ap.from_items([np.array([1]), np.array([0.5])]).rebatch(2))).tolist() == [1, 0.5]
    with pytest.raises(ValueError, match=r"rebatch\(2\).*shape \(2,\).*\(3,\)"):
        list(ap.from_items([np.ones((1, 2)), np.ones((1, 3))]).rebatch(2))
