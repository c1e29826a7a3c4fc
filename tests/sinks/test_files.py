"""A job's folder: going on, failures, other writers and other files."""

import asyncio
import errno
import io
import os
import re
import shutil
from pathlib import Path

import fsspec
import pytest
from blockbuster import blockbuster_ctx

import asyncpipe as ap
from asyncpipe._sinks import file_sink, lease, output, record
from asyncpipe._sinks.journal import Journal
from tests.sinks.support import lines_in, shown, snapshot
from tests.support.helpers import Boom, fail_on, until

pytestmark = pytest.mark.usefixtures("user_cache")


def numbers(count=100, *failing, calls=None):
    check = fail_on(*failing)
    return ap.range(count).map(lambda n: (calls is not None and calls.append(n)) or check(n), name="check")


async def interrupted(folder, at=50, **options):
    with pytest.raises(Boom):
        await numbers(100, at).write_jsonl(folder, **options)


class Held:
    """A job that stands still after 50 elements until it is let go."""

    def __init__(self, folder, **options):
        self.go, self.reached = asyncio.Event(), False
        self.task = asyncio.ensure_future(ap.range(100).map(self.hold).write_jsonl(folder, **options))

    async def hold(self, n):
        if n == 50:
            self.reached = True
            await self.go.wait()
        return n


async def test_a_failed_element_raises_and_the_next_run_tries_it_again(tmp_path):
    with pytest.raises(Boom) as caught:
        await numbers(100, 50).write_jsonl(tmp_path, max_file_bytes=60)
    assert caught.value.__notes__ == ["in the pipeline's stage check, element 50"]
    assert lines_in(tmp_path) == list(range(43))
    calls = []
    summary = await numbers(calls=calls).write_jsonl(tmp_path, max_file_bytes=60)
    assert (lines_in(tmp_path), calls) == (list(range(100)), list(range(50, 100)))
    assert summary == ap.WriteSummary(100, 0, 5, 290)
    before, calls = snapshot(tmp_path), []
    assert await numbers(calls=calls).write_jsonl(tmp_path) == summary
    assert (snapshot(tmp_path), calls) == (before, [])
    assert sorted(os.listdir(tmp_path / ".asyncpipe-jobs/part")) == ["lock", "record"]


async def test_an_empty_dataset_is_a_finished_job_with_no_file(tmp_path):
    for _ in range(2):
        assert await ap.range(0).write_parquet(tmp_path / "a/b") == ap.WriteSummary(0, 0, 0, 0)
    assert shown(tmp_path / "a/b") == []


async def test_a_job_that_has_written_nothing_may_change_its_pipeline(tmp_path):
    with pytest.raises(ap.DataError):
        await ap.range(3).write_text(tmp_path)
    assert (await ap.range(3).map(str).write_text(tmp_path)).elements == 3


async def test_failures_go_to_their_folder_with_their_inputs(tmp_path):
    class Opaque:
        def __repr__(self):
            return "<opaque>"

    def parse(value):
        if not isinstance(value, int):
            raise ValueError(f"not {type(value).__name__} \ud800")
        return value

    inputs = ap.from_items([0, {"a": "b"}, 2, Opaque(), 4]).map(parse, 4, retries=ap.Retry(1, backoff=0))
    summary = await inputs.write_jsonl(tmp_path / "out", failures=tmp_path / "failed")
    assert (summary.elements, summary.failures, summary.files, lines_in(tmp_path / "out")) == (3, 2, 1, [0, 2, 4])
    assert lines_in(tmp_path / "failed") == [
        {
            "error": "ValueError",
            "message": "not dict \ud800",
            "stage": "map(parse)",
            "position": 1,
            "input": {"a": "b"},
        },
        {
            "error": "ValueError",
            "message": "not Opaque \ud800",
            "stage": "map(parse)",
            "position": 3,
            "input": "<opaque>",
        },
    ]


async def test_failures_may_be_asked_for_later_and_then_left_out(tmp_path):
    out, failed = tmp_path / "out", tmp_path / "failed"
    await interrupted(out, 10)

    def breaking(n):
        raise SystemExit if n == 60 else Boom

    with pytest.raises(SystemExit):
        await ap.range(100).map(lambda n: breaking(n) if n in (10, 60) else n).write_jsonl(out, failures=failed)
    summary = await numbers().write_jsonl(out)
    assert (summary.elements, [line["input"] for line in lines_in(failed)]) == (99, [10])


