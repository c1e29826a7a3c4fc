"""Chooses between the loop, threads and processes, for `executor="auto"`."""

from typing import NamedTuple

from asyncpipe._engine.limits import Placement
from asyncpipe._executors.threads import ONE_CORE
from asyncpipe._tuner.load import SystemLoad

TRIVIAL = 40e-6  # seconds of a call that costs less than handing it to a thread
TOO_LONG = 500e-6  # seconds of a call that should no longer be made on the loop
SENDING = 30e-6  # seconds to move an element to a process and back, and then
BYTES_A_SECOND = 1e9
BETTER = 1.1  # how much faster processes must be, to be kept
SPAN, TRIAL = 0.1, 0.5  # seconds of a measurement, and of one that judges processes
START_UP = 0.5  # seconds after their first result that are not held against them
FIRST_REST = 10.0  # seconds before processes are tried again


class Work(NamedTuple):
    """Running totals of a stage's calls, taken where they ran."""

    calls: int
    seconds: float
    cpu: float
    pressed: float  # seconds for which its reader waited on them


class Placer:
    def __init__(self, choice: Placement, work: Work, now: float) -> None:
        self._choice = choice
        self._place = choice.executor
        self._start, self._since = work, now
        self._rate_before: float | None = None  # in threads, while processes are on trial
        self._warm_at: float | None = None
        self._next_trial, self._rest = now, FIRST_REST
        self._strikes = 0
        self.eager = True

    def step(self, climate: SystemLoad, work: Work, element_bytes: int, under_way: int) -> None:
        now, choice = climate.now, self._choice
        if choice.executor != self._place:
            self._place, self._start, self._since, self._rate_before = choice.executor, work, now, None
        calls, seconds, cpu, pressed = (a - b for a, b in zip(work, self._start, strict=True))
        elapsed = now - self._since
        if self._rate_before is not None:
            return self._try_processes(climate, work, calls, elapsed, under_way)
        if calls < 4 or (elapsed < SPAN and (calls < 16 or seconds > TRIVIAL * calls)):
            return
        self._start, self._since, self.eager = work, now, False
        each, cost = seconds / calls, SENDING + element_bytes / BYTES_A_SECOND
        if choice.executor == "inline":
            # One slow spell may be the machine's doing.
            self._strikes = self._strikes + 1 if each > TOO_LONG else 0
            if self._strikes > 1 or each > 20 * TOO_LONG:
                self._move("thread", "its calls have become too long for the event loop")
        elif each < TRIVIAL and "inline" not in choice.barred:
            self._move("inline", "its calls cost less than handing them over would")
        elif choice.executor == "process":
            if cpu < 0.1 * seconds:
                self._move("thread", "its calls mostly wait")
        elif "process" not in choice.barred and now >= self._next_trial:
            self._consider_processes(climate, cpu / elapsed, cpu / calls > 2 * cost, pressed / elapsed, calls / elapsed)

    def _consider_processes(self, climate: SystemLoad, cores: float, pays: bool, pressed: float, rate: float) -> None:
        choice = self._choice
        if pressed < 0.1 or not climate.hungry:
            choice.reason = "threads keep up with its reader"
        elif cores < 0.35:
            choice.reason = "its calls mostly wait"
        elif climate.process > ONE_CORE:
            choice.reason = "its calls release the GIL"
        elif climate.budget < 1.5:
            choice.reason = "there is only one core to use"
        elif not pays:
            choice.reason = "sending its elements would cost as much as its calls"
        else:
            self._move("process", "its calls hold the GIL")
            self._rate_before, self._warm_at = rate, None

    def _try_processes(self, climate: SystemLoad, work: Work, calls: float, elapsed: float, under_way: int) -> None:
        assert self._rate_before is not None
        now = climate.now
        if self._warm_at is None:
            if calls > under_way:  # more than the threads were still making
                self._warm_at = now + START_UP
        elif self._since < self._warm_at:
            self._start, self._since = work, now
        elif elapsed >= TRIAL and calls >= 4:
            pressed = (work.pressed - self._start.pressed) / elapsed
            slower = calls / elapsed < BETTER * self._rate_before and pressed > 0.5
            self._start, self._since, self._rate_before = work, now, None
            if slower:
                self._move("thread", "processes were tried, and were no faster")
                self._next_trial, self._rest = now + self._rest, 4 * self._rest

    def _move(self, place: str, reason: str) -> None:
        self._place, self._strikes, self.eager = place, 0, True
        self._choice.move(place, reason)
