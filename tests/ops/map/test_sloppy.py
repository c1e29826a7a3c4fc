"""The state of a sloppy map, and the bound on how far it reaches back."""

import asyncio

import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import SchemaError, check_mark
from asyncpipe._ops.map import sloppy
from tests.support.helpers import read, state_after


def check(given, horizon, gaps, log):
    node = ap.range(9).map(abs, 2, sloppy=True)._node
    check_mark(node, Mark(given, (Mark(0), horizon, gaps, LogCursor.over(log))))


def test_a_mark_may_hold_overtaken_inputs_and_the_order_in_which_they_follow():
    check(given=3, horizon=5, gaps=[2, 1], log=[[0, 1], [-3]])


@pytest.mark.parametrize(
    ("horizon", "gaps", "log"),
    [(6, [2, 1], []), (5, [2, 9], []), (5, [2, 1], [[1]]), (5, [2, 1], [[0], [-1]])],
    ids=["an input is lost", "beyond the horizon", "given before the mark", "given twice"],
)
def test_a_mark_whose_numbers_contradict_each_other_is_refused(horizon, gaps, log):
    with pytest.raises(SchemaError, match="contradict"):
        check(3, horizon, gaps, log)


def test_a_mark_that_would_replay_a_vast_window_is_refused():
    with pytest.raises(SchemaError, match="wrong shape"):
        check(0, 0, [], [[1 << 40]])


async def sleep(seconds):
    return await asyncio.sleep(seconds, seconds)


@pytest.mark.looptime
@pytest.mark.parametrize("calls", [None, 1, 5])
async def test_a_state_resumes_with_any_parallelism(calls):
    delays = ap.from_items([5, 1, 8, 9, 2, 3])
    before, state = await state_after(delays.map(sleep, 5, sloppy=True), 3)
    assert before == [1, 2, 3]
    async with delays.map(sleep, calls, sloppy=True).open(state=state) as iterator:
        assert await read(iterator) == [5, 8, 9]


@pytest.mark.looptime
async def test_a_straggler_is_overtaken_only_so_far(monkeypatch):
    monkeypatch.setattr(sloppy, "_MAX_OVERTAKING", 20)
    results = await ap.from_items([1000] + [1] * 99).map(sleep, 2, sloppy=True, buffer_size=0).to_list()
    assert 20 <= results.index(1000) <= 24
