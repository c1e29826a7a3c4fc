"""Makes the calls of a `WorkQueue` on a `concurrent.futures.Executor` that the user has passed in.

An executor does not say whether it has threads or processes. So it is given tasks that work either way. One that is
called makes its calls in this process, and one that is pickled turns into a chunk for another process.
"""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future
from time import monotonic, thread_time
from typing import TYPE_CHECKING, Any

from asyncpipe._engine.calls import discard
from asyncpipe._engine.failures import Failure
from asyncpipe._executors.variables import call_with
from asyncpipe._executors.work_queue import Call, Chunker, WorkQueue
from asyncpipe._util.tasks import call_unless_closed
from asyncpipe.errors import WorkerError

if TYPE_CHECKING:
    from asyncpipe._executors.process.external_chunks import ChunkExporter

# How much work makes the cost of a task small. A task on a cluster goes through a scheduler and over a network.
_LOCAL_CHUNK_SECONDS = 0.02
_CLUSTER_CHUNK_SECONDS = 0.2
_LOOKAHEAD_CHUNKS = 4  # for each worker: one running, one queued, one being read, and one to spare
_MAX_TASK_SECONDS = 0.1  # after this, a task in this process takes no more calls, since others may share the executor
# Calls that time out keep running, and may occupy every worker for good. The executor counts as stuck once no call has
# started or ended for this many seconds plus this many timeouts.
_STUCK_SECONDS = 10.0
_STUCK_TIMEOUTS = 5

_NO_OP_REDUCTION = (type, (0,))  # unpickles as `int`, which is a task that does nothing


class ClusterExecutor(Executor):
    """An executor whose workers have names, and that can run a task on the worker where an earlier one ran.

    Its methods must be thread-safe. They have private names because its subclasses are public; the rest of the package
    reaches them through `submit_to` and `worker_name_getter`.
    """

    @staticmethod
    def _current_worker() -> str | None:
        """Called in a task, returns the name of the worker that runs it."""
        raise NotImplementedError

    def _submit_to(self, worker: str | None, task: Callable[[], Any]) -> Future[Any]:
        """Run `task` on `worker` if that is still there, and else anywhere."""
        raise NotImplementedError


def submit_to(executor: Executor, worker: str | None, task: Callable[[], Any]) -> Future[Any]:
    """Submit `task`, to the named worker if `executor` is a `ClusterExecutor` that still has it, and else to any."""
    return executor._submit_to(worker, task) if isinstance(executor, ClusterExecutor) else executor.submit(task)


def worker_name_getter(executor: ClusterExecutor) -> Callable[[], str | None]:
    """A function that can be pickled and that, called in a task of `executor`, returns the name of its worker."""
    return executor._current_worker


def is_cluster(executor: Executor) -> bool:
    """Whether tasks may run on other machines. That includes the executor that a Dask client itself provides."""
    return isinstance(executor, ClusterExecutor) or type(executor).__module__.startswith("distributed.")


def chunk_seconds(executor: Executor) -> float:
    """How many seconds of work to put in one task."""
    return _CLUSTER_CHUNK_SECONDS if is_cluster(executor) else _LOCAL_CHUNK_SECONDS


