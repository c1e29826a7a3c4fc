"""A cache in a folder: interrupted passes, states, damage and a full disk."""

import builtins
import errno
import gc
import os
import pickle
import random
import shutil
import threading
import tracemalloc

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._ops.cache.store import SIZES
from tests.ops.cache.support import UNPREDICTABLE, counted, jitter
from tests.support.helpers import ERROR, outcomes, read, state_after


@pytest.fixture
def eager(monkeypatch):
    """Each run is committed by itself."""
    monkeypatch.setattr(SIZES, "segment_bytes", 0)


def files(folder, pattern="*"):
    return sorted(path for path in folder.rglob(pattern) if path.is_file())


async def test_an_interrupted_pass_is_carried_on(tmp_path):
    calls = []
    for count in 10, 5, 40, 40, None, None:
        dataset = counted(ap.range(100), calls).cache(tmp_path).with_options(max_run_length=1)
        assert (await state_after(dataset, count))[0] == list(range(count or 100))
    assert calls == list(range(100))
    assert not files(tmp_path, "*.partial")


@pytest.mark.parametrize("upstream", UNPREDICTABLE)
async def test_a_continued_pass_keeps_its_first_epoch_and_seeds(tmp_path, upstream):
    def make():
        return UNPREDICTABLE[upstream](ap.range(90)).cache(tmp_path).with_options(max_run_length=3)

    head, state = await state_after(make(), 30, epoch=2)
    longer, _ = await state_after(make(), 60, epoch=5)
    whole = await outcomes(make(), epoch=7)
    assert (whole[:30], whole[:60], sorted(whole)) == (head, longer, list(range(90)))
    shutil.rmtree(tmp_path)
    assert "sloppy" in upstream or head + await outcomes(make(), state=state) == whole


async def test_an_upstream_that_cannot_resume_starts_again(tmp_path, eager):
    calls = []

    def live():
        for n in range(20):
            calls.append(n)
            yield n

    dataset = ap.from_iterable(live).cache(tmp_path).with_options(max_run_length=2)
    async with dataset.open() as first:
        await read(first, 10)
        calls.clear()
        assert await dataset.take(15).to_list() == calls == list(range(15))
    assert not files(tmp_path, "*.segment")
    assert await dataset.to_list() == list(range(20))
    calls.clear()
    assert (await dataset.to_list(), calls) == (list(range(20)), [])


async def test_a_source_with_a_state_dict_is_carried_on(tmp_path):
    calls = []

    class Source:
        at = 0

        def __iter__(self):
            while self.at < 20:
                calls.append(self.at)
                self.at += 1
                yield self.at - 1

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    dataset = ap.from_iterable(Source).cache(tmp_path)
    await dataset.take(8).to_list()
    assert await dataset.to_list() == calls == list(range(20))


@pytest.mark.parametrize("upstream", ["unseeded", "seeded", "sloppy, then shuffled"])
@pytest.mark.parametrize("saved_while", ["writing", "reading"])
@pytest.mark.parametrize("then", ["complete", "partial", "gone", "rewritten"])
async def test_a_state_resumes_whatever_became_of_the_cache(tmp_path, eager, upstream, saved_while, then):
    calls = []

    def make():
        return counted(UNPREDICTABLE[upstream](ap.range(40)), calls).cache(tmp_path).with_options(max_run_length=8)

    if saved_while == "reading":
        await outcomes(make(), epoch=4)
    async with make().open(epoch=1) as iterator:
        head = await read(iterator, 25)
        state = iterator.save()
        rest = await read(iterator)
    if then == "partial":
        files(tmp_path, "*.segment")[3].unlink()
    elif then != "complete":
        shutil.rmtree(tmp_path)
    if then == "rewritten":
        await outcomes(make(), epoch=9)
    calls.clear()
    found = await outcomes(make(), state=state)
    assert found == rest if then == "complete" or "sloppy" not in upstream else sorted(found) == sorted(rest)
    assert calls == ([] if then == "complete" else found)
    assert sorted(await outcomes(make())) == sorted(head + rest) == list(range(40))


async def test_a_state_ahead_of_the_last_commit_fills_the_gap(tmp_path, monkeypatch):
    calls = []

    def make(folder):
        return counted(ap.range(50), calls).cache(tmp_path / folder).with_options(max_run_length=1)

    monkeypatch.setattr(SIZES, "min_segment_seconds", 1e9)
    monkeypatch.setattr(SIZES, "max_segment_seconds", 1e9)
    await make("live").take(10).to_list()
    async with make("live").open() as iterator:
        await read(iterator, 30)
        state = iterator.save()
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
    calls.clear()
    assert await outcomes(make("killed"), state=state) == list(range(30, 50))
    assert await make("killed").to_list() == list(range(50))
    assert calls == list(range(10, 50))


