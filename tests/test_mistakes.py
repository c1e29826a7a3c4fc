"""What a newcomer gets wrong, and that the message says what to do."""

import copy
import functools
import pickle

import pytest

import asyncpipe as ap

ds = ap.range(4)


async def fetch(x):
    return x


def lines():
    yield "a"


@pytest.mark.parametrize(
    ("mistake", "error", "remedy"),
    [
        (lambda: ds.save(), AttributeError, r"async with dataset.open\(\) as it.*it.save"),
        (lambda: ds.open().stats(), AttributeError, r"async with dataset.open\(\) as it.*it.stats"),
        (lambda: ap.Dataset.range(3), AttributeError, "use asyncpipe.range"),
        (lambda: ap.Dataset.from_tensor_slices([1]), AttributeError, "use asyncpipe.from_slices"),
        (lambda: ds.as_numpy_iterator(), AttributeError, "loop over the dataset"),
        (lambda: ap.Dataset([1]), TypeError, "use asyncpipe.from_items"),
        (lambda: ds.flat_map(lines()), TypeError, "without calling it"),
        (lambda: ds.zip(ds).map(lambda a, b: a + b), TypeError, r"takes \(a, b\); a tuple is not unpacked"),
        (lambda: ds.enumerate().filter(lambda i, x: i), TypeError, "a tuple is not unpacked"),
        (lambda: ds.random_map(lambda x: x), TypeError, r"fn\(element, rng\), but it takes \(x\)"),
        (lambda: ds.scan(0, lambda x: x), TypeError, r"fn\(state, element\)"),
        (lambda: ds.map(str, -1), ValueError, "pass asyncpipe.AUTOTUNE"),
        (lambda: ds.map(str, executor="processes"), ValueError, "'process'"),
        (lambda: ds.map(fetch, executor="process"), TypeError, "leave executor out"),
        (lambda: ds.shuffle().shard(2, 0), ValueError, "no seed; give it one"),
        (lambda: ds.repeat().shuffle(), ValueError, "give it a buffer_size"),
        (lambda: ds.zip([1]), TypeError, "wrap it in asyncpipe.from_items"),
        (lambda: ds.open(state="state.bin"), TypeError, r"the bytes that save\(\) returned"),
        (lambda: ap.from_items(lines()), TypeError, "use from_iterable"),
        (lambda: list(ap.from_iterable(lines()).repeat(2)), ap.PipelineError, "a function that makes it"),
        (lambda: list(ap.read_text(".")), IsADirectoryError, "use a pattern"),
        (lambda: list(ap.from_items([[1], [1, 2]]).batch(2)), ValueError, "use padded_batch"),
    ],
)
def test_the_message_says_what_to_do(mistake, error, remedy):
    with pytest.raises(error, match=remedy):
        mistake()


def test_functions_that_fit_are_not_refused():
    def scaled(x, factor=2, *, offset=0):
        return x * factor + offset

    for fn in (scaled, lambda *values: 2 * values[0], functools.partial(lambda a, b: a * b, 2)):
        assert list(ds.map(fn)) == [0, 2, 4, 6]


def test_hints_leave_a_dataset_an_ordinary_object():
    assert not hasattr(ds, "save") and not hasattr(ap.Dataset, "range")
    assert list(copy.copy(ds)) == list(pickle.loads(pickle.dumps(ds))) == [0, 1, 2, 3]
