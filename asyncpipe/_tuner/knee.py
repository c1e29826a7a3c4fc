"""Finds how long a stage's calls take when none of them queues, and how many can be made at once before they do.

A stage finishes `calls / latency` calls a second. So while more calls leave the latency alone, they are a gain. Past
the *knee*, something else is used up (a server, the cores, the GIL), and the latency grows in step with the calls. The
model must be told the latency without that queueing, or it would ask for ever more calls.
"""

import enum
import math

from asyncpipe._tuner.samples import LONGEST_REST, Sample, mix

# How samples are compared.
_OTHER_CALLS = 1.15  # Numbers of calls under way that differ by this factor are different,
_OTHER_LATENCY = 1.15  # and so are latencies that differ by this.
_OTHER_WORKLOAD = 1.6  # A latency that changes by this, beyond its noise and the change in calls, means a new workload.
_FAR_MORE_CALLS = 1.5
_SCATTERS = 2  # Where latencies scatter, they must also differ by so many times their usual scatter.
_PRECISION = 0.07  # The mean latency covers enough samples to be off by about this share,
_MOST_AVERAGED = 12  # but no more than so many.

# A *probe* goes below the knee for one sample, since only there can a shorter latency show.
_PROBE_DEPTH = 0.75
_DESCENT_DEPTH = 0.5  # After a probe that found one.
_LOST_CAPACITY = 0.75  # If the rate falls to this share, the calls may have become longer, so a probe is due.
_SHORTEST_REST = 1.0
_FIRST_REST = 4.0  # The seconds between two probes. They double while probes find nothing.


class Contention(enum.Enum):
    """What a stage's calls may have to wait for within this machine, because it is in full use."""

    NONE = enum.auto()
    OTHERS = enum.auto()  # Other stages fill the CPU. Fewer calls would wait no less, so the waiting is their latency.
    CORES = enum.auto()  # These calls fill the cores or the GIL.
    LOOP = enum.auto()  # They fill the loop. The reader waits for it too, so they may queue while not all in use.


