import random
import threading
import tracemalloc
from collections import UserDict

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._ops.grouping import joining, sequences
from asyncpipe.testing import assert_resumable
from tests.ops.grouping.support import early_stragglers
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read, state_after

every_method = pytest.mark.parametrize("method", ["first_fit", "concatenate"])
FAILURES = (Boom, ValueError)
BAD_INPUT = object()


def or_fail(element):
    if element is BAD_INPUT:
        raise Boom
    return element


def plain(rows):
    """Each field as its dtype and its numbers, with the keys in order."""
    return [row if row is ERROR else [(key, x.dtype, x.tolist()) for key, x in row.items()] for row in rows]


def field(rows, key="values"):
    return [row if row is ERROR else row[key].tolist() for row in rows]


def reference_row(pieces, length, padding):
    sizes = [len(next(iter(piece.values()))) for piece in pieces]
    rest = length - sum(sizes)
    row = {}
    for key in pieces[0]:
        dtype = np.result_type(*[np.asarray(piece[key]) for piece in pieces])
        row[key] = np.array([x for piece in pieces for x in piece[key]] + [padding.get(key, 0)] * rest, dtype)
    row["segment_ids"] = np.int32([n for n, size in enumerate(sizes, 1) for _ in range(size)] + [0] * rest)
    row["positions"] = np.int32([n for size in sizes for n in range(size)] + [0] * rest)
    return row


def reference(elements, length, padding, method, num_bins):
    """`elements` are dicts with their keys in order, or ERROR. A bin is a list of its size and its pieces."""
    given, bins = [], []
    for element in elements:
        if element is ERROR:
            given.append(ERROR)
            continue
        start, total = 0, len(next(iter(element.values())))
        while start < total:
            size = min(total - start, length - bins[0][0] if bins and method == "concatenate" else length)
            index = next((index for index, (filled, _) in enumerate(bins) if filled + size <= length), -1)
            if index < 0:
                if len(bins) == num_bins:
                    given.append(bins.pop(0)[1])
                bins.append([0, []])
            bins[index][0] += size
            bins[index][1].append({key: x[start : start + size] for key, x in element.items()})
            if bins[index][0] == length:
                given.append(bins.pop(index)[1])
            start += size
    given += [pieces for _, pieces in bins]
    return [pieces if pieces is ERROR else reference_row(pieces, length, padding) for pieces in given]


def random_case(seed, method, count):
    """A function that makes a packed dataset, and the rows that it should give."""
    dice = random.Random(seed)
    length = dice.choice([1, 3, 4, 8])
    num_bins = dice.choice([1, 3]) if method == "first_fit" else 1
    keys = dice.choice([["values"], ["ids", "labels", 7]])
    padding = {key: dice.randrange(-3, 3) for key in keys[-2:]}
    kinds = dice.choice([[np.int32], [np.int32], [list], [np.int16] * 20 + [np.int64, np.float32, list]])
    bad_share = dice.choice([0, 0, 0.02, 0.3])
    inputs, expected = [], []
    for _ in range(count):
        if dice.random() < bad_share:
            unlike = [{"other": np.ones(2)}, np.ones(2) if len(keys) > 1 else {"values": np.ones(2)}]
            is_settled = any(element is not ERROR for element in expected)
            inputs.append(dice.choice([BAD_INPUT, np.ones((1, 1)), *(unlike if is_settled else [])]))
            expected.append(ERROR)
            continue
        size = dice.choice([0, 1, 1, 2, 3, length, dice.randrange(3 * length)])
        element = {key: dice.choice(kinds)([dice.randrange(-99, 99) for _ in range(size)]) for key in keys}
        order = dice.sample(keys, len(keys)) if any(x is not ERROR for x in expected) else keys
        inputs.append({key: element[key] for key in order} if len(keys) > 1 else element["values"])
        expected.append(element)
    longest_run = dice.choice([1, 3, 8192, 8192])

    def make():
        rows = ap.from_items(inputs).map(or_fail).pack(length, num_bins=num_bins, padding_value=padding, method=method)
        return rows.with_options(max_run_length=longest_run)

    return make, plain(reference(expected, length, padding, method, num_bins))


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


def test_concatenate_pads_only_the_last_row():
    rows = list(
        ap.from_items([[1, 2, 3], [], [4, 5, 6, 7, 8, 9], [10]]).pack(4, padding_value=-1, method="concatenate")
    )
    assert field(rows) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, -1, -1]]
    assert field(rows, "segment_ids") == [[1, 1, 1, 2], [1, 1, 1, 1], [1, 2, 0, 0]]
    assert field(rows, "positions") == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 0, 0]]


