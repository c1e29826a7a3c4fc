"""`Batcher`: when batches go, who hears of a failure, shedding load, and leaving."""

import asyncio
import dataclasses
import os
import threading
from operator import attrgetter, itemgetter
from typing import NamedTuple

import anyio
import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import Boom, settle


class Model:
    """Takes a second for each batch, and fails one with a negative number."""

    def __init__(self):
        self.calls = []
        self.began = asyncio.get_running_loop().time()

    async def __call__(self, numbers):
        self.calls.append((round(asyncio.get_running_loop().time() - self.began, 3), numbers))
        await asyncio.sleep(1)
        if min(numbers) < 0:
            raise Boom(numbers)
        return [10 * number for number in numbers]


async def after(seconds, batcher, number):
    await asyncio.sleep(seconds)
    return await batcher(number)


@pytest.mark.looptime
async def test_a_batch_goes_when_it_is_full_or_due_and_fills_while_the_model_is_busy():
    model, times = Model(), [0, 0, 0, 0.1, 0.5, 0.9, 0.95, 5, 5.1]
    async with ap.Batcher(model, 3, timeout=0.25) as batcher:
        results = await asyncio.gather(*(after(seconds, batcher, x) for x, seconds in enumerate(times)))
    assert results == list(range(0, 90, 10))
    assert [(time, sorted(batch)) for time, batch in model.calls] == [
        (0, [0, 1, 2]),
        (1, [3, 4, 5]),
        (2, [6]),
        (5.25, [7, 8]),
    ]


@pytest.mark.looptime
async def test_a_slow_batch_holds_up_no_other():
    async def sleep(seconds):
        await asyncio.sleep(seconds[0])
        return [asyncio.get_running_loop().time()]

    async with ap.Batcher(sleep, 1, num_parallel_calls=2) as batcher:
        began = asyncio.get_running_loop().time()
        times = await asyncio.gather(*map(batcher, [10, 1, 1, 1]))
    assert [round(time - began) for time in times] == [10, 1, 2, 3]


@pytest.mark.looptime
async def test_a_failure_reaches_its_own_batch_only():
    async with ap.Batcher(Model(), 2) as batcher:
        results = await asyncio.gather(*map(batcher, [1, 2, -3, 4, 5]), return_exceptions=True)
    assert [type(result) if isinstance(result, Exception) else result for result in results] == [10, 20, Boom, Boom, 50]


@pytest.mark.parametrize(
    ("fn", "kind"),
    [(lambda xs: xs[1:], ValueError), (lambda xs: None, TypeError), (lambda xs: next(iter(())), RuntimeError)],
)
async def test_a_wrong_answer_is_an_error(fn, kind):
    async with ap.Batcher(fn, 2) as batcher:
        assert list(map(type, await asyncio.gather(batcher(1), batcher(2), return_exceptions=True))) == [kind] * 2


@pytest.mark.looptime
async def test_a_cancelled_caller_harms_nobody_and_frees_its_place():
    model = Model()
    async with ap.Batcher(model, 2, max_waiting=2) as batcher:
        running = [asyncio.ensure_future(batcher(x)) for x in (0, 1)]
        await asyncio.sleep(0.1)
        waiting = [asyncio.ensure_future(batcher(x)) for x in (2, 3)]
        await settle()
        with pytest.raises(asyncio.QueueFull, match="max_waiting=2"):
            await batcher(9)
        running[0].cancel(), waiting[0].cancel()
        await settle()
        assert await asyncio.gather(running[1], waiting[1], batcher(4)) == [10, 30, 40]
    assert [batch for _, batch in model.calls] == [[0, 1], [3, 4]]


@pytest.mark.looptime
async def test_leaving_answers_all_who_wait_and_takes_no_more():
    model = Model()
    async with ap.Batcher(model, 2, timeout=3600) as batcher:
        callers = [asyncio.ensure_future(batcher(x)) for x in range(5)]
        await settle()
    assert await asyncio.gather(*callers) == [0, 10, 20, 30, 40] and model.calls[-1] == (2, [4])
    with pytest.raises(ap.PipelineError, match="not open"):
        await batcher(1)
    async with batcher:
        assert await asyncio.gather(batcher(1), batcher(2)) == [10, 20]