class KneeFinder:
    """Learns from samples the latency without queueing, and the rate beyond which calls queue. Used on the loop."""

    def __init__(self, first: Sample) -> None:
        self.latency = first.latency
        self.capacity = math.inf  # In calls a second.
        self.probe_depth = _PROBE_DEPTH
        self.next_probe = math.inf
        self._is_confirmed = False  # Whether far more calls have had the same latency, so that it has no queue in it.
        self._rest = _FIRST_REST
        self._probed_at = -math.inf
        self._probed_capacity = 0.0
        self._unqueued = first  # The latest sample in which no call queued.
        self._last = first
        self._queued_latency = math.inf  # Of the latest sample in which calls seemed to queue.
        self._averaged_calls = first.calls
        self._scatter = 0.0  # The usual share by which two samples at one value differ in latency.

    @property
    def knee(self) -> float:
        return max(1.0, self.capacity * self.latency)

    @property
    def _tolerance(self) -> float:
        """The factor by which a latency must differ from the usual one to count as another."""
        return max(_OTHER_LATENCY, 1 + _SCATTERS * self._scatter)

    def is_other_workload(self, sample: Sample) -> bool:
        """Whether the latency has changed by more than noise and the number of calls can explain."""
        if sample.value > _OTHER_CALLS * self._unqueued.value and self.capacity == math.inf and self.is_slower(sample):
            return False  # The rise is to blame until a probe shows otherwise.
        tolerance = _OTHER_WORKLOAD * (1 + 2 / math.sqrt(sample.calls))
        # Past the knee, the latency is in proportion to the calls. It may lie lower than is known.
        more = sample.running / (self._unqueued.running if self.capacity == math.inf else self.knee)
        return not min(more, 1.0) / tolerance < sample.latency / self.latency < max(more, 1.0) * tolerance

    def note_scatter(self, sample: Sample) -> None:
        if sample.value == self._last.value:
            self._scatter = mix(self._scatter, abs(math.log(sample.latency / self._last.latency)))
        self._last = sample

    def is_slower(self, sample: Sample) -> bool:
        return sample.latency > self._tolerance * self.latency

    def learn(self, sample: Sample, now: float, *, is_probe: bool, contention: Contention) -> None:
        unqueued = self._unqueued
        is_slower = self.is_slower(sample)
        is_quicker = self._tolerance * sample.latency < self.latency
        more_allowed = sample.value * sample.stages / (unqueued.value * unqueued.stages)
        has_more_calls = min(more_allowed, sample.running / unqueued.running) > _OTHER_CALLS
        self._is_confirmed |= sample.running >= _FAR_MORE_CALLS * unqueued.running and not is_slower
        if is_slower and not is_probe:
            self._queued_latency = sample.latency
        if is_probe:
            self._learn_from_probe(sample, now)
        elif contention is Contention.OTHERS:
            self.capacity = math.inf
            self._average(sample)
        elif is_quicker and (self.capacity < math.inf or contention is Contention.LOOP):
            self._begin_descent(sample, now)
        elif self.capacity < math.inf:
            self._learn_near_knee(sample, now, is_slower=is_slower)
        elif sample.pressed and is_slower and (has_more_calls or contention is Contention.LOOP):
            self._begin_knee(sample, now)
        elif sample.latency > self.latency and contention is not Contention.NONE:
            pass  # Calls that wait for the CPU would get more calls, and so wait for longer.
        elif sample.latency > self.latency and sample.pressed and has_more_calls:
            self._unqueued = sample  # Its latency is left out, or small rises could add up to a long queue unseen.
        else:
            self._average(sample)

    def _average(self, sample: Sample) -> None:
        if sample.value < self._unqueued.value and sample.latency * (1 + _SCATTERS * self._scatter) < self.latency:
            self._averaged_calls = 0  # The earlier samples had a queue after all.
        samples = min(max((self._scatter / _PRECISION) ** 2, 1), _MOST_AVERAGED)
        self._averaged_calls = min(self._averaged_calls, round(samples * sample.calls)) + sample.calls
        self.latency += sample.calls / self._averaged_calls * (sample.latency - self.latency)
        self._unqueued = sample

    def suspect_queue(self, now: float) -> None:
        """There is reason to think that `latency` has a queue in it, so probe soon."""
        if self.capacity == math.inf:
            self.capacity = self._probed_capacity = self._unqueued.rate
            self._queued_latency = self.latency
        self.next_probe = min(self.next_probe, max(now, self._probed_at + _SHORTEST_REST))

    def _begin_knee(self, sample: Sample, now: float) -> None:
        self.capacity = self._probed_capacity = sample.rate
        self.probe_depth = _PROBE_DEPTH
        is_plausible = self._is_confirmed and sample.rate > _LOST_CAPACITY * self._unqueued.rate
        self.next_probe = now + self._rest if is_plausible else now

    def _begin_descent(self, sample: Sample, now: float) -> None:
        """The latency had a queue in it or has fallen, and this sample may still have a queue."""
        self.latency = self._queued_latency = sample.latency
        if self.capacity == math.inf:
            self.capacity = self._probed_capacity = sample.rate
        self.probe_depth = _PROBE_DEPTH
        self.next_probe = now

    def _learn_near_knee(self, sample: Sample, now: float, *, is_slower: bool) -> None:
        if not is_slower and sample.running > _OTHER_CALLS * self.knee:  # It is gone, or has moved up.
            self.capacity = math.inf
            self._average(sample)
        elif (is_slower and sample.pressed) or sample.rate > self.capacity:
            self.capacity = mix(self.capacity, sample.rate)
            if self.capacity < _LOST_CAPACITY * self._probed_capacity:
                self.next_probe = now

    def _learn_from_probe(self, sample: Sample, now: float) -> None:
        """If the rate has hardly fallen, the knee lies lower still, and the next probe comes at once."""
        self._probed_at = now
        is_past_knee = sample.latency < self.latency * math.sqrt(self.probe_depth)
        self._is_confirmed = not is_past_knee
        self.latency = sample.latency
        self._averaged_calls = sample.calls
        self._unqueued = sample
        self.capacity = self._probed_capacity = max(self.capacity, sample.rate)
        if not is_past_knee and _OTHER_LATENCY * sample.latency > self._queued_latency:
            self.capacity = math.inf  # Fewer calls take as long, so none had queued.
        self.probe_depth = _DESCENT_DEPTH if is_past_knee else _PROBE_DEPTH
        self._rest = _FIRST_REST if is_past_knee else min(2 * self._rest, LONGEST_REST)
        self.next_probe = now if is_past_knee else now + self._rest