@every_method
async def test_rows_equal_the_reference(method):
    for seed in range(16):
        make, expected = random_case(seed, method, 150)
        assert plain(await outcomes(make(), FAILURES)) == expected, seed
        assert plain(await outcomes(make().skip(seed).take(20), FAILURES)) == expected[seed : seed + 20], seed


@every_method
async def test_every_position_resumes(method):
    for seed in range(16):
        make, expected = random_case(seed, method, 14)
        with early_stragglers(seed):
            async with make().open() as it:
                states = [it.save()]
                while await read(it, 1, FAILURES):
                    states.append(it.save())
            for count, state in enumerate(states):
                start = count - 1 if count and expected[count - 1] is ERROR else count
                assert plain(await outcomes(make(), FAILURES, state=state)) == expected[start:], (seed, count)


async def test_concatenate_resumes_between_stages_that_log_and_hold():
    def make():
        lists = ap.range(24).map(fail_on(3, 4, 11)).shuffle(4, seed=0).map(lambda x: [x] * (x * x % 7))
        return lists.pack(4, method="concatenate").prefetch(2).ignore_errors().shuffle(3, seed=1).batch(2)

    await assert_resumable(make)


@pytest.mark.parametrize("few_rows", [1, 10**9])
async def test_batches_are_the_same_from_blocks_and_from_single_rows(monkeypatch, few_rows):
    monkeypatch.setattr(joining, "_FEW_ROWS", few_rows)
    documents = [np.arange(n * n % 23, dtype=np.uint8) + n for n in range(200)]
    rows = ap.from_items(documents).pack(8, padding_value=-1, method="concatenate")
    batches = list(rows.batch(5))
    expected = reference([{"values": x.astype(np.int16)} for x in documents], 8, {"values": -1}, "concatenate", 1)
    assert plain(ap.from_items(batches).unbatch()) == plain(expected)
    mixed = rows.skip(3).shuffle(20, seed=0).prefetch(2)
    assert plain(mixed.batch(7)) == plain(mixed.map(dict).batch(7))


async def test_batches_of_columns_are_those_of_rows_amid_failures_and_mixed_dtypes():
    for seed in range(8):
        rows = random_case(seed, "concatenate", 150)[0]()
        expected = plain(await outcomes(rows.map(dict).batch(3), FAILURES))
        assert plain(await outcomes(rows.batch(3), FAILURES)) == expected, seed


@every_method
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"a": np.ones(1), "b": np.ones(2)}, "equally long fields, not of the lengths {'a': 1, 'b': 2}"),
        ({"a": np.ones(1), "b": np.array(["x"])}, r'field "b" is ndarray of shape \(1,\) and dtype .U1'),
        ({"a": np.ones(1), "b": np.ones((1, 1))}, r'field "b" is ndarray of shape \(1, 1\)'),
        ({"a": [1], "b": 3}, 'field "b" is int'),
        ({"a": [1], "b": {"c": [1]}}, 'field "b" is dict'),
        ({"a": [1, 2], "b": [1, None]}, 'field "b" is list .* dtype object'),
        ({"a": [1, 2], "b": [1, [2]]}, 'field "b" is list'),
        ({"a": [1, 2], "b": [2**63 + 1, -1]}, 'field "b" is list .* dtype object'),
        (
            {"a": np.ones(1), "c": np.ones(1)},
            r"keys \['a', 'b'\] first, and now gets a dict with the keys \['a', 'c'\]",
        ),
        (dict.fromkeys("abc", np.ones(1)), r"now gets a dict with the keys \['a', 'b', 'c'\]"),
        (np.ones(2), "now gets an array or a list"),
        ({}, "this one is empty"),
        ({"a": [1], "positions": [0]}, 'adds the key "positions"'),
        ({"a": [1], "segment_ids": [0]}, 'adds the key "segment_ids"'),
    ],
)
async def test_a_bad_element_fails_alone(method, bad, message):
    good = [{"a": np.array([n]), "b": np.array([-n])} for n in range(20)]
    async with ap.from_items([*good[:10], bad, *good[10:]]).pack(30, method=method).open() as it:
        with pytest.raises(ValueError, match=rf"(?s){message}.*stage pack\(30\), element 10"):
            await anext(it)
        assert field(await read(it), "a") == [[*range(20), *[0] * 10]]


@every_method
@pytest.mark.parametrize(
    ("usual", "odd"), [([1, 2], {"values": [3]}), ({"a": [1, 2]}, [3]), ({"a": [1, 2]}, {"b": [3]})]
)
async def test_the_first_keys_outlast_a_restore_when_nothing_is_held(method, usual, odd):
    rows = ap.from_items([usual, usual, odd, usual]).pack(2, method=method).with_options(max_run_length=1)
    expected = plain(await outcomes(rows, ValueError))
    assert [row is ERROR for row in expected] == [False, False, True, False]
    _, state = await state_after(rows, 2)
    assert plain(await outcomes(rows, ValueError, state=state)) == expected[2:]


