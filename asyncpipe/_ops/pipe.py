"""`pipe`: the user's own operator, an async generator over the input."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.node import Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._sources.feeds import AsyncFeed, Breakable, Steps


@dataclass(eq=False, repr=False)
class Pipe(Unary):
    kind = "pipe"

    fn: Callable[[AsyncIterator[Any]], Any]

    def state_schema(self) -> Schema:
        return MarkOf(self.input), POSITION_LOG, POSITION_LOG

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _PipeStage(self, context, mark)

    def endless(self) -> bool:
        return False


class _PipeStage(Stage):
    """A generator cannot be saved, so its mark is always its first, and a restore runs it again."""

    def __init__(self, node: Pipe, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, failed, broke = state_of(mark, (None, None, None))
        self._node = node
        self._input = Port(context, node.input, input_mark)
        self._verdicts = FailureLog(context, failed)
        self._feed = AsyncFeed(context, self._generator, True, Steps())
        self._output = Breakable(context, broke)
        self._first = Mark(0, (self._input.mark(), self._verdicts.cursor, self._output.cursor))
        self._held: list[Any] = []  # in reverse
        self._stride = 1

    async def pull(self, n: int) -> list[Any]:
        return await self._output.pull(self._feed, self.position, n)

    def mark(self) -> Mark:
        return self._first.at(self.position)

    async def _generator(self) -> Any:
        return aiter(self._node.fn(self))

    def __aiter__(self) -> "_PipeStage":
        return self

    async def __anext__(self) -> Any:
        """The input, as the generator sees it. A failure goes around it: raised inside, it would end it."""
        while True:
            if not self._held:
                self._held = (await self._read())[::-1]
            if not self._held:
                raise StopAsyncIteration
            element = self._held.pop()
            if type(element) is not Failure:
                return element
            await self._feed.interject(element)

    async def _read(self) -> list[Any]:
        start = self._input.position
        try:
            run = self._verdicts.screen(start, await self._input.pull(1 if self.context.exact else self._stride))
        except Exception as error:  # the pass's, not the generator's
            self.context.session.abort(error)
            await asyncio.Event().wait()
        self._input.mark()  # lets the stages upstream forget their older marks
        self._stride = 2 * len(run)
        return run
