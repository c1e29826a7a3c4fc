"""The clock by which asyncpipe judges that user code has taken too long.

A warning that rests on real time also fires when a busy machine stalls the process. Tests therefore inject a clock that
moves only when they say so. A pass reads `stopwatch` once, when it is opened.
"""

import contextlib
from collections.abc import Callable, Iterator
from time import perf_counter

stopwatch: Callable[[], float] = perf_counter


@contextlib.contextmanager
def injected(replacement: Callable[[], float]) -> Iterator[None]:
    """Give `replacement` to every pass that is opened inside the block."""
    global stopwatch
    previous = stopwatch
    stopwatch = replacement
    try:
        yield
    finally:
        stopwatch = previous
