"""Runs a user's async code, step by step and on demand, in a task of its own."""

import asyncio
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

from asyncpipe._engine.context import Context
from asyncpipe._engine.session import SLICE
from asyncpipe._util.tasks import Wakeup


class Producer:
    """One task drives the code from start to close, as its timeouts and task groups need.

    It also lets a run be cut short when a step suspends: the reader takes what is ready, and the task stops once
    that step is done. `work` awaits `demanded` and then calls `put`; the reader calls `take`.
    """

    def __init__(self, context: Context, work: Callable[[], Awaitable[None]]) -> None:
        self._context = context
        self._work = work
        self._task: asyncio.Task[None] | None = None
        self._ready: list[Any] = []
        self._wanted = 0
        self._deadline = 0.0
        self._ended = False
        self._demand, self._supply = Wakeup(), Wakeup()

    async def take(self, n: int) -> list[Any]:
        """Up to `n` results; none once `work` has returned."""
        if not self._ready and not self._ended:
            self._wanted, self._deadline = 1 if self._context.stepwise else n, 0.0
            self._demand.set()
            if self._task is None:
                self._task = self._context.spawn(self._run())
            await asyncio.sleep(0)  # the task runs first, until it suspends
            self._wanted = 0 if self._ready else 1
            while not self._ready and not self._ended:
                await self._supply.wait()
        run, self._ready = self._ready[:n], self._ready[n:]
        return run

    async def _run(self) -> None:
        try:
            await self._work()
        except asyncio.CancelledError:
            self._ready = []
            raise
        self._ended = True
        self._supply.set()

    async def demanded(self) -> None:
        """Wait until another result is wanted."""
        while self._wanted <= 0 or self._context.closed:
            if self._context.closed:  # the user's code swallowed the cancellation
                raise asyncio.CancelledError
            await self._demand.wait()
        self._deadline = perf_counter() + SLICE

    def put(self, result: Any) -> bool:
        """Hand over a result, and say whether to go straight on to the next."""
        if not self._ready:
            self._supply.set()
        self._ready.append(result)
        self._wanted = self._wanted - 1 if perf_counter() < self._deadline else 0
        return self._wanted > 0 and not self._context.closed
