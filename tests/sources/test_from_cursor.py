"""`from_cursor`: rows that leave and come between runs, and what `on_commit` is told."""

import asyncio
import contextlib
import itertools
import random
import uuid

import pytest

import asyncpipe as ap
from asyncpipe._engine.speculation import Overrun
from asyncpipe._sinks.job import Job
from asyncpipe.testing import assert_resumable
from tests.ops.grouping.support import early_stragglers
from tests.sinks.support import Crash, Memory
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, settle, state_after, until


class Row:
    """No state can hold it."""

    def __init__(self, n):
        self.n = n


class Table:
    def __init__(self, keys, wrap=int):
        self.keys, self.wrap = set(keys), wrap
        self.asked, self.told, self.open = [], [], 0

    async def query(self, after):
        self.asked.append(after)
        self.open += 1
        assert self.open == 1, "a connection may have only one query at a time"
        try:
            for key in sorted(key for key in self.keys if after is None or key > after):
                yield key, self.wrap(key)
        finally:
            self.open -= 1

    def rows(self):
        return ap.from_cursor(self.query, on_commit=self.told.append)


async def jitter(x):
    for _ in range(random.choice([0, 1, 3, 40])):
        await asyncio.sleep(0)
    return x


def number(x):
    return getattr(x, "n", x)


# These need no values in the state.
COUNTING = {
    "alone": lambda rows: rows,
    "map": lambda rows: rows.map(jitter, 6).prefetch(),
    "sloppy": lambda rows: rows.map(jitter, 6, sloppy=True),
    "sloppy twice": lambda rows: rows.map(jitter, 6, sloppy=True).map(jitter, 3, sloppy=True).prefetch(5),
    "batch": lambda rows: rows.batch(7, collate=list).prefetch(3),
    "sloppy, batch": lambda rows: rows.map(jitter, 6, sloppy=True).batch(4, collate=list),
    "batch, sloppy": lambda rows: rows.batch(4, collate=list).map(jitter, 3, sloppy=True),
    "timed batch": lambda rows: rows.map(jitter, 2).batch(5, collate=list, timeout=1e-4).prefetch(2),
    "shuffle": lambda rows: rows.shuffle(9).map(jitter, 3, sloppy=True),
    "map_batches": lambda rows: rows.map_batches(jitter, 4, 2, sloppy=True),
}
LOOKING = {
    "filter": lambda rows: rows.filter(lambda n: n >= 0).map(jitter, 6, sloppy=True),
    "flat_map": lambda rows: rows.flat_map(lambda n: [n]).map(jitter, 6),
    "groups": lambda rows: rows.group_by_window(lambda n: n % 3, 4).prefetch(2),
    "inner": lambda rows: ap.range(1).flat_map(lambda _: rows).map(jitter, 4, sloppy=True),
    "concatenated": lambda rows: rows.concatenate(ap.range(0)).map(jitter, 4, sloppy=True),
}


def flat(elements):
    return [number(x) for element in elements for x in (element if isinstance(element, list) else [element])]


@pytest.mark.parametrize("leaves", ["when written", "when acknowledged", "never"])
@pytest.mark.parametrize("name", [*COUNTING, *LOOKING])
async def test_each_row_is_written_once_across_crashes(name, leaves):
    table = Table(range(0, 400, 2), Row if name in COUNTING else int)

    class Target(Memory):
        def commit(self, state):
            try:
                super().commit(state)
            finally:
                if leaves == "when written":
                    table.keys -= set(flat(self.rows))

    def acknowledge(cursor):
        assert set(flat(sink.rows)) >= set(range(0, cursor + 1, 2))
        table.told.append(cursor)
        if leaves == "when acknowledged":
            table.keys -= set(range(cursor + 1))

    sink = Target()
    dataset = (COUNTING | LOOKING)[name](ap.from_cursor(table.query, on_commit=acknowledge))
    for run in itertools.count():
        sink.crash_at, sink.crashes_after = sink.commits + random.randint(2, 4), run % 2
        try:
            await dataset.with_options(max_run_length=random.choice([1, 3, 9])).write(sink, commit_interval=0)
            break
        except Crash:
            continue
    assert (sorted(flat(sink.rows)), run > 1) == (list(range(0, 400, 2)), True)
    assert table.told == sorted(table.told)
    assert table.told[-1] == 398


@pytest.mark.parametrize("name", [*COUNTING, *LOOKING])
async def test_it_resumes_at_every_position(name):
    if name in ("alone", "map", "batch", "flat_map", "groups"):
        await assert_resumable(
            lambda: (COUNTING | LOOKING)[name](
                ap.from_cursor(lambda after: [(n, n) for n in range(0 if after is None else after + 1, 25)])
            )
        )
    for count in range(0, 25, 3):
        table = Table(range(25))
        before, state = await state_after((COUNTING | LOOKING)[name](table.rows()), count)
        table.keys -= set(flat(before))
        assert sorted(flat(before + await outcomes((COUNTING | LOOKING)[name](table.rows()), state=state))) == list(
            range(25)
        )
        assert table.told == []


