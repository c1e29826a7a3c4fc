"""`map_batches`: the groups, the kinds of result, errors, the work that is spared, and resuming."""

import asyncio
import dataclasses
import pickle
import re
from collections import UserDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read, settle, state_after

virtual = pytest.mark.looptime
MODES = pytest.mark.parametrize(
    "how",
    [{}, {"num_parallel_calls": 3}, {"sloppy": True}, {"num_parallel_calls": ap.AUTOTUNE, "sloppy": True}],
    ids=str,
)
ORDERED = pytest.mark.parametrize("calls", [None, 2])
Pair = namedtuple("Pair", "x y")


class Negate:
    """Keeps the groups that it gets, and fails for one that holds a `poison`."""

    def __init__(self, *poison):
        self.poison = set(poison)
        self.groups = []

    async def __call__(self, group):
        self.groups.append(group)
        if self.poison.intersection(group):
            raise Boom(group[0])
        return [-x for x in group]

    @property
    def sizes(self):
        return [len(group) for group in self.groups]

    @property
    def seen(self):
        return sorted(x for group in self.groups for x in group)


def negated(numbers):
    return [-x for x in numbers]


async def errors_of(dataset):
    """Each failure's exception and input."""
    found = []
    await dataset.ignore_errors(on_error=lambda *failure: found.append(failure)).to_list()
    return found


@pytest.mark.parametrize("executor", [None, "inline", "thread", "process", "auto", ThreadPoolExecutor])
def test_every_executor_gives_the_single_results(executor):
    with ThreadPoolExecutor(2) as pool:
        how = {"executor": pool if executor is ThreadPoolExecutor else executor}
        dataset = ap.range(50).map_batches(lambda x: np.stack([x, -x], 1), 8, collate=None, **how)
        assert len(dataset) == 50
        assert np.concatenate(list(dataset.batch(7))).tolist() == [[x, -x] for x in range(50)]


def test_a_worker_keeps_the_function_between_passes_and_tells_equal_ones_apart():
    class Counter:
        calls = 0

        def __call__(self, group):
            self.calls += 1
            return [self.calls] * len(group)

    def calls_of(counter):
        return list(ap.range(2).map_batches(counter, 2, 1, executor="process"))

    first = Counter()
    assert [calls_of(first), calls_of(first), calls_of(Counter())] == [[1, 1], [2, 2], [1, 1]]


def test_a_plain_function_may_return_an_awaitable_and_the_dataset_pickles():
    assert list(ap.range(9).map_batches(lambda group: Negate()(group), 4, 2)) == negated(range(9))
    assert list(pickle.loads(pickle.dumps(ap.range(3).map_batches(negated, 2)))) == [0, -1, -2]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (("a", None), ["a", None]),
        (range(2), [0, 1]),
        (
            {"a": ([1, 2], [3, 4]), "b": {"c": ["x", "y"]}},
            [{"a": [1, 2], "b": {"c": "x"}}, {"a": [3, 4], "b": {"c": "y"}}],
        ),
        (UserDict(a=np.arange(2)), [{"a": 0}, {"a": 1}]),
        (Pair([1, 2], [3, 4]), [Pair(1, 3), Pair(2, 4)]),
    ],
)
def test_kinds_of_result(result, expected):
    found = list(ap.range(2).map_batches(lambda group: result, 2))
    assert (found, list(map(type, found))) == (expected, list(map(type, expected)))


