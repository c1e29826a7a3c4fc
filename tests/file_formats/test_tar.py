"""Tar archives: a sample is right, or an error or a warning says what is wrong, and the rest is still read."""

import contextlib
import io
import os
import pickle
import random
import shutil
import subprocess
import tarfile

import pytest

import asyncpipe as ap
from asyncpipe._engine.failures import Failure
from asyncpipe._formats import tar as tar_format
from asyncpipe._io.byte_reader import ByteReader, CancelToken, LocalFile
from asyncpipe._io.compression import DecompressedSource
from asyncpipe.testing import assert_resumable
from tests.fuzz.records import lying_tar
from tests.support.sample_files import (
    COMPRESS,
    outcomes,
    peak_memory,
    state_after,
    tar,
    with_error_messages,
    with_error_types,
)


def special_member(name, kind, target="0.cls"):
    """A member without data, such as a link or a folder."""
    info = tarfile.TarInfo(name)
    info.type = kind
    info.linkname = target
    return info, b""


def files(*names):
    return [(name, b"x") for name in names]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_dialects_and_members_that_belong_to_no_sample(write, format):
    key = "v1.0/" + "deep/" * 25 + "é"
    members = [
        special_member("v1.0", tarfile.DIRTYPE),
        (f"{key}.JPG", b"1"),
        ("v1.0/._fork.jpg", b"x"),
        ("README", b"x"),
        special_member("link.jpg", tarfile.SYMTYPE),
        ("__meta__/a.json", b"x"),
        (f"{key}.seg.png", b""),
        ("b.bin", bytes(1024)),
    ]
    expected = [{"__key__": key, "jpg": b"1", "seg.png": b""}, {"__key__": "b", "bin": bytes(1024)}]
    with pytest.warns(ap.PipelineWarning, match="'link.jpg' is a symbolic link"):
        assert list(ap.read_tar(write(tar(members, format)))) == expected


def test_a_long_sample_is_refused_before_it_is_unpacked(write, monkeypatch):
    path = write(COMPRESS["gzip"](tar([("a.x", bytes(8 << 20)), ("b.x", b"1")])))
    decompressed_sizes = []
    decompress = DecompressedSource._next

    def decompress_and_count(*args):
        data = decompress(*args)
        decompressed_sizes.append(len(data))
        return data

    monkeypatch.setattr(DecompressedSource, "_next", decompress_and_count)
    with ap.read_tar(path, max_record_bytes=100).with_options(max_run_length=1).open() as samples:
        with pytest.raises(ap.DataError, match="max_record_bytes"):
            next(samples)
        assert 0 < sum(decompressed_sizes) < 1 << 20
        assert list(samples) == [{"__key__": "b", "x": b"1"}]


def test_joined_archives_and_empty_ones(write):
    joined = write(tar([("a.x", b"1")]) + tar([]) + tar([("b.x", b"2")]))
    assert [item["x"] for item in ap.read_tar([joined, write(tar([])), write(b"")])] == [b"1", b"2"]


def test_a_pickle_stays_bytes(write):
    payload = pickle.dumps([1])
    assert list(ap.read_tar(write(tar([("a.pkl", payload)])))) == [{"__key__": "a", "pkl": payload}]


def test_a_repeated_extension_fails_its_sample(write):
    found = outcomes(ap.read_tar(write(tar([("a.x", b"1"), ("a.X", b"2"), ("b.x", b"3")]))))
    assert with_error_types(found) == [ap.DataError, {"__key__": "b", "x": b"3"}]


def test_a_tar_cut_between_members_gives_no_partial_sample(write):
    data = tar([("a.x", b"1"), ("b.x", b"2"), ("b.y", b"3")])
    found = outcomes(ap.read_tar(write(data[:2048])))
    assert with_error_types(found) == [{"__key__": "a", "x": b"1"}, ap.DataError]
    assert "truncated" in str(found[1])


