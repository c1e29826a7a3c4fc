"""What all the stages of one pass share."""

import contextvars
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from time import monotonic, perf_counter, process_time
from types import FrameType
from typing import Any, NamedTuple

from asyncpipe._checkpoint.acknowledging import Acknowledgers
from asyncpipe._checkpoint.marks import Unsaveable
from asyncpipe._engine.limits import DEFAULT_BUDGET, MemoryBudget
from asyncpipe._engine.pacing import MAX_RUN_LENGTH, TimeSlicer
from asyncpipe._engine.randomness import Seeding
from asyncpipe._util import clock
from asyncpipe._util.tasks import Wakeup
from asyncpipe.errors import PipelineWarning

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_ENTRIES = 512
_MAX_SPANS = 200_000
_MAX_OVERRUNS = 6  # After so many, a pass restores without speculating.

Cuts = tuple[tuple[int, int] | Unsaveable, ...]  # Each is a stage's key and a position, as `draining.py` describes.


@dataclass(frozen=True)
class Options:
    """The immutable options of a whole pipeline. `Dataset.with_options` documents them."""

    autotune: str | None = "hill_climb"
    cpu_budget: float | None = None
    ram_budget: int | None = None
    background: bool = False
    max_run_length: int | None = None
    allow_pickle: bool = False
    model_dir: str | None = None
    trace: str | None = None
    close_timeout: float = 3.0
    download_dir: str | None = None
    download_budget: int | None = None
    # It is no argument. The service sets it, since a client must not find in a state what a later stage has removed.
    hides_elements: bool = False


class Instant(NamedTuple):
    """An immutable reading of three clocks."""

    wall: float  # By `perf_counter`.
    cpu: float  # By `process_time`.
    loop: float


class TimelineEntry(NamedTuple):
    """The tuned settings at one moment of a pass. Nobody changes it."""

    time: float  # Since the pass began, by the loop's clock.
    delivered: int
    settings: dict[tuple[Any, str], int]  # By the stage's group, and the name of a limit or "buffered".


class Timeline:
    """The history of a pass, for `explain()` and the trace, in bounded memory. Any thread may read it."""

    def __init__(self, *, tracing: bool) -> None:
        self.entries: list[TimelineEntry] = []
        # The latest reads, if there is to be a trace: the stage's group or None for the consumer, the start, the end
        # and the number of elements.
        self.spans: deque[tuple[Any, float, float, int]] | None = deque(maxlen=_MAX_SPANS) if tracing else None
        self.began: Instant | None = None
        self.ended: Instant | None = None
        self.timers = 0  # The tuner's, and the seconds by which they were late in all.
        self.lateness = 0.0
        self.loop_share = 1.0  # Of the process's CPU time, as far as the tuner has seen.
        self.tuner_cpu = 0.0  # In seconds. Only the benchmarks read it.
        self._spacing = 0.0

    def begin(self, now: float) -> None:
        """The pass starts, or starts over after a failed restore."""
        self.began = self.began or Instant(perf_counter(), process_time(), now)
        self.ended = None

    def end(self, now: float) -> None:
        self.ended = self.ended or Instant(perf_counter(), process_time(), now)

    def is_due(self, time: float) -> bool:
        """Whether it has room for an entry at `time`."""
        return not self.entries or time - self.entries[-1].time >= self._spacing

    def add(self, entry: TimelineEntry) -> None:
        """Once it is full, every second entry goes, and later ones lie further apart."""
        self.entries.append(entry)
        if len(self.entries) > _MAX_ENTRIES:
            self.entries = self.entries[::2]
            self._spacing = 2 * entry.time / _MAX_ENTRIES


@dataclass
class ConsumerMetrics:
    """What the consumer has been given, and how long it has waited. Its thread writes this, and the tuner reads it."""

    delivered: int = 0
    waited: float = 0.0  # Seconds, without the wait that is under way.
    waiting_since: float | None = None
    given_at: float | None = None  # When it last got a run.

    def waited_until(self, now: float) -> float:
        waiting_since = self.waiting_since  # It is read once, since the consumer's thread may clear it.
        return self.waited if waiting_since is None else self.waited + max(0.0, now - waiting_since)


@dataclass(slots=True)
class Extent:
    """How far a replay has got in an input that is read ahead. Its `Speculator` changes it on the loop."""

    used: int  # The position up to which the replay has used the elements.
    asked: int  # The position up to which they have been asked for.


