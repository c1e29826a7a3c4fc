"""Archives as `tar` makes them: a sample is right, or something says what is wrong, and the rest is kept."""

import os
import shutil
import subprocess
import tarfile

import pytest

import asyncpipe as ap
from tests.support.sample_files import COMPRESS, outcomes, shapes, state_after, tar, told


def link(name, kind, target="0.cls"):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info, b""


def files(*names):
    return [(name, b"x") for name in names]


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
    members = [*files("0.jpg", "0.cls"), *[*files("1.jpg"), link("1.cls", tarfile.LNKTYPE)][::order], *files("2.jpg")]
    dataset = ap.read_tar(write(tar(members)))
    first, error, last = outcomes(dataset)
    assert (first["__key__"], last["__key__"]) == ("0", "2")
    assert "'1.cls' only as a hard link to '0.cls'" in str(error) and "--hard-dereference" in str(error)
    assert told(outcomes(dataset, state_after(dataset, 1))) == told([error, last])


@pytest.mark.parametrize(
    "members",
    [
        [*files("1.cls"), link("1.jpg", tarfile.SYMTYPE)],
        [link("1.jpg", tarfile.SYMTYPE), *files("1.cls", "2.cls")],
        [link("1.jpg", tarfile.SYMTYPE)],
        [*files("0.jpg"), link("1.jpg", tarfile.SYMTYPE), *files("2.jpg")],
    ],
)
def test_a_symbolic_link_in_a_sample_warns(write, members):
    with pytest.warns(ap.PipelineWarning, match="'1.jpg' is a symbolic link.*--dereference"):
        list(ap.read_tar(write(tar(members))))


def test_a_name_that_was_archived_twice_is_there_once(write):
    members = [*files("0.jpg", "0.cls"), link("0.cls", tarfile.LNKTYPE)]
    assert list(ap.read_tar(write(tar(members)))) == [{"__key__": "0", "jpg": b"x", "cls": b"x"}]


FORMS = ["--format=gnu", *(f"--format=pax --sparse-version={version}" for version in ("0.0", "0.1", "1.0"))]


@pytest.fixture(params=FORMS)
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


@pytest.mark.parametrize("pack", [bytes, COMPRESS["gzip"]])
def test_a_sparse_member_gets_its_holes_back(write, sparse, pack):
    archive, data = sparse
    dataset = ap.read_tar(path := write(pack(archive)))
    expected = [
        {"__key__": "a", "npy": b"x"},
        {"__key__": "b", "npy": data, "cls": b"x"},
        {"__key__": "c", "npy": b"x"},
    ]
    for count in range(4):
        assert outcomes(dataset, state_after(dataset, count)) == expected[count:]
    limited = outcomes(ap.read_tar(path, max_record_bytes=1 << 20))
    assert shapes(limited) == [expected[0], ap.DataError, expected[2]]


@pytest.mark.parametrize("spans", ["0,1,99,1", "0,9", "0,1", "0", "-1,2"])
def test_a_sparse_member_with_a_wrong_map_costs_one_sample(write, spans):
    member = tarfile.TarInfo("a.x")
    member.pax_headers = {"GNU.sparse.size": "10", "GNU.sparse.map": spans}
    found = outcomes(ap.read_tar(write(tar([(member, b"12"), *files("b.x")], tarfile.PAX_FORMAT))))
    assert shapes(found) == [ap.DataError, {"__key__": "b", "x": b"x"}]
