"""An element that is held for long makes neither the state nor the memory grow, and is restored exactly."""

import asyncio
import gc
import math
from collections import Counter

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe.testing import assert_resumable
from tests.ops.grouping.support import early_stragglers
from tests.support.helpers import Boom, outcomes, read, state_after

RARE = 7
LENGTH = 12_000


class Opaque(list):
    """The codec cannot store it."""


async def late(x):
    for _ in range(x * 7 % 3):
        await asyncio.sleep(0)
    return x


def fail_often(x):
    if x % 3 == 0 and x % 1000 < 999:
        raise Boom(x)
    return x


def rounds():
    return ap.range(10).map(fail_often).ignore_errors().repeat().enumerate().map(lambda pair: pair[0]).take(LENGTH)


LOGGING = {
    "sloppy map": lambda: ap.range(LENGTH).map(late, 8, sloppy=True),
    "ignore_errors": lambda: ap.range(LENGTH * 3 // 2).map(fail_often).ignore_errors(),
    "timed batch": lambda: ap.range(LENGTH).map(late).batch(50, collate=list, timeout=1e-4).unbatch(),
    "sloppy interleave": lambda: ap.range(4).interleave(
        lambda n: ap.range(n, LENGTH, 4).map(late), 4, num_parallel_calls=4, sloppy=True
    ),
    "repeat": rounds,
}


def tokens(numbers, kind):
    """The rare element is the one short sequence."""
    return numbers.map(lambda x: kind([x + 1] * (1 if x == RARE else 2)))


def heads(rows):
    return [int(row[0]) - 1 for row in rows]


def packed(row):
    return (row["values"][(row["positions"] == 0) & (row["segment_ids"] > 0)] - 1).tolist()


GROUPINGS = {
    "bucket": lambda ds: ds.bucket_by_sequence_length([2], [20, 20]).map(heads),
    "group_by_window": lambda ds: ds.group_by_window(len, 20).map(heads),
    "pack": lambda ds: ds.pack(2, num_bins=2).map(packed).batch(20, collate=lambda rows: sum(rows, [])),  # noqa: RUF017
}


def log_entries():
    return sum(type(found) is LogCursor for found in gc.get_objects())


async def check_small_and_exact(source, group, kind):
    dataset = group(tokens(source(), kind)).with_options(max_run_length=32)
    async with dataset.open() as it:
        before = await read(it, 150)
        early, early_entries = it.save(), log_entries()
        before += await read(it, 400)
        state, entries = it.save(), log_entries()
    assert len(state) < len(early) + 400
    assert entries < early_entries + 200
    async with dataset.open(state=state) as it:
        after = await read(it, 5)
        read_again = max(stage.elements for stage in it.stats())
        state = it.save()
    assert read_again < 4000
    after += await outcomes(dataset, state=state)
    assert RARE in after[-1] + after[-2]
    assert sorted(x for batch in before + after for x in batch) == sorted(await source().to_list())


@pytest.mark.parametrize("kind", [list, Opaque])
@pytest.mark.parametrize("source", LOGGING.values(), ids=LOGGING)
async def test_behind_every_stage_that_logs(source, kind):
    await check_small_and_exact(source, GROUPINGS["bucket"], kind)


@pytest.mark.parametrize(("group", "kind"), [("group_by_window", list), ("group_by_window", Opaque), ("pack", list)])
async def test_in_every_grouping_with_several_open_groups(group, kind):
    await check_small_and_exact(LOGGING["ignore_errors"], GROUPINGS[group], kind)


async def test_a_large_element_stays_out_of_the_state():
    noise = np.random.default_rng(0).bytes(100_000)
    windows = LOGGING["ignore_errors"]().map(lambda x: noise if x == RARE else b"").group_by_window(len, 20)
    _, state = await state_after(windows.with_options(max_run_length=32), 500)
    assert len(state) < 3000
    assert (await outcomes(windows, state=state))[-1] == [noise]


@pytest.mark.parametrize("seed", [0, 1, 5, 6])
@pytest.mark.parametrize(
    "group",
    [
        lambda ds: ds.group_by_window(len, 3),
        lambda ds: ds.group_by_window(lambda x: math.nan if x else 0, 3),
        lambda ds: ds.group_by_window(lambda x: x.pop() % 3 if x else 0, 3),
        lambda ds: ds.batch_by_size(9, collate=list),
        lambda ds: ds.pack(4, num_bins=3).map(lambda row: row["values"].tolist()),
        lambda ds: ds.rebatch(7),
    ],
)
async def test_every_position_resumes(group, seed):
    with early_stragglers(seed):
        lists = ap.range(40).map(fail_often).ignore_errors().map(lambda x: [x] * (x * x % 7))
        await assert_resumable(lambda: group(lists).with_options(max_run_length=2))


async def test_a_consumer_that_changes_elements_changes_no_state():
    windows = ap.range(4000).map(lambda x: [x]).group_by_window(lambda x: x[0] in (RARE, 3000), 2)
    later = windows.with_options(max_run_length=8).shuffle(40, seed=0)  # It keeps marks from before the rare group.
    _, state = await state_after(later, 1400)
    found = []
    for _ in range(150):
        async with later.open(state=state) as it:
            window = await anext(it)
            found.append([element.pop() for element in window])
            state = it.save()
    assert [RARE, 3000] in found
    assert found == [heads([[x + 1] for (x,) in window]) for window in (await outcomes(later))[1400:1550]]


class Rows:
    row = 0

    def __iter__(self):
        while self.row < 4000:
            self.row += 1
            yield self.row

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


@pytest.mark.parametrize("kind", [list, Opaque])
@pytest.mark.parametrize("source", [lambda: Rows, Rows, lambda: iter(range(4000))], ids=["class", "object", "iterator"])
async def test_a_users_iterable_resumes(source, kind):
    def make():
        numbers = ap.from_iterable(source(), replayable=source is not Rows)
        return GROUPINGS["group_by_window"](tokens(numbers, kind)).with_options(max_run_length=32)

    before, state = await state_after(make(), 150)
    assert before + await outcomes(make(), state=state) == await outcomes(make())


async def test_a_pass_that_cannot_be_saved_still_runs():
    windows = GROUPINGS["group_by_window"](tokens(ap.from_iterable(x for x in range(4000)), Opaque))
    async with windows.with_options(max_run_length=32).open() as it:
        assert sum(map(len, await read(it, 199))) == 3980
        with pytest.raises(ap.CheckpointError, match="replayable"):
            it.save()


async def test_a_restore_opens_an_input_that_logs_nothing_only_a_few_times():
    def numbers():
        opened.update([None])
        return range(40_000)

    opened = Counter()
    elements = ap.from_iterable(numbers, replayable=True).map(lambda x: Opaque([x]))
    windows = elements.group_by_window(lambda x: x[0] % 2500 == 0, 20).with_options(max_run_length=32)
    before, state = await state_after(windows, 1990)
    opened.clear()
    after = await outcomes(windows, state=state)
    assert 2 <= opened.total() <= 4
    assert before + after == await outcomes(windows)