async def test_a_restore_asks_once_with_the_last_cursor_and_sees_new_rows():
    table = Table(range(0, 1000, 10))
    _, state = await state_after(table.rows().map(jitter, 8).prefetch(20), 50)
    table.keys |= {5, 495, 2000}
    table.asked.clear()
    assert await outcomes(table.rows().map(int), state=state) == [495, *range(500, 1000, 10), 2000]
    assert (table.asked, len(state) < 400) == ([490], True)


async def stuck_at(table, slow):
    """The state of a sloppy map that has given all of the table but the `slow` rows."""

    async def call(n):
        await asyncio.sleep(1000 * (number(n) in slow))
        return n

    _, state = await state_after(table.rows().map(call, 8, sloppy=True), len(table.keys) - len(slow))
    return state


@pytest.mark.parametrize("is_sink", [False, True])
async def test_an_unfinished_row_that_has_left_is_passed_over_and_new_rows_hide_no_other(is_sink):
    table = Table(range(0, 200, 10))
    state = await stuck_at(table, {20, 50, 70, 150})
    table.keys = {15, 20, 25, 65, 70, 140, 145, 500}
    dataset = table.rows().map(jitter, 2, sloppy=True)
    sink = Memory()
    sink.state = state
    if is_sink:
        await dataset.write(sink)
    assert sorted(sink.rows if is_sink else await outcomes(dataset, state=state)) == [20, 70, 500]


async def test_a_row_that_a_restore_needs_and_cannot_have_is_an_error():
    table = Table(range(40), Row)
    dataset = table.rows().filter(lambda row: row.n % 2).map(jitter, 8).prefetch(30)
    async with dataset.open() as it:
        await anext(it)
        await until(lambda: it.stats()[-1].buffered == 19)
        taken = [await anext(it) for _ in range(9)]
        state = it.save()
    table.keys -= set(range(taken[-1].n + 1))
    with pytest.raises(ap.DataError, match="has left the source"):
        await outcomes(dataset, state=state)


async def test_a_batch_is_not_dropped_for_one_row_that_has_left():
    table = Table(range(12), Row)

    async def call(batch):
        await asyncio.sleep(1000 * (batch[0].n == 0))

    _, state = await state_after(table.rows().batch(4, collate=list).map(call, 3, sloppy=True), 2)
    table.keys.remove(1)
    with pytest.raises(ap.DataError, match="cursor 1 has left"):
        await outcomes(table.rows().batch(4, collate=list).map(list, 3, sloppy=True), state=state)


async def test_rows_that_come_after_a_short_last_batch_are_not_swallowed_by_it():
    table = Table(range(6))
    _, state = await state_after(table.rows().batch(4, collate=list).prefetch(4).shuffle(2, seed=1), 1)
    table.keys |= {6, 7}
    rest = await outcomes(table.rows().batch(4, collate=list).prefetch(4).shuffle(2, seed=1), state=state)
    assert rest in ([[0, 1, 2, 3]], [[4, 5]])


@pytest.mark.parametrize("make", [lambda n: uuid.UUID(int=n * 2654435761 % 97), lambda n: {"page": [n]}, lambda n: -n])
async def test_cursors_need_no_order_and_no_hash(make):
    gone = set()

    def query(after):
        start = 0 if after is None else [make(n) for n in range(20)].index(after) + 1
        return [(make(n), Row(n)) for n in range(start, 20) if n not in gone]

    dataset = ap.from_cursor(query).shuffle(6, seed=0).map(number)
    before, state = await state_after(dataset, 9)
    gone.update(before)
    assert sorted(before + await outcomes(dataset, state=state)) == list(range(20))


async def test_a_cursor_that_is_changed_in_place_is_saved_as_it_was():
    def query(after):
        cursor = after or {"n": 0}
        while cursor["n"] < 30:
            cursor["n"] += 1
            yield cursor, cursor["n"]

    await assert_resumable(lambda: ap.from_cursor(query).prefetch(8))


async def test_the_last_cursor_may_be_none():
    async def pages(after):
        return [(2, "a"), (None, "b")][bool(after) :]

    await assert_resumable(lambda: ap.from_cursor(pages))
    assert await ap.from_cursor(pages).to_list() == ["a", "b"]


