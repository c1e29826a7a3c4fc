"""Keeps user code that runs on the loop within the time slice."""

from collections.abc import Sequence
from time import perf_counter

from asyncpipe._engine.context import Context
from asyncpipe._engine.session import SLICE, full_collections

INLINE_REMEDY = "do the slow part in a map with num_parallel_calls= or executor=, or make the function async"

_BLOCKING = 0.1
_GLANCE = 8e-6  # seconds of calls between two looks at the clock, which costs as much as a trivial call
_MAX_STEP = 40
_TRIAL = 256  # calls that are each timed before any are trusted to be cheap
_FUSED_RUNS = 64  # between two runs in which a function is timed by itself
_SURPRISE, _APART = 2, 8


class CallTimer:
    """How many calls fit in a run (`stride`), and how many between two looks at the clock (`step`)."""

    def __init__(self) -> None:
        self.stride = 1
        self.step = 1
        self.each = SLICE  # seconds for a call in the last run
        self.calls = 0  # timed so far
        self._fused_runs = 0
        self._apart_until = 0.0

    @staticmethod
    def of(context: Context) -> "CallTimer":
        pace: CallTimer = context.metrics.shared.setdefault(CallTimer, CallTimer())
        return pace

    def learn(self, calls: int, started: float) -> None:
        self._fused_runs = 0
        self._adapt(calls, perf_counter() - started)

    def fusible(self, now: float) -> bool:
        """Whether the calls are cheap, and `each` is a fair guide to their share of a fused loop's time."""
        return self.step > 1 and self._fused_runs < _FUSED_RUNS and now >= self._apart_until

    def fused(self, calls: int, seconds: float, share: float) -> None:
        """Learn from a fused run. Whose doing a surprise was is not known, so the next runs are timed apart."""
        self._fused_runs += 1
        if (excess := seconds - _SURPRISE * calls * self.each / share) > SLICE / 10:
            self._fused_runs, self._apart_until = _FUSED_RUNS, perf_counter() + _APART * excess
        if calls:
            self._adapt(calls, seconds * share)

    def _adapt(self, calls: int, seconds: float) -> None:
        self.each = each = max(seconds, 1e-9) / max(calls, 1)
        self.calls += calls
        self.stride = min(self.stride + 3 * calls, fitting(each))
        self.step = max(1, min(_MAX_STEP, int(_GLANCE / each))) if self.calls > _TRIAL else 1


def fitting(each: float) -> int:
    """How many calls of `each` seconds make a run."""
    return max(1, int(0.8 * SLICE / each))


def warn_if_blocking(suspects: Sequence[Context], seconds: float, remedy: str) -> None:
    if seconds > _BLOCKING and not _may_be_the_collector(suspects[0]):
        names = " or ".join(context.name for context in suspects)
        message = f"{names} held the event loop for {seconds * 1e3:.0f} ms; {remedy}"
        suspects[0].session.warn(message, *[(context.metrics, "blocking") for context in suspects])


def _may_be_the_collector(context: Context) -> bool:
    """Beside a library as large as PyTorch, a full collection stops whichever call it falls in for that long."""
    proven = max(context.metrics.elements, CallTimer.of(context).calls)  # the meter does not count what is skipped
    return proven > _TRIAL and context.session.collections != full_collections()
