"""What all the stages of one pass share."""

import asyncio
import gc
import os
import sys
from collections import deque
from collections.abc import Callable
from time import monotonic, perf_counter

from asyncpipe._engine.budget import SHARED, MemoryBudget
from asyncpipe._engine.journal import Timeline
from asyncpipe._engine.options import Options
from asyncpipe._engine.seeding import Seeding
from asyncpipe._util.tasks import Wakeup

SLICE = 0.001  # seconds of work in a run, and between two yields to the loop
MAX_RUN_LENGTH = 8192
MAX_RUN_BYTES = 4 << 20
_FREE_THREADED = "t" in getattr(sys, "abiflags", "")


def now() -> float:
    """The time by the running loop's clock, if there is one."""
    loop = asyncio._get_running_loop()
    return loop.time() if loop else monotonic()


def full_collections() -> int:
    """How often the collector has gone through the whole heap. Without a GIL it always does."""
    return sum(generation["collections"] for generation in gc.get_stats()[0 if _FREE_THREADED else -1 :])


def _working_folder() -> str:
    """The kernel answers from memory. Detectors of blocking calls refuse `os.getcwd` on a loop all the same."""
    try:
        return os.fsdecode(os.getcwdb())
    except FileNotFoundError:  # it was deleted, which absolute paths do not mind
        return ""


class Session:
    """The options, seeds and warnings of one pass, and its share of the loop's time."""

    def __init__(self, options: Options, epoch: int, seed: int, drawn: dict[Seeding, int]) -> None:
        self.options = options
        self.folder = _working_folder()  # relative paths start here, whatever the program does later
        self.epoch = epoch
        self.seed = seed  # of the stages that were given none
        self.drawn = drawn
        self.max_run_length = options.max_run_length or MAX_RUN_LENGTH
        self.next_yield = 0.0
        self.collections = full_collections()  # when the time slice began
        self._calling = False
        self._in_line: deque[asyncio.Future[None]] = deque()
        # The consumer, which may be on another thread: elements handed to it, and seconds it has waited for them.
        self.delivered = 0
        self.waited = 0.0
        self.waiting_since: float | None = None
        self.warnings: deque[str] = deque()
        self._warned: set[object] = set()
        self.abandoned = False  # the iterator is gone, so nobody will issue warnings
        self._on_end: set[Callable[[], object]] | None = set()
        self.abort: Callable[[BaseException], None] = lambda error: None  # set by the driver
        self.clock: Callable[[], float] = monotonic  # the loop's, once the pass has begun
        self.tune: Callable[[], None] = lambda: None  # starts the tuner, if it is not running
        self.pulse = Wakeup()  # of any stage that works ahead, so that the tuner can sleep while nothing moves
        self.ledger = SHARED if options.ram_budget is None else MemoryBudget(options.ram_budget)
        self.journal = Timeline(tracing=options.trace is not None)

    def warn(self, message: str, *subjects: object) -> None:
        """Queue a `PipelineWarning`, unless all its `subjects` have had one. Without any, the message is its subject.

        The consumer issues it, so it points at the user's line, and a filter that raises breaks no stage.
        """
        if not self._warned.issuperset(keys := subjects or [message]):
            self._warned.update(keys)
            self.warnings.append(message)

    def on_end(self, release: Callable[[], object]) -> None:
        """Have `release` called when the pass has ended, or now if it has. On any thread; it may be called twice."""
        if (releases := self._on_end) is not None:
            releases.add(release)
        if self._on_end is None:
            release()

    def end(self) -> None:
        releases, self._on_end = self._on_end, None
        for release in list(releases or ()):
            release()

    async def maybe_yield(self) -> None:
        """Let other tasks run, if the time slice is used up.

        The pass's tasks come back one in each turn of the loop, or a turn would last a slice for every one of them.
        """
        if perf_counter() <= self.next_yield:
            return
        if self._calling:
            self._in_line.append(turn := asyncio.get_running_loop().create_future())
            await turn
        else:
            self._calling = True
            asyncio.get_running_loop().call_soon(self._call_next)
            await asyncio.sleep(0)
        self.next_yield, self.collections = perf_counter() + SLICE, full_collections()

    def _call_next(self) -> None:
        while self._in_line:
            if not (turn := self._in_line.popleft()).done():
                turn.set_result(None)
                turn.get_loop().call_soon(self._call_next)
                return
        self._calling = False