@pytest.mark.parametrize("compress", [bytes, COMPRESS["gzip"]])
def test_long_samples_are_refused_one_by_one(write, compress):
    members = [("a.x", b"1234"), ("b.x", b"123"), ("b.y", b"45"), ("b.z", b""), ("c.x", b"1")]
    found = outcomes(ap.read_tar(write(compress(tar(members))), max_record_bytes=4))
    assert with_error_types(found) == [{"__key__": "a", "x": b"1234"}, ap.DataError, {"__key__": "c", "x": b"1"}]
    assert "max_record_bytes" in str(found[1])


@pytest.mark.parametrize("size", [1 << 40, 1 << 59])
@pytest.mark.parametrize("compress", [bytes, COMPRESS["gzip"]])
def test_a_huge_size_is_one_error_that_names_the_limit(write, compress, size):
    member = tarfile.TarInfo("b.x")
    member.size = size
    archive = tar([("a.x", b"1")])[:1024] + member.tobuf(tarfile.GNU_FORMAT) + b"little"
    found = outcomes(ap.read_tar(write(compress(archive))))
    assert with_error_types(found) == [{"__key__": "a", "x": b"1"}, ap.DataError]
    assert "max_record_bytes" in str(found[1])


@pytest.mark.parametrize(
    "names",
    [
        ["0.jpg", "1.jpg", "0.cls", "1.cls", "2.jpg", "2.cls"],
        ["0.jpg", "0.cls", "1.jpg", "1.cls", "0.json", "2.jpg", "2.cls"],
        [*(f"{n}.jpg" for n in range(500)), *(f"{n}.cls" for n in range(500)), "x.jpg", "x.cls"],
    ],
)
def test_members_that_lie_apart_warn_once(write, names):
    path = write(tar(files(*names)))
    with pytest.warns(ap.PipelineWarning, match=f"{path}: .* sample '0' lie apart.*--sort=name") as warned:
        samples = list(ap.read_tar(path))
    assert len(warned) == 1
    assert sum(len(sample) - 1 for sample in samples) == len(names)


def test_a_key_that_comes_again_whole_is_another_sample(write):
    assert len(list(ap.read_tar(write(tar(files("0.jpg", "0.cls", "1.jpg", "0.jpg", "0.txt")))))) == 3


@pytest.mark.parametrize("order", [1, -1])
def test_a_hard_link_fails_its_sample_only(write, order):
    members = [
        *files("0.jpg", "0.cls"),
        *[*files("1.jpg"), special_member("1.cls", tarfile.LNKTYPE)][::order],
        *files("2.jpg"),
    ]
    dataset = ap.read_tar(write(tar(members)))
    first, error, last = outcomes(dataset)
    assert (first["__key__"], last["__key__"]) == ("0", "2")
    assert "'1.cls' only as a hard link to '0.cls'" in str(error) and "--hard-dereference" in str(error)
    assert with_error_messages(outcomes(dataset, state_after(dataset, 1))) == with_error_messages([error, last])


@pytest.mark.parametrize(
    "members",
    [
        [*files("1.cls"), special_member("1.jpg", tarfile.SYMTYPE)],
        [special_member("1.jpg", tarfile.SYMTYPE), *files("1.cls", "2.cls")],
        [special_member("1.jpg", tarfile.SYMTYPE)],
        [*files("0.jpg"), special_member("1.jpg", tarfile.SYMTYPE), *files("2.jpg")],
    ],
)
def test_a_symbolic_link_in_a_sample_warns(write, members):
    with pytest.warns(ap.PipelineWarning, match="'1.jpg' is a symbolic link.*--dereference"):
        list(ap.read_tar(write(tar(members))))


def test_a_name_that_was_archived_twice_is_there_once(write):
    members = [*files("0.jpg", "0.cls"), special_member("0.cls", tarfile.LNKTYPE)]
    assert list(ap.read_tar(write(tar(members)))) == [{"__key__": "0", "jpg": b"x", "cls": b"x"}]