async def test_many_failures_make_files_of_their_own_size(tmp_path):
    summary = await numbers(100, *range(1, 100)).write_jsonl(
        tmp_path / "a", failures=tmp_path / "b", max_file_bytes=999
    )
    assert (summary.files, len(shown(tmp_path / "b")) > 5) == (1, True)
    assert [line["input"] for line in lines_in(tmp_path / "b")] == list(range(1, 100))


async def test_a_bad_line_is_a_failure_but_a_source_that_breaks_raises(tmp_path, write):
    paths = [write("1\n{\n2\n"), tmp_path / "late.jsonl"]
    with pytest.raises(FileNotFoundError):
        await ap.read_jsonl(paths).write_jsonl(tmp_path / "out", failures=tmp_path / "failed")
    write("3\n", "late.jsonl")
    await ap.read_jsonl(paths).write_jsonl(tmp_path / "out", failures=tmp_path / "failed")
    assert (lines_in(tmp_path / "out"), [line["error"] for line in lines_in(tmp_path / "failed")]) == (
        [1, 2, 3],
        ["DataError"],
    )
    with pytest.raises(Boom):
        await (
            ap.range(2)
            .flat_map(lambda n: map(fail_on(1), range(3)))
            .write_jsonl(tmp_path / "a", failures=tmp_path / "b")
        )


async def test_a_failure_that_takes_a_batch_along_warns(tmp_path):
    with pytest.warns(ap.PipelineWarning, match="one failure for 4 elements"):
        await numbers(8, 1).batch(4).unbatch().write_jsonl(tmp_path / "a", failures=tmp_path / "b")


async def test_a_slow_job_commits_while_it_waits_and_makes_no_small_files(tmp_path, monkeypatch):
    commits = []
    commit = Journal.commit
    monkeypatch.setattr(Journal, "commit", lambda self, progress: commit(self, progress) or commits.append(progress))
    monkeypatch.setattr(file_sink, "_COMMIT_SECONDS", 0.001)

    async def slow(n):
        await until(lambda: n == 0 or (commits and commits[-1].elements == n))
        assert shown(tmp_path) == []
        assert len(list(tmp_path.rglob("*.segment"))) <= 1
        return n

    await ap.range(30).map(slow).write_jsonl(tmp_path)
    assert (len(shown(tmp_path)), lines_in(tmp_path)) == (1, list(range(30)))


async def test_a_local_job_commits_at_least_once_a_second(tmp_path, monkeypatch):
    """`test_user_sink.py` shows on a virtual clock that a job keeps to its sink's interval."""
    intervals, job = [], file_sink.Job
    monkeypatch.setattr(file_sink, "Job", lambda *args: intervals.append(args[1].commit_interval) or job(*args))
    await numbers().write_jsonl(tmp_path)
    assert len(intervals) == 1 and intervals[0] < 1


async def test_each_file_is_on_the_disk_before_its_name_counts_and_each_name_before_the_next(tmp_path, monkeypatch):
    synced, unsynced_folders, named, sync = set(), set(), set(), os.fsync
    monkeypatch.setattr(file_sink, "_COMMIT_SECONDS", 0)
    monkeypatch.setattr(output.Output, "_index", lambda *_: None)  # A reader would build it again.

    def noting_sync(descriptor):
        found = os.fstat(descriptor)
        synced.add((found.st_ino, found.st_size, found.st_mtime_ns))
        unsynced_folders.discard(found.st_ino)
        sync(descriptor)

    def checked(rename):
        def call(source, target):
            found, kind = os.stat(source), Path(target).suffix or Path(target).name
            assert kind == ".staged" or (found.st_ino, found.st_size, found.st_mtime_ns) in synced
            assert not unsynced_folders
            rename(source, target)
            unsynced_folders.add(Path(target).parent.stat().st_ino)
            named.add(kind)

        return call

    monkeypatch.setattr(os, "fsync", noting_sync)
    for name in "rename", "replace":
        monkeypatch.setattr(os, name, checked(getattr(os, name)))
    rows = numbers(30, 7).with_options(max_run_length=5)
    await rows.write_jsonl(tmp_path / "out", failures=tmp_path / "failed", max_file_bytes=40)
    assert (named, unsynced_folders) == ({".segment", ".staged", "record", "owner", ".jsonl"}, set())


