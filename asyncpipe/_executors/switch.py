"""Where a map's calls run: what the user asked for, the workers that make the calls now, and what the calls cost.

All that a map reads from or writes to its `StageGroup` is here. The port cannot measure a map that works ahead,
because its calls run and its results arrive while nobody is pulling it.
"""

import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe._engine.buffers import declare_buffer
from asyncpipe._engine.context import Context
from asyncpipe._engine.limits import AUTOTUNE, Autotune, Limit, Placement, Reservation
from asyncpipe._engine.metrics import Probe
from asyncpipe._engine.session import Options
from asyncpipe._engine.stage_group import PARALLELISM
from asyncpipe._executors.gate import Rules, checked_limits
from asyncpipe._executors.pace import Attempt, Pace
from asyncpipe._executors.process.lazy_pool import LazyProcessPool
from asyncpipe._executors.retry import Retry
from asyncpipe._executors.tasks import TaskWorkers
from asyncpipe._executors.threads import ThreadWorkers
from asyncpipe._executors.work_queue import MIN_CALL_SECONDS, Workers, WorkersFactory, WorkQueue
from asyncpipe._util import threads
from asyncpipe._util.machine import default_cpu_budget, usable_cores
from asyncpipe._util.tasks import is_async

AnyExecutor = str | Executor | WorkersFactory

_NO_RETRY = Retry(0)

# The bounds on a tuned parallelism.
_FIRST_TASKS = 16  # Few, since a server may be on the other end.
_UNTUNED_TASKS = 64  # With the tuner off, the first value has to serve for the whole pass.
_MAX_TASKS = 16_384
_MAX_FIRST_THREADS = 32
_UNTUNED_EXTRA_THREADS = 4  # Beyond the cores, as in `ThreadPoolExecutor`.
_MAX_THREADS = 1024
_OVERSUBSCRIPTION = 4  # The most calls for each core, or for each worker of a user's executor.
_LEAST_MAX_PROCESSES = 16  # Calls that wait can use so many even on a small machine.
_MAX_EXTERNAL_CALLS = 4096  # On a user's executor whose size is unknown.

_FIRST_RESULT_SECONDS = 0.005  # How long the loop stays awake for the first result from a thread.
_AVERAGED_CALLS = 16  # So many new calls weigh as much in the mean time of a call as all the earlier ones.


@dataclass(frozen=True)
class Settings:
    """How a map's calls are made, as `Dataset.map` documents it. It is immutable. Only `fallback` changes elements."""

    parallelism: int | Autotune | None = None  # With None, calls are made one at a time and only on demand.
    executor: AnyExecutor | None = None
    buffer_size: int | Autotune | None = None
    retry: Retry | None = None
    timeout: float | None = None
    keyed: bool = False  # Whether the arguments are the (element, key) pairs of `random_map`.
    group_size: int = 1  # The most elements in one call, which is the `batch_size` of `map_batches`.
    rules: Rules | None = None
    fallback: Callable[[Any, Any], Any] | None = None

    @property
    def needs_scheduler(self) -> bool:
        """Whether more is asked than plain calls on the loop, one after another."""
        is_plain = self.parallelism is None and self.retry is None and self.timeout is None
        has_more = self.rules is not None or self.fallback is not None
        return not is_plain or has_more or isinstance(self.executor, WorkersFactory)

    @property
    def is_only_parallel(self) -> bool:
        """Whether a fixed number of calls at once is all that is asked."""
        others = self.executor, self.buffer_size, self.retry, self.timeout, self.rules, self.fallback
        return isinstance(self.parallelism, int) and all(setting is None for setting in others)

    def functions(self) -> dict[str, Any]:
        """What it adds to `Node.functions`."""
        return {} if self.fallback is None else {"fallback": self.fallback}

    def element_of(self, argument: Any) -> Any:
        """The user's element in a call's argument. That is what `on_error` must get."""
        return argument[0] if self.keyed else argument


