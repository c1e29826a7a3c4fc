"""Where an index is kept, when it is built again, and that a wrong one is never trusted."""

import os
import shutil
import tracemalloc

import pytest

import asyncpipe as ap
from asyncpipe._engine.session import Options, Session
from asyncpipe._index import scan
from asyncpipe._index.folder import BESIDE_DATA
from asyncpipe._io.byte_reader import CancelToken, ReadCancelled
from asyncpipe._sources import read_indexed
from tests.support import corpora
from tests.support.corpora import FORMATS, LAYOUTS, encode, layout_id, number_of, numbers
from tests.support.http_server import cut
from tests.support.sample_files import state_after


@pytest.fixture
def scanned(monkeypatch):
    """`scanned()` gives the names of the files that have been indexed since the last call."""
    names, run = [], scan.FileScan.run

    def noting(self, blank, pack):
        names.append(os.path.basename(self._file.file.path))
        run(self, blank, pack)

    monkeypatch.setattr(scan.FileScan, "run", noting)

    def scanned():
        found, names[:] = sorted(names), []
        return found

    return scanned


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def overwrite_unseen(path, data):
    """Change a file, and keep its size and its time."""
    before = path.stat()
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_true_keeps_it_in_the_users_cache_and_only_new_or_changed_files_are_read(write, tmp_path, user_cache, scanned):
    write("a\nb\n", "0.txt")
    write("c\n", "1.txt")
    lines = ap.read_text(tmp_path / "*.txt", index=True)
    assert (scanned(), os.listdir(user_cache)) == ([], [])
    assert (len(lines), scanned()) == (3, ["0.txt", "1.txt"])
    assert (list(ap.read_text(tmp_path / "1.txt", index=True)), scanned()) == (["c"], [])
    write("d\n", "2.txt")
    os.utime(write("abc\n", "0.txt"), (1, 1))
    assert (list(lines), scanned()) == (["abc", "c", "d"], ["0.txt", "2.txt"])
    assert sorted(os.listdir(tmp_path)) == ["0.txt", "1.txt", "2.txt"]
    assert len(list(user_cache.rglob("*.pack"))) == 3, "the pack of the old version is gone"
    assert (len(ap.read_jsonl(tmp_path / "1.txt", index=True)), scanned()) == (1, ["1.txt"])


def test_true_uses_an_index_beside_the_files_also_after_a_move(tmp_path, user_cache, scanned, server):
    corpora.on_disk(tmp_path, "text", [600, 600])
    assert len(ap.read_text(tmp_path / "data/*", index=tmp_path / "data" / BESIDE_DATA)) == 1200
    scanned()
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved", copy_function=shutil.copy)
    for path in moved.rglob("*"):
        if path.is_file():
            server.add(path.relative_to(tmp_path).as_posix(), path.read_bytes())
    for pattern in tmp_path / "data/*", moved / "*", f"{server.url}/moved/000{{0..1}}.text":
        assert (numbers(ap.read_text(pattern, index=True)), scanned()) == (list(range(1200)), [])
    served = ap.read_text(moved / "*", index=f"{server.url}/moved/{BESIDE_DATA}")
    assert (numbers(served.shuffle(seed=0).take(1200)) != list(range(1200)), scanned()) == (True, [])
    (moved / "0001.text").write_bytes(encode("text", range(5000, 5600)))
    assert (numbers(ap.read_text(moved / "*", index=True))[-1], scanned()) == (5599, ["0001.text"])
    with pytest.warns(ap.PipelineWarning, match="nothing can be written over HTTP"):
        assert numbers(served)[-1] == 5599
    with pytest.warns(ap.PipelineWarning, match="nothing can be written over HTTP"):
        assert len(ap.read_text(tmp_path / "data/*", index=f"{server.url}/mistyped")) == 1200


def test_objects_that_differ_only_in_their_query_or_have_no_version(server, user_cache):
    server.tags = False
    url = server.add("lines", b"a\nb\n")
    assert list(ap.read_text(url, index=True)) == ["a", "b"]
    server.add("lines", b"abc\n")
    assert len(ap.read_text(url, index=True)) == 1
    assert len(ap.read_text(f"{url}?key=SECRET", index=True)) == 1
    assert not any(b"SECRET" in path.read_bytes() for path in user_cache.rglob("*") if path.is_file())


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_it_takes_under_eight_bytes_a_record(layout, tmp_path):
    assert len(corpora.on_disk(tmp_path, layout[0], [1000] * 3, compression=layout[1])) == 3000
    assert stored_bytes(tmp_path / "index") < 5 * 3000


