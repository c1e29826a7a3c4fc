"""Loads that run ahead of their turn on threads, and with them, the runs of an order that needs no buffer."""

import concurrent.futures
import contextlib
from collections import deque
from collections.abc import Generator, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from asyncpipe._engine.orders import Scattered, batches_of
from asyncpipe._engine.runs import AnyRun
from asyncpipe._index.catalog import Catalog
from asyncpipe._index.layout import Numbers
from asyncpipe._index.records import STEPS_AHEAD, OpenSpan, RecordReader
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._util import threads

# How much may be loaded ahead starts small, and grows with what has been used, so that a peek fetches little.
MIN_AHEAD_BYTES = 128 << 10
MAX_AHEAD_BYTES = 32 << 20

_MIN_LOAD_BYTES = 32 << 10
_MAX_LOAD_BYTES = 2 << 20
_MAX_LOADS = 12
_MAX_GAP_BYTES = 16 << 10  # A shorter gap costs less than another request.
_COLUMN_BYTES = 4 << 20
_MAX_LOCAL_RANGES = 128  # In one load. A remote one has no more than it can ask for at once.


class Request(NamedTuple):
    """An immutable description of a load."""

    positions: Numbers  # In the order in which they are best read.
    arrangement: Numbers | None  # For each record of the result, its index in `positions`.
    weight: int
    chain: Hashable = None  # A load may go on where the one before it in its chain has left off.
    due: int = 0  # For the caller.
    reach: int = 0  # As for `RecordReader.read`.


class LoadQueue:
    """Starts the loads of some requests ahead of time, and gives their results in order. Its owner must close it.

    One thread at a time uses it, and it blocks. A load's error is raised in its turn.

    Attributes:
        upcoming: The next request that has not been started, if there is one.
        weight: That of the loads which have been started and not taken.
    """

    def __init__(
        self, reader: RecordReader, requests: Iterator[Request], cancel_token: CancelToken, max_running: int
    ) -> None:
        """`cancel_token` is the reader's. Closing sets it."""
        self.upcoming = next(requests, None)
        self.weight = 0
        self._reader = reader
        self._requests = requests
        self._cancel_token = cancel_token
        self._max_running = max_running
        self._started: deque[tuple[Request, concurrent.futures.Future[AnyRun]]] = deque()
        self._running: set[concurrent.futures.Future[AnyRun]] = set()
        # The latest load of each chain: its last position, and the span that it leaves open.
        self._latest: dict[Hashable, tuple[int, concurrent.futures.Future[OpenSpan | None]]] = {}

    @property
    def first(self) -> Request | None:
        """The request whose result comes next."""
        return self._started[0][0] if self._started else self.upcoming

    @property
    def is_ready(self) -> bool:
        """Whether that result is there, and is no error."""
        return bool(self._started) and self._started[0][1].done() and self._started[0][1].exception() is None

    def start_next(self) -> bool:
        """Start the upcoming request, unless too many loads are running, and say whether it did."""
        request = self.upcoming
        if request is None or len(self._running) >= self._max_running:
            return False
        spans = self._reader.catalog.spans
        first = int(request.positions[0])
        last, earlier = self._latest.pop(request.chain, (first, None))
        if earlier is not None and not (last < first and spans.containing(last) == spans.containing(first)):
            earlier.add_done_callback(_close_span)
            earlier = None
        left_open: concurrent.futures.Future[OpenSpan | None] = concurrent.futures.Future()
        load = threads.submit(self._load, request, earlier, left_open)
        if not spans.is_seekable[spans.containing(request.positions[-1])]:
            self._latest[request.chain] = int(request.positions[-1]), left_open
        self._running.add(load)
        load.add_done_callback(self._running.discard)
        self._started.append((request, load))
        self.weight += request.weight
        self.upcoming = next(self._requests, None)
        return True

    def take(self) -> AnyRun:
        """The result of the first request."""
        while not self._started and not self.start_next():
            concurrent.futures.wait(list(self._running))
        request, load = self._started.popleft()
        self.weight -= request.weight
        try:
            return load.result()
        finally:
            del load  # It may hold an error, whose traceback will hold this frame.

    def close(self) -> None:
        self._cancel_token.set()
        concurrent.futures.wait([load for _, load in self._started])
        self._started.clear()
        while self._latest:
            _, (_, left_open) = self._latest.popitem()
            left_open.add_done_callback(_close_span)

    def _load(
        self,
        request: Request,
        earlier: concurrent.futures.Future[OpenSpan | None] | None,
        left_open: concurrent.futures.Future[OpenSpan | None],
    ) -> AnyRun:
        span = None
        try:
            taken_over = None if earlier is None else earlier.result()
            run, span = self._reader.read(request.positions, taken_over, request.reach)
        finally:
            left_open.set_result(span)
        return run if request.arrangement is None else _arranged(run, request.arrangement)