class RestoreAttempts:
    """What each attempt at a restore leaves for the next, as `speculation` describes. It is used on the loop."""

    def __init__(self) -> None:
        self.left = 0  # How many more may speculate.
        self._extents: dict[Hashable, Extent] = {}
        self._barriers: dict[Hashable, range] = {}

    def allow_speculation(self) -> None:
        """For the owner of a pass who can start it over."""
        self.left = _MAX_OVERRUNS

    def enter(self, key: Hashable, extent: Extent) -> range | None:
        """The input `key` is about to be read ahead. Returns its barrier, if it has one."""
        self._extents[key] = extent
        return self._barriers.get(key)

    def leave(self, key: Hashable) -> None:
        self._extents.pop(key, None)

    def start_over(self) -> None:
        """An attempt has ended in an `Overrun`."""
        self._barriers = {key: range(at.used, max(at.asked, at.used + 1)) for key, at in self._extents.items()}
        self._extents = {}
        self.left -= 1


class Session:
    """The options, seeds, budget and warnings of one pass. The consumer's thread makes it, and the loop then uses it.

    `warn` and `on_end` work on any thread. The engine lies below the runtime, so it reaches the driver and the tuner
    through the callbacks `abort` and `start_tuner`, which do nothing until those have set them.
    """

    def __init__(
        self,
        options: Options,
        epoch: int,
        seed: int,
        drawn: dict[Seeding, int],
        *,
        folder: str | None = None,
        shares_loop: bool = True,
    ) -> None:
        self.options = options
        self.epoch = epoch
        self.seed = seed  # For the stages that were given none.
        self.drawn = drawn  # Likewise, for those that keep their order from pass to pass.
        self.folder = folder or _working_folder()  # Relative paths start here, whatever the program does later.
        self.variables = contextvars.copy_context()  # The opener's. User code gets only copies of them.
        self.shares_loop = shares_loop  # Whether anybody else suffers if a stage blocks the loop.
        self.max_run_length = options.max_run_length or MAX_RUN_LENGTH
        self.budget = DEFAULT_BUDGET if options.ram_budget is None else MemoryBudget(options.ram_budget)
        self.slicer = TimeSlicer()
        self.stopwatch = clock.stopwatch
        self.clock: Callable[[], float] = monotonic  # The loop's, once the pass has begun.
        self.consumer = ConsumerMetrics()
        self.attempts = RestoreAttempts()
        self.relayed_calls: list[Callable[[], Any]] = []  # For `Relay`.
        self.timeline = Timeline(tracing=options.trace is not None)
        self.activity = Wakeup()  # Set by stages that work ahead, so that the tuner can sleep while nothing moves.
        self.abort: Callable[[BaseException], None] = lambda error: None  # Ends the pass with that error.
        self.start_tuner: Callable[[], None] = lambda: None
        self.padding: dict[Hashable, int] = {}  # By a shard's node, the position of its element that is padding.
        self.acknowledgers: Acknowledgers | None = None  # Set if a sink reads the pass.
        self.warnings: deque[str] = deque()
        self.abandoned = False  # The iterator is gone, so nobody will issue the queued warnings.
        self.has_own_loop = False  # Whether it runs on a private loop thread.
        self.closing_rounds = 1  # How many times `close_timeout` its closing may take.
        self.is_draining = False  # Any thread may set it.
        self.is_needed_whole = False  # For an inner dataset in a worker: its interleave `needs_rest_of` it.
        self.cuts: Cuts = ()
        self._warned: set[object] = set()
        self._on_end: set[Callable[[], object]] | None = set()

    def warn(self, message: str, *subjects: object) -> None:
        """Queue a `PipelineWarning`, unless all its `subjects` have had one. Without any, the message is its subject.

        The consumer issues it, so it points at the user's line, and a warning filter that raises breaks no stage.
        """
        keys = subjects or (message,)
        if not self._warned.issuperset(keys):
            self._warned.update(keys)
            self.warnings.append(message)

    def issue_warnings(self) -> None:
        """Issue the warnings that the stages have queued."""
        while self.warnings:
            warn_user(self.warnings.popleft())

    def on_end(self, release: Callable[[], object]) -> None:
        """Have `release` called when the pass has ended, or now if it has. It may be called twice."""
        releases = self._on_end
        if releases is not None:
            releases.add(release)
        if self._on_end is None:  # Read again, since the pass may have ended on another thread just now.
            release()

    def end(self) -> None:
        releases = self._on_end
        self._on_end = None
        for release in list(releases or ()):
            release()


def warn_user(message: str) -> None:
    """Issue a `PipelineWarning` now, as from the nearest line of the user's code."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level += 1
    warnings.warn(message, PipelineWarning, stacklevel=level)


def _working_folder() -> str:
    """Detectors of blocking calls refuse `os.getcwd` on a loop, though the kernel answers it from memory."""
    try:
        return os.fsdecode(os.getcwdb())
    except FileNotFoundError:  # The folder was deleted, which absolute paths do not mind.
        return ""
