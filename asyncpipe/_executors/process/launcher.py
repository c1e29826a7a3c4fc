"""Where a pool gets its workers: starting processes, keeping idle ones between passes, and ending them."""

import atexit
import concurrent.futures
import contextlib
import marshal
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from asyncpipe._executors.process.function_payload import FunctionPayload, ParentEnvironment, pickle_function
from asyncpipe._executors.process.shared_memory import Arena
from asyncpipe._executors.process.transport import WorkerProcess
from asyncpipe._executors.process.worker import ipc
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe._util import threads
from asyncpipe.errors import WorkerError

T = TypeVar("T")

_BOOT_SCRIPT = os.path.join(os.path.dirname(ipc.__file__), "boot.py")
_SEND_BUFFER_BYTES = 4 << 20  # asked for on the work socket, so that a whole chunk can wait in it
_EXIT_SECONDS = 1.0  # for an idle worker to exit normally, before it is killed
_BACKGROUND_WAIT_SECONDS = 10.0  # the longest that `stop_idle_workers` waits for workers that are in transit


class Launcher:
    """Gets workers for one pool, and has each of them load the queue's function.

    Its methods are called on the queue's loop. Pickling the function and starting processes block, so they are done on
    a thread, one launch at a time. `on_change` is then called on the loop after each worker, and when the launch ends.
    Every worker is either handed out by `take_worker` or, after `close`, released to the registry.
    """

    def __init__(self, queue: WorkQueue, on_change: Callable[[], None]) -> None:
        self._queue = queue
        self._on_change: Callable[[], None] | None = on_change  # None once closed
        self._lock = threading.RLock()  # orders `close` with a worker's arrival; a finalizer may close at any moment
        # Captured once, so that all the workers of a pass get the same function and environment.
        self._captured: tuple[FunctionPayload, ParentEnvironment] | None = None
        self._launched: deque[WorkerProcess] = deque()
        self._launching = False
        self.error: BaseException | None = None  # why no more workers will be launched

    @property
    def has_worker(self) -> bool:
        return bool(self._launched)

    def launch(self, count: int) -> None:
        """Begin to get `count` workers, unless a launch is under way or has failed."""
        if self._launching or self.error is not None:
            return
        self._launching = True
        self._queue.owner.wait_at_close(registry.run_on_thread(self._launch, count))

    def take_worker(self) -> WorkerProcess | None:
        """A worker that has been sent the function, though it may still be loading it; or None."""
        return self._launched.popleft() if self._launched else None

    def take_error(self) -> BaseException:
        """Return `error` and forget it, because its traceback refers to this object."""
        error = self.error
        assert error is not None
        self.error = None
        return error

    def close(self) -> None:
        with self._lock:
            self._on_change = None
        while self._launched:
            registry.release(self._launched.pop())

    def _launch(self, count: int) -> None:
        queue = self._queue
        try:
            if self._captured is None:
                self._captured = (pickle_function(queue.name, queue.fn), ParentEnvironment.capture())
            payload, environment = self._captured
            for _ in range(count):
                if self._on_change is None:
                    break
                worker = registry.acquire(payload.key, environment)
                worker.load_function(payload, environment, has_timeout=queue.timeout is not None)
                with self._lock:
                    if self._on_change is None:
                        registry.release(worker)
                    else:
                        self._launched.append(worker)
                self._notify()
        except OSError as error:
            self.error = WorkerError(f"{queue.name}: a worker process cannot be started: {error}")
            self.error.__cause__ = error
        except BaseException as error:
            self.error = error
        self._launching = False
        self._notify()

    def _notify(self) -> None:
        if on_change := self._on_change:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._queue.loop.call_soon_threadsafe(on_change)


