"""take, skip, shard, repeat, ignore_errors, pipe and progress."""

import asyncio
import io
import math

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read, settle, state_after

SOURCES = [ap.range, lambda n: ap.from_iterable(range(n))]


def recorded(dataset, calls, *how):
    return dataset.map(lambda x: calls.append(x) or x, *how)


@pytest.mark.parametrize("source", SOURCES)
def test_nothing_is_computed_past_a_take_or_under_a_skip(source):
    calls = []
    assert list(recorded(source(10_000), calls).skip(500).take(700)) == calls == list(range(500, 1200))
    calls.clear()
    assert len(list(recorded(source(10_000), calls).filter(lambda x: x % 2).batch(3).take(50))) == 50
    assert calls == list(range(300))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("calls_at_once", [None, 2])
def test_a_shard_does_not_compute_the_others_maps(source, calls_at_once):
    calls = []
    assert list(recorded(source(100), calls, calls_at_once).shard(4, 1)) == sorted(calls) == list(range(1, 100, 4))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("remainder", "expected"),
    [("keep", [[0, 2, 4], [1, 3]]), ("drop", [[0, 2], [1, 3]]), ("pad", [[0, 2, 4], [1, 3, 4]])],
)
def test_ranks_stay_in_step(source, remainder, expected):
    assert [list(source(5).shard(2, rank, remainder=remainder)) for rank in range(2)] == expected


@pytest.mark.parametrize(
    "hazard",
    [
        lambda ds: ds.shuffle(),
        lambda ds: ds.shuffle(4),
        lambda ds: ds.random_map(lambda x, rng: x),
        lambda ds: ds.map(abs, 2, sloppy=True),
        lambda ds: ds.interleave(range, 2, sloppy=True),
        lambda ds: ds.ignore_errors(),
    ],
)
def test_a_shard_is_refused_where_ranks_could_overlap(hazard):
    with pytest.raises(ValueError, match="shard cannot follow"):
        hazard(ap.range(9)).map(abs).shard(2, 0)


def test_repeating_an_empty_pass_ends():
    assert list(ap.range(5).filter(lambda _: False).repeat().take(1)) == []
    assert asyncio.run(ap.range(5).filter(lambda _: False).repeat().to_list()) == []


@pytest.mark.parametrize("endless", [ap.count(), ap.range(3).repeat(), ap.count().filter(bool), ap.count().map(str)])
async def test_an_endless_dataset_is_neither_listed_nor_permuted(endless):
    with pytest.raises(ValueError, match="endless"):
        await endless.to_list()
    with pytest.raises(ValueError, match="endless"):
        endless.shuffle()


def test_cardinality_does_no_work():
    assert ap.range(10).map(lambda x: 1 / 0).batch(3).repeat(2).skip(1).cardinality() == 7
    assert ap.count().zip(ap.range(4)).concatenate(ap.count()).cardinality() == math.inf
    assert ap.range(3).ignore_errors().cardinality() is None


def test_a_long_chain_of_concatenations():
    dataset = ap.range(1)
    for x in range(1, 1500):
        dataset = dataset.concatenate(ap.from_items([x]))
    assert list(dataset) == list(range(1500))


async def test_ignore_errors_by_type_and_count():
    failing = ap.range(6).map(fail_on(1, 2, 4))
    assert await outcomes(failing.ignore_errors(KeyError)) == [0, ERROR, ERROR, 3, ERROR, 5]
    assert await outcomes(failing.ignore_errors(Boom, max_errors=2)) == [0, 3, ERROR, 5]
    async with failing.ignore_errors().open() as iterator:
        assert await read(iterator) == [0, 3, 5]
    assert iterator.stats()[-1].errors == 3


async def test_on_error_gets_the_failing_functions_argument():
    seen = []

    async def note(error, argument):
        await asyncio.sleep(0)
        seen.append((type(error), argument))

    def broken():
        yield 1
        raise OSError

    tripled = ap.from_iterable(broken).map(lambda x: 3 * x).random_map(lambda x, rng: fail_on(3)(x)).map(str)
    assert await tripled.ignore_errors(on_error=note).to_list() == []
    assert seen == [(Boom, 3), (OSError, None)]


async def test_dropping_a_whole_batch_warns_once():
    with pytest.warns(ap.PipelineWarning, match="before the batch") as caught:
        assert await ap.range(6).map(fail_on(0, 2)).batch(2, collate=list).ignore_errors().to_list() == [[4, 5]]
    assert len(caught) == 1


async def test_a_pipe_is_driven_by_one_task_and_may_stop_early():
    tasks = set()

    async def pairs(elements):
        try:
            async with asyncio.timeout(60):
                async for x in elements:
                    tasks.add(asyncio.current_task())
                    if x > 3:
                        return
                    yield x, await anext(elements)
        finally:
            tasks.add(asyncio.current_task())

    assert await ap.count().pipe(pairs).to_list() == [(0, 1), (2, 3)]
    assert len(tasks) == 1


async def test_a_pipe_that_breaks_gives_one_error_and_ends():
    async def fragile(elements):
        async for x in elements:
            yield fail_on(2)(x)

    assert await outcomes(ap.range(5).pipe(fragile)) == [0, 1, ERROR]


async def test_progress_shows_the_total_and_counts_on_after_a_resume():
    _, state = await state_after(ap.range(20).batch(2), 6)
    screen = io.StringIO()
    assert len(await outcomes(ap.range(20).batch(2).progress(file=screen), state=state)) == 4
    shown = screen.getvalue().split("\r")
    assert " 6/10 " in shown[1]
    assert " 10/10 " in shown[-1]


async def test_reduce():
    async def add(total, x):
        return total + x

    assert await ap.range(5).reduce(1, add) == 11
    with pytest.raises(RuntimeError, match="StopIteration"):
        await ap.range(5).reduce(0, lambda total, x: next(iter(())))


@pytest.mark.parametrize("odd", ["number", "awaitable", "error", "stop"])
@pytest.mark.parametrize("at", [0, 700, 2999])
async def test_a_predicate_is_called_once_whatever_it_comes_to_answer(odd, at):
    calls = []

    def keep(x):
        calls.append(x)
        if x != at:
            return x % 3 == 0
        if odd in ("error", "stop"):
            raise Boom if odd == "error" else StopIteration
        return 7 if odd == "number" else asyncio.sleep(0, True)

    special = ERROR if odd in ("error", "stop") else at
    expected = [special if x == at else x for x in range(3000) if x % 3 == 0 or x == at]
    assert await outcomes(ap.range(3000).filter(keep), catch=(Boom, RuntimeError)) == expected
    assert calls == list(range(3000))


async def test_a_small_buffer_before_a_batch_passes_long_runs_and_stays_small():
    async with ap.count().prefetch(4).batch(1000).open() as iterator:
        for start in range(0, 20_000, 1000):
            assert (await anext(iterator)).tolist() == list(range(start, start + 1000))
            assert iterator.stats()[1].buffered <= 4
        await settle()
        assert iterator.stats()[1].buffered == 4
