import os
import stat
import sys

import pytest

from asyncpipe._util.files import atomic_write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "target"


def write(path, data, **options):
    with atomic_write(path, **options) as file:
        file.write(data)


def test_the_old_file_stays_until_the_block_ends(path):
    path.write_bytes(b"old")
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert os.listdir(path.parent) == ["target"]


def test_an_error_keeps_the_old_file_and_leaves_nothing_else(path):
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == ["target"]


@pytest.mark.parametrize("has_links", [True, False])
def test_without_overwrite_the_first_writer_wins(path, monkeypatch, has_links):
    def refuse(source, target):
        raise PermissionError("no links here")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    write(path, b"first", overwrite=False)
    write(path, b"second", overwrite=False)
    assert path.read_bytes() == b"first"
    assert os.listdir(path.parent) == ["target"]


def test_the_temporary_file_can_be_named(path):
    with atomic_write(path, temporary_name="one.partial"):
        assert os.listdir(path.parent) == ["one.partial"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
def test_a_private_file_is_private_from_the_start(path):
    with atomic_write(path, permissions=0o600) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a folder")
def test_a_durable_write_syncs_the_content_before_the_rename_and_the_folder_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.exists())))
    write(path, b"data", durable=True)
    assert synced == [(False, False), (True, True)]
    write(path, b"data")
    assert len(synced) == 2
