"""A job that is killed again and again: `python -m tests.sinks.killed MODE FOLDER [STORAGE_OPTIONS]`.

Each run is a fork of this process, which has imported everything and has no thread. After each kill another fork checks
that only whole files show. It prints how many kills there were.
"""

import asyncio
import itertools
import json
import os
import random
import signal
import sys
import time
import traceback

import fsspec

import asyncpipe as ap
from asyncpipe._index import scan
from asyncpipe._sinks import file_sink, journal, places
from tests.sinks.support import read_elsewhere

LOCAL_STEPS = "fsync", "replace", "rename", "unlink", "rmdir", "mkdir"


class Job:
    """Of the numbers below `count`, it drops the multiples of 5, and fails on those of 7."""

    def __init__(self, folder, count, kind="jsonl", options=None, file_bytes=300, pause=0.001):
        self.folder, self.count, self.kind, self.options = folder, count, kind, options or {}
        self.file_bytes, self.pause = file_bytes, pause
        self.compression = "gzip" if kind == "jsonl" else None

    async def call(self, n):
        await asyncio.sleep(random.uniform(0, self.pause))
        if n % 7 == 0:
            raise ValueError(n)
        return {"n": n}

    def write(self, overwrite=False):
        rows = ap.range(self.count).shuffle(20).filter(lambda n: n % 5).map(self.call, 8, sloppy=True).shuffle(4)
        job = getattr(rows, f"write_{self.kind}")(
            f"{self.folder}/out",
            failures=f"{self.folder}/failed",
            compression=self.compression,
            max_file_bytes=self.file_bytes,
            overwrite=overwrite,
            storage_options=self.options,
        )
        return asyncio.run(job)

    def files(self, name):
        fs, path = fsspec.url_to_fs(f"{self.folder}/{name}", use_listings_cache=False, **self.options)
        paths = sorted(path for path in fs.glob(f"{path}/*") if not os.path.basename(path).startswith("."))
        assert [os.path.basename(path)[:10] for path in paths] == [f"part-{n:05}" for n in range(len(paths))]
        return list(map(fs.cat_file, paths))

    def check_shown(self):
        good = [row["n"] for data in self.files("out") for row in read_elsewhere(self.kind, data, self.compression)]
        bad = [line["input"] for data in self.files("failed") for line in read_elsewhere("jsonl", data)]
        assert len(set(good + bad)) == len(good + bad), "an element is there twice"
        return sorted(good), sorted(bad)

    def finish(self, overwrite=False):
        summary = self.write(overwrite)
        kept = [n for n in range(self.count) if n % 5]
        good, bad = self.check_shown()
        assert (good, bad) == ([n for n in kept if n % 7], [n for n in kept if n % 7 == 0])
        files = self.files("out")
        assert summary == ap.WriteSummary(len(good), len(bad), len(files), sum(map(len, files)))
        scan.FileScan.run = None
        read = getattr(ap, f"read_{self.kind}")
        assert len(read(f"{self.folder}/out/part-*", index=True, storage_options=self.options)) == len(good)
        fs, path = fsspec.url_to_fs(self.folder, **self.options)
        own = {os.path.basename(path) for path in fs.find(path) if ".asyncpipe-jobs" in path}
        assert own <= {"lock", "record", "owner"}, own


def was_killed(work, after=None):
    """Do `work` in a fork, and kill that `after` so many seconds."""
    if not (child := os.fork()):
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if after is not None:
        time.sleep(after)
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def die_at(step, owner, names):
    """The process is killed just before that call among those of the named functions."""
    calls = itertools.count()

    def counted(fn):
        def call(*args, **kwargs):
            if next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return fn(*args, **kwargs)

        return call

    for name in names:
        setattr(owner, name, counted(getattr(owner, name)))


def at_every_step(folder, options=None, overwrite=False):
    file_sink._COMMIT_SECONDS = 0.002
    journal._SMALL_BYTES, journal._SMALL_STATES = 600, 0
    for step in itertools.count():
        job = Job(f"{folder}/{step}", 40, options=options, file_bytes=150 if options is None else 250)
        if overwrite:
            was_killed(job.write)

        def run(job=job, step=step):
            if options is None:
                die_at(step, os, LOCAL_STEPS)
            else:
                die_at(step, places.RemotePlace, ["write", "take_in", "move", "remove"])
            job.write(overwrite)

        if not was_killed(run):
            return step
        was_killed(lambda job=job, step=step: job.check_shown() and job.finish(overwrite and step % 2 == 0))


def at_random(folder, kills=200):
    file_sink._COMMIT_SECONDS = 0.01
    journal._SMALL_BYTES, journal._SMALL_STATES = 1000, 0
    done = 0
    for number in itertools.count():
        job = Job(f"{folder}/{number}", 3000, ("jsonl", "parquet")[number % 2], file_bytes=4000, pause=0.003)
        longest = 0.05
        while done < kills and was_killed(job.write, random.uniform(0, longest)):
            done += 1
            longest *= 1.06  # So that a job ends on a slow machine too.
            was_killed(job.check_shown)
        was_killed(job.finish)
        if done == kills:
            return done


if __name__ == "__main__":
    mode, folder, *rest = sys.argv[1:]
    for name in "pyarrow.parquet", "asyncpipe._sinks.formats.parquet", "asyncpipe._tuner.tuner", "s3fs":
        __import__(name)
    if mode == "random":
        print(at_random(folder))
    else:
        print(at_every_step(folder, *map(json.loads, rest), overwrite=mode == "overwrite"))
