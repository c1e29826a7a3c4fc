"""Where a map's elements stay between being read and being given. Each is known by the position of its input."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from asyncpipe._engine.calls import input_location
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._engine.metrics import FULL, STARVED, Probe
from asyncpipe._engine.node import Node
from asyncpipe._engine.port import Port
from asyncpipe._executors.switch import ResultMeter, Settings
from asyncpipe._executors.work_queue import Call
from asyncpipe._ops.map.scheduler import CallScheduler
from asyncpipe._ops.throttle import throttles_before
from asyncpipe._util.tasks import Wakeup


class ResultWindow:
    """The elements that a map has read and not yet given: its scheduler's pending calls, and the finished results.

    It books the results against the memory budget, and has calls parked if theirs would not fit. It is used on the
    loop by two tasks: the stage's reader waits for results, and a `ReadAhead`, if there is one, waits for room.
    """

    def __init__(
        self, context: Context, port: Port, source: Node, fn: Callable[[Any], Any], settings: Settings, depth: int
    ) -> None:
        """`port` is the stage's input and `source` the node of that. `depth` is the map's `moved_selections`."""
        self._throttles = throttles_before(source, context) if settings.parallelism is not None else []
        self._fallback = settings.fallback
        self._recovering: set[int] = set()  # The positions at which the fallback is at work, or is to be.
        self._failed: deque[tuple[int, Failure]] = deque()  # The latter.
        self._fallback_tasks = 0
        self._context = context
        self._port = port
        self._depth = depth
        self._group_size = settings.group_size
        self._meter = ResultMeter(context, settings)
        self._results: dict[int, Any] = {}  # By position, and in order of completion.
        self._has_failed_inputs = False
        self._wanted_size = 1  # The size that it would have without a budget.
        self._probe: Probe | None = None
        self._reads_ahead = False
        self._arrived = Wakeup()
        self._freed = Wakeup()
        self.scheduler = self._new_scheduler(fn, settings)

    def _new_scheduler(self, fn: Callable[[Any], Any], settings: Settings) -> CallScheduler:
        return CallScheduler(
            self._context,
            fn,
            settings,
            location=self._location,
            on_outcomes=self._collect,
            on_switch=self.wake_reader,
            throttles=self._throttles,
        )

    def _location(self, position: int) -> str:
        return input_location(self._context, self._port, position, self._depth)

    @property
    def held(self) -> int:
        """How many pending calls and results it has."""
        return len(self.scheduler.pending) + len(self._recovering) + len(self._results)

    def positions(self) -> Iterator[int]:
        """Those of the pending calls and the results."""
        return chain(self.scheduler.pending, self._recovering, self._results)

    def close(self) -> None:
        self.scheduler.close()
        self._failed.clear()
        if self._probe is not None:
            self._probe.close()
        self._meter.close()
        self._results.clear()

    # Putting elements in.

    def begin_read_ahead(self) -> None:
        """From now on the stage works ahead of its reader, and tells the tuner what holds it up."""
        self._reads_ahead = True
        self._start_probe()

    def _start_probe(self) -> None:
        if self._probe is None:
            self._probe = self._context.probe()
            self.scheduler.report_to(self._probe)

    def reserve(self, wanted_size: int) -> int:
        """Claim memory for `wanted_size` elements, and say how many it may hold."""
        self._wanted_size = wanted_size
        scheduler = self.scheduler
        unparked = len(scheduler.pending) - scheduler.parked_count
        allowed = self._meter.allow(wanted_size, unparked * self._group_size, self._port.element_bytes)
        # One call, or a parallelism that the user fixed, holds whatever the budget.
        least_calls = 1 if scheduler.parallelism.tunable else scheduler.parallelism.value
        return max(allowed, least_calls * self._group_size)

    def room(self, size: int) -> int:
        """How many more inputs to read now, if it may hold `size` elements."""
        return size - self.held

    def submit(self, positions: Iterable[int], run: list[Any], size: int, outcomes: Sequence[Any] = ()) -> None:
        """Take in a run of inputs, while it may hold `size` elements. The first inputs may have `outcomes` already."""
        calls = list(zip(positions, run, strict=False))
        if type(run) is RunWithFailures:
            calls = self._pass_failures_on(calls)
        if calls:
            self.scheduler.submit(calls, size, outcomes)

    def _pass_failures_on(self, inputs: list[Call]) -> list[Call]:
        """Make each failed input its own result, and return the others."""
        failures = {position: element for position, element in inputs if type(element) is Failure}
        self._has_failed_inputs = True
        self._results.update(failures)
        self._meter.add(len(failures), self._context.element_bytes)
        self._arrived.set()
        return [(position, element) for position, element in inputs if position not in failures]

    def end_input(self) -> None:
        """No more inputs will be submitted."""
        self.scheduler.end_input()
        self.wake_reader()

    def set_full(self, full: bool) -> None:
        """Tell the tuner whether reading ahead has stopped for lack of room."""
        if self._probe is not None:
            self._probe.set(FULL, full and not self.scheduler.is_limited)

    async def wait_for_room(self) -> None:
        """Wait until there may be more room."""
        await self._freed.wait()
        self._context.note_resumed()

    def wake_read_ahead(self) -> None:
        self._freed.set()

    # Taking results out.

    def finished_from(self, start: int, n: int) -> range:
        """The positions of up to `n` consecutive results from `start` on."""
        results = self._results
        stop = start
        while stop in results and stop - start < n:
            stop += 1
        return range(start, stop)

    def has_result(self, position: int) -> bool:
        return position in self._results

    def finished_first(self, n: int) -> list[int]:
        """The positions of up to `n` results, in order of completion."""
        return list(islice(self._results, n))

    def take(self, positions: Iterable[int]) -> list[Any]:
        """Remove the results at `positions`, and return them as a run."""
        run = list(map(self._results.pop, positions))
        self._meter.remove(len(run))
        self._freed.set()
        if self._probe is not None:
            self._probe.set(STARVED, False)
            self._probe.set(FULL, False)
            self._meter.note_level()
        if self.scheduler.parked_count:
            self._fit_calls_to_budget()
        return as_run(run) if self._has_failed_inputs or self.scheduler.has_failed else run

    async def wait_for_results(self) -> None:
        """Wait until there may be more results. Raises if the workers can make no more calls."""
        self.scheduler.raise_fatal_error()
        if self._probe is not None:  # First, since only a reader that is waiting gets a call beyond the budget.
            self._probe.set(STARVED, True)
        if self.scheduler.parked_count:
            self._fit_calls_to_budget()
        await self._arrived.wait()
        self._context.note_resumed()

    def wake_reader(self) -> None:
        self._arrived.set()

    async def compute(self, positions: Sequence[int], run: list[Any]) -> list[Any]:
        """For a stage that is not reading ahead: the results for just these inputs, which are made in parallel."""
        self.begin_computing(positions, run)
        while self.scheduler.pending or self._recovering:
            await self.wait_for_results()
        return self.take(positions)

    def begin_computing(self, positions: Sequence[int], run: list[Any]) -> None:
        """Like `compute`, but the results are left in the window."""
        if self._context.replaying and self.scheduler.parallelism.tunable:  # The tuner must find the limit again.
            self._start_probe()
        self.submit(positions, run, self.held + len(run))

    def _collect(self) -> None:
        if self._context.closed:
            return
        count_before = len(self._results)
        self._add_outcomes()
        if self._fallback is not None and self.scheduler.has_failed:
            self._start_fallbacks(self._fallback, len(self._results) - count_before)
        if self.scheduler.is_limited and self._probe is not None:  # More room would not help.
            self._probe.set(FULL, False)
        if len(self._results) > count_before:
            self._book_newest(len(self._results) - count_before)
        self._arrived.set()

    def _add_outcomes(self) -> None:
        self.scheduler.collect(self._results, self._wanted_size)

    def _start_fallbacks(self, fallback: Callable[[Any, Any], Any], count: int) -> None:
        """Take the failures among the `count` newest results out, until `fallback` has dealt with them."""
        for position in reversed(list(islice(reversed(self._results), count))):
            failure = self._results[position]
            if type(failure) is Failure and isinstance(failure.error, Exception) and not failure.is_misuse:
                self._recovering.add(position)
                self._failed.append((position, self._results.pop(position)))
                if self._fallback_tasks < self.scheduler.parallelism.value:
                    self._fallback_tasks += 1
                    self._context.spawn(self._run_fallback(fallback), self._context.session.variables)

    async def _run_fallback(self, fallback: Callable[[Any, Any], Any]) -> None:
        """Each has a task of its own, and so its own context variables. It hands its turn on to the next."""
        if self._failed:
            await self._fall_back(fallback, *self._failed.popleft())
        if self._failed and not self._context.closed:
            self._context.spawn(self._run_fallback(fallback), self._context.session.variables)
        else:
            self._fallback_tasks -= 1

    async def _fall_back(self, fallback: Callable[[Any, Any], Any], position: int, failure: Failure) -> None:
        context = self._context
        element = failure.argument
        cause = failure.release()
        try:
            started = context.session.stopwatch()
            result = fallback(cause, element)
            context.warn_if_blocking(started, "make its fallback async")
            if inspect.isawaitable(result):
                result = await result
        except BaseException as error:
            if error is not cause:
                error.__context__ = error.__context__ or cause
            result = context.as_failure(error, element, failure.location)
        if not context.closed:
            self._recovering.remove(position)
            self._results[position] = result
            self._book_newest(1)
            self._arrived.set()

    def _book_newest(self, count: int) -> None:
        """Book `count` new results against the budget, and react if they are not of the size that was expected."""
        expected_bytes = self._meter.expected_bytes
        element_bytes = self._meter.newest_bytes(self._results, count)
        self._meter.add(count, element_bytes)
        if expected_bytes is None:  # Until a size is known, a budget allows only one element.
            self._freed.set()
        has_outgrown = element_bytes > 2 * (expected_bytes or 0)
        if self._reads_ahead and (has_outgrown or self.scheduler.parked_count):
            self._fit_calls_to_budget()

    def _fit_calls_to_budget(self) -> None:
        # Even with no room, one call must go on if the reader may be waiting for it.
        least_room = 1 if self._probe is None or self._probe.state & STARVED else 0
        room = (self.reserve(self._wanted_size) - len(self._results)) // self._group_size
        self.scheduler.park_beyond(max(room, least_room))
