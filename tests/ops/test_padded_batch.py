from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import outcomes, state_after


class Pair(NamedTuple):
    ids: list
    label: int


@dataclass
class Sample:
    ids: list
    name: str


def padded(*elements, **how):
    (batch,) = ap.from_items(elements).padded_batch(len(elements), **how)
    return batch


@pytest.mark.parametrize(
    ("elements", "how", "expected"),
    [
        ([[1], [2, 3]], {}, [[1, 0], [2, 3]]),
        ([[1], [2, 3]], {"padded_shapes": 3, "padding_values": 9}, [[1, 9, 9], [2, 3, 9]]),
        ([[1], []], {"padded_shapes": [None]}, [[1], [0]]),
        ([[], []], {"padded_shapes": (1, 2)}, [[[0, 0]], [[0, 0]]]),
        ([[[1, 2]], [[3], [4]], []], {}, [[[1, 2], [0, 0]], [[3, 0], [4, 0]], [[0, 0], [0, 0]]]),
        ([np.ones((1, 1))], {"padded_shapes": (-1, 2)}, [[[1, 0]]]),
        ([1, 2], {"padded_shapes": []}, [1, 2]),
        ([np.array(["a"]), np.array(["b", "c"])], {}, [["a", ""], ["b", "c"]]),
        ([np.array(["a"]), np.array(["b", "c"])], {"padding_values": "<pad>"}, [["a", "<pad>"], ["b", "c"]]),
        ([np.ma.array([1], mask=[True]), np.ma.array([2, 3])], {}, [[None, 0], [2, 3]]),
        ([[2**63], [-1, 0]], {}, [[2**63, 0], [-1, 0]]),
    ],
)
def test_shapes_and_values(elements, how, expected):
    batch = padded(*elements, **how)
    assert batch.tolist() == expected
    assert batch.flags.writeable


@pytest.mark.parametrize(
    ("dtypes", "value", "dtype"),
    [
        (["u1", "u1"], 255, "u1"),
        (["u1", "u1"], -100, "i2"),
        (["i4", "i4"], np.int64(-1), "i4"),
        (["i4", "i4"], 0.5, "f8"),
        (["i4", "i4"], np.nan, "f8"),
        (["f4", "f4"], -np.inf, "f4"),
        (["f2", "f2"], -1e9, "f8"),
        (["?", "?"], 0, "?"),
        (["?", "?"], -1, "i1"),
        (["i2", "f4"], 0, "f4"),
    ],
)
def test_the_dtype_is_kept_or_promoted_but_never_truncates(dtypes, value, dtype):
    batch = padded(np.ones(1, dtypes[0]), np.ones(2, dtypes[1]), padding_values=value)
    assert batch.dtype == dtype
    np.testing.assert_array_equal(batch, [[1, value], [1, 1]])


def test_an_empty_list_does_not_make_integers_floats():
    assert padded([], [1]).dtype == padded([], []).dtype == np.int64


def test_structures_have_a_setting_for_each_field():
    rows = [{"ids": [1], "tags": [5], "id": "a", "n": 1}, {"ids": [2, 3], "tags": [6, 7], "id": "b", "n": 2}]
    batch = padded(*rows, padded_shapes={"ids": 3}, padding_values={"tags": -100})
    assert (batch["ids"].tolist(), batch["tags"].tolist()) == ([[1, 0, 0], [2, 3, 0]], [[5, -100], [6, 7]])
    assert (batch["id"], batch["n"].tolist()) == (["a", "b"], [1, 2])
    pair = padded(Pair([1], 0), Pair([2, 3], 1), padded_shapes=([3], []), padding_values=(7, 0))
    assert (type(pair), pair.ids.tolist(), pair.label.tolist()) == (Pair, [[1, 7, 7], [2, 3, 7]], [0, 1])
    sample = padded(Sample([1], "a"), Sample([2, 3], "b"), padding_values={"ids": 4})
    assert (sample.ids.tolist(), sample.name) == ([[1, 4], [2, 3]], ["a", "b"])


def test_lists_of_words_are_padded_with_a_word():
    assert padded(["a"], ["b", "c"], [], padding_values="_") == [["a", "_"], ["b", "c"], ["_", "_"]]
    assert padded(["a"], ["b", "c"]) == [["a"], ["b", "c"]]


@pytest.mark.parametrize(
    ("elements", "how", "message"),
    [
        ([{"x": [1]}, {"x": [1, 2, 3]}], {"padded_shapes": {"x": 2}}, r'"x" has shape \(3,\) in element 1.*\(2,\)'),
        ([[1], [[1]]], {}, r"shape \(1,\) in element 0 and \(1, 1\) in element 1"),
        ([[1]], {"padded_shapes": [2, 2]}, "padded_shapes must give it 1 sizes"),
        ([{"x": [1]}], {"padding_values": {"y": 1}}, r"padding_values .* has the fields \['x'\]"),
        ([([1], [2])], {"padded_shapes": (1, 2, 3)}, "padded_shapes .* has the fields"),
        ([[1]], {"padding_values": (1, 2)}, "padding_values must be one value"),
        ([[1]], {"padding_values": "x"}, "give a number"),
        ([[1], None], {}, "is None in element 1"),
        ([[[1], [2, 3]]], {}, "ragged list in element 0; make them equal in a map"),
    ],
)
def test_a_batch_that_cannot_be_padded_says_why(elements, how, message):
    with pytest.raises(ValueError, match=rf"padded_batch\(\d\): .*{message}"):
        padded(*elements, **how)


def test_tensors_stay_tensors():
    torch = pytest.importorskip("torch")
    batch = padded(torch.tensor([1], dtype=torch.uint8), torch.tensor([2, 3], dtype=torch.uint8), padding_values=-1)
    assert (batch.dtype, batch.tolist()) == (torch.int16, [[1, -1], [2, 3]])
    assert padded(torch.ones(1, dtype=torch.bfloat16), [], padding_values=0.5).dtype == torch.bfloat16
    assert [rows.tolist() for rows in ap.from_items([torch.arange(3)] * 2).rebatch(4)] == [[0, 1, 2, 0], [1, 2]]
    assert len(list(ap.from_items([torch.tensor(1), torch.tensor(1)]).unique())) == 1


async def test_it_resumes_on_another_number_of_ranks():
    def rank(count, index, size):
        return ap.range(1, 25).shard(count, index).map(lambda x: [x] * (1 + x % 3)).padded_batch(size)

    _, state = await state_after(rank(2, 1, 3), 2)
    rests = [await outcomes(rank(3, index, 2), state=state) for index in range(3)]
    assert sorted(row[0] for rest in rests for batch in rest for row in batch) == list(range(13, 25))
