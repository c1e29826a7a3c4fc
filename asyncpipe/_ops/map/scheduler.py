"""Gets each of a map's calls to a final outcome, through the executors and the retries."""

import contextlib
from collections import deque
from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from asyncpipe._engine.calls import discard, note_missing_loop
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.metrics import Probe
from asyncpipe._executors.gate import Gate, Rules
from asyncpipe._executors.pace import Pace
from asyncpipe._executors.rate_limit import Bucket
from asyncpipe._executors.retry import Retrier, Retry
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
from asyncpipe._util.backoff import is_too_many_requests, retry_after_in_error
from asyncpipe._util.tasks import is_async

_MAX_UNCOLLECTED_SECONDS = 0.1  # How long finished rows of a batch may go unnoticed by the loop, and so by the tuner.


class CallScheduler:
    """Gets each submitted call to exactly one final outcome: a result, or a `Failure` that will not be retried.

    Until then the call is *pending*. It is at the `Gate`, in the `WorkQueue`, with a worker, waiting for a retry, or
    *parked*, which means kept from the workers for lack of memory. A gate keeps workers from queueing calls ahead, so
    there is one only if the map has limits, keys or a throttle, or once a server has asked for fewer calls.

    It is used on the loop, and its public fields are for reading.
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
        throttles: list[tuple[str, Bucket]],
        convert: Callable[[int, Any], Any] | None = None,
    ) -> None:
        """`location` gives the note for a failure at a position.

        `on_outcomes` is called when there is something to `collect`, and `on_switch` when the tuner has moved the map.
        `convert` turns a call's position and plain result into its outcome, which may be a `Failure` to be retried.
        It is given just if each argument is a list of elements.
        """
        self._context = context
        self._fn = fn
        self._settings = settings
        self._location = location
        self._on_outcomes = on_outcomes
        self._convert = convert
        self._throttles = throttles
        self._pace = context.shared(Pace)
        self._gate: Gate | None = None
        self._attempt_count = 0  # Of those whose outcomes have been collected.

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
        if self._gate is not None and self._gate.room is not None:
            return self._gate.held_count
        return len(self._parked)

    @property
    def is_inline(self) -> bool:
        """Whether calls are now made by plainly calling the function on the loop."""
        return self._executors.executor == "inline" and self._gate is None and not self._throttles

    @property
    def is_limited(self) -> bool:
        """Whether a limit or the server holds its calls back, so that more of them would only wait too."""
        return self._gate is not None and self._gate.is_limited

    @property
    def waiting_for_keys(self) -> int:
        return 0 if self._gate is None else self._gate.waiting_for_keys

    def calls_to_keep_busy(self) -> int:
        """How many calls must be queued for the workers not to run dry before the loop next gives them more."""
        workers = self._executors.workers
        if workers is None or not self._meter.seconds_each or self._gate is not None:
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
        if self._gate is None and self._pace.holds_calls(queue.loop.time()):  # Another stage of the group was refused.
            self._open_gate(queue, unstarted={position for position, _ in calls})
        if self._gate is not None:
            self._add_to_gate(queue, self._gate, calls)
        elif self._parked:  # New calls must not overtake the parked ones.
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
        if self._gate is not None:
            self._gate.keep_within(room if room < len(self.pending) else None)
            return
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
        self._attempt_count += finished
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
            if self._gate is not None:
                self._gate.end_attempt(position)
                self._gate.end_call(position)
        if queue.is_halted and not done:
            queue.is_halted = False
            self._executors.wake()
        self._retrier.forget_all_but(pending)
        self._meter.update(queue, finished, self._runnable_count())

        if queue.fatal_error is not None and follower is not None and follower.suspects_processes:
            self._restart_on_threads(queue, follower)
        workers = self._executors.workers
        if isinstance(workers, ThreadWorkers) and self._gate is None:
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
        if self._gate is not None:
            self._gate.close()
        self._executors.close_workers()
        if self._follower is not None:
            self._follower.close()
        self._parked.clear()
        self.pending.clear()
        # Without these cycles, a closed stage is freed at once, and a busy server's collector has little to do.
        self._location = str
        self._on_outcomes = lambda: None
        if self._queue is not None:
            self._queue.close()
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
            variables=context.session.variables,
        )
        if self._settings.retry is not None or self.parallelism.tunable:
            self._queue.may_pause = partial(_may_pause, self._settings.retry)
        if self._settings.rules is not None or self._throttles:
            self._open_gate(self._queue)
        context.listen(self.parallelism, self._wake)
        self._executors.start(self._queue)
        return self._queue

    def _wake(self) -> None:
        self._executors.wake()
        self._meter.note_calls(0, self._runnable_count())

    def _runnable_count(self) -> int:
        held = len(self._parked) if self._gate is None else self._gate.held_count
        return len(self.pending) - held - len(self._retrier.waiting)

    def _open_gate(self, queue: WorkQueue, unstarted: Container[int] = ()) -> None:
        """Put a gate before `queue`, and move the calls there that no worker has taken, besides the `unstarted`."""
        settings = self._settings
        is_grouped = self._convert is not None
        rules = settings.rules or Rules()
        if (key := rules.key) is not None:
            rules = rules._replace(key=lambda argument: key(settings.element_of(argument)))
        gate = self._gate = Gate(
            self._context,
            rules,
            self.parallelism,
            self._throttles,
            elements_of=lambda argument: argument if is_grouped else [settings.element_of(argument)],
            start=self._start_call,
        )
        calls = []
        with contextlib.suppress(IndexError):  # Threads take from `todo` meanwhile, so its length cannot be trusted.
            while True:
                calls.append(queue.todo.popleft())
        calls += self._parked
        self._parked.clear()
        queue.wake_threshold = 1
        waiting = {position for position, _ in calls} | self._retrier.waiting.keys()
        gate.add_running(position for position in self.pending if position not in waiting and position not in unstarted)
        self._add_to_gate(queue, gate, calls)

    def _add_to_gate(self, queue: WorkQueue, gate: Gate, calls: list[Call]) -> None:
        for call in calls:
            if failure := gate.add(call):
                failure.is_misuse = True
                queue.done.append((call[0], failure))
                queue.notify()

    def _start_call(self, call: Call) -> None:
        assert self._queue is not None
        self._queue.todo.append(call)
        self._wake()

    def _settle(self, queue: WorkQueue, position: int, outcome: Any) -> bool:
        """Deal with an outcome that may be a failure or an awaitable. Returns True if it is final."""
        argument = self.pending[position]
        follower = self._follower
        if type(outcome) is Failure and outcome.is_misuse:  # It has failed at the gate, so no attempt was made.
            self._give_up(position, argument, outcome)
        elif follower is not None and follower.repeat_on_thread(queue, position, argument, outcome):
            return False
        elif type(outcome) is Failure:
            if self._try_again(queue, position, outcome):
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

    def _try_again(self, queue: WorkQueue, position: int, failure: Failure) -> bool:
        """An attempt has failed. Hold the other calls back if the error asks for that, and say if it is retried."""
        now = queue.loop.time()
        attempt = None if self._gate is None else self._gate.end_attempt(position)
        try:
            verdict = self._retrier.judge(position, failure.error)
            is_refusal = is_too_many_requests(failure.error)
        except BaseException as error:
            if error is not failure.error:
                error.__context__ = error.__context__ or failure.error
            failure.error = self._context.as_failure(error).error
            failure.is_misuse = True
            return False
        if verdict.pause:
            self._pace.pause(now + verdict.pause)
        started = self._attempt_count + self._runnable_count() - len(queue.todo) - len(queue.done)
        if not (is_refusal and self._meter.note_refusal(self._pace, now, attempt, started)):
            self._meter.note_failure()  # Fewer calls at once may be the remedy.
        if self._gate is None and self._pace.holds_calls(now):
            self._open_gate(queue)
        return verdict.will_retry

    def _give_up(self, position: int, argument: Any, failure: Failure) -> None:
        self.has_failed = True
        failure.argument = self._settings.element_of(argument)
        failure.location = self._location(position)
        if self._executors.executor != "inline" and not is_async(self._fn):
            note_missing_loop(failure.error)
        attempts = self._retrier.failure_count(position)
        if attempts > 1:
            failure.location += f", after {attempts} attempts"

    def _resubmit(self, position: int) -> None:
        assert self._queue is not None
        self._meter.note_retry()
        call = position, self.pending[position]
        if self._gate is None:
            self._queue.todo.appendleft(call)  # First, as the reader may be waiting for it.
        else:
            self._gate.add_retry(call)
        self._wake()

    def _restart_on_threads(self, queue: WorkQueue, follower: PlacementFollower) -> None:
        self._parked.clear()
        waiting = self._retrier.waiting
        calls = [(position, argument) for position, argument in self.pending.items() if position not in waiting]
        if (gate := self._gate) is not None:
            calls = [call for call in calls if gate.has_started(call[0])]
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


def _may_pause(retry: Retry | None, error: BaseException) -> bool:
    if retry is not None and (retry.delay is not None or retry_after_in_error(error)):
        return True
    return is_too_many_requests(error)