@pytest.mark.looptime
async def test_a_cancelled_block_waits_for_a_while_and_then_fails_the_rest():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.5), ap.Batcher(Model(), 1) as batcher:
            callers = [asyncio.ensure_future(batcher(x)) for x in range(5)]
            await asyncio.sleep(60)
    results = await asyncio.gather(*callers, return_exceptions=True)
    assert results[:3] == [0, 10, 20] and list(map(type, results[3:])) == [ap.PipelineError] * 2


async def test_where_the_function_runs():
    def place(numbers):
        return {"process": np.full(len(numbers), os.getpid()), "thread": [threading.get_ident()] * len(numbers)}

    async def ask(fn, **options):
        async with ap.Batcher(fn, 2, **options) as batcher:
            return await batcher(0)

    assert (await ask(place))["thread"] != threading.get_ident() == (await ask(place, executor="inline"))["thread"]
    assert (await ask(place, executor="process"))["process"] != os.getpid()
    assert await ask(lambda numbers: asyncio.sleep(0, numbers)) == 0


@pytest.mark.parametrize(
    "arguments",
    [{"batch_size": 0}, {"timeout": -1}, {"num_parallel_calls": 0}, {"executor": "gpu"}, {"max_waiting": 0}],
)
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        ap.Batcher(list, **{"batch_size": 2} | arguments)


@pytest.mark.looptime
@pytest.mark.parametrize("caller", ["gone", "waiting"])
async def test_leaving_does_not_wait_for_a_stuck_model_without_end(caller):
    began = asyncio.get_running_loop().time()
    with anyio.move_on_after(10):
        async with ap.Batcher(lambda numbers: asyncio.sleep(3600), 1, executor="inline") as batcher:
            call = asyncio.ensure_future(asyncio.wait_for(batcher(1), 1 if caller == "gone" else None))
            await asyncio.sleep(2)
    with pytest.raises(TimeoutError if caller == "gone" else ap.PipelineError):
        await call
    assert asyncio.get_running_loop().time() - began == pytest.approx(2 if caller == "gone" else 13, abs=0.1)


@pytest.mark.parametrize("size", [1, 2, 3])
async def test_a_tuple_of_columns_is_refused_whatever_the_size_of_the_batch(size):
    async with ap.Batcher(lambda numbers: (numbers, numbers), size) as batcher:
        assert set(map(type, await asyncio.gather(*map(batcher, range(size)), return_exceptions=True))) == {TypeError}


class Pair(NamedTuple):
    y: object


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    y: object


@pytest.mark.parametrize("kind", ["list", "array", "tensor"])
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda y: y, lambda y: y),
        (lambda y: {"y": y}, itemgetter("y")),
        (Pair, attrgetter("y")),
        (lambda y: Record(Pair(y)), attrgetter("y.y")),
    ],
    ids=["bare", "dict", "named tuple", "dataclass"],
)
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_model_may_reuse_its_output(kind, wrap, unwrap, is_async):
    convert = {"list": list, "array": np.array, "tensor": lambda rows: pytest.importorskip("torch").tensor(rows)}[kind]
    output = convert([[0], [0]])
    returned = wrap(output)

    def model(numbers):
        output[:] = convert([[number] for number in numbers])
        return returned

    async def async_model(numbers):
        return model(numbers)

    async with ap.Batcher(async_model if is_async else model, 2) as batcher:
        results = await asyncio.gather(*map(batcher, range(8)))
    assert [int(unwrap(result)[0]) for result in results] == list(range(8))


async def test_what_cannot_be_pickled_is_named_as_the_user_knows_it():
    async with ap.Batcher(lambda _: [threading.Lock()], 1, executor="process") as batcher:
        with pytest.raises(ap.WorkerError, match=": an element of the batch cannot be sent .*_thread.lock"):
            await batcher(threading.Lock())
        with pytest.raises(ap.WorkerError, match=": the result cannot be sent back .*_thread.lock"):
            await batcher(1)
