"""Requests and their replies, carried by the same workers that make a map's calls."""

import asyncio
import itertools
from collections.abc import Callable
from time import monotonic
from typing import Any

from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.limits import Limit
from asyncpipe._executors.work_queue import Workers, WorkQueue
from asyncpipe._ops.interleave.workers.messages import Reply, Request


class Line:
    def __init__(
        self, context: Context, fn: Callable[..., Any], width: int, hire: Callable[[WorkQueue], Workers]
    ) -> None:
        self._board = WorkQueue(context.name, fn, Limit(width), None, context, self._collect, max_chunk_length=1)
        self._workers = hire(self._board)
        self._indexes = itertools.count()
        self._waiting: dict[int, tuple[float, asyncio.Future[Reply | Failure]]] = {}
        self._heard: dict[bytes, float] = {}  # when each process last replied
        self.streams = 0

    async def ask(self, request: Request) -> Reply | Failure:
        """A failure is a worker's death, or something that could not be sent."""
        board, index = self._board, next(self._indexes)
        if board.fatal_error is not None:
            raise board.fatal_error
        waiter = board.loop.create_future()
        self._waiting[index] = monotonic(), waiter
        board.todo.append((index, request))
        self._workers.wake()
        reply: Reply | Failure = await waiter
        return reply

    def may_be_alive(self, process: bytes | None, silence: float) -> bool:
        """Whether `process` has replied within `silence` seconds, or could be the one that is slow to."""
        since = monotonic() - silence
        heard = process is not None and self._heard.get(process, 0.0) > since
        return heard or any(asked < since for asked, _ in self._waiting.values())

    def close(self) -> None:
        self._workers.close()
        self._board.todo.clear()
        self._board.done.clear()

    def _collect(self) -> None:
        board = self._board
        while board.done:
            index, reply = board.done.popleft()
            if isinstance(reply, Reply):
                self._heard[reply.process] = monotonic()
            if not (waiter := self._waiting.pop(index)[1]).done():
                waiter.set_result(reply)
        if board.fatal_error is not None:
            for _, waiter in self._waiting.values():
                if not waiter.done():
                    waiter.set_exception(board.fatal_error)
