"""`executor="auto"` on real threads and processes. The executor is chosen here, so that no timing decides a test."""

import asyncio
import os
import threading

import pytest

import asyncpipe as ap
from asyncpipe._tuner.placement import ExecutorChooser
from tests.support.helpers import ERROR, Boom, read


@pytest.fixture(autouse=True)
def _no_chooser(monkeypatch):
    monkeypatch.setattr(ExecutorChooser, "step", lambda *args, **keywords: None)


def move(iterator, executor):
    iterator._consumer.last_stage.settings.placement.move(executor, "")


def located(x):
    if x % 97 == 13:
        raise Boom(x)
    return x, "inline" if threading.current_thread() is threading.main_thread() else "thread", os.getpid()


def executor_of_last(results):
    _, where, pid = next(each for each in reversed(results) if each != ERROR)
    return where if pid == os.getpid() else "process"


async def test_it_moves_in_mid_run_and_loses_nothing():
    seen = []
    async with ap.count().map(located, executor="auto").with_options(max_run_length=32).open() as iterator:
        for executor in ("thread", "inline", "process", "inline", "thread"):
            move(iterator, executor)
            seen += await read(iterator, 500)
            while executor_of_last(seen) != executor:  # How much was computed before the move depends on timing.
                seen += await read(iterator, 100)
            assert iterator.stats()[-1].executor == executor
    expected = [ERROR if x % 97 == 13 else x for x in range(len(seen))]
    assert [each if each == ERROR else each[0] for each in seen] == expected


async def test_inline_calls_are_made_once_retried_counted_and_resumable():
    calls = []

    def flaky(x):
        calls.append(x)
        if x % 500 == 499 and calls.count(x) == 1:
            raise Boom(x)
        return x

    dataset = ap.range(3000).map(flaky, executor="auto", retries=ap.Retry(1, backoff=0.001))
    async with dataset.open() as iterator:
        move(iterator, "inline")
        before, state = await read(iterator, 1700), iterator.save()
        assert before + await read(iterator) == list(range(3000))
    assert sorted(calls) == sorted([*range(3000), *range(499, 3000, 500)])
    assert iterator.stats()[-1].elements == 3000
    assert [x async for x in dataset.open(state=state)] == list(range(1700, 3000))


async def test_an_inline_function_that_comes_to_return_awaitables_is_awaited():
    async with ap.range(2000).map(lambda x: x if x < 1500 else asyncio.sleep(0, x), executor="auto").open() as iterator:
        move(iterator, "inline")
        assert await read(iterator) == list(range(2000))
    assert iterator.stats()[-1].executor == "coroutine"


@pytest.mark.parametrize("what", ["function", "element", "result"])
async def test_what_cannot_be_sent_stays_in_threads(what):
    lock = threading.Lock()
    pairs = ap.range(300).map(lambda x: (x, lock if what == "element" else None))
    fn = {
        "function": lambda pair: (pair[0], lock.locked()),
        "element": lambda pair: pair,
        "result": lambda pair: (pair[0], threading.Lock()),
    }[what]
    async with pairs.map(fn, executor="auto").open() as iterator:
        move(iterator, "process")
        assert [x for x, _ in await read(iterator)] == list(range(300))
    assert iterator.stats()[-1].executor == "thread"
    assert "cannot be sent" in str(iterator.explain())
