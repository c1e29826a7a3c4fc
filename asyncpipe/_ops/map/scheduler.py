"""Gets each of a map's calls to a final outcome, through the executors and the retries."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from asyncpipe._engine.calls import discard
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.metrics import Probe
from asyncpipe._executors.retry import Retrier
from asyncpipe._executors.switch import (
    CallMeter,
    ExecutorSwitch,
    Settings,
    first_executor,
    group_placement,
)
from asyncpipe._executors.threads import ThreadWorkers
from asyncpipe._executors.work_queue import BatchLayout, Call, WorkQueue
from asyncpipe._ops.map.auto import PlacementFollower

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
        convert: Callable[[int, Any], Any] | None = None,
    ) -> None:
        """`location` gives the note for a failure at a position.

        `on_outcomes` is called when there is something to `collect`, and `on_switch` when the tuner has moved the map.
        `convert` turns a call's position and plain result into its outcome, which may be a `Failure` to be retried.
        """
        self._context = context
        self._fn = fn
        self._settings = settings
        self._location = location
        self._on_outcomes = on_outcomes
        self._convert = convert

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
        convert = self._convert
        check_all = convert is not None or (follower is not None and follower.is_repeating_calls)
        finished = len(done)
        for _ in range(finished):
            position, outcome = done.popleft()
            if type(outcome) is not plain_type or check_all:
                if convert is not None and type(outcome) is not Failure and not hasattr(type(outcome), "__await__"):
                    outcome = convert(position, outcome)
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
            queue.wake_threshold = self._wake_threshold(queue, workers, window_size)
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

    def _wake_threshold(self, queue: WorkQueue, workers: ThreadWorkers, window_size: int) -> int:
        """How many results the threads may gather before they wake the loop: what the oldest unfinished batch lacks.

        Waking it for each row would take a twentieth of the cores from quick calls that release the GIL.
        """
        if queue.batch_layout is None or not workers.releases_gil:
            return 1
        if self._context.session.budget.is_explicit:  # To keep to it, each result must be booked at once.
            return 1
        batch_size, phase = queue.batch_layout
        oldest = next(iter(self.pending), 0)
        batch_end = oldest + batch_size - (oldest + phase) % batch_size
        missing_rows = len(list(takewhile(batch_end.__gt__, self.pending)))
        seconds_each = self._meter.seconds_each or _MAX_UNCOLLECTED_SECONDS
        timely = int(_MAX_UNCOLLECTED_SECONDS * self.parallelism.value / seconds_each)
        return max(1, min(missing_rows, timely, window_size // 2))
