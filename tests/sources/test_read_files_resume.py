import errno
import itertools
import random
import shutil

import pytest

import asyncpipe as ap
from asyncpipe._io.byte_reader import LocalFile
from tests.support.sample_files import (
    COMPRESS,
    KINDS,
    drain,
    outcomes,
    parquet,
    sample,
    state_after,
    with_error_messages,
    with_error_types,
)


def states(dataset):
    """What a pass gives, and the state before each element and after the last."""
    found = []
    with dataset.open() as iterator:
        saved = [iterator.save()]
        while True:
            try:
                found.append(next(iterator))
            except StopIteration:
                return found, saved
            except ap.DataError as error:
                found.append(error.with_traceback(None))
            saved.append(iterator.save())


def assert_resumes(dataset, trickle):
    trickle(1 << 20)
    whole = with_error_messages(outcomes(dataset))
    trickle(300)
    found, saved = states(dataset)
    assert with_error_messages(found) == whole
    for count, state in enumerate(saved):
        trickle([50, 1 << 20][count % 2])
        # After a read that raised, the state stands before the error.
        first = count - 1 if count and isinstance(found[count - 1], Exception) else count
        assert with_error_messages(outcomes(dataset, state)) == whole[first:]


@pytest.mark.parametrize("kind", KINDS)
def test_at_every_position_of_several_files(write, trickle, kind):
    (read, first, records), (_, second, more) = sample(kind, 12), sample(kind, 5, seed=1)
    dataset = read([write(first), write(second if kind == "parquet" else COMPRESS["gzip"](second))])
    assert list(dataset) == records + more
    assert_resumes(dataset, trickle)


@pytest.mark.parametrize("kind", ["text", "csv", "tfrecord", "tar"])
def test_around_refused_records_and_a_broken_file(write, trickle, kind):
    read, data, _ = sample(kind, 10)
    packed = COMPRESS["gzip"](data)
    dataset = read([write(packed[: len(packed) * 2 // 3]), write(b""), write(data)], max_record_bytes=30)
    assert with_error_types(outcomes(dataset)).count(ap.DataError) > 2
    assert_resumes(dataset, trickle)


ARRANGEMENTS = {
    "interleave": lambda pattern, read: ap.list_files(pattern).interleave(read, 2, 2),
    "shuffles": lambda pattern, read: (
        ap.list_files(pattern).shuffle(seed=0).interleave(read, 2, num_parallel_calls=2).shuffle(4, seed=0)
    ),
    "shard": lambda pattern, read: read(pattern).shard(2, 1).repeat(2).prefetch(3),
    "shard of files": lambda pattern, read: ap.list_files(pattern).shard(2, 0).repeat().flat_map(read).take(11),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"utf-16"}))
def test_under_other_operators(write, trickle, tmp_path, kind, arrangement):
    for number, count in enumerate([4, 1, 4]):
        read, data, _ = sample(kind, count, number)
        write(data if number or kind == "parquet" else COMPRESS["gzip"](data), f"part-{number}")
    assert_resumes(ARRANGEMENTS[arrangement](tmp_path / "part-*", read), trickle)


def test_sixteen_files_and_a_large_shuffle_make_a_small_state(write, tmp_path):
    for number in range(16):
        lines = (f"{number} {line} {'x' * (line % (9 + number))}\n" for line in range(12_000 + 99 * number))
        write("".join(lines), f"train-{number:05}-of-00016.txt")
    files = ap.list_files(tmp_path / "train-*").shuffle(seed=0)
    lines = files.interleave(ap.read_text, 16, num_parallel_calls=ap.AUTOTUNE).shuffle(10_000, seed=0).batch(1000)
    with lines.open() as iterator:
        batches, saved = zip(*((batch, iterator.save()) for batch in itertools.islice(iterator, 190)), strict=True)
    assert max(map(len, saved)) < 4000
    with lines.open(state=saved[-3]) as iterator:
        assert tuple(itertools.islice(iterator, 2)) == batches[-2:]


@pytest.mark.parametrize("kind", ["text", "csv", "tfrecord", "fixed", "tar"])
def test_restoring_seeks_and_the_state_is_small(write, monkeypatch, kind):
    read, data, records = sample(kind, 3000 if kind == "tar" else 400)
    times = 1 + (4 << 20) // len(data)
    head = {"csv": len(b"id,word\r\n"), "fixed": 4}.get(kind, 0)
    tail = 3 if kind == "fixed" else 0
    data = data[:head] + data[head : len(data) - tail] * times + data[len(data) - tail :]
    dataset = read(write(data))
    state = state_after(dataset.skip(len(records) * times - 3), 1)
    assert len(state) < 400
    sizes, original = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *args: sizes.append(len(piece := original(*args))) or piece)
    assert outcomes(dataset.skip(len(records) * times - 3), state) == records[-2:]
    assert sum(sizes) < len(data) // 3


@pytest.mark.parametrize("changed", ["a", "b", "c"])
@pytest.mark.parametrize("count", [1, 4])
def test_a_file_of_another_size_is_refused(write, tmp_path, changed, count):
    for name in "abc":
        write("1\n2\n3\n", name)
    state = state_after(ap.read_text(tmp_path / "*"), count)
    path = write("0\n1\n2\n3\n", changed)
    with pytest.raises(ap.CheckpointError, match="read_text") as raised:
        outcomes(ap.read_text(tmp_path / "*"), state)
    assert str(path) in str(raised.value)


@pytest.mark.parametrize("source", [ap.read_text, lambda pattern: ap.list_files(pattern).interleave(ap.read_text, 2)])
def test_the_changed_file_is_named_among_many(write, tmp_path, source):
    for number in range(300):
        write("1\n2\n", f"{number:03}")
    state = state_after(source(tmp_path / "*"), 1)
    assert len(state) < 1000
    path = write("1\n", "137")
    with pytest.raises(ap.CheckpointError, match="another size") as raised:
        outcomes(source(tmp_path / "*"), state)
    assert f": {path} has" in str(raised.value)
    write("1\n", "138")
    with pytest.raises(ap.CheckpointError, match="more than one file from .*130 to .*139"):
        outcomes(source(tmp_path / "*"), state)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("buffer", [1, 5])
def test_an_open_input_of_another_size_is_refused(write, kind, buffer):
    read, data, _ = sample(kind, 6)
    paths = [write(data, "a"), write(data, "b")]
    dataset = ap.from_items(paths).interleave(read, 2).shuffle(buffer, seed=0)
    state = state_after(dataset, 3)
    write(sample(kind, 60).data, "b")
    with pytest.raises(ap.CheckpointError) as raised:
        outcomes(dataset, state)
    assert str(paths[1]) in str(raised.value)


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_many_tiny_files_under_a_shuffle_make_a_small_state(write, scheme):
    paths = [scheme + str(write(f"{'x' * number}\n")) for number in range(250)]
    dataset = ap.from_items(paths).flat_map(ap.read_text).shuffle(200, seed=0)
    state = state_after(dataset, 50)
    assert len(state) < 1800
    assert outcomes(dataset, state) == outcomes(dataset)[50:]


def test_restoring_parquet_reads_no_earlier_row_group(write, monkeypatch):
    rows = [{"id": at, "blob": random.Random(at).randbytes(4000)} for at in range(1000)]
    dataset = ap.read_parquet(write(data := parquet(rows, row_group_size=50)))
    state = state_after(dataset, 990)
    sizes, original = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *args: sizes.append(len(piece := original(*args))) or piece)
    assert outcomes(dataset, state) == rows[990:]
    assert sum(sizes) < len(data) // 5