SPARSE_FORMATS = ["--format=gnu", *(f"--format=pax --sparse-version={version}" for version in ("0.0", "0.1", "1.0"))]


@pytest.fixture(params=SPARSE_FORMATS)
def sparse(request, tmp_path):
    """An archive whose second sample has a member with many holes, and that member's bytes."""
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    for name in ("a.npy", "b.cls", "c.npy"):
        (tmp_path / name).write_bytes(b"x")
    with open(tmp_path / "b.npy", "wb") as file:
        for piece in range(1, 60):
            file.seek(piece << 14)
            file.write(b"%d" % piece)
        file.truncate(1 << 21)
    command = ["tar", *request.param.split(), "--sparse", "-cf", "s.tar", "a.npy", "b.npy", "b.cls", "c.npy"]
    subprocess.run(command, cwd=tmp_path, check=True)
    if os.path.getsize(tmp_path / "s.tar") > 1 << 20:
        pytest.skip("this disk has no holes")
    return (tmp_path / "s.tar").read_bytes(), (tmp_path / "b.npy").read_bytes()


@pytest.mark.parametrize("compress", [bytes, COMPRESS["gzip"]])
def test_a_sparse_member_gets_its_holes_back(write, sparse, compress):
    archive, data = sparse
    path = write(compress(archive))
    dataset = ap.read_tar(path)
    expected = [
        {"__key__": "a", "npy": b"x"},
        {"__key__": "b", "npy": data, "cls": b"x"},
        {"__key__": "c", "npy": b"x"},
    ]
    for count in range(4):
        assert outcomes(dataset, state_after(dataset, count)) == expected[count:]
    limited = outcomes(ap.read_tar(path, max_record_bytes=1 << 20))
    assert with_error_types(limited) == [expected[0], ap.DataError, expected[2]]


@pytest.mark.parametrize("spans", ["0,1,99,1", "0,9", "0,1", "0", "-1,2"])
def test_a_sparse_member_with_a_wrong_map_costs_one_sample(write, spans):
    member = tarfile.TarInfo("a.x")
    member.pax_headers = {"GNU.sparse.size": "10", "GNU.sparse.map": spans}
    found = outcomes(ap.read_tar(write(tar([(member, b"12"), *files("b.x")], tarfile.PAX_FORMAT))))
    assert with_error_types(found) == [ap.DataError, {"__key__": "b", "x": b"x"}]


def test_a_sparse_map_with_more_pieces_than_its_file_can_have_is_not_parsed(write):
    member = tarfile.TarInfo("a.x")
    member.pax_headers = {"GNU.sparse.realsize": "10", "GNU.sparse.major": "1"}
    error, _ = outcomes(
        ap.read_tar(write(tar([(member, b"5000\n" + b"0\n" * 10_000), *files("b.x")], tarfile.PAX_FORMAT)))
    )
    assert "it has 5,000 pieces" in str(error)


def test_long_extensions_count_toward_the_limit(write):
    names = ["a.x", *(f"b.{n}{'x' * 1000}" for n in range(5)), f"c.{'x' * 1000}"]
    found = outcomes(ap.read_tar(write(tar(files(*names), tarfile.GNU_FORMAT)), max_record_bytes=2000))
    assert with_error_types(found) == [{"__key__": "a", "x": b"x"}, ap.DataError, {"__key__": "c", "x" * 1000: b"x"}]


def long_pax_headers():
    member = tarfile.TarInfo("a.x")
    headers = []
    for number in range(40):
        member.pax_headers = {f"GNU.sparse.{number}": "x" * 500_000}
        headers.append(member.tobuf(tarfile.PAX_FORMAT)[:-512])
    return b"".join(headers) + tar(files("a.x"))