class _Task:
    """What the executor is given for one chunk. It is a record that the `ExternalWorkers` owns and updates.

    The executor calls it or pickles it, on any thread, and it passes either on to its owner.
    """

    def __init__(self, owner: "ExternalWorkers", calls: list[Call]) -> None:
        self._owner = owner
        self.calls = calls  # those that have no result yet
        self.call_started: float | None = None  # when it began the call that it is making in this process
        # Pickling the task sets one of these.
        self.reduction: tuple[Any, ...] | None = None
        self.element_error: Exception | None = None
        self.function_error: WorkerError | None = None

    def __call__(self) -> None:
        self._owner.run_task(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._owner.reduce_task(self)


class ExternalWorkers:
    """`Workers` that submit a queue's calls, in chunks, to the user's executor. They never shut that executor down.

    The methods run on the queue's loop, except that the executor calls `run_task` and `reduce_task` on threads of its
    own. `_lock` is never held during a call. If the executor fails, the tasks under way are allowed to finish, so that
    their results come before the error.
    """

    def __init__(
        self, queue: WorkQueue, executor: Executor, worker_for: Callable[[Any], str | None] | None = None
    ) -> None:
        """`worker_for` names, given an argument, the worker of a `ClusterExecutor` that should get it."""
        self.kind = type(executor).__name__
        self._chunk_seconds = chunk_seconds(executor)
        self.lookahead = _LOOKAHEAD_CHUNKS * self._chunk_seconds
        self._queue = queue
        self._executor = executor
        self._worker_for = worker_for
        self._chunker = Chunker(queue)
        self._executor_size = _worker_count(executor)
        self._timeout_timer: asyncio.TimerHandle | None = None
        self._pending_error: WorkerError | None = None  # becomes the queue's `fatal_error` once no task is under way

        # The lock guards the queue's totals, the tasks' `calls` and `call_started`, and the creation of the exporter.
        self._lock = threading.Lock()
        self._exporter: ChunkExporter | None = None  # created when the executor first pickles a task
        self._tasks: dict[_Task, Future[Any]] = {}  # those under way
        self._last_progress = 0.0  # when a call or a task last began or ended
        self._closed = False

    def wake(self) -> None:
        queue = self._queue
        size = _worker_count(self._executor)
        if size != self._executor_size:  # a cluster has grown or shrunk
            self._executor_size = size
            if size and queue.limit.tunable:
                queue.limit.resize(size)
        self._submit_chunks(size)
        is_under_way = self._tasks or (self._exporter is not None and self._exporter.is_decoding)
        if self._pending_error is not None and not is_under_way and not self._closed:
            self._closed = True
            queue.fatal_error = self._pending_error
            self._pending_error = None
            queue.notify()

    def retire(self) -> None:
        self._chunker.retire()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            tasks = self._tasks
            self._tasks = {}
        self._chunker.close()
        if self._exporter is not None:
            self._exporter.close()
        if self._timeout_timer is not None:
            self._timeout_timer.cancel()
        for task, future in tasks.items():
            # Only a call that is running in this process is waited for.
            if not future.cancel() and task.call_started is not None:
                self._queue.owner.wait_at_close(future)

    # Submitting tasks and collecting them, on the loop

    def _submit_chunks(self, executor_size: int | None) -> None:
        chunker = self._chunker
        tasks = self._tasks
        limit = self._queue.limit.value
        concurrency = min(limit, executor_size or limit)
        length = chunker.chunk_length(self._chunk_seconds)
        # A second task can be queued for each worker only if the executor's own size keeps the calls within the limit.
        max_tasks = 2 * concurrency if chunker.has_timing and concurrency == executor_size else concurrency

        while chunker and len(tasks) < max_tasks and not self._closed and self._pending_error is None:
            if tasks and chunker.isolated:
                break  # an isolated call runs with no other task, which its worker's death could take down too
            if len(tasks) >= concurrency and len(chunker) < length:
                break  # only a whole chunk is worth queueing ahead
            free_workers = max(1, concurrency - len(tasks))
            even_share = math.ceil(len(chunker) / free_workers)
            if calls := chunker.take(min(length, even_share)):
                self._submit(_Task(self, calls))

    def _submit(self, task: _Task) -> None:
        queue = self._queue
        if not self._tasks:
            self._last_progress = monotonic()
        try:
            if isinstance(self._executor, ClusterExecutor) and self._worker_for is not None:
                _, argument = task.calls[0]
                future = submit_to(self._executor, self._worker_for(argument), task)
            else:
                future = self._executor.submit(task)
        except Exception as error:
            self._pending_error = WorkerError(f"{queue.name}: the {self.kind} takes no more work: {error!r}")
            self._pending_error.__cause__ = error
            return

        def on_done(_: object) -> None:
            call_unless_closed(queue.loop, self._on_task_done, task)

        self._tasks[task] = future
        future.add_done_callback(on_done)
        if queue.timeout is not None and self._timeout_timer is None:
            self._timeout_timer = queue.loop.call_later(queue.timeout, self._check_timeouts)

    def _on_task_done(self, task: _Task) -> None:
        """Handle the end of a task. One that ran in this process has posted its results already."""
        future = self._tasks.pop(task, None)
        if future is None:  # it has timed out, or the workers are closed
            return
        self._last_progress = monotonic()
        try:
            if task.function_error is not None:
                raise task.function_error
            if task.element_error is not None:
                self._get_exporter().reject(task.calls, task.element_error)
            elif future.cancelled():
                self._on_task_lost(task.calls, None)
            elif future.exception() is not None:
                self._on_task_lost(task.calls, future.exception())
            elif task.reduction is not None:
                self._get_exporter().receive(task.calls, future.result(), self.wake)
        except WorkerError as error:
            self._pending_error = error
        self.wake()

    def _on_task_lost(self, calls: list[Call], cause: BaseException | None) -> None:
        """Handle a task that the executor cancelled or could not finish, as when its worker died.

        If the executor still works, the calls are isolated and sent again, to find the one at fault. Otherwise, or if
        they were isolated already, they fail.
        """
        were_isolated = all(index in self._chunker.isolated for index, _ in calls)
        if not were_isolated and not isinstance(cause, BrokenExecutor):
            self._chunker.put_back(calls, isolate=True)
            return
        for index, _ in calls:
            error = WorkerError(f"{self._queue.name}: the {self.kind} lost this element: {cause or 'it was cancelled'}")
            error.__cause__ = cause
            self._chunker.post(index, Failure(error))

    def _check_timeouts(self) -> None:
        """Abandon each task whose call in this process has timed out, or every task if the executor is stuck.

        It runs on a timer while tasks are under way. A call in another process is timed there.
        """
        queue = self._queue
        assert queue.timeout is not None
        now = monotonic()
        delay = queue.timeout
        with self._lock:
            stuck = now - self._last_progress > _STUCK_SECONDS + _STUCK_TIMEOUTS * queue.timeout
            for task in list(self._tasks):
                elapsed = 0.0 if task.call_started is None else now - task.call_started
                if elapsed < queue.timeout and not stuck:
                    delay = min(delay, queue.timeout - elapsed)
                    continue
                self._tasks.pop(task).cancel()
                calls = task.calls
                task.calls = []  # this tells `run_task` to drop the result
                for index, _ in calls:
                    self._chunker.post(index, Failure(queue.timeout_error()))
        if stuck:
            self._pending_error = WorkerError(f"{queue.name}: every worker of the {self.kind} seems to be stuck")
        self._timeout_timer = queue.loop.call_later(delay, self._check_timeouts) if self._tasks else None
        self.wake()

    # A task that runs in this process, on one of the executor's threads

    def run_task(self, task: _Task) -> None:
        """Make the task's calls, and then more from the queue. Each result is posted as soon as it is ready."""
        queue = self._queue
        deadline = monotonic() + _MAX_TASK_SECONDS
        while True:
            with self._lock:
                if self._closed or not (task.calls or self._refill(task, deadline)):
                    return
                index, argument = task.calls[0]
                started = monotonic()
                task.call_started = started
                self._last_progress = started
            cpu_started = thread_time()
            try:
                result = call_with(queue.variables, queue.fn, argument)
            except BaseException as error:
                result = Failure(error, argument)
            with self._lock:
                finished = monotonic()
                task.call_started = None
                self._last_progress = finished
                if self._closed or not task.calls:  # a timeout empties `calls`
                    discard(result)
                    return
                del task.calls[0]
                queue.call_count += 1
                queue.call_time += finished - started
                queue.cpu_time += thread_time() - cpu_started
                queue.done.append((index, result))
            del result  # or it would be kept alive throughout the next call
            queue.notify_threadsafe()

    def _refill(self, task: _Task, deadline: float) -> bool:
        """Move the queue's next call into the task if it may go on, and return whether it has one."""
        within_limit = task in self._tasks and len(self._tasks) <= self._queue.limit.value
        if within_limit and self._last_progress < deadline and not self._chunker.retired:
            with contextlib.suppress(IndexError):
                task.calls.append(self._queue.todo.popleft())
        return bool(task.calls)

    # A task that the executor sends to another process

    def reduce_task(self, task: _Task) -> tuple[Any, ...]:
        """What the task pickles as. An executor may pickle it more than once, on any thread.

        Executors differ in what an error in pickling does to them. So the error is kept for `_on_task_done`, and the
        executor gets a task that does nothing.
        """
        if task.reduction is None and task.element_error is None:
            exporter = self._get_exporter()
            try:
                exporter.prepare_function()
            except WorkerError as error:
                task.function_error = error
                return _NO_OP_REDUCTION
            try:
                task.reduction = exporter.reduce(task.calls)
            except Exception as error:
                task.element_error = error
        return task.reduction or _NO_OP_REDUCTION

    def _get_exporter(self) -> "ChunkExporter":
        # Imported on first use, so that `import asyncpipe` and executors with threads do not load cloudpickle.
        from asyncpipe._executors.process.external_chunks import ChunkExporter

        with self._lock:
            if self._exporter is None:
                # A task returns early if its calls take twice as long as was expected.
                self._exporter = ChunkExporter(self._queue, self._chunker, max_seconds=2 * self._chunk_seconds)
            return self._exporter


def _worker_count(executor: Executor) -> int | None:
    """How many tasks it can run at once, if known. `Executor` has no public way to ask, but most keep this field."""
    return getattr(executor, "_max_workers", None)
