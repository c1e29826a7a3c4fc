"""W8f checkpoint over files: 16 interleaved files of 100,000 lines -> shuffle(10_000) -> batch(250)

Saved at 10% and at 90% of the data. Restoring is timed up to the first batch, five times in a turn, and the batches
that follow must be those of the uninterrupted pass. The files are long enough that at 10% the shuffle has forgotten
its start; before that, restoring has less to skip.
"""

import contextlib
import functools
from itertools import islice
from statistics import median

from harness.spec import Target, case
from workloads.common import check, now
from workloads.texts import Texts

BATCH, CHECKED, REPEATS = 250, 8, 5
FULL, QUICK = Texts(16, 100_000), Texts(16, 1_250)


@contextlib.contextmanager
def prepared(quick):
    for texts in {QUICK, QUICK if quick else FULL}:
        texts.write()
    yield


def pipeline(texts):
    return texts.interleaved(texts.files).shuffle(texts.lines // 10, seed=0).batch(BATCH)


@functools.cache
def saved_at(build, texts, percent):
    with build(texts).open() as it:
        for _ in range(texts.files * texts.lines // BATCH * percent // 100):
            next(it)
        return it.save(), list(islice(it, CHECKED))


def measure(fn, quick, percent):
    texts = QUICK if quick else FULL
    state, following = saved_at(fn, texts, percent)
    times = []
    for _ in range(1 if quick else REPEATS):
        start = now()
        with fn(texts).open(state=state) as it:
            first = next(it)
            times.append(now() - start)
            check([first, *islice(it, CHECKED - 1)] == following, "the restored pass gives other lines")
    return {"ms to restore": median(times) * 1e3, "bytes": len(state)}


CASES = [
    EARLY := case("asyncpipe", "saved at 10%", pipeline, percent=10),
    LATE := case("asyncpipe", "saved at 90%", pipeline, percent=90),
]
TARGETS = [
    Target("Checkpoint of 16 files and shuffle(10_000): size", LATE, "bytes", "<", 4_000),
    Target("Time to restore at 90%, over that at 10%", LATE, "ms to restore", "≤", 1, over=EARLY),
]
