"""A listing stops at once when its pass closes, whichever part of the work it has reached."""

import contextlib
import sys

import fsspec
import pytest

from asyncpipe._io.byte_reader import CancelToken, ReadCancelled
from asyncpipe._io.paths import is_not_hidden
from asyncpipe._io.storage import Storage, expand, list_existing, list_recursively

COUNT = 600
MOMENTS = 25


class Session:
    folder = ""


def existing(pattern, storage):
    return list_existing([pattern], storage)


def descendants(folder, storage):
    return list_recursively(folder, storage, is_not_hidden)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The same tree on disk and in memory: one folder with many files, and many folders with one."""
    root = tmp_path_factory.mktemp("tree")
    memory = fsspec.filesystem("memory")
    for number in range(COUNT):
        memory.pipe(f"{root}/flat/{number}.txt", b"")
        for path in (root / "flat" / f"{number}.txt", root / "nested" / str(number) / "a.txt"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    yield root
    memory.rm(str(root), recursive=True)


def count_calls(work, cancel_at=None):
    """How many calls asyncpipe's code makes in `work(storage)`, if the token is set after `cancel_at` of them."""
    token = CancelToken()
    calls = 0

    def profile(frame, event, _):
        nonlocal calls
        if event in ("call", "c_call") and frame.f_globals["__name__"].startswith("asyncpipe"):
            calls += 1
            if calls == cancel_at:
                token.set()

    sys.setprofile(profile)
    try:
        with contextlib.suppress(ReadCancelled):
            work(Storage(Session(), {}, token))
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    ("list_files", "pattern"),
    [
        (existing, "ROOT/flat/*.txt"),
        (existing, "ROOT/**/*.txt"),
        (existing, "ROOT/nested/*/a.txt"),
        (existing, "ROOT/nested/*/**"),
        (existing, "ROOT/flat/{0..599}.txt"),
        (existing, "file://ROOT/flat/*.txt"),
        (existing, "memory://ROOT/flat/*.txt"),
        (expand, "http://127.0.0.1:1/{0..5000}.txt"),
        (descendants, "ROOT"),
        (descendants, "file://ROOT"),
        (descendants, "memory://ROOT"),
    ],
)
def test_little_is_done_after_the_token_is_set(root, list_files, pattern):
    def work(storage):
        assert len(list_files(pattern.replace("ROOT", str(root)), storage)) >= COUNT

    count_calls(work)  # This one includes imports.
    whole = count_calls(work)
    for moment in range(1, whole, whole // MOMENTS):
        assert count_calls(work, moment) - moment < COUNT // 4
