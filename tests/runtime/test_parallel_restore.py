"""A restore makes its calls as a run does, and what it reads beyond the saved position changes nothing."""

import asyncio
import itertools
import random
import threading
import time
from collections import Counter

import pytest

import asyncpipe as ap
from asyncpipe._engine import pacing
from asyncpipe._engine.port import Port
from asyncpipe._sources import list_files
from asyncpipe.testing import assert_resumable

LATENCY = 0.05
CALLS = 16
BUFFER = 128


async def fetch(x):
    await asyncio.sleep(LATENCY)
    return x


async def page(x):
    return [await fetch(x)] * 3


async def book(x):
    """It is a coroutine because a plain function would run on a thread, for which the virtual clock does not wait."""
    return ap.range(4).interleave(page, 4, num_parallel_calls=4)


async def lines(x):
    for index in range(5):
        yield await fetch((x, index))


async def copy_of(elements):
    async for element in elements:
        yield element


def fails_now_and_then(x):
    if x % 7 == 0:
        raise ValueError(x)
    return x


def fetched(source=None, **settings):
    return (ap.count() if source is None else source).map(fetch, CALLS, **settings)


def doubled(dataset):
    return dataset.flat_map(lambda x: [x, x])


def of_unknown_length(count):
    return ap.range(count).filter(lambda x: True)


