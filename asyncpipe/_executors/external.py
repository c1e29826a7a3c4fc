"""Workers on any `concurrent.futures.Executor`. Whether it has threads or processes shows in what it does to a task."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future
from time import monotonic, thread_time
from typing import TYPE_CHECKING, Any

from asyncpipe._engine.calls import discard
from asyncpipe._engine.failures import Failure
from asyncpipe._executors.chunker import Call, Chunker
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe.errors import WorkerError

if TYPE_CHECKING:
    from asyncpipe._executors.process.export import Export

_TURN = 0.1  # seconds after which a task hands its thread back, since others may share the executor
# With a timeout, how long tasks may wait while nothing at all moves: every worker may be stuck for good.
_STUCK_SECONDS, _STUCK_TIMEOUTS = 10.0, 5


class ClusterExecutor(Executor):
    """An executor that can put a task where an earlier one ran."""

    @staticmethod
    def _current_worker() -> str | None:
        """In a task, the name of its worker."""
        raise NotImplementedError

    def _submit_to(self, worker: str | None, task: Callable[[], Any]) -> Future[Any]:
        """Run `task` on `worker` if that is still there, and else anywhere."""
        raise NotImplementedError


def is_cluster(executor: Executor) -> bool:
    return isinstance(executor, ClusterExecutor) or type(executor).__module__.startswith("distributed.")


def submit_to(executor: Executor, worker: str | None, task: Callable[[], Any]) -> Future[Any]:
    """Submit `task`, to the named worker if `executor` is a `ClusterExecutor` that still has it, and else to any."""
    return executor._submit_to(worker, task) if isinstance(executor, ClusterExecutor) else executor.submit(task)


def worker_name_getter(executor: ClusterExecutor) -> Callable[[], str | None]:
    """A function that can be pickled and that, called in a task of `executor`, returns the name of its worker."""
    return executor._current_worker


def chunk_seconds(executor: Executor) -> float:
    """How much work makes a task's own cost small."""
    return 0.2 if is_cluster(executor) else 0.02