class Table(list):
    columns = ("a", "b")


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ([1, 2, 3], ValueError, "given 2 elements and returned 3 results;"),
        (([1, 2],), ValueError, "returned 1 results.*columns in a dict"),
        ({"a": [1, 2], "b": [1]}, ValueError, 'given 2 elements and returned 1 results in field "b"'),
        ("ab", TypeError, "type str; return a list"),
        (b"ab", TypeError, "type bytes"),
        ({"a": "ab"}, TypeError, 'type str in field "a"'),
        (None, TypeError, "returned None"),
        ({}, TypeError, "type dict"),
        ({1, 2}, TypeError, "type set"),
        (np.array(2), TypeError, "type ndarray"),
        ((x for x in "ab"), TypeError, "generator; make a list of it"),
        (Table("ab"), TypeError, "a dict of its columns"),
    ],
)
async def test_any_other_result_fails_each_element(result, error, message):
    failures = await errors_of(ap.range(2).map_batches(lambda group: result, 2))
    assert [(type(raised), x) for raised, x in failures] == [(error, 0), (error, 1)]
    assert all(re.search(message, str(raised)) for raised, _ in failures)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": ap.AUTOTUNE}, TypeError, "batch_size"),
        ({"fn": lambda a, b: a}, TypeError, r"fn\(elements\)"),
        ({"collate": "list"}, TypeError, "collate"),
        ({"collate": Negate()}, TypeError, "collate must be a plain function"),
        ({"fn": Negate(), "executor": "process"}, TypeError, "coroutine"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ap.range(3).map_batches(**{"fn": negated, "batch_size": 2, **arguments})


# The groups.


@MODES
@pytest.mark.parametrize("options", [{}, {"max_run_length": 1}, {"ram_budget": 1}], ids=str)
async def test_groups_are_full(how, options):
    fn = Negate()
    dataset = ap.range(100).map(abs).filter(lambda x: True).shard(2, 1).map_batches(fn, 16, **how)
    assert sorted(await dataset.with_options(**options).to_list()) == negated(range(99, 0, -2))
    assert fn.sizes == [16, 16, 16, 2]


@ORDERED
@pytest.mark.parametrize(
    "select", [lambda ds: ds.shard(3, 1), lambda ds: ds.shuffle(seed=0).take(20), lambda ds: ds.split(1, 2)[0]]
)
async def test_a_selection_spares_the_other_elements(calls, select):
    fn = Negate()
    expected = await select(ap.range(100)).to_list()
    assert await select(ap.range(100).map_batches(fn, 8, calls)).to_list() == negated(expected)
    assert fn.groups == [expected[start : start + 8] for start in range(0, len(expected), 8)]


@ORDERED
@pytest.mark.parametrize("between", [lambda ds: ds.skip(0).take(64), lambda ds: ds.repeat(2)])
async def test_groups_are_full_under_a_shard_that_cannot_move(calls, between):
    fn = Negate()
    found = await between(ap.range(64).map_batches(fn, 16, calls)).shard(4, 0).to_list()
    assert found == negated(await between(ap.range(64)).shard(4, 0).to_list())
    assert set(fn.sizes) == {16}


@ORDERED
async def test_skip_and_take_compute_only_what_is_given(calls):
    fn = Negate()
    async with ap.count().map_batches(fn, 16, calls).skip(1000).take(19).open() as iterator:
        assert await read(iterator, 19) == negated(range(1000, 1019))
        await settle()
    assert fn.groups == [list(range(1000, 1008)), list(range(1008, 1019))]  # 1008 is a multiple of 16.


@ORDERED
async def test_a_take_that_needs_more_than_it_seemed_to_gets_whole_groups(calls):
    fn = Negate()
    dataset = ap.count().map(fail_on(*range(100))).map_batches(fn, 8, calls).ignore_errors().take(3)
    assert await dataset.to_list() == [-100, -101, -102]
    assert fn.groups[0] == [100, 101, 102, 103]  # Its inputs were those from 96 to 103.


@pytest.mark.parametrize(("how", "most"), [({}, 8), ({"num_parallel_calls": 2, "buffer_size": 9}, 32)])
async def test_it_stops_when_its_reader_does(how, most):
    fn = Negate()
    async with ap.count().map_batches(fn, 8, **how).with_options(max_run_length=1).open() as iterator:
        await anext(iterator)
        await settle()
    assert fn.seen == list(range(most))


@virtual
@MODES
async def test_a_live_source_does_not_hold_back_what_it_has_given(how):
    answered = asyncio.Event()

    async def requests():
        for x in range(11):
            if x == 3:
                await answered.wait()
            await asyncio.sleep(0.01)
            yield x

    fn = Negate()
    async with asyncio.timeout(2), ap.from_iterable(requests).map_batches(fn, 8, **how).open() as iterator:
        assert await read(iterator, 3) == [0, -1, -2]
        answered.set()
        assert await read(iterator) == negated(range(3, 11))
    assert fn.sizes == [3, 5, 3]


@virtual
@ORDERED
async def test_a_slow_input_of_known_length_and_a_slow_reader_get_full_groups(calls):
    slow_input, slow_reader = Negate(), Negate()
    await ap.range(16).map(lambda x: asyncio.sleep(1, x)).map_batches(slow_input, 8, calls).to_list()
    async for _ in ap.from_iterable(range(64)).map_batches(slow_reader, 8, calls).with_options(max_run_length=1):
        await asyncio.sleep(1)
    assert (slow_input.sizes, slow_reader.sizes) == ([8] * 2, [8] * 8)


@virtual
async def test_calls_overlap_and_a_sloppy_group_overtakes():
    async def slow(group):
        return await asyncio.sleep(9 - group[0], group)

    def dataset(sloppy):
        return ap.range(6).map_batches(slow, 2, 3, sloppy=sloppy)

    async with asyncio.timeout(19):
        assert await dataset(False).to_list() == [0, 1, 2, 3, 4, 5]
        assert await dataset(True).to_list() == [4, 5, 2, 3, 0, 1]


# Errors.


@dataclasses.dataclass
class Refusal(Exception):
    code: int
    _: dataclasses.KW_ONLY
    reason: str


@pytest.mark.parametrize("executor", [None, "process"])
async def test_a_failed_call_fails_each_of_its_elements(executor):
    def refuse(group):
        if 5 in group:
            group.clear()
            raise Refusal(429, reason="busy") from KeyError("why")
        return group

    dataset = ap.range(20).map_batches(refuse, 3, executor=executor, name="ask").shard(2, 1)
    failures = await errors_of(dataset)
    assert [x for _, x in failures] == [1, 3, 5]
    assert len({id(error) for error, _ in failures}) == 3
    for error, x in failures:
        assert (error.code, error.reason, type(error.__cause__)) == (429, "busy", KeyError)
        assert error.__notes__ == [f"in the pipeline's stage ask, element {x}, in one call for 3 elements"]
    with pytest.raises(Refusal):
        await dataset.ignore_errors(stage="ask", max_errors=2).to_list()
    assert await dataset.ignore_errors(stage="ask", max_errors=3).to_list() == list(range(7, 20, 2))


@ORDERED
async def test_a_failed_input_keeps_its_place(calls):
    fn = Negate()
    found = await outcomes(ap.range(8).map(fail_on(0, 3, 4, 5)).map_batches(fn, 3, calls))
    assert found == [ERROR, -1, -2, ERROR, ERROR, ERROR, -6, -7]
    assert fn.groups == [[1, 2], [6, 7]]


@virtual
async def test_a_timeout_and_a_wrong_count_are_retried_with_the_whole_group():
    attempts = []

    async def unreliable(group):
        attempts.append(list(group))
        await asyncio.sleep(5 if len(attempts) == 1 else 0)
        if len(attempts) == 2:
            group.pop()
        return group

    assert await ap.range(3).map_batches(unreliable, 3, retries=2, timeout=1).to_list() == [0, 1, 2]
    assert attempts == [[0, 1, 2]] * 3


# Resuming.


@MODES
async def test_it_resumes_anywhere_with_another_batch_size(how):
    sizes = iter([4, 3, 1, 50] * 20)
    await assert_resumable(
        lambda: ap.range(14).map(fail_on(5)).map_batches(Negate(), next(sizes), **how).shuffle(3, seed=0)
    )


@ORDERED
async def test_a_restore_computes_only_what_is_still_to_come(calls):
    def dataset(fn):
        return ap.range(500).map_batches(fn, 16, calls).shuffle(20, seed=0)

    _, state = await state_after(dataset(Negate()).with_options(max_run_length=1), 403)
    fn = Negate()
    rest = await outcomes(dataset(fn), state=state)
    assert (len(rest), fn.seen) == (97, sorted(negated(rest)))


@ORDERED
async def test_a_restore_that_asks_for_single_elements_makes_few_calls(calls):
    def dataset(fn):
        rows = ap.range(600).map_batches(fn, 50, calls).map(lambda x: [x]).pack(5).shuffle(60, seed=0)
        return rows.map(lambda row: row["values"].tolist())

    before, state = await state_after(dataset(Negate()), 30)
    fn = Negate()
    assert before + await outcomes(dataset(fn), state=state) == await outcomes(dataset(Negate()))
    assert len(fn.groups) < 60


@ORDERED
async def test_what_succeeded_before_the_save_does_not_fail_for_a_new_neighbour(calls):
    def dataset(size):
        return ap.range(24).map_batches(Negate(9), size, calls).shuffle(20, seed=0)

    whole = await outcomes(dataset(2))
    before, state = await state_after(dataset(2), 1)
    rest = await outcomes(dataset(50), state=state)
    assert set(whole) <= set(before + rest)


async def test_it_resumes_on_another_number_of_ranks():
    def dataset(ranks, rank):
        return ap.range(60).map_batches(negated, 7, 2).shard(ranks, rank).batch(2, collate=list)

    _, state = await state_after(dataset(2, 0), 3)
    for rank in range(3):
        rest = await outcomes(dataset(3, rank), state=state)
        assert [x for batch in rest for x in batch] == negated(range(12 + rank, 60, 3))


@pytest.mark.filterwarnings("ignore:cache. building the cache anew")
def test_a_cache_depends_on_the_function_and_the_collation_but_not_on_the_groups(tmp_path):
    for fn, collate, size, folders in (list, list, 2, 1), (list, list, 3, 1), (list, None, 2, 2), (negated, list, 2, 3):
        assert len(list(ap.range(5).map_batches(fn, size, collate=collate).cache(tmp_path))) == 5
        assert len(list(tmp_path.iterdir())) == folders


async def test_it_is_one_stage_that_counts_elements():
    async with ap.range(20).map_batches(Negate(9), 8, 2, buffer_size=8).open() as iterator:
        await read(iterator)
    _, stage = iterator.stats()
    assert (stage.name, stage.elements, stage.errors) == ("map_batches(Negate)", 20, 8)
    assert (stage.parallelism, stage.buffer_size, stage.buffered, stage.executor) == (2, 8, 0, "coroutine")
    assert "map_batches(Negate)" in str(iterator.explain())


@ORDERED
@pytest.mark.parametrize("count", range(9))
async def test_a_failing_call_takes_the_same_neighbours_after_a_restore(count, calls):
    dataset = ap.range(12).map_batches(Negate(5), 4, calls).ignore_errors(Boom)
    first, state = await state_after(dataset, count)
    assert first + await outcomes(dataset, state=state) == [0, -1, -2, -3, -8, -9, -10, -11]


@virtual
@MODES
async def test_a_live_group_that_begins_with_a_failure_is_sent_off(how):
    async def live():
        yield 0
        await asyncio.sleep(0.1)
        yield 1
        await asyncio.sleep(1000)

    dataset = ap.from_iterable(live).map(fail_on(0)).map_batches(Negate(), 8, **how).ignore_errors(Boom)
    async with dataset.open() as iterator, asyncio.timeout(5):
        assert await anext(iterator) == -1


@ORDERED
async def test_a_restore_goes_on_when_a_group_begins_with_a_failure(calls):
    sequences = ap.range(17).map(fail_on(5)).map_batches(Negate(), 8, calls).map(lambda x: [x] * 3)
    rows = sequences.pack(5, method="concatenate").shuffle(4, seed=0).ignore_errors(Boom)
    dataset = rows.map(lambda row: row["values"].tolist())
    whole = await outcomes(dataset)
    for count in range(len(whole)):
        _, state = await state_after(dataset, count, epoch=0)
        async with asyncio.timeout(60):
            assert await outcomes(dataset, state=state) == whole[count:]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_stacked_tuple_may_come_back_as_columns(size):
    pairs = ap.from_slices((np.arange(4), np.arange(4) * 10))
    assert list(pairs.map_batches(lambda batch: batch, size, collate=None)) == [(0, 0), (1, 10), (2, 20), (3, 30)]
    assert list(ap.range(4).map_batches(tuple, size, collate=None)) == [0, 1, 2, 3]