@pytest.mark.parametrize(
    ("pairs", "problem"),
    [
        ([(1, "a"), (1, "b")], "twice in a row"),
        ([(None, "a"), (1, "b")], "after the cursor None"),
        ([(1, "a"), "b"], "pairs"),
    ],
)
async def test_pairs_that_a_restore_could_not_follow_are_an_error(pairs, problem):
    async with ap.from_cursor(lambda after: pairs).open() as it:
        assert await anext(it) == "a"
        with pytest.raises((TypeError, ValueError), match=problem):
            await anext(it)


async def test_a_query_that_breaks_is_one_error_and_is_tried_again(tmp_path):
    table = Table(range(9), fail_on(5))
    assert await outcomes(table.rows()) == [0, 1, 2, 3, 4, ERROR]
    with pytest.raises(Boom):
        await table.rows().map(jitter, 4).write_jsonl(tmp_path / "out", failures=tmp_path / "failed")
    table.wrap = int
    await table.rows().map(jitter, 4).write_jsonl(tmp_path / "out")
    assert (list(ap.read_jsonl(tmp_path / "out/*")), table.told, table.asked[-1]) == (list(range(9)), [4, 4, 8], 4)
    await table.rows().map(jitter, 4).write_jsonl(tmp_path / "out")
    assert (table.told[3:], len(table.asked)) == ([8], 3), "a kill may have come before the last acknowledgement"


async def test_an_idle_stream_is_acknowledged_to_its_end():
    told = []

    async def stream(after):
        for n in range(20):
            yield n, n
        await asyncio.Event().wait()

    async def acknowledge(cursor):
        told.append(cursor)

    dataset = ap.from_cursor(stream, on_commit=acknowledge).map(jitter, 4, sloppy=True).prefetch()
    job = asyncio.ensure_future(dataset.write(Memory(), commit_interval=0.01))
    await until(lambda: told[-1:] == [19])
    job.cancel()
    await asyncio.wait([job])


async def test_what_take_has_dropped_is_not_acknowledged():
    table = Table(range(20))
    await table.rows().prefetch(50).take(5).concatenate(ap.range(3)).write(Memory())
    await table.rows().take_while(lambda n: n < 5).concatenate(ap.range(3)).write(Memory())
    await table.rows().prefetch(50).zip(ap.range(5)).write(Memory())
    assert max(table.told) <= 5


async def test_a_cursor_that_no_state_can_hold_is_named():
    with pytest.raises(ap.CheckpointError, match="from_cursor.*Row"):
        await state_after(ap.from_cursor(lambda after: [(Row(1), 1)]), 1)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"fn\(after\)"):
        ap.from_cursor(lambda: 0)
    with pytest.raises(TypeError, match="on_commit"):
        ap.from_cursor(list, on_commit=3)


@pytest.mark.parametrize(
    "shape",
    [
        lambda rows: rows.take_while(lambda n: n < 10),
        lambda rows: rows.prefetch(50).take_while(lambda n: n < 10).prefetch(3),
        lambda rows: rows.zip(ap.range(99).filter(lambda n: n < 10)).map(lambda pair: pair[0]),
        lambda rows: ap.choose_from_datasets([rows], ap.from_items([0] * 10)),
        lambda rows: ap.sample_from_datasets([rows, ap.from_items([-1] * 9)], seed=0, stop_on_empty_dataset=True),
        lambda rows: rows.flat_map(lambda n: [n]).take(10),
        lambda rows: rows.batch(3, collate=list).unbatch().take(10),
    ],
)
async def test_what_was_read_past_an_early_end_is_not_acknowledged(shape):
    table, sink = Table(range(1000)), Memory()
    await shape(table.rows()).write(sink)
    assert max(sink.rows) - 3 <= table.told[-1] <= max(sink.rows)


AFTER_A_MAP = {
    "batch": lambda rows: rows.batch(5, collate=list).unbatch(),
    "filter": lambda rows: rows.filter(lambda n: True).batch(2, collate=list).unbatch(),
    "unique": lambda rows: rows.unique(),
    "shuffle": lambda rows: rows.shuffle(4, seed=0),
}


@pytest.mark.parametrize("good_calls", range(8))
@pytest.mark.parametrize("shape", AFTER_A_MAP)
async def test_a_restore_that_fails_or_starts_over_acknowledges_nothing_more(shape, good_calls):
    table, sink = Table(range(20)), Memory()

    def acknowledge(cursor):
        assert set(sink.rows) >= set(range(cursor + 1))

    async def run(fails):
        calls = itertools.count()

        async def call(n):
            if fails(n, next(calls)):
                raise Boom
            return await jitter(n)

        await AFTER_A_MAP[shape](ap.from_cursor(table.query, on_commit=acknowledge).map(call, 3)).write(sink)

    for fails in lambda n, _: n == 16, lambda n, count: n == 16 or count >= good_calls:
        with pytest.raises(Boom):
            await run(fails)
    await run(lambda *_: False)
    assert sorted(sink.rows) == list(range(20))


