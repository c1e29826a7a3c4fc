"""`shard`."""

import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.marks import Mark
from tests.ops.helpers import SOURCES, recorded, warned


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("calls_at_once", [None, 2])
def test_a_shard_does_not_compute_the_others_maps(source, calls_at_once):
    calls = []
    assert list(recorded(source(100), calls, calls_at_once).shard(4, 1)) == sorted(calls) == list(range(1, 100, 4))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("remainder", "expected"),
    [("keep", [[0, 2, 4], [1, 3]]), ("drop", [[0, 2], [1, 3]]), ("pad", [[0, 2, 4], [1, 3, 4]])],
)
def test_ranks_stay_in_step(source, remainder, expected):
    assert [list(source(5).shard(2, rank, remainder=remainder)) for rank in range(2)] == expected


@pytest.mark.parametrize(
    "hazard",
    [
        lambda ds: ds.shuffle(),
        lambda ds: ds.shuffle(4),
        lambda ds: ds.random_map(lambda x, rng: x),
        lambda ds: ds.map(abs, 2, sloppy=True),
        lambda ds: ds.interleave(range, 2, sloppy=True),
        lambda ds: ds.ignore_errors(),
    ],
)
def test_a_shard_is_refused_where_ranks_could_overlap(hazard):
    with pytest.raises(ValueError, match="shard cannot follow"):
        hazard(ap.range(9)).map(abs).shard(2, 0)


@pytest.mark.parametrize(
    "files",
    [
        lambda folder: ap.list_files(folder / "*"),
        lambda folder: ap.list_files(folder / "*").shuffle(seed=0),
        lambda folder: ap.list_files(folder / "*").filter(bool),
        lambda folder: ap.from_items(sorted(folder.iterdir())),
    ],
)
@pytest.mark.parametrize("steps", [lambda ds: ds, lambda ds: ds.repeat().take(10)])
def test_a_rank_with_no_file_warns(tmp_path, files, steps):
    for name in "ab":
        (tmp_path / name).write_text("1\n")

    def rank(index, **how):
        return warned(steps(files(tmp_path).shard(4, index, **how).interleave(ap.read_jsonl, 2)))

    found, (message,) = rank(3)
    assert found == [] and "shard(4, 3) gives this rank no file, since there are only 2" in message
    assert rank(1)[1] == rank(3, remainder="pad")[1] == []


def test_a_listing_is_known_to_be_files_but_strings_in_memory_are_not(tmp_path):
    (tmp_path / "a").write_text("1\n")
    found, (message,) = warned(ap.list_files(tmp_path / "*").shard(2, 1))
    assert found == []
    assert "gives this rank no file" in message
    assert warned(ap.from_items(["a"]).shard(2, 1)) == ([], [])
    assert warned(ap.list_files(tmp_path / "*").flat_map(ap.read_jsonl).shard(2, 1)) == ([], [])


@pytest.mark.parametrize(("input_position", "is_sound"), [(8, True), (9, False)])
def test_a_mark_whose_input_stands_beyond_its_next_row_is_refused(input_position, is_sound):
    node = ap.from_iterable(lambda: range(50), replayable=True).shard(4, 0)._node
    assert node.state_is_consistent(Mark(2, (Mark(input_position), 0))) is is_sound