def _close_span(left_open: concurrent.futures.Future[OpenSpan | None]) -> None:
    if (span := left_open.result()) is not None:
        span.stream.close()


def _arranged(run: AnyRun, arrangement: Numbers) -> AnyRun:
    if isinstance(run, list):
        return list(map(run.__getitem__, arrangement.tolist()))
    return run.take(arrangement).merged()


def runs_in_order(
    catalog: Catalog, order: range | Scattered, stage: str, cancel_token: CancelToken, max_ahead: int
) -> Generator[AnyRun, None, None]:
    """Yield the elements at the positions of `order`, with up to `max_ahead` bytes loaded ahead."""
    reader = RecordReader(catalog, stage, cancel_token, max_gap_bytes=_MAX_GAP_BYTES, column_bytes=_COLUMN_BYTES)
    used = 0
    with contextlib.closing(LoadQueue(reader, _requests(catalog, order, max_ahead), cancel_token, _MAX_LOADS)) as loads:
        while (request := loads.first) is not None:
            allowed = min(max(used, MIN_AHEAD_BYTES), max_ahead)
            while loads.weight < allowed and loads.start_next():
                pass
            used += request.weight
            yield reader.decode(loads.take(), request.weight)


def _requests(catalog: Catalog, order: range | Scattered, max_ahead: int) -> Iterator[Request]:
    """Cut `order` into loads, which grow with the weight so far. Where it can, it cuts at the start of a span."""
    is_rising = isinstance(order, range) or order.is_rising
    reach = order.stop if isinstance(order, range) else 0
    max_ranges = STEPS_AHEAD if catalog.is_remote else _MAX_LOCAL_RANGES
    planned = 0
    for positions in batches_of(order):
        owners = catalog.spans.containing(positions)
        weights = catalog.record_weights[owners]
        is_far = np.abs(np.diff(positions, prepend=positions[:1])) * weights > _MAX_GAP_BYTES + weights
        files = catalog.spans.files[owners]
        ranges = np.cumsum((is_far & catalog.spans.is_seekable[owners]) | (np.diff(files, prepend=files[:1]) != 0))
        totals = np.cumsum(weights)
        start = 0
        while start < len(positions):
            before = int(totals[start] - weights[start])
            target = min(max(planned // 4, _MIN_LOAD_BYTES), _MAX_LOAD_BYTES, max_ahead // 2)
            by_weight = int(np.searchsorted(totals, before + target, "right"))
            stop = max(start + 1, min(by_weight, int(np.searchsorted(ranges, ranges[start] + max_ranges))))
            if is_rising and stop < len(positions) and owners[stop] != owners[start]:
                stop = int(np.searchsorted(owners, owners[stop]))
            weight = int(totals[stop - 1]) - before
            planned += weight
            if is_rising:
                yield Request(positions[start:stop], None, weight, reach=reach)
            else:
                rising, arrangement = np.unique(positions[start:stop], return_inverse=True)
                yield Request(rising, arrangement, weight)
            start = stop
