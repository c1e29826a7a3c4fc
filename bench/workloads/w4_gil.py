"""W4 pure Python in processes: 4,096 calls of about 200 µs -> batch(64)

"elements/s" includes the start of workers, and "steady" begins at the first batch. The peers start their workers for
each pass, by forking (Grain spawns). asyncpipe spawns and keeps them: "cold" is the first pass of a new process, and
"warm" a later one. The serial floor makes half of the calls.
"""

import numpy as np

from harness.spec import Panel, Target, case
from workloads import loaders, useful
from workloads.common import Pass, check_equal
from workloads.loaders import CORES

N, BATCH = 4_096, 64


def measure(fn, quick, n=N, unordered=False, **kwargs):
    n = 4 * BATCH * CORES if quick else n
    useful.reset()
    done = Pass(fn(useful.arithmetic, n, BATCH, **kwargs), np.array)
    # The function is affine, which gives the right answers without the work.
    offset, slope = useful.arithmetic.__wrapped__(0), pow(31, useful.STEPS, useful.MODULUS)
    got, expected = done.joined(), (slope * np.arange(n) + offset) % useful.MODULUS
    check_equal(*((np.sort(got), np.sort(expected)) if unordered else (got, expected)))
    share = useful.columns(n, done.rate)
    return {"elements/s": done.rate, "steady": done.steady_rate, **share, "ms to first batch": done.first_ms}


EACH = f"{CORES} processes, a task for each batch"
CASES = [
    SERIAL := case("floor", "serial", loaders.serial, n=N // 2),
    WARM := case("asyncpipe", "warm, AUTOTUNE", loaders.asyncpipe_, executor="process"),
    COLD := case("asyncpipe", "cold, AUTOTUNE", loaders.asyncpipe_, executor="process").but(cold=True),
    case("torchdata", EACH, loaders.nodes, method="process"),
    case("SPDL", f"{EACH}, unordered", loaders.spdl_, processes=True, unordered=True),
    case("streamable", EACH, loaders.streamable_),
    case("DataLoader", f"{CORES} workers", loaders.dataloader),
    case("Grain", f"{CORES} workers", loaders.grain_, workers=CORES, unordered=True).but(most_rounds=2),
    case("tf.data", "numpy_function, AUTOTUNE", loaders.tf_python).but(most_rounds=2),
    case("ProcessPoolExecutor", EACH, loaders.standard_pool).but(aside=True),
]
TARGETS = [
    Target("Pure Python in processes, warm: the cores' time", WARM, "% useful", "≥", 95),
    Target("Rate when warm, over serial", WARM, "elements/s", "≥", 1.7, over=SERIAL),
    Target("Cold start", COLD, "ms to first batch", "≤", 300),
    Target("Warm start", WARM, "ms to first batch", "≤", 20),
]
PANELS = [Panel("W4 pure Python", "elements/s")]
