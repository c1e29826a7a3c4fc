"""Iterables are read as a `for` loop reads them, and a later pass gets all the elements or an error."""

import asyncio
import io
import sqlite3
import threading

import pytest

import asyncpipe as ap
from asyncpipe._sources.from_iterable import opening
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read

NUMBERS = list(range(20))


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
            assert await read(iterator, 3000) == list(range(3000))
        finally:
            release.set()


class Numbers:
    at = None

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 20:
            raise StopIteration
        self.at += 1
        return self.at - 1

    def close(self):
        raise AssertionError("a for loop closes nothing")


class AsyncNumbers:
    begun = 0

    def __aiter__(self):
        self.at, self.begun = 0, self.begun + 1
        return self

    async def __anext__(self):
        await asyncio.sleep(0)
        if self.at == 20:
            raise StopAsyncIteration
        self.at += 1
        return self.at - 1


class OnlyNext:
    """Its iterator is not iterable, which a loop does not mind."""

    def __iter__(self):
        return type("Cursor", (), {"__next__": iter(NUMBERS).__next__})()


class Indexed:
    def __getitem__(self, index):
        return NUMBERS[index]


class Unclosed(Numbers):
    def close(self):
        pass


@pytest.mark.parametrize("executor", [None, "thread"])
@pytest.mark.parametrize("kind", [Numbers, OnlyNext, Indexed])
def test_each_pass_gives_what_a_loop_gives(kind, executor):
    dataset = ap.from_iterable(kind(), executor=executor)
    assert list(dataset.take(30)) == list(dataset.take(30)) == NUMBERS
    assert list(dataset.repeat(2).take(50)) == NUMBERS * 2


@pytest.mark.parametrize("kind", [Unclosed, AsyncNumbers, OnlyNext, Indexed])
@pytest.mark.parametrize("settings", [{}, {"num_parallel_calls": 1}, {"executor": "thread"}])
def test_so_does_what_a_function_returns(kind, settings):
    assert list(ap.range(2).interleave(lambda _: kind(), 1, **settings).take(50)) == NUMBERS * 2


def test_an_async_iterable_is_begun_once_for_each_pass():
    source = AsyncNumbers()
    assert list(ap.from_iterable(source).repeat(2)) == NUMBERS * 2
    assert source.begun == 2


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])
def test_two_passes_at_once_over_one_position_are_an_error(kind):
    dataset = ap.from_iterable(kind()).with_options(max_run_length=1)
    with dataset.open() as first, dataset.open() as second:
        assert [next(first), next(first), next(second)] == [0, 1, 0]
        with pytest.raises(ap.PipelineError, match="another pass has rewound"):
            next(first)
        assert list(second) == NUMBERS[1:]


def test_an_abandoned_pass_that_still_reads_ahead_takes_nothing_from_the_next(monkeypatch):
    inside, go_on = threading.Event(), threading.Event()

    class Slow(Numbers):
        def __next__(self):
            if self.at == 3 and not inside.is_set():
                inside.set()
                go_on.wait()
            return super().__next__()

    dataset = ap.from_iterable(Slow(), executor="thread").prefetch(9)
    abandoned = iter(dataset)
    assert next(abandoned) == 0 and inside.wait()
    del abandoned
    take_over = opening._SharedPosition.take_over

    def then_go_on(shared):
        """The abandoned pass stays inside its step until the next one is about to rewind."""
        token = take_over(shared)
        go_on.set()
        return token

    monkeypatch.setattr(opening._SharedPosition, "take_over", then_go_on)
    assert list(dataset) == NUMBERS


@pytest.mark.parametrize("checks", [False, True])
def test_an_iterator_that_does_not_rewind_is_still_used_up(checks):
    class Once(Numbers):
        at = 0
        __iter__ = (lambda self: str(self) and self) if checks else (lambda self: self)

    dataset = ap.from_iterable(Once())
    assert list(dataset) == NUMBERS
    with pytest.raises(ap.PipelineError, match="used up"):
        list(dataset)


class Delegating:
    """A stream, as the clients of web services return them."""

    def __init__(self):
        self.inner = iter(range(100_000))

    def __next__(self):
        return next(self.inner)

    def __iter__(self):
        return (item for item in self.inner)


class StartedLazily(Delegating):
    __slots__ = ("started",)

    def __iter__(self):
        if not hasattr(self, "started"):
            self.started = True
        return self


@pytest.mark.parametrize("kind", [Delegating, StartedLazily])
def test_a_stream_that_was_read_in_part_is_used_up_too(kind):
    dataset = ap.from_iterable(kind(), replayable=True)
    with dataset.open() as iterator:
        assert next(iterator) == 0
        state = iterator.save()
    for start in None, state:
        with pytest.raises(ap.PipelineError, match="used up"):
            list(dataset.open(state=start))


def test_other_ways_to_rewind_after_a_part():
    class Seeking(Delegating):
        def __init__(self):
            self.inner = io.StringIO("a\nb\nc\n")

        def __iter__(self):
            self.inner.seek(0)
            return self

    class Rotating(Delegating):
        def __iter__(self):
            self.turns = getattr(self, "turns", -1) + 1
            self.inner = iter(NUMBERS[self.turns :] + NUMBERS[: self.turns])
            return self

    assert list(ap.from_iterable(Seeking()).take(1).repeat(2)) == ["a\n"] * 2
    assert list(ap.from_iterable(Rotating()).take(1).repeat(3)) == [0, 1, 2]


async def test_rewinding_does_not_undo_a_loaded_state():
    class Stateful(Numbers):
        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    await assert_resumable(lambda: ap.from_iterable(Stateful()))