def test_a_file_that_is_gone_and_other_arguments_are_refused(write):
    path = write("a;b\n1;2\n3;4\n")
    state = state_after(ap.read_csv(path), 1)
    for other in (ap.read_csv(path, delimiter=","), ap.read_csv(path, header=False), ap.read_text(path)):
        with pytest.raises(ap.CheckpointError):
            outcomes(other, state)
    path.unlink()
    with pytest.raises(ap.CheckpointError, match=path.name):
        outcomes(ap.read_csv(path), state)


def test_the_data_may_move_and_the_limit_may_rise(write, tmp_path):
    write("a\nlong line\nb\n", "old/a.txt")
    state = state_after(ap.read_text(tmp_path / "old/*", max_record_bytes=3), 2)
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert outcomes(ap.read_text(tmp_path / "new/*"), state) == ["long line", "b"]


def test_a_missing_file_may_be_put_in_place(write, tmp_path):
    dataset = ap.read_text([write("a\n"), tmp_path / "late", write("c\n")])
    before_the_error, past_it = state_after(dataset, 2), state_after(dataset, 3)
    write("b\nb\n", "late")
    assert outcomes(dataset, before_the_error) == ["b", "b", "c"]
    assert outcomes(dataset, past_it) == []


@pytest.fixture
def outage(monkeypatch):
    """While this list is not empty, a file named `flaky` fails at its 20th byte."""
    active, read = [], LocalFile.read

    def flaky(file, count):
        if active and file._path.endswith("flaky") and file._offset >= 20:
            raise OSError(errno.EIO, "the disk is away")
        return read(file, min(count, 10))

    monkeypatch.setattr(LocalFile, "read", flaky)
    return active


def two_files(write):
    return ap.read_text([write("".join(f"{n:04}\n" for n in range(10)), "flaky"), write("x\ny\nz\nu\nv\nw\n" * 3)])


def test_the_rest_of_a_file_is_tried_again_after_an_outage(write, outage):
    dataset = two_files(write)
    whole = list(dataset)
    outage.append(True)
    state = state_after(dataset, 5)
    outage.clear()
    assert outcomes(dataset, state) == whole[4:]


def test_an_outage_that_was_read_past_stays_so(write, outage):
    dataset = two_files(write).ignore_errors(stage="read_text").shuffle(12, seed=0)
    outage.append(True)
    whole, state = list(dataset), state_after(dataset, 3)
    outage.clear()
    assert len(whole) == 4 + 18
    assert outcomes(dataset, state) == whole[3:]


def test_an_outage_while_restoring_shifts_nothing(write, outage):
    dataset = two_files(write).shuffle(12, seed=0)
    whole, state = list(dataset), state_after(dataset, 3)
    outage.append(True)
    with dataset.open(state=state) as iterator:
        with pytest.raises(OSError, match="the disk is away"):
            next(iterator)
        state = iterator.save()
    outage.clear()
    with dataset.open(state=state) as iterator:
        assert drain(iterator) == whole[3:]
