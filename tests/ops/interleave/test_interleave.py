"""Each inner dataset is driven by hand, on a virtual clock."""

import asyncio
import threading

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read
from tests.support.pipelines import interleaved

pytestmark = pytest.mark.looptime

STALLED = "stalled"


class Inputs:
    """Inner datasets that give an element only when the test has put one."""

    def __init__(self, count):
        self.queues = [asyncio.Queue() for _ in range(count)]
        self.started, self.reading, self.closed = [], set(), []
        self.outer = ap.range(count)

    async def open(self, index):
        return self._elements(index)

    async def _elements(self, index):
        self.started.append(index)
        try:
            while True:
                self.reading.add(index)
                element = await self.queues[index].get()
                self.reading.remove(index)
                if element is None:
                    return
                yield element
        finally:
            self.closed.append(index)

    def put(self, index, *elements):
        for element in elements:
            self.queues[index].put_nowait(element)


async def available(iterator):
    """All that can be read until nothing more happens."""
    found = []
    while True:
        try:
            async with asyncio.timeout(1):
                found.append(await anext(iterator))
        except TimeoutError:
            return [*found, STALLED]
        except StopAsyncIteration:
            return found


def slow(lengths):
    async def elements(index):
        for step in range(lengths[index]):
            await asyncio.sleep((7 * index + 3 * step) % 5)
            yield 100 * index + step

    async def opened(index):
        return elements(index)

    return opened


@pytest.mark.parametrize("calls", [None, 1, 2, ap.AUTOTUNE])
@pytest.mark.parametrize(("cycle", "block"), [(2, 1), (3, 2), (9, 3)])
@pytest.mark.parametrize("lengths", [[4, 1, 5, 2, 3], [0, 0, 1, 0, 2], [0], [], [3, 3]])
async def test_order_is_the_same_with_and_without_parallelism(lengths, cycle, block, calls):
    expected = interleaved([range(100 * index, 100 * index + n) for index, n in enumerate(lengths)], cycle, block)
    assert await ap.range(len(lengths)).interleave(slow(lengths), cycle, block, calls).to_list() == expected


async def test_a_slot_that_finds_its_input_exhausted_loses_the_turn():
    letters = ap.from_items(["a", "bbbb", "cc"]).interleave(list, cycle_length=2, block_length=2)
    assert "".join(await letters.to_list()) == "abbccbb"


async def test_in_order_it_waits_for_the_slot_whose_turn_it_is():
    inputs = Inputs(2)
    async with inputs.outer.parallel_interleave(inputs.open, 2).open() as iterator:
        inputs.put(1, "b0", "b1")
        assert await available(iterator) == [STALLED]
        inputs.put(0, "a0")
        assert await available(iterator) == ["a0", "b0", STALLED]
        inputs.put(0, None)
        inputs.put(1, None)
        assert await available(iterator) == ["b1"]


@pytest.mark.parametrize("stalled", range(3))
async def test_sloppy_passes_a_stalled_slot(stalled):
    inputs, others = Inputs(3), [index for index in range(3) if index != stalled]
    async with inputs.outer.interleave(inputs.open, 3, sloppy=True).open() as iterator:
        assert await available(iterator) == [STALLED]
        for index in others:
            inputs.put(index, (index, 0), (index, 1), None)
        assert await available(iterator) == [*((index, step) for step in range(2) for index in others), STALLED]
        inputs.put(stalled, "late", None)
        assert await available(iterator) == ["late"]


@pytest.mark.parametrize("block", [1, 2])
async def test_sloppy_keeps_the_order_while_the_next_slot_has_an_element(block):
    inputs = Inputs(3)
    for index in range(3):
        inputs.put(index, *range(10 * index, 10 * index + 4), None)
    dataset = inputs.outer.interleave(inputs.open, 3, block, sloppy=True, buffer_output_elements=8)
    async with dataset.with_options(max_run_length=1).open() as iterator:
        found = []
        async for element in iterator:
            found.append(element)
            await asyncio.sleep(1)
    assert found == interleaved([range(10 * index, 10 * index + 4) for index in range(3)], 3, block)


async def test_sloppy_passes_no_ready_slot_over_for_ever():
    merged = ap.range(3).interleave(lambda index: ap.from_items([index]).repeat(), 3, sloppy=True)
    assert set(await merged.take(3000).to_list()) == {0, 1, 2}


@pytest.mark.parametrize("ahead", [0, 1, 3])
async def test_inputs_are_opened_ahead(ahead):
    inputs = Inputs(8)
    async with inputs.outer.parallel_interleave(inputs.open, 2, prefetch_input_elements=ahead).open() as iterator:
        assert await available(iterator) == [STALLED]
        assert inputs.started == list(range(2 + ahead))
    assert sorted(inputs.closed) == inputs.started


