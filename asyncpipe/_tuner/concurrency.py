"""Takes a limit on calls to the model's target, and learns on the way what the model cannot know."""

import math
from collections.abc import Callable

from asyncpipe._engine.limits import CallKnowledge, Limit
from asyncpipe._engine.metrics import Utilization, UtilizationTotals
from asyncpipe._tuner.failures import MOSTLY_FAILING, FailureCeiling
from asyncpipe._tuner.knee import Contention, KneeFinder
from asyncpipe._tuner.planner import Target
from asyncpipe._tuner.samples import LONGEST_REST, Sample, Sampler

_LONGEST_JUMP = 4.0  # A server may be on the other end, so a further target is reached in several checked jumps.
_JUMP_PAST_OLD_KNEE = 2.0  # The first one after a knee has seemed to go, since it may still be there.
_LEAST_RISE = 1.1  # A smaller change is not worth the measurement that it spoils.
_LEAST_FALL = 1.2
# The seconds for which a lower target must stand, unless the present value does harm. They double whenever that was too
# soon.
_FIRST_FALL_DELAY = 0.25
_MOST_DESCRIPTORS_USED = 0.8  # Each call may hold a socket, so limits stop rising before the descriptors run out.
_LONGEST_STALL = 6  # The samples for which the machine may stall.
_FEW_CALLS = 32  # Up to here, nobody counts descriptors.


