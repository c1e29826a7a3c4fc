"""`drain()`: all that was taken is delivered, and a state goes on from there."""

import asyncio
import contextlib
import itertools
import math
import signal
import threading

import pytest

import asyncpipe as ap
from tests.support.helpers import ERROR, fail_on, read, settle

COUNT = 300


class Counted:
    """A source of numbers that says how many it has given. It can be saved unless it is read through `live`."""

    def __init__(self):
        self.taken = 0

    def __iter__(self):
        while self.taken < COUNT:
            self.taken += 1
            yield self.taken - 1

    def state_dict(self):
        return self.taken

    def load_state_dict(self, state):
        self.taken = state

    def live(self):
        yield from self


class Holding:
    def __init__(self):
        self.held = []

    def process(self, x):
        self.held.append(x)
        return self.flush() if len(self.held) == 7 else None

    def flush(self):
        held, self.held = self.held, []
        return held

    def state_dict(self):
        return self.held

    def load_state_dict(self, state):
        self.held = state


async def slowly(x):
    await asyncio.sleep(0.001)
    return x


async def in_threes(elements):
    held = []
    async for element in elements:
        held.append(element)
        while len(held) > 2:
            yield held.pop(0)
    for element in held:
        yield element


async def once(x):
    await asyncio.sleep(0.001)
    yield x


def values(rows):
    return rows.flat_map(lambda row: (row["values"][row["segment_ids"] > 0]).tolist())


# Each gives every element once.
FLUSHING = {
    "map": lambda ds: ds.map(slowly, 8).prefetch(5),
    "sloppy map": lambda ds: ds.map(slowly, 8, sloppy=True),
    "thread map": lambda ds: ds.map(int, 2),
    "map_batches": lambda ds: ds.map_batches(list, 7, 2),
    "batch": lambda ds: ds.map(slowly, 3).batch(7).unbatch(),
    "batch that drops": lambda ds: ds.map(slowly, 3).batch(10, drop_remainder=True).prefetch(2).unbatch(),
    "timed batch that drops": lambda ds: ds.map(slowly, 3).batch(10, timeout=60, drop_remainder=True).unbatch(),
    "shuffle": lambda ds: ds.shuffle(20, seed=0),
    "shuffle and batches": lambda ds: ds.shuffle(20, seed=0).batch(3).batch(1, collate=list).unbatch().unbatch(),
    "rebatch": lambda ds: ds.batch(4).rebatch(3).unbatch(),
    "groups": lambda ds: ds.group_by_window(lambda x: x % 5, 4).unbatch(),
    "timed groups": lambda ds: ds.map(slowly, 3).batch_by_size(6, size=lambda _: 1, timeout=60).unbatch(),
    "pack": lambda ds: values(ds.map(lambda x: [x]).pack(7, num_bins=2)),
    "concatenating pack": lambda ds: values(ds.map(lambda x: [x]).map(slowly, 3).pack(7, method="concatenate")),
    "transform": lambda ds: ds.transform(Holding),
    "unique after a shuffle": lambda ds: ds.shuffle(9, seed=0).unique(),
    "interleave of lists": lambda ds: ds.batch(4, collate=list).interleave(list, 3),
    "interleave of generators": lambda ds: ds.interleave(once, 4, num_parallel_calls=2),
    "sloppy interleave": lambda ds: ds.interleave(once, 4, sloppy=True),
    "inner source": lambda ds: ap.range(2).interleave(lambda i: ap.range(0) if i else ds, 2, num_parallel_calls=2),
    "merge": lambda ds: ap.merge(ds.batch(7).unbatch(), ap.range(0)),
    "using": lambda ds: ap.using(threading.Lock, lambda _: ds.map(slowly, 3).batch(7)).unbatch(),
    "concatenate": lambda ds: ap.range(0).concatenate(ds.batch(7)).unbatch(),
}
# These leave elements in the state, if there can be one.
KEEPING = {
    "window": lambda ds: ds.map(slowly, 3).window(10, drop_remainder=True).unbatch(),
    "pipe": lambda ds: ds.pipe(in_threes),
    "shard": lambda ds: ds.shuffle(20, seed=0).shard(1, 0),
    "skip": lambda ds: ds.shuffle(20, seed=0).skip(0).batch(7).skip(0).unbatch(),
    "take": lambda ds: ds.shuffle(20, seed=0).take(COUNT - 5),
    "take_while": lambda ds: ds.shuffle(20, seed=0).take_while(lambda x: x != COUNT - 1),
    "live choices": lambda ds: ap.choose_from_datasets([ap.count()], ds.map(lambda _: 0).prefetch(9)),
    "zip": lambda ds: ds.batch(7).zip(ap.count()).flat_map(lambda pair: pair[0].tolist()),
    "cache": lambda ds: ds.shuffle(20, seed=0).cache(),
    "assert_cardinality": lambda ds: ds.shuffle(20, seed=0).assert_cardinality(COUNT),
    "mixture": lambda ds: ap.choose_from_datasets([ds.prefetch(9)], ap.from_items([0]).repeat()),
    "inner datasets": lambda ds: ds.flat_map(lambda x: ap.range(x, x + 1).map(slowly)),
}


