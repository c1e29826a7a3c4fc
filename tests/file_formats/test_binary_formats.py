import datetime
import pickle
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

import asyncpipe as ap
from asyncpipe._io.decompressed import Decompressed
from tests.support.sample_files import COMPRESS, outcomes, parquet, shapes, tar, tfrecords


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_a_damaged_payload_is_one_error(write):
    path = write(flipped(tfrecords([b"aa", b"bb", b"cc"]), 18 + 12))
    found = outcomes(ap.read_tfrecord(path))
    assert shapes(found) == [b"aa", ap.DataError, b"cc"]
    assert f"{path}, byte 18: " in str(found[1])


@pytest.mark.parametrize("damage", [lambda data: flipped(data, 18), lambda data: data[:20], lambda data: data[:35]])
def test_broken_framing_ends_that_file_only(write, damage):
    paths = [write(damage(tfrecords([b"aa", b"bb", b"cc"]))), write(tfrecords([b"dd"]))]
    found = outcomes(ap.read_tfrecord(paths))
    assert shapes(found) == [b"aa", ap.DataError, b"dd"]
    assert f"{paths[0]}, byte 18: " in str(found[1])


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78, 0x0178])
def test_a_length_that_looks_like_a_compression_signature(write, length):
    assert list(ap.read_tfrecord(write(tfrecords([bytes(length)])))) == [bytes(length)]


@pytest.mark.parametrize("pack", [bytes, COMPRESS["gzip"]])
def test_long_records_are_refused_one_by_one(write, pack):
    records = ap.read_tfrecord(write(pack(tfrecords([b"1234", b"12345", b"1"]))), max_record_bytes=4)
    assert shapes(outcomes(records)) == [b"1234", ap.DataError, b"1"]
    members = [("a.x", b"1234"), ("b.x", b"123"), ("b.y", b"45"), ("b.z", b""), ("c.x", b"1")]
    found = outcomes(ap.read_tar(write(pack(tar(members))), max_record_bytes=4))
    assert shapes(found) == [{"__key__": "a", "x": b"1234"}, ap.DataError, {"__key__": "c", "x": b"1"}]
    assert "max_record_bytes" in str(found[1])


@pytest.mark.parametrize(
    ("data", "expected"),
    [(b"H1122F", [b"11", b"22"]), (b"HF", []), (b"H11223F", [b"11", b"22", ap.DataError]), (b"", [ap.DataError])],
)
def test_fixed_length(write, data, expected):
    assert shapes(outcomes(ap.read_fixed_length(write(data), 2, header_bytes=1, footer_bytes=1))) == expected


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_dialects_and_what_is_no_sample(write, format):
    def special(name, kind):
        info = tarfile.TarInfo(name)
        info.type, info.linkname = kind, "elsewhere"
        return info, b""

    key = "v1.0/" + "deep/" * 25 + "é"
    members = [
        special("v1.0", tarfile.DIRTYPE),
        (f"{key}.JPG", b"1"),
        ("v1.0/._fork.jpg", b"x"),
        ("README", b"x"),
        special("link.jpg", tarfile.SYMTYPE),
        ("__meta__/a.json", b"x"),
        (f"{key}.seg.png", b""),
        ("b.bin", bytes(1024)),
    ]
    expected = [{"__key__": key, "jpg": b"1", "seg.png": b""}, {"__key__": "b", "bin": bytes(1024)}]
    with pytest.warns(ap.PipelineWarning, match="'link.jpg' is a symbolic link"):
        assert list(ap.read_tar(write(tar(members, format)))) == expected


@pytest.mark.parametrize("pack", [bytes, COMPRESS["gzip"]])
def test_a_huge_length_is_one_error_that_names_the_limit(write, pack):
    member = tarfile.TarInfo("b.x")
    member.size = 1 << 40
    archive = tar([("a.x", b"1")])[:1024] + member.tobuf(tarfile.GNU_FORMAT) + b"little"
    found = outcomes(ap.read_tar(write(pack(archive))))
    assert shapes(found) == [{"__key__": "a", "x": b"1"}, ap.DataError]
    assert "max_record_bytes" in str(found[1])
    length = (1 << 40).to_bytes(8, "little")
    found = outcomes(ap.read_tfrecord(write(pack(tfrecords([b"a"]) + tfrecords([length])[12:] + b"little"))))
    assert shapes(found) == [b"a", ap.DataError]
    assert "max_record_bytes" in str(found[1])


