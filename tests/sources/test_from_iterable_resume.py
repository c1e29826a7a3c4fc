"""A source with `state_dict()` resumes rightly or not at all, even if its rows have changed."""

import asyncio
import contextlib
import itertools
import math
import random
import time

import pytest

import asyncpipe as ap
from asyncpipe._sources.from_iterable import snapshots


@pytest.fixture
def ample_budget(monkeypatch):
    """Every snapshot and digest is taken, however long the machine stalls."""
    budget = snapshots.SnapshotBudget(max_credit=math.inf, cheap_snapshot=math.inf, cheap_digest=math.inf)
    monkeypatch.setattr(snapshots, "BUDGET", budget)


class Keyset:
    """`WHERE todo AND id > last`: a row leaves the query once it is done."""

    def __init__(self, todo):
        self.todo, self.last = todo, -1

    def __iter__(self):
        while page := sorted(key for key in list(self.todo) if key > self.last)[:10]:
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
        monkeypatch.setattr(snapshots, "BUDGET", snapshots.SnapshotBudget(max_credit=0, cheap_snapshot=0))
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
def test_behind_maps_and_buffers_nothing_is_skipped_so_it_goes_on(source, ample_budget):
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
def test_values_that_differ_each_time_are_no_change(varying, ample_budget):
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


def test_a_state_that_only_counts_cannot_hide_that_rows_have_left(ample_budget):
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
def test_a_chain_that_starts_before_an_unseeded_source_was_made(stage, ample_budget):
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


@pytest.mark.parametrize("source", ["inline", "thread", "async"])
def test_a_source_that_has_lost_its_state_methods_is_refused(source):
    async def rows():
        yield {"id": 0}

    state = work(SOURCES[source](range(60)), set(range(60)), count=3)
    stateless = rows if source == "async" else lambda: [{"id": 0}]
    dataset = ap.from_iterable(stateless, executor="thread" if source == "thread" else None)
    with pytest.raises(ap.CheckpointError, match="now has no load_state_dict"):
        work(dataset, {0}, state)


def test_old_snapshots_are_dropped_but_never_the_one_in_use(monkeypatch):
    monkeypatch.setattr(snapshots, "BUDGET", snapshots.SnapshotBudget(max_credit=math.inf, max_snapshots=8))
    source = Keyset(range(200))
    history = snapshots.SnapshotHistory("rows", 0, None, required=None, keeps_start=False)
    history.track(source)
    for position, _ in enumerate(source, 1):
        history.after_element()
        history.keep_from(min(position, 100))
    assert history.exactly_at(80) is None
    assert [history.exactly_at(position).value["last"] for position in range(100, 201)] == list(range(99, 200))