def long_extensions():
    return tar(files(*(f"{n}.{n}{'x' * 500_000}" for n in range(40))), tarfile.GNU_FORMAT)


@pytest.mark.parametrize(("make", "count"), [(long_pax_headers, 1), (long_extensions, 40)])
def test_the_names_of_earlier_members_are_not_all_held(write, make, count):
    with contextlib.closing(LocalFile(write(make()))) as file, peak_memory() as peak:
        blocks = tar_format.Tar(1 << 20).blocks(ByteReader(file, "a", 1 << 20, CancelToken(), pytest.fail), None)
        assert sum(len(samples) for samples, _ in blocks) == count
    assert peak() < 14 << 20


async def test_an_index_does_not_load_a_large_member_that_belongs_to_no_sample(write, tmp_path):
    skipped = ("README", bytes(8 << 20))
    path = write(tar([*files("a.x", "b.x"), skipped, *files("c.x", "c.y"), skipped]))
    samples = ap.read_tar(path, index=tmp_path / "index")
    assert len(samples) == 3
    with peak_memory() as peak:
        found = await samples.to_list()
    assert peak() < 4 << 20
    assert found == await ap.read_tar(path).to_list()
    await assert_resumable(lambda: ap.read_tar(path))


def timed_member(name):
    """A member to which `tarfile` gives a pax header, as it does in WebDataset's writer."""
    info = tarfile.TarInfo(name)
    info.mtime = 1700000000.25
    return info


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_plain_files_in_the_buffer_take_the_shortcut(write, monkeypatch, format):
    keys = [f"{folder}{n}" for n in range(5) for folder in ("", "é/", "deep/" * 25)]
    path = write(tar([(timed_member(f"{key}.{field}"), key.encode()) for key in keys for field in "xy"], format))
    calls = []
    read_member = tar_format.read_member
    monkeypatch.setattr(tar_format, "read_member", lambda stream: calls.append(1) or read_member(stream))
    assert list(ap.read_tar(path)) == [{"__key__": key, "x": key.encode(), "y": key.encode()} for key in keys]
    assert len(calls) == 1


def random_archive(rng):
    members = []
    for _ in range(12):
        key = rng.choice(["a", "a", "b", "é", "deep/" * 25 + "c", "__meta__/a", "__d", ""])
        name = key + rng.choice([".x", ".y", ".Y", ".z.w", ".v", ".__key__", ".x/", "_"])
        if rng.random() < 0.1:
            members.append(special_member(name, rng.choice([tarfile.DIRTYPE, tarfile.LNKTYPE, tarfile.SYMTYPE])))
        else:
            members.append((rng.choice([name, timed_member(name)]), rng.randbytes(rng.choice([0, 1, 512, 700]))))
    data = bytearray(tar(members, rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])))
    if rng.random() < 0.3:
        data[rng.randrange(len(data))] ^= 1
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.2 else data)


def everything_read(archive, block_bytes, max_record_bytes):
    """The blocks with their cursors, the warnings and the final error, in the order in which they came."""
    events = []
    stream = ByteReader(io.BytesIO(archive), "archive", block_bytes, CancelToken(), events.append)
    try:
        for samples, cursor in tar_format.Tar(max_record_bytes).blocks(stream, None):
            events.append(([str(item.error) if type(item) is Failure else item for item in samples], cursor))
    except ap.DataError as error:
        events.append(str(error))
    return events


def test_the_shortcut_changes_no_sample_error_warning_or_cursor(monkeypatch):
    rng = random.Random(0)
    archives = [make(rng) for _ in range(150) for make in (random_archive, lying_tar)]
    cases = [(archive, rng.choice([600, 5000, 1 << 20]), rng.choice([600, 1024, 1 << 20])) for archive in archives]
    found = [everything_read(*case) for case in cases]
    monkeypatch.setattr(tar_format, "buffered_files", lambda stream: ())
    assert found == [everything_read(*case) for case in cases]
