"""Cancelling, closing, abandoning, and the loops that a pipeline runs on."""

import asyncio
import gc
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read, settle, until

SHAPES = [
    lambda ds: ds,
    lambda ds: ds.prefetch(2),
    lambda ds: ds.map(abs, 2).batch(1, collate=sum).prefetch(),
    lambda ds: ap.range(1).parallel_interleave(lambda _: ds, 2),
    lambda ds: ds.with_options(background=True),
]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


class Source:
    """Endless, and tells whether it is open."""

    def __init__(self, seconds=0):
        self.open, self.made, self.seconds = False, 0, seconds

    async def elements(self):
        self.open = True
        self.loop = asyncio.get_running_loop()
        try:
            while True:
                await asyncio.sleep(self.seconds)
                self.made += 1
                yield self.made - 1
        finally:
            await asyncio.sleep(0.001)
            self.open = False

    @property
    def dataset(self):
        return ap.from_iterable(self.elements, replayable=True)


@pytest.mark.parametrize("shape", SHAPES)
async def test_cancelling_a_read_loses_nothing(shape):
    found, timeouts = [], 0
    async with shape(Source(0.003).dataset).open() as iterator:
        while len(found) < 20:
            try:
                async with asyncio.timeout(0.001 * (timeouts % 2)):
                    found.append(await anext(iterator))
            except TimeoutError:
                timeouts += 1
    assert found == list(range(20))
    assert timeouts


async def test_a_failure_waits_for_the_next_read_and_never_cancels_the_consumer():
    async with ap.range(3).map(fail_on(1), 2).prefetch(5).open() as iterator:
        assert await anext(iterator) == 0
        await until(lambda: iterator.stats()[1].errors)
        assert await read(iterator) == [ERROR, 2]
    assert not asyncio.current_task().cancelling()


@pytest.mark.parametrize("shape", SHAPES)
async def test_leaving_the_block_lets_finally_blocks_await(shape):
    source = Source()
    async with shape(source.dataset).open() as iterator:
        assert await read(iterator, 3) == [0, 1, 2]
        assert source.open
    assert not source.open
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await iterator.aclose()
    assert await read(iterator) == []


@pytest.mark.parametrize("shape", SHAPES)
async def test_the_end_of_the_data_closes_too(shape):
    source = Source()
    iterator = aiter(shape(source.dataset).take(3))
    assert await read(iterator) == [0, 1, 2]
    assert not source.open


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_cancelled_anyio_scope_still_waits_for_the_pass_to_close(shape):
    source = Source()
    with anyio.CancelScope() as scope:
        async with shape(source.dataset).open() as iterator:
            await anext(iterator)
            scope.cancel()
            await asyncio.sleep(1000)
    assert scope.cancelled_caught
    assert not source.open


async def test_closing_cancels_running_calls():
    cleaned = []

    async def hang(x):
        try:
            await asyncio.sleep(1000 * x)
        finally:
            await asyncio.sleep(0.001)
            cleaned.append(x)

    async with ap.range(4).map(hang, 4).open() as iterator:
        await anext(iterator)
    assert sorted(cleaned) == [0, 1, 2, 3]


async def test_closing_ends_although_a_thread_is_stuck():
    release, stuck = threading.Event(), threading.Event()
    dataset = ap.range(2).map(lambda x: x and (stuck.set() or release.wait()), 2).with_options(close_timeout=0.1)
    async with dataset.open() as iterator:
        assert await anext(iterator) == 0
        await until(stuck.is_set)
    assert not release.is_set()
    release.set()


async def test_closing_ends_a_read_that_waits():
    async with Source(1000).dataset.open() as iterator:
        waiting = asyncio.create_task(read(iterator))
        await settle()
    assert await waiting == []


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("how", ["break", "del", "raise", "error"])
async def test_dropping_the_iterator_closes_without_the_collector(shape, how, no_collector):
    source, kept = Source(), None
    dataset = shape(source.dataset.map(fail_on(2)))
    if how == "del":
        iterator = aiter(dataset)
        await anext(iterator)
        del iterator
    else:
        try:
            async for _ in dataset:
                if how == "break":
                    break
                if how == "raise":
                    raise Boom
        except Boom as error:
            kept = error  # and with it the traceback
    await until(lambda: not source.open and len(asyncio.all_tasks()) == 1)
    assert (kept is None) == (how in ("break", "del"))


