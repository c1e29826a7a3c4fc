"""Workers on threads. They take calls straight from the board, so they keep busy while the loop is."""

import asyncio
import concurrent.futures
import contextvars
import threading
from time import monotonic, perf_counter, thread_time
from typing import Any

from asyncpipe._engine.calls import discard
from asyncpipe._engine.failures import Failure
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe._util import threads

ONE_CORE = 1.25  # threads that use no more cores than this are taking turns with the GIL


class ThreadWorkers:
    kind = "thread"

    def __init__(self, board: WorkQueue) -> None:
        self._board = board
        self.releases_gil = False  # the calls keep several cores busy, so they do not hold the GIL
        self._measured = monotonic(), board.cpu_time
        self._variables = contextvars.copy_context()
        self._lock = threading.Lock()
        self._active = 0  # threads that count against the limit; one that has timed out does not
        self._starting = False
        self._running: dict[int, tuple[Any, float]] = {}  # index: argument and start
        self._retired = self._closed = False
        self._watch: asyncio.TimerHandle | None = None
        self._gone: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.first_result: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._first = True

    @property
    def lookahead(self) -> float:
        """A thread may keep the GIL from the loop for 5 ms, more than once, and for longer if its queue is long."""
        return 0.25 if self.releases_gil and self._board.batch_layout is not None else 0.012

    def wake(self) -> None:
        now, (then, cpu_time) = monotonic(), self._measured
        if now - then > (0.2 if self.releases_gil else 0.03):
            self._measured = now, self._board.cpu_time
            self.releases_gil = self._board.cpu_time - cpu_time > ONE_CORE * (now - then)
        self._grow()
        if self._board.timeout is not None and self._watch is None:
            self._watch = self._board.loop.call_later(self._board.timeout, self._expire)

    def retire(self) -> None:
        self._retired = True

    def close(self) -> None:
        with self._lock:
            self._retired = self._closed = True
            if self._active:
                self._board.owner.linger(self._gone)
        if self._watch is not None:
            self._watch.cancel()

    def _grow(self) -> None:
        """Start one thread, which starts the next: hundreds are started without holding the loop."""
        board = self._board
        with self._lock:
            if self._starting or self._retired or not board.todo or self._active >= board.limit.value:
                return
            self._active += 1
            self._starting = True
        try:
            threads.start(lambda: self._variables.copy().run(self._serve))
        except RuntimeError as error:  # the system has no more threads
            with self._lock:
                self._starting = False
                self._leave()
                if not self._active:
                    board.fatal_error = error
                    board.notify_threadsafe()

    def _leave(self) -> None:
        self._active -= 1
        if self._closed and not self._active and not self._gone.done():
            self._gone.set_result(None)

    def _serve(self) -> None:
        board = self._board
        self._starting = False
        cpu_clock = thread_time()  # a system call, so once for each call must do
        while (call := self._take()) is not None:
            index, entry = call
            if self._active < board.limit.value:
                self._grow()
            started, cpu_started = perf_counter(), cpu_clock
            try:
                result = board.fn(entry[0])
            except BaseException as error:
                result = Failure(error, entry[0])
            seconds, cpu_clock = perf_counter() - started, thread_time()
            with self._lock:
                abandoned = self._running.get(index) is not entry
                if not abandoned:
                    del self._running[index]
                    board.call_count += 1
                    board.call_time += seconds
                    board.cpu_time += min(cpu_clock - cpu_started, seconds)
                if abandoned or self._closed:
                    discard(result)
                else:
                    board.done.append((index, result))
                first, self._first = self._first and not abandoned, self._first and abandoned
            if abandoned:
                return
            urgent = type(result) is Failure or self._retired or not board.todo
            del result
            if urgent or len(board.done) >= board.wake_threshold:
                board.notify_threadsafe()
            if first:
                self.first_result.set_result(None)

    def _take(self) -> tuple[int, tuple[Any, float]] | None:
        with self._lock:
            if not self._retired and self._active <= self._board.limit.value:
                try:
                    index, argument = self._board.todo.popleft()
                except IndexError:
                    pass
                else:
                    entry = self._running[index] = argument, monotonic()
                    return index, entry
            self._leave()
        if self._board.done:  # the quorum may have counted on this thread
            self._board.notify_threadsafe()
        return None

    def _expire(self) -> None:
        """A thread cannot be stopped, so one whose call takes too long is left to itself and replaced."""
        board, now = self._board, monotonic()
        assert board.timeout is not None
        with self._lock:
            for index, (argument, started) in list(self._running.items()):
                if now - started >= board.timeout:
                    del self._running[index]
                    self._leave()
                    board.done.append((index, Failure(board.timeout_error(), argument)))
                    board.notify()
            oldest = min((started for _, started in self._running.values()), default=now)
        self._grow()
        self._watch = board.loop.call_later(oldest + board.timeout - now, self._expire) if self._active else None
