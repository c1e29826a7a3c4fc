"""`timeout=` on the grouping operators and `padded_batch`, on a virtual clock."""

import asyncio

import pytest

import asyncpipe as ap
from tests.support.helpers import outcomes, read

pytestmark = pytest.mark.looptime


def arriving(*entries):
    """Each entry is the seconds since the one before, and an element."""

    async def wait(entry):
        await asyncio.sleep(entry[0])
        return entry[1]

    return ap.from_items(entries).map(wait)


async def timeline(dataset, form=list):
    loop = asyncio.get_running_loop()
    began = loop.time()
    return [(round(loop.time() - began, 3), form(group)) async for group in dataset]


async def test_each_key_has_its_own_time():
    words = arriving((1, "a1"), (2, "b1"), (1, "a2"), (4, "b2"), (1, "b3"), (1, "b4"), (1, "c1"), (60, "a3"))
    assert await timeline(words.group_by_window(lambda word: word[0], 3, timeout=4.5)) == [
        (5.5, ["a1", "a2"]),
        (7.5, ["b1"]),
        (10, ["b2", "b3", "b4"]),
        (15.5, ["c1"]),
        (71, ["a3"]),
    ]


async def test_a_rare_key_times_out_beside_a_busy_one():
    numbers = arriving((0, 1), *[(0.125, 0)] * 20)
    assert (1.1, [1]) in await timeline(numbers.group_by_window(bool, 2, timeout=1.1))


@pytest.mark.parametrize(
    "group",
    [
        lambda ds: ds.padded_batch(3, timeout=2),
        lambda ds: ds.batch_by_size(4, collate="pad", timeout=2),
        lambda ds: ds.bucket_by_sequence_length([9], [3, 1], timeout=2),
    ],
)
async def test_a_short_batch_comes_after_the_timeout(group):
    sequences = arriving((1, [1]), (1, [2, 2]), (10, [3]))
    assert await timeline(group(sequences), lambda batch: batch.tolist()) == [(3, [[1, 0], [2, 2]]), (12, [[3]])]


async def test_a_slow_reader_of_a_backlog_gets_full_batches():
    sizes = []
    async for batch in ap.range(40).batch_by_size(5, size=lambda _: 1, timeout=0.1).with_options(max_run_length=1):
        sizes.append(len(batch))
        await asyncio.sleep(10)
    assert sizes == [5] * 8


@pytest.mark.parametrize("given", range(9))
async def test_a_shuffle_after_it_resumes_whatever_the_timing_is_then(given):
    def build(seconds):
        numbers = arriving(*[(seconds * (x % 4), x) for x in range(24)])
        return numbers.group_by_window(lambda x: x % 3, 4, timeout=5).shuffle(3, seed=0).prefetch(2)

    async with build(1).open() as it:
        before = await read(it, given)
    groups = before + await outcomes(build(0), state=it.save())
    assert sorted(x for group in groups for x in group) == list(range(24))


async def test_a_state_stays_small_where_every_group_times_out():
    async with arriving(*[(1, 0)] * 2000).group_by_window(bool, 9, timeout=0.5).open() as it:
        await read(it, 1900)
        assert len(it.save()) < 300


def test_a_bad_timeout_and_a_later_shard_are_refused():
    with pytest.raises(ValueError, match="timeout"):
        ap.range(3).batch_by_size(2, timeout=0)
    with pytest.raises(ValueError, match="timing"):
        ap.range(3).group_by_window(bool, 2, timeout=1).shard(2, 0)


async def test_a_rare_key_times_out_though_the_reader_is_slow_and_there_is_a_backlog():
    async with ap.count().group_by_window(bool, 2, timeout=1).with_options(max_run_length=1).open() as it:
        for _ in range(8):
            if await anext(it) == [0]:
                return
            await asyncio.sleep(0.3)
    pytest.fail("the group of the rare key has not come")
