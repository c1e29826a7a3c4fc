"""Workers on the pipeline's loop: long-lived tasks, which cost far less than a task for each call."""

import asyncio
from collections import deque
from collections.abc import Awaitable
from time import perf_counter
from typing import Any

from asyncpipe._engine.calls import discard
from asyncpipe._engine.context import Context
from asyncpipe._engine.pace import warn_if_blocking
from asyncpipe._engine.session import SLICE
from asyncpipe._executors.work_queue import WorkQueue

_STARTS_PER_TURN = 256


class TaskWorkers:
    lookahead = 0.004

    def __init__(self, board: WorkQueue, context: Context, kind: str) -> None:
        self.kind = kind
        self._board = board
        self._context = context
        self._active = 0
        self._idle: list[asyncio.Future[None]] = []
        self._adopted: deque[tuple[int, Any, Awaitable[Any]]] = deque()
        self._retired = False
        self._turn_began = self._gathering_since = 0.0
        self._gathering = False

    def adopt(self, index: int, argument: Any, awaitable: Awaitable[Any]) -> None:
        """Finish a call whose plain part has run elsewhere."""
        self._adopted.append((index, argument, awaitable))

    def wake(self) -> None:
        board = self._board
        if self._retired:
            return
        wanted = min(board.limit.value - self._active, len(board.todo) + len(self._adopted))
        for _ in range(min(wanted, len(self._idle) + _STARTS_PER_TURN)):
            self._active += 1
            wanted -= 1
            if not self._idle:
                self._context.spawn(self._work())
            elif not (waiter := self._idle.pop()).done():
                waiter.set_result(None)
        if wanted > 0:
            board.loop.call_soon(self.wake)

    def retire(self) -> None:
        self._retired = True

    def close(self) -> None:
        self._retired = True
        while self._adopted:
            discard(self._adopted.pop()[2])

    async def _work(self) -> None:
        board, adopted = self._board, self._adopted
        fn, todo, done, limit = board.fn, board.todo, board.done, board.limit
        result: Any
        while not self._context.closed:
            now = perf_counter()
            while (todo or adopted) and self._active <= limit.value and not self._retired:
                started = now
                try:
                    if adopted:
                        index, argument, result = adopted.popleft()
                    else:
                        try:
                            index, argument = todo.popleft()
                        except IndexError:  # a retiring thread took it
                            continue
                        result = fn(argument)
                    if not hasattr(result, "__await__"):
                        warn_if_blocking([self._context], perf_counter() - started, 'pass executor="thread"')
                    elif board.timeout is None:
                        result = await result
                    else:
                        result = await self._within_timeout(result)
                except BaseException as error:
                    result = self._context.caught(error, argument)
                now = perf_counter()
                board.call_time += now - started
                board.call_count += 1
                done.append((index, result))
                if not self._gathering:
                    self._gathering, self._turn_began, self._gathering_since = True, now, now
                    board.loop.call_soon(self._gather, 0)
                elif started > self._turn_began < now - SLICE:  # calls that never suspend
                    await asyncio.sleep(0)
                    now = perf_counter()
            argument = result = None
            self._active -= 1
            if not self._context.closed:
                self._idle.append(waiter := board.loop.create_future())
                await waiter

    def _gather(self, before: int) -> None:
        """While each turn of the loop brings more results, they are handed over together, once in a time slice."""
        board, self._turn_began = self._board, perf_counter()
        growing = len(board.done) > before and len(board.todo) >= board.limit.value
        if growing and self._turn_began < self._gathering_since + SLICE and not self._context.closed:
            board.loop.call_soon(self._gather, len(board.done))
        else:
            self._gathering = False
            board.notify_now()

    async def _within_timeout(self, awaitable: Awaitable[Any]) -> Any:
        scope = asyncio.timeout(self._board.timeout)
        try:
            async with scope:
                return await awaitable
        except TimeoutError:
            if scope.expired():
                raise self._board.timeout_error() from None
            raise
