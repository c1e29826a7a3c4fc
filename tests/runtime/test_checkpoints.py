import asyncio
import os
import random
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, fail_on, outcomes, read, settle, state_after


async def jittered(x):
    for _ in range(random.randrange(12)):
        await asyncio.sleep(0)
    return x


class Outage:
    """Fails for some values, for as long as they are listed."""

    def __init__(self, *values):
        self.values, self.calls = set(values), []

    def __call__(self, x):
        self.calls.append(x)
        return fail_on(*self.values)(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ap.range(200).shuffle(16, seed=0),
        lambda: ap.range(40).shuffle().random_map(lambda x, rng: x + rng.random()).repeat(2),
        lambda: ap.range(30).shuffle(8, reshuffle_each_iteration=False).repeat(2),
        lambda: ap.range(60).map(jittered, 8, sloppy=True).shuffle(7).batch(4).prefetch(2),
        lambda: ap.range(9).interleave(lambda x: ap.range(x).map(jittered, 2, sloppy=True), 3, sloppy=True).batch(3),
        lambda: ap.range(6).interleave(lambda x: ap.range(x).parallel_interleave(range, 2).shuffle(3), 2, 2, 2),
        lambda: ap.range(30).map(lambda x: x + 1, 2, executor="process").batch(4),
        lambda: ap.range(0),
    ],
)
async def test_resumable(make):
    await assert_resumable(make)


async def test_assert_resumable_finds_a_pipeline_that_is_not():
    counter = iter(range(10**6))
    with pytest.raises(AssertionError, match="resumed after 0 of 3 elements, element 0 of the rest is 3 instead of 0"):
        await assert_resumable(lambda: ap.range(3).map(lambda _: next(counter)))
    with pytest.raises(AssertionError, match="lacks"):
        await assert_resumable(lambda: ap.range(3).map(lambda _: next(counter), 2, sloppy=True))


async def test_the_state_keeps_the_epoch():
    dataset = ap.range(20).shuffle(seed=0)
    before, state = await state_after(dataset, 5, epoch=3)
    async with dataset.open(state=state) as iterator:
        assert iterator.epoch == 3
        assert before + await read(iterator) == await outcomes(dataset, epoch=3)
    with pytest.raises(ap.CheckpointError, match="epoch 3"):
        dataset.open(state=state, epoch=4)


async def test_saving_after_a_cancelled_read_and_after_closing():
    gate = asyncio.Event()

    async def gated(x):
        if x == 2:
            await gate.wait()
        return x

    dataset = ap.range(5).map(gated, 3)
    async with dataset.open() as iterator:
        await read(iterator, 2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 0.01)
        states = [iterator.save()]
    assert await read(iterator) == []
    gate.set()
    for state in [*states, iterator.save()]:
        assert await outcomes(dataset, state=state) == [2, 3, 4]


@pytest.mark.parametrize("after", [lambda ds: ds, lambda ds: ds.prefetch(9), lambda ds: ds.filter(lambda _: True)])
async def test_after_an_error_the_state_tries_the_element_again(after):
    dataset = after(ap.range(6).map(outage := Outage(3), 2))
    before, state = await state_after(dataset, 4)
    outage.values.clear()
    assert (before, await outcomes(dataset, state=state)) == ([0, 1, 2, ERROR], [3, 4, 5])


async def test_after_an_error_the_state_tries_the_rest_of_an_input_again():
    outage = Outage(2, 12)
    dataset = ap.range(2).flat_map(lambda x: map(outage, range(10 * x, 10 * x + 4))).shuffle(3, seed=0)
    async with dataset.open() as iterator:
        before = []
        while before[-1:] != [ERROR]:
            before += await read(iterator, 1)
    outage.values.clear()
    assert sorted(before[:-1] + await outcomes(dataset, state=iterator.save())) == [0, 1, 2, 3, 10, 11, 12, 13]


@pytest.mark.parametrize("seen", range(1, 16))
@pytest.mark.parametrize("failing", [lambda ds, f: ds.map(f), lambda ds, f: ds.filter(lambda x: f(x) >= 0)])
async def test_an_ignored_error_stays_ignored(seen, failing):
    dataset = failing(ap.range(20), outage := Outage(1, 2, 9, 15)).ignore_errors().shuffle(4, seed=0)
    before, state = await state_after(dataset.with_options(max_run_length=1), seen)
    ignored = outage.values & set(outage.calls)
    outage.values.clear()
    assert sorted(before + await outcomes(dataset, state=state)) == sorted(set(range(20)) - ignored)


@pytest.mark.parametrize(
    "middle", [lambda ds: ds, lambda ds: ds.filter(lambda x: x % 5), lambda ds: ds.flat_map(range)]
)
async def test_an_outage_during_a_restore_shifts_nothing(middle):
    dataset = middle(ap.range(30).map(outage := Outage())).shuffle(8, seed=0)
    whole, (before, state) = await outcomes(dataset), await state_after(dataset, 10)
    outage.values.update(range(30))
    async with dataset.open(state=state) as iterator:
        assert await read(iterator, 1) == [ERROR]
        outage.values.clear()
        assert before + await outcomes(dataset, state=iterator.save()) == whole