class ConcurrencyController:
    """Moves one limit on calls to its target, and keeps the limit's `knowledge`. It is stepped on the loop.

    It raises the limit only after a sample has shown it in use, and then by a bounded jump, which the next sample
    checks. A jump that passed the knee, or made calls fail, is taken back whatever the target is.
    """

    def __init__(
        self,
        limit: Limit,
        utilization: Utilization,
        totals: UtilizationTotals,
        now: float,
        *,
        finds_knee: bool = True,
        extra_calls: int = 0,
    ) -> None:
        """`extra_calls` may be under way whatever the limit is."""
        self.limit = limit
        self.changed_at = now
        self._finds_knee = finds_knee
        self._extra_calls = extra_calls
        self._sampler = Sampler(utilization, totals, now)
        self._knee: KneeFinder | None = None
        self._longest_jump = _LONGEST_JUMP
        self._failures = FailureCeiling()
        self._value = limit.value  # As this controller left it.
        self._unused: Sample | None = None  # The last sample, if it is of the present value and may justify a move.
        self._is_probing = False
        self._surprises: list[Sample] = []  # The latest samples, if they are not believed yet.
        self._needed_at = now
        self._fall_delay = _FIRST_FALL_DELAY
        self._has_fallen = False
        limit.knowledge = CallKnowledge()

    def observe(self, now: float, totals: UtilizationTotals, contention: Contention) -> bool:
        """Take a sample if one is complete. Returns whether it showed another workload."""
        if self.limit.value != self._value:  # Something else has moved it.
            self._is_probing = False
            self._move(self.limit.value, "", now)
        sample = self._sampler.sample(self._value, now, totals)
        if sample is None:
            return False
        self._failures.learn(sample, now)
        if self._surprises and self._surprises[-1].pressed:  # The calls that end now may have begun in its crowd.
            sample = sample._replace(pressed=True, running=max(sample.running, self._surprises[-1].running))
        sample = sample._replace(pressed=sample.pressed or contention is Contention.LOOP)
        is_new_workload = self._knee is not None and self._knee.is_other_workload(sample)
        if self._knee is not None and not is_new_workload:
            self._knee.note_scatter(sample)
        if len(self._surprises) < self._doubts(sample, contention, is_new_workload=is_new_workload):
            self._surprises.append(sample)
            self._unused = None
            self.changed_at = now
            self._sampler.hurry()
            self.limit.knowledge = self.limit.knowledge._replace(ceiling=self._failures.value)
            return False
        self._learn(sample, now, contention, is_new_workload=is_new_workload)
        return is_new_workload and self._finds_knee

    def _doubts(self, sample: Sample, contention: Contention, *, is_new_workload: bool) -> int:
        """How many samples like this one must come before it is believed. One may straddle a change or a stall."""
        is_slower = self._knee is not None and self._knee.is_slower(sample)
        if is_new_workload and is_slower and contention in (Contention.CORES, Contention.LOOP):
            return _LONGEST_STALL  # Calls that really waited for so much longer would leave the CPU idle.
        expects_queue = self.limit.knowledge.knee < math.inf and not self._is_probing
        return int(is_new_workload or (is_slower and not expects_queue))

    def _learn(self, sample: Sample, now: float, contention: Contention, *, is_new_workload: bool) -> None:
        self._surprises.clear()
        self._unused = sample
        if self._knee is None or is_new_workload:
            self._fall_delay = _FIRST_FALL_DELAY
            self._knee = KneeFinder(sample)
            if is_new_workload and contention is Contention.LOOP:
                self._knee.suspect_queue(now)
        elif sample.failure_rate < MOSTLY_FAILING:
            self._knee.learn(sample, now, is_probe=self._is_probing, contention=contention)
        self._is_probing = False
        knee = max(1.0, self._knee.knee / sample.stages) if self._finds_knee else math.inf
        if self.limit.knowledge.knee < knee == math.inf:
            self._longest_jump = _JUMP_PAST_OLD_KNEE
        self.limit.knowledge = CallKnowledge(self._knee.latency, knee, self._failures.value)

    def suspect_queue(self, now: float) -> None:
        if self._knee is not None:
            self._knee.suspect_queue(now)

    def steer(self, now: float, target: Target, count_descriptors: Callable[[], float], *, may_probe: bool) -> None:
        if self._is_probing:
            return
        knowledge = self.limit.knowledge
        value = self._value
        harmless = min(target.margin * knowledge.knee + self._extra_calls + 1, knowledge.ceiling, target.most)
        wanted = int(min(target.value, harmless, self.limit.maximum))
        reason = "more calls at once make more of them fail" if wanted >= knowledge.ceiling else target.reason
        if wanted * _LEAST_FALL > value:
            self._needed_at = now
        does_harm = value > min(knowledge.ceiling, target.most, _LEAST_FALL * harmless)
        sample = self._unused
        if may_probe and (probe := self._probe_that_is_due(now)):
            self._is_probing = True
            self._move(probe, reason, now)
        elif does_harm or now - self._needed_at > self._fall_delay:
            self._has_fallen = not does_harm
            self._move(wanted, reason, now)
        elif wanted <= value or wanted < min(_LEAST_RISE * value, target.most):
            self.limit.reason = reason
        elif sample is not None:
            self._unused = None
            self._rise(sample, wanted, reason, now, count_descriptors)

    def _probe_that_is_due(self, now: float) -> int | None:
        """The value at which to probe now, if any."""
        knee = self.limit.knowledge.knee
        if self._knee is None or now < self._knee.next_probe or knee == math.inf or self._value == 1:
            return None
        is_pressed = self._unused is not None and self._unused.pressed
        return max(1, math.floor(self._knee.probe_depth * knee)) if is_pressed else None

    def _rise(
        self, sample: Sample, wanted: int, reason: str, now: float, count_descriptors: Callable[[], float]
    ) -> None:
        if not sample.in_use:
            self.limit.reason = "enough, since its calls are never all in use"
            return
        factor = self._longest_jump
        if wanted > _FEW_CALLS and (used := count_descriptors()):
            factor = min(factor, _MOST_DESCRIPTORS_USED / used)
            if factor < _LEAST_RISE:
                self.limit.reason = "the process is short of file descriptors"
                return
        self._longest_jump = _LONGEST_JUMP
        if self._has_fallen:
            self._has_fallen = False
            self._fall_delay = min(2 * self._fall_delay, LONGEST_REST)
        furthest = math.floor(factor * (self._value + self._extra_calls)) - self._extra_calls
        self._move(min(wanted, furthest), reason if wanted <= furthest else "rising to what the model has chosen", now)

    def _move(self, value: int, reason: str, now: float) -> None:
        self.limit.resize(value)
        self.limit.reason = reason or self.limit.reason
        self._needed_at = now
        if self.limit.value != self._value:
            self._sampler.restart(risen=self.limit.value > self._value)
            self._value = self.limit.value
            self._unused = None
            self._surprises.clear()
            self.changed_at = now
