"""`executor="auto"`: a map follows the tuner's choice of executor, and leaves processes if they cannot do its work."""

from collections.abc import Callable, Iterable
from typing import Any

from asyncpipe._engine.failures import Failure
from asyncpipe._engine.limits import Placement
from asyncpipe._executors.switch import ExecutorSwitch
from asyncpipe._executors.threads import ThreadWorkers
from asyncpipe._executors.work_queue import Call, WorkQueue

_UNSENDABLE = "the function or its elements cannot be sent to another process"


class PlacementFollower:
    """Switches one stage's executor whenever its group's `Placement` moves. It is used on the loop.

    The user did not ask for processes, so they must never be the cause of an error. A call that fails in one is
    therefore made again on a thread, which is safe because "auto" promises that the function has no side effects.
    If it succeeds there, pickling was the cause, and processes are barred for the rest of the pass.
    """

    def __init__(self, placement: Placement, executors: ExecutorSwitch, on_switch: Callable[[], None]) -> None:
        self._placement = placement
        self._executors = executors
        self._on_switch = on_switch
        self._fallback: _ThreadFallback | None = None
        placement.listeners.add(self._follow)

    @property
    def suspects_processes(self) -> bool:
        """Whether an error may have come from a worker process, and threads could do the work instead."""
        return self._executors.has_used_processes and self._executors.executor != "coroutine"

    @property
    def is_repeating_calls(self) -> bool:
        """Whether `repeat_on_thread` needs to see plain results too."""
        return self._fallback is not None and bool(self._fallback.positions)

    def repeat_on_thread(self, queue: WorkQueue, position: int, argument: Any, outcome: Any) -> bool:
        """Look at a call's outcome, and make the call again if a process may be to blame. Returns True if so."""
        failed = type(outcome) is Failure
        if self._fallback is not None and self._fallback.claim(position):
            if not failed and self._placement.executor == "process":
                self._bar_processes()
            return False
        if not failed or isinstance(outcome.error, TimeoutError) or not self.suspects_processes:
            return False
        if self._fallback is None:
            self._fallback = _ThreadFallback(queue)
        self._fallback.submit(position, argument)
        return True

    def restart_on_threads(self, queue: WorkQueue, calls: Iterable[Call]) -> None:
        """The processes have given up, and may have taken calls with them. Make all of `calls` afresh."""
        self._executors.close_workers()
        self._close_fallback()
        queue.fatal_error = None
        queue.done.clear()
        queue.todo.clear()
        queue.todo.extend(calls)
        self._bar_processes()
        if self._executors.workers is None:  # The placement was on threads already, so it called no listener.
            self._executors.start(queue)

    def stop_following(self) -> None:
        self._placement.listeners.discard(self._follow)

    def close(self) -> None:
        self.stop_following()
        self._close_fallback()

    def _follow(self) -> None:
        self._executors.switch_to(self._placement.executor)
        self._on_switch()

    def _bar_processes(self) -> None:
        self._placement.barred.add("process")
        self._placement.move("thread", _UNSENDABLE)

    def _close_fallback(self) -> None:
        if self._fallback is not None:
            self._fallback.close()
            self._fallback = None


class _ThreadFallback:
    """Threads with calls of their own, whose outcomes arrive in a stage's main queue. It is used on the loop."""

    def __init__(self, main: WorkQueue) -> None:
        self.positions: set[int] = set()  # Of the calls whose outcome has not been claimed.
        self._queue = WorkQueue(
            main.name,
            main.fn,
            main.limit,
            main.timeout,
            main.owner,
            main.notify_now,
            variables=main.variables,
            done=main.done,
        )
        self._workers = ThreadWorkers(self._queue)

    def submit(self, position: int, argument: Any) -> None:
        self.positions.add(position)
        self._queue.todo.append((position, argument))
        self._workers.wake()

    def claim(self, position: int) -> bool:
        """An outcome has arrived for `position`. Returns True if it came from here."""
        if position not in self.positions:
            return False
        self.positions.remove(position)
        return True

    def close(self) -> None:
        self._workers.close()
        self._queue.todo.clear()
