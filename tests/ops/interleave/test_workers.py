"""Inner datasets on an executor."""

import asyncio
import multiprocessing
import os
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import asyncpipe as ap
from tests.support.helpers import until
from tests.support.processes import file_barrier, first_time, kinds, outcomes, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


@pytest.fixture(params=["thread", "process", "thread pool", "process pool"])
def executor(request):
    if request.param == "thread pool":
        with ThreadPoolExecutor(2) as pool:
            yield pool
    elif request.param == "process pool":
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            pool.submit(int).result()
            yield pool
    else:
        yield request.param


def varied(x):
    async def stream():
        for i in range(3):
            await asyncio.sleep(0.04 * (i == 1))
            yield x, i

    async def later():
        return ap.range(2)

    return [
        lambda: ap.range(30).shuffle(8, seed=1).random_map(lambda i, rng: (i, rng.random()), seed=2).prefetch(2),
        lambda: [x, None],
        lambda: (str(i) for i in range(5)),
        lambda: 1 / 0,
        stream,
        lambda: ap.range(6).filter(lambda i: 1 / (i - 2) > -0.7).repeat(2),
        later,
        lambda: 5,
        lambda: ap.range(0),
        lambda: ap.range(3).flat_map(lambda i: ap.range(i + 1).shuffle(seed=0)),
    ][x]()


def jittered(x):
    async def delayed(i):
        await asyncio.sleep(random.random() * 0.003)
        return i

    def part(k):
        return ap.range(100 * x + 10 * k, 100 * x + 10 * k + 6).map(delayed, 4, sloppy=True)

    return ap.range(3).interleave(part, 2, sloppy=True).shuffle(5, seed=0)


def read(iterator, count):
    found = []
    for _ in range(count):
        try:
            found.append(next(iterator))
        except (ArithmeticError, TypeError, ap.WorkerError) as error:
            found.append(type(error))
    return found


def test_the_same_elements_errors_and_states_as_without(executor):
    def build(executor):
        return ap.range(10).interleave(varied, 3, 2, executor=executor)

    whole = kinds(outcomes(build(None), epoch=3))
    assert kinds(outcomes(build(executor), epoch=3)) == whole
    for count in (0, 7, 22, 41, len(whole)):
        for first, second in ((executor, None), (None, executor)):
            with build(first).open(epoch=3) as iterator:
                before = read(iterator, count)
                state = iterator.save()
            after = kinds(outcomes(build(second), state=state))
            retried = bool(before) and isinstance(before[-1], type)
            assert before[: count - retried] + after == whole


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_timing_decisions_over_there_reach_old_marks(executor):
    def build(executor):
        return ap.range(4).interleave(jittered, 2, executor=executor).shuffle(20, seed=1)

    expected = sorted(outcomes(build(None)))
    for seed in range(3):
        choices, found, state = random.Random(seed), [], None
        while len(found) < len(expected):
            with build(choices.choice([executor, executor, None])).open(state=state, epoch=0) as iterator:
                found += read(iterator, min(choices.randrange(25), len(expected) - len(found)))
                state = iterator.save()
        assert sorted(found) == expected