@pytest.mark.parametrize("size", [1, 4])
async def test_each_queue_is_bounded(size):
    inputs = Inputs(2)
    inputs.put(1, *range(20))
    async with inputs.outer.parallel_interleave(inputs.open, 2, buffer_output_elements=size).open() as iterator:
        assert await available(iterator) == [STALLED]
        assert inputs.queues[1].qsize() == 20 - size


@pytest.mark.parametrize("calls", [1, 2, 3])
async def test_the_turn_never_starves_behind_stalled_slots(calls):
    inputs = Inputs(4)
    async with inputs.outer.interleave(inputs.open, 4, 3, calls).open() as iterator:
        assert await available(iterator) == [STALLED]
        assert len(inputs.reading) == calls
        for index in [0, 1, 2, 3, 0]:
            inputs.put(index, *[index] * 3)
            assert await available(iterator) == [index, index, index, STALLED]
            assert len(inputs.reading) <= calls


async def test_one_call_at_a_time_leaves_no_task_behind_for_each_input():
    async with ap.count().interleave(lambda x: [x], 2, num_parallel_calls=1, executor="inline").open() as iterator:
        await read(iterator, 10)
        tasks = len(asyncio.all_tasks())
        await read(iterator, 300)
        assert len(asyncio.all_tasks()) <= tasks + 2


async def test_waits_overlap():
    loop = asyncio.get_running_loop()

    async def opened(index):
        await asyncio.sleep(10)
        return [index]

    for calls, seconds in [(None, 80), (4, 20)]:
        started = loop.time()
        assert await ap.range(8).interleave(opened, 4, num_parallel_calls=calls).to_list() == list(range(8))
        assert loop.time() - started == pytest.approx(seconds, abs=0.5)


def pair(x):
    return ap.range(10 * x, 10 * x + 2)


@pytest.mark.parametrize("calls", [None, 1, 2])
async def test_errors_keep_their_places(calls):
    def run(outer, fn):
        async def opened(x):
            return fn(x)

        return outcomes(outer.interleave(opened, 2, num_parallel_calls=calls))

    one_failed_element = [0, ERROR, 1, 20, 21]
    assert await run(ap.range(3).map(fail_on(1)), pair) == one_failed_element
    assert await run(ap.range(3), lambda x: pair(fail_on(1)(x))) == one_failed_element
    assert await run(ap.range(3), lambda x: pair(x).map(fail_on(10))) == [0, ERROR, 1, 11, 20, 21]


@pytest.mark.parametrize("calls", [None, 2])
async def test_an_inner_iterable_that_breaks_gives_one_error_and_ends(calls):
    async def elements(x):
        yield x
        if x == 0:
            raise Boom
        yield x + 10

    async def opened(x):
        return elements(x)

    async with ap.range(2).interleave(opened, 2, num_parallel_calls=calls).open() as iterator:
        assert await read(iterator) == [0, 1, ERROR, 11]


@pytest.mark.looptime(False)
async def test_blocking_iterables_are_read_at_once_on_threads():
    together = threading.Barrier(3, timeout=20)

    def elements(x):
        together.wait()
        yield x

    assert await ap.range(3).parallel_interleave(elements, 3).to_list() == [0, 1, 2]


async def test_a_function_that_returns_no_iterable_is_named():
    with pytest.raises(TypeError, match=r"flat_map\(abs\).*not int"):
        await ap.range(1).flat_map(abs).to_list()


async def test_inner_datasets_get_random_values_of_their_own():
    draws = ap.range(4).flat_map(lambda _: ap.range(2).random_map(lambda _, rng: rng.random(), seed=0))
    assert len(set(await draws.to_list())) == 8


@pytest.mark.parametrize("block_length", [1, 3])
async def test_a_long_cycle_keeps_its_order_and_resumes_anywhere(block_length):
    def inner(x):
        return ap.range(1000 * x, 1000 * x + 40 + x % 50).map(fail_on(70_033, 150_001))

    def make(calls):
        return ap.range(200).interleave(inner, 70, block_length, calls, executor="inline" if calls else None)

    expected = await outcomes(make(None))
    found, states = [], []
    async with make(ap.AUTOTUNE).open() as iterator:
        while part := await read(iterator, 997):
            found += part
            states.append((len(found) - (part[-1] == ERROR), iterator.save()))
    assert found == expected and found.count(ERROR) == 2
    for position, state in states:
        assert await outcomes(make(70), state=state) == expected[position:]
