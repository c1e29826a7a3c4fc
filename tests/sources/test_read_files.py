"""The rules that hold for every stage, as files keep them."""

import asyncio
import builtins
import gc
import os
import subprocess
import sys
import threading
import weakref

import psutil
import pytest

import asyncpipe as ap
from asyncpipe._io.byte_reader import LocalFile
from asyncpipe._util import threads as pool
from tests.support.helpers import until
from tests.support.sample_files import COMPRESS, KINDS, outcomes, sample, tfrecords

LONG = "a line of text\n" * 100_000


def open_files(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


async def all_closed(folder):
    await until(lambda: not open_files(folder))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def prefetched(write, tmp_path, no_collector):
    write(LONG, "a")
    write(COMPRESS["gzip"](LONG.encode()), "b")
    write(LONG, "c")
    return ap.list_files(tmp_path / "*").interleave(ap.read_text, 2, num_parallel_calls=2).prefetch(4)


@pytest.mark.parametrize("kind", ["text", "parquet"])
async def test_leaving_in_mid_file_closes_it(write, tmp_path, kind, no_collector):
    read, data, _ = sample(kind, 20_000 if kind == "text" else 50)  # more than a block
    async with read(write(data)).with_options(max_run_length=1).open() as iterator:
        await anext(iterator)
        assert open_files(tmp_path)
    assert not open_files(tmp_path)


async def test_a_small_file_takes_one_trip_to_a_thread(write, tmp_path, monkeypatch):
    trips, submit = [], pool.submit
    monkeypatch.setattr(pool, "submit", lambda fn, *args: trips.append(fn) or submit(fn, *args))
    assert await ap.read_text(write("a\nb\n")).to_list() == ["a", "b"]
    assert trips == [next]
    assert not open_files(tmp_path)


async def test_what_follows_the_expected_end_of_a_file_is_still_read(write, monkeypatch):
    path, read = write("a\nb\n"), LocalFile.read

    def then_append(file, count):
        if (data := read(file, count)).startswith(b"a"):
            with open(path, "ab") as more:
                more.write(b"c\n")
        return data

    monkeypatch.setattr(LocalFile, "read", then_append)
    assert await ap.read_text(path).to_list() == ["a", "b", "c"]


async def test_break_closes_the_files(prefetched, tmp_path):
    async for _ in prefetched:
        assert open_files(tmp_path)
        break
    await all_closed(tmp_path)
    for _ in prefetched:
        assert open_files(tmp_path)
        break
    await all_closed(tmp_path)


async def test_del_and_an_exception_close_the_files(prefetched, tmp_path):
    iterator = aiter(prefetched)
    await anext(iterator)
    del iterator
    await all_closed(tmp_path)
    with pytest.raises(ValueError, match="invalid literal"):
        async for _ in prefetched.map(int):
            pass
    await all_closed(tmp_path)


async def test_a_data_error_that_is_kept_keeps_no_file_open(write, tmp_path, no_collector):
    with pytest.raises(ap.DataError) as raised:
        async for _ in ap.read_jsonl(write("1\n" + LONG)):
            pass
    await all_closed(tmp_path)
    assert "line 2" in str(raised.value)


DAMAGED = {
    "a bad cell": (lambda path: ap.read_csv(path, types={"n": int}), b"n,m\n1,2\nx,3\n4,5\n"),
    "a bad line": (ap.read_jsonl, b"1\n{\n2\n"),
    "a bad checksum": (ap.read_tfrecord, tfrecords([b"a", b"b"])[:-1] + b"?" + tfrecords([b"c"])),
    "a cut file": (ap.read_text, COMPRESS["gzip"](b"a\nb\n")[:-3]),
    "a cut archive": (ap.read_tar, sample("tar", 3).data[:2500]),
    "no footer": (ap.read_parquet, sample("parquet", 3).data[:-3]),
    "no match": (lambda path: ap.read_text([f"{path}-*", path]), b"a\n"),
}


@pytest.mark.parametrize("damage", DAMAGED)
async def test_an_error_that_was_read_does_not_keep_a_dropped_iterator_alive(write, damage, no_collector):
    read, data = DAMAGED[damage]

    async def read_past_an_error():
        iterator = aiter(read(write(data)).with_options(max_run_length=1))
        while True:
            try:
                await anext(iterator)
            except (ap.DataError, FileNotFoundError):
                return weakref.ref(iterator)

    reference = await read_past_an_error()
    await until(lambda: reference() is None)


def test_when_the_loop_ends_first_files_are_closed_in_silence(write):
    code = """if True:
        import asyncio, gc, sys, time, psutil, asyncpipe as ap
        gc.disable()
        async def main():
            asyncio.get_running_loop().slow_callback_duration = float("inf")  # Or debug mode would log a stall.
            async for line in ap.read_text(sys.argv[1]).prefetch(2):
                break
        asyncio.run(main())
        while any(file.path == sys.argv[1] for file in psutil.Process().open_files()):
            time.sleep(0.01)
    """
    command = [sys.executable, "-X", "dev", "-c", code, write(LONG)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("kind", KINDS)
async def test_neither_building_nor_the_loop_touches_the_disk(write, tmp_path, monkeypatch, kind):
    read, data, records = sample(kind, 5)
    write(data)
    pattern, threads = tmp_path / "*", set()

    def watch(owner, name):
        def watched(target, *args, **more):
            if isinstance(target, LocalFile) or str(target).startswith(str(tmp_path)):
                threads.add(threading.current_thread())
            return original(target, *args, **more)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    watch(builtins, "open")
    for name in ("stat", "lstat", "scandir"):
        watch(os, name)
    for name in ("__init__", "read", "seek", "close"):
        watch(LocalFile, name)
    dataset = read(pattern).concatenate(ap.list_files(pattern).flat_map(read))
    assert not threads
    assert await dataset.to_list() == records * 2
    assert await dataset.take(1).to_list() == records[:1]
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
async def test_a_cancelled_read_loses_nothing(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    async with ap.read_text(path).open() as lines:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(lines), 0.02)
        await pool.run(
            path.write_text, "a\nb\n"
        )  # It blocks until the stage has opened the pipe, which needs the loop.
        assert [line async for line in lines] == ["a", "b"]


async def test_a_long_cycle_holds_little_of_each_file(write, monkeypatch):
    path, sizes, original = write(LONG), [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *args: sizes.append(len(piece := original(*args))) or piece)
    lines = ap.from_items([path] * 200).interleave(ap.read_text, 200).take(200)
    assert len(await lines.to_list()) == 200
    assert sum(sizes) < 200 * (1 << 17)


@pytest.mark.parametrize("calls", [None, 3])
def test_ignoring_errors_names_the_damaged_file_and_finishes_the_others(write, tmp_path, calls):
    for name in "abc":
        data = tfrecords([f"{name}{at}".encode() for at in range(3)])
        write(data[:25] if name == "b" else data, name)
    errors = []
    records = ap.list_files(tmp_path / "*").interleave(ap.read_tfrecord, 3, num_parallel_calls=calls)
    records = records.ignore_errors(ap.DataError, on_error=lambda error, _: errors.append(str(error)))
    assert list(records) == [b"a0", b"b0", b"c0", b"a1", b"c1", b"a2", b"c2"]
    assert [error.partition(": ")[0] for error in errors] == [f"{tmp_path / 'b'}, byte 18"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_note_names_the_stage_the_position_and_the_file(write, kind):
    read, data, _ = sample(kind, 3)
    broken = write(COMPRESS["gzip"](data)[:12])
    dataset = read([write(data), broken])
    assert outcomes(dataset)[3].__notes__ == [f"in the pipeline's stage {dataset._node.name}, element 3, from {broken}"]


def test_a_later_error_names_the_file(write):
    paths = [write("1\n"), write("x\n"), write("3\n")]
    with pytest.raises(ValueError, match="invalid literal") as raised:
        list(ap.read_text(paths).map(int))
    assert str(paths[1]) in raised.value.__notes__[0]


def test_two_iterators_share_no_position(write):
    lines = ap.read_text(write("".join(f"{number}\n" for number in range(100_000)))).map(int)
    assert list(lines.zip(lines.skip(1))) == [(number, number + 1) for number in range(99_999)]


@pytest.mark.parametrize(
    ("dataset", "stored"),
    [
        (ap.read_text("a"), {"format": "Text"}),
        (ap.read_tar("a", compression="gz", max_record_bytes=9), {"format": "Tar", "compression": "gzip"}),
        (ap.read_parquet("a", columns=["y", "x"]), {"format": "Parquet", "columns": ["y", "x"]}),
        (
            ap.read_fixed_length("a", 4, footer_bytes=1),
            {"format": "FixedLength", "record_bytes": 4, "header_bytes": 0, "footer_bytes": 1},
        ),
    ],
)
def test_what_states_and_caches_store_of_a_reader_is_fixed(dataset, stored):
    assert list(dataset._node.arguments().items()) == list(stored.items())
    assert dataset._node.fingerprint_inputs() == {}