def checked_settings(
    fn: Callable[..., Any], num_parallel_calls: Any, executor: Any, buffer_size: Any, retries: Any, timeout: Any
) -> Settings:
    """The settings for the arguments of `Dataset.map`. Raises if one is invalid, or does not suit `fn`."""
    parallelism = checks.tunable("num_parallel_calls", num_parallel_calls, 1)
    buffer_size = checks.tunable("buffer_size", buffer_size, 0)
    if timeout is not None:
        timeout = checks.seconds("timeout", timeout)
    if not isinstance(retries, Retry):
        count = checks.integer("retries", retries, 0, "a count or a Retry")
        retries = Retry(count) if count else _NO_RETRY
    executor = checks.executor(executor)
    if is_async(fn):
        if executor not in (None, "inline", "auto"):
            raise TypeError(f"executor={executor!r} cannot run a coroutine function; leave executor out")
    elif executor == "inline" and timeout is not None:
        raise ValueError('timeout cannot interrupt a plain function with executor="inline"; use "thread" or "process"')
    if parallelism is None and executor is not None and (executor != "inline" or is_async(fn)):
        parallelism = AUTOTUNE
    retry = retries if retries.retries or retries.delay is not None else None
    return Settings(parallelism, executor, buffer_size, retry, timeout)


def with_service_settings(settings: Settings, limits: Any, fallback: Any, key: Any, per_key: Any) -> Settings:
    """`settings` with the other arguments of `Dataset.map`, which it checks likewise."""
    rules = Rules(checked_limits(limits), key, checks.integer("per_key", per_key, 1))
    if key is None and per_key != 1:
        raise ValueError("per_key needs key=, the function that gives each element's key")
    if key is not None:
        checks.plain_function("key", key, "element")
    if fallback is not None:
        settings = replace(
            settings, fallback=checks.arity("fallback", checks.function("fallback", fallback), "error", "element")
        )
    if key is None and not rules.limits:
        return settings
    # "auto" may make a call again in another place, which no limit would count.
    return replace(settings, rules=rules, executor=None if settings.executor == "auto" else settings.executor)


def first_executor(context: Context, fn: Callable[[Any], Any], settings: Settings) -> AnyExecutor:
    """Where a new stage starts: "coroutine", "inline", "thread", "process" or the user's executor."""
    # An earlier stage of the group may have found that the plain function returns awaitables.
    proved_async = context.group.metrics.executor == "coroutine" and settings.executor != "process"
    if is_async(fn) or proved_async:
        return "coroutine"
    if settings.executor is None or settings.executor == "auto":
        return "inline" if settings.parallelism is None and settings.timeout is None else "thread"
    return settings.executor


def group_placement(context: Context, settings: Settings) -> Placement:
    """The placement that all the stages of the group follow. It starts on threads, or where the last pass ended."""
    tuned = context.group.settings
    placement = tuned.placement
    if placement is None:
        # Nothing can interrupt a plain function on the loop, so a timeout rules that out.
        placement = Placement("thread", barred=set() if settings.timeout is None else {"inline"})
        tuned.placement = placement
        tuned.warm_start(tuned.earlier)
    return placement


def _parallelism_range(executor: AnyExecutor, options: Options) -> tuple[int, int]:
    """The value at which a tuned parallelism starts on `executor`, and its maximum."""
    cores = math.ceil(usable_cores())
    allowed_cores = max(1, min(cores, int(options.cpu_budget or default_cpu_budget())))
    match executor:
        case "inline":
            return 1, 1
        case "coroutine":
            return _FIRST_TASKS if options.autotune else _UNTUNED_TASKS, _MAX_TASKS
        case "thread" if options.cpu_budget or default_cpu_budget() < usable_cores():
            return allowed_cores, _MAX_THREADS
        case "thread":
            first = max(cores, 2) if options.autotune else cores + _UNTUNED_EXTRA_THREADS
            return min(first, _MAX_FIRST_THREADS), _MAX_THREADS
        case "process":
            return allowed_cores, max(_OVERSUBSCRIPTION * cores, _LEAST_MAX_PROCESSES)
    # `Executor` has no public size, but the standard pools and those modelled on them have this attribute.
    workers: int | None = getattr(executor, "_max_workers", None)
    if workers:
        return workers, _OVERSUBSCRIPTION * workers
    return cores, _MAX_EXTERNAL_CALLS


