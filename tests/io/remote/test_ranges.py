"""Remote Parquet, which is read in ranges: what is fetched, with how many requests, and through which faults."""

import asyncio
import io
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import asyncpipe as ap
from asyncpipe._formats.parquet import files, reader
from tests.support.http_server import cut, s3_options, send, stall, wait_for_idle_io_loop
from tests.support.sample_files import outcomes, state_after, with_error_types

TAIL_BYTES = 1 << 16


def stored(table, **options):
    buffer = io.BytesIO()
    pq.write_table(table, buffer, compression="none", use_dictionary=False, write_statistics=False, **options)
    return buffer.getvalue()


BLOBS = [bytes([number % 256]) * 4000 for number in range(600)]
TABLE = pa.table({"id": range(600), "near": range(600), "blob": BLOBS, "far": range(600)})
DATA = stored(TABLE, row_group_size=100)
IDS = TABLE.select(["id"]).to_pylist()


class CountingFileSystem(AbstractFileSystem):
    """Has `DATA` at every path, behind fsspec's usual read-ahead cache. `lengths` has the size of each request."""

    protocol = "counting"
    lengths = None

    def info(self, path, **options):
        return {"name": path, "type": "file", "size": len(DATA)}

    def _open(self, path, mode="rb", **options):
        return CountingFile(self, path, mode)


class CountingFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.lengths.append(len(DATA[start:end]))
        return DATA[start:end]


@pytest.fixture(params=["http", "s3", "generic"])
def store(request, server, monkeypatch):
    """A function that reads `DATA` from a store, and one that gives the lengths of the ranges that were fetched."""
    url = server.add("data/a", DATA)
    if request.param == "generic":
        fsspec.register_implementation("counting", CountingFileSystem, clobber=True)
        monkeypatch.setattr(CountingFileSystem, "lengths", [])
        return lambda **options: ap.read_parquet("counting://a", **options), lambda: CountingFileSystem.lengths
    settings = {"storage_options": s3_options(server.url)} if request.param == "s3" else {}
    url = "s3://data/a" if settings else url
    return lambda **options: ap.read_parquet(url, **options, **settings), server.bounded_lengths


def test_only_the_chosen_columns_are_fetched_and_neighbours_share_a_request(store, server):
    read, lengths = store
    assert list(read(columns=["id", "far"])) == TABLE.select(["id", "far"]).to_pylist()
    # `far` lies just before the next group's `id`, and the last one is in the tail.
    assert len(lengths()) == 1 + 6
    assert sum(lengths()) < TAIL_BYTES + 12_000
    assert len(server.offsets()) <= 1 + len(lengths())


def test_all_columns_are_one_stream(store):
    read, lengths = store
    assert list(read()) == TABLE.to_pylist()
    assert lengths() == [TAIL_BYTES, len(DATA) - TAIL_BYTES - len(b"PAR1")]


def test_a_small_file_costs_one_request(server):
    assert len(list(ap.read_parquet(server.add("a", stored(TABLE.slice(0, 200), row_group_size=50))))) == 200
    assert server.offsets() == [0]


def test_restoring_fetches_no_earlier_row_group(server):
    dataset = ap.read_parquet(server.add("a", DATA))
    state = state_after(dataset, 520)
    wait_for_idle_io_loop()
    server.requests.clear()
    assert outcomes(dataset, state) == TABLE.to_pylist()[520:]
    assert sum(server.bounded_lengths()) < len(DATA) // 5


def test_the_requests_for_several_row_groups_are_open_at_once(server):
    all_requests = asyncio.Barrier(6)

    async def together(request, response, data):
        await all_requests.wait()
        await send(request, response, data)

    server.faults += [send, send, *[together] * 6]
    assert list(ap.read_parquet(server.add("a", DATA), columns=["id"])) == IDS


