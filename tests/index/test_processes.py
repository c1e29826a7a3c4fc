"""Indexes, download folders and jobs in real processes, which start together and are killed. And very many files."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

import asyncpipe as ap
from asyncpipe._index import scan
from tests.support import corpora
from tests.support.corpora import numbers
from tests.support.http_server import send, stall
from tests.support.processes import ROOT, wait_until

READ = """
import json, sys, asyncpipe as ap
paths, index, copies, options, ranks, rank = json.loads(sys.argv[1])
records = ap.read_jsonl(paths, index=index, storage_options=options).with_options(download_dir=copies)
print("ready", flush=True)
sys.stdin.readline()
print([int(record["text"][:9]) for record in records.block_shuffle(seed=0, lanes=8).shard(ranks, rank)])
"""


def start(script, *arguments):
    command = [sys.executable, "-W", "error", "-c", script, json.dumps(arguments, default=str)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT)


def release(*processes):
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(file=process.stdin, flush=True)


def result(process):
    output, _ = process.communicate(timeout=200)
    assert process.returncode == 0
    return json.loads(output)


def kill(process):
    process.kill()
    process.communicate()


@pytest.mark.parametrize("storage", ["http", "s3"])
def test_eight_processes_start_together_on_one_index_and_one_download_folder(
    storage, server, bucket, tmp_path, user_cache
):
    files = corpora.contents("jsonl", [400] * 24, 300, "gzip")
    put, options = bucket if storage == "s3" else (server.add, None)
    urls = [put(f"together/{name}", data) for name, data in files.items()]
    index = "s3://data/together-index" if storage == "s3" else tmp_path / "index"
    ranks = [start(READ, urls, index, tmp_path / "copies", options, 8, rank) for rank in range(8)]
    release(*ranks)
    found = list(map(result, ranks))
    assert server.take_traffic() < 1.3 * sum(map(len, files.values())), "each file is indexed by one, and kept for all"
    whole = numbers(ap.read_jsonl(urls, index=tmp_path / "own", storage_options=options).block_shuffle(seed=0, lanes=8))
    assert sorted(whole) == list(range(9600))
    assert found == [whole[rank::8] for rank in range(8)]


def test_a_builder_and_a_downloader_killed_at_any_moment_leave_nothing_wrong(server, tmp_path):
    urls = [server.add(name, data) for name, data in corpora.contents("jsonl", [500] * 40, 400).items()]
    expected = numbers(ap.read_jsonl(urls, index=tmp_path / "own").block_shuffle(seed=0, lanes=8))
    rng = random.Random(0)
    for round in range(4):
        index, copies = tmp_path / f"index{round}", tmp_path / f"copies{round}"
        for _ in range(4):
            server.take_traffic()
            process = start(READ, urls, index, copies, None, 1, 0)
            release(process)
            wait_until(lambda: len(server.requests) >= len(urls))
            time.sleep(rng.uniform(0, 0.4))
            kill(process)
        records = ap.read_jsonl(urls, index=index).with_options(download_dir=copies)
        assert numbers(records.block_shuffle(seed=0, lanes=8)) == expected


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_build_goes_on_where_it_was_stopped(stop, server, tmp_path, monkeypatch):
    urls = [server.add(name, data) for name, data in corpora.contents("text", [1000] * 30).items()]

    async def stall_the_long(request, response, data):
        is_stalled = request.path.endswith("7.text") and len(data) > 50_000
        await (stall(1000) if is_stalled else send)(request, response, data)

    server.faults.extend([stall_the_long] * 1000)
    command = [sys.executable, "-m", "asyncpipe", "index", *urls, "--index", tmp_path]
    interruptible = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as builder:
        wait_until(lambda: len(list(tmp_path.glob("*.pack"))) == 27)
        builder.send_signal(stop)
        assert builder.stderr.read() == ("asyncpipe index: stopped; run it again to go on\n" * (stop == signal.SIGINT))
    server.faults.clear()
    scanned, run = [], scan.FileScan.run
    monkeypatch.setattr(scan.FileScan, "run", lambda *arguments: scanned.append(run(*arguments)))
    assert numbers(ap.read_text(urls, index=tmp_path)) == list(range(30_000))
    assert len(scanned) == 3


TRAIN = """
import json, pathlib, sys, asyncpipe as ap
from asyncpipe._util import clock
clock.stopwatch = lambda: 0.0  # A stall of a busy machine must not bring a warning.
folder, kind, leg, ranks, rank = json.loads(sys.argv[1])
if kind == "blocks":
    records = ap.read_jsonl(f"{folder}/data/*", index=f"{folder}/index")
    records = records.block_shuffle(seed=0, lanes=24).shard(ranks, rank)