async def test_a_restore_that_was_set_back_is_tried_again_by_the_next_read():
    dataset = ap.range(30).filter(outage := Outage()).shuffle(8, seed=0)
    whole, (before, state) = await outcomes(dataset), await state_after(dataset, 10)
    outage.values.update(range(30))
    assert await outcomes(dataset, state=state) == [ERROR] * 3
    async with dataset.open(state=state) as iterator:
        assert await read(iterator, 2) == [ERROR] * 2
        outage.values.clear()
        assert before + await read(iterator) == whole


async def test_a_state_is_small_and_a_restore_recomputes_only_what_was_buffered():
    calls = []

    def make(length):
        return (
            ap.range(length)
            .map(lambda x: calls.append(x) or np.full(100, x))
            .shuffle(1000, seed=0)
            .batch(32)
            .prefetch(4)
        )

    for length in (6400, 64_000):
        _, state = await state_after(make(length), length // 64)
        calls.clear()
        async with make(length).open(state=state) as iterator:
            await anext(iterator)
            assert len(calls) <= 1300
        assert len(state) < 400


async def test_a_sloppy_stage_does_not_make_the_state_grow():
    async with ap.count().map(jittered, 16, sloppy=True).batch(8).prefetch(4).open() as iterator:
        await read(iterator, 1000)
        await settle()
        assert len(iterator.save()) < 2000


async def test_speed_settings_and_names_may_change():
    class Plain:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return index

    _, state = await state_after(ap.from_items(Plain()).map(abs).interleave(lambda x: [x], 3).batch(2), 4)
    other = ap.from_items(Plain()).prefetch(2).map(lambda x: -x, 4, retries=1, name="negate").progress(disable=True)
    other = other.parallel_interleave(lambda x: [x], 3).batch(2, collate=list).with_options(background=True)
    assert await outcomes(other, state=state) == [[-x, -x - 1] for x in range(8, 20, 2)]


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        (ap.range(9), ap.range(10), "range.*stop was 9 and is now 10"),
        (ap.from_items("abcd"), ap.from_items("abc"), "from_items.*length was 4 and is now 3"),
        (ap.range(9).batch(2), ap.range(9).batch(3), r"batch\(3\).*batch_size was 2"),
        (ap.range(9).shuffle(4, seed=0), ap.range(9).shuffle(4, seed=1), "shuffle.*seed was 0"),
        (ap.range(9).shuffle(4, seed=0), ap.range(9).shuffle(5, seed=0), "shuffle.*buffer_size was 4"),
        (ap.range(9).interleave(range, 2), ap.range(9).interleave(range, 3), "interleave.*cycle_length"),
        (ap.range(9), ap.range(9).filter(bool), r"filter\(bool\).*without this stage"),
        (ap.range(9).skip(1), ap.range(9), "skip"),
        (ap.range(99).shard(4, 0).shuffle(8, seed=0), ap.range(99).shard(2, 0).shuffle(8, seed=0), r"shard\(2, 0\)"),
        (ap.range(99).shard(4, 0).take(9), ap.range(99).shard(2, 0).take(9), r"shard\(2, 0\)"),
        (ap.range(1).flat_map(lambda _: ap.range(9)), ap.range(1).flat_map(lambda _: ap.range(8)), "stop was 9"),
        (ap.from_iterable("abc", replayable=True), ap.from_iterable("a", replayable=True), "ends before"),
    ],
)
async def test_a_change_that_would_move_data_is_refused(saved, now, message):
    _, state = await state_after(saved, 2)
    with pytest.raises(ap.CheckpointError, match=message):
        await outcomes(now, state=state)


@pytest.mark.parametrize("source", [lambda: range(5), range(5), lambda: iter(range(5))])
async def test_an_iterable_that_promises_nothing_cannot_be_saved(source):
    async with ap.from_iterable(source, name="feed").prefetch().open() as iterator:
        await anext(iterator)
        with pytest.raises(ap.CheckpointError, match="feed cannot be saved.*replayable=True"):
            iterator.save()
        assert await read(iterator) == [1, 2, 3, 4]


class Counting:
    def __init__(self, stop):
        self.next, self.stop, self.made = 0, stop, 0

    def __iter__(self):
        while self.next < self.stop:
            self.next += 1
            self.made += 1
            yield self.next - 1

    def state_dict(self):
        return {"next": np.array([self.next])}

    def load_state_dict(self, state):
        self.next = int(state["next"][0])