class ExecutorSwitch:
    """Keeps one executor's workers on a stage's queue, and can change to another executor in the middle of a pass.

    That happens when a plain function turns out to return awaitables, and when the tuner moves a map with
    `executor="auto"`. A change loses no call: the old workers finish those that they have taken, and the new ones take
    the rest. It is used on the loop, and its public fields are for reading.
    """

    def __init__(self, context: Context, settings: Settings, executor: AnyExecutor) -> None:
        """No worker exists until `start`, since there may be no loop yet."""
        self.executor = executor
        self.has_used_processes = False  # Whether a result may still come from a worker process.
        self._context = context
        self._metrics = context.group.metrics
        self._queue: WorkQueue | None = None
        self._workers: list[Workers] = []  # The last takes new calls, and the others have retired.
        # Unless the user or an earlier stage has settled it, only the first result shows if the function is async.
        self._may_prove_async = settings.executor is None and self._metrics.executor is None
        self._metrics.executor = executor if isinstance(executor, str) else type(executor).__name__
        self._metrics.call_size = settings.group_size
        self.parallelism = self._declare_parallelism(settings)

    @property
    def workers(self) -> Workers | None:
        """Those that take new calls, if any have been started."""
        return self._workers[-1] if self._workers else None

    def start(self, queue: WorkQueue) -> None:
        """Put workers on `queue`."""
        self._queue = queue
        workers = self._add_workers(queue)
        if self._may_prove_async and isinstance(workers, ThreadWorkers):
            self._context.spawn(_stay_awake_for_first_result(workers))

    def wake(self) -> None:
        """Start more calls if possible."""
        if self._workers:
            self._workers[-1].wake()

    def switch_to(self, executor: str) -> None:
        """Make further calls on `executor`."""
        self._retire_workers()  # First, or the old workers would grow to the new limit.
        limit = self.parallelism
        # A tuned limit is the whole group's, so only the first stage to switch starts the search for it again.
        if limit.tunable and self._metrics.executor != executor:
            first, maximum = _parallelism_range(executor, self._context.session.options)
            if executor == "coroutine":
                first = max(first, limit.value)
            limit.restart(first, maximum)
        self.executor = executor
        self._metrics.executor = executor
        if self._queue is not None:
            self._add_workers(self._queue)

    def await_on_loop(self, position: int, argument: Any, awaitable: Awaitable[Any]) -> None:
        """A call has returned an awaitable. Have a task await it, and make all further calls in tasks."""
        if self.executor != "coroutine":
            self._context.group.settings.placement = None  # The tuner has nothing to choose any more.
            self.switch_to("coroutine")
        workers = self.workers
        assert isinstance(workers, TaskWorkers)
        workers.adopt(position, argument, awaitable)
        workers.wake()

    def close_workers(self) -> None:
        """Stop all workers, and drop the calls that they have taken."""
        for workers in self._workers:
            workers.close()
        self._workers = []
        self.has_used_processes = False

    def _declare_parallelism(self, settings: Settings) -> Limit:
        context = self._context
        if settings.parallelism is None:
            return Limit(1)
        if settings.parallelism is not AUTOTUNE:
            return context.limit(PARALLELISM, settings.parallelism, 1)
        first, maximum = _parallelism_range(self.executor, context.session.options)
        if (
            self.executor == "thread"
            and settings.executor is None
            and context.group.settings.earlier_value(PARALLELISM)
        ):
            # The function may have proved async in the earlier pass, whose value must then not be cut down.
            maximum = _MAX_TASKS
        return context.limit(PARALLELISM, settings.parallelism, first, maximum)

    def _retire_workers(self) -> None:
        for workers in self._workers:
            workers.retire()

    def _add_workers(self, queue: WorkQueue) -> Workers:
        workers = self._new_workers(queue)
        self._workers.append(workers)
        self._metrics.executor = workers.kind
        workers.wake()
        return workers

    def _new_workers(self, queue: WorkQueue) -> Workers:
        if isinstance(self.executor, WorkersFactory):
            return self.executor.start(queue, self._context.session.options.cpu_budget)
        # The machinery for other processes is imported on first use, because it is slow to load.
        if not isinstance(self.executor, str):
            from asyncpipe._executors.external import ExternalWorkers

            return ExternalWorkers(queue, self.executor)
        if self.executor == "process":
            self.has_used_processes = True
            return LazyProcessPool(queue, self._context.session.options.cpu_budget)
        if self.executor == "thread":
            return ThreadWorkers(queue)
        return TaskWorkers(queue, self._context, self.executor)


async def _stay_awake_for_first_result(workers: ThreadWorkers) -> None:
    """A loop with a virtual clock would otherwise leap ahead while a thread merely creates the first coroutine."""
    await threads.soon(workers.first_result, _FIRST_RESULT_SECONDS)


