"""`window`: lists of elements that may overlap or leave gaps."""

import math
from dataclasses import dataclass
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.failure import Failure, Flawed, flagged, joined, like, spoiled
from asyncpipe.engine.mark import Mark, state_of
from asyncpipe.engine.node import Cardinality, Unary
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.trail import Trail
from asyncpipe.engine.verdicts import Verdicts

_MEMBERS_PER_RUN = 1 << 16  # about a time slice of copying


@dataclass(eq=False, repr=False)
class Window(Unary):
    kind = "window"

    size: int
    shift: int
    stride: int
    drop_remainder: bool

    @property
    def span(self) -> int:
        """How many inputs a whole window stretches over."""
        return (self.size - 1) * self.stride + 1

    def windows_in(self, count: int, *, whole: bool) -> int:
        return max(0, (count - (self.span if whole else 1)) // self.shift + 1)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _WindowStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"size": self.size, "shift": self.shift, "stride": self.stride, "drop_remainder": self.drop_remainder}

    def cardinality(self) -> Cardinality:
        count = self.input.cardinality()
        return count if count is None or count == math.inf else self.windows_in(int(count), whole=self.drop_remainder)

    def rows(self) -> int | None:
        return self.size if self.drop_remainder else None


class _WindowStage(Stage):
    """Its state is the input's mark at the next window, and how far the earlier windows reached into that one."""

    def __init__(self, node: Window, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, self._reached, self._done, cursor = state_of(mark, (None, 0, False, None))
        self._node = node
        self._trail = Trail(context.open(node.input, input_mark))
        self._verdicts = Verdicts(context, cursor)  # of the one error that a dropped remainder may give
        self._held: list[Any] = []  # the inputs from the next window's start on

    @property
    def lazy(self) -> bool:
        return self._node.shift >= self._node.span and self._trail.port.stage.lazy

    async def restore(self) -> None:
        if not self._done:
            self._held = await self._trail.recall(range(self._trail.position, self._reached), self._reached)

    async def pull(self, n: int) -> list[Any]:
        if self._done:
            return []
        node, trail = self._node, self._trail
        n = min(n, _MEMBERS_PER_RUN // node.size + 1)
        start = self.position * node.shift
        await self._read(start, start + node.span, start + (n - 1) * node.shift + node.span)
        held = self._held
        count = min(n, node.windows_in(len(held), whole=node.drop_remainder or not trail.ended))
        if not count:
            return self._remainder()
        spans = [slice(first, first + node.span, node.stride) for first in range(0, count * node.shift, node.shift)]
        windows = Flawed(map(self._checked, spans)) if type(held) is Flawed else [held[span] for span in spans]
        del held[: count * node.shift]
        if type(held) is Flawed:
            self._held = flagged(held[:])
        self._passed(count)
        return windows

    def mark(self) -> Mark:
        first = min(self.position * self._node.shift, self._reached)
        return Mark(self.position, (self._trail.at(first), self._reached, self._done, self._verdicts.cursor))

    async def skip(self, n: int) -> int | None:
        if self._done or self._verdicts.upcoming() is not None:
            return None
        node, trail = self._node, self._trail
        start = (self.position + n) * node.shift
        stop = start - node.shift + node.span
        self._held = like(self._held, self._held[n * node.shift :])
        await self._read(min(start, stop), stop, stop)
        count = min(n, node.windows_in(trail.position, whole=node.drop_remainder) - self.position)
        self._done = count < n
        self._passed(count)
        return count

    def close(self) -> None:
        self._held = []

    async def _read(self, start: int, needed: int, wanted: int) -> None:
        """Skip to the input position `start`, and read until `needed`, but never past `wanted`."""
        trail = self._trail
        if trail.position < start:
            await trail.skip(start - trail.position)
        while trail.position < needed and not trail.ended:
            self._held = joined(self._held, await trail.pull(wanted - trail.position))

    def _passed(self, count: int) -> None:
        if count:
            node, following = self._node, self.position + count
            self._reached = min((following - 1) * node.shift + node.span, self._trail.position)
            self._trail.at(min(following * node.shift, self._reached))

    def _checked(self, span: slice) -> Any:
        """The window, or its failure. A twin stays behind for the later windows that hold the same element."""
        held = self._held
        window = held[span]
        for index in range(*span.indices(len(held))):
            if type(held[index]) is Failure:
                held[index] = held[index].twin()
                break
        return spoiled(window) or window

    def _remainder(self) -> list[Any]:
        """A failure after the last whole window is never dropped: it may be why the input ended."""
        unseen = self._held[max(0, self._reached - self.position * self._node.shift) :]
        self._held, self._done = [], True
        failure = spoiled(unseen)
        if failure is None and self._verdicts.upcoming() is None:
            return []
        return self._verdicts.screen(self.position, Flawed([failure]))
