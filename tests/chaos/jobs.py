"""A pass that is written by a job, in a chain of runs that crash or are cancelled, and then read back."""

import asyncio
import contextlib
import warnings
from collections import Counter
from unittest import mock

import asyncpipe as ap
from asyncpipe._sinks import file_sink
from asyncpipe._sinks.output import Output
from tests.sinks.support import Crash, Memory, lines_in, shown, write
from tests.support.helpers import ERROR
from tests.support.pipelines import EXACT, FAILURES

# How a number is written in each format, and read from what the reader gives.
FORMS = {
    "jsonl": (lambda x, rng: int(x), int),
    "text": (lambda x, rng: str(x), int),
    "tfrecord": (lambda x, rng: b"%d" % x, int),
    "parquet": (lambda x, rng: {"x": str(x)}, lambda row: int(row["x"])),
    "tar": (lambda x, rng: {"__key__": rng.bytes(8).hex(), "x": str(x)}, lambda sample: int(sample["x"])),
}
_UPSET_RUNS = 4


def check_job(dice, plan, build):
    """`build()` gives the plan's dataset at another speed each time."""
    kind = dice.choice([*FORMS, "sink"])
    target = OwnSink(dice) if kind == "sink" else _Files(dice, kind)
    with warnings.catch_warnings(), mock.patch.object(file_sink, "_COMMIT_SECONDS", 0):
        warnings.filterwarnings("ignore", ".*(failed together|never called before a cache)", ap.PipelineWarning)
        try:
            summary = run_upset(dice, target, build)
        except FAILURES:  # A source has broken, or the sink takes no failures.
            assert ERROR in plan.expected
            summary = None
    good, failures = target.read()
    expected = [x for x in plan.expected if x != ERROR]
    if summary is not None:
        assert (summary.elements, summary.failures) == (len(good), failures)
        assert len(good) + failures == len(plan.expected)
        assert not plan.known or Counter(good) == Counter(expected)
    if plan.known:
        assert good == expected[: len(good)] if plan.order == EXACT else not Counter(good) - Counter(expected)


def run_upset(dice, target, build):
    """Returns the summary of a run to the end, which follows some that crash or are cancelled."""
    for _ in range(_UPSET_RUNS):
        with contextlib.suppress(Crash, TimeoutError):
            asyncio.run(asyncio.wait_for(target.run(build(), dice.randint(1, 5)), dice.choice([0.003, 0.01, 60])))
    return asyncio.run(target.run(build(), None))


class OwnSink:
    def __init__(self, dice):
        self.dice, self.sink = dice, Memory()

    async def run(self, dataset, crash_at):
        self.sink.crash_at = crash_at and self.sink.commits + crash_at
        self.sink.crashes_after = self.dice.random() < 0.5
        return await dataset.write(self.sink, commit_interval=0)

    def read(self):
        return self.sink.rows, 0


class _Files:
    def __init__(self, dice, kind):
        self.dice, self.kind, self.folder = dice, kind, dice.new_folder("job")
        self.compression = dice.choice([None, None, "gzip", "zstd"])

    async def run(self, dataset, crash_at):
        commit, commits, is_after = Output.commit, [], self.dice.random() < 0.5

        def commit_or_crash(*arguments):
            commits.append(None)
            if len(commits) != crash_at or is_after:
                commit(*arguments)
            if len(commits) == crash_at:
                raise Crash

        limit = self.dice.choice([30, 300, 10_000]) * (100 if self.kind == "tar" else 1)
        options = {"failures": self.folder / "failed", "max_file_bytes": limit, "compression": self.compression}
        with mock.patch.object(Output, "commit", commit_or_crash):
            return await write(dataset.random_map(FORMS[self.kind][0]), self.kind, self.folder / "out", **options)

    def read(self):
        paths, read = shown(self.folder / "out"), getattr(ap, f"read_{self.kind}")
        index = self.dice.random() < 0.5  # The job has written it.
        good = list(read(paths, index=index).map(FORMS[self.kind][1])) if paths else []
        return good, len(lines_in(self.folder / "failed"))
