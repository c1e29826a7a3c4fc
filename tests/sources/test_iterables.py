"""Iterables are read as a `for` loop reads them, and one with a state resumes rightly or not at all."""

import asyncio
import contextlib
import io
import itertools
import random
import threading
import time

import pytest

import asyncpipe as ap
from asyncpipe._sources import history
from asyncpipe.testing import assert_resumable

NUMBERS = list(range(20))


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


def test_an_abandoned_pass_that_still_reads_ahead_takes_nothing_from_the_next():
    inside, go_on = threading.Event(), threading.Event()

    class Slow(Numbers):
        def __next__(self):
            if self.at == 3 and not inside.is_set():
                inside.set()
                go_on.wait(20)
            return super().__next__()

    dataset = ap.from_iterable(Slow(), executor="thread").prefetch(9)
    abandoned = iter(dataset)
    assert next(abandoned) == 0 and inside.wait(20)
    del abandoned
    (timer := threading.Timer(0.05, go_on.set)).start()
    assert list(dataset) == NUMBERS
    timer.join()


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


class Keyset:
    """`WHERE todo AND id > last`: a row leaves the query once it is done."""

    def __init__(self, todo):
        self.todo, self.last = todo, -1

    def __iter__(self):
        while page := sorted(key for key in self.todo if key > self.last)[:10]:
            for self.last in page:
                yield {"id": self.last}

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last = state["last"]


class AsyncKeyset(Keyset):
    async def __aiter__(self):
        for row in super().__iter__():
            yield row
            if row["id"] % 10 == 9:
                await asyncio.sleep(0.001)


async def embed(row):
    await asyncio.sleep(row["id"] % 3 / 10_000)
    return row


SOURCES = {
    "inline": lambda todo: ap.from_iterable(lambda: Keyset(todo)),
    "thread": lambda todo: ap.from_iterable(lambda: Keyset(todo), executor="thread"),
    "async": lambda todo: ap.from_iterable(lambda: AsyncKeyset(todo)),
    "inner": lambda todo: ap.range(1).flat_map(lambda _: Keyset(todo)),
    "inner, elsewhere": lambda todo: ap.range(1).interleave(lambda _: Keyset(todo), 1, executor="thread"),
}
STAGES = {
    "map": lambda rows: rows.map(embed, 8).prefetch(5),
    "sloppy": lambda rows: rows.map(embed, 8, sloppy=True),
    "batch": lambda rows: rows.batch(4, collate=list).unbatch(),
    "filter": lambda rows: rows.filter(bool),
    "shuffle": lambda rows: rows.shuffle(8, seed=0),
    "unique": lambda rows: rows.unique(lambda row: row["id"]),
}


def work(dataset, todo, state=None, count=None):
    with dataset.open(state=state, epoch=0) as rows:
        for row in itertools.islice(rows, count):
            todo.remove(row["id"])
        return rows.save()


@pytest.mark.parametrize("affordable", [True, False])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("source", SOURCES)
def test_rows_that_have_left_never_cost_others(source, stage, affordable, monkeypatch):
    if not affordable:
        monkeypatch.setattr(history, "_MOST_CREDIT", 0)
        monkeypatch.setattr(history, "_CHEAP_COPY", 0)
    for count in (1, 13, 37, 58):
        todo = set(range(60))
        dataset = STAGES[stage](SOURCES[source](todo))
        state = work(dataset, todo, count=count)
        left = set(todo)
        try:
            work(dataset, todo, state)
        except ap.CheckpointError:
            assert todo == left, "it must be refused before any element"
        else:
            assert todo == set()


@pytest.mark.parametrize("source", ["inline", "thread", "async"])
def test_behind_maps_and_buffers_nothing_is_skipped_so_it_goes_on(source, monkeypatch):
    monkeypatch.setattr(history, "_MOST_CREDIT", 60)  # a stall of the machine must not use it up
    todo, state = set(range(200)), None
    dataset = STAGES["map"](SOURCES[source](todo))
    for count in (37, 0, 50, None):
        state = work(dataset, todo, state, count)
    assert todo == set()


def test_a_second_save_checks_what_was_read_since_the_first():
    rows, done = set(range(200)), set(range(200))
    dataset = STAGES["unique"](SOURCES["inline"](rows)).with_options(max_run_length=1)
    state = work(dataset, done, work(dataset, done, count=5), count=100)
    rows.remove(50)
    with pytest.raises(ap.CheckpointError, match="from_iterable.*no longer the same.*without the state"):
        work(dataset, done, state)


@pytest.mark.parametrize("varying", ["elements", "state", "both"])
def test_values_that_differ_each_time_are_no_change(varying, monkeypatch):
    monkeypatch.setattr(history, "_MOST_CREDIT", 60)

    class Noisy(Keyset):
        def __iter__(self):
            return ({**row, "noise": varying != "state" and random.random()} for row in super().__iter__())

        def state_dict(self):
            return {"last": self.last, "at": varying != "elements" and time.perf_counter_ns()}

    todo = set(range(40))
    dataset = ap.from_iterable(lambda: Noisy(range(40)), replayable=varying == "both").shuffle(8, seed=0)
    with pytest.warns(ap.PipelineWarning, match="only random") if varying == "elements" else contextlib.nullcontext():
        work(dataset, todo, work(dataset, todo, count=11))
    assert todo == set()


def test_a_state_that_only_counts_cannot_hide_that_rows_have_left():
    class Offset(Keyset):
        def __iter__(self):
            while self.last + 1 < len(self.todo):
                self.last += 1
                yield {"id": self.todo[self.last]}

    rows = list(range(200))
    dataset = ap.from_iterable(lambda: Offset(list(rows))).shuffle(8, seed=0).with_options(max_run_length=1)
    state = work(dataset, rows, count=11)
    with pytest.warns(ap.PipelineWarning, match="other elements.*lost or repeated"):
        list(dataset.open(state=state))


@pytest.mark.parametrize("stage", ["shuffle", "unique"])
def test_a_chain_that_starts_before_an_unseeded_source_was_made(stage):
    class Drawing(Keyset):
        def __iter__(self):
            return ({**row, "salt": self.salt} for row in super().__iter__())

        def state_dict(self):
            return {"last": self.last, "salt": vars(self).setdefault("salt", random.random())}

        def load_state_dict(self, state):
            vars(self).update(state)

    dataset = STAGES[stage](ap.from_iterable(lambda: Drawing(range(40))).prefetch(3))
    rows, state = [], None
    for count in (0, 0, 3, 0, 2, None):
        with dataset.open(state=state) as iterator:
            rows += itertools.islice(iterator, count)
            state = iterator.save()
    assert sorted(row["id"] for row in rows) == list(range(40)) and len({row["salt"] for row in rows}) == 1


def test_an_outage_on_the_way_to_the_check_shifts_nothing():
    outage = []

    class Fragile(Keyset):
        def __iter__(self):
            for row in super().__iter__():
                if outage and row["id"] == 9:
                    raise outage.pop()
                yield row

    todo = set(range(40))
    dataset = ap.from_iterable(lambda: Fragile(range(40))).prefetch(20).shuffle(4, seed=0)
    with dataset.open() as rows:
        todo.remove(next(rows)["id"])
        while rows.stats()[0].elements < 12:
            time.sleep(0.001)
        state = rows.save()
    outage.append(ConnectionError())
    with dataset.open(state=state) as rows:
        with pytest.raises(ConnectionError):
            next(rows)
        assert sorted(row["id"] for row in rows) == sorted(todo)
