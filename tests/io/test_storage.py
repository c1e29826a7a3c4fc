"""A pattern gives the same files on every storage, and a listing that fails never passes for an empty folder."""

import functools
import http.server
import os
import threading
from urllib.parse import unquote

import fsspec
import pytest
from aiohttp import web
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractFileSystem

import asyncpipe as ap
from tests.support.sample_files import outcomes, with_error_types

pytestmark = pytest.mark.usefixtures("remote")

NAMES = [
    *("a.txt", "b.txt", ".hidden.txt", "x1.txt", "x[1].txt", "a b&é.txt", "100%.txt", "folder.txt/inner"),
    *("sub/d.txt", "sub/deep/e.txt", "sub/.checkpoints/d.txt", "sub2/d.txt", ".git/d.txt"),
    *("[old]/a.txt", "[old]/n-0", "[old]/n-1", "o/a.txt", "y{1..2}/a.txt"),
]
PATTERNS = {
    "*.txt": ["100%.txt", "a b&é.txt", "a.txt", "b.txt", "x1.txt", "x[1].txt"],
    "[ab].txt": ["a.txt", "b.txt"],
    ".*": [".hidden.txt"],
    "a b*": ["a b&é.txt"],
    "*é*": ["a b&é.txt"],
    "x[1].txt": ["x[1].txt"],
    "x[[]1].*": ["x[1].txt"],
    "*/d.txt": ["sub/d.txt", "sub2/d.txt"],
    "*/deep/*": ["sub/deep/e.txt"],
    "sub/**": ["sub/d.txt", "sub/deep/e.txt"],
    "**/d.txt": ["sub/d.txt", "sub2/d.txt"],
    "s*/**/*.txt": ["sub/d.txt", "sub/deep/e.txt", "sub2/d.txt"],
    "**/.checkpoints/*": ["sub/.checkpoints/d.txt"],
    "[old]/*.txt": ["[old]/a.txt"],
    "[old]/n-{0..1}": ["[old]/n-0", "[old]/n-1"],
    "[no]/*.txt": ["o/a.txt"],
    "{sub2,o}/*": ["sub2/d.txt", "o/a.txt"],
    "y{1..2}/*": ["y{1..2}/a.txt"],
}


class Accounts(MemoryFileSystem):
    """A filesystem with URLs like Azure's, `container@account/name`, whose own paths lack the account."""

    protocol = "accounts"

    def __init__(self, account, **options):
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, url):
        first, _, rest = url.removeprefix("accounts://").lstrip("/").partition("/")
        return f"/{first.partition('@')[0]}/{rest}".rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"account": url.removeprefix("accounts://").partition("/")[0].split("@")[1]}


class Linked(LocalFileSystem):
    """A remote filesystem that has links, as SFTP has."""

    protocol = "linked"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("linked://"))


fsspec.register_implementation("accounts", Accounts)
fsspec.register_implementation("linked", Linked)


class Index(http.server.SimpleHTTPRequestHandler):
    """Serves a local folder with index pages, and logs nothing."""

    def log_message(self, *_):
        pass


@pytest.fixture
def storage(request, write, tmp_path):
    """The start of the URLs of a storage that holds `NAMES`, and its options. Each file holds its name."""
    kind = request.param
    for name in NAMES:
        write(name, f"box/{name}")
    if kind == "s3":
        put, options = request.getfixturevalue("bucket")
        for name in NAMES:
            put(f"box/{name}", name.encode())
        put("box/sub/", b"")
        yield "s3://data/box/", options
    elif kind == "http":
        with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Index, directory=tmp_path)) as server:
            thread = threading.Thread(target=server.serve_forever, args=(0.01,))
            thread.start()
            yield f"http://127.0.0.1:{server.server_port}/box/", {}
            server.shutdown()
            thread.join()
    elif kind in ("memory://box/", "accounts://box@mine/"):
        MemoryFileSystem().pipe({f"/box/{name}": name.encode() for name in NAMES})
        yield kind, {}
        MemoryFileSystem().rm("/box", recursive=True)
    else:
        yield f"{kind}{tmp_path}/box/", {}


@pytest.mark.parametrize(
    "storage", ["", "file://", "linked://", "memory://box/", "accounts://box@mine/", "s3", "http"], indirect=True
)
def test_every_storage_gives_the_same_files(bucket, storage):
    start, options = storage
    is_web = start.startswith("http")
    for pattern, expected in PATTERNS.items():
        if is_web and "y{" in pattern:  # A web server may answer any URL, so braces are always expanded.
            continue
        found = list(ap.read_text(start + pattern, storage_options=options))
        assert found == expected or (is_web and sorted(found) == expected), pattern  # URLs sort with their escapes.
        listed = list(ap.list_files(start + pattern, storage_options=options))
        assert sorted(map(unquote if is_web else str, listed)) == sorted(start + name for name in expected), pattern
        assert sorted(ap.read_text(listed, storage_options=options)) == sorted(expected), pattern
    no_matches = ap.read_text([start + "no/*", start + "a.txt/*"], storage_options=options)
    assert with_error_types(outcomes(no_matches)) == [FileNotFoundError] * 2


@pytest.mark.parametrize("storage", ["file://", "http"], indirect=True)
def test_percent_escapes(storage):
    start, _ = storage
    assert list(ap.read_text([start + "%5Bold%5D/*.txt", start + "a%20b*"])) == ["[old]/a.txt", "a b&é.txt"]


