"""An indexed reader gives what the plain one gives, in any selection, and reads only what that needs."""

import asyncio
import functools
import io
import os
import random
import tarfile

import fsspec
import pytest

import asyncpipe as ap
from asyncpipe._index import scan
from tests.support import corpora
from tests.support.corpora import LAYOUTS, in_members, layout_id, number_of, numbers
from tests.support.helpers import described
from tests.support.http_server import cut, send
from tests.support.sample_files import COMPRESS, KINDS, drain, outcomes, sample, tar, tfrecords, with_error_messages

INDEXABLE = [kind for kind in KINDS if kind != "csv"]
CASES = [(kind, name) for kind in INDEXABLE for name in [None, *COMPRESS] if kind != "parquet" or name is None]


def everything(dataset, state=None):
    return with_error_messages(outcomes(dataset, state))


def check_like_plain(read, path, folder, **options):
    """Returns the outcomes."""
    expected = everything(read(path, **options))
    indexed = read(path, **options, index=folder / "index")
    assert len(indexed) == len(expected)
    assert everything(indexed) == expected
    rng = random.Random(len(expected))
    for _ in range(3):
        start, count, shards = rng.randint(0, len(expected)), rng.randint(1, len(expected) + 1), rng.randint(1, 4)
        part = indexed.skip(start).take(count).shard(shards, shards - 1)
        assert everything(part) == expected[start : start + count][shards - 1 :: shards]
        assert len(part) == len(expected[start : start + count][shards - 1 :: shards])
    shuffled = everything(indexed.block_shuffle(1, seed=0, lanes=3))
    assert sorted(map(repr, shuffled)) == sorted(map(repr, expected))
    return expected


@pytest.mark.parametrize(("kind", "compression"), CASES)
def test_every_format_and_compression(kind, compression, write, tmp_path):
    read, data, records = sample(kind, 300 if kind == "tar" else 4000)
    write(COMPRESS[compression](data) if compression else data, "data/0")
    write(in_members(data, compression, 20_001) if compression else data, "data/1")
    assert check_like_plain(read, tmp_path / "data/*", tmp_path) == 2 * records


