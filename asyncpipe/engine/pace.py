"""Keeps user code that runs on the loop within the time slice."""

from time import perf_counter

from asyncpipe.engine.context import Context
from asyncpipe.engine.session import SLICE

_BLOCKING = 0.1
_GLANCE = 8e-6  # seconds of calls between two looks at the clock, which costs as much as a trivial call
_MAX_STEP = 40
_TRIAL = 256  # calls that are each timed before any are trusted to be cheap


class Pace:
    """How many calls fit in a run (`stride`), and how many between two looks at the clock (`step`)."""

    def __init__(self) -> None:
        self.stride = 1
        self.step = 1
        self._calls = 0

    @staticmethod
    def of(context: Context) -> "Pace":
        pace: Pace = context.meter.shared.setdefault(Pace, Pace())
        return pace

    def learn(self, calls: int, started: float) -> None:
        each = max(perf_counter() - started, 1e-9) / max(calls, 1)
        self._calls += calls
        self.stride = max(1, min(self.stride + 3 * calls, int(0.8 * SLICE / each)))
        self.step = max(1, min(_MAX_STEP, int(_GLANCE / each))) if self._calls > _TRIAL else 1


def warn_if_blocking(context: Context, seconds: float, remedy: str) -> None:
    if seconds > _BLOCKING:
        message = f"{context.name} held the event loop for {seconds * 1e3:.0f} ms; {remedy}"
        context.session.warn(message, once=(context.meter, "blocking"))
