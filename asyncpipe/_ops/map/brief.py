"""A parallel map of coroutines over a handful of elements in memory, as a server's handler makes for each request.

Building and feeding a window, a scheduler and their meters would cost several times as much as those few calls, and
the pass is over before the tuner could use what they measure.
"""

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.buffers import declare_buffer
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Drained, must_stop
from asyncpipe._engine.failures import as_run
from asyncpipe._engine.node import Node, OneToOne
from asyncpipe._engine.pacing import SLICE
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._engine.stage_group import BUFFER_SIZE, PARALLELISM
from asyncpipe._executors.switch import Settings
from asyncpipe._executors.variables import is_spoilt
from asyncpipe._executors.work_queue import Call
from asyncpipe._util.tasks import Wakeup, is_async, loop_turn

MAX_LENGTH = 16


def is_brief(source: Node, fn: Callable[[Any], Any], settings: Settings, context: Context) -> bool:
    """Whether a `BriefStage` can do the map's work. A group that has given elements before has enough to be tuned."""
    options = context.session.options
    if not source.is_in_memory() or context.elements_given or options.ram_budget or options.max_run_length:
        return False
    length = source.cardinality()
    return settings.is_only_parallel and length is not None and length <= MAX_LENGTH and is_async(fn)


class BriefStage(Stage):
    """Gives what a `ScheduledStage` would, with as many calls at once and as many results waiting. It runs on the loop.

    It takes all of its input at the first `pull`, which costs nothing, and starts calls only as it has room for them.
    """

    executor = "coroutine"
    lazy = True

    def __init__(self, node: OneToOne, fn: Callable[[Any], Any], calls: Any, context: Context) -> None:
        super().__init__(context)
        self._input = Port(context, node.input, None)
        self._first_mark = self._input.mark()
        self._length = node.input.cardinality()
        self._fn = fn
        self._parallelism = context.limit(PARALLELISM, calls, calls).value
        self._todo: list[Call] = []  # The next is last.
        self._results: dict[int, Any] = {}  # By position.
        self._arrived = Wakeup()
        self._drained_at: int | None = None
        self._window_size = self._parallelism + context.limit(BUFFER_SIZE, calls, calls).value
        self._stop = 0  # Calls may start for the positions before this.
        self._task_count = 0
        context.allow_first_run(MAX_LENGTH)
        declare_buffer(context)

    async def pull(self, n: int) -> list[Any]:
        results = self._results
        position = self.position
        if self.lazy:
            self.lazy = False
            self._todo = list(enumerate(await self._read_all(), position))[::-1]
            self._allow_calls(position)
        if position == self._input.position:
            return []
        while position not in results:
            if position == self._drained_at:
                raise Drained
            await self._arrived.wait()
            self.context.note_resumed()
        run: list[Any] = []
        while position in results and len(run) < n:
            run.append(results.pop(position))
            position += 1
        self.context.add_buffered(-len(run))
        self._allow_calls(position)
        return as_run(run)

    def mark(self) -> Mark:
        return self._first_mark.at(self.position)

    async def skip(self, n: int) -> int | None:
        return await self._input.skip(n) if self.lazy else None

    def begin_drain(self) -> None:
        """The inputs whose calls have not begun count as not taken."""
        if self._todo and must_stop(self._input.context):
            self._drained_at, _ = self._todo[-1]
            self._todo.clear()
            self._arrived.set()

    def close(self) -> None:
        self._todo.clear()
        self.context.add_buffered(-len(self._results))
        self._results.clear()

    async def _read_all(self) -> list[Any]:
        """One read usually does it, but the port shortens runs once it has seen large elements."""
        inputs: list[Any] = []
        while self._input.position != self._length and (run := await self._input.pull(MAX_LENGTH)):
            inputs += run
        return inputs

    def _allow_calls(self, given: int) -> None:
        """The elements before position `given` have left, which has made room."""
        self._stop = min(given + self._window_size, self._input.position)
        self._start_tasks()

    def _startable(self) -> int:
        return self._stop - self._todo[-1][0] if self._todo else 0

    def _start_tasks(self) -> None:
        for _ in range(min(self._parallelism - self._task_count, self._startable())):
            self._task_count += 1
            self.context.spawn(self._work(), self.context.session.variables)

    async def _work(self) -> None:
        """Make one call after another. A new task takes over if one of them has spoilt this."""
        context = self.context
        task = asyncio.current_task()
        assert task is not None
        while self._startable():
            position, argument = self._todo.pop()
            turn = loop_turn()
            started = perf_counter()
            try:
                result = await self._fn(argument)
            except BaseException as error:
                result = context.as_failure(error, argument, context.location(position))
            if context.closed:  # The function swallowed its cancellation.
                return
            self._results[position] = result
            context.add_buffered(1)
            seconds = perf_counter() - started
            context.add_busy_time(seconds)
            self._arrived.set()
            if seconds > SLICE and turn == loop_turn():  # The call has held the loop.
                await asyncio.sleep(0)
            if self._todo and is_spoilt(task, context.session.variables):
                break
        self._task_count -= 1
        self._start_tasks()
