"""`pipe`: the user's own operator, written as an async generator over the input."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Self

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Drained
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.node import Unary
from asyncpipe._engine.pacing import Stride
from asyncpipe._engine.port import Port
from asyncpipe._engine.speculation import Overrun
from asyncpipe._engine.stage import Stage
from asyncpipe._sources.from_iterable.feeds import AsyncFeed, OpenIterator, TruncationLog

_GROWTH = 2  # The generator may stop at any time, so a run of inputs is at most so many times as long as the last.


@dataclass(eq=False, repr=False)
class Pipe(Unary):
    """The immutable node of `pipe`."""

    kind = "pipe"

    fn: Callable[[AsyncIterator[Any]], Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _PipeStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The input's first mark, the log of failed inputs, and the log of where the generator raised."""
        return MarkOf(self.input), POSITION_LOG, POSITION_LOG

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def endless(self) -> bool:
        return False


class _PipeStage(Stage):
    """Gives what the user's generator yields. It runs on the loop, and its feed drives the generator in one task.

    A generator cannot be saved. So the mark is always the first one with a count to skip, and a restore runs the
    generator again from the start.
    """

    def __init__(self, node: Pipe, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, failure_cursor, truncation_cursor = state_of(mark, (None, None, None))
        self._fn = node.fn
        self._input = Port(context, node.input, input_mark)
        self._failures = FailureLog(context, failure_cursor)
        self._truncations = TruncationLog(context, truncation_cursor)
        self._feed = AsyncFeed(context, self._open_generator)
        self._first_mark = Mark(0, (self._input.mark(), self._failures.cursor, self._truncations.cursor))

    async def pull(self, n: int) -> list[Any]:
        return await self._truncations.read(self._feed.take, self.position, n)

    async def replay(self, n: int) -> list[Any]:
        """The generator may go on after the call, to make the rest of `n`. That must not lie beyond the replay."""
        return await self.pull(1 if self.context.may_be_overrun else n)

    def mark(self) -> Mark:
        return self._first_mark.at(self.position)

    def close(self) -> None:
        self._feed.close()

    async def _open_generator(self) -> OpenIterator:
        elements = _InputElements(self.context, self._input, self._failures, self._feed)
        return OpenIterator(aiter(self._fn(elements)), owned=True)


class _InputElements:
    """The input as the user's generator sees it: an async iterator of single elements. It runs in the feed's task.

    A failure that was raised inside the generator would end it. So failed inputs go around the generator, straight to
    the feed. An async generator would do here, but it would need closing, which the user's code may not do.
    """

    def __init__(self, context: Context, port: Port, failures: FailureLog, feed: AsyncFeed) -> None:
        self._context = context
        self._port = port
        self._failures = failures
        self._feed = feed
        self._reversed_run: list[Any] = []  # Reversed, so that each element is let go as it is given.
        self._stride = Stride()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while True:
            if not self._reversed_run:
                self._reversed_run = (await self._next_run())[::-1]
            if not self._reversed_run:
                raise StopAsyncIteration
            element = self._reversed_run.pop()
            if type(element) is not Failure:
                return element
            await self._feed.insert_failure(element)

    async def _next_run(self) -> list[Any]:
        """The input's next run, or none at the end."""
        context = self._context
        port = self._port
        start = port.position
        runs = port.runs(1 if context.exact else self._stride.length)
        try:
            run = self._failures.screen(start, await anext(runs, []))
        except Drained:  # The generator must not take it for the end, since a restore runs it again without one.
            self._feed.interrupt()
            await asyncio.Event().wait()
        except Exception as error:
            # This must end the whole pass, so the generator may not catch it. The task waits to be cancelled instead.
            context.session.abort(Overrun() if context.may_be_overrun else error)
            await asyncio.Event().wait()
        port.mark()  # Some stages forget their older marks only when they are asked for one, which nobody else does.
        self._stride.adapt(used=len(run), fits=_GROWTH * len(run))
        return run
