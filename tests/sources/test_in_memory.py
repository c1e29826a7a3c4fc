import asyncio
import sqlite3
import threading

import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read


@pytest.mark.parametrize("arguments", [(0,), (5,), (-3,), (2, 9), (9, 2), (9, -9, -4), (2**70, 2**70 + 3)])
def test_range_is_the_built_in_one(arguments):
    dataset, expected = ap.range(*arguments), list(range(*arguments))
    assert (list(dataset), dataset.cardinality()) == (expected, len(expected))
    assert all(type(x) is int for x in dataset.shuffle())


async def test_from_items_indexes_and_an_error_takes_one_place():
    class Squares:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return fail_on(2)(index) ** 2

    assert await outcomes(ap.from_items(Squares())) == [0, 1, ERROR, 9]
    assert sorted(map(str, await outcomes(ap.from_items(Squares()).shuffle()))) == ["0", "1", "9", ERROR]


def test_from_slices():
    rows = list(ap.from_slices(({"a": np.arange(4).reshape(2, 2)}, ["x", "y"])))
    assert [(row["a"].tolist(), name) for row, name in rows] == [([0, 1], "x"), ([2, 3], "y")]
    with pytest.raises(ValueError, match='"a" has 2 rows and field "b" has 3'):
        ap.from_slices({"a": np.zeros(2), "b": np.zeros(3)})


def generate():
    yield from range(3)


async def generate_async():
    for x in range(3):
        yield x


@pytest.mark.parametrize("source", [generate, generate_async, range(3), lambda: [0, 1, 2], ap.range(3)])
def test_an_iterable_is_read_again_in_each_pass(source):
    assert list(ap.from_iterable(source).repeat(2)) == [0, 1, 2] * 2


@pytest.mark.parametrize("make", [generate, generate_async])
async def test_a_second_pass_over_a_one_shot_iterator_raises(make):
    dataset = ap.from_iterable(make())
    assert await dataset.to_list() == [0, 1, 2]
    with pytest.raises(ap.PipelineError, match="used up.*a function that makes it"):
        await dataset.to_list()


@pytest.mark.parametrize("executor", [None, "thread"])
async def test_an_iterable_that_breaks_gives_one_error_and_ends(executor):
    dataset = ap.from_iterable(lambda: map(fail_on(2), range(5)), executor=executor)
    assert await outcomes(dataset.concatenate(ap.range(1)), Boom) == [0, 1, ERROR, 0]


async def test_a_blocking_iterable_is_made_read_and_closed_on_one_thread():
    threads = set()

    def rows():
        connection = sqlite3.connect(":memory:")
        try:
            threads.add(threading.get_ident())
            yield from connection.execute(
                "with recursive n(x) as (select 0 union all select x + 1 from n) select * from n"
            )
        finally:
            connection.close()
            threads.add(threading.get_ident())
            threads.add("closed")

    async with ap.from_iterable(rows, executor="thread").open() as iterator:
        assert await read(iterator, 500) == [(x,) for x in range(500)]
    assert len(threads - {threading.get_ident()}) == 2
    assert "closed" in threads


async def test_tiny_elements_cross_from_a_thread_in_runs(monkeypatch):
    loop, hops = asyncio.get_running_loop(), []
    hop = loop.call_soon_threadsafe
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *args, **how: hops.append(1) or hop(*args, **how))
    assert await ap.from_iterable(range(100_000), executor="thread").to_list() == list(range(100_000))
    assert 0 < len(hops) < 5_000


async def test_what_is_ready_is_delivered_while_the_thread_blocks():
    release = threading.Event()

    def stalling():
        yield from range(3000)
        release.wait()

    async with ap.from_iterable(stalling, executor="thread").open() as iterator:
        try:
            assert await asyncio.wait_for(read(iterator, 3000), 20) == list(range(3000))
        finally:
            release.set()
