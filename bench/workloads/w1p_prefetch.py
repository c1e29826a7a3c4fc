"""W1p with a buffer: W1 with room for 256 elements before the batch

Nanoseconds for each source element; half of them cross the buffer. SPDL always queues between stages, so its row of W1
applies; aiostream has no buffer stage.
"""

from harness.spec import Panel, Target, case
from workloads import w1_overhead as w1

SIZE = 256
measure = w1.measure

CASES = [
    w1.FLOOR,
    TUNED := case("asyncpipe", "AUTOTUNE", w1.asyncpipe_, buffer="tuned"),
    FIXED := case("asyncpipe", f"prefetch({SIZE})", w1.asyncpipe_, buffer=SIZE),
    case("floor", "task and asyncio.Queue", w1.async_generators, buffer=SIZE).but(most_rounds=3),
    case("floor", "thread and queue.Queue", w1.generators, buffer=SIZE).but(most_rounds=3),
    case("streamable", "async buffer", w1.streamable_, buffer=SIZE),
    case("torchdata", "Prefetcher, no snapshots", w1.nodes, buffer=SIZE).but(most_rounds=3),
    case("Grain", "no threads, ThreadPrefetch", w1.grain_, buffer=SIZE).but(most_rounds=3),
    case("tf.data", "graph, fused, autotune off", w1.tf_data, buffer=SIZE).but(most_rounds=3),
]
TARGETS = [
    Target("With a tuned buffer: time, over plain generators", TUNED, "ns/element", "≤", 1.25, over=w1.FLOOR),
    Target(f"With a buffer of {SIZE}: time, over plain generators", FIXED, "ns/element", "≤", 1.25, over=w1.FLOOR),
]
PANELS = [Panel("W1p with a buffer", "ns/element", more_is_better=False)]