@pytest.mark.parametrize("scheme", ["", "file://", "linked://"])
def test_links_are_followed_and_a_broken_one_is_an_error(write, tmp_path, scheme):
    (tmp_path / "data/day2").parent.mkdir()
    write("1", "data/day1/part.txt")
    (tmp_path / "data/day2").symlink_to(write("2", "elsewhere/part.txt").parent)
    (tmp_path / "data/day1/more.txt").symlink_to(write("more", "blob"))
    (tmp_path / "data/day1/unrelated.log").symlink_to("nowhere")

    def read(pattern):
        return with_error_types(outcomes(ap.read_text(f"{scheme}{tmp_path}/data/{pattern}")))

    assert read("*/*.txt") == ["more", "1", "2"]
    assert read("**/*.txt") == ["more", "1", FileNotFoundError, "2"]  # The broken link may have been a folder.
    (tmp_path / "blob").unlink()
    (tmp_path / "elsewhere").rename(tmp_path / "unmounted")
    assert read("day1/*.txt") == [FileNotFoundError, "1"]
    assert read("*/part.txt") == ["1", FileNotFoundError]
    with pytest.raises(FileNotFoundError, match="more.txt" if scheme == "linked://" else "link leads to .*blob"):
        list(ap.list_files(f"{scheme}{tmp_path}/data/day1/*.txt"))


def test_a_link_to_a_folder_above_gives_nothing_twice(write, tmp_path):
    write("1", "data/sub/a.txt")
    (tmp_path / "data/sub/up").symlink_to("..")
    assert list(ap.read_text(tmp_path / "data/**/*.txt")) == ["1"]
    write("2", "data/b.txt")
    assert list(ap.read_text(tmp_path / "data/sub/**/*.txt")) == ["1", "2"]


def test_a_local_folder_that_cannot_be_listed_is_an_error(write, tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if "day2" in str(path) or "lost+found" in str(path):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    for name in ("day1", "lost+found"):
        write(name, f"{name}/a.txt")
    monkeypatch.setattr(os, "scandir", scandir)
    assert list(ap.read_text(tmp_path / "**/*.txt")) == ["day1"]
    write("", "day2/a.txt")
    assert with_error_types(outcomes(ap.read_text(tmp_path / "**/*.txt"))) == [PermissionError]


class Busy(Exception):
    """A library's error that carries a response with a Retry-After header."""

    response = type("Response", (), {"headers": {"retry-after": "7"}})


@pytest.mark.parametrize("pattern", ["*/part.txt", "**/*.txt"])
def test_a_failed_listing_of_any_store_is_tried_again_or_raised(retry_pauses, pattern):
    faults = []

    class Flaky(MemoryFileSystem):
        """Raises the next of `faults` when the folder "day2" is listed."""

        protocol = "flaky"
        find = AbstractFileSystem.find
        _strip_protocol = classmethod(lambda cls, url: "/" + url.removeprefix("flaky://").strip("/"))

        def ls(self, path, detail=True, **options):
            if path.endswith("day2") and faults:
                raise faults.pop()
            return super().ls(path, detail, **options)

    fsspec.register_implementation("flaky", Flaky, clobber=True)
    Flaky().pipe({f"/days/day{day}/part.txt": day.encode() for day in "123"})
    dataset = ap.read_text(f"flaky://days/{pattern}", storage_options={"max_retries": 2})
    faults += [Busy(), ConnectionResetError()]
    assert list(dataset) == ["1", "2", "3"]
    assert retry_pauses[1] == 7
    faults += [ConnectionResetError()] * 3
    assert with_error_types(outcomes(dataset)) == [ConnectionError]
    faults.append(PermissionError())
    assert with_error_types(outcomes(dataset)) == [PermissionError]
    Flaky().rm("/days", recursive=True)


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([503], ["1"]),
        ([202], ["1"]),
        ([500] * 2, [ConnectionError]),
        ([403], [PermissionError]),
        ([404] * 2, [OSError]),
    ],
)
def test_a_failed_index_page_is_tried_again_or_raised(server, faults, expected):
    async def index(request, response, data):
        return web.Response(
            text='<a href="day1/"> <a href=day2/> <a href="../"> <a href="?C=N">', content_type="text/html"
        )

    server.files.update({"days/": b"", "days/day1/part.txt": b"1", "days/day2/part.txt": b"2"})
    server.faults += [index, *faults]
    dataset = ap.read_text(f"{server.url}/days/*1/*.txt", storage_options={"max_retries": 1})
    assert with_error_types(outcomes(dataset)) == expected


@pytest.mark.parametrize(
    "build",
    [
        lambda: ap.read_text("*.txt"),
        lambda: ap.read_text([f"{n}.txt" for n in range(9)]),
        lambda: ap.read_text("file://{0..8}.txt"),
        lambda: ap.list_files("*.txt").interleave(ap.read_text, 2),
        lambda: ap.list_files("*.txt").interleave(ap.read_text, 2, executor="thread"),
        lambda: ap.list_files("*.txt").interleave(ap.read_text, 2, executor="process"),
        lambda: ap.read_text("0.txt").repeat(9),
        lambda: ap.read_text("*.txt").cache("cache").with_options(trace="trace.json"),
    ],
)
@pytest.mark.parametrize("lines_before", [0, 1])
def test_a_relative_path_is_fixed_when_the_pass_starts(write, tmp_path, monkeypatch, build, lines_before):
    for folder in ("train", "test"):
        for number in range(9):
            write(folder, f"{folder}/{number}.txt")
    dataset = build().with_options(max_run_length=1)
    monkeypatch.chdir(tmp_path / "train")
    with dataset.open() as iterator:
        lines = [next(iterator) for _ in range(lines_before)]
        monkeypatch.chdir(tmp_path / "test")
        assert [*lines, *iterator] == ["train"] * 9
    assert len(os.listdir()) == 9
    assert list(dataset) == ["test"] * 9
