"""A map that makes one call at a time, on the loop, when asked."""

from collections.abc import Callable, Sequence
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.calls import MappedInput, input_location
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, join_runs, same_run_type
from asyncpipe._engine.port import Port
from asyncpipe._ops.map.base import MapStage, unkey
from asyncpipe._ops.map.settings import Settings


class InlineMap(MapStage):
    lazy = True

    def __init__(self, context: Context, port: Port, fn: Callable[[Any], Any], settings: Settings, depth: int) -> None:
        super().__init__(context, port)
        self._calls = MappedInput(context, port, fn, depth)
        self._keyed = settings.keyed
        self._depth = depth
        self._show_executor()

    async def pull(self, n: int) -> list[Any]:
        inputs, results = await self._calls.next(n)
        self._show_executor()
        return self._unkeyed(inputs, results)

    def mark(self) -> Mark:
        return self._calls.mark()

    async def skip(self, n: int) -> int | None:
        return await self._calls.skip(n)

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        calls = self._calls
        if calls.held:
            return None
        inputs = await calls.tracked.gather(positions)
        calls.position = calls.tracked.position
        results: list[Any] = []
        while (done := len(results)) < len(inputs):
            part = same_run_type(inputs, inputs[done : done + calls.caller.timer.stride])
            results = join_runs(results, await calls.caller.apply(positions[done], part))
            await self.context.session.slicer.maybe_yield()
        if type(results) is RunWithFailures:
            for position, argument, result in zip(positions, inputs, results, strict=False):
                if type(result) is Failure and result is not argument:
                    result.location = input_location(self.context, self.input, position, self._depth)
        return self._unkeyed(inputs, results)

    def close(self) -> None:
        self._calls.close()

    def _show_executor(self) -> None:
        self.executor = "coroutine" if self._calls.caller.awaits else "inline"

    def _unkeyed(self, inputs: list[Any], results: list[Any]) -> list[Any]:
        if self._keyed and type(results) is RunWithFailures:
            for argument, result in zip(inputs, results, strict=True):
                if type(result) is Failure and result is not argument:
                    unkey(result)
        return results