class _Task:
    """Called, it makes calls in this process. Pickled, it turns into a chunk for another."""

    def __init__(self, workers: "ExternalWorkers", calls: list[Call]) -> None:
        self._workers = workers
        self.calls = calls  # those without a result
        self.started: float | None = None  # of the call that it is making in this process
        self.reduction: tuple[Any, ...] | Exception | None = None
        self.fatal: WorkerError | None = None

    def __call__(self) -> None:
        self._workers.variables.copy().run(self._workers.serve, self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reduction is None:
            try:
                self.reduction = self._workers.export().reduce(self.calls)
            except WorkerError as error:
                self.fatal = error
        # Executors differ in what a pickling error does to them, so they get a task that does nothing instead.
        return self.reduction if isinstance(self.reduction, tuple) else (type, (0,))


class ExternalWorkers:
    """Runs a board's calls in chunks on the user's executor, within the limit. It never shuts that executor down."""

    def __init__(
        self, board: WorkQueue, executor: Executor, worker_for: Callable[[Any], str | None] | None = None
    ) -> None:
        """`worker_for` names, given an argument, the worker of a `Cluster` that should get it."""
        self.kind = type(executor).__name__
        self._seconds = chunk_seconds(executor)
        self.lookahead = 4 * self._seconds
        self.variables = contextvars.copy_context()
        self._board, self._executor, self._worker_for = board, executor, worker_for
        self._backlog = Chunker(board, self._seconds)
        self._export: Export | None = None
        self._lock = threading.Lock()  # over the board's totals, and the calls that tasks make in this process
        self._tasks: dict[_Task, Future[Any]] = {}
        self._capacity = getattr(executor, "_max_workers", None)
        self._moved = 0.0  # when a call last began or ended
        self._timer: asyncio.TimerHandle | None = None
        self._error: WorkerError | None = None  # ends the pass, once the tasks under way have ended
        self._closed = False

    def wake(self) -> None:
        board, backlog, tasks = self._board, self._backlog, self._tasks
        capacity = getattr(self._executor, "_max_workers", None)
        if capacity != self._capacity:
            self._capacity = capacity
            if capacity and board.limit.tunable:
                board.limit.resize(capacity)
        running, length = min(board.limit.value, capacity or board.limit.value), backlog.chunk_length()
        # More can be queued only if the executor's own size keeps them within the limit.
        most = 2 * running if backlog.measured and running == capacity else running
        while backlog and len(tasks) < most and not self._closed and self._error is None:
            if (tasks and backlog.suspects) or (len(tasks) >= running and len(backlog) < length):
                break
            if calls := backlog.take(min(length, -(-len(backlog) // max(1, running - len(tasks))))):
                self._submit(_Task(self, calls))
        if self._error is not None and not tasks and not self._closed:
            board.fatal_error, self._error, self._closed = self._error, None, True
            board.notify()

    def retire(self) -> None:
        self._backlog.retired = True

    def close(self) -> None:
        with self._lock:
            self._closed = True
            tasks, self._tasks = self._tasks, {}
        self._backlog.clear()
        if self._timer is not None:
            self._timer.cancel()
        for task, future in tasks.items():
            if not future.cancel() and task.started is not None:
                self._board.owner.linger(future)

    def export(self) -> "Export":
        from asyncpipe._executors.process.export import Export

        with self._lock:
            self._export = self._export or Export(self._board, self._backlog, 2 * self._seconds)
            return self._export

    def serve(self, task: _Task) -> None:
        """On the executor's thread. Goes on with the board's next calls, and posts each result as it comes."""
        board, until = self._board, monotonic() + _TURN
        while True:
            with self._lock:
                if self._closed or not (task.calls or self._next_call(task, until)):
                    return
                index, argument = task.calls[0]
                self._moved = task.started = started = monotonic()
            cpu_started = thread_time()
            try:
                result = board.fn(argument)
            except BaseException as error:
                result = Failure(error, argument)
            with self._lock:
                self._moved, task.started = monotonic(), None
                if self._closed or not task.calls:  # it has timed out
                    return discard(result)
                del task.calls[0]
                board.call_count += 1
                board.call_time += self._moved - started
                board.cpu_time += thread_time() - cpu_started
                board.done.append((index, result))
            del result
            board.notify_threadsafe()

    def _next_call(self, task: _Task, until: float) -> bool:
        within_limit = task in self._tasks and len(self._tasks) <= self._board.limit.value
        if within_limit and self._moved < until and not self._backlog.retired:
            with contextlib.suppress(IndexError):
                task.calls.append(self._board.todo.popleft())
        return bool(task.calls)

    def _submit(self, task: _Task) -> None:
        board, executor = self._board, self._executor
        if not self._tasks:
            self._moved = monotonic()
        try:
            if isinstance(executor, ClusterExecutor) and self._worker_for is not None:
                future = executor._submit_to(self._worker_for(task.calls[0][1]), task)
            else:
                future = executor.submit(task)
        except Exception as error:
            self._error = WorkerError(f"{board.name}: the {self.kind} takes no more work: {error!r}")
            self._error.__cause__ = error
            return

        def done(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                board.loop.call_soon_threadsafe(self._land, task)

        self._tasks[task] = future
        future.add_done_callback(done)
        if board.timeout is not None and self._timer is None:
            self._timer = board.loop.call_later(board.timeout, self._expire)

    def _land(self, task: _Task) -> None:
        if (future := self._tasks.pop(task, None)) is None:
            return
        self._moved = monotonic()
        try:
            if task.fatal is not None:
                raise task.fatal
            if isinstance(task.reduction, Exception):
                self.export().refuse(task.calls, task.reduction)
            elif future.cancelled() or future.exception() is not None:
                self._lost(task.calls, None if future.cancelled() else future.exception())
            elif task.reduction is not None:
                self.export().receive(task.calls, future.result())
        except WorkerError as error:
            self._error = error
        self.wake()

    def _lost(self, calls: list[Call], cause: BaseException | None) -> None:
        """An executor that outlives its workers gets each call again, alone, to show which one is at fault."""
        if not isinstance(cause, BrokenExecutor) and not self._backlog.suspects.issuperset(dict(calls)):
            return self._backlog.put_back(calls, suspect=True)
        for index, _ in calls:
            error = WorkerError(f"{self._board.name}: the {self.kind} lost this element: {cause or 'it was cancelled'}")
            error.__cause__ = cause
            self._backlog.post(index, Failure(error))

    def _expire(self) -> None:
        """Times the calls made in this process. Those in another are timed there."""
        board, now = self._board, monotonic()
        assert board.timeout is not None
        pause = board.timeout
        with self._lock:
            stuck = now - self._moved > _STUCK_SECONDS + _STUCK_TIMEOUTS * board.timeout
            for task in list(self._tasks):
                left = board.timeout - (0.0 if task.started is None else now - task.started)
                if left > 0 and not stuck:
                    pause = min(pause, left)
                    continue
                self._tasks.pop(task).cancel()
                calls, task.calls = task.calls, []
                for index, _ in calls:
                    self._backlog.post(index, Failure(board.timeout_error()))
        if stuck:
            self._error = WorkerError(f"{board.name}: every worker of the {self.kind} seems to be stuck")
        self._timer = board.loop.call_later(pause, self._expire) if self._tasks else None
        self.wake()
