"""`asyncpipe index`."""

import pytest

import asyncpipe as ap
from asyncpipe._index import scan
from asyncpipe.cli import main
from tests.support import corpora


@pytest.mark.parametrize(
    "layout", [layout for layout in corpora.LAYOUTS if layout[0] != "fixed"], ids=corpora.layout_id
)
def test_files_are_indexed_as_a_reader_with_its_defaults_needs(layout, tmp_path, user_cache, capsys, monkeypatch):
    corpora.on_disk(tmp_path, layout[0], [700, 500], compression=layout[1])
    pattern = f"{tmp_path}/data/*.{layout[0]}"
    assert main(["index", pattern]) == 0
    assert main(["index", pattern[: pattern.rindex(".")], "--format", layout[0], "--index", f"{tmp_path}/own"]) == 0
    assert capsys.readouterr().out.count(f"read_{layout[0]}: 1,200 records in 2 files") == 2
    monkeypatch.setattr(scan.FileScan, "run", None)
    for index in True, tmp_path / "own":
        assert corpora.numbers(corpora.reader(layout[0], pattern, index=index)) == list(range(1200))


def test_a_datasets_readers_are_indexed_and_damage_is_named(tmp_path, write, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    write(b"aabbc", "a.bin")
    write(
        "import asyncpipe as ap\nds = ap.read_fixed_length('a.bin', 2, index='ix').batch(2)\nplain = ap.range(1)",
        "fed.py",
    )
    assert main(["index", "fed.py:ds"]) == 1
    output = capsys.readouterr()
    assert "read_fixed_length: 3 records in 1 file (" in output.out
    assert "a.bin, byte 4: the last 1 bytes are neither" in output.err
    with pytest.raises(SystemExit):
        main(["index", "fed.py:plain"])
    assert "has no reader with index=" in capsys.readouterr().err
    monkeypatch.setattr(scan.FileScan, "run", None)
    assert len(ap.read_fixed_length("a.bin", 2, index="ix")) == 3


def test_mistakes(tmp_path, user_cache, capsys):
    assert main(["index", f"{tmp_path}/*.tar"]) == 1
    assert "No file matches" in capsys.readouterr().err
    for arguments, message in [
        (["a.tar", "b.txt"], "pass --format"),
        (["a:b", "--index", "c"], "are for files"),
        (["a.tar", "--storage-options", "3"], "must be a dict"),
        (["a.tar", "--storage-options", "{"], "it is not JSON"),
    ]:
        with pytest.raises(SystemExit):
            main(["index", *arguments])
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.log.tar", "a.json.TAR.gz", "a.tar-00001-of-00002", "a.txt.tbz2"])
def test_the_last_telling_suffix_gives_the_format(name, write, user_cache, capsys):
    assert main(["index", str(write(corpora.encode("tar", range(3)), name))]) == 0
    assert "read_tar: 3 records" in capsys.readouterr().out
