"""`Dataset.write`."""

import asyncio
import sqlite3

import pytest

import asyncpipe as ap
from tests.sinks.support import Crash, Memory
from tests.support.helpers import Boom, fail_on


async def test_a_sink_that_commits_the_state_with_its_rows_gets_each_once():
    async def call(n):
        await asyncio.sleep(n % 3 / 5000)
        return n

    mixed = ap.sample_from_datasets([ap.range(150), ap.range(150, 300)]).filter(lambda n: n % 4)
    dataset = mixed.map(call, 8, sloppy=True).shuffle(10).with_options(max_run_length=7)
    sink, runs = Memory(), 0
    while True:
        runs += 1
        sink.crash_at, sink.crashes_after = sink.commits + 3, runs % 2
        try:
            summary = await dataset.write(sink, commit_interval=0)
            break
        except Crash:
            continue
    assert (sorted(sink.rows), runs > 10) == ([n for n in range(300) if n % 4], True)
    commits = sink.commits
    assert await dataset.write(sink) == summary == ap.WriteSummary(225, 0, 0, 0)
    assert sink.commits == commits


async def test_plain_methods_run_on_the_callers_thread():
    class Table:
        def __init__(self):
            self.db = sqlite3.connect(":memory:")
            self.db.execute("CREATE TABLE rows (n)")

        def write(self, elements):
            self.db.executemany("INSERT INTO rows VALUES (?)", zip(elements))
            elements.clear()

        def commit(self, state):
            self.db.commit()

        def restore(self):
            return None

    table = Table()
    assert (await ap.range(500).with_options(background=True).write(table)).elements == 500
    assert table.db.execute("SELECT count(DISTINCT n) FROM rows").fetchone() == (500,)
    table.db.close()


@pytest.mark.looptime
async def test_commits_come_within_the_interval_also_while_elements_are_slow_and_never_for_nothing():
    loop, times = asyncio.get_running_loop(), []

    class Timed(Memory):
        async def write(self, elements):
            super().write(elements)

        async def commit(self, state):
            super().commit(state)
            times.append((round(loop.time() - start, 2), len(self.rows)))

    start = loop.time()
    await ap.from_items([0.5, 1, 1, 100, 0.5]).map(asyncio.sleep).write(Timed(), commit_interval=2)
    assert times == [(2, 2), (4, 3), (102.5, 4), (103, 5)]


async def test_a_failed_element_raises_after_a_commit_of_those_before_it():
    sink = Memory()
    with pytest.raises(Boom):
        await ap.range(100).map(fail_on(41), 4).write(sink)
    assert sink.rows == list(range(41))
    await ap.range(100).map(int).write(sink)
    assert sink.rows == list(range(100))


async def test_nothing_is_committed_after_a_write_that_failed():
    class Failing(Memory):
        def write(self, elements):
            super().write(elements)
            if len(self.pending) > 100:
                raise Boom

    with pytest.raises(Boom):
        await ap.range(1000).write(sink := Failing())
    assert sink.commits == 0


async def test_a_state_of_another_pipeline_is_refused():
    await ap.range(3).write(sink := Memory())
    with pytest.raises(ap.CheckpointError, match="stop was 3"):
        await ap.range(4).write(sink)
    sink.state = "text"
    with pytest.raises(TypeError, match="restore"):
        await ap.range(3).write(sink)


async def test_a_pipeline_that_cannot_be_saved_commits_none_and_warns():
    with pytest.warns(ap.PipelineWarning, match="cannot be continued"):
        await ap.from_iterable(iter(range(9))).write(sink := Memory())
    assert (sink.rows, sink.state) == (list(range(9)), None)


async def test_a_method_that_blocks_the_loop_warns_once(stopwatch):
    class Slow(Memory):
        def commit(self, state):
            stopwatch.advance(1)

    with pytest.warns(ap.PipelineWarning, match="the sink's commit held the event loop") as warned:
        await ap.range(500).write(Slow(), commit_interval=0)
    assert len(warned) == 1


async def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="str has no write.*write_jsonl"):
        await ap.range(3).write("folder")
    with pytest.raises(ValueError, match="commit_interval"):
        await ap.range(3).write(Memory(), commit_interval=-1)