else:
    files = lambda i: ap.list_files(f"{folder}/data/*").shard(12, i).shuffle(seed=0)
    records = ap.from_partitions(lambda i: files(i).interleave(ap.read_jsonl, 2).shuffle(9), 12, shard=(ranks, rank))
state = pathlib.Path(folder, "state").read_bytes() if leg else None
with records.batch(24 // ranks, collate=list).prefetch().open(state=state) as batches:
    for batch in batches:
        print(json.dumps([[int(record["text"][:9]) for record in batch], batches.save().hex()]), flush=True)
"""


@pytest.mark.parametrize("kind", ["blocks", "partitions"])
def test_a_job_that_is_killed_and_resumed_on_4_3_and_6_ranks_sees_each_record_once(kind, tmp_path):
    corpora.on_disk(tmp_path, "jsonl", [100 + n for n in range(24)], compression="gzip")
    seen = []
    for leg, (ranks, steps) in enumerate([(4, 31), (3, 40), (6, None)]):
        processes = [start(TRAIN, tmp_path, kind, leg, ranks, rank) for rank in range(ranks)]
        states = []
        for process in processes:
            lines = process.stdout.readlines() if steps is None else [process.stdout.readline() for _ in range(steps)]
            kill(process)
            seen += [number for line in lines for number in json.loads(line)[0]]
            states.append(bytes.fromhex(json.loads(lines[-1])[1]))
        (tmp_path / "state").write_bytes(states[-1] if kind == "blocks" else ap.merge_states(states))
    assert sorted(seen) == list(range(sum(range(100, 124))))


def test_a_hundred_thousand_tiny_files(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(100_000):
        with open(f"{tmp_path}/data/{number:06}", "wb") as file:
            file.write(b"%09d\n" % number if number % 1000 else b"")
    lines = ap.read_text(tmp_path / "data/*", index=tmp_path / "index")
    expected = [number for number in range(100_000) if number % 1000]
    assert len(lines) == len(expected)
    assert numbers(lines.skip(90_000).shard(7, 2)) == expected[90_000:][2::7]
    shuffled = numbers(lines.block_shuffle(seed=0).shard(8, 3))
    assert len(set(shuffled).intersection(expected)) == len(expected[3::8])


def test_one_huge_file_and_very_unequal_ones(tmp_path):
    (tmp_path / "data").mkdir()
    with open(tmp_path / "data/0", "wb") as file:  # It is sparse.
        file.seek(10 * 999_999_999)
        file.write(b"the last 1")
    (tmp_path / "data/1").write_bytes(b"")
    (tmp_path / "data/2").write_bytes(b"the last 2")
    records = ap.read_fixed_length(tmp_path / "data/*", 10, index=tmp_path / "index")
    assert len(records) == 10**9 + 1
    assert list(records.skip(10**9 - 2)) == [bytes(10), b"the last 1", b"the last 2"]
    for shuffled in records.shuffle(seed=0), records.block_shuffle(1 << 20, seed=0):
        assert list(shuffled.skip(10**9 - 99)) == [bytes(10)] * 100
    assert sum(os.path.getsize(path) for path in (tmp_path / "index").iterdir()) < 2000
