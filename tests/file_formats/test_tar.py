"""Tar archives: a sample is right, or an error or a warning says what is wrong, and the rest is still read."""

import os
import pickle
import shutil
import subprocess
import tarfile

import pytest

import asyncpipe as ap
from asyncpipe._io.compression import DecompressedSource
from tests.support.sample_files import COMPRESS, outcomes, state_after, tar, with_error_messages, with_error_types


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


@pytest.mark.parametrize("compress", [bytes, COMPRESS["gzip"]])
def test_a_huge_size_is_one_error_that_names_the_limit(write, compress):
    member = tarfile.TarInfo("b.x")
    member.size = 1 << 40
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