async def test_a_mixture_goes_on_in_its_order(tmp_path):
    def mixed(*failing):
        parts = [ap.range(start, start + 50).shuffle(9, seed=0).filter(lambda n: n % 3) for start in (0, 50)]
        return ap.sample_from_datasets(parts, seed=0).map(fail_on(*failing), 4)

    order = await mixed().to_list()
    for failing in order[5], order[30], order[31]:
        with pytest.raises(Boom):
            await mixed(failing).write_jsonl(tmp_path, max_file_bytes=60)
    await mixed().write_jsonl(tmp_path)
    assert lines_in(tmp_path) == order


async def test_a_cancelled_job_has_committed_and_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr(file_sink, "_COMMIT_SECONDS", 1000)
    held = Held(tmp_path)
    await until(lambda: held.reached)
    await asyncio.sleep(0.3)
    held.task.cancel()
    await asyncio.wait([held.task])
    calls = []
    await numbers(calls=calls).write_jsonl(tmp_path)
    assert (held.task.cancelled(), lines_in(tmp_path), calls[0]) == (True, list(range(100)), 50)


async def test_progress_shows_a_resumed_jobs_true_count(tmp_path):
    def job(*failing):
        bar = io.StringIO()
        dataset = ap.range(100).map(fail_on(*failing), 4, sloppy=True, buffer_size=0)
        return bar, dataset.progress(file=bar, mininterval=0).write_jsonl(tmp_path)

    with pytest.raises(Boom):
        await job(70)[1]
    bar, resumed = job()
    await resumed
    counts = list(map(int, re.findall(r"(\d+)/100", bar.getvalue())))
    assert 60 <= counts[0] <= 80 and counts[-1] == 100 and counts == sorted(counts)


async def test_ranks_share_a_folder_and_overwrite_removes_only_its_own(tmp_path):
    out, failed = tmp_path / "out", tmp_path / "failed"
    prefixes = "a", "a-1", "a-00000"
    jobs = [numbers(30, 7).write_jsonl(out, prefix=prefix, failures=failed, max_file_bytes=30) for prefix in prefixes]
    await asyncio.gather(*jobs)
    (out / "notes.txt").write_text("mine")
    others = {
        path: data for path, data in snapshot(tmp_path).items() if not re.match(r"a-\d{5}\.|record|v1-", path.name)
    }
    summary = await ap.from_items(["x"]).write_text(out, prefix="a", overwrite=True)
    assert (summary.elements, (out / "a-00000.txt").read_text()) == (1, "x\n")
    assert list(tmp_path.glob("*/a-?????.jsonl")) == []
    assert others.items() <= snapshot(tmp_path).items() and len(shown(failed)) == 2


