"""Reading evenly spaced positions of a `BlockOrder`: all of them, or one rank's.

Such positions visit some of the lanes in a cycle, and each visit is a *turn*. The windows of those lanes are loaded in
the order in which they come due, so every element before the first window that is still missing can be given.
"""

import contextlib
import heapq
import math
from collections import deque
from collections.abc import Generator, Iterator

import numpy as np

from asyncpipe._engine.runs import AnyRun, in_turns, join_all
from asyncpipe._index.catalog import Catalog
from asyncpipe._index.loads import MIN_AHEAD_BYTES, LoadQueue, Request
from asyncpipe._index.records import RecordReader
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._ops.block_shuffle.order import BlockOrder

_MAX_REMOTE_LOADS = 48
_MAX_REMOTE_COLUMN_LOADS = 24  # pyarrow keeps some megabytes for each thread that has called it.
_MAX_LOCAL_LOADS = 8
_MAX_GAP_BYTES = 256 << 10  # A restore needs only some of a window's records, and still reads it in few requests.
_COLUMN_BYTES = 256 << 10  # Each lane holds a batch of Parquet.
# A run visits every lane, which costs more for columns than for lists.
_RUN_BYTES = 2 << 20
_COLUMN_RUN_BYTES = 8 << 20
_FIRST_RUN_LENGTH = 256
_LONE_WINDOW_RATIO = 8  # One window may be loaded ahead that is so many times all before it, as the first ones are.


class _Lane:
    """The records of one lane that have been loaded and not yet given, in turn. One thread at a time uses it."""

    def __init__(self) -> None:
        self.weight = 0.0
        self._windows: deque[tuple[AnyRun, float]] = deque()  # Each with the weight of one record.

    def add(self, run: AnyRun, weight: int) -> None:
        self._windows.append((run, weight / len(run)))
        self.weight += weight

    def take(self, count: int) -> AnyRun:
        run, record_weight = self._windows[0]
        if count >= len(run):
            self._windows.popleft()
            self.weight -= len(run) * record_weight
            return run if count == len(run) else join_all([run, self.take(count - len(run))])
        taken = run[:count]
        self.weight -= count * record_weight
        if isinstance(run, list):
            del run[:count]
        else:
            self._windows[0] = run[count:], record_weight
        return taken


class LaneSchedule:
    """The `Schedule` of some positions of an order. It is immutable.

    It holds the rest of the current window of each of its lanes, and up to `max_ahead` bytes of the next ones. A window
    that is larger than that is loaded once enough of the others has been given to make room.
    """

    def __init__(self, catalog: Catalog, order: BlockOrder, positions: range) -> None:
        self._catalog = catalog
        self._order = order
        self._positions = positions
        self._period = order.lanes // math.gcd(order.lanes, positions.step)  # The number of turns in a cycle.

    def runs(self, stage: str, cancel_token: CancelToken, max_ahead: int) -> Generator[AnyRun, None, None]:
        catalog = self._catalog
        reader = RecordReader(catalog, stage, cancel_token, max_gap_bytes=_MAX_GAP_BYTES, column_bytes=_COLUMN_BYTES)
        lanes = [_Lane() for _ in range(min(self._period, len(self._positions)))]
        longest_run = max(1, (_COLUMN_RUN_BYTES if catalog.has_columns else _RUN_BYTES) // catalog.mean_weight)
        max_loads = _MAX_LOCAL_LOADS
        if catalog.is_remote:
            max_loads = _MAX_REMOTE_COLUMN_LOADS if catalog.has_columns else _MAX_REMOTE_LOADS
        given = 0
        with contextlib.closing(LoadQueue(reader, self._requests(), cancel_token, max_loads)) as loads:
            while given < len(self._positions):
                stop = min(given + min(max(given, _FIRST_RUN_LENGTH), longest_run), len(self._positions))
                self._start_loads(loads, lanes, given, max_ahead)
                while (request := loads.first) is not None and request.due < stop:
                    if request.due > given and not loads.is_ready:
                        stop = request.due
                        break
                    lanes[request.due % self._period].add(loads.take(), request.weight)
                yield reader.decode(self._take_turns(lanes, given, stop), (stop - given) * catalog.mean_weight)
                given = stop

    def _start_loads(self, loads: LoadQueue, lanes: list[_Lane], given: int, max_ahead: int) -> None:
        """Load ahead no more than has been given, so that a peek fetches little."""
        given_weight = given * self._catalog.mean_weight
        allowed = min(max(given_weight, MIN_AHEAD_BYTES), max_ahead)
        while (request := loads.upcoming) is not None:
            is_needed = request.due < given + self._period
            if not is_needed and loads.weight + request.weight > allowed:
                room = len(lanes) * self._order.window_bytes - sum(lane.weight for lane in lanes)
                if loads.weight or request.weight > min(room + allowed, _LONE_WINDOW_RATIO * given_weight):
                    return
            if not loads.start_next():
                return

    def _requests(self) -> Iterator[Request]:
        """One for each window, as they come due. That is at the index of its first element in the positions."""
        order = self._order
        period = self._period
        count = len(self._positions)
        stride = self._positions.step * period // order.lanes  # Between two turns of a lane, in its own elements.
        due = list(range(min(period, count)))
        while due:
            index = heapq.heappop(due)
            first, lane = divmod(self._positions[index], order.lanes)
            window = order.window(lane, first)
            turns_left = len(range(index, count, period))
            wanted = window.permutation[first - window.start :: stride][:turns_left]
            if len(wanted) == len(window.records):
                yield Request(window.records, wanted, window.weight, lane, index)
            else:
                places, arrangement = np.unique(wanted, return_inverse=True)
                weight = window.weight * len(wanted) // len(window.records)
                yield Request(window.records[places], arrangement, weight, lane, index)
            if len(wanted) < turns_left:
                heapq.heappush(due, index + len(wanted) * period)

    def _take_turns(self, lanes: list[_Lane], start: int, stop: int) -> AnyRun:
        period = self._period
        turns = range(start, min(stop, start + period))
        runs = [lanes[turn % period].take((stop - turn + period - 1) // period) for turn in turns]
        if len(runs) == 1:
            return runs[0]
        run = in_turns(runs)
        return run if isinstance(run, list) else run.merged()
