"""What holds of a cache in memory and on disk alike, and of the one in memory."""

import asyncio
import collections
import dataclasses
import gc
import random
import threading
import weakref

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.envelope import seal, unseal
from asyncpipe.testing import assert_resumable
from tests.ops.cache.support import UNPREDICTABLE, counted, jitter
from tests.support.helpers import ERROR, Boom, outcomes, read, state_after

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    items: list


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


@pytest.mark.parametrize("count", [0, 1, 5000])
async def test_later_passes_run_nothing_upstream(path, count):
    calls = []
    dataset = counted(ap.range(count), calls).cache(path)
    assert dataset.cardinality() == count
    for _ in range(3):
        assert await dataset.to_list() == list(range(count))
    assert await asyncio.to_thread(list, dataset) == calls == list(range(count))


def test_building_touches_nothing(tmp_path):
    with ap.range(3).cache(tmp_path / "cache").open() as iterator:
        iterator.save()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bad", [3, "s3://bucket/cache"])
def test_a_bad_path_is_refused_when_built(bad):
    with pytest.raises((TypeError, ValueError), match="path"):
        ap.range(3).cache(bad)


async def test_a_one_shot_iterator_is_read_again_and_again(path):
    dataset = ap.from_iterable(x for x in [1, None, 3]).cache(path)
    assert [await dataset.to_list(), await dataset.repeat(2).to_list()] == [[1, None, 3], [1, None, 3] * 2]


@pytest.mark.parametrize("size", [3, 50_000])
async def test_editing_an_element_never_changes_what_is_stored(path, size):
    def make():
        return [{"list": [n], "array": np.full(size, n), "pair": Pair([n], Box([n]))} for n in range(40)]

    dataset = ap.from_items(make()).cache(path)
    for _ in range(3):
        expected = iter(make())
        async for element in dataset:
            right = next(expected)
            assert np.array_equal(element["array"], right["array"])
            assert (element["list"], element["pair"]) == (right["list"], right["pair"])
            element["array"] += 1
            for part in element["list"], element["pair"].left, element["pair"].right.items:
                part.append("edited")
            element.clear()
        assert next(expected, None) is None


async def test_an_upstream_may_reuse_its_buffer(path):
    def reusing():
        buffer = np.empty(200_000, np.uint8)
        for n in range(50):
            buffer[:] = n
            yield buffer

    dataset = ap.from_iterable(reusing).cache(path).map(lambda a: (a.min(), a.max())).with_options(max_run_length=1)
    assert await dataset.to_list() == await dataset.to_list() == [(n, n) for n in range(50)]


async def test_peeking_is_silent_and_never_poses_as_complete(path):
    calls = []
    dataset = counted(ap.range(100), calls).cache(path)
    assert await dataset.take(1).to_list() == [0]
    async for _ in dataset:
        break
    assert await dataset.to_list() == list(range(100))
    calls.clear()
    assert (await dataset.to_list(), calls) == (list(range(100)), [])


async def test_taking_or_skipping_everything_completes_it(path):
    calls = []
    dataset = counted(ap.range(10), calls).cache(path)
    assert await dataset.skip(7).take(3).to_list() == [7, 8, 9]
    assert await dataset.shard(3, 1).to_list() == [1, 4, 7]
    assert await dataset.skip(20).to_list() == []
    assert calls == list(range(10))


async def test_iterators_side_by_side(path):
    calls = []
    dataset = counted(ap.range(300), calls).map(jitter).cache(path).with_options(max_run_length=7)
    async with dataset.open() as one, dataset.open() as two, dataset.open() as late:
        found = [await read(one, 100), await read(two, 200), await read(late, 1)]
        rests = [*await asyncio.gather(read(one), read(two)), await read(late)]
    assert [head + rest for head, rest in zip(found, rests, strict=True)] == [list(range(300))] * 3
    assert await dataset.zip(dataset).to_list() == [(n, n) for n in range(300)]
    calls.clear()
    assert (await dataset.to_list(), calls) == (list(range(300)), [])


