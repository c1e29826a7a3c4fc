"""What is known of a pass as a whole, for `explain()` and the trace."""

from collections import deque
from time import perf_counter, process_time
from typing import Any, NamedTuple

_MOMENTS = 512
_SPANS = 200_000


class TimelineEntry(NamedTuple):
    time: float  # since the pass began, by the loop's clock
    delivered: int
    settings: dict[tuple[Any, str], int]  # by meter, and the name of a limit or "buffered"


class Timeline:
    def __init__(self, tracing: bool) -> None:
        self.moments: list[TimelineEntry] = []
        # (meter or None for the consumer, start, end, elements): the latest reads, if there is to be a trace
        self.spans: deque[tuple[Any, float, float, int]] | None = deque(maxlen=_SPANS) if tracing else None
        self.began: tuple[float, float, float] | None = None  # by `perf_counter`, `process_time` and the loop's clock
        self.ended: tuple[float, float, float] | None = None
        self.own_loop = False
        self.lag = 0.0  # how late the loop's timers have lately been
        self.cost = 0.0  # CPU seconds that the tuner has used
        self._spacing = 0.0

    def begin(self, now: float) -> None:
        self.began, self.ended = self.began or (perf_counter(), process_time(), now), None

    def end(self, now: float) -> None:
        self.ended = self.ended or (perf_counter(), process_time(), now)

    def due(self, time: float) -> bool:
        return not self.moments or time - self.moments[-1].time >= self._spacing

    def note(self, moment: TimelineEntry) -> None:
        """A long pass keeps fewer moments for each second, so the memory is bounded."""
        self.moments.append(moment)
        if len(self.moments) > _MOMENTS:
            self.moments = self.moments[::2]
            self._spacing = 2 * moment.time / _MOMENTS