@pytest.mark.parametrize("during", ["writing", "reading"])
async def test_deleting_the_folder_in_mid_pass_loses_nothing(tmp_path, eager, during):
    dataset = UNPREDICTABLE["sloppy, then shuffled"](ap.range(60)).cache(tmp_path).with_options(max_run_length=5)
    if during == "reading":
        await dataset.to_list()
    async with dataset.open() as iterator:
        head = await read(iterator, 22)
        shutil.rmtree(tmp_path)
        assert sorted(head + await read(iterator)) == list(range(60))
    assert sorted(await dataset.to_list()) == list(range(60))


async def test_of_two_writers_the_first_to_finish_is_kept(tmp_path, eager):
    dataset = ap.range(60).shuffle().cache(tmp_path).with_options(max_run_length=5)
    async with dataset.open() as slow:
        head = await read(slow, 10)
        for path in files(tmp_path, "*.segment"):  # With these hidden, the next writer draws an order of its own.
            path.rename(path.with_suffix(".hidden"))
        winner = await dataset.to_list()
        for path in files(tmp_path, "*.hidden"):
            path.rename(path.with_suffix(".segment"))
        loser = head + await read(slow)
    assert sorted(loser) == sorted(winner) and loser != winner
    assert await dataset.to_list() == winner
    assert sum(int(path.name.split("-")[1]) for path in files(tmp_path, "*.segment")) == 60


async def test_files_that_it_did_not_write_are_never_touched(tmp_path):
    dataset = ap.range(20).cache(tmp_path)
    await dataset.take(3).to_list()
    (own,) = tmp_path.iterdir()
    foreign = [tmp_path / "complete", tmp_path / "a.segment", own / "notes.txt", own / "mine.partial"]
    for path in foreign:
        path.write_text("mine")
    assert await dataset.to_list() == list(range(20))
    with pytest.warns(ap.PipelineWarning):
        await ap.range(21).cache(tmp_path).to_list()
    assert [path.read_text() for path in foreign] == ["mine"] * 4


@pytest.mark.parametrize("room", [0, 100, 3000, 100_000, 700_000])
async def test_a_full_disk_is_a_clear_error(tmp_path, monkeypatch, eager, room):
    writev = os.writev

    def cramped(fd, buffers):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room -= (done := writev(fd, [b"".join(buffers)[:room]]))
        return done

    dataset = ap.range(40).map(lambda n: np.full(20_000, n, np.uint8)).cache(tmp_path).map(np.max)
    found = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", cramped)
        async with dataset.open() as iterator:
            with pytest.raises(OSError, match="cache: cannot write.*No space left.*Make room") as caught:
                async for element in iterator:
                    found.append(element)
    assert caught.value.errno == errno.ENOSPC and isinstance(caught.value, ap.PipelineError)
    assert not files(tmp_path, "complete") + files(tmp_path, "*.partial")
    assert found + await outcomes(dataset, state=iterator.save()) == await dataset.to_list() == list(range(40))


async def test_a_path_that_is_a_file_is_a_clear_error(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(OSError, match="cannot write to the cache in .*taken.*another path"):
        await ap.range(3).cache(tmp_path / "taken").to_list()


async def test_a_flipped_bit_is_named_and_then_repaired(tmp_path, eager):
    calls = []
    dataset = counted(ap.range(40), calls).cache(tmp_path).with_options(max_run_length=10)
    await dataset.to_list()
    last = files(tmp_path, "*.segment")[-1]
    data = bytearray(last.read_bytes())
    data[45] ^= 1
    last.write_bytes(data)
    calls.clear()
    with pytest.raises(ap.DataError, match=f"{last.name} is damaged.*checksum.*next pass"):
        await dataset.to_list()
    assert await dataset.to_list() == list(range(40))
    assert calls == list(range(int(last.name.split("-")[0]), 40))


def damage(rnd, paths):
    path = rnd.choice(paths)
    data = bytearray(path.read_bytes())
    at = rnd.choice(
        [rnd.randrange(len(data)), rnd.randrange(min(100, len(data))), max(0, len(data) - rnd.randint(1, 150))]
    )
    match rnd.randrange(7):
        case 0 | 1:
            data[at] ^= 1 << rnd.randrange(8)
        case 2:
            del data[at:]
        case 3:
            data[at : at + rnd.randrange(9)] = rnd.randbytes(rnd.randint(1, 40))
        case 4:
            data = rnd.choice([*map(type(path).read_bytes, paths), bytes(len(data))])
        case 5:
            return path.rename(path.with_name(path.name.replace(rnd.choice("0123"), rnd.choice("0123"), 1)))
        case 6:
            return path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize("stored", [None, 9], ids=["complete", "partial"])
async def test_any_damage_gives_a_clear_error_or_the_right_data(tmp_path, eager, stored):
    def make(folder):
        rows = ap.range(12).map(lambda n: {"n": n, "array": np.full(20_000 if n % 5 == 0 else 3, n, np.uint8)})
        return rows.cache(folder).map(lambda row: (row["n"], row["array"].tobytes())).with_options(max_run_length=4)

    expected = await make(None).to_list()
    await state_after(make(tmp_path / "sound"), stored)
    errors = 0
    for seed in range(40):
        shutil.copytree(tmp_path / "sound", folder := tmp_path / str(seed))
        damage(random.Random(seed), files(folder))
        found = await outcomes(make(folder), catch=ap.DataError)
        if found[-1] == ERROR:
            errors += 1
            assert found[:-1] == expected[: len(found) - 1], seed
            found = await make(folder).to_list()
        assert found == expected, seed
    assert errors > 10


class Opaque:
    pass


async def test_other_types_need_allow_pickle_to_be_written_and_to_be_read(tmp_path, monkeypatch):
    dataset = ap.range(3).map(lambda n: {"meta": Opaque() if n == 1 else n}).cache(tmp_path)
    assert await outcomes(dataset, catch=TypeError) == [{"meta": 0}, ERROR, {"meta": 2}]
    with pytest.raises(ap.PipelineError, match=r"Opaque in field \['meta'\].*allow_pickle") as caught:
        await dataset.to_list()
    assert "cache, element 1" in caught.value.__notes__[0]
    for _ in range(2):
        assert type((await dataset.with_options(allow_pickle=True).to_list())[1]["meta"]) is Opaque
    monkeypatch.setattr(pickle, "loads", (loads := []).append)
    with pytest.raises(ap.DataError, match="pickle.*allow_pickle"):
        await dataset.to_list()
    assert not loads and files(tmp_path, "complete")


async def test_no_file_is_touched_on_the_loop(tmp_path, monkeypatch, eager):
    loop_thread, culprits = threading.get_ident(), []

    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*args, **kwargs):
            if threading.get_ident() == loop_thread and (type(args[0]) is int or str(tmp_path) in str(args[0])):
                culprits.append(name)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    dataset = ap.range(30).map(lambda n: np.zeros(9000 * (n % 2))).cache(tmp_path)
    for name in "stat", "listdir", "scandir", "mkdir", "replace", "unlink", "link", "writev", "readv":
        watch(os, name)
    watch(builtins, "open")
    for count in 10, 20, None, None, 5:
        await state_after(dataset, count)
    monkeypatch.undo()
    assert not culprits and files(tmp_path, "complete")


