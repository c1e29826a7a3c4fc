"""The lives of the worker processes: starting them, keeping idle ones between passes, and ending them."""

import atexit
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, TypeVar

from asyncpipe._executors.process.arguments import ArgumentPickler
from asyncpipe._executors.process.function_payload import ParentEnvironment
from asyncpipe._executors.process.shared_memory import Arena
from asyncpipe._executors.process.spawn import start_worker
from asyncpipe._executors.process.worker_process import WorkerProcess
from asyncpipe._util import threads

T = TypeVar("T")

_WORKER_MAIN = "asyncpipe._executors.process.worker.main"
_EXIT_SECONDS = 1.0  # for an idle worker to exit normally, before it is killed
_BACKGROUND_WAIT_SECONDS = 10.0  # the longest that `stop_idle_workers` waits for workers that are in transit


class WorkerRegistry:
    """All the worker processes of this program, and the arena that they share. `registry` is the only instance.

    A worker belongs to whoever got it until it is released or terminated. A released worker is idle: it keeps its
    functions loaded for a later pass, and the `idle_reaper` thread ends it after `idle_seconds`. That thread runs only
    while a worker is idle, and the arena exists only while a worker does, so nothing is left once all have gone.

    Any thread may call the methods. `release` and `run_on_thread` do not block, and the others do. Apart from the
    three settings, the public fields are for reading.
    """

    def __init__(self) -> None:
        self.idle_seconds = 60.0  # long enough to bridge a pause between epochs, as for validation
        self.closing_seconds = 0.5  # for a call that is running when its pass closes, before its worker is killed
        self.on_vacancy: Callable[[], None] = lambda: None  # called after a worker has become idle or has gone
        self._reset()

    def _reset(self) -> None:
        self._condition = threading.Condition()  # it is reentrant, since a finalizer may close a pass at any moment
        self.all_workers: set[WorkerProcess] = set()
        self.idle_workers: dict[WorkerProcess, float] = {}  # with when each expires; the longest idle is first
        self.arena: Arena | None = None
        self.idle_reaper: threading.Thread | None = None
        self._starting_count = 0  # workers that are being started, and so need the arena
        self._background_jobs: set[concurrent.futures.Future[Any]] = set()
        self._exiting = False

    def run_on_thread(self, job: Callable[..., T], *args: Any) -> concurrent.futures.Future[T]:
        """Run a blocking job that holds workers. `stop_idle_workers` waits for it, as it may yet release them."""
        future = threads.submit(job, *args)
        self._background_jobs.add(future)
        future.add_done_callback(self._background_jobs.discard)
        return future

    def take_idle(
        self, function_key: bytes, environment: ParentEnvironment, only: WorkerProcess | None
    ) -> WorkerProcess | None:
        """An idle worker, by preference one that has this function loaded; or None. `only` rules all others out."""
        while worker := self._pop_idle(function_key, only):
            if worker.wait_until_free(deadline=0.0) and not environment.has_reloaded(worker.module_specs):
                return worker
            self.terminate(worker)
        return None

    def start_early(self, count: int, modules: Sequence[str]) -> None:
        """Have `count` workers idle, for a pass that is expected. New ones import `modules` meanwhile."""
        if _WORKER_MAIN in sys.modules:  # this is a worker, which may only be importing the user's module
            return
        with contextlib.suppress(OSError):  # the pass will try again, and say what is wrong
            for _ in range(count - len(self.idle_workers)):
                self.release(self.start(ParentEnvironment.capture(), modules))

    def start(self, environment: ParentEnvironment, modules: Sequence[str] = ()) -> WorkerProcess:
        """A new worker. Raises `OSError` if none can be started."""
        with self._condition:
            if self._exiting:
                raise OSError("the interpreter is exiting")
            # Workers inherit the arena when they start, and all must have the same one. If creating it has failed, it
            # is not tried again while any worker lives.
            if not self.all_workers and not self._starting_count and self.arena is None:
                self.arena = Arena.create()
            self._starting_count += 1
        try:
            worker = start_worker(self.arena, environment, modules)
            self.all_workers.add(worker)
            return worker
        finally:
            with self._condition:
                self._starting_count -= 1
                self._close_arena_if_unused()

    def release(self, worker: WorkerProcess) -> None:
        """Take back a worker that has no pending calls, and keep it as an idle one."""
        with self._condition:
            if worker not in self.all_workers or self._exiting:
                return  # it is the parent's worker from before a fork, or `at_exit` ends it
            self.idle_workers[worker] = monotonic() + self.idle_seconds
            if self.idle_reaper is None:
                self.idle_reaper = threading.Thread(target=self._reap_idle, name="asyncpipe-idle-workers", daemon=True)
                self.idle_reaper.start()
        self.on_vacancy()

    def release_when_free(self, workers: list[WorkerProcess], close_message: Any, close_timeout: float) -> float:
        """Release the workers of a closed pass once their calls end, and terminate those that take too long.

        Each is first given `close_message`, unless that is None, as the argument of one last call, which may take
        `close_timeout` seconds. Returns the seconds that all this took.
        """
        started = monotonic()
        deadline = started + self.closing_seconds
        free = []
        for worker in workers:
            if not worker.wait_until_free(deadline):
                self.terminate(worker)
                continue
            free.append(worker)
            if close_message is not None and not worker.is_loading:
                arguments = ArgumentPickler().pack([close_message], None)
                worker.send_chunk([(0, None)], arguments)  # nobody reads this call's index

        deadline = monotonic() + close_timeout
        for worker in free:
            if worker.wait_until_free(deadline):
                self.release(worker)
            else:
                self.terminate(worker)
        return monotonic() - started

    def terminate(self, worker: WorkerProcess, grace_seconds: float = 0.0) -> int:
        """Kill the worker, unless it exits within `grace_seconds`. Returns its exit code once it has gone."""
        exit_code = worker.terminate(grace_seconds)
        with self._condition:
            self.all_workers.discard(worker)
            self._close_arena_if_unused()
        self.on_vacancy()
        return exit_code

    def stop_idle_workers(self) -> None:
        """Shut down all idle workers now, and wait for the `idle_reaper` thread to end."""
        concurrent.futures.wait(self._background_jobs.copy(), timeout=_BACKGROUND_WAIT_SECONDS)
        with self._condition:
            workers = list(self.idle_workers)
            self.idle_workers.clear()
            reaper = self.idle_reaper
            self.idle_reaper = None
            self._condition.notify_all()
        self._shut_down(workers)
        if reaper is not None:
            reaper.join()

    def _pop_idle(self, function_key: bytes, only: WorkerProcess | None) -> WorkerProcess | None:
        def preference(worker: WorkerProcess) -> tuple[bool, bool]:
            return function_key in worker.function_keys, not worker.is_loading

        with self._condition:
            idle = [worker for worker in list(self.idle_workers) if only in (None, worker)]
            for worker in idle:
                if worker.is_loading:
                    worker.wait_until_free(deadline=0.0)  # reads its answer, if it has finished since
            # A worker that is still loading another function may never finish.
            usable = [worker for worker in idle if not worker.is_loading or worker.function_keys[-1] == function_key]
            # Among equals the last to be released is taken, so that surplus workers expire.
            best = max(reversed(usable), key=preference, default=None)
            if best is not None:
                del self.idle_workers[best]
            return best

    def _close_arena_if_unused(self) -> None:
        if self.arena is not None and not self.all_workers and not self._starting_count:
            self.arena.close()
            self.arena = None

    def _shut_down(self, workers: list[WorkerProcess]) -> None:
        """Let idle workers exit normally, so that they flush their files. One that is unused or loading is killed."""
        for worker in workers:
            worker.request_exit()
        deadline = monotonic() + _EXIT_SECONDS
        for worker in workers:
            self.terminate(worker, 0.0 if worker.is_loading or not worker.loaded_at else deadline - monotonic())

    def _reap_idle(self) -> None:
        """The `idle_reaper` thread: shut workers down as they expire, until none is idle."""
        while True:
            with self._condition:
                if self.idle_reaper is not threading.current_thread():
                    return  # `stop_idle_workers` has taken over
                if not self.idle_workers:
                    self.idle_reaper = None
                    return
                expired = [worker for worker, expiry in list(self.idle_workers.items()) if expiry <= monotonic()]
                for worker in expired:
                    del self.idle_workers[worker]
                if not expired:
                    self._condition.wait(min(self.idle_workers.values()) - monotonic())
            self._shut_down(expired)

    def at_exit(self) -> None:
        """End every worker, and start no more."""
        concurrent.futures.wait(self._background_jobs.copy(), timeout=self.closing_seconds)
        with self._condition:
            self._exiting = True
            idle = list(self.idle_workers)
            self.idle_workers.clear()
        for worker in self.all_workers.difference(idle):
            self.terminate(worker)
        self._shut_down(idle)

    def after_fork_in_child(self) -> None:
        """Forget the parent's workers. If this process held their pipes open, they would outlive their parent."""
        workers = self.all_workers
        arena = self.arena
        self._reset()
        for worker in workers:
            worker.disown()
        if arena is not None:
            arena.memory.close_descriptor()


registry = WorkerRegistry()
atexit.register(registry.at_exit)
if hasattr(os, "register_at_fork"):
    # The arena's own hook needs the descriptor that this one closes. It runs first because it was registered first.
    os.register_at_fork(after_in_child=registry.after_fork_in_child)