async def test_a_second_writer_is_refused(tmp_path):
    held = Held(tmp_path)
    await until(lambda: held.reached)
    for overwrite in False, True:
        with pytest.raises(ap.PipelineError, match="another writer is at work on the prefix 'part'"):
            await numbers().write_jsonl(tmp_path, overwrite=overwrite)
    held.go.set()
    await held.task
    assert lines_in(tmp_path) == list(range(100))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name", ["out/part-00007.jsonl", "out/part-00000-3f2a.snappy.parquet", "failed/part-00000.jsonl"]
)
async def test_files_that_it_did_not_write_are_refused(name, overwrite, tmp_path, write):
    write("mine", name)
    with pytest.raises(FileExistsError, match=f"did not write it.*{name}"):
        await numbers().write_jsonl(tmp_path / "out", failures=tmp_path / "failed", overwrite=overwrite)
    assert {path.name: data for path, data in snapshot(tmp_path).items() if path.name != "lock"} == {
        name.partition("/")[2]: b"mine"
    }


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    ("job", "problem"),
    [
        (lambda folder: numbers(101).write_jsonl(folder), "another pipeline: range.*stop was 100"),
        (lambda folder: numbers().shuffle(5).write_jsonl(folder), "another pipeline: shuffle"),
        (lambda folder: numbers().write_jsonl(folder, compression="gzip"), "writes .jsonl files, and not .jsonl.gz"),
        (lambda folder: numbers().write_text(folder), "and not .txt"),
    ],
)
async def test_another_job_is_refused_before_anything_is_changed(job, problem, is_finished, tmp_path):
    await interrupted(tmp_path, max_file_bytes=60)
    if is_finished:
        await numbers().write_jsonl(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(ap.CheckpointError, match=f"{problem}.*overwrite=True"):
        await job(tmp_path)
    assert snapshot(tmp_path) == before


async def test_another_number_of_ranks_is_refused(tmp_path, write):
    lines = ap.read_jsonl(write("1\n" * 100), index=True).block_shuffle(seed=0, lanes=6)
    counter = iter(range(100))
    with pytest.raises(Boom):
        await lines.shard(2, 0).map(lambda _: fail_on(9)(next(counter))).write_jsonl(tmp_path / "out")
    with pytest.raises(ap.CheckpointError, match="shard"):
        await lines.shard(3, 0).map(int).write_jsonl(tmp_path / "out")


@pytest.mark.parametrize("failing", [(), (2,)])
async def test_other_input_files_are_refused(failing, tmp_path, write):
    write("1\n2\n", "in/a.jsonl")
    out = tmp_path / "out"
    await asyncio.gather(
        ap.read_jsonl(tmp_path / "in/*").map(fail_on(*failing)).write_jsonl(out), return_exceptions=True
    )
    write("3\n", "in/b.jsonl")
    before = snapshot(out)
    with pytest.raises(ap.CheckpointError, match="there were 1 files and are now 2"):
        await ap.read_jsonl(tmp_path / "in/*").map(int).write_jsonl(out)
    assert snapshot(out) == before
    if not failing:
        shutil.rmtree(tmp_path / "in")
        assert (await ap.read_jsonl(tmp_path / "in/*").map(int).write_jsonl(out)).elements == 2


async def test_overwrite_never_removes_the_input(tmp_path):
    await numbers().write_jsonl(tmp_path)
    with pytest.raises(ValueError, match="reads .*part-00000.jsonl, which overwrite=True would remove"):
        await ap.read_jsonl(tmp_path / "*.jsonl").write_jsonl(tmp_path, overwrite=True)
    assert lines_in(tmp_path) == list(range(100))


@pytest.mark.parametrize(
    ("spoil", "problem"), [(os.unlink, "is missing"), (lambda path: path.write_text("1\n"), "has 2 bytes")]
)
async def test_a_file_that_has_gone_or_changed_is_named(spoil, problem, tmp_path):
    await numbers().write_jsonl(tmp_path, max_file_bytes=60)
    spoil(tmp_path / "part-00001.jsonl")
    with pytest.raises(ap.DataError, match=f"part-00001.jsonl, which this job has written, {problem}"):
        await numbers().write_jsonl(tmp_path)
    await numbers().write_jsonl(tmp_path, overwrite=True)
    assert lines_in(tmp_path) == list(range(100))


async def test_a_job_goes_on_after_its_folders_were_moved(tmp_path):
    def job(dataset, folder):
        return dataset.write_jsonl(tmp_path / folder / "out", failures=tmp_path / folder / "failed", max_file_bytes=60)

    with pytest.raises(SystemExit):
        await job(ap.range(100).map(lambda n: exit() if n == 70 else fail_on(3, 69)(n)), "a")
    (tmp_path / "a").rename(tmp_path / "b")
    await job(numbers(), "b")
    assert (len(lines_in(tmp_path / "b/out")), [line["input"] for line in lines_in(tmp_path / "b/failed")]) == (
        98,
        [3, 69],
    )


async def test_damage_in_the_jobs_records_is_an_error_and_the_remedy_works(tmp_path, monkeypatch):
    await interrupted(tmp_path, max_file_bytes=60)
    (segment,) = tmp_path.rglob("*.segment")
    stored = tmp_path / ".asyncpipe-jobs/part/record"
    for path in stored, segment:
        whole = path.read_bytes()
        for at in range(0, len(whole), 23):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(ap.DataError, match="is damaged"):
                await numbers().write_jsonl(tmp_path)
        path.write_bytes(whole)
    with monkeypatch.context() as patch:
        patch.setattr(record, "VERSION", 0)
        with pytest.raises(ap.DataError, match="newer than this release"):
            await numbers().write_jsonl(tmp_path)
    shutil.rmtree(segment.parent)
    await numbers().write_jsonl(tmp_path)
    assert lines_in(tmp_path) == list(range(100))


async def test_a_pipeline_that_cannot_be_saved_is_written_with_a_warning(tmp_path):
    def job(folder, *failing, **options):
        return ap.from_iterable(map(int, range(50))).map(fail_on(*failing)).write_jsonl(tmp_path / folder, **options)

    with pytest.warns(ap.PipelineWarning, match="cannot be continued") as warned:
        summary = await job("whole", max_file_bytes=30)
    assert (len(warned), lines_in(tmp_path / "whole"), await job("whole")) == (1, list(range(50)), summary)
    with pytest.warns(ap.PipelineWarning, match="cannot be continued"), pytest.raises(Boom):
        await job("cut", 20)
    with pytest.raises(ap.CheckpointError, match="was interrupted, and cannot be continued"):
        await job("cut")
    assert lines_in(tmp_path / "cut") == list(range(20))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
async def test_a_full_disk_names_the_element_at_each_step_and_the_job_goes_on(kind, tmp_path, monkeypatch):
    rows = ap.range(60).map(lambda n: {"n": n})
    sync, left = os.fsync, [0]
    monkeypatch.setattr(file_sink, "_COMMIT_SECONDS", 0)

    def sync_or_fail(descriptor):
        left[0] -= 1
        if left[0] == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_or_fail)
    for step in range(4, 30):
        write = getattr(rows.with_options(max_run_length=10), f"write_{kind}")
        left[0] = step
        with pytest.raises(OSError, match=r"element \d+ cannot be written in .*No space left") as caught:
            await write(tmp_path / str(step), max_file_bytes=200)
        assert caught.value.errno == errno.ENOSPC
        await write(tmp_path / str(step), max_file_bytes=200)
        assert await getattr(ap, f"read_{kind}")(tmp_path / f"{step}/*").to_list() == await rows.to_list()


