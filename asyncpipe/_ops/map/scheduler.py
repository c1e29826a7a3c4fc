"""What becomes of a map's elements between being read and being given.

A stage uses a `ResultWindow`, which holds the results until they are taken, within the memory budget. The window uses
a `CallScheduler`, which gets each call to a final outcome. Both know a call by the position of its input.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from asyncpipe._engine.calls import discard, input_location
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._engine.metrics import FULL, STARVED, Probe
from asyncpipe._engine.port import Port
from asyncpipe._executors.retry import Retrier
from asyncpipe._executors.switch import (
    CallMeter,
    ExecutorSwitch,
    ResultMeter,
    Settings,
    first_executor,
    group_placement,
)
from asyncpipe._executors.threads import ThreadWorkers
from asyncpipe._executors.work_queue import BatchLayout, Call, WorkQueue
from asyncpipe._ops.map.auto import PlacementFollower
from asyncpipe._util.tasks import Wakeup

_MAX_UNCOLLECTED_SECONDS = 0.1  # How long finished rows of a batch may go unnoticed by the loop, and so by the tuner.


class CallScheduler:
    """Gets each submitted call to exactly one final outcome: a result, or a `Failure` that will not be retried.

    Until then the call is *pending*. It is in the `WorkQueue`, with a worker, waiting for a retry, or *parked*, which
    means kept from the workers for lack of memory. It is used on the loop, and its public fields are for reading.
    """

    def __init__(
        self,
        context: Context,
        fn: Callable[[Any], Any],
        settings: Settings,
        *,
        location: Callable[[int], str],
        on_outcomes: Callable[[], None],
        on_switch: Callable[[], None],
    ) -> None:
        """`location` gives the note for a failure at a position.

        `on_outcomes` is called when there is something to `collect`, and `on_switch` when the tuner has moved the map.
        """
        self._context = context
        self._fn = fn
        self._settings = settings
        self._location = location
        self._on_outcomes = on_outcomes

        executor = first_executor(context, fn, settings)
        self._follower: PlacementFollower | None = None
        if settings.executor == "auto" and executor != "coroutine":
            placement = group_placement(context, settings)
            self._executors = ExecutorSwitch(context, settings, placement.executor)
            self._follower = PlacementFollower(placement, self._executors, on_switch)
        else:
            self._executors = ExecutorSwitch(context, settings, executor)
        self._meter = CallMeter(context, self._executors)
        self._retrier = Retrier(settings.retry, self._resubmit)
        self._queue: WorkQueue | None = None  # It is made for the first call, since it needs the loop.
        self._parked: deque[Call] = deque()
        self._plain_type: type | None = None  # The last result's type, which is known to need no attention.

        self.parallelism = self._executors.parallelism
        self.pending: dict[int, Any] = {}  # The arguments, by position and in order of submission.
        self.batch_layout: BatchLayout | None = None
        self.has_failed = False  # Whether any final outcome was a `Failure`.

    @property
    def parked_count(self) -> int:
        return len(self._parked)

    @property
    def is_inline(self) -> bool:
        """Whether calls are now made by plainly calling the function on the loop."""
        return self._executors.executor == "inline"

    def calls_to_keep_busy(self) -> int:
        """How many calls must be queued for the workers not to run dry before the loop next gives them more."""
        workers = self._executors.workers
        if workers is None or not self._meter.seconds_each:
            return 0
        return int(self.parallelism.value * workers.lookahead / self._meter.seconds_each)

    def expect_batches(self, layout: BatchLayout) -> None:
        self.batch_layout = layout

    def report_to(self, probe: Probe) -> None:
        self._meter.report_to(probe)

    def submit(self, calls: list[Call], window_size: int, outcomes: Sequence[Any] = ()) -> None:
        """Have `calls` made. The first of them may have been made already, and have these `outcomes`."""
        queue = self._queue or self._start()
        queue.window_size = window_size
        self.pending.update(calls)
        if outcomes:
            queue.done.extend((position, outcome) for (position, _), outcome in zip(calls, outcomes, strict=False))
            queue.notify()
            calls = calls[len(outcomes) :]
        if self._parked:  # New calls must not overtake the parked ones.
            self._parked.extend(calls)
        else:
            queue.todo.extend(calls)
        self._wake()

    def count_outside_calls(self, count: int, seconds: float, finished: int) -> None:
        """The stage has made `count` calls itself. It will submit the outcomes of those that are not `finished`."""
        queue = self._queue or self._start()
        queue.call_count += count
        queue.call_time += seconds
        self._meter.update(queue, finished, self._runnable_count())

    def end_input(self) -> None:
        """No more calls will be submitted."""
        if self._queue is not None:
            self._queue.input_ended = True

    def park_beyond(self, room: int) -> None:
        """Leave `room` pending calls unparked. The newest are parked first, and none that a worker has taken."""
        assert self._queue is not None
        todo = self._queue.todo
        parked = self._parked
        excess = len(self.pending) - len(parked) - room
        if excess > 0:
            for _ in range(excess):
                try:
                    parked.appendleft(todo.pop())
                except IndexError:  # Threads take from `todo` meanwhile, so its length cannot be trusted.
                    break
            self._meter.note_calls(0, self._runnable_count())
        elif excess < 0 and parked:
            todo.extend(parked.popleft() for _ in range(min(-excess, len(parked))))
            self._wake()

    def collect(self, results: dict[int, Any], window_size: int) -> None:
        """Move the outcomes that have arrived and are final into `results`, and send the other calls on their way."""
        queue = self._queue
        assert queue is not None
        follower = self._follower
        # The loop below runs for every element, so it uses local names, and most results pass it by their type alone.
        done = queue.done
        pending = self.pending
        plain_type = self._plain_type
        check_all = follower is not None and follower.is_repeating_calls
        finished = len(done)
        for _ in range(finished):
            position, outcome = done.popleft()
            if type(outcome) is not plain_type or check_all:
                if not self._settle(queue, position, outcome):
                    continue
                plain_type = self._plain_type
            del pending[position]
            results[position] = outcome
        self._retrier.forget_all_but(pending)
        self._meter.update(queue, finished, self._runnable_count())

        if queue.fatal_error is not None and follower is not None and follower.suspects_processes:
            self._restart_on_threads(queue, follower)
        workers = self._executors.workers
        if isinstance(workers, ThreadWorkers):
            queue.wake_threshold = self._wake_threshold(queue, workers, len(results), window_size)
            if len(done) >= queue.wake_threshold:
                queue.notify()

    def raise_fatal_error(self) -> None:
        """If the workers can make no more calls, raise the reason, once."""
        if self._queue is not None and (error := self._queue.fatal_error) is not None:
            self._queue.fatal_error = None
            raise error

    def close(self) -> None:
        self._retrier.close()
        self._executors.close_workers()
        if self._follower is not None:
            self._follower.close()
        self._parked.clear()
        self.pending.clear()
        if self._queue is not None:
            self._queue.todo.clear()
            while self._queue.done:
                _, outcome = self._queue.done.pop()
                discard(outcome)

    def _start(self) -> WorkQueue:
        context = self._context
        self._queue = WorkQueue(
            context.name,
            self._fn,
            self.parallelism,
            self._settings.timeout,
            context,
            self._on_outcomes,
            max_chunk_length=context.session.max_run_length,
            batch_layout=self.batch_layout,
        )
        context.listen(self.parallelism, self._wake)
        self._executors.start(self._queue)
        return self._queue

    def _wake(self) -> None:
        self._executors.wake()
        self._meter.note_calls(0, self._runnable_count())

    def _runnable_count(self) -> int:
        return len(self.pending) - len(self._parked) - len(self._retrier.waiting)

    def _settle(self, queue: WorkQueue, position: int, outcome: Any) -> bool:
        """Deal with an outcome that may be a failure or an awaitable. Returns True if it is final."""
        argument = self.pending[position]
        follower = self._follower
        if follower is not None and follower.repeat_on_thread(queue, position, argument, outcome):
            return False
        if type(outcome) is Failure:
            self._meter.note_failure()
            if self._retrier.try_again(position, outcome.error):
                return False
            self._give_up(position, argument, outcome)
        elif hasattr(type(outcome), "__await__"):
            if follower is not None:
                follower.stop_following()
            self._executors.await_on_loop(position, argument, outcome)
            return False
        else:
            self._plain_type = type(outcome)
        return True

    def _give_up(self, position: int, argument: Any, failure: Failure) -> None:
        self.has_failed = True
        failure.argument = self._settings.element_of(argument)
        failure.location = self._location(position)
        attempts = self._retrier.failure_count(position)
        if attempts > 1:
            failure.location += f", after {attempts} attempts"

    def _resubmit(self, position: int) -> None:
        assert self._queue is not None
        self._queue.todo.appendleft((position, self.pending[position]))  # First, as the reader may be waiting for it.
        self._wake()

    def _restart_on_threads(self, queue: WorkQueue, follower: PlacementFollower) -> None:
        self._parked.clear()
        waiting = self._retrier.waiting
        calls = [(position, argument) for position, argument in self.pending.items() if position not in waiting]
        follower.restart_on_threads(queue, calls)
        self._wake()

    def _wake_threshold(self, queue: WorkQueue, workers: ThreadWorkers, result_count: int, window_size: int) -> int:
        """How many results the threads may gather before they wake the loop: up to the end of the oldest batch.

        Waking it for each row would take a twentieth of the cores from quick calls that release the GIL.
        """
        if queue.batch_layout is None or not workers.releases_gil:
            return 1
        if self._context.session.budget.is_explicit:  # To keep to it, each result must be booked at once.
            return 1
        batch_size, phase = queue.batch_layout
        oldest = next(iter(self.pending), 0)
        missing_rows = batch_size - (oldest + phase) % batch_size - result_count
        seconds_each = self._meter.seconds_each or _MAX_UNCOLLECTED_SECONDS
        timely = int(_MAX_UNCOLLECTED_SECONDS * self.parallelism.value / seconds_each)
        return max(1, min(missing_rows, timely, window_size // 2))


class ResultWindow:
    """The elements that a map has read and not yet given: its scheduler's pending calls, and the finished results.

    It books the results against the memory budget, and has calls parked if theirs would not fit. It is used on the
    loop by two tasks: the stage's reader waits for results, and a `ReadAhead`, if there is one, waits for room.
    """

    def __init__(self, context: Context, port: Port, fn: Callable[[Any], Any], settings: Settings, depth: int) -> None:
        """`port` is the stage's input, and `depth` its node's `moved_selections`."""
        self._context = context
        self._port = port
        self._meter = ResultMeter(context, settings)
        self._results: dict[int, Any] = {}  # By position, and in order of completion.
        self._has_failed_inputs = False
        self._wanted_size = 1  # The size that it would have without a budget.
        self._probe: Probe | None = None
        self._reads_ahead = False
        self._arrived = Wakeup()
        self._freed = Wakeup()
        self.scheduler = CallScheduler(
            context,
            fn,
            settings,
            location=lambda position: input_location(context, port, position, depth),
            on_outcomes=self._collect,
            on_switch=self.wake_reader,
        )

    @property
    def held(self) -> int:
        """How many pending calls and results it has."""
        return len(self.scheduler.pending) + len(self._results)

    def positions(self) -> Iterator[int]:
        """Those of the pending calls and the results."""
        return chain(self.scheduler.pending, self._results)

    def close(self) -> None:
        self.scheduler.close()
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
        allowed = self._meter.allow(wanted_size, unparked, self._port.element_bytes)
        # A parallelism that the user fixed holds whatever the budget.
        return allowed if scheduler.parallelism.tunable else max(allowed, scheduler.parallelism.value)

    def submit(self, positions: Iterable[int], run: list[Any], size: int, outcomes: Sequence[Any] = ()) -> None:
        """Take in a run of inputs, while it may hold `size` elements. The first inputs may have `outcomes` already."""
        calls = list(zip(positions, run, strict=False))
        if type(run) is RunWithFailures:  # A failed input is its own result.
            failures = {position: element for position, element in calls if type(element) is Failure}
            calls = [(position, element) for position, element in calls if position not in failures]
            self._has_failed_inputs = True
            self._results.update(failures)
            self._meter.add(len(failures), self._context.element_bytes)
            self._arrived.set()
        if calls:
            self.scheduler.submit(calls, size, outcomes)

    def set_full(self, full: bool) -> None:
        """Tell the tuner whether reading ahead has stopped for lack of room."""
        if self._probe is not None:
            self._probe.set(FULL, full)

    async def wait_for_room(self) -> None:
        """Wait until there may be more room."""
        await self._freed.wait()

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
        if self.scheduler.parked_count:
            self._fit_calls_to_budget()
        if self._probe is not None:
            self._probe.set(STARVED, True)
        await self._arrived.wait()

    def wake_reader(self) -> None:
        self._arrived.set()

    async def compute(self, positions: Sequence[int], run: list[Any]) -> list[Any]:
        """For a stage that is not reading ahead: the results for just these inputs, which are made in parallel."""
        self.begin_computing(positions, run)
        while self.scheduler.pending:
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
        self.scheduler.collect(self._results, self._wanted_size)
        if len(self._results) > count_before:
            self._book_newest(len(self._results) - count_before)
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
        self.scheduler.park_beyond(max(self.reserve(self._wanted_size) - len(self._results), least_room))