# A restore needs only the elements that the shuffle held.
SELECTIVE = {
    "map": fetched,
    "sloppy map": lambda: fetched(sloppy=True),
    "three maps": lambda: fetched(fetched(fetched())),
    "prefetch": lambda: fetched().prefetch(4),
    "batch": lambda: fetched().batch(3, collate=tuple),
    "repeat": lambda: fetched(of_unknown_length(700)).repeat(),
    "concatenate": lambda: fetched(of_unknown_length(700)).skip(3).concatenate(fetched()),
    "zip": lambda: fetched().zip(fetched(), fetched()),
    "endless mixture": lambda: ap.sample_from_datasets([fetched(), fetched(of_unknown_length(300)).repeat()], seed=0),
    "finite mixture": lambda: ap.sample_from_datasets([fetched(ap.range(9000))] * 2, seed=0),
    "ignore_errors": lambda: fetched().map(fails_now_and_then).ignore_errors().skip(1),
}
# It must compute all that came since the oldest of them.
THOROUGH = {
    "filter": lambda: fetched().filter(lambda x: x % 3),
    "scan": lambda: fetched().scan(0, lambda total, x: (total + x, total)),
    "unique": lambda: fetched().unique(),
    "pipe": lambda: fetched().pipe(copy_of),
    "flat_map": lambda: doubled(fetched()),
    "sloppy flat_map": lambda: doubled(fetched(sloppy=True)),
    "pack": lambda: fetched().map(lambda x: [x] * (x % 5 + 1)).pack(8).map(str),
    "group": lambda: fetched().group_by_window(lambda x: x % 9, 2).map(tuple),
    "window": lambda: fetched().window(3, 2).map(tuple),
    "timed batch": lambda: fetched().batch(2, timeout=10, collate=tuple),
    "shard": lambda: fetched(ap.range(5000)).repeat().shard(2, 1),
    "sample": lambda: ap.sample_from_datasets([fetched(), fetched(of_unknown_length(300))], seed=0),
    "choose": lambda: ap.choose_from_datasets([fetched(), fetched()], ap.range(2).repeat()),
    "cache": lambda: doubled(fetched(fetched(ap.range(5000)).cache())),
    "dropped errors": lambda: doubled(fetched(ap.count().map(fails_now_and_then).ignore_errors())),
    "interleave": lambda: ap.count().interleave(page, CALLS, num_parallel_calls=CALLS),
    "sloppy interleave": lambda: ap.count().interleave(page, CALLS, num_parallel_calls=CALLS // 2, sloppy=True),
    "generators": lambda: ap.count().interleave(lines, 2 * CALLS, num_parallel_calls=CALLS),
    "inner maps": lambda: ap.count().flat_map(lambda x: doubled(fetched(ap.range(100)))),
    "nested": lambda: fetched().interleave(book, 4, 1, 4),
}


async def read(iterator, count):
    """The next elements, and how long they took by the loop's clock."""
    clock = asyncio.get_running_loop().time
    started = clock()
    return [await anext(iterator) for _ in range(count)], clock() - started


async def timed_restore(make, count):
    """The seconds until the first element, until `count` elements, and until the first after a restore from there."""
    async with make().open() as iterator:
        _, first = await read(iterator, 1)
        _, rest = await read(iterator, count - 1)
        state = iterator.save()
        expected, _ = await read(iterator, 1)
    async with make().open(state=state) as iterator:
        found, restore = await read(iterator, 1)
    return first, first + rest, restore, found == expected


@pytest.mark.looptime
@pytest.mark.parametrize("name", SELECTIVE)
async def test_a_restore_takes_about_as_long_as_filling_the_buffer(name):
    filling, _, restore, same = await timed_restore(lambda: SELECTIVE[name]().shuffle(BUFFER, seed=0), 1000)
    assert restore <= 2 * filling
    assert same or "sloppy" in name


@pytest.mark.looptime
@pytest.mark.parametrize("name", THOROUGH)
async def test_a_restore_takes_no_longer_than_the_run_did(name):
    _, run, restore, same = await timed_restore(lambda: THOROUGH[name]().shuffle(BUFFER, seed=0), 300)
    assert restore <= 1.25 * run + LATENCY
    assert same or "sloppy" in name


@pytest.mark.looptime
async def test_the_slots_of_an_interleave_are_opened_again_side_by_side():
    filling, _, restore, same = await timed_restore(THOROUGH["interleave"], CALLS * 5 - 1)
    assert same and restore <= 2.01 * filling


@pytest.mark.looptime
@pytest.mark.parametrize("between", [doubled, lambda dataset: dataset])
async def test_the_tuner_raises_a_limit_during_a_restore(between):
    def make(calls):
        return between(ap.count().map(fetch, calls)).shuffle(4000, seed=0)

    import asyncpipe._tuner.tuner  # noqa: F401  The virtual clock would not wait for a thread to import it.

    async with make(1000).open() as iterator:
        await read(iterator, 100)
        state = iterator.save()
    async with make(ap.AUTOTUNE).open(state=state) as iterator:
        at_first = iterator.stats()[1].parallelism
        await read(iterator, 1)
        assert iterator.stats()[1].parallelism >= 4 * at_first


class Outage:
    """A function that fails for some arguments, for as long as they are in `broken`."""

    def __init__(self, broken):
        self.broken = set(broken)

    def __call__(self, x):
        if x in self.broken:
            raise OSError(x)
        return x


async def outcomes(iterator, count=None):
    found = []
    while len(found) != count:
        try:
            found.append(await anext(iterator))
        except OSError as error:
            found.append(f"error {error}")
        except StopAsyncIteration:
            break
    return found


async def as_list(x):
    return [await fetch(x)]


# Each has a stage that a replay treats otherwise than a run does, before one that reads ahead.
FRAGILE = {
    "filter": lambda fn: fetched(ap.range(1, 90).filter(fn)),
    "filter, sloppy map": lambda fn: fetched(ap.range(1, 90).filter(fn), sloppy=True),
    "filter, prefetch, map": lambda fn: fetched(ap.range(1, 90).filter(fn).prefetch(3).map(int)),
    "filter, pipe": lambda fn: fetched(ap.range(1, 90).filter(fn).pipe(copy_of)),
    "ignore_errors": lambda fn: fetched(ap.range(1, 90).map(fn).ignore_errors().shuffle(5, seed=1)),
    "outer elements": lambda fn: ap.range(1, 90).map(fn).interleave(as_list, 8, num_parallel_calls=8),
    "inner datasets": lambda fn: ap.range(9).interleave(
        lambda x: ap.range(10 * x + 1, 10 * x + 11).filter(fn).map(fetch), 3, num_parallel_calls=3
    ),
}


@pytest.mark.looptime
@pytest.mark.parametrize("name", FRAGILE)
@pytest.mark.parametrize("seed", range(6))
async def test_a_failure_beyond_the_saved_position_is_treated_as_in_a_run(name, seed):
    """The failures that had not reached the buffer go away, and others appear that the state knows nothing of."""
    rnd = random.Random(seed)
    outage = Outage(rnd.sample(range(1, 90), 12))
    seen = set()

    def note(x):
        seen.add(x)
        return [x]

    def make():
        return FRAGILE[name](outage).flat_map(note).shuffle(6, seed=0).with_options(max_run_length=64)

    async with make().open() as iterator:
        before = await outcomes(iterator, rnd.randrange(10, 50))
        before += await outcomes(iterator, 1) if rnd.random() < 0.5 else []
        await asyncio.sleep(1)
        state = iterator.save()
    outage.broken = {x for x in rnd.sample(range(1, 90), 12) if x > max(seen) + 10}

    async def rest(speculates):
        async with make().open(state=state) as iterator:
            if not speculates:
                iterator._consumer.session.attempts.left = 0
            return await outcomes(iterator)

    found, expected = await rest(speculates=True), await rest(speculates=False)
    assert Counter(found) == Counter(expected) if "sloppy" in name else found == expected
    assert {x for x in found if isinstance(x, str)} <= {f"error {x}" for x in outage.broken}


@pytest.mark.looptime
async def test_errors_near_the_saved_position_cost_one_more_attempt():
    outage = Outage(range(5, 10_000, 10))

    def make():
        return doubled(fetched(ap.count(1).filter(outage).ignore_errors())).shuffle(BUFFER, seed=0)

    _, run, restore, same = await timed_restore(make, 300)
    assert same and restore <= 2.5 * run


@pytest.mark.looptime
async def test_new_weights_take_over_at_the_saved_position():
    def make(weights):
        mixed = ap.sample_from_datasets([ap.from_items("a").repeat(), ap.from_items("b").repeat()], weights, seed=0)
        return doubled(fetched(mixed)).shuffle(10, seed=0)

    async with make([1, 0]).open() as iterator:
        await read(iterator, 50)
        state = iterator.save()
    async with make([0, 1]).open(state=state) as iterator:
        found, _ = await read(iterator, 300)
    assert found.count("a") <= 10


def test_a_round_whose_listing_failed_stays_empty(tmp_path, monkeypatch):
    for name in "abcd":
        (tmp_path / name).touch()
    listings = itertools.count()
    list_existing = list_files.list_existing

    def fails_once(*arguments):
        if next(listings) == 1:
            raise OSError("an outage")
        return list_existing(*arguments)

    monkeypatch.setattr(list_files, "list_existing", fails_once)
    paths = ap.list_files(str(tmp_path / "*")).repeat(8).ignore_errors(on_error=lambda error, element: None)
    dataset = paths.shuffle(12, seed=0)
    with dataset.open() as iterator:
        next(iterator)
        state = iterator.save()
        rest = list(iterator)
    assert list(dataset.open(state=state)) == rest


async def test_a_mixture_with_an_empty_endless_dataset_is_restored():
    parts = [ap.count().map(str), of_unknown_length(0).repeat(), ap.range(40), of_unknown_length(7).repeat()]
    await assert_resumable(lambda: ap.sample_from_datasets(parts, seed=0).take(150).shuffle(20, seed=0))


async def test_a_large_buffer_is_refilled_with_one_call_for_each_element():
    calls = []

    async def note(x):
        calls.append(x)
        return x

    def make(fn, **settings):
        return ap.count().map(fn, **settings).skip(1).shuffle(20_000, seed=0).batch(10_000, collate=list)

    async with make(int).open() as iterator:
        await read(iterator, 30)
        state = iterator.save()
    async with make(note, num_parallel_calls=256).open(state=state) as iterator:
        await read(iterator, 1)
    assert len(calls) < 20_000 + 10_000 + 2 * pacing.MAX_RUN_LENGTH  # The buffer, the batch and what is read ahead.


@pytest.mark.parametrize("count", [100_000, 250_000])  # Before the drain, and in it.
@pytest.mark.parametrize("sloppy", [False, True])
async def test_a_large_buffer_is_refilled_a_little_at_a_time(count, sloppy, monkeypatch):
    source = ap.range(300_000).map(int, 1000, executor="inline", sloppy=True) if sloppy else ap.range(300_000)
    dataset = source.shuffle(100_000, seed=0).batch(10_000, collate=list)
    async with dataset.open() as iterator:
        before, _ = await read(iterator, count // 10_000)
        state = iterator.save()
    lengths = []
    gather = Port.gather
    monkeypatch.setattr(
        Port, "gather", lambda port, positions: lengths.append(len(positions)) or gather(port, positions)
    )
    async with dataset.open(state=state) as iterator:
        after = [batch async for batch in iterator]
    assert sorted(x for batch in before + after for x in batch) == list(range(300_000))
    assert max(lengths) <= pacing.MAX_RUN_LENGTH


@pytest.mark.looptime
@pytest.mark.parametrize("seed", range(12))
async def test_a_state_holds_the_decisions_made_after_a_restore_has_started_over(seed):
    """An input that was opened ahead of the replay may fail after it, when elements have already been delivered."""
    rnd = random.Random(seed)

    async def opened(x):
        await asyncio.sleep(rnd.choice([0, 0, 1, 3]) * LATENCY)
        return [fails_now_and_then(x)] * (x % 5)

    dataset = ap.range(1, 60).interleave(opened, 4, 2, num_parallel_calls=4, sloppy=True).ignore_errors()
    found, state = [], None
    while True:
        count, before = rnd.choice([1, 2, 2, 3]), len(found)
        async with dataset.open(state=state) as iterator:
            for _ in range(count):
                found += [await anext(iterator, None)]
                await asyncio.sleep(rnd.choice([0, 4]) * LATENCY)
            state = iterator.save()
        if None in found[before:]:
            break
    assert Counter(filter(None, found)) == +Counter({x: x % 5 for x in range(1, 60) if x % 7})


@pytest.mark.parametrize("beyond", [1, 2, 5])
async def test_a_failure_that_a_worker_meets_beyond_the_saved_position_comes_in_its_place(beyond):
    """The second input stalls in the restore, so that the first one is read ahead until its filter fails."""
    outage = Outage([])
    has_failed = threading.Event()
    failed_in_the_stall = []

    def keep(x):
        if x in outage.broken:
            has_failed.set()
        return outage(x)

    def numbers(start):
        if start > 100 and outage.broken:
            failed_in_the_stall.append(has_failed.wait(10))
            time.sleep(0.1)
        yield from range(start, start + 20)

    def opened(start):
        return ap.from_iterable(lambda: numbers(start), replayable=True).filter(keep)

    inputs = ap.from_items([1, 101]).interleave(opened, 2, 1, 2, buffer_output_elements=16, executor="thread")
    dataset = inputs.shuffle(6, seed=0)
    async with dataset.open() as iterator:
        before = await outcomes(iterator, 4)
        state = iterator.save()
    broken = 5 + beyond  # The shuffle has read five of each input at most.
    outage.broken = {broken}
    async with dataset.open(state=state) as iterator:
        after = await outcomes(iterator)
    assert set(failed_in_the_stall) == {True}  # A restore that starts over stalls again.
    expected = [f"error {x}" if x == broken else x for x in [*range(1, 21), *range(101, 121)]]
    assert Counter(before + after) == Counter(expected)