async def test_nothing_blocks_the_loop(tmp_path):
    await numbers().write_jsonl(tmp_path / "imports")
    with blockbuster_ctx("asyncpipe"):
        await numbers(5000, 7).write_jsonl(tmp_path / "a", failures=tmp_path / "b", max_file_bytes=9000)


@pytest.mark.parametrize("name", ["[a] b", "c*"])
async def test_the_name_of_a_folder_at_a_url_is_no_pattern(name, tmp_path):
    await numbers().write_jsonl(f"memory://{tmp_path.name}/{name}")
    assert fsspec.filesystem("memory").cat_file(f"/{tmp_path.name}/{name}/part-00000.jsonl").count(b"\n") == 100


async def test_a_folder_may_be_relative_at_home_or_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in "a", "~/b", (tmp_path / "c d").as_uri():
        await numbers().write_jsonl(folder)
    assert [lines_in(tmp_path / name) for name in ("a", "b", "c d")] == [list(range(100))] * 3
    await interrupted(url := f"memory://{tmp_path.name}", max_file_bytes=60)
    await numbers().write_jsonl(url)
    assert await ap.read_jsonl(f"{url}/*.jsonl").to_list() == list(range(100))


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"folder": 3}, TypeError, "folder"),
        ({"folder": "http://127.0.0.1:1/a"}, ValueError, "HTTP"),
        *[({"prefix": prefix}, ValueError, "prefix") for prefix in ("", "a/b", "..", "_a")],
        ({"prefix": 0}, TypeError, "prefix"),
        ({"compression": "auto"}, ValueError, "compression"),
        ({"max_file_bytes": 0}, ValueError, "max_file_bytes"),
        ({"failures": "out/"}, ValueError, "failures"),
        ({"failures": True}, TypeError, "failures"),
        ({"overwrite": "yes"}, TypeError, "overwrite"),
        ({"storage_options": []}, TypeError, "storage_options"),
    ],
)
async def test_bad_arguments_are_named(options, error, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for write in numbers().write_jsonl, numbers().write_parquet:
        with pytest.raises(error, match=name):
            await write(**{"folder": "out", **options})
    assert os.listdir(tmp_path) == []


@pytest.mark.keeps_resources
class TestOnS3:
    @pytest.fixture
    def options(self, bucket, remote, monkeypatch):
        monkeypatch.setattr(lease, "TIMING", lease.Timing(beat=0.05, patience=30))
        return {"storage_options": bucket[1]}

    async def test_an_error_publishes_what_came_before_and_failures_may_be_local(self, options, tmp_path):
        await interrupted("s3://data/error", **options)
        assert await ap.read_jsonl("s3://data/error/*.jsonl", **options).to_list() == list(range(50))
        await numbers(100, 60).write_jsonl("s3://data/error", failures=tmp_path, **options)
        assert len(await ap.read_jsonl("s3://data/error/*.jsonl", **options).to_list()) == 99
        assert [line["input"] for line in lines_in(tmp_path)] == [60]
        await numbers(3).write_jsonl("s3://data/error", overwrite=True, **options)
        assert (await ap.read_jsonl("s3://data/error/*.jsonl", **options).to_list(), shown(tmp_path)) == ([0, 1, 2], [])

    async def test_a_second_writer_is_refused_from_this_machine_and_another(self, options, tmp_path, monkeypatch):
        held = Held("s3://data/two", **options)
        await until(lambda: held.reached)
        for _ in "this machine", "another":
            with pytest.raises(ap.PipelineError, match="another writer"):
                await numbers().write_jsonl("s3://data/two", **options)
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        held.go.set()
        assert (await held.task).elements == 100

    async def test_a_writer_that_seemed_dead_commits_no_more(self, options, tmp_path, monkeypatch):
        monkeypatch.setattr(lease, "TIMING", lease.Timing(beat=1000, patience=0))
        held = Held("s3://data/stalled", **options)
        await until(lambda: held.reached)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        await numbers().write_jsonl("s3://data/stalled", max_file_bytes=100, **options)
        held.go.set()
        with pytest.raises(ap.PipelineError, match="another writer"):
            await held.task
        assert await ap.read_jsonl("s3://data/stalled/*.jsonl", **options).to_list() == list(range(100))

    async def test_a_missing_bucket_is_an_error_before_any_element(self, options):
        calls = []
        with pytest.raises(FileNotFoundError, match="bucket does not exist.*'s3://nowhere/a'$"):
            await numbers(calls=calls).write_jsonl("s3://nowhere/a", **options)
        assert calls == []


async def test_a_failures_input_loses_only_what_has_no_json_form(tmp_path):
    row = {"vector": [0.5] * 20 + [float("nan")], **dict.fromkeys("abcde", "x" * 2000), (1, 2): range(2), "id": 7}
    await ap.from_items([row]).write_jsonl(tmp_path / "out", failures=tmp_path / "failed")
    kept = {key: row[key] for key in (*"abcde", "id")}
    assert lines_in(tmp_path / "failed")[0]["input"] == {
        "vector": [0.5] * 20 + ["nan"],
        "(1, 2)": "range(0, 2)",
        **kept,
    }


async def test_a_job_that_would_read_its_own_output_says_so_and_can_go_on(tmp_path, write):
    write("".join(f"{n}\n" for n in range(50)), "input.jsonl")

    def copy(pattern, *failing):
        rows = ap.read_jsonl(tmp_path / pattern).map(fail_on(*failing), name="check")
        return rows.write_jsonl(tmp_path, max_file_bytes=30)

    with pytest.raises(Boom):
        await copy("*.jsonl", 40)
    with pytest.raises(ValueError, match=r"would now read .*part-00000.jsonl, which this job has written"):
        await copy("*.jsonl")
    await copy("input.jsonl")
    assert lines_in(tmp_path, "part") == list(range(50))


async def test_overwrite_leaves_the_failures_of_a_job_that_has_taken_their_folder_over(tmp_path):
    failed = tmp_path / "failed"
    await numbers(9, 1).write_jsonl(tmp_path / "first", failures=failed)
    shutil.rmtree(failed)
    await numbers(9, 2).write_jsonl(tmp_path / "second", failures=failed)
    with pytest.raises(FileExistsError, match="this job did not write it"):
        await numbers(9, 1).write_jsonl(tmp_path / "first", failures=failed, overwrite=True)
    await numbers(9).write_jsonl(tmp_path / "first", overwrite=True)
    assert [line["input"] for line in lines_in(failed)] == [2]