def test_a_long_sample_is_refused_before_it_is_unpacked(write, monkeypatch):
    path = write(COMPRESS["gzip"](tar([("a.x", bytes(8 << 20)), ("b.x", b"1")])))
    made, step = [], Decompressed._next
    monkeypatch.setattr(Decompressed, "_next", lambda *args: made.append(len(data := step(*args))) or data)
    with ap.read_tar(path, max_record_bytes=100).with_options(max_run_length=1).open() as samples:
        with pytest.raises(ap.DataError, match="max_record_bytes"):
            next(samples)
        assert sum(made) < 1 << 20
        assert list(samples) == [{"__key__": "b", "x": b"1"}]


def test_joined_archives_and_empty_ones(write):
    joined = write(tar([("a.x", b"1")]) + tar([]) + tar([("b.x", b"2")]))
    assert [item["x"] for item in ap.read_tar([joined, write(tar([])), write(b"")])] == [b"1", b"2"]


def test_a_pickle_stays_bytes(write):
    payload = pickle.dumps([1])
    assert list(ap.read_tar(write(tar([("a.pkl", payload)])))) == [{"__key__": "a", "pkl": payload}]


def test_a_repeated_extension_fails_its_sample(write):
    found = outcomes(ap.read_tar(write(tar([("a.x", b"1"), ("a.X", b"2"), ("b.x", b"3")]))))
    assert shapes(found) == [ap.DataError, {"__key__": "b", "x": b"3"}]


def test_a_tar_cut_between_members_gives_no_partial_sample(write):
    data = tar([("a.x", b"1"), ("b.x", b"2"), ("b.y", b"3")])
    found = outcomes(ap.read_tar(write(data[:2048])))
    assert shapes(found) == [{"__key__": "a", "x": b"1"}, ap.DataError]
    assert "truncated" in str(found[1])


@pytest.mark.parametrize("read", [ap.read_tar, ap.read_tfrecord, ap.read_parquet])
def test_a_file_of_another_format(write, read):
    path = write("some text\n" * 200)
    (error,) = outcomes(read(path))
    assert isinstance(error, ap.DataError)
    assert str(path) in str(error)


def test_parquet_values_and_columns(write):
    rows = [{"Id": at, "when": datetime.date(2020, 1, at + 1), "deep": {"xs": [at, None]}} for at in range(9)]
    path = write(parquet(rows, row_group_size=4))
    assert list(ap.read_parquet(path)) == rows
    chosen = list(ap.read_parquet(path, columns=["deep", "id"]))
    assert [list(row.items()) for row in chosen] == [[("deep", row["deep"]), ("id", row["Id"])] for row in rows]
    with pytest.raises(ap.DataError, match="columns names 'what'.*'Id', 'when', 'deep'"):
        list(ap.read_parquet(path, columns=["what"]))


def test_parquet_without_rows(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"a": pyarrow.array([], "int8")}), tmp_path / "a")
    assert list(ap.read_parquet(tmp_path / "a")) == []


def test_a_long_repeated_parquet_value_is_not_unpacked_for_all_rows_at_once(tmp_path):
    column = pyarrow.DictionaryArray.from_arrays([0] * 2000, ["x" * 100_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a", store_schema=False)
    before = pyarrow.total_allocated_bytes()
    held = [pyarrow.total_allocated_bytes() - before for _ in ap.read_parquet(tmp_path / "a")]
    assert len(held) == 2000
    assert max(held) < 20 << 20


def test_a_bad_parquet_row_is_one_error(write, tmp_path):
    path = write(parquet([{"s": "a"}, {"s": "b" * 500}, {"s": "c"}]))
    assert shapes(outcomes(ap.read_parquet(path, max_record_bytes=100))) == [{"s": "a"}, ap.DataError, {"s": "c"}]
    days = pyarrow.array([0, 2**30], "int32").cast(pyarrow.date32())
    pyarrow.parquet.write_table(pyarrow.table({"day": days}), tmp_path / "far")
    assert shapes(outcomes(ap.read_parquet(tmp_path / "far"))) == [{"day": datetime.date(1970, 1, 1)}, ap.DataError]