@pytest.mark.parametrize("sloppy", [False, True])
async def test_inner_sources_that_were_opened_ahead_wait_for_their_commits(sloppy):
    sink, told = Memory(), {}

    def queue(number):
        def acknowledge(cursor):
            assert set(sink.rows) >= set(range(10 * number, cursor + 1))
            told[number] = cursor

        rows = [(n, n) for n in range(10 * number, 10 * number + 4)]
        return ap.from_cursor(lambda after: [row for row in rows if row[0] > (after or -1)], on_commit=acknowledge)

    rows = ap.range(1, 13).interleave(queue, cycle_length=2, num_parallel_calls=ap.AUTOTUNE, sloppy=sloppy)
    dataset = rows.map(jitter, 4).prefetch(9).with_options(max_run_length=2)
    for crash_at in 4, 9, 13, None:
        sink.crash_at = crash_at
        with contextlib.suppress(Crash):
            await dataset.write(sink, commit_interval=0)
    assert (len(sink.rows), told) == (48, {number: 10 * number + 3 for number in range(1, 13)})


async def test_an_inner_source_that_has_ended_before_its_turn_is_not_acknowledged():
    sink, told = Memory(), {}

    def queue(number):
        async def rows(after):
            for row in range(10 * number, 10 * number + 3):
                await asyncio.sleep(0.05 if number == 1 else 0)
                yield row, row

        def acknowledge(cursor):
            assert cursor in sink.rows
            told[number] = cursor

        return ap.from_cursor(rows, on_commit=acknowledge)

    options = {"num_parallel_calls": 2, "block_length": 3, "buffer_output_elements": 8, "prefetch_input_elements": 2}
    await ap.range(1, 4).interleave(queue, cycle_length=2, **options).write(sink, commit_interval=0)
    assert told == {1: 12, 2: 22, 3: 32}


async def test_a_finished_job_repeats_only_its_last_acknowledgement():
    table, sink = Table(range(20)), Memory()
    for _ in range(2):
        table.told.clear()
        await table.rows().shuffle(9).write(sink)
    assert table.told == [19]


async def test_nothing_is_acknowledged_before_a_cache():
    table = Table(range(20))
    with pytest.warns(ap.PipelineWarning, match="on_commit is never called before a cache"):
        assert (await table.rows().cache().shuffle(5).write(Memory())).elements == 20
    assert table.told == []


def _strict_source(rows, sink, too_early, turns=0):
    async def query(after):
        for row in rows:
            if after is None or row > after:
                await settle(turns)
                yield row, row

    def acknowledge(cursor):
        too_early.extend(row for row in rows if row <= cursor and row not in sink.rows)

    return ap.from_cursor(query, on_commit=acknowledge)


@pytest.mark.parametrize("keeps_values", [False, True])
async def test_a_row_that_waits_long_in_a_rare_group_is_not_acknowledged(keeps_values):
    sink, too_early = Memory(), []
    rows = _strict_source(range(1, 200), sink, too_early)
    with early_stragglers(5 if keeps_values else 0):
        await (
            rows.group_by_window(lambda row: row == 3, 4)
            .unbatch()
            .with_options(max_run_length=4)
            .write(sink, commit_interval=0)
        )
    assert (sorted(sink.rows), too_early) == (list(range(1, 200)), [])


@pytest.mark.looptime
async def test_a_restore_that_starts_over_acknowledges_nothing_too_early(monkeypatch):
    """The state that is committed may then be from the earlier attempt, and have no mark of the new one's sources."""
    sink, too_early, has_started_over = Memory(), [], asyncio.Event()

    async def start_over_once(row):
        if row == 2 and not has_started_over.is_set():
            has_started_over.set()
            sessions[0].abort(Overrun())
        if row >= 2:
            await asyncio.sleep(0.05)
        return row

    sessions, run = [], Job.run
    monkeypatch.setattr(Job, "run", lambda job: sessions.append(job.session) or run(job))
    rows = _strict_source(range(1, 6), sink, too_early).prefetch(8).map(start_over_once)
    await rows.with_options(max_run_length=2).write(sink, commit_interval=0.02)
    assert has_started_over.is_set()
    assert (sink.rows, too_early) == ([1, 2, 3, 4, 5], [])


@pytest.mark.parametrize("weight", [3, 0])
async def test_a_finished_mixture_acknowledges_all_that_it_has_written_and_no_more(weight):
    told = {}

    def source(start):
        def rows(after):
            return ((row, row) for row in range(start if after is None else after + 1, start + 60))

        return ap.from_cursor(rows, on_commit=lambda cursor: told.update({start: cursor})).prefetch(100)

    await ap.sample_from_datasets([source(0), source(100)], [1, weight], seed=1).shuffle(7, seed=0).write(Memory())
    assert told == {0: 59, 100: 159} if weight else 100 not in told