async def drained(dataset, after, states=None, **how):
    async with dataset.open(**how) as it:
        found = await read(it, after)
        it.drain()
        async for element in it:
            found.append(element)
            if states is not None:
                states.append((len(found), it.save()))
        return found, it


@pytest.mark.looptime
@pytest.mark.parametrize("name", FLUSHING)
async def test_all_that_was_taken_is_delivered_and_every_state_goes_on(name):
    def build(source):
        return FLUSHING[name](ap.from_iterable(source)).with_options(max_run_length=4, autotune=None)

    source, states = Counted(), []
    found, it = await drained(build(source), 11, states)
    assert sorted(found) == list(range(source.taken)) and source.taken < COUNT
    for given, state in [*states[:: len(states) // 6 + 1], (len(found), it.save())]:
        # A second drain, whose state must hold the first one's places too.
        more, it = await drained(build(Counted()), 30, state=state)
        rest = [x async for x in build(Counted()).open(state=it.save())]
        whole = sorted(found[:given] + more + rest)
        assert whole == list(range(len(whole)))
        assert COUNT - len(whole) < (10 if "drops" in name else 1)  # The true remainder is still dropped.


@pytest.mark.looptime
@pytest.mark.parametrize("name", FLUSHING | KEEPING)
async def test_nothing_that_was_taken_from_a_live_source_is_lost(name):
    source = Counted()
    dataset = (FLUSHING | KEEPING)[name](ap.from_iterable(source.live)).with_options(max_run_length=4, autotune=None)
    found, it = await drained(dataset, 11)
    assert sorted(found) == list(range(source.taken)) and source.taken < COUNT
    with pytest.raises(ap.CheckpointError):
        it.save()


@pytest.mark.looptime
@pytest.mark.parametrize("name", KEEPING)
async def test_a_stage_that_depends_on_its_input_gets_what_it_would_have_got(name):
    def build():
        return KEEPING[name](ap.from_iterable(Counted())).with_options(max_run_length=4)

    found, it = await drained(build(), 11)
    assert len(found) < COUNT
    assert found + [x async for x in build().open(state=it.save())] == await build().to_list()


async def test_counts_and_states_carry_on_across_a_drain():
    def build():
        sums = ap.range(50).map(slowly, 4).scan(0, lambda total, x: (total + x, total + x))
        return sums.batch(8, collate=list).enumerate()

    found, it = await drained(build(), 1)
    found += [x async for x in build().open(state=it.save())]
    assert [number for number, _ in found] == list(range(len(found)))
    assert [total for _, batch in found for total in batch] == list(itertools.accumulate(range(50)))


@pytest.mark.parametrize(
    "endless",
    [
        lambda: ap.count().map(str).filter(bool),
        lambda: ap.range(3).repeat(),
        lambda: ap.range(3).cache().repeat(),
        lambda: ap.range(50).shuffle(seed=0).shard(2, 0).repeat(),
        lambda: ap.range(4).interleave(lambda _: ap.count(), 2, num_parallel_calls=2),
        lambda: ap.from_iterable(range(4)).flat_map(lambda _: ap.count()),
        lambda: ap.from_partitions(lambda _: ap.count(), 2, executor="thread"),
        lambda: ap.from_iterable(range(4)).interleave(lambda _: ap.count(), 1, executor="thread"),
        lambda: ap.sample_from_datasets([ap.count(), ap.from_iterable(itertools.count)]),
    ],
)
async def test_an_endless_pass_ends(endless):
    async with endless().open() as it, asyncio.timeout(20):
        assert len(await read(it, 2000)) == 2000
        it.drain()
        assert len(await read(it, 200_000)) < 200_000


async def test_a_drain_before_the_first_read_takes_nothing():
    source = Counted()
    found, it = await drained(ap.from_iterable(source).batch(2), 0)
    assert (found, source.taken) == ([], 0)
    assert len([x async for x in ap.from_iterable(source).batch(2).open(state=it.save())]) == COUNT // 2


async def test_a_drained_pass_does_not_complete_a_cache():
    dataset = ap.from_iterable(lambda: range(COUNT)).cache().with_options(max_run_length=2)
    found, _ = await drained(dataset, 3)
    assert len(found) < COUNT and await dataset.to_list() == list(range(COUNT))


async def test_a_short_map_starts_no_more_calls():
    dataset = ap.range(12).map(slowly, 2).map(fail_on(2))
    async with dataset.open() as it:
        found = await read(it, 1)
        it.drain()
        found += await read(it)
    assert len(found) < 12
    async with dataset.open(state=it.save()) as it:
        assert found + await read(it) == [0, 1, ERROR, *range(3, 12)]


@pytest.mark.looptime
@pytest.mark.parametrize(("pause", "expected", "seconds"), [(0.2, [[0, 1]], 0.2), (3600, [[0]], 0.5)])
async def test_a_step_that_is_under_way_gets_a_moment(pause, expected, seconds):
    closed = []

    async def source():
        try:
            yield 0
            await asyncio.sleep(pause)
            yield 1
            yield 2
        finally:
            closed.append(True)

    loop = asyncio.get_running_loop()
    async with ap.from_iterable(source).batch(5, collate=list).open() as it:
        reading = asyncio.ensure_future(read(it))
        await settle()
        began = loop.time()
        it.drain()
        assert (await reading, loop.time() - began, closed) == (expected, pytest.approx(seconds), [True])


async def test_a_blocked_thread_is_given_up_with_a_warning():
    release = threading.Event()

    def source():
        yield 0
        release.wait(20)

    dataset = ap.from_iterable(source, executor="thread").prefetch(2).with_options(close_timeout=0.05)
    with pytest.warns(ap.PipelineWarning, match="gave up waiting"):
        found, _ = await drained(dataset, 1)
    release.set()
    assert found == [0]


async def test_a_zip_of_live_sources_warns_of_an_element_without_a_partner():
    left, right = asyncio.Queue(), asyncio.Queue()
    left.put_nowait(0)
    with pytest.warns(ap.PipelineWarning, match="no partner"):
        async with ap.from_queue(left).zip(ap.from_queue(right)).open() as it:
            reading = asyncio.ensure_future(read(it))
            await settle()
            it.drain()
            assert await reading == []


def test_a_signal_handler_drains_a_plain_loop():
    source, found = Counted(), []
    with ap.from_iterable(source).map(slowly, 4).batch(7, collate=list).open() as it:
        before = signal.signal(signal.SIGINT, lambda *_: it.drain())
        try:
            for batch in it:
                found += batch
                signal.raise_signal(signal.SIGINT)
        finally:
            signal.signal(signal.SIGINT, before)
    assert found == list(range(source.taken)) and source.taken < COUNT


async def test_a_state_with_a_short_batch_is_not_resharded():
    def build(ranks, rank):
        return ap.range(1000).shard(ranks, rank).map(slowly, 3).batch(50)

    states = [(await drained(build(2, rank), 1))[1].save() for rank in range(2)]
    for state in states[0], ap.merge_states(states):
        with pytest.raises(ap.CheckpointError, match="drain"):
            build(4, 0).open(state=state)
    assert [x async for x in build(2, 1).open(state=ap.merge_states(states))][-1][-1] == 999


async def idle():
    yield await asyncio.Event().wait()


async def drained_when_idle(dataset):
    async with dataset.open() as it, asyncio.timeout(60):
        reading = asyncio.ensure_future(read(it))
        await asyncio.sleep(0.01)
        it.drain()
        return await reading


def queued(*elements):
    source = asyncio.Queue()
    for element in elements:
        source.put_nowait(element)
    return ap.from_queue(source)


@pytest.mark.parametrize(
    ("count", "shift", "expected"), [(4, 2, [[0, 1, 2], [2, 3]]), (2, 1, [[0, 1]]), (4, 1, [[0, 1, 2], [1, 2, 3]])]
)
async def test_a_short_window_takes_the_live_elements_that_have_been_in_none(count, shift, expected):
    assert await drained_when_idle(queued(*range(count)).window(3, shift, drop_remainder=True)) == expected


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: ap.from_cursor(lambda _: idle()).zip(queued()), []),
        (lambda: ap.using(asyncio.Event().wait, ap.range), []),
        (lambda: queued(1).flat_map(lambda _: ap.from_iterable(idle).assert_cardinality(math.inf)), []),
        (lambda: ap.from_partitions(lambda i: queued(*range(i + 1)), 2), [0, 0, 1]),
    ],
)
async def test_a_drain_ends_a_pass_that_is_waiting(build, expected):
    assert await drained_when_idle(build()) == expected