@every_method
async def test_an_input_that_failed_before_a_save_does_not_settle_the_keys(method):
    def make(*failing):
        elements = ap.range(5).map(fail_on(*failing)).map(lambda x: {"a" if x > 1 else "b": [x]})
        return elements.pack(1, method=method).ignore_errors(Boom).with_options(max_run_length=1)

    async with make(0, 1).open() as it:
        await anext(it)
        state = it.save()
    assert field(await outcomes(make(), state=state), "a") == [[3], [4]]
    await assert_resumable(lambda: ap.from_items(["bad", "bad", {"a": [1]}, [2]]).pack(1, method=method))


@every_method
def test_padding_is_by_key_and_widens_only_its_own_field(method):
    element = UserDict(ids=np.uint8([1]), labels=np.uint8([2]), weights=[0.5], mask=[True])
    (row,) = ap.from_items([element]).pack(2, padding_value={"labels": -100, "weights": 1}, method=method)
    expected = {"ids": np.uint8([1, 0]), "labels": np.int16([2, -100]), "weights": [0.5, 1.0], "mask": [True, False]}
    assert plain([row])[0][:4] == plain([{key: np.asarray(x) for key, x in expected.items()}])[0]
    for element in {"ids": [1]}, [1]:
        with pytest.raises(ValueError, match="padding_value has the key 'label', but the fields to pad are"):
            list(ap.from_items([element]).pack(2, padding_value={"label": 1}, method=method))


@every_method
def test_integers_that_no_dtype_holds_together_are_not_rounded(method):
    (row,) = ap.from_items([np.uint64([2**63 + 1]), np.int64([-1])]).pack(3, method=method)
    assert row["values"].tolist() == [2**63 + 1, -1, 0]


@pytest.mark.parametrize(
    "numbers",
    [
        [1, -(2**40)],
        (1, 2),
        [1, 2.5],
        [1, True],
        [True],
        [1, np.int8(2)],
        [1, np.True_],
        [np.int8(1)],
        [2**63],
        [1, 2j],
    ],
)
@pytest.mark.parametrize("long_list", [1, 100])
def test_a_list_converts_as_in_numpy(monkeypatch, numbers, long_list):
    monkeypatch.setattr(sequences, "_LONG_LIST", long_list)
    assert plain([{0: sequences.exact_array(numbers)}]) == plain([{0: np.asarray(numbers)}])


@every_method
def test_each_row_owns_its_memory(method):
    documents = [np.broadcast_to(np.int32(n), n % 9) for n in range(400)]
    arrays = [array for row in ap.from_items(documents).pack(4, method=method) for array in row.values()]
    assert all(array.flags.owndata and array.flags.writeable for array in arrays)
    assert len(set(map(id, arrays))) == len(arrays)


async def test_a_vast_array_is_never_copied_whole():
    rows = ap.from_items([[1, 2], np.broadcast_to(np.int64(7), 10**12), [3]]).pack(1000, method="concatenate")
    tracemalloc.start()
    try:
        before, state = await state_after(rows, 200)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 30 << 20
    assert field(before) == [[1, 2, *[7] * 998], *[[7] * 1000] * 199]
    assert field(await outcomes(rows.skip(10**9))) == [[7, 7, 3, *[0] * 997]]
    assert field((await state_after(rows, 1, state=state))[0]) == [[7] * 1000]


async def test_a_long_list_is_converted_off_the_loop():
    class Document(UserDict):
        def items(self):
            converted_on.append(threading.current_thread())
            return super().items()

    converted_on = []
    rows = await ap.from_items([Document(ids=list(range(150_000)))]).pack(50_000, method="concatenate").to_list()
    assert sum(field(rows, "ids"), []) == list(range(150_000))  # noqa: RUF017
    assert len(converted_on) == 1
    assert converted_on[0] is not threading.current_thread()


async def test_a_state_does_not_fit_the_other_method_or_a_shorter_sequence():
    def make(sequence, method="concatenate"):
        return ap.range(1).map(lambda _: or_fail(sequence)).pack(2, method=method).with_options(max_run_length=1)

    _, state = await state_after(make([1] * 9), 3)
    with pytest.raises(ap.CheckpointError, match="method was 'concatenate'"):
        await outcomes(make([1] * 9, "first_fit"), state=state)
    with pytest.raises(ap.CheckpointError, match="is now shorter"):
        await outcomes(make([1] * 3), state=state)
    async with make(BAD_INPUT).open(state=state) as it:
        with pytest.raises(Boom):
            await anext(it)
        state = it.save()
    assert field(await outcomes(make([1] * 9), state=state)) == [[1, 1], [1, 0]]
