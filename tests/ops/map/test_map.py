"""`map` on each executor: where and how many calls run, errors, retries and timeouts."""

import asyncio
import contextvars
import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._executors import threads
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read

virtual = pytest.mark.looptime
EXECUTORS = [{}, {"num_parallel_calls": 3}, {"executor": "thread"}, {"executor": "process"}, {"executor": "auto"}]


class Sleeper:
    """Sleeps as long as the element says, and counts."""

    def __init__(self):
        self.started = []
        self.running = 0
        self.most = 0

    async def __call__(self, seconds):
        self.started.append(seconds)
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.running -= 1
        return seconds


def now():
    return asyncio.get_running_loop().time()


@virtual
@pytest.mark.parametrize("calls", [None, 1, 4, 20])
async def test_exactly_so_many_calls_run_at_once(calls):
    sleeper = Sleeper()
    started = now()
    assert await ap.from_items([1] * 20).map(sleeper, calls).to_list() == [1] * 20
    assert sleeper.most == (calls or 1)
    assert now() - started == pytest.approx(20 / (calls or 1), abs=0.1)


@virtual
@pytest.mark.parametrize("buffer_size", [0, 1, 5])
async def test_the_buffer_bounds_what_waits_behind_a_slow_element(buffer_size):
    sleeper = Sleeper()
    async with ap.from_items([100] + [1] * 50).map(sleeper, 3, buffer_size=buffer_size).open() as iterator:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 50)
        assert len(sleeper.started) == 3 + buffer_size
        assert await read(iterator) == [100] + [1] * 50


@virtual
async def test_sloppy_delivers_in_order_of_completion():
    assert await ap.from_items([5, 3, 9, 1]).map(Sleeper(), 4, sloppy=True).to_list() == [1, 3, 5, 9]


@virtual
@pytest.mark.parametrize("calls", [None, 4])
async def test_a_ready_element_does_not_wait_for_later_ones(calls):
    started = now()
    delays = [0] * 300 + [1, 1000]
    async with ap.from_items(delays).map(Sleeper(), calls).prefetch().open() as iterator:
        assert await read(iterator, 301) == delays[:-1]
        assert now() - started < 2


async def test_where_a_function_runs():
    def thread(_):
        return threading.get_ident()

    async def loop(_):
        return asyncio.get_running_loop()

    here = threading.get_ident()
    numbers = ap.range(8)
    assert set(await numbers.map(thread).to_list()) == {here}
    assert set(await numbers.map(thread, 2, executor="inline").to_list()) == {here}
    assert here not in await numbers.map(thread, 2).to_list()
    assert here not in await numbers.map(thread, executor="thread").to_list()
    for fn in (loop, lambda x: loop(x)):
        for calls in (None, 4):
            assert set(await numbers.map(fn, calls).to_list()) == {asyncio.get_running_loop()}
    assert asyncio.get_running_loop() not in list(numbers.map(loop))
    assert asyncio.get_running_loop() not in await numbers.map(loop).with_options(background=True).to_list()


async def test_a_function_that_returns_an_awaitable_becomes_a_coroutine_function():
    running = set()
    peaks = []
    all_running = asyncio.Event()

    async def call(x):
        running.add(x)
        peaks.append(len(running))
        if len(running) == 100:
            all_running.set()
        await all_running.wait()
        await asyncio.sleep(0.01)
        running.remove(x)

    async with ap.range(400).map(lambda x: call(x), 100).open() as iterator:
        assert len(await read(iterator)) == 400
    assert max(peaks) == 100
    assert iterator.stats()[-1].executor == "coroutine"


@pytest.mark.parametrize("how", EXECUTORS[:3])
def test_context_variables_reach_the_function(how):
    variable = contextvars.ContextVar("variable")
    variable.set("set")
    assert list(ap.range(2).map(lambda _: variable.get(), **how)) == ["set", "set"]


@pytest.mark.parametrize("how", EXECUTORS)
async def test_an_error_is_the_users_own_with_a_note(how):
    async with ap.from_items(["1", "x", "3"]).map(int, name="parse", **how).open() as iterator:
        assert await anext(iterator) == 1
        with pytest.raises(ValueError, match="invalid literal") as caught:
            await anext(iterator)
        assert "in the pipeline's stage parse, element 1" in caught.value.__notes__
        assert await read(iterator) == [3]
    assert (iterator.stats()[-1].elements, iterator.stats()[-1].errors) == (3, 1)