def test_iterators_on_several_threads(path):
    dataset = ap.range(3000).shuffle(50).cache(path)
    found = []
    threads = [threading.Thread(target=lambda: found.append(sorted(dataset))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [list(range(3000))] * 4
    assert list(dataset) == list(dataset)


async def test_a_pass_with_a_failed_element_is_not_published(path):
    calls, outages = [], [5]

    def flaky(x):
        calls.append(x)
        if x in outages:
            raise Boom(outages.pop())
        return x

    dataset = ap.range(9).map(flaky).cache(path)
    assert await outcomes(dataset) == [0, 1, 2, 3, 4, ERROR, 6, 7, 8]
    calls.clear()
    assert await outcomes(dataset) == await outcomes(dataset) == list(range(9))
    assert calls == list(range(5 if path else 0, 9))


async def test_a_job_that_resumes_before_an_error_completes_it(path):
    calls, outages = [], [5]

    def flaky(x):
        calls.append(x)
        if x in outages:
            raise Boom(outages.pop())
        return x

    dataset = ap.range(9).map(flaky).cache(path)
    head, state = await state_after(dataset, 6)
    assert (head[-1], await outcomes(dataset, state=state)) == (ERROR, [5, 6, 7, 8])
    calls.clear()
    assert (await dataset.to_list(), calls) == (list(range(9)), [])


async def test_errors_ignored_before_it_do_not_keep_it_from_completing(path):
    calls = []
    dataset = counted(ap.range(4), calls).map(lambda x: 6 // x).ignore_errors().cache(path)
    assert await dataset.to_list() == await dataset.to_list() == [6, 3, 2]
    assert calls == [0, 1, 2, 3]


@pytest.mark.parametrize("upstream", UNPREDICTABLE)
async def test_the_first_order_is_kept(path, upstream):
    dataset = UNPREDICTABLE[upstream](ap.range(60)).cache(path)
    first = await dataset.repeat(2).to_list()
    assert sorted(first[:60]) == list(range(60))
    assert first[:60] == first[60:] == await outcomes(dataset, epoch=3)


async def test_inside_interleave(path):
    calls = []

    def inner(n):
        return counted(ap.range(10 * n, 10 * n + 3), calls).cache(path)

    inners = [inner(n) for n in range(4)]
    dataset = ap.range(4).interleave(inner if path else inners.__getitem__, 4, num_parallel_calls=2)
    expected = [10 * n + k for k in range(3) for n in range(4)]
    assert await dataset.repeat(2).to_list() == expected * 2
    assert sorted(calls) == sorted(expected)


@pytest.mark.parametrize(
    "around",
    [
        lambda cached: cached,
        lambda cached: cached.repeat(3).shuffle(5, seed=0).batch(2).prefetch(2),
        lambda cached: cached.concatenate(ap.range(2)).repeat(2),
        lambda cached: ap.range(3).interleave(lambda _: cached, 1),
    ],
)
async def test_it_resumes_at_every_position(path, around):
    await assert_resumable(lambda: around(ap.range(7).shuffle(3, seed=0).cache(path)))


async def test_the_loop_stays_alive(path):
    gaps, seen = [], 0

    async def tick():
        nonlocal seen
        while True:
            gaps.append(seen)
            seen = 0
            await asyncio.sleep(0)

    rows = {name: np.zeros((2500, 2)) for name in "abcdefgh"}
    dataset = ap.from_slices(rows).cache(path)
    ticker = asyncio.create_task(tick())
    for _ in range(2):
        async for _ in dataset:
            seen += 1
    ticker.cancel()
    assert max(gaps) < 1000


async def test_an_abandoned_pass_in_memory_is_discarded():
    class Element:
        alive = weakref.WeakSet()  # noqa: RUF012

        def __new__(cls, *_):
            cls.alive.add(element := super().__new__(cls))
            return element

    # With longer runs, reading ahead could reach the end, and the cache would be complete.
    dataset = ap.range(100).map(Element).cache().with_options(max_run_length=8)
    await state_after(dataset, 50)
    gc.collect()
    assert not Element.alive
    assert len(await dataset.to_list()) == 100
    gc.collect()
    assert len(Element.alive) == 100


async def test_what_cannot_be_copied_fails_in_its_place():
    dataset = ap.from_items([1, threading.Lock(), 3]).cache()
    assert await outcomes(dataset, catch=TypeError) == [1, ERROR, 3]
    with pytest.raises(ap.PipelineError, match="lock.*cannot be copied"):
        await dataset.to_list()


@pytest.mark.parametrize("upstream", UNPREDICTABLE)
async def test_a_state_carries_the_contents_at_every_position(upstream):
    calls = []

    def make():
        return counted(UNPREDICTABLE[upstream](ap.range(20)), calls).cache().with_options(max_run_length=1)

    whole, states = [], []
    async with make().open(epoch=0) as iterator:
        states.append((0, iterator.save(caches=True)))
        while step := await read(iterator, 1):
            whole += step
            states.append((len(whole), iterator.save(caches=True)))
        states.append((20, iterator.save(caches=True)))
    states.append((20, iterator.save(caches=True)))
    for position, state in states:
        calls.clear()
        dataset = make()
        rest = await outcomes(dataset, state=state)
        assert sorted(rest) == sorted(whole[position:])
        assert "sloppy" in upstream or rest == whole[position:]
        assert await outcomes(dataset, epoch=1) == whole[:position] + rest
        assert calls == rest


async def test_without_its_contents_it_is_filled_again_as_it_was():
    calls = []

    def make():
        return counted(ap.range(500).shuffle(), calls).cache().repeat(3)

    async with make().open() as iterator:
        whole = await read(iterator, 700)
        state = iterator.save()
        whole += await read(iterator)
    calls.clear()
    assert await outcomes(make(), state=state) == whole[700:]
    assert (len(state) < 500, calls) == (True, whole[:500])


@pytest.mark.parametrize("position", [300, 700, None])
async def test_a_restored_iterator_saves_the_contents_only_if_asked(position):
    calls = []

    def make():
        return counted(ap.range(500), calls).map(lambda x: random.Random(x).randbytes(20)).cache()

    async with make().repeat(2).open() as iterator:
        await read(iterator, position)
        state = iterator.save(caches=True)
    async with make().repeat(2).open(state=state) as iterator:
        assert len(iterator.save()) < 500
        state = iterator.save(caches=True)
    calls.clear()
    dataset = make()
    assert len(await outcomes(dataset.repeat(2), state=state)) == 1000 - (position or 1000)
    assert len(await dataset.to_list()) == 500
    assert not calls or min(calls) >= 300 == position


async def test_restored_contents_hold_for_later_rounds_whatever_the_dataset_has_stored():
    def make():
        return ap.range(30).shuffle().cache().repeat(3)

    async with make().open() as iterator:
        whole = await read(iterator, 40)
        state = iterator.save(caches=True)
        whole += await read(iterator)
    other = make()
    own = await other.to_list()
    assert await outcomes(other, state=state) == whole[40:]
    assert await other.to_list() == own


async def test_complete_contents_stand_in_for_a_source_that_cannot_be_saved():
    def make(source):
        return ap.from_iterable(iter(source)).cache().repeat(3)

    async with make(range(5)).open() as iterator:
        await read(iterator, 7)
        with pytest.raises(ap.CheckpointError, match="from_iterable"):
            iterator.save()
        state = iterator.save(caches=True)
    async with make([]).open(state=state) as iterator:
        with pytest.raises(ap.CheckpointError, match="from_iterable"):
            iterator.save()
        assert await read(iterator) == [2, 3, 4, 0, 1, 2, 3, 4]


async def test_contents_that_a_state_cannot_carry_are_named():
    dataset = ap.from_items([{"set": collections.deque([1])}]).cache()
    async with dataset.open() as iterator:
        await read(iterator)
        with pytest.raises(ap.CheckpointError, match="cache.*deque.*'set'.*allow_pickle"):
            iterator.save(caches=True)


async def test_a_state_whose_cache_has_no_entry_is_damaged(path):
    dataset = ap.range(5).cache(path)
    _, state = await state_after(dataset, 2)
    *header, (tag, base, (log_tag, _), skip) = unseal(state)
    with pytest.raises(ap.CheckpointError, match="damaged.*cache"):
        await outcomes(dataset, state=seal([*header, [tag, base, [log_tag], skip]]))


async def test_a_state_over_changed_files_is_refused(path, tmp_path):
    (file := tmp_path / "lines.txt").write_text("a\nb\nc\n")
    dataset = ap.read_text(file).cache(path)
    await dataset.to_list()
    _, state = await state_after(dataset, 1)
    file.write_text("x\ny\nz\nzz\n")
    if path:
        with pytest.warns(ap.PipelineWarning):
            await dataset.to_list()
    with pytest.raises(ap.CheckpointError, match="read_text"):
        await outcomes(ap.read_text(file).cache(path), state=state)
