"""Shares one bounded set of workers among all the pools of this program. The package's docstring gives the rules."""

import contextlib
import math
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from asyncpipe._engine.limits import Limit
from asyncpipe._executors.process.function_payload import FunctionPayload, ParentEnvironment
from asyncpipe._executors.process.registry import registry
from asyncpipe._executors.process.worker_process import WorkerProcess
from asyncpipe._util.machine import default_cpu_budget

# The ceiling on the set's size is as high as a tuned map may go by itself, since calls that wait need no core.
_WORKERS_FOR_EACH_CORE = 4
_LEAST_CEILING = 16
_EXCLUSIVE_FOR_EACH_CORE = 2  # so that a paused interleave, as during validation, leaves the cores to another

_TURN_SECONDS = 0.1  # that a pool may keep a worker which another needs more; a change costs about a millisecond
_BOOT_SECONDS = 3.0  # after these, a new worker that is still loading its function no longer delays the start of others
_SHORT_PATIENCE_SECONDS = 0.5
_LONG_PATIENCE_SECONDS = 3.0
_CHECK_SECONDS = 0.02  # between looks at turns, loads and patience, none of which announces its end


class Needs(NamedTuple):
    """What a pool asks of the shared set, besides workers up to its limit. Immutable."""

    cpu_budget: float | None = None  # if it is above the default, the set is sized by it while the pool is open
    exclusive: bool = False  # whether calls leave data in their worker, which may then never be taken away
    stage_workers: int = 1  # how many workers its stage must be able to have at once, if the stage has several pools


class Job(NamedTuple):
    """What a worker must be sent before it makes a pool's calls. Immutable."""

    payload: FunctionPayload
    environment: ParentEnvironment
    has_timeout: bool


class Claim:
    """What one pool wants of the shared workers, and which of them it has.

    The pool's loop and the dispatcher's thread share it without a lock, since a finalizer may close a pool on any
    thread at any moment. Each change is one atomic operation, and collections are copied before they are gone through.
    """

    def __init__(self, limit: Limit, needs: Needs, notify: Callable[[], None]) -> None:
        """`notify` is called on any thread, after a change of `wanted_elsewhere` or `error`, or an arrival."""
        self.limit = limit
        self.needs = needs
        self.notify = notify

        self.job: Job | None = None
        self.error: BaseException | None = None
        self.wanted = 0
        self.workers: set[WorkerProcess] = set()
        self.arrivals: deque[WorkerProcess] = deque()  # those of `workers` that the pool has not taken yet
        self.wanted_elsewhere: frozenset[WorkerProcess] = frozenset()
        # A map with a fixed limit of 1 always goes back to the same worker, where its function may have built up state.
        self.home: WorkerProcess | None = None
        self.waiting_since = 0.0  # when it last joined the end of the line
        self.advanced_at = 0.0  # when it last moved up in the line

    @property
    def is_fixed(self) -> bool:
        return not self.limit.tunable

    @property
    def stage_limit(self) -> int:
        return max(self.limit.value, self.needs.stage_workers)

    @property
    def missing(self) -> int:
        """How many more workers it should get now. It is negative if it has some to spare."""
        return self.wanted - len(self.workers) if self.job is not None and self.error is None else 0

    def accepts(self, worker: WorkerProcess) -> bool:
        return self.home in (None, worker)

    def join_line(self) -> None:
        self.waiting_since = self.advanced_at = monotonic()

    def take_arrival(self) -> WorkerProcess | None:
        if self.arrivals:
            with contextlib.suppress(IndexError):  # another thread was quicker
                return self.arrivals.popleft()
        return None