@pytest.mark.parametrize("signal", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
@pytest.mark.parametrize("how", [*EXECUTORS, "async", "pool"])
async def test_a_signal_from_the_function_is_an_error_and_not_the_end(signal, how):
    def plain(x):
        if x == 1:
            raise signal
        return x

    async def coroutine(x):
        return plain(x)

    with ThreadPoolExecutor(2) as pool:
        settings = {"executor": pool} if how == "pool" else {} if how == "async" else how
        dataset = ap.range(3).map(coroutine if how == "async" else plain, **settings)
        assert await outcomes(dataset, RuntimeError) == [0, ERROR, 2]


@pytest.mark.parametrize("how", EXECUTORS)
def test_a_function_that_always_fails_raises_at_the_first_read(how):
    with ap.count().map(lambda x: 1 / 0, **how).open() as iterator, pytest.raises(ZeroDivisionError):
        next(iterator)


@virtual
async def test_retries_back_off_and_give_up():
    attempts = []

    async def flaky(x):
        attempts.append((x, now()))
        if x == 1 or len(attempts) < 3:
            raise Boom if x < 2 else KeyError
        return x

    dataset = ap.range(2).map(flaky, retries=ap.Retry(4, on=Boom, backoff=1, max_backoff=3))
    assert await outcomes(dataset) == [0, ERROR]
    assert [x for x, _ in attempts] == [0] * 3 + [1] * 5
    pauses = np.diff([at for x, at in attempts if x == 1])
    assert all(longest / 2 <= pause <= longest + 0.01 for pause, longest in zip(pauses, [1, 2, 3, 3], strict=True))
    attempts.clear()
    assert await outcomes(ap.range(2, 3).map(flaky, retries=ap.Retry(on=Boom)), KeyError) == [ERROR]
    assert len(attempts) == 1


@virtual
@pytest.mark.parametrize("calls", [None, 2])
async def test_a_timeout_is_for_each_attempt_and_not_for_the_queue(calls):
    sleeper = Sleeper()
    dataset = ap.from_items([4, 4, 99, 4, 4]).map(sleeper, calls, timeout=5, retries=1)
    assert await outcomes(dataset, TimeoutError) == [4, 4, ERROR, 4, 4]
    assert sleeper.started.count(99) == 2


@virtual
@pytest.mark.parametrize("how", [{}, {"num_parallel_calls": 3}, {"num_parallel_calls": 3, "sloppy": True}])
async def test_the_note_counts_the_attempts_at_that_element_only(how):
    async def call(x):
        return fail_on(1, 2)(x)

    async with ap.range(3).map(call, retries=2, name="call", **how).open() as iterator:
        assert await anext(iterator) == 0
        notes = set()
        for _ in range(2):
            with pytest.raises(Boom) as caught:
                await anext(iterator)
            notes.update(caught.value.__notes__)
    assert notes == {f"in the pipeline's stage call, element {x}, after 3 attempts" for x in (1, 2)}


async def test_a_stuck_thread_times_out_and_is_replaced(monkeypatch, stopwatch):
    monkeypatch.setattr(threads, "monotonic", stopwatch)  # Only the stuck call takes any time by this clock.
    release = threading.Event()

    def call(x):
        if x == 1:
            stopwatch.advance(0.05)
            release.wait()
        return x

    dataset = ap.range(4).map(call, 1, timeout=0.05)
    try:
        assert await outcomes(dataset, TimeoutError) == [0, ERROR, 2, 3]
    finally:
        release.set()


async def test_an_inline_call_that_blocks_warns_once(stopwatch):
    with pytest.warns(ap.PipelineWarning, match=r"map\(advance\) held the event loop.*num_parallel_calls") as caught:
        await ap.from_items([0.11, 0.11]).map(stopwatch.advance).to_list()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(("collects", "blocks", "warns"), [(3000, None, False), (0, None, True), (1000, 3000, True)])
async def test_a_pause_of_the_collector_is_not_blamed_on_a_function_that_has_proved_quick(
    stopwatch, collects, blocks, warns
):
    def work(x):
        if x == collects:
            gc.collect()
        if x in (collects, blocks):
            stopwatch.advance(0.11)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        await ap.range(4000).map(work).with_options(max_run_length=100).to_list()
    assert ["held the event loop" in str(warning.message) for warning in caught] == [True] * warns


@pytest.mark.parametrize("collects", [True, False])
async def test_a_pause_of_the_collector_is_not_blamed_on_a_source_that_is_being_skipped(stopwatch, collects):
    def source():
        yield from range(3000)
        if collects:
            gc.collect()
        stopwatch.advance(0.11)
        yield from range(3000, 4000)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert await ap.from_iterable(source).skip(3999).to_list() == [3999]
    assert ["held the event loop" in str(warning.message) for warning in caught] == [True] * (not collects)


@pytest.mark.parametrize("how", EXECUTORS)
def test_map_and_batch_is_map_then_batch(how):
    how = {"num_parallel_calls": 2, **how}
    batches = list(ap.range(100).map_and_batch(lambda x: np.full(3, x), 8, drop_remainder=True, **how))
    assert np.array_equal(batches, np.arange(96).repeat(3).reshape(12, 8, 3))


async def test_a_batch_that_holds_a_failure_fails_whole():
    assert await outcomes(ap.range(7).map_and_batch(fail_on(2, 3), 2).map(list)) == [[0, 1], ERROR, [4, 5], [6]]


def test_none_is_an_ordinary_element():
    nones = ap.from_items([None] * 3).map(lambda x: x, 2).prefetch().shuffle(2).flat_map(lambda x: iter([x]))
    assert list(nones) == [None] * 3
