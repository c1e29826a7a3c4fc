"""`list_files`, and the patterns that it shares with the readers."""

import asyncio
import os
import threading
import time
from pathlib import Path

import pytest

import asyncpipe as ap
from asyncpipe._io.byte_reader import ReadCancelled
from asyncpipe._sources import list_files
from tests.support.helpers import until
from tests.support.sample_files import outcomes, state_after, with_error_types


@pytest.fixture
def tree(write, tmp_path, monkeypatch):
    names = ["b.txt", "a.txt", ".hidden.txt", "c.csv", "sub/d.txt", "sub/deep/e.txt", "old [1]/é f.txt", "x[1].txt"]
    for name in [*names, "x1.txt", "y{1..2}", "s-08", "s-09", "s-10", "n9", "n10", "folder.txt/inner"]:
        write(name, name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("?.txt", ["a.txt", "b.txt"]),
        ("*.txt", ["a.txt", "b.txt", "x1.txt", "x[1].txt"]),
        ("sub/**/*.txt", ["sub/d.txt", "sub/deep/e.txt"]),
        ("sub/**", ["sub/d.txt", "sub/deep/e.txt"]),
        ("s-{08..10}", ["s-08", "s-09", "s-10"]),
        ("n{9..10}", ["n10", "n9"]),
        ("{b,c}.*", ["b.txt", "c.csv"]),
        ("x[1].txt", ["x[1].txt"]),
        ("x[12].txt", ["x1.txt"]),
        ("y{1..2}", ["y{1..2}"]),
        ("old [1]/*.txt", ["old [1]/é f.txt"]),
        (["c.csv", Path("b.txt"), "[ab].txt"], ["a.txt", "b.txt", "c.csv"]),
    ],
)
def test_patterns(tree, patterns, expected):
    assert [Path(path).as_posix() for path in ap.list_files(patterns)] == expected


def test_readers_keep_the_order_given(tree):
    assert list(ap.read_text(["n{9..10}", "[ab].txt", "a.txt"])) == ["n9", "n10", "a.txt", "b.txt", "a.txt"]


def test_home(tree, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "old [1]"))
    assert list(ap.list_files("~/*.txt")) == [str(tmp_path / "old [1]" / "é f.txt")]
    assert list(ap.read_text(Path("~/é f.txt"))) == ["old [1]/é f.txt"]


@pytest.mark.parametrize(
    ("patterns", "named"), [("*.no", r"\*.no"), ("no", "no"), ("s-{08..11}", "s-11"), (["a.txt", "z*"], r"z\*")]
)
def test_no_match_raises_when_read_not_when_built(tree, patterns, named):
    files = ap.list_files(patterns)
    for dataset in (files, files.shuffle(seed=0), files.shard(2, 1)):
        with pytest.raises(FileNotFoundError, match=named):
            list(dataset)


def test_a_missing_file_is_one_error_and_the_next_is_read(tree):
    found = outcomes(ap.read_text(["a.txt", "no.txt", "*.no", "sub", "b.txt"]))
    assert with_error_types(found) == ["a.txt", FileNotFoundError, FileNotFoundError, IsADirectoryError, "b.txt"]
    assert repr(os.path.join("sub", "*")) in str(found[3])


def test_an_inner_listing_that_fails_is_one_element(tree):
    files = ap.from_items(["a.*", "*.no", "b.*"]).flat_map(ap.list_files)
    assert with_error_types(outcomes(files)) == ["a.txt", FileNotFoundError, "b.txt"]


@pytest.mark.parametrize("pattern", ["{0..99999}-{0..99999}", "{a,b}" * 40, "{0..9999999}.{a,b}"])
def test_ranges_and_choices_are_bounded(pattern):
    with pytest.raises(ValueError, match="more than"):
        list(ap.list_files(pattern))


def test_each_pass_lists_anew(tree, write):
    files = ap.list_files("*.csv")
    assert list(files) == ["c.csv"]
    write("", "d.csv")
    assert list(files) == ["c.csv", "d.csv"]


@pytest.mark.parametrize("arrange", [lambda files: files, lambda files: files.shuffle(seed=1).shard(2, 0)])
def test_resumes_at_every_position(tree, arrange):
    files = arrange(ap.list_files("**/*.txt"))
    whole = list(files)
    assert len(whole) >= 4
    for count in range(len(whole) + 1):
        assert outcomes(files, state_after(files, count)) == whole[count:]


@pytest.mark.parametrize(
    ("name", "message"), [("new.txt", "were 4 files and are now 5"), ("b.txt", "b.txt has another size")]
)
def test_changed_files_are_refused(tree, write, name, message):
    state = state_after(ap.list_files("*.txt"), 1)
    write("something longer", name)
    with pytest.raises(ap.CheckpointError, match=message):
        outcomes(ap.list_files("*.txt"), state)


async def test_closing_cancels_a_listing_and_waits_for_it(monkeypatch):
    started, cancelled = threading.Event(), threading.Event()

    def endless_listing(patterns, storage):
        started.set()
        try:
            while True:
                storage.cancel_token.check()
                time.sleep(0.001)
        except ReadCancelled:
            cancelled.set()
            raise

    monkeypatch.setattr(list_files, "list_existing", endless_listing)
    async with ap.list_files("*").with_options(close_timeout=600).open() as paths:
        read = asyncio.ensure_future(anext(paths))
        await until(started.is_set)
        read.cancel()
        await asyncio.wait([read])
    assert cancelled.is_set()
