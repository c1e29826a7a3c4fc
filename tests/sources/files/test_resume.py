import errno
import shutil

import psutil
import pytest

import asyncpipe as ap
from asyncpipe.sources.files.local import LocalFile
from tests.sources.files.samples import COMPRESS, KINDS, drain, outcomes, sample, shapes, state_after, told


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
    whole = told(outcomes(dataset))
    trickle(300)
    found, saved = states(dataset)
    assert told(found) == whole
    for count, state in enumerate(saved):
        trickle([50, 1 << 20][count % 2])
        # After a read that raised, the state stands before the error.
        first = count - 1 if count and isinstance(found[count - 1], Exception) else count
        assert told(outcomes(dataset, state)) == whole[first:]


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
    assert shapes(outcomes(dataset)).count(ap.DataError) > 2
    assert_resumes(dataset, trickle)


def test_under_an_interleave_and_a_shuffle(write, trickle, tmp_path):
    for number in range(4):
        write(sample("text", 6, number).data, f"{number}.txt")
    lines = ap.list_files(tmp_path / "*.txt").shuffle(seed=0).interleave(ap.read_text, 3, num_parallel_calls=2)
    assert_resumes(lines.shuffle(5, seed=0), trickle)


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
    dataset = two_files(write).ignore_errors().shuffle(12, seed=0)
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


@pytest.mark.parametrize("kind", ["text", "parquet"])
async def test_leaving_in_mid_file_closes_it(write, kind):
    read, data, _ = sample(kind, 20_000)
    path = write(data)
    async with read(path).with_options(max_run_length=1).open() as iterator:
        await anext(iterator)
        assert str(path) in [file.path for file in psutil.Process().open_files()]
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_a_later_error_names_the_file(write):
    paths = [write("1\n"), write("x\n"), write("3\n")]
    with pytest.raises(ValueError, match="invalid literal") as raised:
        list(ap.read_text(paths).map(int))
    assert str(paths[1]) in raised.value.__notes__[0]