def test_files_are_read_there_and_counted_here(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text("".join(f"{name}{i}\n" for i in range(3000)))

    def build(executor):
        def lines(path):
            return ap.read_text(path).map(lambda line: (line, os.getpid()), name="tag")

        return ap.list_files(tmp_path / "*").parallel_interleave(lines, 3, executor=executor)

    with build("process").open() as iterator:
        lines, processes = zip(*iterator, strict=True)
    assert list(lines) == [line for line, _ in build(None)] and os.getpid() not in processes
    stats = {stage.name: stage for stage in iterator.stats()}
    assert stats["tag"].elements == 9000 and iterator.stats()[-1].executor == "process"


def test_inputs_run_side_by_side(tmp_path):
    def inner(x):
        return ap.range(1).map(lambda _: file_barrier(tmp_path, x, 3) or os.getpid())

    assert len(set(ap.range(3).interleave(inner, 3, num_parallel_calls=3, executor="process"))) == 3


def test_inline_stays_on_the_loop():
    def inner(_):
        yield asyncio.get_running_loop()

    for executor in ("inline", None):
        assert len(set(ap.range(3).interleave(inner, 2, executor=executor))) == 1
    assert len(set(ap.range(3).parallel_interleave(inner, 2, executor="inline"))) == 1
    assert list(ap.range(3).interleave(range, 2, executor="auto")) == [0, 0, 1]


def test_a_bad_executor_is_refused():
    with pytest.raises(ValueError, match="executor must be one of"):
        ap.range(1).interleave(range, 1, executor="processes")
    with pytest.raises(TypeError, match="executor must be"):
        ap.range(1).parallel_interleave(range, 1, executor=ThreadPoolExecutor)


def test_a_stalled_input_is_passed_and_all_are_closed(executor, tmp_path):
    async def inner(x):
        try:
            (tmp_path / f"opened {x}").touch()
            await asyncio.sleep(600 * (x == 0))
            while True:
                yield x
        finally:
            await asyncio.sleep(0)
            (tmp_path / f"closed {x}").touch()

    dataset = ap.range(2).interleave(inner, 2, num_parallel_calls=2, sloppy=True, executor=executor)
    with dataset.with_options(close_timeout=60).open() as iterator:
        assert read(iterator, 50) == [1] * 50
        wait_until((tmp_path / "opened 0").exists)
    wait_until(lambda: len(list(tmp_path.glob("closed *"))) == 2)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_close_timeout_holds_for_inputs_elsewhere(tmp_path, executor):
    async def inner(seconds):
        try:
            while True:
                yield 1
        finally:
            await asyncio.sleep(seconds)
            (tmp_path / str(seconds)).touch()

    def close(seconds, close_timeout):
        dataset = ap.from_items([seconds]).interleave(inner, 1, executor=executor)
        with dataset.with_options(close_timeout=close_timeout).open() as iterator:
            assert next(iterator) == 1
        return (tmp_path / str(seconds)).exists()

    assert close(2.5, close_timeout=60)
    with pytest.warns(ap.PipelineWarning, match="interleave.*close_timeout"):
        assert not close(60, close_timeout=0.1)


@pytest.mark.parametrize("executor", ["thread", "process"])
async def test_a_clean_up_that_is_cut_elsewhere_warns_though_the_loop_was_busy_meanwhile(tmp_path, executor):
    async def inner(_):
        try:
            while True:
                yield 1
        finally:
            try:
                (tmp_path / "closing").touch()
                await asyncio.sleep(600)
            finally:
                (tmp_path / "cut").touch()

    async def hold_the_loop():
        await until((tmp_path / "closing").exists)
        wait_until((tmp_path / "cut").exists)
        time.sleep(0.3)  # The worker should finish closing meanwhile. The warning is due even if it does not.

    iterator = aiter(ap.range(1).interleave(inner, 1, executor=executor).with_options(close_timeout=0.1))
    assert await anext(iterator) == 1
    holding = asyncio.create_task(hold_the_loop())
    with pytest.warns(ap.PipelineWarning, match="interleave.*close_timeout"):
        await iterator.aclose()
    await holding


def test_an_input_is_restarted_from_its_mark_when_its_worker_dies(tmp_path):
    def inner(x):
        return jittered(x).map(lambda i: os._exit(1) if i == 112 and first_time(tmp_path / "died") else i)

    def build(executor):
        return ap.range(3).interleave(inner, 2, 1, 1, buffer_output_elements=2, executor=executor).shuffle(40, seed=0)

    with build("process").open() as iterator:
        before = read(iterator, 12)
        state = iterator.save()
    assert (tmp_path / "died").exists()
    assert sorted(before + outcomes(build(None), state=state)) == sorted(outcomes(build(None)))


def test_an_input_that_keeps_killing_gives_one_error_and_ends():
    parent = os.getpid()

    def build(executor):
        def inner(x):
            return ap.range(10 * x, 10 * x + 4).map(lambda i: os._exit(1) if i == 1 and os.getpid() != parent else i)

        return ap.range(2).interleave(inner, 1, 1, 1, buffer_output_elements=1, executor=executor).shuffle(2, seed=4)

    with build("process").open() as iterator:
        found, states = [], []
        for _ in range(6):
            found += read(iterator, 1)
            states.append(iterator.save())
        assert list(iterator) == []
    assert set(found) == {0, ap.WorkerError, 10, 11, 12, 13}
    place = found.index(ap.WorkerError)
    for count in range(place + 2, 7):
        assert outcomes(build(None), state=states[count - 1]) == found[count:]
    assert sorted(found[:place] + outcomes(build(None), state=states[place])) == [0, 1, 2, 3, 10, 11, 12, 13]


def test_an_input_that_cannot_be_replayed_is_not_restarted(tmp_path):
    def source():
        yield 1
        wait_until((tmp_path / "received").exists)
        os._exit(1)

    def inner(_):
        return ap.from_iterable(source)

    with ap.range(1).interleave(inner, 1, buffer_output_elements=1, executor="process").open() as iterator:
        assert next(iterator) == 1
        (tmp_path / "received").touch()
        with pytest.raises(ap.WorkerError, match="replayable"):
            next(iterator)
        assert list(iterator) == []


def test_what_cannot_be_sent_fails_alone():
    def inner(x):
        return ap.range(4).map(lambda i: threading.Lock() if i == 1 else 1 / (i - 2))

    found = outcomes(ap.from_items([0, threading.Lock()]).interleave(inner, 1, executor="process"))
    assert kinds(found) == [-0.5, ap.WorkerError, ZeroDivisionError, 1.0, ap.WorkerError]
    assert "element 2" in found[2].__notes__[0] and "of type" in str(found[4])
    guard = threading.Lock()
    with pytest.raises(ap.WorkerError, match="uses guard"):
        list(ap.range(2).interleave(lambda _: [guard], 2, executor="process"))


def test_another_inner_dataset_is_refused():
    with ap.range(2).interleave(lambda _: ap.range(5), 2).open() as iterator:
        read(iterator, 3)
        state = iterator.save()
    with pytest.raises(ap.CheckpointError, match="take"):
        list(ap.range(2).interleave(lambda _: ap.range(5).take(4), 2, executor="thread").open(state=state))


@pytest.mark.parametrize("good", [0, 2])
def test_a_failure_swallowed_after_an_inputs_last_element_stays_swallowed(executor, good):
    def breaks(x):
        def elements():
            yield from range(10 * x, 10 * x + good)
            raise ConnectionError

        return ap.from_iterable(elements, replayable=True).ignore_errors(stage="from_iterable(elements)")

    mixed = ap.range(4).interleave(lambda x: breaks(x) if x % 2 else ap.range(x, x + 2), 2, executor=executor)
    dataset = mixed.shuffle(seed=0).with_options(max_run_length=1)
    with dataset.open() as iterator:
        next(iterator)
        state, rest = iterator.save(), list(iterator)
    assert list(dataset.open(state=state)) == rest