@pytest.mark.parametrize("shape", SHAPES)
def test_dropping_a_plain_iterator_in_mid_file_closes_the_file(shape, tmp_path, no_collector):
    import psutil

    (path := tmp_path / "lines.txt").write_text("12345\n" * 3_000_000)

    def is_open():
        return any(file.path == str(path) for file in psutil.Process().open_files())

    for _ in shape(ap.read_text(path).map(int)):
        assert is_open()
        break
    asyncio.run(until(lambda: not is_open()))


@pytest.mark.parametrize(
    "hold",
    [
        lambda ds: ds.prefetch(5),
        lambda ds: ds.shuffle(5),
        lambda ds: ds.map(lambda x: x, 3),
        lambda ds: ds.batch(2, collate=list).unbatch(),
        lambda ds: ap.range(2).parallel_interleave(lambda _: ds, 2),
    ],
)
async def test_closing_frees_what_was_read_ahead(hold, no_collector):
    class Element:
        pass

    alive = weakref.WeakSet()

    def make(_):
        alive.add(element := Element())
        return element

    async with hold(ap.count().map(make)).open() as iterator:
        await read(iterator, 3)
        await settle()
        assert alive
    await until(lambda: not alive)


async def test_ignored_errors_keep_no_elements_alive(no_collector):
    class Element:
        def __init__(self, number):
            self.number = number
            alive.add(self)

    alive, check = weakref.WeakSet(), fail_on(*range(0, 600, 3))
    dataset = ap.range(600).map(Element).map(lambda element: check(element.number)).ignore_errors()
    async with dataset.with_options(max_run_length=4).open() as iterator:
        assert len(await read(iterator, 300)) == 300
        assert len(alive) < 20


async def test_waiting_and_interleaving_files_leave_the_collector_nothing_that_grows(tmp_path, no_collector):
    (path := tmp_path / "lines.txt").write_text("1\n" * 8)

    async def garbage(files):
        gc.collect()
        lines = ap.range(files).parallel_interleave(lambda _: ap.read_text(path), 2)
        async for _ in lines.with_options(max_run_length=2):
            pass
        return gc.collect()

    assert await garbage(300) < await garbage(10) + 1000


async def come_to_rest(loop):
    """Wait until the pipeline's `loop` has turned many times, which a task that is not held back would use."""
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(settle(2000), loop))


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_consumer_that_pauses_stops_the_pipeline(shape):
    source = Source()
    async with shape(source.dataset).with_options(max_run_length=1).open() as iterator:
        await read(iterator, 5)
        await come_to_rest(source.loop)
    assert source.made < 100


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("size", [0, 1, 4])
async def test_with_runs_of_one_only_declared_buffers_read_ahead(size, plain):
    calls = []
    dataset = ap.count().map(lambda _: calls.append(asyncio.get_running_loop()))
    dataset = dataset.filter(lambda _: True).prefetch(size).with_options(max_run_length=1)
    async with dataset.with_options(background=plain).open() as iterator:
        await read(iterator, 7)
        await until(lambda: len(calls) >= 7 + size)
        await come_to_rest(calls[0])
        assert len(calls) == 7 + size


async def test_large_elements_move_in_short_runs():
    made = []

    def endless(_):
        while True:
            made.append(1)
            yield bytes(1 << 20)

    async with ap.range(1).flat_map(endless).open() as iterator:
        for _ in range(200):
            await anext(iterator)
        await settle()
    assert len(made) <= 210


@pytest.mark.parametrize(
    "dataset",
    [
        ap.range(3_000_000),
        ap.range(3_000_000).filter(lambda x: not x),
        ap.range(1_000_000).shuffle(500_000).take(1),
        ap.from_iterable(range(5_000_000)).skip(4_999_999),
        ap.range(100_000).flat_map(lambda _: []),
    ],
)
async def test_the_loop_stays_alive(dataset):
    ticks, started = 0, time.thread_time()

    async def tick():
        nonlocal ticks
        while True:
            await asyncio.sleep(0)
            ticks += 1

    ticker = asyncio.create_task(tick())
    async for _ in dataset:
        pass
    ticker.cancel()
    assert ticks > (time.thread_time() - started) / 0.01


async def test_iterators_over_one_dataset_share_nothing():
    dataset = ap.range(60).map(abs, 2).shuffle(7, seed=0).interleave(range, 3, 2, 2).batch(9, collate=list).prefetch()
    expected = await outcomes(dataset)
    elsewhere = asyncio.to_thread(asyncio.run, outcomes(dataset))
    assert await asyncio.gather(outcomes(dataset), outcomes(dataset), elsewhere) == [expected] * 3
    assert list(dataset) == expected
    await asyncio.get_running_loop().shutdown_default_executor()


