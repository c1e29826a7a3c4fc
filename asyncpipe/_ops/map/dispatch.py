"""Gets a parallel map's calls made: chooses the workers, tries failures again, and keeps the results."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from itertools import islice
from typing import Any

from asyncpipe._engine.calls import discard, input_location
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._engine.limits import AUTOTUNE, Limit, Placement, Reservation
from asyncpipe._engine.metrics import FULL, STARVED, Probe
from asyncpipe._engine.port import Port
from asyncpipe._executors.external import ExternalWorkers
from asyncpipe._executors.retry import pause_before_retry
from asyncpipe._executors.tasks import TaskWorkers
from asyncpipe._executors.threads import ThreadWorkers
from asyncpipe._executors.work_queue import BatchLayout, Workers, WorkQueue
from asyncpipe._ops.map.base import unkey
from asyncpipe._ops.map.fallback import Fallback
from asyncpipe._ops.map.places import first_place, parallelism_at
from asyncpipe._ops.map.settings import Settings
from asyncpipe._util import threads
from asyncpipe._util.tasks import Wakeup

# How long the loop stays awake, once, to see whether a plain function only hands back an awaitable.
_PATIENCE = 0.005
_SILENCE = 0.1  # seconds for which finished rows of a batch may go uncounted
_UNSENDABLE = "the function or its elements cannot be sent to another process"


async def _first_result(workers: ThreadWorkers) -> None:
    await threads.soon(workers.first_result, _PATIENCE)


class CallScheduler:
    def __init__(self, context: Context, port: Port, fn: Callable[[Any], Any], settings: Settings, depth: int) -> None:
        self._context, self._port, self._fn, self._settings, self._depth = context, port, fn, settings, depth
        metrics = context.group.metrics
        self._first_here = metrics.executor is None
        self._place = first_place(fn, settings, metrics.executor)
        self._choice = self._join_choice() if settings.executor == "auto" and self._place != "coroutine" else None
        metrics.executor = self._place if isinstance(self._place, str) else type(self._place).__name__
        metrics.busy_time, metrics.buffered = metrics.busy_time or 0.0, metrics.buffered or 0
        self.parallelism = Limit(1)
        if settings.parallelism is not None:
            start, most = parallelism_at(self._place, context.session.options)
            if context.group.settings.earlier_value("parallelism") and self._place == "thread" and settings.executor is None:
                most = parallelism_at("coroutine", context.session.options)[1]  # it may turn out to be one again
            self.parallelism = context.limit("parallelism", settings.parallelism, start, maximum=most)
        tuned = settings.parallelism is not None and (
            settings.parallelism is AUTOTUNE or settings.buffer_size in (None, AUTOTUNE)
        )
        self._account = Reservation(metrics.usage(), context.session.budget if tuned else None)
        self._parked: deque[tuple[int, Any]] = deque()  # calls taken off the board, since results outgrew the budget
        self._wanted = 1  # the window, were there no budget
        self._fallback: Fallback | None = None
        self._on_room: Callable[[], None] = lambda: None
        self.probe: Probe | None = None
        self.call_time = 0.0  # of a recent call; 0 until one has finished
        self.arguments: dict[int, Any] = {}  # of the calls that have no result yet
        self.results: dict[int, Any] = {}  # in order of completion
        self.arrived = Wakeup()
        self.rows: BatchLayout | None = None
        self.board: WorkQueue | None = None
        self._workers: list[Workers] = []  # the last is at work, and the others are retiring
        self._failures: dict[int, int] = {}
        self._retries: dict[int, asyncio.TimerHandle] = {}
        self._flawed = False
        self._plain: type | None = None  # the type of the last result, known to need no attention
        self._counted = 0, 0.0, 0.0

    @property
    def lookahead(self) -> float:
        return self._workers[-1].lookahead if self._workers else 0.0

    @property
    def placed_inline(self) -> bool:
        return self._choice is not None and self._place == "inline"

    def made_elsewhere(self, calls: int, seconds: float, delivered: bool) -> None:
        """Count calls that the stage has made by itself. Unless `delivered`, their outcomes are submitted next."""
        board = self.board or self._start()
        board.call_count += calls
        board.call_time += seconds
        self._count_time(board, calls * delivered)

    def work_ahead(self, on_room: Callable[[], None]) -> None:
        """A window starts to feed it. `on_room` is called when the budget may allow more than before."""
        self.probe = self._context.probe()
        self._on_room = on_room

    def allowed(self, wanted: int) -> int:
        """How much of a window of `wanted` calls and results the budget has room for."""
        self._wanted = wanted
        pending = len(self.arguments) - len(self._parked)
        allowed = self._account.allow(wanted, pending, self._port.element_bytes)
        return allowed if self.parallelism.tunable else max(allowed, self.parallelism.value)

    def submit(self, positions: Iterable[int], run: list[Any], window: int, outcomes: Sequence[Any] = ()) -> None:
        """Have the calls made, but for the first few if those have `outcomes`. A failed input is its own result."""
        calls = list(zip(positions, run, strict=False))
        if type(run) is RunWithFailures:
            failed = {index: element for index, element in calls if type(element) is Failure}
            calls = [call for call in calls if call[0] not in failed]
            self._flawed = True
            self.results.update(failed)
            self._count_buffered(len(failed))
            self._account.add(len(failed), self._context.element_bytes)
            self.arrived.set()
        if not calls:
            return
        board = self.board or self._start()
        board.window = window
        self.arguments.update(calls)
        if outcomes:
            board.done.extend((index, outcome) for (index, _), outcome in zip(calls, outcomes, strict=False))
            board.notify()
            del calls[: len(outcomes)]
        (self._parked or board.todo).extend(calls)
        self._wake()
        if self._first_here and self._settings.executor is None and isinstance(self._workers[-1], ThreadWorkers):
            self._context.spawn(_first_result(self._workers[-1]))
        self._first_here = False

    async def wait(self) -> None:
        """Until there may be more results."""
        if self.board is not None and self.board.fatal_error is not None:
            error, self.board.fatal_error = self.board.fatal_error, None
            raise error
        if self._parked:
            self._ration()
        if self.probe is not None:
            self.probe.set(STARVED, True)
        await self.arrived.wait()

    def take(self, positions: Iterable[int]) -> list[Any]:
        run = list(map(self.results.pop, positions))
        self._count_buffered(-len(run))
        self._account.remove(len(run))
        if self.probe is not None:
            self.probe.set(STARVED, False)
            self.probe.set(FULL, False)
            self._context.group.metrics.utilization().note_level(len(self.results))
        if self._parked:
            self._ration()
        return as_run(run) if self._flawed else run

    async def compute(self, positions: list[int], run: list[Any]) -> list[Any]:
        """The results for just these inputs, made in parallel."""
        self.submit(positions, run, len(run))
        while self.arguments:
            await self.wait()
        return self.take(positions)

    def move(self, place: str | Executor) -> None:
        """Make further calls somewhere else. Those under way finish where they are."""
        assert self.board is not None
        for workers in self._workers:
            workers.retire()
        self._place = place
        self._workers.append(self._hire(self.board))
        self._context.group.metrics.executor = self._workers[-1].kind
        self._wake()

    def close(self) -> None:
        for timer in self._retries.values():
            timer.cancel()
        for workers in self._workers:
            workers.close()
        if self._fallback is not None:
            self._fallback.close()
        if self._choice is not None:
            self._choice.listeners.discard(self._follow)
        if self.probe is not None:
            self.probe.close()
        self._account.close()
        self._parked.clear()
        if self.board is not None:
            self.board.todo.clear()
            while self.board.done:
                discard(self.board.done.pop()[1])
        self._count_buffered(-len(self.results))
        self.results.clear()
        self.arguments.clear()

    def _join_choice(self) -> Placement:
        metrics = self._context.group.settings
        if metrics.placement is None:
            metrics.placement = Placement("thread", {"inline"} if self._settings.timeout is not None else set())
            metrics.warm_start(metrics.earlier)
        self._place = metrics.placement.executor
        metrics.placement.listeners.add(self._follow)
        return metrics.placement

    def _follow(self) -> None:
        assert self._choice is not None
        self._go(self._choice.executor)

    def _go(self, place: str) -> None:
        """Move, and start the search for a parallelism again, unless another stage at this place has done so."""
        metrics, limit = self._context.group.metrics, self.parallelism
        if limit.tunable and metrics.executor != place:
            start, limit.maximum = parallelism_at(place, self._context.session.options)
            for workers in self._workers:  # or they would grow to the new limit
                workers.retire()
            limit.resize(max(start, limit.value) if place == "coroutine" else start)
        self._place = metrics.executor = place
        if self.board is not None:
            self.move(place)
        self.arrived.set()  # the reader may now have to make the calls itself

    def _start(self) -> WorkQueue:
        context = self._context
        self.board = WorkQueue(
            context.name,
            self._fn,
            self.parallelism,
            self._settings.timeout,
            context,
            self._collect,
            max_chunk_length=context.session.max_run_length,
            batch_layout=self.rows,
        )
        context.listen(self.parallelism, self._wake)
        self.move(self._place)
        return self.board

    def _hire(self, board: WorkQueue) -> Workers:
        if not isinstance(self._place, str):
            return ExternalWorkers(board, self._place)
        if self._place == "process":
            # Imported on first use, so that `import asyncpipe` does not load the machinery of processes.
            from asyncpipe._executors.process.pool import ProcessPool

            return ProcessPool(board)
        return ThreadWorkers(board) if self._place == "thread" else TaskWorkers(board, self._context, self._place)

    def _wake(self) -> None:
        if self._workers:
            self._workers[-1].wake()
        self._note_calls(0)

    def _note_calls(self, finished: int) -> None:
        if self.probe is not None:
            pending, limit = len(self.arguments) - len(self._parked) - len(self._retries), self.parallelism.value
            # Lowering the limit revokes nothing.
            running = min(pending, max(limit, self.probe.running - finished))
            self.probe.calls(finished, running, pending >= limit)

    def _ration(self) -> None:
        """Keep calls that have not begun off the board, as far as their results would not fit in the budget."""
        assert self.board is not None
        todo, parked = self.board.todo, self._parked
        pending = len(self.arguments) - len(parked)
        # Even with no room, one call goes on if the reader may be waiting for it.
        room = max(self.allowed(self._wanted) - len(self.results), self.probe is None or self.probe.state & STARVED)
        for _ in range(pending - room):
            try:
                parked.appendleft(todo.pop())
            except IndexError:
                break
        if pending < room and parked:
            todo.extend(parked.popleft() for _ in range(min(room - pending, len(parked))))
            self._wake()

    def _weigh(self, count: int) -> None:
        """Book the newest results."""
        metrics = self._context.group.metrics
        before = metrics.usage().expected_size
        newest = list(islice(reversed(self.results.values()), count if self._context.group.sizer.precise else 1))
        size = self._context.group.sizer.mean_size(newest[::-1])
        self._account.add(count, size)
        if before is None:
            self._on_room()
        if self.probe is not None and (self._parked or size > 2 * (before or 0)):
            self._ration()

    def _count_buffered(self, change: int) -> None:
        self._context.group.metrics.buffered = (self._context.group.metrics.buffered or 0) + change

    def _collect(self) -> None:
        board = self.board
        if board is None or self._context.closed:
            return
        done, results, arguments, plain = board.done, self.results, self.arguments, self._plain
        before, finished = len(results), len(done)
        suspects = self._fallback.calls if self._fallback else ()
        for _ in range(finished):
            index, result = done.popleft()
            if type(result) is not plain or suspects:
                if self._choice is not None and self._second_opinion(index, result):
                    continue
                if type(result) is Failure:
                    if self._try_again(index, result):
                        continue
                elif hasattr(type(result), "__await__"):
                    self._await_on_loop(index, result)
                    continue
                else:
                    self._plain = plain = type(result)
            del arguments[index]
            results[index] = result
        if self._failures:
            self._failures = {index: count for index, count in self._failures.items() if index in arguments}
        self._count_buffered(len(results) - before)
        if len(results) > before:
            self._weigh(len(results) - before)
        self._count_time(board, finished)
        if board.fatal_error is not None and self._choice is not None and self._used_processes():
            self._leave_processes(board, self._choice)
        workers = self._workers[-1] if self._workers else None
        if isinstance(workers, ThreadWorkers):
            self._set_quorum(board, board.batch_layout if workers.releases_gil else None)
        self.arrived.set()

    def _set_quorum(self, board: WorkQueue, rows: tuple[int, int] | None) -> None:
        """Waking the loop for each row of a batch would take a twentieth of the cores from quick calls."""
        size, phase = rows or (1, 0)
        oldest = next(iter(self.arguments), 0)
        lacking = size - (oldest + phase) % size - len(self.results)
        timely = int(_SILENCE * self.parallelism.value / (self.call_time or _SILENCE))
        board.wake_threshold = 1 if self._context.group.sizer.precise else max(1, min(lacking, timely, self._wanted // 2))
        if len(board.done) >= board.wake_threshold:
            board.notify()

    def _count_time(self, board: WorkQueue, finished: int) -> None:
        metrics, totals = self._context.group.metrics, (board.call_count, board.call_time, board.cpu_time)
        calls, seconds = totals[0] - self._counted[0], totals[1] - self._counted[1]
        metrics.busy_time = (metrics.busy_time or 0.0) + seconds
        metrics.cpu_time += totals[2] - self._counted[2]
        self._counted = totals
        if self.probe is not None:
            gauge = metrics.utilization()
            latency = gauge.latency
            self._note_calls(finished)
            if self._place == "coroutine":  # by the loop's clock, on which it sleeps
                calls, seconds = finished, gauge.latency - latency
        if calls:
            weight = calls / (calls + 16) if self.call_time else 1.0
            self.call_time += weight * (max(seconds / calls, 1e-7) - self.call_time)

    def _second_opinion(self, index: int, result: Any) -> bool:
        """Whether a failed call is being made again on a thread, in case it was the process that it failed of."""
        choice, fallback = self._choice, self._fallback
        assert choice is not None
        assert self.board is not None
        if fallback is not None and index in fallback.calls:
            fallback.calls.remove(index)
            if type(result) is not Failure and choice.executor == "process":
                choice.barred.add("process")
                choice.move("thread", _UNSENDABLE)
            return False
        if type(result) is not Failure or isinstance(result.error, TimeoutError):
            return False
        if not self._used_processes():
            return False
        self._fallback = fallback or Fallback(self.board, self._collect)
        self._fallback.submit(index, self.arguments[index])
        return True

    def _used_processes(self) -> bool:
        return any(workers.kind == "process" for workers in self._workers)

    def _leave_processes(self, board: WorkQueue, choice: Placement) -> None:
        """The workers have given up, and taken calls with them."""
        board.fatal_error = None
        for workers in self._workers:
            workers.close()
        if self._fallback is not None:
            self._fallback.close()
        board.done.clear()
        board.todo.clear()
        self._workers, self._fallback, self._parked = [], None, deque()
        board.todo.extend(call for call in self.arguments.items() if call[0] not in self._retries)
        choice.barred.add("process")
        choice.move("thread", _UNSENDABLE)
        if not self._workers:  # another stage at this place had moved the choice already
            self.move("thread")

    def _try_again(self, index: int, failure: Failure) -> bool:
        """Arrange another attempt, or else make `failure` final."""
        assert self.board is not None
        failures = self._failures[index] = self._failures.get(index, 0) + 1
        self._context.group.metrics.utilization().failed += 1
        retry = self._settings.retry
        pause = None if retry is None else pause_before_retry(retry, failures, failure.error)
        if pause is not None:
            self._retries[index] = self.board.loop.call_later(pause, self._resubmit, self.board, index)
            return True
        self._flawed = True
        failure.argument = self.arguments[index]
        failure.location = input_location(self._context, self._port, index, self._depth)
        if failures > 1:
            failure.location += f", after {failures} attempts"
        if self._settings.keyed:
            unkey(failure)
        return False

    def _resubmit(self, board: WorkQueue, index: int) -> None:
        del self._retries[index]
        board.todo.appendleft((index, self.arguments[index]))
        self._wake()

    def _await_on_loop(self, index: int, awaitable: Any) -> None:
        if self._place != "coroutine":
            if self._choice is not None:
                self._choice.listeners.discard(self._follow)
                self._context.group.settings.placement = self._choice = None
            self._go("coroutine")
        workers = self._workers[-1]
        assert isinstance(workers, TaskWorkers)
        workers.adopt(index, self.arguments[index], awaitable)
        workers.wake()