class CallMeter:
    """Measures a stage's calls for the statistics and the tuner. It is used on the loop, and others only read it."""

    def __init__(self, context: Context, executors: ExecutorSwitch) -> None:
        self.seconds_each = 0.0  # A moving average of the time of a call, or 0 until one has finished.
        self._metrics = context.group.metrics
        self._executors = executors
        self._is_tuned = executors.parallelism.tunable and context.session.options.autotune is not None
        self._probe: Probe | None = None
        self._began = 0.0
        # The queue's totals, as far as they have been counted.
        self._call_count = 0
        self._call_time = 0.0
        self._cpu_time = 0.0

    def report_to(self, probe: Probe) -> None:
        """The stage has begun to work ahead, so the tuner needs to hear of its calls."""
        self._probe = probe
        self._began = probe.since

    def note_failure(self) -> None:
        if self._probe is not None:
            self._probe.call_failed()

    def note_retry(self) -> None:
        self._metrics.retries += 1

    def note_refusal(self, pace: Pace, now: float, attempt: Attempt | None, started: int) -> bool:
        """`Pace.refuse`, if the tuner sets the parallelism. `started` is how many calls the stage has begun."""
        if self._probe is None or not self._is_tuned:
            return False
        started = max(started, self._metrics.utilization().started)
        at_once = self._executors.parallelism.value
        return pace.refuse(now, attempt, began=self._began, started=started, at_once=at_once, latency=self.seconds_each)

    def note_calls(self, finished: int, runnable: int) -> None:
        """`finished` calls have just ended, and `runnable` ones are now under way or waiting for a worker."""
        probe = self._probe
        if probe is not None:
            limit = self._executors.parallelism.value
            # Lowering the limit revokes nothing, so more calls than it allows may still be running.
            running = min(runnable, max(limit, probe.running - finished))
            if isinstance(workers := self._executors.workers, LazyProcessPool):
                running = min(running, workers.worker_count)  # The others are waiting for a shared worker.
            probe.calls(finished, running, saturated=running >= limit)

    def update(self, queue: WorkQueue, finished: int, runnable: int) -> None:
        """Like `note_calls`, and also count the time that the workers have added to the totals of `queue`."""
        # Threads may be adding to the totals, so each is read just once.
        calls = queue.call_count - self._call_count
        seconds = queue.call_time - self._call_time
        cpu_seconds = queue.cpu_time - self._cpu_time
        self._call_count += calls
        self._call_time += seconds
        self._cpu_time += cpu_seconds
        self._metrics.add_busy_time(seconds)
        self._metrics.add_cpu_time(cpu_seconds)

        if self._probe is not None and self._executors.executor == "coroutine":
            # A coroutine sleeps by the loop's clock, which the probe uses and the queue does not.
            utilization = self._metrics.utilization()
            latency_before = utilization.latency
            self.note_calls(finished, runnable)
            self._average(finished, utilization.latency - latency_before)
        else:
            self.note_calls(finished, runnable)
            self._average(calls, seconds)

    def _average(self, calls: int, seconds: float) -> None:
        if calls:
            weight = calls / (calls + _AVERAGED_CALLS) if self.seconds_each else 1.0
            self.seconds_each += weight * (max(seconds / calls, MIN_CALL_SECONDS) - self.seconds_each)


class ResultMeter:
    """Counts and sizes the results that a stage holds, and books them against the memory budget.

    The budget applies only if the user has left the parallelism or the buffer size to us. It is used on the loop.
    """

    def __init__(self, context: Context, settings: Settings) -> None:
        self._metrics = context.group.metrics
        self._sizer = context.group.sizer
        self._usage = self._metrics.usage()
        is_tuned = settings.parallelism is AUTOTUNE or settings.buffer_size in (None, AUTOTUNE)
        budget = context.session.budget if settings.parallelism is not None and is_tuned else None
        self._reservation = Reservation(self._usage, budget)
        declare_buffer(context)

    @property
    def expected_bytes(self) -> int | None:
        """The likely size of the next result, or None before the group's first."""
        return self._usage.expected_size

    def allow(self, wanted: int, pending: int, least_bytes: int) -> int:
        """Claim memory for `wanted` results, of which `pending` are being made, and say how many fit."""
        return self._reservation.allow(wanted, pending, least_bytes)

    def newest_bytes(self, results: dict[int, Any], count: int) -> int:
        """The mean size of the last `count` of `results`. Unless the user has set a budget, one stands for all."""
        newest = list(islice(reversed(results.values()), count if self._sizer.precise else 1))
        return self._sizer.mean_size(newest[::-1])

    def add(self, count: int, element_bytes: int) -> None:
        self._reservation.add(count, element_bytes)
        self._metrics.add_buffered(count)

    def remove(self, count: int) -> None:
        self._reservation.remove(count)
        self._metrics.add_buffered(-count)

    def note_level(self) -> None:
        """Tell the tuner how many results the reader has left."""
        self._metrics.utilization().note_level(self._reservation.held)

    def close(self) -> None:
        self.remove(self._reservation.held)
        self._reservation.close()
