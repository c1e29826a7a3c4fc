"""The files of a cache on disk, without a pipeline: segments, branches and publishing."""

import errno
import os

import numpy as np
import pytest

from asyncpipe._codec import codec
from asyncpipe._codec.frames import FrameError
from asyncpipe._ops.cache.folder import Folder
from asyncpipe._ops.cache.segments import ROOT, Segment, SegmentReader, SegmentWriter


@pytest.fixture
def cache(tmp_path):
    cache = Folder(tmp_path, bytes(16))
    cache.prepare("first")
    return cache


def store(cache, runs, after=None):
    writer = SegmentWriter(cache.path, after.end if after else 0, after.id if after else ROOT)
    for run in runs:
        writer.add(codec.encode_parts(run), len(run))
        if writer.write_is_due:
            writer.write(writer.take())
    return writer.commit(b"metadata")


def load(cache, segment, position=None):
    reader = SegmentReader(cache.path, segment)
    position = segment.start if position is None else position
    found = []
    try:
        while position < segment.end:
            for frame in reader.read(position, 1 << 20):
                found += frame.elements(False)[position - frame.start :]
                position = frame.end
    finally:
        reader.close()
    return found


def test_a_segment_is_read_from_any_position(cache):
    first = store(cache, [[-1]])
    segment = store(cache, [list(range(n, n + 100)) for n in range(1, 3001, 100)], first)
    for position in 1, 2, 1100, 1101, 3000:
        assert load(cache, segment, position) == list(range(position, 3001))


@pytest.mark.parametrize("writev", ["short", "missing"])
def test_many_large_arrays_survive_any_way_of_writing(cache, monkeypatch, writev):
    if writev == "missing":
        monkeypatch.delattr(os, "writev", raising=False)
    else:
        monkeypatch.setattr(os, "writev", lambda fd, buffers: os.write(fd, b"".join(buffers[:2])[:20_001]), False)
    arrays = [np.full(17_000, n % 256, np.uint8) for n in range(600)]
    assert np.array_equal(load(cache, store(cache, [arrays[:1], arrays[1:]])), arrays)


def test_every_damaged_byte_and_every_cut_of_a_segment_is_noticed(cache):
    segment = store(cache, [["a", 1], [None]])
    path = cache.path / segment.name
    data = path.read_bytes()
    for at in range(len(data)):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(FrameError):
                load(cache, segment)


def test_a_sound_file_under_another_name_is_refused(cache):
    one, other = store(cache, [[1]]), store(cache, [[2]])
    os.replace(cache.path / other.name, cache.path / one.name)
    with pytest.raises(FrameError):
        load(cache, one)


def test_the_longest_branch_is_continued_and_the_first_published_wins(cache):
    assert cache.find_chain() == ([], False)
    trunk = store(cache, [[0]])
    short, long = store(cache, [[1]], trunk), store(cache, [[1, 2]], trunk)
    assert cache.find_chain() == ([trunk, long], False)
    cache.publish(short.id)
    late = store(cache, [[1, 2, 3]], trunk)
    cache.publish(late.id)
    assert cache.find_chain() == ([trunk, short], True)
    assert sorted(os.listdir(cache.path)) == [trunk.name, short.name, "complete", "identity"]


def test_publishing_works_without_hard_links(cache, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    first = store(cache, [[0]])
    cache.publish(first.id)
    cache.publish(store(cache, [[1]]).id)
    assert cache.find_chain() == ([first], True)


def test_no_segment_is_empty_so_no_name_can_shorten_a_pass_unread():
    segment = Segment(6, 5, ROOT, "f" * 16)
    assert Segment.from_name(segment.name) == segment
    assert Segment.from_name(segment._replace(size=0).name) is None


def test_a_pass_with_a_gap_is_not_complete(cache):
    first = store(cache, [[0]])
    second = store(cache, [[1]], first)
    third = store(cache, [[2]], second)
    cache.publish(third.id)
    os.remove(cache.path / second.name)
    assert cache.find_chain() == ([first], False)
    cache.publish(third.id)
    assert cache.find_chain() == ([first], False)


def test_only_the_caches_own_leftovers_are_removed(cache):
    foreign = ["notes.partial", "1.segment", "README"]
    old, recent = "a" * 16 + ".partial", "b" * 16 + ".partial"
    for name in *foreign, old, recent:
        (cache.path / name).write_text("x")
        if name != recent:
            os.utime(cache.path / name, (0, 0))
    cache.prepare("first")
    assert set(os.listdir(cache.path)) == {*foreign, recent, "identity"}
    cache.publish(ROOT)
    assert set(os.listdir(cache.path)) == {*foreign, "identity", "complete"}
    assert cache.find_chain() == ([], True)


def test_neighbours_are_the_other_caches_with_data(cache, tmp_path):
    other = Folder(tmp_path, b"x" * 16)
    (tmp_path / "photos").mkdir()
    assert other.neighbours() == []
    store(cache, [[0]])
    assert other.neighbours() == [(cache.path, "first")]
    assert cache.neighbours() == []
