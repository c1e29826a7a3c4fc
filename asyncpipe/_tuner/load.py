"""What the tuner reads of the process and the consumer, and what it makes of two such readings."""

from typing import NamedTuple

CONTENT = 0.004  # a consumer that waits less than this share of its time has enough
_EXHAUSTED = 0.92


class Counters(NamedTuple):
    """Running totals."""

    time: float
    waited: float  # by the consumer
    delivered: int
    process_cpu: float
    loop_cpu: float
    worker_cpu: float = 0.0  # in the worker processes of every iterator that shares the budget


class SystemLoad(NamedTuple):
    """The last moments, as shares of the time and as cores."""

    vitals: Counters
    waiting: float
    process: float
    loop: float
    used: float  # cores that count against the budget
    budget: float
    strict: bool  # the budget is less than the machine has, so nothing but the tuner keeps to it

    @property
    def now(self) -> float:
        return self.vitals.time

    @property
    def hungry(self) -> bool:
        return self.waiting > CONTENT

    @property
    def loop_is_full(self) -> bool:
        return self.loop > _EXHAUSTED

    @property
    def cores_are_full(self) -> bool:
        return self.used > _EXHAUSTED * self.budget