def test_a_server_that_ignores_ranges_is_not_asked_for_each_row_group(server):
    server.ranges = False
    assert list(ap.read_parquet(server.add("a", DATA), columns=["id"])) == IDS
    assert len(server.offsets()) == 3


def test_a_cut_range_is_continued_up_to_the_same_byte(server):
    server.faults += [send, send, cut(1000), 503, cut(500_000)]
    assert list(ap.read_parquet(server.add("a", DATA))) == TABLE.to_pylist()
    assert server.offsets()[2:] == [4, 1004, 1004, 501_004]
    assert {request.http_range.stop for request in server.requests[2:]} == {len(DATA) - TAIL_BYTES}


def test_an_outage_comes_after_the_row_groups_that_arrived(server):
    server.faults += [send, send, cut(900_000), 503]
    *rows, error = outcomes(ap.read_parquet(server.add("a", DATA), storage_options={"max_retries": 1}))
    assert rows == TABLE.to_pylist()[:200]
    assert isinstance(error, ConnectionError)


def test_an_object_that_changes_after_its_footer_was_read(server):
    async def change(request, response, data):
        server.add("a", DATA.replace(BLOBS[0], BLOBS[1]))
        await send(request, response, data)

    server.faults += [send, change]
    found = outcomes(ap.read_parquet(server.add("a", DATA), columns=["id"]))
    assert with_error_types(found) == [ap.DataError]
    assert "changed" in str(found[0])


def test_closing_ends_all_requests(server):
    async def only_the_first_group(request, response, data):
        await (send if request.http_range.start == 4 else stall(1))(request, response, data)

    server.faults += [send, send, *[only_the_first_group] * 6]
    dataset = ap.read_parquet(server.add("a", DATA), columns=["id"], storage_options={"idle_timeout": None})
    with dataset.open() as rows:
        assert next(rows) == {"id": 0}
    wait_for_idle_io_loop()


def test_a_footer_that_is_longer_than_the_tail(server):
    data = stored(TABLE.replace_schema_metadata({"notes": "x" * 100_000}))
    assert list(ap.read_parquet(server.add("a", data), columns=["id"])) == IDS


def test_a_file_in_an_archive(tmp_path, remote):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", DATA)
    assert list(ap.read_parquet(f"zip://a::{(tmp_path / 'a.zip').as_uri()}", columns=["id"])) == IDS


@pytest.fixture
def small_windows(monkeypatch):
    """Makes a row group of a few megabytes count as too large to hold."""
    monkeypatch.setattr(files, "_MAX_HELD_BYTES", 400_000)
    monkeypatch.setattr(files, "_MIN_WINDOW_BYTES", 50_000)
    monkeypatch.setattr(files, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(reader, "_READ_BUFFER_BYTES", 30_000)


def test_a_huge_row_group_is_fetched_once_and_in_windows(server, small_windows):
    numbers = np.arange(200_000)
    data = stored(pa.table({"a": numbers, "b": -numbers}), data_page_size=10_000)
    dataset = ap.read_parquet(server.add("a", data), max_record_bytes=100_000).batch(1000)
    with dataset.open() as iterator:
        first = next(iterator)
        assert sum(server.bounded_lengths()) < len(data) // 4
        batches = [first, *iterator]
    assert (np.concatenate([batch["a"] for batch in batches]) == numbers).all()
    assert (np.concatenate([batch["b"] for batch in batches]) == -numbers).all()
    lengths = server.bounded_lengths()
    assert sum(lengths) == len(data) - len(b"PAR1")
    assert max(lengths) < 110_000
    assert len(lengths) < 40


def test_a_chunk_in_windows_can_be_read_twice(server, small_windows):
    times = pa.array(np.arange(50_000), pa.timestamp("us"))
    data = stored(pa.table({"t": times}), use_deprecated_int96_timestamps=True, data_page_size=10_000)
    rows = ap.read_parquet(server.add("a", data)).take(15_000)
    assert [row["t"].microsecond for row in rows] == list(range(15_000))