async def test_tasks_may_share_an_iterator():
    async with Source().dataset.take(500).open() as iterator:
        parts = await asyncio.gather(*[read(iterator) for _ in range(4)])
    assert sorted(x for part in parts for x in part) == list(range(500))


def test_threads_may_share_a_plain_iterator():
    with Source().dataset.take(2000).open() as iterator, ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(list, [iterator] * 4))
    assert sorted(x for part in parts for x in part) == list(range(2000))


def test_a_plain_iterator_prefetches_while_the_consumer_computes():
    source = Source()
    with source.dataset.prefetch(5).open() as iterator:
        next(iterator)
        asyncio.run(until(lambda: source.made == 6))
    assert not source.open


def test_an_iterator_whose_loop_has_ended_says_how_to_go_on():
    source = Source()
    iterator = aiter(source.dataset.take(4).with_options(max_run_length=1))
    assert asyncio.run(read(iterator, 2)) == [0, 1]
    assert not source.open
    with pytest.raises(ap.PipelineError, match=r"open\(state=iterator.save\(\)\)"):
        asyncio.run(read(iterator))
    assert list(Source().dataset.take(4).open(state=iterator.save())) == [2, 3]


PROGRAM = """
import asyncio, sys, time
import asyncpipe as ap

def lines():
    try:
        yield from range(10**9)
    finally:
        print("closed", flush=True)

def work(x):
    if x == 5 and "stuck" in sys.argv:
        print("stuck", flush=True)
        time.sleep(1000)
    return x

dataset = ap.from_iterable(lines).map(work, 2).prefetch(3)
"""


def start(ending, *arguments):
    command = [sys.executable, "-X", "dev", "-c", PROGRAM + textwrap.dedent(ending), *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    "ending",
    [
        "it = iter(dataset); next(it)",
        "it = aiter(dataset); asyncio.run(it.__anext__())",
        "async def main():\n async for _ in dataset: break\nasyncio.run(main())",
        "it = aiter(dataset); loop = asyncio.new_event_loop(); loop.run_until_complete(it.__anext__()); loop.close()",
    ],
)
def test_a_program_that_just_ends_closes_its_files_and_prints_nothing(ending):
    assert start(ending).communicate(timeout=60) == ("closed\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("ending", ["list(dataset)", "asyncio.run(dataset.to_list())"])
def test_ctrl_c_works_the_first_time(ending):
    program = start(
        "import signal; signal.signal(2, signal.default_int_handler); "
        f"dataset = dataset.with_options(close_timeout=0.5); {ending}",
        "stuck",
    )
    assert program.stdout.readline() == "stuck\n"
    program.send_signal(signal.SIGINT)
    output, errors = program.communicate(timeout=30)
    assert (output, errors.splitlines()[-1]) == ("closed\n", "KeyboardInterrupt")


@pytest.mark.looptime
async def test_tasks_that_share_what_open_returned_each_close_their_own_pass():
    opening = ap.range(5).open()

    async def read_slowly(seconds):
        async with opening as iterator:
            return [await asyncio.sleep(seconds, element) async for element in iterator]

    assert await asyncio.gather(read_slowly(1), read_slowly(2)) == [[0, 1, 2, 3, 4]] * 2


def test_threads_that_share_what_open_returned_each_close_their_own_pass():
    opening = ap.range(5).open()
    has_entered, other_has_left = threading.Event(), threading.Event()

    def read_later():
        with opening as iterator:
            has_entered.set()
            other_has_left.wait()
            return list(iterator)

    with ThreadPoolExecutor(1) as pool:
        with opening:
            later = pool.submit(read_later)
            has_entered.wait()
        other_has_left.set()
        assert later.result() == [0, 1, 2, 3, 4]


async def test_a_block_may_be_left_in_another_task_than_it_was_entered_in():
    opening = ap.range(5).open()
    iterator = await asyncio.create_task(opening.__aenter__())
    await opening.__aexit__(None, None, None)
    assert [element async for element in iterator] == []


async def test_generators_that_share_what_open_returned_each_close_their_own_pass():
    opening = ap.range(200).open()

    def plain():
        with opening as iterator:
            yield from (element for element in iterator)

    async def asynchronous():
        async with opening as iterator:
            async for element in iterator:
                yield element

    first, second = plain(), plain()
    assert (next(first), next(second)) == (0, 0)
    assert list(first) == list(second) == list(range(1, 200))
    first, second = asynchronous(), asynchronous()
    assert (await anext(first), await anext(second)) == (0, 0)
    assert [x async for x in first] == [x async for x in second] == list(range(1, 200))
