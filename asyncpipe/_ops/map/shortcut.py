"""Calls that the tuner has placed on the loop. The window and the board would cost several times what they do."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.calls import Caller
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import RunWithFailures
from asyncpipe._ops.map.dispatch import CallScheduler


class Shortcut:
    def __init__(
        self, context: Context, tracked: TrackedInput, dispatch: CallScheduler, fn: Callable[[Any], Any]
    ) -> None:
        self._tracked, self._dispatch = tracked, dispatch
        self._caller = Caller(context, fn, context.location)
        self.reading = False

    async def pull(self, n: int) -> list[Any]:
        """Results, if the calls went plainly. Whatever did not, or was not reached, is left with the dispatch."""
        dispatch, start, self.reading = self._dispatch, self._tracked.position, True
        run = await self._tracked.pull_ahead(min(n, self._caller.timer.stride))
        self.reading, started = False, perf_counter()
        outcomes, plain = ([], True) if type(run) is RunWithFailures or not run else self._caller.attempt(run)
        dispatch.made_elsewhere(len(outcomes), perf_counter() - started, delivered=plain)
        given = len(outcomes) * plain
        if given < len(run):
            dispatch.submit(range(start + given, start + len(run)), type(run)(run[given:]), len(run), outcomes[given:])
        return outcomes if plain else []