@pytest.mark.looptime
async def test_a_drain_cuts_a_stuck_clean_up_short():
    async def source():
        try:
            yield await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(3600)

    with pytest.warns(ap.PipelineWarning, match="close_timeout"):
        assert await drained_when_idle(ap.from_iterable(source)) == []


async def test_an_error_in_leaving_a_resource_costs_a_drain_nothing():
    @contextlib.contextmanager
    def resource():
        yield
        raise OSError("cannot close")

    with pytest.warns(ap.PipelineWarning, match="cannot close"):
        assert await drained_when_idle(ap.using(resource, lambda _: queued(1, 2)).batch(9, collate=list)) == [[1, 2]]


INNER_SHAPES = [
    lambda live: live.prefetch(50),
    lambda live: live.map(abs, 4),
    lambda live: live.shuffle(20, seed=0),
    lambda live: ap.range(1).flat_map(lambda _: live).prefetch(50),
]


@pytest.mark.parametrize("shape", INNER_SHAPES)
async def test_what_a_worker_has_taken_from_a_live_source_is_delivered(shape):
    source = Counted()
    inner = shape(ap.from_iterable(source.live))
    dataset = ap.range(1).interleave(lambda _: inner, 1, buffer_output_elements=2, executor="thread")
    async with dataset.batch(7, collate=list).with_options(max_run_length=4).open() as it:
        found = await anext(it)
        it.drain()
        found += [x async for batch in it for x in batch]
        with pytest.raises(ap.CheckpointError, match="cannot be saved"):
            it.save()
    assert sorted(found) == list(range(source.taken))
    assert source.taken < COUNT


