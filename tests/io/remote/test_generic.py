"""Reading from fsspec filesystems other than HTTP and S3."""

import io
import zipfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

import asyncpipe as ap
from tests.support.sample_files import KINDS, outcomes, sample, state_after, with_error_types


@pytest.fixture
def memory(remote):
    fs = fsspec.filesystem("memory")
    yield fs
    fs.rm("/data", recursive=True)


@pytest.mark.parametrize("kind", KINDS)
def test_reads_and_resumes(memory, kind):
    read, data, records = sample(kind, 30)
    memory.pipe("/data/a", data)
    assert list(read("memory://data/a")) == records
    assert outcomes(read("memory://data/*"), state_after(read("memory://data/*"), 11)) == records[11:]


def test_two_iterators_share_no_position(memory):
    lines = [str(number) for number in range(200_000)]
    memory.pipe("/data/a", "\n".join(lines).encode())
    dataset = ap.read_text("memory://data/a")
    assert list(dataset.zip(dataset)) == list(zip(lines, lines, strict=True))


def test_another_thread_may_move_the_position_of_a_file_in_memory(memory, monkeypatch):
    memory.pipe("/data/a", b"a\nb\n")
    monkeypatch.setattr(MemoryFile, "read", lambda file, count: file.seek(2) and io.BytesIO.read(file, count))
    assert ap.read_text("memory://data/a").peek() == ["a", "b"]


def test_listed_urls_can_be_read(memory, write, tmp_path):
    memory.pipe({"/data/b": b"2", "/data/a": b"1", "/data/sub/c": b"3"})
    assert list(ap.list_files("memory://data/*")) == ["memory://data/a", "memory://data/b"]
    write("x", "a.txt")
    assert list(ap.list_files(f"{tmp_path.as_uri()}/*.txt").flat_map(ap.read_text)) == ["x"]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("in/z.txt", "zipped")
    memory.pipe("/data/a.zip", archive.getvalue())
    assert list(ap.list_files("zip://in/*.txt::memory://data/a.zip").flat_map(ap.read_text)) == ["zipped"]


@pytest.mark.parametrize(("new", "expected"), [(None, ["a", "b", "c"]), (b"x\ny\nz\n", ["a", ap.DataError])])
def test_a_broken_read_goes_on_from_its_offset(memory, monkeypatch, new, expected):
    memory.pipe("/data/a", b"a\nb\nc\n")
    broken = []

    class Flaky(io.BytesIO):
        """Gives two bytes at a time, and fails once after the first two."""

        def read(self, count):
            if self.tell() == 2 and not broken:
                broken.append(True)
                if new:
                    memory.pipe("/data/a", new)
                raise ConnectionResetError
            return super().read(2)

    monkeypatch.setattr(MemoryFileSystem, "open", lambda fs, path, mode: Flaky(fs.store[path].getvalue()))
    monkeypatch.setattr(memory, "pipe", lambda path, data: memory.store[path].__init__(memory, path, data))
    assert with_error_types(outcomes(ap.read_text("memory://data/a"))) == expected


def test_an_unknown_scheme_and_a_missing_file():
    found = outcomes(ap.read_text(["nosuch://a", "memory://nowhere"]))
    assert with_error_types(found) == [OSError, FileNotFoundError]
    assert "nosuch" in str(found[0])
