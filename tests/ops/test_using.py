"""`using`: when the resource is entered and left, and what its errors do."""

import asyncio
import contextlib
import threading
import time

import anyio
import pytest

import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.support.helpers import Boom, read, settle


def recorded(log, kind="async"):
    @contextlib.contextmanager
    def plain():
        log.append("enter")
        yield "value"
        log.append("exit")

    @contextlib.asynccontextmanager
    async def asynchronous():
        async with anyio.create_task_group():  # It must be left by the task that entered it.
            with plain() as value:
                yield value
                await asyncio.sleep(0.001)

    async def made_later():
        return asynchronous()

    return {"sync": plain, "async": asynchronous, "awaited": made_later}[kind]


@pytest.mark.parametrize("kind", ["sync", "async", "awaited"])
def test_each_pass_and_round_enters_it_when_it_is_read_and_leaves_it_at_the_end(kind):
    log = []
    dataset = ap.using(recorded(log, kind), lambda value: ap.from_items([value]).map(lambda x: log.append(x) or x))
    with dataset.open():
        assert log == []
    assert list(dataset.repeat(2)) == asyncio.run(dataset.concatenate(dataset).to_list()) == ["value"] * 2
    assert log == ["enter", "value", "exit"] * 4


@pytest.mark.parametrize("place", ["coroutine", "thread", "generator", "the reader's task"])
async def test_closing_leaves_it_only_after_the_last_call(place):
    log, begun = [], threading.Event()

    async def call(_=None):
        try:
            begun.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            log.append("call ended")

    def blocking(_):
        begun.set()
        time.sleep(0.05)
        log.append("call ended")

    async def generator():
        yield await call()

    inner = {
        "coroutine": ap.range(1).map(call, 2),
        "thread": ap.range(1).map(blocking, 2),
        "generator": ap.from_iterable(generator),
        "the reader's task": ap.range(1).flat_map(call),
    }[place]
    async with ap.using(recorded(log), lambda _: inner).prefetch(1).open() as it:
        reading = asyncio.ensure_future(anext(it, None))
        while not begun.is_set():
            await asyncio.sleep(0.001)
    await reading
    assert log == ["enter", "call ended", "exit"]


@pytest.mark.looptime
async def test_it_is_left_even_after_a_call_has_used_up_the_close_timeout():
    log = []

    async def stuck(x):
        try:
            await asyncio.sleep(x * 3600)
        finally:
            await asyncio.sleep(x * 3600)

    with pytest.warns(ap.PipelineWarning, match="cut the clean-up of map"):
        async with ap.using(recorded(log), lambda _: ap.range(2).map(stuck, 2)).open() as it:
            await anext(it)
    assert log == ["enter", "exit"]


async def test_a_dropped_iterator_leaves_it():
    log = []
    async for _ in ap.using(recorded(log, "sync"), lambda _: ap.count()):
        break
    await settle()
    assert log == ["enter", "exit"]


@pytest.mark.parametrize(("failing", "before"), [("enter", []), ("fn", []), ("exit", [0, 1])])
async def test_an_error_ends_the_pass_in_its_place(failing, before):
    def step(name):
        if name == failing:
            raise Boom(name)

    @contextlib.contextmanager
    def resource():
        step("enter")
        yield
        step("exit")

    async with ap.using(resource, lambda _: step("fn") or ap.range(2)).open() as it:
        assert await read(it, len(before)) == before
        with pytest.raises(Boom, match=failing) as raised:
            await anext(it)
        assert "using(resource)" in raised.value.__notes__[0] and await read(it) == []


async def test_an_error_in_leaving_it_while_closing_warns():
    @contextlib.contextmanager
    def resource():
        yield
        raise Boom("exit")

    with pytest.warns(ap.PipelineWarning, match="Boom"):
        assert await ap.using(resource, lambda _: ap.count()).take(1).to_list() == [0]


async def test_a_failed_task_of_the_resource_ends_the_pass():
    async def fail():
        await asyncio.sleep(0.01)
        raise Boom

    @contextlib.asynccontextmanager
    async def resource():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
            yield

    with pytest.raises(ExceptionGroup) as raised:
        await ap.using(resource, lambda _: ap.from_queue(asyncio.Queue())).to_list()
    assert raised.group_contains(Boom)


async def test_it_resumes_and_draws_what_its_dataset_would():
    async def jittered(x):
        await settle(x * 7 % 5)
        return x

    inner = ap.range(25).shuffle(4, seed=1)
    assert await ap.using(contextlib.nullcontext, lambda _: inner).to_list() == await inner.to_list()
    dataset = ap.using(contextlib.nullcontext, lambda _: inner.map(jittered, 3)).shuffle(5, seed=0)
    await assert_resumable(lambda: dataset)


async def test_a_state_of_another_inner_dataset_is_refused():
    async with ap.using(contextlib.nullcontext, lambda _: ap.range(9)).open() as it:
        await anext(it)
    with pytest.raises(ap.CheckpointError, match="stop was 9"):
        await anext(aiter(ap.using(contextlib.nullcontext, lambda _: ap.range(8)).open(state=it.save())))


async def test_mistakes_are_named():
    with pytest.raises(TypeError, match="pass its class"):
        ap.using(contextlib.nullcontext(), ap.range)
    with pytest.raises(TypeError, match="must return a context manager"):
        await ap.using(list, ap.range).to_list()
    with pytest.raises(TypeError, match="must return a dataset"):
        await ap.using(contextlib.nullcontext, lambda _: [1]).to_list()
    with pytest.raises(ValueError, match="cannot follow shuffle"):
        await ap.using(contextlib.nullcontext, lambda _: ap.range(4).shuffle(2)).shard(2, 0).to_list()