class _Bounds:
    """How large the set may be, given the claims of one moment. It is used on the dispatcher's thread."""

    def __init__(self, claims: list[Claim]) -> None:
        self._fixed = [claim for claim in claims if claim.is_fixed]
        self._cores = _cores(claims)
        self._for_tuned = max([self._cores, *(claim.wanted for claim in claims if not claim.is_fixed)])
        largest_fixed = max((claim.stage_limit for claim in self._fixed), default=0)
        self.ceiling = max(
            _LEAST_CEILING, _WORKERS_FOR_EACH_CORE * self._cores, self._for_tuned, largest_fixed + self._cores
        )

    @property
    def room(self) -> int:
        """How many more workers fit under the ceiling."""
        return self.ceiling - len(registry.all_workers)

    def allow_start_for(self, claim: Claim) -> bool:
        # While the first few boot, small pipelines finish, and their workers serve the next.
        if self.room <= 0 or claim.home is not None or _booting_count() >= max(self._cores, claim.stage_limit):
            return False
        if claim.is_fixed:
            return True
        return len(registry.all_workers) - sum(len(fixed.workers) for fixed in self._fixed) < self._for_tuned

    def patience(self, claim: Claim) -> float:
        """The seconds that `claim` must go without any progress before it gets workers beyond these bounds."""
        is_cheap = self.room > 0 and not claim.workers and claim.home is None
        # If no call is under way, there is no end of a call to wait for.
        if not _booting_count() and (is_cheap or not any(worker.is_busy for worker in registry.all_workers.copy())):
            return _SHORT_PATIENCE_SECONDS
        # Doubling it for each worker above the ceiling keeps calls that are merely long from adding many.
        exclusive = sum(len(fixed.workers) for fixed in self._fixed if fixed.needs.exclusive)
        return _LONG_PATIENCE_SECONDS * 2.0 ** min(max(0, -self.room - exclusive), 16)


class Dispatcher:
    """Decides which claim gets which worker, and when one more is started. `dispatcher` is the only instance.

    Any thread may call its methods, and none blocks. All decisions are made on a thread of its own, which runs only
    while a claim is missing workers. So no decision waits for the loop of a pool, which may be paused or blocked.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all claims, as a forked process must."""
        self._claims: set[Claim] = set()
        self._lock = threading.RLock()  # guards `_is_running`
        self._is_running = False
        self._events: queue.SimpleQueue[None] = queue.SimpleQueue()

    def add(self, claim: Claim) -> None:
        self._claims.add(claim)

    def remove(self, claim: Claim) -> None:
        """Give the claim no more workers, and release those that its pool has not taken."""
        self._claims.discard(claim)
        claim.notify = lambda: None  # the callback refers to the pool, which refers to the claim
        while worker := claim.take_arrival():
            registry.release(worker)
        self.look_again()

    def want(self, claim: Claim, count: int) -> None:
        """Set how many workers the claim should have in all."""
        if count == claim.wanted:
            return
        if claim.missing <= 0:
            claim.join_line()
        claim.wanted = count
        if claim.missing > 0:
            self._wake()
        elif claim.missing < 0:
            self.look_again()

    def begin(self, claim: Claim, job: Job) -> None:
        """The claim's function is ready, so from now on it gets workers."""
        claim.join_line()
        claim.job = job
        self._wake()

    def forget(self, claim: Claim, worker: WorkerProcess) -> None:
        """The worker is no longer the claim's."""
        claim.join_line()
        claim.workers.discard(worker)
        claim.wanted_elsewhere -= {worker}
        if claim.missing > 0:
            self._wake()

    def has_room_for_exclusive(self, cpu_budget: float | None) -> bool:
        """Whether a stage that could do without one more exclusive worker should ask for it."""
        claims = list(self._claims)
        cores = max(_cores(claims), math.ceil(cpu_budget or 0))
        return sum(claim.needs.exclusive for claim in claims) < _EXCLUSIVE_FOR_EACH_CORE * cores

    def is_getting_workers(self) -> bool:
        """Whether some pool has calls and no worker for them yet, or a worker that is still loading its function."""
        return any(
            (claim.wanted and not claim.workers and claim.error is None)
            or any(worker.is_loading for worker in claim.workers.copy())
            for claim in list(self._claims)
        )

    def look_again(self) -> None:
        """Something has changed that matters only if a claim is waiting."""
        if self._is_running:
            self._events.put(None)

    def _wake(self) -> None:
        """A claim may be missing workers."""
        with self._lock:
            self._events.put(None)
            if not self._is_running:
                self._is_running = True
                try:
                    registry.run_on_thread(self._run)
                except RuntimeError:  # no thread can be started, as when the interpreter is exiting
                    self._is_running = False
                    raise

    # On the dispatcher's thread

    def _run(self) -> None:
        while True:
            while not self._events.empty():
                self._events.get()
            if self._dispatch():
                with contextlib.suppress(queue.Empty):
                    self._events.get(timeout=_CHECK_SECONDS)
                continue
            with self._lock:
                if self._events.empty():
                    self._is_running = False
                    return

    def _dispatch(self) -> bool:
        """Serve the claims that are missing workers as far as possible, and return whether any still waits."""
        claims = list(self._claims)
        bounds = _Bounds(claims)
        missing_some = [claim for claim in claims if claim.missing > 0]
        line = deque(sorted(missing_some, key=lambda claim: (len(claim.workers), claim.waiting_since)))
        waiting: list[Claim] = []
        while line:
            claim = line.popleft()
            if claim.missing > 0:
                served = self._serve(claim, missing_some, may_start=bounds.allow_start_for)
                (line if served else waiting).append(claim)
        _ask_for_workers(claims, waiting, is_full=bounds.room <= 0)

        for claim in waiting:
            progress = max([claim.advanced_at, *(worker.silent_since for worker in claim.workers.copy())])
            waited = monotonic() - progress
            if waited > _SHORT_PATIENCE_SECONDS and waited > bounds.patience(claim):
                claim.home = None
                for _ in range(min(claim.missing, max(bounds.room, 1))):
                    self._serve(claim, waiting, may_start=lambda _: True)
                break
        return bool(waiting)

    def _serve(self, claim: Claim, line: list[Claim], may_start: Callable[[Claim], bool]) -> bool:
        """Give the claim an idle worker or else a new one, and return whether it has got one."""
        job = claim.job
        assert job is not None
        if claim not in self._claims:
            return False
        if claim.workers or claim.home not in registry.all_workers:
            claim.home = None
        try:
            worker = registry.take_idle(job.payload.key, job.environment, claim.home)
            if worker is None:
                if not may_start(claim):
                    return False
                worker = registry.start(job.environment)
        except Exception as error:
            claim.error = error
            claim.notify()
            return False

        keys_in_use = {other.job.payload.key for other in list(self._claims) if other.job is not None}
        worker.load_function(job.payload, job.environment, keys_in_use, has_timeout=job.has_timeout)
        claim.join_line()
        for other in line:
            if not other.workers and other.accepts(worker):
                other.advanced_at = claim.advanced_at
        if claim.is_fixed and claim.limit.value == 1:
            claim.home = worker
        claim.workers.add(worker)
        claim.arrivals.append(worker)
        if claim in self._claims:  # checked after the arrival, so that either this or `remove` releases the worker
            claim.notify()
        else:
            self.remove(claim)
        return True