@pytest.mark.parametrize(("kind", "compression"), [case for case in CASES if case[0] != "parquet"])
def test_damaged_truncated_and_empty_files(kind, compression, write, tmp_path):
    read, data, _ = sample(kind, 100 if kind == "tar" else 1500)
    pack = functools.partial(in_members, compression=compression, member_bytes=35_000) if compression else bytes
    rng = random.Random(0)
    spoilt, packed = bytearray(data), bytearray(pack(data))
    for _ in range(5):
        spoilt[rng.randrange(len(data) // 2, len(data))] = 0xD9
    packed[len(packed) * 2 // 3] ^= 0xFF
    for number, contents in enumerate([pack(bytes(spoilt)), b"", pack(data)[:-2001], bytes(packed), pack(data)]):
        write(contents, f"data/{number}")
    found = check_like_plain(read, tmp_path / "data/*", tmp_path)
    assert any(str(item).startswith("DataError") for item in found) or kind == "text"


LINES = {
    "ends": b"a\r\nb\rc\n\n\r\r\nd",
    "mark": b'\xef\xbb\xbf1\n \n\xef\xbb\xbf2\n\xef\xbb\xbf\n\xe2\x80\x83\n{"a": NaN}\n{bad\n1e999\n"\\ud800"\n\xff\n3',
    "long": b"1\n" + b"2" * 600_000 + b"\r\n3\n" + b"4" * 101 + b"\n5\n" + b"6" * 700_000,
    "deep": b"[" * 40 + b"]" * 40 + b"\n",
    "wide": '"猫"\r\n\n"\u0a00"\r1'.encode("utf-32"),
    "odd": "1\n2".encode("utf-16") + b"\0",
    "zip": b"PK\x03\x04\n",
    "blank": b"\n\n\n",
}


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize(
    "read",
    [
        ap.read_text,
        ap.read_jsonl,
        functools.partial(ap.read_text, encoding="bytes"),
        functools.partial(ap.read_text, encoding="cp1252", newline="\n"),
        functools.partial(ap.read_jsonl, encoding="latin-1"),
    ],
)
def test_bad_and_unusual_lines(read, name, write, tmp_path):
    path = write(LINES[name], "lines")
    expected = everything(read(path, max_record_bytes=100))
    assert repr(everything(read(path, max_record_bytes=100, index=tmp_path / "index"))) == repr(expected)


def test_a_float_that_msgspec_misreads(write, tmp_path):
    path = write("0." + "0" * 12_000 + "1e12001\n")
    assert list(ap.read_jsonl(path, index=tmp_path / "index")) == [1.0]


def test_bad_records_in_binary_files(write, tmp_path):
    data = bytearray(tfrecords([b"a" * 5, b"b" * 500, b"c" * 7, b"d" * 9, b"e"]))
    data[-25] ^= 1
    found = check_like_plain(ap.read_tfrecord, write(bytes(data)), tmp_path, max_record_bytes=100)
    assert [type(item) for item in found] == [bytes, str, bytes, str, bytes]
    link, folder = tarfile.TarInfo("c.jpg"), tarfile.TarInfo("folder")
    link.type, link.linkname, folder.type = tarfile.LNKTYPE, "a.jpg", tarfile.DIRTYPE
    members = [("a.jpg", b"1"), (folder, b""), ("a.cls", b""), ("b.x", b"2" * 500), ("b.y", b""), (link, b"")]
    archive = tar([*members, (".hidden", b"3" * 5000), ("é" * 200 + ".x", b"4"), ("d.x", b"5")], tarfile.PAX_FORMAT)
    found = check_like_plain(ap.read_tar, write(archive + tar([("d.x", b"6")])), tmp_path, max_record_bytes=100)
    assert [type(item) for item in found] == [dict, str, str, dict, dict, dict]


def test_a_warning_about_a_file_comes_from_its_index_too(write, tmp_path):
    samples = ap.read_tar(write(tar([("a.x", b""), ("b.x", b""), ("a.y", b"")])), index=tmp_path / "index")
    assert len(samples) == 3
    with pytest.warns(ap.PipelineWarning, match="file0: the members of the sample 'a' lie apart"):
        assert len(outcomes(samples)) == 3


def test_an_error_names_its_file_and_dropping_a_cut_warns(write, tmp_path):
    write(b"1\n{\n", "data/a")
    write(COMPRESS["gzip"](b"2\n" * 9)[:-5], "data/b")
    values = ap.read_jsonl(tmp_path / "data/*", index=tmp_path / "index")
    assert outcomes(values)[1].__notes__ == [f"in the pipeline's stage read_jsonl, element 1, from {tmp_path}/data/a"]
    with pytest.warns(ap.PipelineWarning, match="data/b"):
        assert list(values.ignore_errors()) == [1] + [2] * 9
    with pytest.raises(ZeroDivisionError) as caught:
        list(values.skip(2).take(1).shard(1, 0).map(lambda x: 1 / 0))
    assert caught.value.__notes__[0].endswith("data/b")


@pytest.mark.parametrize("arrays", [False, True])
def test_parquet_keeps_its_columns_and_partitions(arrays, write, tmp_path):
    for day in range(3):
        rows = [{"id": 100 * day + n, "tokens": [n] * (n % 3), "score": n / 2 if n % 50 else None} for n in range(100)]
        write(corpora.parquet(rows, row_group_size=30), f"table/day={day}/0.parquet")
    options = {"arrays": arrays, "columns": ["ID", "day", "tokens", "score"]}
    plain = ap.read_parquet(tmp_path / "table", **options)
    indexed = ap.read_parquet(tmp_path / "table", **options, index=tmp_path / "index")
    rows = list(plain)
    assert described(list(indexed)) == described(rows)
    shuffled = list(indexed.block_shuffle(1, seed=0, lanes=4))
    assert described(shuffled) == described([rows[row["ID"]] for row in shuffled])
    narrow = ap.read_parquet(tmp_path / "table", columns=["id"], arrays=arrays, index=tmp_path / "index")
    batches = list(narrow.block_shuffle(1, seed=0, lanes=4).batch(64))
    assert [n for batch in batches for n in batch["id"].tolist()] == [row["ID"] for row in shuffled]


def test_a_parquet_file_whose_footer_is_of_no_use_is_one_error(write, tmp_path):
    _, data, _ = sample("parquet", 50)
    for number, contents in enumerate([b"", data[:-9], data, b"PAR1", corpora.parquet([{"other": 1}])]):
        write(contents, f"data/{number}")
    expected = outcomes(ap.read_parquet(tmp_path / "data/*", columns=["id"]))
    found = outcomes(ap.read_parquet(tmp_path / "data/*", columns=["id"], index=tmp_path / "index"))
    assert [str(item)[:150].partition("(")[0] for item in found] == [
        str(item)[:150].partition("(")[0] for item in expected
    ]


def test_a_damaged_row_group_fails_its_own_rows_and_no_row_moves(write, tmp_path):
    _, data, rows = sample("parquet", 300)
    spoilt = bytearray(data)
    spoilt[len(data) // 2 - 600] ^= 0xFF
    found = outcomes(ap.read_parquet(write(bytes(spoilt)), index=tmp_path / "index"))
    failed = [at for at, item in enumerate(found) if isinstance(item, ap.DataError)]
    assert failed == list(range(101, 202))
    assert "row group 1" in str(found[101])
    assert found[:101] + found[202:] == rows[:101] + rows[202:]


def test_selections_and_their_restores_match_those_of_a_range(tmp_path):
    indexed = corpora.on_disk(tmp_path, "text", [700, 0, 3, 5000])
    rng = random.Random(0)
    steps = [
        lambda ds, n: ds.shard(n % 3 + 2, n % 2, remainder=["keep", "drop", "pad"][n % 3]),
        lambda ds, n: ds.shard(n % 5 + 2, n % 5 + 1, remainder="pad"),
        lambda ds, n: ds.shuffle(seed=n),
        lambda ds, n: ds.enumerate().map(lambda pair: pair[1] + 10_000 * pair[0]),
        lambda ds, n: ds.prefetch(),
    ]
    endings = [
        lambda ds: ds,
        lambda ds: ds.skip(7).take(40),
        lambda ds: ds.split(1, 3)[1].skip(300),
        lambda ds: ds.shuffle(50, seed=0).repeat(2),
        lambda ds: ds.batch(7, collate=tuple).take(20),
        lambda ds: ds.random_map(lambda x, rng: (x, rng.random()), seed=0).skip(3).shard(2, 1),
    ]
    for case in range(60):
        chosen = [(rng.choice(steps), rng.randrange(30)) for _ in range(rng.randint(0, 3))]
        datasets = [indexed.map(number_of), ap.range(5703)]
        if case % len(endings) == 2:  # `split` refuses a reshuffle.
            chosen = [(step, n) for step, n in chosen if step is not steps[2]]
        for step, n in chosen:
            datasets = [step(dataset, n) for dataset in datasets]
        dataset, reference = map(endings[case % len(endings)], datasets)
        expected = outcomes(reference)
        assert dataset.cardinality() == reference.cardinality()
        with dataset.open(epoch=0) as iterator:
            head = [next(iterator) for _ in range(rng.randint(0, len(expected)))]
            state = iterator.save()
            assert head + drain(iterator) == expected
        assert head + outcomes(dataset, state) == expected


def test_a_concatenation_of_formats_has_random_access(tmp_path):
    first = corpora.on_disk(tmp_path / "a", "jsonl", [300, 200]).with_options(autotune=None)
    second = corpora.on_disk(tmp_path / "b", "tar", [100]).prefetch()
    both = first.concatenate(second, first)
    expected = [*first, *second, *first]
    assert (len(both), list(both)) == (1100, expected)
    assert outcomes(both.shuffle(seed=1)) == [expected[at] for at in outcomes(ap.range(1100).shuffle(seed=1))]
    assert sorted(map(repr, both.block_shuffle(seed=0))) == sorted(map(repr, expected))


def test_a_long_chain_of_selections(tmp_path):
    dataset = corpora.on_disk(tmp_path, "text", [500])
    for _ in range(150):
        dataset = dataset.skip(1).shard(1, 0)
    with dataset.open() as iterator:
        assert number_of(next(iterator)) == 150
        assert numbers(dataset, state=iterator.save()) == list(range(151, 500))


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_a_slice_and_a_restore_fetch_little(layout, server, tmp_path):
    dataset, size = corpora.on_server(server, tmp_path, layout[0], [1000] * 12, 300, layout[1])
    most = size / (10 if layout[1] == "gzip" else 30)  # A file of one member is read from its start.
    assert numbers(dataset.skip(10_500).take(20)) == list(range(10_500, 10_520))
    assert 0 < server.take_traffic() < most
    with dataset.skip(11_000).open() as iterator:
        for _ in range(900):
            next(iterator)
        state = iterator.save()
    server.take_traffic()
    assert numbers(dataset.skip(11_000), state=state) == list(range(11_900, 12_000))
    assert 0 < server.take_traffic() < most
    assert numbers(dataset) == list(range(12_000))
    assert server.take_traffic() < 1.03 * size


def test_a_shard_a_split_and_a_shuffle_fetch_only_their_records(server, tmp_path):
    dataset, size = corpora.on_server(server, tmp_path, "tar", [50] * 4, 20_000)
    assert numbers(dataset.shard(4, 1)) == list(range(1, 200, 4))
    assert server.take_traffic() < 0.26 * size
    part = numbers(dataset.split(1, 9)[0])
    assert part == list(ap.range(200).split(1, 9)[0])
    assert server.take_traffic() < 1.05 * size * len(part) / 200
    assert numbers(dataset.shuffle(seed=0).take(10)) == outcomes(ap.range(200).shuffle(seed=0).take(10))
    assert server.take_traffic() < 0.06 * size


def test_a_shuffle_has_many_reads_in_flight(server, tmp_path):
    dataset, _ = corpora.on_server(server, tmp_path, "tfrecord", [3000], 2000)
    waiting, crowded = [], asyncio.Event()

    async def wait_for_a_crowd(request, response, data):
        waiting.append(request)
        if len(waiting) == 24:
            crowded.set()
        await crowded.wait()
        await send(request, response, data)

    server.faults.extend([wait_for_a_crowd] * 24)
    assert len(set(numbers(dataset.shuffle(seed=0).take(200)))) == 200


def test_shuffle_is_refused_where_records_cannot_be_read_singly(write, tmp_path):
    for dataset in (
        ap.read_parquet("a", index=True),
        ap.read_text("a", compression="zstd", index=True).map(str),
        ap.read_text("a", index=True).concatenate(ap.read_tar("b/*.tar.gz", index=True)),
    ):
        with pytest.raises(ValueError, match="block_shuffle"):
            dataset.shuffle()
    unnamed = ap.read_text(write(COMPRESS["gzip"](b"a\nb\n")), index=tmp_path / "index")
    with pytest.raises(ValueError, match="file0 is compressed; use block_shuffle"):
        list(unnamed.shuffle())
    assert sorted(unnamed.shuffle(2)) == ["a", "b"]


def test_a_missing_file_a_pipe_and_a_wrong_argument(write, tmp_path):
    index = tmp_path / "index"
    for paths in [write("a\n"), tmp_path / "gone"], tmp_path / "gone*":
        with pytest.raises(FileNotFoundError, match="gone"):
            len(ap.read_text(paths, index=index))
        with pytest.raises(FileNotFoundError, match="gone"):
            next(iter(ap.read_text(paths, index=index).ignore_errors()))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe is a pipe"):
        len(ap.read_text(tmp_path / "pipe", index=index))
    with pytest.raises(TypeError, match="index must be True, or the path"):
        ap.read_text("a", index=3)
    with pytest.raises(OSError, match="index cannot be written .* name another with index="):
        len(ap.read_text(write("a\n"), index=write("")))
    assert ap.read_text("gone", index=index).filter(bool).cardinality() is None
    assert not index.exists()


def test_a_file_that_cannot_be_read_ends_the_pass_and_a_restore_loses_nothing(server, tmp_path):
    dataset, _ = corpora.on_server(server, tmp_path, "text", [1000] * 3)
    kept = server.files["0002.text"]
    with dataset.ignore_errors().open() as iterator:
        found = [number_of(next(iterator))]
        del server.files["0002.text"]
        with pytest.raises(FileNotFoundError, match="0002.text"):
            found.extend(map(number_of, iterator))
        assert list(iterator) == []
    server.files["0002.text"] = kept
    assert found + numbers(dataset.ignore_errors(), state=iterator.save()) == list(range(3000))


def test_broken_connections_content_encoding_and_a_server_without_ranges(server, tmp_path):
    dataset, _ = corpora.on_server(server, tmp_path, "jsonl", [2000] * 2, compression="gzip members")
    server.faults.extend([503, cut(100), cut(3000), 500])
    assert sorted(numbers(dataset.block_shuffle(seed=0))) == list(range(4000))
    server.ranges = False
    with pytest.warns(ap.PipelineWarning, match="Range requests"):
        assert numbers(dataset.skip(3500)) == list(range(3500, 4000))
    server.ranges = True

    async def encoded(request, response, data):
        response.headers["Content-Encoding"] = "deflate"
        await send(request, response, data)

    server.faults.extend([encoded] * 9)
    assert list(ap.read_text(server.add("lines", COMPRESS["zlib"](b"a\nb\n")), index=tmp_path / "index")) == ["a", "b"]


@pytest.mark.parametrize("layout", [("tar", None), ("parquet", None), ("jsonl", "zstd members")], ids=layout_id)
def test_files_and_their_index_on_s3(layout, bucket, remote, user_cache, monkeypatch):
    put, options = bucket
    for name, data in corpora.contents(layout[0], [300] * 7, 300, layout[1]).items():
        put(f"{layout[0]}/{name}", data)
    place = f"s3://data/{layout[0]}-index"
    dataset = corpora.reader(layout[0], f"s3://data/{layout[0]}/*", storage_options=options, index=place)
    assert len(dataset) == 2100
    monkeypatch.setattr(scan.FileScan, "run", None)
    assert sorted(numbers(dataset.block_shuffle(seed=0))) == list(range(2100))
    assert numbers(dataset.shard(7, 3).skip(290)) == list(range(3, 2100, 7))[290:]


def test_any_other_filesystem(tmp_path, user_cache):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"{tmp_path}/{name}": data for name, data in corpora.contents("tfrecord", [900, 100]).items()})
    dataset = ap.read_tfrecord(f"memory://{tmp_path}/*", index=f"memory://{tmp_path}/index")
    assert (
        sorted(numbers(dataset.shuffle(seed=0))) == sorted(numbers(dataset.block_shuffle(seed=0))) == list(range(1000))
    )
    memory.rm(str(tmp_path), recursive=True)


def test_progress_statistics_and_a_cache_know_an_indexed_reader(tmp_path):
    dataset = corpora.on_disk(tmp_path, "text", [70, 30]).block_shuffle(seed=0).shard(2, 0)
    with (
        pytest.warns(ap.PipelineWarning, match="lanes=2"),
        dataset.progress(file=(bar := io.StringIO())).open() as iterator,
    ):
        assert len(list(iterator)) == 50
    assert "50/50" in bar.getvalue()
    assert [(stage.name, stage.elements) for stage in iterator.stats()][:2] == [
        ("read_text", 50),
        ("block_shuffle", 50),
    ]
    assert "block_shuffle" in str(iterator.explain())
    both = corpora.on_disk(tmp_path / "a", "text", [3]).concatenate(corpora.on_disk(tmp_path / "b", "text", [2]))
    assert numbers(both.cache(tmp_path / "cache")) == [0, 1, 2, 0, 1]
    (tmp_path / "b/data/0000.text").write_bytes(corpora.encode("text", [7]))
    with pytest.warns(ap.PipelineWarning, match="0000.text"):
        assert numbers(both.cache(tmp_path / "cache")) == [0, 1, 2, 7]
