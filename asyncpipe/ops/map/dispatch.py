"""Gets a parallel map's calls made: chooses the workers, tries failures again, and keeps the results."""

import asyncio
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any

from asyncpipe.engine.calls import discard, is_async, place_of
from asyncpipe.engine.context import Context
from asyncpipe.engine.failure import Failure, Flawed, flagged
from asyncpipe.engine.limit import Limit
from asyncpipe.engine.port import Port
from asyncpipe.engine.wakeup import Wakeup
from asyncpipe.executors.board import Board, Workers
from asyncpipe.executors.foreign import ForeignWorkers
from asyncpipe.executors.processes import ProcessWorkers
from asyncpipe.executors.retry import pause_before_retry
from asyncpipe.executors.tasks import TaskWorkers
from asyncpipe.executors.threads import ThreadWorkers
from asyncpipe.ops.map.base import unkey
from asyncpipe.ops.map.settings import Settings

# How long the loop waits, once, to see whether a plain function only hands back an awaitable.
_PATIENCE = 0.005


def _place(fn: Callable[[Any], Any], settings: Settings, known: str | None) -> str | Executor:
    """Where the calls run at first. `known` is where earlier stages at this place of the pipeline ended up."""
    if is_async(fn) or (known == "coroutine" and settings.executor != "process"):
        return "coroutine"
    if settings.executor in (None, "auto"):
        return "inline" if settings.parallelism is None and settings.timeout is None else "thread"
    assert settings.executor is not None
    return settings.executor


def _default_parallelism(place: str | Executor) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(place, str):
        return getattr(place, "_max_workers", cores)
    return {"coroutine": 64, "inline": 64, "thread": min(32, cores + 4), "process": cores}[place]


class Dispatch:
    def __init__(self, context: Context, port: Port, fn: Callable[[Any], Any], settings: Settings, depth: int) -> None:
        self._context, self._port, self._fn, self._settings, self._depth = context, port, fn, settings, depth
        meter = context.meter
        self._first_here = meter.executor is None
        self._place = _place(fn, settings, meter.executor)
        meter.executor = self._place if isinstance(self._place, str) else type(self._place).__name__
        meter.busy_time, meter.buffered = meter.busy_time or 0.0, meter.buffered or 0
        self.parallelism = Limit(1)
        if settings.parallelism is not None:
            self.parallelism = meter.limit("parallelism", settings.parallelism, _default_parallelism(self._place))
        self.arguments: dict[int, Any] = {}  # of the calls that have no result yet
        self.results: dict[int, Any] = {}  # in order of completion
        self.arrived = Wakeup()
        self.rows: tuple[int, int] | None = None  # see `Board.rows`
        self.board: Board | None = None
        self._workers: list[Workers] = []  # the last is at work, and the others are retiring
        self._failures: dict[int, int] = {}
        self._retries: dict[int, asyncio.TimerHandle] = {}
        self._flawed = False
        self._plain: type | None = None  # the type of the last result, known to need no attention
        self._counted = 0.0, 0.0

    @property
    def lookahead(self) -> float:
        return self._workers[-1].lookahead if self._workers else 0.0

    def submit(self, positions: Iterable[int], run: list[Any], window: int) -> None:
        """Have the calls made. A failed input is its own result, at once."""
        calls = list(zip(positions, run, strict=False))
        if type(run) is Flawed:
            failed = {index: element for index, element in calls if type(element) is Failure}
            calls = [call for call in calls if call[0] not in failed]
            self._flawed = True
            self.results.update(failed)
            self._count_buffered(len(failed))
            self.arrived.set()
        if not calls:
            return
        board = self.board or self._start()
        board.window = window
        self.arguments.update(calls)
        board.todo.extend(calls)
        self._wake()
        if self._first_here and self._settings.executor is None and isinstance(self._workers[-1], ThreadWorkers):
            self._workers[-1].first_result.wait(_PATIENCE)
        self._first_here = False

    async def wait(self) -> None:
        """Until there may be more results."""
        if self.board is not None and self.board.broken is not None:
            error, self.board.broken = self.board.broken, None
            raise error
        await self.arrived.wait()

    def take(self, positions: Iterable[int]) -> list[Any]:
        run = list(map(self.results.pop, positions))
        self._count_buffered(-len(run))
        return flagged(run) if self._flawed else run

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
        self._context.meter.executor = self._workers[-1].kind
        self._wake()

    def close(self) -> None:
        for timer in self._retries.values():
            timer.cancel()
        for workers in self._workers:
            workers.close()
        if self.board is not None:
            self.board.todo.clear()
            while self.board.done:
                discard(self.board.done.pop()[1])
        self._count_buffered(-len(self.results))
        self.results.clear()
        self.arguments.clear()

    def _start(self) -> Board:
        context = self._context
        self.board = Board(context.name, self._fn, self.parallelism, self._settings.timeout, context, self._collect)
        self.board.max_chunk = context.session.max_run_length
        self.board.rows = self.rows
        context.listen(self.parallelism, self._wake)
        self.move(self._place)
        return self.board

    def _hire(self, board: Board) -> Workers:
        if not isinstance(self._place, str):
            return ForeignWorkers(board, self._place)
        if self._place == "process":
            return ProcessWorkers(board)
        return ThreadWorkers(board) if self._place == "thread" else TaskWorkers(board, self._context, self._place)

    def _wake(self) -> None:
        self._workers[-1].wake()

    def _count_buffered(self, change: int) -> None:
        self._context.meter.buffered = (self._context.meter.buffered or 0) + change

    def _collect(self) -> None:
        board, meter = self.board, self._context.meter
        if board is None or self._context.closed:
            return
        done, results, arguments, plain = board.done, self.results, self.arguments, self._plain
        before = len(results)
        for _ in range(len(done)):
            index, result = done.popleft()
            if type(result) is not plain:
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
        totals = board.call_time, board.cpu_time
        meter.busy_time = (meter.busy_time or 0.0) + totals[0] - self._counted[0]
        meter.cpu_time += totals[1] - self._counted[1]
        self._counted = totals
        self.arrived.set()

    def _try_again(self, index: int, failure: Failure) -> bool:
        """Arrange another attempt, or else make `failure` final."""
        assert self.board is not None
        failures = self._failures[index] = self._failures.get(index, 0) + 1
        retry = self._settings.retry
        pause = None if retry is None else pause_before_retry(retry, failures, failure.error)
        if pause is not None:
            self._retries[index] = self.board.loop.call_later(pause, self._resubmit, self.board, index)
            return True
        self._flawed = True
        failure.argument = self.arguments[index]
        failure.place = place_of(self._context, self._port, index, self._depth)
        if failures > 1:
            failure.place += f", after {failures} attempts"
        if self._settings.keyed:
            unkey(failure)
        return False

    def _resubmit(self, board: Board, index: int) -> None:
        del self._retries[index]
        board.todo.appendleft((index, self.arguments[index]))
        self._wake()

    def _await_on_loop(self, index: int, awaitable: Any) -> None:
        if self._place != "coroutine":
            self.move("coroutine")
            if self.parallelism.tunable:
                self.parallelism.resize(max(self.parallelism.value, _default_parallelism("coroutine")))
        workers = self._workers[-1]
        assert isinstance(workers, TaskWorkers)
        workers.adopt(index, self.arguments[index], awaitable)
        workers.wake()