def _ask_for_workers(claims: list[Claim], waiting: list[Claim], *, is_full: bool) -> None:
    """Set each claim's `wanted_elsewhere`, so that spare workers move at once, and others until the counts are even."""
    homes = {claim.home for claim in waiting}
    turn_began_before = monotonic() - _TURN_SECONDS
    offers = [
        (holder, worker)
        for holder in claims
        if not holder.needs.exclusive
        for worker in holder.workers.copy()
        if not worker.is_loading and (is_full or not holder.is_fixed or worker in homes)
    ]
    offers.sort(key=lambda offer: (offer[1].is_busy, offer[1].loaded_at))
    counts = {claim: len(claim.workers) for claim in claims}
    asked: dict[Claim, set[WorkerProcess]] = {claim: set() for claim in claims}
    for claim in waiting:
        for holder, worker in offers:
            if counts[claim] >= claim.wanted:
                break
            if holder is claim or worker in asked[holder] or not claim.accepts(worker):
                continue
            is_spare = counts[holder] > holder.wanted and not worker.is_busy
            if is_spare or (counts[holder] > counts[claim] and worker.loaded_at < turn_began_before):
                asked[holder].add(worker)
                counts[holder] -= 1
                counts[claim] += 1
    for holder, workers in asked.items():
        if workers != holder.wanted_elsewhere:
            holder.wanted_elsewhere = frozenset(workers)
            holder.notify()


def _cores(claims: list[Claim]) -> int:
    return math.ceil(max([default_cpu_budget(), *(claim.needs.cpu_budget or 0 for claim in claims)]))


def _booting_count() -> int:
    started_after = monotonic() - _BOOT_SECONDS
    return sum(not worker.loaded_at and worker.started_at > started_after for worker in registry.all_workers.copy())


dispatcher = Dispatcher()
registry.on_vacancy = dispatcher.look_again
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=dispatcher.reset)