class WorkerRegistry:
    """All the worker processes of this program, and the arena that they share. `registry` is the only instance.

    A worker belongs to whoever acquired it until it is released or terminated. A released worker is idle: it keeps its
    functions loaded for a later pass, and the `idle_reaper` thread ends it after `idle_seconds`. That thread runs only
    while a worker is idle, and the arena exists only while a worker does, so nothing is left once all have gone.

    Any thread may call the methods. `release` and `run_on_thread` do not block, and the others do. Apart from the
    two settings, the public fields are for reading.
    """

    def __init__(self) -> None:
        self.idle_seconds = 60.0  # long enough to bridge a pause between epochs, as for validation
        self.drain_seconds = 0.5  # for a call that is running when its pass closes, before its worker is killed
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

    def acquire(self, function_key: bytes, environment: ParentEnvironment) -> WorkerProcess:
        """An idle worker, by preference one that has this function loaded, or else a new one."""
        while worker := self._take_idle_worker(function_key):
            if worker.wait_until_free(deadline=0.0) and not environment.has_reloaded(worker.module_specs):
                return worker
            self.terminate(worker)

        with self._condition:
            if self._exiting:
                raise OSError("the interpreter is exiting")
            # Workers inherit the arena when they start, and all must have the same one. If creating it has failed, it
            # is not tried again while any worker lives.
            if not self.all_workers and not self._starting_count and self.arena is None:
                self.arena = Arena.create()
            self._starting_count += 1
        try:
            worker = _start_worker(self.arena, environment)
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

    def drain(self, workers: list[WorkerProcess], close_message: Any, close_timeout: float) -> float:
        """Release the workers of a closed pass once their calls end, and terminate those that take too long.

        Each is first given `close_message`, unless that is None, as the argument of one last call, which may take
        `close_timeout` seconds. Returns the seconds that all this took.
        """
        started = monotonic()
        deadline = started + self.drain_seconds
        free = []
        for worker in workers:
            if not worker.wait_until_free(deadline):
                self.terminate(worker)
                continue
            free.append(worker)
            if close_message is not None and not worker.is_loading:
                worker.send_chunk([(0, None)], pickle.dumps([close_message]))  # nobody reads this call's index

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

    def _take_idle_worker(self, function_key: bytes) -> WorkerProcess | None:
        def preference(worker: WorkerProcess) -> tuple[bool, bool]:
            return function_key in worker.function_keys, not worker.is_loading

        with self._condition:
            for worker in list(self.idle_workers):
                if worker.is_loading:
                    worker.wait_until_free(deadline=0.0)  # reads its answer, if it has finished since
            # A worker that is still loading another function may never finish.
            usable = [
                worker
                for worker in self.idle_workers
                if not worker.is_loading or worker.function_keys[-1] == function_key
            ]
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
        """Let idle workers exit normally, so that they flush their files. One that is loading is killed at once."""
        for worker in workers:
            worker.request_exit()
        deadline = monotonic() + _EXIT_SECONDS
        for worker in workers:
            self.terminate(worker, 0.0 if worker.is_loading else deadline - monotonic())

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
        concurrent.futures.wait(self._background_jobs.copy(), timeout=self.drain_seconds)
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


def _start_worker(arena: Arena | None, environment: ParentEnvironment) -> WorkerProcess:
    """Start a process with its two sockets and its status page. It boots in the background."""
    with contextlib.ExitStack() as close_always, contextlib.ExitStack() as close_on_error:

        def socket_pair() -> tuple[socket.socket, socket.socket]:
            ours, theirs = socket.socketpair()
            close_on_error.enter_context(ours)
            close_always.enter_context(theirs)
            ours.setblocking(False)
            return ours, theirs

        work, their_work = socket_pair()
        control, their_control = socket_pair()
        for end in (work, their_work):
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        status = ipc.SharedMemory(ipc.STATUS_BYTES)
        close_always.callback(status.close_descriptor)
        addresses: list[ipc.Address | None] = [status.address, arena.memory.address if arena else None]
        process, handles = _spawn([their_work, their_control], addresses, environment.variables)
        close_on_error.pop_all()

    worker = WorkerProcess(process, work, control, status.map, arena, environment.variables)
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # it has died already, which reading from its socket will show
        process.stdin.write(marshal.dumps((environment.path, (*handles, *addresses))))
    return worker


def _spawn(
    sockets: list[socket.socket], addresses: list[ipc.Address | None], variables: dict[str, str]
) -> tuple[subprocess.Popen[bytes], list[Any]]:
    """Run the boot script in a new interpreter. Returns the process, and the handles by which it finds `sockets`.

    It gets a process group of its own, so that a terminal's Ctrl-C does not reach it, and so that killing the group
    kills whatever it has started.
    """
    # `multiprocessing` passes on options such as -O and -W by the same private function.
    flags: list[str] = getattr(subprocess, "_args_from_interpreter_flags", list)()
    command = [sys.executable, *flags, "-P", _BOOT_SCRIPT]  # -P keeps the script's folder off the import path
    if sys.platform == "win32":
        # A virtual environment's python.exe only launches the real one, and a socket is shared with one process id.
        command[0] = getattr(sys, "_base_executable", sys.executable)
        variables = {**variables, "__PYVENV_LAUNCHER__": sys.executable}
        process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, env=variables, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP
        )
        return process, [end.share(process.pid) for end in sockets]
    handles = [end.fileno() for end in sockets]
    inherited = handles + [int(address[0]) for address in addresses if address]
    process = subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, env=variables, pass_fds=inherited, process_group=0
    )
    return process, handles
