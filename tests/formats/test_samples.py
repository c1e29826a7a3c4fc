"""What earlier releases stored still opens. If this fails, the code is wrong: samples are never written again."""

import inspect
import json
import os
import shutil
import zlib

import msgpack
import pytest

import asyncpipe as ap
from asyncpipe._checkpoint import envelope as state
from asyncpipe._index import layout, scan
from asyncpipe._io.remote import downloads
from asyncpipe._ops.cache import folder
from asyncpipe._runtime import checkpoint
from asyncpipe._sinks import record
from tests.formats import write
from tests.formats.cases import (
    CACHES,
    COPIED,
    EVERY_TYPE,
    HERE,
    JOBS,
    STATES,
    Site,
    all_indexed,
    as_indexed,
    indexed,
    plain,
    read,
    recorded,
    run_job,
    site_in,
)
from tests.sinks.support import lines_in
from tests.support.sample_files import outcomes, with_error_messages

SAVED = sorted(HERE.glob("states-v*/*.state"))
STORED = sorted(path for path in HERE.glob("caches-v*/*") if path.is_dir())
WRITES = pytest.mark.filterwarnings("ignore:.*cut .*gone.txt")  # one case drops a missing file
WITHOUT_A_STAGE = {"tee", "apply", "cardinality", "open", "peek", "reduce", "to_list", "with_options"}


def label(path):
    return f"{path.parent.name}/{path.stem}"


def expected(path):
    return json.loads(path.with_suffix(".json").read_bytes())


def files(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
async def site(tmp_path):
    async with site_in(tmp_path) as site:
        yield site


def test_every_source_and_operator_and_every_version_has_a_sample():
    sources = {name for name in ap.__all__ if inspect.isfunction(getattr(ap, name))} | {"list_folder"}
    sources.remove("from_queue")  # It cannot be saved.
    operators = {name for name in vars(ap.Dataset) if not name.startswith("_")} - WITHOUT_A_STAGE
    operators -= {"write", *(f"write_{kind}" for kind in JOBS)}  # A sink of the user's stores states.
    assert sources | operators == {name.partition("-")[0] for name in STATES}
    advice = "run python -m tests.formats.write"
    assert {path.stem for path in SAVED} == set(STATES), advice
    assert {path.parent.name for path in SAVED} == {f"states-v{n}" for n in range(1, state.VERSION + 1)}, advice
    assert {path.stem for path in STORED if path.parent.name == f"caches-v{folder.VERSION}"} == set(CACHES), advice


@pytest.mark.parametrize("path", SAVED, ids=label)
async def test_a_state_gives_its_remainder(path, site):
    case = STATES[path.stem]
    async with case.build(site).open(state=path.read_bytes()) as iterator:
        assert iterator.epoch == 3
        assert recorded(case, await read(iterator)) == expected(path)


@WRITES
@pytest.mark.parametrize("name", STATES)
async def test_a_state_is_still_written_in_a_version_that_has_its_sample(name, site, tmp_path):
    path = await write.write_state(STATES[name], site, tmp_path, name)
    assert HERE / path.relative_to(tmp_path) in SAVED, "run python -m tests.formats.write"


@pytest.mark.parametrize("path", [path for path in SAVED if path.stem == "cache-complete-contents"], ids=label)
async def test_every_type_of_the_codec_comes_from_the_state_itself(path):
    async with ap.from_items([0] * len(EVERY_TYPE)).cache().open(state=path.read_bytes()) as iterator:
        rest = await read(iterator)
    assert list(map(type, rest)) == list(map(type, EVERY_TYPE[1:]))
    assert plain(rest) == plain(EVERY_TYPE[1:])


@pytest.mark.parametrize("path", STORED, ids=label)
async def test_a_cache_is_read_whole_and_only_what_it_lacks_is_computed(path, tmp_path):
    case, site = CACHES[path.name], Site(tmp_path, shutil.copytree(path, tmp_path / "elsewhere"))
    stored = files(path)
    for missing in max(0, len(expected(path)) - case.after), 0:
        async with case.build(site).open() as iterator:
            assert recorded(case, await read(iterator)) == expected(path)
        assert sum(stage.elements for stage in iterator.stats() if stage.name == "map(str)") == missing
        assert stored.items() <= files(site.cache).items()
        assert len(os.listdir(site.cache)) == 1


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize("version", range(1, record.VERSION + 1))
async def test_a_job_goes_on_from_its_record_and_its_journal(version, kind, tmp_path):
    stored = shutil.copytree(HERE / f"jobs-v{version}" / kind, tmp_path / "job")
    assert list(stored.glob("out/part-*")) and list(stored.rglob("*.segment"))
    order = await ap.range(40).shuffle(5, seed=0).to_list()
    assert await run_job(kind, stored) == order[25:]
    assert await getattr(ap, f"read_{kind}")(stored / "out/*").to_list() == [JOBS[kind](n) for n in order if n % 6]
    assert [line["input"][1] for line in lines_in(stored / "failed")] == [n for n in order if n % 6 == 0]


@pytest.mark.parametrize("version", range(1, layout.VERSION + 1))
def test_an_index_serves_its_files_without_a_scan(version, tmp_path, monkeypatch):
    site = Site(shutil.copytree(HERE / "data", tmp_path / "data"), tmp_path / "new")
    expected = with_error_messages(outcomes(all_indexed(site)))
    monkeypatch.setattr(scan.FileScan, "run", None)
    stored = shutil.copytree(HERE / f"index-v{version}", tmp_path / "stored")
    assert len(indexed(site, stored)[4]) == 1200, "a copy is known by its sample"
    for _ in "from its contents", "from its packs":
        with as_indexed(site.data):
            assert with_error_messages(outcomes(all_indexed(site, stored))) == expected
        (stored / f"v{version}-contents").unlink()


@pytest.mark.parametrize("version", range(1, downloads.VERSION + 1))
def test_a_downloaded_copy_gives_its_pages(version):
    file, data, _ = COPIED
    copy = downloads.Copy(HERE / f"downloads-v{version}", file)
    assert copy.content_encoding() == "gzip"
    assert [copy.read(page, 3) for page in range(3)] == [data[:4096], b"", data[8192:]]


@WRITES
async def test_the_writer_writes_a_new_version_with_no_path_in_it_and_never_overwrites(tmp_path, monkeypatch):
    some = {name: STATES[name] for name in ("interleave-files", "read_text-missing", "cache-on-disk", "read_remote")}
    monkeypatch.setattr(write, "STATES", some)
    monkeypatch.setattr(state, "VERSION", state.VERSION + 1)
    monkeypatch.setattr(checkpoint, "seal", lambda contents, _: state.seal(contents, state.VERSION))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert (
        len(await write.write_missing(tmp_path)) == len(some) + len(CACHES) + len(JOBS) + 2
    )  # and an index and a copy
    assert {path.stem for path in tmp_path.glob(f"states-v{state.VERSION}/*")} == set(some)
    written = files(tmp_path)
    for path, data in written.items():
        contents = zlib.decompress(msgpack.unpackb(data)[3]) if path.suffix == ".state" else data
        assert os.fsencode(tmp_path.name) not in contents
        assert b"127.0.0.1" not in contents
    assert await write.write_missing(tmp_path) == []
    assert files(tmp_path) == written
