from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, fail_on, outcomes


class Pair(NamedTuple):
    x: int
    name: str


@dataclass(frozen=True)
class Sample:
    image: np.ndarray
    tags: dict


def batch_of(*elements):
    (batch,) = ap.from_items(elements).batch(len(elements))
    return batch


@pytest.mark.parametrize(
    ("elements", "dtype"),
    [
        ([1, 2], np.int64),
        ([1, 2.5], np.float64),
        ([True, False], bool),
        ([[1, 2], [3, 4.5]], np.float64),
        ([np.float32(1), np.float32(2)], np.float32),
        ([np.array([1], np.uint8), np.array([300], np.int32)], np.int32),
        ([np.array([1]), np.array([0.5])], np.float64),
        ([1, 2**70], object),
        ([-1, 2**63 + 1], object),
    ],
)
def test_numbers_are_stacked_and_promoted(elements, dtype):
    batch = batch_of(*elements)
    assert batch.dtype == dtype
    assert batch.tolist() == [np.asarray(element).tolist() for element in elements]


@pytest.mark.parametrize("elements", [["a", "b"], [b"a", b""], [None, None], [object(), object()], [["a"], ["b", "c"]]])
def test_anything_else_stays_a_list(elements):
    assert batch_of(*elements) == elements


def test_structures_are_batched_field_by_field():
    pair = batch_of(Pair(1, "a"), Pair(2, "b"))
    assert (type(pair), pair.x.tolist(), pair.name) == (Pair, [1, 2], ["a", "b"])
    sample = batch_of(Sample(np.zeros(3), {"a": 1, "b": (1, "x")}), Sample(np.ones(3), {"b": (2, "y"), "a": 2}))
    assert (sample.image.shape, sample.tags["a"].tolist(), sample.tags["b"][1]) == ((2, 3), [1, 2], ["x", "y"])


@pytest.mark.keeps_resources
def test_tensors_give_a_tensor():
    torch = pytest.importorskip("torch")
    assert torch.equal(batch_of(torch.zeros(2), torch.ones(2)), torch.tensor([[0.0, 0.0], [1.0, 1.0]]))


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        (
            [{"image": np.zeros((2, 3))}, {"image": np.zeros(3)}],
            r'batch\(2\): field "image".*\(2, 3\).*\(3,\).*padded_batch',
        ),
        ([np.zeros(3), 0.0], r"\(3,\).*\(\).*padded_batch"),
        ([{"label": 1}, {"label": None}], '"label" is None in element 1.*padded_batch'),
        ([{"a": 1}, {"b": 1}], r"\['a'\].*\['b'\]"),
    ],
)
def test_what_cannot_be_stacked_is_named(elements, message):
    with pytest.raises(ValueError, match=message):
        batch_of(*elements)


@pytest.mark.parametrize("width", [3, 1 << 20])
def test_a_batch_belongs_to_the_consumer(width):
    data = np.arange(4.0).repeat(width).reshape(4, width)
    data.flags.writeable = False
    batches = list(ap.from_slices(data).batch(2).prefetch())
    batches[0][:] = -1
    assert np.array_equal(batches[1], data[2:])
    assert data[0, 0] == 0


def test_unbatch_undoes_batch():
    rows = [{"x": x, "pair": (x, str(x))} for x in range(5000)]
    assert list(ap.from_items(rows).batch(4500).unbatch()) == rows


async def test_a_dropped_remainder_that_holds_a_failure_is_raised_and_counted():
    rounds = ap.range(5).map(fail_on(4)).batch(3, drop_remainder=True, collate=list).repeat(2)
    assert await outcomes(rounds) == [[0, 1, 2], ERROR] * 2
    assert await outcomes(rounds.skip(2)) == [[0, 1, 2], ERROR]


async def test_one_batch_does_not_decide_the_type_of_its_neighbours():
    groups = [[1, 2], [True, False], [3, 4], [5, 0.5], [2**63, 1], ["a", "b"], [6, 7]]
    plain = [[1, 2]] * 200  # so that runs are long by the time that the others come
    for group in groups:
        batches = await ap.from_items([x for pair in [*plain, group, *plain] for x in pair]).batch(2).to_list()
        (alone,) = await ap.from_items(group).batch(2).to_list()
        assert repr(batches[200]) == repr(alone)
        assert all(batch.dtype == np.int64 and batch.flags.owndata for batch in batches[:200] + batches[201:])