def test_of_parquet_only_the_footers_are_read(server, user_cache):
    data = encode("parquet", range(5000), 400)
    assert len(ap.read_parquet(server.add("a.parquet", data), index=True)) == 5000
    assert server.take_traffic() < int.from_bytes(data[-8:-4], "little") + 8300, "and 8 KiB before it"


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty", "remove", "swap"])
def test_every_damaged_part_is_rebuilt(damage, tmp_path, scanned):
    dataset = corpora.on_disk(tmp_path, "jsonl", [1200, 700])
    expected = numbers(dataset.block_shuffle(seed=0))
    shutil.copytree(tmp_path / "index", tmp_path / "sound")
    parts = sorted(path for path in (tmp_path / "sound").iterdir() if path.stat().st_size)
    for part, other in zip(parts, parts[1:] + parts[:1], strict=True):
        data = part.read_bytes()
        for at in range(5, len(data), len(data) // 6) if damage == "flip" else [len(data) // 2]:
            shutil.rmtree(tmp_path / "index")
            shutil.copytree(tmp_path / "sound", tmp_path / "index")
            flipped = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
            spoilt = {"flip": flipped, "truncate": data[:at], "swap": other.read_bytes()}.get(damage, b"")
            (tmp_path / "index" / part.name).write_bytes(spoilt)
            if damage == "remove":
                (tmp_path / "index" / part.name).unlink()
            scanned()
            assert (len(dataset), numbers(dataset.block_shuffle(seed=0))) == (1900, expected)
            assert len(scanned()) <= 1
            assert (numbers(dataset), scanned()) == (list(range(1900)), [])


@pytest.mark.parametrize(
    ("part", "kept", "size"), [("*.pack", 9, 1 << 25), ("*contents", 0, 1 << 25), ("*contents", 9, 1 << 27)]
)
def test_a_damaged_size_is_refused_in_little_memory(part, kept, size, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncpipe._index.layout._MAX_TABLE_BYTES", 1 << 26)
    dataset = corpora.on_disk(tmp_path, "text", [9])
    assert len(dataset) == 9
    (path,) = (tmp_path / "index").glob(part)
    os.truncate(path, kept)
    os.truncate(path, size)  # The rest is a hole, so a pack's table seems to begin at its start.
    if part == "*.pack":
        (tmp_path / "index/v1-contents").unlink()
    tracemalloc.start()
    try:
        assert len(dataset) == 9
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20


def test_a_page_that_unpacks_well_must_still_match_its_checksum(tmp_path, scanned):
    dataset = corpora.on_disk(tmp_path, "text", [9])
    assert (len(dataset), scanned()) == (9, ["0000.text"])
    (pack,) = (tmp_path / "index").glob("*.pack")
    pack.write_bytes(bytes(8) + pack.read_bytes()[8:])
    assert (numbers(dataset), scanned()) == (list(range(9)), ["0000.text"])


def test_a_few_records_need_only_a_small_part_of_the_index(write, tmp_path, server):
    path = write("".join(f"{number}\n" for number in range(200_000)), "data/lines")
    assert len(ap.read_text(path, index=tmp_path / "index")) == 200_000
    for part in (tmp_path / "index").iterdir():
        server.add(f"index/{part.name}", part.read_bytes())
    assert ap.read_text(path, index=f"{server.url}/index").skip(150_000).take(1).peek() == ["150000"]
    assert 0 < server.take_traffic() < stored_bytes(tmp_path / "index") / 5


def test_the_index_may_be_removed_under_a_pass(tmp_path):
    with corpora.on_disk(tmp_path, "text", [20_000] * 3).open() as iterator:
        assert number_of(next(iterator)) == 0
        shutil.rmtree(tmp_path / "index")
        assert list(map(number_of, iterator)) == list(range(1, 60_000))


@pytest.mark.parametrize("format", ["text", "jsonl", "tfrecord", "tar", "parquet"])
def test_a_change_that_keeps_the_size_and_the_time_is_an_error_once(format, tmp_path):
    dataset = corpora.on_disk(tmp_path, format, [50])
    path = tmp_path / "data" / f"0000.{format}"
    if format == "parquet":
        old, new = (
            corpora.parquet([{"text": f"{n + first:09}"} for n in range(50)], compression=None) for first in (0, 50)
        )
        path.write_bytes(old)
    else:
        new = encode(format, range(50, 100))
    assert len(dataset) == 50
    overwrite_unseen(path, new)
    with pytest.raises(ap.DataError, match=f"0000.{format}: the file has changed or been damaged since it was indexed"):
        numbers(dataset)
    assert numbers(dataset) == list(range(50, 100))


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
@pytest.mark.parametrize("place", ["disk", "server"])
def test_a_file_that_changes_under_a_pass_is_named(layout, place, tmp_path, server):
    format, compression = layout
    name, other = f"0003.{format}", encode(format, range(9000, 9500), 1000, compression)
    if place == "disk":
        dataset = corpora.on_disk(tmp_path, format, [500] * 4, 1000, compression)
    else:
        dataset, _ = corpora.on_server(server, tmp_path, format, [500] * 4, 1000, compression)
    with dataset.open() as iterator:
        found = [number_of(next(iterator))]
        if place == "disk":
            (tmp_path / "data" / name).write_bytes(other)
        server.add(name, other)
        with pytest.raises(ap.DataError, match=f"{name}.* changed"):
            found.extend(map(number_of, iterator))
    assert found == list(range(len(found)))


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_changes_under_a_state_is_named_and_a_move_is_no_change(format, tmp_path):
    dataset = corpora.on_disk(tmp_path, format, [100] * 40).block_shuffle(seed=0)
    state, expected = state_after(dataset, 1000), numbers(dataset)[1000:]
    assert len(state) < 1000
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved", copy_function=shutil.copy)
    elsewhere = corpora.reader(format, moved / "*", index=tmp_path / "other").block_shuffle(seed=0)
    assert numbers(elsewhere, state=state) == expected
    (moved / f"0017.{format}").write_bytes(encode(format, [*range(1700, 1750), 9999, *range(1751, 1800)]))
    with pytest.raises(ap.CheckpointError, match=f"0017.{format} has other records"):
        numbers(elsewhere, state=state)


def test_a_read_that_fails_while_indexing_is_not_kept_as_damage(server, tmp_path):
    url = server.add("lines", b"a\n" * 50_000)
    lines = ap.read_text(url, index=tmp_path / "index", storage_options={"max_retries": 1})
    sample = [None] * 4  # These requests come before that of the scan.
    server.faults.extend([*sample, cut(1000, lambda: server.add("lines", b"b\n" * 50_001))])
    with pytest.raises(ap.DataError, match="changed"):
        len(lines)
    server.faults.extend([*sample, 503, 503])
    with pytest.raises(ConnectionError):
        len(lines)
    assert list(lines) == ["b"] * 50_001


def test_progress_shows_on_a_terminal(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    assert len(corpora.on_disk(tmp_path / "a", "text", [9, 9])) == 18
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert len(corpora.on_disk(tmp_path / "b", "text", [9, 9])) == 18
    assert "indexing 2 files: 100%" in capsys.readouterr().err


def test_an_entry_with_a_failure_serves_no_copy(write, tmp_path):
    lines = [b"%09d\n" % (10**8 + n) for n in range(20_000)]
    raw = write(b"".join([*lines[:5000], b"{________\n", *lines[5001:]]), "raw/a.jsonl")
    assert len(ap.read_jsonl(raw, index=tmp_path / "index")) == 20_000
    mended = write(b"".join(lines), "mended/a.jsonl")
    assert list(ap.read_jsonl(mended, index=tmp_path / "index")) == list(range(10**8, 10**8 + 20_000))


def test_the_index_is_never_read_as_data(write, tmp_path):
    write("a\nb\n", "data/0")
    for pattern, place in ("data/**", "data/index"), ("data/*", "data"):
        lines = ap.read_text(tmp_path / pattern, index=tmp_path / place)
        assert [len(lines), list(lines)] == [2, ["a", "b"]]
    with pytest.raises(FileNotFoundError, match="Only the files of the index match"):
        len(ap.read_text(tmp_path / "data/index/**", index=tmp_path / "data/index"))


def test_copies_at_one_path_with_other_times_do_not_undo_each_others_entries(tmp_path, scanned):
    dataset = corpora.on_disk(tmp_path, "text", [9])
    for seconds in 1, 2, 1, 2:
        os.utime(tmp_path / "data/0000.text", (seconds, seconds))
        assert len(dataset) == 9
    assert len(scanned()) == 2


def test_a_state_notices_other_values_under_the_same_footer_or_between_the_same_ends(write, tmp_path):
    rows = [{"x": n / 7} for n in range(1000)]
    fixed = bytes(100_000) + b"%b" + bytes(100_000)
    for read, old, new in [
        (ap.read_parquet, *(corpora.parquet(table, compression=None) for table in (rows, rows[::-1]))),
        (
            lambda path, index: ap.read_fixed_length(path, 1000, index=index),
            *(fixed % (byte * 17_000_000) for byte in (b"a", b"b")),
        ),
    ]:
        dataset = read(write(old, "data"), index=tmp_path / "index")
        state = state_after(dataset, 500)
        os.utime(write(new, "data"), (1, 1))
        with pytest.raises(ap.CheckpointError, match="data has other records"):
            next(iter(dataset.open(state=state)))


def test_a_catalog_whose_stage_closed_as_it_was_finished_is_not_given_to_the_next(monkeypatch):
    closing = CancelToken()

    def catalog(readers, session, cancel_token):
        closing.set()
        return cancel_token

    monkeypatch.setattr(read_indexed, "Catalog", catalog)
    catalogs, session = read_indexed._Catalogs(), Session(Options(), 0, 0, {})
    with pytest.raises(ReadCancelled):
        catalogs.open((), session, closing)
    catalogs.open((), session, CancelToken()).check()
