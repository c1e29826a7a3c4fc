"""`download_dir`: what is fetched once is not fetched again, within the budget, and never gives wrong bytes."""

import errno
import random
import shutil

import pytest

import asyncpipe as ap
from asyncpipe._io.paths import File
from asyncpipe._io.remote import downloads
from asyncpipe._io.remote.downloads import PAGE_BYTES, Copy, DownloadFolder
from tests.support import corpora
from tests.support.corpora import LAYOUTS, layout_id, numbers
from tests.support.http_server import cut, send
from tests.support.sample_files import COMPRESS, KINDS, outcomes, sample, state_after


def usage(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def served_lines(server, folder="a", files=10):
    contents = corpora.contents("text", [1000] * files)
    return ap.read_text([server.add(f"{folder}/{name}", data) for name, data in contents.items()])


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_epoch_of_any_reader_fetches_nothing(kind, server, tmp_path):
    read, data, records = sample(kind, 3000)
    dataset = read([server.add("a", data), server.add("b", b"" if kind == "text" else data)])
    expected = records if kind == "text" else 2 * records
    assert outcomes(dataset.with_options(download_dir=tmp_path)) == expected
    assert server.take_traffic() <= 2 * len(data)
    assert outcomes(dataset.with_options(download_dir=tmp_path)) == expected
    assert (
        outcomes(
            dataset.with_options(download_dir=tmp_path), state_after(dataset.with_options(download_dir=tmp_path), 2000)
        )
        == expected[2000:]
    )
    assert {request.method for request in server.requests} == {"HEAD"}


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_ranks_share_it_in_any_order(layout, server, tmp_path):
    dataset, size = corpora.on_server(server, tmp_path, layout[0], [700] * 8, 500, layout[1])
    dataset = dataset.with_options(download_dir=tmp_path / "copies").block_shuffle(seed=0, lanes=4)
    for epoch, most in (0, 1.2 * size), (1, 0):
        assert sorted(n for rank in range(4) for n in numbers(dataset.shard(4, rank), epoch=epoch)) == list(range(5600))
        assert server.take_traffic() <= most


def test_building_an_index_fills_it_and_workers_use_it(server, tmp_path, user_cache):
    url = server.add("a", corpora.encode("text", range(3000)))
    assert len(ap.read_text(url, index=True).with_options(download_dir=tmp_path)) == 3000
    server.take_traffic()
    inner = ap.from_items([url]).interleave(ap.read_text, 1, executor="process")
    assert numbers(inner.with_options(download_dir=tmp_path)) == list(range(3000))
    assert server.take_traffic() == 0


def test_it_is_a_speed_setting_that_states_and_caches_do_not_notice(server, tmp_path):
    plain = served_lines(server, files=2)
    kept = plain.with_options(download_dir=tmp_path / "copies", download_budget=150_000)
    rest = list(plain)[1500:]
    assert outcomes(kept, state_after(plain, 1500)) == outcomes(plain, state_after(kept, 1500)) == rest
    for dataset in plain, kept:
        assert numbers(dataset.cache(tmp_path / "cache")) == list(range(2000))
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_a_changed_object_is_fetched_again_and_replaces_its_copy(server, tmp_path):
    lines = ap.read_text(server.add("a", b"old\n")).with_options(download_dir=tmp_path)
    assert list(lines) == ["old"]
    server.add("a", b"new\n")
    assert list(lines) == ["new"]
    assert len(list(tmp_path.glob("*.copy"))) == 1
    server.tags = False
    for text in "one", "two":
        server.add("a", f"{text}\n".encode())
        with pytest.warns(ap.PipelineWarning, match="without an ETag"):
            assert list(lines) == [text]


def test_a_new_signature_names_the_same_object_and_another_query_does_not(server, tmp_path):
    url = server.add("a", b"a\n")
    signed = [("?id=1&X-Amz-Signature=a", 1), ("?id=1&X-Amz-Signature=b", 0), ("?id=1&sv=1&st=2&sig=c", 0)]
    for query, fetches in [*signed, ("?id=2", 1), ("?st=CA", 1), ("?st=NY", 1)]:
        with ap.read_text(url + query).with_options(download_dir=tmp_path).open() as iterator:
            assert list(iterator) == ["a"]
        assert sum(request.method == "GET" for request in server.requests) == fetches
        server.take_traffic()


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_copy_is_fetched_again(seed, server, tmp_path):
    lines = served_lines(server, files=2).with_options(download_dir=tmp_path)
    assert numbers(lines) == list(range(2000))
    rng = random.Random(seed)
    first, second = (path.read_bytes() for path in sorted(tmp_path.glob("*.copy")))
    at = rng.choice([rng.randrange(64), rng.randrange(64, 200), rng.randrange(100_000)])
    spoilt = [first[:at] + bytes([first[at] ^ 1]) + first[at + 1 :], first[:at], second, first + b"more"][seed % 4]
    min(tmp_path.glob("*.copy")).write_bytes(spoilt)
    (tmp_path / "asyncpipe-downloads.ledger").write_bytes(b"\0" * seed * 4)
    server.take_traffic()
    assert numbers(lines) == list(range(2000))
    assert 0 < server.take_traffic() <= 101_000
    assert (numbers(lines), server.take_traffic()) == (list(range(2000)), 0)


@pytest.mark.parametrize("files", [1, 10])
def test_it_keeps_to_the_budget_and_still_saves_traffic(files, server, tmp_path):
    size = 101_000 * files
    (tmp_path / "notes").write_text("mine")
    lines = served_lines(server, files=files).with_options(download_dir=tmp_path, download_budget=size // 2)
    for most in size, 0.6 * size, 0.6 * size:
        assert numbers(lines) == list(range(1000 * files))
        assert server.take_traffic() <= most
        assert usage(tmp_path) <= size // 2 + 4
    assert numbers(lines.with_options(download_budget=size // 4)) == list(range(1000 * files))
    assert usage(tmp_path) <= size // 4 + 4
    assert (tmp_path / "notes").read_text() == "mine"
    for most in size, 0:
        server.take_traffic()
        assert numbers(lines.with_options(download_budget=2 * size)) == list(range(1000 * files))
        assert server.take_traffic() <= most


def test_the_partitions_of_one_dataset_do_not_evict_each_other(server, tmp_path):
    urls = [server.add(f"table/day={n}/a", corpora.encode("text", range(1000))) for n in range(10)]
    lines = ap.from_items(urls).shuffle(seed=0).flat_map(ap.read_text)
    for epoch, most in enumerate([1_010_000, 530_000, 530_000]):
        assert len(numbers(lines.with_options(download_dir=tmp_path, download_budget=505_000), epoch=epoch)) == 10_000
        assert server.take_traffic() <= most


def test_other_data_gives_way(server, tmp_path):
    for folder in "a", "b":
        lines = served_lines(server, folder).with_options(download_dir=tmp_path, download_budget=1_100_000)
        assert numbers(lines) == list(range(10_000))
        server.take_traffic()
        assert (numbers(lines), server.take_traffic()) == (list(range(10_000)), 0)
        assert usage(tmp_path) <= 1_100_000


def test_the_default_budget_is_half_of_the_free_space(server, tmp_path, monkeypatch):
    free = shutil.disk_usage(tmp_path)._replace(free=600_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: free._replace(free=600_000 - usage(tmp_path)))
    assert len(numbers(served_lines(server).with_options(download_dir=tmp_path))) == 10_000
    assert 280_000 < usage(tmp_path) <= 310_000


def test_a_full_disk_or_an_unusable_folder_costs_only_a_warning(server, tmp_path, write, monkeypatch):
    with pytest.warns(ap.PipelineWarning, match="cannot be written"):
        assert numbers(served_lines(server).with_options(download_dir=write(""))) == list(range(10_000))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Copy, "write", full)
    with pytest.warns(ap.PipelineWarning, match="No space left"):
        assert numbers(served_lines(server).with_options(download_dir=tmp_path)) == list(range(10_000))


def test_errors_cuts_and_encodings_are_as_without_it(server, tmp_path):
    async def encoded(request, response, data):
        response.headers["Content-Encoding"] = "gzip"
        await cut(7)(request, response, data) if len(server.faults) else await send(request, response, data)

    url = server.add("a", COMPRESS["gzip"](b"a\nb\n"))
    server.faults.extend([encoded, encoded])
    for _ in range(2):
        assert list(ap.read_text(url, compression=None).with_options(download_dir=tmp_path)) == ["a", "b"]
    (missing,) = outcomes(ap.read_text(f"{server.url}/gone").with_options(download_dir=tmp_path))
    assert isinstance(missing, FileNotFoundError)


def test_on_s3(bucket, remote, tmp_path, monkeypatch):
    put, options = bucket
    put("copied/a", b"old\n")
    lines = ap.read_text("s3://data/copied/*", storage_options=options).with_options(download_dir=tmp_path)
    assert list(lines) == ["old"]
    put("copied/a", b"new\n")
    assert list(lines) == ["new"]
    monkeypatch.setattr("asyncpipe._io.remote.s3.S3Client.get", None)
    assert list(lines) == ["new"]


def test_a_copy_that_another_reader_is_making_is_not_taken_for_a_cramped_one(tmp_path, monkeypatch):
    copy = Copy(tmp_path, File("http://127.0.0.1/a", size=10 * PAGE_BYTES, version="1"))
    folder = DownloadFolder(tmp_path, None)
    folder.use(copy)
    copy.path.touch()

    def finish_and_lock(path):
        monkeypatch.undo()
        copy.path.unlink()
        DownloadFolder(tmp_path, None).admit(copy, "")
        copy.write(0, bytes(PAGE_BYTES))
        return downloads.wait_for_lock(path)

    monkeypatch.setattr(downloads, "wait_for_lock", finish_and_lock)
    folder.use(copy)
    assert copy.read(0, 1) == bytes(PAGE_BYTES)


def test_the_users_own_files_are_left_alone(server, tmp_path):
    own = {tmp_path / name: name.encode() for name in ("ledger", "ledger.lock", "a.copy", "lock")}
    for path, data in own.items():
        path.write_bytes(data)
    for folder in "a", "b":
        lines = served_lines(server, folder).with_options(download_dir=tmp_path, download_budget=200_000)
        assert numbers(lines) == list(range(10_000))
    assert {path: path.read_bytes() for path in own} == own