async def test_a_worker_reads_the_input_of_a_live_element_to_its_end():
    inner = ap.range(COUNT).filter(bool).shuffle(5, seed=0)
    dataset = ap.from_iterable(range(1)).interleave(lambda _: inner, 1, buffer_output_elements=2, executor="thread")
    async with dataset.with_options(max_run_length=4).open() as it:
        found = await read(it, 3)
        it.drain()
        assert sorted(found + await read(it)) == list(range(1, COUNT))


def idle_after_three(_):
    waiting = asyncio.Queue()
    for number in range(3):
        waiting.put_nowait(number)
    return ap.from_queue(waiting)


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("outer", [ap.range(1), ap.from_iterable(range(1))], ids=["saveable", "live"])
async def test_a_drain_stops_a_queue_that_waits_in_a_worker(outer, executor):
    async with outer.interleave(idle_after_three, 1, executor=executor).open() as it, asyncio.timeout(30):
        assert await read(it, 3) == [0, 1, 2]
        await settle()
        it.drain()
        assert await read(it) == []


@pytest.mark.parametrize("executor", ["thread", "process"])
async def test_a_drain_leaves_the_order_in_a_worker_as_it_is_if_that_can_be_saved(executor):
    inner = ap.range(COUNT).filter(bool).shuffle(20, seed=0).prefetch(5)
    dataset = ap.range(1).interleave(lambda _: inner, 1, buffer_output_elements=2, executor=executor)
    async with dataset.with_options(max_run_length=4).open() as it:
        found = await read(it, 3)
        it.drain()
        found += await read(it)
    assert len(found) < 100
    assert found + [x async for x in dataset.open(state=it.save())] == await dataset.to_list()