@pytest.mark.parametrize("executor", [None, "thread"])
async def test_an_iterable_with_a_state_dict_seeks(executor):
    await assert_resumable(lambda: ap.from_iterable(Counting(30), executor=executor).shuffle(4).prefetch(3))
    _, state = await state_after(ap.from_iterable(Counting(10**6), executor=executor), 900_000)
    async with ap.from_iterable(source := Counting(10**6)).open(state=state) as iterator:
        assert await anext(iterator) == 900_000
    assert source.made < 300_000


async def test_nothing_is_unpickled_unless_asked():
    class Odd(Counting):
        def state_dict(self):
            return {**super().state_dict(), "rng": random.Random(0)}

    with pytest.raises(ap.CheckpointError, match="Random.*allow_pickle"):
        await state_after(ap.from_iterable(Odd(5)), 2)
    _, state = await state_after(ap.from_iterable(Odd(5)).with_options(allow_pickle=True), 2)
    with pytest.raises(ap.CheckpointError, match="allow_pickle"):
        ap.from_iterable(Odd(5)).open(state=state)
    assert await outcomes(ap.from_iterable(Odd(5)).with_options(allow_pickle=True), state=state) == [2, 3, 4]


@pytest.mark.parametrize(
    "source", [ap.range(103), ap.from_iterable(range(103), replayable=True).filter(lambda _: True)]
)
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("seed", range(8))
async def test_any_ranks_state_resumes_any_number_of_ranks(source, batched, seed):
    rnd, state, seen = random.Random(seed), None, []
    shuffled = source.shuffle(seed=0)

    def make(ranks, rank, size):
        part = shuffled.map(abs).shard(ranks, rank).random_map(lambda x, rng: (x, rng.random()), 2, seed=1)
        return part.batch(size, collate=list).prefetch(2) if batched else part.map(lambda x: [x])

    for steps in [rnd.randint(0, 2), rnd.randint(0, 2), 1, None]:
        ranks, size = rnd.randint(1, 4), rnd.randint(1, 4)
        parts = [await state_after(make(ranks, rank, size), steps, state=state, epoch=1) for rank in range(ranks)]
        seen += [x for batches, _ in parts for batch in batches for x in batch]
        state = rnd.choice(parts)[1]
    assert sorted(seen) == sorted(x for (x,) in await outcomes(make(1, 0, 1), epoch=1))


@pytest.mark.parametrize(("remainder", "steps"), [("drop", 2), ("pad", 3)])
async def test_ranks_stay_in_step_after_a_change_of_size(remainder, steps):
    _, state = await state_after(ap.range(14).shard(2, 1, remainder=remainder), 3)
    parts = [await outcomes(ap.range(14).shard(3, rank, remainder=remainder), state=state) for rank in range(3)]
    assert [part[:2] for part in parts] == [[6, 9], [7, 10], [8, 11]]
    assert [len(part) for part in parts] == [steps] * 3


PIPELINE = """
import asyncpipe as ap
dataset = (
    ap.from_items([f"name{x}" for x in range(40)]).shuffle(seed=1)
    .interleave(lambda name: [f"{name}.{x}" for x in range(int(name[4:]))], 4, num_parallel_calls=2)
    .shuffle(32, seed=2).random_map(lambda x, rng: f"{x}:{rng.integers(1000)}", 2, seed=3)
    .batch(2, collate=" ".join).prefetch(4)
)
"""


async def test_a_state_resumes_in_another_process_with_another_hash_seed():
    exec(PIPELINE, names := {})
    before, state = await state_after(names["dataset"], 100)
    program = f"{PIPELINE}print(*dataset.open(state={state!r}), sep='\\n')"
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    printed = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert before + printed.stdout.splitlines() == await outcomes(names["dataset"])


TRAINER = """
import os, pathlib, random, signal, time

def train(path):
    log, _, state = path.read_bytes().partition(b"\\0") if path.exists() else (b"", b"", None)
    with dataset.open(state=state) as iterator:
        for batch in iterator:
            log += batch.encode() + b"\\n"
            path.with_suffix(".new").write_bytes(log + b"\\0" + iterator.save())
            path.with_suffix(".new").replace(path)
            if not started.exists():
                started.touch()
            time.sleep(0.001)

path, started, kills = pathlib.Path("checkpoint"), pathlib.Path("started"), 0
while True:  # forking spares fifty imports
    started.unlink(missing_ok=True)
    if not (child := os.fork()):
        train(path)
        started.touch()
        os._exit(0)
    while not started.exists():
        time.sleep(0.001)
    if kills < 50:
        time.sleep(random.uniform(0, 0.004))
        os.kill(child, signal.SIGKILL)
    if not os.waitpid(child, 0)[1]:
        break
    kills += 1
print(kills)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_job_that_is_killed_fifty_times_sees_each_element_once(tmp_path):
    pipeline = PIPELINE.replace("range(40)", "range(60)")
    program = pipeline + textwrap.dedent(TRAINER)
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "50\n"
    exec(pipeline, names := {})
    assert (tmp_path / "checkpoint").read_bytes().partition(b"\0")[0].decode().splitlines() == list(names["dataset"])
