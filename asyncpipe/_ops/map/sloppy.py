"""A parallel map that delivers in order of completion, and keeps that order on a tape."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import as_run
from asyncpipe._engine.node import Node
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.map.dispatch import CallScheduler
from asyncpipe._ops.map.settings import Settings
from asyncpipe._ops.map.window import Window

# A state reaches back to the oldest unfinished call, so one straggler may not be overtaken without bound.
_MAX_OVERTAKING = 100_000


class SloppyMap(Stage):
    """The tape holds, for each element given, how far its input's position is from its own.

    A snapshot names the inputs that were overtaken: those before the horizon that had not been given.
    """

    def __init__(
        self, context: Context, input: Node, fn: Callable[[Any], Any], settings: Settings, mark: Mark | None
    ) -> None:
        super().__init__(context)
        input_mark, self._horizon, gaps, cursor = state_of(mark, (None, 0, [], None))
        self._tracked = TrackedInput(Port(context, input, input_mark))
        self._dispatch = CallScheduler(context, self._tracked.port, fn, settings, 0)
        self._window = (
            None if settings.parallelism is None else Window(context, self._tracked, self._dispatch, settings)
        )
        self._tape = context.replay_log(cursor)
        self._unsent: dict[int, Any] = dict.fromkeys(accumulate(gaps))  # overtaken inputs that a restore has read
        self._snapshot: Mark | None = None
        self._oldest = 0

    @property
    def lazy(self) -> bool:
        return self.context.replaying

    async def restore(self) -> None:
        positions = list(self._unsent)
        self._unsent.update(zip(positions, await self._tracked.refetch(positions, self._horizon), strict=True))

    async def pull(self, n: int) -> list[Any]:
        if self.context.replaying and self._tape.peek() is not None:
            order = self._follow(n)
            return await self._replay(order, order)
        if self._window is None or self.context.replaying:
            return await self._next_in_order()
        tracked, dispatch, window = self._tracked, self._dispatch, self._window
        if not window.running:
            dispatch.submit(self._unsent, as_run(list(self._unsent.values())), window.size())
            self._unsent = {}
            window.start(self._may_admit)
        while not dispatch.results:
            if tracked.ended and not dispatch.arguments:
                return tracked.finish()
            await dispatch.wait()
        window.freed.set()
        return dispatch.take(self._record(list(islice(dispatch.results, n))))

    def mark(self) -> Mark:
        dispatch = self._dispatch
        held = len(dispatch.arguments) + len(dispatch.results) + len(self._unsent)
        if self._snapshot is None or self.position - self._snapshot.base >= held:
            overtaken = sorted(position for position in self._held() if position < self._horizon)
            gaps = [after - before for before, after in pairwise([0, *overtaken])]
            input_mark = self._tracked.at(overtaken[0] if overtaken else self._horizon)
            self._snapshot = Mark(self.position, (input_mark, self._horizon, gaps, self._tape.cursor))
        return self._snapshot.at(self.position)

    async def skip(self, n: int) -> int | None:
        if not self.context.replaying or self._tape.peek() is None:
            return None
        order = self._follow(n)
        await self._replay(order, [])
        return len(order)

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        wanted = positions[-1] + 1 - self.position
        if not self.context.replaying or not any(n >= wanted for n in accumulate(map(len, self._tape.cursor))):
            return None
        order = self._follow(wanted)
        return await self._replay(order, [order[position - self.position] for position in positions])

    def close(self) -> None:
        self._dispatch.close()

    def _held(self) -> chain[int]:
        return chain(self._unsent, self._dispatch.arguments, self._dispatch.results)

    def _may_admit(self) -> bool:
        assert self._window is not None
        limit = _MAX_OVERTAKING + self._window.size()
        if self._tracked.position - self._oldest > limit:
            self._oldest = min(self._held(), default=self._tracked.position)
        return self._tracked.position - self._oldest <= limit

    def _record(self, order: list[int]) -> list[int]:
        self._tape.write([source - position for position, source in enumerate(order, self.position)])
        self._horizon = max(self._horizon, max(order) + 1)
        return order

    def _follow(self, n: int) -> list[int]:
        offsets: list[int] = []
        while len(offsets) < n and self._tape.peek() is not None:
            offsets += self._tape.take(n - len(offsets))
        return [position + offset for position, offset in enumerate(offsets, self.position)]

    async def _replay(self, order: list[int], wanted: list[int]) -> list[Any]:
        """Move past the inputs in `order`, and compute only those that are `wanted`."""
        if not order:
            raise state_mismatch(self.context.name, "it has given more elements than the state holds an order for")
        unwanted = set(order).difference(wanted)
        horizon = max(self._horizon, max(order) + 1)
        fresh = [position for position in range(self._horizon, horizon) if position not in unwanted]
        self._unsent.update(zip(fresh, await self._tracked.refetch(fresh, horizon), strict=True))
        self._horizon = horizon
        for position in unwanted:
            self._unsent.pop(position, None)
        return await self._dispatch.compute(wanted, as_run([self._unsent.pop(position) for position in wanted]))

    async def _next_in_order(self) -> list[Any]:
        if not self._unsent:
            run = await self._tracked.pull(1)
            if not run:
                return run
            self._unsent[self._horizon] = run[0]
        order = self._record([min(self._unsent)])
        return await self._dispatch.compute(order, as_run([self._unsent.pop(order[0])]))