async def test_it_holds_many_bytes_in_flat_memory(tmp_path):
    dataset = ap.range(600).map(lambda n: np.full(200_000, n % 256, np.uint8)).cache(tmp_path)
    tracemalloc.start()
    try:
        for _ in range(2):
            assert await dataset.reduce(0, lambda total, array: total + array.size) == 120e6
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
        shutil.rmtree(tmp_path)


async def test_the_decisions_of_a_sloppy_upstream_do_not_pile_up(tmp_path, monkeypatch):
    def decisions():
        return sum(type(thing) is LogCursor for thing in gc.get_objects())

    monkeypatch.setattr(SIZES, "waypoint_spacing_with_decisions", 50)
    dataset = ap.range(1500).map(jitter, 2, sloppy=True).cache(tmp_path).with_options(max_run_length=1)
    before = decisions()
    for _ in range(2):
        async with dataset.open() as iterator:
            await read(iterator, 1400)
            assert decisions() - before < 300 and len(iterator.save()) < 1000
            await read(iterator)


@pytest.mark.parametrize("length", [5_001, 100_001, 1_200_001])
async def test_large_arrays_come_back_whole_alone_and_in_batches(tmp_path, length):
    reused = np.zeros(length, np.float32)

    def make(x):
        reused[:] = x
        return {"odd": np.full(length * 4 + 1, x, np.uint8), "floats": reused}

    dataset = ap.range(13).map(make).cache(tmp_path, version="1")
    first = [(element["odd"][-1], element["floats"][-1]) async for element in dataset.with_options(max_run_length=1)]
    assert first == [(x, x) for x in range(13)]
    reused[:] = 0  # It is part of the function, and so of the cache's identity.
    elements, batches = await dataset.to_list(), await dataset.batch(5).to_list()
    for field in "odd", "floats":
        assert all(element[field].flags.aligned and element[field].flags.writeable for element in elements)
        for rows in np.stack([element[field] for element in elements]), np.concatenate([b[field] for b in batches]):
            assert (rows == np.arange(13)[:, None]).all()
    assert all(batch["floats"].flags.aligned for batch in batches)


@pytest.mark.parametrize("wrap", [lambda x, array: ["x" * x, array], lambda x, array: [("x" * x, array), array + 1]])
async def test_arrays_that_a_batch_hands_on_unstacked_own_their_memory(tmp_path, wrap):
    def make(x):
        return {"stacked": np.full(10_000, x), "loose": wrap(x, np.full(10_000, x, np.float64))}

    dataset = ap.range(60).map(make).cache(tmp_path, version="1").batch(7)
    await dataset.to_list()
    rows = [row if type(row[0]) is str else row[0] for batch in await dataset.to_list() for row in batch["loose"]]
    assert [(len(text), array[-1]) for text, array in rows] == [(x, x) for x in range(60)]
    for _, array in rows:
        owner = array
        while (base := owner.obj if type(owner) is memoryview else getattr(owner, "base", None)) is not None:
            owner = base
        assert array.flags.aligned and np.asarray(owner).nbytes < 2 * array.nbytes
